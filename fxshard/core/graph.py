"""The IR that all passes read: a functional torch.fx graph of ATen ops, with an `Info` on every node.

Sizes among the arguments are sympy expressions, so no node computes one. `get_attr` nodes read a weight, a
cache entry or a constant. Weights and cache entries are read anew before each use, which is what ties a place
in the graph to a stage. passes/verify.py states the invariants.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache, lru_cache
from types import BuiltinFunctionType, FunctionType
from typing import Any, Protocol, TypeGuard, runtime_checkable

import torch
from torch.fx import Graph, Node
from torch.fx.node import Target

from fxshard.core import ops
from fxshard.core.sizes import Size, Sizes, concrete, product, symbols
from fxshard.core.torch_private import OpOverload, schema, set_arguments

aten = torch.ops.aten

# An argument of a node. Its type is whatever the op's schema says at run time, or a stand-in such as a size.
Arg = Any

# The names of symbols.
BATCH = "batch"  # the number of rows that a graph works on
ALL_ROWS = "all_rows"  # in a microbatch's graph, the number of rows in the whole batch
FIRST_ROW = "first_row"  # in a microbatch's graph, where its rows start in the whole batch
CHUNK_LENGTH = "chunk_length"  # in a chunk's graph, the number of the prompt's positions that it works on
FIRST_POSITION = "first_position"  # in a chunk's graph, where those start
HELD = "held_"  # starts the names of how much a microbatch holds of a tower's tensors, which may be nothing

TAKE_A_SHAPE = (aten.reshape.default, aten.expand.default)  # Their second argument is their result's shape.
_HAVE_EFFECTS = (ops.expect, ops.restore, ops.enter_block)
_NAMES_FOR_USERS: dict[Target, str] = {
    ops.batch_norm_step: "batch_norm",
    ops.place_features: "a write under a mask",
    ops.expert_linear: "the experts' product",
    ops.linear_by_expert: "the experts' product",
}
_NOMINAL_ROWS, _NOMINAL_LENGTH = 2, 4096
_INFO = "info"


class Device:
    """As an argument, this stands for the device of whichever rank runs the node."""

    def __repr__(self) -> str:
        return "device"


DEVICE = Device()


class Filling:
    """As an argument, this stands for the cache entries that a rank fills from one chunk to the next."""

    def __repr__(self) -> str:
        return "filling"


FILLING = Filling()


class Totals:
    """As an argument, this stands for what gives a microbatch the sums over its whole batch."""

    def __repr__(self) -> str:
        return "totals"


TOTALS = Totals()


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor's unsharded shape and dtype. Equal ones are mostly one object, so they hash by identity."""

    shape: tuple[Size, ...]
    dtype: torch.dtype

    def nbytes(self, sizes: Sizes) -> int:
        return product(concrete(self.shape, sizes)) * self.dtype.itemsize


class Stored(StrEnum):
    """What a `get_attr` node reads."""

    WEIGHT = "weight"
    CACHE = "cache"
    CONSTANT = "constant"  # buffers too


class ResultRole(StrEnum):
    """What one of a graph's results is for."""

    LOSS = "loss"
    OUTPUT = "output"
    CACHE = "cache"  # it stays on the ranks
    EFFECT = "effect"  # the new value of a tensor that the call writes


@dataclass(frozen=True)
class HeadExchange:
    """Marks attention for which a context group exchanges its positions for heads, and back again.

    The node's operands and its result have a rank's own positions.
    """

    cp: int
    queries: Size  # the whole lengths
    keys: Size


@dataclass(frozen=True)
class Info:
    """What is known of a node."""

    value: Value | None  # None for an op with several results, which `getitem` nodes take apart
    module: str  # the path of the module that it comes from
    # It follows from constants and from inputs that need no gradient, so any rank can compute it.
    parameter_free: bool = False
    alias: bool = False  # shares its first operand's memory
    stored: Stored | None = None  # for `get_attr`
    leaf: int | None = None  # for a placeholder: its position among the call's tensors and numbers
    repeats: Size = 1  # how often it runs; only a trace for planning has loops that are not unrolled
    exchange: HeadExchange | None = None


