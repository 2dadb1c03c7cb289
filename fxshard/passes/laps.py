"""Joins the graphs that a rank runs in the laps of the interleaved schedule, for users to read as one."""

from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Graph, Node

from fxshard.core.graph import results
from fxshard.core.local_graph import CallableFeed, ReceivedFeed, feed_of, local_info, set_local_info
from fxshard.passes.to_local import RankGraph


def join_laps(laps: Sequence[RankGraph]) -> RankGraph:
    """Return a graph that takes the arguments of one lap after the other, and gives their outputs so too.

    The tensors that the laps receive are numbered through.
    """
    if len(laps) == 1:
        return laps[0]
    joined, received = RankGraph(Graph()), 0
    copies: dict[Node, Node] = {}
    for node in (node for lap in laps for node in lap.graph.nodes if node.op == "placeholder"):
        copy = copies[node] = joined.graph.node_copy(node)
        copy.target = copy.name
        if isinstance(feed_of(node), ReceivedFeed):
            set_local_info(copy, replace(local_info(node), feed=ReceivedFeed(received)))
            received += 1
    for number, lap in enumerate(laps):
        for node in (node for node in lap.graph.nodes if node.op not in ("placeholder", "output")):
            copy = copies[node] = joined.graph.node_copy(node, copies.__getitem__)
            if isinstance(feed := local_info(node).feed, CallableFeed):
                name = copy.target = f"lap_{number}_{feed.name}"
                joined.callables[name] = lap.callables[feed.name]
                set_local_info(copy, replace(local_info(node), feed=CallableFeed(name)))
    joined.graph.output(tuple(copies[node] for lap in laps for node in results(lap.graph)))
    return joined
