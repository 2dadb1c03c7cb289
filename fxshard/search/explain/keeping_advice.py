"""Advice to keep the weights otherwise: divided, offloaded, frozen behind adapters, or quantised."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from fxshard.core.choices import ZERO_LEVELS
from fxshard.core.errors import FxshardError
from fxshard.core.graph import Value
from fxshard.core.plan import Advice
from fxshard.core.request import Loading, Request
from fxshard.core.units import format_bytes, spell_at_least
from fxshard.cost_model.hardware.devices import least_host_bytes
from fxshard.cost_model.hardware.profiles import detect_devices
from fxshard.frontend.workload import TracedWorkload
from fxshard.search.branch_and_bound import any_that_fits
from fxshard.search.space import SearchSpace

Retrace = Callable[[Request], TracedWorkload]

_LORA_RANK = 16
_LEAST_ENCODED_BYTES = 0.5  # for each element: no encoding has fewer than 4 bits
_MOST_FROZEN_FRACTION = 0.5  # of the elements; with more, the user has adapters or has chosen what trains
_DIVIDED_BY_LEVEL = {1: "the optimizer's state", 2: "the gradients", 3: "the weights"}


def least_bytes(weight: Value, is_encoded: bool) -> float:
    """Return a lower bound on the bytes in which a weight is stored."""
    return (
        weight.nbytes({}) / weight.dtype.itemsize * _LEAST_ENCODED_BYTES if is_encoded else weight.nbytes({})
    )


def higher_zero(space: SearchSpace, request: Request) -> Iterator[Advice]:
    """Yield the lowest ZeRO level that fits. Unless the level is pinned, the search has tried them all."""
    if request.pins.zero is None:
        return
    for level in ZERO_LEVELS[request.pins.zero + 1 :]:
        if any_that_fits(space, _with_zero(request, level)):
            yield Advice(f"replicas divide {_DIVIDED_BY_LEVEL[level]}", f"--zero {level}")
            return


def offloading(space: SearchSpace, request: Request) -> Iterator[Advice]:
    """Yield offloading, with more host memory or with ZeRO-3 where it is not enough alone."""
    is_on = request.offload != "none"
    offloaded = request if is_on else replace(request, offload="auto")
    limit_bytes = request.cluster.host_memory_bytes
    if limit_bytes is None and not is_on:  # with the flag, a plan for the GPUs present gets their host's
        limit_bytes = least_host_bytes(detect_devices())
    offload_flags = [] if is_on else ["--offload auto"]
    candidates = [(offloaded, offload_flags)]
    if request.pins.zero not in (None, ZERO_LEVELS[-1]):
        candidates.append((_with_zero(offloaded, ZERO_LEVELS[-1]), ["--zero 3", *offload_flags]))
    for changed, flags in candidates:
        if flags and (fitting := any_that_fits(space, _with_host_limit(changed, limit_bytes))):
            yield Advice(f"up to {format_bytes(fitting.host_bytes)} in host memory", " ".join(flags))
            return
    if limit_bytes is None:
        return
    for changed, flags in candidates:
        if fitting := any_that_fits(space, _with_host_limit(changed, None)):
            more = f"--host-memory {spell_at_least(fitting.host_bytes)}"
            yield Advice("hosts with more memory", " ".join([*flags, more]))
            return


def _with_zero(request: Request, level: int) -> Request:
    return replace(request, pins=replace(request.pins, zero=level))


def _with_host_limit(request: Request, limit_bytes: int | None) -> Request:
    return replace(request, cluster=replace(request.cluster, host_memory_bytes=limit_bytes))


def frozen_weights(traced: TracedWorkload, request: Request, retrace: Retrace) -> Iterator[Advice]:
    """Yield adapters and quantisation. Quantised weights are frozen, so to train they come with adapters."""

    def fits(loading: Loading) -> bool:
        changed = replace(request, loading=loading)
        return _may_hold_weights(traced, changed) and _fits_retraced(changed, retrace)

    loading, lora_flag = request.loading, ""
    if request.workload.mode == "train" and loading.lora is None and not _is_mostly_frozen(traced):
        loading, lora_flag = replace(loading, lora=_LORA_RANK), f"--lora {_LORA_RANK}"
        if fits(loading):
            yield Advice("adapters on frozen weights", lora_flag)
    if traced.encodings or not fits(replace(loading, quantize="nf4")):
        return
    if lora_flag:
        yield Advice("adapters on 4-bit weights (QLoRA)", f"{lora_flag} --quantize nf4")
        return
    if fits(replace(loading, quantize="int8")):
        yield Advice("8-bit weights", "--quantize int8")
    yield Advice("4-bit weights", "--quantize nf4")


def _is_mostly_frozen(traced: TracedWorkload) -> bool:
    """Return whether most elements are frozen, apart from those that their encoding freezes."""
    elements = {name: math.prod(weight.shape) for name, weight in traced.weights.items()}
    frozen = elements.keys() - traced.trainable - traced.encodings.keys()
    return sum(elements[name] for name in frozen) > _MOST_FROZEN_FRACTION * sum(elements.values())


def _may_hold_weights(traced: TracedWorkload, request: Request) -> bool:
    """Return whether the GPUs together could hold the weights alone. This spares a trace where they can't."""
    if request.offload != "none":
        return True
    quantises = request.loading.quantize is not None
    weight_bytes = sum(
        least_bytes(x, quantises or name in traced.encodings) for name, x in traced.weights.items()
    )
    return weight_bytes <= sum(request.cluster.limits_bytes)


def _fits_retraced(request: Request, retrace: Retrace) -> bool:
    try:
        space = SearchSpace(retrace(request), request)
    except FxshardError:  # a package is missing, or the model has no weights that the option applies to
        return False
    # Each size of tensor group has to be lowered anew, which is slow, so those of one rank come first.
    without_groups = replace(request, pins=replace(request.pins, tp=request.pins.tp or 1))
    return any(any_that_fits(space, tried) is not None for tried in (without_groups, request))
