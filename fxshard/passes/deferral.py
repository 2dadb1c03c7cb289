"""Finds the products whose weights' gradients the zero-bubble schedule puts off. The cost model asks too.

Such a product is the only use of a weight matrix, with at most casts and transpositions between them. So the
weight's gradient arrives once for each microbatch, and no collective is on its way. All other gradients come
with the backward pass. So do those of a recomputed block or a chunked run, whose activations would otherwise
have to be kept.
"""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from fxshard.core.graph import Arg, Stored, Trace, aten, info, may_be_empty, named, shape, value
from fxshard.passes.pipeline import StageGraph

_ON_THE_WAY = (aten.to.dtype, aten.permute.default)


class Deferrable(NamedTuple):
    """A product, as the operands of `ops.deferring_linear`."""

    x: Node
    weight: Node
    bias: Arg
    is_transposed: bool
    read: Node  # of the weight, which is no operand


def deferrable_products(nodes: Iterable[Node]) -> dict[Node, Deferrable]:
    """Return those of a whole graph, whether or not their operands require grad."""
    reads = [node for node in nodes if node.op == "get_attr" and info(node).stored is Stored.WEIGHT]
    times_read, products = Counter(read.target for read in reads), {}
    for read in reads:
        if times_read[read.target] > 1 or len(shape(read)) != 2:
            continue
        weight, user = read, _only_user(read)
        while user is not None and user.target in _ON_THE_WAY:
            weight, user = user, _only_user(user)
        if user is not None and (product := _as_linear(user, weight, read)):
            products[user] = product
    return products


def with_deferred_products(
    trace: Trace, stages: Sequence[StageGraph], recomputed_blocks: Container[int]
) -> list[StageGraph]:
    """Return the stages with the products that they defer. A weight that is sent on is needed at once."""
    products, marked = deferrable_products(trace.graph.nodes), []
    for stage in stages:
        own = set(stage.nodes).difference(*(run.nodes for run in stage.chunked_runs))
        deferred = {
            node: product[:-1]
            for node, product in products.items()
            if {node, product.read} <= own and stage.blocks[node] not in recomputed_blocks
        }
        marked.append(replace(stage, deferred=deferred))
    return marked


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _as_linear(node: Node, weight: Node, read: Node) -> Deferrable | None:
    if node.target is aten.linear.default:
        x, matrix, bias = (named(node)[name] for name in ("input", "weight", "bias"))
    elif node.target is aten.matmul.default:
        (x, matrix), bias = node.args, None
    elif node.target is aten.addmm.default and named(node)["alpha"] == named(node)["beta"] == 1:
        bias, x, matrix = node.args[:3]
    else:
        return None
    if matrix is not weight or weight in (x, bias) or may_be_empty(node):
        return None
    if not value(weight).dtype.is_floating_point:
        return None
    return Deferrable(x, weight, bias, node.target is not aten.linear.default, read)
