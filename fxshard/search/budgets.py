"""The memory budgets that a request is searched under, from the safest to the leanest.

What only makes a plan safer gives way, one thing after another, until a layout fits:

1. The headroom.
2. Master weights that were not asked for. Without them there may be room for the headroom again.
3. What may not be needed after all: memory that is in use now but may be freed, and NCCL's buffers for all
   but one of a rank's communicators, whose size is an estimate.
"""

from dataclasses import dataclass, replace

import torch

from fxshard.core.cluster import Gpu
from fxshard.core.request import Request
from fxshard.cost_model.parameter_bytes import HALF_PRECISION
from fxshard.frontend.workload import TracedWorkload
from fxshard.search.branch_and_bound import SearchResult, any_that_fits, search
from fxshard.search.space import SearchSpace


@dataclass(frozen=True)
class Budget:
    """A request with its master weights and its limits settled, and the margins that are kept for it."""

    request: Request
    keeps_headroom: bool = True
    counts_all_communicators: bool = True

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


def search_safest(space: SearchSpace, request: Request) -> tuple[Budget, SearchResult]:
    """Return the safest budget under which a layout fits, or else the leanest, with the search's result."""
    *safer, leanest = budgets(space.traced, request)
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
