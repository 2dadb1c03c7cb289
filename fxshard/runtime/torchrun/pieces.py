"""The two collectives of divided weights: gathering the replicas' pieces, and reduce-scattering gradients.

Each takes a whole bucket through one flat buffer, which has a part for each replica:

    | replica 0: its piece of a, of b, ... | replica 1: its piece of a, of b, ... | ...

With each of these calls a rank sends (dp - 1) / dp of the bucket:

                               gather                    reduce-scatter
    NCCL, parts about equal    one padded all-gather     one padded reduce-scatter
    NCCL, otherwise            a broadcast of each part  a reduce of each part
    gloo                       a broadcast of each part  each rank sends each other rank its part

gloo's own all-gather holds its result twice, and its reduce-scatter sends as much as an all-reduce.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fxshard.core.encoding import encoded_bytes, shard_shape
from fxshard.core.plan import Placement
from fxshard.core.ranges import Ranges, positions
from fxshard.runtime.params.store import byte_pieces
from fxshard.runtime.torchrun.peers import backend_for

_ALIGNMENT_BYTES = 16  # of each piece, so that any dtype can be read there
_MOST_PADDING = 1 / 16  # of a bucket's bytes, that is sent to make all parts equal

# torch 2.13 has renamed these two, and warns of the old names.
_all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter_flat = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Division(NamedTuple):
    """How the replicas divide one rank's shard."""

    shape: tuple[int, ...]  # of the shard
    dim: int
    pieces: tuple[Ranges, ...]  # each replica's positions along `dim` of the shard

    def shape_with(self, length: int) -> tuple[int, ...]:
        return *self.shape[: self.dim], length, *self.shape[self.dim + 1 :]


@lru_cache(maxsize=1 << 12)
def division_of(placement: Placement, tp_rank: int, dp: int) -> Division:
    """Return the division of a rank's shard as it is stored, which for an encoded weight is in bytes."""
    ranges = () if placement.dim is None else placement.ranges[tp_rank]
    if (encoding := placement.keeping.encoding) is not None:
        shard_bytes = encoded_bytes(encoding, placement.shape, placement.dim, ranges)
        return Division((shard_bytes,), 0, byte_pieces(placement, tp_rank, dp))
    pieces = placement.pieces(tp_rank, dp)
    if placement.dim == placement.divided_dim:
        pieces = tuple(positions(piece, ranges) for piece in pieces)
    return Division(shard_shape(placement.shape, placement.dim, ranges), placement.divided_dim, pieces)


class _Run(NamedTuple):
    """Consecutive positions of a shard that one replica owns. They are dense in the buffer."""

    start: int
    length: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # in elements, from the start of its replica's part
    replica: int


@dataclass(frozen=True)
class _Layout:
    """Where a bucket's pieces are in its buffer."""

    runs: tuple[tuple[_Run, ...], ...]  # for each shard, in the shard's order
    part_bytes: tuple[int, ...]
    is_padded: bool


