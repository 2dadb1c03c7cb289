"""Checkpoints for resuming, under any plan.

    checkpoint.json       the format, the model's fingerprint, the current folder below and its checksums
    state-N/              torch.distributed.checkpoint's files: weights, buffers, optimizer tensors
    state-N/training.pt   hyperparameters, step counters and the random state

A save fills a new folder, and then replaces checkpoint.json in one step. A load checks everything on
every rank before it changes anything.

Format 2 added the checksums, format 3 optimizer state that is stored by slice, and format 4 encoded weights,
of which checkpoint.json has only digests. A checkpoint is written in the oldest of these that says it.
"""

import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NotRequired, TypedDict, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from fxshard.core.errors import FxshardError, first_line
from fxshard.core.textfile import as_path, read_json
from fxshard.runtime.checkpoint import optimizer_state
from fxshard.runtime.checkpoint.atomic import cannot_save, on_every_rank, publish, staging
from fxshard.runtime.checkpoint.dcp import (
    Extent,
    StoredShard,
    assign_writers,
    check_shards,
    read_shards,
    write_shards,
)
from fxshard.runtime.checkpoint.encoded_weights import EncodedWeight, check_same_encoded
from fxshard.runtime.checkpoint.optimizer_state import Summary, extent_of
from fxshard.runtime.params.store import WeightSlice

FORMAT = 4
_FORMAT_WITH_STATE_BY_SLICE = 3
_FORMAT_WITH_CHECKSUMS = 2
_MANIFEST = "checkpoint.json"
_TRAINING = "training.pt"
_STATE = re.compile(r"state-(\d+)")
_STATE_FILE = re.compile(r"\.metadata|__\d+_\d+\.distcp|training\.pt")
T = TypeVar("T")


class _RandomState(TypedDict):
    cpu: Tensor
    cuda: list[Tensor]
    others: NotRequired[dict[str, list[Tensor]]]  # by the type of device


class _Training(TypedDict):
    """What training.pt holds."""

    optimizer: Summary | None
    random: _RandomState


