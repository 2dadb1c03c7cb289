"""Sets of indices as sorted, disjoint, half-open ranges."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from fxshard.core.plan import Ranges


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(stop, result[-1][1]))
        elif stop > start:
            result.append((start, stop))
    return tuple(result)


def count(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def common(a: Ranges, b: Ranges) -> Ranges:
    return merged((max(s, t), min(e, f)) for s, e in a for t, f in b if max(s, t) < min(e, f))


def without(a: Ranges, b: Ranges) -> Ranges:
    edges = [0, *(edge for span in b for edge in span), a[-1][1] if a else 0]
    return common(a, tuple(zip(edges[::2], edges[1::2])))


def moved(ranges: Ranges, scale: int = 1, shift: int = 0) -> Ranges:
    return tuple((start * scale + shift, stop * scale + shift) for start, stop in ranges)


def tiled(ranges: Ranges, period: int, times: int) -> Ranges:
    return merged(span for i in range(times) for span in moved(ranges, shift=i * period))


def positions(wanted: Ranges, held: Ranges) -> Ranges:
    """Where `wanted` lies in a tensor that holds the ranges `held` side by side."""
    found: list[tuple[int, int]] = []
    offset = 0
    for start, stop in held:
        found += moved(common(wanted, ((start, stop),)), shift=offset - start)
        offset += stop - start
    return merged(found)


@lru_cache(maxsize=1 << 12)
def owned(held: tuple[Ranges, ...]) -> tuple[Ranges, ...]:
    """Each index given to the first rank that holds it."""
    result: list[Ranges] = []
    taken: Ranges = ()
    for ranges in held:
        result.append(without(ranges, taken))
        taken = merged(taken + ranges)
    return tuple(result)


def overlap(held: Sequence[Ranges]) -> Ranges:
    """The indices that several ranks hold."""
    return merged(span for a, b in zip(held, owned(tuple(held))) for span in without(a, b))
