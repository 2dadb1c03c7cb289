"""Compares a plan with the memory that is really free, once the communicators have taken theirs."""

import re
import socket
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from fxshard.core.errors import FxshardWarning
from fxshard.core.plan import Plan
from fxshard.core.units import format_bytes
from fxshard.runtime.torchrun.device_choice import uuid_of
from fxshard.runtime.world import World

_MEMINFO = Path("/proc/meminfo")
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class _Reading(NamedTuple):
    """What one process finds on one device."""

    card: str  # which is the same for all processes that share the device
    name: str
    ranks: list[int]
    free_bytes: int
    total_bytes: int
    cached_bytes: int  # that this process's allocator holds, and no tensor uses


def check_free_memory(plan: Plan, world: World, devices: Mapping[int, torch.device]) -> None:
    """Warn, on every rank alike, if a device or a host has less room than its ranks are planned to need.

    It is no error, since the script may free memory later, or make smaller calls than the planned one.
    """
    ranks_by_device = defaultdict(list)
    for rank, device in devices.items():
        ranks_by_device[device].append(rank)
    with world.watched():
        own = [reading for device, ranks in ranks_by_device.items() if (reading := _read(device, ranks))]
        by_process = world.from_all(own)
    readings_by_card = defaultdict(list)
    for readings in by_process:
        for reading in readings:
            readings_by_card[reading.card].append(reading)
    shortages = [
        shortage for readings in readings_by_card.values() if (shortage := _shortage(plan, readings))
    ]
    if shortages:
        others = f" {len(shortages) - 1} more of the job's devices are short too." if shortages[1:] else ""
        warnings.warn(
            f"{max(shortages)[1]}{others} Free what else is there, such as the original model or another "
            "job, or plan with a lower memory=.",
            FxshardWarning,
            stacklevel=2,
        )
    if plan.host_bytes:
        _check_hosts(plan, world, devices)


def _check_hosts(plan: Plan, world: World, devices: Mapping[int, torch.device]) -> None:
    with world.watched():
        offloaded_bytes = sum(plan.ranks[rank].host_bytes for rank in devices)
        by_process = world.from_all((socket.gethostname(), offloaded_bytes, _free_host_bytes()))
    needed_bytes: dict[str, int] = defaultdict(int)
    free_bytes: dict[str, int] = {}
    for name, process_bytes, found_bytes in by_process:
        needed_bytes[name] += process_bytes
        if found_bytes is not None:
            free_bytes[name] = min(found_bytes, free_bytes.get(name, found_bytes))
    host = max(free_bytes, key=lambda host: needed_bytes[host] - free_bytes[host], default=None)
    if host is not None and needed_bytes[host] > free_bytes[host]:
        warnings.warn(
            f"The plan offloads {format_bytes(needed_bytes[host])} to the host memory of {host}, which has "
            f"only {format_bytes(free_bytes[host])} free. Pinned memory can't be swapped out. Free what else "
            "is there, such as the original model, or plan with a lower host_memory=.",
            FxshardWarning,
            stacklevel=3,
        )


def _free_host_bytes() -> int | None:
    """Return what Linux can give without swapping, within a container's limit. Other systems give None."""
    available = re.search(r"^MemAvailable:\s*(\d+) kB", _text_of(_MEMINFO), re.MULTILINE)
    if available is None:
        return None
    free_bytes, limit = int(available[1]) * 1024, _text_of(_CONTAINER_LIMIT).strip()
    return min(free_bytes, int(limit)) if limit.isdigit() else free_bytes


def _text_of(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _read(device: torch.device, ranks: list[int]) -> _Reading | None:
    """Return None for a type of device that has no figure of its free memory."""
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return None
    try:
        free_bytes, total_bytes = module.mem_get_info(device)
    except RuntimeError:  # some models of a type have none either
        return None
    cached_bytes = 0
    if hasattr(module, "memory_reserved") and hasattr(module, "memory_allocated"):
        cached_bytes = module.memory_reserved(device) - module.memory_allocated(device)
    card = f"{socket.gethostname()} {uuid_of(device) or device}"
    return _Reading(card, str(device), ranks, free_bytes, total_bytes, cached_bytes)


def _shortage(plan: Plan, readings: list[_Reading]) -> tuple[int, str] | None:
    """Return how many bytes a device lacks, and a sentence that says so."""
    ranks = [plan.ranks[rank] for reading in readings for rank in reading.ranks]
    # The context and the communicators, which are the plan's overhead, have their memory by now.
    needed_bytes = sum(rank.peak_bytes - rank.memory.overhead for rank in ranks)
    free_bytes = min(reading.free_bytes for reading in readings)
    free_bytes += sum(reading.cached_bytes for reading in readings)
    if needed_bytes <= free_bytes:
        return None
    numbers = ", ".join(str(rank.rank) for rank in ranks)
    return needed_bytes - free_bytes, (
        f"The plan needs {format_bytes(needed_bytes)} for the tensors of rank{'s' if ranks[1:] else ''} "
        f"{numbers}, but {readings[0].name} has only {format_bytes(free_bytes)} of its "
        f"{format_bytes(readings[0].total_bytes)} free."
    )
