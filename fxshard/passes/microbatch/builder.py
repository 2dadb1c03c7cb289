"""Builds a microbatch's graph. What is parameter-free is taken from the whole batch, so that it is exact."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

import networkx as nx
import sympy
from torch.fx import Graph, Node
from torch.fx.node import Target

from fxshard.core import ops
from fxshard.core.graph import (
    ALL_ROWS,
    BATCH,
    FIRST_ROW,
    TAKE_A_SHAPE,
    Arg,
    Info,
    Value,
    add_node,
    aten,
    info,
    may_draw,
    operands,
    shape,
    value,
)
from fxshard.core.sharding import BatchShard, through_reshape
from fxshard.core.sizes import Size, product, ratio, symbol, symbols
from fxshard.passes.dataflow import dependency_graph
from fxshard.passes.op_table import rule_of

# The symbol for the rows of the traced graph stands for those of the microbatch in the new one.
ROWS, TOTAL_ROWS, START_ROW = symbol(BATCH), symbol(ALL_ROWS), symbol(FIRST_ROW)
FRACTION = ROWS / TOTAL_ROWS  # of the batch that the microbatch is


class BatchCoupled(Exception):
    """An op mixes the rows of a batch."""


class Merge(Enum):
    """How a tensor that has no rows of its own relates to the whole batch's."""

    SAME = "the same in every microbatch"
    SUM = "the microbatches' values add up to it"


@dataclass(frozen=True)
class PickedRows:
    """Rows that an index chose. Every microbatch has all entries, but only some of them are real there."""

    dim: int
    is_real: Node  # a flag for each entry


Rows = BatchShard | PickedRows
State = Rows | Merge  # how a tensor of the microbatch relates to the whole batch's


class Rewritten(NamedTuple):
    """What a traced node became."""

    node: Node
    state: State


def batch_dim(rows: Rows) -> int | None:
    """Return the dim that is shorter in a microbatch than in the whole batch, if there is one."""
    return rows.dim if isinstance(rows, BatchShard) else None


def has_rows(node: Node) -> bool:
    """Return whether a node's shape depends on the size of the batch."""
    return any(BATCH in symbols(size) for size in shape(node))


def of_whole_batch(size: Size) -> Size:
    """Return a traced size so that it still counts the whole batch in the microbatch's graph."""
    return size.xreplace({ROWS: TOTAL_ROWS}) if isinstance(size, sympy.Basic) else size


@lru_cache(maxsize=1 << 12)
def in_microbatch(traced: Value, dim: int | None) -> Value:
    """Return a value with a microbatch's rows in `dim`. Wherever else the batch counts, it is the whole."""
    sizes = [of_whole_batch(size) for size in traced.shape]
    if dim is not None and dim < len(sizes):
        sizes[dim] = product((ROWS, _exact_ratio(traced.shape[dim], ROWS)))
    return Value(tuple(sizes), traced.dtype)


def _exact_ratio(size: Size, divisor: Size) -> Size:
    quotient = ratio(size, divisor)
    if quotient is None:
        raise BatchCoupled(f"a size of {size} equals a multiple of the batch's size only by chance")
    return of_whole_batch(quotient)


