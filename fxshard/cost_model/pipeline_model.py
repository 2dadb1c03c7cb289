"""Prices whole layouts. Each stage has the cost model of its own tensor group.

Every lowering reads the weights in the same order, so a boundary is the index of a read in all of them. Their
positions differ, and so may their blocks. The pipeline's blocks are those of one model after another.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from typing import NamedTuple

import numpy as np

from fxshard.cost_model.arrays import Array
from fxshard.cost_model.estimate import Estimate
from fxshard.cost_model.host_time import one_thread_seconds, turn_taking_seconds
from fxshard.cost_model.keeping.offload import NO_OFFLOAD, Offload
from fxshard.cost_model.laps import interleaved_stage_costs, weights_by_stage
from fxshard.cost_model.model import CostModel
from fxshard.cost_model.network import all_reduce_factor
from fxshard.cost_model.parallel_config import ParallelConfig, is_one_f_one_b
from fxshard.cost_model.reshards import Crossings, Reshards, plain_boundaries, tied_shares
from fxshard.cost_model.segment_costs import SegmentCosts
from fxshard.cost_model.segments import Segments
from fxshard.cost_model.stage_costs import StageCosts, costs_as_stages, least_once_seconds


@dataclass(frozen=True, eq=False)
class StageKind:
    """The stages that have one cost model. Its methods take the pipeline's masks, and its configuration."""

    model: CostModel
    stages: tuple[int, ...]
    blocks: slice  # the model's, among the pipeline's

    def config(self, config: ParallelConfig) -> ParallelConfig:
        """Return the configuration that the model takes."""
        return config if len(self.stages) == config.pp else config.at_stage(self.stages[0])

    def offload(self, offload: Offload) -> Offload:
        """Return the offload with the model's own numbers for the blocks."""
        start, stop = self.blocks.start, self.blocks.stop
        blocks = frozenset(block - start for block in offload.activations if start <= block < stop)
        return offload if blocks == offload.activations else replace(offload, activations=blocks)

    def segment_costs(
        self,
        config: ParallelConfig,
        first_reads: Array,
        recomputed: Array,
        offload: Offload,
        tp_rank: int | None = None,
    ) -> SegmentCosts:
        return self.model.segment_costs(
            self.config(config), first_reads, recomputed[self.blocks], tp_rank, self.offload(offload)
        )


class _ThreadSeconds(NamedTuple):
    """The two things that a step in one process takes at least. Each is a sum over the stages."""

    launching: float
    turn_taking: float


