"""How a tensor lies on the ranks along one axis of the mesh.

A sharding also says where the tensor's gradient is. Under `Replicate` and `Partial` every rank has the whole
gradient. Under the others a rank has a summand, and the ranks that have the same element add theirs up.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import sympy
from torch.fx import Node

from fxshard.core.graph import Arg, operands, shape
from fxshard.core.mesh import MeshAxis
from fxshard.core.plan import Placement
from fxshard.core.ranges import Ranges, common, count, moved, owned, tiled, without
from fxshard.core.sizes import Size, part_edges, product, ratio

RankRanges = tuple[Ranges, ...]  # the ranges of each rank along the axis


@dataclass(frozen=True)
class Replicate:
    """Every rank has the whole tensor."""

    axis: MeshAxis

    def __str__(self) -> str:
        return f"Replicate({self.axis})"


@dataclass(frozen=True)
class Partial:
    """Every rank has a tensor of the whole shape, and the value is their sum."""

    axis: MeshAxis

    def __str__(self) -> str:
        return f"Partial({self.axis})"


@dataclass(frozen=True)
class PartialGrad:
    """Every rank has the whole tensor but only a summand of its gradient, as after Megatron's `f`."""

    axis: MeshAxis

    def __str__(self) -> str:
        return f"PartialGrad({self.axis})"


@dataclass(frozen=True)
class Routed:
    """This is `PartialGrad` between two layers of experts: a row is right only on the rank of its expert."""

    axis: MeshAxis

    def __str__(self) -> str:
        return f"Routed({self.axis})"


@dataclass(frozen=True)
class Shard:
    """Dim `dim` has the size `outer * n * inner`, and each rank has some ranges of the factor `n`.

    The ranges may be uneven, empty or overlapping.
    """

    dim: int
    n: int
    inner: Size
    ranges: RankRanges
    axis: MeshAxis = MeshAxis.TP

    def on_dim(self, dim: int) -> "Shard":
        """Return the same ranges of another dim."""
        return self if dim == self.dim else Shard(dim, self.n, self.inner, self.ranges, self.axis)

    def disjoint(self) -> "Shard":
        """Return the sharding in which only the first rank that has an element keeps it."""
        return Shard(self.dim, self.n, self.inner, owned(self.ranges), self.axis)

    def __str__(self) -> str:
        unit = "" if self.inner == 1 else f" x {self.inner}"
        return f"Shard({self.axis}, dim {self.dim}, [{_spelled(self.ranges)}] of {self.n}{unit})"


@dataclass(frozen=True)
class SymbolicShard:
    """Dim `dim` has the size `outer * n * inner`, and each rank has its share of `n`, which may be a symbol.

    `n` is cut into `p` parts, of which part `k` starts at `ceil(n * k / p)`. Each rank has some ranges of the
    parts, and no other rank has those. Where `n` is less than `p`, some parts are empty.
    """

    dim: int
    n: Size
    inner: Size
    parts: RankRanges
    axis: MeshAxis = MeshAxis.TP

    @staticmethod
    def even(dim: int, n: Size, inner: Size, ranks: int, axis: MeshAxis = MeshAxis.TP) -> "SymbolicShard":
        """Return the sharding in which each rank has one part, in their order."""
        return SymbolicShard(dim, n, inner, tuple(((rank, rank + 1),) for rank in range(ranks)), axis)

    @property
    def part_count(self) -> int:
        return sum(map(count, self.parts))

    @property
    def ranges(self) -> RankRanges:
        """Each rank's ranges of `n`. Their edges are sizes, and at some lengths a range has no index."""
        return _ranges_of_parts(self.n, self.parts)

    def on_dim(self, dim: int) -> "SymbolicShard":
        return replace(self, dim=dim)

    def __str__(self) -> str:
        unit = "" if self.inner == 1 else f" x {self.inner}"
        parts = f"[{_spelled(self.parts)}] of {self.part_count} parts"
        return f"Shard({self.axis}, dim {self.dim}, {parts} of {self.n}{unit})"


