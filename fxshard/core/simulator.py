"""Runs a schedule on a clock: for its critical path, for a picture of it, and to show that it ends.

Transfers behave as on NCCL, which is the strictest. Those from one stage to another are matched by order
alone, and a send lasts until its receive has started. A stage's batches of transfers share one stream, beside
that of its passes, so each begins only when the one before it is done.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from fxshard.core.schedule import Instruction, Receive, Schedule, Send, Start, Wait


class Deadlock(Exception):
    """Some stages would wait for each other for ever, or would take each other's tensors for others."""


class Event(NamedTuple):
    """When an instruction starts and stops."""

    instruction: Instruction
    start_s: float
    stop_s: float


def simulate(
    schedule: Schedule,
    seconds: Callable[[Instruction], float],
    transfer_seconds: Callable[[Send], float] = lambda send: 0.0,
) -> list[Event]:
    """Return when each instruction runs, in an order in which one thread could run them all.

    `seconds` gives the time of each instruction that computes. A transfer takes `transfer_seconds` from when
    both of its ends have begun, which delays a stage only as far as it reaches into a `Wait`.
    """
    return _Simulation(schedule, seconds, transfer_seconds).run()


def critical_path_seconds(events: list[Event]) -> float:
    return max(event.stop_s for event in events)


@dataclass(slots=True)
class _Stage:
    """How far a stage has come with its instructions, and with its batches of transfers."""

    stream: deque[Instruction]
    clock_s: float = 0.0
    posted: list[Send | Receive] = field(default_factory=list)
    # The batches that have not begun, each with the time at which it was started.
    queued: deque[tuple[list[Send | Receive], float]] = field(default_factory=deque)
    batches: int = 0  # that were started
    ends_s: list[float] = field(default_factory=list)  # of those that are done
    unmatched: int = 0  # transfers of the batch that has begun
    begun_s: float = 0.0
    busy_until_s: float = 0.0  # with the transfers that are matched


class _Simulation:
    def __init__(
        self,
        schedule: Schedule,
        seconds: Callable[[Instruction], float],
        transfer_seconds: Callable[[Send], float],
    ) -> None:
        self._seconds, self._transfer_seconds = seconds, transfer_seconds
        self._stages = [_Stage(deque(stream)) for stream in schedule]
        self._events: list[Event] = []
        # By (sender, receiver): the transfers that one of the two has begun and the other has not.
        self._begun: dict[tuple[int, int], deque[Send | Receive]] = defaultdict(deque)
        self._runnable = deque(self._stages)

    def run(self) -> list[Event]:
        while self._runnable:
            self._run_until_blocked(self._runnable.popleft())
        if stuck := [number for number, stage in enumerate(self._stages) if stage.stream or stage.unmatched]:
            raise Deadlock(f"Stages {stuck} wait for ever.")
        return self._events

    def _run_until_blocked(self, stage: _Stage) -> None:
        self._begin_batches(stage)
        while stage.stream:
            instruction, stop_s = stage.stream[0], stage.clock_s
            if isinstance(instruction, (Send, Receive)):
                stage.posted.append(instruction)
            elif isinstance(instruction, Start):
                self._start_batch(stage)
            elif isinstance(instruction, Wait):
                self._start_batch(stage)
                if (awaited := stage.batches - instruction.pending) > len(stage.ends_s):
                    return
                stop_s = max(stop_s, stage.ends_s[awaited - 1] if awaited > 0 else 0.0)
            else:
                stop_s += self._seconds(instruction)
            self._events.append(Event(stage.stream.popleft(), stage.clock_s, stop_s))
            stage.clock_s = stop_s

    def _start_batch(self, stage: _Stage) -> None:
        if stage.posted:
            stage.queued.append((stage.posted, stage.clock_s))
            stage.posted, stage.batches = [], stage.batches + 1
            self._begin_batches(stage)

    def _begin_batches(self, stage: _Stage) -> None:
        while stage.queued and not stage.unmatched:
            transfers, started_s = stage.queued.popleft()
            stage.begun_s = stage.busy_until_s = max(started_s, stage.busy_until_s)
            stage.unmatched = len(transfers)
            for transfer in transfers:
                self._begin(transfer)

    def _begin(self, transfer: Send | Receive) -> None:
        own, peer = transfer.stage % len(self._stages), transfer.peer % len(self._stages)
        begun = self._begun[(own, peer) if isinstance(transfer, Send) else (peer, own)]
        if not begun or type(begun[0]) is type(transfer):
            begun.append(transfer)
            return
        other = begun.popleft()
        if (other.peer, other.microbatch, other.payload) != (
            transfer.stage,
            transfer.microbatch,
            transfer.payload,
        ):
            raise Deadlock(f"{transfer} would be matched with {other}.")
        send = transfer if isinstance(transfer, Send) else other
        assert isinstance(send, Send)
        ends = self._stages[own], self._stages[peer]
        stop_s = max(ends[0].begun_s, ends[1].begun_s) + self._transfer_seconds(send)
        for stage in ends:
            stage.busy_until_s, stage.unmatched = max(stage.busy_until_s, stop_s), stage.unmatched - 1
            if not stage.unmatched:
                stage.ends_s.append(stage.busy_until_s)
        if not ends[1].unmatched:
            self._runnable.append(ends[1])