class PipelineModel:
    """`unsharded` gives the model of a single GPU, on whose graph boundaries between widths are named.

    `by_replica` has each stage's model, for the priced replica and then for its `unlike_replicas`. Stages are
    of one kind only if they are so in all of these, so that their blocks have the same numbers in all.
    """

    def __init__(
        self, by_replica: Sequence[Sequence[CostModel]], unsharded: Callable[[], CostModel], replica: int = 0
    ) -> None:
        self.unsharded, self.block_count = unsharded, 0
        by_stage = list(zip(*by_replica))
        kinds: dict[tuple[CostModel, ...], StageKind] = {}
        for models in dict.fromkeys(by_stage):
            stages = tuple(stage for stage, of_stage in enumerate(by_stage) if of_stage == models)
            blocks = slice(self.block_count, self.block_count + models[replica].graph.block_count)
            kinds[models], self.block_count = StageKind(models[replica], stages, blocks), blocks.stop
        self.kinds = tuple(kinds.values())
        self.kind_of_stage = tuple(kinds[models] for models in by_stage)
        self.widest = max(by_replica[replica], key=lambda model: model.graph.tp)  # for what all agree on
        others = range(1, len(by_replica)) if replica == 0 else ()
        self._others = [PipelineModel(by_replica, unsharded, other) for other in others]

    def replicas(self, config: ParallelConfig) -> list[tuple["PipelineModel", ParallelConfig]]:
        """Return the model and the configuration of the priced replica, and of each that is unlike it."""
        return [(self, config), *zip(self._others, config.unlike_replicas, strict=True)]

    def blocks_by_stage(self, first_reads: Sequence[int]) -> list[Array]:
        """Return the block of each read of each stage, in all of its laps."""
        blocks, pp = self.blocks_by_virtual_stage(first_reads), len(self.kind_of_stage)
        return [np.concatenate(blocks[stage::pp]) for stage in range(pp)]

    def blocks_by_virtual_stage(self, first_reads: Sequence[int]) -> list[Array]:
        stops = *first_reads[1:], None
        return [
            kind.blocks.start + kind.model.graph.block_of_read[first:stop]
            for kind, first, stop in zip(cycle(self.kind_of_stage), first_reads, stops)
        ]

    def crossings(self, config: ParallelConfig) -> Crossings | None:
        """Return what would cross a boundary between widths before each read, or None if there is none."""
        if config.has_equal_widths:
            return None
        model = self.unsharded()
        return Crossings.of(model.graph, model.node_costs(config.on_one_gpu()))

    @cached_property
    def is_plain_boundary(self) -> Array:
        """A mask of the reads before which a boundary between widths is priced exactly."""
        return plain_boundaries(self.unsharded().graph, (kind.model.graph for kind in self.kinds))

    def estimate(
        self,
        config: ParallelConfig,
        first_reads: tuple[int, ...],
        recomputed: Array,
        offload: Offload | None = None,
    ) -> Estimate:
        """Price a layout, for every rank. Without `offload` it has the least that the request allows."""
        offload = self.least_offload(config) if offload is None else offload
        layouts = [
            model._estimate_replica(at_replica, first_reads, recomputed, offload)
            for model, at_replica in self.replicas(config)
        ]
        if len(layouts) == 1:
            return layouts[0]
        one_thread_s = sum(_part_of_replicas(each.config) * each.one_thread_s for each in layouts)
        first, *others = (replace(each, one_thread_s=one_thread_s) for each in layouts)
        return replace(first, others=tuple(others))

    def _estimate_replica(
        self, config: ParallelConfig, first_reads: tuple[int, ...], recomputed: Array, offload: Offload
    ) -> Estimate:
        output_bytes, crossings = self.widest.batch_output_bytes(config), self.crossings(config)
        edges = np.array([*first_reads, -1])
        costs: dict[int, StageCosts] = {}
        tied_bytes = self._tied_across_widths(config, first_reads, offload)
        for kind in self.kinds:
            tables, at_stage = (
                kind.segment_costs(config, edges[:-1], recomputed, offload),
                kind.config(config),
            )
            if config.schedule.laps > 1:
                costs |= _interleaved(kind, at_stage, edges, tables, offload, crossings, tied_bytes)
                continue
            for stage in kind.stages:
                reshards = Reshards.around(crossings, edges[stage], edges[stage + 1])
                run = tables.of_segment(stage)
                if stage in tied_bytes:
                    run = replace(run, tied_traffic_bytes=run.tied_traffic_bytes + tied_bytes[stage])
                (costs[stage],) = costs_as_stages(at_stage, run, [stage], output_bytes, reshards)
        stages = tuple(costs[stage] for stage in range(config.pp))
        one_thread_s = self._one_thread_seconds(config, first_reads, recomputed, offload)
        return Estimate(
            config, first_reads, recomputed, stages, one_thread_s, offload, self.widest.returned_bytes(config)
        )

    def _tied_across_widths(
        self, config: ParallelConfig, first_reads: tuple[int, ...], offload: Offload
    ) -> dict[int, Array]:
        """Return by stage what tied gradients send beyond the tables, which have an all-reduce for them."""
        added_bytes: dict[int, Array] = {}
        if config.has_equal_widths:
            return added_bytes
        replicas = 1 if config.divides_weights else config.replicas
        for row, name, reads in self._tied_weights:
            kinds = {
                stage: self.kind_of_stage[stage]
                for stage in ((bisect_right(first_reads, read) - 1) % config.pp for read in reads)
            }
            widths = {stage: config.widths[stage] for stage in kinds}
            if len(set(widths.values())) == 1:
                continue
            shards = {stage: kind.model.shards.get(name) for stage, kind in kinds.items()}
            in_tables = all_reduce_factor(replicas * len(kinds)) - all_reduce_factor(replicas)
            for stage, shares in tied_shares(shards, widths).items():
                kept = kinds[stage].model.kept_weights(config, kinds[stage].offload(offload))
                added_bytes[stage] = (
                    added_bytes.get(stage, 0) + (shares - in_tables) * kept.owners.gradient_bytes[row]
                )
        return added_bytes

    @cached_property
    def _tied_weights(self) -> list[tuple[int, str, list[int]]]:
        """The row, the name and the reads of each trained weight that is read more than once."""
        parameters = self.widest.parameters
        return [
            (row, name, reads)
            for row, (name, reads) in enumerate(parameters.reads.items())
            if len(reads) > 1 and parameters.is_trained[row]
        ]

    def estimate_as(self, layout: Estimate, config: ParallelConfig) -> Estimate:
        """Price the same boundaries, recomputation and offload under another request."""
        return self.estimate(config, layout.first_reads, layout.recomputed, layout.offload)

    def estimate_by_replica(self, layout: Estimate) -> list[Estimate]:
        """Return the layout as each replica runs it, for its memory. The search prices one of those alike.

        Where replicas divide the weights, activations are so much of what they hold that it shows if the
        later ones have a row less. Outside `train_step` all of them hold the whole batch's outputs. In a
        generation it shows in the cache.
        """
        config, workload = layout.config, layout.config.workload
        if layout.others:
            return [layout.of_replica(dp_rank) for dp_rank in range(config.replicas)]
        rows, extra_rows = divmod(workload.batch, config.dp)
        longer = extra_rows * config.cp
        if longer and workload.mode == "generate":
            shorter = self.estimate_as(layout, config.at_replica(longer))
            return [layout] * longer + [shorter] * (config.replicas - longer)
        if not (longer and config.runs_in_step and is_one_f_one_b(workload)):
            return [layout] * config.replicas
        request = replace(config.request, workload=replace(workload, batch=rows * config.dp))
        shorter = self.estimate_as(layout, replace(config, request=request))
        return [layout] * longer + [shorter] * (config.replicas - longer)

    def sent_bytes(self, layout: Estimate) -> Array:
        """Return a layout's `sent_bytes`, with each rank of a context group priced for itself."""
        sent_bytes, cp = layout.sent_bytes.copy(), layout.config.cp
        for cp_rank in range(1, cp):
            at_cp_rank = self.estimate_as(layout, replace(layout.config, cp_rank=cp_rank))
            sent_bytes[cp_rank::cp] = at_cp_rank.sent_bytes[cp_rank::cp]
        return sent_bytes

    def step_seconds_under(self, layout: Estimate, executor: str) -> float:
        """Return the step time of the same layout under an executor."""
        return self.estimate_as(layout, layout.config.with_executor(executor)).step_s

    def least_offload(self, config: ParallelConfig) -> Offload:
        return self.full_offload if config.request.offload == "full" else NO_OFFLOAD

    def most_offload(self, config: ParallelConfig) -> Offload:
        return self.full_offload if config.offloads_to_fit else self.least_offload(config)

    @cached_property
    def full_offload(self) -> Offload:
        weights = frozenset(range(len(self.widest.parameters.reads)))
        blocks = frozenset(range(self.block_count if self.widest.graph.has_backward else 0))
        return Offload(weights, weights, blocks)

    def least_one_thread_seconds(self, config: ParallelConfig, recomputed: Array, offload: Offload) -> float:
        """Return the least that a step takes in one process, whatever its boundaries, or 0 under torchrun."""
        return sum(
            _part_of_replicas(at_replica) * model._least_thread_seconds(at_replica, recomputed, offload)
            for model, at_replica in self.replicas(config)
        )

    def _least_thread_seconds(self, config: ParallelConfig, recomputed: Array, offload: Offload) -> float:
        if not config.is_one_process:
            return 0.0
        by_kind = [_thread_seconds(kind, config, recomputed, offload) for kind in self.kinds]
        return float(np.min(by_kind, 0).max())

    def _one_thread_seconds(
        self, config: ParallelConfig, first_reads: tuple[int, ...], recomputed: Array, offload: Offload
    ) -> float:
        if not config.is_one_process or len(self.kinds) == 1:
            return self._least_thread_seconds(config, recomputed, offload)
        by_kind = [
            _thread_seconds(kind, config, recomputed, offload, is_run)
            for kind, is_run in self._positions_run(first_reads)
        ]
        return float(np.sum(by_kind, 0).max())

    def _positions_run(self, first_reads: tuple[int, ...]) -> Iterator[tuple[StageKind, Array]]:
        """Yield each kind with the mask of the positions in its graph that its stages run."""
        for kind in self.kinds:
            graph = kind.model.graph
            stages = Segments(graph.start_of_read[np.array(first_reads)], len(graph.nodes))
            yield kind, np.isin(stages.of_position % len(self.kind_of_stage), kind.stages)


