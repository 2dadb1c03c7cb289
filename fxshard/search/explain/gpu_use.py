"""Findings that explain how a layout uses GPUs which are not an even count, or not alike.

Read in order they say what does not divide, what was done about it, and what that costs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import mean

from fxshard.core.batch_rows import rows_by_replica
from fxshard.core.plan import Finding, Plan
from fxshard.core.request import Request
from fxshard.core.units import format_bytes, format_widths
from fxshard.core.words import counted, fold_ranks, listed
from fxshard.cost_model.estimate import Estimate
from fxshard.search.branch_and_bound import fastest, search
from fxshard.search.explain.comparison import layout_of, time_beside, without_degrees
from fxshard.search.explain.even_counts import cost_beside_even_count, is_even, what_does_not_divide
from fxshard.search.space import SearchSpace

_NOTABLE_TRAFFIC = 1.25  # of another layout, over the chosen one's


def gpu_use(space: SearchSpace, asked: Request, best: Estimate, plan: Plan) -> Iterator[Finding]:
    """Yield the findings on a plan that fits. Whoever pins equal stages has chosen them, and is told less."""
    is_plain = plan.has_equal_widths and not plan.idle
    other_gpus = plan.gpus // plan.cp if is_plain else plan.gpus  # any count divides the positions
    is_awkward = not (is_plain and asked.pins.has_degrees) and not is_even(space, asked, other_gpus)
    if is_awkward:
        yield what_does_not_divide(space, best)
    if (is_awkward or not plan.has_equal_widths) and (sentences := [*_stages(plan), *_replicas(plan)]):
        yield Finding("uneven-layout", " ".join(sentences))
    if plan.idle:
        yield Finding("idle-gpus", _why_idle(space, best, plan))
    yield from _mixed_gpus(plan)
    if is_awkward:
        yield from cost_beside_even_count(space, asked, best)


def _stages(plan: Plan) -> Iterator[str]:
    """Say how one replica's GPUs share the model."""
    subject = "Each replica has" if plan.replicas > 1 else "The plan has"
    if plan.pp == 1:
        if plan.tp > 1:
            yield f"{subject} one tensor group of {plan.tp}, in which every GPU has a part of each layer."
        return
    weight_bytes = [sum(r.memory.weights for r in plan.ranks if r.stage == stage) for stage in range(plan.pp)]
    shares = [nbytes / max(sum(weight_bytes), 1) for nbytes in weight_bytes]
    if plan.has_equal_widths:
        yield (
            f"{subject} {plan.pp} stages of {counted(plan.tp, 'GPU')}, which hold {_share_range(shares)} of "
            "the weights each."
        )
        return
    by_width = defaultdict(list)
    for width, share in sorted(zip(plan.widths, shares), reverse=True):
        by_width[width].append(share)
    (widest, held), *narrower = ((width, _share_range(each)) for width, each in by_width.items())
    parts = [
        f"a stage of {counted(widest, 'GPU')} holds {held} of the weights",
        *(f"a stage of {width} holds {held}" for width, held in narrower),
    ]
    yield f"{subject} stages of different widths, {format_widths(plan.widths)}: {listed(parts)}."


def _share_range(shares: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))


def _replicas(plan: Plan) -> Iterator[str]:
    if plan.cp > 1:
        yield f"{plan.cp} replicas divide the positions of each row."
    if plan.dp == 1:
        return
    takers = "replicas" if plan.cp == 1 else "such groups"
    batch = plan.request.workload.batch
    replicas_by_rows = sorted(Counter(rows_by_replica(batch, plan.dp, plan.row_shares)).items(), reverse=True)
    if len(replicas_by_rows) == 1:
        yield f"{plan.dp} {takers} take {counted(batch // plan.dp, 'row')} each."
    else:
        spelled = ", ".join(f"{replicas} with {rows}" for rows, replicas in replicas_by_rows)
        yield f"{plan.dp} {takers} divide the {batch:,} rows: {spelled}."


