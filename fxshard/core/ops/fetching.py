"""Brings a rank's graph the weights that are divided or offloaded, a bucket at a time and one bucket ahead.

Autograd keeps nothing of a fetched weight. Where it would save one, it saves a way to fetch it again:

    forward     fetch 0, start 1 | compute | fetch 1, start 2 | compute | fetch 2 | compute
    backward    fetch 2, start 1 | compute | drop 2, fetch 1, start 0 | compute | drop 1, fetch 0 | compute

A recomputed region asks for its buckets in the forward order, and its backward pass then finds them there.
Replicas run the same graph, so they ask for the same buckets in the same order. Only what autograd saves can
differ, where their counts of rows do: a weight that is broadcast over one row stays a view, and over two it
is copied. The replicas then compare what they have saved, and `hold` the buckets on which they differ.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fxshard.core import torch_private
from fxshard.core.ops.context import Context
from fxshard.core.ops.saving import Pack, Unpack, View, memory_of, saving_through

_Arrival = Callable[[], list[Tensor]]  # waits for a bucket's shards


class Supply(Protocol):
    """One rank's way to the owners of the weights that are not plain."""

    def owners(self, names: Sequence[str]) -> list[Tensor]:
        """Return the tensors that take these weights' gradients, as the operands of one node."""

    def start_fetch(self, names: Sequence[str], dtypes: Sequence[torch.dtype]) -> _Arrival:
        """Begin to bring the rank's shards to its device. An encoded one comes as its bytes.

        The result is called once, or never.
        """

    def owner_gradients(
        self, names: Sequence[str], gradients: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Return the gradients of `owners(names)`, given those of the shards."""


class Bucket(NamedTuple):
    """Weights that are fetched together."""

    names: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...]
    is_resident: tuple[bool, ...]  # Such a shard is on the device anyway, so autograd may keep it.
    # Where in the stage's graph they are needed. A recomputed region needs them from its start to its end.
    first: int
    last: int
    is_recomputed: bool  # whether the fetch is in such a region


class _Origin(NamedTuple):
    """Which shard some memory holds."""

    fetcher: "Fetcher"
    bucket: int
    position: int


_FETCHED: weakref.WeakKeyDictionary[torch.UntypedStorage, _Origin] = weakref.WeakKeyDictionary()
_RESIDENT: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class Fetcher:
    """Fetches one rank's buckets for one microbatch, and again for each backward pass through it."""

    def __init__(self, supply: Supply, buckets: Sequence[Bucket]) -> None:
        self.supply, self.buckets = supply, buckets
        self._used: set[int] = set()  # by the forward pass
        self.needs: Counter[int] = Counter()  # how often the backward pass needs each bucket
        self._lasting: dict[int, list[Tensor]] = {}  # the buckets that it does not fetch again
        self._arriving: dict[int, _Arrival] = {}
        # Of the running backward pass, in which the threads of several devices may ask for one rank's shards:
        self._held: dict[int, list[Tensor]] = {}
        self._awaited: list[int] | None = None  # the buckets that it has not asked for yet, in their order
        self._lock = threading.Lock()

    def shards(self, number: int) -> list[Tensor]:
        """Return a bucket's shards for its node, which runs again if it is recomputed."""
        if number in self._used:
            return [shard.detach() for shard in self.shards_again(number)]
        self._used.add(number)
        bucket, shards = self.buckets[number], self._wait(number)
        self._arriving = {number + 1: self._start(number + 1)} if number + 1 < len(self.buckets) else {}
        if bucket.is_recomputed:
            self.will_need(number)
        for position, (shard, is_resident) in enumerate(zip(shards, bucket.is_resident, strict=True)):
            if is_resident:
                _RESIDENT.add(shard.untyped_storage())
            else:
                _FETCHED[shard.untyped_storage()] = _Origin(self, number, position)
        return shards

    def will_need(self, number: int) -> None:
        """Note that the backward pass needs a bucket, so that it is fetched ahead."""
        self.needs[number] += 1

    def hold(self, number: int) -> None:
        """After the forward pass, fetch a bucket now in place of later. It is kept only if it is needed."""
        shards = self._start(number)()
        if number in self.needs:
            self._lasting[number] = shards

    def shards_again(self, number: int) -> list[Tensor]:
        """Return a bucket's shards for the backward pass, and let go of those that it has passed."""
        if number in self._lasting:
            return self._lasting[number]
        if not torch_private.is_in_backward_pass():  # someone reads what autograd has saved
            return self._start(number)()
        with self._lock, torch.no_grad():
            if number not in self._held:
                self._advance_to(number)
            return self._held[number]

    def _advance_to(self, number: int) -> None:
        if self._awaited is None:
            needed = self.needs.keys() - self._lasting.keys()
            self._awaited = sorted(needed, key=lambda each: (-self.buckets[each].last, each))
            torch_private.after_backward_pass(self._end_backward_pass)

        def is_ahead(other: int) -> bool:
            return self.buckets[other].first <= self.buckets[number].last

        self._held = {other: shards for other, shards in self._held.items() if is_ahead(other)}
        self._held[number] = self._wait(number)
        self._awaited = [other for other in self._awaited if other != number and is_ahead(other)]
        self._arriving = {each: self._arriving.get(each) or self._start(each) for each in self._awaited[:1]}

    def _end_backward_pass(self) -> None:
        self._held, self._arriving, self._awaited = {}, {}, None

    def _start(self, number: int) -> _Arrival:
        return self.supply.start_fetch(self.buckets[number].names, self.buckets[number].dtypes)

    def _wait(self, number: int) -> list[Tensor]:
        return (self._arriving.pop(number, None) or self._start(number))()


def fetch(fetcher: Fetcher, number: int) -> Sequence[Tensor]:
    """Return the shards of a bucket. Their gradients go to the weights' owners."""
    if not torch.is_grad_enabled():
        return fetcher.shards(number)
    owners = [fetcher.supply.owners([name]) for name in fetcher.buckets[number].names]
    is_trainable = [any(owner.requires_grad for owner in of_weight) for of_weight in owners]
    return _Fetch.apply(fetcher, number, is_trainable, *chain.from_iterable(owners))


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, fetcher: Fetcher, number: int, is_trainable: Sequence[bool], *owners: Tensor
    ) -> tuple[Tensor, ...]:
        shards = fetcher.shards(number)
        ctx.supply, ctx.names = fetcher.supply, fetcher.buckets[number].names
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(shard for shard, trains in zip(shards, is_trainable) if not trains))
        return tuple(shards)

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.supply.owner_gradients(ctx.names, gradients)


def is_working_copy(memory: torch.UntypedStorage) -> bool:
    """Return whether some memory is that of a resident shard, which `fetch` has given out."""
    return memory in _RESIDENT


def fetching_again() -> AbstractContextManager[object]:
    """Return a context in which autograd saves no fetched shard, nor any view of one."""
    return saving_through(_save_origin)


def _save_origin(x: Tensor, outer: Pack) -> Unpack:
    memory = memory_of(x)
    if memory is None or memory not in _FETCHED:
        return outer(x)
    (fetcher, number, position), view = _FETCHED[memory], View.of(x)
    fetcher.will_need(number)
    return lambda: view.into(fetcher.shards_again(number)[position])
