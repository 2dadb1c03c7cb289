"""How a weight is kept between its uses, which is apart from how it is computed with.

A rank computes with its shard of a weight. The **owner** is the parameter that an optimizer steps, and its
gradient and optimizer state are wherever it is. For a plain weight the two are one tensor.

                        divided   on_host   resident
    ZeRO-2                yes                 yes
    ZeRO-3                yes                 no
    optimizer offload               yes       yes
    weight offload                  yes       no

A resident shard is a **working copy** on the device, which is refreshed when its owner has changed. Any other
is **fetched** before it is used, in the forward pass and again in the backward pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from fxshard.core.encoding import Encoding
from fxshard.core.ranges import Ranges, by_holders, count, cut, merged

# Weights are fetched a bucket at a time. One has at most this many bytes, or else a single weight.
FETCH_BUCKET_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Keeping:
    """Over which ranks, on which device and in which encoding a weight is kept."""

    divided: bool = False  # each replica owns a piece of the shard
    on_host: bool = False  # the owner is in pinned host memory
    resident: bool = True  # the shard stays on the device between its uses
    encoding: Encoding | None = None  # the shard is frozen, and stored as one flat tensor of bytes
    first_replica: int = 0  # where the pieces are uneven, the larger ones go to this replica and the next

    @property
    def is_plain(self) -> bool:
        """Whether the graph reads the owner itself."""
        return self.resident and not (self.divided or self.on_host or self.encoding)


PLAIN = Keeping()


def divided_dim(shape: Sequence[int], sharded_dim: int | None) -> int:
    """Return the dim along which replicas divide a weight: the sharded one, or else the longest."""
    return sharded_dim if sharded_dim is not None else max(range(len(shape)), key=shape.__getitem__)


@lru_cache(maxsize=1 << 12)
def replica_ranges(shards: tuple[Ranges, ...], dp: int, first_replica: int = 0) -> tuple[Ranges, ...]:
    """Return the indices that each replica owns, given the ranges of a tensor group's shards.

    A rank's piece is what its shard and its replica have in common. Indices that the same ranks hold are
    divided together, so every shard is divided about evenly, and all copies of an index are in one replica.
    """
    by_replica: list[list[tuple[int, int]]] = [[] for _ in range(dp)]
    next_larger = first_replica
    for ranges in by_holders(shards).values():
        least, larger = divmod(count(ranges), dp)
        sizes = [least + ((replica - next_larger) % dp < larger) for replica in range(dp)]
        for owned, piece in zip(by_replica, cut(ranges, sizes)):
            owned += piece
        next_larger += larger
    return tuple(map(merged, by_replica))


def buckets(blocks: Sequence[int], nbytes: Sequence[float]) -> list[int]:
    """Return the bucket of each read of a weight, given its block and the bytes of its widest shard."""
    numbers: list[int] = []
    bucket, bucket_bytes = -1, 0.0
    for read, (block, read_bytes) in enumerate(zip(blocks, nbytes, strict=True)):
        if read == 0 or block != blocks[read - 1] or bucket_bytes + read_bytes > FETCH_BUCKET_BYTES:
            bucket, bucket_bytes = bucket + 1, 0.0
        bucket_bytes += read_bytes
        numbers.append(bucket)
    return numbers
