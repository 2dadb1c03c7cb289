"""An fx graph as a Python function. Names from the model appear only in string literals and comments."""

import math
import operator

import torch
from torch.fx import Graph, Node
from torch.fx.node import Target

from fxshard.core import ops
from fxshard.core.local_graph import CallableFeed, feed_of, local_info
from fxshard.core.torch_private import OpOverload
from fxshard.visualize.names import printable

HEADER = """import math
import operator

import torch

from fxshard.core import collectives
from fxshard.core import context_collectives
from fxshard.core import cross_mesh
from fxshard.core import ops
from fxshard.core.encoding import Encoding

aten = torch.ops.aten
"""
# These names are taken in emitted code.
_RESERVED = (
    "math",
    "operator",
    "torch",
    "collectives",
    "context_collectives",
    "cross_mesh",
    "ops",
    "aten",
    "tensors",
)
_INFIX = {operator.add: "+", operator.mul: "*", operator.floordiv: "//", operator.mod: "%", operator.eq: "=="}


def _callee(target: Target) -> str:
    """Return the name of a function under the imports of HEADER."""
    if isinstance(target, OpOverload):
        return str(target) if target.namespace == "aten" else f"torch.ops.{target}"
    assert callable(target)
    if getattr(ops, target.__name__, None) is target:
        return f"ops.{target.__name__}"
    module = (target.__module__ or "").rpartition(".")[2].lstrip("_")
    return target.__name__ if module == "builtins" else f"{module}.{target.__name__}"


def _variable(node: Node) -> str:
    name = node.name.removesuffix("_default").replace("_default_", "_d")
    return f"{name}_" if name in _RESERVED else name


def _literal(arg: object) -> str:
    if isinstance(arg, Node):
        if arg.op != "get_attr":
            return _variable(arg)
        return str(arg.target) if isinstance(feed_of(arg), CallableFeed) else f"tensors[{arg.target!r}]"
    if isinstance(arg, list):
        return f"[{', '.join(map(_literal, arg))}]"
    if isinstance(arg, tuple):
        items = ", ".join(map(_literal, arg))
        return f"({items},)" if len(arg) == 1 else f"({items})"
    if isinstance(arg, float) and not math.isfinite(arg):
        return f"float({str(arg)!r})"
    return f"torch.device({str(arg)!r})" if isinstance(arg, torch.device) else repr(arg)


def _expression(node: Node) -> str:
    args = [*map(_literal, node.args), *(f"{key}={_literal(arg)}" for key, arg in node.kwargs.items())]
    if node.target is operator.getitem:
        return f"{args[0]}[{args[1]}]"
    if node.target in _INFIX:
        return f" {_INFIX[node.target]} ".join(args)
    return f"{_callee(node.target)}({', '.join(args)})"


def function_source(name: str, graph: Graph, reads_tensors: bool = True) -> str:
    """Return a graph as a function. With `reads_tensors` it first takes a dict of weights and constants."""
    parameters = [_variable(node) for node in graph.nodes if node.op == "placeholder"]
    if reads_tensors:
        parameters.insert(0, "tensors")
    last_user = {operand: node for node in graph.nodes for operand in node.all_input_nodes}
    lines = [f"def {name}({', '.join(parameters)}):"]
    current_module = ""
    for node in graph.nodes:
        if node.op == "output":
            lines.append(f"    return {_literal(node.args[0])}")
        elif node.op == "call_function":
            module = local_info(node).module
            if module is not None and module != current_module:
                current_module = module
                lines += ["", f"    # {printable(module) or 'the model'}"]
            lines.append(f"    {_statement(node, last_user)}")
    return "\n".join(lines) + "\n"


def _statement(node: Node, last_user: dict[Node, Node]) -> str:
    """Return the line that computes a node, and frees the tensors that nothing reads after it."""
    statement = f"{_variable(node)} = {_expression(node)}" if node.users else _expression(node)
    dead = [
        _variable(operand)
        for operand in node.all_input_nodes
        if last_user[operand] is node and local_info(operand).module is not None
    ]
    return f"{statement}; del {', '.join(dead)}" if dead else statement


def inputs_source(graph: Graph) -> str:
    """Return the lines that tell run.py what to pass to a graph."""
    keys = [str(feed_of(node)) for node in graph.nodes if node.op == "placeholder"]
    return f"# What each argument after the tensors is.\nINPUTS = {keys!r}\n"
