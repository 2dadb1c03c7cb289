"""The time of a step: the critical path of the instruction stream that will run, found by simulating it.

The search can't simulate every partition, so it has one closed form, `path_seconds`. With `t[s]` for one
microbatch's passes on stage `s` and `T` for their sum, a path that goes through the pipeline once, and queues
at one stage for some rounds of a forward and a backward pass, takes

    T + rounds * t[s] + tail

The lower bound takes the rounds and the tail of paths that every schedule has. It is all that rules a
configuration out of being the fastest. The nominal time takes `microbatches - 1` rounds, and the stage's work
of once a step as the tail. It is exact for equal stages, and guides the choice of boundaries.

The bound can't do that job too. Its tail is the time of the later stages, so it does not separate by stage as
dynamic programming needs, and it counts only half of the queueing where all microbatches are in flight.

The other schedules leave only a share `a` of 1F1B's bubble, so their closed form is

    a * T + (microbatches - a) * t[s]       and at least 2 / 3 * T, for one microbatch's way there and back

It is what equal stages take at best. Their steps are simulated too, but never taken to be shorter than this:
a gain that rests on an uneven stage hiding the bubble is not counted. So it is their lower bound as well.

Of a generation, only the prefill is such a step. Each later token waits for the one before, so the stages'
times for decoding are added to it.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from fxshard.core import schedule
from fxshard.core.pass_orders import PassOrder, microbatch_groups
from fxshard.core.plan import PassSeconds
from fxshard.core.request import Workload
from fxshard.core.simulator import Event, critical_path_seconds, simulate
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.parallel_config import ParallelConfig, is_one_f_one_b

# The standard deviation of a stage's true time from its forecast, against the other stages of its pipeline.
# benchmarks/stage_balance.py measures it, on the CPU.
STAGE_ERROR = 0.03
_SIMULATED_PASSES = 2048  # a step is simulated in full up to this many stages times microbatches
_MIN_STEADY_ROUNDS = 32  # a larger one, for at least this many microbatches after the pipeline has filled
_SIMULATED_GROUPS = 4  # of microbatches, under the other schedules; the second is in the steady state
_LEAST_WAY = 2 / 3  # of `T`, which is what is left without the weights' gradients

_StreamMaker = Callable[[int, int, int], schedule.Stream]


class StageSeconds(NamedTuple):
    """The times of a stage's instructions. The passes include their halves of the transfers' times."""

    forward: float
    backward: float = 0.0
    reduce_gradients: float = 0.0
    gather_results: float = 0.0
    decode: float = 0.0  # a generation's passes after its prefill, at which the stages take turns


def simulate_step(workload: Workload, stages: Sequence[StageSeconds], microbatches: int) -> list[Event]:
    """Return when each instruction of a step runs."""

    def seconds(instruction: schedule.Instruction) -> float:
        stage = stages[instruction.stage]
        match instruction:
            case schedule.Forward():
                return stage.forward
            case schedule.Backward():
                return stage.backward
            case schedule.ReduceGradients():
                return stage.reduce_gradients
            case _:
                return stage.gather_results

    return simulate(_streams(_schedule_of(workload), len(stages), microbatches), seconds)


def step_seconds(workload: Workload, stages: Sequence[StageSeconds], microbatches: int) -> float:
    """Return the critical path of a step.

    Each microbatch beyond the simulated ones adds the steady state's period. That is exact if the slowest
    stage is on the critical path by then. Otherwise it is too long, by less than the pipeline's bubble.
    """
    simulated = min(microbatches, max(_SIMULATED_PASSES // len(stages), len(stages) + _MIN_STEADY_ROUNDS))
    if is_one_f_one_b(workload):
        period_s = max(stage.forward + stage.backward for stage in stages)
    else:
        period_s = max(stage.forward for stage in stages) + max(stage.backward for stage in stages)
    simulated_s = critical_path_seconds(simulate_step(workload, stages, simulated))
    return simulated_s + (microbatches - simulated) * period_s + sum(stage.decode for stage in stages)


def simulate_passes(
    order: PassOrder, passes: Sequence[PassSeconds], once_s: Sequence[float], microbatches: int
) -> list[Event]:
    """Return the same under another schedule, from each virtual stage's passes and each stage's last work."""

    def seconds(instruction: schedule.Instruction) -> float:
        match instruction:
            case schedule.Forward():
                return passes[instruction.stage].forward
            case schedule.Backward():
                return passes[instruction.stage].backward
            case schedule.WeightGradients():
                return passes[instruction.stage].weight_gradients
            case schedule.ReduceGradients():
                return once_s[instruction.stage]
        return 0.0

    def transfer_seconds(send: schedule.Send) -> float:
        if send.payload is schedule.Payload.ACTIVATIONS:
            return passes[send.stage].activation_transfer
        return passes[send.peer].gradient_transfer

    streams = tuple(order.train_step(stage, len(once_s), microbatches) for stage in range(len(once_s)))
    return simulate(streams, seconds, transfer_seconds)


def simulated_microbatches(stages: int, microbatches: int) -> int:
    """Return how many of a step's are simulated under the other schedules. The later ones hold no more."""
    return microbatch_groups(stages, microbatches)[:_SIMULATED_GROUPS][-1].stop


