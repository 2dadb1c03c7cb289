"""Solves parallel configurations in the order of their lower bounds, until no bound can beat the best."""

import logging
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fxshard.core.errors import FxshardError
from fxshard.core.request import Request
from fxshard.cost_model.estimate import TIE, Estimate
from fxshard.cost_model.parallel_config import ParallelConfig, is_one_f_one_b
from fxshard.search import stage_partition
from fxshard.search.bounds import LowerBound, lower_bound, may_take
from fxshard.search.configs import (
    Tier,
    allowed_degrees,
    configs_with,
    idle_choices,
    optional_idle_counts,
    spans_nodes,
    tiers,
)
from fxshard.search.floors import Floors
from fxshard.search.frontier import Frontier, Scope, has_room_for_idle_ranks
from fxshard.search.schedules import fuller_families, fuller_schedules
from fxshard.search.space import SearchSpace, tensor_groups

log = logging.getLogger("fxshard")

_MAX_NODES_PER_TENSOR_GROUP = 2  # unless the pins ask for more
_MOST_GPUS_FOR_ANY_WIDTHS = 16  # under `comm`, for the schedules other than 1F1B


@dataclass(frozen=True)
class SearchResult:
    """The chosen layout, and what the search learned on the way."""

    best: Estimate
    others: tuple[Estimate, ...]
    bounds: Iterable[
        LowerBound
    ]  # of those that may fit, by rising time; each is worked out when it is reached


def search(space: SearchSpace, request: Request) -> SearchResult:
    """Return the best layout of the first tier in which one fits, or else the closest of all."""
    log.info("Searching layouts")
    scopes = [_scope(request, tier) for tier in tiers(request)]
    for tried, scope in enumerate(scopes, 1):
        if result := _best_that_fits(space, scope) or _best_that_fits(space, _across_nodes(space, scope)):
            result = _with_idle_gpus(space, scopes[:tried], result) or result
            return _with_fuller_schedule(space, scope, result)
    if result := _with_idle_gpus(space, scopes):
        return result
    closest = [result for scope in scopes if (result := _closest(space, scope))]
    if not closest:
        raise _why_impossible(space, request)
    return min(closest, key=lambda result: (not result.best.fits, result.best.utilisation))


def fastest(
    space: SearchSpace,
    request: Request,
    *,
    equal_widths: bool = False,
    groups_of: ParallelConfig | None = None,
    max_seconds: float = math.inf,
) -> Estimate | None:
    """Return the fastest layout of the first tier that has one within `max_seconds`, whatever the objective.

    With `groups_of`, a stage has one GPU or a tensor group like one of those, so that no other is lowered.
    """
    allowed = set(tensor_groups(groups_of)) if groups_of else None

    def accepts(config: ParallelConfig) -> bool:
        if equal_widths and not config.has_equal_widths:
            return False
        if groups_of and config.cp not in (1, groups_of.cp):
            return False
        return allowed is None or all(
            len(group.capacities) == 1 or group in allowed for group in tensor_groups(config)
        )

    for tier in tiers(request):
        fuller = request.objective == "time"
        scope = Scope(request, tier, _every_idle_count(request), accepts=accepts, fuller=fuller)
        if solved := _least_time(space, Frontier(space, scope), max_seconds):
            return solved[0]
    return None


def fastest_like(space: SearchSpace, config: ParallelConfig) -> Estimate | None:
    """Return the fastest layout that fits, of the configurations that differ only in their microbatches."""
    tier = Tier((config.zero,), config.offloads_to_fit)
    bounds = [lower_bound(space, each) for each in _of_kind(space, tier, config)]
    solved = _branch_and_bound(
        [bound for bound in bounds if bound.may_fit],
        cost=lambda layout: layout.step_s,
        solve=space.least_time,
    )
    return solved[0] if solved else None


def any_that_fits(space: SearchSpace, request: Request) -> Estimate | None:
    """Return some layout that fits. It tries only the likeliest configurations, plain ones first."""
    floors = Floors(space, request)
    for idle in _roomy_idle_counts(request):
        for tier in tiers(request):
            by_rarity: dict[tuple[int, ...], list[ParallelConfig]] = {}
            for config in _leanest(Scope(request, tier, (idle,)).configs(space)):
                if request.pins.tp or (floors.utilisation(config) <= 1 and floors.may_take(config, math.inf)):
                    by_rarity.setdefault(_rarity(config), []).append(config)
            for _, configs in sorted(by_rarity.items()):
                if estimate := _first_that_fits(space, configs):
                    return estimate
    return None


