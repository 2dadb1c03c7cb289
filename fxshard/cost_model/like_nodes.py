"""Finds the nodes of a graph that cost the same at all sizes, so that repeated blocks are priced once.

Two nodes are alike if the arrays say the same of them, and of each node whose bytes enter their price. Names
and modules play no part, so this finds repeats of any length, and tells apart layers that are sharded
differently.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fxshard.cost_model.arrays import Array, Uses
from fxshard.cost_model.expert_layers import ExpertLayers
from fxshard.cost_model.graph_arrays import GraphArrays, NodeAmounts, NodeFlags, NodeLaunches
from fxshard.passes.pipeline import Boundaries


class LikeNodes(NamedTuple):
    """A graph's sets of like nodes."""

    graph: GraphArrays  # with the first node of each set, and nothing that depends on the nodes' order
    first: Array  # by set, the position of its first node
    set_of: Array  # by position


def like_nodes(graph: GraphArrays, mark: Array | None = None) -> LikeNodes:
    """Return the sets. Nodes that differ in `mark`, which is by position, are not alike."""
    own = _numbered(zip(*_own_traits(graph), *([] if mark is None else [mark.tolist()])))
    with_storage = _numbered(zip(own.tolist(), own[graph.storage].tolist()))
    traits = [[number] for number in with_storage.tolist()]
    for relation, uses in enumerate(_priced_with(graph)):
        for number, position in zip(with_storage[uses.item].tolist(), uses.position.tolist()):
            traits[position] += relation, number
    set_of = _numbered(map(tuple, traits))
    first = np.unique(set_of, return_index=True)[1]
    return LikeNodes(_only_first(graph, first, set_of), first, set_of)


def _numbered(keys: Iterable[Hashable]) -> Array:
    """Return the same number for equal keys, counted in the order in which they first come."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)


def _own_traits(graph: GraphArrays) -> Iterator[Iterable[Hashable]]:
    """Yield by position each thing that the arrays say of a node by itself."""
    is_own_storage = graph.storage == graph.positions
    numbers = graph.itemsize, graph.backward_matmuls, graph.outlives_its_turn, is_own_storage
    for column in (*vars(graph.flags).values(), *numbers, *graph.matmul_speedup.T):
        yield column.tolist()
    for amounts in (*vars(graph.amounts).values(), *graph.launches, graph.repeats):
        yield amounts.terms_by_position()
    if graph.exchanges:
        yield from graph.exchanges.terms_by_position()
    if graph.chunks:
        yield from graph.chunks.traits()
    roles: dict[int, tuple[Hashable, ...]] = defaultdict(tuple)
    for position, role in _roles_among_experts(graph):
        roles[position] += (role,)
    yield [roles.get(position) for position in range(len(graph.nodes))]


def _roles_among_experts(graph: GraphArrays) -> Iterator[tuple[int, Hashable]]:
    for group, layers in enumerate(graph.experts):
        for position, padding in zip(layers.projections, layers.tile_padding):
            yield position, (group, "projection", *padding)
        for position, has_row_for_each_slot in zip(layers.first, layers.has_row_for_each_slot):
            yield position, (group, "first", has_row_for_each_slot)
        for role, positions in ("weight", layers.weights), ("hidden", layers.hidden), ("last", layers.last):
            yield from ((position, (group, role)) for position in positions)


def _priced_with(graph: GraphArrays) -> Iterator[Uses]:
    """Yield the other nodes on which each node's price depends."""
    yield from (graph.operands_read, graph.differentiated_matrices, graph.gathered)
    for layers in graph.experts:
        yield from (Uses(layers.sources, layers.first), Uses(layers.first_weights, layers.first))


def _only_first(graph: GraphArrays, first: Array, set_of: Array) -> GraphArrays:
    def of_first(uses: Uses) -> Uses:
        item, position = uses.select(first[set_of[uses.position]] == uses.position)
        return Uses(set_of[item], set_of[position])

    def as_sets(layers: ExpertLayers) -> ExpertLayers:
        of_positions = "projections", "weights", "hidden", "first", "last", "sources", "first_weights"
        return layers._replace(**{name: set_of[getattr(layers, name)] for name in of_positions})

    nothing = np.zeros(0, int)
    return replace(
        graph,
        boundaries=Boundaries(tuple(graph.nodes[position] for position in first), (), (), ()),
        block_of_read=nothing,
        block=nothing,
        region=nothing,
        last_use=nothing,
        saved=Uses(nothing, nothing),
        region_inputs=Uses(nothing, nothing),
        storage=set_of[graph.storage[first]],
        itemsize=graph.itemsize[first],
        backward_matmuls=graph.backward_matmuls[first],
        matmul_speedup=graph.matmul_speedup[first],
        flags=NodeFlags(*(mask[first] for mask in vars(graph.flags).values())),
        amounts=NodeAmounts(*(amounts.only(first) for amounts in vars(graph.amounts).values())),
        launches=NodeLaunches(*(counts.only(first) for counts in graph.launches)),
        repeats=graph.repeats.only(first),
        outlives_its_turn=graph.outlives_its_turn[first],
        operands_read=of_first(graph.operands_read),
        differentiated_matrices=of_first(graph.differentiated_matrices),
        gathered=of_first(graph.gathered),
        experts=tuple(map(as_sets, graph.experts)),
        exchanges=graph.exchanges and graph.exchanges.only(first),
        chunks=graph.chunks and graph.chunks.only(first),
    )
