"""Chooses the fewest blocks to recompute, for given stage boundaries.

Each stage ranks its blocks by the bytes that recomputing them frees for each second that it takes, and
recomputes the shortest prefix of that ranking with which it fits.
"""

from functools import cache

import numpy as np

from fxshard.cost_model.arrays import Array
from fxshard.cost_model.estimate import Estimate
from fxshard.cost_model.graph_arrays import NO_REGION
from fxshard.cost_model.keeping.offload import Offload
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.pipeline_model import PipelineModel, StageKind
from fxshard.search.bisection import least_counts

_WORTH_DIGITS = 1  # of its logarithm, so that blocks within about 10% of each other stay in running order
_EPSILON_S = 1e-12


def extremes(model: PipelineModel, config: ParallelConfig) -> list[Array]:
    """Return masks over the blocks: the least and the most that may be recomputed, or the pinned one."""
    return [np.full(model.block_count, is_recomputed) for is_recomputed in choices(config)]


def choices(config: ParallelConfig) -> list[bool]:
    """Return the values that a mask of recomputed blocks may have."""
    if config.workload.mode != "train" or config.request.pins.recompute == "none":
        return [False]
    return [True] if config.request.pins.recompute == "full" else [False, True]


def recompute_to_fit(
    model: PipelineModel,
    config: ParallelConfig,
    first_reads: tuple[int, ...],
    max_utilisation: float = 1.0,
    offload: Offload | None = None,
) -> Estimate:
    """Price these boundaries with only as much recomputed as it takes to stay within `max_utilisation`.

    If that is out of reach, as 0 always is, return the layout that comes closest.
    """
    masks = extremes(model, config)
    least = model.estimate(config, first_reads, masks[0], offload)
    if len(masks) == 1 or least.utilisation <= max_utilisation:
        return least
    most = model.estimate(config, first_reads, masks[-1], offload)
    target = max(max_utilisation, np.minimum(least.stage_utilisation, most.stage_utilisation).max())
    rankings = _rank_blocks(model, config, first_reads)

    @cache
    def estimate_with(*counts: int) -> Estimate:
        recomputed = masks[0].copy()
        for ranking, count in zip(rankings, counts):
            recomputed[ranking[:count]] = True
        return model.estimate(config, first_reads, recomputed, offload)

    upper = np.where(least.stage_utilisation <= target, 0, [len(ranking) for ranking in rankings])
    fewest = least_counts(
        np.zeros_like(upper), upper, lambda counts: estimate_with(*counts).stage_utilisation <= target
    )
    chosen = estimate_with(*fewest)
    if chosen.utilisation <= target:
        return chosen
    return min((chosen, least, most), key=lambda estimate: estimate.utilisation)


def _rank_blocks(model: PipelineModel, config: ParallelConfig, first_reads: tuple[int, ...]) -> list[Array]:
    """Return each stage's blocks, best first. Its last comes last, as the backward pass needs it at once."""
    worth = np.concatenate([_worth_of_blocks(kind, config) for kind in model.kinds])
    rankings = []
    for blocks in model.blocks_by_stage(first_reads):
        *earlier, last = np.unique(blocks) if len(blocks) else [0]
        rankings.append(np.array([*sorted(earlier, key=lambda block: -worth[block]), last]))
    return rankings


def _worth_of_blocks(kind: StageKind, config: ParallelConfig) -> Array:
    graph, costs = kind.model.graph, kind.model.node_costs(kind.config(config))
    in_region = graph.region != NO_REGION
    item, position = graph.saved.first_of_each_item()

    def by_block(positions: Array, amounts: Array) -> Array:
        return np.bincount(
            graph.block[positions], np.where(in_region[positions], amounts, 0), graph.block_count
        )

    freed_bytes = by_block(position, costs.allocated_bytes[item, 0])
    freed_bytes = freed_bytes + by_block(graph.positions, costs.internal_saved_bytes[:, 0])
    seconds = by_block(graph.positions, costs.times.recompute.device)
    return np.round(np.log1p(freed_bytes / (seconds + _EPSILON_S)), _WORTH_DIGITS)
