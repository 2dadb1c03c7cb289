from itertools import pairwise

import pytest

from fxshard.core.schedule import (
    Backward,
    Forward,
    Payload,
    Receive,
    Send,
    Wait,
    forward_only,
    forward_then_backward,
    microbatches_in_flight,
    one_f_one_b,
)
from fxshard.core.simulator import Deadlock, critical_path_seconds, simulate

SHAPES = [(stages, microbatches) for stages in range(1, 9) for microbatches in range(1, 11)]


def schedule_of(make_stream, stages, microbatches):
    return tuple(make_stream(stage, stages, microbatches) for stage in range(stages))


def step_seconds(stage_seconds, microbatches):
    """A third of each stage's time is its forward pass."""

    def seconds(instruction):
        return {Forward: 1 / 3, Backward: 2 / 3}.get(type(instruction), 0) * stage_seconds[instruction.stage]

    return critical_path_seconds(
        simulate(schedule_of(one_f_one_b, len(stage_seconds), microbatches), seconds)
    )


@pytest.mark.parametrize(
    ("make_stream", "passes"),
    [
        (forward_only, [Forward]),
        (one_f_one_b, [Forward, Backward]),
        (forward_then_backward, [Forward, Backward]),
    ],
)
def test_every_pass_runs_once_and_after_what_it_needs(make_stream, passes):
    for stages, microbatches in SHAPES:
        events = simulate(schedule_of(make_stream, stages, microbatches), lambda instruction: 1.0)
        for microbatch in range(microbatches):
            chain = [Forward(stage, microbatch) for stage in range(stages)]
            if Backward in passes:
                chain += [Backward(stage, microbatch) for stage in reversed(range(stages))]
            ran = sorted((event for event in events if event.instruction in chain), key=lambda e: e.start_s)
            assert [event.instruction for event in ran] == chain
            assert all(before.stop_s <= after.start_s for before, after in pairwise(ran))


def test_1f1b_deadlocks_if_its_transfers_are_posted_singly():
    def singly(stream):
        for instruction in stream:
            if isinstance(instruction, Send | Receive):
                yield from (instruction, Wait(instruction.stage))
            elif not isinstance(instruction, Wait):
                yield instruction

    schedule = tuple(tuple(singly(stream)) for stream in schedule_of(one_f_one_b, 2, 3))
    with pytest.raises(Deadlock, match="wait for ever"):
        simulate(schedule, lambda instruction: 1.0)


def test_transfers_in_different_orders_are_caught():
    sends = [Send(0, microbatch, 1, Payload.ACTIVATIONS) for microbatch in (0, 1)]
    receives = [Receive(1, microbatch, 0, Payload.ACTIVATIONS) for microbatch in (1, 0)]
    with pytest.raises(Deadlock, match="would be matched"):
        simulate(((*sends, Wait(0)), (*receives, Wait(1))), lambda instruction: 1.0)


def test_a_stage_holds_as_many_microbatches_as_are_budgeted():
    for stages, microbatches in SHAPES:
        for stage in range(stages):
            in_flight = most = 0
            for instruction in one_f_one_b(stage, stages, microbatches):
                in_flight += {Forward: 1, Backward: -1}.get(type(instruction), 0)
                most = max(most, in_flight)
            assert (most, in_flight) == (microbatches_in_flight(stage, stages, microbatches), 0)


def test_equal_stages_take_the_textbook_time():
    for stages, microbatches in SHAPES:
        assert step_seconds([1.0] * stages, microbatches) == pytest.approx(stages + microbatches - 1)


def test_a_slow_first_stage_hides_the_rest_of_the_pipeline():
    """Its second forward pass overlaps the other stage's work, so it never waits: 2 x 6 seconds."""
    assert step_seconds([6.0, 1.0], 2) == pytest.approx(12.0)
    assert step_seconds([1.0, 6.0], 2) == pytest.approx(13.0)
