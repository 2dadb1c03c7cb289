"""Recognises a mask of [expert, slot, token] that gives each slot at most one expert, and its uses."""

import torch
from torch.fx import Node

from fxshard.core.graph import aten, named, op_name, operands, shape, value
from fxshard.frontend.trace.recorder import Recorder
from fxshard.frontend.trace.size_arithmetic import as_size


def unaliased(node: Node) -> Node:
    """Return the node that another one only gives other strides."""
    return unaliased(operands(node)[0]) if node.target is aten.alias.default else node


def column_of(index: Node) -> tuple[Node, int | None]:
    """Return the matrix and the number of a column. Any other node comes with None."""
    if index.target is aten.select.int and index.args[1] == 1:
        return operands(index)[0], named(index)["index"]
    return index, None


def expert_of(recorder: Recorder, flags: Node) -> tuple[Node, int] | None:
    """Return the mask and the expert if `flags` are `mask[expert]`."""
    part = operands(flags)[0] if flags.target is aten.reshape.default else flags
    if part.target is aten.select.int and part.args[1] == 0:
        mask, expert = operands(part)[0], part.args[2]
    elif part.target is aten.index.Tensor and len(named(part)["indices"]) == 1:
        mask, index = operands(part)
        expert = as_size(recorder, index)
    else:
        return None
    is_one_expert = isinstance(expert, int) and shape(flags) == shape(mask)[1:]
    return (mask, expert) if is_one_expert and _is_mask_of_experts(mask) else None  # type: ignore[return-value]


def busy_experts_of(flags: Node) -> Node | None:
    """Return the mask if `flags` are `mask.sum((1, 2)) > 0`."""
    if op_name(flags.target) not in ("gt", "greater") or flags.args[1] != 0:
        return None
    counts = operands(flags)[0]
    if counts.target is not aten.sum.dim_IntList or not _is_mask_of_experts(mask := operands(counts)[0]):
        return None
    sums_the_rest = sorted(dim % 3 for dim in named(counts)["dim"] or ()) == [1, 2]
    return mask if sums_the_rest and len(shape(flags)) == 1 else None


def _is_mask_of_experts(mask: Node) -> bool:
    return len(shape(mask)) == 3 and isinstance(shape(mask)[0], int) and _is_one_hot(mask, 0)


def _is_one_hot(node: Node, dim: int) -> bool:
    """Return whether a tensor has only zeros along a dim, apart from at most a single one."""
    if node.op != "call_function" or not operands(node):
        return False
    source, is_last = operands(node)[0], dim == len(shape(node)) - 1
    if node.target is aten.one_hot.default:
        return is_last
    if node.target is aten.permute.default:
        return _is_one_hot(source, named(node)["dims"][dim])
    if node.target is aten.reshape.default:
        keeps_the_dim = is_last and shape(source)[-1:] == shape(node)[-1:]
        return keeps_the_dim and _is_one_hot(source, len(shape(source)) - 1)
    if node.target is aten.mul.Tensor and len(factors := operands(node)) == 2:  # as by an expert's capacity
        return any(
            value(flags).dtype == torch.bool and shape(other) == shape(node) and _is_one_hot(other, dim)
            for flags, other in (factors, factors[::-1])
        )
    return node.target in (aten.alias.default, aten.to.dtype) and _is_one_hot(source, dim)
