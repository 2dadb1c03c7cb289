"""Chooses the factors, such as a layer's heads or an MLP's hidden units, that a tensor group shards.

This is a heuristic, and does not consult the cost model. Any choice gives the right numbers. With `tp` ranks,

    worth(factor) = elements * (1 - ceil(size / tp) / size) / (traffic + 1)

is the weight elements that the fullest rank is spared, for each element of activations sent.

1. Take the factors by falling worth, and skip those that conflict with one before (`_compatible`).
2. Keep those that join a column-parallel matrix to a row-parallel one, as in Shoeybi et al. 2019,
   "Megatron-LM", and the large ones, such as a vocabulary, unless they are worth far less than is usual.
3. While too much of the model is still replicated, add more of them.

The thresholds are relative to the median matrix and the median pair, so no architecture is assumed.

Whether ranks get whole experts or a part of each is not chosen here. The search prices both.
"""

import math
import statistics
from collections.abc import Sequence

from fxshard.passes.factor_analysis import FactorAnalysis, ShardableFactor

_MIN_PAIR_SIZE = 1 / 2  # of the median matrix: a smaller pair, such as an adapter, is not worth an all-reduce
_LARGE_SIZE = 1.5  # of the median matrix; a factor is large from here...
_LARGE_FRACTION = 0.04  # ...or from this fraction of all weights
_MIN_WORTH = 1 / 8  # of the median pair's
_MAX_REPLICATED_FRACTION = 0.08  # of all weights; beyond it, step 3 adds factors...
_MIN_ADDED_SIZE = 1 / 4  # ...of at least this much of the median matrix


def choose_factors(analysis: FactorAnalysis, tp: int, whole_experts: bool) -> list[ShardableFactor]:
    elements = {name: math.prod(dim.size for dim in dims) for name, dims in analysis.dims.items()}
    matrices = {name for name, dims in analysis.dims.items() if len(dims) > 1}
    all_elements = sum(elements.values())
    median_matrix = statistics.median_low([elements[name] for name in matrices] or [1])

    rejected = {width if whole_experts else experts for experts, width in ways_to_shard_experts(analysis)}
    factors = [factor for factor in analysis.factors if factor not in rejected]
    candidates = _compatible(sorted(factors, key=lambda factor: -_worth(factor, tp)))

    def is_megatron_pair(factor: ShardableFactor) -> bool:
        joins_matrices = factor.sums and len({use.weight for use in factor.uses} & matrices) > 1
        return joins_matrices and weight_elements(factor) >= _MIN_PAIR_SIZE * median_matrix

    def is_large(factor: ShardableFactor) -> bool:
        return weight_elements(factor) >= min(_LARGE_SIZE * median_matrix, _LARGE_FRACTION * all_elements)

    pair_worths = [_worth(factor, tp) for factor in candidates if is_megatron_pair(factor)]
    min_worth = _MIN_WORTH * statistics.median_low(pair_worths or [0])
    chosen = [
        factor
        for factor in candidates
        if (is_megatron_pair(factor) or is_large(factor)) and _worth(factor, tp) >= min_worth
    ]

    replicated = all_elements - sum(map(weight_elements, chosen))
    for factor in candidates:
        if replicated <= _MAX_REPLICATED_FRACTION * all_elements:
            break
        if factor not in chosen and weight_elements(factor) >= _MIN_ADDED_SIZE * median_matrix:
            chosen.append(factor)
            replicated -= weight_elements(factor)
    return chosen


def weight_elements(factor: ShardableFactor) -> int:
    """Return the elements of all weights that sharding a factor divides."""
    return sum(use.elements for use in factor.uses)


def _worth(factor: ShardableFactor, tp: int) -> float:
    longest_shard = math.ceil(factor.size / tp)
    return weight_elements(factor) * (1 - longest_shard / factor.size) / (factor.traffic + 1)


def _compatible(factors: Sequence[ShardableFactor]) -> list[ShardableFactor]:
    """Keep factors greedily: a weight is sharded along one dim, and each term of that by one factor."""
    sharded_dim: dict[str, int] = {}
    sharded_terms: set[tuple[str, int]] = set()
    kept = []
    for factor in factors:
        terms = {(use.weight, use.term) for use in factor.uses}
        dims = {use.weight: sharded_dim.get(use.weight, use.dim) for use in factor.uses}
        terms_are_free = len(terms) == len(factor.uses) and terms.isdisjoint(sharded_terms)
        if terms_are_free and all(dims[use.weight] == use.dim for use in factor.uses):
            sharded_dim |= dims
            sharded_terms |= terms
            kept.append(factor)
    return kept


def ways_to_shard_experts(analysis: FactorAnalysis) -> list[tuple[ShardableFactor, ShardableFactor]]:
    """Return each factor of experts with a width inside them that sends no more, and so is its rival."""
    factors = analysis.factors
    experts_of = {use.weight: factor for factor in factors if factor.kind == "experts" for use in factor.uses}
    ways = []
    for width in factors:
        experts = next((experts_of[use.weight] for use in width.uses if use.weight in experts_of), None)
        if experts is not None and experts is not width and width.traffic <= experts.traffic:
            ways.append((experts, width))
    return ways
