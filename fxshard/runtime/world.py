"""The processes and devices that a model runs on: one process for all ranks, or torchrun's."""

import math
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from fxshard.core.errors import FxshardError, FxshardWarning
from fxshard.core.plan import Plan


@dataclass(frozen=True)
class World:
    devices: tuple[torch.device, ...] | None  # as given; under torchrun, this process's alone
    rank: int | None = None  # None when one process drives every rank
    size: int = 1
    control: Any = None  # a gloo group of all ranks, for what is small or on the CPU
    gpus_per_node: int | None = None  # if torchrun started several nodes

    def completed(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options, with the defaults that the processes and devices imply."""
        given = {name: value for name, value in options.items() if value is not None}
        if self.rank is None:
            return {"gpus": len(self.devices)} | given if self.devices else given
        if str(given.get("loop")).lower() == "backward":  # autograd does not cross processes
            given.setdefault("pp", 1)
        return {"gpus": self.size, "gpus_per_node": self.gpus_per_node} | given

    def devices_for(self, gpus: int) -> dict[int, torch.device]:
        """The device of each rank in this process."""
        if self.rank is not None and self.devices:
            if gpus != self.size:
                raise FxshardError(
                    f"The plan is for {gpus} GPUs, but torchrun started {self.size} processes."
                )
            return {self.rank: self.devices[0]}
        if self.devices is not None:
            if len(self.devices) != gpus:
                raise FxshardError(f"The plan is for {gpus} GPUs, but devices names {len(self.devices)}.")
            return dict(enumerate(self.devices))
        if not torch.cuda.is_available():
            warnings.warn(
                "There is no CUDA device, so every rank runs on the CPU.", FxshardWarning, stacklevel=3
            )
            return dict.fromkeys(range(gpus), torch.device("cpu"))
        if gpus > torch.cuda.device_count():
            raise FxshardError(
                f"The plan is for {gpus} GPUs, but this machine has {torch.cuda.device_count()}. Lower gpus, "
                "use torchrun on several machines, or pass devices=, in which one device may repeat."
            )
        return {rank: torch.device("cuda", rank) for rank in range(gpus)}

    def from_all(self, value: Any) -> list[Any]:
        if self.rank is None:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def shared_seed(self) -> int:
        """It follows the first rank's generator without advancing it."""
        with torch.random.fork_rng(devices=[]):
            return self.from_all(int(torch.randint(2**62, ())))[0]


def _device(name: Any) -> torch.device:
    try:
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise FxshardError(f"{name!r} is no device. Give names such as 'cuda:0' or 'cpu'.") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise FxshardError(f"Ranks run on cuda or cpu devices, not on {device.type}.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise FxshardError(f"There is no {device}: this machine has {torch.cuda.device_count()} GPUs.")
    return torch.device("cuda", device.index or 0)


def join_world(devices: Sequence[Any] | None) -> World:
    if isinstance(devices, str | int | torch.device):
        raise FxshardError(f"devices needs one entry for each rank, such as [{str(devices)!r}] * gpus.")
    if devices is not None and not (isinstance(devices, Iterable) and (devices := list(devices))):
        raise FxshardError("devices must list a device for each rank, such as ['cuda:0', 'cuda:1'].")
    running = dist.is_available() and dist.is_initialized()
    launched = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    size = dist.get_world_size() if running else launched
    if size == 1:
        return World(None if devices is None else tuple(map(_device, devices)))
    rank = dist.get_rank() if running else int(os.environ["RANK"])
    if devices is not None and len(devices) not in (1, size):
        raise FxshardError(f"Under torchrun, devices names this process's device or all {size} ranks'.")
    default = f"cuda:{os.environ.get('LOCAL_RANK', rank)}" if torch.cuda.is_available() else "cpu"
    device = _device(default if devices is None else devices[rank % len(devices)])
    if device.type == "cuda":
        torch.cuda.set_device(device)  # or NCCL starts on the first GPU in every process
    if not running:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    world = World((device,), rank, size, dist.new_group(backend="gloo"))
    return replace(world, gpus_per_node=node_size(world.from_all(os.environ.get("LOCAL_WORLD_SIZE"))))


def node_size(local_sizes: Sequence[str | None]) -> int | None:
    """From the size of each rank's node: the most ranks whose groups never span two. None for one node."""
    sizes = [int(size or len(local_sizes)) for size in local_sizes]
    if sizes[0] >= len(sizes):
        return None
    return math.gcd(*sizes[: -sizes[-1]] or sizes)  # where the last node ends, no other begins


@dataclass(frozen=True)
class Groups:
    """This rank's process groups; None where it would be alone."""

    tensor: Any
    pipeline: Any
    replicas: Any
    holders: dict[tuple[int, ...], Any]  # for the stages that hold a weight: their like ranks in all replicas


def rank_at(plan: Plan, replica: int, stage: int, member: int) -> int:
    return (replica * plan.pp + stage) * plan.tp + member


def place_of(plan: Plan, rank: int) -> tuple[int, int, int]:
    """Replica, stage, and member of the tensor group."""
    return rank // plan.tp // plan.pp, rank // plan.tp % plan.pp, rank % plan.tp


def make_groups(plan: Plan, rank: int, device: torch.device) -> Groups:
    """Every rank makes every group, in one order."""
    replicas, stages, members = range(plan.dp), range(plan.pp), range(plan.tp)

    def own(families: list[list[int]]) -> Any:
        mine = None
        for ranks in families if len(families[0]) > 1 else ():
            group = dist.new_group(ranks, backend="nccl" if device.type == "cuda" else "gloo")
            mine = group if rank in ranks else mine
        return mine

    def holding(held: Sequence[int]) -> list[list[int]]:
        return [[rank_at(plan, r, s, t) for r in replicas for s in held] for t in members]

    tensor = own([[rank_at(plan, r, s, t) for t in members] for r in replicas for s in stages])
    pipeline = own([[rank_at(plan, r, s, t) for s in stages] for r in replicas for t in members])
    alike = own([ranks for s in stages for ranks in holding([s])])
    spans = sorted({tuple(sorted(set(placement.stages))) for placement in plan.weights.values()})
    holders = {span: own(holding(span)) if len(span) > 1 else alike for span in spans}
    if pipeline is not None:  # NCCL needs all members in a group's first operation, and transfers have two
        dist.all_reduce(torch.zeros(1, device=device), group=pipeline)
    return Groups(tensor, pipeline, alike, holders)
