"""Makes ranks' graphs into one function of their feeds: a dict for each rank, by the graphs' keys."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from fxshard.core import collectives
from fxshard.core.graph import aten, drop_dead
from fxshard.core.local_graph import feed_of, local_info

Runner = Callable[..., list[tuple[Any, ...]]]

# torch's bindings take the same arguments, at a fraction of the overhead. That shows in decoding.
_BINDINGS: dict[Any, Any] = {
    aten.add.Tensor: torch.add, aten.mul.Tensor: torch.mul, aten.neg.default: torch.neg,
    aten.reshape.default: torch.reshape, aten.permute.default: torch.permute, aten.cat.default: torch.cat,
    aten.linear.default: nn.functional.linear, aten.matmul.default: torch.matmul,
    aten.rsqrt.default: torch.rsqrt, aten.pow.Tensor_Scalar: torch.pow, aten.mean.dim: torch.mean,
}  # fmt: skip


def lockstep(graphs: Sequence[Graph], wanted: Sequence[Sequence[bool]], together: bool) -> Runner:
    """With `together`, each graph runs up to its next collective, which becomes copies and sums.

    `wanted` says which of each graph's results to compute; the others are None.
    """
    merged = Graph()
    feeds = [merged.placeholder(f"feed_{rank}") for rank in range(len(graphs))]
    new: dict[Node, Any] = {}

    def advance(graph: Graph, feed: Node) -> Iterator[Node]:
        for node in graph.nodes:
            if node.op == "output" or (together and node.target in collectives.TOGETHER):
                yield node
            elif local_info(node).feed is None:
                new[node] = merged.node_copy(node, new.__getitem__)
                new[node].target = _BINDINGS.get(node.target, node.target)
            elif str(feed_of(node)).startswith(("received", "state")):  # taken out, to be freed after use
                new[node] = merged.call_method("pop", (feed, str(feed_of(node))))
            else:
                new[node] = merged.call_function(operator.getitem, (feed, str(feed_of(node))))

    for nodes in zip(*map(advance, graphs, feeds), strict=True):
        first = nodes[0]
        if first.op == "output":
            ends = [
                [new[x] if keep else None for x, keep in zip(n.args[0], w)] for n, w in zip(nodes, wanted)
            ]  # type: ignore[arg-type]
            merged.output(ends)
            continue
        settings = merged.node_copy(first, new.__getitem__)
        parts = [new[node.args[0]] for node in nodes]  # type: ignore[index]
        whole = merged.call_function(collectives.TOGETHER[first.target], (parts, *settings.args[1:-1]))
        merged.erase_node(settings)
        for node, feed in zip(nodes, feeds):
            new[node] = merged.call_method(
                "to", (whole, merged.call_function(operator.getitem, (feed, "device")))
            )
    drop_dead(merged)
    return GraphModule(nn.Module(), merged).forward
