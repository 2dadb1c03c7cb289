"""The memory of a call, such as one of an ordinary loop, under a plan that was made for something else."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from fxshard.core.graph import BATCH, Trace, value
from fxshard.core.plan import Plan
from fxshard.core.request import Chunking, Workload
from fxshard.core.sizes import Sizes
from fxshard.cost_model.graph_arrays import GraphArrays, graph_arrays
from fxshard.cost_model.keeping.fetching import Fetching
from fxshard.cost_model.keeping.reads import weight_reads
from fxshard.cost_model.keeping.weights import KeptWeights
from fxshard.cost_model.like_nodes import like_nodes
from fxshard.cost_model.node_costs import like_costs
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.parameter_bytes import (
    ParameterBytes,
    WeightShard,
    expert_shares,
    parameter_bytes,
    with_own_experts,
)
from fxshard.cost_model.segment_costs import segment_costs
from fxshard.cost_model.stage_memory import stage_memory
from fxshard.frontend.workload import TracedWorkload


def call_peak_bytes(
    plan: Plan,
    trace: Trace,
    stage_starts: Sequence[int | None],
    trainable: Collection[str],
    sizes: Sizes,
    rows: int,
    microbatches: int,
    workload: Workload,
    chunking: Chunking,
) -> dict[int, int]:
    """Return by rank the peak memory of those that work, in a call of the mode and the loop of `workload`.

    `trace` is the call's lowered trace, and `stage_starts` has each virtual stage's first position in it, or
    None for one that runs nothing. `sizes` are those of a replica's largest microbatch, `microbatches` counts
    its own, and `rows` the whole batch's. The weights, gradients and optimizer state are taken from the plan.
    Every stage is priced as wide as the widest, with no shards on the ranks that it lacks.
    """
    request, gpu = replace(plan.request, workload=workload), plan.request.cluster.gpu
    config = ParallelConfig(
        request,
        plan.widths,
        plan.dp,
        microbatches,
        plan.zero,
        idle_ranks=plan.idle_ranks,
        expert_parallel=plan.expert_parallel,
        cp=plan.cp,
    )
    graph = graph_arrays(trace, plan.tp, trainable, (gpu,), chunking)
    like = like_nodes(graph)
    costs = like_costs(like, sizes, config).by_position(graph, like)
    stage_at = {start: stage for stage, start in enumerate(stage_starts) if start is not None}
    recomputed = np.isin(np.arange(graph.block_count), plan.recomputed)
    offloaded = np.isin(np.arange(graph.block_count), plan.offloaded)
    if not plan.keeps_plainly and (fetching := _planned_fetching(plan, config, trace, graph, trainable)):
        costs = fetching.added_to(costs)
    no_parameters, starts = ParameterBytes.empty(plan.tp), np.array(list(stage_at))
    tables = segment_costs(
        graph, costs, no_parameters, starts, recomputed, plan.replicas, offloaded=offloaded
    )
    output_bytes = costs.result_bytes[graph.flags.is_output, 0].sum() * rows / sizes[BATCH]

    call_bytes = np.full((plan.pp, plan.tp), float(gpu.overhead_bytes))
    for segment, virtual_stage in enumerate(stage_at.values()):
        (lap, stage), run = divmod(virtual_stage, plan.pp), tables.of_segment(segment)
        if lap:  # All microbatches are in flight in each lap, but only one pass runs at a time.
            call_bytes[stage] += microbatches * (run.saved_bytes + run.inbound_bytes + run.outbound_bytes)
        else:
            call_bytes[stage] = stage_memory(config, run, stage, output_bytes).peak_bytes
    peak_bytes = {}
    for rank, (_, stage, tp_rank) in plan.pipeline.coordinates.items():
        planned = plan.ranks[rank].memory
        lasting_bytes = planned.weights + planned.gradients + planned.optimizer
        peak_bytes[rank] = int(call_bytes[stage, tp_rank]) + lasting_bytes
    return peak_bytes


def _planned_fetching(
    plan: Plan, config: ParallelConfig, trace: Trace, graph: GraphArrays, trainable: Collection[str]
) -> Fetching | None:
    """Return the fetches of any graph, whose weights are kept as a plan says."""
    weights = {
        str(read.target): value(read) for read in graph.boundaries.reads if read.target in plan.weights
    }
    placed = {name: plan.placement(name, plan.weights[name].stages[0]) for name in weights}
    shards = {
        name: WeightShard(each.dim, each.ranges + ((),) * (plan.tp - len(each.ranges)))
        for name, each in placed.items()
        if each.dim is not None
    }
    encodings = {name: each.keeping.encoding for name, each in placed.items() if each.keeping.encoding}
    traced = TracedWorkload(trace, weights, frozenset(trainable), 0, frozenset(), "", encodings)
    experts = {name: 0 for name, each in placed.items() if each.keeping.expert_parallel}
    shares = expert_shares(traced, shards, experts, plan.tp, plan.replicas)
    parameters = with_own_experts(parameter_bytes(traced, shards, graph), experts, shares)
    kept = KeptWeights.planned(parameters, plan.replicas, [each.keeping for each in placed.values()])
    reads = weight_reads(traced, shards, graph, plan.request.cluster.gpu.kind == "cpu").of_pieces(shares)
    return Fetching.of(config, graph, kept, reads, np.isin(np.arange(graph.block_count), plan.recomputed))
