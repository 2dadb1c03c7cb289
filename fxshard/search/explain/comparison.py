"""Varies a request, and says how the layout that results compares with the chosen one."""

from dataclasses import replace

from fxshard.core.request import Request
from fxshard.core.units import format_layout, format_seconds
from fxshard.cost_model.estimate import Estimate

NOTICEABLE = 0.005  # a smaller difference would be printed as 0%


def with_gpus(request: Request, gpus: int) -> Request:
    """Return the request on its first GPUs, or with more that are like its smallest."""
    return replace(request, cluster=request.cluster.with_gpus(gpus))


def without_degrees(request: Request, idle: int | None = None) -> Request:
    """Return the request with the arrangement of its GPUs left to the search, but for those that idle."""
    cp = 1 if request.pins.cp == 1 else None
    pins = replace(request.pins, tp=None, pp=None, dp=None, cp=cp, widths=(), idle=idle)
    return replace(request, pins=pins)


def layout_of(estimate: Estimate) -> str:
    config = estimate.config
    return format_layout(config.widths, config.dp, len(config.idle_ranks), config.cp)


def time_beside(rival: Estimate, best: Estimate) -> str:
    """Return a layout's time, such as `1.2 s, 40% longer`."""
    ratio = rival.step_s / best.step_s
    if abs(ratio - 1) < NOTICEABLE:
        relation = "about as long"
    else:
        relation = spell_ratio(ratio, "longer", "as long") if ratio > 1 else f"{1 - ratio:.0%} less"
    return f"{format_seconds(rival.step_s)}, {relation}"


def spell_ratio(ratio: float, after_percent: str, after_multiple: str) -> str:
    return f"{ratio - 1:.0%} {after_percent}" if ratio < 2 else f"{ratio:.1f}x {after_multiple}"
