"""Side streams, events and pinned memory for the simulated devices, which otherwise have none.

A copy on a side stream happens as late as CUDA's rules allow, and until then its target holds garbage. So a
missing wait gives wrong numbers, and a tensor that is freed too early fails an assertion.
"""

import contextlib
import weakref
from dataclasses import dataclass, field
from unittest import mock

import torch

from fxshard.runtime import copies
from tests.devices import activity
from tests.devices.memory import on_host

GARBAGE_INTEGER = 127


class QueuedCopy:
    """It keeps the host's tensor alive, as torch's allocator of pinned memory does, but not the device's."""

    def __init__(self, source, target):
        self.is_upload = source.is_cpu
        host, on_device = (source, target) if self.is_upload else (target, source)
        self.host, self.on_device = host.detach(), weakref.ref(on_device)
        on_host(target.detach()).fill_(torch.nan if target.is_floating_point() else GARBAGE_INTEGER)

    def run(self):
        on_device = self.on_device()
        assert on_device is not None, "Device memory was freed while a side stream was using it."
        pair = on_host(on_device.detach()), self.host
        target, source = pair if self.is_upload else reversed(pair)
        target.data.copy_(source)


class Stream:
    def __init__(self, device):
        self.device, self.queue = device, []
        self.done = self.seen_by_host = 0  # how many of its copies
        self.follows_computing = False

    def wait_stream(self, other):
        self.follows_computing = True

    def record_event(self):
        self.follows_computing = False
        return Event(self, len(self.queue))

    def wait_event(self, event):
        event.reach()


@dataclass
class Event:
    stream: Stream
    position: int

    def reach(self):
        stream = self.stream
        while stream.done < self.position:
            queued, stream.queue[stream.done] = stream.queue[stream.done], None
            stream.done += 1
            queued.run()

    def synchronize(self):
        self.reach()
        if self.stream.seen_by_host < self.position:
            self.stream.seen_by_host = self.position
            state.event_waits += 1


@dataclass
class State:
    """What has happened within `with_streams()`."""

    current: Stream | None = None  # None for a device's computing stream
    pinned: weakref.WeakSet = field(default_factory=weakref.WeakSet)  # of storages
    uploaded_bytes: int = 0  # on side streams
    downloaded_bytes: int = 0
    event_waits: int = 0  # for which the host may have stood still
    uploading: set[Stream] = field(default_factory=set)

    def host_is_free_to_write(self):
        """Return whether the host has waited for every copy that reads its memory."""
        return all(stream.seen_by_host == len(stream.queue) for stream in self.uploading)


state = State()


def queue_copy(source, target, non_blocking):
    """Return whether a copy was left to a side stream."""
    stream = state.current
    if stream is None or source.is_cpu == target.is_cpu or not target.numel():
        return False
    host, on_device = (source, target) if source.is_cpu else (target, source)
    assert non_blocking and host.is_pinned(), "This copy would stop the host."
    assert stream.device == on_device.device
    assert stream.follows_computing, "The computing stream may still use this memory."
    stream.queue.append(QueuedCopy(source, target))
    if source.is_cpu:
        state.uploaded_bytes += source.nbytes
        state.uploading.add(stream)
    else:
        state.downloaded_bytes += source.nbytes
    activity.note_copy(source.device, target.device, target.nbytes, non_blocking)
    return True


@contextlib.contextmanager
def _making_current(stream):
    before, state.current = state.current, stream
    try:
        yield
    finally:
        state.current = before


@contextlib.contextmanager
def with_streams():
    """Give `torch.sim` streams, and the host pinned memory, within the block."""
    global state
    state, plain_empty = State(), torch.empty

    def empty(*args, pin_memory=False, **kwargs):
        tensor = plain_empty(*args, **kwargs)
        if pin_memory:
            state.pinned.add(tensor.untyped_storage())
        return tensor

    def forget_the_device():
        copies._side_stream.cache_clear()
        copies._can_pin.cache_clear()

    members = {"Stream": Stream, "stream": _making_current, "current_stream": Stream}
    with (
        mock.patch.multiple(torch.sim, create=True, **members),
        mock.patch.object(torch, "empty", empty),
        mock.patch.object(torch.Tensor, "is_pinned", lambda x: x.untyped_storage() in state.pinned),
    ):
        forget_the_device()
        try:
            yield state
        finally:
            forget_the_device()
