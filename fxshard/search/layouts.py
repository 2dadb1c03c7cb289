"""Searches tp, pp, dp, microbatches and ZeRO, best bound first, until no bound can beat the best found."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from fxshard.core.errors import FxshardError
from fxshard.core.request import Request
from fxshard.cost_model.network import link_among, ring_share
from fxshard.cost_model.stage_costs import Setting, optimizer_bytes, optimizer_seconds
from fxshard.search import fitting
from fxshard.search.pricing import Priced, Pricer, rounds

log = logging.getLogger("fxshard")
_TIE = 1e-9


@dataclass(frozen=True)
class Bound:
    """What no cuts of a setting can beat."""

    setting: Setting
    step_s: float
    sent: float
    fullness: float


@dataclass(frozen=True)
class Outcome:
    best: Priced
    others: tuple[Priced, ...]  # that were priced on the way
    bounds: tuple[Bound, ...]


def _divisors(n: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def degrees(request: Request, divisible: bool, across_nodes: bool) -> list[tuple[int, int, int]]:
    """Each (tp, pp, dp) that the pins allow. A preference gives way where it would leave none."""
    pins, work, cluster = request.pins, request.workload, request.cluster
    found = [
        (tp, pp, cluster.gpus // tp // pp)
        for tp in _divisors(cluster.gpus)
        for pp in _divisors(cluster.gpus // tp)
        if pins.tp in (None, tp) and pins.pp in (None, pp) and pins.dp in (None, cluster.gpus // tp // pp)
    ]
    found = [each for each in found if each[2] * (pins.microbatches or 1) <= work.batch or each[2] == 1]
    found = [each for each in found if divisible or each[2] == 1]
    if work.mode == "generate":
        found = [each for each in found if each[2] == 1] or found
    if work.mode == "train" and work.optimizer == "adafactor":
        found = [each for each in found if each[0] == 1] or found
    inside = [
        each
        for each in found
        if cluster.gpus <= cluster.gpus_per_node or cluster.gpus_per_node % each[0] == 0
    ]
    return found if across_nodes else inside or found


def _microbatch_counts(request: Request, dp: int, divisible: bool) -> list[int]:
    rows = math.ceil(request.workload.batch / dp)
    if not divisible or request.workload.mode == "generate":
        return [1]
    if request.pins.microbatches:
        return [min(request.pins.microbatches, rows)]
    sizes = (
        range(1, rows + 1) if rows <= 16 else {*_divisors(rows), *(2**i for i in range(rows.bit_length()))}
    )
    return sorted({math.ceil(rows / size) for size in sizes})


def settings(pricer: Pricer, request: Request, across_nodes: bool = False) -> Iterator[Setting]:
    divisible = pricer.coupling is None
    for tp, pp, dp in degrees(request, divisible, across_nodes):
        zeros = [0, 1] if request.pins.zero is None else [request.pins.zero]
        for microbatches in _microbatch_counts(request, dp, divisible):
            for zero in zeros if dp > 1 and request.workload.mode == "train" else [0]:
                yield Setting(request, tp, pp, dp, microbatches, zero)


def bound(pricer: Pricer, setting: Setting) -> Bound:
    request, tp, pp, dp, m = setting.request, setting.tp, setting.pp, setting.dp, setting.microbatches
    held, loads, cluster = pricer.lowered(setting).holdings, pricer.loads(setting), request.cluster
    gradients = held.gradient.sum(0)
    synced = gradients * (ring_share(dp) + setting.zero * (dp - 1) / dp)
    whole_s = loads.forward_s[:, 0].sum() + loads.backward_s[:, 0].sum()
    slowest_s = max(whole_s / pp, (loads.forward_s[:, 0] + loads.backward_s[:, 0]).max())
    tail_s = link_among(cluster, dp, tp * pp).seconds(synced.max() / pp, 0) + optimizer_seconds(
        setting, gradients.max() / pp
    )
    step_s = whole_s + (m - 1) * slowest_s + tail_s * (slowest_s == whole_s / pp)
    state = optimizer_bytes(setting, gradients, 0 * gradients)[0]
    resident = held.nbytes.sum(0) + gradients + state + loads.cache.sum(0) + pp * cluster.gpu.overhead_bytes
    fullness = ((resident + loads.owned.max(0)) / setting.limits.sum(0)).max()
    return Bound(setting, step_s, loads.sent.sum() * rounds(setting).sum() + dp * synced.sum(), fullness)


def _best(
    bounds: Sequence[Bound],
    least: Callable[[Bound], float],
    solve: Callable[[Setting, float], Priced | None],
    score: Callable[[Priced], float],
    most: float = math.inf,
) -> list[Priced]:
    """All that were solved, the best first; among equals the fastest."""
    found: list[Priced] = []
    for each in sorted(bounds, key=least):
        if least(each) > most * (1 + _TIE):
            break
        if priced := solve(each.setting, most):
            found.append(priced)
            most = min(most, score(priced))
    return sorted(found, key=lambda priced: (max(score(priced), most * (1 + _TIE)), priced.step_s))


def fastest(pricer: Pricer, bounds: Sequence[Bound], most_seconds: float = math.inf) -> list[Priced]:
    hopeful = [each for each in bounds if each.fullness <= 1]
    solve = partial(fitting.fastest, pricer)
    return _best(hopeful, lambda each: each.step_s, solve, lambda priced: priced.step_s, most_seconds)


def _leanest_settings(bounds: Sequence[Bound]) -> list[Bound]:
    """Smaller microbatches and ZeRO never need more memory, unless the whole batch's outputs are kept."""
    last = {(each.setting.tp, each.setting.pp): each for each in bounds}
    keeps_outputs = any(
        each.setting.request.workload.mode != "train" or each.setting.request.workload.loop == "backward"
        for each in bounds
    )
    whole = {(each.setting.tp, each.setting.pp): each for each in bounds if each.setting.microbatches == 1}
    return [*last.values(), *(each for key, each in whole.items() if keeps_outputs and each is not last[key])]


