"""What each node costs each rank for one microbatch: seconds, bytes sent and bytes allocated.

`kernel_time` prices its kernels and `host_time` their launches. A collective takes

    bytes sent / link rate + hops * latency

One node of each set of `like_nodes` is priced. The search's bounds need no more than that.
"""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from fxshard.core.sizes import Sizes
from fxshard.cost_model.arrays import Array, live_bytes, masked, rows_at, sum_by_index
from fxshard.cost_model.chunked_runs import Chunked
from fxshard.cost_model.exchanges import exchange_costs
from fxshard.cost_model.expert_work import dispatches, kernel_scales
from fxshard.cost_model.graph_arrays import GraphArrays
from fxshard.cost_model.group_gpus import memory_rates
from fxshard.cost_model.host_time import NodeTimes, Work, node_times
from fxshard.cost_model.kernel_time import kernel_seconds
from fxshard.cost_model.like_nodes import LikeNodes
from fxshard.cost_model.network import all_reduce_factor, all_reduce_hops
from fxshard.cost_model.parallel_config import ParallelConfig

_COPY_PASSES = 2  # under torchrun an all-reduce works in place on a copy, which is a read and a write


class NodeTotals(NamedTuple):
    """What holds for all stages together, wherever their boundaries are."""

    least_held_bytes: Array  # by tp_rank: the cache, and the largest activation
    collective_bytes: float


@dataclass(frozen=True)
class LikeCosts:
    """The costs of like nodes. Arrays are by [set, tp_rank], and only the times are by position."""

    result_bytes: Array
    allocated_bytes: Array  # the results that are activations: no views, weights or cache entries
    gradient_bytes: Array  # of the results, if they require grad
    internal_saved_bytes: Array
    forward_scratch_bytes: Array
    backward_scratch_bytes: Array
    cache_bytes: Array
    collective_bytes: Array  # sent in both passes
    resent_bytes: Array  # and once more, if the node is recomputed
    traffic_bytes: Array  # what a boundary would take of the result, in all forward passes and for all tokens
    times: NodeTimes  # of the tensor group as a whole

    def totals(self, like: LikeNodes) -> NodeTotals:
        nodes = np.bincount(like.set_of)
        held_bytes = nodes @ self.cache_bytes + self.allocated_bytes.max(0)
        return NodeTotals(held_bytes, float((nodes @ self.collective_bytes).sum()))

    def by_position(self, graph: GraphArrays, like: LikeNodes) -> "NodeCosts":
        tables = {name: rows_at(table, like.set_of) for name, table in vars(self).items() if name != "times"}
        result_bytes, traffic_bytes = tables["result_bytes"], tables.pop("traffic_bytes")
        return NodeCosts(
            **tables,
            boundary_bytes=crossing_bytes(graph, result_bytes),
            boundary_gradient_bytes=crossing_bytes(graph, masked(graph.flags.requires_grad, result_bytes)),
            boundary_traffic_bytes=crossing_bytes(graph, traffic_bytes),
            times=self.times,
        )


@dataclass(frozen=True)
class NodeCosts:
    """`LikeCosts` by [position, tp_rank]. What crosses a boundary is at the position that follows it."""

    result_bytes: Array
    allocated_bytes: Array
    gradient_bytes: Array
    internal_saved_bytes: Array
    forward_scratch_bytes: Array
    backward_scratch_bytes: Array
    cache_bytes: Array
    collective_bytes: Array
    resent_bytes: Array
    boundary_bytes: Array
    boundary_gradient_bytes: Array
    boundary_traffic_bytes: Array  # `boundary_bytes`, summed over all tokens of a generation
    times: NodeTimes

    def for_ranks(self, tp_ranks: slice) -> "NodeCosts":
        tables = (field.name for field in fields(self) if field.name != "times")
        return replace(self, **{name: getattr(self, name)[:, tp_ranks] for name in tables})


