"""The cost model's entry point. Each step is a module, and depends on more of the layout than the last:

graph_arrays, parameter_bytes   the lowered graph as arrays             given the tensor shards
node_costs                      each node's seconds and bytes           and a microbatch's sizes
  kernel_time, host_time        its kernels, and their launches         and the executor
segment_costs                   the same for each run of nodes          and boundaries, recomputation
  keeping/                      fetches, decoding, the host's share     and the ZeRO level, offload
stage_costs                     a stage's memory, time and traffic      and the parallel configuration
step_time                       the critical path of the schedule
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from torch.fx import Node

from fxshard.core.cluster import Gpu
from fxshard.core.graph import BATCH, Trace, value
from fxshard.core.plan import Plan
from fxshard.core.request import Workload
from fxshard.core.sharding import make_shard
from fxshard.core.sizes import Sizes
from fxshard.cost_model import call_sizes, step_time
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.graph_arrays import GraphArrays, graph_arrays
from fxshard.cost_model.host_time import NodeTimes, one_thread_seconds, turn_taking_seconds
from fxshard.cost_model.keeping.fetching import Fetching
from fxshard.cost_model.keeping.offload import NO_OFFLOAD, Offload, as_mask
from fxshard.cost_model.keeping.reads import WeightReads, weight_reads
from fxshard.cost_model.keeping.tables import kept_segment_costs
from fxshard.cost_model.keeping.weights import KeptWeights
from fxshard.cost_model.network import Link
from fxshard.cost_model.node_costs import NodeCosts, generation_costs, node_costs
from fxshard.cost_model.parallel_config import ParallelConfig, is_one_f_one_b
from fxshard.cost_model.parameter_bytes import ParameterBytes, WeightShard, parameter_bytes
from fxshard.cost_model.segment_costs import SegmentCosts, segment_costs, with_replicas
from fxshard.cost_model.segments import Segments
from fxshard.cost_model.stage_costs import StageCosts, least_once_seconds, stage_costs
from fxshard.frontend.workload import TracedWorkload
from fxshard.passes.lower import lower

TIE = 1 + 1e-9  # costs within this factor are equal
_MAX_CACHED_ENTRIES = 2**20  # of node costs, as positions times ranks; each is about 100 bytes
_MAX_CACHED_RUNS = 2**19  # of the search's tables; each run is about 60 bytes

_MicrobatchKey = tuple[Workload, int, Link, str]  # all that node costs depend on


@dataclass(frozen=True, eq=False)
class Estimate:
    """A layout, and what it is forecast to cost."""

    config: ParallelConfig
    first_reads: tuple[int, ...]  # the stage boundaries: each stage's first index in `Boundaries.reads`
    recomputed: Array  # a mask over the blocks
    stages: tuple[StageCosts, ...]  # their arrays are by tp_rank
    one_thread_s: float  # see `host_time.one_thread_seconds`
    offload: Offload = NO_OFFLOAD

    @cached_property
    def stage_seconds(self) -> list[step_time.StageSeconds]:
        return [stage.of_slowest_rank() for stage in self.stages]

    @cached_property
    def step_s(self) -> float:
        schedule_s = step_time.step_seconds(
            self.config.workload, self.stage_seconds, self.config.microbatches
        )
        return max(schedule_s, self.one_thread_s)

    @property
    def nominal_s(self) -> float:
        return step_time.nominal_seconds(self.stage_seconds, self.config.microbatches)

    def takes_at_most(self, seconds: float) -> bool:
        """Return whether the step is this fast. It is simulated only if its lower bound allows that."""
        if seconds == math.inf:
            return True
        stages = self.stage_seconds
        microbatch_s = np.array([stage.forward + stage.backward for stage in stages])
        # The paths of the bound end on the first stage, which then still has its gradients to reduce.
        least_s = step_time.least_partition_seconds(self.config, microbatch_s) + stages[0].reduce_gradients
        return max(least_s, self.one_thread_s) <= seconds * TIE and self.step_s <= seconds * TIE

    @cached_property
    def peak_bytes(self) -> Array:
        """The peak memory by [stage, tp_rank]."""
        return np.array([stage.memory.peak_bytes for stage in self.stages])

    @property
    def stage_utilisation(self) -> Array:
        """For each stage, the largest share of its memory limit that any of its ranks uses."""
        return (self.peak_bytes / self.config.limits_bytes).max(1)

    @property
    def utilisation(self) -> float:
        return float(self.stage_utilisation.max())

    @cached_property
    def host_bytes(self) -> float:
        """The host memory that the fullest node needs."""
        if not self.offload:
            return 0.0
        return self.config.on_fullest_node(np.array([stage.host_bytes for stage in self.stages]))

    @property
    def host_utilisation(self) -> float:
        return self.host_bytes / (self.config.request.cluster.host_memory_bytes or math.inf)

    @property
    def fits_host(self) -> bool:
        return self.host_utilisation <= 1

    @property
    def fits(self) -> bool:
        return self.utilisation <= 1 and self.fits_host

    @cached_property
    def sent_bytes(self) -> Array:
        """The bytes sent in a step, by [dp_rank, stage, tp_rank]."""
        per_microbatch = np.array([stage.sent_bytes_per_microbatch for stage in self.stages])
        per_step = np.array([stage.sent_bytes_per_step for stage in self.stages])
        microbatches = self.config.full_microbatches[:, None, None]
        returned = microbatches * np.array([stage.returned_bytes_per_microbatch for stage in self.stages])
        returned[:, :, 1:] = returned[0, 0] = 0
        return microbatches * per_microbatch + per_step + returned

    @property
    def comm_bytes(self) -> float:
        return float(self.sent_bytes.sum())

    @property
    def offload_s(self) -> float:
        """The time of a step's copies to and from the host, hidden or not, on the rank with the most."""
        most_bytes = max(float(stage.copied_bytes.max()) for stage in self.stages)
        return most_bytes / self.config.request.cluster.gpu.host_link_bytes_per_s


