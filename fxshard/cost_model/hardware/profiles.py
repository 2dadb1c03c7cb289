"""Hardware profiles: the built-in ones, users' own TOML files, and those of the GPUs that are present."""

import os
import re
import tomllib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal

import msgspec

from fxshard.core.choices import MAX_MEMORY_BYTES
from fxshard.core.cluster import DEFAULT_HOST_LINK_BYTES_PER_S, DEFAULT_HOST_MEMORY_BYTES_PER_S, Gpu
from fxshard.core.errors import FxshardError, FxshardWarning
from fxshard.core.textfile import read_text
from fxshard.core.units import parse_bytes
from fxshard.cost_model.hardware.devices import Device, describe_gpus

FORMAT = 1
DEFAULT_GPU = "a100-80gb"

_BFLOAT16_CAPABILITY = 8.0  # the first compute capability with bfloat16 units

Table = dict[str, Any]  # TOML that is not checked yet
_Rate = Annotated[float, msgspec.Meta(ge=1e-9, le=1e9)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
# The words of a product name that do not tell one profile from another.
_FILLER = re.compile(r"nvidia|tesla|geforce|amd|instinct|rtx|sxm\d?|hbm\de?|pcie|[\W_]")


class _Profile(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The keys of a profile, in the units that data sheets use."""

    kind: Literal["cuda", "cpu"]
    memory: int | str
    overhead: int | str
    communicator: int | str = 0
    allocator_slack: Annotated[float, msgspec.Meta(ge=0, le=1)]
    fp32_tflops: _Rate
    fp16_tflops: _Rate
    bf16_tflops: _Amount = 0
    memory_gb_per_s: _Rate
    launch_us: _Amount
    link_gb_per_s: _Rate
    link_latency_us: _Amount
    network_gb_per_s: _Rate
    network_latency_us: _Amount
    host_link_gb_per_s: _Rate = DEFAULT_HOST_LINK_BYTES_PER_S / 1e9
    host_memory_gb_per_s: _Rate = DEFAULT_HOST_MEMORY_BYTES_PER_S / 1e9
    compute_capability: Annotated[float, msgspec.Meta(ge=0, le=1e3)] = 0
    multiprocessors: Annotated[int, msgspec.Meta(ge=0, le=10**6)] = 0
    sources: tuple[str, ...] = ()


def gpu_names() -> list[str]:
    return [name for name in _tables() if not name.startswith("_")]


def find_gpu(name_or_path: str | os.PathLike[str]) -> Gpu:
    """Return a built-in profile, named in any case or as nvidia-smi prints it, or that of a TOML file.

    The result's `name` finds the same profile again, so a file's profile is named by its path.
    """
    text = os.fspath(name_or_path).strip()
    is_path = isinstance(name_or_path, os.PathLike) or text.lower().endswith(".toml") or os.sep in text
    if is_path or (not _matches(text) and os.path.isfile(text)):
        return _to_gpu(text, _read_table(text))
    return _to_gpu(*_built_in(text))


def is_known(text: str) -> bool:
    """Return whether a text names a file, or a built-in profile in any of its sizes."""
    return os.path.isfile(text) or bool(_matches(text))


def detect_devices() -> tuple[Device, ...]:
    """Return all of this machine's GPUs, without making a context on any."""
    return describe_gpus()


def has_profile(device: Device) -> bool:
    return len(_matches(device.name)) == 1


def profiles_for_devices(devices: Sequence[Device]) -> tuple[Gpu, ...]:
    """Return the profile to plan with for each of these devices.

    One without a profile is taken to be like the slowest that has one, and on PCIe. A plan prices either CPUs
    or GPUs, so where there are both, all get the slowest one's.
    """
    distinct = {device.name: device for device in devices}
    by_name = {name: find_gpu(name) for name, device in distinct.items() if has_profile(device)}
    slowest = min(by_name.values(), key=lambda gpu: gpu.fp16_flops_per_s, default=find_gpu(DEFAULT_GPU))
    if unknown := sorted(distinct.keys() - by_name.keys()):
        stand_in = find_gpu(f"{slowest.name}-pcie")
        warnings.warn(
            f"No profile for {', '.join(unknown)}: planning with the speeds of {stand_in.name}, on PCIe. "
            "`fxshard calibrate` writes a profile to pass as --gpu.",
            FxshardWarning,
            stacklevel=2,
        )
        by_name |= {name: _with_capability(stand_in, distinct[name].compute_capability) for name in unknown}
    if len({gpu.kind for gpu in by_name.values()}) > 1:
        return (slowest,) * len(devices)
    return tuple(by_name[device.name] for device in devices)


def _with_capability(gpu: Gpu, capability: float | None) -> Gpu:
    """Return a profile that counts only on the kernels which a GPU of this compute capability has."""
    if capability is not None and capability < _BFLOAT16_CAPABILITY:
        gpu = replace(gpu, bf16_flops_per_s=None)
    return replace(gpu, compute_capability=capability)


@cache
def _tables() -> dict[str, Table]:
    return tomllib.loads(files(__package__).joinpath("profiles.toml").read_text(encoding="utf-8"))


def _matches(text: str) -> list[str]:
    """Return the profiles that `text` may mean. Whole names are compared, so that an L4 is no L40."""
    wanted = _FILLER.sub("", text.lower())
    return [name for name in gpu_names() if wanted in _spellings(name)]


@cache
def _spellings(name: str) -> frozenset[str]:
    """Return a profile's name with and without its memory size, and the other names of its products."""
    names = (name, re.sub(r"-\d+gb$", "", name), *_tables()[name].get("products", ()))
    return frozenset(_FILLER.sub("", spelling.lower()) for spelling in names)


def _is_on_pcie(table: Table) -> bool:
    """Return whether a built-in profile has no faster link. PCIe's generations differ in rate alone."""
    return table["link_latency_us"] >= _tables()["_pcie"]["link_latency_us"]


def _built_in(text: str) -> tuple[str, Table]:
    """Return the name and the keys of the one built-in profile that `text` means."""
    names = _matches(text)
    if len(names) > 1:
        raise FxshardError(f"gpu {text!r} comes in several sizes. Name one: {', '.join(names)}.")
    if not names:
        raise FxshardError(
            f"gpu {text!r} is not a known profile. Use one of {', '.join(gpu_names())}, "
            "or a TOML file such as `fxshard calibrate` writes."
        )
    name, table = names[0], _resolve(names[0])
    pcie = _tables()["_pcie"]
    if "pcie" in text.lower() and not _is_on_pcie(table):
        link = {key: pcie[key] for key in ("link_gb_per_s", "link_latency_us")}
        note = "assumed: the SXM card's speeds, with a PCIe 4.0 link in place of NVLink"
        return f"{name}-pcie", _extend(table, link | {"sources": [note]})
    return name, table


def _resolve(name: str) -> Table:
    """Return a built-in table with the keys that it inherits."""
    table = {key: value for key, value in _tables()[name].items() if key != "products"}
    return _extend(_resolve(table.pop("extends")), table) if "extends" in table else table


def _extend(base: Table, table: Table) -> Table:
    """Return `base` with the keys of `table` in place of its own, and the sources of both."""
    merged = base | table
    if isinstance(table.get("sources"), list):
        merged["sources"] = table["sources"] + base["sources"]
    return merged


def _read_table(path: str) -> Table:
    """Return the keys of a user's profile, with those that it inherits."""
    try:
        table = tomllib.loads(read_text(path, "gpu profile"))
    except (ValueError, RecursionError) as error:
        raise FxshardError(f"The gpu profile {path} is not valid TOML: {error}.") from None
    version = table.pop("format", None)
    if type(version) is int and version > FORMAT:
        raise FxshardError(
            f"The gpu profile {path} has format {version}, and this release reads {FORMAT}. Upgrade fxshard."
        )
    if version != FORMAT:
        raise FxshardError(f"The gpu profile {path} must start with the line `format = {FORMAT}`.")
    if "extends" not in table:
        return table
    try:
        name, base = _built_in(str(table.pop("extends")))
    except FxshardError:
        known = ", ".join(gpu_names())
        raise FxshardError(f"In the gpu profile {path}, `extends` must be one of {known}.") from None
    changed = ", ".join(key for key in table if key != "sources") or "nothing"
    if "overhead" in table:  # without a figure for each communicator, it stands for them all
        table.setdefault("communicator", 0)
    return _extend(_extend(base, {"sources": [f"{name}, with {changed} replaced by {path}"]}), table)


def _to_gpu(name: str, table: Table) -> Gpu:
    try:
        profile = msgspec.convert(table, _Profile)
    except msgspec.ValidationError as error:
        raise FxshardError(
            f"The gpu profile {name} is not valid: {str(error).replace('$.', '')}. Its keys are "
            f'{", ".join(_Profile.__struct_fields__)}; `extends = "{DEFAULT_GPU}"` supplies those left out.'
        ) from None
    return Gpu(
        name=name,
        kind=profile.kind,
        memory_bytes=_parse_size(name, "memory", profile.memory, least=1),
        overhead_bytes=_parse_size(name, "overhead", profile.overhead, least=0),
        allocator_slack=profile.allocator_slack,
        fp32_flops_per_s=profile.fp32_tflops * 1e12,
        fp16_flops_per_s=profile.fp16_tflops * 1e12,
        bf16_flops_per_s=profile.bf16_tflops * 1e12 or None,
        memory_bytes_per_s=profile.memory_gb_per_s * 1e9,
        launch_s=profile.launch_us / 1e6,
        link_bytes_per_s=profile.link_gb_per_s * 1e9,
        link_latency_s=profile.link_latency_us / 1e6,
        network_bytes_per_s=profile.network_gb_per_s * 1e9,
        network_latency_s=profile.network_latency_us / 1e6,
        sources=profile.sources,
        compute_capability=profile.compute_capability or None,
        multiprocessors=profile.multiprocessors or None,
        communicator_bytes=_parse_size(name, "communicator", profile.communicator, least=0),
        host_link_bytes_per_s=profile.host_link_gb_per_s * 1e9,
        host_memory_bytes_per_s=profile.host_memory_gb_per_s * 1e9,
    )


def _parse_size(name: str, key: str, value: int | str, least: int) -> int:
    nbytes = parse_bytes(str(value))
    if nbytes is None or not least <= nbytes <= MAX_MEMORY_BYTES:
        raise FxshardError(f'In the gpu profile {name}, {key} is {value!r}. Give a size such as "16GiB".')
    return nbytes
