"""Reads the option `gpu`: one profile for all GPUs, or a list of them such as `2xrtx-4090,rtx-3090`."""

import os
import re
from collections.abc import Iterator
from typing import Any

from fxshard.core.choices import MAX_GPUS
from fxshard.core.cluster import Gpu
from fxshard.core.errors import FxshardError
from fxshard.cost_model.hardware import profiles

Name = str | os.PathLike[str]  # of a built-in profile, or a TOML file's path

_LARGEST_LIKELY_COUNT = 1024  # a `gpu` of up to this number is a slip for `gpus`, not a profile's name
_TIMES = "[xX*\N{MULTIPLICATION SIGN}]"
_COUNT_FIRST = re.compile(rf"(?P<count>\d{{1,12}})\s*{_TIMES}\s*(?P<name>.+)")
_COUNT_LAST = re.compile(rf"(?P<name>.+?)\s*(?:{_TIMES}|:)\s*(?P<count>\d{{1,12}})")


def parse_gpu(option: str, value: object) -> Name | tuple[Name, ...]:
    """Return one name that stands for any number of GPUs, or a tuple with a name for each GPU."""
    is_list = isinstance(value, list | tuple)
    entries: list[Any] = list(value) if isinstance(value, list | tuple) and value else [value]
    for entry in entries:
        if not isinstance(entry, str | os.PathLike) or _is_count(entry):
            raise FxshardError(
                f"{option} names a profile, such as {profiles.DEFAULT_GPU}, or one for each GPU, such as "
                f"2xrtx-4090,rtx-3090; not {value!r}. The count is gpus."
            )
    runs = [_run(part) for entry in entries for part in _parts(entry)]
    if not is_list and len(runs) == 1 and runs[0][0] is None:
        profiles.find_gpu(runs[0][1])
        return runs[0][1]
    counts = [1 if count is None else count for count, _ in runs]
    if 0 in counts or sum(counts) > MAX_GPUS:
        raise FxshardError(f"Each count in {option} must be at least 1, and their sum at most {MAX_GPUS:,}.")
    names = tuple(name for count, (_, name) in zip(counts, runs) for _ in range(count))
    if len({gpu.kind for gpu in profiles_of(names, len(names))}) > 1:
        raise FxshardError(f"{option} mixes a CPU's profile with a GPU's, which one plan can't price.")
    return names


def profiles_of(names: Name | tuple[Name, ...], gpus: int) -> tuple[Gpu, ...]:
    """Return each rank's profile, for what `parse_gpu` gave."""
    if not isinstance(names, tuple):
        return (profiles.find_gpu(names),) * gpus
    by_name = {name: profiles.find_gpu(name) for name in dict.fromkeys(names)}
    return tuple(by_name[name] for name in names)


def _is_count(name: Name) -> bool:
    return str(name).strip() in map(str, range(_LARGEST_LIKELY_COUNT + 1))


def _parts(entry: Name) -> Iterator[Name]:
    """Split a text at commas, line ends and plus signs. A file's name may have any of them."""
    if isinstance(entry, os.PathLike) or os.path.isfile(_run(entry.strip())[1]):
        yield entry
        return
    for part in re.split(r"[,\n]", entry.strip().strip("[]()").rstrip(", ")):
        part = part.strip().strip("'\"")
        yield from [part] if os.path.isfile(_run(part)[1]) else part.split("+")


def _run(part: Name) -> tuple[int | None, Name]:
    """Return the count, if it has one, and the name in `2xt4`, `t4 x 2` or `t4:2`.

    The reading that names a profile wins, so `rtx4090` is not 4090 times `rt`, nor `4090x2` 4090 times `2`.
    """
    if isinstance(part, os.PathLike):
        return None, part
    text = part.strip()
    first, last = (pattern.fullmatch(text) for pattern in (_COUNT_FIRST, _COUNT_LAST))
    if profiles.is_known(text):
        return None, text
    known = (match for match in (first, last) if match and profiles.is_known(match["name"]))
    match = next(known, first)
    return (int(match["count"]), match["name"]) if match else (None, text)
