"""Rewrites `as_strided` as `unfold` where it lays overlapping windows along a dim, as local attention does.

`as_strided` addresses memory, which a functional graph does not have. `unfold` says the same by dims.
"""

import math
from collections.abc import Sequence

from fxshard.core import torch_private
from fxshard.core.graph import aten
from fxshard.core.sizes import concrete
from fxshard.core.torch_private import OpOverload
from fxshard.frontend.trace.aliases import Arguments, Dim
from fxshard.frontend.trace.canonicalize.table import Rewritten, rewrites
from fxshard.frontend.trace.canonicalize.views import sliced
from fxshard.frontend.trace.proxy_ops import reshape
from fxshard.frontend.trace.proxy_tensor import ProxyTensor, view
from fxshard.frontend.trace.recorder import NeedsValues, Recorder, symbolic


@rewrites("as_strided")
def _as_strided(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    x, size, stride, offset = named.values()
    for dim in range(len(size) - 1) if offset is None else ():
        if (windows := _windows(x, size, stride, dim)) is not None:
            return windows
    raise NeedsValues(f"{op} depends on memory addresses")


def _windows(x: ProxyTensor, size: Sequence[Dim], stride: Sequence[Dim], dim: int) -> ProxyTensor | None:
    """Return the view if its dims `dim` and `dim + 1` count windows and their elements, or else None.

    The windows run along one dim of `x`, or along several that lie in memory as one. All other dims stay:

        x     size (..., length, ...)          stride (..., s, ...)
        view  size (..., count, width, ...)    stride (..., step * s, s, ...)
    """
    end = x.dim() - (len(size) - dim - 2)  # of the dims that the windows run along
    if end <= dim:
        return None
    count, width = size[dim : dim + 2]
    window_stride, element_stride = _examples(x.recorder, stride[dim : dim + 2])
    step = window_stride // element_stride if element_stride else 0
    length = math.prod(x.shape[dim:end])
    before, after = list(x.shape[:dim]), list(x.shape[end:])
    merged_strides = [stride[dim + 1] * math.prod(x.shape[at + 1 : end]) for at in range(dim, end)]
    strides = zip(x.shape, x.spec.stride, [*stride[:dim], *merged_strides, *stride[dim + 2 :]])
    equal = [
        *zip([*before, *after], [*size[:dim], *size[dim + 2 :]]),
        *((has, needs) for elements, has, needs in strides if symbolic(elements) != 1),
        (stride[dim], step * stride[dim + 1]),
    ]
    reach = (count - 1) * step + width
    are_equal = all(len(set(_examples(x.recorder, pair))) == 1 for pair in equal)
    if step < 1 or not are_equal or not (count > 0 and reach <= length):
        return None
    for has, needs in equal:
        torch_private.require(has == needs)
    merged = sliced(reshape(x, [*before, length, *after], always=True), dim, 0, reach)
    windows = view(merged, aten.unfold.default, (dim, width, step))
    last = windows.dim() - 1
    return view(windows, aten.permute.default, ([*range(dim + 1), last, *range(dim + 1, last)],))


def _examples(recorder: Recorder, sizes: Sequence[Dim]) -> Sequence[int]:
    return concrete(symbolic(list(sizes)), recorder.sizes)
