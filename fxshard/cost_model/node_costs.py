"""What each node costs each rank for one microbatch: seconds, bytes sent and bytes allocated.

    kernel     = max(launch, FLOPs / (efficiency * peak rate) + bytes moved / memory rate)
    collective = bytes sent / link rate + hops * latency

Arithmetic and memory traffic add up, where a roofline would take the larger. That is what makes a small
matrix inefficient.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

from fxshard.core.cluster import MATMUL_EFFICIENCY, Gpu
from fxshard.core.sizes import Sizes
from fxshard.cost_model.arrays import Array, live_bytes, masked, sum_by_index
from fxshard.cost_model.graph_arrays import GraphArrays
from fxshard.cost_model.network import Link, all_reduce_factor, all_reduce_hops

_BACKWARD_KERNELS = 2  # for each forward kernel; each of them moves as many bytes as it did
_ACCUMULATION_PASSES = 3  # adding a weight's new gradient to its old one reads both and writes one
_CACHE_PASSES = 3  # for each token, the cache is read and written to append to it, and read by attention


@dataclass(frozen=True)
class NodeCosts:
    """Arrays by [position, tp_rank]. What crosses a stage boundary is at the position that follows it."""

    result_bytes: Array
    allocated_bytes: Array  # the results that are activations: no views, weights or cache entries
    internal_saved_bytes: Array
    forward_scratch_bytes: Array
    backward_scratch_bytes: Array
    cache_bytes: Array
    forward_s: Array
    backward_s: Array
    recompute_s: Array  # the forward pass without its collectives
    collective_bytes: Array  # sent in both passes
    boundary_bytes: Array
    boundary_gradient_bytes: Array
    boundary_traffic_bytes: Array  # `boundary_bytes`, summed over all tokens of a generation

    def for_ranks(self, tp_ranks: slice) -> "NodeCosts":
        return NodeCosts(*(getattr(self, field.name)[:, tp_ranks] for field in fields(self)))


def node_costs(graph: GraphArrays, sizes: Sizes, gpu: Gpu, link: Link) -> NodeCosts:
    """Return the costs at one microbatch's sizes, for a tensor group that is joined by `link`."""
    flags, amounts, tp = graph.flags, graph.amounts, graph.tp
    result_bytes = amounts.result_bytes.at(sizes)
    forward_scratch = amounts.forward_scratch_bytes.at(sizes)
    matmul_s = amounts.matmul_s.at(sizes)
    moved_bytes = result_bytes + _bytes_read(graph, sizes, result_bytes) + 2 * forward_scratch

    compute_s = masked(flags.launches_kernel, _kernel_seconds(gpu, matmul_s, moved_bytes))
    forward_sent = amounts.all_reduce_bytes.at(sizes) * all_reduce_factor(tp)
    forward_sent += amounts.all_gather_bytes.at(sizes) * (tp - 1)
    hops = np.select([flags.is_all_reduce, flags.is_all_gather], [all_reduce_hops(tp), tp - 1])[:, None]
    forward_s = compute_s + link.seconds(forward_sent, hops) + np.where(hops > 0, gpu.launch_s, 0)

    backward_matmul_s = matmul_s * graph.backward_matmuls[:, None] / _BACKWARD_KERNELS
    kernels_s = _BACKWARD_KERNELS * _kernel_seconds(gpu, backward_matmul_s, moved_bytes)
    accumulation_s = _kernel_seconds(gpu, 0.0, _ACCUMULATION_PASSES * result_bytes)
    reduced_gradient_bytes = amounts.gradient_all_reduce_bytes.at(sizes)
    backward_sent = reduced_gradient_bytes * all_reduce_factor(tp)
    backward_hops = np.where(flags.all_reduces_gradient, all_reduce_hops(tp), 0)[:, None]
    backward_s = (
        masked(flags.launches_kernel & flags.requires_grad, kernels_s)
        + masked(flags.is_stored & flags.requires_grad, accumulation_s)
        + link.seconds(backward_sent, backward_hops)
    )

    is_activation = (graph.storage == graph.positions) & ~flags.is_stored & ~flags.is_cache
    boundary_bytes = _boundary_bytes(graph, result_bytes)
    return NodeCosts(
        result_bytes=result_bytes,
        allocated_bytes=masked(is_activation, result_bytes),
        internal_saved_bytes=amounts.internal_saved_bytes.at(sizes),
        forward_scratch_bytes=forward_scratch,
        backward_scratch_bytes=amounts.backward_scratch_bytes.at(sizes) + reduced_gradient_bytes,
        cache_bytes=masked(flags.is_cache, result_bytes),
        forward_s=_of_slowest_rank(forward_s),
        backward_s=_of_slowest_rank(backward_s),
        recompute_s=_of_slowest_rank(compute_s),
        collective_bytes=forward_sent + backward_sent,
        boundary_bytes=boundary_bytes,
        boundary_gradient_bytes=_boundary_bytes(graph, masked(flags.requires_grad, result_bytes)),
        boundary_traffic_bytes=boundary_bytes,
    )


