"""The reshards at a boundary between widths as a function, from which run.py learns who sends what."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import cache
from typing import Any

import sympy
from torch.fx import Graph, Node

from fxshard.core.cross_mesh import CrossMeshReshard, Side
from fxshard.core.graph import shape, value
from fxshard.core.sizes import fold
from fxshard.emit.printer import function_source
from fxshard.passes.pipeline import StageGraph
from fxshard.passes.sections import sides_of


def reshard_sources(stages: Sequence[StageGraph], stage: int) -> list[str]:
    """Return a function for each boundary of a stage at which the width changes."""
    boundaries = {"reshards_in": stage, "reshards_out": stage + 1}  # each by the stage that follows it
    return [
        function_source(name, _reshard_graph(stages[later].received), reads_tensors=False)
        for name, later in boundaries.items()
        if 0 < later < len(stages) and stages[later - 1].tp != stages[later].tp
    ]


def _reshard_graph(received: Sequence[Node]) -> Graph:
    """Return a graph that takes the value of each symbol, and gives the way of each tensor that crosses."""
    graph = Graph()
    sizes = graph.placeholder("sizes")

    def call(function: Callable[..., object], *args: Any) -> Node:
        return graph.call_function(function, args)

    size_of = cache(lambda symbol: call(operator.getitem, sizes, symbol))
    reshards = []
    for node in received:
        size = tuple(fold(n, size_of, call) if isinstance(n, sympy.Basic) else n for n in shape(node))
        sides = [call(Side, *astuple(side)) for side in sides_of(node)]
        reshards.append(call(CrossMeshReshard, size, value(node).dtype, *sides))
    graph.output(reshards)
    return graph
