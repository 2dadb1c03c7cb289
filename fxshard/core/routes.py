"""Who sends what to whom in a context group. Each of its collectives is one route, and so one all-to-all.

A route says which boxes of a tensor each rank has, and which it wants. Every rank gets what its boxes have in
common with those of the others. The backward pass takes the same route the other way, and adds up what meets.
The table in core/reshards.py has the route of each collective.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from fxshard.core.positions import blocks_of, key_heads_of, own_positions

_QUERIES = 2  # the dim of attention's operands that has the positions; the heads come before it


class Box(NamedTuple):
    """The part of a whole tensor that one of a rank's tensors is."""

    positions: range
    heads: range = range(1)

    @property
    def cells(self) -> int:
        return len(self.positions) * len(self.heads)


class Message(NamedTuple):
    """A box that goes from one of the sender's tensors to one of the receiver's."""

    source: int
    target: int
    box: Box


Boxes = tuple[tuple[Box, ...], ...]  # by `cp_rank`


@dataclass(frozen=True)
class Route:
    """A tensor's `dim` has the size `outer * positions * inner`. With None the tensor is one position."""

    have: Boxes
    want: Boxes
    dim: int | None
    outer: int = 1
    inner: int = 1
    has_heads: bool = False  # in the dim before `dim`
    adds: bool = False  # Otherwise each wanted element comes from exactly one rank.
    sends: bool = True  # Otherwise a rank takes only what it has itself.
    sends_back: bool = True  # the same for the backward pass

    def reversed(self) -> "Route":
        ends = {"have": self.want, "want": self.have, "sends": self.sends_back, "sends_back": self.sends}
        return replace(self, adds=True, **ends)  # type: ignore[arg-type]

    def messages(self, sender: int, receiver: int) -> Iterator[Message]:
        if sender != receiver and not self.sends:
            return
        for source, have in enumerate(self.have[sender]):
            for target, want in enumerate(self.want[receiver]):
                if (box := Box(*map(_overlap, have, want))).cells:
                    yield Message(source, target, box)

    def cells_sent_by(self, sender: int) -> int:
        others = (receiver for receiver in range(len(self.want)) if receiver != sender)
        return sum(message.box.cells for receiver in others for message in self.messages(sender, receiver))

    def parts(self, tensors: Sequence[Tensor], sender: int, receiver: int) -> list[Tensor]:
        """Return the contents of a sender's messages to a receiver, as views of its tensors."""
        held = self.have[sender]
        return [self._part(tensors[i], held[i], box) for i, _, box in self.messages(sender, receiver)]

    def _part(self, x: Tensor, held: Box, box: Box) -> Tensor:
        """Return a view of a box within the tensor that is `held`."""
        if self.dim is None:
            return x
        if self.has_heads:
            x = x.narrow(self.dim - 1, box.heads.start - held.heads.start, len(box.heads))
        by_position = x.unflatten(self.dim, (self.outer, len(held.positions), self.inner))
        return by_position.narrow(
            self.dim + 1, box.positions.start - held.positions.start, len(box.positions)
        )

    def shape(self, like: Tensor, box: Box) -> list[int]:
        """Return the shape of the tensor that is a box, given any other box of the same whole."""
        size = list(like.shape)
        if self.dim is not None:
            size[self.dim] = self.outer * len(box.positions) * self.inner
            if self.has_heads:
                size[self.dim - 1] = len(box.heads)
        return size

    def assembled(self, receiver: int, like: Tensor, by_sender: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """Return a rank's tensors, given its messages. All ranks add in one order, and get the same bits."""
        wanted = self.want[receiver]
        tensors = [self._unfilled(like, box) for box in wanted]
        for sender, contents in enumerate(by_sender):
            for (_, target, box), content in zip(self.messages(sender, receiver), contents, strict=True):
                place = self._part(tensors[target], wanted[target], box)
                (place.add_ if self.adds else place.copy_)(content.view_as(place).to(place.device))
        return tensors

    def _unfilled(self, like: Tensor, box: Box) -> Tensor:
        """Heads lie within positions in memory, as a projection gives and takes them."""
        make, size = like.new_zeros if self.adds else like.new_empty, self.shape(like, box)
        if not self.has_heads:
            return make(size)
        rows, heads, positions, width = size
        return make(rows, positions, heads, width).transpose(1, _QUERIES)


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _own_boxes(positions: range, cp: int, heads: range = range(1)) -> Boxes:
    return tuple((Box(positions[own.start : own.stop], heads),) for own in own_positions(len(positions), cp))


def gathering(cp: int, dim: int, dim_sizes: Sequence[int], start: int, count: int) -> Route:
    """Every rank gets `count` positions from `start` on."""
    outer, length, inner = dim_sizes
    wanted = ((Box(range(length)[start:][:count]),),) * cp
    return Route(_own_boxes(range(length), cp), wanted, dim, outer, inner)


def gathering_result(cp: int, dim: int, dim_sizes: Sequence[int]) -> Route:
    """Every rank gets all positions, and keeps its own of the gradient, which each is given whole."""
    _, length, _ = dim_sizes
    return replace(gathering(cp, dim, dim_sizes, 0, length), sends_back=False)


def shifting(cp: int, dim: int, length: int, start: int, count: int) -> Route:
    """The ranks divide `count` positions from `start` on anew."""
    return Route(_own_boxes(range(length), cp), _own_boxes(range(length)[start:][:count], cp), dim)


def summing(cp: int) -> Route:
    """Every rank gets the sum of all ranks' tensors."""
    whole = ((Box(range(1)),),) * cp
    return Route(whole, whole, None, adds=True)


def summing_gradients(cp: int) -> Route:
    """Every rank keeps its tensor, and gets the sum of all ranks' gradients."""
    return replace(summing(cp), sends=False)


def to_queries(cp: int, groups: Sequence[int], length: int, is_causal: bool) -> Route:
    """Each rank gets the queries of its blocks of attention."""
    by_rank = (blocks_of(tuple(groups), length, is_causal, cp, cp_rank) for cp_rank in range(cp))
    wanted = tuple(tuple(Box(block.positions, block.heads) for block in blocks) for blocks in by_rank)
    return Route(_own_boxes(range(length), cp, range(sum(groups))), wanted, _QUERIES, has_heads=True)


def to_keys(cp: int, groups: Sequence[int], length: int) -> Route:
    """Each rank gets all positions of the key heads that its blocks read."""
    wanted = tuple((Box(range(length), key_heads_of(tuple(groups), cp, cp_rank)),) for cp_rank in range(cp))
    return Route(_own_boxes(range(length), cp, range(len(groups))), wanted, _QUERIES, has_heads=True)


def from_queries(cp: int, groups: Sequence[int], length: int, is_causal: bool) -> Route:
    """Each rank gets its own positions of all blocks' results."""
    return replace(to_queries(cp, groups, length, is_causal).reversed(), adds=False)
