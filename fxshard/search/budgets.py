"""The memory budgets that a request is searched under, from the safest to the leanest.

What only makes a plan safer gives way, one thing after another, until a layout fits:

1. The headroom.
2. Master weights that were not asked for. Without them there may be room for the headroom again.
3. What may not be needed after all: memory that is in use now but may be freed, and NCCL's buffers for all
   but one of a rank's communicators, whose size is an estimate.

Under the objective `time`, more GPUs must never be slower than fewer. So if a smaller count has to give up
the headroom or NCCL's buffers, its layout competes too. Without the other margins a run would fail.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from fxshard.core.cluster import Gpu
from fxshard.core.request import Request
from fxshard.cost_model.estimate import TIE, Estimate
from fxshard.cost_model.parameter_bytes import HALF_PRECISION
from fxshard.frontend.workload import TracedWorkload
from fxshard.search import chunking
from fxshard.search.branch_and_bound import SearchResult, any_that_fits, fastest, may_be_within, search
from fxshard.search.configs import optional_idle_counts
from fxshard.search.floors import Floors
from fxshard.search.space import SearchSpace


@dataclass(frozen=True)
class Budget:
    """A request with its master weights and its limits settled, and the margins that are kept for it."""

    request: Request
    keeps_headroom: bool = True
    counts_all_communicators: bool = True
    is_for_speed: bool = False  # a safer one has a layout too, but it is slower than that of fewer GPUs

    def on_first(self, gpus: int) -> "Budget":
        return replace(self, request=replace(self.request, cluster=self.request.cluster.with_gpus(gpus)))

    @property
    def searched(self) -> Request:
        """The request as the search gets it, with the headroom taken off its limits."""
        cluster = self.request.cluster
        if self.keeps_headroom:
            usable = (max(int(limit * (1 - self.request.headroom)), 1) for limit in cluster.limits_bytes)
            cluster = replace(cluster, limits_bytes=tuple(usable))
        if not self.counts_all_communicators:
            cluster = cluster.with_each_profile(_with_one_communicator)
        return replace(self.request, cluster=cluster, headroom=0.0)


def _with_one_communicator(gpu: Gpu) -> Gpu:
    return replace(gpu, overhead_bytes=gpu.overhead_bytes + gpu.communicator_bytes, communicator_bytes=0)


def search_with_chunks(space: SearchSpace, request: Request) -> tuple[SearchSpace, Budget, SearchResult]:
    """Return `search_safest` with the space that it is of, in which MLPs run in chunks if that is better."""
    budget, result = search_safest(space, request)
    safest_first = budgets(space.traced, request)
    may_gain = budget != safest_first[0] or chunking.may_gain(request, result.best)
    if not (may_gain and chunking.has_long_mlps(space.traced, request, space.divides_batch)):
        return space, budget, result
    other_budget, other = search_safest(space.with_chunked_mlps, request)
    given_up, other_given_up = (
        0 if x.is_for_speed else safest_first.index(x) for x in (budget, other_budget)
    )
    if result.best.fits and other.best.fits and given_up != other_given_up:
        is_better = other_given_up < given_up
    else:
        is_better = chunking.is_better(request, other.best, result.best)
    return (space.with_chunked_mlps, other_budget, other) if is_better else (space, budget, result)


def search_safest(space: SearchSpace, request: Request) -> tuple[Budget, SearchResult]:
    """Return the budget that a request is planned under, with the search's result."""
    safest_first = budgets(space.traced, request)
    budget, result = _first_that_fits(space, safest_first)
    if request.objective == "time" and result.best.fits:
        remaining = [
            each for each in safest_first[safest_first.index(budget) :] if each.request == budget.request
        ]
        for leaner, on_fewer in _leaner_on_fewer_gpus(space, remaining, result.best.step_s):
            if on_fewer.best.fits and on_fewer.best.step_s * TIE < result.best.step_s:
                budget, result = leaner, on_fewer
    return budget, result


