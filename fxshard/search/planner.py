"""From a traced model and a request to a Plan."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fxshard.core.choices import MAX_TOKENS
from fxshard.core.errors import FxshardError
from fxshard.core.graph import info, results, shape
from fxshard.core.module_paths import largest_modules
from fxshard.core.plan import Advice, Crossing, Generation, ModelInfo, Placement, Plan, Rank, Stage, fullest
from fxshard.core.request import Request
from fxshard.core.sizes import concrete
from fxshard.cost_model.model import CostModel, Estimate
from fxshard.cost_model.module_memory import MemoryByModule
from fxshard.frontend.workload import TracedWorkload
from fxshard.search.budgets import search_safest
from fxshard.search.explain.advice import advise
from fxshard.search.explain.alternatives import alternatives
from fxshard.search.explain.findings import findings
from fxshard.search.explain.memory_table import MemoryTable
from fxshard.search.explain.risks import risks
from fxshard.search.space import SearchSpace


def make_plan(
    model: ModelInfo,
    subject: TracedWorkload,
    request: Request,
    retrace: Callable[[Request], TracedWorkload],
    limit: int | None,
) -> Plan:
    """Search for the best layout, and return it with its forecast and its reasons.

    `retrace` gives the model in another dtype, for advice. `limit` is the longest context that it takes.
    """
    if not results(subject.trace.graph):
        raise FxshardError(
            f"{model.name} computes no tensor from these inputs, so there is nothing to split."
        )
    space = SearchSpace(subject, request)
    budget, result = search_safest(space, request)
    best, config = result.best, result.best.config
    cost_model = space.cost_model(config)
    limits_bytes = budget.request.cluster.limits_bytes
    ranks = _ranks(cost_model, best, limits_bytes)
    other_step_s = cost_model.step_seconds_under(best, request.other_executor)
    generation = None
    if request.workload.mode == "generate":
        generation = _generation(cost_model, _with_limits(cost_model, best, limits_bytes), limit)
    advice: tuple[Advice, ...] = ()
    if not best.fits:
        advice = advise(space, request, best, retrace)
    return Plan(
        model=model,
        request=budget.request,
        tp=config.tp,
        pp=config.pp,
        dp=config.dp,
        microbatches=config.microbatches,
        zero=config.zero,
        recomputed=tuple(map(int, np.flatnonzero(best.recomputed))),
        step_seconds=best.step_s,
        ranks=ranks,
        stages=_with_memory_by_module(_stages(cost_model, best), space, best, ranks),
        weights=_placements(space, best),
        findings=(*risks(space.traced, request, budget, ranks), *findings(space, result, other_step_s)),
        alternatives=alternatives(space, result, limits_bytes),
        advice=advice,
        generation=generation,
        other_step_seconds=other_step_s,
        offloaded=tuple(sorted(best.offload.activations)),
        offload_seconds=best.offload_s,
    )


def _with_limits(model: CostModel, best: Estimate, limits: tuple[int, ...]) -> Estimate:
    """Return the chosen layout under the ranks' own limits, which the search saw less the headroom."""
    request = best.config.request
    request = replace(request, cluster=replace(request.cluster, limits_bytes=limits))
    return model.estimate_as(best, replace(best.config, request=request))


def _ranks(model: CostModel, best: Estimate, limits: tuple[int, ...]) -> tuple[Rank, ...]:
    by_replica, ranks = model.estimate_by_replica(best), []
    for rank, (dp_rank, stage, tp_rank) in best.config.pipeline.coordinates.items():
        costs, sent_bytes = by_replica[dp_rank].stages[stage], int(best.sent_bytes[dp_rank, stage, tp_rank])
        offloaded = int(costs.host_bytes[tp_rank]), int(costs.copied_bytes[tp_rank])
        ranks.append(Rank(rank, stage, limits[rank], sent_bytes, costs.memory.of_rank(tp_rank), *offloaded))
    return tuple(ranks)


