"""A job of the doctor's whose checks fail in each way that a process can. `only` lists those to run."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

from fxshard.doctor.protocol import JobFolder, Prepared, serve
from fxshard.doctor.results import Outcome, Status


def passes():
    return Outcome(Status.PASS, "fine")


def raises():
    raise RuntimeError("CUDA out of memory.\nTried to allocate 2 GiB.")


def segfaults():
    os.kill(os.getpid(), signal.SIGSEGV)


def is_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def exits():
    print("my last words", flush=True)
    os._exit(7)


def hangs():
    time.sleep(600)


def is_stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def on_last_rank(check):
    """The other ranks wait for that one, as in a collective. Real ranks have all started before a check."""
    while not JobFolder(Path(sys.argv[1])).messages():
        time.sleep(0.01)
    is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    return check() if is_last or check is passes else hangs()


def prepare(order):
    names = order.settings.only.split()
    if names == ["cannot_start"]:
        import a_package_that_is_missing  # noqa: F401
    return Prepared({name: partial(on_last_rank, globals()[name]) for name in names})


if __name__ == "__main__":
    serve(JobFolder(Path(sys.argv[1])), prepare)