class MicrobatchBuilder:
    """Holds the new graph, and the copy and the state of each traced node."""

    def __init__(self, traced: Graph) -> None:
        self.graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._states: dict[Node, State] = {}
        self._rows: dict[tuple[Node, BatchShard], Node] = {}
        self._uncopied = dependency_graph(
            node
            for node in traced.nodes
            if node.op != "output" and (node.op != "call_function" or info(node).parameter_free)
        )

    def record(self, node: Node, rewritten: Rewritten) -> None:
        self._copies[node], self._states[node] = rewritten

    def state_of(self, node: Node) -> State:
        return self._states.get(node, Merge.SAME)

    # Adding nodes.

    def copy(self, node: Node, inputs: Sequence[Node], dim: int | None = None) -> Node:
        """Add a traced node's op with other operands. Its result has the microbatch's rows in `dim`."""
        node_info = info(node)
        if node_info.value:
            node_info = replace(node_info, value=in_microbatch(node_info.value, dim))
        return self._copy(node, inputs, node_info)

    def copy_with_value(self, node: Node, inputs: Sequence[Node], result: Value) -> Node:
        """Add a traced node's op with other operands, on which its result has another shape."""
        return self._copy(node, inputs, replace(info(node), value=result))

    def _copy(self, node: Node, inputs: Sequence[Node], node_info: Info) -> Node:
        remaining = iter(inputs)

        def changed(arg: Arg) -> Arg:
            if isinstance(arg, list | tuple):
                return [changed(item) for item in arg]
            return next(remaining) if isinstance(arg, Node) else of_whole_batch(arg)

        args = changed(node.args)
        if node_info.value and node.target in TAKE_A_SHAPE:
            args[1] = list(node_info.value.shape)
        elif node_info.value and node.target is aten.full.default:
            args[0] = list(node_info.value.shape)
        kwargs = {name: changed(arg) for name, arg in node.kwargs.items()}
        return add_node(self.graph, node.target, tuple(args), node_info, **kwargs)

    def call(
        self, target: Target, args: tuple[Arg, ...], result: Value, module: str, /, **kwargs: Arg
    ) -> Node:
        """Add an op that the trace does not have."""
        parameter_free = all(info(arg).parameter_free for arg in args if isinstance(arg, Node))
        return add_node(self.graph, target, args, Info(result, module, parameter_free), **kwargs)

    def times_fraction(self, x: Node) -> Node:
        """Weight a new node by the microbatch's fraction of the batch."""
        return self.call(aten.mul.Tensor, (x, FRACTION), value(x), info(x).module)

    # A traced node in the forms that ops ask for.

    def copy_of(self, node: Node) -> Node:
        """Return what a traced node became. A parameter-free one is computed for the whole batch."""
        if node not in self._copies:
            missing = list(nx.dfs_postorder_nodes(self._uncopied, node))
            self._uncopied.remove_nodes_from(missing)
            for traced in missing:
                self._copies[traced] = self.copy(traced, [self._copies[x] for x in operands(traced)])
        return self._copies[node]

    def summand_of(self, node: Node) -> Node:
        """Return a tensor without rows so that the microbatches' values add up to it."""
        copy = self.copy_of(node)
        return copy if self.state_of(node) is Merge.SUM else self.times_fraction(copy)

    def rows_of(self, node: Node, rows: BatchShard) -> Node:
        """Return the microbatch's rows of a tensor that is the same in every microbatch."""
        if (node, rows) not in self._rows:
            self._rows[node, rows] = self._compute_rows(node, rows) or self._slice_rows(node, rows)
        return self._rows[node, rows]

    def _compute_rows(self, node: Node, rows: BatchShard) -> Node | None:
        """Compute a parameter-free tensor for these rows alone, which spares large ones such as masks."""
        if node.op != "call_function" or not info(node).parameter_free:
            return None
        if may_draw(node.target, node.args, node.kwargs):  # One draw must serve all its uses.
            return None
        inputs = operands(node)
        if node.target is aten.full.default:
            return self.copy(node, [], rows.dim)
        if node.target is aten.reshape.default:
            place = through_reshape(shape(node), shape(inputs[0]), rows.dim, ROWS, rows.inner)
            return self.copy(node, [self.rows_of(inputs[0], BatchShard(*place))], rows.dim) if place else None
        rule = rule_of(node)
        if rule is None or any(info(x).value is None for x in inputs):
            return None
        label = rule.result[rows.dim]
        if label is None:
            return None
        sharded = [
            self.rows_of(x, replace(rows, dim=labels.index(label))) if label in labels else self.copy_of(x)
            for x, labels in zip(inputs, rule.operands)
        ]
        return self.copy(node, sharded, rows.dim)

    def _slice_rows(self, node: Node, rows: BatchShard) -> Node:
        outer = _exact_ratio(shape(node)[rows.dim], product((ROWS, rows.inner)))
        dim_sizes = [outer, TOTAL_ROWS, of_whole_batch(rows.inner)]
        args = self.copy_of(node), rows.dim, dim_sizes, [[START_ROW, START_ROW + ROWS]]
        node_info = info(node)
        sliced = Info(
            in_microbatch(value(node), rows.dim), node_info.module, node_info.parameter_free, alias=outer == 1
        )
        return add_node(self.graph, ops.take, args, sliced)
