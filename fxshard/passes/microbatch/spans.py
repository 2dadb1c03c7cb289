"""Which part of a tower each microbatch computes, worked out for one call from the values of its inputs.

A **span** is a share of some of the tower's tensors: of `units` equal parts of one dim of each, a microbatch
holds a consecutive range. A span of one unit is held whole or not at all. Links say what holding one thing
takes of another, and the ranges are the smallest that satisfy all links. So a microbatch computes all that
its rows read, whatever the images' order, and a poor link only costs work.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxshard.core.graph import BATCH, HELD
from fxshard.core.sizes import Size, Sizes, evaluate

_NOTHING = range(0)
Values = Mapping[Node, Tensor]  # of the parameter-free nodes that the links read, for the whole batch


class Dim(NamedTuple):
    """A dim of some size, of which a microbatch holds a span."""

    span: int
    size: Size


class Takes(NamedTuple):
    """Each row takes the features that its part of an index names."""

    indices: Node
    rows_dim: int
    features: Dim


class Cut(NamedTuple):
    """A span of one unit reads some elements of a dim. If it `makes` them, holding any takes it too."""

    piece: int
    whole: Dim
    start: Size
    stop: Size
    makes: bool = False


class Reads(NamedTuple):
    """Any element of a dim takes a span of one unit."""

    piece: int
    reader: Dim


class Gathers(NamedTuple):
    """Element `i` of a dim is element `index[i]` of another."""

    result: Dim
    indices: Node
    source: Dim


class Attends(NamedTuple):
    """The positions of a dim read those that an additive attention mask lets them see."""

    positions: Dim
    mask: Node


Link = Cut | Reads | Gathers | Attends


class Symbols(NamedTuple):
    """The names of a range's start and of its length, both in units."""

    first: str
    length: str


def held_symbols(span: int) -> Symbols:
    return Symbols(f"first_{span}", f"{HELD}{span}")


def returned_symbols(span: int) -> Symbols:
    """Name the range that a microbatch returns. These ranges are disjoint, and together the whole."""
    return Symbols(f"first_returned_{span}", f"{HELD}returned_{span}")


@dataclass(frozen=True)
class Spans:
    """The spans of one trace."""

    units: dict[int, Size]  # of each span
    takes: tuple[Takes, ...]
    links: tuple[Link, ...]  # from the features back to the inputs
    returned: frozenset[int]  # the spans of tensors that the graph returns

    @property
    def nodes_read(self) -> list[Node]:
        indices = [link.indices for link in (*self.takes, *self.links) if isinstance(link, Takes | Gathers)]
        return indices + [link.mask for link in self.links if isinstance(link, Attends)]

    @property
    def sizes_of_whole(self) -> dict[str, Size]:
        """The values of the spans' symbols in a microbatch that runs the tower on all images."""
        named = {held_symbols(span): units for span, units in self.units.items()}
        named |= {returned_symbols(span): self.units[span] for span in sorted(self.returned)}
        return {names.first: 0 for names in named} | {names.length: units for names, units in named.items()}


