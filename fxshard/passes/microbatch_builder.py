"""Builds a microbatch's graph. What depends on no weight is taken from the whole batch, so it is exact."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from fxshard.core import ops
from fxshard.core.graph import (
    ALL_ROWS,
    BATCH,
    FIRST_ROW,
    Info,
    Value,
    add_node,
    aten,
    info,
    may_draw,
    operands,
    shape,
)
from fxshard.core.sharding import through_reshape
from fxshard.core.sizes import Size, product, ratio, symbol
from fxshard.passes.rules import rule_of

OWN, EVERY, FIRST = symbol(BATCH), symbol(ALL_ROWS), symbol(FIRST_ROW)
_TAKE_A_SHAPE = (aten.reshape.default, aten.expand.default)


class BatchCoupled(Exception):
    """An op mixes the rows of a batch."""


@dataclass(frozen=True)
class BatchShard:
    """Dimension `dim` is `outer * rows * inner`, and a microbatch has its own rows."""

    dim: int
    inner: Size


def of_whole_batch(size: Size) -> Size:
    return size.xreplace({OWN: EVERY}) if isinstance(size, sympy.Basic) else size


@cache
def revalued(old: Value | None, dim: int | None) -> Value | None:
    """Return a value with a microbatch's rows in `dim`. Wherever else the batch counts, it is the whole."""
    return old and Value(
        tuple(
            product((OWN, _share(n, OWN))) if i == dim else of_whole_batch(n) for i, n in enumerate(old.shape)
        ),
        old.dtype,
    )


def _share(size: Size, divisor: Size) -> Size:
    quotient = ratio(size, divisor)
    if quotient is None:
        raise BatchCoupled(f"a size of {size} equals a multiple of the batch's size only by chance")
    return of_whole_batch(quotient)


class MicrobatchBuilder:
    def __init__(self) -> None:
        self.graph = Graph()
        self.new: dict[Node, Node] = {}
        self._rows: dict[tuple[Node, BatchShard], Node] = {}

    def copy(self, node: Node, xs: Sequence[Node], dim: int | None = None, naive: bool = False) -> Node:
        """`node` on new operands, for a microbatch's part of `dim`, or `naive`ly as if that were all."""
        feed = iter(xs)

        def changed(arg: Any) -> Any:
            if isinstance(arg, list | tuple):
                return [changed(item) for item in arg]
            return next(feed) if isinstance(arg, Node) else arg if naive else of_whole_batch(arg)

        about = info(node)
        made = about.value if naive else revalued(about.value, dim)
        args = changed(node.args)
        if made and (node.target in _TAKE_A_SHAPE or node.target is aten.full.default):
            args[node.target in _TAKE_A_SHAPE] = list(made.shape)
        about = about if made is about.value else replace(about, value=made)
        kwargs = {key: changed(arg) for key, arg in node.kwargs.items()}
        return add_node(self.graph, node.target, tuple(args), about, **kwargs)

    def call(
        self, target: Any, args: tuple[Any, ...], size: Any, dtype: torch.dtype, module: str, /, **kw: Any
    ) -> Node:
        free = all(info(arg).parameter_free for arg in args if isinstance(arg, Node))
        return add_node(self.graph, target, args, Info(Value(tuple(size), dtype), module, free), **kw)

    def whole(self, node: Node) -> Node:
        """A tensor that is the same in every microbatch."""
        pending = [node]
        while pending:
            missing = [x for x in pending[-1].all_input_nodes if x not in self.new]
            if pending[-1] in self.new:
                pending.pop()
            elif missing:
                pending += missing
            else:
                last = pending.pop()
                self.new[last] = self.copy(last, [self.new[x] for x in operands(last)])
        return self.new[node]

    def rows(self, node: Node, rows: BatchShard) -> Node:
        """A microbatch's rows of such a tensor. Large ones, such as masks, are made for those rows alone."""
        if (node, rows) not in self._rows:
            made = (
                self._by_rows(node, rows)
                if info(node).parameter_free and node.op == "call_function"
                else None
            )
            self._rows[node, rows] = made or self._taken(node, rows)
        return self._rows[node, rows]

    def _by_rows(self, node: Node, rows: BatchShard) -> Node | None:
        xs = operands(node)
        if may_draw(node.target, node.args, node.kwargs):  # one draw serves all its uses
            return None
        if node.target is aten.full.default:
            return self.copy(node, [], rows.dim)
        if node.target is aten.reshape.default:
            source = through_reshape(shape(node), shape(xs[0]), rows.dim, OWN, rows.inner)
            return source and self.copy(node, [self.rows(xs[0], BatchShard(*source))], rows.dim)
        rule = rule_of(node)
        if rule is None or (label := rule.result[rows.dim]) is None or any(info(x).value is None for x in xs):
            return None
        parts = [
            self.rows(x, replace(rows, dim=labels.index(label))) if label in labels else self.whole(x)
            for x, labels in zip(xs, rule.operands)
        ]
        return self.copy(node, parts, rows.dim)

    def _taken(self, node: Node, rows: BatchShard) -> Node:
        around = _share(shape(node)[rows.dim], product((OWN, rows.inner)))
        args = self.whole(node), rows.dim, [around, EVERY, of_whole_batch(rows.inner)], [[FIRST, FIRST + OWN]]
        about = info(node)
        made = Info(revalued(about.value, rows.dim), about.module, about.parameter_free, alias=around == 1)
        return add_node(self.graph, ops.take, args, made)
