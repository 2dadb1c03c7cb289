"""Keeps what some blocks save for the backward pass in host memory.

A tensor leaves as soon as it is saved, and its device memory is free once the next block has run. In the
backward pass it comes back while that next block runs. All views of one piece of memory share one copy.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from fxshard.core import torch_private
from fxshard.core.ops.fetching import is_working_copy
from fxshard.core.ops.saving import Pack, Unpack, View, memory_of, saving_through
from fxshard.runtime.copies import Copy, start_download, start_upload


class _Item:
    """One piece of a device's memory, on its way to the host or there. It lives while autograd needs it."""

    def __init__(self, x: Tensor, turn: int) -> None:
        self.device, self.first_turn, self.writes = x.device, turn, torch_private.writes_to(x)
        elements = x.untyped_storage().nbytes() // x.itemsize
        self.download = start_download([x.detach().as_strided((elements,), (1,), 0)])
        self.upload: Copy | None = None

    def start_return(self) -> Copy:
        if self.upload is None:
            self.upload = start_upload(self.download.wait(), self.device)
        return self.upload


class _DeviceItems:
    """What one device has offloaded in one forward pass."""

    def __init__(self) -> None:
        # By the turn of the block that saves them. A weak dictionary, unlike a weak set, keeps their order.
        self.by_turn: dict[int, weakref.WeakKeyDictionary[_Item, None]] = defaultdict(
            weakref.WeakKeyDictionary
        )
        self._reached: int | None = None  # by the running backward pass
        self._lock = threading.Lock()

    def reach(self, turn: int) -> None:
        """Bring back what a block and the one before it have saved, and let go of what later ones have."""
        with self._lock:
            if not torch_private.is_in_backward_pass() or (
                self._reached is not None and self._reached <= turn
            ):
                return
            if self._reached is None:
                torch_private.after_backward_pass(self._end_backward_pass)
            self._drop_uploads(after=turn)
            self._reached = turn
            for item in (*reversed([*self.by_turn[turn]]), *reversed([*self.by_turn[turn - 1]])):
                item.start_return()

    def _end_backward_pass(self) -> None:
        self._drop_uploads(after=-1)
        self._reached = None

    def _drop_uploads(self, after: int) -> None:
        """Autograd frees the items itself, unless the graph is retained."""
        for items in self.by_turn.values():
            for item in items:
                if item.first_turn > after:
                    item.upload = None


class Offloader:
    """Offloads for one stage's forward pass through one microbatch. Its blocks count their turns from 0."""

    def __init__(self) -> None:
        self._turn, self._is_offloaded = 0, False
        self._by_device: dict[torch.device, _DeviceItems] = defaultdict(_DeviceItems)
        self._by_memory: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[_Item]]
        self._by_memory = weakref.WeakKeyDictionary()
        self._staying: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def saving(self, staying: Iterable[object]) -> AbstractContextManager[object]:
        """Return the context for the forward pass. To move a `staying` tensor would free nothing."""
        memories = (memory_of(x) for x in staying if isinstance(x, Tensor))
        self._staying.update(memory for memory in memories if memory is not None)
        return saving_through(self._save)

    def enter(self, turn: int, is_offloaded: bool) -> None:
        self._turn, self._is_offloaded = turn, is_offloaded
        self._finish_downloads([turn - 2])

    def finish(self) -> None:
        """End the forward pass. The caller may then write to its results."""
        self._finish_downloads([self._turn - 1, self._turn])

    def _finish_downloads(self, turns: Iterable[int]) -> None:
        for turn in turns:
            for items in self._by_device.values():
                for item in items.by_turn[turn]:
                    item.download.wait()

    def _save(self, x: Tensor, outer: Pack) -> Unpack:
        if x.is_cpu:
            return outer(x)
        items, turn = self._by_device[x.device], self._turn
        unpack = self._offloaded(x, items) or outer(x)

        def reach_and_unpack() -> Tensor:
            items.reach(turn)
            return unpack()

        return reach_and_unpack

    def _offloaded(self, x: Tensor, items: _DeviceItems) -> Unpack | None:
        memory = memory_of(x) if self._is_offloaded and x.numel() else None
        if memory is None or memory in self._staying or is_working_copy(memory):
            return None
        item = self._by_memory[memory]() if memory in self._by_memory else None
        if item is None or item.writes != torch_private.writes_to(x):
            item = _Item(x, self._turn)
            self._by_memory[memory] = weakref.ref(item)
        items.by_turn[self._turn][item] = None
        view = View.of(x)
        return lambda: view.into(item.start_return().wait()[0])
