"""The ranks' graphs as GraphModules that hold their weights."""

from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from fxshard.core.local_graph import feed_of
from fxshard.core.torch_private import children, set_parameter
from fxshard.runtime.program_cache import Program


def graph_module(
    program: Program, stage: int, member: int, weights: dict[str, nn.Parameter], constant: Any
) -> GraphModule:
    """It has all of the rank's weights, also those that this graph does not read."""
    made = program.graph(stage, member)
    attributes: dict[str, Any] = {**made.callables, **weights}
    for node in made.graph.find_nodes(op="get_attr"):
        if str(feed_of(node)).startswith("constant:"):
            attributes[node.target] = constant(program.trace.constants[node.target])
    for node in made.graph.find_nodes(op="placeholder"):
        node.meta["key"] = str(feed_of(node))  # by which callers of a rank's graph tell its arguments
    module = GraphModule(attributes, made.graph, "Rank")
    for name, weight in weights.items():
        _attach(module, name, weight)
    return module


def _attach(root: nn.Module, name: str, weight: Tensor) -> None:
    """Put a parameter at a dotted path, making the modules on the way."""
    *parents, last = name.split(".")
    for part in parents:
        if part not in children(root):
            children(root)[part] = nn.Module()
        root = children(root)[part]
    set_parameter(root, last, weight)
