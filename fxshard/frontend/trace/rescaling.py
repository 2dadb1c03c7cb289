"""The writes to a weight that a call may make: to multiply, divide or clamp it by numbers before it is used.

Models do that to keep half precision from overflowing. Nothing has read the weight by then, so the split
model can rescale it before the call, and the graph needs no write.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from fxshard.core.graph import aten
from fxshard.core.torch_private import OpOverload
from fxshard.frontend.trace.aliases import Arguments, Function, Tree
from fxshard.frontend.trace.proxy_tensor import read
from fxshard.frontend.trace.recorder import Recorder

_NUMBERS = (int, float, type(None))  # A clamp may leave out a bound.
_FUNCTIONS: dict[OpOverload, Function] = {
    **dict.fromkeys((aten.mul_.Tensor, aten.mul_.Scalar), torch.mul),
    **dict.fromkeys((aten.div_.Tensor, aten.div_.Scalar), torch.div),
    aten.clamp_.default: torch.clamp,
}


class Rescaling(NamedTuple):
    """A weight becomes `function(weight, *numbers)`, which treats each element by itself."""

    weight: str
    function: Function
    numbers: tuple[int | float | None, ...]

    @property
    def changes_nothing(self) -> bool:
        return self.function is not torch.clamp and self.numbers == (1,)


def as_rescaling(op: OpOverload, args: Sequence[Tree], kwargs: Arguments) -> Rescaling | None:
    """Return a write as a rescaling, or None if it is another one or comes too late."""
    if op not in _FUNCTIONS or kwargs:
        return None
    weight, *numbers = args
    if op is aten.clamp_.default and weight.root is not None and weight.origin.op is aten.detach.default:
        weight = weight.origin.parent  # as in `weight.data.clamp_`
    elif torch.is_grad_enabled():
        return None
    is_weight = isinstance(weight, torch.nn.Parameter)
    if not is_weight or any(type(n) not in _NUMBERS for n in numbers):
        return None
    node = read(weight)
    if node.op != "get_attr":
        return None
    reads = node.graph.find_nodes(op="get_attr", target=node.target)
    is_used = any(_is_used(weight.recorder, earlier) for earlier in reads)
    return None if is_used else Rescaling(str(node.target), _FUNCTIONS[op], tuple(numbers))


def _is_used(recorder: Recorder, node: Node) -> bool:
    """Return whether anything has computed with a node or copied it. A detached view alone is no use."""
    return node in recorder.copied or any(
        user.target is not aten.detach.default or _is_used(recorder, user) for user in node.users
    )
