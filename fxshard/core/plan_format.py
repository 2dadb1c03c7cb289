"""A plan as JSON. docs/plan-format.md describes the fields."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import astuple, is_dataclass
from itertools import chain, pairwise
from typing import Any

import msgspec

from fxshard.core import choices
from fxshard.core.errors import FxshardError
from fxshard.core.plan import Placement, Plan
from fxshard.core.textfile import read_text, write_text

FORMAT = 1
_REMAKE = "Make it again with `fxshard plan MODEL -o FILE`."


def to_dict(plan: Plan) -> dict[str, Any]:
    """Every field as JSON's own types, with the totals that readers would otherwise add up."""
    data = json.loads(json.dumps(plan, default=_plain))
    for entry, rank in zip(data["ranks"], plan.ranks):
        entry["peak_bytes"] = int(rank.peak_bytes)
    totals = {
        "gpus": int(plan.gpus),
        "mode": plan.mode,
        "fits": plan.fits,
        "comm_bytes": int(plan.comm_bytes),
    }
    return {"format": FORMAT, **totals, **data}


def to_json(plan: Plan) -> str:
    """One line for each rank, stage and weight, so that two plans can be compared with diff."""
    lines = []
    for key, value in to_dict(plan).items():
        if isinstance(value, dict) and value:
            rows = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in value.items())
            text = "{\n    " + ",\n    ".join(rows) + "\n  }"
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            text = "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        else:
            text = json.dumps(value)
        lines.append(f'  "{key}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def from_dict(data: object, name: str = "The plan") -> Plan:
    """Unknown keys are ignored, so a field can be added without a new format."""
    if not isinstance(data, dict) or type(data.get("format")) is not int or data["format"] < 1:
        raise FxshardError(f"{name} has no format number, so it is not an fxshard plan. {_REMAKE}")
    if data["format"] > FORMAT:
        raise FxshardError(
            f"{name} has the newer format {data['format']}, and this release reads {FORMAT}. "
            "Upgrade fxshard, or plan again."
        )
    try:
        plan = msgspec.convert(data, Plan)
    except msgspec.ValidationError as error:
        raise FxshardError(f"{name} is malformed: {str(error).replace('$.', '')}. {_REMAKE}") from None
    for fault in chain(_option_faults(plan), _layout_faults(plan, data), _figure_faults(plan)):
        raise FxshardError(f"{name} is inconsistent: {fault}. {_REMAKE}")
    return plan


def save(plan: Plan, path: str | os.PathLike[str]) -> None:
    write_text(path, to_json(plan), "plan")


def load(path: str | os.PathLike[str]) -> Plan:
    try:
        data = json.loads(read_text(path, "plan"))
    except (ValueError, RecursionError) as error:
        raise FxshardError(f"The plan {path} is not valid JSON: {error}. {_REMAKE}") from None
    return from_dict(data, f"The plan {path}")


def _plain(value: Any) -> Any:
    return vars(value) if is_dataclass(value) else value.item()  # NumPy's scalars


def _option_faults(plan: Plan) -> Iterator[str]:
    request = plan.request
    for owner in (plan, request, request.cluster, request.workload, request.pins):
        for name, value in vars(owner).items():
            if value is None:
                continue
            if name in choices.WORDS and value not in choices.WORDS[name]:
                yield f"{name} is {value!r}, not one of {', '.join(choices.WORDS[name])}"
            if name in choices.COUNTS and not 1 <= value <= choices.COUNTS[name]:
                yield f"{name} is {value}, not from 1 to {choices.COUNTS[name]:,}"
    if plan.zero not in (0, 1):
        yield f"zero is {plan.zero}, not 0 or 1"


def _layout_faults(plan: Plan, data: dict[str, Any]) -> Iterator[str]:
    counts = {
        "gpus": data.get("gpus", plan.gpus),
        "the number of ranks": len(plan.ranks),
        "the number of memory limits": plan.request.cluster.gpus,
    }
    for what, count in counts.items():
        if count != plan.gpus:
            yield f"tp * pp * dp is {plan.gpus}, but {what} is {count}"
    if data.get("mode", plan.mode) != plan.mode:
        yield f"mode is {data['mode']!r}, but the request's is {plan.mode!r}"
    if len(plan.stages) != plan.pp:
        yield f"pp is {plan.pp}, but the number of stages is {len(plan.stages)}"
    for index, rank in enumerate(plan.ranks):
        stage = index // plan.tp % plan.pp
        if (rank.rank, rank.stage) != (index, stage):
            yield f"entry {index} of ranks must be rank {index}, on stage {stage}"
    for name, placement in plan.weights.items():
        for fault in _placement_faults(placement, plan):
            yield f"the weight {name!r} {fault}"


def _placement_faults(placement: Placement, plan: Plan) -> Iterator[str]:
    if not all(0 <= stage < plan.pp for stage in placement.stages):
        yield f"is on stages {list(placement.stages)}, but they run from 0 to {plan.pp - 1}"
    if len(placement.blocks) != len(placement.stages):
        yield "needs one block for each of its stages"
    if placement.dim is None:
        if placement.ranges:
            yield "has ranges but no dim"
    elif not 0 <= placement.dim < len(placement.shape):
        yield f"has no dim {placement.dim}"
    elif len(placement.ranges) != plan.tp:
        yield f"has ranges for {len(placement.ranges)} ranks, but tp is {plan.tp}"
    else:
        size = placement.shape[placement.dim]
        for ranges in placement.ranges:
            if any(a > b for a, b in pairwise((0, *chain.from_iterable(ranges), size))):
                yield f"has ranges that are not sorted, disjoint and within 0 to {size}"
        covered = 0
        for start, stop in sorted(chain.from_iterable(placement.ranges)):
            if start <= covered:
                covered = max(covered, stop)
        if covered < size:
            yield f"has ranges that do not cover index {covered} of dim {placement.dim}"


def _figure_faults(plan: Plan) -> Iterator[str]:
    seconds = [plan.step_seconds, *(s for x in plan.stages for s in (x.forward_seconds, x.backward_seconds))]
    if not all(0 <= value < math.inf for value in seconds):
        yield "a time is negative or not finite"
    for rank in plan.ranks:
        sizes = (rank.limit_bytes - 1, rank.sent_bytes, *astuple(rank.memory))
        if not all(0 <= nbytes < 2**100 for nbytes in sizes):
            yield f"a size of rank {rank.rank} is out of range"
