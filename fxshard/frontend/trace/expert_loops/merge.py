"""Merges the turns of a loop over experts into one, which has a row for each slot of each token.

That is right if all turns run the same ops, and each op treats every row by itself. The turns may differ only
in the weights of their linear layers, which become one `ops.linear_by_expert`.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import sympy
import torch
from torch.fx import Node

from fxshard.core import ops, torch_private
from fxshard.core.graph import Stored, aten, info, leaves, named, operands, shape, substitute, value
from fxshard.core.sizes import Size, symbols
from fxshard.core.torch_private import OpOverload
from fxshard.frontend.trace.aliases import Arguments, Tree
from fxshard.frontend.trace.canonicalize.views import sliced
from fxshard.frontend.trace.expert_loops.masks import column_of, unaliased
from fxshard.frontend.trace.proxy_ops import expand, record, reshape
from fxshard.frontend.trace.proxy_tensor import ProxyTensor, wrap
from fxshard.frontend.trace.recorder import CPU, NeedsValues, Recorder, node_spec

SIZED_BY_WEIGHTS = "the size of nonzero's result depends on the weights"
SLOT, TOKEN = 0, 1  # the columns of a turn's places
_UNTAGGED_POINTWISE = (aten.to.dtype, aten.dropout.default, aten.contiguous.default, aten.detach.default)


class Turn(NamedTuple):
    """One expert's turn, which ends with `after = before.index_add(0, places[:, TOKEN], summand)`."""

    places: Node
    summand: Node
    before: Node
    after: Node


def merged(recorder: Recorder, mask: Node, turns: Sequence[Turn], count: Size) -> ProxyTensor:
    """Record the sum that the turns leave. `count` is the symbol for the number of a turn's rows."""
    merger = _Merger(recorder, mask, turns, count)
    total = wrap(recorder, turns[0].before)
    rows = merger.rows(tuple(turn.summand for turn in turns))
    _require(shape(turns[0].summand) == (count, *shape(turns[0].before)[1:]) and rows.dtype == total.dtype)
    _require(total.shape[0] == merger.tokens)
    is_dropped = record(recorder, aten.lt.Scalar, merger.expert_of_row, 0)
    is_dropped = reshape(is_dropped, [rows.shape[0], *[1] * (rows.dim() - 1)])
    rows = record(recorder, aten.masked_fill.Scalar, rows, is_dropped, 0)
    by_slot = reshape(rows, [merger.tokens, merger.slots, *rows.shape[1:]])
    return record(recorder, aten.add.Tensor, total, record(recorder, aten.sum.dim_IntList, by_slot, [1]))


def _require(condition: object) -> None:
    if not condition:
        raise NeedsValues(SIZED_BY_WEIGHTS)


