"""Runs each trial in a fork of this process, so that all share its imports and none can end the sweep."""

import gc
import resource
import signal
import time
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from benchmarks.zoo import rows
from benchmarks.zoo.rows import Row, failed_row
from benchmarks.zoo.trial import trial

MOST_CPU_SECONDS, MOST_BYTES = 120, 8 * 2**30


def run_trials(tasks: dict[str, str], jobs: int) -> Iterator[Row]:
    """Yield the row of each type as it is finished, with `jobs` of them running at a time."""
    gc.freeze()  # or each fork's collector would scan, and so copy, all that is loaded
    forks = get_context("fork")
    waiting = list(reversed(tasks))
    running: dict[Connection, tuple[str, BaseProcess]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            model_type = waiting.pop()
            receiver, sender = forks.Pipe(duplex=False)
            process = forks.Process(target=_work, args=(model_type, tasks[model_type], sender), daemon=True)
            process.start()
            sender.close()
            running[receiver] = model_type, process
        for receiver in wait(list(running)):
            model_type, process = running.pop(receiver)
            yield _row_from(receiver, process, model_type, tasks[model_type])


def _work(model_type: str, task: str, sender: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))  # an error, where the system would kill
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)  # its signal ends the process
    gc.disable()
    sender.send(replace(trial(model_type, task), cpu_seconds=time.process_time()))


def _row_from(receiver: Connection, process: BaseProcess, model_type: str, task: str) -> Row:
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        if process.exitcode == -signal.SIGINT or process.exitcode == -signal.SIGTERM:
            raise KeyboardInterrupt from None
        if process.exitcode == -signal.SIGPROF:
            cause = f"It takes more than {MOST_CPU_SECONDS} CPU-seconds."
            return replace(failed_row(model_type, task, rows.TOO_SLOW, cause), cpu_seconds=MOST_CPU_SECONDS)
        return failed_row(model_type, task, rows.CRASHED, f"The process ended with code {process.exitcode}.")
    finally:
        receiver.close()
        process.join()
