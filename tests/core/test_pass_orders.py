import random
from collections import Counter
from itertools import pairwise

import pytest

from fxshard.core.pass_orders import ONE_F_ONE_B, ZERO_BUBBLE, interleaved
from fxshard.core.schedule import Backward, Forward, Payload, Receive, Send, Start, Wait, WeightGradients
from fxshard.core.simulator import Deadlock, critical_path_seconds, simulate

PASSES = (Forward, Backward, WeightGradients)


def schedule_of(make_stream, stages, microbatches):
    return tuple(make_stream(stage, stages, microbatches) for stage in range(stages))


def step_seconds(order, stages, microbatches, transfer_s=0.0):
    """Each stage takes 3 seconds for a microbatch."""
    seconds = {Forward: 1, Backward: 1 if order.splits_backward else 2, WeightGradients: 1}
    schedule = schedule_of(order.train_step, stages, microbatches)
    events = simulate(schedule, lambda each: seconds.get(type(each), 0) / order.laps, lambda send: transfer_s)
    return critical_path_seconds(events)


@pytest.mark.parametrize("seed", range(4))
def test_no_schedule_deadlocks_and_each_pass_follows_what_it_needs(seed):
    """The simulator's sends block, and are matched by order alone. Times vary by a factor of thousands."""
    rng = random.Random(seed)
    for _ in range(12):
        order = rng.choice([ZERO_BUBBLE, *map(interleaved, (2, 3, 4))])
        stages = rng.randint(2, 6)
        microbatches, virtual_stages = rng.randint(1, 3 * stages), range(stages * order.laps)
        there = [(Forward, each) for each in virtual_stages]
        back = [(Backward, each) for each in reversed(virtual_stages)]
        ways = {order.train_step: there + back, order.forward_only: there, order.backward_only: back}
        for make_stream, way in ways.items():
            schedule = schedule_of(make_stream, stages, microbatches)
            events = simulate(schedule, lambda _: rng.random() ** 4, lambda _: rng.random() ** 4)
            passes = [event for event in events if isinstance(event.instruction, PASSES)]
            ran = {event.instruction: event for event in passes}
            chains = [[kind(stage, each) for kind, stage in way] for each in range(microbatches)]
            if order.splits_backward and make_stream == order.train_step:
                places = [(stage, each) for stage in range(stages) for each in range(microbatches)]
                chains += [[Backward(*place), WeightGradients(*place)] for place in places]
            assert len(passes) == len(ran) and set(ran) == {each for chain in chains for each in chain}
            assert all(ran[a].stop_s <= ran[b].start_s for chain in chains for a, b in pairwise(chain))


def test_equal_stages_leave_the_bubbles_of_the_papers():
    for stages, microbatches in [(2, 2), (3, 4), (4, 4), (4, 11)]:
        for order in (ONE_F_ONE_B, ZERO_BUBBLE, interleaved(2), interleaved(4)):
            bubble_s = step_seconds(order, stages, microbatches) - 3 * microbatches
            assert bubble_s == pytest.approx(3 * (stages - 1) * order.bubble_share)


def test_transfers_that_are_posted_ahead_are_hidden():
    """Only those on the way into the pipeline and out of it show, however many microbatches follow."""
    order, transfer_s = interleaved(2), 0.05
    few, many = (step_seconds(order, 4, n, transfer_s) - step_seconds(order, 4, n) for n in (8, 24))
    assert 0 < few == pytest.approx(many)


def test_a_batch_of_transfers_waits_for_the_one_before_it():
    def stream(stage):
        receive = Receive(stage, 0, 1 - stage, Payload.ACTIVATIONS)
        return receive, Start(stage), Send(stage, 0, 1 - stage, Payload.ACTIVATIONS), Wait(stage)

    with pytest.raises(Deadlock, match="wait for ever"):
        simulate((stream(0), stream(1)), lambda instruction: 1.0)


def test_zero_bubble_holds_no_more_than_is_budgeted():
    for stages, microbatches in [(2, 5), (4, 2), (5, 5), (6, 14)]:
        for stage in range(stages):
            done, arrived, leaving = Counter(), Counter(), [0]
            for each in ZERO_BUBBLE.train_step(stage, stages, microbatches):
                done[type(each)] += 1
                if isinstance(each, Receive):
                    arrived[each.payload] += 1
                leaving[-1] += isinstance(each, Send) and each.payload is Payload.GRADIENTS
                if isinstance(each, Start | Wait):
                    leaving = [*leaving, 0] if isinstance(each, Start) else leaving[-each.pending - 1 :]
                if isinstance(each, Forward | Backward):
                    assert done[Forward] - done[Backward] <= stages - stage
                    assert done[Backward] - done[WeightGradients] <= stage + 1
                    assert arrived[Payload.ACTIVATIONS] <= done[Forward] + 1
                    assert arrived[Payload.GRADIENTS] <= done[Backward] + 1 and sum(leaving) <= 1
