"""From a traced model and a request to a Plan."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fxshard.core.errors import FxshardError
from fxshard.core.graph import info, results, value
from fxshard.core.module_paths import largest_modules
from fxshard.core.plan import Crossing, Generation, Memory, ModelInfo, Placement, Plan, Rank, Stage
from fxshard.core.request import Request
from fxshard.core.sizes import concrete
from fxshard.frontend.workload import TracedWorkload
from fxshard.search import advice, fitting
from fxshard.search.alternatives import alternatives
from fxshard.search.findings import findings
from fxshard.search.layouts import search
from fxshard.search.pricing import Priced, Pricer


def make_plan(
    model: ModelInfo,
    subject: TracedWorkload,
    request: Request,
    retrace: Callable[[Request], TracedWorkload],
    limit: int | None,
) -> Plan:
    """`retrace` gives the model in another dtype; `limit` is the longest context that it takes."""

    def pricer_of(traced: TracedWorkload) -> Pricer:
        return Pricer(traced, request.cluster.gpu, request.workload.mode == "generate")

    if not results(subject.trace.graph):
        raise FxshardError(
            f"{model.name} computes no tensor from these inputs, so there is nothing to split."
        )
    pricer = pricer_of(subject)
    outcome = search(pricer, request)
    best, setting = outcome.best, outcome.best.setting
    generates = request.workload.mode == "generate"
    return Plan(
        model=model,
        request=request,
        tp=setting.tp,
        pp=setting.pp,
        dp=setting.dp,
        microbatches=setting.microbatches,
        zero=setting.zero,
        recomputed=tuple(map(int, np.flatnonzero(best.recomputed))),
        step_seconds=best.step_s,
        ranks=_ranks(best),
        stages=_stages(pricer, best),
        weights=_placements(subject, best),
        findings=(*findings(pricer, best), *(advice.fewer_gpus(pricer, best) if best.fits else ())),
        alternatives=alternatives(pricer, outcome),
        advice=() if best.fits else advice.advise(pricer, best, lambda changed: pricer_of(retrace(changed))),
        generation=_generation(pricer, best, limit) if generates else None,
    )


def _ranks(best: Priced) -> tuple[Rank, ...]:
    memory = [
        [
            Memory(**{name: int(nbytes[t]) for name, nbytes in stage.memory.items()})
            for t in range(best.setting.tp)
        ]
        for stage in best.stages
    ]
    limits = best.setting.request.cluster.limits_bytes
    return tuple(
        Rank(rank, stage, limits[rank], int(best.sent[replica, stage, t]), memory[stage][t])
        for rank, (replica, stage, t) in enumerate(np.ndindex(best.sent.shape))
    )


def _placements(subject: TracedWorkload, best: Priced) -> dict[str, Placement]:
    blocks = best.lowered.profile.blocks
    return {
        name: Placement(
            subject.weights[name].shape,
            tuple(bisect_right(best.cuts, k) - 1 for k in anchors),
            tuple(int(blocks[k]) if len(blocks) else 0 for k in anchors),
            *best.lowered.shares.weights.get(name, ()),
        )
        for name, anchors in best.lowered.uses.items()
    }


def _modules(best: Priced) -> list[tuple[str, ...]]:
    """For each stage, the largest modules whose weights it alone reads."""
    paths = [info(anchor).module or str(anchor.target) for anchor in best.lowered.profile.gaps.reads]
    return largest_modules([paths[first:end] for first, end in pairwise((*best.cuts, len(paths)))])


def _stages(pricer: Pricer, best: Priced) -> tuple[Stage, ...]:
    profile, loads, sizes = best.lowered.profile, pricer.loads(best.setting), pricer.sizes(best.setting)
    nodes, position = profile.gaps.nodes, np.arange(len(profile.root))
    ends = [*(profile.gaps.starts[k] for k in best.cuts[1:]), len(nodes)]
    stages = []
    for costs, modules, blocks, end in zip(
        best.stages, _modules(best), np.split(profile.blocks, best.cuts[1:]), ends
    ):
        crossing = np.flatnonzero(profile.flags["travels"] & (position < end) & (profile.last_use >= end))
        sends = tuple(
            Crossing(
                info(nodes[i]).module, concrete(value(nodes[i]).shape, sizes), int(loads.nbytes[i].sum())
            )
            for i in crossing
        )
        own = np.unique(blocks)
        seconds = float(costs.forward_s.max()), float(costs.backward_s.max())
        stages.append(Stage(modules, *seconds, len(own), int(best.recomputed[own].sum()), sends))
    return tuple(stages)


def _generation(pricer: Pricer, best: Priced, limit: int | None) -> Generation:
    request = best.setting.request
    work = request.workload

    def seconds(tokens: int) -> float:
        setting = replace(best.setting, request=replace(request, workload=replace(work, new_tokens=tokens)))
        return fitting.fit(pricer, setting, best.cuts, 1).step_s

    first_s, tokens = seconds(1), max(work.new_tokens, 2)
    longest = advice.longest_context(pricer, best)
    return Generation(
        first_s, work.batch * (tokens - 1) / (seconds(tokens) - first_s), min(longest, limit or longest)
    )
