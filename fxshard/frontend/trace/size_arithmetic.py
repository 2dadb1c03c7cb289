"""Reads whole numbers that a model has computed from sizes with torch, as in `torch.div(length, 64)`.

They stay expressions of the sizes. Measured as other values are, each would get an unrelated symbol.
"""

import operator

import torch
from torch.fx import Node

from fxshard.core.graph import aten, op_name, shape, value
from fxshard.core.sizes import evaluate, product
from fxshard.frontend.trace.aliases import Dim, Tree
from fxshard.frontend.trace.recorder import Recorder, symbolic
from fxshard.frontend.trace.whole_chunks import exact_quotient

_OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_KEEP_THE_NUMBER = (aten.select.int, aten.reshape.default, aten.alias.default)


def as_size(recorder: Recorder, node: Node) -> Dim | None:
    """Return the number in a tensor of one element, or None if it does not follow from sizes alone."""
    return _number(recorder, node) if product(shape(node)) == 1 else None


def _number(recorder: Recorder, arg: Tree) -> Dim | None:
    if not isinstance(arg, Node):
        return recorder.number(arg) if type(arg) is int or getattr(arg, "is_integer", None) is True else None
    if arg.op != "call_function" or value(arg).dtype != torch.long:
        return None
    if arg.target is aten.full.default:
        return _number(recorder, arg.args[1])
    if arg.target in _KEEP_THE_NUMBER:
        return _number(recorder, arg.args[0])
    name = op_name(arg.target)
    if name not in (*_OPERATORS, "div") or len(arg.args) != 2 or "alpha" in arg.kwargs:
        return None
    left, right = (_number(recorder, operand) for operand in arg.args)
    if left is None or right is None:
        return None
    if name != "div":
        return _OPERATORS[name](left, right)
    # Without a remainder, the way of rounding does not matter.
    if type(right) is not int or right < 1 or evaluate(symbolic(left), recorder.sizes) % right:
        return None
    return exact_quotient(recorder, left, right)
