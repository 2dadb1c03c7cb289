"""What a checkpoint says of encoded weights. They are frozen, so it holds only enough to know them again.

A shard's bytes depend on the layout and its decoded values do not, so the digest is of the whole weight's
values. It is computed once for each weight.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from fxshard.core.errors import FxshardError
from fxshard.runtime.params.state_dict import ModuleTensors


class EncodedWeight(TypedDict):
    """An entry of a checkpoint's manifest."""

    encoding: str  # its kind
    dtype: str  # that it is decoded to
    sha256: str


_DESCRIBED = WeakTensorKeyDictionary()  # by the meta model's parameter, and then by its dtype


def describe_encoded(tensors: ModuleTensors) -> dict[str, EncodedWeight]:
    """Return the entry of each encoded weight under a module. Every rank calls this."""
    engine, entries = tensors.engine, {}
    for name, name_in_plan in tensors.names_in_plan.items():
        if (encoding := engine.plan.weights[name_in_plan].keeping.encoding) is None:
            continue
        original = engine.originals[name_in_plan]
        by_dtype = _DESCRIBED.setdefault(original, {})
        if original.dtype not in by_dtype:
            whole = dict(tensors.wholes([name], everywhere=False)).get(name)
            sha256 = engine.backend.world.from_first_rank("" if whole is None else digest(whole))
            dtype = str(original.dtype).removeprefix("torch.")
            by_dtype[original.dtype] = EncodedWeight(encoding=encoding.kind, dtype=dtype, sha256=sha256)
        entries[name] = by_dtype[original.dtype]
    return entries


def digest(whole: torch.Tensor) -> str:
    """Return the SHA-256 of a weight's decoded values, which it may overwrite with equal ones."""
    # Kernels may differ in the sign that they give a zero, and adding a zero makes all positive.
    return hashlib.sha256(whole.add_(0).flatten().view(torch.uint8).numpy().data).hexdigest()


def check_same_encoded(
    root: Path, saved: Mapping[str, EncodedWeight], own: Mapping[str, EncodedWeight]
) -> None:
    """Refuse a checkpoint that was made on other frozen weights than the model's."""
    for name in (*saved, *own):
        if (then := _spelled(saved.get(name))) != (now := _spelled(own.get(name))):
            raise FxshardError(
                f"The checkpoint in {root} was saved with {name} {then}, and this model has it {now}. "
                "Compile with the same quantize and dtype."
            )
        if saved[name]["sha256"] != own[name]["sha256"]:
            raise FxshardError(
                f"The checkpoint in {root} was saved on another base model: the quantised {name} has other "
                "values. A checkpoint holds no quantised weights, so compile the one that it was saved from."
            )


def _spelled(entry: EncodedWeight | None) -> str:
    return "not quantised" if entry is None else f"in {entry['encoding']}, decoded to {entry['dtype']}"
