"""Makes instruction streams from each stage's order of passes, with transfers that run beside the passes.

The passes are first timed as if all stages were alike, and transfers took a short time. That gives each
transfer a moment: the end of the pass that makes its tensors. The sender starts it right then. The receiver
starts it before the pass that it runs at that moment, and waits only before the pass that needs it.

    sender      | F3            | send | B1 ...
    receiver      ... | receive | B0            | wait | F3

So every stage starts its transfers in the order of their moments, with those of one moment in one batch, and
waits only for batches whose moments are past. The earliest transfer that is not done has then been started at
both ends, with nothing before it. No stage waits for ever, however long the passes really take.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fxshard.core.schedule import (
    Backward,
    Forward,
    Instruction,
    Pass,
    Payload,
    Receive,
    Schedule,
    Send,
    Start,
    Stream,
    Wait,
)

# Beside 10 for a forward pass. If transfers took no time, many would tie with the receiver's own send, and
# share its batch. The receiver would then wait for a third stage, where the real times differ from these.
_TRANSFER_TICKS = 4


class _Timed(NamedTuple):
    """A pass in the pipeline of like stages."""

    work: Pass
    start: int
    stop: int
    needs: Receive | None
    gives: Send | None


def with_transfers(orders: Sequence[Sequence[Pass]], laps: int, ticks: Mapping[type, int]) -> Schedule:
    """Return a stream for each stage's order. `ticks` has the relative time of each kind of pass."""
    timed, moments = _time_passes(orders, laps, ticks)
    arriving: list[deque[Receive]] = [deque() for _ in orders]
    for receive in sorted(moments, key=moments.__getitem__):
        arriving[receive.stage % len(orders)].append(receive)
    return tuple(_stream(stage, passes, arriving[stage], moments) for stage, passes in enumerate(timed))


def _transfers_of(work: Pass, virtual_stages: int) -> tuple[Receive | None, Send | None]:
    if not isinstance(work, Forward | Backward):
        return None, None
    step, payload = (1, Payload.ACTIVATIONS) if isinstance(work, Forward) else (-1, Payload.GRADIENTS)
    source, target = work.stage - step, work.stage + step
    return (
        Receive(work.stage, work.microbatch, source, payload) if 0 <= source < virtual_stages else None,
        Send(work.stage, work.microbatch, target, payload) if 0 <= target < virtual_stages else None,
    )


def _time_passes(
    orders: Sequence[Sequence[Pass]], laps: int, ticks: Mapping[type, int]
) -> tuple[list[list[_Timed]], dict[Receive, int]]:
    """Return each stage's passes with their times, and the moment of each transfer."""
    stages = len(orders)
    timed: list[list[_Timed]] = [[] for _ in orders]
    moments: dict[Receive, int] = {}
    runnable = set(range(stages))
    while runnable:
        stage = runnable.pop()
        order, done = orders[stage], timed[stage]
        while len(done) < len(order):
            work = order[len(done)]
            needs, gives = _transfers_of(work, stages * laps)
            if needs and needs not in moments:
                break
            start = max(moments[needs] + _TRANSFER_TICKS if needs else 0, done[-1].stop if done else 0)
            done.append(_Timed(work, start, start + ticks[type(work)], needs, gives))
            if gives:
                moments[gives.other_end] = done[-1].stop
                runnable.add(gives.peer % stages)
    assert list(map(len, timed)) == list(map(len, orders)), "The orders wait for each other."
    return timed, moments


def _stream(
    stage: int, passes: Sequence[_Timed], arriving: deque[Receive], moments: Mapping[Receive, int]
) -> Stream:
    stream: list[Instruction] = []
    batch_of: dict[Receive, int] = {}
    started = finished = 0  # counts of batches

    def start_batch(sent: Send | None, until: int) -> None:
        nonlocal started
        batch: list[Instruction] = [sent] if sent else []
        while arriving and moments[arriving[0]] <= until:
            batch_of[arriving[0]] = started + 1
            batch.append(arriving.popleft())
        if batch:
            stream.extend((*batch, Start(stage)))
            started += 1

    sent: Send | None = None
    for work, start, stop, needs, gives in passes:
        start_batch(sent, until=start)
        if needs and batch_of[needs] > finished:
            finished = batch_of[needs]
            stream.append(Wait(stage, pending=started - finished))
        start_batch(None, until=stop - 1)
        stream.append(work)
        sent = gives
    start_batch(sent, until=0)
    return (*stream, Wait(stage))
