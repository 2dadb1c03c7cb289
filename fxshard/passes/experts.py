"""Finds where a mixture's experts can live on different ranks with nothing sent between their layers."""

from typing import NamedTuple

from torch.fx import Node

from fxshard.core import ops
from fxshard.core.expert_parallel import EXPERTS_DIM
from fxshard.core.graph import Stored, aten, info, named, operands, shape
from fxshard.core.sizes import product
from fxshard.passes.op_table import is_pointwise


class StoredWeight(NamedTuple):
    """The weight behind a tensor."""

    read: Node
    dims: list[int]  # the weight's dim behind each of the tensor's


class Way(NamedTuple):
    """From one layer of experts to the next."""

    layer: Node
    between: frozenset[Node]


def next_expert_layer(first: Node) -> Node | None:
    """Return the one layer of the same experts that all of `first`'s result reaches, row by row."""
    way = way_to_next_layer(first)
    return way.layer if way else None


def way_to_next_layer(first: Node) -> Way | None:
    """Return `next_expert_layer`, with the nodes through which the rows reach it."""
    chosen_experts = operands(first)[1]
    rows = product(shape(chosen_experts))
    between, layers, pending = {first}, set(), list(first.users)
    while pending:
        node = pending.pop()
        if node.target is ops.expert_linear:
            layers.add(node)
        elif node not in between:
            if not _keeps_rows_apart(node) or product(shape(node)[:-1]) != rows:
                return None
            between.add(node)
            pending += node.users
    if len(layers) != 1:
        return None
    (layer,) = layers
    source, next_experts, weight = operands(layer)
    takes_the_same_rows = next_experts is chosen_experts and shape(source)[:2] == shape(chosen_experts)
    if not takes_the_same_rows or weight in between:
        return None
    return Way(layer, frozenset(between - {first}))


def _keeps_rows_apart(node: Node) -> bool:
    if node.op != "call_function" or info(node).value is None:
        return False
    if node.target is aten.slice.Tensor:
        return named(node)["dim"] == len(shape(node)) - 1
    return node.target is aten.reshape.default or is_pointwise(node)


def path_to_weight(layer: Node) -> list[Node]:
    """Return the nodes from a read to a layer's weight, or none if that is not stored by expert."""
    path = [operands(layer)[2]]
    weight = stored_weight(path[0])
    if weight is None or weight.dims[0] != EXPERTS_DIM:
        return []
    while path[0] is not weight.read:
        path.insert(0, operands(path[0])[0])
    return path


def stored_weight(node: Node) -> StoredWeight | None:
    """Return the weight that a node reads, or that it is a cast or a transpose of."""
    dims = list(range(len(shape(node))))
    while node.target in (aten.permute.default, aten.to.dtype):
        if node.target is aten.permute.default:
            permutation = named(node)["dims"]
            dims = [permutation[dim] for dim in dims]
        node = operands(node)[0]
    return StoredWeight(node, dims) if info(node).stored is Stored.WEIGHT else None
