"""Tells quickly that no boundaries can make a configuration fit, or make it fast enough.

A bound that spreads the graph evenly misses two things. Early stages hold more microbatches than late ones,
so that where memory is short they must be short too. And the first stage ends last, and then still has its
gradients to reduce.

So the stages are filled one by one from the last, each with as many reads as it could take if the others
cost no more than their least. No condition on a stage gets harder when it takes less. So if the first stage
can't take what is left, no partition can. That takes a bisection for each stage, and no table of runs.

A stage `s` with `k` of `m` microbatches in flight has room if

    lasting bytes + k * (saved bytes + those of its two boundaries) <= its limit - its overhead

A path reaches it in `before`, stays, and then takes the longer of its own work of once a step, and the way
back with that of the first stage. With `t = f + b` for its two passes and `later` for those of the stages
after it, `step_time.least_step_seconds` explains that the stay is at least each of

    m * t
    t + later + (m - 1) * max(f, b)     with t for max(f, b) unless the schedule is 1F1B
    t + 2 * later + (m - k) * t         under 1F1B, if m > k

Under zero-bubble the stay is `m * t`, only the stage's own work follows it, and the step is at least its
closed form.

What does not fit is recomputed. For any price `p` in seconds a byte, a stage that saves at most `room` has

    t >= sum over its blocks of min(time + p * saved bytes) - p * room

where the minimum is over recomputing the block or not. This is the Lagrangian relaxation of that choice.

Interleaved stages are no runs of reads, and are left to interleaved_filter.py.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from fxshard.cost_model.parallel_config import ParallelConfig, is_one_f_one_b
from fxshard.cost_model.stage_memory import microbatches_held
from fxshard.search.interleaved_filter import may_finish_in_laps
from fxshard.search.stage_loads import ROUNDING, StageLoad, Sums, room_by_stage, sums

_ROUNDS = 4  # of filling, each of which knows better how much the first stage must take
_USUAL_READS = 8  # the first guess at a stage's length


class _Passes(NamedTuple):
    forward_s: Sums
    backward_s: Sums
    row_s: Sums

    @staticmethod
    def least_of(loads: Sequence[StageLoad]) -> "_Passes":
        row_s = [load.activations.row_s if load.activations else 0 * load.forward_s for load in loads]
        by_kind = [load.forward_s for load in loads], [load.backward_s for load in loads], row_s
        return _Passes(*(sums(reduce(np.minimum, each)) for each in by_kind))


def may_finish(
    config: ParallelConfig, by_stage: Sequence[StageLoad], max_seconds: float, row_share: float = 1
) -> bool:
    """Return False only if no partition fits within `max_seconds`. Stages of one kind have the same load.

    With laps that is a guess. A rank has `row_share` of each row for which the loads' `activations` stand.
    """
    own_rows = config.microbatch_rows * row_share
    loads = {id(load): load for load in by_stage}
    if config.schedule.laps > 1:
        return may_finish_in_laps(config, list(loads.values()), max_seconds, own_rows)
    in_flight = [microbatches_held(config, stage) for stage in range(config.pp)]
    room_bytes = room_by_stage(config)
    for load in loads.values():
        if load.activations:
            rows = np.where([each is load for each in by_stage], in_flight, 0) * own_rows
            room_bytes = room_bytes - rows * load.activations.narrowest.around_stages(config.pp)
    if room_bytes.min() < 0:
        return False

    least = _Passes.least_of(list(loads.values()))
    kinds = {
        key: _Kind(
            config, load, _Passes.least_of([load]) if len(loads) > 1 else least, least, max_seconds, own_rows
        )
        for key, load in loads.items()
    }
    stages = list(zip((kinds[id(load)] for load in by_stage), in_flight, room_bytes.tolist()))
    first_once_s = 0.0
    for _ in range(_ROUNDS):
        stop, length = len(least.forward_s) - 1, _USUAL_READS
        for kind, held, room in stages[:0:-1]:
            first = _least_first(kind.can_take(held, room, stop, first_once_s), stop, length)
            stop, length = first, stop - first
            if not stop:
                return True
        kind, held, room = stages[0]
        if not kind.can_take(held, room, stop, first_once_s)(0):
            return False
        if kind.once_s[stop] <= first_once_s or not config.schedule.is_plain:
            break
        first_once_s = kind.once_s[stop]
    return True


def _least_first(can_begin_at: Callable[[int], bool], stop: int, usual_length: int) -> int:
    """Return the earliest read with which a stage can begin, or `stop` if it can take nothing."""
    nearby = max(stop - usual_length - 2, 0)
    if can_begin_at(nearby):
        return bisect_left(range(stop), True, 0, nearby, key=can_begin_at)
    return bisect_left(range(stop), True, min(nearby + 1, stop), stop, key=can_begin_at)


class _Kind:
    """The conditions on the stages that have one load. `least` is for the other stages, of any kind."""

    def __init__(
        self,
        config: ParallelConfig,
        load: StageLoad,
        own: _Passes,
        least: _Passes,
        max_seconds: float,
        rows: float,
    ) -> None:
        self._own, self._least, self._activations = own, least, load.activations
        self.once_s, self._lasting_bytes = sums(load.once_s), sums(load.lasting_bytes)
        self._early_sum_s = sums(0 * load.once_s if load.early_sum_s is None else load.early_sum_s)
        self._max_s, self._rows = max_seconds * ROUNDING, rows
        self._microbatches, self._is_one_f_one_b = config.microbatches, is_one_f_one_b(config.workload)
        self._bubble_share = config.schedule.bubble_share

    def can_take(
        self, in_flight: int, room_bytes: float, stop: int, first_once_s: float
    ) -> Callable[[int], bool]:
        """Return the test of whether a stage can run from a read to `stop`."""
        own, least, activations, rows = self._own, self._least, self._activations, self._rows
        microbatches, share = self._microbatches, self._bubble_share
        total_s = least.forward_s[-1] + least.backward_s[-1]
        later_s = least.forward_s[-1] - least.forward_s[stop] + least.backward_s[-1] - least.backward_s[stop]
        room_bytes = room_bytes * ROUNDING - self._lasting_bytes[stop]

        def can_begin_at(first: int) -> bool:
            row_room_bytes = (room_bytes + self._lasting_bytes[first]) / (in_flight * rows)
            if row_room_bytes < 0:
                return False
            if activations:
                saved, price, priced = activations[:3]
                if saved.to_stop[stop] - saved.to_first[first] > row_room_bytes:
                    return False
                row_s = priced.to_stop[stop] - priced.to_first[first] - price * row_room_bytes
                before_s = least.row_s[first] if share == 1 else share * (least.row_s[-1] - row_s)
                if rows * (before_s + microbatches * row_s) + first_once_s > self._max_s:
                    return False
            forward_s = own.forward_s[stop] - own.forward_s[first]
            backward_s = own.backward_s[stop] - own.backward_s[first]
            both_s = forward_s + backward_s
            if share < 1:
                once_s = self.once_s[stop] - self.once_s[first]
                path_s = least.forward_s[first] + microbatches * both_s + once_s
                return max(path_s, share * total_s + (microbatches - share) * both_s) <= self._max_s
            queueing_s = max(forward_s, backward_s) if self._is_one_f_one_b else both_s
            stay_s = max(microbatches * both_s, both_s + later_s + (microbatches - 1) * queueing_s)
            if self._is_one_f_one_b and microbatches > in_flight:
                stay_s = max(stay_s, (1 + microbatches - in_flight) * both_s + 2 * later_s)
            unhidden_s = max(self._early_sum_s[stop] - self._early_sum_s[first] - backward_s, 0)
            after_s = max(
                self.once_s[stop] - self.once_s[first] + unhidden_s, least.backward_s[first] + first_once_s
            )
            return least.forward_s[first] + stay_s + after_s <= self._max_s

        return can_begin_at
