"""Chooses the stage boundaries of one parallel configuration, for each of the three objectives.

    least_time      minimise the step time        such that every rank fits
    least_traffic   minimise the bytes sent       such that every rank fits, the step is in time, and
                                                  the slowest stage is within `slack` of the best balance
    least_memory    minimise the highest memory utilisation

Every run between two candidate boundaries is priced as every stage, for the tensor group's fullest rank, with
nothing recomputed (utilisation `u0`, time `t0`) and with everything (`u1`, `t1`). To stay within a limit `u`
a stage is taken to recompute a fraction of itself:

    fraction = clip((u0 - u) / (u0 - u1), 0, 1)
    time     = t0 + fraction * (t1 - t0)

Where a configuration offloads to fit, both ends recompute all that they may, and they are those of offloading
nothing and everything.

`partition_dp` chooses by these tables, and by the nominal step time. Its choice is then priced exactly, for
every rank and in whole blocks, and its step is simulated. The interleaved schedule has a module of its own.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fxshard.cost_model import step_time
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.estimate import TIE, Estimate
from fxshard.cost_model.keeping.offload import Offload
from fxshard.cost_model.optimizer_costs import optimizer_bytes
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.pipeline_model import PipelineModel, StageKind
from fxshard.cost_model.reshards import Reshards
from fxshard.cost_model.segment_costs import SegmentCosts
from fxshard.cost_model.stage_costs import StageCosts, costs_as_stages, surroundings
from fxshard.cost_model.stage_memory import microbatches_held, stage_memory
from fxshard.passes.pipeline import NEVER
from fxshard.search import interleaving, offloading, partition_dp, recomputation
from fxshard.search.partition_dp import Partition, StageTables

_CANDIDATES = 160  # boundaries tried in a deep model, besides the starts of blocks; tables grow as its square
_MIN_CANDIDATES_PER_STAGE = 3
_MAX_IMBALANCE = 6  # no stage takes more than this many times an even part of the weights or the time...
_MIN_LONGEST_RUN = 3  # ...unless that is less than this many of the largest segment
_TABLE_ERROR = 1.02  # the tables recompute a fraction of a stage, where a layout recomputes whole blocks
_ATTEMPTS = 4  # to find boundaries that fit every rank, and not only the one in the tables
_RETRY_MARGIN = 1.002
_TINY = 1e-30

# To a mask of the runs, from their seconds, the least of all stages together, and of those after each run.
_RunFilter = Callable[[Array, float, Array], Array]


def candidate_boundaries(model: PipelineModel, pp: int) -> Array:
    """Return the reads with which a stage may begin.

    A deep model is divided into stretches, half by bytes of weights and half by count of reads. It keeps the
    boundary of each stretch that the fewest bytes cross, and the start of every block.
    """
    graph, parameters = model.widest.graph, model.widest.parameters
    widths = list(map(max, zip(*(kind.model.graph.boundaries.widths for kind in model.kinds))))
    usable = np.array([0] + [read for read in range(1, len(widths)) if widths[read] < NEVER])
    stretches = max(_CANDIDATES, _MIN_CANDIDATES_PER_STAGE * pp)
    if len(usable) <= stretches:
        return usable
    weight, position = parameters.uses
    read_of_use = np.searchsorted(graph.start_of_read, position)
    read_bytes = np.bincount(read_of_use, parameters.weight_bytes[weight, 0], len(widths))
    progress_by_bytes = (np.cumsum(read_bytes) - read_bytes)[usable] / read_bytes.sum()
    progress_by_count = np.arange(len(usable)) / len(usable)
    narrowest: dict[int, int] = {}
    for read, stretch in zip(usable, ((progress_by_bytes + progress_by_count) / 2 * stretches).astype(int)):
        if stretch not in narrowest or widths[read] < widths[narrowest[stretch]]:
            narrowest[stretch] = read
    block_starts = np.flatnonzero(np.diff(graph.block_of_read)) + 1
    return np.union1d([0, *narrowest.values()], np.intersect1d(block_starts, usable))


def allowed_beginnings(model: PipelineModel, config: ParallelConfig, candidates: Array) -> list[Array]:
    """Return for each virtual stage a mask of the candidates that it may begin with.

    The width, or the ranks' capacities, change only at plain boundaries, if there are enough for all stages.
    Under expert parallelism no stage begins inside a layer of experts, whose rows would travel twice.
    """
    groups: Sequence[object] = (config.capacities or config.widths) * config.schedule.laps
    anywhere = np.ones(len(candidates), bool)
    if config.expert_parallel:
        anywhere = ~model.widest.graph.is_inside_experts[candidates]
    if (outside_chunks := anywhere & ~model.widest.graph.is_inside_chunks[candidates]).sum() >= len(groups):
        anywhere = outside_chunks
    if len(set(groups)) == 1 or (is_plain := anywhere & model.is_plain_boundary[candidates]).sum() < len(
        groups
    ):
        return [anywhere] * len(groups)
    return [anywhere, *(anywhere if before == after else is_plain for before, after in pairwise(groups))]


def least_time(
    model: PipelineModel, config: ParallelConfig, max_seconds: float = math.inf
) -> Estimate | None:
    """Return the fastest layout, if it fits and takes at most `max_seconds`. It is the same for any."""

    def fastest_of_runs_within(limit_s: float) -> Estimate | None:
        def may_be_in_time(seconds: Array, total_s: float, later_s: Array) -> Array:
            least_s = step_time.least_step_seconds(config, total_s, seconds, later_s, stage=0)
            return least_s <= limit_s * _TABLE_ERROR

        runs = _price_runs(model, config, may_be_in_time)
        return None if runs is None else runs.solve(partition_dp.least_time, max_seconds)

    if config.pp == 1:
        estimate = _fitted(model, config, (0,), max_seconds=max_seconds)
    elif config.schedule.laps > 1:
        estimate = _interleaved(model, config, max_seconds=max_seconds)
    else:
        estimate = fastest_of_runs_within(max_seconds)
        if (
            estimate
            and estimate.nominal_s > max_seconds * _TABLE_ERROR
            and estimate.takes_at_most(max_seconds)
        ):
            estimate = fastest_of_runs_within(estimate.nominal_s)  # a run left out may be nominally faster
    return estimate if estimate and estimate.fits and estimate.takes_at_most(max_seconds) else None


class Deadline(NamedTuple):
    """The longest that a step may take by the simulator, and by the nominal time that guides the DP."""

    simulated_s: float
    nominal_s: float


def least_traffic(
    model: PipelineModel, config: ParallelConfig, deadline: Deadline, max_bytes: float = math.inf
) -> Estimate | None:
    """Return the balanced layout that sends the fewest bytes by the deadline, if any fits.

    It may also give None for one that sends more than `max_bytes`. There are several stages, of one lap.
    """

    def may_be_in_time(seconds: Array, total_s: float, later_s: Array) -> Array:
        share = config.schedule.bubble_share
        nominal_s = share * total_s + step_time.pace_seconds(seconds, 0.0, config.microbatches, share)
        return nominal_s <= deadline.nominal_s * _TABLE_ERROR

    def fewest_bytes(stages: list[StageTables]) -> Partition | None:
        return partition_dp.least_traffic(
            partition_dp.balanced(stages, config.request.slack), deadline.nominal_s
        )

    def fastest(stages: list[StageTables]) -> Partition | None:
        return partition_dp.least_time(partition_dp.balanced(stages, config.request.slack))

    runs = _price_runs(model, config, may_be_in_time)
    if runs is None:
        return None
    for choose in (fewest_bytes, fastest):  # the second, if the simulator finds the first one late
        estimate = runs.solve(choose, math.inf)
        if estimate is None or estimate.comm_bytes > max_bytes * TIE:
            return None
        if estimate.takes_at_most(deadline.simulated_s):
            return estimate
    return None


def least_memory(model: PipelineModel, config: ParallelConfig) -> Estimate | None:
    """Return the layout with the lowest utilisation, whether it fits or not, or None if `pp` is too large.

    Even so, it offloads only as much as it takes to fit.
    """
    if config.pp == 1:
        return _fitted(model, config, (0,), max_utilisation=0)
    if config.schedule.laps > 1:
        return _interleaved(model, config, max_utilisation=0)
    runs = _price_runs(model, config)
    if runs is None:
        return None
    utilisation = partition_dp.least_maximum([stage.least_utilisation for stage in runs.stages])
    if not np.isfinite(utilisation):
        return None
    partition = partition_dp.least_time(runs.tables(utilisation))
    return None if partition is None else runs.estimate(partition, max_utilisation=0)


def _interleaved(
    model: PipelineModel, config: ParallelConfig, max_seconds: float = math.inf, max_utilisation: float = 1.0
) -> Estimate | None:
    candidates = candidate_boundaries(model, config.virtual_stages)
    beginnings = allowed_beginnings(model, config, candidates)
    return interleaving.balanced_layout(model, config, candidates, beginnings, max_seconds, max_utilisation)


def _fitted(
    model: PipelineModel,
    config: ParallelConfig,
    first_reads: tuple[int, ...],
    max_utilisation: float = 1.0,
    max_seconds: float = math.inf,
) -> Estimate | None:
    """Price boundaries with what they need recomputed and offloaded. It may give None for late ones."""
    if config.offloads_to_fit:
        return offloading.offload_to_fit(model, config, first_reads, max_seconds)
    return recomputation.recompute_to_fit(model, config, first_reads, max_utilisation)


@dataclass(frozen=True)
class _RunsAsStage:
    """Every run's costs as one particular stage, in the shape of `partition_dp`'s tables."""

    utilisation: Array  # u0
    lean_utilisation: Array  # u1
    seconds: Array  # t0
    lean_seconds: Array  # t1
    once_s: Array
    lean_once_s: Array | None  # None if it is the same
    sent_bytes: Array
    queueing_share: Array | float  # of the seconds, which is all of them but a generation's decoding

    @property
    def least_utilisation(self) -> Array:
        return np.minimum(self.utilisation, self.lean_utilisation)

    def beginning_with(self, may_begin: Array) -> "_RunsAsStage":
        """Return the tables without the runs whose first segment is outside a mask."""
        if may_begin.all():
            return self
        ruled_out = np.where(may_begin, 0, np.inf)[:, None]
        return replace(
            self, utilisation=self.utilisation + ruled_out, lean_utilisation=self.lean_utilisation + ruled_out
        )

    def or_worse(self, other: "_RunsAsStage", rounds: float) -> "_RunsAsStage":
        """Return the larger of each cost here and in a replica whose step has `rounds` times as many."""
        longest_run = min(self.seconds.shape[1], other.seconds.shape[1])

        def worse(own: Array, others: Array) -> Array:
            return np.maximum(own[:, :longest_run], others[:, :longest_run])

        lean_once_s = None
        if self.lean_once_s is not None and other.lean_once_s is not None:
            lean_once_s = worse(self.lean_once_s, other.lean_once_s)
        return _RunsAsStage(
            utilisation=worse(self.utilisation, other.utilisation),
            lean_utilisation=worse(self.lean_utilisation, other.lean_utilisation),
            seconds=worse(self.seconds, rounds * other.seconds),
            lean_seconds=worse(self.lean_seconds, rounds * other.lean_seconds),
            once_s=worse(self.once_s, other.once_s),
            lean_once_s=lean_once_s,
            sent_bytes=self.sent_bytes[:, :longest_run],
            queueing_share=np.broadcast_to(self.queueing_share, self.seconds.shape)[:, :longest_run],
        )

    def tables(self, max_utilisation: float, microbatches: int, bubble_share: float = 1.0) -> StageTables:
        """Return the tables, whose seconds are a stage's share of the first term of the nominal time."""
        with np.errstate(invalid="ignore"):  # a run that is ruled out is infinite in both
            freed = np.maximum(self.utilisation - self.lean_utilisation, _TINY)
            fraction = np.clip((self.utilisation - max_utilisation) / freed, 0, 1)
        seconds = self.seconds + fraction * (self.lean_seconds - self.seconds)
        once_s = self.once_s
        if self.lean_once_s is not None:
            once_s = once_s + fraction * (self.lean_once_s - once_s)
        pace = step_time.pace_seconds(seconds * self.queueing_share, once_s, microbatches, bubble_share)
        tables = StageTables(bubble_share * seconds, pace, self.sent_bytes)
        return tables.only(self.least_utilisation <= max_utilisation)


