"""The time that a device works on each node's kernels, once the host has launched them.

    on a GPU   kernel = max(FLOPs / (efficiency * occupancy * peak rate), bytes / memory rate) + start
    on a CPU   kernel = FLOPs / rate + bytes / memory rate

A GPU's kernel fetches its next operands while it multiplies, so it follows the roofline. A matrix product is
cut into tiles of its result, and each multiprocessor takes one tile at a time. The last wave of tiles takes
as long as a full one, which is wave quantisation:

    waves     = elements of the result / (elements of a tile * multiprocessors)
    occupancy = waves / ceil(waves)

So narrow shards and small microbatches are slower for each FLOP, and a larger microbatch gains nothing once
the waves are full.
"""

from typing import NamedTuple

import numpy as np

from fxshard.core.cluster import MATMUL_EFFICIENCY, Gpu
from fxshard.core.sizes import Sizes
from fxshard.cost_model.arrays import Array, masked, rows_at, sum_by_index
from fxshard.cost_model.graph_arrays import GraphArrays

KERNEL_START_S = 2e-6  # assumed: a GPU drains one kernel, and fills with the next
_TILE_ELEMENTS = 256 * 128  # cuBLAS's most efficient tile
_MIN_OCCUPANCY = 0.5  # below it, tiles of half the size or a sum in two halves take no more waves
_BACKWARD_TRAFFIC = 2  # an op's backward pass moves this many times the bytes of its forward pass
_ACCUMULATION_PASSES = 3  # adding a weight's new gradient to its old one reads both and writes one


class KernelScales(NamedTuple):
    """Factors by [position, tp_rank], for work that depends on where the tokens are routed."""

    matmul: Array
    result: Array
    routed: Array  # of the rows that may each read another expert's matrix


def kernel_seconds(
    graph: GraphArrays, sizes: Sizes, result_bytes: Array, scratch_bytes: Array, scales: KernelScales | None
) -> tuple[Array, Array]:
    """Return the seconds of the forward and of the backward pass, by [position, tp_rank]."""
    matmul_s = graph.amounts.matmul_s.at(sizes) / graph.matmul_speedup
    routed_bytes = graph.amounts.routed_weight_bytes.at(sizes)
    if scales:
        matmul_s, result_bytes = matmul_s * scales.matmul, result_bytes * scales.result
        routed_bytes = routed_bytes * scales.routed
    moved_bytes = result_bytes + _bytes_read(graph, result_bytes, routed_bytes) + 2 * scratch_bytes
    if len(graph.gpus) == 1:
        return _seconds_on(graph.gpus[0], graph, matmul_s, moved_bytes, result_bytes)
    forward_s, backward_s = np.zeros((2, *result_bytes.shape))
    for gpu in dict.fromkeys(graph.gpus):
        tp_ranks = [tp_rank for tp_rank, of_rank in enumerate(graph.gpus) if of_rank == gpu]
        work = (amounts[:, tp_ranks] for amounts in (matmul_s, moved_bytes, result_bytes))
        forward_s[:, tp_ranks], backward_s[:, tp_ranks] = _seconds_on(gpu, graph, *work)
    return forward_s, backward_s


def _seconds_on(
    gpu: Gpu, graph: GraphArrays, matmul_s: Array, moved_bytes: Array, result_bytes: Array
) -> tuple[Array, Array]:
    flags = graph.flags
    slowdown = 1 / wave_occupancy(result_bytes / graph.itemsize[:, None], gpu)
    forward_s = _roofline_seconds(gpu, matmul_s * slowdown, moved_bytes)

    # Each product of the backward pass has the shape of the operand whose gradient it is.
    operand, product = graph.differentiated_matrices
    products = np.maximum(np.bincount(product, minlength=len(matmul_s)), 1)
    mean_slowdown = sum_by_index(product, slowdown[operand], len(matmul_s)) / products[:, None]
    backward_matmul_s = matmul_s * graph.backward_matmuls[:, None] * mean_slowdown
    backward_s = _roofline_seconds(gpu, backward_matmul_s, _BACKWARD_TRAFFIC * moved_bytes)
    accumulation_s = _ACCUMULATION_PASSES * result_bytes / gpu.memory_bytes_per_s
    return (
        masked(flags.launches_kernel, forward_s),
        masked(flags.launches_kernel & flags.requires_grad, backward_s)
        + masked(flags.is_stored & flags.requires_grad, accumulation_s),
    )


def wave_occupancy(result_elements: Array, gpu: Gpu) -> Array:
    """Return the share of the multiprocessors' time that a matrix product with such a result fills."""
    if gpu.multiprocessors is None:
        return np.ones_like(result_elements)
    waves = result_elements / (_TILE_ELEMENTS * gpu.multiprocessors)
    return np.maximum(waves / np.maximum(np.ceil(waves), 1), _MIN_OCCUPANCY)


def _roofline_seconds(gpu: Gpu, matmul_s: Array, moved_bytes: Array) -> Array:
    memory_s = moved_bytes / gpu.memory_bytes_per_s
    if gpu.kind == "cuda":
        return np.maximum(matmul_s / MATMUL_EFFICIENCY, memory_s)
    return matmul_s + memory_s


def _bytes_read(graph: GraphArrays, result_bytes: Array, routed_bytes: Array) -> Array:
    operand, reader = graph.operands_read
    stored = rows_at(result_bytes, graph.storage[operand])
    read = np.minimum(rows_at(result_bytes, operand), stored)  # a broadcast is read once
    routed = rows_at(routed_bytes, reader)  # an expert without tokens is not read
    read = np.where(routed > 0, np.minimum(read, routed), read)
    return masked(graph.flags.is_lookup, result_bytes) + sum_by_index(reader, read, len(result_bytes))