def may_be_within(space: SearchSpace, request: Request, max_seconds: float) -> bool:
    """Return whether the floors allow a layout on all GPUs that fits, and takes at most `max_seconds`."""
    floors, fuller = Floors(space, request), fuller_schedules(space, request)
    return any(
        floors.utilisation(family.leanest) <= 1
        and any(
            floors.may_take(each.leanest, max_seconds, any_microbatches=True)
            for each in (family, *fuller_families(family, fuller))
        )
        for tier in tiers(request)
        for family in Scope(request, tier, (0,)).families(space, idle=0)
    )


def _rarity(config: ParallelConfig) -> tuple[int, ...]:
    experts = config.whole_experts, config.expert_parallel
    return (
        not config.has_equal_widths,
        config.cp > 1,
        config.divides_weights,
        *experts,
        config.sequence_parallel,
    )


def _first_that_fits(space: SearchSpace, configs: Iterable[ParallelConfig]) -> Estimate | None:
    for bound in sorted(
        (lower_bound(space, config) for config in configs), key=lambda bound: bound.utilisation
    ):
        if (
            bound.may_fit
            and has_room_for_idle_ranks(space, bound.config)
            and may_take(space, bound.config, math.inf)
            and (estimate := space.least_time(bound.config))
        ):
            return estimate
    return None


def configs_of(space: SearchSpace, request: Request, tier: Tier | None = None) -> Iterator[ParallelConfig]:
    """Yield the configurations of a tier, by default of the first."""
    return Scope(request, tier or tiers(request)[0], _every_idle_count(request)).configs(space)


def _every_idle_count(request: Request) -> tuple[int, ...]:
    return request.pins.idle or 0, *optional_idle_counts(request)


def _roomy_idle_counts(request: Request) -> list[int]:
    """Return those that may help to fit: they leave whole nodes or a power of two, or drop small GPUs."""
    cluster = request.cluster
    leaving_even = cluster.gpus % min(cluster.gpus_per_node, 2 ** (cluster.gpus.bit_length() - 1))
    small = sum(limit < max(cluster.limits_bytes) for limit in cluster.limits_bytes)
    optional = (idle for idle in optional_idle_counts(request) if idle == leaving_even or idle <= small)
    return [request.pins.idle or 0, *optional]


def _scope(request: Request, tier: Tier) -> Scope:
    """Return what competes on equal terms. Under `comm`, idle GPUs and other schedules must be faster."""
    idle_counts, is_for_time = _every_idle_count(request), request.objective == "time"
    return Scope(request, tier, idle_counts if is_for_time else idle_counts[:1], fuller=is_for_time)


def _across_nodes(space: SearchSpace, scope: Scope) -> Scope:
    """Return the configurations whose tensor groups span nodes, which are used only to make a model fit."""
    scope = replace(scope, idle_counts=scope.idle_counts[:1])
    searched = {config.degrees for config in scope.configs(space)}
    scope = replace(scope, across_nodes=True)
    narrowest = min(
        (config.tp for config in scope.configs(space) if config.degrees not in searched), default=0
    )
    max_tp = max(_MAX_NODES_PER_TENSOR_GROUP * scope.request.cluster.gpus_per_node, narrowest)
    return replace(scope, accepts=lambda config: config.degrees not in searched and config.tp <= max_tp)


def _best_that_fits(
    space: SearchSpace, scope: Scope, max_seconds: float = math.inf, reached: Estimate | None = None
) -> SearchResult | None:
    """`reached` is some layout of the scope within `max_seconds`, which spares the search the slower ones."""
    objective, frontier = scope.request.objective, Frontier(space, scope)
    # Layouts that offload as little as fits are all about equally full, so time decides among them.
    if objective == "memory" and not scope.tier.offloads_to_fit:
        solved = _least_memory(space, scope, max_utilisation=1)
    else:
        solved = _least_time(space, frontier, max_seconds, reached, _decisive_seconds(scope, max_seconds))
    if solved and objective == "comm":
        solved = _least_traffic(space, frontier, solved[0], max_seconds) + solved
    return SearchResult(solved[0], tuple(solved[1:]), frontier) if solved else None


def _decisive_seconds(scope: Scope, max_seconds: float) -> float:
    """Under `comm` the fastest layout only sets the deadline, which stays `max_seconds` if it is slower."""
    return max_seconds / (1 + scope.request.slack) if scope.request.objective == "comm" else math.inf


def _with_idle_gpus(
    space: SearchSpace, scopes: Sequence[Scope], without: SearchResult | None = None
) -> SearchResult | None:
    """Return under `comm` the best layout with idle GPUs, if it is faster by more than the slack."""
    request = scopes[0].request
    if request.objective != "comm":
        return None
    max_seconds = without.best.step_s / (1 + request.slack) / TIE**2 if without else math.inf
    for scope in scopes:
        with_idle = replace(scope, idle_counts=tuple(optional_idle_counts(request)))
        if result := _best_that_fits(space, with_idle, max_seconds):
            return replace(result, others=(without.best, *result.others)) if without else result
    return None


