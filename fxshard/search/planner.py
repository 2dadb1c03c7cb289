"""From a traced model and a request to a Plan."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from fxshard.core.choices import MAX_TOKENS
from fxshard.core.errors import FxshardError
from fxshard.core.graph import info, results, shape
from fxshard.core.module_paths import largest_modules
from fxshard.core.plan import Crossing, Generation, ModelInfo, Placement, Plan, Rank, Stage, fullest
from fxshard.core.request import Request
from fxshard.core.sizes import concrete
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.estimate import Estimate, idle_memory
from fxshard.cost_model.module_memory import MemoryByModule
from fxshard.cost_model.pipeline_model import PipelineModel
from fxshard.frontend.workload import TracedWorkload
from fxshard.search.branch_and_bound import SearchResult
from fxshard.search.budgets import search_with_chunks
from fxshard.search.explain.advice import advise
from fxshard.search.explain.alternatives import alternatives
from fxshard.search.explain.findings import findings
from fxshard.search.explain.gpu_use import gpu_use
from fxshard.search.explain.memory_table import MemoryTable
from fxshard.search.explain.risks import risks
from fxshard.search.space import SearchSpace


def make_plan(
    model: ModelInfo,
    space: SearchSpace,
    request: Request,
    retrace: Callable[[Request], TracedWorkload],
    limit: int | None,
) -> Plan:
    """Search for the best layout, and return it with its forecast and its reasons.

    `retrace` gives the model in another dtype, for advice. `limit` is the longest context that it takes.
    """
    plan, space, result = _searched(model, space, request, limit)
    return replace(
        plan,
        stages=_with_memory_by_module(plan.stages, space, result.best, plan.ranks),
        alternatives=alternatives(space, result, plan.request.cluster.limits_bytes),
        advice=() if result.best.fits else advise(space, request, result.best, retrace),
    )


def brief_plan(model: ModelInfo, space: SearchSpace, request: Request, limit: int | None) -> Plan:
    """Return the same plan sooner, without its memory by module, the layouts that lost, and advice."""
    return _searched(model, space, request, limit)[0]


def _searched(
    model: ModelInfo, space: SearchSpace, request: Request, limit: int | None
) -> tuple[Plan, SearchSpace, SearchResult]:
    if not results(space.traced.trace.graph):
        raise FxshardError(
            f"{model.name} computes no tensor from these inputs, so there is nothing to split."
        )
    space, budget, result = search_with_chunks(space, request)
    best, config = result.best, result.best.config
    cost_model = space.pipeline_model(config)
    limits_bytes = budget.request.cluster.limits_bytes
    ranks = _ranks(cost_model, best, limits_bytes)
    blocks = _Blocks.of(cost_model, best)
    other_step_s = cost_model.step_seconds_under(best, request.other_executor)
    generation = None
    if request.workload.mode == "generate":
        generation = _generation(cost_model, _with_limits(cost_model, best, limits_bytes), limit)
    plan = Plan(
        model=model,
        request=budget.request,
        tp=config.tp,
        pp=config.pp,
        dp=config.dp,
        cp=config.cp,
        microbatches=config.microbatches,
        zero=config.zero,
        recomputed=blocks.numbers(np.flatnonzero(best.recomputed).tolist()),
        step_seconds=best.step_s,
        ranks=ranks,
        stages=_stages(cost_model, best),
        weights=_placements(space, best, blocks),
        findings=(*risks(space.traced, request, budget, ranks), *findings(space, result, other_step_s)),
        generation=generation,
        other_step_seconds=other_step_s,
        offloaded=blocks.numbers(best.offload.activations),
        offload_seconds=best.offload_s,
        idle_ranks=config.idle_ranks,
        row_shares=config.row_shares,
        schedule=config.schedule.name,
        laps=config.schedule.laps,
        chunked_mlps=space.traced.chunking.mlps,
        sequence_parallel=config.sequence_parallel,
    )
    if best.fits:
        plan = replace(plan, findings=(*plan.findings, *gpu_use(space, request, best, plan)))
    return plan, space, result


def _with_limits(model: PipelineModel, best: Estimate, limits: tuple[int, ...]) -> Estimate:
    """Return the chosen layout under the ranks' own limits, which the search saw less the headroom."""
    request = best.config.request
    request = replace(request, cluster=replace(request.cluster, limits_bytes=limits))
    return model.estimate_as(best, replace(best.config, request=request))


def _ranks(model: PipelineModel, best: Estimate, limits: tuple[int, ...]) -> tuple[Rank, ...]:
    by_replica, sent_by_rank, ranks = model.estimate_by_replica(best), model.sent_bytes(best), []
    for rank, (dp_rank, stage, tp_rank) in best.config.pipeline.coordinates.items():
        costs, sent_bytes = by_replica[dp_rank].stages[stage], int(sent_by_rank[dp_rank, stage, tp_rank])
        offloaded = int(costs.host_bytes[tp_rank]), int(costs.copied_bytes[tp_rank])
        ranks.append(Rank(rank, stage, limits[rank], sent_bytes, costs.memory.of_rank(tp_rank), *offloaded))
    gpu_of = best.config.request.cluster.gpu_of
    ranks += [
        Rank(rank, None, limits[rank], 0, idle_memory(gpu_of(rank), best.output_bytes))
        for rank in best.config.idle_ranks
    ]
    return tuple(sorted(ranks, key=lambda rank: rank.rank))