def fuller_step_seconds(
    config: ParallelConfig, passes: Sequence[PassSeconds], once_s: Sequence[float]
) -> float:
    """Return the step under another schedule. Each microbatch that is not simulated adds a period."""
    by_lap = np.array([each.forward + each.backward + each.weight_gradients for each in passes])
    microbatch_s = by_lap.reshape(-1, config.pp).sum(0)
    simulated = simulated_microbatches(config.pp, config.microbatches)
    events = simulate_passes(config.schedule, passes, once_s, simulated)
    step_s = critical_path_seconds(events)
    if simulated < config.microbatches:
        steady = microbatch_groups(config.pp, simulated)[1]
        ends_s = {
            instruction.microbatch: stop_s
            for instruction, _, stop_s in events
            if isinstance(instruction, schedule.Backward) and instruction.stage == 0
        }
        period_s = max((ends_s[steady.stop] - ends_s[steady.start]) / len(steady), microbatch_s.max())
        step_s += (config.microbatches - simulated) * period_s
    return max(float(step_s), least_partition_seconds(config, microbatch_s))


def least_zero_bubble_seconds(config: ParallelConfig, passes: Sequence[PassSeconds]) -> float:
    """Return the longest path that follows the first microbatch there and back, and then stays at a stage."""
    forward_s, backward_s, weights_s = np.array(
        [(each.forward, each.backward, each.weight_gradients) for each in passes]
    ).T
    microbatches, later_s = config.microbatches, backward_s.sum() - np.cumsum(backward_s)
    forwards_left = np.maximum(microbatches - np.arange(config.pp, 0, -1), 0)
    stay_s = forwards_left * forward_s + microbatches * (backward_s + weights_s)
    return float(forward_s.sum() + (later_s + stay_s).max())


def imbalance_factor(config: ParallelConfig) -> float:
    """Return how much longer a pipeline's passes take, because its stages are not as equal as forecast.

    Boundaries balance the forecast times, and each stage's true time is off by some error. While microbatches
    queue, the pipeline goes at the pace of the stage whose error is the worst. The errors are taken to be
    normal. Of a step's `m + pp - 1` rounds, `m - 1` queue.
    """
    pp, queueing_rounds = config.pp, config.microbatches - 1
    return 1 + STAGE_ERROR * expected_largest(pp) * queueing_rounds / (queueing_rounds + pp)


@lru_cache(maxsize=1024)
def expected_largest(count: int) -> float:
    """Return the expected largest of so many standard normal numbers, by Blom's approximation."""
    return NormalDist().inv_cdf((count - 3 / 8) / (count + 1 / 4))


def path_seconds(total_s: Array | float, stage_s: Array, rounds: float, tail_s: Array | float = 0.0) -> Array:
    """Return the length of a path that goes through the pipeline once, and queues at one stage."""
    return total_s + rounds * stage_s + tail_s


def pace_seconds(
    microbatch_s: Array, once_s: Array | float, microbatches: int, bubble_share: float = 1.0
) -> Array:
    """Return what queueing at a stage adds to `a * T` in the nominal time."""
    return path_seconds(0.0, microbatch_s, microbatches - bubble_share, once_s)


def nominal_seconds(stages: Sequence[StageSeconds], microbatches: int) -> float:
    microbatch_s = np.array([stage.forward + stage.backward for stage in stages])
    once_s = np.array([stage.reduce_gradients + stage.gather_results for stage in stages])
    decode_s = sum(stage.decode for stage in stages)
    return float(microbatch_s.sum() + decode_s + pace_seconds(microbatch_s, once_s, microbatches).max())


