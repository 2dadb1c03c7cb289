"""Adds a tower's nodes to a microbatch's graph, with a symbol for the length of each divided dim."""

from dataclasses import replace

import sympy
from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import (
    ALL_ROWS,
    BATCH,
    Info,
    Stored,
    Trace,
    Value,
    add_node,
    ancestors,
    aten,
    info,
    operands,
    shape,
    value,
)
from fxshard.core.sizes import Size, evaluate, product, ratio, symbol
from fxshard.passes.microbatch.builder import BatchCoupled, Merge, MicrobatchBuilder, Rewritten
from fxshard.passes.microbatch.spans import SpanSolver, Symbols, held_symbols, returned_symbols
from fxshard.passes.microbatch.tower import Part, Tower

REPEATED_TOWER = "repeated-tower"  # the kind of a finding
_PRODUCTS = (aten.linear.default, aten.addmm.default, aten.matmul.default)


class TowerBuilder:
    """Gives each node of a tower the part that the microbatch holds."""

    def __init__(self, builder: MicrobatchBuilder, tower: Tower) -> None:
        self._builder, self.tower = builder, tower
        self._narrowed: dict[tuple[Node, Part], Node] = {}

    def add(self, node: Node) -> Rewritten:
        part, inputs = self.tower.parts[node], operands(node)
        if node in self.tower.pieces:
            copies = [self._if_held(x, piece, part.dim) for x, piece in zip(inputs, self.tower.pieces[node])]
        else:
            copies = [
                self._operand(x, part.span, dims) for x, dims in zip(inputs, self.tower.operand_dims[node])
            ]
        is_shifted = node in self.tower.shifted and inputs[0] in self.tower.parts
        is_index = node.target in (aten.index.Tensor, aten.index_select.default)
        if is_shifted and is_index:
            size = shape(inputs[0])[self.tower.parts[inputs[0]].dim]
            args = copies[1], size, self._first_held(inputs[0])
            copies[1] = self._builder.call(ops.index_from, args, value(copies[1]), info(node).module)
        held = self._value(value(node), part, held_symbols(part.span))
        copy = self._builder.copy_with_value(node, copies, held)
        if is_shifted and not is_index:
            self._shift(copy, node)
        return Rewritten(copy, Merge.SAME)

    def note_first_feature(self, node: Node, rewritten: Rewritten) -> None:
        """Tell a `place_features` where the features that its microbatch holds begin."""
        features = operands(node)[2]
        if features not in self.tower.parts:
            return
        if rewritten.state != self.tower.rows[node]:
            raise BatchCoupled(f"the rows that take features in {info(node).module} are not consecutive")
        rewritten.node.args = (*rewritten.node.args, self._first_held(features))

    def summand_of(self, node: Node) -> Node:
        """Return a result with zeros for all but what this microbatch returns of it."""
        part, copy = self.tower.parts[node], self._builder.copy_of(node)
        names, size = returned_symbols(part.span), shape(node)[part.dim]
        start, length = (symbol(name) * self._unit(part.span, size) for name in names)
        own = self._slice(
            copy, part.dim, start - self._first_held(node), self._value(value(node), part, names)
        )
        padding = [0, 0] * (len(shape(node)) - 1 - part.dim) + [start, size - start - length]
        return self._builder.call(
            aten.constant_pad_nd.default, (own, padding), value(node), info(node).module
        )

    def _operand(self, x: Node, span: int, dims: tuple[int, ...]) -> Node:
        """Return what an op takes of an operand. Of one that is whole, it takes its own span."""
        copy = self._builder.copy_of(x)
        part_of_x = self.tower.parts.get(x)
        if self.tower.spans.units[span] == 1 or (part_of_x and part_of_x.span == span):
            return copy
        held = value(x if part_of_x else copy)
        for dim in dims:
            part, names = Part(span, dim), held_symbols(span)
            start = symbol(names.first) * self._unit(span, held.shape[dim])
            held = self._value(held, part, names)
            if (copy, part) not in self._narrowed:
                self._narrowed[copy, part] = self._slice(copy, dim, start, held)
            copy = self._narrowed[copy, part]
        return copy

    def _if_held(self, x: Node, piece: int, dim: int) -> Node:
        """Return an operand of a `cat`, which is empty along that dim where the piece is not held."""
        held = self._value(value(x), Part(piece, dim), held_symbols(piece))
        copy = self._builder.copy_of(x)
        return copy if shape(copy) == held.shape else self._slice(copy, dim, 0, held)

    def _shift(self, copy: Node, node: Node) -> None:
        """Let a slice or a select count from the first element that is held of its source."""
        source, dim, start = copy.args[:3]
        start = (start or 0) - self._first_held(operands(node)[0])
        if node.target is aten.select.int:
            copy.args = source, dim, start
        else:
            copy.args = source, dim, start, start + shape(node)[self.tower.parts[operands(node)[0]].dim], 1

    def _slice(self, x: Node, dim: int, start: Size, result: Value) -> Node:
        sliced = Info(result, info(x).module, info(x).parameter_free, alias=True)
        args = x, dim, start, start + result.shape[dim], 1
        return add_node(self._builder.graph, aten.slice.Tensor, args, sliced)

    def _unit(self, span: int, size: Size) -> Size:
        return ratio(size, self.tower.spans.units[span])

    def _first_held(self, node: Node) -> Size:
        span, dim = self.tower.parts[node]
        return symbol(held_symbols(span).first) * self._unit(span, shape(node)[dim])

    def _value(self, whole: Value, part: Part, names: Symbols) -> Value:
        sizes = list(whole.shape)
        sizes[part.dim] = product((symbol(names.length), self._unit(part.span, sizes[part.dim])))
        return replace(whole, shape=tuple(sizes))