def _placements(space: SearchSpace, best: Estimate) -> dict[str, Placement]:
    model, shards = space.cost_model(best.config), space.shards(best.config).weights
    block_of_read = model.graph.block_of_read.tolist() or [0]  # a graph may read no weight at all
    kept = model.kept_weights(best.config, best.offload).keepings()
    return {
        name: Placement(
            space.traced.weights[name].shape,
            tuple(bisect_right(best.first_reads, read) - 1 for read in reads),
            tuple(block_of_read[read] for read in reads),
            *shards.get(name, (None, ())),
            kept[name],
        )
        for name, reads in model.parameters.reads.items()
    }


def _stages(model: CostModel, best: Estimate) -> tuple[Stage, ...]:
    graph = model.graph
    paths = [info(read).module or str(read.target) for read in graph.boundaries.reads]
    reads = [slice(*edges) for edges in pairwise((*best.first_reads, len(paths)))]
    modules = largest_modules([paths[of_stage] for of_stage in reads])
    stops = [*(graph.boundaries.starts[read] for read in best.first_reads[1:]), len(graph.nodes)]
    stages = []
    for stage, costs in enumerate(best.stages):
        blocks = np.unique(graph.block_of_read[reads[stage]])
        stages.append(
            Stage(
                modules=modules[stage],
                forward_seconds=float(costs.forward_s.max()),
                backward_seconds=float(costs.backward_s.max()),
                blocks=len(blocks),
                recomputed_blocks=int(best.recomputed[blocks].sum()),
                sends=_crossings(model, best, stops[stage]),
                tp=best.config.tp,
            )
        )
    return tuple(stages)


def _with_memory_by_module(
    stages: tuple[Stage, ...], space: SearchSpace, best: Estimate, ranks: tuple[Rank, ...]
) -> tuple[Stage, ...]:
    """Add to each stage what the memory of its fullest rank is used for."""
    memory = MemoryByModule(space.cost_model(best.config), best)
    table = MemoryTable(
        {name: weight.shape for name, weight in space.traced.weights.items()}, memory.node_paths
    )
    coordinates, completed = best.config.pipeline.coordinates, []
    for index, stage in enumerate(stages):
        rank = fullest(rank for rank in ranks if rank.stage == index)
        entries = table.entries(memory.of_rank(index, coordinates[rank.rank].tp_rank, rank.memory))
        completed.append(replace(stage, memory_rank=rank.rank, memory_by_module=entries))
    return tuple(completed)


def _crossings(model: CostModel, best: Estimate, boundary: int) -> tuple[Crossing, ...]:
    """Return the tensors that are made before a position, and used at it or later."""
    graph, sizes = model.graph, model.sizes(best.config)
    result_bytes = model.node_costs(best.config).result_bytes
    crosses = graph.flags.crosses_stages & (graph.positions < boundary) & (graph.last_use >= boundary)
    crossings = []
    for position in np.flatnonzero(crosses):
        node = graph.nodes[position]
        crossings.append(
            Crossing(info(node).module, concrete(shape(node), sizes), int(result_bytes[position].sum()))
        )
    return tuple(crossings)


def _generation(model: CostModel, best: Estimate, limit: int | None) -> Generation:
    """Price the chosen layout again for other numbers of new tokens."""
    workload = best.config.workload

    def generating(new_tokens: int) -> Estimate:
        return model.estimate_as(best, best.config.with_new_tokens(new_tokens))

    first_token_s, new_tokens = generating(1).step_s, max(workload.new_tokens, 2)
    tokens_per_s = workload.batch * (new_tokens - 1) / (generating(new_tokens).step_s - first_token_s)
    most_new_tokens = bisect_left(
        range(1, MAX_TOKENS + 1), True, key=lambda count: not generating(count).fits
    )
    longest_context = workload.seq + most_new_tokens
    return Generation(first_token_s, tokens_per_s, min(longest_context, limit or longest_context))
