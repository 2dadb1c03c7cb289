"""Says where a rank's graph is cut although the compiler could go on. The ops between two cuts are a run.

A compiled part is one node in autograd's graph, which has two consequences:

- It gives all of its weights a gradient, if only zeros. So a run ends where its ops begin to serve other
  outputs. A head that the loss leaves out then gets none, and the optimizer leaves it alone.
- It holds its arguments until it returns, and makes all gradients before any is added to `.grad` or summed
  over the replicas. So a run ends with the first layer at which its weights have reached a limit.
"""

import operator
from collections.abc import Container, Hashable

from torch.fx import Graph, Node

from fxshard.core.graph import Stored, Trace, info, leaf_of, results, value
from fxshard.core.local_graph import (
    CacheFeed,
    DispatcherFeed,
    FetcherFeed,
    InputFeed,
    ReceivedFeed,
    WeightFeed,
    local_info,
)

RUN_WEIGHT_BYTES = 32 * 2**20  # unsharded, so that all ranks cut alike
_RUN = "run"
_MAY_HAVE_GRADIENTS = WeightFeed | ReceivedFeed | CacheFeed | FetcherFeed | DispatcherFeed


def run_of(node: Node) -> tuple[Hashable, int] | None:
    """Return an op's rank and the number of its run, or None for one that several ranks share."""
    return node.meta.get(_RUN)


def mark_as_one_run(graph: Graph, rank: Hashable) -> None:
    for node in graph.nodes:
        node.meta[_RUN] = rank, 0


class Cuts:
    """Marks the runs in the ranks' graphs of one trace."""

    def __init__(self, trace: Trace, requiring_grad: Container[Node], limits_weights: bool) -> None:
        weights = (x for x in trace.graph.find_nodes(op="get_attr") if info(x).stored is Stored.WEIGHT)
        self._bytes: dict[object, int] = {
            WeightFeed(str(x.target)): value(x).nbytes({}) for x in weights if limits_weights
        }
        inputs = trace.graph.find_nodes(op="placeholder")
        self._inputs_with_grad = {InputFeed(leaf_of(x)) for x in inputs if x in requiring_grad}
        self._has_several_gradients = sum(x in requiring_grad for x in results(trace.graph)) > 1

    def mark(self, graph: Graph, rank: Hashable) -> None:
        served = _outputs_served(graph) if self._has_several_gradients else {}
        number = weight_bytes = 0
        last: Node | None = None
        is_full = False
        computed = self._computed_from_weights(graph)
        for node in graph.nodes:
            node_info = local_info(node)
            if node in computed and node_info.module is not None and node.target is not operator.getitem:
                if last is not None:
                    is_full |= weight_bytes >= RUN_WEIGHT_BYTES and _layer_of(node) != _layer_of(last)
                    region = node_info.region
                    is_in_region = region is not None and region == local_info(last).region
                    if (is_full and not is_in_region) or served.get(node) != served.get(last):
                        number, weight_bytes, is_full = number + 1, 0, False
                weight_bytes += sum(self._bytes.get(local_info(x).feed, 0) for x in node.all_input_nodes)
                last = node
            node.meta[_RUN] = rank, number

    def _computed_from_weights(self, graph: Graph) -> set[Node]:
        """Return the nodes that may have a gradient. The others can be in any run."""
        computed: set[Node] = set()
        for node in graph.nodes:
            feed = local_info(node).feed
            is_source = isinstance(feed, _MAY_HAVE_GRADIENTS) or feed in self._inputs_with_grad
            if is_source or not computed.isdisjoint(node.all_input_nodes):
                computed.add(node)
        return computed


def _outputs_served(graph: Graph) -> dict[Node, int]:
    """Return the outputs that are computed from each node, as the bits of a number."""
    served = dict.fromkeys(graph.nodes, 0)
    for position, output in enumerate(results(graph)):
        served[output] |= 1 << position
    for node in reversed(graph.nodes):
        for operand in node.all_input_nodes:
            served[operand] |= served[node]
    return served


def _layer_of(node: Node) -> list[str]:
    """Return the path of the outermost entry of a list of modules that an op is in, such as `layers.3`."""
    names = (local_info(node).module or "").split(".")
    return next((names[: depth + 1] for depth, name in enumerate(names) if name.isdigit()), [])