@lru_cache(maxsize=1 << 10)
def _ranges_of_parts(n: Size, parts: RankRanges) -> RankRanges:
    edges = part_edges(n, sum(map(count, parts)))
    return tuple(tuple((edges[start], edges[stop]) for start, stop in ranges) for ranges in parts)


def _spelled(ranges_by_rank: RankRanges) -> str:
    return " | ".join(
        ",".join(f"{start}:{stop}" for start, stop in ranges) or "-" for ranges in ranges_by_rank
    )


@dataclass(frozen=True)
class BatchShard:
    """Dim `dim` has the size `outer * batch * inner`, and each microbatch of each replica has its rows."""

    dim: int
    inner: Size
    axis: MeshAxis = MeshAxis.DP

    def __str__(self) -> str:
        unit = "" if self.inner == 1 else f", batch x {self.inner}"
        return f"Shard({self.axis}, dim {self.dim}{unit})"


AnyShard = Shard | SymbolicShard
Sharding = Replicate | Partial | PartialGrad | Routed | Shard | SymbolicShard

REPLICATE = Replicate(MeshAxis.TP)
PARTIAL = Partial(MeshAxis.TP)
PARTIAL_GRAD = PartialGrad(MeshAxis.TP)
ROUTED = Routed(MeshAxis.TP)


@dataclass(frozen=True)
class PerRank:
    """An argument of a node that has another value on each rank of the tensor group."""

    values: tuple[Arg, ...]


LOCAL_SHAPE = PerRank(())  # As an argument, this stands for the shape of the rank's shard of the result.

_SHARDING, _WORK_SHARDING, _QUERY_GROUPS = "sharding", "work_sharding", "query_groups"


def has_sharding(node: Node) -> bool:
    return _SHARDING in node.meta


def sharding_of(node: Node) -> Sharding:
    return node.meta[_SHARDING]


def set_sharding(node: Node, sharding: Sharding) -> None:
    node.meta[_SHARDING] = sharding


def work_sharding(node: Node) -> Sharding | None:
    """Return how the ranks divide the arithmetic of a node whose result is partial, if they do."""
    return node.meta.get(_WORK_SHARDING)


def set_work_sharding(node: Node, sharding: Sharding) -> None:
    node.meta[_WORK_SHARDING] = sharding


def query_groups(attention: Node) -> PerRank | None:
    """Return how many query heads each of a rank's key heads serves, if grouped heads are sharded."""
    return attention.meta.get(_QUERY_GROUPS)


