"""Remembers the outcome of a pass that depends on no sharding, so that the search and all plans share it."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Concatenate, ParamSpec, TypeVar

from fxshard.core.graph import Trace

_Settings = ParamSpec("_Settings")
_Outcome = TypeVar("_Outcome")


def once_per_trace(
    rewrite: Callable[Concatenate[Trace, _Settings], _Outcome],
) -> Callable[Concatenate[Trace, _Settings], _Outcome]:
    """Keep a function's result for each trace and its other arguments, for as long as the trace lives."""
    by_trace: weakref.WeakKeyDictionary[Trace, dict[Hashable, _Outcome]] = weakref.WeakKeyDictionary()

    @functools.wraps(rewrite)
    def remembered(trace: Trace, /, *args: _Settings.args, **kwargs: _Settings.kwargs) -> _Outcome:
        outcomes, key = by_trace.setdefault(trace, {}), (args, *kwargs.items())
        if key not in outcomes:
            outcomes[key] = rewrite(trace, *args, **kwargs)
        return outcomes[key]

    return remembered
