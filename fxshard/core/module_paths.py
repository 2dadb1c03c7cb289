"""Dotted module paths."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate


def largest_modules(groups: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """For each group of paths, the largest modules of which no other group has a part."""
    nested = {path: list(accumulate(path.split("."), "{}.{}".format)) for group in groups for path in group}
    holders = Counter(each for group in groups for each in {p for path in group for p in nested[path]})
    return [
        tuple(dict.fromkeys(next((p for p in nested[path] if holders[p] == 1), path) for path in group))
        for group in groups
    ]
