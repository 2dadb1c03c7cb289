"""Short, harmless spellings of names and lists."""

import re
from collections.abc import Iterable
from itertools import groupby
from pathlib import PurePath

from fxshard.core.plan import ModelInfo


def printable(text: str) -> str:
    """Return text with its control characters as escapes, so that a name cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def short_name(model: ModelInfo) -> str:
    """Return a hub name in full, and of a path its last folder."""
    path = PurePath(model.name)
    if path.name == "config.json":
        path = path.parent
    return (path.name if len(path.parts) > 2 else "/".join(path.parts)) or model.name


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
