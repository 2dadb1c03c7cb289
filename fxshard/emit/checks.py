"""A trace's guards as a graph, so that emitted code refuses the inputs that it does not stand for."""

from collections.abc import Callable, Mapping
from typing import cast

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import Argument

from fxshard.core import ops
from fxshard.core.graph import DEVICE, aten, leaf_of
from fxshard.core.local_graph import ConstantFeed, LocalInfo, set_local_info
from fxshard.core.sizes import Size, fold
from fxshard.frontend.trace.call import Call
from fxshard.frontend.trace.tracer import TracedCall


def guard_graph(
    traced: TracedCall, call: Call, derived: Mapping[str, Size]
) -> tuple[Graph, dict[str, Tensor]]:
    """Return a graph that checks a call's tensors on the CPU, and the constants that it reads.

    The graph returns a (symbol, size) pair for each symbol of the trace, and for those `derived` from them.
    """
    builder = _GuardGraphBuilder(traced, call)
    builder.build(derived)
    return builder.graph, builder.constants


class _GuardGraphBuilder:
    """Writes as nodes the steps that `frontend.trace.guards.match` takes for a call."""

    def __init__(self, traced: TracedCall, call: Call) -> None:
        self.traced, self.call = traced, call
        self.graph = Graph()
        self.inputs = [
            self.graph.placeholder(leaf.name if leaf.name.isidentifier() else "input") for leaf in call.leaves
        ]
        self.constants: dict[str, Tensor] = {}
        self.sizes: dict[str, Node] = {}  # by symbol
        self.copies: dict[Node, Node] = {}  # of the guards' probes

    def build(self, derived: Mapping[str, Size]) -> None:
        guards = self.traced.guards
        for placeholder, leaf in zip(self.inputs, self.call.leaves):
            self._require_same(self._call(ops.outline_of, placeholder), ops.outline_of(leaf.value))
        for leaf_index, dim, symbol in guards.symbol_sources:
            size = self._call(aten.sym_size.int, self.inputs[leaf_index], dim)
            if symbol in self.sizes:
                self._require_same(size, self.sizes[symbol])
            else:
                self.sizes[symbol] = size
        for condition in guards.on_inputs:
            self._require_same(self._argument(condition), True)
        for probe in guards.probes:
            self.copies[probe] = self._copy(probe)
            self._measure(probe)
            if probe in guards.expected:
                self._require_value(self.copies[probe], guards.expected[probe])
        for condition in guards.on_measured:
            self._require_same(self._argument(condition), True)
        sizes: dict[str, Argument] = {guards.trace_names[symbol]: size for symbol, size in self.sizes.items()}
        sizes |= {name: fold(size, sizes.__getitem__, self._call) for name, size in derived.items()}
        self.graph.output(list(sizes.items()))

    def _copy(self, probe: Node) -> Node:
        if probe.op == "placeholder":
            return self.inputs[leaf_of(probe)]
        if probe.op == "call_function":
            args = tuple(map(self._argument, probe.args))
            kwargs = {key: self._argument(arg) for key, arg in probe.kwargs.items()}
            return self.graph.create_node(probe.op, probe.target, args, kwargs)
        name = str(probe.target)
        return self._constant(name, self.traced.trace.constants[name])

    def _measure(self, probe: Node) -> None:
        """Bind the symbols that stand for a probe's value, or for its size along a dim."""
        for symbol, (origin, dim) in self.traced.guards.measured.items():
            if origin is not probe:
                continue
            if dim is None:
                self.sizes[symbol] = self._call(aten.item.default, self.copies[probe])
            else:
                self.sizes[symbol] = self._call(aten.sym_size.int, self.copies[probe], dim)

    def _argument(self, arg: Argument) -> Argument:
        """Return an argument of the trace as one of this graph."""
        if isinstance(arg, list | tuple):
            return [self._argument(item) for item in arg]
        if isinstance(arg, sympy.Basic):
            return fold(arg, self.sizes.__getitem__, self._call)
        if isinstance(arg, Node):
            return self.copies[arg]
        return torch.device("cpu") if arg is DEVICE else arg

    def _require_value(self, node: Node, expected: object) -> None:
        if isinstance(expected, Tensor):
            expected = self._constant(f"expected_{len(self.constants)}", expected)
        self._require_same(node, cast(Argument, expected))

    def _require_same(self, first: Argument, second: Argument) -> None:
        self._call(ops.require_same, first, second)

    def _call(self, function: Callable[..., object], *args: Argument) -> Node:
        return self.graph.call_function(function, args)

    def _constant(self, name: str, value: Tensor) -> Node:
        self.constants[name] = value
        node = self.graph.create_node("get_attr", name)
        set_local_info(node, LocalInfo(feed=ConstantFeed(name)))
        return node
