"""Sends between pairs of ranks, and the hand-over from the ranks that work to those that are idle."""

from collections.abc import Iterable, Sequence

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fxshard.core.mesh import Pipeline
from fxshard.runtime.torchrun.watchdog import Watchdog


def exchange(transfers: Iterable[dist.P2POp], watchdog: Watchdog) -> None:
    """Start some transfers at once, and wait for them. Two ranks must list theirs in the same order."""
    for work in start_batch(transfers, watchdog):
        work.wait()


def start_batch(transfers: Iterable[dist.P2POp], watchdog: Watchdog) -> list[dist.Work]:
    """Start some transfers at once, and return what to wait for."""
    if not (batch := [transfer for transfer in transfers if transfer.tensor.numel()]):
        return []
    watchdog.unmatched_transfers += sum(1 if transfer.op is dist.isend else -1 for transfer in batch)
    return dist.batch_isend_irecv(batch)


class HandOver:
    """Gives the idle ranks tensors that all working ranks have. Each hears from one of them.

    Unlike a collective of all ranks, this does not make the other working ranks wait for the idle ones.
    """

    def __init__(self, pipeline: Pipeline, rank: int, everyone: ProcessGroup, watchdog: Watchdog) -> None:
        self.everyone, self._watchdog = everyone, watchdog
        self.is_first_rank_idle = 0 in pipeline.idle_ranks
        self._sender = pipeline.idle_senders.get(rank)
        self._receivers = [idle for idle, sender in pipeline.idle_senders.items() if sender == rank]

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        """Send the tensors, or on an idle rank fill them. There they must be contiguous."""
        if self._sender is not None:
            transfers = [dist.P2POp(dist.irecv, x, self._sender, self.everyone) for x in tensors]
        else:
            transfers = [
                dist.P2POp(dist.isend, x.detach().contiguous(), receiver, self.everyone)
                for receiver in self._receivers
                for x in tensors
            ]
        exchange(transfers, self._watchdog)
