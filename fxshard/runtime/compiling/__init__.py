"""Runs a stage's function under torch.compile.

The function is cut into parts (cuts.py), each a run of one rank's ops that the compiler can trace
(traceable.py). Every other op runs eagerly between them, so the compiler itself never breaks a graph. Parts
that have the same ops, as those of a model's layers do, are compiled once (part.py).
"""

import operator
from collections.abc import Container, Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Graph, GraphModule, Node

from fxshard.core import ops, torch_private
from fxshard.core.graph import Trace
from fxshard.core.local_graph import CacheFeed, ConstantFeed, WeightFeed
from fxshard.core.sizes import FUNCTIONS
from fxshard.passes.to_local import RankGraph
from fxshard.runtime.backends import joint_collectives
from fxshard.runtime.backends.lockstep import StageFunction
from fxshard.runtime.compiling import dropout
from fxshard.runtime.compiling.cuts import Cuts, mark_as_one_run, run_of
from fxshard.runtime.compiling.part import Part, ReplayedPart, is_worth_compiling, outlined, region_of
from fxshard.runtime.compiling.traceable import is_traceable

# These do no work on a device, so they run before the part in which they would stand.
_BOOKKEEPING = {*FUNCTIONS.values(), round, operator.getitem, dropout.key_of}
_RECOMPUTING = (ops.recompute, joint_collectives.recompute)


class Compiler:
    """Compiles the functions of one program's stages."""

    def __init__(self, trace: Trace, requiring_grad: Container[Node], has_static_cache: bool) -> None:
        self._cuts = Cuts(trace, requiring_grad, limits_weights=not has_static_cache)
        self._has_static_cache = has_static_cache
        self._parts: dict[Hashable, Part] = {}  # by their code

    def prepare(self, local: RankGraph, rank: Hashable) -> None:
        """Change a rank's graph, before it takes turns with others, into one that `compiled` can take."""
        dropout.draw_by_key(local.graph)
        self._cuts.mark(local.graph, rank)
        for loop in local.graph.find_nodes(op="call_function", target=ops.in_chunks):
            layers = local.callables[str(loop.all_input_nodes[0].target)]
            assert isinstance(layers, GraphModule)
            mark_as_one_run(layers.graph, rank)

    def compiled(self, function: StageFunction) -> StageFunction:
        """Return a function with the same feeds and outputs. Each part is compiled when it first runs."""
        (values,) = function.graph.find_nodes(op="placeholder")
        assert function.graph.owning_module is not None
        builder = _Builder(function.graph.owning_module, self._parts, feeds=values.users)
        if self._has_static_cache and len(builder.calls) == 1:
            _replay(builder.calls[0], builder.callables, function)
        return replace(function, run=builder.module().forward)


def _replay(call: Node, callables: dict[str, Any], function: StageFunction) -> None:
    """Let a stage that is one part use CUDA graphs, given that part's call."""

    def stays_in_place(argument: Node) -> bool:
        is_feed = argument.op == "call_function" and argument.all_input_nodes[0].op == "placeholder"
        index = argument.args[1] if is_feed else None
        kinds = WeightFeed, ConstantFeed, CacheFeed
        return isinstance(index, int) and isinstance(function.feeds[index][1], kinds)

    part, *arguments = call.all_input_nodes
    static = [position for position, argument in enumerate(arguments) if stays_in_place(argument)]
    callables[str(part.target)] = ReplayedPart(callables[str(part.target)], static)


class _Builder:
    """Copies a module's graph, with one call in place of each part. `feeds` read the graph's arguments."""

    def __init__(self, source: GraphModule, parts: dict[Hashable, Part], feeds: Container[Node] = ()) -> None:
        self._source, self._parts, self._feeds = source, parts, feeds
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._open: dict[Hashable, list[Node]] = {}  # the nodes of each rank's next part
        self._open_runs: dict[Hashable, int] = {}
        self._rank_of: dict[Node, Hashable] = {}
        self.callables: dict[str, Any] = {}
        self.calls: list[Node] = []
        is_seeded = False  # Ops that draw from a generator stay with their seeding.
        for node in source.graph.nodes:
            is_seeded = node.target is ops.reseed or (is_seeded and node.target is not ops.restore)
            self._add(node, is_seeded)

    def module(self) -> GraphModule:
        return torch_private.mortal_graph_module(self.callables, self._graph)

    def _add(self, node: Node, is_seeded: bool) -> None:
        is_ready = all(x in self._copies for x in node.all_input_nodes)
        is_read = node.op in ("placeholder", "get_attr") or node in self._feeds
        if is_read or (is_ready and node.target in _BOOKKEEPING):
            self._copy(node)
        elif node.target is operator.getitem:
            self._join(node, self._rank_of[node.all_input_nodes[0]])
        elif not is_seeded and (run := self._run_of(node)):
            rank, number = run
            if self._open_runs.setdefault(rank, number) != number:
                self._close(rank)
                self._open_runs[rank] = number
            self._join(node, rank)
        else:
            for rank in list(self._open):
                self._close(rank)
            if node.target in _RECOMPUTING:
                self._compile_inside(node)
            self._copy(node)

    def _run_of(self, node: Node) -> tuple[Hashable, int] | None:
        """Return the run that a node is in, or None if it can't be in a part. A region must be in one run."""
        inside = [node]
        if node.target is ops.recompute:
            inside = [x for x in region_of(self._source, node).graph.nodes if x.op == "call_function"]
        if not all(map(is_traceable, inside)):
            return None
        runs = {run_of(x) for x in inside if x.target is not operator.getitem}
        return runs.pop() if len(runs) == 1 else None

    def _compile_inside(self, call: Node) -> None:
        """Have a region that is recomputed eagerly call compiled parts, and the same ones both times."""
        torch_private.prefer_oldest_compiled_version()
        name = str(call.all_input_nodes[0].target)
        self.callables[name] = _Builder(region_of(self._source, call), self._parts).module()

    def _join(self, node: Node, rank: Hashable) -> None:
        self._open.setdefault(rank, []).append(node)
        self._rank_of[node] = rank

    def _copy(self, node: Node) -> None:
        if node.op == "get_attr":
            self.callables[str(node.target)] = self._attribute(node)
        self._copies[node] = self._graph.node_copy(node, self._copies.__getitem__)

    def _attribute(self, node: Node) -> Any:
        """Return what a node reads. A loop over chunks runs eagerly, and its layers are compiled."""
        attribute = getattr(self._source, str(node.target))
        is_region = any(x.target in _RECOMPUTING and x.args[0] is node for x in node.users)
        if isinstance(attribute, GraphModule) and not is_region and any(map(run_of, attribute.graph.nodes)):
            return _Builder(attribute, self._parts).module()
        return attribute

    def _close(self, rank: Hashable) -> None:
        nodes = self._open.pop(rank, [])
        if is_worth_compiling(nodes):
            self._add_call(nodes)
        else:
            for node in nodes:
                self._copy(node)

    def _add_call(self, nodes: Sequence[Node]) -> None:
        module, inputs, outputs, code = outlined(self._source, nodes)
        if code not in self._parts:
            self._parts[code] = Part(module)
        name = f"part_{len(self.calls)}"
        self.callables[name] = self._parts[code]
        arguments = self._graph.create_node("get_attr", name), *(self._copies[x] for x in inputs)
        self.calls.append(call := self._graph.call_function(operator.call, arguments))
        for position, output in enumerate(outputs):
            self._copies[output] = self._graph.call_function(operator.getitem, (call, position))
