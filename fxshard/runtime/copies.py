"""Copies between the host and a device, which stop the host only where they must.

A plain `to` between the host and a GPU waits until that GPU has done all its queued work. Offloaded tensors
move on a side stream instead, one for each device and direction, from and to pinned memory.

Their device memory is allocated on the stream that computes, and torch reuses it as soon as it is freed. So a
side stream first waits for the work that is queued there, and a `Copy` keeps that memory until the computing
stream has waited for it in turn. torch itself keeps pinned memory until the copies that use it are done.

A type of device without streams or pinned memory gets ordinary copies.
"""

import contextlib
import enum
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


class Direction(enum.Enum):
    """A link carries both at once, so each has its own stream."""

    UPLOAD = "from the host to a device"
    DOWNLOAD = "from a device to the host"


class Copy:
    """Work on a side stream that may still be running."""

    def __init__(self) -> None:
        self.results: list[Tensor] = []
        self.kept: list[Tensor] = []  # the tensors on the device that the work reads or writes
        self.event: torch.Event | None = None  # None where the work needs no waiting for
        self.computing_stream: torch.Stream | None = None  # None once that has nothing to wait for

    def wait(self) -> list[Tensor]:
        """Return the results, for the device's later work and for later copies. The host goes on."""
        stream = self.computing_stream
        if stream is not None and self.event is not None:
            stream.wait_event(self.event)
        self.computing_stream, self.kept = None, []
        return self.results

    def synchronize(self) -> list[Tensor]:
        """Return the results once the host can read them."""
        if self.event is not None:
            self.event.synchronize()
        self.computing_stream = None
        return self.wait()

    def __del__(self) -> None:
        self.wait()  # a copy that nobody asked for still uses its memory


_last_uploads: dict[torch.device, torch.Event] = {}


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Return `x` on a device. The caller may write to `x` as soon as this returns.

    The driver stages ordinary host memory before it returns. Pinned memory is read later, so there it waits.
    """
    is_staged = x.is_cpu and device.type != "cpu" and not x.is_pinned()
    return x.to(device, non_blocking=is_staged)


def host_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return host memory for copies to and from a device. It is pinned where that type of device can pin."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=_can_pin(device))


def pinned(x: Tensor, device: torch.device) -> Tensor:
    """Return the values of `x` in such memory as `host_empty` gives. That may be `x` itself."""
    if x.is_cpu and (not _can_pin(device) or x.is_pinned()):
        return x
    return host_empty(x.shape, x.dtype, device).copy_(x)


@contextlib.contextmanager
def on_side_stream(device: torch.device, direction: Direction) -> Iterator[Copy]:
    """Queue the block's work on a side stream, after all that the device was given so far.

    Allocate what outlives the block before it begins, and add that to the `kept` of the `Copy`.
    """
    copy, stream = Copy(), _side_stream(device, direction)
    if stream is None:
        yield copy
        return
    module = torch.get_device_module(device)
    copy.computing_stream = module.current_stream(device)
    stream.wait_stream(copy.computing_stream)
    try:
        with module.stream(stream):
            yield copy
    finally:
        copy.event = stream.record_event()
        if direction is Direction.UPLOAD:
            _last_uploads[device] = copy.event


def start_filling(pairs: Sequence[tuple[Tensor, Tensor]], device: torch.device) -> Copy:
    """Begin to copy each (target on the device, source on the host). Autograd does not follow that.

    The host must not write to a source before `finish_uploads`.
    """
    if not pairs:
        return Copy()
    has_stream = _side_stream(device, Direction.UPLOAD) is not None
    with torch.no_grad(), on_side_stream(device, Direction.UPLOAD) as copy:
        for target, source in pairs:
            copy.kept.append(target)
            target.copy_(source, non_blocking=has_stream or not source.is_pinned())
    return copy


def start_upload(
    tensors: Sequence[Tensor], device: torch.device, dtypes: Sequence[torch.dtype] | None = None
) -> Copy:
    """Begin to copy tensors from the host to new ones on a device, as `start_filling` does."""
    dtypes = [x.dtype for x in tensors] if dtypes is None else dtypes
    targets = [torch.empty_like(x, dtype=dtype, device=device) for x, dtype in zip(tensors, dtypes)]
    copy = start_filling(list(zip(targets, tensors)), device)
    copy.results = targets
    return copy


def start_download(tensors: Sequence[Tensor]) -> Copy:
    """Begin to copy one device's tensors to new contiguous ones on the host, apart from autograd."""
    if not tensors:
        return Copy()
    device = tensors[0].device
    has_stream = _side_stream(device, Direction.DOWNLOAD) is not None
    targets = [host_empty(x.shape, x.dtype, device) for x in tensors]
    with torch.no_grad(), on_side_stream(device, Direction.DOWNLOAD) as copy:
        copy.kept, copy.results = list(tensors), targets
        for target, source in zip(targets, tensors):
            target.copy_(source, non_blocking=has_stream)
    return copy


def finish_uploads() -> None:
    """Stop the host until its memory has been read, so that the user may write to offloaded weights."""
    for device, event in list(_last_uploads.items()):
        event.synchronize()
        if _last_uploads.get(device) is event:
            _last_uploads.pop(device, None)


@functools.cache
def _side_stream(device: torch.device, direction: Direction) -> torch.Stream | None:
    module = torch.get_device_module(device)
    has_streams = all(hasattr(module, name) for name in ("Stream", "stream", "current_stream"))
    return module.Stream(device) if has_streams and device.type != "cpu" else None


@functools.cache
def _can_pin(device: torch.device) -> bool:
    if device.type == "cpu":
        return False
    try:
        return torch.empty(1, device="cpu", pin_memory=True).is_pinned()
    except RuntimeError:  # the type of device has no allocator for it
        return False