@dataclass(frozen=True)
class _PricedRuns:
    """A configuration's candidate boundaries, and the costs of the runs between them."""

    model: PipelineModel
    config: ParallelConfig
    candidates: Array
    stages: list[_RunsAsStage]
    estimates: dict[Hashable, Estimate | None] = field(default_factory=dict)  # by `estimate`'s arguments

    def tables(self, max_utilisation: float) -> list[StageTables]:
        rounds = self.config.microbatches, self.config.schedule.bubble_share
        return partition_dp.each_once(lambda stage: stage.tables(max_utilisation, *rounds), self.stages)

    def estimate(
        self, partition: Partition, max_utilisation: float = 1.0, max_seconds: float = math.inf
    ) -> Estimate | None:
        first_reads = tuple(map(int, self.candidates[partition]))
        key = first_reads, max_utilisation, max_seconds
        if key not in self.estimates:
            self.estimates[key] = _fitted(self.model, self.config, *key)
        return self.estimates[key]

    def solve(
        self, choose: Callable[[list[StageTables]], Partition | None], max_seconds: float
    ) -> Estimate | None:
        """Return the layout that `choose` picks. If a rank overflows, try again under a lower limit."""
        max_utilisation = 1.0
        for _ in range(_ATTEMPTS):
            tables = self.tables(max_utilisation)
            partition = choose(tables)
            if partition is None:
                return None
            seconds = partition_dp.costs_along([stage.seconds for stage in tables], partition)
            seconds = seconds / self.config.schedule.bubble_share
            shares = [np.broadcast_to(stage.queueing_share, stage.seconds.shape) for stage in self.stages]
            microbatch_s = seconds * partition_dp.costs_along(shares, partition)
            least_s = step_time.least_partition_seconds(self.config, microbatch_s)
            is_late = least_s + (seconds - microbatch_s).sum() > max_seconds * _TABLE_ERROR
            if is_late and not self.config.unlike_replicas:  # no one replica need be the worst in every stage
                return None
            estimate = self.estimate(partition, max_seconds=max_seconds)
            if estimate is None or estimate.utilisation <= 1:
                return estimate if estimate and estimate.fits_host else None
            max_utilisation /= estimate.utilisation * _RETRY_MARGIN
        return None


