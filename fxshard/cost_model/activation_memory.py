"""The activation memory of one microbatch, from the liveness of every tensor.

For a stage that runs the positions `a..b`:

    saved(a, p) = the bytes of the items that the nodes `a..p` save for the backward pass, each once
    peak(a, b)  = max over p in a..b of  saved(a, p) + transient(p)

    transient(p) = max(forward(p), backward(p)) + rebuilt(p)
    forward(p)   = the activations that are alive at p and not yet saved, and p's scratch space
    backward(p)  = the gradients that are alive at p, and p's scratch space
    rebuilt(p)   = what the nodes of a recomputed region, up to p, save while it runs again

The backward pass undoes the forward pass in reverse, so `saved(a, p)` is the same when either is at `p`. A
recomputed region saves only its inputs (Chen et al. 2016, "Training Deep Nets with Sublinear Memory Cost").
What an offloaded block saves is on the device only while that block or the next one runs, in either pass.

An item is a piece of memory. Of `n` positions, item `p` is the result that node `p` allocates, and item
`n + p` is what it saves besides, such as dropout's mask. A view belongs to the item of its source.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from fxshard.cost_model.arrays import Array, Uses, live_bytes, masked, sum_by_index
from fxshard.cost_model.graph_arrays import GraphArrays
from fxshard.cost_model.node_costs import NodeCosts
from fxshard.cost_model.segments import Segments


class ActivationMemory(NamedTuple):
    """Tables over the runs of segments, or arrays by position."""

    saved_bytes: Array
    peak_bytes: Array


def activation_memory(
    graph: GraphArrays,
    costs: NodeCosts,
    segments: Segments,
    is_recomputed: Array,
    offloaded: Array | None = None,
) -> ActivationMemory:
    """Return `saved` and `peak` for every run.

    `is_recomputed` is a mask over the positions, and `offloaded` one over the blocks.
    """
    item_bytes = _item_bytes(costs)
    saved, _, transient = _saved_and_transient(graph, costs, is_recomputed, offloaded)

    # The peak splits into what the run's earlier segments have saved, and the peak within one segment. An
    # item that both of them save counts twice, which can't happen when the run is a single segment.
    saved_bytes = segments.total_used(saved, item_bytes)
    saved_earlier = np.concatenate([np.zeros_like(saved_bytes[:, :1]), saved_bytes[:, :-1]], 1)
    within = np.maximum.reduceat(_saved_in_segment(segments, saved, item_bytes) + transient, segments.starts)
    return ActivationMemory(saved_bytes, segments.maximum(saved_earlier + within[None]))


def activations_by_position(
    graph: GraphArrays, costs: NodeCosts, segments: Segments, is_recomputed: Array, offloaded: Array
) -> ActivationMemory:
    """Return each node's share of its segment's `saved` and `peak`, by [position, tp_rank].

    An item counts for the first node that saves it. What is only passing at the peak counts for the node
    that runs then.
    """
    item_bytes, positions = _item_bytes(costs), len(graph.nodes)
    saved, rebuilt, transient = _saved_and_transient(graph, costs, is_recomputed, offloaded)
    item, position = segments.first_uses(saved)
    saved_bytes = sum_by_index(position, item_bytes[item], positions)
    rebuilt_bytes = sum_by_index(rebuilt.position, item_bytes[rebuilt.item], positions)
    held = _saved_in_segment(segments, saved, item_bytes) + transient
    peak_bytes = np.zeros_like(saved_bytes)
    for (start, stop), tp_rank in product(zip(segments.starts, segments.stops), range(held.shape[1])):
        peak = start + held[start:stop, tp_rank].argmax()
        before = slice(start, peak + 1)
        in_region = graph.region[before] == graph.region[peak]
        shares = saved_bytes[before, tp_rank] + in_region * rebuilt_bytes[before, tp_rank]
        shares[-1] += max(held[peak, tp_rank] - shares.sum(), 0)
        peak_bytes[before, tp_rank] = shares
    return ActivationMemory(saved_bytes, peak_bytes)


def least_saved_by_read(
    graph: GraphArrays, costs: NodeCosts, choices: Sequence[Array], counts: Array
) -> Array:
    """Return the ranks' mean of saved bytes by [choice, read], for some masks of recomputed positions.

    An item counts only at the first read at which any choice saves it. So however a stage mixes the choices,
    it saves at least their sum. Only the items of the nodes in the mask `counts` are taken.
    """
    item_bytes = _item_bytes(costs).mean(1) * np.tile(counts, 2)
    reads = Segments(graph.start_of_read, len(graph.nodes))
    by_choice = [_saved_and_rebuilt(graph, costs, is_recomputed)[0] for is_recomputed in choices]
    first_read = np.full(len(item_bytes), reads.count)
    for item, position in by_choice:
        np.minimum.at(first_read, item, reads.of_position[position])
    counted = (
        np.unique(item[reads.of_position[position] == first_read[item]]) for item, position in by_choice
    )
    return np.array([np.bincount(first_read[item], item_bytes[item], reads.count) for item in counted], float)


def offloaded_items(
    graph: GraphArrays, costs: NodeCosts, is_recomputed: Array, offloaded: Array
) -> tuple[Uses, Array]:
    """Return the items that wait on the host with the nodes that save them, and the bytes of every item."""
    if not offloaded.any():
        return Uses.from_pairs([]), _item_bytes(costs)
    saved, _ = _saved_and_rebuilt(graph, costs, is_recomputed)
    return saved.select(_is_offloaded(graph, saved, offloaded)), _item_bytes(costs)


def _is_offloaded(graph: GraphArrays, saved: Uses, offloaded: Array) -> Array:
    """Return a mask over what is saved. The inputs and outputs stay, since the caller has them."""
    is_callers = np.isin(saved.item, graph.storage[graph.flags.is_input | graph.flags.is_output])
    return offloaded[graph.block[saved.position]] & ~is_callers


def _saved_and_transient(
    graph: GraphArrays, costs: NodeCosts, is_recomputed: Array, offloaded: Array | None
) -> tuple[Uses, Uses, Array]:
    """Return the items that stay on the device until the backward pass, the rebuilt ones, and `transient`."""
    saved, rebuilt = _saved_and_rebuilt(graph, costs, is_recomputed)
    if offloaded is None or not offloaded.any():
        return saved, rebuilt, _transient_bytes(graph, costs, saved, rebuilt, is_recomputed)
    leaves = _is_offloaded(graph, saved, offloaded)
    staying, leaving = saved.select(~leaves), saved.select(leaves)
    transient = _transient_bytes(graph, costs, staying, rebuilt, is_recomputed)
    return staying, rebuilt, transient + _passing_bytes(graph, leaving, _item_bytes(costs))


def _passing_bytes(graph: GraphArrays, offloaded: Uses, item_bytes: Array) -> Array:
    """Return the offloaded bytes on the device: each item's, from its saver to the end of the next block."""
    block_starts = np.append(0, np.flatnonzero(np.diff(graph.block)) + 1)
    blocks = Segments(block_starts, len(graph.nodes))
    item, position = blocks.first_uses(offloaded)
    last = blocks.stops[np.minimum(blocks.of_position + 1, blocks.count - 1)] - 1
    return live_bytes(graph.positions, last, sum_by_index(position, item_bytes[item], len(graph.nodes)))[:-1]


