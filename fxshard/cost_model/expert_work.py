"""What routing does to the costs of experts, and the all-to-alls of expert parallelism.

The op table prices a rank's even share of a layer's rows. But all ranks wait for the busiest one. Of `n`
ranks that share `R` rows, one with `e` of the `E` experts expects `mean = R * e / E`, and the busiest

    mean + z(n) * sqrt(mean * (1 - e / E) + (spread * mean) ** 2 / e)

The first term under the root is chance, and the second is that some experts are more popular than others.
`z(n)` is the expected largest of `n` standard normal numbers. Ranks that split every expert have no such
loss, but on a GPU their narrow matrices leave tiles empty.

Under expert parallelism `R` is the rows of all replicas, and a rank has only its piece of the weights. Its
memory is for the `budgeted_rows`. Each all-to-all sends `(replicas - 1) / replicas` of the rows of its tensor
shard's experts, which is exact on average over the ranks if all experts are equally popular.
"""

from typing import NamedTuple

import numpy as np

from fxshard.core.expert_parallel import BUDGETED_IMBALANCE, budgeted_rows
from fxshard.core.sizes import Sizes, evaluate
from fxshard.cost_model.arrays import Array, filled, masked
from fxshard.cost_model.expert_layers import ExpertLayers
from fxshard.cost_model.graph_arrays import GraphArrays
from fxshard.cost_model.host_time import AllToAlls
from fxshard.cost_model.kernel_time import KernelScales
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.step_time import expected_largest
from fxshard.passes.op_table.costs import INDEX_BYTES

ROUTING_SPREAD = 0.5  # assumed: the standard deviation of an expert's popularity, over their mean


def owned_experts(held: Array, replicas: int) -> Array:
    """Return the most experts that a replica owns of those that each tp_rank holds."""
    return np.asarray(np.ceil(held / replicas))


def kernel_scales(graph: GraphArrays, sizes: Sizes, config: ParallelConfig) -> KernelScales | None:
    """Return by what each node's work differs from the op table's, or None if the graph has no experts.

    In one process the replicas take turns, so each one's rows meet all experts as they would at home.
    """
    if not graph.experts:
        return None
    scales = KernelScales(*filled(len(KernelScales._fields), len(graph.nodes), graph.tp, 1.0))
    replicas = config.replicas if config.expert_parallel and not config.is_one_process else 1
    for layers in graph.experts:
        held = np.maximum(layers.shapes.held, 1)
        load = _busiest_rows(layers, sizes, replicas, config) / _even_rows(layers, sizes, held)
        scales.matmul[layers.projections] = load * (layers.tile_padding if config.gpu.kind == "cuda" else 1)
        scales.routed[layers.projections] = load
        if replicas > 1:
            scales.result[layers.hidden] = load
            scales.result[layers.weights] = owned_experts(held, replicas) / held
    return scales


def _tokens_and_slots(layers: ExpertLayers, sizes: Sizes) -> tuple[int, int]:
    return max(evaluate(layers.shapes.tokens, sizes), 1), max(evaluate(layers.shapes.slots, sizes), 1)


def _even_rows(layers: ExpertLayers, sizes: Sizes, own: Array) -> Array:
    """Return how many of one replica's rows go to so many experts."""
    tokens, slots = _tokens_and_slots(layers, sizes)
    return tokens * slots * own / layers.shapes.experts


def _senders(config: ParallelConfig) -> float:
    """Return the rows of all replicas, in those of the priced one. Each is taken to have the most."""
    return config.replicas * max(config.rows_by_replica) / max(config.replica_rows, 1)


