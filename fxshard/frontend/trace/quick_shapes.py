"""Works out the results of the commonest ops without fake tensors, which would take half of a trace.

Each rule answers only where the operands' sizes agree as they are written, so that it needs no guard. All
other calls, and so all that fail, are left to the fake tensors.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import SymInt, Tensor

from fxshard.core import torch_private
from fxshard.core.graph import aten
from fxshard.core.sizes import Size, plain
from fxshard.frontend.trace.aliases import Arguments, Dim, Function, Tree

# Elementwise, though torch does not tag them so.
_ELEMENTWISE = (
    aten.__and__.Tensor, aten.__or__.Tensor, aten.to.dtype, aten.where.ScalarOther, aten.where.ScalarSelf,
)  # fmt: skip
_PLAIN = (bool, int, float, str, torch.dtype, type(None))


class Operand(NamedTuple):
    """A tensor, as the rules see it."""

    size: tuple[Dim, ...]
    stride: tuple[Dim, ...]
    dtype: torch.dtype


class Result(NamedTuple):
    """A tensor without gaps, whose dims lie in memory in `order`, from the outermost on."""

    size: Sequence[Dim]
    dtype: torch.dtype
    order: tuple[int, ...] | None = None  # None if it is contiguous
    is_view: bool = False  # of the first operand


def quick_result(op: Function, args: Sequence[Tree], kwargs: Arguments) -> Result | None:
    """Return the result of a call whose tensors are `Operand`s, or None if no rule is sure of it."""
    if op is aten.reshape.default:
        return _reshaped(*args)
    if op is aten.unsqueeze.default:
        return _unsqueezed(*args)
    if op is aten.linear.default and not kwargs:
        return _linear(*args)
    if op in _ELEMENTWISE or torch.Tag.pointwise in getattr(op, "tags", ()):
        return _elementwise(op, args, kwargs)
    return None


def _reshaped(x: Operand, shape: Sequence[Dim]) -> Result | None:
    size, given = list(shape), [dim for dim in shape if _written(dim) != -1]
    if not _is_contiguous(x) or not _are_ordinary([*x.size, *given]) or len(size) - len(given) > 1:
        return None
    elements, given_elements = (math.prod(map(_written, dims)) for dims in (x.size, given))
    if len(given) == len(size):
        return Result(size, x.dtype, is_view=True) if elements == given_elements else None
    # The open dim gets the symbolic dims that the new shape does not name, and what is left of the numbers.
    named = [_written(dim) for dim in given]
    spare = [dim for dim in x.size if isinstance(dim, SymInt) and _written(dim) not in named]
    old_count, new_count = (
        math.prod(dim for dim in dims if isinstance(dim, int)) for dims in (x.size, given)
    )
    open_dim = math.prod(spare, start=old_count // new_count)
    if _written(open_dim) * given_elements != elements:
        return None
    return Result([open_dim if _written(dim) == -1 else dim for dim in size], x.dtype, is_view=True)


def _unsqueezed(x: Operand, dim: Dim) -> Result | None:
    dims = len(x.size) + 1
    if not isinstance(dim, int) or not -dims <= dim < dims:
        return None
    return _reshaped(x, [*x.size[: dim % dims], 1, *x.size[dim % dims :]])


def _linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Result | None:
    if len(weight.size) != 2 or not x.size or x.dtype != weight.dtype or not _are_ordinary(x.size):
        return None
    outputs, inputs = map(_written, weight.size)
    fits_bias = bias is None or (bias.dtype == x.dtype and list(map(_written, bias.size)) == [outputs])
    return (
        Result([*x.size[:-1], weight.size[0]], x.dtype)
        if fits_bias and _written(x.size[-1]) == inputs
        else None
    )


def _elementwise(op: Function, args: Sequence[Tree], kwargs: Arguments) -> Result | None:
    """Broadcast the sizes. The dtype and the order of the dims are those of a real call on tiny tensors."""
    tensors = [arg for arg in args if isinstance(arg, Operand)]
    if not tensors or not all(isinstance(arg, (Operand, *_PLAIN)) for arg in (*args, *kwargs.values())):
        return None
    size: list[Dim] = []
    for from_end in range(max(len(x.size) for x in tensors), 0, -1):
        dims = [x.size[-from_end] for x in tensors if len(x.size) >= from_end]
        longer = [dim for dim in dims if _written(dim) != 1]
        if not _are_ordinary(dims) or len(set(map(_written, longer))) > 1:
            return None
        size.append(longer[0] if longer else 1)
    with torch_private.untraced(), torch.autocast("cpu", enabled=False):
        tiny_args = [_tiny(arg) if isinstance(arg, Operand) else arg for arg in args]
        try:
            tiny = op(*tiny_args, **kwargs)
        except RuntimeError:
            return None
    if not isinstance(tiny, Tensor) or tiny.shape != tuple(min(_example(dim), 2) for dim in size):
        return None
    if any(isinstance(arg, Tensor) and torch_private.share_storage(arg, tiny) for arg in tiny_args):
        return None
    order = sorted(range(len(size)), key=lambda dim: (-tiny.stride()[dim], -tiny.shape[dim]))
    return Result(size, tiny.dtype, None if tiny.is_contiguous() else tuple(order))


def _tiny(x: Operand) -> Tensor:
    """Return real ones, at most two in each dim, whose strides compare as the operand's do."""
    size, strides = [min(_example(dim), 2) for dim in x.size], list(map(_example, x.stride))
    tiny_strides = [
        math.prod(length for length, other in zip(size, strides) if 0 < other < stride) if stride else 0
        for stride in strides
    ]
    return torch.ones(2 ** len(size), dtype=x.dtype, device="cpu").as_strided(size, tiny_strides)


def _is_contiguous(x: Operand) -> bool:
    expected: Size = 1
    for dim, stride in zip(reversed(x.size), reversed(x.stride)):
        if _written(dim) != 1 and _written(stride) != expected:
            return False
        expected *= _written(dim)
    return True


def _are_ordinary(dims: Sequence[Dim]) -> bool:
    """Return whether no dim is empty, and no symbolic one is 1, for which torch would make a guard."""
    return all(_example(dim) >= (2 if isinstance(dim, SymInt) else 1) for dim in dims)


def _written(dim: Dim) -> Size:
    return plain(torch_private.expression(dim)) if isinstance(dim, SymInt) else dim


def _example(dim: Dim) -> int:
    return int(torch_private.example_of(dim)) if isinstance(dim, SymInt) else dim