def like_costs(like: LikeNodes, sizes: Sizes, config: ParallelConfig) -> LikeCosts:
    """Return the costs at one microbatch's sizes."""
    graph = like.graph
    flags, amounts, tp = graph.flags, graph.amounts, graph.tp
    result_bytes = amounts.result_bytes.at(sizes)
    forward_scratch = amounts.forward_scratch_bytes.at(sizes)
    scales = kernel_scales(graph, sizes, config)
    forward_s, backward_s = kernel_seconds(graph, sizes, result_bytes, forward_scratch, scales)
    if chunked := graph.chunks and graph.chunks.at(sizes):
        backward_s = (
            backward_s + chunked.runs_again * forward_s + chunked.summing_bytes / memory_rates(graph.gpus)
        )

    reduced_bytes = masked(flags.is_all_reduce, result_bytes)
    reduced_gradient_bytes = amounts.gradient_all_reduce_bytes.at(sizes)
    gathering_bytes = amounts.all_gather_bytes.at(sizes) * (tp - 1)
    gathering_s = config.links.tensor_group.seconds(gathering_bytes, flags.is_all_gather[:, None] * (tp - 1))
    if config.is_one_process:
        gathering_bytes = _directly_gathered_bytes(graph, result_bytes)
    forward = Work(forward_s, _all_reduce_seconds(config, flags.is_all_reduce, reduced_bytes) + gathering_s)
    backward = Work(
        backward_s, _all_reduce_seconds(config, flags.all_reduces_gradient, reduced_gradient_bytes)
    )

    internal_saved = amounts.internal_saved_bytes.at(sizes)
    backward_scratch = amounts.backward_scratch_bytes.at(sizes)
    passes = graph.forward_passes(config)
    collective_bytes = (passes * reduced_bytes + reduced_gradient_bytes) * all_reduce_factor(
        tp
    ) + passes * gathering_bytes
    exchanges = exchange_costs(like, sizes, config)
    collective_bytes = collective_bytes + exchanges.sent_bytes(passes)
    resent_bytes, all_to_alls = exchanges.recomputed.sent_bytes, None
    if config.expert_parallel:
        routed = dispatches(graph, sizes, config, result_bytes)
        result_bytes, internal_saved = result_bytes * routed.result_scale, internal_saved + routed.saved_bytes
        forward_scratch = forward_scratch * routed.scratch_scale + routed.buffer_bytes
        backward_scratch = backward_scratch * routed.scratch_scale + routed.buffer_bytes
        collective_bytes = collective_bytes + passes * routed.forward_bytes + routed.backward_bytes
        resent_bytes, all_to_alls = resent_bytes + routed.forward_bytes, routed.all_to_alls
    if graph.exchanges:  # They count among the kernels, since they are recomputed too.
        there, back = graph.exchanges.at(sizes, config)
        forward = forward._replace(kernels_s=forward.kernels_s + there.seconds)
        backward = backward._replace(kernels_s=backward.kernels_s + back.seconds)
        collective_bytes = collective_bytes + passes * there.sent_bytes + back.sent_bytes
        resent_bytes = resent_bytes + there.sent_bytes

    is_activation = (graph.storage == graph.positions) & ~flags.is_stored & ~flags.is_cache
    repeats = graph.repeats.at(sizes)
    copies = np.where(graph.outlives_its_turn[:, None], repeats, 1)
    times = node_times(like, sizes, config, forward, backward, all_to_alls)
    times = exchanges.added_to(times).scaled(repeats[like.set_of, 0])
    costs = LikeCosts(
        result_bytes=result_bytes,
        gradient_bytes=result_bytes,
        allocated_bytes=masked(is_activation, result_bytes * copies),
        internal_saved_bytes=internal_saved * repeats,
        forward_scratch_bytes=forward_scratch,
        backward_scratch_bytes=backward_scratch + reduced_gradient_bytes,
        cache_bytes=masked(flags.is_cache, result_bytes),
        collective_bytes=collective_bytes * repeats,
        resent_bytes=resent_bytes * repeats,
        traffic_bytes=passes * result_bytes,
        times=times._replace(forward=times.forward.scaled(passes)),
    )
    if chunked:
        costs = _in_chunks(costs, chunked, like)
    if amounts.regathered_bytes:
        with_regathered = costs.backward_scratch_bytes + amounts.regathered_bytes.at(sizes)
        costs = replace(costs, backward_scratch_bytes=with_regathered)
    return costs


def _in_chunks(costs: LikeCosts, chunked: Chunked, like: LikeNodes) -> LikeCosts:
    """Return the costs with the memory of each long run at its anchor."""
    is_whole, is_outside = ~chunked.is_inside, ~chunked.is_in_run
    is_recomputed = ~np.asarray(chunked.is_spared_recomputation.any(1))[like.set_of]
    return replace(
        costs,
        allocated_bytes=is_whole * costs.allocated_bytes,
        gradient_bytes=is_whole * costs.gradient_bytes,
        internal_saved_bytes=is_outside * costs.internal_saved_bytes + chunked.saved_bytes,
        forward_scratch_bytes=is_outside * costs.forward_scratch_bytes + chunked.forward_scratch_bytes,
        backward_scratch_bytes=is_outside * costs.backward_scratch_bytes + chunked.backward_scratch_bytes,
        collective_bytes=costs.collective_bytes * (1 + chunked.runs_again),
        times=costs.times._replace(recompute=costs.times.recompute.scaled(is_recomputed)),
    )


def _all_reduce_seconds(config: ParallelConfig, is_reduced: Array, nbytes: Array) -> Array:
    hops = is_reduced[:, None] * all_reduce_hops(config.tp)
    ring_s = config.links.tensor_group.seconds(nbytes * all_reduce_factor(config.tp), hops)
    if config.is_one_process:
        return ring_s
    return ring_s + _COPY_PASSES * nbytes / memory_rates(config.gpus)


def _directly_gathered_bytes(graph: GraphArrays, result_bytes: Array) -> Array:
    """Return what all-gathers send in one process: each shard as it is, to each rank that goes on with it."""
    shard, gather = graph.gathered
    is_other_rank = np.arange(graph.tp) > 0
    receivers = np.where(graph.flags.only_first_rank_needs[gather, None], is_other_rank, graph.tp - 1)
    return sum_by_index(gather, result_bytes[shard] * receivers, len(result_bytes))


def crossing_bytes(graph: GraphArrays, nbytes: Array) -> Array:
    """Return the bytes that are made before each position and used at it or later."""
    return live_bytes(graph.positions + 1, graph.last_use, masked(graph.flags.crosses_stages, nbytes))