def _why_idle(space: SearchSpace, best: Estimate, plan: Plan) -> str:
    request = best.config.request
    ranks = fold_ranks(plan.idle_ranks)
    idle = f"GPU {ranks} stays idle" if plan.idle == 1 else f"GPUs {ranks} stay idle"
    if request.pins.idle is not None:
        return f"{idle}, as idle={plan.idle} asks."
    if drawbacks := list(_drawbacks_of_idle_gpus(plan)):
        idle += f": {'it is' if plan.idle == 1 else 'they are'} {listed(drawbacks)}"
    on_all = without_degrees(request, idle=0)
    rival = fastest(space, on_all)
    if rival is None:
        within = " with each tensor group inside a node" * (plan.gpus > request.cluster.gpus_per_node)
        return f"{idle}. The search found no layout on all {plan.gpus:,} that fits{within}."
    if request.objective != "time":  # the idle GPUs have won against the objective's own choice
        rival = search(space, on_all).best
    burdens = list(_burdens(rival, best))
    return (
        f"{idle}. The best layout on all {plan.gpus:,} ({layout_of(rival)}) would take "
        f"{time_beside(rival, best)}{': ' * bool(burdens)}{', and '.join(burdens)}."
    )


def _drawbacks_of_idle_gpus(plan: Plan) -> Iterator[str]:
    """Yield what sets every idle GPU apart from all that work."""
    cluster, idle, working = plan.request.cluster, plan.idle_ranks, plan.pipeline.coordinates
    speeds = [cluster.gpu_of(rank).fp16_flops_per_s for rank in range(plan.gpus)]
    if worse := [
        drawback
        for drawback, figures in (("slower", speeds), ("smaller", cluster.limits_bytes))
        if max(figures[rank] for rank in idle) < min(figures[rank] for rank in working)
    ]:
        yield f"{listed(worse)} than the rest"
    working_nodes = {rank // cluster.gpus_per_node for rank in working}
    if working_nodes.isdisjoint(rank // cluster.gpus_per_node for rank in idle):
        yield "across the network, in another node"


def _burdens(rival: Estimate, best: Estimate) -> Iterator[str]:
    """Yield what a slower layout has more of than the chosen one."""
    config = rival.config
    if rival.step_s <= best.step_s:
        return
    if config.pp > best.config.pp:
        if config.workload.mode == "generate":
            yield f"its {config.pp} stages take turns on each token"
        elif config.microbatches == 1:
            yield f"its {config.pp} stages take turns on a single microbatch"
        else:
            yield f"its {config.pp} stages wait while {config.microbatches} microbatches fill the pipeline"
    if rival.comm_bytes > _NOTABLE_TRAFFIC * best.comm_bytes:
        yield f"it sends {format_bytes(rival.comm_bytes)} against {format_bytes(best.comm_bytes)}"


def _mixed_gpus(plan: Plan) -> Iterator[Finding]:
    """Say how much of the work each kind of GPU has."""
    cluster, coordinates = plan.request.cluster, plan.pipeline.coordinates
    by_profile = defaultdict(list)
    for rank in sorted(coordinates, key=lambda rank: -cluster.gpu_of(rank).fp16_flops_per_s):
        by_profile[cluster.gpu_of(rank).name].append(rank)
    if len(by_profile) == 1:
        return
    rows = rows_by_replica(plan.request.workload.batch, plan.dp, plan.row_shares)
    parts = []
    for name, ranks in by_profile.items():
        weight_bytes = mean(plan.ranks[rank].memory.weights for rank in ranks)
        part = f"each {name} has {format_bytes(weight_bytes)} of weights"
        if plan.dp > 1:
            part += (
                f" and {mean(rows[coordinates[rank].dp_rank // plan.cp] for rank in ranks):.3g} of the rows"
            )
        parts.append(part)
    yield Finding("mixed-gpus", f"The GPUs differ, and are priced one by one. On average {'; '.join(parts)}.")