@dataclass(frozen=True)
class HeldModel:
    """What one process has of a model, and what tells that model from others."""

    slices: list[WeightSlice]
    buffers: dict[str, Tensor]
    fingerprint: str
    devices: Collection[torch.device] = ()  # of its ranks; offloaded slices are on none of them
    encoded: Mapping[str, EncodedWeight] = field(default_factory=dict)


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: HeldModel,
    optimizer: Optimizer | None,
    group: dist.ProcessGroup | None,
) -> None:
    """Every rank of `group` calls this, with a folder that they all see. A failure is raised on all."""
    root = as_path(folder, "checkpoint folder")
    _check_optimizer(optimizer)
    is_first_rank = group is None or group.rank() == 0
    slices, shards = model.slices, _model_shards(model)

    def failed(error: Exception) -> FxshardError:
        return cannot_save(root, error)

    def own_bound_weights() -> set[str]:
        return set() if optimizer is None else optimizer_state.bound_to_slices(optimizer, slices)

    def survey() -> tuple[Summary | None, list[Extent]]:
        summary, state = (
            (None, []) if optimizer is None else optimizer_state.capture(optimizer, slices, bound)
        )
        shards.extend(state)
        return summary, [extent for extent, _ in shards]

    def own_checksums() -> dict[str, str]:
        return {name: _checksum(state / name) for name in _own_share(_files_in(state), group)}

    bound = set[str]().union(*on_every_rank(group, own_bound_weights, failed))
    version = FORMAT if model.encoded else _FORMAT_WITH_STATE_BY_SLICE if bound else _FORMAT_WITH_CHECKSUMS
    summaries, extents = zip(*on_every_rank(group, survey, failed))
    shares = assign_writers(list(extents))[0 if group is None else group.rank()]
    present = [summary for summary in summaries if summary]
    training = _Training(
        optimizer=optimizer_state.merge(present) if present else None, random=_random(model.devices)
    )
    state = root / on_every_rank(group, lambda: _begin(root) if is_first_rank else "", failed)[0]
    try:
        on_every_rank(group, lambda: _check_shared(state), failed)
        on_every_rank(group, lambda: write_shards(state, shards, shares, group), failed)
        on_every_rank(group, lambda: _write_training(state, training) if is_first_rank else None, failed)
        by_rank = on_every_rank(group, own_checksums, failed)
        checksums = dict(sorted(pair for rank_checksums in by_rank for pair in rank_checksums.items()))
        on_every_rank(
            group, lambda: _commit(state, version, checksums, model) if is_first_rank else None, failed
        )
    finally:
        if is_first_rank:
            _sweep(root)


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: HeldModel,
    optimizer: Optimizer | None,
    group: dist.ProcessGroup | None,
) -> None:
    """Load in place, and take up the random state. Without an optimizer, its state is passed over."""
    root = as_path(folder, "checkpoint folder")
    _check_optimizer(optimizer)
    training: _Training

    def failed(error: Exception) -> FxshardError:
        return FxshardError(
            f"Can't load the checkpoint in {root}: {first_line(error)} It may be damaged; use another."
        )

    def verify() -> tuple[Path, bool]:
        state, checksums = _current(root, model)
        for name, saved in _own_share(sorted(checksums.items()), group):
            if _checksum(state / name) != saved:
                raise ValueError(f"{state.name}/{name} has changed since it was saved")
        return state, bool(checksums)

    def prepare() -> None:
        nonlocal training
        training = torch.load(state / _TRAINING, map_location="cpu", weights_only=True)
        torch.Generator().set_state(training["random"]["cpu"])  # which raises if it is no such state
        if optimizer is not None:
            if training["optimizer"] is None:
                raise FxshardError(
                    f"{root} was saved without an optimizer. Pass none to load the weights alone."
                )
            optimizer_dict, tensors = optimizer_state.prepare(optimizer, slices, training["optimizer"])
            packed.update(optimizer_dict)
            shards.extend(tensors)
        check_shards(state, shards, read=not is_verified)

    def load() -> None:
        read_shards(state, shards)
        if optimizer is not None:
            optimizer_state.restore(optimizer, packed)
        _set_random(model.devices, training["random"])

    slices, shards = model.slices, _model_shards(model)
    packed: StateDict = {}
    state, is_verified = on_every_rank(group, verify, failed)[0 if group is None else group.rank()]
    on_every_rank(group, prepare, failed)
    on_every_rank(group, load, failed)


def _check_optimizer(optimizer: object) -> None:
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise FxshardError(f"optimizer must be a torch optimizer or None, not a {type(optimizer).__name__}.")


def _own_share(items: list[T], group: dist.ProcessGroup | None) -> list[T]:
    return items if group is None else items[group.rank() :: group.size()]


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _model_shards(model: HeldModel) -> list[StoredShard]:
    shards: list[StoredShard] = [
        (extent_of(weight_slice, f"weights/{weight_slice.name}"), weight_slice.parameter)
        for weight_slice in model.slices
        if weight_slice.encoding is None
    ]
    return shards + [
        (Extent(f"buffers/{name}", tuple(value.shape)), value) for name, value in model.buffers.items()
    ]


def _begin(root: Path) -> str:
    root.mkdir(parents=True, exist_ok=True)
    _sweep(root)
    numbers = [int(match[1]) for path in root.iterdir() if (match := _STATE.fullmatch(path.name))]
    name = f"state-{max(numbers, default=0) + 1}"
    (root / name).mkdir()
    (root / name / _TRAINING).touch()  # marks the folder as ours
    return name


def _check_shared(state: Path) -> None:
    if not state.is_dir():
        raise FxshardError(f"Not every rank sees {state.parent}. Save to a folder that all machines share.")


