"""Delays all-reduces. Linear ops run on partial sums, so that sums which meet share one all-reduce."""

from dataclasses import replace

from torch.fx import Node

from fxshard.core.graph import aten, info, op_name, operands, value
from fxshard.core.mesh import MeshAxis
from fxshard.core.sharding import PARTIAL, PARTIAL_GRAD, Shard, SymbolicShard, sharding_of
from fxshard.passes.op_table import is_linear
from fxshard.passes.propagate.builder import ShardedBuilder

_ADDITIONS = (aten.add.Tensor, aten.sub.Tensor)
_MULTIPLICATIONS = (aten.mul.Tensor, aten.mul.Scalar)
_DIVISIONS = (aten.div.Tensor, aten.div.Scalar)


def keep_partial(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node | None:
    """Add an op with a partial operand so that its result is partial too, or return None to reduce first."""
    partials = [x for x in inputs if sharding_of(x) == PARTIAL]
    for traced, x in zip(operands(node), inputs):
        # Another user of a partial sum would need an all-reduce of its own.
        if isinstance(sharding_of(x), Shard) or (x in partials and len(traced.users) > 1):
            return None
    partial, result = partials[0], info(node).value
    if result is None:
        return None
    if any(isinstance(sharding_of(x), SymbolicShard) and value(x).shape == result.shape for x in inputs):
        return None  # To reduce-scatter the sum sends less than to gather those shares and then do so.
    if op_name(node.target) == "dropout" and builder.shares_of(partial):
        return None  # On shares, a rank saves only its part of the mask.
    source = value(partial)
    if len(inputs) == 1 and is_linear(node, MeshAxis.TP) and result.dtype == source.dtype:
        if op_name(node.target) == "dropout":  # The ranks must draw one mask, and it follows the strides.
            partial = builder.add(
                aten.contiguous.default, (partial,), replace(info(partial), alias=True), PARTIAL
            )
        return builder.copy(node, [partial], PARTIAL)
    # The remaining ops must not make the all-reduce any larger.
    if result.shape != source.shape or not result.dtype.is_floating_point:
        return None
    if op_name(node.target) == "to" and result.dtype.itemsize <= source.dtype.itemsize:
        return builder.copy(node, inputs, PARTIAL)
    is_dividend = node.target in _DIVISIONS and node.args[0] is operands(node)[0] and partial is inputs[0]
    if len(partials) == 1 and (node.target in _MULTIPLICATIONS or is_dividend):
        scaled = [x if x is partial else builder.reshard(x, PARTIAL_GRAD) for x in inputs]
        return builder.copy(node, scaled, PARTIAL)
    adds_tensors = node.target in _ADDITIONS and len(inputs) == 2
    if adds_tensors and (len(partials) == 2 or _is_added_to_a_partial(builder, node)):
        return builder.copy(node, [builder.reshard(x, PARTIAL) for x in inputs], PARTIAL)
    return None


def _is_added_to_a_partial(builder: ShardedBuilder, node: Node) -> bool:
    """Return whether a traced node's only user adds it to a partial sum that exists already."""
    user, *other_users = node.users
    if other_users or user.target not in _ADDITIONS:
        return False
    return any(x in builder.copies and sharding_of(builder.copies[x]) == PARTIAL for x in operands(user))
