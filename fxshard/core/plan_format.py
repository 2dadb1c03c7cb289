"""The file format of a plan: dataclasses as JSON, under a format number.

docs/plan-format.md describes the fields. What they mean, and how they must agree, is in plan.py.
"""

import json
import os
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from fxshard.core.errors import FxshardError
from fxshard.core.textfile import read_text

if TYPE_CHECKING:
    import numpy as np
    from _typeshed import DataclassInstance

NEWEST_FORMAT = 2
# Few plans use these, so they are written only where they are set.
_OMITTED_AT_DEFAULT = (
    "keeping",
    "host_bytes",
    "copied_bytes",
    "other_ranges",
    "profiles",
    "profile_of_rank",
    "row_shares",
    "padded",
    "torch_compile",
    "chunked_mlps",
    "cp",
    "schedule",
    "laps",
    "passes",
    "decode_seconds",
    "expert_parallel",
    "sequence_parallel",
)

Document = dict[str, Any]  # a plan in JSON's own types
Decoded = TypeVar("Decoded")


def encode(plan: object, format_number: int, totals: Document) -> Document:
    """Return the format number, then `totals`, then every field of the dataclass."""
    return {"format": format_number, **totals, **json.loads(json.dumps(plan, default=_as_json_type))}


def decode(document: object, cls: type[Decoded], name: str) -> Decoded:
    """Return the dataclass that a document stands for. `name` names the document in errors.

    Unknown keys are ignored, so a field that older releases can do without needs no new format.
    """
    number = document.get("format") if isinstance(document, dict) else None
    if isinstance(document, dict) and "sweep_format" in document:
        raise FxshardError(
            f"{name} is a sweep, which has no placements. Plan one count of GPUs, and save that."
        )
    if type(number) is not int or number < 1:
        raise damaged(f"{name} has no format number, so it is not an fxshard plan")
    if number > NEWEST_FORMAT:
        raise FxshardError(
            f"{name} has the newer format {number}, and this release reads up to {NEWEST_FORMAT}. "
            "Upgrade fxshard, or plan again."
        )
    try:
        return msgspec.convert(document, cls)
    except msgspec.ValidationError as error:
        raise damaged(f"{name} is malformed: {str(error).replace('$.', '')}") from None


def to_json(document: Document) -> str:
    """Return JSON with one line for each rank, stage and weight, so that diff can compare two plans."""
    lines = []
    for key, value in document.items():
        if isinstance(value, dict) and value:
            rows = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in value.items())
            text = "{\n    " + ",\n    ".join(rows) + "\n  }"
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            text = "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        else:
            text = json.dumps(value)
        lines.append(f'  "{key}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def read_document(path: str | os.PathLike[str]) -> Document:
    """Return the JSON in a file, which `decode` has yet to check."""
    try:
        return json.loads(read_text(path, "plan"))
    except (ValueError, RecursionError) as error:
        raise damaged(f"The plan {path} is not valid JSON: {error}") from None


def damaged(cause: str) -> FxshardError:
    """Return the error for a plan that can't be used, with the way to a new one."""
    return FxshardError(f"{cause}. Make it again with `fxshard plan MODEL -o FILE`.")


def _as_json_type(value: "DataclassInstance | np.generic") -> object:
    if not is_dataclass(value):
        return value.item()
    return {
        field.name: getattr(value, field.name)
        for field in fields(value)
        if field.name not in _OMITTED_AT_DEFAULT or getattr(value, field.name) != field.default
    }
