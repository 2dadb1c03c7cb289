"""The devices that are present: what each is, and how much of its memory a rank can count on.

Importing this module does not import torch.
"""

import math
import os
import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

CPU = "cpu"  # the name of the host as a device, and of its profile

# This much of the memory in use is taken for this process's own context, which a plan's overhead counts.
_CONTEXT_BYTES = 600 * 2**20
# The rest is rounded up to a multiple of this, so that a small change between two runs gives the same plan.
_TAKEN_UNIT_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Device:
    """A device in this machine, or under torchrun in another rank's."""

    name: str
    memory_bytes: int  # 0 if torch has no figure
    taken_bytes: int = 0  # by other programs, and by the tensors that this one has already
    compute_capability: float | None = None
    multiprocessors: int | None = None
    identity: str = ""  # the same for all ranks that share the device; empty if it is not shared
    host_bytes: int = 0  # the memory of an accelerator's machine; 0 if there is no figure


def describe_device(device: "torch.device", in_use: bool) -> Device:
    """Return what torch knows of a device of any type.

    Asking a device for its free memory makes a context on it, so that is done only if this process will run
    on it, which `in_use` says.
    """
    import torch

    host = socket.gethostname()
    if device.type == "cpu":
        return Device(CPU, host_memory_bytes(), identity=f"{host} {CPU}")
    backend = torch.get_device_module(device)
    properties = backend.get_device_properties(device) if hasattr(backend, "get_device_properties") else None
    is_nvidia = device.type == "cuda" and torch.version.hip is None  # ROCm's numbers mean something else
    return Device(
        name=getattr(properties, "name", device.type),
        memory_bytes=getattr(properties, "total_memory", 0),
        taken_bytes=_taken_bytes(device, in_use),
        compute_capability=float(f"{properties.major}.{properties.minor}")
        if properties and is_nvidia
        else None,
        multiprocessors=getattr(properties, "multi_processor_count", None) if is_nvidia else None,
        # Where each task sees only its own GPU, all are `cuda:0`, and the UUID tells them apart.
        identity=f"{host} {getattr(properties, 'uuid', device)}",
        host_bytes=host_memory_bytes(),
    )


def describe_gpus(most: int | None = None, in_use: bool = False) -> tuple[Device, ...]:
    """Return the first of the CUDA devices that torch may use, so CUDA_VISIBLE_DEVICES counts."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return tuple(describe_device(torch.device("cuda", index), in_use) for index in range(count)[:most])


def free_shares(devices: Sequence[Device]) -> tuple[int, ...]:
    """Return each rank's memory: what is free on its device, divided among the ranks that are on it."""
    ranks_on = Counter(device.identity for device in devices if device.identity)
    return tuple(
        max((device.memory_bytes - device.taken_bytes) // ranks_on.get(device.identity, 1), 1)
        for device in devices
    )


def least_host_bytes(devices: Sequence[Device]) -> int | None:
    """Return the memory of the smallest machine that has one of these accelerators, if any is known."""
    return min((device.host_bytes for device in devices if device.host_bytes), default=None)


def _taken_bytes(device: "torch.device", in_use: bool) -> int:
    """Return the memory that a split model can't have, or 0 where that can't be known."""
    import torch

    backend = torch.get_device_module(device)
    try:
        if in_use:
            free_bytes, total_bytes = backend.mem_get_info(device)
            used_bytes = total_bytes - free_bytes
        elif os.environ.get("WORLD_SIZE", "1") == "1":
            used_bytes = backend.device_memory_used(device)  # from NVML, which makes no context
        else:  # each rank would read another figure, and come to another plan
            return 0
        cached_bytes = backend.memory_reserved(device) - backend.memory_allocated(device)
    except Exception:  # a backend may lack these functions, and NVML is optional and has errors of its own
        return 0
    taken_bytes = max(used_bytes - cached_bytes - _CONTEXT_BYTES, 0)
    return math.ceil(taken_bytes / _TAKEN_UNIT_BYTES) * _TAKEN_UNIT_BYTES


def host_memory_bytes() -> int:
    with suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf
        return max(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0)
    return 0