def _leaner_on_fewer_gpus(
    space: SearchSpace, safest_first: Sequence[Budget], max_seconds: float
) -> Iterator[tuple[Budget, SearchResult]]:
    """Yield the layouts of the counts that are too small for the first budget, with the other GPUs idle."""
    request = safest_first[0].request
    floors = Floors(space, request)
    too_slow: list[Request] = []  # whether these fit matters only once a larger count is to be searched
    for idle in reversed(optional_idle_counts(request) if len(safest_first) > 1 else ()):
        gpus = request.cluster.gpus - idle
        if floors.of_count(gpus) >= max_seconds:
            continue
        on_fewer = [budget.on_first(gpus) for budget in safest_first]
        if not may_be_within(space, on_fewer[-1].searched, max_seconds):
            too_slow.append(on_fewer[0].searched)
            continue
        if any_that_fits(space, on_fewer[0].searched):
            return  # this count and all larger ones were searched under the first budget
        leanest = on_fewer[-1].searched
        if not fastest(space, replace(leanest, pins=replace(leanest.pins, idle=0)), max_seconds=max_seconds):
            continue  # what is fast enough with idle GPUs was found at the count that works
        if any(any_that_fits(space, budget.searched) for budget in on_fewer[1:]):
            while too_slow:
                if any_that_fits(space, too_slow.pop()):
                    return
            budget, result = _first_that_fits(space, on_fewer)
            budget = replace(budget, request=request, is_for_speed=True)
            best, *others = (_among_all(budget.searched, each) for each in (result.best, *result.others))
            yield budget, SearchResult(best, tuple(others), ())


def _among_all(request: Request, layout: Estimate) -> Estimate:
    """Return a layout of a request's first GPUs, with the others idle."""
    config = layout.config
    idle_ranks = *config.idle_ranks, *range(config.request.cluster.gpus, request.cluster.gpus)
    return layout.among(replace(config, request=request, idle_ranks=idle_ranks))


def _first_that_fits(space: SearchSpace, safest_first: Sequence[Budget]) -> tuple[Budget, SearchResult]:
    """Return the safest budget under which a layout fits, or else the leanest, with the search's result."""
    *safer, leanest = safest_first
    lean_result = None
    # A search that finds nothing is slow. So a quick look comes first, and what can't fit is searched once.
    if not safer or any_that_fits(space, safer[0].searched) is None:
        lean_result = search(space, leanest.searched)
        if not lean_result.best.fits:
            return leanest, lean_result
    for budget in safer:
        result = search(space, budget.searched)
        if result.best.fits:
            return budget, result
    return leanest, lean_result or search(space, leanest.searched)


def budgets(traced: TracedWorkload, request: Request) -> list[Budget]:
    """Return the budgets to try, the safest first."""
    requests = _with_master_weights_settled(traced, request)
    cluster = request.cluster
    if cluster.whole_bytes:
        whole_devices = replace(cluster, limits_bytes=cluster.whole_bytes, whole_bytes=())
        requests += [replace(settled, cluster=whole_devices) for settled in requests]
    tried = []
    for settled in requests:
        tried.append(Budget(settled))
        if request.headroom:
            tried.append(Budget(settled, keeps_headroom=False))
    if cluster.gpus > 1 and cluster.gpu.communicator_bytes:
        tried.append(replace(tried[-1], counts_all_communicators=False))
    return tried


def trained_dtypes(traced: TracedWorkload, request: Request) -> set[torch.dtype]:
    """Return the dtypes of the weights that the budgeted optimizer updates."""
    if request.workload.mode != "train":
        return set()
    return {traced.weights[name].dtype for name in traced.trainable}


def needs_master_weights(traced: TracedWorkload, request: Request) -> bool:
    """Return whether training gives NaN without them, since AdamW's epsilon and variance round to zero."""
    return request.workload.optimizer == "adamw" and torch.float16 in trained_dtypes(traced, request)


def _with_master_weights_settled(traced: TracedWorkload, request: Request) -> list[Request]:
    """Return the request with each choice of master weights that it allows, the better one first."""
    asked, assumed = request.workload.master_weights, request.assumed
    if asked is None:
        choices = [True, False] if needs_master_weights(traced, request) else [False]
        assumed = (*assumed, "master_weights")
    else:
        choices = [asked and any(weight.dtype in HALF_PRECISION for weight in traced.weights.values())]
    return [
        replace(request, workload=replace(request.workload, master_weights=choice), assumed=assumed)
        for choice in choices
    ]
