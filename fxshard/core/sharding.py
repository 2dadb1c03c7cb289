"""How a tensor lies on the ranks of a tensor group."""

import math
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from torch.fx import Node

from fxshard.core.plan import Placement, Ranges
from fxshard.core.ranges import common, count, moved, tiled, without
from fxshard.core.sizes import Size, product, ratio

RankRanges = tuple[Ranges, ...]  # for each rank


class Unsharded(Enum):
    """Every rank has a tensor of the whole shape."""

    REPLICATE = "whole"
    PARTIAL = "partial"  # the value is the ranks' sum
    PARTIAL_GRAD = "copies"  # whole, but each rank has only a share of the gradient
    ROUTED = "routed"  # as COPIES, but a token's row is right only on the rank that has its expert


REPLICATE, PARTIAL, PARTIAL_GRAD, ROUTED = Unsharded


@dataclass(frozen=True)
class Shard:
    """Dimension `dim` is `outer * n * inner`, and each rank holds ranges of the `n`. They may overlap."""

    dim: int
    n: int
    inner: Size
    ranges: RankRanges


Sharding = Unsharded | Shard


@dataclass(frozen=True)
class PerRank:
    """An argument that differs from rank to rank."""

    each: tuple[Any, ...]


LOCAL_SHAPE = PerRank(())  # the shape of the rank's part of the result


def sharding_of(node: Node) -> Sharding:
    return node.meta["layout"]


def work_sharding(node: Node) -> Sharding | None:
    """Return how the ranks share a node's arithmetic, if that is not how they share its result."""
    return node.meta.get("work")


@lru_cache(maxsize=1 << 12)
def make_shard(dim: int, n: int, inner: Size, held: RankRanges) -> Sharding:
    """The coarsest description, which is unique and survives the most reshapes."""
    unit = math.gcd(n, *(edge for ranges in held for span in ranges for edge in span))
    n, held = n // unit, tuple(tuple((a // unit, b // unit) for a, b in ranges) for ranges in held)
    if n == 1 and all(held):
        return PARTIAL_GRAD
    for times in range(max(map(len, held)), 1, -1):
        if n % times == 0:
            first = tuple(common(ranges, ((0, n // times),)) for ranges in held)
            if all(tiled(part, n // times, times) == ranges for part, ranges in zip(first, held)):
                return make_shard(dim, n // times, product((inner, unit)), first)
    return Shard(dim, n, product((inner, unit)), held)


def weight_sharding(placement: Placement) -> Sharding:
    if placement.dim is None:
        return REPLICATE
    return make_shard(placement.dim, placement.shape[placement.dim], 1, placement.ranges)


def outer(split: Shard, size: Size) -> Size:
    return ratio(size, product((split.n, split.inner)))


@lru_cache(maxsize=1 << 12)
def elements(split: Shard, size: int) -> RankRanges:
    """Each rank's ranges of the dimension itself."""
    period = split.n * split.inner
    return tuple(tiled(moved(ranges, split.inner), period, size // period) for ranges in split.ranges)


def local_shape(shape: tuple[Size, ...], where: Sharding, rank: int) -> tuple[Size, ...]:
    if not isinstance(where, Shard):
        return shape
    size = product((ratio(shape[where.dim], where.n), count(where.ranges[rank])))
    return (*shape[: where.dim], size, *shape[where.dim + 1 :])


@lru_cache(maxsize=1 << 12)
def aligned(a: Shard, b: Shard) -> tuple[Shard, Shard] | None:
    """Two cuts of one dimension with the same `n` and `inner`, if they have such a form."""
    scale = sympy.cancel(sympy.sympify(a.inner) / b.inner)
    if not scale.is_Rational:
        return None
    fraction = Fraction(int(scale.p), int(scale.q))
    n = math.lcm(a.n * fraction.numerator, b.n * fraction.denominator)
    inner = ratio(a.inner, fraction.numerator)

    def refined(split: Shard, by: int) -> Shard:
        period = split.n * by
        return Shard(
            split.dim, n, inner, tuple(tiled(moved(r, by), period, n // period) for r in split.ranges)
        )

    return None if inner is None else (refined(a, fraction.numerator), refined(b, fraction.denominator))


@lru_cache(maxsize=1 << 12)
def covers(a: Shard, b: Shard) -> bool:
    """Whether each rank's part under `a` includes its part under `b`."""
    pair = aligned(a, b)
    return pair is not None and not any(without(y, x) for x, y in zip(pair[0].ranges, pair[1].ranges))


@lru_cache(maxsize=1 << 12)
def through_reshape(
    before: tuple[Size, ...], after: tuple[Size, ...], dim: int, n: Size, inner: Size
) -> tuple[int, Size] | None:
    """The dimension that a factor `n` lands in, and its new `inner`. None if it is spread over several."""
    stride = product((inner, *before[dim + 1 :]))
    for landed in range(len(after)):
        within = ratio(stride, product(after[landed + 1 :]))
        if within is not None and after[landed] != 1 and ratio(after[landed], product((n, within))):
            return landed, within
    return None
