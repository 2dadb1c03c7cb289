"""Some ops of one rank as a function of their own, which runs under torch.compile."""

import operator
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from fxshard.core import ops, torch_private
from fxshard.core.errors import FxshardWarning, first_line
from fxshard.core.graph import op_name
from fxshard.runtime.compiling.traceable import as_argument, for_compiler

# A part has a compiled version for each device and dtype, with and without gradients, and for sizes of 1.
_MOST_VERSIONS = 128
_VIEWS = {"getitem", "reshape", "permute", "expand", "slice", "select", "detach"}


class Outlined(NamedTuple):
    """Some nodes as a module, and the nodes of the outer graph that it takes and returns."""

    module: GraphModule
    inputs: list[Node]
    outputs: list[Node]
    code: Hashable  # equal for modules that compute the same


def region_of(module: GraphModule, call: Node) -> GraphModule:
    """Return the region that one of a module's nodes recomputes."""
    return getattr(module, str(call.all_input_nodes[0].target))


def is_worth_compiling(nodes: Sequence[Node]) -> bool:
    """Return whether there is anything to fuse."""
    working = [node for node in nodes if op_name(node.target) not in _VIEWS]
    return len(working) > 1 or any(node.target is ops.recompute for node in working)


def outlined(source: GraphModule, nodes: Sequence[Node]) -> Outlined:
    """Return some of a module's nodes as another, whose names do not tell where they were."""
    inside = set(nodes)
    operands = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    inputs = [x for x in operands if x.op != "get_attr"]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph, regions = Graph(), dict[str, Outlined]()
    copies = {x: graph.placeholder(f"x{position}") for position, x in enumerate(inputs)}
    for node in nodes:
        if node.target is ops.recompute:
            name = f"region_{len(regions)}"
            regions[name] = _renamed(region_of(source, node))
            copies[node.all_input_nodes[0]] = graph.create_node("get_attr", name)
        copies[node] = _copy(graph, node, copies)
    graph.output(tuple(copies[x] for x in outputs))
    module = torch_private.mortal_graph_module({name: x.module for name, x in regions.items()}, graph)
    return Outlined(module, inputs, outputs, (module.code, *(x.code for x in regions.values())))


def _renamed(region: GraphModule) -> Outlined:
    graph, copies = Graph(), dict[Node, Node]()
    for node in region.graph.nodes:
        is_input = node.op == "placeholder"
        copies[node] = graph.placeholder(f"x{len(copies)}") if is_input else _copy(graph, node, copies)
    module = torch_private.mortal_graph_module({}, graph)
    return Outlined(module, [], [], module.code)


def _copy(graph: Graph, node: Node, copies: dict[Node, Node]) -> Node:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
    return graph.create_node(node.op, node.target, args, kwargs, name=f"n{len(copies)}")


def _checkpointed(region: Callable[..., Any], *args: Any) -> Any:
    """The compiler knows `checkpoint`, and makes the region's tensors again in its backward graph."""
    return checkpoint(region, *args, use_reentrant=False)


def _as_traced(module: GraphModule) -> GraphModule:
    """Return a copy of a module that calls what the compiler can trace."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        if node.op == "call_function":
            node.target = _checkpointed if node.target is ops.recompute else for_compiler(node.target)
    regions = {name: _as_traced(x) for name, x in module.named_children() if isinstance(x, GraphModule)}
    return torch_private.mortal_graph_module(regions, graph)


class Part:
    """Calls a module under torch.compile, or eagerly if that fails, with the same collectives and masks.

    It is compiled for the first call's sizes, and then for any value of those that have changed.
    """

    def __init__(self, module: GraphModule, mode: str | None = None) -> None:
        self.module = module
        self._compiled: Callable[..., Any] | None = torch.compile(
            _as_traced(module).forward, fullgraph=True, mode=mode
        )

    def __call__(self, *args: Any) -> Any:
        return self.run(args, list(map(as_argument, args)))

    def run(self, args: Sequence[Any], for_compiled: Sequence[Any]) -> Any:
        if self._compiled is not None:
            try:
                with torch_private.compile_settings(_MOST_VERSIONS):
                    return self._compiled(*for_compiled)
            except torch_private.compile_errors() as error:
                cause = first_line(error)
            outputs = self.module.forward(*args)  # If the arguments are at fault, this says how.
            self._compiled = None
            message = f"torch.compile failed on a part of the model, which runs without it: {cause}"
            warnings.warn(message, FxshardWarning, stacklevel=2)
            return outputs
        return self.module.forward(*args)


class ReplayedPart:
    """Runs a part as a CUDA graph if it is on a GPU. The arguments at the `static` positions never move."""

    def __init__(self, part: Part, static: Sequence[int]) -> None:
        self._part, self._static = part, static
        self._on_gpu: Part | None = None

    def __call__(self, *args: Any) -> Any:
        if not any(args[position].is_cuda for position in self._static):
            return self._part(*args)
        self._on_gpu = self._on_gpu or Part(self._part.module, mode="reduce-overhead")
        arguments = list(map(as_argument, args))
        static = [arguments[position] for position in self._static]
        for x in static:
            torch_private.mark_static_address(x)
        addresses = set(map(operator.methodcaller("data_ptr"), static))
        torch.compiler.cudagraph_mark_step_begin()
        outputs = self._on_gpu.run(args, arguments)
        # The next replay overwrites what this one has returned.
        return torch_private.tree_map_only(
            Tensor, lambda x: x if x.data_ptr() in addresses else x.clone(), outputs
        )