def emptiest(pricer: Pricer, bounds: Sequence[Bound]) -> list[Priced]:

    def solve(setting: Setting, _: float) -> Priced | None:
        return fitting.emptiest(pricer, setting)

    return _best(_leanest_settings(bounds), lambda each: each.fullness, solve, lambda priced: priced.fullness)


def any_that_fits(pricer: Pricer, request: Request) -> Priced | None:
    every = {(each.tp, each.pp): each for each in settings(pricer, request)}.values()
    for each in sorted((bound(pricer, setting) for setting in every), key=lambda each: each.fullness):
        if each.fullness <= 1 and (priced := fitting.fastest(pricer, each.setting)):
            return priced
    return None


def search(pricer: Pricer, request: Request) -> Outcome:
    """If nothing fits, the best is the closest. Tensor groups span nodes only if that is what fits."""
    outcome = _search(pricer, list(settings(pricer, request)))
    if outcome is None or not outcome.best.fits:
        near = degrees(request, pricer.coupling is None, False)
        wide = [each for each in settings(pricer, request, True) if (each.tp, each.pp, each.dp) not in near]
        widest = max(2 * request.cluster.gpus_per_node, min((each.tp for each in wide), default=0))
        other = _search(pricer, [each for each in wide if each.tp <= widest])
        outcome = other if other and (outcome is None or other.best.fits) else outcome
    if outcome is None:
        raise _impossible(pricer, request)
    return outcome


def _search(pricer: Pricer, options: Sequence[Setting]) -> Outcome | None:
    if not options:
        return None
    request = options[0].request
    bounds = tuple(bound(pricer, setting) for setting in options)
    log.info("Searching layouts (%d)", len(bounds))
    found = fastest(pricer, bounds) if request.objective != "memory" else []
    if found and request.objective == "comm":
        most_seconds = found[0].step_s * (1 + request.slack)
        hopeful = [each for each in bounds if each.step_s <= most_seconds and each.fullness <= 1]

        def solve(setting: Setting, _: float) -> Priced | None:
            return fitting.quietest(pricer, setting, most_seconds)

        found = _best(hopeful, lambda each: each.sent, solve, lambda priced: priced.sent.sum()) + found
    found = found or emptiest(pricer, bounds)
    return Outcome(found[0], tuple(found[1:]), bounds) if found else None


def _impossible(pricer: Pricer, request: Request) -> FxshardError:
    options = list(settings(pricer, request, True))
    if options:
        fewest = min(options, key=lambda setting: setting.pp)
        most = len(fitting.places(pricer.lowered(fewest), fewest.pp))
        return FxshardError(
            f"pp={fewest.pp} is too many: this model can be cut into at most {most} stages. Lower pp."
        )
    if pricer.coupling and degrees(request, True, True):
        return FxshardError(f"Replicas can't divide this model's batch, because {pricer.coupling}. Use dp=1.")
    return FxshardError(
        f"The pins leave more replicas than the batch has rows ({request.workload.batch}). Raise batch."
    )