def _interleaved(
    kind: StageKind,
    config: ParallelConfig,
    edges: Array,
    tables: SegmentCosts,
    offload: Offload,
    crossings: Crossings | None,
    tied_bytes: dict[int, Array],
) -> dict[int, StageCosts]:
    """Return the costs of a kind's stages, from tables whose segments are the virtual stages."""
    model, costs = kind.model, {}
    segments = Segments(model.graph.start_of_read[edges[:-1]], len(model.graph.nodes))
    weights = weights_by_stage(config, model.kept_weights(config, kind.offload(offload)), segments)
    for stage in kind.stages:
        laps = range(stage, config.virtual_stages, config.pp)
        own = {name: table[stage, stage] for name, table in weights.items()}
        own["tied_traffic_bytes"] = own["tied_traffic_bytes"] + tied_bytes.get(stage, 0)
        runs = [tables.of_segment(each) for each in laps]
        reshards = [Reshards.around(crossings, edges[each], edges[each + 1]) for each in laps]
        costs[stage] = interleaved_stage_costs(
            config, stage, runs, reshards, own, model.batch_output_bytes(config)
        )
    return costs


def _part_of_replicas(config: ParallelConfig) -> float:
    """One process's time is priced as if all replicas were like one. This is the part of them that are."""
    return len(config.like_replicas) / config.replicas