def _price_runs(
    model: PipelineModel, config: ParallelConfig, may_be_in_time: _RunFilter | None = None
) -> _PricedRuns | None:
    """Price the plausible runs as every stage. Return None if they make no partition.

    All replicas have the same boundaries, so each run counts as it is in the one where it is worst.
    """
    runs = _price_in_replica(model, config, may_be_in_time)
    for other_model, other in model.replicas(config)[1:]:
        if runs is None or (in_other := _price_in_replica(other_model, other, None)) is None:
            return None
        rounds = (other.microbatches + config.pp - 1) / (config.microbatches + config.pp - 1)
        runs = replace(runs, stages=[a.or_worse(b, rounds) for a, b in zip(runs.stages, in_other.stages)])
    return runs


def _price_in_replica(
    model: PipelineModel, config: ParallelConfig, may_be_in_time: _RunFilter | None
) -> _PricedRuns | None:
    candidates = candidate_boundaries(model, config.pp)
    if len(candidates) < config.pp:
        return None
    extremes = _extremes(model, config)
    all_runs = {
        kind: [
            kind.segment_costs(config, candidates, *extreme, _fullest_rank(kind, config))
            for extreme in extremes
        ]
        for kind in model.kinds
    }
    plausible = _plausible_runs({kind: runs[0] for kind, runs in all_runs.items()}, config, may_be_in_time)
    if may_be_in_time:  # a layout must then fit too
        plausible = {
            kind: mask & _may_fit(kind, config, all_runs[kind][-1]) for kind, mask in plausible.items()
        }
    if not _can_cover([plausible[kind] for kind in model.kind_of_stage]):
        return None
    entries = {kind: np.nonzero(is_plausible) for kind, is_plausible in plausible.items()}
    table_shape = len(candidates), max((last - first).max() for first, last in entries.values()) + 1
    crossings, next_reads = model.crossings(config), np.append(candidates[1:], -1)
    stages: dict[int, _RunsAsStage] = {}
    for kind, (first, last) in entries.items():
        selected = [runs.select(first, last, 0) for runs in all_runs[kind]]
        reshards = Reshards.around(crossings, candidates[first], next_reads[last])
        in_table = np.ravel_multi_index((first, last - first), table_shape, order="F")
        stages.update(zip(kind.stages, _as_stages(kind, config, selected, reshards, table_shape, in_table)))
    beginnings = allowed_beginnings(model, config, candidates)
    pairs = [(stages[stage], may_begin) for stage, may_begin in enumerate(beginnings)]
    unlike = {(id(runs), id(may_begin)): (runs, may_begin) for runs, may_begin in pairs}
    allowed = {key: runs.beginning_with(may_begin) for key, (runs, may_begin) in unlike.items()}
    return _PricedRuns(
        model, config, candidates, [allowed[id(runs), id(may_begin)] for runs, may_begin in pairs]
    )


