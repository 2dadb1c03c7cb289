"""Putting a tower's features among the tokens, and running a tower on only some of its images."""

import importlib
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fxshard.core.ops.shards import zeros_after


def place_features(x: Tensor, index: Tensor, features: Tensor, first: int = 0) -> Tensor:
    """Return `x` with feature `index[i]` as its vector `i`, wherever that index is not negative.

    `features` are those from number `first` on.
    """
    if not len(features):  # The sum is zero, and keeps the tower in the backward pass.
        return x + features.sum(0)
    taken = features.index_select(0, (index.flatten() - first).clamp(min=0))
    return torch.where(index.unsqueeze(-1) < 0, x, taken.view(x.shape))


def index_from(index: Tensor, size: int, first: int) -> Tensor:
    """Turn indices into a dim of some size into indices into its elements from `first` on."""
    return torch.where(index < 0, index + size, index) - first


def unless_empty(name: str, size: Sequence[int], dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Tensor:
    """Call the op of this name, unless its result is empty. Its operands then need not fit it."""
    if all(size):
        return _op_named(name)(*args, **kwargs)
    items = (item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg]))
    return zeros_after(size, dtype, *(item for item in items if isinstance(item, Tensor)))


@cache
def _op_named(name: str) -> Callable[..., Tensor]:
    """Return an ATen op such as `aten.add.Tensor`, or one of this package's functions."""
    return operator.attrgetter(name)(torch.ops if "." in name else importlib.import_module(__package__))
