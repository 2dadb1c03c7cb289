"""Finds what a stage runs on the replicas that own its experts. core/expert_parallel.py has the terms.

Consecutive layers of the same experts share one dispatch, so the activation between them runs on the owners
too. A layer whose weight is more than a cast or a transpose of a stored one is not dispatched. It runs where
its tokens are, and its weight is gathered.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import sympy
from torch import nn
from torch.fx import Graph, GraphModule, Node

from fxshard.core import ops
from fxshard.core.expert_parallel import EXPERTS_DIM, expert_bytes
from fxshard.core.graph import Arg, aten, leaves, may_draw, named, operands, shape, substitute, value
from fxshard.core.ops.decoded_weights import EncodedShard
from fxshard.core.ops.dispatch import Dispatch, EncodedPiece
from fxshard.core.ops.fetching import Bucket
from fxshard.core.plan import Placement
from fxshard.core.ranges import count
from fxshard.core.sharding import Shard, sharding_of
from fxshard.core.sizes import product
from fxshard.core.torch_private import mortal_graph_module
from fxshard.passes.experts import path_to_weight, way_to_next_layer
from fxshard.passes.fetching import Places
from fxshard.passes.pipeline import StageGraph


@dataclass(frozen=True)
class Dispatched:
    """The nodes that the owners run between one dispatch and its combine."""

    nodes: tuple[Node, ...]  # in the stage's order; the result of the last is combined
    reads: tuple[Node, ...]  # of the weights, one for each layer
    chosen: Node
    by_row: tuple[Node, ...]  # the operands that travel with the rows
    shared: tuple[Node, ...]  # those that all replicas have alike
    placements: tuple[Placement, ...]  # for each read
    bucket: Bucket
    dp: int

    def of_rank(self, tp_rank: int) -> Dispatch:
        edges = _edges(self.placements[0], tp_rank, self.dp)
        encoded = tuple(_encoded_pieces(placement, tp_rank, self.dp) for placement in self.placements)
        return Dispatch(self.bucket, self.placements[0].shape[EXPERTS_DIM], edges, encoded)

    def layers(self, local: Callable[[Arg], Arg]) -> GraphModule:
        """Return what `ops.dispatch` calls on each owner. `local` gives a number as the rank has it.

        Every tensor with rows is by [row, 1, feature] there, so reshapes have nothing left to do.
        """
        graph = Graph()
        routing = graph.placeholder("routing")
        inputs = self.chosen, *self.reads, *self.by_row, *self.shared
        copies = {x: graph.placeholder(x.name) for x in inputs}
        for node in self.nodes:
            tensors = [copies[x] for x in operands(node)]
            if node.target is ops.expert_linear:
                copies[node] = graph.call_function(ops.routed_linear, (tensors[0], routing, tensors[2]))
            elif node.target is aten.reshape.default:
                copies[node] = tensors[0]
            elif node.target is aten.slice.Tensor:
                bounds = [local(named(node)[name]) for name in ("start", "end", "step")]
                copies[node] = graph.call_function(aten.slice.Tensor, (tensors[0], -1, *bounds))
            else:
                args = substitute(node.args, copies.__getitem__)
                copies[node] = graph.create_node("call_function", node.target, args, dict(node.kwargs))
        graph.output(copies[self.nodes[-1]])
        return mortal_graph_module(nn.Module(), graph)


def plan_dispatches(stage: StageGraph, weights: Mapping[str, Placement], dp: int) -> tuple[Dispatched, ...]:
    """Return a stage's dispatches in their order. All its ranks make them alike."""
    if dp == 1 or not any(placement.keeping.expert_parallel for placement in weights.values()):
        return ()
    finder, found = _Finder(stage, weights, dp), []
    covered: set[Node] = set()
    for node in stage.nodes:
        if node.target is ops.expert_linear and node not in covered and finder.weight_path(node):
            found.append(finder.starting_at(node))
            covered.update(found[-1].nodes)
    return tuple(sorted(found, key=lambda dispatched: finder.position[dispatched.nodes[-1]]))


