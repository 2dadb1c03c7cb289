"""An fx graph as a networkx graph, for questions of reachability and order."""

from collections.abc import Iterable

import networkx as nx
from torch.fx import Node


def dependency_graph(nodes: Iterable[Node]) -> nx.DiGraph:
    """Return a graph with an edge from each of these nodes to each of its operands, the last one first."""
    dependencies = nx.DiGraph()
    for node in nodes:
        dependencies.add_node(node)
        dependencies.add_edges_from((node, operand) for operand in reversed(node.all_input_nodes))
    return dependencies


def needed_for(dependencies: nx.DiGraph, nodes: Iterable[Node]) -> set[Node]:
    """Return the nodes and all that they are computed from."""
    return {node for layer in nx.bfs_layers(dependencies, list(nodes)) for node in layer}
