"""Finds where a mixture's experts can live on different ranks with nothing sent between their layers."""

from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import Stored, aten, info, operands, shape
from fxshard.core.sizes import product
from fxshard.passes.rules import is_pointwise


def next_expert_layer(first: Node) -> Node | None:
    """The one layer of the same experts that all of `first`'s result reaches, each token's row by itself."""
    experts = operands(first)[1]
    rows = product(shape(experts))
    between, ends, pending = {first}, set(), list(first.users)
    while pending:
        node = pending.pop()
        if node.target is ops.expert_linear:
            ends.add(node)
        elif node not in between:
            if not _keeps_rows(node) or product(shape(node)[:-1]) != rows:
                return None
            between.add(node)
            pending += node.users
    if len(ends) != 1:
        return None
    x, chosen, weight = operands(last := ends.pop())
    return last if chosen is experts and weight not in between and shape(x)[:2] == shape(experts) else None


def _keeps_rows(node: Node) -> bool:
    if node.op != "call_function" or info(node).value is None:
        return False
    if node.target is aten.slice.Tensor:
        return bool(node.args[1] == len(shape(node)) - 1)
    return node.target is aten.reshape.default or is_pointwise(node)


def stored_weight(node: Node) -> tuple[Node, list[int]] | None:
    """The weight that `node` is a cast or a transpose of, with the weight's dimension behind each of its."""
    order = list(range(len(shape(node))))
    while node.target in (aten.permute.default, aten.to.dtype):
        if node.target is aten.permute.default:
            order = [node.args[1][dim] for dim in order]  # type: ignore[index, misc]
        node = operands(node)[0]
    return (node, order) if info(node).stored is Stored.WEIGHT else None
