"""Decides whether a trace stands for a call, and finds the call's sizes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from fxshard.core.graph import ancestors, leaf_of
from fxshard.core.sizes import Size, evaluate
from fxshard.frontend.host import HostCopies, cpu_as_default
from fxshard.frontend.trace.aliases import Tree
from fxshard.frontend.trace.autocast import NO_AUTOCAST
from fxshard.frontend.trace.recorder import run_node


class SymbolSource(NamedTuple):
    """A place in a call that gives a symbol its value. If a symbol has several, they must agree."""

    leaf: int
    dim: int | None  # None if the leaf is a number
    symbol: str


@dataclass(frozen=True)
class Guards:
    """All that a trace has assumed of its call. Symbols have the recorder's names here."""

    symbol_sources: tuple[SymbolSource, ...]
    on_inputs: tuple[Size, ...]  # conditions on the inputs' sizes
    on_measured: tuple[Size, ...]  # conditions on the sizes that depend on the inputs' values
    expected: dict[Node, Tree]  # values on which the model branched
    probes: tuple[Node, ...]  # what computing those and the measured sizes takes, in order
    measured: dict[str, tuple[Node, int | None]]  # as in `Trace`
    trace_names: dict[str, str]  # the trace's name for each symbol
    trainable: frozenset[str] | None  # the weights that required grad, if the trace depends on that


def _read_sources(
    nodes: Sequence[Node], inputs: Sequence[Tree], constants: Mapping[str, torch.Tensor], host: HostCopies
) -> dict[Node, Tree]:
    """Return the inputs and constants among some nodes, on the CPU."""
    sources = {
        node: inputs[leaf_of(node)] if node.op == "placeholder" else constants[str(node.target)]
        for node in nodes
        if node.op != "call_function"
    }
    return dict(zip(sources, host.of(sources.values())))


def values_on_host(
    nodes: Sequence[Node],
    inputs: Sequence[Tree],
    constants: Mapping[str, torch.Tensor],
    sizes: dict[str, int],
    host: HostCopies,
) -> dict[Node, torch.Tensor]:
    """Compute parameter-free nodes of a trace on the CPU."""
    needed = sorted(ancestors(nodes))
    values = _read_sources(needed, inputs, constants, host)
    with cpu_as_default(), NO_AUTOCAST.entered():
        for node in needed:
            if node not in values:
                values[node] = run_node(node, values, sizes)
    return {node: values[node] for node in nodes}


def _run_probes(
    guards: Guards,
    inputs: Sequence[Tree],
    constants: Mapping[str, torch.Tensor],
    sizes: dict[str, int],
    host: HostCopies,
) -> Iterator[tuple[Node, object]]:
    """Compute the probes on the CPU and yield each with its value. Measured sizes are added to `sizes`."""
    values = _read_sources(guards.probes, inputs, constants, host)
    for node in guards.probes:
        if node not in values:
            values[node] = run_node(node, values, sizes)
        for symbol, (origin, dim) in guards.measured.items():
            if origin is node:
                sizes[symbol] = values[node].item() if dim is None else values[node].shape[dim]
        yield node, values[node]


def _are_equal(value: object, expected: Tree) -> bool:
    return torch.equal(value, expected) if isinstance(value, torch.Tensor) else value == expected


def _all_hold(conditions: Sequence[Size], sizes: dict[str, int]) -> bool:
    return all(evaluate(condition, sizes) for condition in conditions)


def match(
    guards: Guards,
    inputs: Sequence[Tree],
    shapes: Sequence[Tree],
    constants: Mapping[str, torch.Tensor],
    host: HostCopies | None = None,
    trainable: frozenset[str] | None = None,
) -> dict[str, int] | None:
    """Return the value of each symbol for a call, or None if the model would not do what was traced.

    The device is read only if all else matches and the model itself reads values, and then once for all
    guards. The traces that are tried for one call share that read through `host`. `trainable` is the call's.
    """
    if guards.trainable is not None and trainable not in (None, guards.trainable):
        return None
    sizes: dict[str, int] = {}
    for leaf, dim, symbol in guards.symbol_sources:
        size = inputs[leaf] if dim is None else shapes[leaf][dim]
        if sizes.setdefault(symbol, size) != size:
            return None
    try:
        if not _all_hold(guards.on_inputs, sizes):
            return None
        if guards.probes:
            with cpu_as_default(), NO_AUTOCAST.entered():  # the probes have their own casts
                for node, value in _run_probes(guards, inputs, constants, sizes, host or HostCopies()):
                    if node in guards.expected and not _are_equal(value, guards.expected[node]):
                        return None
        if not _all_hold(guards.on_measured, sizes):
            return None
    except (RuntimeError, IndexError, ArithmeticError, ValueError):
        return None  # an op whose own guard is still to come; tracing again reports a real fault
    return {guards.trace_names[symbol]: size for symbol, size in sizes.items()}
