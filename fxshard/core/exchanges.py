"""How the ranks of a group move disjoint shards over torch.distributed. Autograd follows none of this.

Shards may be uneven or empty, and under torch.compile their ranges may be symbolic. core/collectives.py pairs
these functions into forward and backward passes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fxshard.core import pairs
from fxshard.core.ops import select_ranges, take
from fxshard.core.ranges import Ranges, count, owned, positions


class Partition(NamedTuple):
    """Dim `dim` is the product of `dim_sizes`, (outer, n, inner), and each rank has its own ranges of `n`."""

    dim: int
    dim_sizes: Sequence[int]
    ranges_by_rank: tuple[Ranges, ...]

    @property
    def ranks(self) -> range:
        return range(len(self.ranges_by_rank))

    def length(self, rank: int) -> int:
        """Return the size of the dim in a rank's shard."""
        outer, _, inner = self.dim_sizes
        return outer * count(self.ranges_by_rank[rank]) * inner

    def shard_of(self, whole: Tensor, rank: int) -> Tensor:
        return take(whole, self.dim, self.dim_sizes, self.ranges_by_rank[rank])

    def copy_of_shard(self, whole: Tensor, rank: int) -> Tensor:
        """Return a rank's shard in memory of its own, so that it does not keep the whole tensor alive."""
        return self.shard_of(whole, rank).clone(memory_format=torch.contiguous_format)

    def unflattened(self, shard: Tensor, rank: int) -> Tensor:
        outer, _, inner = self.dim_sizes
        return shard.unflatten(self.dim, (outer, count(self.ranges_by_rank[rank]), inner))

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        return join_unflattened(
            list(map(self.unflattened, shards, self.ranks)), self.dim, self.ranges_by_rank
        )


def owned_shard(
    x: Tensor, dim: int, dim_sizes: Sequence[int], ranges_by_rank: tuple[Ranges, ...], rank: int
) -> Tensor:
    """Return what no earlier rank has of a rank's shard, with `dim` unflattened to (outer, n, inner)."""
    outer, _, inner = dim_sizes
    unflattened = x.unflatten(dim, (outer, count(ranges_by_rank[rank]), inner))
    return select_ranges(unflattened, dim + 1, positions(owned(ranges_by_rank)[rank], ranges_by_rank[rank]))


def join_unflattened(shards: Sequence[Tensor], dim: int, disjoint_ranges: tuple[Ranges, ...]) -> Tensor:
    """Return the whole tensor from shards whose `dim` is unflattened. They may have padding at their ends."""
    runs: list[tuple[int, Tensor]] = []
    for shard, ranges in zip(shards, disjoint_ranges):
        offset = 0
        for start, stop in ranges:
            runs.append((start, shard.narrow(dim + 1, offset, stop - start)))
            offset += stop - start
    in_order = [run for _, run in sorted(runs, key=lambda run: run[0])]
    return torch.cat(in_order or [shards[0]], dim + 1).flatten(dim, dim + 2)


def _resized(size: Sequence[int], dim: int, length: int) -> list[int]:
    return [*size[:dim], length, *size[dim + 1 :]]


def gather_unflattened(
    shard: Tensor, dim: int, disjoint_ranges: tuple[Ranges, ...], group: ProcessGroup | None
) -> Tensor:
    """Return the whole tensor, given this rank's shard with `dim` unflattened."""
    rank = dist.get_rank(group)
    longest = max(map(count, disjoint_ranges))  # backends gather equal sizes only
    shards = [shard.new_empty(_resized(shard.shape, dim + 1, longest)) for _ in disjoint_ranges]
    shards[rank].narrow(dim + 1, 0, shard.shape[dim + 1]).copy_(shard)
    pairs.fill_from_ranks(shards, group)
    return join_unflattened(shards, dim, disjoint_ranges)


def gather(shard: Tensor, partition: Partition, group: ProcessGroup | None) -> Tensor:
    """Return the whole tensor, given this rank's shard."""
    unflattened = partition.unflattened(shard, dist.get_rank(group))
    return gather_unflattened(unflattened, partition.dim, partition.ranges_by_rank, group)


def sum_shards(summand: Tensor, partition: Partition, group: ProcessGroup | None) -> Tensor:
    """Return this rank's shard of the sum of the ranks' tensors."""
    dim, lengths = partition.dim, list(map(partition.length, partition.ranks))
    padded = summand.new_empty(len(lengths), *_resized(summand.shape, dim, max(lengths)))
    for rank, length in enumerate(lengths):
        padded[rank].narrow(dim, 0, length).copy_(partition.shard_of(summand, rank))
    if summand.is_cpu:  # gloo's reduce-scatter sends as much as an all-reduce
        received = torch.empty_like(padded)
        dist.all_to_all_single(received, padded, group=group)
        total = received.sum(0, dtype=summand.dtype)
    else:
        total = torch.empty_like(padded[0])
        _reduce_scatter(_as_flat_reals(total), _as_flat_reals(padded), group)
    return total.narrow(dim, 0, lengths[dist.get_rank(group)]).contiguous()


def _reduce_scatter(total: Tensor, summands: Tensor, group: ProcessGroup | None) -> None:
    """torch 2.13 has renamed this collective, and warns of the old name."""
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(total, summands, group=group)


def _as_flat_reals(x: Tensor) -> Tensor:
    return (torch.view_as_real(x) if x.is_complex() else x).view(-1)


def repartition(shard: Tensor, source: Partition, target: Partition, group: ProcessGroup | None) -> Tensor:
    """Return this rank's shard along one dim, given its shard along another."""
    sent = [target.shard_of(shard, receiver) for receiver in target.ranks]
    own_size = sent[dist.get_rank(group)].shape
    sizes = [_resized(own_size, source.dim, source.length(sender)) for sender in source.ranks]
    received = swap(shard, [[x] for x in sent], list(map(math.prod, sizes)), group)
    return source.join([x.view(size) for x, size in zip(received, sizes)])


def swap(
    like: Tensor, by_receiver: Sequence[Sequence[Tensor]], arriving: list[int], group: ProcessGroup | None
) -> Sequence[Tensor]:
    """Send each rank some tensors in one all-to-all, and return the elements that come from each, flat."""
    parts = [part for to_one in by_receiver for part in to_one]
    sizes = [part.numel() for part in parts]
    outgoing, incoming = like.new_empty(sum(sizes)), like.new_empty(sum(arriving))
    for room, part in zip(outgoing.split(sizes) if parts else (), parts):
        room.view(part.shape).copy_(part)
    leaving = [sum(part.numel() for part in to_one) for to_one in by_receiver]
    dist.all_to_all_single(_in_a_known_dtype(incoming), _in_a_known_dtype(outgoing), arriving, leaving, group)
    return incoming.split(arriving)


def _in_a_known_dtype(x: Tensor) -> Tensor:
    """Return a view of the same bits. Backends take neither floats of 8 bits nor integers of 16."""
    if x.dtype.itemsize == 1:
        return x.view(torch.uint8)
    return x.view(torch.float16) if x.dtype is torch.int16 else x
