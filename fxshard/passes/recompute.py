"""Moves each recomputed region of a rank's graph into a module of its own, run under checkpointing."""

import operator

from torch import nn
from torch.fx import Graph, GraphModule, Node

from fxshard.core import ops
from fxshard.core.local_graph import Feed, FeedKind, LocalInfo, local_info, set_local_info
from fxshard.passes.to_local import RankGraph


def outline_regions(rank: RankGraph) -> RankGraph:
    regions: dict[int | None, list[Node]] = {}
    for node in rank.graph.nodes:
        if (number := local_info(node).region) is not None:
            regions.setdefault(number, []).append(node)
    if not regions:
        return rank
    made = RankGraph(Graph(), dict(rank.callables))
    new: dict[Node, Node] = {}
    for node in rank.graph.nodes:
        region = regions.get(local_info(node).region)
        if region is None:
            new[node] = made.graph.node_copy(node, new.__getitem__)
        elif node is region[-1]:  # what lies between a region's nodes never depends on them
            name = f"recomputed_{len(made.callables)}"
            made.callables[name], taken, given = _extract(region)
            block = made.graph.create_node("get_attr", name)
            set_local_info(block, LocalInfo(feed=Feed(FeedKind.CALLABLE, name)))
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