def _thread_seconds(
    kind: StageKind, config: ParallelConfig, recomputed: Array, offload: Offload, is_run: Array | None = None
) -> _ThreadSeconds:
    """Return what one process spends on a kind's graph, or on the positions of a mask."""
    model, config = kind.model, kind.config(config)
    recomputed, offload = recomputed[kind.blocks], kind.offload(offload)
    kept, times = model.kept_weights(config, offload), model.node_times(config, recomputed, offload)
    is_held = model.parameters.is_trained
    if is_run is not None:
        times = times.scaled(is_run)
        is_held = is_held & is_run[model.parameters.uses.first_of_each_item().position]
    is_recomputed = model.graph.recomputed_nodes(recomputed)
    held_bytes = (
        nbytes[is_held].sum(0) for nbytes in (kept.owners.gradient_bytes, kept.owners.expert_gradient_bytes)
    )
    once_s = least_once_seconds(config, *held_bytes).sum()
    launching_s = one_thread_seconds(config, times, is_recomputed, int(is_held.sum()), once_s)
    has_host_gradients = bool(kept.on_host.gradient_bytes.any())
    if not (config.runs_in_step or has_host_gradients):
        return _ThreadSeconds(launching_s, 0.0)
    return _ThreadSeconds(launching_s, turn_taking_seconds(config, times, is_recomputed, has_host_gradients))