class SpanSolver:
    """Finds the ranges of one call. Without `values`, it takes every row to have as many features."""

    def __init__(self, spans: Spans, sizes: Sizes, values: Values | None = None) -> None:
        self._spans, self._values, self._rows = spans, values, sizes[BATCH]
        self._number: Callable[[Size], int] = cache(lambda size: evaluate(size, sizes))
        self._visible = cache(_visible_keys)
        self._held_by: dict[range, dict[int, range]] = {}
        self._sizes: dict[range, dict[str, int]] = {}

    def sizes_for(self, rows: range) -> dict[str, int]:
        """Return the values of the spans' symbols in the microbatch that has these rows."""
        if rows not in self._sizes:
            returned = {
                span: range(self._returned_before(rows.start, span), self._returned_before(rows.stop, span))
                for span in self._spans.returned
            }
            held = self._closed(rows, returned)
            named = {held_symbols(span): units for span, units in held.items()}
            named |= {returned_symbols(span): units for span, units in returned.items()}
            self._sizes[rows] = {names.first: units.start for names, units in named.items()}
            self._sizes[rows] |= {names.length: len(units) for names, units in named.items()}
        return self._sizes[rows]

    def skipped_by(self, rows: range) -> frozenset[str]:
        """Return the symbols of the spans of which a microbatch holds nothing."""
        sizes = self.sizes_for(rows)
        return frozenset(name for name, size in sizes.items() if name.startswith(HELD) and not size)

    def held_by(self, rows: range) -> dict[int, range]:
        """Return the units of each span that some rows need."""
        if rows not in self._held_by:
            self._held_by[rows] = self._closed(rows, {})
        return self._held_by[rows]

    def _returned_before(self, row: int, span: int) -> int:
        """Return how many units the rows before this one return. The last rows return what none needs."""
        if row == self._rows:
            return self._number(self._spans.units[span])
        return self.held_by(range(row))[span].stop

    def _closed(self, rows: range, wanted: Mapping[int, range]) -> dict[int, range]:
        held = {span: wanted.get(span) or _NOTHING for span in self._spans.units}
        for takes in self._spans.takes:
            self._hold(held, takes.features, self._taken(takes, rows))
        before = None
        while held != before:
            before = dict(held)
            for link in self._spans.links:
                self._follow(held, link)
        return held

    def _follow(self, held: dict[int, range], link: Link) -> None:
        match link:
            case Cut(piece, whole, start, stop, makes):
                cut = range(self._number(start), self._number(stop))
                if makes and _overlap(cut, self._elements(held, whole)):
                    held[piece] = range(1)
                if held[piece]:
                    self._hold(held, whole, cut)
            case Reads(piece, reader) if held[reader.span]:
                held[piece] = range(1)
            case Gathers(result, index, source) if elements := self._elements(held, result):
                size = self._number(source.size)
                if self._values is None:
                    self._hold(held, source, _scaled(elements, size, self._number(result.size)))
                else:
                    self._hold(
                        held, source, _hull(self._values[index][elements.start : elements.stop] % size)
                    )
            case Attends(positions, mask) if self._values and (elements := self._elements(held, positions)):
                first_and_last = self._visible(self._values[mask])
                self._hold(held, positions, _hull(first_and_last[elements.start : elements.stop]))

    def _taken(self, takes: Takes, rows: range) -> range:
        if self._values is None:
            return _scaled(rows, self._number(takes.features.size), self._rows)
        by_row = self._values[takes.indices].unflatten(takes.rows_dim, (self._rows, -1))
        index = by_row.narrow(takes.rows_dim, rows.start, len(rows))
        return _hull(index[index >= 0])

    def _elements(self, held: Mapping[int, range], dim: Dim) -> range:
        return _scaled(held[dim.span], self._number(dim.size), self._number(self._spans.units[dim.span]))

    def _hold(self, held: dict[int, range], dim: Dim, elements: range) -> None:
        """Widen a span's range to have some elements of a dim."""
        if elements:
            new = _scaled(elements, self._number(self._spans.units[dim.span]), self._number(dim.size))
            old = held[dim.span] or new
            held[dim.span] = range(min(old.start, new.start), max(old.stop, new.stop))


def _scaled(part: range, new_total: int, old_total: int) -> range:
    """Return the smallest part of `new_total` that covers the same fraction."""
    if not part:
        return _NOTHING
    return range(part.start * new_total // old_total, -(-part.stop * new_total // old_total))


def _overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def _hull(index: Tensor) -> range:
    return range(int(index.min()), int(index.max()) + 1) if index.numel() else _NOTHING


def _visible_keys(mask: Tensor) -> Tensor:
    """Return the first and the last key that each query sees. One that sees none weighs all alike."""
    sees = (mask > torch.finfo(mask.dtype).min).reshape(-1, *mask.shape[-2:])
    flags = (sees | ~sees.any(-1, keepdim=True)).any(0).to(torch.uint8)
    return torch.stack([flags.argmax(-1), flags.shape[-1] - 1 - flags.flip(-1).argmax(-1)], -1)