class CostModel:
    """Prices the layouts of one traced workload whose weights are sharded in one way over `tp` ranks."""

    def __init__(
        self,
        traced: TracedWorkload,
        tp: int,
        shards: Mapping[str, WeightShard],
        divides_batch: bool,
        gpu: Gpu,
    ) -> None:
        shardings = {
            name: make_shard(dim, traced.weights[name].shape[dim], 1, ranges)
            for name, (dim, ranges) in shards.items()
        }
        self._traced, self._shards, self._gpu = traced, shards, gpu
        self._trace = lower(traced.trace, tp, shardings, divides_batch).trace
        self._node_costs: dict[_MicrobatchKey, NodeCosts] = {}
        self._tables: dict[tuple[_MicrobatchKey, bytes, bytes, int], SegmentCosts] = {}
        self.graph = graph_arrays(self._trace, tp, traced.trainable, gpu)
        self.parameters = parameter_bytes(traced, shards, self.graph)

    def estimate(
        self,
        config: ParallelConfig,
        first_reads: tuple[int, ...],
        recomputed: Array,
        offload: Offload | None = None,
    ) -> Estimate:
        """Price a layout, for every rank. Without `offload` it has the least that the request allows."""
        offload = self.least_offload(config) if offload is None else offload
        tables = self.segment_costs(config, np.array(first_reads), recomputed, offload=offload)
        output_bytes = self.batch_output_bytes(config)
        stages = (
            stage_costs(config, tables.of_segment(stage), stage, output_bytes) for stage in range(config.pp)
        )
        one_thread_s = self.one_thread_seconds(config, recomputed, offload)
        return Estimate(config, first_reads, recomputed, tuple(stages), one_thread_s, offload)

    def estimate_as(self, layout: Estimate, config: ParallelConfig) -> Estimate:
        """Price the same boundaries, recomputation and offload under another request."""
        return self.estimate(config, layout.first_reads, layout.recomputed, layout.offload)

    def estimate_by_replica(self, layout: Estimate) -> list[Estimate]:
        """Return the layout as each replica runs it, for its memory. The search prices only the first.

        Where replicas divide the weights, activations are so much of what they hold that it shows if the
        later ones have a row less. Outside `train_step` all of them hold the whole batch's outputs.
        """
        config, workload = layout.config, layout.config.workload
        rows, longer = divmod(workload.batch, config.dp)
        if not (longer and config.divides_weights and is_one_f_one_b(workload)):
            return [layout] * config.dp
        request = replace(config.request, workload=replace(workload, batch=rows * config.dp))
        shorter = self.estimate_as(layout, replace(config, request=request))
        return [layout] * longer + [shorter] * (config.dp - longer)

    def least_offload(self, config: ParallelConfig) -> Offload:
        return self.full_offload if config.request.offload == "full" else NO_OFFLOAD

    def most_offload(self, config: ParallelConfig) -> Offload:
        return self.full_offload if config.offloads_to_fit else self.least_offload(config)

    @cached_property
    def full_offload(self) -> Offload:
        weights = frozenset(range(len(self.parameters.reads)))
        blocks = frozenset(range(self.graph.block_count if self.graph.has_backward else 0))
        return Offload(weights, weights, blocks)

    def kept_weights(self, config: ParallelConfig, offload: Offload) -> KeptWeights:
        if config.divides_weights:
            return _kept_weights(self.parameters, config.dp, config.zero, offload)
        return _kept_weights(self.parameters, 1, 0, offload)

    def keeps_plainly(self, config: ParallelConfig, offload: Offload) -> bool:
        return not (config.divides_weights or offload or self.parameters.encodings)

    def fetching(self, config: ParallelConfig, recomputed: Array, offload: Offload) -> Fetching | None:
        """Return a layout's fetches, or None if its graph reads only plain weights."""
        if self.keeps_plainly(config, offload):
            return None
        runs_per_token = self._runs_per_token if config.workload.mode == "generate" else None
        kept = self.kept_weights(config, offload)
        return Fetching.of(config, self.graph, kept, self._weight_reads, recomputed, runs_per_token)

    @cached_property
    def _weight_reads(self) -> WeightReads:
        return weight_reads(self._traced, self._shards, self.graph, self._gpu.kind == "cpu")

    def node_times(self, config: ParallelConfig, recomputed: Array, offload: Offload) -> NodeTimes:
        """Return the nodes' times, with those of fetching and decoding their weights."""
        times, fetching = self.node_costs(config).times, self.fetching(config, recomputed, offload)
        return fetching.added_to_times(times) if fetching else times

    def one_thread_seconds(self, config: ParallelConfig, recomputed: Array, offload: Offload) -> float:
        """Return the least that a step takes in one process, whatever its boundaries, or 0 under torchrun."""
        if not config.is_one_process:
            return 0.0
        kept, times = self.kept_weights(config, offload), self.node_times(config, recomputed, offload)
        is_recomputed = self.graph.recomputed_nodes(recomputed)
        launching_s = one_thread_seconds(
            config,
            times,
            is_recomputed,
            trained_weights=int(self.parameters.is_trained.sum()),
            once_s=least_once_seconds(config, kept.owners.gradient_bytes.sum(0)).sum(),
        )
        has_host_gradients = bool(kept.on_host.gradient_bytes.any())
        if not (config.divides_weights or has_host_gradients):
            return launching_s
        return max(launching_s, turn_taking_seconds(config, times, is_recomputed, has_host_gradients))

    def step_seconds_under(self, layout: Estimate, executor: str) -> float:
        """Return the step time of the same layout under an executor."""
        return self.estimate_as(layout, layout.config.with_executor(executor)).step_s

    def segment_costs(
        self,
        config: ParallelConfig,
        first_reads: Array,
        recomputed: Array,
        tp_rank: int | None = None,
        offload: Offload = NO_OFFLOAD,
    ) -> SegmentCosts:
        """Price every run of the segments that begin with these reads, for one rank or for all.

        One rank's tables of plain weights are cached, since the search asks for the same ones in many
        configurations.
        """
        starts, costs = self.graph.start_of_read[first_reads], self.node_costs(config)
        if not self.keeps_plainly(config, offload):
            kept, fetching = self.kept_weights(config, offload), self.fetching(config, recomputed, offload)
            offloaded = as_mask(offload.activations, self.graph.block_count)
            return kept_segment_costs(
                config, self.graph, costs, kept, fetching, starts, recomputed, offloaded, tp_rank
            )
        if tp_rank is None:
            return segment_costs(self.graph, costs, self.parameters, starts, recomputed, config.dp)
        key = _microbatch_key(config), starts.tobytes(), recomputed.tobytes(), tp_rank
        if key in self._tables:
            segments = Segments(starts, len(self.graph.nodes))
            return with_replicas(self._tables[key], segments, self.parameters, config.dp, tp_rank)
        while self._tables and len(self._tables) * len(starts) ** 2 > _MAX_CACHED_RUNS:
            del self._tables[next(iter(self._tables))]
        tables = segment_costs(self.graph, costs, self.parameters, starts, recomputed, config.dp, tp_rank)
        self._tables[key] = tables
        return tables

    def node_costs(self, config: ParallelConfig) -> NodeCosts:
        """Price every node, for one microbatch or for a whole generation."""
        key = _microbatch_key(config)
        if key not in self._node_costs:
            if len(self._node_costs) * len(self.graph.nodes) * self.graph.tp > _MAX_CACHED_ENTRIES:
                del self._node_costs[next(iter(self._node_costs))]
            costs = node_costs(self.graph, self.sizes(config), config)
            if config.workload.mode == "generate":
                costs = self._add_decoding(config, costs)
            self._node_costs[key] = costs
        return self._node_costs[key]

    def sizes(self, config: ParallelConfig) -> dict[str, int]:
        """Return the values of the graph's symbols for one microbatch."""
        return call_sizes.microbatch_sizes(self._traced, self._trace, config)

    def batch_output_bytes(self, config: ParallelConfig) -> int:
        return call_sizes.output_bytes(self._trace, call_sizes.whole_batch_sizes(self.sizes(config)))

    def _add_decoding(self, config: ParallelConfig, prefill: NodeCosts) -> NodeCosts:
        """Price decoding as the prompt's graph at length 1, and the cache as it is at the last length."""

        def at_length(length: int) -> NodeCosts:
            sizes = call_sizes.with_decoder_length(self._traced, self.sizes(config), length)
            return node_costs(self.graph, sizes, config)

        new_tokens = config.workload.new_tokens
        prompt_length = config.workload.seq if self._traced.decoder_input == "input_ids" else 1
        final_cache_bytes = at_length(prompt_length + new_tokens).cache_bytes
        return generation_costs(
            self.graph, prefill, at_length(1), final_cache_bytes, self._runs_per_token, config
        )

    @cached_property
    def _runs_per_token(self) -> Array:
        """A mask of the nodes that depend on the decoder's input. An encoder's do not."""
        dependent: set[Node] = set()
        for node in self.graph.nodes:
            is_decoder_input = node.op == "placeholder" and node.target == self._traced.decoder_input
            if is_decoder_input or not dependent.isdisjoint(node.all_input_nodes):
                dependent.add(node)
        return np.array([node in dependent for node in self.graph.nodes])


