"""A chunked run for the ranks of a stage that share a process."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node, map_arg

from fxshard.core.ops.chunked_runs import Layers, Share, together_in_chunks
from fxshard.core.torch_private import mortal_graph_module
from fxshard.runtime.backends.joint_collectives import JOINT


def in_chunks(layers: Layers, by_rank: Sequence[Sequence[Any]]) -> Sequence[Tensor]:
    """Return each rank's `ops.in_chunks`, given its arguments after the first."""
    chunk_length, most_whole, is_summed = by_rank[0][:3]
    shares = [Share(*arguments[3:]) for arguments in by_rank]
    return together_in_chunks(layers, chunk_length, most_whole, is_summed, shares)


def in_turns(by_rank: Sequence[Any], tp: int) -> GraphModule:
    """Return as one module the layers of some tensor groups. It takes their inputs one after another."""
    graph = Graph()
    inputs = [x for layers in by_rank for x in layers.graph.find_nodes(op="placeholder")]
    copies: dict[Node, Node] = {x: graph.placeholder(f"input_{index}") for index, x in enumerate(inputs)}
    for turn in zip(*([x for x in layers.graph.nodes if x not in copies] for layers in by_rank), strict=True):
        first, sources = turn[0], [copies[node.all_input_nodes[0]] for node in turn]
        if first.op == "output":
            graph.output(sources)
        elif first.target in JOINT:
            for start in range(0, len(turn), tp):
                group = turn[start : start + tp]
                settings = map_arg(group[0].args[1:-1], copies.__getitem__)  # between tensor and group
                outputs = graph.call_function(JOINT[first.target], (sources[start : start + tp], *settings))
                for index, node in enumerate(group):
                    copies[node] = graph.call_function(operator.getitem, (outputs, index))
        else:
            copies |= {node: graph.node_copy(node, copies.__getitem__) for node in turn}
    return mortal_graph_module(nn.Module(), graph)
