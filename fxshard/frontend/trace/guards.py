"""Decides whether a trace stands for a call, and finds the call's sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxshard.core.graph import Trace, ancestors, leaf_of
from fxshard.core.sizes import Size, evaluate
from fxshard.frontend.trace.recorder import run_node


@dataclass(frozen=True)
class Guards:
    slots: tuple[tuple[int, int | None, str], ...]  # (leaf, its dimension or None for a number, symbol)
    on_inputs: tuple[Size, ...]  # conditions on the sizes
    on_measured: tuple[Size, ...]
    expected: dict[Node, Any]  # values on which the model branched
    probes: tuple[Node, ...]  # what computing those and the measured sizes takes, in order
    measured: dict[str, tuple[Node, int | None]]
    spelled: dict[str, str]  # the trace's name for each symbol


def compute(
    nodes: Sequence[Node], inputs: Sequence[Any], constants: Any, sizes: dict[str, int], measured: Any
) -> Any:
    """Run weight-free nodes on the CPU, yielding each with its value, and adding to `sizes` on the way."""
    values: dict[Node, Any] = {}
    for node in nodes:
        if node.op == "placeholder":
            values[node] = inputs[leaf_of(node)].cpu()
        elif node.op == "get_attr":
            values[node] = constants[node.target].cpu()
        else:
            values[node] = run_node(node, values, sizes)
        for name, (origin, dim) in measured.items():
            if origin is node:
                sizes[name] = values[node].item() if dim is None else values[node].shape[dim]
        yield node, values[node]


def needed_for(nodes: Sequence[Node], trace: Trace) -> tuple[Node, ...]:
    """The nodes that computing `nodes` takes, those behind the measured sizes included, in order."""
    return tuple(sorted(ancestors([*nodes, *(node for node, _ in trace.measured.values())])))


def _all_hold(conditions: Sequence[Size], sizes: dict[str, int]) -> bool:
    return all(evaluate(condition, sizes) for condition in conditions)


def match(
    guards: Guards, inputs: Sequence[Any], shapes: Sequence[Any], constants: Mapping[str, torch.Tensor]
) -> dict[str, int] | None:
    """The value of each symbol, or None if the model would not do what was traced."""
    sizes: dict[str, int] = {}
    for leaf, dim, name in guards.slots:
        size = inputs[leaf] if dim is None else shapes[leaf][dim]
        if sizes.setdefault(name, size) != size:
            return None
    try:
        if not _all_hold(guards.on_inputs, sizes):
            return None
        for node, found in compute(guards.probes, inputs, constants, sizes, guards.measured):
            if node in guards.expected:
                wanted = guards.expected[node]
                if not (torch.equal(found, wanted) if isinstance(found, torch.Tensor) else found == wanted):
                    return None
        return (
            {guards.spelled[name]: n for name, n in sizes.items()}
            if _all_hold(guards.on_measured, sizes)
            else None
        )
    except (RuntimeError, IndexError, ArithmeticError, ValueError):
        return None  # an op whose own guard is still to come; tracing again reports a real fault
