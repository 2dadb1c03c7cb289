"""A trace as JSON's types, for planning: its constants' values and its guards are left out."""

import operator
from dataclasses import replace
from functools import cache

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
    set_info,
)
from fxshard.core.sizes import FUNCTIONS, symbol
from fxshard.core.torch_private import OpOverload, size_functions
from fxshard.frontend.load.config import Json
from fxshard.frontend.trace.aliases import Function, Tree

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class NotStorable(Exception):
    """The trace holds a Python object, such as an opaque module."""


def to_data(trace: Trace) -> dict[str, Json]:
    """Return a trace in JSON's types. Nodes, shapes and expressions are named by their positions."""
    *nodes, _ = trace.graph.nodes
    position = {node: index for index, node in enumerate(nodes)}
    sizes: dict[sympy.Basic, int] = {}
    values: dict[Value | None, int] = {}

    def encoded(arg: object) -> Json:
        if isinstance(arg, list | tuple):
            return [encoded(item) for item in arg]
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

    rows, repeats = [], []
    for node in nodes:
        node_info = info(node)
        kwargs = {key: encoded(arg) for key, arg in node.kwargs.items()}
        value_index = values.setdefault(node_info.value, len(values))
        facts = node_info.module, node_info.parameter_free, node_info.alias, node_info.stored, node_info.leaf
        rows.append([node.op, _target_name(node.target), encoded(node.args), kwargs, value_index, facts])
        if node_info.repeats != 1:
            repeats.append(encoded([node, node_info.repeats]))
    return {
        "nodes": rows,
        "repeats": repeats,
        "values": [None if value is None else encoded([value.shape, value.dtype]) for value in values],
        "expressions": [_expression_to_data(size) for size in sizes],
        "results": encoded(results(trace.graph)),
        **{name: getattr(trace, name) for name in ("roles", "sizes", "grad", "notes")},
    }


def from_data(data: dict[str, Json]) -> Trace:
    """Return the trace that `to_data` stored."""
    graph, nodes = Graph(), list[Node]()
    sizes = [_expression_from_data(tree) for tree in data["expressions"]]

    def decoded(arg: Json) -> Tree:
        if isinstance(arg, list):
            return [decoded(item) for item in arg]
        if not isinstance(arg, dict):
            return arg
        ((kind, name),) = arg.items()
        if kind == "torch":
            if not isinstance(constant := vars(torch)[name], _TORCH_CONSTANTS):
                raise ValueError(name)
            return constant
        if kind == "node":
            return nodes[name]
        return sizes[name] if kind == "size" else DEVICE

    def decoded_value(entry: list[Json] | None) -> Value | None:
        if entry is None:
            return None
        shape, dtype = decoded(entry)
        return Value(tuple(shape), dtype)

    values = [decoded_value(entry) for entry in data["values"]]
    for kind, target, args, kwargs, value_index, facts in data["nodes"]:
        target = _target_named(target) if kind == "call_function" else target
        named = {key: decoded(arg) for key, arg in kwargs.items()}
        module, parameter_free, alias, stored, leaf = facts
        node_info = Info(values[value_index], module, parameter_free, alias, stored and Stored(stored), leaf)
        nodes.append(add_node(graph, target, tuple(decoded(args)), node_info, **named))
    for node, repeats in decoded(data.get("repeats", [])):
        set_info(node, replace(info(node), repeats=repeats))
    graph.output(tuple(decoded(data["results"])))
    notes = tuple((kind, message) for kind, message in data["notes"])
    return Trace(graph, tuple(map(ResultRole, data["roles"])), data["sizes"], grad=data["grad"], notes=notes)


def _target_name(target: Function | str) -> str:
    if isinstance(target, str) or (isinstance(target, OpOverload) and target.namespace == "aten"):
        return str(target)
    if target is operator.getitem or getattr(ops, getattr(target, "__name__", ""), None) is target:
        return op_name(target)
    raise NotStorable


@cache
def _target_named(name: str) -> Function:
    if name.startswith("aten."):
        _, packet, overload = name.split(".")
        return getattr(getattr(torch.ops.aten, packet), overload)
    return operator.getitem if name == "getitem" else vars(ops)[name]


def _expression_to_data(size: sympy.Basic) -> Json:
    """Return a size as a symbol's name, a float, or a list of a function and its arguments."""
    if size.is_Symbol:
        if size != symbol(size.name):  # a number that is no size
            raise NotStorable
        return size.name
    if size.is_Rational:
        return ["Rational", int(size.p), int(size.q)]
    if size.is_Float:
        return float(size)
    if type(size).__name__ not in FUNCTIONS or _expression_class(type(size).__name__) is not type(size):
        raise NotStorable
    return [type(size).__name__, *map(_expression_to_data, size.args)]


def _expression_class(name: str) -> Function:
    return getattr(size_functions, name, None) or getattr(sympy, name, sympy.Basic)


def _expression_from_data(tree: Json) -> sympy.Basic:
    if not isinstance(tree, list):
        return symbol(tree) if isinstance(tree, str) else sympy.Number(tree)
    if tree[0] != "Rational" and tree[0] not in FUNCTIONS:
        raise ValueError(tree[0])
    return _expression_class(tree[0])(*map(_expression_from_data, tree[1:]))