def generation_costs(
    graph: GraphArrays,
    prefill: NodeCosts,
    decode: NodeCosts,
    final_cache_bytes: Array,
    runs_per_token: Array,
    new_tokens: int,
    gpu: Gpu,
) -> NodeCosts:
    """Return the costs of a whole generation, from the graph priced for the prompt and for one token.

    The prefill gives the first token. For each of the others, the nodes in `runs_per_token` run again.
    """
    steps = new_tokens - 1
    cache_s = _CACHE_PASSES * (prefill.cache_bytes + final_cache_bytes) / 2 / gpu.memory_bytes_per_s
    decode_boundary_bytes = _boundary_bytes(graph, masked(runs_per_token, decode.result_bytes))
    return replace(
        prefill,
        forward_s=prefill.forward_s + steps * masked(runs_per_token, decode.forward_s) + steps * cache_s,
        collective_bytes=prefill.collective_bytes + steps * masked(runs_per_token, decode.collective_bytes),
        boundary_traffic_bytes=prefill.boundary_bytes + steps * decode_boundary_bytes,
        forward_scratch_bytes=prefill.forward_scratch_bytes + final_cache_bytes,  # the copy that appends
        cache_bytes=final_cache_bytes,
    )


def _bytes_read(graph: GraphArrays, sizes: Sizes, result_bytes: Array) -> Array:
    operand, reader = graph.operands_read
    read = np.minimum(result_bytes[operand], result_bytes[graph.storage[operand]])  # a broadcast is read once
    routed = graph.amounts.routed_weight_bytes.at(sizes)[reader]  # an expert without tokens is not read
    read = np.where(routed > 0, np.minimum(read, routed), read)
    return masked(graph.flags.is_lookup, result_bytes) + sum_by_index(reader, read, len(result_bytes))


def _kernel_seconds(gpu: Gpu, matmul_s: Array | float, moved_bytes: Array) -> Array:
    memory_s = moved_bytes / gpu.memory_bytes_per_s
    if gpu.kind == "cuda":  # it works while the host launches the next kernel
        return np.maximum(matmul_s / MATMUL_EFFICIENCY + memory_s, gpu.launch_s)
    return matmul_s + memory_s + gpu.launch_s


def _of_slowest_rank(seconds: Array) -> Array:
    """Give every rank the slowest one's time, since they wait for it at the next collective."""
    return np.broadcast_to(seconds.max(1, keepdims=True), seconds.shape)


def _boundary_bytes(graph: GraphArrays, nbytes: Array) -> Array:
    """Return the bytes that are made before each position and used at it or later."""
    return live_bytes(graph.positions + 1, graph.last_use, masked(graph.flags.crosses_stages, nbytes))
