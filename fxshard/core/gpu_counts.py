"""Several counts of GPUs, as people type them: `2-16`, `2..16`, `4,8,10`, `2-8,16`, `8-64:8`."""

import numbers
import re
from collections.abc import Iterable
from itertools import chain, groupby, islice

from fxshard.core.choices import MAX_GPUS
from fxshard.core.errors import FxshardError

MAX_COUNTS = 128  # in one sweep; each is a search

# A word processor turns a hyphen into any of the dashes from U+2010 to U+2015, or into a minus sign.
_THROUGH = r"[-\u2010-\u2015\u2212\u2026]|\.{2,3}|to"
_NUMBER = r"[1-9][0-9]{0,17}"  # with no leading zero, so that `1,024` is not read as 1 and 24
_RUN = re.compile(rf"\s*({_NUMBER})\s*(?:(?:{_THROUGH})\s*({_NUMBER})\s*(?::\s*({_NUMBER})\s*)?)?")
_EXAMPLES = "such as 2-16, 4,8,10 or 8-64:8 for every eighth"


def is_several(gpus: object) -> bool:
    """Return whether a value of `gpus` is meant as several counts, be it well formed or not."""
    if isinstance(gpus, str):
        return re.search(rf"\d\s*(?:,|{_THROUGH})", gpus) is not None
    return isinstance(gpus, range | list | tuple | set)


def parse_gpu_counts(gpus: object) -> tuple[int, ...]:
    """Return the counts in a text or a collection, rising and each once. A long range is refused early."""
    counts: set[int] = set()
    for count in _each_count(gpus):
        if (
            isinstance(count, bool)
            or not isinstance(count, numbers.Integral)
            or not 1 <= int(count) <= MAX_GPUS
        ):
            raise FxshardError(
                f"Each count in gpus must be a whole number from 1 to {MAX_GPUS:,}, not {count!r}."
            )
        counts.add(int(count))
        if len(counts) > MAX_COUNTS:
            raise FxshardError(
                f"gpus has more than {MAX_COUNTS} counts, and each is a search. Name fewer, {_EXAMPLES}."
            )
    if not counts:
        raise FxshardError(f"gpus has no counts. Name some, {_EXAMPLES}.")
    return tuple(sorted(counts))


def _each_count(gpus: object) -> Iterable[object]:
    if isinstance(gpus, str):
        parts = gpus.strip().strip("()[]").rstrip(", ").split(",")
        return chain.from_iterable(_parse_run(part, gpus) for part in parts)
    return islice(gpus, MAX_GPUS) if isinstance(gpus, Iterable) else [gpus]


def _parse_run(part: str, whole: str) -> range:
    run = _RUN.fullmatch(part)
    if run is None:
        raise FxshardError(f"gpus must be a count from 1, or several {_EXAMPLES}; not {whole!r}.")
    first, last, step = int(run[1]), int(run[2] or run[1]), int(run[3] or 1)
    if first > last:
        raise FxshardError(f"The range {first}-{last} in gpus runs backwards. Write {last}-{first}.")
    return range(first, last + 1, step)


def spell_gpu_counts(counts: Iterable[int]) -> str:
    """Return rising counts as `parse_gpu_counts` reads them, such as `2-8,16`."""
    runs = [
        [count for _, count in run] for _, run in groupby(enumerate(counts), lambda pair: pair[1] - pair[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
