"""The cost model of one kind of tensor group. Each step is a module, and depends on more than the last:

graph_arrays, parameter_bytes   the lowered graph as arrays             given the tensor shards
  like_nodes                    the nodes that are priced as one
node_costs                      each node's seconds and bytes           and a microbatch's sizes
  kernel_time, host_time        its kernels, and their launches         and the executor
  expert_work                   uneven routing, and all-to-alls         and the replicas that divide experts
  context_exchanges             the collectives of a context group      and its link
  chunked_runs                  the loss and MLPs in chunks
  generation_costs              a prefill, decoding and the cache       and a replica's rows
segment_costs                   the same for each run of nodes          and boundaries, recomputation
  keeping/                      fetches, decoding, the host's share     and the ZeRO level, offload
  deferred_work                 the weights' gradients, taken apart     and the schedule
stage_costs                     a stage's memory, time and traffic      and the parallel configuration
  laps                          the same, if it has a run in each lap
pipeline_model                  a layout, with a model for each stage   and the widths of the others
estimate, step_time             its totals, and the critical path of its schedule
"""

import copy
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from torch.fx import Node

from fxshard.core.request import Workload
from fxshard.core.sharding import make_shard
from fxshard.cost_model import call_sizes
from fxshard.cost_model.arrays import Array, Uses, sum_by_index
from fxshard.cost_model.caches import Caches
from fxshard.cost_model.deferred_work import DeferrableProducts, with_deferred_work
from fxshard.cost_model.expert_layers import layer_of_expert_weights
from fxshard.cost_model.generation_costs import generation_costs
from fxshard.cost_model.graph_arrays import NO_REGION, graph_arrays
from fxshard.cost_model.group_gpus import GroupGpus
from fxshard.cost_model.host_time import NodeTimes
from fxshard.cost_model.keeping.fetching import Fetching
from fxshard.cost_model.keeping.offload import NO_OFFLOAD, Offload, as_mask
from fxshard.cost_model.keeping.reads import WeightReads, weight_reads
from fxshard.cost_model.keeping.tables import kept_segment_costs
from fxshard.cost_model.keeping.weights import KeptWeights
from fxshard.cost_model.like_nodes import LikeNodes, like_nodes
from fxshard.cost_model.network import Link
from fxshard.cost_model.node_costs import LikeCosts, NodeCosts, NodeTotals, like_costs
from fxshard.cost_model.parallel_config import ParallelConfig, is_one_f_one_b
from fxshard.cost_model.parameter_bytes import (
    ParameterBytes,
    WeightShard,
    expert_shares,
    parameter_bytes,
    with_own_experts,
)
from fxshard.cost_model.segment_costs import SegmentCosts, columns, segment_costs, with_replicas
from fxshard.cost_model.segments import Segments
from fxshard.frontend.workload import TracedWorkload
from fxshard.passes.lower import lower

# All that node costs depend on.
_MicrobatchKey = tuple[Workload, tuple[int, ...], tuple[Link, ...], str, float]


class SecondsByRead(NamedTuple):
    """Times from each read to the next."""

    forward: Array  # of a microbatch
    backward: Array
    decode: Array  # of all of a generation's later tokens


class _LeastSeconds(NamedTuple):
    of_passes: SecondsByRead
    on_device: Array  # of both passes, by [whether recomputed, read]