def _busiest_rows(layers: ExpertLayers, sizes: Sizes, replicas: int, config: ParallelConfig) -> Array:
    """Return by tp_rank the rows that it works on if it is the busiest, where so many replicas share them."""
    (tokens, slots), experts = _tokens_and_slots(layers, sizes), layers.shapes.experts
    held = np.maximum(layers.shapes.held, 1)
    own, senders = owned_experts(held, replicas), _senders(config) if replicas > 1 else 1
    mean = senders * _even_rows(layers, sizes, own)
    owners = min(replicas * (len(held) if held.max() < experts else 1), experts)
    deviation = np.sqrt(mean * (1 - own / experts) + (ROUTING_SPREAD * mean) ** 2 / own)
    most = senders * tokens * np.minimum(own, slots)
    return np.asarray(np.minimum(mean + expected_largest(owners) * deviation, most))


class Dispatches(NamedTuple):
    """What expert parallelism changes, by [position, tp_rank]."""

    result_scale: Array
    scratch_scale: Array
    saved_bytes: Array  # the rows that an owner has received, and keeps for its weights' gradients
    buffer_bytes: Array  # the two ends of an all-to-all
    forward_bytes: Array  # sent
    backward_bytes: Array
    all_to_alls: AllToAlls


def dispatches(graph: GraphArrays, sizes: Sizes, config: ParallelConfig, result_bytes: Array) -> Dispatches:
    """Return the costs of one microbatch's dispatches and combines. `result_bytes` are as without them."""
    replicas, requires_grad, positions = config.replicas, graph.flags.requires_grad, len(graph.nodes)
    result_scale, scratch_scale = filled(2, positions, graph.tp, 1.0)
    saved_bytes, buffer_bytes, forward_bytes, backward_bytes, count_bytes = filled(5, positions, graph.tp)
    forward, backward, is_dispatch = np.zeros((3, positions))
    most_experts = np.full(positions, np.inf)
    for layers in graph.experts:
        (tokens, slots), experts = _tokens_and_slots(layers, sizes), layers.shapes.experts
        held = np.array(layers.shapes.held)
        own, all_tokens = owned_experts(held, replicas), round(tokens * _senders(config))
        # These two are in units of one replica's rows.
        received = np.array([budgeted_rows(all_tokens, slots, int(n), experts) for n in own]) / tokens / slots
        sent = held / experts
        result_scale[layers.hidden] = scratch_scale[layers.projections] = received
        result_scale[layers.weights] = own / np.maximum(held, 1)
        most_experts[layers.projections] = own.max()

        copies = np.where(layers.has_row_for_each_slot, 1, slots)[:, None]
        row_bytes = result_bytes[layers.sources] * copies
        saved_bytes[layers.first] = masked(requires_grad[layers.first_weights], received * row_bytes)
        for position, nbytes, has_gradient in (
            (layers.first, row_bytes, requires_grad[layers.sources]),
            (layers.last, result_bytes[layers.last], requires_grad[layers.last]),
        ):
            buffer_bytes[position] += (np.minimum(BUDGETED_IMBALANCE * sent, 1) + received) * nbytes
            forward_bytes[position] += sent * nbytes * (replicas - 1) / replicas
            backward_bytes[position] += masked(has_gradient, sent * nbytes * (replicas - 1) / replicas)
            forward[position] += 1
            backward[position] += has_gradient
        count_bytes[layers.first], is_dispatch[layers.first] = held * INDEX_BYTES * (replicas - 1), 1

    link = config.all_to_all_link
    forward_s = link.seconds(forward_bytes, forward[:, None])
    backward_s = link.seconds(backward_bytes, backward[:, None])
    if not config.is_one_process:  # the replicas first gather each other's counts of rows
        forward_bytes = forward_bytes + count_bytes
        forward_s = forward_s + config.links.replica_group.seconds(
            count_bytes, is_dispatch[:, None] * (replicas - 1)
        )
    all_to_alls = AllToAlls(forward, backward, forward_s, backward_s, is_dispatch, most_experts)
    return Dispatches(
        result_scale, scratch_scale, saved_bytes, buffer_bytes, forward_bytes, backward_bytes, all_to_alls
    )
