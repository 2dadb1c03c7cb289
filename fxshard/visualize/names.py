"""Short, harmless spellings of names and lists."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import PurePath

from fxshard.core.plan import ModelInfo


def printable(text: str) -> str:
    """Control characters become visible escapes, so that a name cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


def short_name(model: ModelInfo) -> str:
    """A hub name whole, and a path by its last folder."""
    path = PurePath(model.name)
    if path.name == "config.json":
        path = path.parent
    return (path.name if len(path.parts) > 2 else "/".join(path.parts)) or model.name


def fold_ranks(ranks: Sequence[int]) -> str:
    """`0-7`, or `0-7,... (128)` for 128 in all."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda at: at[1] - at[0])]
    spans = [span(run[0], run[-1]) for run in runs]
    if len(runs) == 1 or len(",".join(spans)) <= 11:
        return ",".join(spans)
    return f"{spans[0]},... ({len(ranks)})"


def fold_modules(paths: Iterable[str], most: int) -> list[str]:
    """`layers.0-19` for a run, `layers.20.{norm, attn}` for siblings; at most `most` entries."""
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
    folded: list[str] = []
    for leaf in leaves:
        run = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", folded[-1]) if folded else None
        if run and leaf == str(int(run[2] or run[1]) + 1):
            folded[-1] = f"{run[1]}-{leaf}"
        else:
            folded.append(leaf)
    return folded


def _elide(items: list[str], most: int) -> list[str]:
    """Both ends stay, since they show where the cuts are."""
    if len(items) <= most:
        return items
    head = most // 2
    tail = most - head - 1
    return [*items[:head], f"({len(items) - head - tail} more)", *items[len(items) - tail :]]