class _Merger:
    """Takes the nodes that are at one place in all turns, and records the one that stands for them."""

    def __init__(self, recorder: Recorder, mask: Node, turns: Sequence[Turn], count: Size) -> None:
        self._recorder, self._turns, self._count = recorder, turns, count
        experts, self.slots, self.tokens = node_spec(mask).size
        flags = record(recorder, aten.permute.default, wrap(recorder, mask), [2, 1, 0])
        from_one = record(recorder, aten.arange.start, 1, experts + 1, device=CPU)
        numbered = record(recorder, aten.mul.Tensor, record(recorder, aten.ne.Scalar, flags, 0), from_one)
        chosen = record(recorder, aten.sub.Tensor, record(recorder, aten.sum.dim_IntList, numbered, [2]), 1)
        self.expert_of_row = reshape(chosen, [self.tokens * self.slots])  # -1 where no expert takes it
        self.rows = cache(self._rows)

    def _rows(self, nodes: tuple[Node, ...]) -> ProxyTensor:
        nodes = tuple(map(unaliased, nodes))
        first, op = nodes[0], nodes[0].target
        _require(isinstance(op, OpOverload) and all(_are_alike(first, node) for node in nodes))
        row_dim = self._row_dim(first)
        size = list(node_spec(first).size)
        size[row_dim] = self.tokens * self.slots
        by_position = list(zip(*map(operands, nodes)))
        if op is aten.index.Tensor:
            return reshape(self._picked(nodes), size)
        if op is aten.reshape.default:
            return reshape(self.rows(by_position[0]), size)
        if op is aten.linear.default:
            _require(row_dim == len(size) - 2)
            return reshape(self._linear(*by_position), size)
        assert isinstance(op, OpOverload)
        slices_each_row = op is aten.slice.Tensor and named(first)["dim"] > row_dim
        _require(slices_each_row or torch.Tag.pointwise in op.tags or op in _UNTAGGED_POINTWISE)
        settings: Arguments = dict(first.kwargs)
        _require(not any(isinstance(arg, sympy.Basic) for arg in leaves([first.args, *settings.values()])))
        new_operands = map(self._operand, by_position)
        return record(self._recorder, op, *substitute(first.args, lambda _: next(new_operands)), **settings)

    def _row_dim(self, node: Node) -> int:
        """Return the dim of a turn's rows. With only dims of 1 before it, no reshape mixes rows."""
        dims = [dim for dim, size in enumerate(shape(node)) if symbols(self._count) & symbols(size)]
        _require(len(dims) == 1 and shape(node)[: dims[0] + 1] == (*[1] * dims[0], self._count))
        return dims[0]

    def _operand(self, nodes: tuple[Node, ...]) -> ProxyTensor:
        if self._count in shape(nodes[0]):
            return self.rows(nodes)
        _require(len(set(nodes)) == 1)
        return wrap(self._recorder, nodes[0])

    def _picked(self, nodes: tuple[Node, ...]) -> ProxyTensor:
        """Merge `x[token]` or `x[token, slot]`, with dims for the tokens and for the slots."""
        indices = named(nodes[0])["indices"]
        dim = next(dim for dim, index in enumerate(indices) if index is not None)
        columns = (TOKEN, SLOT)[: len(indices) - dim]
        source = operands(nodes[0])[0]
        for node, turn in zip(nodes, self._turns):
            _require(operands(node)[0] is source and None not in named(node)["indices"][dim:])
            _require(
                [column_of(index) for index in operands(node)[1:]] == [(turn.places, c) for c in columns]
            )
        x = wrap(self._recorder, source)
        _require(x.shape[dim] == self.tokens)
        if SLOT in columns:
            _require(x.shape[dim + 1] >= self.slots)
            return sliced(x, dim + 1, 0, self.slots)
        before, after = x.shape[: dim + 1], x.shape[dim + 1 :]
        return expand(reshape(x, [*before, 1, *after]), [*before, self.slots, *after])

    def _linear(
        self, sources: tuple[Node, ...], weights: Sequence[Node], biases: Sequence[Node] = ()
    ) -> Tree:
        recorder, x = self._recorder, self.rows(sources)
        _require(len(shape(weights[0])) == 2 and all(len(shape(bias)) == 1 for bias in biases))
        x = reshape(x, [math.prod(x.shape[:-1]), x.shape[-1]])
        matrices = [self._read_again(weight) for weight in weights]
        result = record(recorder, ops.linear_by_expert, x, self.expert_of_row, matrices, infer=_linear_result)
        if not biases:
            return result
        rows = [reshape(self._read_again(bias), [1, *node_spec(bias).size]) for bias in biases]
        by_row = record(
            recorder, aten.index.Tensor, record(recorder, aten.cat.default, rows, 0), [self.expert_of_row]
        )
        return record(recorder, aten.add.Tensor, result, by_row)

    def _read_again(self, node: Node) -> ProxyTensor:
        """Return a weight, which a graph reads just before its use."""
        recorder = self._recorder
        if node.target is aten.to.dtype:
            return record(recorder, aten.to.dtype, self._read_again(operands(node)[0]), value(node).dtype)
        if info(node).stored is Stored.WEIGHT:
            node = recorder.add(node.target, (), {}, node_spec(node), stored=Stored.WEIGHT)
        return wrap(recorder, node)


def _linear_result(x: torch.Tensor, experts: torch.Tensor, weights: Sequence[torch.Tensor]) -> torch.Tensor:
    torch_private.require(x.shape[1] == weights[0].shape[1])
    return x.new_empty(x.shape[0], weights[0].shape[0])


def _are_alike(first: Node, other: Node) -> bool:
    """Return whether two calls differ at most in the values of their operands."""

    def outline(node: Node) -> object:
        args = substitute(node.args, lambda x: (shape(x), value(x).dtype))
        return node.target, args, node.kwargs, value(node).dtype

    return outline(first) == outline(other)
