"""A trace's guards as a graph, so that emitted code refuses the inputs that it does not stand for."""

from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxshard.core import ops
from fxshard.core.graph import DEVICE, aten, leaf_of
from fxshard.core.local_graph import Feed, FeedKind, LocalInfo, set_local_info
from fxshard.core.sizes import fold
from fxshard.frontend.trace.run_model import Call
from fxshard.frontend.trace.tracer import TracedCall


def guard_graph(traces: TracedCall, call: Call) -> tuple[Graph, dict[str, Tensor]]:
    """It takes the call's tensors on the CPU, and returns (symbol, size) pairs. With its constants."""
    graph, guards = Graph(), traces.guards
    inputs = [graph.placeholder(leaf.name if leaf.name.isidentifier() else "input") for leaf in call.leaves]
    constants: dict[str, Tensor] = {}
    sizes: dict[str, Node] = {}
    new: dict[Node, Node] = {}

    def call_of(function: Any, *args: Any) -> Node:
        return graph.call_function(function, args)

    def require(a: Any, b: Any) -> None:
        call_of(ops.require_same, a, b)

    def constant(name: str, value: Tensor) -> Node:
        constants[name] = value
        node = graph.create_node("get_attr", name)
        set_local_info(node, LocalInfo(feed=Feed(FeedKind.CONSTANT, name)))
        return node

    def local(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [local(item) for item in arg]
        if isinstance(arg, sympy.Basic):
            return fold(arg, sizes.__getitem__, call_of)
        return new[arg] if isinstance(arg, Node) else torch.device("cpu") if arg is DEVICE else arg

    for x, leaf in zip(inputs, call.leaves):
        require(call_of(ops.outline_of, x), ops.outline_of(leaf.value))
    for leaf_index, dim, name in guards.slots:
        size = call_of(aten.sym_size.int, inputs[leaf_index], dim)
        if sizes.setdefault(name, size) is not size:
            require(size, sizes[name])
    for condition in guards.on_inputs:
        require(local(condition), True)
    for node in guards.probes:
        if node.op == "call_function":
            kwargs = {key: local(arg) for key, arg in node.kwargs.items()}
            new[node] = graph.create_node(node.op, node.target, tuple(local(node.args)), kwargs)
        else:
            target = str(node.target)
            new[node] = (
                inputs[leaf_of(node)]
                if node.op == "placeholder"
                else constant(target, traces.trace.constants[target])
            )
        for name, (origin, along) in guards.measured.items():
            if origin is node:
                sizes[name] = (
                    call_of(aten.item.default, new[node])
                    if along is None
                    else call_of(aten.sym_size.int, new[node], along)
                )
        if node in guards.expected:
            wanted = guards.expected[node]
            require(
                new[node],
                constant(f"expected_{len(constants)}", wanted) if isinstance(wanted, Tensor) else wanted,
            )
    for condition in guards.on_measured:
        require(local(condition), True)
    graph.output([(guards.spelled[name], size) for name, size in sizes.items()])
    return graph, constants