def _with_fuller_schedule(space: SearchSpace, scope: Scope, plain: SearchResult) -> SearchResult:
    """Return under `comm` the best layout under another schedule, if it is faster by more than the slack.

    A large cluster tries unequal widths only with the plain layout's tensor groups, as lowering is slow.
    """
    request, config = scope.request, plain.best.config
    if request.objective != "comm" or not fuller_schedules(space, request):
        return plain
    groups, is_small = set(tensor_groups(config)), request.cluster.gpus <= _MOST_GPUS_FOR_ANY_WIDTHS
    fuller = replace(
        scope,
        across_nodes=spans_nodes(request.cluster, config.degrees),
        accepts=lambda each: is_small or each.has_equal_widths or groups.issuperset(tensor_groups(each)),
        plain=False,
        fuller=True,
    )
    max_seconds = plain.best.step_s / (1 + request.slack) / TIE**2
    # The degrees that are the fastest under 1F1B are likely to be so again.
    degrees = min((plain.best, *plain.others), key=lambda layout: layout.step_s).config.degrees
    likely = replace(fuller, accepts=lambda each: each.degrees == degrees and fuller.accepts(each))
    reached = _least_time(
        space, Frontier(space, likely), max_seconds, None, _decisive_seconds(scope, max_seconds)
    )
    result = _best_that_fits(space, fuller, max_seconds, reached[0] if reached else None)
    result = _with_idle_gpus(space, [fuller], result or plain) or result
    return SearchResult(result.best, (plain.best, *plain.others), plain.bounds) if result else plain


def _closest(space: SearchSpace, scope: Scope) -> SearchResult | None:
    """Return the least full layout of equal widths on all GPUs, where the search found none that fits."""
    is_pinned = bool(scope.request.pins.widths)
    plain = replace(
        scope, idle_counts=scope.idle_counts[:1], accepts=lambda config: is_pinned or config.has_equal_widths
    )
    solved = _least_memory(space, plain) or _least_memory(space, _across_nodes(space, scope))
    return SearchResult(solved[0], tuple(solved[1:]), ()) if solved else None


def _leanest(configs: Iterable[ParallelConfig]) -> list[ParallelConfig]:
    """Return the last configuration of each kind. Smaller microbatches and ZeRO-1 never need more memory.

    The higher levels may, for their buffers, and so may chunks, each of which has all of a replica's rows.
    """
    configs = sorted(configs, key=lambda config: config.chunks == 1)
    return list({_kind(config): config for config in configs}.values())


def _kind(config: ParallelConfig) -> Hashable:
    experts = config.whole_experts, config.expert_parallel
    return (
        config.degrees,
        config.capacities,
        config.row_shares,
        max(config.zero, 1),
        experts,
        config.sequence_parallel,
        config.schedule,
    )


def _least_full(configs: Sequence[ParallelConfig]) -> list[ParallelConfig]:
    """Return the leanest, and where joining the microbatches' outputs takes memory, those with only one."""
    joining = (each for each in configs if each.microbatches == 1 and not is_one_f_one_b(each.workload))
    is_kept = set(map(id, _leanest(configs) + _leanest(joining)))
    return [config for config in configs if id(config) in is_kept]


def _kind_may_fit(space: SearchSpace, scope: Scope, config: ParallelConfig) -> bool:
    """Return whether a layout fits for any configuration of the same kind."""
    return any(map(space.least_time, _least_full(_of_kind(space, scope.tier, config))))


def _of_kind(space: SearchSpace, tier: Tier, config: ParallelConfig) -> list[ParallelConfig]:
    request = config.request
    of_degrees = configs_with(request, space.traits(request), tier, config.degrees)
    if request.pins.schedule is None and not config.schedule.is_plain:
        of_degrees = (replace(each, schedule=config.schedule) for each in of_degrees)
    return [each for each in of_degrees if _kind(each) == _kind(config)]


def _least_time(
    space: SearchSpace,
    frontier: Frontier,
    max_seconds: float,
    reached: Estimate | None = None,
    decisive_s: float = math.inf,
) -> list[Estimate]:
    """Return the layouts that were solved and fit, the fastest first.

    Once one is within `max_seconds`, as `reached` is, only those within `decisive_s` are looked for.
    """
    solved = [reached] if reached else []
    too_full: set[Hashable] = set()  # until a layout fits, no time rules a configuration out

    def to_beat_s() -> float:
        return min(solved[-1].step_s, decisive_s) if solved else max_seconds

    for bound in frontier.within(to_beat_s):
        if _kind(bound.config) in too_full:
            continue
        if estimate := space.least_time(bound.config, to_beat_s()):
            solved.append(estimate)
        elif to_beat_s() == math.inf and not _kind_may_fit(space, frontier.scope, bound.config):
            too_full.add(_kind(bound.config))
    tied_s = solved[-1].step_s * TIE if solved else 0.0
    return sorted(
        solved, key=lambda estimate: (max(estimate.step_s, tied_s), _oddness(estimate), estimate.step_s)
    )


