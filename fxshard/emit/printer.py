"""An fx graph as a Python function. Names from the model appear only in string literals and comments."""

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fxshard.core.local_graph import FeedKind, feed_of, local_info
from fxshard.core.torch_private import OpOverload
from fxshard.visualize.names import printable

HEADER = """import math
import operator

import torch

from fxshard.core import collectives
from fxshard.core import ops

aten = torch.ops.aten
"""
_INFIX = {operator.add: "+", operator.mul: "*", operator.floordiv: "//", operator.mod: "%", operator.eq: "=="}


def _callee(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target) if target.namespace == "aten" else f"torch.ops.{target}"
    module = (target.__module__ or "").rpartition(".")[2].lstrip("_")
    return target.__name__ if module == "builtins" else f"{module}.{target.__name__}"


def _name(node: Node) -> str:
    name = node.name.removesuffix("_default").replace("_default_", "_d")
    return (
        f"{name}_" if name in ("math", "operator", "torch", "collectives", "ops", "aten", "tensors") else name
    )


def _literal(arg: Any) -> str:
    if isinstance(arg, Node):
        if arg.op != "get_attr":
            return _name(arg)
        return str(arg.target) if feed_of(arg).kind is FeedKind.CALLABLE else f"tensors[{arg.target!r}]"
    if isinstance(arg, list):
        return f"[{', '.join(map(_literal, arg))}]"
    if isinstance(arg, tuple):
        return f"({', '.join(map(_literal, arg))}{',' * (len(arg) == 1)})"
    if isinstance(arg, float) and not math.isfinite(arg):
        return f"float({str(arg)!r})"
    return f"torch.device({str(arg)!r})" if isinstance(arg, torch.device) else repr(arg)


def _expression(node: Node) -> str:
    args = [*map(_literal, node.args), *(f"{key}={_literal(arg)}" for key, arg in node.kwargs.items())]
    if node.target is operator.getitem:
        return f"{args[0]}[{args[1]}]"
    return (
        f" {_INFIX[node.target]} ".join(args)
        if node.target in _INFIX
        else f"{_callee(node.target)}({', '.join(args)})"
    )


def function_source(name: str, graph: Graph, reads_tensors: bool = True) -> str:
    inputs = ["tensors"] * reads_tensors + [_name(node) for node in graph.nodes if node.op == "placeholder"]
    last_use = {x: node for node in graph.nodes for x in node.all_input_nodes}
    lines, module = [f"def {name}({', '.join(inputs)}):"], ""
    for node in graph.nodes:
        if node.op == "output":
            lines.append(f"    return {_literal(node.args[0])}")
        elif node.op == "call_function":
            if (path := local_info(node).module) not in (None, module):
                module = str(path)
                lines += ["", f"    # {printable(module) or 'the model'}"]
            done = [
                _name(x)
                for x in node.all_input_nodes
                if last_use[x] is node and local_info(x).module is not None
            ]
            line = f"{_name(node)} = " * bool(node.users) + _expression(node)
            lines.append(f"    {line}" + f"; del {', '.join(done)}" * bool(done))
    return "\n".join(lines) + "\n"


def inputs_source(graph: Graph) -> str:
    keys = [str(feed_of(node)) for node in graph.nodes if node.op == "placeholder"]
    return f"# What each argument after the tensors is.\nINPUTS = {keys!r}\n"
