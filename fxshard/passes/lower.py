"""The passes in order, from a trace to each rank's graph. The search and the runtime both use them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol

from fxshard.core.graph import Trace, results
from fxshard.core.plan import Placement
from fxshard.core.request import NO_CHUNKING, Chunking
from fxshard.core.sharding import BatchShard, Sharding
from fxshard.core.sizes import Size
from fxshard.passes.context import ContextDivided, divide_context
from fxshard.passes.deferral import with_deferred_products
from fxshard.passes.dispatch import Dispatched, plan_dispatches
from fxshard.passes.fetching import Fetches, plan_fetches
from fxshard.passes.inspection import Inspector
from fxshard.passes.microbatch import Merge, Microbatched, divide_batch
from fxshard.passes.microbatch.spans import Spans
from fxshard.passes.pipeline import StageGraph, find_sections, split_stages
from fxshard.passes.propagate import propagate_shardings
from fxshard.passes.recompute import outline_regions
from fxshard.passes.sections import Section
from fxshard.passes.to_local import RankGraph, to_local


def lower(
    trace: Trace,
    tp: int,
    stored: Mapping[str, Sharding],
    divides_batch: bool,
    assignment: "StageAssignment | None" = None,
    cp: int = 1,
    undivided: frozenset[Size] = frozenset(),
    sequence_parallel: bool = False,
) -> "Lowered":
    """Lower a trace for tensor groups of `tp` ranks, whose weights and cache entries are `stored` so.

    Context groups of `cp` ranks divide all lengths but the `undivided`.
    An assignment may have narrower stages too, whose weights lie as their placements say.
    All ranks share the passes but the last two, which run for each rank whose graph is asked for.
    """
    inspector = Inspector(tp)
    inspector.after_tracing(trace)

    microbatch = Microbatched(trace, (Merge.SAME,) * len(trace.roles))
    if divides_batch:
        microbatch = divide_batch(trace)
        inspector.after_divide_batch(microbatch)

    context = divide_context(microbatch.trace, cp, undivided) if cp > 1 else None
    if context:
        microbatch = replace(microbatch, trace=context.trace)
        inspector.after_divide_context(context.trace)

    sections = [Section.whole(microbatch.trace, tp, stored)]
    if assignment:
        weights, cache_entries = assignment.weights, assignment.cache_entries
        sections = find_sections(microbatch.trace, assignment.widths, stored, weights, cache_entries)
    sharded = propagate_shardings(microbatch.trace, sections, sequence_parallel)
    inspector.after_propagate_shardings(sharded)

    stages: list[StageGraph] = []
    if assignment:
        stages = split_stages(sharded, sections, assignment.recomputed_blocks, assignment.chunking)
        if assignment.defers_weight_gradients:
            stages = with_deferred_products(sharded, stages, assignment.recomputed_blocks)
        inspector.after_split_stages(sharded, stages)

    @cache
    def supplied(stage: int) -> tuple[Fetches, tuple[Dispatched, ...]]:
        assert assignment is not None
        weights = {name: each.at_width(stages[stage].tp) for name, each in assignment.weights.items()}
        dispatches = plan_dispatches(stages[stage], weights, assignment.replicas)
        dispatched = {read for each in dispatches for read in each.reads}
        return plan_fetches(stages[stage], weights, results(sharded.graph), dispatched), dispatches

    def rank_graph(stage: int, tp_rank: int, outlined: bool = True) -> RankGraph:
        rank_name = f"stage{stage}.tp_rank{tp_rank}"
        assert assignment is not None
        rank = to_local(sharded, stages[stage], tp_rank, *supplied(stage), assignment.offloaded_blocks)
        inspector.after_to_local(rank, stages[stage], rank_name)

        if outlined and stages[stage].regions:
            rank = outline_regions(rank)
            inspector.after_outline_regions(rank, stages[stage], rank_name)
        return rank

    return Lowered(
        sharded, microbatch.merges, tuple(stages), rank_graph, inspector, microbatch.spans, context
    )


@dataclass(frozen=True)
class StageAssignment:
    """Which stages the stored tensors are on. The search has none yet: it prices every boundary at once."""

    widths: tuple[int, ...]  # of each stage; virtual ones count as stages in all passes
    weights: Mapping[str, Placement]
    cache_entries: Mapping[str, int]
    recomputed_blocks: frozenset[int]
    offloaded_blocks: frozenset[int] = frozenset()  # whose saved activations wait on the host
    replicas: int = 1
    chunking: Chunking = NO_CHUNKING
    defers_weight_gradients: bool = False


class _RankGraphs(Protocol):
    """Returns what one rank runs. Unless `outlined`, the regions to recompute are only marked."""

    def __call__(self, stage: int, tp_rank: int, outlined: bool = True) -> RankGraph: ...


@dataclass(frozen=True, eq=False)
class Lowered:
    """What all ranks share, and the way to each rank's own graph."""

    trace: Trace  # what a tensor group runs for one microbatch, with a sharding on every node
    merges: tuple[BatchShard | Merge, ...]  # how the microbatches' results become the batch's
    stages: tuple[StageGraph, ...]
    rank_graph: _RankGraphs
    inspector: Inspector
    spans: Spans | None  # of a tower that the microbatches divide
    context: ContextDivided | None = None  # if a context group divides the positions
