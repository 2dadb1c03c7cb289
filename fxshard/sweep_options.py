"""The options of a sweep, turned into those of each count."""

from typing import TypeVar

from fxshard.core.errors import FxshardError
from fxshard.core.gpu_counts import parse_gpu_counts, spell_gpu_counts
from fxshard.core.request import Request
from fxshard.cost_model.hardware import profiles
from fxshard.options import Options, check_options, request_for

_Outcome = TypeVar("_Outcome")
ByCount = dict[int, _Outcome | FxshardError]  # an error says why the options rule that count out

_FOR_EACH_GPU = ("gpu", "memory")  # the options that may have an entry for each GPU


def check_sweep_options(gpus: object, **options: object) -> ByCount[Options]:
    """Return the checked options of each count. This never imports torch."""
    counts, shared = parse_gpu_counts(gpus), check_options(**options)
    by_count: ByCount[Options] = {}
    for count in counts:
        try:
            by_count[count] = check_options(gpus=count, **_on_first_gpus(shared, count))
        except FxshardError as error:
            by_count[count] = error
    possible(by_count)
    return by_count


def sweep_requests(gpus: object, **options: object) -> ByCount[Request]:
    """Return the request of each count, on the first of the GPUs present unless a profile is named."""
    by_count = check_sweep_options(gpus, **options)
    devices = profiles.detect_devices() if options.get("gpu") is None else ()
    return {
        count: given if isinstance(given, FxshardError) else request_for(given, devices)
        for count, given in by_count.items()
    }


def _on_first_gpus(given: Options, count: int) -> Options:
    """Return the options with each list of GPUs cut to a count."""
    lists = {name: given[name] for name in _FOR_EACH_GPU if isinstance(given.get(name), tuple)}
    return given | {name: entries[:count] for name, entries in lists.items()}


def possible(by_count: ByCount[_Outcome]) -> dict[int, _Outcome]:
    """Return the counts that are not ruled out, and refuse a sweep that has none."""
    if left := {count: each for count, each in by_count.items() if not isinstance(each, FxshardError)}:
        return left
    largest = max(by_count)
    cause = str(by_count[largest])
    if any(str(error) != cause for error in by_count.values()):
        cause = f"The options rule out every count in {spell_gpu_counts(by_count)}. For {largest:,}: {cause}"
    raise FxshardError(cause)