@dataclass(frozen=True, eq=False)
class Trace:
    """A graph, with what it takes to run it."""

    graph: Graph  # returns a flat tuple of tensors
    roles: tuple[ResultRole, ...]
    sizes: dict[str, int]  # the example's value of each symbol
    constants: dict[str, torch.Tensor] = field(default_factory=dict)  # buffers too
    # Symbols that depend on the inputs' values: a node's length in a dim, or with None its item.
    measured: dict[str, tuple[Node, int | None]] = field(default_factory=dict)
    grad: bool = False  # whether it runs with gradients on
    notes: tuple[tuple[str, str], ...] = ()  # (kind, message) of what the user should know
    # What the symbols for a microbatch's images and a rank's positions are priced at, in terms of the others.
    estimated: dict[str, Size] = field(default_factory=dict)


@runtime_checkable
class OpaqueTarget(Protocol):
    """The target of a node that calls a module which could not be traced."""

    @property
    def path(self) -> str: ...

    @property
    def module(self) -> torch.nn.Module: ...

    @property
    def random(self) -> bool: ...

    def __call__(self, shapes: Sequence[Sequence[int]], *tensors: torch.Tensor) -> list[torch.Tensor]: ...


# What is known of a node.


def has_info(node: Node) -> bool:
    return _INFO in node.meta


def info(node: Node) -> Info:
    return node.meta[_INFO]


def set_info(node: Node, node_info: Info) -> None:
    node.meta[_INFO] = node_info


def value(node: Node) -> Value:
    """Return the shape and dtype of a node that is one tensor."""
    return node.meta[_INFO].value


def shape(node: Node) -> tuple[Size, ...]:
    """Return the unsharded shape of a node that is one tensor."""
    return node.meta[_INFO].value.shape


def result_shape(node: Node) -> tuple[Size, ...]:
    """Return a node's shape or, if it has several results, that of the first one that is used."""
    result = info(node).value
    return result.shape if result else next((shape(user) for user in node.users), ())


def may_be_empty(node: Node) -> bool:
    """Return whether a node is part of a tower, of which a microbatch may hold nothing."""
    tensor = info(node).value
    return tensor is not None and any(
        name.startswith(HELD) for size in tensor.shape for name in symbols(size)
    )


def leaf_of(placeholder: Node) -> int:
    """Return an input's position among the call's tensors and numbers."""
    leaf = info(placeholder).leaf
    assert leaf is not None
    return leaf


@lru_cache(maxsize=1 << 14)
def nominal_elements(size: tuple[Size, ...]) -> int:
    """Return a shape's number of elements for a batch of two long rows.

    Choices that compare tensors use this, so that they come out alike for every call.
    """
    sizes = defaultdict(lambda: _NOMINAL_LENGTH, {BATCH: _NOMINAL_ROWS, ALL_ROWS: _NOMINAL_ROWS})
    try:
        return product(max(n, 0) for n in concrete(size, sizes))
    except ZeroDivisionError:  # The rows are taken in groups, as patches are.
        return product(max(n, 0) for n in concrete(size, defaultdict(lambda: _NOMINAL_LENGTH)))


# Building and walking graphs.


def add_node(graph: Graph, target: Target, args: tuple[Arg, ...], node_info: Info, **kwargs: Arg) -> Node:
    """Append a call or, if `target` is a name, a read of a stored tensor or an input."""
    kind = "call_function"
    if isinstance(target, str):
        kind = "get_attr" if node_info.stored else "placeholder"
    # Most of the cost of making a node is fx's search for a unique name, and for a SymInt in the arguments.
    node = graph.create_node(kind, target, name=f"n{len(graph.nodes)}")
    if args or kwargs:
        set_arguments(node, args, kwargs)
    set_info(node, node_info)
    return node


def substitute(arg: Arg, change: Callable[[Node], Arg]) -> Arg:
    """Return `arg` with each node replaced, in the order of `operands`."""
    if isinstance(arg, Node):
        return change(arg)
    if isinstance(arg, list | tuple):
        items = [substitute(item, change) for item in arg]
        return items if isinstance(arg, list) else tuple(items)
    return arg


def leaves(arg: object) -> Iterator[Arg]:
    """Yield the items of nested lists and tuples."""
    if isinstance(arg, list | tuple):
        for item in arg:
            yield from leaves(item)
    else:
        yield arg


