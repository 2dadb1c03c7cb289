"""Chooses the axes that a tensor group cuts, and deals each rank its share of them."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from fxshard.core.plan import Ranges
from fxshard.core.ranges import common, merged
from fxshard.core.sharding import RankRanges
from fxshard.passes.factor_analysis import FactorAnalysis, ShardableFactor
from fxshard.passes.factors import Dim, selected

_MOST_LEFT_WHOLE = 0.08  # of the weights; beyond it, axes that send more for what they save are cut too
_EFFICIENT_WIDTH = 128  # a narrower matrix leaves part of a GPU's tiles empty
_KEY_COPIES_GAIN = 1.15  # key heads are copied only if that shortens the longest share by this factor


@dataclass(frozen=True)
class Deal:
    axis: ShardableFactor
    shares: tuple[int, ...]


@dataclass(frozen=True)
class Shares:
    weights: dict[str, tuple[int, RankRanges]]  # the dimension that is cut, and each rank's ranges of it
    deals: tuple[Deal, ...]


def _elements(axis: ShardableFactor) -> int:
    return sum(use.elements for use in axis.uses)


def _worth(axis: ShardableFactor, ranks: int) -> float:
    """The weights that the fullest rank is spared, for each element sent."""
    longest = math.ceil(axis.size / ranks)
    return _elements(axis) * (1 - longest / axis.size) / (axis.traffic + 1)


def _prefer_experts(axes: Sequence[ShardableFactor], ranks: int) -> set[ShardableFactor]:
    """The axes inside experts that lose to dealing whole experts. Both send the same, so time decides."""
    by_weight = {use.weight: axis for axis in axes if axis.kind == "experts" for use in axis.uses}
    losers = set()
    for axis in axes:
        across = next((by_weight[use.weight] for use in axis.uses if use.weight in by_weight), None)
        if across and across is not axis and axis.traffic <= across.traffic:
            # Routing is uneven: the busiest rank gets about a standard deviation more than its share.
            held = math.ceil(across.size / ranks)
            busiest = held * ranks / across.size * (1 + 0.5 / math.sqrt(held))
            width = math.ceil(axis.size / ranks)
            padded = math.ceil(width / _EFFICIENT_WIDTH) * _EFFICIENT_WIDTH * ranks / axis.size
            losers.add(axis if busiest < padded and across.size >= ranks else across)
    return losers


def choose_axes(found: FactorAnalysis, ranks: int) -> list[ShardableFactor]:
    """Best first, skipping an axis if one of its weights is already cut another way."""
    sizes = {name: math.prod(dim.size for dim in dims) for name, dims in found.dims.items()}
    total = sum(sizes.values())
    typical = statistics.median_low([n for name, n in sizes.items() if len(found.dims[name]) > 1] or [1])
    losers = _prefer_experts(found.axes, ranks)
    ranked = sorted((a for a in found.axes if a not in losers), key=lambda axis: -_worth(axis, ranks))
    dims: dict[str, int] = {}
    taken: set[tuple[str, int]] = set()
    free: list[ShardableFactor] = []
    for axis in ranked:
        uses = {(use.weight, use.term) for use in axis.uses}
        wanted = {use.weight: dims.get(use.weight, use.dim) for use in axis.uses}
        # A weight is cut along one dimension, and each term of that by one axis.
        once = len(uses) == len(axis.uses) and uses.isdisjoint(taken)
        if once and all(wanted[use.weight] == use.dim for use in axis.uses):
            dims |= wanted
            taken |= uses
            free.append(axis)

    def pairs_up(axis: ShardableFactor) -> bool:  # as in Megatron: cut by columns, then by rows
        matrices = {use.weight for use in axis.uses if len(found.dims[use.weight]) > 1}
        return axis.sums and len(matrices) > 1 and _elements(axis) >= typical / 2

    usual = statistics.median_low([_worth(axis, ranks) for axis in free if pairs_up(axis)] or [0])
    large = min(1.5 * typical, 0.04 * total)
    chosen = [
        axis
        for axis in free
        if (pairs_up(axis) or _elements(axis) >= large) and _worth(axis, ranks) >= usual / 8
    ]
    left = total - sum(map(_elements, chosen))
    for axis in free:
        if axis not in chosen and left > _MOST_LEFT_WHOLE * total and _elements(axis) >= typical / 4:
            chosen.append(axis)
            left -= _elements(axis)
    return chosen


def _deal(units: int, room: Sequence[float], load: Sequence[float]) -> list[int]:
    """In proportion to `room`. What is left over goes to the ranks that hold the least so far."""
    exact = [units * each / sum(room) for each in room]
    shares = [math.floor(each + 1e-9) for each in exact]
    order = sorted(range(len(room)), key=lambda r: (round(shares[r] - exact[r], 6), load[r] / room[r]))
    for rank in order[: units - sum(shares)]:
        shares[rank] += 1
    return shares


def _unit(axis: ShardableFactor, ranks: int) -> int:
    if axis.group:
        whole_groups = math.ceil(axis.factor.size / ranks) * axis.group.size
        return axis.group.size if whole_groups <= _KEY_COPIES_GAIN * math.ceil(axis.size / ranks) else 1
    # Tensor cores want widths in multiples of 8, and are best at multiples of 64.
    return next(unit for unit in (64, 8, 1) if unit == 1 or axis.size >= 32 * unit * ranks)


def _boxes(axis: ShardableFactor, start: int, stop: int) -> list[Mapping[Dim, Ranges]]:
    if axis.group is None:
        return [{axis.factor: ((start, stop),)}] if stop > start else []
    size = axis.group.size
    return [
        {axis.factor: ((k, k + 1),), axis.group: ((max(start - k * size, 0), min(stop - k * size, size)),)}
        for k in range(start // size, -(-stop // size) if stop > start else 0)
    ]


def deal_shares(found: FactorAnalysis, room: Sequence[float]) -> Shares:
    ranks = len(room)
    load = [0.0] * ranks
    weights: dict[str, tuple[int, RankRanges]] = {}
    deals = []
    order = {name: i for i, name in enumerate(found.dims)}
    # In running order, so that every stage's remainders are spread.
    for axis in sorted(choose_axes(found, ranks), key=lambda axis: order[axis.uses[0].weight]):
        unit = _unit(axis, ranks)
        edges = [
            min(edge * unit, axis.size) for edge in (0, *accumulate(_deal(-(-axis.size // unit), room, load)))
        ]
        deals.append(Deal(axis, tuple(b - a for a, b in pairwise(edges))))
        load = [each + share / axis.size * _elements(axis) for each, share in zip(load, deals[-1].shares)]
        for name, dim in dict.fromkeys((use.weight, use.dim) for use in axis.uses):
            whole = found.dims[name][dim]
            # With nothing of this axis a rank still has the dimension's other terms.
            held = tuple(
                merged(
                    span for box in _boxes(axis, a, b) or [{axis.factor: ()}] for span in selected(whole, box)
                )
                for a, b in pairwise(edges)
            )
            weights[name] = dim, tuple(map(common, held, weights[name][1])) if name in weights else held
    return Shares(weights, tuple(deals))


def deal_evenly(size: int, room: Sequence[float]) -> RankRanges:
    edges = [0, *accumulate(_deal(size, room, [0] * len(room)))]
    return tuple(merged([span]) for span in pairwise(edges))
