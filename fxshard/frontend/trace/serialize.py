"""A trace as JSON's types, for planning: its constants' values and its guards are left out."""

import operator
from functools import cache
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from fxshard.core import ops
from fxshard.core.graph import (
    DEVICE,
    Info,
    ResultRole,
    Stored,
    Trace,
    Value,
    add_node,
    info,
    op_name,
    results,
)
from fxshard.core.sizes import FUNCTIONS, symbol
from fxshard.core.torch_private import OpOverload, size_functions

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class NotStorable(Exception):
    """The trace holds a Python object, such as an opaque module."""


def to_data(trace: Trace) -> dict[str, Any]:
    *nodes, _ = trace.graph.nodes
    position = {node: i for i, node in enumerate(nodes)}
    sizes: dict[Any, int] = {}
    values: dict[Value | None, int] = {}

    def stored(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [stored(item) for item in arg]
        if isinstance(arg, Node):
            return {"node": position[arg]}
        if isinstance(arg, sympy.Basic):
            return {"size": sizes.setdefault(arg, len(sizes))}
        if isinstance(arg, _TORCH_CONSTANTS):
            return {"torch": str(arg).removeprefix("torch.")}
        if arg is DEVICE:
            return {"device": 0}
        if isinstance(arg, bool | int | float | str | None):
            return arg
        raise NotStorable

    rows = []
    for node in nodes:
        about = info(node)
        kwargs = {key: stored(arg) for key, arg in node.kwargs.items()}
        made = values.setdefault(about.value, len(values))
        facts = about.module, about.parameter_free, about.alias, about.stored, about.leaf
        rows.append([node.op, _spelled(node.target), stored(node.args), kwargs, made, facts])
    return {
        "nodes": rows,
        "values": [each and stored([each.shape, each.dtype]) for each in values],
        "expressions": [_tree(size) for size in sizes],
        "results": stored(results(trace.graph)),
        **{name: getattr(trace, name) for name in ("roles", "sizes", "grad", "notes")},
    }


def from_data(data: dict[str, Any]) -> Trace:
    graph, nodes = Graph(), list[Node]()
    sizes = [_expression(tree) for tree in data["expressions"]]

    def loaded(arg: Any) -> Any:
        if isinstance(arg, list):
            return [loaded(item) for item in arg]
        if not isinstance(arg, dict):
            return arg
        ((kind, name),) = arg.items()
        if kind == "torch":
            if not isinstance(constant := vars(torch)[name], _TORCH_CONSTANTS):
                raise ValueError(name)
            return constant
        return nodes[name] if kind == "node" else sizes[name] if kind == "size" else DEVICE

    values = [each and Value(tuple(loaded(each[0])), loaded(each[1])) for each in data["values"]]
    for kind, target, args, kwargs, made, facts in data["nodes"]:
        target = _function(target) if kind == "call_function" else target
        named = {key: loaded(arg) for key, arg in kwargs.items()}
        module, parameter_free, alias, stored, leaf = facts
        about = Info(values[made], module, parameter_free, alias, stored and Stored(stored), leaf)
        nodes.append(add_node(graph, target, tuple(loaded(args)), about, **named))
    graph.output(tuple(loaded(data["results"])))
    notes = tuple((kind, message) for kind, message in data["notes"])
    return Trace(graph, tuple(map(ResultRole, data["roles"])), data["sizes"], grad=data["grad"], notes=notes)


def _spelled(target: Any) -> str:
    if isinstance(target, str) or (isinstance(target, OpOverload) and target.namespace == "aten"):
        return str(target)
    if target is operator.getitem or getattr(ops, getattr(target, "__name__", ""), None) is target:
        return op_name(target)
    raise NotStorable


@cache
def _function(name: str) -> Any:
    if name.startswith("aten."):
        _, packet, overload = name.split(".")
        return getattr(getattr(torch.ops.aten, packet), overload)
    return operator.getitem if name == "getitem" else vars(ops)[name]


def _tree(size: Any) -> Any:
    if size.is_Symbol:
        if size != symbol(size.name):  # a number that is no size
            raise NotStorable
        return size.name
    if size.is_Rational or size.is_Float:
        return ["Rational", int(size.p), int(size.q)] if size.is_Rational else float(size)
    if type(size).__name__ not in FUNCTIONS or _class(type(size).__name__) is not type(size):
        raise NotStorable
    return [type(size).__name__, *map(_tree, size.args)]


def _class(name: str) -> Any:
    return getattr(size_functions, name, None) or getattr(sympy, name, None)


def _expression(tree: Any) -> Any:
    if not isinstance(tree, list):
        return symbol(tree) if isinstance(tree, str) else sympy.Number(tree)
    if tree[0] != "Rational" and tree[0] not in FUNCTIONS:
        raise ValueError(tree[0])
    return _class(tree[0])(*map(_expression, tree[1:]))
