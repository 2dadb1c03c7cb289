"""What the report says of weights that are divided, offloaded or quantised."""

import math
from collections import defaultdict
from collections.abc import Iterable

from fxshard.core.encoding import Encoding
from fxshard.core.plan import Placement, Plan
from fxshard.core.units import format_bytes, format_count, format_seconds
from fxshard.core.words import counted


def host_memory(plan: Plan) -> list[str]:
    """Return the sentence on the host's memory."""
    if not plan.host_bytes:
        return []
    limit_bytes, needed = plan.request.cluster.host_memory_bytes, format_bytes(plan.host_bytes)
    where = " on the fullest node" if plan.gpus > plan.request.cluster.gpus_per_node else ""
    if limit_bytes is None:
        return [f"Offloading needs {needed} of host memory{where}; no limit was given."]
    if plan.fits_host:
        return [f"Offloading needs {needed} of {format_bytes(limit_bytes)} of host memory{where}."]
    limit, short = format_bytes(limit_bytes), format_bytes(plan.host_bytes - limit_bytes)
    return [f"Offloading needs {needed} of host memory{where} and has {limit}: {short} short."]


def host_copies(plan: Plan) -> list[str]:
    """Return the sentence on the copies between the GPUs and the host."""
    if not (copied_bytes := max(rank.copied_bytes for rank in plan.ranks)):
        return []
    copied, seconds = format_bytes(copied_bytes), format_seconds(plan.offload_seconds)
    return [f"In that time a GPU copies up to {copied} to and from the host, which takes {seconds} on PCIe."]


def facts(plan: Plan) -> dict[str, str]:
    """Return what is divided, offloaded and quantised, by label."""
    described = {
        "Experts": _experts(plan),
        "Divided": _divided(plan),
        "Offloaded": _offloaded(plan),
        "Quantised": _quantised(plan),
    }
    return {label: text for label, text in described.items() if text}


def _parameters(placements: Iterable[Placement]) -> str:
    return f"{format_count(sum(math.prod(placement.shape) for placement in placements))} parameters"


def _experts(plan: Plan) -> str:
    if not (experts := [each for each in plan.weights.values() if each.keeping.expert_parallel]):
        return ""
    divided = f"{_parameters(experts)}{_with_state(plan)} among {plan.replicas} replicas"
    return f"{divided}; tokens go to them by all-to-all"


def _divided(plan: Plan) -> str:
    divided = [
        each for each in plan.weights.values() if each.keeping.divided and not each.keeping.expert_parallel
    ]
    if not divided:
        return ""
    if plan.zero == 2:
        return f"the gradients and optimizer state of {_parameters(divided)}, among {plan.replicas} replicas"
    return (
        f"{_parameters(divided)}{_with_state(plan)} among {plan.replicas} replicas, and gathered for each use"
    )


def _with_state(plan: Plan) -> str:
    return ", with any gradients and optimizer state," if plan.mode == "train" else ""


def _offloaded(plan: Plan) -> str:
    on_host = [placement for placement in plan.weights.values() if placement.keeping.on_host]
    parts = []
    if resident := [placement for placement in on_host if placement.keeping.resident]:
        parts.append(f"the gradients and optimizer state of {_parameters(resident)}")
    if fetched := [placement for placement in on_host if not placement.keeping.resident]:
        parts.append(f"{_parameters(fetched)}{_with_state(plan)} fetched for each use")
    if plan.offloaded:
        parts.append(f"the saved activations of {counted(len(plan.offloaded), 'block')}")
    if not parts and plan.request.offload != "none":
        return "nothing"
    return "; ".join(parts)


def _quantised(plan: Plan) -> str:
    by_encoding: dict[str, list[Placement]] = defaultdict(list)
    for placement in plan.weights.values():
        if placement.keeping.encoding is not None:
            by_encoding[_name_of(placement.keeping.encoding)].append(placement)
    return "; ".join(f"{_parameters(placements)} as {name}" for name, placements in by_encoding.items())


def _name_of(encoding: Encoding) -> str:
    blocks = f" in blocks of {' x '.join(map(str, encoding.block))}" if encoding.block else ""
    return encoding.kind + blocks
