"""The weights of all ranks in one process.

Each element has one owner, the parameter that optimizers see. Its other holders are mirrors: their gradients
go to the owner, and they are refreshed before a call if the owner has changed.

The replicas own equal shares of the weights, and new values go round them in a ring. So in a training step
each sends `(dp - 1) / dp` of its gradients and as much of its weights, as an all-reduce would.

A weight that is not plain has no mirrors. Its owners are on its first stage, and every rank that holds it
puts its shard together from them (assembly.py).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fxshard.core.expert_parallel import EXPERTS_DIM
from fxshard.core.mesh import MeshAxis
from fxshard.core.ops.context import Context
from fxshard.core.plan import Plan
from fxshard.core.ranges import Ranges, Span, common
from fxshard.frontend.load.source import Source
from fxshard.runtime.params import changes
from fxshard.runtime.params.assembly import Assembly, position
from fxshard.runtime.params.store import (
    NewWeight,
    ParameterStore,
    byte_pieces,
    on_first_stage,
    owned_ranges,
    ranges_of,
    renamed,
)


@dataclass(frozen=True)
class _Run:
    """Consecutive elements of a mirror, and where their owner has them."""

    dim: int | None
    start: int
    length: int
    owner: nn.Parameter
    start_in_owner: int
    is_view: bool  # the owner was made as a view of this very memory

    def in_mirror(self, mirror: Tensor) -> Tensor:
        return _narrowed(mirror, self.dim, self.start, self.length)

    def in_owner(self, owner: Tensor) -> Tensor:
        return _narrowed(owner, self.dim, self.start_in_owner, self.length)

    def refresh(self, mirror: Tensor) -> None:
        old, new = self.in_mirror(mirror.data), self.in_owner(self.owner.detach())
        if not (self.is_view and old.data_ptr() == new.data_ptr()):  # `p.data = x` ends a view
            old.copy_(new)


def _narrowed(x: Tensor, dim: int | None, start: int, length: int) -> Tensor:
    return x if dim is None or x.shape[dim] == length else x.narrow(dim, start, length)


class _Link(torch.autograd.Function):
    """Returns a mirror as if it had just been copied from its owners."""

    @staticmethod
    def forward(ctx: Context, mirror: Tensor, runs: list[_Run], *owners: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.runs = runs
        return mirror.view_as(mirror)

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return (
            None,
            None,
            *(None if grad is None else run.in_mirror(grad).to(run.owner.device) for run in ctx.runs),
        )


class MirroredStore(ParameterStore):
    """The weights of all ranks in one process."""

    def __init__(self, source: Source, plan: Plan, devices: dict[int, torch.device]) -> None:
        trainable = {name for name, weight in source.meta_model.named_parameters() if weight.requires_grad}
        self._owning_replicas = _owning_replicas(plan, trainable)
        self._mirrors: dict[int, dict[str, list[_Run]]] = {rank: {} for rank in devices}
        super().__init__(source, plan, devices)

    def _rename(self, new_names: Mapping[str, str]) -> None:
        super()._rename(new_names)
        self._owning_replicas = renamed(self._owning_replicas, new_names)
        self._mirrors = {rank: renamed(mirrors, new_names) for rank, mirrors in self._mirrors.items()}

    def _choose_owner(self, name: str, counterpart: str | None, holders: list[int]) -> int:
        """The replicas take new weights in turn, unless that would name the slices unlike a counterpart's."""
        in_turn = len(self._owning_replicas) % self.plan.replicas
        dp_rank = self._owning_replicas[name] = self._owning_replicas[counterpart] if counterpart else in_turn
        return self.plan.pipeline.rank_at(dp_rank, self.plan.weights[name].stages[0], 0)

    def _owning_ranks(self, name: str, holders: list[int]) -> list[int]:
        """Each element has one owner. Encoded shards that overlap in part each keep all their bytes.

        So an encoded weight that is on stages of several widths has owners at each width.
        """
        placement, pipeline = self.plan.weights[name], self.plan.pipeline
        keeping = placement.keeping
        dp_ranks = range(self.plan.replicas) if keeping.divided else [self._owning_replicas[name]]
        first_holders: dict[Ranges, tuple[int, int]] = {}  # the stage and the `tp_rank` for each shard
        for stage in placement.stages if keeping.encoding else placement.stages[:1]:
            for tp_rank, shard in enumerate(self.plan.placement(name, stage).ranges or ((),)):
                first_holders.setdefault(shard, (stage, tp_rank))
        ranks = [
            pipeline.rank_at(dp_rank, *holder) for holder in first_holders.values() for dp_rank in dp_ranks
        ]
        if keeping.encoding:
            return ranks
        with_experts = [rank for rank in ranks if self._experts_of(name, rank) != (0, 0)]
        return [rank for rank in with_experts if self._owned_by(name, rank)] or ranks[:1]

    def _owned_by(self, name: str, rank: int) -> Ranges:
        placement, ranges = self.plan.weights[name], super()._owned_by(name, rank)
        if placement.dim is None:
            return ranges
        _, stage, tp_rank = self.plan.pipeline.coordinates[rank]
        return common(ranges, owned_ranges(placement, self.plan.widths[stage])[tp_rank])

    def _suffix(self, name: str, rank: int) -> str:
        placement, at = self.plan.weights[name], self.plan.pipeline.coordinates[rank]
        if placement.dim is None and not placement.keeping.divided:
            return ""
        is_named_after_owner = placement.keeping.divided or self.plan.zero
        return f".rank{rank if is_named_after_owner else self.plan.pipeline.rank_at(0, at.stage, at.tp_rank)}"

    def _assembly(self, name: str, rank: int) -> Assembly:
        placement, slices, ranges = self.plan.weights[name], self.slices_of[name], self._ranges(name, rank)
        if placement.keeping.encoding:
            pieces = [(each.parameter, each.byte_ranges) for each in slices if each.ranges == ranges]
            (shard_bytes,) = self.stored_shape(name, rank)
            return Assembly.along(0, ((0, shard_bytes),), pieces)
        if (dim := slices[0].dim) is None:
            return Assembly.of_one(slices[0].parameter)
        ranges = ((0, placement.shape[dim]),) if placement.dim is None else ranges
        if not placement.is_cut_twice:
            return Assembly.along(dim, ranges, [(each.parameter, each.ranges) for each in slices])
        by_replica = {
            experts: self._of_experts(name, rank, experts) for each in slices if (experts := each.experts)
        }
        return Assembly.stacked([by_replica[experts] for experts in sorted(by_replica)])

    def _assembly_of_experts(self, name: str, rank: int) -> Assembly:
        placement, slices = self._placement(name, rank), self.slices_of[name]
        dp_rank, _, tp_rank = self.plan.pipeline.coordinates[rank]
        if not (experts := placement.pieces(tp_rank, self.plan.replicas)[dp_rank]):
            return Assembly.along(0, (), [(slices[0].parameter, ())])  # No row is sent to such a replica.
        if placement.keeping.encoding:
            shard = self._ranges(name, rank)
            pieces = [(each.parameter, each.byte_ranges) for each in slices if each.ranges == shard]
            return Assembly.along(0, byte_pieces(placement, tp_rank, self.plan.replicas)[dp_rank], pieces)
        if placement.is_cut_twice:
            return self._of_experts(name, rank, experts[0])
        return Assembly.along(EXPERTS_DIM, experts, [(each.parameter, each.ranges) for each in slices])

    def _of_experts(self, name: str, rank: int, experts: Span) -> Assembly:
        """Return the assembly of one replica's experts in a rank's shard of a weight that is cut twice."""
        owners = [each for each in self.slices_of[name] if each.experts == experts]
        assert owners[0].dim is not None
        pieces = [(each.parameter, each.ranges) for each in owners]
        return Assembly.along(owners[0].dim, self._ranges(name, rank), pieces)

    def _note_slices(self) -> None:
        super()._note_slices()
        mirrored = {name for mirrors in self._mirrors.values() for name in mirrors}
        self._owners = {
            name: [weight_slice.parameter for weight_slice in self.slices_of[name]]
            for name in sorted(mirrored)
        }
        # The owners' versions that the mirrors have. NumPy can write to the CPU's memory unseen, so owners
        # there have none, and are copied for every call.
        self._versions: dict[str, list[changes.Version]] = {}
        for name, owners in self._owners.items():
            if not any(owner.is_cpu for owner in owners):
                for owner in owners:
                    changes.watch(owner)
                self._versions[name] = [changes.version_of(owner) for owner in owners]

    def _copied_weights(self) -> set[str]:
        return super()._copied_weights() | self._owners.keys()

    def restructure(self, plan: Plan, new_names: Mapping[str, str], added: Mapping[str, NewWeight]) -> None:
        self.refresh()  # from here on the mirrors count as current
        super().restructure(plan, new_names, added)

    def convert(self, dtypes: Mapping[str, torch.dtype]) -> None:
        super().convert(dtypes)
        self._rejoin()

    def _make_slices(self, name: str, holders: list[int]) -> None:
        placement, owners = self.plan.weights[name], self._make_owners(name)
        for rank in holders:
            if any(owner is self.local[rank][name] for _, _, owner in owners):
                continue
            mirror_ranges = ranges_of(
                self._placement(name, rank), self.plan.pipeline.coordinates[rank].tp_rank
            )
            self._mirrors[rank][name] = [
                _Run(
                    placement.dim,
                    position(start, mirror_ranges),
                    stop - start,
                    owner,
                    position(start, owner_ranges),
                    at == rank,
                )
                for at, owner_ranges, owner in owners
                for start, stop in common(mirror_ranges, owner_ranges)
            ]

    def _make_owners(self, name: str) -> list[tuple[int, Ranges, nn.Parameter]]:
        """Make the parameters of a weight, in one tensor group. Return each with its rank and its ranges."""
        placement, mesh = on_first_stage(self.plan, name)
        group = mesh.tensor_group(self._owning_replicas[name])
        named_after = group if self.plan.zero else mesh.tensor_group(0)
        owners: list[tuple[int, Ranges, nn.Parameter]] = []
        for tp_rank, (rank, owned) in enumerate(zip(group, owned_ranges(placement, len(group)))):
            shard, ranges = self.local[rank][name], ranges_of(placement, tp_rank)
            label = name if placement.dim is None else f"{name}.rank{named_after[tp_rank]}"
            if owned and owned == ranges:
                self._add_slice(label, name, owned, shard)
                owners.append((rank, owned, shard))
                continue
            # An earlier rank owns some of this shard, so the rest is owned through views.
            for number, (start, stop) in enumerate(owned):
                view = nn.Parameter(
                    _narrowed(shard.data, placement.dim, position(start, ranges), stop - start), False
                )
                self._add_slice(f"{label}_{number}", name, ((start, stop),), view)
                owners.append((rank, ((start, stop),), view))
        return owners

    def refresh(self) -> None:
        """Copy the owners that may have changed to their mirrors."""
        super().refresh()
        for name, owners in self._owners.items():
            if name not in self._versions:
                self._copy_to_mirrors(name)
            elif self._versions[name] != [changes.version_of(owner) for owner in owners]:
                self._copy_to_mirrors(name)
                self._versions[name] = [changes.version_of(owner) for owner in owners]

    def _copy_to_mirrors(self, name: str) -> None:
        """The owning replica's mirrors copy from the owners, and each other replica from the one before."""
        first = self._owning_replicas[name]
        for stage in dict.fromkeys(self.plan.weights[name].stages):
            for ranks in self.plan.pipeline.meshes[stage].groups(MeshAxis.DP):
                for run in self._mirrors[ranks[first]].get(name, ()):
                    run.refresh(self.local[ranks[first]][name])
                for sender, receiver in pairwise([*ranks[first:], *ranks[:first]]):
                    self.local[receiver][name].data.copy_(self.local[sender][name].detach())

    def linked_mirrors(self, rank: int) -> dict[str, Tensor]:
        """Return a rank's mirrors whose gradients count, as tensors that lead autograd to the owners.

        Each rank of a tensor group gets a replicated weight's whole gradient, so only the first's counts.
        """
        is_first = self.plan.pipeline.coordinates[rank].tp_rank == 0
        return {
            name: _Link.apply(self.local[rank][name], runs, *(run.in_owner(run.owner) for run in runs))
            for name, runs in self._mirrors[rank].items()
            if (is_first or self.plan.weights[name].dim is not None)
            and any(run.owner.requires_grad for run in runs)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._rejoin()

    def _rejoin(self) -> None:
        """After each parameter was given memory of its own, the owners that were views become so again."""
        for name in self._owners:
            self._copy_to_mirrors(name)
        for rank, mirrors in self._mirrors.items():
            for name, runs in mirrors.items():
                for run in runs:
                    if run.is_view:
                        run.owner.data = run.in_mirror(self.local[rank][name].data)
        self._note_slices()


def _owning_replicas(plan: Plan, trainable: set[str]) -> dict[str, int]:
    """Return the replica that owns each weight. The optimizer's state goes there too, as under ZeRO-1.

    Each weight, the largest first, goes to the replica that owns the least of its stage so far.
    """
    dp_ranks = dict.fromkeys(plan.weights, 0)
    elements_owned = [[0] * mesh.replicas for mesh in plan.pipeline.meshes]
    elements = {name: math.prod(plan.weights[name].shape) for name in sorted(trainable)}
    for name in sorted(elements, key=lambda name: -elements[name]):
        by_replica = elements_owned[plan.weights[name].stages[0]]
        dp_ranks[name] = by_replica.index(min(by_replica))
        by_replica[dp_ranks[name]] += elements[name]
    return dp_ranks