def query_groups_by_rank(attention: Node) -> tuple[tuple[int, ...], ...]:
    """Return `query_groups` for any attention with a dim of heads. Ranks that are alike share one entry."""
    if grouped := query_groups(attention):
        return grouped.values
    heads, key_heads = (shape(x)[-3] for x in operands(attention)[:2])
    sharding = sharding_of(attention) if has_sharding(attention) else None
    if isinstance(sharding, Shard) and sharding.dim == len(shape(attention)) - 3:
        return tuple((1,) * count(ranges) for ranges in element_ranges(sharding, heads))
    return ((heads // key_heads,) * key_heads,)


def set_query_groups(attention: Node, groups: PerRank) -> None:
    attention.meta[_QUERY_GROUPS] = groups


@lru_cache(maxsize=1 << 12)
def make_shard(dim: int, n: int, inner: Size, ranges: RankRanges) -> Sharding:
    """Return the description with the smallest `n`, which is unique and survives the most reshapes."""
    unit = math.gcd(n, *(edge for shard in ranges for span in shard for edge in span))
    n, inner = n // unit, product((inner, unit))
    ranges = tuple(tuple((start // unit, stop // unit) for start, stop in shard) for shard in ranges)
    if n == 1 and all(ranges):
        return PARTIAL_GRAD
    # A pattern that repeats, as in a fused projection, is a shard of an inner factor.
    for repeats in range(max(map(len, ranges)), 1, -1):
        if n % repeats == 0:
            period = n // repeats
            patterns = tuple(common(shard, ((0, period),)) for shard in ranges)
            if all(tiled(pattern, period, repeats) == shard for pattern, shard in zip(patterns, ranges)):
                return make_shard(dim, period, inner, patterns)
    return Shard(dim, n, inner, ranges)


def weight_sharding(placement: Placement) -> Sharding:
    if placement.dim is None or len(placement.ranges) == 1:
        return REPLICATE
    return make_shard(placement.dim, placement.shape[placement.dim], 1, placement.ranges)


def in_parts(shard: AnyShard) -> tuple[int, RankRanges]:
    """Return a number of equal parts of a sharded dim, and each rank's ranges of them."""
    return (shard.n, shard.ranges) if isinstance(shard, Shard) else (shard.part_count, shard.parts)


def is_disjoint(shard: AnyShard) -> bool:
    _, ranges = in_parts(shard)
    return owned(ranges) == ranges


def outer_size(shard: AnyShard, size: Size) -> Size:
    """Return the factor `outer` of a sharded dim of this size."""
    return ratio(size, product((shard.n, shard.inner)))


@lru_cache(maxsize=1 << 12)
def element_ranges(shard: Shard, size: int) -> RankRanges:
    """Return each rank's ranges of the sharded dim itself, and not of its factor `n`."""
    period = shard.n * shard.inner
    return tuple(tiled(moved(ranges, shard.inner), period, size // period) for ranges in shard.ranges)


def local_shape(shape: tuple[Size, ...], sharding: Sharding, tp_rank: int) -> tuple[Size, ...]:
    """Return the shape that a tensor has on one rank."""
    if not isinstance(sharding, AnyShard):
        return shape
    size = _local_size(shape[sharding.dim], sharding.n, sharding.ranges[tp_rank])
    return (*shape[: sharding.dim], size, *shape[sharding.dim + 1 :])


@lru_cache(maxsize=1 << 12)
def _local_size(size: Size, n: Size, ranges: Ranges) -> Size:
    return product((ratio(size, n), count(ranges)))


@lru_cache(maxsize=1 << 12)
def aligned(a: Shard, b: Shard) -> tuple[Shard, Shard] | None:
    """Return two shardings of one dim with the same `n` and `inner`, if they have such a form."""
    scale = sympy.cancel(sympy.sympify(a.inner) / b.inner)
    if not scale.is_Rational:
        return None
    a_units, b_units = int(scale.p), int(scale.q)  # how many of the common `inner` make up each one's
    n, inner = math.lcm(a.n * a_units, b.n * b_units), ratio(a.inner, a_units)
    if inner is None:
        return None

    def refined(shard: Shard, units: int) -> Shard:
        period = shard.n * units
        ranges = tuple(tiled(moved(ranges, units), period, n // period) for ranges in shard.ranges)
        return replace(shard, n=n, inner=inner, ranges=ranges)

    return refined(a, a_units), refined(b, b_units)


@lru_cache(maxsize=1 << 12)
def covers(a: Shard, b: Shard) -> bool:
    """Return whether each rank's shard under `a` includes its shard under `b`."""
    pair = aligned(a, b)
    if pair is None:
        return False
    return not any(without(in_b, in_a) for in_a, in_b in zip(pair[0].ranges, pair[1].ranges))


@lru_cache(maxsize=1 << 12)
def through_reshape(
    before: tuple[Size, ...], after: tuple[Size, ...], dim: int, n: Size, inner: Size
) -> tuple[int, Size] | None:
    """Return the dim that a reshape puts the factor `n` in and its new `inner`, or None if it splits it."""
    stride = product((inner, *before[dim + 1 :]))
    for new_dim, size in enumerate(after):
        new_inner = ratio(stride, product(after[new_dim + 1 :]))
        if new_inner is not None and size != 1 and ratio(size, product((n, new_inner))):
            return new_dim, new_inner
    # Sizes further in may be equal only by a guard, as a length is to its chunks' count times their length.
    # Both shapes have as many elements, so the sizes further out tell the same.
    outer = ratio(product(before[: dim + 1]), product((n, inner)))
    if outer is None or 0 in after:
        return None
    for new_dim, size in enumerate(after):
        new_outer = ratio(outer, product(after[:new_dim]))
        if new_outer is not None and size != 1 and (new_inner := ratio(size, product((n, new_outer)))):
            return new_dim, new_inner
    return None