def _oddness(estimate: Estimate) -> tuple[int, ...]:
    """Of layouts that are equally good, one that uses all GPUs in equal stages is the easiest to follow."""
    config = estimate.config
    return (
        len(config.idle_ranks),
        not config.has_equal_widths,
        bool(config.capacities),
        bool(config.row_shares),
        config.expert_parallel,
        config.cp,
        config.sequence_parallel,
        not config.schedule.is_plain,
        config.schedule.laps,
    )


def _least_traffic(
    space: SearchSpace, frontier: Frontier, fastest: Estimate, max_seconds: float
) -> list[Estimate]:
    """Return layouts within the request's slack of the fastest, those that send the fewest bytes first."""
    allowed = min(1 + fastest.config.request.slack, max_seconds / fastest.step_s)
    deadline = stage_partition.Deadline(
        min(allowed * fastest.step_s, max_seconds), allowed * max(fastest.step_s, fastest.nominal_s)
    )

    def solve(config: ParallelConfig, best_bytes: float) -> Estimate | None:
        if config.pp == 1 or config.schedule.laps > 1:  # These have one layout, which may be known by now.
            return space.least_time(config, deadline.simulated_s)
        if not config.schedule.is_plain and space.is_known_late(config, deadline.simulated_s):
            return None
        return stage_partition.least_traffic(space.pipeline_model(config), config, deadline, best_bytes)

    hopeful = frontier.within(lambda: deadline.simulated_s)
    return _branch_and_bound(hopeful, cost=lambda layout: layout.comm_bytes, solve=solve)


def _least_memory(space: SearchSpace, scope: Scope, max_utilisation: float = math.inf) -> list[Estimate]:
    def fullness(layout: LowerBound | Estimate) -> float:
        return max(layout.utilisation, layout.host_utilisation if isinstance(layout, Estimate) else 0)

    solved = _branch_and_bound(
        [lower_bound(space, config) for config in _least_full(list(scope.configs(space)))],
        cost=fullness,
        solve=lambda config, _: stage_partition.least_memory(space.pipeline_model(config), config),
        best_cost=max_utilisation,
    )
    return solved if max_utilisation == math.inf or (solved and solved[0].fits) else []


def _branch_and_bound(
    bounds: Iterable[LowerBound],
    cost: Callable[[LowerBound | Estimate], float],
    solve: Callable[[ParallelConfig, float], Estimate | None],
    best_cost: float = math.inf,
) -> list[Estimate]:
    """Return all that were solved, the cheapest first, and the fastest first among equals."""
    solved: list[Estimate] = []
    for bound in sorted(bounds, key=cost):
        if cost(bound) > best_cost * TIE:
            break
        if estimate := solve(bound.config, best_cost):
            solved.append(estimate)
            best_cost = min(best_cost, cost(estimate))
    return sorted(solved, key=lambda estimate: (max(cost(estimate), best_cost * TIE), estimate.step_s))


def _why_impossible(space: SearchSpace, request: Request) -> FxshardError:
    """Return the error for a request that has no layout at all, not even one that overflows."""
    scope = Scope(request, tiers(request)[0], (request.pins.idle or 0,), across_nodes=True)
    if configs := list(scope.configs(space)):
        shortest = min(configs, key=lambda config: config.virtual_stages)
        model, laps = space.pipeline_model(shortest), shortest.schedule.laps
        max_pp = len(stage_partition.candidate_boundaries(model, shortest.virtual_stages)) // laps
        if laps > 1:
            return FxshardError(
                f"pp={shortest.pp} is too many to interleave: this model has room for at most {max_pp} "
                f"stages of {laps} laps. Lower pp, or drop schedule."
            )
        return FxshardError(
            f"pp={shortest.pp} is too many: this model has room for at most {max_pp} stages. Lower pp."
        )
    if_divisible = space.traits(request)._replace(rows_independent=True)
    idle_ranks = idle_choices(request.cluster, request.pins.idle or 0)[0]
    if space.batch_coupling and allowed_degrees(request, if_divisible, idle_ranks, across_nodes=True):
        return FxshardError(
            f"Replicas can't divide this model's batch, because {space.batch_coupling}. Use dp=1."
        )
    return FxshardError(
        f"The pins leave more replicas than the batch has rows ({request.workload.batch}). Raise batch."
    )