class CostModel:
    """Prices one traced workload whose weights are sharded in one way over `tp` ranks.

    The configurations that it is given must have its `cp`, and be at a stage of that width, on its GPUs.
    """

    def __init__(
        self,
        traced: TracedWorkload,
        tp: int,
        shards: Mapping[str, WeightShard],
        divides_batch: bool,
        gpus: GroupGpus,
        caches: Caches | None = None,
        cp: int = 1,
        sequence_parallel: bool = False,
    ) -> None:
        shardings = {
            name: make_shard(dim, traced.weights[name].shape[dim], 1, ranges)
            for name, (dim, ranges) in shards.items()
        }
        self._traced, self.shards, self.cp = traced, shards, cp
        self._trace = lower(
            traced.trace, tp, shardings, divides_batch, cp=cp, sequence_parallel=sequence_parallel
        ).trace
        self._caches = caches or Caches()
        self._totals: dict[_MicrobatchKey, NodeTotals] = {}
        self._least_seconds: dict[Hashable, _LeastSeconds] = {}
        self.graph = graph_arrays(self._trace, tp, traced.trainable, gpus, traced.chunking)
        self.parameters = parameter_bytes(traced, shards, self.graph)
        self._like: dict[bool, LikeNodes] = {}
        self._pieces: dict[int, tuple[Array, ParameterBytes]] = {}

    def on_gpus(self, gpus: GroupGpus) -> "CostModel":
        """Return the model of the same shards on other GPUs, without lowering the graph again."""
        model = copy.copy(self)
        model._totals, model._least_seconds, model._like = {}, {}, {}
        model.graph = graph_arrays(
            self._trace, self.graph.tp, self._traced.trainable, gpus, self._traced.chunking
        )
        return model

    def kept_weights(self, config: ParallelConfig, offload: Offload) -> KeptWeights:
        zero = config.zero if config.divides_weights else 0
        return _kept_weights(
            self._computed_with(config), config.replicas if config.runs_in_step else 1, zero, offload
        )

    def _computed_with(self, config: ParallelConfig) -> ParameterBytes:
        """Return the shards, of which under expert parallelism a rank has only its own experts."""
        return self._with_own_experts(config.replicas)[1] if config.expert_parallel else self.parameters

    def _with_own_experts(self, replicas: int) -> tuple[Array, ParameterBytes]:
        if replicas not in self._pieces:
            shares = expert_shares(self._traced, self.shards, self._expert_layer, self.graph.tp, replicas)
            self._pieces[replicas] = shares, with_own_experts(self.parameters, self._expert_layer, shares)
        return self._pieces[replicas]

    @cached_property
    def _expert_layer(self) -> dict[str, int]:
        return layer_of_expert_weights(self.graph.nodes)

    @cached_property
    def is_expert(self) -> Array:
        """A mask of the weights of experts."""
        return np.array([name in self._expert_layer for name in self.parameters.reads], bool)

    def at_first_reads(self, by_weight: Array) -> Array:
        """Return a table by [read, tp_rank] in which each weight that is read counts once."""
        weight, read = self._first_reads
        return sum_by_index(read, by_weight[weight], len(self.graph.start_of_read))

    @cached_property
    def _first_reads(self) -> Uses:
        reads_of = self.parameters.reads.values()
        return Uses.from_pairs([(weight, reads[0]) for weight, reads in enumerate(reads_of) if reads])

    def keeps_plainly(self, config: ParallelConfig, offload: Offload) -> bool:
        return not (config.divides_weights or offload or self.parameters.encodings)

    def fetching(self, config: ParallelConfig, recomputed: Array, offload: Offload) -> Fetching | None:
        """Return a layout's fetches, or None if its graph reads only plain weights."""
        if self.keeps_plainly(config, offload):
            return None
        runs_per_token = self._runs_per_token if config.workload.mode == "generate" else None
        kept, reads = self.kept_weights(config, offload), self.weight_reads
        if config.expert_parallel:
            reads = reads.of_pieces(self._with_own_experts(config.replicas)[0])
        if self.graph.chunks:  # A summed loss needs no weight in its backward pass.
            is_summed = self.graph.chunks.at(self.sizes(config)).is_summed[reads.last_use].any(1)
            reads = replace(reads, is_saved=reads.is_saved & ~is_summed)
        return Fetching.of(config, self.graph, kept, reads, recomputed, runs_per_token)

    @cached_property
    def weight_reads(self) -> WeightReads:
        return weight_reads(self._traced, self.shards, self.graph, self.graph.gpus[0].kind == "cpu")

    def plain_times(self, config: ParallelConfig) -> NodeTimes:
        """Return the nodes' times, if no weight has to be fetched or decoded."""
        return self._like_costs(config).times

    def unchunked_times(self, config: ParallelConfig) -> NodeTimes:
        """Return `plain_times` without what chunks add, which a smaller microbatch may be spared."""
        if not self.graph.chunks:
            return self.plain_times(config)
        like = self._like_nodes(config)
        return like_costs(
            like._replace(graph=replace(like.graph, chunks=None)), self.sizes(config), config
        ).times

    def node_times(self, config: ParallelConfig, recomputed: Array, offload: Offload) -> NodeTimes:
        """Return the nodes' times, with those of fetching and decoding their weights."""
        times, fetching = self.plain_times(config), self.fetching(config, recomputed, offload)
        return fetching.added_to_times(times) if fetching else times

    def least_seconds_by_read(
        self, config: ParallelConfig, recomputed: Array, offload: Offload
    ) -> SecondsByRead:
        """Return from each read to the next the least time of a microbatch, and of a generation's decoding.

        A pass takes the longer of the devices' time and the host's, so either of them gives a bound.
        """
        return self._least(config, recomputed, offload).of_passes

    def device_seconds_by_read(self, config: ParallelConfig, recomputed: Array, offload: Offload) -> Array:
        """Return the devices' time for a microbatch by [whether recomputed, read]."""
        return self._least(config, recomputed, offload).on_device

    def _least(self, config: ParallelConfig, recomputed: Array, offload: Offload) -> _LeastSeconds:
        fetches = (config.zero, config.replicas, config.links.replica_group) if config.divides_weights else ()
        key = self._microbatch_key(config), recomputed.tobytes(), fetches, offload, config.gpu
        if key not in self._least_seconds:
            times, starts = self.node_times(config, recomputed, offload), self.graph.start_of_read
            backward = times.backward.plus(times.recompute.scaled(self.graph.recomputed_nodes(recomputed)))
            decode_s = (
                np.add.reduceat(times.decode.limiting, starts) if times.decode else np.zeros(len(starts))
            )
            of_passes = SecondsByRead(
                np.add.reduceat(times.forward.limiting, starts),
                np.add.reduceat(backward.limiting, starts),
                decode_s,
            )
            again_s = times.recompute.device * (self.graph.region != NO_REGION)
            both_s = times.forward.device + times.backward.device
            on_device_s = np.add.reduceat([both_s, both_s + again_s], starts, 1)
            self._least_seconds[key] = _LeastSeconds(of_passes, on_device_s)
        return self._least_seconds[key]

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
        starts = self.graph.start_of_read[first_reads]
        tables = self._segment_costs(config, starts, recomputed, tp_rank, offload)
        is_fetched = config.divides_weights or offload
        if not config.schedule.splits_backward or is_fetched or config.request.torch_compile:
            return tables
        costs, fetching = self.node_costs(config), self.fetching(config, recomputed, offload)
        costs = (fetching.added_to(costs) if fetching else costs).for_ranks(columns(tp_rank))
        return with_deferred_work(tables, self.graph, costs, self._deferrable, starts, recomputed)

    @cached_property
    def _deferrable(self) -> DeferrableProducts:
        return DeferrableProducts.of(self.graph)

    def _segment_costs(
        self, config: ParallelConfig, starts: Array, recomputed: Array, tp_rank: int | None, offload: Offload
    ) -> SegmentCosts:
        if not self.keeps_plainly(config, offload):
            kept, fetching = self.kept_weights(config, offload), self.fetching(config, recomputed, offload)
            offloaded = as_mask(offload.activations, self.graph.block_count)
            return kept_segment_costs(
                config,
                self.graph,
                self.node_costs(config),
                kept,
                fetching,
                starts,
                recomputed,
                offloaded,
                tp_rank,
            )
        parameters = self._computed_with(config)
        if tp_rank is None:
            return segment_costs(
                self.graph, self.node_costs(config), parameters, starts, recomputed, config.replicas
            )
        key = self, self._microbatch_key(config), starts.tobytes(), recomputed.tobytes(), tp_rank
        if tables := self._caches.tables.get(key):
            return with_replicas(
                tables, Segments(starts, len(self.graph.nodes)), parameters, config.replicas, tp_rank
            )
        tables = segment_costs(
            self.graph, self.node_costs(config), parameters, starts, recomputed, config.replicas, tp_rank
        )
        return self._caches.tables.add(key, tables, len(starts) ** 2)

    def node_costs(self, config: ParallelConfig) -> NodeCosts:
        """Price every node, for one microbatch or for a whole generation."""
        key = self, self._microbatch_key(config)
        if costs := self._caches.node_costs.get(key):
            return costs
        costs = self._like_costs(config).by_position(self.graph, self._like_nodes(config))
        return self._caches.node_costs.add(key, costs, len(self.graph.nodes) * self.graph.tp)

    def _like_costs(self, config: ParallelConfig) -> LikeCosts:
        key = self, self._microbatch_key(config)
        if costs := self._caches.like_costs.get(key):
            return costs
        like, sizes = self._like_nodes(config), self.sizes(config)
        if config.workload.mode == "generate":
            costs = generation_costs(self._traced, like, sizes, self._runs_per_token, config)
        else:
            costs = like_costs(like, sizes, config)
        return self._caches.like_costs.add(key, costs, len(self.graph.nodes))

    def _like_nodes(self, config: ParallelConfig) -> LikeNodes:
        generates = config.workload.mode == "generate"
        if generates not in self._like:
            self._like[generates] = like_nodes(self.graph, self._runs_per_token if generates else None)
        return self._like[generates]

    def node_totals(self, config: ParallelConfig) -> NodeTotals:
        """Return what the lower bounds take from the nodes' costs. It is small, so it outlasts those."""
        key = self._microbatch_key(config)
        if key not in self._totals:
            self._totals[key] = self._like_costs(config).totals(self._like_nodes(config))
        return self._totals[key]

    def _microbatch_key(self, config: ParallelConfig) -> _MicrobatchKey:
        links: tuple[Link, ...] = (config.links.tensor_group,)
        counts: tuple[int, ...] = config.microbatch_rows, self.graph.forward_passes(config)
        if config.workload.mode == "generate":
            counts += config.replica_rows, config.chunks
        if config.expert_parallel:
            counts += (config.replicas,)
            if config.dp_rank is not None:  # it may have fewer rows than those that send it theirs
                counts += max(config.rows_by_replica), config.replica_rows
            links += config.links.replica_group, config.all_to_all_link
        if self.cp > 1:
            counts, links = (*counts, config.cp_rank), (*links, config.context_link)
        return config.workload, counts, links, config.request.executor, config.gpu.launch_s

    def sizes(self, config: ParallelConfig) -> dict[str, int]:
        """Return the values of the graph's symbols for one microbatch."""
        return call_sizes.microbatch_sizes(self._traced, self._trace, config)

    def batch_output_bytes(self, config: ParallelConfig) -> int:
        return call_sizes.output_bytes(self._trace, call_sizes.whole_batch_sizes(self.sizes(config)))

    def returned_bytes(self, config: ParallelConfig) -> int:
        """Return the outputs that a call hands to every rank. `train_step` returns only the loss."""
        return 0 if is_one_f_one_b(config.workload) else self.batch_output_bytes(config)

    @cached_property
    def _runs_per_token(self) -> Array:
        """A mask of the nodes that depend on the decoder's input. An encoder's do not."""
        dependent: set[Node] = set()
        for node in self.graph.nodes:
            is_decoder_input = node.op == "placeholder" and node.target == self._traced.decoder_input
            if is_decoder_input or not dependent.isdisjoint(node.all_input_nodes):
                dependent.add(node)
        return np.array([node in dependent for node in self.graph.nodes])


_kept_weights = lru_cache(maxsize=64)(KeptWeights.chosen)