def with_estimates(microbatch: Trace, tower: Tower) -> Trace:
    """Return a microbatch's trace with the prices of its spans, and a note if a tower's work is repeated."""
    solver, rows = SpanSolver(tower.spans, microbatch.sizes), microbatch.sizes[BATCH]
    estimated, notes = _estimated_sizes(tower, solver, rows), microbatch.notes
    if repeated := _repeated_work(tower, _shared_spans(solver, rows)):
        message = (
            f"Each microbatch and replica runs {info(repeated).module} and what comes before it on all "
            "of the batch's images or audio, because the graph does not show that they stay apart. The "
            "results are exact, but that work and its memory are not divided."
        )
        notes += ((REPEATED_TOWER, message),)
    sizes = microbatch.sizes | {name: evaluate(size, microbatch.sizes) for name, size in estimated.items()}
    return replace(microbatch, sizes=sizes, estimated=estimated, notes=notes)


def _estimated_sizes(tower: Tower, solver: SpanSolver, rows: int) -> dict[str, Size]:
    """Return what the spans' symbols are priced at, if every row has what the example's first one has."""
    first, shared = solver.held_by(range(1)), _shared_spans(solver, rows)
    estimated: dict[str, Size] = {}
    for span, units in first.items():
        is_shared = span in shared
        count = len(units) * (sympy.ceiling(symbol(ALL_ROWS) / rows) if is_shared else symbol(BATCH))
        for names in (held_symbols(span), *[returned_symbols(span)] * (span in tower.spans.returned)):
            estimated |= {names.first: 0, names.length: count}
    return estimated


def _repeated_work(tower: Tower, shared: set[int]) -> Node | None:
    """Return a product with a weight that every microbatch with an image runs for all images, if any."""
    before_features = ancestors(operands(node)[2] for node in tower.rows)
    for node in reversed(tower.nodes):
        has_weight = any(info(x).stored is Stored.WEIGHT for x in node.all_input_nodes)
        is_repeated = node not in tower.parts or tower.parts[node].span in shared
        if node.target in _PRODUCTS and has_weight and is_repeated and node in before_features:
            return node
    return None


def _shared_spans(solver: SpanSolver, rows: int) -> set[int]:
    """Return the spans of which the first and the last row need the same."""
    first, last = solver.held_by(range(1)), solver.held_by(range(rows - 1, rows))
    return {span for span, units in first.items() if units and units == last[span]}
