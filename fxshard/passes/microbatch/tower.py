"""Finds a trace's tower: what computes the features that the rows take, and has no rows of its own.

The search goes backward from each `place_features`, and gives every tensor on its way a span (spans.py) of
one dim. Ops pass a span on by their sharding rules. The parts of a `cat` along that dim are **pieces**, such
as one image or one window, which have a span of one unit and may hold any op. Where several pieces are cut
from one tensor, a wider span begins again. A tensor for which none is found is whole in every microbatch.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import (
    BATCH,
    CHUNK_LENGTH,
    ResultRole,
    Trace,
    ancestors,
    aten,
    info,
    is_custom,
    may_draw,
    named,
    operands,
    result_shape,
    results,
    shape,
)
from fxshard.core.sharding import BatchShard
from fxshard.core.sizes import Size, plain, product, ratio, symbol, symbols
from fxshard.core.torch_private import OpOverload
from fxshard.passes.microbatch.spans import Attends, Cut, Dim, Gathers, Link, Reads, Spans, Takes
from fxshard.passes.op_table import rule_of


class Part(NamedTuple):
    """What a microbatch has of a tensor."""

    span: int
    dim: int


class _Bounds(NamedTuple):
    """The elements of one dim that a slice or a select reads."""

    dim: int
    start: Size
    stop: Size


class _Use(NamedTuple):
    """What one op wants of an operand."""

    user: Node
    part: Part
    bounds: _Bounds | None = None


@dataclass(frozen=True)
class Tower:
    """How the nodes of a tower are divided."""

    spans: Spans
    nodes: list[Node]  # those that could be divided, in order
    parts: dict[Node, Part]  # of those that are
    rows: dict[Node, BatchShard]  # where each `place_features` must have the batch's rows
    operand_dims: dict[Node, list[tuple[int, ...]]]  # the dims of each operand that have the node's span
    pieces: dict[Node, list[int]]  # the span of each operand of a `cat`
    shifted: set[Node]  # ops that count in the divided dim of their source


def find_tower(trace: Trace) -> Tower | None:
    """Return a trace's tower, or None if no rows take features that depend on weights."""
    if CHUNK_LENGTH in trace.sizes:
        return None
    placings = trace.graph.find_nodes(op="call_function", target=ops.place_features)
    rows = {node: found for node in placings if (found := _rows_in(node)) and _has_values(operands(node)[1])}
    return _Search(trace, rows).tower() if rows else None


def _rows_in(node: Node) -> BatchShard | None:
    found = [(dim, size) for dim, size in enumerate(shape(node)) if BATCH in symbols(size)]
    if len(found) != 1 or found[0][0] == len(shape(node)) - 1:
        return None
    ((dim, size),) = found
    inner = ratio(size, symbol(BATCH))
    return None if inner is None or BATCH in symbols(inner) else BatchShard(dim, inner)


def _has_values(node: Node) -> bool:
    """Return whether the host can compute a node before the call runs."""
    return info(node).parameter_free and not any(
        may_draw(step.target, step.args, step.kwargs) for step in ancestors([node])
    )


def _divisible_nodes(trace: Trace) -> list[Node]:
    """Return the ATen ops that depend on weights and on inputs, but on nothing that microbatches divide."""
    after_inputs: set[Node] = set()
    after_rows: set[Node] = set()
    found = []
    for node in trace.graph.nodes:
        if node.op == "placeholder" or not after_inputs.isdisjoint(node.all_input_nodes):
            after_inputs.add(node)
        if node.op == "output" or info(node).parameter_free:
            continue
        has_rows = any(BATCH in symbols(size) for size in result_shape(node))
        if has_rows or not after_rows.isdisjoint(node.all_input_nodes):
            after_rows.add(node)
        elif node in after_inputs and isinstance(node.target, OpOverload) and not is_custom(node.target):
            tensor = info(node).value
            found += [node] if tensor and tensor.shape and 0 not in tensor.shape else []
    return found


def _common_divisor(a: Size, b: Size) -> Size:
    if ratio(b, a):
        return a
    divisor = b if ratio(a, b) else plain(sympy.gcd(a, b))
    return divisor if ratio(a, divisor) and ratio(b, divisor) else 1


