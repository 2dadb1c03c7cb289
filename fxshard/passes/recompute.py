"""Moves each recomputed region of a rank's graph into a module of its own, which runs under checkpointing."""

import operator
from collections import defaultdict
from typing import NamedTuple

from torch import nn
from torch.fx import Graph, GraphModule, Node

from fxshard.core import ops
from fxshard.core.local_graph import CallableFeed, LocalInfo, local_info, set_local_info
from fxshard.core.torch_private import mortal_graph_module
from fxshard.passes.to_local import RankGraph


class Outlined(NamedTuple):
    """Some nodes as a module, and the outer graph's nodes that it takes and returns."""

    module: GraphModule
    inputs: list[Node]
    outputs: list[Node]


def outline_regions(rank: RankGraph) -> RankGraph:
    """Return a rank's graph with one call of `ops.recompute` in place of each region."""
    regions: dict[int, list[Node]] = defaultdict(list)
    for node in rank.graph.nodes:
        if (number := local_info(node).region) is not None:
            regions[number].append(node)
    if not regions:
        return rank
    graph, callables = Graph(), dict(rank.callables)
    copies: dict[Node, Node] = {}
    for node in rank.graph.nodes:
        number = local_info(node).region
        if number is None:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        elif node is regions[number][-1]:  # What lies between a region's nodes never depends on them.
            name, outlined = f"recomputed_{len(callables)}", outline(regions[number])
            callables[name] = outlined.module
            module = graph.create_node("get_attr", name)
            set_local_info(module, LocalInfo(feed=CallableFeed(name)))
            call = graph.call_function(ops.recompute, (module, *(copies[x] for x in outlined.inputs)))
            for position, output in enumerate(outlined.outputs):
                copies[output] = graph.call_function(operator.getitem, (call, position))
    return RankGraph(graph, callables)


def outline(region: list[Node]) -> Outlined:
    """Return a module that computes some nodes. Their graph is left as it is."""
    inside = set(region)
    inputs = list(dict.fromkeys(x for node in region for x in node.all_input_nodes if x not in inside))
    outputs = [node for node in region if not inside.issuperset(node.users)]
    graph = Graph()
    copies = {x: graph.placeholder(x.name) for x in inputs}
    for node in region:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[x] for x in outputs))
    return Outlined(mortal_graph_module(nn.Module(), graph), inputs, outputs)
