"""Divides each chosen factor among a tensor group's ranks, and finds the ranges of the weights that follow.

A factor is divided in whole units, by the largest-remainder method: rank `r` gets

    floor(units * capacity[r] / sum(capacity))

and the units that are left go to the largest remainders. Ties go to the rank that has the least so far, so
16 heads on 10 ranks do not make the same six ranks the fullest in every layer.
"""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from fxshard.core.graph import Value
from fxshard.core.ranges import Ranges, common, merged
from fxshard.cost_model.parameter_bytes import WeightShard
from fxshard.passes.factor_analysis import FactorAnalysis, ShardableFactor
from fxshard.passes.factors import Dim, selected
from fxshard.search.factor_choice import choose_factors, weight_elements

_ALIGNMENTS = (64, 8)  # tensor cores want widths in multiples of 8, and are best at multiples of 64
_MIN_UNITS_PER_RANK = 32  # with fewer, an alignment would make the shards too uneven
_MIN_GAIN_FROM_KEY_COPIES = (
    1.15  # key heads are copied only if that shortens the longest shard by this factor
)
_ROUNDING = 1e-9
_REMAINDER_DIGITS = 6  # remainders that agree this far are tied


@dataclass(frozen=True)
class ShardedFactor:
    """A factor, and how much of it each rank gets."""

    factor: ShardableFactor
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class TensorShards:
    """How a tensor group holds the weights. Those that are not named are replicated."""

    weights: dict[str, WeightShard]
    factors: tuple[ShardedFactor, ...]


def choose_shards(
    analysis: FactorAnalysis,
    weights: Mapping[str, Value],
    capacities: Sequence[float],
    evenly: Collection[str] = (),
    whole_experts: bool = False,
) -> TensorShards:
    """Shard the weights over one rank for each of `capacities`, in proportion to them.

    The factors of the weights in `evenly` are divided in the same way whatever the capacities.
    """
    chosen = choose_factors(analysis, len(capacities), whole_experts)
    factors = _divide_factors(analysis, chosen, capacities, evenly)
    shards: dict[str, WeightShard] = {}
    for sharded in factors:
        edges = list(pairwise((0, *accumulate(sharded.sizes))))
        for name, dim in dict.fromkeys((use.weight, use.dim) for use in sharded.factor.uses):
            ranges = tuple(_ranges_of(analysis.dims[name][dim], sharded.factor, *edge) for edge in edges)
            if name in shards:  # another factor shards another term of this dim, as in a fused projection
                ranges = tuple(map(common, ranges, shards[name].ranges))
            shards[name] = WeightShard(dim, ranges)
    return TensorShards(shards | _shards_of_unread_matrices(analysis, weights, capacities), factors)


def apportion(units: int, capacities: Sequence[float], loads: Sequence[float]) -> list[int]:
    """Return each rank's count of units. `loads` is what the ranks have so far, and breaks ties."""
    quotas = [units * capacity / sum(capacities) for capacity in capacities]
    counts = [math.floor(quota + _ROUNDING) for quota in quotas]

    def priority(rank: int) -> tuple[float, float]:
        return round(counts[rank] - quotas[rank], _REMAINDER_DIGITS), loads[rank] / capacities[rank]

    for rank in sorted(range(len(capacities)), key=priority)[: units - sum(counts)]:
        counts[rank] += 1
    return counts


def _divide_factors(
    analysis: FactorAnalysis,
    chosen: Sequence[ShardableFactor],
    capacities: Sequence[float],
    evenly: Collection[str],
) -> tuple[ShardedFactor, ...]:
    """Divide the factors in running order, so that the remainders are spread within every stage."""
    tp = len(capacities)
    running_order = {name: index for index, name in enumerate(analysis.dims)}
    loads = [0.0] * tp
    even = _divide_factors(analysis, chosen, [1.0] * tp, ()) if evenly else ()
    divided: list[ShardedFactor] = []
    for factor in sorted(chosen, key=lambda factor: running_order[factor.uses[0].weight]):
        unit = _unit(factor, tp)
        counts = apportion(math.ceil(factor.size / unit), capacities, loads)
        edges = [min(edge * unit, factor.size) for edge in (0, *accumulate(counts))]
        sizes = tuple(stop - start for start, stop in pairwise(edges))
        if evenly and any(use.weight in evenly for use in factor.uses):
            sizes = even[len(divided)].sizes
        loads = [load + size / factor.size * weight_elements(factor) for load, size in zip(loads, sizes)]
        divided.append(ShardedFactor(factor, sizes))
    return tuple(divided)


def _unit(factor: ShardableFactor, tp: int) -> int:
    """Return the number of a factor's indices that stay together on a rank."""
    if factor.group:  # query heads, of which each group shares a key head
        longest_in_groups = math.ceil(factor.factor.size / tp) * factor.group.size
        longest_in_heads = math.ceil(factor.size / tp)
        return factor.group.size if longest_in_groups <= _MIN_GAIN_FROM_KEY_COPIES * longest_in_heads else 1
    return next((unit for unit in _ALIGNMENTS if factor.size >= _MIN_UNITS_PER_RANK * unit * tp), 1)


def _ranges_of(dim: Dim, factor: ShardableFactor, start: int, stop: int) -> Ranges:
    """Return what a rank holds of a weight's dim, if it has the indices `start:stop` of a factor."""
    if start == stop:  # it still has the dim's other terms
        return merged(selected(dim, {factor.factor: ()}))
    if factor.group is None:
        return merged(selected(dim, {factor.factor: ((start, stop),)}))
    group_size = factor.group.size
    ranges: list[tuple[int, int]] = []
    for key_head in range(start // group_size, math.ceil(stop / group_size)):
        offset = key_head * group_size
        query_heads = max(start - offset, 0), min(stop - offset, group_size)
        ranges += selected(dim, {factor.factor: ((key_head, key_head + 1),), factor.group: (query_heads,)})
    return merged(ranges)


def _shards_of_unread_matrices(
    analysis: FactorAnalysis, weights: Mapping[str, Value], capacities: Sequence[float]
) -> dict[str, WeightShard]:
    """Shard by rows the larger matrices that the workload never reads, since they take memory too."""
    matrices = {name: math.prod(weight.shape) for name, weight in weights.items() if len(weight.shape) > 1}
    median = statistics.median(matrices.values() or [0])
    shards = {}
    for name, elements in matrices.items():
        if name not in analysis.dims and elements >= median:
            sizes = apportion(weights[name].shape[0], capacities, [0.0] * len(capacities))
            shards[name] = WeightShard(0, tuple(merged([edge]) for edge in pairwise((0, *accumulate(sizes)))))
    return shards
