"""The traced graph that all passes read.

It is a functional torch.fx graph of ATen ops. Sizes among the arguments are sympy expressions, so no
node computes one. `get_attr` nodes read a weight, a cache entry or a constant; weights and cache
entries are read anew before each use, which is what ties a place in the graph to a stage.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node

from fxshard.core import ops
from fxshard.core.sizes import Size, Sizes, concrete, product
from fxshard.core.torch_private import OpOverload, schema

aten = torch.ops.aten
BATCH = "batch"  # the rows that a graph works on
ALL_ROWS = "all_rows"  # in a microbatch's graph, the rows of the whole batch
FIRST_ROW = "first_row"
_EFFECTS = (ops.expect, ops.restore)


class Device:
    """Stands for the device of whichever rank runs a node."""


DEVICE = Device()


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor's unsplit shape. Equal values of one trace are mostly one object, so they hash fast."""

    shape: tuple[Size, ...]
    dtype: torch.dtype

    def nbytes(self, sizes: Sizes) -> int:
        return product(concrete(self.shape, sizes)) * self.dtype.itemsize


class Stored(StrEnum):
    """What a `get_attr` node reads."""

    WEIGHT = "weight"
    CACHE = "state"
    CONSTANT = "constant"  # buffers too


class ResultRole(StrEnum):
    LOSS = "loss"
    OUTPUT = "output"
    CACHE = "state"  # it stays on the ranks
    EFFECT = "effect"  # the new value of a tensor that the call writes


@dataclass(frozen=True)
class Info:
    """What is known of a node, under `node.meta["info"]`."""

    value: Value | None  # None for an op with several results, which `getitem` nodes take apart
    module: str
    parameter_free: bool = False  # follows from the inputs and constants alone, so any rank can compute it
    alias: bool = False  # shares its first operand's memory
    stored: Stored | None = None  # for `get_attr`
    leaf: int | None = None  # for a placeholder: its position among the call's tensors and numbers


@dataclass(frozen=True, eq=False)
class Trace:
    graph: Graph  # returns a flat tuple of tensors
    roles: tuple[ResultRole, ...]
    sizes: dict[str, int]  # the example's value of each symbol
    constants: dict[str, torch.Tensor] = field(default_factory=dict)  # buffers too
    # Symbols that depend on the inputs' values: a node's length in a dimension, or with None its item.
    measured: dict[str, tuple[Node, int | None]] = field(default_factory=dict)
    grad: bool = False
    notes: tuple[tuple[str, str], ...] = ()  # (kind, message) of what the user should know


@cache
def nominal_elements(size: tuple[Size, ...]) -> int:
    """At two long rows. Choices that compare tensors use this, to come out alike for every call."""
    sizes = defaultdict(lambda: 4096, {BATCH: 2, ALL_ROWS: 2})
    return product(max(n, 0) for n in concrete(size, sizes))


def info(node: Node) -> Info:
    return node.meta["info"]


def leaf_of(placeholder: Node) -> int:
    leaf = info(placeholder).leaf
    assert leaf is not None
    return leaf


def value(node: Node) -> Value:
    return node.meta["info"].value


def shape(node: Node) -> tuple[Size, ...]:
    return node.meta["info"].value.shape


def add_node(graph: Graph, target: Any, args: tuple[Any, ...], about: Info, **kwargs: Any) -> Node:
    kind = "call_function" if callable(target) else "get_attr" if about.stored else "placeholder"
    # Unique names spare fx its search for one, which is most of the cost of making a node.
    node = graph.create_node(kind, target, args, kwargs, name=f"n{len(graph.nodes)}")
    node.meta["info"] = about
    return node


def substitute(arg: Any, change: Callable[[Node], Any]) -> Any:
    """`arg` with each node replaced, in the order of `operands`."""
    if isinstance(arg, Node):
        return change(arg)
    if isinstance(arg, list | tuple):
        items = [substitute(item, change) for item in arg]
        return items if isinstance(arg, list) else tuple(items)
    return arg


def leaves(arg: Any) -> Iterator[Any]:
    if isinstance(arg, list | tuple):
        for item in arg:
            yield from leaves(item)
    else:
        yield arg


def operands(node: Node) -> list[Node]:
    """Tensor arguments in order, with repeats. Keyword arguments never hold one."""
    found = []
    for arg in node.args:
        if isinstance(arg, Node):
            found.append(arg)
        elif isinstance(arg, list | tuple):
            found += [item for item in arg if isinstance(item, Node)]
    return found


def results(graph: Graph) -> tuple[Node, ...]:
    return next(iter(reversed(graph.nodes))).args[0]


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def drop_dead(graph: Graph) -> None:
    for node in reversed(list(graph.nodes)):
        if not node.users and node.op not in ("output", "placeholder") and node.target not in _EFFECTS:
            graph.erase_node(node)


@cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in schema(op).arguments}


def arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An ATen call's arguments by their names in its schema."""
    defaults = _defaults(op)
    return defaults | dict(zip(defaults, args)) | kwargs


def named(node: Node) -> dict[str, Any]:
    return arguments(node.target, node.args, node.kwargs)


@cache
def op_name(target: Any) -> str:
    """Return the name that tables of ops use. Outside ATen it has its namespace, as in `mylib::mm`."""
    if not isinstance(target, OpOverload):
        return target.__name__
    name = target.overloadpacket.__name__
    return f"{target.namespace}::{name}" if is_custom(target) else name


def is_custom(target: Any) -> bool:
    """Return whether a node calls an op from outside ATen, of which only the schema is known."""
    return isinstance(target, OpOverload) and target.namespace != "aten"


def is_opaque(target: Any) -> bool:
    """Whether a node calls a module that could not be traced."""
    return not isinstance(target, OpOverload) and hasattr(target, "random")


def is_random(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if target is aten.scaled_dot_product_attention.default:
        return arguments(target, args, kwargs)["dropout_p"] > 0
    if isinstance(target, OpOverload):
        return torch.Tag.nondeterministic_seeded in target.tags
    return getattr(target, "random", False)


def may_draw(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether an op needs a seed and must not be repeated. A custom op need not declare its draws."""
    return is_random(target, args, kwargs) or is_custom(target)


def requiring_grad(graph: Graph, trainable: Callable[[Node], bool]) -> set[Node]:
    """The nodes that autograd follows, given the weights and inputs that it starts from."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.op in ("get_attr", "placeholder"):
            if trainable(node):
                found.add(node)
        elif node.op == "call_function" and node.target is not aten.detach.default:
            made = info(node).value
            floating = made is None or made.dtype.is_floating_point or made.dtype.is_complex
            if floating and any(source in found for source in node.all_input_nodes):
                found.add(node)
    return found


def starts_autograd(node: Node, trainable: set[str]) -> bool:
    """Of a weight or an input."""
    return node.target in trainable if node.op == "get_attr" else not info(node).parameter_free
