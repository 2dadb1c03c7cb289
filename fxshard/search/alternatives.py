"""The layouts that lost, and why: the runners-up, and the same number of layers on every GPU."""

import re
from dataclasses import replace

import numpy as np

from fxshard.core.graph import info
from fxshard.core.plan import Alternative
from fxshard.core.units import format_bytes
from fxshard.cost_model.stage_costs import Setting
from fxshard.search import fitting
from fxshard.search.layouts import Outcome
from fxshard.search.pricing import Priced, Pricer

RUNNERS_UP = 3


def alternatives(pricer: Pricer, outcome: Outcome) -> tuple[Alternative, ...]:
    best = outcome.best

    def key(setting: Setting) -> tuple[int, int]:
        return setting.tp, setting.pp

    rivals: dict[tuple[int, int], Priced | None] = {key(best.setting): None}
    for priced in outcome.others:
        rivals.setdefault(key(priced.setting), priced)
    for each in sorted(outcome.bounds, key=lambda each: each.step_s) if best.fits else ():
        if len(rivals) <= RUNNERS_UP and each.fullness <= 1 and key(each.setting) not in rivals:
            rivals[key(each.setting)] = fitting.fastest(pricer, each.setting)
    found = [_described("runner-up", each, best) for each in rivals.values() if each][:RUNNERS_UP]
    even = _even_split(pricer, best)
    return (*found, *([_described("even-split", even, best)] if even else []))


def _even_split(pricer: Pricer, best: Priced) -> Priced | None:
    """What people do by hand. A layer is an entry of a numbered list of modules; spare GPUs are replicas."""
    request = best.setting.request
    gpus = request.cluster.gpus
    layers = {found[0] for name in pricer.subject.weights if (found := re.match(r"(.*?\.)??\d+(?=\.)", name))}
    pp = max((n for n in range(1, len(layers) + 1) if gpus % n == 0), default=1)
    divisible = pricer.coupling is None and request.workload.mode != "generate"
    if pp == 1 or gpus // pp > (request.workload.batch if divisible else 1):
        return None
    pins = replace(request.pins, recompute=request.pins.recompute or "none")
    setting = Setting(replace(request, pins=pins), 1, pp, gpus // pp, 1, 0)
    firsts: dict[str, int] = {}
    for k, anchor in enumerate(pricer.lowered(setting).profile.gaps.reads):
        if layer := re.match(r"(.*?\.)??\d+(?=\.|$)", info(anchor).module):
            firsts.setdefault(layer[0], k)
    starts = list(firsts.values())
    if len(starts) < pp:
        return None
    return fitting.fit(pricer, setting, (0, *(starts[s * len(starts) // pp] for s in range(1, pp))), 1)


def _described(kind: str, priced: Priced, best: Priced) -> Alternative:
    setting = priced.setting
    return Alternative(
        kind, setting.tp, setting.pp, setting.dp, setting.microbatches, priced.step_s, int(priced.sent.sum()),
        int(priced.peaks.max()), priced.fits, _reason(priced, best),
    )  # fmt: skip


def _times(ratio: float, more: str, much: str) -> str:
    return f"{ratio - 1:.0%} {more}" if ratio < 2 else f"{ratio:.1f}x {much}"


def _reason(priced: Priced, best: Priced) -> str:
    request = best.setting.request
    if not priced.fits:
        excess = np.tile(priced.peaks.ravel(), priced.setting.dp) - request.cluster.limits_bytes
        return f"GPU {excess.argmax()} is {format_bytes(int(excess.max()))} over"
    slower, fuller = priced.step_s / best.step_s, priced.fullness / best.fullness
    louder = priced.sent.sum() / max(best.sent.sum(), 1)
    if request.objective == "memory" and fuller >= 1.005:
        return _times(fuller, "more memory", "the memory")
    if request.objective == "comm" and louder >= 1.005 and slower <= 1 + request.slack:
        return _times(louder, "more traffic", "the traffic") if best.sent.any() else "more traffic"
    if slower >= 1.005:
        return _times(slower, "slower", "the time")
    return "less even stages" if louder < 0.995 and request.objective == "comm" else "no better"
