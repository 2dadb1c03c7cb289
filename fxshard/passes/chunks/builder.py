"""Builds a chunk's graph, and knows which positions each of its tensors has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import sympy
from torch.fx import Graph, Node

from fxshard.core import ops
from fxshard.core.graph import (
    CHUNK_LENGTH,
    FILLING,
    FIRST_POSITION,
    TAKE_A_SHAPE,
    Info,
    Value,
    add_node,
    aten,
    info,
    operands,
    shape,
    substitute,
    value,
)
from fxshard.core.sizes import Size, product, ratio, symbol

CHUNK, START = symbol(CHUNK_LENGTH), sympy.Symbol(FIRST_POSITION, integer=True, nonnegative=True)
STOP = START + CHUNK


class PositionsCoupled(Exception):
    """An op may mix the positions of a prompt in a way that chunks can't follow."""


class Extent(IntEnum):
    """Which positions a dim has. Each can be sliced from those after it."""

    CHUNK = 0
    SO_FAR = 1  # from the prompt's first to the chunk's last
    FILLED = 2  # all of them, but those after the chunk's last are not right yet


class Span(NamedTuple):
    """The positions of a dim whose traced size is `outer * length * inner`."""

    extent: Extent
    inner: Size = 1


Spans = Mapping[int, Span]  # by dim; any other dim is as it was traced


@lru_cache(maxsize=1 << 12)
def _in_chunk(traced: Value, length: Size, spans: tuple[tuple[int, Span], ...]) -> Value:
    lengths = {Extent.CHUNK: CHUNK, Extent.SO_FAR: STOP, Extent.FILLED: length}
    sizes = list(traced.shape)
    for dim, span in spans:
        sizes[dim] = product((ratio(sizes[dim], length), lengths[span.extent]))
    return Value(tuple(sizes), traced.dtype)


class ChunkBuilder:
    """Holds the new graph, and the copy and the spans of each traced node."""

    def __init__(self, length: str) -> None:
        self.graph, self.length = Graph(), symbol(length)
        self.copies: dict[Node, Node] = {}
        self.spans: dict[Node, Spans] = {}
        self.of_last_chunk: set[Node] = set()  # the nodes that are right only there
        self.zero_beyond: set[Node] = set()  # attention's weights, which are zeros after the chunk's end
        self.masks: dict[Node, None] = {}  # which are taken to hide later keys
        self.causal_mask: Node | None = None
        self._slices: dict[tuple[Node, int, Span], Node] = {}

    def add(self, node: Node, inputs: Sequence[Node], spans: Spans) -> Node:
        """Add a traced node's op with other operands."""
        node_info, remaining = info(node), iter(inputs)
        args = list(substitute(node.args, lambda _: next(remaining)))
        if spans and node_info.value:
            node_info = replace(node_info, value=self.value_with(node_info.value, spans))
            if node.target in TAKE_A_SHAPE:
                args[1] = list(node_info.value.shape)  # type: ignore[union-attr]
        self.copies[node] = add_node(self.graph, node.target, tuple(args), node_info, **node.kwargs)
        self.spans[node] = spans
        return self.copies[node]

    def value_with(self, traced: Value, spans: Spans) -> Value:
        return _in_chunk(traced, self.length, tuple(spans.items()))

    def add_whole(self, node: Node) -> None:
        self.add(node, [self.copies[x] for x in operands(node)], {})

    def add_for_last_chunk(self, node: Node) -> None:
        """Add an op that is right once the cache is full. The other chunks run it too, to no effect."""
        if not all(map(self.is_whole_in_the_end, operands(node))):
            raise PositionsCoupled(f"{info(node).module or 'the model'} mixes them with the last one")
        self.add_whole(node)
        self.of_last_chunk.add(node)

    def is_whole_in_the_end(self, node: Node) -> bool:
        """Return whether the last chunk has all of a node."""
        return all(span.extent is Extent.FILLED for span in self.spans[node].values())

    def fill_cache_with(self, node: Node) -> None:
        """From here on, let a node stand for the cache entry that its chunks are written into."""
        if self.is_whole_in_the_end(node):
            return
        (dim, span), *others = self.spans[node].items()
        if others or span != Span(Extent.CHUNK) or shape(node)[dim] != self.length:
            raise PositionsCoupled("the cache has no dim of its own for them")
        args = self.copies[node], dim, START, self.length, FILLING, len(self.graph.nodes)
        self.copies[node] = add_node(self.graph, ops.fill, args, Info(value(node), info(node).module))
        self.spans[node] = {dim: Span(Extent.FILLED)}

    def sliced(self, node: Node, wanted: Spans) -> Node:
        """Return a traced node with these positions in some dims."""
        copy, spans = self.copies[node], dict(self.spans[node])
        for dim, span in wanted.items():
            has = spans.get(dim, span._replace(extent=Extent.FILLED))
            if has.inner != span.inner or has.extent < span.extent:
                raise PositionsCoupled(f"{info(node).module or 'the model'} needs those of other chunks")
            spans[dim] = span
            if has != span:
                if (copy, dim, span) not in self._slices:
                    self._slices[copy, dim, span] = self._slice(node, copy, dim, spans)
                copy = self._slices[copy, dim, span]
        return copy

    def _slice(self, node: Node, copy: Node, dim: int, spans: Spans) -> Node:
        extent, inner = spans[dim]
        start = START if extent is Extent.CHUNK else 0
        outer = ratio(shape(node)[dim], product((self.length, inner)))
        sliced = Info(self.value_with(value(node), spans), info(node).module, info(node).parameter_free)
        if outer == 1:
            bounds = product((start, inner)), product((STOP, inner))
            return add_node(
                self.graph, aten.slice.Tensor, (copy, dim, *bounds, 1), replace(sliced, alias=True)
            )
        if outer is None or not sliced.parameter_free:
            raise PositionsCoupled(f"{info(node).module or 'the model'} joins them with another dim")
        return add_node(
            self.graph, ops.take, (copy, dim, [outer, self.length, inner], [[start, STOP]]), sliced
        )
