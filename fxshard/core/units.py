"""Sizes and times, as people read and type them."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import groupby

_BINARY_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_MIB, _GIB = 2**20, 2**30
_MAX_ROUNDED_TO_MIB = 8 * _GIB
_MAX_UNFOLDED_WIDTHS = 6
_SIZE = re.compile(r"(\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})(e\d{1,2})?\s*(?:([kmgtp])(i?b?)|b|bytes?)?")


def unit_for(nbytes: float) -> tuple[str, int]:
    """Return the unit in which a size reads best, and that unit's bytes."""
    power = 0
    while power < len(_BINARY_UNITS) - 1 and round(abs(nbytes) / 1024**power, 1) >= 1024:
        power += 1
    return _BINARY_UNITS[power], 1024**power


def format_bytes(nbytes: float) -> str:
    """Return a size for reading, such as `3.2 GiB`."""
    unit, unit_bytes = unit_for(nbytes)
    return f"{nbytes / unit_bytes:.{1 if unit_bytes > 1 else 0}f} {unit}"


def format_seconds(seconds: float) -> str:
    """Return a time with three significant digits, such as `41.5 ms`."""
    if seconds == 0:
        return "0 s"
    for unit, scale, below in (("us", 1e-6, 999.5), ("ms", 1e-3, 999.5), ("s", 1, 600), ("min", 60, 120)):
        if abs(seconds) / scale < below:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds / 3600:,.1f} h"


def format_count(count: float) -> str:
    """Return a count as model sizes are quoted, such as `11.3B`."""
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= 0.9995 * scale:
            return f"{count / scale:.3g}{suffix}"
    return f"{count:.3g}"


def format_widths(widths: Sequence[int]) -> str:
    """Return the widths of stages as `4+4+2`. In a long list a run is folded, as in `7x8+4`."""
    if len(widths) <= _MAX_UNFOLDED_WIDTHS:
        return "+".join(map(str, widths))
    runs = [(width, len(list(run))) for width, run in groupby(widths)]
    return "+".join(f"{count}x{width}" if count > 1 else str(width) for width, count in runs)


def format_layout(widths: Sequence[int], dp: int, idle: int = 0, cp: int = 1) -> str:
    """Return the degrees above 1, such as `tp 4 x pp 2 x dp 3`, or `tp 4+4+2, 1 idle`."""
    if len(set(widths)) > 1:
        degrees = [f"tp {format_widths(widths)}"]
    else:
        degrees = [f"{name} {size}" for name, size in (("tp", widths[0]), ("pp", len(widths))) if size > 1]
    degrees += [f"dp {dp}"] * (dp > 1) + [f"cp {cp}"] * (cp > 1)
    return (" x ".join(degrees) or "unsplit") + f", {idle} idle" * bool(idle)


def spell_bytes(nbytes: int) -> str:
    """Return the shortest text that `parse_bytes` reads as exactly `nbytes`."""
    units = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "GB": 10**9, "MB": 10**6, "kB": 10**3, "B": 1}
    return min((f"{nbytes // size}{unit}" for unit, size in units.items() if nbytes % size == 0), key=len)


def spell_at_least(nbytes: float) -> str:
    """Return a round size that holds `nbytes`, as an option takes it."""
    unit = _GIB if nbytes > _MAX_ROUNDED_TO_MIB else _MIB
    return spell_bytes(math.ceil(nbytes / unit) * unit)


def spell_limits(limits_bytes: Sequence[int]) -> str:
    """Return limits as the memory option takes them: `24GiB,7x8GiB`, or one size if all are equal."""
    runs = [(spell_bytes(nbytes), len(list(run))) for nbytes, run in groupby(limits_bytes)]
    return ",".join(f"{count}x{size}" if count > 1 and len(runs) > 1 else size for size, count in runs)


def parse_bytes(text: str) -> int | None:
    """Return the bytes that a text stands for, or None if it is no size.

    `16GB` is decimal; `16GiB`, `16Gi` and `16G` are binary.
    """
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        return None
    digits, exponent, prefix, rest = match.groups()
    scale = (1000 if rest == "b" else 1024) ** ("kmgtp".index(prefix) + 1) if prefix else 1
    return int(Decimal(digits.replace("_", "") + (exponent or "")) * scale)
