"""Prints the IR as text. Nodes are numbered by position and no address shows, so the text is stable."""

from collections.abc import Mapping, Sequence

from torch.fx import Graph, GraphModule, Node

from fxshard.core.graph import Value, has_info, info, op_name, results
from fxshard.core.local_graph import local_info
from fxshard.core.sharding import LOCAL_SHAPE, PerRank, has_sharding, sharding_of
from fxshard.passes.pipeline import StageGraph
from fxshard.passes.to_local import RankGraph

_Names = Mapping[Node, str]


def format_graph(graph: Graph) -> str:
    """Return one line for each node, with its shape and its sharding where it has them."""
    names = _names(graph)
    return "".join(f"{_format_node(node, names)}\n" for node in graph.nodes)


def format_stages(graph: Graph, stages: Sequence[StageGraph]) -> str:
    """Return each stage's nodes, under the names that they have in the whole graph."""
    names, graph_results = _names(graph), results(graph)
    lines = []
    for number, stage in enumerate(stages):
        lines.append(f"stage {number}:")
        if number and stage.tp != stages[number - 1].tp:
            lines += [f"  receive {_format_node(node, names)}" for node in stage.received]
        elif stage.received:
            lines.append(f"  receive {_format_args(stage.received, names)}")
        for node in stage.nodes:
            region = f"  (recomputed in region {stage.regions[node]})" if node in stage.regions else ""
            lines.append(f"  {_format_node(node, names)}{region}")
        if stage.sent:
            lines.append(f"  send {_format_args(stage.sent, names)}")
        if stage.results:
            lines.append(f"  return {_format_args([graph_results[i] for i in stage.results], names)}")
    return "".join(f"{line}\n" for line in lines)


def format_rank_graph(rank: RankGraph) -> str:
    """Return a rank's graph, followed by the graphs of its recomputed regions."""
    text = format_graph(rank.graph)
    for name, region in rank.callables.items():
        if isinstance(region, GraphModule):
            text += f"\n{name}:\n{format_graph(region.graph)}"
    return text


def format_node(node: Node) -> str:
    """Return a node's line of `format_graph`."""
    return _format_node(node, _names(node.graph))


def _names(graph: Graph) -> _Names:
    return {node: f"%{position}" for position, node in enumerate(graph.nodes)}


def _format_node(node: Node, names: _Names) -> str:
    if node.op == "output":
        return f"return {_format_args(results(node.graph), names)}"
    line = f"{names.get(node, '%?')} = {_format_source(node, names)}"
    if has_info(node) and (tensor := info(node).value):
        line += f": {_format_value(tensor)}"
    return f"{line} {sharding_of(node)}" if has_sharding(node) else line


def _format_source(node: Node, names: _Names) -> str:
    if node.op == "call_function":
        keywords = [f"{name}={_format_arg(arg, names)}" for name, arg in node.kwargs.items()]
        return (
            f"{op_name(node.target)}({', '.join([*(_format_arg(x, names) for x in node.args), *keywords])})"
        )
    if feed := local_info(node).feed:
        return str(feed)
    stored = info(node).stored if has_info(node) else None
    return f"{stored or 'input'}:{node.target}"


def _format_args(args: Sequence[object], names: _Names) -> str:
    return ", ".join(_format_arg(arg, names) for arg in args)


def _format_arg(arg: object, names: _Names) -> str:
    if isinstance(arg, Node):
        return names.get(arg, "%?")
    if isinstance(arg, list | tuple):
        return f"[{_format_args(arg, names)}]"
    if arg is LOCAL_SHAPE:
        return "local_shape"
    if isinstance(arg, PerRank):
        by_rank = [_format_arg(item, names) for item in arg.values]
        return by_rank[0] if len(set(by_rank)) == 1 else f"<{' | '.join(by_rank)}>"
    return repr(arg)


def _format_value(tensor: Value) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(map(str, tensor.shape))}]"
