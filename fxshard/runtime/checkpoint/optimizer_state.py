"""An optimizer's state by the weights' names, so that other slices of them can take it up.

That needs state with one value for each element. Any other, such as an 8-bit optimizer's blocks and their
scales, has a meaning only for the slice that it was made on. It is stored by slice, for the same slices.
"""

from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from fxshard.core.errors import FxshardError
from fxshard.runtime.checkpoint.dcp import Extent, StoredShard
from fxshard.runtime.params.store import WeightSlice

# Not hyperparameters: these say which weights a group has, and which kernels suit their device.
_LOCAL = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")

Settings = dict[str, object]  # a parameter group's hyperparameters
TensorOutline = tuple[tuple[int, ...], torch.dtype]  # the whole tensor's shape, and its dtype

# All of an optimizer but its tensors, as a checkpoint stores it. The last four are by the weight's name.
# `by_slice` lists the slices of each weight whose state is stored so; `scalars` and `tensors` have those
# slices in place of the weight.
Summary = TypedDict(
    "Summary",
    {
        "class": str,
        "groups": list[Settings],
        "settings": dict[str, Settings],
        "scalars": dict[str, dict[str, object]],
        "tensors": dict[str, dict[str, TensorOutline]],
        "by_slice": NotRequired[dict[str, list[str]]],
    },
)


def extent_of(weight_slice: WeightSlice, key: str) -> Extent:
    """Return where a slice lies in the whole tensor that is stored under `key`."""
    if not weight_slice.sliced:
        return Extent(key, tuple(weight_slice.shape), None, weight_slice.ranges)
    return Extent(key, tuple(weight_slice.shape), weight_slice.dim, weight_slice.ranges, weight_slice.experts)


def bound_to_slices(optimizer: Optimizer, slices: list[WeightSlice]) -> set[str]:
    """Return the weights of which this process has a slice whose state is not element-wise."""
    outer, inner = _unwrap(optimizer)
    return {
        weight_slice.name
        for weight_slice in _slices_of(outer, inner, slices).values()
        for value in inner.state.get(weight_slice.parameter, {}).values()
        if weight_slice.sliced and isinstance(value, Tensor)
        if value.dim() and value.shape != weight_slice.parameter.shape
    }


def _as_own_weight(weight_slice: WeightSlice) -> WeightSlice:
    """Return a slice as a whole weight, with a name that says which elements it has."""
    ranges = ",".join(f"{start}:{stop}" for start, stop in weight_slice.ranges)
    experts = "" if weight_slice.experts is None else "experts {}:{}, ".format(*weight_slice.experts)
    name = f"{weight_slice.name}[{experts}dim {weight_slice.dim}, {ranges}]"
    return WeightSlice(name, tuple(weight_slice.parameter.shape), None, (), weight_slice.parameter)


def capture(
    optimizer: Optimizer, slices: list[WeightSlice], bound: set[str]
) -> tuple[Summary, list[StoredShard]]:
    """Return this process's summary (settings, counters, and what tensors there are), and the tensors.

    The state of the weights in `bound` is stored by slice.
    """
    outer, inner = _unwrap(optimizer)
    by_id = _slices_of(outer, inner, slices)
    groups = [{k: _plain(k, v) for k, v in group.items() if k not in _LOCAL} for group in outer.param_groups]
    group_of = {
        by_id[id(weight)].name: number
        for number, group in enumerate(outer.param_groups)
        for weight in group["params"]
        if id(weight) in by_id
    }
    scalars: dict[str, dict[str, object]] = {}
    tensors: dict[str, dict[str, TensorOutline]] = {}
    by_slice: dict[str, list[str]] = {}
    shards: list[StoredShard] = []
    for weight_slice in by_id.values():
        if weight_slice.parameter.numel() == 0:
            continue
        if (name := weight_slice.name) in bound:
            weight_slice = _as_own_weight(weight_slice)
            by_slice.setdefault(name, []).append(weight_slice.name)
        for key, value in inner.state.get(weight_slice.parameter, {}).items():
            if not isinstance(value, Tensor) or value.dim() == 0:
                scalars.setdefault(weight_slice.name, {})[key] = _plain(key, value)
                continue
            shape = tuple(weight_slice.shape if value.shape == weight_slice.parameter.shape else value.shape)
            tensors.setdefault(weight_slice.name, {})[key] = (shape, value.dtype)
            shards.append((_extent(weight_slice, key, shape), value))
    summary: Summary = {
        "class": type(inner).__name__,
        "groups": groups,
        "settings": {name: groups[number] for name, number in group_of.items()},
        "scalars": scalars,
        "tensors": tensors,
    }
    if bound:
        summary["by_slice"] = by_slice
    return summary, shards


def merge(summaries: list[Summary]) -> Summary:
    """Return the whole model's summary, from those of the processes."""
    merged = summaries[0].copy()
    for summary in summaries[1:]:  # the earliest process that has a weight speaks for it
        merged["settings"] = summary["settings"] | merged["settings"]
        merged["scalars"] = summary["scalars"] | merged["scalars"]
        merged["tensors"] = summary["tensors"] | merged["tensors"]
        for name, slice_names in summary.get("by_slice", {}).items():
            merged["by_slice"] = merged["by_slice"] | {name: merged["by_slice"].get(name, []) + slice_names}
    return merged


