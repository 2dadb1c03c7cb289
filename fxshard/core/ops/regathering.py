"""Where autograd would save a gathered tensor, it saves the shard, and the backward pass gathers it again.

This is what divides the inputs of the sharded products in Korthikanti et al. 2022, "Reducing Activation
Recomputation in Large Transformer Models". All ops that have saved one tensor share one gather.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from fxshard.core.ops.saving import Pack, Unpack, View, memory_of, saving_through

Gather = Callable[[Sequence[Tensor]], Tensor]  # from the shards that this process has


class _Gathered:
    """Stands for one gathered tensor among those that autograd has saved."""

    def __init__(self, shards: Sequence[Tensor], gather: Gather) -> None:
        self._unsaved, self._gather = [shard.detach() for shard in shards], gather
        self._saved: list[Unpack] = []
        self._whole: Tensor | None = None  # from the first read in a backward pass until the last
        self._saves = self._reads = 0

    def save(self, outer: Pack) -> None:
        self._saved += map(outer, self._unsaved)
        self._unsaved, self._saves = [], self._saves + 1

    def read(self) -> Tensor:
        whole = self._whole
        if whole is None:
            with torch.no_grad():
                whole = self._gather([unpack() for unpack in self._saved])
        self._reads += 1
        self._whole = whole if self._reads % self._saves else None
        return whole


_GATHERED: weakref.WeakKeyDictionary[torch.UntypedStorage, _Gathered] = weakref.WeakKeyDictionary()


def note_gathered(whole: Tensor, shards: Sequence[Tensor], gather: Gather) -> None:
    """Say that `gather(shards)` makes the memory of `whole` again. It must not refer to `whole`."""
    if torch.is_grad_enabled() and whole.numel():
        _GATHERED[whole.untyped_storage()] = _Gathered(shards, gather)


def gathering_again() -> AbstractContextManager[object]:
    """Return a context in which autograd saves no tensor that `note_gathered` knows, nor any view of one."""
    return saving_through(_save_shards)


def _save_shards(x: Tensor, outer: Pack) -> Unpack:
    memory = memory_of(x)
    if memory is None or memory not in _GATHERED:
        return outer(x)
    gathered, view = _GATHERED[memory], View.of(x)
    gathered.save(outer)
    return lambda: view.into(gathered.read())
