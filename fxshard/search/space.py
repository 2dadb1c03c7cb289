"""What is searched: a traced workload, which is sharded and lowered once for each kind of tensor group."""

import logging
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from fxshard.core import ops
from fxshard.core.cluster import Cluster
from fxshard.core.graph import Trace
from fxshard.core.request import Chunking, Request, Workload
from fxshard.cost_model.caches import Caches
from fxshard.cost_model.estimate import Estimate
from fxshard.cost_model.expert_layers import why_experts_stay
from fxshard.cost_model.group_gpus import GroupGpus, per_rank, without_overheads
from fxshard.cost_model.model import CostModel
from fxshard.cost_model.parallel_config import Capacities, ParallelConfig
from fxshard.cost_model.pipeline_model import PipelineModel
from fxshard.frontend.workload import TracedWorkload
from fxshard.passes.chunks import position_coupling
from fxshard.passes.factor_analysis import FactorAnalysis, analyse_factors
from fxshard.passes.microbatch import batch_coupling, divide_batch
from fxshard.search import stage_partition
from fxshard.search.chunking import with_loss_in_chunks
from fxshard.search.configs import ModelTraits
from fxshard.search.factor_choice import ways_to_shard_experts
from fxshard.search.row_costs import RowCosts
from fxshard.search.tensor_shards import TensorShards, choose_shards

log = logging.getLogger("fxshard")


class TensorGroup(NamedTuple):
    """All that a stage's shards depend on."""

    capacities: Capacities
    # A plan has one set of ranges for a weight at each width. So on stages, tied ones ignore the capacities.
    ties_evenly: bool = False
    whole_experts: bool = False
    sequence_parallel: bool = False


_ONE_GPU = TensorGroup((1.0,))
_TINY_S = 1e-12  # for a graph that launches nothing
_MIN_USABLE_FRACTION = 0.5  # of a GPU's memory, so that one too small for its overhead still gets a capacity


@dataclass
class Known:
    """What the searches so far have found out about one configuration."""

    least: tuple[float, float, float] | None = None  # the figures of its `LowerBound`
    fastest: Estimate | None = None
    slower_than_s: float = -math.inf  # if there is no `fastest`, no layout that fits takes at most this


_first_gpus = lru_cache(maxsize=4096)(Cluster.with_gpus)


