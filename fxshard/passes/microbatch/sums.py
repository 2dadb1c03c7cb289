"""Ops on sums over the batch, such as a loss. A linear one can run on each microbatch's summand."""

from torch.fx import Node

from fxshard.core.graph import aten, is_differentiable, op_name, operands, value
from fxshard.core.mesh import MeshAxis
from fxshard.passes.microbatch.builder import FRACTION, Merge, MicrobatchBuilder, Rewritten
from fxshard.passes.op_table import is_linear


def on_summands(builder: MicrobatchBuilder, node: Node) -> Rewritten | None:
    """Add an op of which an operand is a summand, if the op's result is then a summand too."""
    inputs, name = operands(node), op_name(node.target)
    if not all(isinstance(builder.state_of(x), Merge) for x in inputs):
        return None
    if name == "cat" or (node.target in (aten.add.Tensor, aten.sub.Tensor) and len(inputs) == 2):
        summand = _combine(builder, node)
    elif name in ("add", "sub", "rsub") and len(inputs) == 1 and node.args[0] is inputs[0]:
        summand = _add_number(builder, node)
    else:
        summand = _scale(builder, node)
    return Rewritten(summand, Merge.SUM) if summand else None


def _combine(builder: MicrobatchBuilder, node: Node) -> Node | None:
    """Add or join tensors. One that is not a summand yet is weighted, which integers can't be."""
    inputs = operands(node)
    if not all(builder.state_of(x) is Merge.SUM or value(x).dtype.is_floating_point for x in inputs):
        return None
    return builder.copy(node, [builder.summand_of(x) for x in inputs])


def _add_number(builder: MicrobatchBuilder, node: Node) -> Node | None:
    """Each microbatch adds its fraction of the number."""
    if not value(node).dtype.is_floating_point:
        return None
    summand = builder.copy(node, [builder.copy_of(operands(node)[0])])
    summand.update_arg(1, summand.args[1] * FRACTION)
    return summand


def _scale(builder: MicrobatchBuilder, node: Node) -> Node | None:
    """Apply an op that is linear in its one summand, with operands that all microbatches share."""
    inputs, name = operands(node), op_name(node.target)
    summand, *others = (x for x in inputs if builder.state_of(x) is not Merge.SAME)
    rounds = bool(node.kwargs)
    is_dividend = name == "div" and not rounds and node.args[0] is summand
    if others or not (is_linear(node, MeshAxis.DP) or name in ("mul", "to") or is_dividend):
        return None
    dtype = value(node).dtype
    if not is_differentiable(dtype) and dtype != value(summand).dtype:  # Such a cast truncates.
        return None
    return builder.copy(node, [builder.copy_of(x) for x in inputs])