_kept_weights = lru_cache(maxsize=16)(KeptWeights.chosen)


def _microbatch_key(config: ParallelConfig) -> _MicrobatchKey:
    return config.workload, config.microbatch_rows, config.links.tensor_group, config.request.executor


def ordinary_loop_peak_bytes(
    plan: Plan,
    trace: Trace,
    stage_starts: Sequence[int | None],
    trainable: Collection[str],
    sizes: Sizes,
    rows: int,
    microbatches: int,
) -> list[int]:
    """Return each rank's peak memory if a call is followed by `loss.backward()`, whatever was planned.

    `trace` is the call's lowered trace, and `stage_starts` has each stage's first position in it, or None for
    a stage that runs nothing. `sizes` are those of the largest microbatch, `rows` counts the whole batch's,
    and `microbatches` one replica's. The weights, gradients and optimizer state are taken from the plan.
    """
    workload = replace(plan.request.workload, mode="train", loop="backward")
    request, gpu = replace(plan.request, workload=workload), plan.request.cluster.gpu
    config = ParallelConfig(request, plan.tp, plan.pp, plan.dp, microbatches, plan.zero)
    graph = graph_arrays(trace, plan.tp, trainable, gpu)
    costs = node_costs(graph, sizes, config)
    stage_at = {start: stage for stage, start in enumerate(stage_starts) if start is not None}
    recomputed = np.isin(np.arange(graph.block_count), plan.recomputed)
    offloaded = np.isin(np.arange(graph.block_count), plan.offloaded)
    if not plan.keeps_plainly and (fetching := _planned_fetching(plan, config, trace, graph, trainable)):
        costs = fetching.added_to(costs)
    no_parameters, starts = ParameterBytes.empty(plan.tp), np.array(list(stage_at))
    tables = segment_costs(graph, costs, no_parameters, starts, recomputed, plan.dp, offloaded=offloaded)
    output_bytes = costs.result_bytes[graph.flags.is_output, 0].sum() * rows / sizes[BATCH]

    call_bytes = np.full((plan.pp, plan.tp), float(gpu.overhead_bytes))
    for segment, stage in enumerate(stage_at.values()):
        call_bytes[stage] = stage_costs(
            config, tables.of_segment(segment), stage, output_bytes
        ).memory.peak_bytes
    return [
        int(call_bytes[stage, tp_rank]) + rank.memory.weights + rank.memory.gradients + rank.memory.optimizer
        for rank, (_, stage, tp_rank) in zip(plan.ranks, plan.pipeline.coordinates.values())
    ]


def _planned_fetching(
    plan: Plan, config: ParallelConfig, trace: Trace, graph: GraphArrays, trainable: Collection[str]
) -> Fetching | None:
    """Return the fetches of any graph, whose weights are kept as a plan says."""
    weights = {
        str(read.target): value(read) for read in graph.boundaries.reads if read.target in plan.weights
    }
    placed = {name: plan.weights[name] for name in weights}
    shards = {
        name: WeightShard(each.dim, each.ranges) for name, each in placed.items() if each.dim is not None
    }
    encodings = {name: each.keeping.encoding for name, each in placed.items() if each.keeping.encoding}
    traced = TracedWorkload(trace, weights, frozenset(trainable), 0, frozenset(), "", encodings)
    kept = KeptWeights.planned(
        parameter_bytes(traced, shards, graph), plan.dp, [each.keeping for each in placed.values()]
    )
    reads = weight_reads(traced, shards, graph, plan.request.cluster.gpu.kind == "cpu")
    return Fetching.of(config, graph, kept, reads, np.isin(np.arange(graph.block_count), plan.recomputed))
