"""Which rank is where. All rank arithmetic, and every group of ranks, comes from here.

Each stage of the pipeline has a mesh: its ranks, laid out along named axes. The pipeline itself is no axis,
because its stages need not be alike.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import NamedTuple


class MeshAxis(StrEnum):
    """A direction along which a stage's ranks differ."""

    DP = "dp"  # data parallelism: the ranks along it are replicas, which divide the batch
    TP = "tp"  # tensor parallelism: the ranks along it are a tensor group, which divides the weights


class Coordinates(NamedTuple):
    """Where a rank is: its replica, its stage, and its place in its tensor group."""

    dp_rank: int
    stage: int
    tp_rank: int


@dataclass(frozen=True)
class Mesh:
    """One stage's ranks. A tensor group's are consecutive, so that they share the fastest link."""

    first_rank: int
    dp: int
    tp: int
    dp_stride: int  # the distance between a rank and its counterpart in the next replica

    def size(self, axis: MeshAxis) -> int:
        return self.tp if axis is MeshAxis.TP else self.dp

    def stride(self, axis: MeshAxis) -> int:
        """Return the distance between two ranks that are neighbours along an axis."""
        return 1 if axis is MeshAxis.TP else self.dp_stride

    def rank_at(self, dp_rank: int, tp_rank: int) -> int:
        return self.first_rank + dp_rank * self.dp_stride + tp_rank

    def tensor_group(self, dp_rank: int) -> list[int]:
        return [self.rank_at(dp_rank, tp_rank) for tp_rank in range(self.tp)]

    def replica_group(self, tp_rank: int) -> list[int]:
        return [self.rank_at(dp_rank, tp_rank) for dp_rank in range(self.dp)]

    def groups(self, axis: MeshAxis) -> list[list[int]]:
        """Return the groups of ranks that differ only along an axis."""
        if axis is MeshAxis.TP:
            return [self.tensor_group(dp_rank) for dp_rank in range(self.dp)]
        return [self.replica_group(tp_rank) for tp_rank in range(self.tp)]


@dataclass(frozen=True)
class Pipeline:
    """The meshes of all stages."""

    meshes: tuple[Mesh, ...]

    @staticmethod
    @lru_cache(maxsize=256)
    def uniform(tp: int, pp: int, dp: int) -> "Pipeline":
        """Return stages of one width. A replica's ranks are consecutive, stage after stage."""
        return Pipeline(tuple(Mesh(stage * tp, dp, tp, dp_stride=pp * tp) for stage in range(pp)))

    @cached_property
    def coordinates(self) -> tuple[Coordinates, ...]:
        """Where each rank is, by rank."""
        by_rank = {
            mesh.rank_at(dp_rank, tp_rank): Coordinates(dp_rank, stage, tp_rank)
            for stage, mesh in enumerate(self.meshes)
            for dp_rank in range(mesh.dp)
            for tp_rank in range(mesh.tp)
        }
        return tuple(by_rank[rank] for rank in sorted(by_rank))

    def rank_at(self, dp_rank: int, stage: int, tp_rank: int) -> int:
        return self.meshes[stage].rank_at(dp_rank, tp_rank)

    def groups(self, axis: MeshAxis) -> list[list[int]]:
        """Return every stage's groups along an axis."""
        return [group for mesh in self.meshes for group in mesh.groups(axis)]

    def pipeline_groups(self) -> list[list[int]]:
        """Return the groups of ranks that pass activations to each other, one rank from each stage."""
        first = self.meshes[0]
        return [
            [mesh.rank_at(dp_rank, tp_rank) for mesh in self.meshes]
            for dp_rank in range(first.dp)
            for tp_rank in range(first.tp)
        ]

    def holder_groups(self, stages: Iterable[int]) -> list[list[int]]:
        """Return the groups of ranks that hold the same part of a weight which is on these stages."""
        meshes = [self.meshes[stage] for stage in stages]
        return [
            sorted(rank for mesh in meshes for rank in mesh.replica_group(tp_rank))
            for tp_rank in range(meshes[0].tp)
        ]
