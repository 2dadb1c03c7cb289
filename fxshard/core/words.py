"""Counts and lists, as they stand in a sentence."""

from collections.abc import Iterable, Sequence

_MAX_RANKS_WIDTH = 11  # in columns


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 block` or `4 microbatches`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}es" if noun.endswith("ch") else f"{count:,} {noun}s"


def span(first: int, last: int) -> str:
    """Return `3-7`, or `3` for a single number."""
    return str(first) if first == last else f"{first}-{last}"


def fold_ranks(ranks: Sequence[int]) -> str:
    """Return ranks as `0-7`, or as `0-7,... (128)` if there are many runs with 128 in all."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    spans = [span(run[0], run[-1]) for run in runs]
    if len(runs) == 1 or len(",".join(spans)) <= _MAX_RANKS_WIDTH:
        return ",".join(spans)
    return f"{spans[0]},... ({len(ranks)})"


def listed(items: Iterable[str]) -> str:
    """Return `a, b and c`, or nothing for no items."""
    *others, last = list(items) or [""]
    return f"{', '.join(others)} and {last}" if others else last
