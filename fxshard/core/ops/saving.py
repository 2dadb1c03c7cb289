"""Layers that decide what autograd keeps in place of a tensor that it saves for the backward pass.

torch calls only the innermost pair of saved-tensor hooks. Here each layer is also given the one around it, so
that it can take some tensors and pass on the rest, be it to `checkpoint` or to the user's own hooks.
"""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fxshard.core import torch_private

Unpack = Callable[[], Tensor]
Pack = Callable[[Tensor], Unpack]
Layer = Callable[[Tensor, Pack], Unpack]


def saving_through(layer: Layer) -> AbstractContextManager[object]:
    """Return a context in which `layer` gets each saved tensor, and the way in which it would be kept."""
    hooks = torch_private.saved_tensor_hooks()
    outer: Pack = _keep if hooks is None else lambda x: partial(hooks[1], hooks[0](x))
    return torch.autograd.graph.saved_tensors_hooks(lambda x: layer(x, outer), operator.call)


def _keep(x: Tensor) -> Unpack:
    """Keep a tensor as autograd does without hooks. With any, it no longer looks for writes itself."""
    kept, writes = x.detach(), torch_private.writes_to(x)

    def unpack() -> Tensor:
        if torch_private.writes_to(kept) != writes:
            raise RuntimeError(
                f"A tensor of the shape {tuple(kept.shape)} that the backward pass needs has been modified "
                "by an inplace operation since the forward pass."
            )
        return kept

    return unpack


class View(NamedTuple):
    """How a tensor lies in its memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(x: Tensor) -> "View":
        return View(x.dtype, tuple(x.shape), x.stride(), int(x.storage_offset()))

    def into(self, base: Tensor) -> Tensor:
        """Return the same view of a tensor whose memory has the same contents."""
        return base.view(self.dtype).as_strided(self.shape, self.strides, self.offset)


def memory_of(x: Tensor) -> torch.UntypedStorage | None:
    """Return the object that all views of a tensor share, unless a `View` of it would not give `x` again."""
    is_plain = x.layout is torch.strided and not (x.is_nested or x.is_conj() or x.is_neg())
    return x.untyped_storage() if is_plain else None