def _has_even_shards(kind: StageKind, config: ParallelConfig) -> bool:
    return not config.capacities or len(set(config.capacities[kind.stages[0]])) == 1


def _fullest_rank(kind: StageKind, config: ParallelConfig) -> int:
    """Return the rank that the tables are for: that with the most weights, for its memory if they differ."""
    weight_bytes = kind.model.parameters.weight_bytes.sum(0)
    if not _has_even_shards(kind, config):
        weight_bytes = weight_bytes / config.limits_bytes[list(kind.stages), : len(weight_bytes)].min(0)
    return int(weight_bytes.argmax())


def _as_stages(
    kind: StageKind,
    config: ParallelConfig,
    extremes: list[SegmentCosts],
    reshards: Reshards | None,
    table_shape: tuple[int, int],
    entries: Array,
) -> Iterator[_RunsAsStage]:
    """Yield the tables of each of a kind's stages, in which the runs have these flat `entries`."""
    tp_rank = _fullest_rank(kind, config)
    limits = config.limits_bytes.min(1) if _has_even_shards(kind, config) else config.limits_bytes[:, tp_rank]
    config = kind.config(config).at_tp_rank(tp_rank)
    output_bytes, microbatches = kind.model.batch_output_bytes(config), config.full_microbatches.mean()
    weight = config.tp / max(config.widths)  # a stage's traffic is that of all of its ranks

    def as_table(by_run: Array, elsewhere: float = 0.0) -> Array:
        table = np.full(table_shape, elsewhere, order="F")
        table.T.ravel()[entries] = by_run
        return table

    def timed(costs: Sequence[StageCosts]) -> _RunsAsStage:
        plain, lean = costs[0], costs[-1]
        sent_bytes = plain.sent_bytes_per_microbatch * microbatches + plain.sent_bytes_per_step
        transfers_s = config.microbatches * plain.transfers_s  # as in `Estimate.nominal_s`
        queueing_share: Array | float = 1.0
        if config.workload.mode == "generate":
            shares = [
                each.microbatch_s / np.maximum(each.microbatch_s + each.decode_s, _TINY) for each in costs
            ]
            queueing_share = as_table(np.min(shares, 0), 1.0)
        return _RunsAsStage(
            utilisation=np.empty(0),
            lean_utilisation=np.empty(0),
            seconds=as_table(plain.microbatch_s + plain.decode_s),
            lean_seconds=as_table(lean.microbatch_s + lean.decode_s),
            once_s=as_table(plain.once_s + transfers_s),
            lean_once_s=as_table(lean.once_s + transfers_s) if config.offloads_to_fit else None,
            sent_bytes=as_table(weight * sent_bytes),
            queueing_share=queueing_share,
        )

    # A deep pipeline has few stages that differ in their times, and few that differ in their memory.
    places = [surroundings(config, stage) for stage in kind.stages]
    unlike = dict(zip(places, kind.stages))
    by_extreme = [costs_as_stages(config, runs, unlike.values(), output_bytes, reshards) for runs in extremes]
    times = dict(zip(unlike, map(timed, zip(*by_extreme))))
    utilisations: dict[Hashable, list[Array]] = {}
    tables: dict[Hashable, _RunsAsStage] = {}
    for stage, place in zip(kind.stages, places):
        room = microbatches_held(config, stage) if config.schedule.is_plain else stage, limits[stage]
        if room not in utilisations:
            peaks = (stage_memory(config, runs, stage, output_bytes).peak_bytes for runs in extremes)
            utilisations[room] = [as_table(peak_bytes / limits[stage], np.inf) for peak_bytes in peaks]
        if (place, room) not in tables:
            plain, lean = utilisations[room][0], utilisations[room][-1]
            tables[place, room] = replace(times[place], utilisation=plain, lean_utilisation=lean)
        yield tables[place, room]


