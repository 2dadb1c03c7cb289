"""A rank's process groups under one plan, and their first use."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fxshard.core import pairs
from fxshard.core.mesh import MeshAxis
from fxshard.core.plan import Placement, Plan
from fxshard.runtime.torchrun.peers import backend_for, connect
from fxshard.runtime.torchrun.transfers import HandOver, exchange, start_batch
from fxshard.runtime.torchrun.watchdog import Watchdog

# NCCL picks its algorithm and its channels by a message's size, and makes their buffers at first use.
WARM_UP_BYTES = (16, 32 * 2**20)


@dataclass(frozen=True)
class Groups:
    """This rank's process groups. Each is None where the rank would be alone in it, or is idle."""

    tensor: ProcessGroup | None
    pipeline: ProcessGroup | None  # which has the whole replica, if the stages' widths differ
    replicas: ProcessGroup | None
    # For the stages that a weight is on: the ranks there, in all replicas, that have the same shard of it.
    # Where those stages differ in width, only the replicas do.
    holders: dict[tuple[int, ...], ProcessGroup | None]
    # For the stages that a divided weight is tied across: the ranks there, in this replica, with its piece.
    piece_holders: dict[tuple[int, ...], ProcessGroup | None]
    # The replicas again, for tensors on the host. Only those that gather in the backward pass have it.
    replicas_on_host: ProcessGroup | None = None
    has_equal_widths: bool = True
    hand_over: HandOver | None = None  # if any rank is idle
    watchdog: Watchdog | None = None
    # Where `cp` is above 1: the replicas that divide this rank's positions, and those that divide its batch.
    context: ProcessGroup | None = None
    batch: ProcessGroup | None = None

    def holding(self, stages: tuple[int, ...], is_divided: bool) -> ProcessGroup | None:
        """Return the ranks with this rank's `tp_rank` whose owners of a weight on some stages are alike."""
        if len(stages) == 1:
            return None if is_divided else self.replicas
        return (self.piece_holders if is_divided else self.holders)[stages]

    def exchange(self, transfers: Iterable[dist.P2POp]) -> None:
        assert self.watchdog is not None
        exchange(transfers, self.watchdog)

    def start_batch(self, transfers: Iterable[dist.P2POp]) -> list[dist.Work]:
        assert self.watchdog is not None
        return start_batch(transfers, self.watchdog)

    def hand_to_idle_ranks(self, tensors: Sequence[Tensor]) -> None:
        """Fill the idle ranks' tensors with the values that all working ranks have."""
        if self.hand_over is not None:
            self.hand_over(tensors)

    def _spanning_replica(self) -> list[ProcessGroup]:
        groups = (self.pipeline, self.tensor) if self.has_equal_widths else (self.pipeline,)
        return [group for group in groups if group is not None]

    def _spanning(self) -> list[ProcessGroup]:
        """Return groups through which, one after the other, every working rank reaches every other."""
        return ([] if self.replicas is None else [self.replicas]) + self._spanning_replica()

    def _sum(self, x: Tensor, groups: Iterable[ProcessGroup]) -> None:
        for group in groups:
            dist.all_reduce(x, group=group)
        self.hand_to_idle_ranks([x])

    def sum_over_replica(self, x: Tensor) -> None:
        """Replace a tensor on the rank's device by its sum over a replica's ranks, also on idle ranks."""
        self._sum(x, self._spanning_replica())

    def sum_over_ranks(self, x: Tensor) -> None:
        """Replace a small tensor on the rank's device by the working ranks' sum. The host does not wait."""
        self._sum(x, self._spanning())

    def copy_from_first_rank(self, x: Tensor) -> None:
        """Replace a small tensor on the rank's device by rank 0's, by way of trees and not of rings.

        Those are gloo's broadcast, and the all-reduce that NCCL picks for a small message among many ranks.
        """
        if self.hand_over is not None and self.hand_over.is_first_rank_idle:
            dist.broadcast(x, group=self.hand_over.everyone, group_src=0)
        elif backend_for(x.device.type) == dist.Backend.GLOO:
            for group in self._spanning():
                dist.broadcast(x, group=group, group_src=0)
            self.hand_to_idle_ranks([x])
        else:
            if any(group.rank() > 0 for group in self._spanning()):
                x.zero_()
            self.sum_over_ranks(x)


def stages_holding(placement: Placement) -> tuple[int, ...]:
    return tuple(sorted(set(placement.stages)))


