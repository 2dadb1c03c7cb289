"""Which rank is where. All rank arithmetic, and every group of ranks, comes from here.

Each stage of the pipeline has a mesh: its ranks, laid out along named axes. The pipeline itself is no axis,
because its stages need not be alike.

A replica is a set of ranks that has all of the weights. There are `dp * cp` of them, and `dp_rank` numbers
them all. Each `cp` consecutive ones are a context group: they take the same rows, and divide their positions.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, lru_cache
from itertools import chain, count, cycle, islice
from typing import NamedTuple


class MeshAxis(StrEnum):
    """A direction along which a stage's ranks differ."""

    DP = "dp"  # data parallelism: the ranks along it are replicas, which divide the batch
    TP = "tp"  # tensor parallelism: the ranks along it are a tensor group, which divides the weights
    CP = "cp"  # context parallelism: the replicas along it are a context group, which divides the positions


class Coordinates(NamedTuple):
    """Where a rank is: its replica, its stage, and its place in its tensor group."""

    dp_rank: int
    stage: int
    tp_rank: int


@dataclass(frozen=True)
class Mesh:
    """One stage's ranks."""

    ranks: tuple[tuple[int, ...], ...]  # by `dp_rank` and `tp_rank`
    cp: int = 1

    @property
    def replicas(self) -> int:
        return len(self.ranks)

    @property
    def tp(self) -> int:
        """The stage's width."""
        return len(self.ranks[0])

    def size(self, axis: MeshAxis) -> int:
        return {MeshAxis.TP: self.tp, MeshAxis.DP: self.replicas, MeshAxis.CP: self.cp}[axis]

    def rank_at(self, dp_rank: int, tp_rank: int) -> int:
        return self.ranks[dp_rank][tp_rank]

    def tensor_group(self, dp_rank: int) -> list[int]:
        return list(self.ranks[dp_rank])

    def replica_group(self, tp_rank: int) -> list[int]:
        return [tensor_group[tp_rank] for tensor_group in self.ranks]

    def context_group(self, dp_rank: int, tp_rank: int) -> list[int]:
        first = dp_rank - dp_rank % self.cp
        return self.replica_group(tp_rank)[first : first + self.cp]

    def groups(self, axis: MeshAxis) -> list[list[int]]:
        """Return the groups of ranks that differ only along an axis."""
        if axis is MeshAxis.TP:
            return [self.tensor_group(dp_rank) for dp_rank in range(self.replicas)]
        if axis is MeshAxis.CP:
            firsts = range(0, self.replicas, self.cp)
            return [self.context_group(first, tp_rank) for first in firsts for tp_rank in range(self.tp)]
        return [self.replica_group(tp_rank) for tp_rank in range(self.tp)]


@dataclass(frozen=True)
class Pipeline:
    """The meshes of all stages. An idle rank is in none of them."""

    meshes: tuple[Mesh, ...]
    idle_ranks: tuple[int, ...] = ()

    @staticmethod
    @lru_cache(maxsize=256)
    def of(
        widths: tuple[int, ...], replicas: int, idle_ranks: tuple[int, ...] = (), cp: int = 1
    ) -> "Pipeline":
        """Return stages of these widths. The ranks that work go to one context group after the other.

        Within it they go stage after stage, and then replica after replica. So a tensor group's ranks share
        the fastest link, and a context group's the next.
        """
        idle = set(idle_ranks)
        working = (rank for rank in count() if rank not in idle)
        by_stage: list[list[tuple[int, ...]]] = [[] for _ in widths]
        for _ in range(replicas // cp):
            for tensor_groups, width in zip(by_stage, widths):
                tensor_groups += (tuple(islice(working, width)) for _ in range(cp))
        return Pipeline(tuple(Mesh(tuple(tensor_groups), cp) for tensor_groups in by_stage), idle_ranks)

    @staticmethod
    def uniform(tp: int, pp: int, dp: int) -> "Pipeline":
        """Return stages of one width, with no idle rank."""
        return Pipeline.of((tp,) * pp, dp)

    @cached_property
    def coordinates(self) -> Mapping[int, Coordinates]:
        """Where each rank that works is, in the order of the ranks."""
        by_rank = {
            mesh.rank_at(dp_rank, tp_rank): Coordinates(dp_rank, stage, tp_rank)
            for stage, mesh in enumerate(self.meshes)
            for dp_rank in range(mesh.replicas)
            for tp_rank in range(mesh.tp)
        }
        return dict(sorted(by_rank.items()))

    def rank_at(self, dp_rank: int, stage: int, tp_rank: int) -> int:
        return self.meshes[stage].rank_at(dp_rank, tp_rank)

    def mesh_of(self, virtual_stage: int) -> Mesh:
        return self.meshes[virtual_stage % len(self.meshes)]

    def groups(self, axis: MeshAxis) -> list[list[int]]:
        """Return every stage's groups along an axis."""
        return [group for mesh in self.meshes for group in mesh.groups(axis)]

    def batch_groups(self) -> list[list[int]]:
        """Return the groups of replicas' ranks that divide a batch's rows: one from each context group."""
        cp = self.meshes[0].cp
        return [group[cp_rank::cp] for group in self.groups(MeshAxis.DP) for cp_rank in range(cp)]

    def have_one_width(self, stages: Iterable[int]) -> bool:
        return len({self.meshes[stage].tp for stage in stages}) == 1

    def are_all_ranks(self, stages: Iterable[int]) -> bool:
        """Return whether every rank is on one of these stages, and so holds some of a weight that they do."""
        return not self.idle_ranks and len(set(stages)) == len(self.meshes)

    @property
    def is_one_mesh(self) -> bool:
        """Whether every rank holds some of every weight."""
        return self.are_all_ranks([0])

    def pipeline_groups(self) -> list[list[int]]:
        """Return the groups of ranks that pass activations to each other.

        That is one rank from each stage. Where the widths differ, it is all ranks of a replica.
        """
        stages = range(len(self.meshes))
        if self.have_one_width(stages):
            return self.counterpart_groups(stages)
        replicas = zip(*(mesh.ranks for mesh in self.meshes))
        return [list(chain.from_iterable(tensor_groups)) for tensor_groups in replicas]

    def counterpart_groups(self, stages: Iterable[int]) -> list[list[int]]:
        """Return the groups of ranks with one `dp_rank` and one `tp_rank`, on stages of one width."""
        meshes = [self.meshes[stage] for stage in stages]
        return [
            [mesh.rank_at(dp_rank, tp_rank) for mesh in meshes]
            for dp_rank in range(meshes[0].replicas)
            for tp_rank in range(meshes[0].tp)
        ]

    def holder_groups(self, stages: Iterable[int]) -> list[list[int]]:
        """Return the groups of ranks that hold the same part of a weight, on stages of one width."""
        meshes = [self.meshes[stage] for stage in stages]
        return [
            sorted(rank for mesh in meshes for rank in mesh.replica_group(tp_rank))
            for tp_rank in range(meshes[0].tp)
        ]

    @cached_property
    def idle_senders(self) -> Mapping[int, int]:
        """For each idle rank, the working rank that hands it a call's results. The last ones take turns."""
        return dict(zip(self.idle_ranks, cycle(reversed(list(self.coordinates)))))
