"""Folds a model's loops over positions or chunks, in a trace that is only priced and never run.

A recurrence over 32,768 positions would make millions of nodes. Of `range(n)` with a symbolic `n`, the model
gets three turns, and each node says how often it would run:

    the first turn    once                    It also computes what all turns share.
    the second        max(n - 2, 0) times
    the third         min(n - 1, 1) times     Its results are the loop's last.

If the second and the third turn differ in their ops or shapes, the call is traced with its loops unrolled.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from types import ModuleType
from unittest import mock

import torch
from torch import nn
from torch.fx import Node

from fxshard.core import torch_private
from fxshard.core.graph import info, set_info
from fxshard.core.sizes import Size, symbols
from fxshard.frontend.trace.aliases import Dim
from fxshard.frontend.trace.dispatch_mode import active_tracing
from fxshard.frontend.trace.recorder import NeedsValues, Recorder, symbolic
from fxshard.frontend.trace.whole_chunks import with_definitions

_TURNS = 3
_LEAST_COUNT = 4  # The second turn then stands for at least two, and sizes from 2 up can be symbols.


@contextlib.contextmanager
def folded_loops(model: nn.Module, recorder: Recorder, lengths: frozenset[str]) -> Iterator[None]:
    """Give the files of a model's classes a `range` that folds loops whose counts follow from `lengths`."""
    unfolded_counts: list[Dim] = []  # of the loops that still run, were left early, or whose turns differ

    def folding_range(*bounds: Dim) -> Iterable[Dim]:
        tracing = active_tracing()
        count = _count(*bounds) if tracing and tracing.recorder is recorder else None
        if not isinstance(count, torch.SymInt) or torch_private.example_of(count) < _LEAST_COUNT:
            return range(*bounds)  # type: ignore[arg-type]
        names = symbols(with_definitions(recorder, torch_private.expression(count)))
        if not names or not names <= lengths:
            return range(*bounds)  # type: ignore[arg-type]
        recorder.has_folded_loops = True
        unfolded_counts.append(count)
        start, _, step = _start_stop_step(bounds)
        return turns(count, start, step)

    def turns(count: torch.SymInt, start: Dim, step: Dim) -> Iterator[Dim]:
        nodes_by_turn = []
        for turn in range(_TURNS):
            earlier = len(recorder.graph.nodes)
            yield start + turn * step
            added = len(recorder.graph.nodes) - earlier
            nodes_by_turn.append(list(islice(reversed(recorder.graph.nodes), added)))
        _, second, third = nodes_by_turn
        if _fold(recorder, count, second, third):
            unfolded_counts.pop()

    with contextlib.ExitStack() as stack:
        for file in _files_with_a_forward(model):
            if "range" not in vars(file):
                stack.enter_context(mock.patch.object(file, "range", folding_range, create=True))
        yield
    if unfolded_counts:
        raise NeedsValues("the turns of a loop differ")


def _files_with_a_forward(model: nn.Module) -> list[ModuleType]:
    """Return the Python modules that define a `forward` of the model's, apart from torch's own."""
    classes = {cls for module in model.modules() for cls in type(module).__mro__ if "forward" in vars(cls)}
    names = {cls.__module__ for cls in classes if not cls.__module__.startswith("torch.")}
    return [file for name in names if (file := sys.modules.get(name)) is not None]


def _start_stop_step(bounds: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """Return the arguments of `range` with its defaults filled in."""
    return (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]


def _count(*bounds: Dim) -> Dim | None:
    """Return how many turns `range(*bounds)` has, if it counts upwards."""
    if len(bounds) == 1:
        return bounds[0]
    start, stop, step = _start_stop_step(bounds)
    return (stop - start + step - 1) // step if type(step) is int and step > 0 else None


def _fold(recorder: Recorder, count: torch.SymInt, second: list[Node], third: list[Node]) -> bool:
    """Let a loop's second turn stand for all but its first and last, and return whether it can."""

    def work(nodes: list[Node]) -> list[object]:
        return [(node.target, info(node).value) for node in nodes]

    if not second or work(second) != work(third):
        return False
    turns: Size = symbolic(count)
    middle_turns = torch_private.size_functions.Max(turns - 2, 0)
    last_turns = torch_private.size_functions.Min(turns - 1, 1)
    for nodes, repeats in ((second, middle_turns), (third, last_turns)):
        for node in nodes:
            set_info(node, replace(info(node), repeats=info(node).repeats * repeats))
    recorder.collected |= dict.fromkeys(second, count - 2)
    return True