def make_groups(plan: Plan, rank: int, device: torch.device, trained: Container[str] = ()) -> Groups:
    """Make the mesh's process groups, and use each, so that its buffers are made while there is room.

    Every rank calls this, idle ones too.

    A group that only sums the gradients of tied weights is used now if one of them is among the `trained`.
    """
    stage_sets = sorted(set(map(stages_holding, plan.weights.values())))
    if plan.gpus == 1:
        return Groups(None, None, None, dict.fromkeys(stage_sets), {})
    peers = connect(device.type)

    def own_group(
        groups: list[list[int]], device_type: str = device.type, is_twin: bool = False
    ) -> ProcessGroup | None:
        """Every rank makes every group, in one order, as torch requires."""
        own = [peers.group(ranks, device_type, is_twin) for ranks in groups if len(ranks) > 1]
        return next((group for group in own if group is not None), None)

    def tied_group(
        stages: tuple[int, ...], groups_on: Callable[[Iterable[int]], list[list[int]]]
    ) -> ProcessGroup | None:
        return own_group(groups_on(stages)) if plan.pipeline.have_one_width(stages) else None

    with peers.watchdog.call():
        tensor = own_group(plan.pipeline.groups(MeshAxis.TP))
        on_cpu = plan.pipeline.groups(MeshAxis.TP) if device.type == "cpu" else []
        twin = own_group([ranks for ranks in on_cpu if len(ranks) == 2], is_twin=True)
        if tensor is not None and twin is not None:
            pairs.set_way_back(tensor, twin)
        pipeline = own_group(plan.pipeline.pipeline_groups())
        replicas = own_group(plan.pipeline.groups(MeshAxis.DP))
        context = own_group(plan.pipeline.groups(MeshAxis.CP))
        batch = own_group(plan.pipeline.batch_groups()) if plan.cp > 1 else None
        holders = {
            stages: tied_group(stages, plan.pipeline.holder_groups) or replicas for stages in stage_sets
        }
        divided = {
            stages_holding(placement) for placement in plan.weights.values() if placement.keeping.divided
        }
        piece_holders = {
            stages: tied_group(stages, plan.pipeline.counterpart_groups) for stages in sorted(divided)
        }
        keepings = [placement.keeping for placement in plan.weights.values()]
        gathers_again = any(keeping.divided and not keeping.keeps_whole_shard for keeping in keepings)
        replicas_on_host = own_group(plan.pipeline.groups(MeshAxis.DP), "cpu") if gathers_again else None
        everyone = own_group([list(range(plan.gpus))]) if plan.idle else None
        hand_over = None if everyone is None else HandOver(plan.pipeline, rank, everyone, peers.watchdog)
        made = Groups(
            tensor,
            pipeline,
            replicas,
            holders,
            piece_holders,
            replicas_on_host,
            plan.has_equal_widths,
            hand_over,
            peers.watchdog,
            context,
            batch,
        )
        summed = {
            (stages_holding(placement), placement.keeping.divided)
            for name, placement in plan.weights.items()
            if name in trained
        }
        tied = [made.holding(stages, is_divided) for stages, is_divided in sorted(summed)]
        for group in dict.fromkeys([tensor, pipeline, replicas, context, batch, *tied, everyone]):
            if group is not None:
                _use_collectives(group, device)
        if pipeline is not None:  # only now, since NCCL needs all members in a group's first operation
            _use_transfers(pipeline, device)
        if replicas is not None and plan.expert_parallel:  # an all-to-all is made of such transfers
            _use_transfers(replicas, device)
        if context is not None:
            _use_transfers(context, device)
        for message in _messages(device, 1) if plan.idle else ():
            made.hand_to_idle_ranks([message])
        if hasattr(module := torch.get_device_module(device), "synchronize"):
            module.synchronize()
    return made


def _messages(device: torch.device, parts: int) -> Iterator[Tensor]:
    """Yield a small and a large message, each in some parts. gloo keeps no buffers, so it gets one."""
    is_gloo = backend_for(device.type) == dist.Backend.GLOO
    for nbytes in WARM_UP_BYTES[:1] if is_gloo else WARM_UP_BYTES:
        elements = max(1, nbytes // torch.float32.itemsize // parts)
        yield torch.zeros(parts, elements, dtype=torch.float32, device=device)


def _use_collectives(group: ProcessGroup, device: torch.device) -> None:
    for message in _messages(device, group.size()):
        dist.all_reduce(message, group=group)
        dist.all_gather(list(message), message[group.rank()].clone(), group=group)


def _use_transfers(pipeline: ProcessGroup, device: torch.device) -> None:
    """Send from each member to each other one, as a stage does with the results that it has."""
    member, members = pipeline.rank(), pipeline.size()
    for sent, received in _messages(device, 2):
        for distance in range(1, members):
            transfers = [
                dist.P2POp(dist.isend, sent, group=pipeline, group_peer=(member + distance) % members),
                dist.P2POp(dist.irecv, received, group=pipeline, group_peer=(member - distance) % members),
            ]
            for work in dist.batch_isend_irecv(transfers):
                work.wait()