def _write_training(state: Path, training: _Training) -> None:
    with staging(state.parent) as draft:
        torch.save(training, draft / _TRAINING)
        publish({draft / _TRAINING: state / _TRAINING})


def _commit(state: Path, version: int, checksums: dict[str, str], model: HeldModel) -> None:
    with staging(state.parent) as draft:
        manifest = {
            "format": version,
            "fingerprint": model.fingerprint,
            "state": state.name,
            "sha256": checksums,
        }
        if model.encoded:
            manifest["encoded"] = model.encoded
        (draft / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        publish({draft / _MANIFEST: state.parent / _MANIFEST})


def _sweep(root: Path) -> None:
    """Remove the folders of saves that were replaced, failed or killed."""
    try:
        current = read_json(root / _MANIFEST)["state"] if (root / _MANIFEST).exists() else None
    except (FxshardError, KeyError):
        return  # there is no telling which one is wanted
    for path in root.iterdir():
        if _STATE.fullmatch(path.name) and path.name != current and (path / _TRAINING).exists():
            shutil.rmtree(path, ignore_errors=True)


def _current(root: Path, model: HeldModel) -> tuple[Path, dict[str, str]]:
    """Return the folder of the latest save, and its files' checksums. Format 1 has none."""
    if not (root / _MANIFEST).is_file():
        raise FxshardError(f"{root} has no {_MANIFEST}. Give a folder that save_checkpoint wrote.")
    manifest = read_json(root / _MANIFEST)
    if manifest["format"] > FORMAT:
        raise FxshardError(
            f"The checkpoint in {root} has format {manifest['format']}, and this fxshard reads up to "
            f"{FORMAT}. Upgrade fxshard."
        )
    if manifest["fingerprint"] != model.fingerprint:
        raise FxshardError(
            f"The checkpoint in {root} is of another model: the names, shapes or ties of the weights differ. "
            "Compile the model that it was saved from."
        )
    check_same_encoded(root, manifest.get("encoded", {}), model.encoded)
    if not _STATE.fullmatch(manifest["state"]):
        raise ValueError(f"{_MANIFEST} names no state folder")
    state = root / manifest["state"]
    if manifest["format"] == 1:
        return state, {}
    checksums = manifest.get("sha256", {})
    if strange := checksums.keys() ^ set(_files_in(state)):
        raise ValueError(f"{state.name}/{min(strange)} is missing or has no checksum")
    return state, checksums


def _files_in(state: Path) -> list[str]:
    """Return the names of a save's files, without those that a file browser or a copy may have added."""
    names = (path.name for path in state.iterdir())
    return sorted(name for name in names if _STATE_FILE.fullmatch(name))


def _devices_with_generators(rank_devices: Collection[torch.device]) -> dict[str, list[torch.device]]:
    """Return the ranks' devices that have a random state of their own, by their type."""
    by_type: dict[str, list[torch.device]] = {}
    for device in sorted(set(rank_devices), key=lambda device: device.index or 0):
        if hasattr(torch.get_device_module(device), "get_rng_state"):
            by_type.setdefault(device.type, []).append(device)
    return by_type


def _random(rank_devices: Collection[torch.device]) -> _RandomState:
    states = {
        device_type: [torch.get_device_module(device).get_rng_state(device) for device in devices]
        for device_type, devices in _devices_with_generators(rank_devices).items()
    }
    return _RandomState(cpu=torch.get_rng_state(), cuda=states.pop("cuda", []), others=states)


def _set_random(rank_devices: Collection[torch.device], saved: _RandomState) -> None:
    torch.set_rng_state(saved["cpu"])
    states = saved.get("others", {}) | {"cuda": saved["cuda"]}
    for device_type, devices in _devices_with_generators(rank_devices).items():
        for device, state in zip(devices, itertools.cycle(states.get(device_type, []))):
            torch.get_device_module(device).set_rng_state(state, device)
