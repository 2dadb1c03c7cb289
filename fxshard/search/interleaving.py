"""Chooses the boundaries of the interleaved schedule's virtual stages.

The schedule has little slack, so all of its passes should take equally long. If stage `s` takes `c[s]` for
the whole graph and `t` for a run, then `sum(t ** 2 / c[s])` is least just where the `t` are equal. That is a
sum over the runs, which dynamic programming minimises.

A stage's memory depends on all of its runs, so it is only seen in the priced layout. A stage that has to
recompute, or that overflows, then counts as slower, and the boundaries are chosen again. That only moves work
between the stages, so it is not tried where all of them overflow, or all are too slow.
"""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from fxshard.cost_model import step_time
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.estimate import Estimate
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.pipeline_model import PipelineModel
from fxshard.search import partition_dp, recomputation

_ATTEMPTS = 3
_ESTIMATE_ERROR = 1.02  # of times that leave out the slower ranks, or recompute a fraction of a stage
_TINY = 1e-30


class _Attempt(NamedTuple):
    """The least of these is the best."""

    utilisation: float  # with all that may be recomputed, or the limit if it is within that
    step_s: float  # by the closed form
    first_reads: tuple[int, ...]
    balanced_s: float  # the least step that moving its boundaries could give


def balanced_layout(
    model: PipelineModel,
    config: ParallelConfig,
    candidates: Array,
    beginnings: Sequence[Array],
    max_seconds: float = math.inf,
    max_utilisation: float = 1.0,
) -> Estimate | None:
    """Return the layout, or None if it is over a limit. A `max_utilisation` of 0 asks for the least full.

    `beginnings` has for each virtual stage a mask of the candidates that it may begin with.
    """
    if len(candidates) < config.virtual_stages:
        return None
    masks, offload = recomputation.extremes(model, config), model.most_offload(config)
    runs = _Runs(model, config, candidates, beginnings)
    slowdowns, attempts = np.ones(config.pp), list[_Attempt]()
    for _ in range(_ATTEMPTS):
        if (partition := runs.balanced(slowdowns)) is None:
            return None
        first_reads = tuple(map(int, candidates[partition]))
        if any(attempt.first_reads == first_reads for attempt in attempts):
            break
        if not attempts and runs.least_seconds(partition) > max_seconds * _ESTIMATE_ERROR:
            return None
        plain = model.estimate(config, first_reads, masks[0], offload)
        if not attempts and plain.utilisation <= max_utilisation:
            return plain
        lean = model.estimate(config, first_reads, masks[-1], offload) if masks[1:] else plain
        plain_s, fitted_s = plain.microbatch_seconds, _seconds_to_fit(plain, lean)
        utilisation = max(min(plain.utilisation, lean.utilisation), max_utilisation)
        step_s = step_time.least_partition_seconds(config, fitted_s)
        attempts.append(_Attempt(utilisation, step_s, first_reads, _least_balanced_seconds(plain, fitted_s)))
        overflow = lean.stage_utilisation
        all_overflow = 0 < max_utilisation < np.minimum(plain.stage_utilisation, overflow).min()
        if all_overflow or attempts[-1].balanced_s > max_seconds * _ESTIMATE_ERROR:
            break
        recomputing = np.maximum(fitted_s / np.maximum(plain_s, _TINY), 1)
        slowdowns = np.where(overflow > 1, np.maximum(slowdowns, recomputing) * overflow, recomputing)
    best = min(attempts)
    if (
        0 < max_utilisation < best.utilisation
        or max(best.step_s, best.balanced_s) > max_seconds * _ESTIMATE_ERROR
    ):
        return None
    return recomputation.recompute_to_fit(model, config, best.first_reads, max_utilisation, offload)


def _least_balanced_seconds(layout: Estimate, microbatch_s: Array) -> float:
    """Return the least step if every stage became as fast as the fastest, in its passes and after them."""
    config, once_s = layout.config, min(stage.reduce_gradients for stage in layout.stage_seconds)
    return step_time.least_partition_seconds(config, np.full(config.pp, microbatch_s.min())) + once_s


def _seconds_to_fit(plain: Estimate, lean: Estimate) -> Array:
    """Return each stage's time for a microbatch, if it recomputes just the fraction that it must."""
    freed = np.maximum(plain.stage_utilisation - lean.stage_utilisation, _TINY)
    fraction = np.clip((plain.stage_utilisation - 1) / freed, 0, 1)
    return plain.microbatch_seconds + fraction * (lean.microbatch_seconds - plain.microbatch_seconds)


class _Runs:
    """The times of all runs between the candidates, on each stage, as tables for `partition_dp`."""

    def __init__(
        self, model: PipelineModel, config: ParallelConfig, candidates: Array, beginnings: Sequence[Array]
    ) -> None:
        self._config, self._beginnings = config, beginnings
        recomputed, offload = recomputation.extremes(model, config)[0], model.most_offload(config)
        first, length = np.indices((len(candidates),) * 2)
        last, link = np.minimum(first + length, len(candidates) - 1), config.boundary_link(config.pp - 1)
        seconds, with_transfers, whole_s = {}, {}, {}
        for kind in model.kinds:
            runs = kind.segment_costs(config, candidates, recomputed, offload, tp_rank=0)
            passes_s = (runs.forward_s + runs.backward_s)[..., 0]
            # Half of the time of its transfers counts for a run, so that boundaries go where few bytes cross.
            transfers_s = link.seconds(runs.inbound_bytes + runs.outbound_bytes)[..., 0]
            seconds[kind] = np.where(first + length == last, passes_s[first, last], np.inf)
            with_transfers[kind] = seconds[kind] + transfers_s[first, last]
            whole_s[kind] = max(passes_s[0, -1], _TINY)
        self._seconds = [seconds[kind] for kind in model.kind_of_stage]
        squares = {kind: np.asfortranarray(with_transfers[kind] ** 2 / whole_s[kind]) for kind in model.kinds}
        self._squares = [squares[kind] for kind in model.kind_of_stage]

    def balanced(self, slowdowns: Array) -> partition_dp.Partition | None:
        by_stage = [squares if by == 1 else squares * by for squares, by in zip(self._squares, slowdowns)]
        return partition_dp.least_total(
            [
                squares if may_begin.all() else squares + np.where(may_begin, 0, np.inf)[:, None]
                for squares, may_begin in zip(cycle(by_stage), self._beginnings)
            ]
        )

    def least_seconds(self, partition: partition_dp.Partition) -> float:
        config = self._config
        by_lap = partition_dp.costs_along(self._seconds * config.schedule.laps, partition)
        microbatch_s = step_time.imbalance_factor(config) * by_lap.reshape(-1, config.pp).sum(0)
        return step_time.least_partition_seconds(config, microbatch_s)
