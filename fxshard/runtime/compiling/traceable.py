"""Which ops of a rank's graph the compiler can trace, and the form in which it is given fxshard's own.

An op that is not known here runs eagerly, which is always right.
"""

import operator
from collections.abc import Callable
from functools import cache, wraps
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import Target

from fxshard.core import collectives, ops
from fxshard.core.graph import is_custom, op_name
from fxshard.core.torch_private import OpOverload
from fxshard.runtime.compiling.dropout import dropout
from fxshard.runtime.compiling.traced_group import traced_group

# These compute from their arguments alone, and read no tensor on the host.
_OWN_OPS = {
    ops.aligned_mask, ops.among_rows, ops.batch_norm_step, ops.class_statistics, ops.cross_entropy_of,
    ops.embedding_range, ops.grouped_attention, ops.index_from, ops.label_weight, ops.nearest_row,
    ops.reduce_losses, ops.select_ranges, ops.take, ops.unless_empty, ops.zeros_after, dropout,
}  # fmt: skip
# These run between the parts, so that autograd can keep a share in place of what is gathered from it.
_OF_SHARES = {
    collectives.all_to_all, collectives.gather_to_tensor_group, collectives.reduce_scatter, collectives.split,
}  # fmt: skip
_READING_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# Where the tags mislead. The tracer has turned every index that is a mask into positions.
_IS_TRACEABLE = {"index": True, "ctc_loss": False}
_GROUP = "process group "


def is_traceable(node: Node) -> bool:
    """Return whether a node can be in a compiled part."""
    if node.op != "call_function":
        return False
    if node.target is ops.unless_empty:
        name = str(node.args[0])
        return _is_traceable(operator.attrgetter(name)(torch.ops if "." in name else ops))
    return _is_traceable(node.target)


def _is_traceable(target: Target) -> bool:
    if isinstance(target, OpOverload):
        is_plain = not is_custom(target) and _READING_VALUES.isdisjoint(target.tags)
        return _IS_TRACEABLE.get(op_name(target), is_plain)
    if isinstance(target, BuiltinFunctionType):  # such as torch's own bindings of ATen ops
        return target is operator.getitem or target.__module__.startswith("torch")
    return target in _OWN_OPS or (_is_collective(target) and target not in _OF_SHARES)


def _is_collective(target: Target) -> bool:
    return getattr(target, "__module__", None) == collectives.__name__


@cache
def for_compiler(target: Target) -> Target:
    """Return what a compiled part calls in place of a traceable op.

    The compiler runs fxshard's own on tensors without data, and does not read their Python.
    """
    if not isinstance(target, FunctionType):
        return target
    function: Callable[..., Any] = target

    def traced(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_with_group, args), **kwargs)

    return torch.compiler.allow_in_graph(wraps(function, assigned=("__name__",), updated=())(traced))


def as_argument(x: Any) -> Any:
    """Return a part's argument in the form that the compiler takes: a plain tensor, or a group's name."""
    if isinstance(x, torch.Tensor):
        return x if type(x) in (torch.Tensor, torch.nn.Parameter) else torch.ops.aten.alias.default(x)
    return _GROUP + x.group_name if isinstance(x, torch.distributed.ProcessGroup) else x


def _with_group(x: Any) -> Any:
    return traced_group(x.removeprefix(_GROUP)) if isinstance(x, str) and x.startswith(_GROUP) else x