def _extremes(model: PipelineModel, config: ParallelConfig) -> list[tuple[Array, Offload]]:
    """Return what is recomputed and offloaded at the two ends that the tables go between, or at the one."""
    masks, least = recomputation.extremes(model, config), model.least_offload(config)
    if config.offloads_to_fit:
        return [(masks[-1], least), (masks[-1], model.full_offload)]
    return [(recomputed, least) for recomputed in masks]


def _plausible_runs(
    runs: dict[StageKind, SegmentCosts], config: ParallelConfig, may_be_in_time: _RunFilter | None
) -> dict[StageKind, Array]:
    """Return masks, by [first segment, last segment], of the runs that are worth pricing as stages."""
    imbalance = step_time.imbalance_factor(config)
    queueing_s = {kind: imbalance * (each.forward_s + each.backward_s)[..., 0] for kind, each in runs.items()}
    seconds = {kind: queueing_s[kind] + each.decode_s[..., 0] for kind, each in runs.items()}
    # However the kinds share the segments, each takes at least what it adds to a run of the fastest for it.
    least_s = np.min([np.diff(table[0], prepend=0) for table in seconds.values()], 0)
    later_s = least_s.sum() - np.cumsum(least_s)
    limits_bytes = config.limits_bytes[np.isfinite(config.limits_bytes)]
    unevenness = _MAX_IMBALANCE * limits_bytes.max() / limits_bytes.min()
    fastest_s = min(table[0, -1] for table in seconds.values())
    plausible = {}
    for kind, of_kind in seconds.items():
        is_plausible = np.ones_like(of_kind, bool)
        if may_be_in_time:
            is_plausible = may_be_in_time(queueing_s[kind], least_s.sum(), later_s)
        even_part = max(
            kind.model.graph.tp / sum(config.widths), fastest_s / max(of_kind[0, -1], _TINY) / config.pp
        )
        for table in (runs[kind].weight_bytes[..., 0], of_kind):
            whole_graph, largest_segment = table[0, -1], np.diag(table).max()
            is_plausible &= table <= max(
                unevenness * even_part * whole_graph, _MIN_LONGEST_RUN * largest_segment
            )
        plausible[kind] = np.triu(is_plausible)
    return plausible


