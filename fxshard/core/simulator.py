"""Runs a schedule on a clock: for its critical path, for a picture of it, and to show that it ends.

Transfers behave as on NCCL, which is the strictest. Those from one stage to another are matched by
order alone, and a send lasts until its receive has started.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

from fxshard.core.schedule import Instruction, Receive, Schedule, Send, Wait


class Deadlock(Exception):
    """Some stages would wait for each other for ever, or would take each other's tensors for others."""


class Event(NamedTuple):
    """When an instruction starts and stops."""

    instruction: Instruction
    start_s: float
    stop_s: float


def simulate(schedule: Schedule, seconds: Callable[[Instruction], float]) -> list[Event]:
    """Return when each instruction runs, in an order in which one thread could run them all.

    `seconds` gives the time of each instruction that computes. A `Wait` lasts until the other ends of its
    transfers have started.
    """
    return _Simulation(schedule, seconds).run()


def critical_path_seconds(events: list[Event]) -> float:
    return max(event.stop_s for event in events)


class _Simulation:
    def __init__(self, schedule: Schedule, seconds: Callable[[Instruction], float]) -> None:
        self._seconds = seconds
        self._streams = [deque(stream) for stream in schedule]
        self._events: list[Event] = []
        self._clocks = [0.0] * len(schedule)
        self._earliest_ends = [0.0] * len(schedule)  # of each stage's present `Wait`
        self._unmatched = [0] * len(schedule)  # how many of its transfers each stage is waiting for
        # By (sender, receiver): the transfers that one of the two has started and the other has not.
        self._started: dict[tuple[int, int], deque[Send | Receive]] = defaultdict(deque)
        self._runnable = deque(range(len(schedule)))

    def run(self) -> list[Event]:
        while self._runnable:
            self._run_until_blocked(self._runnable.popleft())
        if stuck := [stage for stage, stream in enumerate(self._streams) if stream]:
            raise Deadlock(f"Stages {stuck} wait for ever.")
        return self._events

    def _run_until_blocked(self, stage: int) -> None:
        stream, clock = self._streams[stage], self._clocks[stage]
        posted: list[Send | Receive] = []
        while stream:
            instruction, stop_s = stream[0], clock
            if isinstance(instruction, Send | Receive):
                posted.append(instruction)
            elif isinstance(instruction, Wait):
                self._clocks[stage] = clock
                for transfer in posted:
                    self._start(transfer)
                if self._unmatched[stage]:
                    return
                posted, stop_s = [], max(clock, self._earliest_ends[stage])
            else:
                stop_s += self._seconds(instruction)
            self._events.append(Event(stream.popleft(), clock, stop_s))
            clock = stop_s

    def _start(self, transfer: Send | Receive) -> None:
        stage, peer = transfer.stage, transfer.peer
        started = self._started[(stage, peer) if isinstance(transfer, Send) else (peer, stage)]
        if not started or started[0].stage == stage:
            started.append(transfer)
            self._unmatched[stage] += 1
            return
        other = started.popleft()
        if (other.microbatch, other.payload) != (transfer.microbatch, transfer.payload):
            raise Deadlock(f"{transfer} would be matched with {other}.")
        meeting_s = max(self._clocks[stage], self._clocks[peer])
        for end in (stage, peer):
            self._earliest_ends[end] = max(self._earliest_ends[end], meeting_s)
        self._unmatched[peer] -= 1
        if not self._unmatched[peer]:
            self._runnable.append(peer)