@lru_cache(maxsize=1 << 10)
def _layout(divisions: tuple[Division, ...], dtypes: tuple[torch.dtype, ...], may_pad: bool) -> _Layout:
    part_bytes = [0] * len(divisions[0].pieces)
    runs_by_shard = []
    for division, dtype in zip(divisions, dtypes, strict=True):
        runs = []
        for replica, piece in enumerate(division.pieces):
            offset = part_bytes[replica] // dtype.itemsize
            for start, stop in piece:
                shape = division.shape_with(stop - start)
                strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
                runs.append(_Run(start, stop - start, shape, strides, offset, replica))
                offset += math.prod(shape)
            part_bytes[replica] = math.ceil(offset * dtype.itemsize / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        runs_by_shard.append(tuple(sorted(runs)))
    padded = [max(part_bytes)] * len(part_bytes)
    is_padded = may_pad and 0 < sum(padded) <= (1 + _MOST_PADDING) * sum(part_bytes)
    return _Layout(tuple(runs_by_shard), tuple(padded if is_padded else part_bytes), is_padded)


class _Buffer:
    """A bucket's pieces on a device. Shards are given by their index in the bucket."""

    def __init__(
        self, divisions: Sequence[Division], dtypes: Sequence[torch.dtype], device: torch.device
    ) -> None:
        self.divisions, self.dtypes = divisions, dtypes
        self.is_on_gloo = backend_for(device.type) == dist.Backend.GLOO
        self.layout = _layout(tuple(divisions), tuple(dtypes), not self.is_on_gloo)
        self.flat = torch.empty(sum(self.layout.part_bytes), dtype=torch.uint8, device=device)
        self.parts = self.flat.split(list(self.layout.part_bytes))
        self._part_starts = [0, *accumulate(self.layout.part_bytes)]

    def write(self, index: int, values: Tensor | None, replica: int | None = None) -> None:
        """Copy in a shard, or one replica's piece of it. None stands for zeros."""
        dim, views = self.divisions[index].dim, self._views(index, replica)
        if values is None:
            for view in views:
                view.zero_()
        elif views:
            lengths = [view.shape[dim] for view in views]
            torch.split_with_sizes_copy(values.detach().to(self.dtypes[index]), lengths, dim, out=views)

    def read(self, index: int, replica: int | None = None, out: Tensor | None = None) -> Tensor:
        """Return a copy of a shard, or of one replica's piece of it."""
        division, views = self.divisions[index], self._views(index, replica)
        if out is None:
            shape = division.shape_with(sum(view.shape[division.dim] for view in views))
            out = self.flat.new_empty(shape, dtype=self.dtypes[index])
        if out.numel():
            torch.cat(views, division.dim, out=out)
        return out

    def piece(self, index: int, replica: int) -> Tensor:
        """Return one replica's piece of a shard, as a view if it is one run."""
        views = self._views(index, replica)
        return views[0] if len(views) == 1 else self.read(index, replica)

    def _views(self, index: int, replica: int | None) -> list[Tensor]:
        elements = self.flat.view(self.dtypes[index])
        part_offsets = [start // elements.itemsize for start in self._part_starts]
        return [
            elements.as_strided(run.shape, run.strides, part_offsets[run.replica] + run.offset)
            for run in self.layout.runs[index]
            if replica in (None, run.replica)
        ]


class Gather:
    """Puts shards together from their pieces, which are cast to `dtypes` before they are sent."""

    def __init__(
        self,
        divisions: Sequence[Division],
        dtypes: Sequence[torch.dtype],
        device: torch.device,
        group: ProcessGroup | None,
    ) -> None:
        self.buffer, self._group = _Buffer(divisions, dtypes, device), group
        self._works: list[dist.Work] = []

    def start(self, pieces: Sequence[Tensor]) -> None:
        """Begin, given this replica's pieces on the device."""
        buffer, group, rank = self.buffer, self._group, _rank_in(self._group)
        for index, piece in enumerate(pieces):
            buffer.write(index, piece, rank)
        if group is None:
            return
        if buffer.layout.is_padded:
            self._works = [_all_gather_flat(buffer.flat, buffer.parts[rank], group=group, async_op=True)]
        else:
            self._works = [
                dist.broadcast(part, group=group, group_src=replica, async_op=True)
                for replica, part in enumerate(buffer.parts)
                if part.numel()
            ]

    def finish(self, outs: Sequence[Tensor | None]) -> list[Tensor]:
        """Wait, let go of the buffer, and return the shards. Each is its entry of `outs`, or new for None."""
        while self._works:
            self._works.pop().wait()
        shards = [self.buffer.read(index, out=out) for index, out in enumerate(outs)]
        del self.buffer
        return shards


class ReduceScatter:
    """Sums each replica's piece of some shards' gradients on that replica, in `dtype`. It starts at once."""

    def __init__(
        self,
        gradients: Sequence[Tensor | None],
        divisions: Sequence[Division],
        dtype: torch.dtype,
        device: torch.device,
        group: ProcessGroup | None,
    ) -> None:
        self._buffer, self._rank = _Buffer(divisions, [dtype] * len(divisions), device), _rank_in(group)
        for index, gradient in enumerate(gradients):
            self._buffer.write(index, gradient)
        # Not every call takes complex numbers.
        self._parts = [part.view(dtype.to_real()) for part in self._buffer.parts]
        self._received: list[Tensor] = []  # on gloo, what each other replica has of this one's part
        self._works = [] if group is None else self._start(group)

    def finish(self) -> Iterator[Tensor]:
        """Wait, and yield this replica's pieces. They may be views, which keep the whole buffer."""
        while self._works:
            self._works.pop().wait()
        while self._received:
            self._parts[self._rank].add_(self._received.pop(0))
        for index in range(len(self._buffer.divisions)):
            yield self._buffer.piece(index, self._rank)

    def _start(self, group: ProcessGroup) -> list[dist.Work]:
        parts, own = self._parts, self._parts[self._rank]
        if self._buffer.layout.is_padded:
            return [_reduce_scatter_flat(own, self._buffer.flat.view(own.dtype), group=group, async_op=True)]
        if not self._buffer.is_on_gloo:
            return [
                dist.reduce(part, group=group, group_dst=replica, async_op=True)
                for replica, part in enumerate(parts)
                if part.numel()
            ]
        others = [replica for replica in range(len(parts)) if replica != self._rank]
        self._received = [torch.empty_like(own) for _ in others]
        receives = [(dist.irecv, x, peer) for peer, x in zip(others, self._received)]
        messages = [*receives, *((dist.isend, parts[peer], peer) for peer in others)]
        transfers = [dist.P2POp(op, x, group=group, group_peer=peer) for op, x, peer in messages if x.numel()]
        return dist.batch_isend_irecv(transfers) if transfers else []


def _rank_in(group: ProcessGroup | None) -> int:
    return 0 if group is None else group.rank()
