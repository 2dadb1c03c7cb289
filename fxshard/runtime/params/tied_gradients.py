"""Under torchrun: sums the gradient of a weight that is tied across stages of different widths.

No two ranks need have the same shard of it, so no all-reduce fits. The indices fall into sets that the same
ranks hold. For each set its holders send each other their values, and all add them in the order of the ranks,
so that the copies get the same bits.

    stage 0, width 3   |  rank 0  |  rank 1  |  rank 2  |
    stage 1, width 2   |     rank 3     |    rank 4     |
    holders            |   0, 3   | 1, 3|1, 4|   2, 4   |

Each round takes an equal part of every set, so all links work at once, on about one bucket for each rank.
"""

import functools
import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from fxshard.core.ops import select_ranges
from fxshard.core.ranges import Ranges, by_holders, count, cut, positions
from fxshard.cost_model.network import BUCKET_BYTES
from fxshard.runtime.params.store import write_ranges
from fxshard.runtime.torchrun.groups import Groups

Shared = dict[tuple[int, ...], Ranges]  # indices, by the ranks that hold them


def sum_over_holders(
    grad: Tensor, dim: int, shards: Mapping[int, Ranges], rank: int, groups: Groups, device: torch.device
) -> None:
    """Add to this rank's gradient those of other ranks in its replica, given each one's ranges of `dim`."""
    index_bytes = math.prod(grad.shape[:dim] + grad.shape[dim + 1 :]) * grad.itemsize
    for shared in _rounds(shards, index_bytes):
        own = {holders: positions(part, shards[rank]) for holders, part in shared.items() if rank in holders}
        transfers: list[dist.P2POp] = []
        summands: list[list[Tensor]] = []
        for holders, places in own.items():
            sent = select_ranges(grad, dim, places).to(device).contiguous()
            summands.append([sent if holder == rank else torch.empty_like(sent) for holder in holders])
            for holder, received in zip(holders, summands[-1]):
                if holder != rank:
                    transfers.append(dist.P2POp(dist.isend, sent, holder, groups.pipeline))
                    transfers.append(dist.P2POp(dist.irecv, received, holder, groups.pipeline))
        groups.exchange(transfers)
        for places, values in zip(own.values(), summands):
            write_ranges(grad, dim, places, functools.reduce(torch.add, values))


def _rounds(shards: Mapping[int, Ranges], index_bytes: int) -> list[Shared]:
    """Return what is summed in each round. All holders find the same."""
    ranks = sorted(shards)
    shared = {
        tuple(ranks[number] for number in sorted(numbers)): ranges
        for numbers, ranges in by_holders([shards[rank] for rank in ranks]).items()
        if len(numbers) > 1
    }
    most_received = max(
        sum(count(ranges) * (len(holders) - 1) for holders, ranges in shared.items() if rank in holders)
        for rank in ranks
    )
    rounds: list[Shared] = [{} for _ in range(math.ceil(most_received * index_bytes / BUCKET_BYTES))]
    for holders, ranges in shared.items():
        sizes = [(count(ranges) + number) // len(rounds) for number in range(len(rounds))]
        for in_round, part in zip(rounds, cut(ranges, sizes)):
            if part:
                in_round[holders] = part
    return rounds