def least_step_seconds(
    config: ParallelConfig, total_s: float, stage_s: Array, later_s: Array, stage: int
) -> Array:
    """Return a lower bound on a step in which one stage has `t[s] = stage_s`, and those after it `later_s`.

    If all `m` forward passes come first, a path can queue at the stage in both directions, which makes
    `T + (m - 1) * t[s]`.

    Under 1F1B a path can still queue for the longer of the two passes, which is `T + (m - 1) * t[s] / 2` at
    least. If `m` is more than the `k` microbatches in flight, another path follows the first microbatch to
    the last stage and back to this one, stays for `m - k` rounds, and follows the last microbatch there and
    back: `T + (m - k) * t[s] + later_s`. The bound for stage 0 holds for any stage.
    """
    microbatches = config.microbatches
    if not config.schedule.is_plain:
        share = config.schedule.bubble_share
        return np.maximum(path_seconds(share * total_s, stage_s, microbatches - share), _LEAST_WAY * total_s)
    if not is_one_f_one_b(config.workload):
        return path_seconds(total_s, stage_s, microbatches - 1)
    in_one_direction_s = path_seconds(total_s, stage_s, (microbatches - 1) / 2)
    rounds = microbatches - schedule.microbatches_in_flight(stage, config.pp, microbatches)
    if not rounds:
        return in_one_direction_s
    return np.maximum(in_one_direction_s, path_seconds(total_s, stage_s, rounds, later_s))


def least_partition_seconds(config: ParallelConfig, microbatch_s: Array) -> float:
    """Return the lower bound for stages with these `t[s]`."""
    total_s = microbatch_s.sum()
    later_s = total_s - np.cumsum(microbatch_s)
    return max(
        float(least_step_seconds(config, total_s, microbatch_s[stage], later_s[stage], stage))
        for stage in range(config.pp)
    )


def least_config_seconds(config: ParallelConfig, node_s: Array, once_s: float) -> float:
    """Return the lower bound for any partition of these nodes, whose work of once a step adds up to `once_s`.

    For a step of `T + K`, solving `least_step_seconds` from the last stage backwards shows that a stage holds
    on average at most `K / (m - 1)` of `T`, or twice that if all `m` microbatches are in flight on it under
    1F1B. Besides, some stage has the slowest node, and some stage has at least its part of all the work.
    """
    microbatches, total_s = config.microbatches, node_s.sum()
    if not config.schedule.is_plain:
        slowest_s = np.maximum(node_s.max(), total_s / config.pp)
        least_s = float(least_step_seconds(config, total_s, slowest_s, np.zeros(()), stage=0))
        return max(least_s, (microbatches * total_s + once_s) / config.pp)
    capacity = config.pp  # in units of K / (m - 1)
    if is_one_f_one_b(config.workload):
        capacity += max(config.pp - microbatches + 1, 0)
    return max(
        float(path_seconds(total_s, total_s / capacity, microbatches - 1)),
        float(least_step_seconds(config, total_s, node_s.max(), np.zeros(()), stage=0)),
        (microbatches * total_s + once_s) / config.pp,
    )


def least_unlike_seconds(config: ParallelConfig, whole_s: Sequence[float]) -> float:
    """Return the lower bound for stages of which each would take `whole_s[s]` for the whole graph.

    Their parts `t[s] / whole_s[s]` add up to 1. In a step of `T + K`, `least_step_seconds` allows a stage at
    most `t[s] = K / rounds[s]`. For any `K`, `T` is least if the fastest stages are filled first. That is
    linear in `K` but where one more stage is just full, so the least step is at one of those points.
    Besides, each stage runs all microbatches.
    """
    microbatches, pp, share = config.microbatches, config.pp, config.schedule.bubble_share
    if microbatches == share:
        return min(whole_s)
    least_s, parts, total = math.inf, 0.0, 0.0  # the last two are for each second of K
    for stage in sorted(range(pp), key=whole_s.__getitem__):
        rounds: float = microbatches - share
        if is_one_f_one_b(config.workload) and config.schedule.is_plain:
            rounds = max(rounds / 2, microbatches - schedule.microbatches_in_flight(stage, pp, microbatches))
        parts, total = parts + 1 / rounds / whole_s[stage], total + 1 / rounds
        least_s = min(least_s, (share * total + 1) / parts)
    return max(least_s, microbatches / sum(1 / seconds for seconds in whole_s))


@lru_cache(maxsize=8)
def _streams(stream_of: _StreamMaker, stages: int, microbatches: int) -> schedule.Schedule:
    return tuple(stream_of(stage, stages, microbatches) for stage in range(stages))


def _schedule_of(workload: Workload) -> _StreamMaker:
    if is_one_f_one_b(workload):
        return schedule.one_f_one_b
    return schedule.forward_then_backward if workload.mode == "train" else schedule.forward_only
