"""The all-reduce and the all-gather, which a pair of CPU ranks does as one swap of its tensors.

gloo hands a collective to a thread of its own, which sums in two rounds of a ring and gathers through a
further copy. A swap sends the same bytes, and sums a small tensor in a third of the time. A larger group
would send more in that way than its plan says. NCCL chooses among such algorithms by itself.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

# Up to this size, the other rank's summand takes no more room than the buffers of gloo's ring.
MOST_SUMMED_BYTES = 2**20
_TAG = 1  # The transfers that may be under way between the same ranks all have the tag 0.


def sum_in_place(x: Tensor, group: ProcessGroup | None) -> None:
    """Replace a contiguous tensor by the sum of the ranks' tensors, unseen by autograd.

    Both ranks of a pair get the same bits, since a + b is b + a.
    """
    if (pair := _pair_for(x, group)) and x.nbytes <= MOST_SUMMED_BYTES:
        own, other = x.data, torch.empty_like(x)
        _swap(own, other, pair)
        own.add_(other)
    else:
        dist.all_reduce(x, group=group)


def fill_from_ranks(by_rank: Sequence[Tensor], group: ProcessGroup | None) -> None:
    """Fill contiguous tensors of one size with each rank's own, given that this rank's is filled."""
    rank = dist.get_rank(group)
    if pair := _pair_for(by_rank[rank], group):
        _swap(by_rank[rank], by_rank[1 - rank], pair)
    else:
        dist.all_gather(list(by_rank), by_rank[rank], group=group)


def _pair_for(x: Tensor, group: ProcessGroup | None) -> ProcessGroup | None:
    """Return the group if its ranks can swap a tensor, which both of them decide alike.

    What stands for a group under torch.compile is no `ProcessGroup`, and has only the collectives.
    """
    return group if isinstance(group, ProcessGroup) and group.size() == 2 and x.is_cpu and x.numel() else None


def _swap(own: Tensor, other: Tensor, pair: ProcessGroup) -> None:
    peer = 1 - pair.rank()
    for transfer in (pair.recv([other], peer, _TAG), pair.send([own], peer, _TAG)):
        transfer.wait()