@lru_cache(maxsize=4096)
def _without_last_idle(gpus: int, idle_ranks: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """Return the count of GPUs up to the last that works, and the idle ones among them."""
    while idle_ranks and idle_ranks[-1] == gpus - 1:
        gpus, idle_ranks = gpus - 1, idle_ranks[:-1]
    return gpus, idle_ranks


class SearchSpace:
    """The shards and the cost model of each parallel configuration, made when they are first asked for.

    It serves every request with the same trace as the one that it is given.
    """

    def __init__(self, traced: TracedWorkload, request: Request) -> None:
        self.traced, self.gpu = with_loss_in_chunks(traced, request.workload), request.cluster.gpu
        self._request = request
        self.batch_coupling = batch_coupling(traced.trace)  # why it can't be divided
        self.divides_batch = self.batch_coupling is None
        self._shards: dict[TensorGroup, TensorShards] = {_ONE_GPU: TensorShards({}, ())}
        self._cost_models: dict[tuple[TensorGroup, frozenset[str], int], CostModel] = {}
        self._caches = Caches()
        self._on_other_gpus: dict[tuple[CostModel, GroupGpus], CostModel] = {}
        self._pipeline_models: dict[Hashable, PipelineModel] = {}
        self._row_costs: dict[Hashable, RowCosts] = {}
        self._known: dict[Hashable, Known] = defaultdict(Known)
        self.schedule_traits: dict[Workload, tuple[bool, bool]] = {}  # which schedules.py works out

    @cached_property
    def with_chunked_mlps(self) -> "SearchSpace":
        """The space of the same workload, if its MLPs run in chunks of positions."""
        return SearchSpace(replace(self.traced, chunking=Chunking(mlps=True)), self._request)

    @property
    def microbatch_trace(self) -> Trace:
        """The unsharded graph of one microbatch."""
        return divide_batch(self.traced.trace).trace if self.divides_batch else self.traced.trace

    @cached_property
    def _factors(self) -> FactorAnalysis:
        return analyse_factors(self.traced.with_tower or self.traced.trace)

    def traits(self, request: Request) -> ModelTraits:
        """The heads are found by an analysis that is left out where there is no width to choose."""
        chooses_widths = request.cluster.gpus > 1 and not request.pins.has_degrees
        heads = math.gcd(*self.head_counts) if chooses_widths else 1
        may_chunk = request.workload.mode == "generate" and position_coupling(self.traced.trace) is None
        has_two_ways = request.cluster.gpus > 1 and request.pins.tp != 1 and self._shards_experts_in_two_ways
        return ModelTraits(
            self.batch_coupling is None,
            heads or 1,
            self._speeds(request),
            may_chunk,
            has_two_ways,
            self.why_experts_stay is None,
            has_positions=bool(self.traced.lengths),
        )

    @cached_property
    def has_experts(self) -> bool:
        return any(node.target is ops.expert_linear for node in self.traced.trace.graph.nodes)

    @cached_property
    def why_experts_stay(self) -> str | None:
        """Why replicas can't divide the experts, or None if they can."""
        return why_experts_stay(self.traced.trace, self.traced.encodings)

    @cached_property
    def _shards_experts_in_two_ways(self) -> bool:
        return self.has_experts and bool(ways_to_shard_experts(self._factors))

    def _speeds(self, request: Request) -> tuple[float, ...]:
        """Return how often a second each rank would run the workload alone, if their profiles differ."""
        cluster, by_profile = request.cluster, []
        for gpu in cluster.profiles:
            alone = replace(request, cluster=Cluster(gpu, (gpu.memory_bytes,), 1), executor="torchrun")
            model = self.on_gpus(self.unsharded(), (gpu,))
            times = model.plain_times(ParallelConfig.uniform(alone, 1, 1, 1, 1, 0))
            by_profile.append(1 / max(float((times.forward.device + times.backward.device).sum()), _TINY_S))
        return tuple(by_profile[index] for index in cluster.profile_of_rank)

    @cached_property
    def head_counts(self) -> list[int]:
        """The different numbers of heads that the model's attentions have."""
        heads = [each for each in self._factors.factors if each.kind == "heads"]
        within_groups = {each.group for each in heads}  # these count among the heads of their group
        return sorted({each.size for each in heads if each.factor not in within_groups})

    def known(self, config: ParallelConfig) -> Known:
        """Return what was learned of a configuration, which holds however many idle GPUs follow its last."""
        request, idle_ranks = config.request, config.idle_ranks
        gpus, idle_ranks = _without_last_idle(request.cluster.gpus, idle_ranks)
        priced_by = (
            _first_gpus(request.cluster, gpus),
            request.workload,
            request.executor,
            request.offload,
            request.pins.recompute,
        )
        chosen = (
            config.widths,
            config.dp,
            config.cp,
            config.schedule,
            idle_ranks,
            config.microbatches,
            config.zero,
            config.offloads_to_fit,
            config.capacities,
            config.row_shares,
            config.whole_experts,
            config.expert_parallel,
            config.sequence_parallel,
        )
        return self._known[priced_by, chosen]

    def least_time(self, config: ParallelConfig, max_seconds: float = math.inf) -> Estimate | None:
        """Return a configuration's fastest layout, if it fits and takes at most `max_seconds`."""
        known = self.known(config)
        if known.fastest is None and known.slower_than_s < max_seconds:
            known.fastest = stage_partition.least_time(self.pipeline_model(config), config, max_seconds)
            known.slower_than_s = max_seconds
        if known.fastest is None or not known.fastest.takes_at_most(max_seconds):
            return None
        return known.fastest.among(config)

    def is_known_late(self, config: ParallelConfig, max_seconds: float) -> bool:
        """Return whether `least_time` has already found no layout that is this fast."""
        known = self.known(config)
        return known.fastest is None and known.slower_than_s >= max_seconds

    def is_lowered(self, config: ParallelConfig) -> bool:
        """Return whether the model of the stage that a configuration is at has been made, without `cp`."""
        return (tensor_group(config), frozenset(), 1) in self._cost_models

    def lowered(self, config: ParallelConfig) -> CostModel:
        """Return the model of the stage that a configuration is at, whatever its other stages and `cp`."""
        return self.on_gpus(self._cost_model(tensor_group(config), frozenset()), config.gpus)

    def row_costs(self, model: CostModel, request: Request) -> RowCosts:
        key = model, request.workload, request.executor, request.pins.recompute
        if key not in self._row_costs:
            self._row_costs[key] = RowCosts(model, request)
        return self._row_costs[key]

    def shards(self, config: ParallelConfig) -> TensorShards:
        """Return the shards of the stage that a configuration is at, by default of its widest."""
        return self._shards_for(tensor_group(config))

    def _shards_for(self, group: TensorGroup) -> TensorShards:
        group = group._replace(sequence_parallel=False)  # which divides no weight
        if group not in self._shards:
            evenly = self._tied_weights if group.ties_evenly else ()
            self._shards[group] = choose_shards(
                self._factors, self.traced.weights, group.capacities, evenly, group.whole_experts
            )
        return self._shards[group]

    def cost_model(self, config: ParallelConfig) -> CostModel:
        """Return the model of the stage that a configuration is at, by default of its widest."""
        return self.pipeline_model(config).kind_of_stage[config.priced_stage].model

    def pipeline_model(self, config: ParallelConfig) -> PipelineModel:
        groups, cluster = tensor_groups(config), config.request.cluster
        replicas = config, *config.unlike_replicas
        gpus_used = tuple(each.gpus_by_stage for each in replicas) if cluster.is_mixed else cluster.gpu
        key = groups, gpus_used, config.cp
        if key not in self._pipeline_models:
            disputed = self._sharded_in_different_dims(set(groups))
            models = {group: self._cost_model(group, disputed, config.cp) for group in dict.fromkeys(groups)}
            by_replica = [
                [self.on_gpus(models[group], gpus) for group, gpus in zip(groups, each.gpus_by_stage)]
                for each in replicas
            ]
            self._pipeline_models[key] = PipelineModel(by_replica, partial(self.unsharded, config.cp))
        return self._pipeline_models[key]

    def on_gpus(self, model: CostModel, gpus: GroupGpus) -> CostModel:
        """Return a model as it is on other GPUs than `self.gpu`, for which all are first made."""
        if gpus == (self.gpu,):
            return model
        key = model, without_overheads(gpus)
        if key[1] == without_overheads((self.gpu,)):
            return model
        if key not in self._on_other_gpus:
            self._on_other_gpus[key] = model.on_gpus(gpus)
        return self._on_other_gpus[key]

    def unsharded(self, cp: int = 1) -> CostModel:
        """Return the model of a single GPU."""
        return self._cost_model(_ONE_GPU, frozenset(), cp)

    def _cost_model(self, group: TensorGroup, replicated: frozenset[str], cp: int = 1) -> CostModel:
        shards = self._shards_for(group).weights
        key = group, replicated.intersection(shards), cp
        if key not in self._cost_models:
            log.info("Splitting the graph for tp=%d%s", len(group.capacities), f", cp={cp}" * (cp > 1))
            shards = {name: shard for name, shard in shards.items() if name not in replicated}
            self._cost_models[key] = CostModel(
                self.traced,
                len(group.capacities),
                shards,
                self.divides_batch,
                (self.gpu,),
                self._caches,
                cp,
                group.sequence_parallel,
            )
        return self._cost_models[key]

    @cached_property
    def _tied_weights(self) -> frozenset[str]:
        return frozenset(name for name, reads in self.unsharded().parameters.reads.items() if len(reads) > 1)

    def _sharded_in_different_dims(self, groups: set[TensorGroup]) -> frozenset[str]:
        """Return the tied weights that these groups don't shard alike. A plan has one dim for a weight."""
        groups = groups - {_ONE_GPU}
        if len(groups) < 2:
            return frozenset()
        by_group = [self._shards_for(group).weights for group in groups]
        return frozenset(
            name
            for name in self._tied_weights
            if len({shards[name].dim if name in shards else None for shards in by_group}) > 1
        )


def tensor_group(config: ParallelConfig) -> TensorGroup:
    """Return the group of the stage that a configuration is at."""
    return tensor_groups(config)[config.priced_stage]


def tensor_groups(config: ParallelConfig) -> tuple[TensorGroup, ...]:
    """Return each stage's group.

    Unless the configuration has its own, the capacities are equal in a pipeline, whose boundaries make up for
    GPUs of different sizes. In a single stage they follow the memory.
    """
    choices = config.whole_experts, config.sequence_parallel
    if config.capacities:
        return tuple(_group(each, config.pp > 1 and min(each) < 1, *choices) for each in config.capacities)
    if config.pp == 1:
        return (_group(_by_memory(config), False, *choices),)
    return _even_groups(config.widths, *choices)


def _group(
    capacities: Capacities, ties_evenly: bool, whole_experts: bool, sequence_parallel: bool
) -> TensorGroup:
    has_peers = len(capacities) > 1
    return TensorGroup(capacities, ties_evenly, whole_experts and has_peers, sequence_parallel and has_peers)


@lru_cache(maxsize=4096)
def _even_groups(
    widths: tuple[int, ...], whole_experts: bool, sequence_parallel: bool
) -> tuple[TensorGroup, ...]:
    by_width = {tp: _group((1.0,) * tp, False, whole_experts, sequence_parallel) for tp in set(widths)}
    return tuple(map(by_width.__getitem__, widths))


def _by_memory(config: ParallelConfig) -> Capacities:
    """Return a single stage's capacities, by the memory that its GPUs have beyond their overhead."""
    usable = np.full(config.tp, np.inf)
    for replica in (config, *config.unlike_replicas):
        limits = replica.limits_bytes[0]
        overhead = per_rank(replica.gpus, lambda gpu: gpu.overhead_bytes + gpu.communicator_bytes)
        usable = np.minimum(usable, np.maximum(limits - overhead, _MIN_USABLE_FRACTION * limits))
    return tuple(usable / usable.max())