def prepare(
    optimizer: Optimizer, slices: list[WeightSlice], summary: Summary
) -> tuple[StateDict, list[StoredShard]]:
    """Return a state dict for `restore`, and its tensors, which are still to be read. Nothing changes."""
    outer, inner = _unwrap(optimizer)
    if type(inner).__name__ != summary["class"]:
        raise FxshardError(
            f"The checkpoint holds the state of {summary['class']}, not of {type(inner).__name__}. "
            "Use that optimizer, or pass none to load the weights alone."
        )
    by_id = _slices_of(outer, inner, slices)
    packed = inner.state_dict()
    packed["state"], shards = {}, []
    for number, (group, entry) in enumerate(zip(inner.param_groups, packed["param_groups"])):
        entry.update(_settings(outer, number, by_id, summary))
        for weight, index in zip(group["params"], entry["params"]):
            weight_slice = by_id.get(id(weight))
            if weight_slice is None:
                continue
            weight_slice = _as_stored(inner, weight_slice, summary)
            state = {
                key: _plain(key, value)
                for key, value in summary["scalars"].get(weight_slice.name, {}).items()
            }
            for key, (shape, dtype) in summary["tensors"].get(weight_slice.name, {}).items():
                local_shape = weight.shape if shape == tuple(weight_slice.shape) else shape
                # State that is there already is filled in place, or the GPU would hold it twice.
                old = inner.state.get(weight, {}).get(key)
                reusable = isinstance(old, Tensor) and (old.shape, old.dtype) == (local_shape, dtype)
                tensor = old if reusable else torch.empty(local_shape, dtype=dtype, device=weight.device)
                state[key] = tensor
                shards.append((_extent(weight_slice, key, shape), tensor))
            if state:
                packed["state"][index] = state
    return packed, shards


def _as_stored(inner: Optimizer, weight_slice: WeightSlice, summary: Summary) -> WeightSlice:
    """Return a slice as the checkpoint has its state, or refuse it if that was made on other slices."""
    stored_slices = summary.get("by_slice", {}).get(weight_slice.name)
    outlines = summary["tensors"].get(weight_slice.name, {}).values()
    is_elementwise = all(shape == tuple(weight_slice.shape) for shape, _ in outlines)
    if stored_slices is None and (is_elementwise or not weight_slice.sliced):
        return weight_slice
    own = _as_own_weight(weight_slice)
    if own.parameter.numel() and own.name not in (stored_slices or ()):
        raise FxshardError(
            f"{type(inner).__name__}'s state for {weight_slice.name} is not element-wise, so it loads only "
            "where that weight is sliced as it was when saved. Resume with the same plan and the same "
            "executor, or pass no optimizer to load the weights alone."
        )
    return own


def restore(optimizer: Optimizer, packed: StateDict) -> None:
    outer, inner = _unwrap(optimizer)
    inner.load_state_dict(packed)
    for group, loaded in zip(outer.param_groups, inner.param_groups):
        group.update({key: value for key, value in loaded.items() if key not in _LOCAL})


def _unwrap(optimizer: Optimizer) -> tuple[Optimizer, Optimizer]:
    """Return the optimizer that has the groups and the one that has this process's state. ZeRO has two."""
    optimizer = getattr(optimizer, "optimizer", optimizer)  # accelerate's wrapper
    return optimizer, getattr(optimizer, "optim", optimizer)


def _slices_of(outer: Optimizer, inner: Optimizer, slices: list[WeightSlice]) -> dict[int, WeightSlice]:
    optimized = {id(weight) for group in outer.param_groups for weight in group["params"]}
    by_id = {
        id(weight_slice.parameter): weight_slice
        for weight_slice in slices
        if id(weight_slice.parameter) in optimized
    }
    if any(state and weight.numel() and id(weight) not in by_id for weight, state in inner.state.items()):
        raise FxshardError(
            "The optimizer trains parameters that are not this model's. Give those an optimizer of their own."
        )
    for weight_slice in by_id.values():
        if weight_slice.sliced and "adafactor" in type(inner).__name__.lower():
            raise _not_elementwise(inner, weight_slice)
    return by_id


def _extent(weight_slice: WeightSlice, key: str, shape: tuple[int, ...]) -> Extent:
    stored = f"optimizer/{weight_slice.name}/{key}"
    if shape == tuple(weight_slice.shape):
        return extent_of(weight_slice, stored)
    return Extent(stored, shape)


def _settings(outer: Optimizer, number: int, by_id: dict[int, WeightSlice], summary: Summary) -> Settings:
    """A group's hyperparameters follow its weights, since another plan may number its groups otherwise."""
    names = [by_id[id(weight)].name for weight in outer.param_groups[number]["params"] if id(weight) in by_id]
    known = [name for name in names if name in summary["settings"]]
    if not known:
        return summary["groups"][number] if len(summary["groups"]) == len(outer.param_groups) else {}
    first = summary["settings"][known[0]]
    for name in known:
        if summary["settings"][name] is not first and summary["settings"][name] != first:
            raise FxshardError(
                f"{known[0]} and {name} are in one parameter group, but were saved with different settings. "
                "Build the optimizer with the groups that it had."
            )
    return first


def _plain(key: str, value: object) -> object:
    """Return a copy that `torch.load` opens without running code."""
    if isinstance(value, np.generic):  # schedulers often compute the rate with NumPy
        return value.item()
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().to("cpu", copy=True)
    if type(value) is tuple or type(value) is list:
        return type(value)(_plain(key, item) for item in value)
    if value is None or type(value) in (bool, int, float, str, torch.dtype):
        return value
    raise FxshardError(
        f"Can't save the optimizer's {key!r}, a {type(value).__name__}. "
        "Use an optimizer whose settings and state are numbers and tensors, such as AdamW."
    )


def _not_elementwise(inner: Optimizer, weight_slice: WeightSlice) -> FxshardError:
    return FxshardError(
        f"{type(inner).__name__}'s state is not element-wise, and {weight_slice.name} is sliced, so a "
        "checkpoint can't hold it. Plan with tp=1, zero=1 or less and expert_parallel=False, or use AdamW "
        "or SGD."
    )
