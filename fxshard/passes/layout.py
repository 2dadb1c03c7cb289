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

Held = tuple[Ranges, ...]  # for each rank


class Uncut(Enum):
    """Every rank has a tensor of the whole shape."""

    WHOLE = "whole"
    PARTIAL = "partial"  # the value is the ranks' sum
    COPIES = "copies"  # whole, but each rank has only a share of the gradient
    ROUTED = "routed"  # as COPIES, but a token's row is right only on the rank that has its expert


WHOLE, PARTIAL, COPIES, ROUTED = Uncut


@dataclass(frozen=True)
class Cut:
    """Dimension `dim` is `outer * n * inner`, and each rank holds ranges of the `n`. They may overlap."""

    dim: int
    n: int
    inner: Size
    held: Held


Layout = Uncut | Cut


@dataclass(frozen=True)
class PerRank:
    """An argument that differs from rank to rank."""

    each: tuple[Any, ...]


LOCAL_SHAPE = PerRank(())  # the shape of the rank's part of the result


def layout(node: Node) -> Layout:
    return node.meta["layout"]


@lru_cache(maxsize=1 << 12)
def cut(dim: int, n: int, inner: Size, held: Held) -> Layout:
    """The coarsest description, which is unique and survives the most reshapes."""
    unit = math.gcd(n, *(edge for ranges in held for span in ranges for edge in span))
    n, held = n // unit, tuple(tuple((a // unit, b // unit) for a, b in ranges) for ranges in held)
    if n == 1 and all(held):
        return COPIES
    for times in range(max(map(len, held)), 1, -1):
        if n % times == 0:
            first = tuple(common(ranges, ((0, n // times),)) for ranges in held)
            if all(tiled(part, n // times, times) == ranges for part, ranges in zip(first, held)):
                return cut(dim, n // times, product((inner, unit)), first)
    return Cut(dim, n, product((inner, unit)), held)


def weight_layout(placement: Placement) -> Layout:
    if placement.dim is None:
        return WHOLE
    return cut(placement.dim, placement.shape[placement.dim], 1, placement.ranges)


def outer(split: Cut, size: Size) -> Size:
    return ratio(size, product((split.n, split.inner)))


@lru_cache(maxsize=1 << 12)
def elements(split: Cut, size: int) -> Held:
    """Each rank's ranges of the dimension itself."""
    period = split.n * split.inner
    return tuple(tiled(moved(ranges, split.inner), period, size // period) for ranges in split.held)


def local_shape(shape: tuple[Size, ...], where: Layout, rank: int) -> tuple[Size, ...]:
    if not isinstance(where, Cut):
        return shape
    size = product((ratio(shape[where.dim], where.n), count(where.held[rank])))
    return (*shape[: where.dim], size, *shape[where.dim + 1 :])


@lru_cache(maxsize=1 << 12)
def aligned(a: Cut, b: Cut) -> tuple[Cut, Cut] | None:
    """Two cuts of one dimension with the same `n` and `inner`, if they have such a form."""
    scale = sympy.cancel(sympy.sympify(a.inner) / b.inner)
    if not scale.is_Rational:
        return None
    fraction = Fraction(int(scale.p), int(scale.q))
    n = math.lcm(a.n * fraction.numerator, b.n * fraction.denominator)
    inner = ratio(a.inner, fraction.numerator)

    def refined(split: Cut, by: int) -> Cut:
        period = split.n * by
        return Cut(split.dim, n, inner, tuple(tiled(moved(r, by), period, n // period) for r in split.held))

    return None if inner is None else (refined(a, fraction.numerator), refined(b, fraction.denominator))


@lru_cache(maxsize=1 << 12)
def covers(a: Cut, b: Cut) -> bool:
    """Whether each rank's part under `a` includes its part under `b`."""
    pair = aligned(a, b)
    return pair is not None and not any(without(y, x) for x, y in zip(pair[0].held, pair[1].held))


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
