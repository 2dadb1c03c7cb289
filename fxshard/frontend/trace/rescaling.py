"""The one write to a weight that a call may make: to multiply or divide it by a number before it is used.

Models do that when they go from training to evaluation, to keep half precision from overflowing. Nothing has
read the weight by then, so the split model can rescale it before the call, and the graph needs no write.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fxshard.core.graph import aten
from fxshard.core.torch_private import OpOverload
from fxshard.frontend.trace.aliases import Arguments, Tree
from fxshard.frontend.trace.proxy_tensor import read

_DIVIDES = {aten.mul_.Tensor: False, aten.mul_.Scalar: False, aten.div_.Tensor: True, aten.div_.Scalar: True}


class Rescaling(NamedTuple):
    """A weight is multiplied by a number, or divided by it."""

    weight: str
    number: int | float
    divides: bool


def as_rescaling(op: OpOverload, args: Sequence[Tree], kwargs: Arguments) -> Rescaling | None:
    """Return a write as a rescaling, or None if it is another one or comes too late."""
    if op not in _DIVIDES or kwargs or torch.is_grad_enabled():
        return None
    weight, number = args
    if not isinstance(weight, torch.nn.Parameter) or type(number) not in (int, float):
        return None
    node = read(args[0])
    is_used = any(earlier.users for earlier in node.graph.find_nodes(op="get_attr", target=node.target))
    return None if is_used or node.op != "get_attr" else Rescaling(str(node.target), number, _DIVIDES[op])
