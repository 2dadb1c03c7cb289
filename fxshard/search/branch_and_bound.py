"""Solves parallel configurations in the order of their lower bounds, until no bound can beat the best."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from fxshard.core.errors import FxshardError
from fxshard.core.request import Request
from fxshard.cost_model.estimate import TIE, Estimate
from fxshard.cost_model.parallel_config import ParallelConfig, is_one_f_one_b
from fxshard.search import stage_partition
from fxshard.search.bounds import LowerBound, lower_bound
from fxshard.search.configs import Tier, allowed_degrees, parallel_configs, tiers
from fxshard.search.space import SearchSpace

log = logging.getLogger("fxshard")

_MAX_NODES_PER_TENSOR_GROUP = 2  # unless the pins ask for more


@dataclass(frozen=True)
class SearchResult:
    """The chosen layout, and what the search learned on the way."""

    best: Estimate
    others: tuple[Estimate, ...]
    bounds: tuple[LowerBound, ...]


def search(space: SearchSpace, request: Request) -> SearchResult:
    """Return the best layout of the first tier in which one fits, or else the closest of all."""
    results = []
    for tier in tiers(request):
        if result := _search_tier(space, request, tier):
            if result.best.fits:
                return result
            results.append(result)
    if not results:
        raise _why_impossible(space, request)
    return min(results, key=lambda result: result.best.utilisation)


def _search_tier(space: SearchSpace, request: Request, tier: Tier) -> SearchResult | None:
    """Return the best layout, or the closest if none fits. Tensor groups span nodes only to make it fit."""
    preferred = list(configs_of(space, request, tier))
    result = _search_among(space, request, preferred)
    if result and result.best.fits:
        return result
    searched = {config.degrees for config in preferred}
    wide = [config for config in configs_of(space, request, tier, True) if config.degrees not in searched]
    narrowest = min((config.tp for config in wide), default=0)
    max_tp = max(_MAX_NODES_PER_TENSOR_GROUP * request.cluster.gpus_per_node, narrowest)
    across_nodes = _search_among(space, request, [config for config in wide if config.tp <= max_tp])
    return across_nodes if across_nodes and (result is None or across_nodes.best.fits) else result


def any_that_fits(space: SearchSpace, request: Request) -> Estimate | None:
    """Return some layout that fits. It tries only the leanest configurations, plain ones first."""
    for tier in tiers(request):
        leanest = _leanest(configs_of(space, request, tier))
        for divides in (False, True):
            bounds = [lower_bound(space, config) for config in leanest if config.divides_weights == divides]
            for bound in sorted(bounds, key=lambda bound: bound.utilisation):
                if bound.may_fit and (
                    estimate := stage_partition.least_time(space.pipeline_model(bound.config), bound.config)
                ):
                    return estimate
    return None


def configs_of(
    space: SearchSpace, request: Request, tier: Tier | None = None, across_nodes: bool = False
) -> Iterator[ParallelConfig]:
    """Yield the configurations of a tier, by default of the first."""
    return parallel_configs(request, space.batch_coupling is None, tier or tiers(request)[0], across_nodes)


def _leanest(configs: Iterable[ParallelConfig]) -> list[ParallelConfig]:
    """Return the last configuration of each kind. Smaller microbatches and ZeRO-1 never need more memory.

    The higher levels may, for their buffers.
    """
    return list({(config.degrees, max(config.zero, 1)): config for config in configs}.values())


def least_time(
    space: SearchSpace, bounds: Sequence[LowerBound], max_seconds: float = math.inf
) -> list[Estimate]:
    """Return the layouts that were solved and fit, the fastest first."""
    return _branch_and_bound(
        [bound for bound in bounds if bound.may_fit],
        cost=lambda layout: layout.step_s,
        solve=lambda config, best_s: stage_partition.least_time(space.pipeline_model(config), config, best_s),
        best_cost=max_seconds,
    )


def _least_traffic(space: SearchSpace, bounds: Sequence[LowerBound], fastest: Estimate) -> list[Estimate]:
    """Return layouts within the request's slack of the fastest, those that send the fewest bytes first."""
    allowed = 1 + fastest.config.request.slack
    deadline = stage_partition.Deadline(
        allowed * fastest.step_s, allowed * max(fastest.step_s, fastest.nominal_s)
    )

    def solve(config: ParallelConfig, best_bytes: float) -> Estimate | None:
        return stage_partition.least_traffic(space.pipeline_model(config), config, deadline, best_bytes)

    hopeful = [bound for bound in bounds if bound.may_fit and bound.step_s <= deadline.simulated_s * TIE]
    return _branch_and_bound(hopeful, cost=lambda layout: layout.comm_bytes, solve=solve)


def _least_memory(space: SearchSpace, request: Request, bounds: Sequence[LowerBound]) -> list[Estimate]:
    candidates = _leanest(bound.config for bound in bounds)
    if not is_one_f_one_b(request.workload):  # joining the microbatches' outputs takes memory
        candidates += _leanest(bound.config for bound in bounds if bound.config.microbatches == 1)

    def fullness(layout: LowerBound | Estimate) -> float:
        return max(layout.utilisation, layout.host_utilisation if isinstance(layout, Estimate) else 0)

    return _branch_and_bound(
        [bound for bound in bounds if any(bound.config is config for config in candidates)],
        cost=fullness,
        solve=lambda config, _: stage_partition.least_memory(space.pipeline_model(config), config),
    )


def _branch_and_bound(
    bounds: Sequence[LowerBound],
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


def _search_among(
    space: SearchSpace, request: Request, configs: Sequence[ParallelConfig]
) -> SearchResult | None:
    if not configs:
        return None
    bounds = tuple(lower_bound(space, config) for config in configs)
    log.info("Searching layouts (%d)", len(bounds))
    # Layouts that offload as little as fits are all about equally full, so time decides among them.
    is_timed = request.objective != "memory" or configs[0].offloads_to_fit
    solved = least_time(space, bounds) if is_timed else []
    if solved and request.objective == "comm":
        solved = _least_traffic(space, bounds, solved[0]) + solved
    if not solved:
        solved = _least_memory(space, request, bounds)
    return SearchResult(solved[0], tuple(solved[1:]), bounds) if solved else None


def _why_impossible(space: SearchSpace, request: Request) -> FxshardError:
    """Return the error for a request that has no layout at all, not even one that overflows."""
    if configs := list(configs_of(space, request, across_nodes=True)):
        shortest = min(configs, key=lambda config: config.pp)
        max_pp = len(stage_partition.candidate_boundaries(space.pipeline_model(shortest), shortest.pp))
        return FxshardError(
            f"pp={shortest.pp} is too many: this model has room for at most {max_pp} stages. Lower pp."
        )
    if space.batch_coupling and allowed_degrees(request, rows_independent=True, across_nodes=True):
        return FxshardError(
            f"Replicas can't divide this model's batch, because {space.batch_coupling}. Use dp=1."
        )
    return FxshardError(
        f"The pins leave more replicas than the batch has rows ({request.workload.batch}). Raise batch."
    )
