"""Takes a rank's rows to the replicas that own their experts, and brings the results back.

The host must know how many rows each owner gets, so each dispatch waits for the device once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from fxshard.core.ops.context import Context
from fxshard.core.ops.dispatch import OwnersWork
from fxshard.core.ops.experts import Routing
from fxshard.core.ops.fetching import Supply


@dataclass(frozen=True)
class LocalExchange:
    """In one process, where replicas run in turn. One's rows are copied to each owner's device, and back."""

    supplies: Mapping[int, Supply]
    devices: Sequence[torch.device]  # by `dp_rank`

    def round_trip(
        self, routing: Routing, edges: Sequence[int], operands: Sequence[Tensor], work: OwnersWork
    ) -> Tensor:
        """All rows go out before any result comes back, so that the owners work at once.

        An owner that gets no row works too, which gives its experts a gradient of zeros.
        """
        counts = _rows_by_owner(routing.ends.tolist(), edges)
        experts = routing.sorted_experts[: sum(counts)] + edges[0]
        parts = [x.split(counts) for x in (experts, *(routing.sorted_rows(x, sum(counts)) for x in operands))]
        received = {
            owner: [by_owner[owner].to(device) for by_owner in parts]
            for owner, device in enumerate(self.devices)
            if edges[owner] < edges[owner + 1]
        }
        results = [work(owner, its_experts, rows) for owner, (its_experts, *rows) in received.items()]
        return torch.cat([x.to(experts.device) for x in results])


@dataclass(frozen=True)
class DistributedExchange:
    """Under torchrun. All replicas take part in every all-to-all, with or without rows and experts."""

    supplies: Mapping[int, Supply]
    group: ProcessGroup

    def round_trip(
        self, routing: Routing, edges: Sequence[int], operands: Sequence[Tensor], work: OwnersWork
    ) -> Tensor:
        """The replicas first tell each other their counts, from which each row's expert follows too."""
        own, dp = self.group.rank(), self.group.size()
        ends = routing.ends.new_empty(dp, routing.experts)  # by sender and expert
        dist.all_gather(list(ends), routing.ends, group=self.group)
        counts = [_rows_by_owner(of_sender, edges) for of_sender in ends.tolist()]
        sent, received = counts[own], [of_sender[own] for of_sender in counts]

        first, stop = edges[own], edges[own + 1]
        rows_by_expert = F.pad(ends, (1, 0)).diff()[:, first - edges[0] : stop - edges[0]]
        own_experts = torch.arange(first, stop, device=ends.device).repeat(dp)
        experts = own_experts.repeat_interleave(rows_by_expert.flatten(), output_size=sum(received))
        rows = [
            _AllToAll.apply(routing.sorted_rows(x, sum(sent)), sent, received, self.group) for x in operands
        ]
        return _AllToAll.apply(work(own, experts, rows), received, sent, self.group)


def _rows_by_owner(ends: Sequence[int], edges: Sequence[int]) -> list[int]:
    """Return how many rows go to each replica, given where each expert's sorted rows end."""
    starts = [0, *ends]
    return [starts[stop - edges[0]] - starts[first - edges[0]] for first, stop in pairwise(edges)]


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived


class _AllToAll(torch.autograd.Function):
    """Sends each replica its run of some rows. Their gradients take the same way back."""

    @staticmethod
    def forward(
        ctx: Context, rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup
    ) -> Tensor:
        ctx.way_back = received, sent, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(grad, *ctx.way_back), None, None, None
