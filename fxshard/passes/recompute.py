"""Moves each recomputed region of a rank's graph into a module of its own, run under checkpointing."""

import operator

from torch import nn
from torch.fx import Graph, GraphModule, Node

from fxshard.core import ops
from fxshard.passes.localise import RankGraph


def outline_regions(rank: RankGraph) -> RankGraph:
    regions: dict[int, list[Node]] = {}
    for node in rank.graph.nodes:
        if node.meta.get("region") is not None:
            regions.setdefault(node.meta["region"], []).append(node)
    if not regions:
        return rank
    made = RankGraph(Graph(), dict(rank.callables))
    new: dict[Node, Node] = {}
    for node in rank.graph.nodes:
        region = regions.get(node.meta.get("region"))
        if region is None:
            new[node] = made.graph.node_copy(node, new.__getitem__)
        elif node is region[-1]:  # what lies between a region's nodes never depends on them
            name = f"recomputed_{len(made.callables)}"
            made.callables[name], taken, given = _extract(region)
            block = made.graph.create_node("get_attr", name)
            block.meta["key"] = f"callable:{name}"
            call = made.graph.call_function(ops.recompute, (block, *(new[x] for x in taken)))
            new |= {x: made.graph.call_function(operator.getitem, (call, i)) for i, x in enumerate(given)}
    return made


def _extract(region: list[Node]) -> tuple[GraphModule, list[Node], list[Node]]:
    inside = set(region)
    taken = list(dict.fromkeys(x for node in region for x in node.all_input_nodes if x not in inside))
    given = [node for node in region if not inside.issuperset(node.users)]
    graph = Graph()
    new = {x: graph.placeholder(x.name) for x in taken}
    for node in region:
        new[node] = graph.node_copy(node, new.__getitem__)
    graph.output(tuple(new[x] for x in given))
    return GraphModule(nn.Module(), graph), taken, given
