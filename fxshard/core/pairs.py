"""The all-reduce and the all-gather, which a pair of CPU ranks does as one swap of its tensors.

gloo hands a collective to a thread of its own, which sums in two rounds of a ring and gathers through a
further copy. A swap sends the same bytes, and sums a small tensor in a third of the time. A larger group
would send more in that way than its plan says. NCCL chooses among such algorithms by itself.

Each direction has a connection of its own, if the pair was given a second one. On a single connection gloo
can't read while it writes, and both ranks of a swap write at once.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

# Up to this size, the other rank's summand takes no more room than the buffers of gloo's ring.
MOST_SUMMED_BYTES = 2**20
_TAG = 1  # The transfers that may be under way between the same ranks all have the tag 0.

_ways_back: WeakKeyDictionary[ProcessGroup, ProcessGroup] = WeakKeyDictionary()


def set_way_back(pair: ProcessGroup, twin: ProcessGroup) -> None:
    """Have a pair's second rank send through another group of the same ranks. Both must call this."""
    _ways_back[pair] = twin


class PendingSwap:
    """A pair's sum that is under way. Both ranks get the same bits, since a + b is b + a."""

    def __init__(self, x: Tensor, pair: ProcessGroup) -> None:
        self._own, self._other = x.data, torch.empty_like(x)
        self._transfers = _start_swap(self._own, self._other, pair)

    def wait(self) -> None:
        for transfer in self._transfers:
            transfer.wait()
        self._own.add_(self._other)


def sum_in_place(x: Tensor, group: ProcessGroup | None) -> None:
    """Replace a contiguous tensor by the sum of the ranks' tensors, unseen by autograd."""
    if pair := _pair_to_sum(x, group):
        PendingSwap(x, pair).wait()
    else:
        dist.all_reduce(x, group=group)


def start_sum(x: Tensor, group: ProcessGroup) -> "PendingSwap | dist.Work":
    """Start the same sum. It matches another rank's `sum_in_place`, since their graphs may differ in that."""
    if pair := _pair_to_sum(x, group):
        return PendingSwap(x, pair)
    work: dist.Work = dist.all_reduce(x, group=group, async_op=True)
    return work


def fill_from_ranks(by_rank: Sequence[Tensor], group: ProcessGroup | None) -> None:
    """Fill contiguous tensors of one size with each rank's own, given that this rank's is filled."""
    rank = dist.get_rank(group)
    if pair := _pair_for(by_rank[rank], group):
        for transfer in _start_swap(by_rank[rank], by_rank[1 - rank], pair):
            transfer.wait()
    else:
        dist.all_gather(list(by_rank), by_rank[rank], group=group)


def _pair_for(x: Tensor, group: ProcessGroup | None) -> ProcessGroup | None:
    """Return the group if its ranks can swap a tensor, which both of them decide alike.

    What stands for a group under torch.compile is no `ProcessGroup`, and has only the collectives.
    """
    return group if isinstance(group, ProcessGroup) and group.size() == 2 and x.is_cpu and x.numel() else None


def _pair_to_sum(x: Tensor, group: ProcessGroup | None) -> ProcessGroup | None:
    pair = _pair_for(x, group)
    return pair if pair and x.nbytes <= MOST_SUMMED_BYTES else None


def _start_swap(own: Tensor, other: Tensor, pair: ProcessGroup) -> Sequence[dist.Work]:
    rank, by_sender = pair.rank(), (pair, _ways_back.get(pair, pair))
    peer = 1 - rank
    return by_sender[peer].recv([other], peer, _TAG), by_sender[rank].send([own], peer, _TAG)