class _Blocks(NamedTuple):
    """A plan numbers its blocks in running order, whichever stage's cost model they are from."""

    of_read: Array  # the plan's number
    in_model: Array  # by the plan's number, that in the `PipelineModel`

    @staticmethod
    def of(model: PipelineModel, best: Estimate) -> "_Blocks":
        blocks = np.concatenate(model.blocks_by_virtual_stage(best.first_reads))
        if not len(blocks):  # a graph may read no weight at all
            blocks = np.array([0])
        starts_block = np.diff(blocks, prepend=-1) != 0
        return _Blocks(np.cumsum(starts_block) - 1, blocks[starts_block])

    def numbers(self, in_model: Collection[int]) -> tuple[int, ...]:
        return tuple(np.flatnonzero(np.isin(self.in_model, list(in_model))).tolist())


def _placements(space: SearchSpace, best: Estimate, blocks: _Blocks) -> dict[str, Placement]:
    model, block_of_read = space.pipeline_model(best.config), blocks.of_read.tolist()
    kept, placements = model.widest.kept_weights(best.config, best.offload).keepings(), {}
    for name, reads in model.widest.parameters.reads.items():
        virtual_stages = [bisect_right(best.first_reads, read) - 1 for read in reads]
        stages = tuple(each % best.config.pp for each in virtual_stages)
        shape = space.traced.weights[name].shape
        placement = Placement(shape, stages, tuple(block_of_read[read] for read in reads), keeping=kept[name])
        if best.config.schedule.laps > 1:
            placement = replace(placement, laps=tuple(each // best.config.pp for each in virtual_stages))
        holders = [model.kind_of_stage[stage].model for stage in stages]
        if shards := {each.graph.tp: each.shards[name] for each in holders if name in each.shards}:
            dim = shards[max(shards)].dim
            widths = sorted({each.graph.tp for each in holders}, reverse=True)
            ranges = [shards[tp].ranges if tp > 1 else (((0, shape[dim]),),) for tp in widths]
            placement = replace(placement, dim=dim, ranges=ranges[0], other_ranges=tuple(ranges[1:]))
        placements[name] = placement
    return placements


def _stages(model: PipelineModel, best: Estimate) -> tuple[Stage, ...]:
    paths = [info(read).module or str(read.target) for read in model.widest.graph.boundaries.reads]
    modules = largest_modules(
        [paths[first:stop] for first, stop in pairwise((*best.first_reads, len(paths)))]
    )
    stages, config = [], best.config
    for stage, blocks in enumerate(map(np.unique, model.blocks_by_stage(best.first_reads))):
        senders = range(stage, config.virtual_stages - 1, config.pp)
        stages.append(
            Stage(
                modules=tuple(chain.from_iterable(modules[stage :: config.pp])),
                forward_seconds=float(best.stages[stage].forward_s.max()),
                backward_seconds=float(best.stages[stage].backward_s.max()),
                decode_seconds=float(best.stages[stage].decode_s.max()),
                blocks=len(blocks),
                recomputed_blocks=int(best.recomputed[blocks].sum()),
                sends=tuple(chain.from_iterable(_crossings(model, best, each) for each in senders)),
                tp=config.widths[stage],
                passes=tuple(best.virtual_seconds[stage :: config.pp]),
            )
        )
    return tuple(stages)


def _with_memory_by_module(
    stages: tuple[Stage, ...], space: SearchSpace, best: Estimate, ranks: tuple[Rank, ...]
) -> tuple[Stage, ...]:
    """Add to each stage what the memory of its fullest rank is used for."""
    shapes = {name: weight.shape for name, weight in space.traced.weights.items()}
    coordinates, completed = best.config.pipeline.coordinates, list(stages)
    fullest_of = [fullest(rank for rank in ranks if rank.stage == index) for index in range(len(stages))]
    for model, config in space.pipeline_model(best.config).replicas(best.config):
        for kind in model.kinds:
            own = [i for i in kind.stages if coordinates[fullest_of[i].rank].dp_rank in config.like_replicas]
            if not own:
                continue
            memory = MemoryByModule(kind, best.of_replica(config.priced_replica))
            table = MemoryTable(shapes, memory.node_paths)
            for index in own:
                rank = fullest_of[index]
                entries = table.entries(memory.of_rank(index, coordinates[rank.rank].tp_rank, rank.memory))
                completed[index] = replace(stages[index], memory_rank=rank.rank, memory_by_module=entries)
    return tuple(completed)


def _crossings(model: PipelineModel, best: Estimate, stage: int) -> tuple[Crossing, ...]:
    """Return the tensors that a virtual stage sends to the next. Between widths, each element goes once."""
    kind = model.kind_of_stage[stage % best.config.pp]
    sender, config = kind.model, kind.config(best.config)
    if config.width_of(stage) != config.width_of(stage + 1):
        sender, config = model.unsharded(), config.on_one_gpu()
    graph, sizes = sender.graph, sender.sizes(config)
    result_bytes = sender.node_costs(config).result_bytes
    boundary = graph.boundaries.starts[best.first_reads[stage + 1]]
    crosses = graph.flags.crosses_stages & (graph.positions < boundary) & (graph.last_use >= boundary)
    crossings = []
    for position in np.flatnonzero(crosses):
        node = graph.nodes[position]
        crossings.append(
            Crossing(info(node).module, concrete(shape(node), sizes), int(result_bytes[position].sum()))
        )
    return tuple(crossings)


def _generation(model: PipelineModel, best: Estimate, limit: int | None) -> Generation:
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