def _item_bytes(costs: NodeCosts) -> Array:
    return np.concatenate([costs.allocated_bytes, costs.internal_saved_bytes])


def _transient_bytes(
    graph: GraphArrays, costs: NodeCosts, saved: Uses, rebuilt: Uses, is_recomputed: Array
) -> Array:
    """Return `transient(p)`."""
    forward = _forward_bytes(graph, costs, Uses.join(saved, rebuilt))
    if not graph.has_backward:
        return forward
    rebuilt_bytes = _rebuilt_bytes(graph, rebuilt, _item_bytes(costs), is_recomputed)
    return np.maximum(forward, _backward_bytes(graph, costs)) + rebuilt_bytes


def _saved_and_rebuilt(graph: GraphArrays, costs: NodeCosts, is_recomputed: Array) -> tuple[Uses, Uses]:
    """Return the items that last until the backward pass, and those that recomputation makes again."""
    saves_internal = np.flatnonzero(costs.internal_saved_bytes.any(1))
    needed = Uses.join(graph.saved, Uses(len(graph.nodes) + saves_internal, saves_internal))
    outputs = np.flatnonzero(graph.flags.is_output & graph.has_backward)
    saved = Uses.join(
        needed.select(~is_recomputed[needed.position]),
        graph.region_inputs.select(is_recomputed[graph.region_inputs.position]),
        Uses(graph.storage[outputs], outputs),
    )
    rebuilt = needed.select(is_recomputed[needed.position] & ~np.isin(needed.item, saved.item))
    return saved, rebuilt.first_of_each_item()


def _forward_bytes(graph: GraphArrays, costs: NodeCosts, counted_elsewhere: Uses) -> Array:
    """Return `forward(p)`. A result counts until the last use of any view of it, or until it is saved."""
    end = len(graph.nodes) - 1
    last_alive = graph.positions
    np.maximum.at(last_alive, graph.storage, np.where(graph.flags.is_output, end, graph.last_use))
    saved_results = counted_elsewhere.select(counted_elsewhere.item <= end)
    np.minimum.at(last_alive, saved_results.item, saved_results.position - 1)
    return live_bytes(graph.positions, last_alive, costs.allocated_bytes)[:-1] + costs.forward_scratch_bytes


def _backward_bytes(graph: GraphArrays, costs: NodeCosts) -> Array:
    """Return `backward(p)`. A tensor's gradient lives from the tensor's last use back to where it is made."""
    is_view = graph.storage != graph.positions
    is_view_of_weight = is_view & graph.flags.is_stored[graph.storage]
    gradient_bytes = masked(graph.flags.requires_grad & ~is_view_of_weight, costs.gradient_bytes)
    # A view's gradient becomes its source's, so at the view itself only one of the two counts.
    first = np.where(is_view, graph.positions + 1, graph.positions)
    last = np.maximum(graph.last_use, first - 1)
    return live_bytes(first, last, gradient_bytes)[:-1] + costs.backward_scratch_bytes


def _rebuilt_bytes(graph: GraphArrays, rebuilt: Uses, item_bytes: Array, is_recomputed: Array) -> Array:
    """Return `rebuilt(p)`. An item counts from the node that saves it to the end of that node's region."""
    region_end = np.zeros(graph.region.max() + 2, int)  # the last entry is that of NO_REGION
    np.maximum.at(region_end, graph.region, graph.positions)
    last = np.where(is_recomputed, region_end[graph.region], graph.positions)
    by_position = sum_by_index(rebuilt.position, item_bytes[rebuilt.item], len(graph.nodes))
    return live_bytes(graph.positions, last, by_position)[:-1]


def _saved_in_segment(segments: Segments, saved: Uses, item_bytes: Array) -> Array:
    """Return `saved(a, p)` for each position `p`, where `a` is the start of its segment."""
    item, position = segments.first_uses(saved)
    added = sum_by_index(position, item_bytes[item], len(segments.of_position))
    through = np.cumsum(added, 0)
    return through - (through - added)[segments.starts][segments.of_position]