class _Search:
    """Visits each node after all its users."""

    def __init__(self, trace: Trace, rows: dict[Node, BatchShard]) -> None:
        self._trace, self._rows, self._nodes = trace, rows, _divisible_nodes(trace)
        self._joined_to: dict[int, int] = {}
        self._units: list[Size] = []  # by span; only that of a set's root is kept up
        self._is_taken: list[bool] = []  # whether rows depend on a span, and not only results
        self._uses: dict[Node, list[_Use]] = defaultdict(list)
        self._whole: set[Node] = set()
        self._takes: list[Takes] = []
        self._links: list[Link] = []
        self._parts: dict[Node, Part] = {}
        self._operand_dims: dict[Node, list[tuple[int, ...]]] = {}
        self._pieces: dict[Node, list[int]] = {}
        self._shifted: set[Node] = set()
        self._valued: dict[Node, bool] = {}

    def tower(self) -> Tower:
        for node, rows in self._rows.items():
            x, index, features = operands(node)
            span = self._new_span(shape(features)[0], is_taken=True)
            self._takes.append(Takes(index, rows.dim, Dim(span, shape(features)[0])))
            self._uses[features].append(_Use(node, Part(span, 0)))
            self._whole.add(x)
        returned = list(zip(results(self._trace.graph), self._trace.roles))
        self._whole.update(node for node, role in returned if role is not ResultRole.OUTPUT)
        for node in reversed(self._nodes):
            users = (user for user in node.users if user.op != "output")
            if node in self._whole or not all(user in self._parts or user in self._rows for user in users):
                continue
            if part := self._part_for(node):
                self._parts[node] = part
                self._ask_operands(node, part)
        return self._finished([node for node, _ in returned])

    def _finished(self, returned: list[Node]) -> Tower:
        """Return the tower, with one number for all spans that were joined."""
        number = {span: self._root(span) for span in range(len(self._units))}

        def renumbered(link: Any) -> Any:
            fields = link._asdict()
            dims = {name: Dim(number[x.span], x.size) for name, x in fields.items() if isinstance(x, Dim)}
            return link._replace(**dims, **({"piece": number[link.piece]} if "piece" in fields else {}))

        parts = {node: Part(number[span], dim) for node, (span, dim) in self._parts.items()}
        spans = Spans(
            {span: self._units[span] for span in sorted(set(number.values()))},
            tuple(map(renumbered, self._takes)),
            tuple(dict.fromkeys(map(renumbered, self._links))),
            frozenset(parts[node].span for node in returned if node in parts),
        )
        pieces = {node: [number[span] for span in each] for node, each in self._pieces.items()}
        return Tower(spans, self._nodes, parts, self._rows, self._operand_dims, pieces, self._shifted)

    # Spans.

    def _new_span(self, units: Size, is_taken: bool) -> int:
        self._units.append(units)
        self._is_taken.append(is_taken)
        return len(self._units) - 1

    def _root(self, span: int) -> int:
        """Return the lowest of the spans that one is joined to. So all ranks number them alike."""
        while span in self._joined_to:
            span = self._joined_to[span]
        return span

    def _is_piece(self, span: int) -> bool:
        return self._units[self._root(span)] == 1

    def _fit(self, span: int, size: Size) -> None:
        """Make a span's units so coarse that a dim of this size has whole ones."""
        root = self._root(span)
        self._units[root] = _common_divisor(self._units[root], size)

    def _join(self, spans: list[int]) -> int:
        first, *others = sorted({self._root(span) for span in spans})
        for other in others:
            self._fit(first, self._units[other])
            self._is_taken[first] |= self._is_taken[other]
            self._joined_to[other] = first
        return first

    def _has_values(self, node: Node) -> bool:
        if node not in self._valued:
            self._valued[node] = _has_values(node)
        return self._valued[node]

    # From a node's users to the node.

    def _part_for(self, node: Node) -> Part | None:
        uses, size = self._uses.pop(node, []), shape(node)
        if not uses:  # It is only returned.
            dim = next((dim for dim, n in enumerate(size) if n != 1), 0)
            return Part(self._new_span(size[dim], is_taken=False), dim)
        taken = [use for use in uses if self._is_taken[self._root(use.part.span)]]
        leading = taken or uses
        if len({self._root(use.part.span) for use in leading}) == 1 and self._is_piece(leading[0].part.span):
            return Part(self._join([use.part.span for use in uses]), leading[0].part.dim)

        pieces = [use for use in uses if self._is_piece(use.part.span)]
        wide = [use.part for use in uses if not self._is_piece(use.part.span)]
        if len({part.dim for part in wide}) > 1:
            return None
        dim = wide[0].dim if wide else min((use.bounds.dim for use in pieces if use.bounds), default=0)
        span = self._join([self._new_span(size[dim], bool(taken)), *(part.span for part in wide)])
        for user, (piece, _), bounds in pieces:
            if bounds and bounds.dim == dim:
                self._shifted.add(user)
            else:
                bounds = _Bounds(dim, 0, size[dim])
            self._links.append(Cut(piece, Dim(span, size[dim]), bounds.start, bounds.stop))
        return Part(span, dim)

    # From a node to its operands.

    def _ask_operands(self, node: Node, part: Part) -> None:
        span, dim = part
        self._fit(span, shape(node)[dim])
        inputs = operands(node)
        if not self._is_piece(span):
            if node.target is aten.cat.default and named(node)["dim"] == dim:
                return self._ask_for_pieces(node, part)
            if self._ask_through_index(node, part) or self._ask_through_attention(node, part):
                return None
        dims = _dims_of_operands(node, dim)
        if not self._is_piece(span) and not self._can_pass_on(span, inputs, dims):
            # The op mixes the elements of this dim. It runs whole, and its users take their span of it.
            piece = self._new_span(1, self._is_taken[self._root(span)])
            self._links.append(Reads(piece, Dim(span, shape(node)[dim])))
            span, self._parts[node] = piece, Part(piece, dim)
        dims = dims or [None for _ in inputs]
        for x, x_dim in zip(inputs, dims):
            if x_dim is not None:
                self._fit(span, shape(x)[x_dim])
        self._operand_dims[node] = [() if x_dim is None else (x_dim,) for x_dim in dims]
        for x, x_dim in zip(inputs, dims):
            if self._is_piece(span):
                # Any dim can stand for a piece's absence. The same one throughout keeps the others' labels.
                like_result = dim if result_shape(x)[dim : dim + 1] == shape(node)[dim : dim + 1] else 0
                self._uses[x].append(
                    _Use(node, Part(span, like_result if x_dim is None else x_dim), _bounds(node))
                )
            elif x_dim is None:
                self._whole.add(x)
            else:
                self._uses[x].append(_Use(node, Part(span, x_dim)))
        return None

    def _can_pass_on(self, span: int, inputs: list[Node], dims: list[int | None] | None) -> bool:
        """Return whether an op's operands can be divided as its result is."""
        units = self._units[self._root(span)]
        return dims is not None and all(
            dim is None or _common_divisor(units, shape(x)[dim]) != 1 for x, dim in zip(inputs, dims)
        )

    def _ask_for_pieces(self, node: Node, part: Part) -> None:
        span, dim = part
        inputs, whole = operands(node), Dim(span, shape(node)[dim])
        if len(inputs) == 1:
            self._operand_dims[node] = [(dim,)]
            self._uses[inputs[0]].append(_Use(node, part))
            return
        self._pieces[node] = [self._new_span(1, self._is_taken[self._root(span)]) for _ in inputs]
        edges = itertools.pairwise(itertools.accumulate((shape(x)[dim] for x in inputs), initial=0))
        for x, piece, (start, stop) in zip(inputs, self._pieces[node], edges):
            self._links.append(Cut(piece, whole, start, stop, makes=True))
            self._uses[x].append(_Use(node, Part(piece, 0 if shape(x)[0] == 1 else dim)))

    def _ask_through_index(self, node: Node, part: Part) -> bool:
        """Follow a span back through an index that reorders or picks the elements of its dim."""
        if node.target not in (aten.index.Tensor, aten.index_select.default):
            return False
        source, *indices = operands(node)
        dims = _dims_of_operands(node, part.dim)
        if dims is None or dims[:2] != [None, 0] or len(shape(indices[0])) != 1:
            return False
        if not all(map(self._has_values, indices)):
            return False
        args = named(node)
        source_dim = (
            args["indices"].index(indices[0]) if "indices" in args else args["dim"] % len(shape(source))
        )
        size = shape(source)[source_dim]
        span = self._new_span(size, self._is_taken[self._root(part.span)])
        self._links.append(Gathers(Dim(part.span, shape(node)[part.dim]), indices[0], Dim(span, size)))
        self._uses[source].append(_Use(node, Part(span, source_dim)))
        self._operand_dims[node] = [() if dim is None else (dim,) for dim in dims]
        self._shifted.add(node)
        return True

    def _ask_through_attention(self, node: Node, part: Part) -> bool:
        """Follow a span of positions through attention whose mask may keep the images apart."""
        if node.target is not aten.scaled_dot_product_attention.default or named(node)["is_causal"]:
            return False
        length, (*tensors, mask) = shape(node)[part.dim], operands(node)
        if part.dim != len(shape(node)) - 2 or len(tensors) != 3 or shape(mask)[-2:] != (length, length):
            return False
        if any(shape(x)[-2] != length for x in tensors) or not self._has_values(mask):
            return False
        self._links.append(Attends(Dim(part.span, length), mask))
        for x in tensors:
            self._uses[x].append(_Use(node, Part(part.span, len(shape(x)) - 2)))
        mask_dims = len(shape(mask)) - 2, len(shape(mask)) - 1
        self._operand_dims[node] = [*((len(shape(x)) - 2,) for x in tensors), mask_dims]
        return True


def _dims_of_operands(node: Node, dim: int) -> list[int | None] | None:
    """Return the dim of each operand that goes with one of the result's, or None if the op mixes that."""
    if node.target is aten.reshape.default:
        before, after = shape(operands(node)[0]), shape(node)
        outer = product(after[:dim])
        alike = [each for each in range(len(before)) if ratio(product(before[:each]), outer) == 1]
        found = next((each for each in alike if before[each] != 1 or after[dim] == 1), None)
        return None if found is None else [found]
    rule = rule_of(node)
    label = rule.result[dim] if rule else None
    if rule is None or label is None or label in rule.special or label in (rule.size_argument or ())[1:]:
        return None
    return [labels.index(label) if label in labels else None for labels in rule.operands]


def _bounds(node: Node) -> _Bounds | None:
    """Return what a slice or a select reads, if it is known to count from the start of the dim."""
    if node.target not in (aten.slice.Tensor, aten.select.int):
        return None
    args = named(node)
    dim, start = args["dim"], args.get("index", args.get("start")) or 0
    if dim < 0 or args.get("step", 1) != 1 or not sympy.sympify(start).is_nonnegative:
        return None
    return _Bounds(dim, start, start + (shape(node)[dim] if "start" in args else 1))