def operands(node: Node) -> list[Node]:
    """Return a node's tensor arguments in order, with repeats. Keyword arguments never hold one."""
    tensors = []
    for arg in node.args:
        if isinstance(arg, Node):
            tensors.append(arg)
        elif isinstance(arg, list | tuple):
            tensors += [item for item in arg if isinstance(item, Node)]
    return tensors


def results(graph: Graph) -> tuple[Node, ...]:
    """Return the nodes that a graph returns."""
    return next(iter(reversed(graph.nodes))).args[0]


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """Return the nodes and all that they are computed from."""
    # The tracer asks this of a graph that is still growing, each time that the model reads a value. networkx
    # would need a copy of the graph for each question, which adds about 15% to the planning of a 32-layer
    # model with LayerDrop. Finished graphs use passes/dataflow.py.
    reached: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in reached:
            reached.add(node)
            pending += node.all_input_nodes
    return reached


def drop_dead(graph: Graph) -> None:
    """Erase the nodes that have no user and no effect."""
    for node in reversed(list(graph.nodes)):
        if not node.users and node.op not in ("output", "placeholder") and node.target not in _HAVE_EFFECTS:
            graph.erase_node(node)


# What a node calls.


@cache
def _defaults(op: OpOverload) -> dict[str, Arg]:
    return {argument.name: argument.default_value for argument in schema(op).arguments}


def arguments(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Arg]:
    """Return the arguments of a call of a torch op by their names in its schema, with the defaults."""
    defaults = _defaults(op)
    return defaults | dict(zip(defaults, args)) | dict(kwargs)


def named(node: Node) -> dict[str, Arg]:
    """Return the `arguments` of a node that calls a torch op."""
    assert isinstance(node.target, OpOverload)
    return arguments(node.target, node.args, node.kwargs)


@lru_cache(maxsize=1 << 10)
def op_name(target: Target) -> str:
    """Return the name that tables of ops use. Outside ATen it has its namespace, as in `mylib::mm`."""
    if not isinstance(target, OpOverload):
        return target if isinstance(target, str) else target.__name__
    name = target.overloadpacket.__name__
    return f"{target.namespace}::{name}" if is_custom(target) else name


def op_name_for_users(target: Target) -> str:
    """Return an op's name for a message. Users would not know the functions that tracing puts in a graph."""
    return "untraced code" if is_opaque(target) else _NAMES_FOR_USERS.get(target, op_name(target))


def is_custom(target: object) -> bool:
    """Return whether a node calls an op from outside ATen."""
    return isinstance(target, OpOverload) and target.namespace != "aten"


def is_opaque(target: object) -> TypeGuard[OpaqueTarget]:
    """Return whether a node calls a module that could not be traced."""
    if isinstance(target, (OpOverload, FunctionType, BuiltinFunctionType, str)):
        return False  # Checking a protocol is slow, and nearly every target is one of these.
    return isinstance(target, OpaqueTarget)


def is_random(target: object, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Return whether a call is known to draw random numbers."""
    if target is aten.scaled_dot_product_attention.default:
        return arguments(aten.scaled_dot_product_attention.default, args, kwargs)["dropout_p"] > 0
    if isinstance(target, OpOverload):
        return torch.Tag.nondeterministic_seeded in target.tags
    return is_opaque(target) and target.random


def may_draw(target: object, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Return whether an op needs a seed and must not be repeated. A custom op need not declare its draws."""
    return is_random(target, args, kwargs) or is_custom(target)


# Autograd.


def is_differentiable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def requiring_grad(graph: Graph, trainable: Callable[[Node], bool]) -> set[Node]:
    """Return the nodes that require grad, given which of the weights and inputs do."""
    requires_grad: set[Node] = set()
    for node in graph.nodes:
        if node.op in ("get_attr", "placeholder"):
            if trainable(node):
                requires_grad.add(node)
        elif node.op == "call_function" and node.target is not aten.detach.default:
            result = info(node).value
            can_have_grad = result is None or is_differentiable(result.dtype)
            if can_have_grad and not requires_grad.isdisjoint(node.all_input_nodes):
                requires_grad.add(node)
    return requires_grad


def starts_autograd(node: Node, trainable: set[str]) -> bool:
    """Return whether a weight or an input requires grad, given the names of the trainable weights."""
    return node.target in trainable if node.op == "get_attr" else not info(node).parameter_free
