"""Sets of indices, written as sorted, disjoint, half-open ranges."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, pairwise

Span = tuple[int, int]  # a start and a stop
Ranges = tuple[Span, ...]


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Return the union of ranges that may be empty, unsorted or overlapping."""
    union: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if union and start <= union[-1][1]:
            union[-1] = (union[-1][0], max(stop, union[-1][1]))
        elif stop > start:
            union.append((start, stop))
    return tuple(union)


def count(ranges: Ranges) -> int:
    """Return the number of indices."""
    return sum(stop - start for start, stop in ranges)


def common(a: Ranges, b: Ranges) -> Ranges:
    """Return the indices that are in both `a` and `b`."""
    b = merged(b)
    starts, stops = [start for start, _ in b], [stop for _, stop in b]
    return merged(
        (max(a_start, b_start), min(a_stop, b_stop))
        for a_start, a_stop in a
        for b_start, b_stop in b[bisect_right(stops, a_start) : bisect_left(starts, a_stop)]
    )


def without(a: Ranges, b: Ranges) -> Ranges:
    """Return the indices of `a` that are not in `b`."""
    if not a:
        return ()
    gap_starts = [0, *(stop for _, stop in b)]
    gap_stops = [*(start for start, _ in b), a[-1][1]]
    return common(a, tuple(zip(gap_starts, gap_stops)))


def moved(ranges: Ranges, scale: int = 1, shift: int = 0) -> Ranges:
    """Return the ranges with every edge multiplied by `scale` and then moved by `shift`."""
    return tuple((start * scale + shift, stop * scale + shift) for start, stop in ranges)


def tiled(ranges: Ranges, period: int, times: int) -> Ranges:
    """Return `times` copies of the ranges, `period` apart."""
    return merged(span for copy in range(times) for span in moved(ranges, shift=copy * period))


def positions(wanted: Ranges, shard: Ranges) -> Ranges:
    """Return where the indices `wanted` lie in a tensor that stores the ranges `shard` side by side."""
    local: list[tuple[int, int]] = []
    offset = 0
    for start, stop in shard:
        local += moved(common(wanted, ((start, stop),)), shift=offset - start)
        offset += stop - start
    return merged(local)


@lru_cache(maxsize=1 << 12)
def owned(shards: tuple[Ranges, ...]) -> tuple[Ranges, ...]:
    """Return the shards without overlaps: each index stays with the first rank that has it."""
    disjoint: list[Ranges] = []
    taken: Ranges = ()
    for shard in shards:
        disjoint.append(without(shard, taken))
        taken = merged(taken + shard)
    return tuple(disjoint)


@lru_cache(maxsize=1 << 12)
def overlap(shards: tuple[Ranges, ...]) -> Ranges:
    """Return the indices that are in several shards."""
    return merged(span for shard, first in zip(shards, owned(shards)) for span in without(shard, first))


def by_holders(shards: Sequence[Ranges]) -> dict[frozenset[int], Ranges]:
    """Return the sets of indices that are in the same shards, each under the numbers of those shards."""
    toggled: dict[int, set[int]] = defaultdict(set)  # at each edge, the shards that start or stop there
    for number, shard in enumerate(shards):
        for edge in chain.from_iterable(merged(shard)):
            toggled[edge].add(number)
    holders: frozenset[int] = frozenset()
    runs: dict[frozenset[int], list[tuple[int, int]]] = defaultdict(list)
    for start, stop in pairwise(sorted(toggled)):
        holders ^= toggled[start]
        if holders:
            runs[holders].append((start, stop))
    return {holders: merged(spans) for holders, spans in runs.items()}


def cut(ranges: Ranges, sizes: Sequence[int]) -> Iterator[Ranges]:
    """Yield consecutive parts of some ranges, each with a given number of indices."""
    remaining = list(reversed(ranges))
    for size in sizes:
        part = []
        while size:
            start, stop = remaining.pop()
            end = min(start + size, stop)
            part.append((start, end))
            size -= end - start
            if end < stop:
                remaining.append((end, stop))
        yield tuple(part)