def _may_fit(kind: StageKind, config: ParallelConfig, leanest: SegmentCosts) -> Array:
    """Return a mask of the runs for whose weights, gradients, state and cache some stage has room."""
    limits_bytes = config.limits_bytes[list(kind.stages), : kind.model.graph.tp]
    gradient_bytes, expert_bytes = leanest.gradient_bytes, leanest.expert_gradient_bytes
    state_bytes, _ = optimizer_bytes(config, gradient_bytes, np.zeros(1), expert_bytes=expert_bytes)
    least_bytes = leanest.weight_bytes + gradient_bytes + state_bytes + leanest.cache_bytes
    return np.asarray(least_bytes[..., 0] <= limits_bytes.max())


def _can_cover(allowed_by_stage: list[Array]) -> bool:
    """Return whether one allowed run of each stage can reach from the first segment to the last."""
    segments, reached = len(allowed_by_stage[0]), 0

    def furthest_stops(is_allowed: Array) -> list[int]:
        return list(np.maximum.accumulate((is_allowed * np.arange(1, segments + 1)).max(1)))

    for stops in partition_dp.each_once(furthest_stops, allowed_by_stage):
        if not (stop := stops[min(reached, segments - 1)]):
            return False
        reached = max(reached, stop)
    return reached == segments
