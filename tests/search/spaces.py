"""Builds what the search and the cost model work on, for a plain module."""

from fxshard.api import open_source
from fxshard.frontend.workload import resolve, trace_workload
from fxshard.options import parse_options
from fxshard.search.space import SearchSpace


def space_of(model, example=None, **options):
    """Return the search space of a model, and the request with its open sizes filled in."""
    request = parse_options(**{"gpu": "cpu", **options})
    source = open_source(model, request, weights=False)
    traced, request = trace_workload(source, resolve(source, request, example), example)
    return SearchSpace(traced, request), request
