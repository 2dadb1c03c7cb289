"""Dotted module paths."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate


def largest_modules(groups: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """Return, for each group of paths, the largest modules of which no other group has a part."""
    prefixes = {path: _prefixes(path) for group in groups for path in group}
    groups_using: Counter[str] = Counter()
    for group in groups:
        groups_using.update({prefix for path in group for prefix in prefixes[path]})

    def largest_unshared(path: str) -> str:
        return next((prefix for prefix in prefixes[path] if groups_using[prefix] == 1), path)

    return [tuple(dict.fromkeys(map(largest_unshared, group))) for group in groups]


def _prefixes(path: str) -> list[str]:
    """Return `a`, `a.b` and `a.b.c` for `a.b.c`."""
    return list(accumulate(path.split("."), "{}.{}".format))
