"""The ranks' weights.

In one process each element has one owner, which optimizers see. Its other holders are mirrors: they are
refreshed before every call, and their gradients flow to the owner. Under torchrun a rank owns all it has.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxshard.core.errors import FxshardError
from fxshard.core.plan import Placement, Plan, Ranges
from fxshard.core.ranges import common, count, owned, positions
from fxshard.frontend.load.source import Source
from fxshard.runtime.checkpoint.optimizer_state import Piece
from fxshard.runtime.world import place_of, rank_at


@dataclass(frozen=True)
class _Run:
    """Consecutive elements of a mirror, and where their owner has them."""

    start: int
    length: int
    owner: nn.Parameter
    offset: int
    is_view: bool  # the owner was made as a view of this very memory


def _part(x: Tensor, dim: int | None, start: int, length: int) -> Tensor:
    return x if dim is None or x.shape[dim] == length else x.narrow(dim, start, length)


def _kind(weight: Tensor) -> tuple[Any, ...]:
    return weight.shape, weight.dtype, weight.device


class _Mirror(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, dim: int | None, runs: list[_Run], *owners: Tensor) -> Tensor:
        ctx.where = dim, runs
        return local.view_as(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dim, runs = ctx.where
        return (
            None,
            None,
            None,
            *(_part(grad, dim, run.start, run.length).to(run.owner.device) for run in runs),
        )


def ranges_of(placement: Placement, member: int) -> Ranges:
    """A whole weight counts as one element, which every member holds."""
    return placement.ranges[member] if placement.dim is not None else ((0, 1),)


def owned_ranges(placement: Placement, tp: int) -> tuple[Ranges, ...]:
    return owned(tuple(ranges_of(placement, member) for member in range(tp)))


class Weights:
    def __init__(self, source: Source, plan: Plan, devices: dict[int, torch.device]) -> None:
        assert source.read is not None
        self.plan = plan
        self.trainable = {
            name for name, weight in source.meta_model.named_parameters() if weight.requires_grad
        }
        self.local: dict[int, dict[str, nn.Parameter]] = {rank: {} for rank in devices}
        self.pieces: dict[str, Piece] = {}  # the owners, by the name that the model lists them under
        self._mirrors: dict[tuple[int, str], list[_Run]] = {}
        replicas = _owning_replicas(plan, self.trainable)
        for name, _ in source.meta_model.named_parameters():
            placement = plan.weights[name]
            holders = [rank for rank in devices if place_of(plan, rank)[1] in placement.stages]
            for rank in holders:
                ranges = ranges_of(placement, rank % plan.tp) if placement.dim is not None else ()
                self.local[rank][name] = nn.Parameter(
                    source.read(name, placement.dim, ranges).to(devices[rank]), False
                )
            if len(devices) == plan.gpus:
                self._share_out(name, holders, replicas[name])
            elif holders:
                self._own(
                    name, name, ranges_of(placement, holders[0] % plan.tp), self.local[holders[0]][name]
                )
        self._kinds = {label: _kind(piece.parameter) for label, piece in self.pieces.items()}

    def _own(self, label: str, name: str, ranges: Ranges, parameter: nn.Parameter) -> Piece:
        placement = self.plan.weights[name]
        parameter.requires_grad_(name in self.trainable)
        ranges = () if placement.dim is None else ranges
        self.pieces[label] = Piece(name, placement.shape, placement.dim, ranges, parameter)
        return self.pieces[label]

    def _share_out(self, name: str, holders: list[int], replica: int) -> None:
        plan, placement = self.plan, self.plan.weights[name]
        owners: list[tuple[int, Ranges, nn.Parameter]] = []
        for member, mine in enumerate(owned_ranges(placement, plan.tp)):
            rank, held = rank_at(plan, replica, placement.stages[0], member), ranges_of(placement, member)
            local = self.local[rank][name]
            label = name if placement.dim is None else f"{name}.rank{rank}"
            if mine and mine == held:
                owners.append((rank, mine, self._own(label, name, mine, local).parameter))
                continue
            for i, span in enumerate(mine):
                ((start, stop),) = positions((span,), held)
                view = nn.Parameter(_part(local.data, placement.dim, start, stop - start), False)
                owners.append((rank, (span,), self._own(f"{label}_{i}", name, (span,), view).parameter))
        for rank in holders:
            held = ranges_of(placement, rank % plan.tp)
            if not any(owner is self.local[rank][name] for _, _, owner in owners):
                self._mirrors[rank, name] = [
                    _Run(
                        positions((span,), held)[0][0],
                        count((span,)),
                        owner,
                        positions((span,), theirs)[0][0],
                        at == rank,
                    )
                    for at, theirs, owner in owners
                    for span in common(held, theirs)
                ]

    def refresh(self) -> None:
        """Copy the owners to all mirrors. A fused optimizer changes a weight without changing its version."""
        for (rank, name), runs in self._mirrors.items():
            dim, local = self.plan.weights[name].dim, self.local[rank][name].data
            for run in runs:
                mirror = _part(local, dim, run.start, run.length)
                owner = _part(run.owner.data, dim, run.offset, run.length)
                if not (run.is_view and mirror.data_ptr() == owner.data_ptr()):  # `p.data = x` ends a view
                    mirror.copy_(owner)

    def check(self) -> None:
        """Refuse a parameter whose `data` was replaced by a tensor that the graphs can't take."""
        for label, piece in self.pieces.items():
            if (now := _kind(piece.parameter)) != self._kinds[label]:
                raise FxshardError(
                    f"The data of {label} was replaced by a tensor of another shape, dtype or device: "
                    f"{now}, not {self._kinds[label]}. Make such changes before compile()."
                )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A deep copy gives each parameter its own memory, so the owners that were views become so again."""
        vars(self).update(state)
        self.refresh()
        for (rank, name), runs in self._mirrors.items():
            for run in (run for run in runs if run.is_view):
                dim, local = self.plan.weights[name].dim, self.local[rank][name].data
                run.owner.data = _part(local, dim, run.start, run.length)

    def for_call(self, grad: bool) -> dict[int, dict[str, Tensor]]:
        """Each rank's weights. With `grad`, the mirrors among them lead autograd to their owners."""
        found: dict[int, dict[str, Any]] = {rank: dict(local) for rank, local in self.local.items()}
        for (rank, name), runs in self._mirrors.items() if grad else ():
            if any(run.owner.requires_grad for run in runs):
                dim = self.plan.weights[name].dim
                owners = (_part(run.owner, dim, run.offset, run.length) for run in runs)
                found[rank][name] = _Mirror.apply(self.local[rank][name], dim, runs, *owners)
        return found


def _owning_replicas(plan: Plan, trainable: set[str]) -> dict[str, int]:
    """The optimizer's state goes where the owner is, so spreading the owners is ZeRO-1 in one process."""
    found = dict.fromkeys(plan.weights, 0)
    loads = [[0] * plan.dp for _ in range(plan.pp)]
    sizes = {name: torch.Size(plan.weights[name].shape).numel() for name in sorted(trainable) if plan.zero}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        load = loads[plan.weights[name].stages[0]]
        found[name] = load.index(min(load))
        load[found[name]] += sizes[name]
    return found
