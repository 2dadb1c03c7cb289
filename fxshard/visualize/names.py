"""Short, harmless spellings of names and lists."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import PurePath

from fxshard.core.plan import ModelInfo

_MAX_RANKS_WIDTH = 11  # in columns


def printable(text: str) -> str:
    """Return text with its control characters as escapes, so that a name cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 block` or `4 microbatches`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}es" if noun.endswith("ch") else f"{count:,} {noun}s"


def span(first: int, last: int) -> str:
    """Return `3-7`, or `3` for a single number."""
    return str(first) if first == last else f"{first}-{last}"


def short_name(model: ModelInfo) -> str:
    """Return a hub name in full, and of a path its last folder."""
    path = PurePath(model.name)
    if path.name == "config.json":
        path = path.parent
    return (path.name if len(path.parts) > 2 else "/".join(path.parts)) or model.name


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


def fold_modules(paths: Iterable[str], most: int) -> list[str]:
    """Return at most `most` entries: `layers.0-19` for a run, `layers.20.{norm, attn}` for siblings."""
    folded = []
    for parent, siblings in groupby((path.rpartition(".") for path in paths), lambda parts: parts[0]):
        leaves = _elide(_fold_numbers(parts[2] for parts in siblings), most)
        if not parent:
            folded += [leaf or "the model itself" for leaf in leaves]
        else:
            folded.append(
                f"{parent}.{leaves[0]}" if len(leaves) == 1 else f"{parent}.{{{', '.join(leaves)}}}"
            )
    return _elide(folded, most)


def _fold_numbers(leaves: Iterable[str]) -> list[str]:
    """Return the names, with each run of consecutive numbers as one entry."""
    folded: list[str] = []
    for leaf in leaves:
        run = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", folded[-1]) if folded else None
        if run and leaf == str(int(run[2] or run[1]) + 1):
            folded[-1] = f"{run[1]}-{leaf}"
        else:
            folded.append(leaf)
    return folded


def _elide(items: list[str], most: int) -> list[str]:
    """Return at most `most` entries. Both ends stay, since they show where the stage boundaries are."""
    if len(items) <= most:
        return items
    head = most // 2
    tail = most - head - 1
    return [*items[:head], f"({len(items) - head - tail} more)", *items[len(items) - tail :]]
