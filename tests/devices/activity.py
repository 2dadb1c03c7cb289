"""What the simulated devices did: the host's waits, the bytes copied and held, and when each was busy."""

import contextlib
import os
import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch

HOST = "host"
NOT_CAUSES = (
    os.path.dirname(torch.__file__) + os.sep,
    *(os.path.join(os.path.dirname(__file__), name) for name in ("activity.py", "kernels.py", "backend.py")),
)


@dataclass(frozen=True)
class Wait:
    """One time that the host stood still until a device had finished its work."""

    op: str
    device: int
    line: str  # the innermost Python line outside torch


@dataclass
class Activity:
    """The record of one `with recording()` block. A place is a device's index, or `HOST`.

    Time is counted in floating-point operations. Launches and copies take none, so the clocks show only
    whether the order of the work lets the devices overlap.
    """

    waits: list[Wait] = field(default_factory=list)
    copied_bytes: Counter = field(default_factory=Counter)  # by (source, target)
    clock: Counter = field(default_factory=Counter)  # by place: when all that it was given is done
    busy: Counter = field(default_factory=Counter)  # by device: how long it computed
    held_bytes: Counter = field(default_factory=Counter)  # by device, of what was allocated in the block
    peak_bytes: Counter = field(default_factory=Counter)

    def sent_bytes(self, device):
        """Return the bytes that a device sent to other devices."""
        return sum(self.copied_bytes[device, target] for target in self.clock if target != HOST)

    def to_host_bytes(self):
        return sum(nbytes for (_, target), nbytes in self.copied_bytes.items() if target == HOST)

    def from_host_bytes(self):
        return sum(nbytes for (source, _), nbytes in self.copied_bytes.items() if source == HOST)

    def overlap(self):
        """Return how many devices were computing at once, on average."""
        return self.busy.total() / max(self.clock.values())

    def best_overlap(self):
        """Return the overlap if the busiest device had never been idle."""
        return self.busy.total() / max(self.busy.values())

    def wait_lines(self):
        """Return how often each line made the host wait, for the message of an assertion."""
        return Counter(f"{wait.op} at {wait.line}" for wait in self.waits)


_open_records = []


@contextlib.contextmanager
def recording():
    """Record what the devices do within the block. All are idle when it begins."""
    _open_records.append(Activity())
    try:
        yield _open_records[-1]
    finally:
        _open_records.pop()


def note_work(device, flops):
    """A kernel starts once the host has launched it and the device has finished the one before."""
    for record in _open_records:
        record.clock[device.index] = max(record.clock[device.index], record.clock[HOST]) + flops
        record.busy[device.index] += flops


def note_allocation(tensor):
    """Count a new tensor's memory until it is freed, and return the tensor."""
    storage, device = tensor.untyped_storage(), tensor.device.index
    for record in _open_records:
        record.held_bytes[device] += storage.nbytes()
        record.peak_bytes[device] = max(record.peak_bytes[device], record.held_bytes[device])
        weakref.finalize(storage, record.held_bytes.subtract, {device: storage.nbytes()})
    return tensor


def note_wait(op, device):
    for record in _open_records:
        record.waits.append(Wait(op, device.index, _causing_line()))
        record.clock[HOST] = max(record.clock[HOST], record.clock[device.index])


def note_copy(source, target, nbytes, non_blocking):
    """Follow `copy_kernel_cuda` in torch's Copy.cu.

    A copy between two devices makes each one's stream wait for the other's, and does not stop the host.
    A copy to or from the host stops it, unless that copy is `non_blocking`.
    """
    if source == target or nbytes == 0:
        return
    places = tuple(HOST if device.type == "cpu" else device.index for device in (source, target))
    for record in _open_records:
        record.copied_bytes[places] += nbytes
        if HOST not in places:
            start = max(record.clock[place] for place in (*places, HOST))
            for place in places:
                record.clock[place] = start
    if HOST in places and not non_blocking:
        note_wait("copy_", target if source.type == "cpu" else source)


def _causing_line():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(NOT_CAUSES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
