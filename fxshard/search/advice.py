"""What else would work. Every suggestion is planned before it is made."""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from fxshard.core.choices import MAX_GPUS, MAX_TOKENS
from fxshard.core.plan import Advice, Finding
from fxshard.core.request import Pins, Request
from fxshard.core.units import format_seconds, spell_bytes, spell_limits
from fxshard.cost_model.stage_costs import OPTIMIZER_STATE
from fxshard.search import fitting, layouts
from fxshard.search.pricing import Priced, Pricer

log = logging.getLogger("fxshard")
_MOST_COUNTS_TRIED = 24


def _with_gpus(request: Request, gpus: int) -> Request:
    limits = request.cluster.limits_bytes
    limits = limits[:gpus] + (min(limits),) * (gpus - len(limits))
    return replace(request, cluster=replace(request.cluster, limits_bytes=limits))


def _with_work(request: Request, **changes: Any) -> Request:
    return replace(request, workload=replace(request.workload, **changes))


def _largest(most: int, fits: Callable[[int], object], least: int = 1) -> int | None:
    """Of the numbers from `least` to `most`, given that all below one that fits do too."""
    if most < least or not fits(least):
        return None
    return least + bisect_left(range(least + 1, most + 1), True, key=lambda n: not fits(n))


def _counts(pricer: Pricer, request: Request) -> Iterator[int]:
    """GPU counts worth trying, from the fewest that could hold the weights and their state."""
    cluster, pins, subject = request.cluster, request.pins, pricer.subject
    room = max(cluster.limits_bytes) - cluster.gpu.overhead_bytes
    copies = 1 + OPTIMIZER_STATE[request.workload.optimizer] if request.workload.mode == "train" else 0
    least = sum(
        w.nbytes({}) * (1 + copies * (name in subject.trainable)) for name, w in subject.weights.items()
    )
    step = math.prod(degree or 1 for degree in (pins.tp, pins.pp, pins.dp))
    if room <= 0 or (pins.tp and pins.pp and pins.dp):
        return
    gpus = max(cluster.gpus + 1, math.ceil(least / room))
    for tried in range(_MOST_COUNTS_TRIED):
        gpus = math.ceil(gpus / step) * step
        if gpus > MAX_GPUS:
            return
        yield gpus
        gpus += 1
        hurried, node = tried >= _MOST_COUNTS_TRIED // 2, cluster.gpus_per_node
        if hurried or gpus > 8 * node:  # whole nodes, ever more of them
            gpus = math.ceil(gpus * (1.25 if hurried else 1) / node) * node


def advise(pricer: Pricer, closest: Priced, retraced: Callable[[Request], Pricer]) -> tuple[Advice, ...]:
    """For a request that nothing fits."""
    log.info("Nothing fits; looking for what would")
    request = closest.setting.request
    work, pins, found = request.workload, request.pins, []

    def fits(changed: Request) -> Priced | None:
        return layouts.any_that_fits(pricer, changed)

    if pins != Pins() and (free := fits(replace(request, pins=Pins()))):
        chosen: dict[str, Any] = vars(free.setting) | {"recompute": "full"}
        names = [name for name, pin in vars(pins).items() if pin is not None and chosen[name] != pin]
        pinned = replace(pins, **{name: chosen[name] for name in names})
        if names and fits(replace(request, pins=pinned)):
            found.append(Advice("another layout", " ".join(f"--{name} {chosen[name]}" for name in names)))
    if gpus := next((n for n in _counts(pricer, request) if fits(_with_gpus(request, n))), None):
        limits = _with_gpus(request, gpus).cluster.limits_bytes
        memory = f" --memory {spell_limits(limits)}" if len(set(limits)) > 1 else ""
        found.append(Advice("the fewest GPUs", f"--gpus {gpus}{memory}"))
    least = (pins.dp or 1) * (pins.microbatches or 1)
    if batch := _largest(work.batch - 1, lambda n: fits(_with_work(request, batch=n)), least):
        found.append(Advice("the largest batch", f"--batch {batch}"))
    if pricer.subject.lengths and (
        seq := _largest(work.seq - 1, lambda n: fits(_with_work(request, seq=n)), 16)
    ):
        found.append(Advice("the longest input", f"--seq {seq}"))
    found += _lighter(pricer, request, retraced)
    unit = 2**30 if closest.peaks.max() > 8 * 2**30 else 2**20
    needed = math.ceil(closest.peaks.max() / unit) * unit
    found.append(Advice("GPUs with more memory", f"--memory {spell_bytes(needed)}"))
    return tuple(found)


def _lighter(pricer: Pricer, request: Request, retraced: Callable[[Request], Pricer]) -> list[Advice]:
    """A smaller optimizer, half precision, or failing those both."""
    work, found = request.workload, []
    lean = (
        _with_work(request, optimizer="adafactor")
        if work.mode == "train" and work.optimizer != "adafactor"
        else None
    )
    if lean and layouts.any_that_fits(pricer, lean):
        found.append(Advice("a smaller optimizer", "--optimizer adafactor"))
    if any(weight.dtype in (torch.float32, torch.float64) for weight in pricer.subject.weights.values()):
        dtype = "bfloat16" if request.cluster.gpu.bf16_flops_per_s else "float16"
        half = retraced(_with_work(request, dtype=dtype))
        if layouts.any_that_fits(half, _with_work(request, dtype=dtype)):
            found.append(Advice("half precision", f"--dtype {dtype}"))
        elif lean and not found and layouts.any_that_fits(half, _with_work(lean, dtype=dtype)):
            found.append(
                Advice("half precision and a smaller optimizer", f"--dtype {dtype} --optimizer adafactor")
            )
    return found


def fewer_gpus(pricer: Pricer, best: Priced) -> list[Finding]:
    """Tries the divisors of the count, whose tensor groups are priced already."""
    request = best.setting.request
    gpus, pins = request.cluster.gpus, request.pins
    free = replace(request, pins=Pins(recompute=pins.recompute))
    for count in (n for n in range(1, gpus) if gpus % n == 0):
        fewer = _with_gpus(free, count)
        options = [each for each in layouts.settings(pricer, fewer) if pricer.has_lowered(each) or count == 1]
        options = [each for each in options if pricer.least_seconds(each) <= best.step_s]
        found = layouts.fastest(pricer, [layouts.bound(pricer, each) for each in options], best.step_s)
        if found and found[0].step_s <= best.step_s * (1 + 1e-9):
            times = f"{format_seconds(found[0].step_s)} a step against {format_seconds(best.step_s)}"
            return [
                Finding(
                    "fewer-gpus", f"Fewer GPUs would be as fast: with --gpus {count} it fits, at {times}."
                )
            ]
    return []


def longest_context(pricer: Pricer, best: Priced) -> int:
    """With this plan's cuts and prompt, for the same batch and beams."""
    request = best.setting.request
    work = request.workload

    def fits(tokens: int) -> bool:
        setting = replace(best.setting, request=_with_work(request, new_tokens=tokens))
        return fitting.fit(pricer, setting, best.cuts, 1).fits

    return work.seq + (_largest(MAX_TOKENS, fits) or 0)
