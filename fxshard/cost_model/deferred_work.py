"""The work that the zero-bubble schedule takes out of a backward pass, and the memory that it then needs.

Of a deferred product's two backward products one moves, with the sum into its weight's `.grad`. Until then
the product keeps its input, and the gradient of its result. These pile up while the backward pass frees what
was saved, so the peak of a run `a..b` may be anywhere in that pass:

    peak(a, b) = max over p in a..b of  saved(a, p) + transient(p) + kept(p + 1, b)
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fxshard.cost_model.activation_memory import activation_memory
from fxshard.cost_model.arrays import Array, Uses, sum_by_index
from fxshard.cost_model.graph_arrays import GraphArrays
from fxshard.cost_model.node_costs import NodeCosts
from fxshard.cost_model.segment_costs import DeferredCosts, SegmentCosts, pass_seconds
from fxshard.cost_model.segments import Segments
from fxshard.passes.deferral import deferrable_products


class DeferrableProducts(NamedTuple):
    """The products whose two operands require grad, each with three positions in the graph."""

    product: Array
    read: Array  # of its weight
    x: Array  # the node that allocated its input

    @staticmethod
    def of(graph: GraphArrays) -> "DeferrableProducts":
        position = {node: position for position, node in enumerate(graph.nodes)}
        found = [
            (position[node], position[each.read], position[each.x])
            for node, each in deferrable_products(graph.nodes).items()
        ]
        product, read, x = np.array(found, int).reshape(-1, 3).T
        can_wait = graph.flags.requires_grad[read] & graph.flags.requires_grad[x]
        if graph.chunks:
            can_wait &= graph.chunks.tables.most_whole[product, 0] == 0
        return DeferrableProducts(product[can_wait], read[can_wait], graph.storage[x[can_wait]])


def with_deferred_work(
    tables: SegmentCosts,
    graph: GraphArrays,
    costs: NodeCosts,
    products: DeferrableProducts,
    starts: Array,
    recomputed: Array,
) -> SegmentCosts:
    """Return the tables under deferral. `costs` are of the same ranks, and `recomputed` masks the blocks."""
    is_deferred = ~recomputed[graph.block[products.product]]
    if not is_deferred.any():
        return tables
    product, read, x = (positions[is_deferred] for positions in products)
    positions = len(graph.nodes)
    segments, moved_share = Segments(starts, positions), np.zeros(positions)
    moved_share[product], moved_share[read] = 1 / 2, 1
    seconds = pass_seconds(segments, costs.times.backward.scaled(moved_share))

    storage, first_user = Uses(x, product).first_of_each_item()
    kept_bytes = sum_by_index(product, costs.gradient_bytes[product], positions)
    kept_bytes = kept_bytes + sum_by_index(first_user, costs.allocated_bytes[storage], positions)
    # kept(p + 1, b) is what all positions after `p` keep, less what those after `b` do.
    from_here = np.cumsum(np.append(kept_bytes, 0 * kept_bytes[:1], 0)[::-1], 0)[::-1]
    piling_up = replace(costs, backward_scratch_bytes=costs.backward_scratch_bytes + from_here[1:])
    peak_bytes = activation_memory(graph, piling_up, segments, graph.recomputed_nodes(recomputed)).peak_bytes
    return replace(
        tables,
        peak_activation_bytes=np.maximum(
            tables.peak_activation_bytes, peak_bytes - segments.at_stop(from_here)
        ),
        deferred=DeferredCosts(np.broadcast_to(seconds, peak_bytes.shape), segments.total(kept_bytes)),
    )