class _Finder:
    def __init__(self, stage: StageGraph, weights: Mapping[str, Placement], dp: int) -> None:
        self._stage, self._weights, self._dp = stage, weights, dp
        self._places = Places(stage)
        self.position = {node: position for position, node in enumerate(stage.nodes)}

    def weight_path(self, layer: Node) -> list[Node]:
        """Return the nodes from a layer's read to its weight, or none if the layer can't be dispatched."""
        path = path_to_weight(layer)
        if not path:
            return []
        placement = self._weights[str(path[0].target)]
        if not placement.keeping.expert_parallel or placement.other_ranges:
            return []
        knows_its_experts = len(layer.args) > 3  # a rank's first, where the tensor group divides them too
        if placement.dim == EXPERTS_DIM and self._stage.tp > 1 and not knows_its_experts:
            return []
        return path if self._serve_one_op_here(path) else []

    def starting_at(self, layer: Node) -> Dispatched:
        """Return the dispatch of a layer, and of as many after it as can stay on the owners."""
        layers, inside = [layer], {layer}
        while (way := way_to_next_layer(layers[-1])) and self._can_stay(layers[-1], *way):
            layers.append(way.layer)
            inside |= {way.layer, *way.between}
        chosen = operands(layer)[1]
        inside |= {lookup for node in inside - {*layers} for lookup in self._lookups(node, chosen)}
        paths = list(map(self.weight_path, layers))
        reads = tuple(path[0] for path in paths)
        nodes = sorted(inside.union(*(path[1:] for path in paths)), key=self.position.__getitem__)
        own = {*nodes, *reads, chosen}
        outside = list(dict.fromkeys(x for node in nodes for x in operands(node) if x not in own))
        tables = {operands(node)[0] for node in nodes if node.target is aten.index.Tensor}
        shared = tuple(x for x in outside if x in tables or len(shape(x)) <= 1)
        placements = tuple(self._weights[str(read.target)] for read in reads)
        by_row = tuple(x for x in outside if x not in shared)
        bucket = self._bucket(paths, placements, layers[-1])
        return Dispatched(tuple(nodes), reads, chosen, by_row, shared, placements, bucket, self._dp)

    def _can_stay(self, layer: Node, following: Node, between: frozenset[Node]) -> bool:
        """Return whether the rows can stay on their owners from one layer to the next."""
        nodes, regions = {layer, following, *between}, self._stage.regions
        if not (nodes <= self.position.keys() and self.weight_path(following)):
            return False
        if len(set(map(regions.get, nodes))) > 1 or any(map(_has_sharded_rows, nodes)):
            return False
        rows = product(shape(operands(layer)[1]))
        if not all(_runs_on_any_rows(node, rows) for node in between):
            return False
        first, second = (self._weights[str(self.weight_path(x)[0].target)] for x in (layer, following))
        return all(
            _edges(first, tp_rank, self._dp) == _edges(second, tp_rank, self._dp)
            for tp_rank in range(self._stage.tp)
        )

    def _lookups(self, node: Node, chosen: Node) -> list[Node]:
        """Return the nodes that give an op a table's entry for each row's expert, such as its bias.

        An owner looks that up itself, so it does not travel.
        """
        found = []
        for operand in operands(node):
            path = [operand, *operands(operand)] if operand.target is aten.to.dtype else [operand]
            if _is_lookup_by_expert(path[-1], chosen) and self._serve_one_op_here(path):
                found += path
        return found

    def _serve_one_op_here(self, nodes: list[Node]) -> bool:
        """Return whether some nodes are on this stage with one user each, so that they can move to it."""
        return all(node in self.position and len(node.users) == 1 for node in nodes)

    def _bucket(self, paths: list[list[Node]], placements: tuple[Placement, ...], last: Node) -> Bucket:
        """Return how the owners fetch a dispatch's weights.

        A piece is fetched in the narrower dtype that it is cast to, so that autograd keeps no cast.
        """
        dtypes, is_resident = [], []
        for (read, *others), placement in zip(paths, placements):
            stored = value(read).dtype
            cast = next((value(x).dtype for x in others if x.target is aten.to.dtype), stored)
            dtypes.append(cast if cast.itemsize < stored.itemsize else stored)
            is_as_stored = dtypes[-1] == stored or placement.keeping.encoding is not None
            is_resident.append(placement.keeping.resident and is_as_stored)
        names, span = tuple(str(read.target) for read, *_ in paths), self._places.span([last])
        return Bucket(names, tuple(dtypes), tuple(is_resident), *span, last in self._stage.regions)


def _is_lookup_by_expert(node: Node, chosen: Node) -> bool:
    """Return whether a node is `table[chosen]`, for a table with a vector for each expert."""
    if node.target is not aten.index.Tensor or list(named(node)["indices"]) != [chosen]:
        return False
    table = operands(node)[0]
    return len(shape(table)) == 2 and _has_fixed_shape(table)


def _has_sharded_rows(node: Node) -> bool:
    sharding = sharding_of(node)
    return isinstance(sharding, Shard) and sharding.dim != len(shape(node)) - 1


def _has_fixed_shape(node: Node) -> bool:
    return all(isinstance(size, int) for size in shape(node))


def _runs_on_any_rows(node: Node, rows: object) -> bool:
    """Return whether an op that keeps rows apart needs nothing of the replica that they come from."""
    if node.target is aten.reshape.default:
        return True
    if may_draw(node.target, node.args, node.kwargs):
        return False
    if any(isinstance(arg, sympy.Basic) for arg in leaves([node.args, list(node.kwargs.values())])):
        return False
    return all(
        _has_fixed_shape(x) if len(shape(x)) <= 1 else product(shape(x)[:-1]) == rows for x in operands(node)
    )


def _edges(placement: Placement, tp_rank: int, dp: int) -> tuple[int, ...]:
    """Return the first of a rank's experts that each replica owns, and where those of the last one end."""
    pieces = placement.pieces(tp_rank, dp)
    first = min((start for piece in pieces for start, _ in piece), default=0)
    return tuple(accumulate(map(count, pieces), initial=first))


def _encoded_pieces(placement: Placement, tp_rank: int, dp: int) -> tuple[EncodedPiece, ...]:
    if (encoding := placement.keeping.encoding) is None:
        return ()
    ranges, pieces = placement.ranges[tp_rank] if placement.ranges else (), placement.pieces(tp_rank, dp)
    within = (placement.dim, ranges) if placement.is_cut_twice else (None, ())
    by_replica = expert_bytes(encoding, placement.shape, placement.dim, ranges, pieces)
    return tuple(
        EncodedPiece(EncodedShard(encoding, (count(piece), *placement.shape[1:]), *within), count(scales))
        for piece, (scales, _) in zip(pieces, by_replica)
    )
