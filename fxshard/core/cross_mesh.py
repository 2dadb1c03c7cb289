"""How a tensor crosses a boundary between stages of different widths. Lowering and pricing both read this.

On each side the tensor is either whole on every rank, or in disjoint shards. In both cases its gradient lies
as its value does, so the backward pass is the same reshard in the other direction.

Each rank of a side answers for one *part* of the tensor: its shard, or an even share of what all ranks have.
A sender sends a receiver what their parts have in common, so each element crosses once. Receivers that need
the whole tensor then gather their parts. This is the cross-mesh resharding of Zheng et al. 2022, "Alpa".

    3 senders     |   0   |   1   |   2   |
    2 receivers   |     0     |     1     |      0 sends to 0, 1 to both, and 2 to 1

Emitted code uses `Side` and `CrossMeshReshard`, so they keep their names and arguments.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fxshard.core import collectives
from fxshard.core.ops import select_ranges
from fxshard.core.ranges import Ranges, common, count, merged, moved, positions, tiled
from fxshard.core.sharding import REPLICATE, Partial, PartialGrad, RankRanges, Routed, Shard, Sharding


def cross_mesh(x: Tensor) -> Tensor:
    """As a node's target, this stands for a tensor as the next width has it. The transport does the work."""
    raise AssertionError("No rank's graph holds this node.")


def crossing_sharding(sharding: Sharding) -> Sharding:
    """Return the sharding in which a tensor that has this one crosses a boundary between widths."""
    if isinstance(sharding, Shard) and isinstance(sharding.inner, int):
        return sharding.disjoint()
    return REPLICATE


class BoundaryTraffic(NamedTuple):
    """What one side of a boundary between widths sends for a tensor, in fractions of all its bytes."""

    parts: tuple[float, ...]  # by tp_rank, over the boundary: of the value, or from receivers of the gradient
    gathered: float  # by each rank within its group, to complete the value or the gradient that arrives
    sender_reduces: bool  # whether senders all-reduce the value first
    receiver_reduces: bool  # whether receivers all-reduce the gradient first


def boundary_traffic(sharding: Sharding, tp: int) -> BoundaryTraffic:
    """Return the traffic of a side with `tp` ranks, in whose graph the tensor has this sharding.

    It does not depend on the other side, as long as that has another width.
    """
    crossing = crossing_sharding(sharding)
    if isinstance(crossing, Shard):
        return BoundaryTraffic(tuple(count(part) / crossing.n for part in crossing.ranges), 0.0, False, False)
    is_summand = isinstance(sharding, Partial | Routed)
    has_summand_gradient = isinstance(sharding, PartialGrad | Routed)
    return BoundaryTraffic((1 / tp,) * tp, (tp - 1) / tp, is_summand, has_summand_gradient)


@dataclass(frozen=True)
class Side:
    """How a tensor lies on the `tp` ranks on one side of the boundary. Without a `dim` each has all of it."""

    tp: int
    dim: int | None = None
    period: int = 1  # The ranges repeat along the dim after this many elements.
    ranges: RankRanges = ()

    @staticmethod
    def of(sharding: Sharding, tp: int) -> "Side":
        if not isinstance(sharding, Shard):
            return Side(tp)
        ranges = tuple(moved(shard, sharding.inner) for shard in sharding.ranges)
        return Side(tp, sharding.dim, sharding.n * sharding.inner, ranges)

    @property
    def is_whole(self) -> bool:
        return self.dim is None

    def parts(self, length: int) -> RankRanges:
        """Return each rank's part of a stretch of whole periods."""
        if self.is_whole:
            edges = [length * tp_rank // self.tp for tp_rank in range(self.tp + 1)]
            return tuple(merged([span]) for span in pairwise(edges))
        return tuple(tiled(shard, self.period, length // self.period) for shard in self.ranges)


@dataclass(frozen=True)
class CrossMeshReshard:
    """The way of one tensor from one tensor group to another. If both shard it, they do so along one dim.

    It is seen as (before, length, after). Parts and messages are ranges of the middle dim.
    """

    shape: tuple[int, ...]  # unsharded
    dtype: torch.dtype
    source: Side
    target: Side

    def reversed(self) -> "CrossMeshReshard":
        """Return the way of the tensor's gradient."""
        return CrossMeshReshard(self.shape, self.dtype, self.target, self.source)

    @cached_property
    def _view(self) -> tuple[int, int, int]:
        dim = self.target.dim if self.source.is_whole else self.source.dim
        if dim is None:
            return 1, math.prod(self.shape), 1
        length = math.lcm(self.source.period, self.target.period)
        return math.prod(self.shape[: dim + 1]) // length, length, math.prod(self.shape[dim + 1 :])

    @cached_property
    def source_parts(self) -> RankRanges:
        return self.source.parts(self._view[1])

    @cached_property
    def target_parts(self) -> RankRanges:
        return self.target.parts(self._view[1])

    def _size_of(self, ranges: Ranges) -> tuple[int, int, int]:
        before, _, after = self._view
        return before, count(ranges), after

    def messages_from(self, sender: int, x: Tensor) -> list[Tensor]:
        """Return what a sender that has `x` sends to each receiver. Most of them have no elements."""
        part = self.source_parts[sender]
        held = ((0, self._view[1]),) if self.source.is_whole else part
        x = x.reshape(self._size_of(held))
        return [select_ranges(x, 1, positions(common(part, wanted), held)) for wanted in self.target_parts]

    def empty_messages_to(self, receiver: int, device: torch.device) -> list[Tensor]:
        """Return room for what a receiver gets from each sender."""
        sizes = (self._size_of(common(part, self.target_parts[receiver])) for part in self.source_parts)
        return [torch.empty(size, dtype=self.dtype, device=device) for size in sizes]

    def part_of(self, receiver: int, messages: Sequence[Tensor]) -> Tensor:
        """Return a receiver's part, given each sender's message to it."""
        runs: dict[int, Tensor] = {}
        for message, part in zip(messages, self.source_parts, strict=True):
            spans = common(part, self.target_parts[receiver])
            pieces = message.split([stop - start for start, stop in spans], 1) if spans else ()
            runs |= {start: piece for (start, _), piece in zip(spans, pieces)}
        return torch.cat([runs[start] for start in sorted(runs)] or [messages[0]], 1)

    @property
    def needs_gather(self) -> bool:
        """Whether the receivers complete their parts within their group."""
        return self.target.is_whole and self.target.tp > 1 and math.prod(self.shape) > 0

    @property
    def gather_settings(self) -> tuple[int, tuple[int, int, int], RankRanges]:
        """The arguments of the all-gather of the receivers' parts, between the tensor and the group."""
        return 1, (1, self._view[1], 1), self.target_parts

    def shaped_for(self, receiver: int, x: Tensor) -> Tensor:
        """Return a receiver's complete tensor in the shape that its graph takes."""
        size, side = list(self.shape), self.target
        if side.dim is not None:
            size[side.dim] = size[side.dim] // side.period * count(side.ranges[receiver])
        return x.reshape(size)

    def completed(self, receiver: int, messages: Sequence[Tensor], group: ProcessGroup | None) -> Tensor:
        """Return what a receiver's graph takes, given the messages to it. Its whole group must call this."""
        part = self.part_of(receiver, messages)
        if self.needs_gather:
            part = collectives.all_gather(part, *self.gather_settings, group)
        return self.shaped_for(receiver, part)
