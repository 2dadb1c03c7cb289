"""Divides a batch's rows among replicas and into microbatches, for the cost model and the runtime alike."""

import heapq
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, pairwise


def divide(rows: range, parts: int) -> list[range]:
    """Divide rows as evenly as can be, with the longer parts first and the empty ones left out."""
    return [part for part in _consecutive(rows.start, rows_by_replica(len(rows), parts)) if part]


def replica_rows(rows: range, dp: int, shares: tuple[int, ...] = ()) -> list[range]:
    """Return the rows of each replica, as `rows_by_replica` counts them."""
    return _consecutive(rows.start, rows_by_replica(len(rows), dp, shares))


@lru_cache(maxsize=256)
def rows_by_replica(rows: int, dp: int, shares: tuple[int, ...] = ()) -> tuple[int, ...]:
    """Return how many rows each replica takes: in proportion to `shares`, or without them evenly.

    Each replica gets one row, as far as they go. Every further row goes to the replica that would then have
    the lowest `rows / share`, and among equals to the first (Jefferson's method). So the last to finish does
    so as early as it can, `sum(shares)` rows are divided into `shares`, and no replica has more rows of a
    smaller batch than of a larger one.
    """
    if not shares or rows <= dp:
        size, longer = divmod(rows, dp)
        return (size + 1,) * longer + (size,) * (dp - longer)
    total = sum(shares)
    counts = [max((rows - dp) * share // total, 1) for share in shares]  # none ends with fewer
    queue = sorted((Fraction(counts[dp_rank] + 1, shares[dp_rank]), dp_rank) for dp_rank in range(dp))
    for _ in range(rows - sum(counts)):
        _, dp_rank = queue[0]
        counts[dp_rank] += 1
        heapq.heapreplace(queue, (Fraction(counts[dp_rank] + 1, shares[dp_rank]), dp_rank))
    return tuple(counts)


def least_replica_batch(mode: str, microbatches: int | None) -> int:
    """Return the inputs that a replica needs for pinned microbatches. A single prompt has chunks for them."""
    return 1 if mode == "generate" else microbatches or 1


def _consecutive(start: int, counts: Iterable[int]) -> list[range]:
    return [range(*edges) for edges in pairwise(accumulate(counts, initial=start))]
