"""A parallel configuration. With stage boundaries and the blocks to recompute, it makes a layout."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from fxshard.core.batch_rows import rows_by_replica
from fxshard.core.cluster import Cluster, Gpu, weakest
from fxshard.core.mesh import MeshAxis, Pipeline
from fxshard.core.pass_orders import ONE_F_ONE_B, PassOrder
from fxshard.core.request import Request, Workload
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.group_gpus import GroupGpus, group_gpus
from fxshard.cost_model.network import Link, Links, all_to_all_link, find_links, links_in_memory

Capacities = tuple[float, ...]  # of each rank of a tensor group, relative to the largest

_NO_RANK = -1  # at a place beyond a stage's width


class Degrees(NamedTuple):
    """How the GPUs are arranged: the width of each stage, the replicas, and those that stay unused."""

    widths: tuple[int, ...]
    dp: int
    idle_ranks: tuple[int, ...] = ()
    cp: int = 1

    @property
    def replicas(self) -> int:
        return self.dp * self.cp

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline.of(self.widths, self.replicas, self.idle_ranks, self.cp)


@dataclass(frozen=True)
class ParallelConfig:
    """The stages' widths, the replicas, the microbatches of each, and the ZeRO stage, for a request.

    Stages need not be alike. What concerns one tensor group is priced under `at_stage`. Nor need replicas be,
    if their GPUs differ. The one with the most rows is priced, and the others under `unlike_replicas`.
    """

    request: Request
    widths: tuple[int, ...]
    dp: int
    microbatches: int
    zero: int
    offloads_to_fit: bool = False  # its layouts keep as much in host memory as they need to
    idle_ranks: tuple[int, ...] = ()
    stage: int | None = None  # the one that `tp` and `links.tensor_group` speak of; None for the widest
    row_shares: tuple[int, ...] = ()  # as in a plan
    capacities: tuple[Capacities, ...] = ()  # of each stage, if they are chosen for unlike GPUs
    dp_rank: int | None = None  # the replica that is priced; None for the first with the most rows
    tp_rank: int | None = None  # the rank that `gpus` speaks of, where tables have only one; None for all
    whole_experts: bool = False  # a tensor group divides a layer's experts, and does not split each of them
    expert_parallel: bool = False  # the replicas divide each rank's experts, and the rows travel to them
    sequence_parallel: bool = False  # a tensor group divides the activations between its blocks by position
    cp: int = 1  # the replicas that take the same rows, and divide their positions
    cp_rank: int = 0  # the one of them whose traffic is priced
    schedule: PassOrder = ONE_F_ONE_B

    @staticmethod
    def uniform(
        request: Request, tp: int, pp: int, dp: int, microbatches: int, zero: int
    ) -> "ParallelConfig":
        """Return stages of one width, with no idle rank."""
        return ParallelConfig(request, (tp,) * pp, dp, microbatches, zero)

    @property
    def replicas(self) -> int:
        return self.dp * self.cp

    def at_stage(self, stage: int) -> "ParallelConfig":
        if stage not in self._at_stages:
            self._at_stages[stage] = replace(self, stage=stage)
        return self._at_stages[stage]

    @cached_property
    def _at_stages(self) -> dict[int, "ParallelConfig"]:
        return {}

    def at_tp_rank(self, tp_rank: int) -> "ParallelConfig":
        return self if len(self.gpus) == 1 else replace(self, tp_rank=tp_rank)

    def at_replica(self, dp_rank: int) -> "ParallelConfig":
        """A replica has no more microbatches than rows, unless they are chunks or it must keep in step."""
        most = self.microbatches if self.runs_in_step or self.chunks > 1 else self.rows_by_replica[dp_rank]
        return replace(self, dp_rank=dp_rank, microbatches=min(self.microbatches, most))

    @cached_property
    def rows_by_replica(self) -> tuple[int, ...]:
        """Each beam of a generation is a row, and a replica has all beams of its prompts."""
        prompts = rows_by_replica(self.workload.batch, self.dp, self.row_shares)
        return tuple(count * rows_per_input(self.workload) for count in prompts for _ in range(self.cp))

    @cached_property
    def chunks(self) -> int:
        """A prompt's chunks. They are the microbatches of a prefill that has fewer rows than those."""
        is_chunked = self.workload.mode == "generate" and self.microbatches > max(self.rows_by_replica)
        return self.microbatches if is_chunked else 1

    @property
    def row_parts(self) -> int:
        """The parts of a replica's rows. Bytes are priced for one part, with all of its chunks and tokens."""
        return self.microbatches // self.chunks

    @cached_property
    def priced_replica(self) -> int:
        if self.dp_rank is not None or not self.row_shares:
            return self.dp_rank or 0
        return self.rows_by_replica.index(max(self.rows_by_replica))

    @property
    def replica_sets(self) -> tuple[tuple[int, ...], ...]:
        """The replicas, in sets that have the same GPUs."""
        cluster = self.request.cluster
        return _replica_sets(cluster, self.pipeline) if cluster.is_mixed else (tuple(range(self.replicas)),)

    @cached_property
    def like_replicas(self) -> tuple[int, ...]:
        """The replicas for which the priced one stands."""
        return next(dp_ranks for dp_ranks in self.replica_sets if self.priced_replica in dp_ranks)

    @cached_property
    def unlike_replicas(self) -> tuple["ParallelConfig", ...]:
        """The configuration at the replica with the most rows, in each of the other sets."""
        if self.dp_rank is not None or not self.request.cluster.is_mixed:
            return ()
        others = (dp_ranks for dp_ranks in self.replica_sets if dp_ranks != self.like_replicas)
        return tuple(self.at_replica(max(each, key=self.rows_by_replica.__getitem__)) for each in others)

    @property
    def priced_stage(self) -> int:
        return self.widths.index(self.tp) if self.stage is None else self.stage

    @property
    def tensor_group(self) -> tuple[int, ...]:
        """The ranks that are priced."""
        return self.pipeline.meshes[self.priced_stage].ranks[self.priced_replica]

    @cached_property
    def gpus(self) -> GroupGpus:
        """The profiles of the ranks that are priced."""
        cluster = self.request.cluster
        if not cluster.is_mixed:
            return (cluster.gpu,)
        ranks = self.tensor_group
        return group_gpus(cluster, ranks if self.tp_rank is None else [ranks[self.tp_rank]])

    @cached_property
    def gpu(self) -> Gpu:
        """What all of `gpus` can be counted on for."""
        return self.gpus[0] if len(self.gpus) == 1 else weakest(self.gpus)

    @cached_property
    def gpus_by_stage(self) -> tuple[GroupGpus, ...]:
        cluster, meshes = self.request.cluster, self.pipeline.meshes
        return tuple(group_gpus(cluster, mesh.ranks[self.priced_replica]) for mesh in meshes)

    @cached_property
    def tp(self) -> int:
        return max(self.widths) if self.stage is None else self.widths[self.stage]

    @property
    def pp(self) -> int:
        return len(self.widths)

    @property
    def virtual_stages(self) -> int:
        return len(self.widths) * self.schedule.laps

    def width_of(self, virtual_stage: int) -> int:
        return self.widths[virtual_stage % len(self.widths)]

    def boundary_link(self, virtual_stage: int) -> Link:
        """Return the link to the next one. That back to the first stage is as slow as any on the way."""
        boundaries, stage = self.links.boundaries, virtual_stage % len(self.widths)
        if stage < len(boundaries):
            return boundaries[stage]
        return min(boundaries, key=lambda link: link.bytes_per_s)

    @cached_property
    def has_equal_widths(self) -> bool:
        return len(set(self.widths)) == 1

    @property
    def degrees(self) -> Degrees:
        return Degrees(self.widths, self.dp, self.idle_ranks, self.cp)

    @property
    def workload(self) -> Workload:
        return self.request.workload

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline.of(self.widths, self.replicas, self.idle_ranks, self.cp)

    @property
    def is_one_process(self) -> bool:
        return self.request.executor == "one-process"

    @property
    def divides_weights(self) -> bool:
        """Whether each replica owns a piece of the weights, as under ZeRO-2 and 3."""
        return self.zero >= 2

    @property
    def runs_in_step(self) -> bool:
        """Whether all replicas take part in collectives of each microbatch."""
        return self.divides_weights or self.expert_parallel

    @property
    def hides_gradient_sums(self) -> bool:
        """Whether the last backward pass hides the replicas' sums. On the CPU they take the same cores."""
        return self.gpu.kind == "cuda" and not (self.is_one_process or self.runs_in_step)

    @cached_property
    def all_to_all_link(self) -> Link:
        return self._direct_link(MeshAxis.DP)

    @cached_property
    def context_link(self) -> Link:
        return self._direct_link(MeshAxis.CP)

    def _direct_link(self, axis: MeshAxis) -> Link:
        cluster = self.request.cluster
        if self.is_one_process and cluster.gpu.kind == "cpu":
            return self.links.replica_group
        return _all_to_all_link(cluster, self.degrees, axis)

    @cached_property
    def links(self) -> Links:
        cluster = self.request.cluster
        if self.is_one_process and cluster.gpu.kind == "cpu":
            return links_in_memory(cluster.gpu, self.pp)
        gpus = group_gpus(cluster, self.tensor_group) if cluster.is_mixed else None
        return _links(cluster, self.degrees, self.tp, gpus)

    @cached_property
    def limits_bytes(self) -> Array:
        """The memory limits by [stage, tp_rank]. Of the `like_replicas`, the smallest GPU counts.

        Beyond a stage's width they are infinite.
        """
        by_rank = self.request.cluster.limits_bytes
        if by_rank.count(by_rank[0]) == len(by_rank):
            return np.where(np.arange(max(self.widths)) < np.array(self.widths)[:, None], by_rank[0], np.inf)
        return _limits_bytes(by_rank, self.pipeline, self.like_replicas)

    @property
    def replica_rows(self) -> int:
        return self.rows_by_replica[self.priced_replica]

    @property
    def microbatch_rows(self) -> int:
        """The rows of the largest microbatch, which is the one that is priced."""
        return math.ceil(self.replica_rows / self.row_parts)

    @property
    def full_microbatches(self) -> Array:
        """Each replica's rows, in units of the largest microbatch. Traffic is in proportion to this."""
        by_replica = np.array(self.rows_by_replica)
        if self.runs_in_step:  # one that is short repeats a row
            by_replica = np.maximum(by_replica, self.row_parts)
        return by_replica / self.microbatch_rows

    @property
    def gathered_microbatches(self) -> float:
        """What each replica gives to an all-gather of the outputs, which is padded to the most rows."""
        return max(self.row_parts, self.full_microbatches.max()) if self.row_shares else self.row_parts

    def returned_microbatches(self, first_replica: int = 0) -> float:
        """Return the outputs of the replicas from one on, in units of the priced microbatch."""
        if self.row_shares:
            return float(self.full_microbatches[first_replica:].sum())
        return self.row_parts * (self.dp - first_replica)

    def on_fullest_node(self, nbytes: Array) -> float:
        """Return the most that the ranks of one node have together, of bytes by [stage, tp_rank]."""
        ranks = _ranks(self.pipeline)
        by_rank, exists = np.broadcast_to(nbytes[..., None], ranks.shape), ranks != _NO_RANK
        return float(np.bincount(ranks[exists] // self.request.cluster.gpus_per_node, by_rank[exists]).max())

    def on_one_gpu(self) -> "ParallelConfig":
        """Return the same microbatches, for replicas of a single GPU."""
        return replace(self, widths=(1,), stage=None, capacities=(), expert_parallel=False)

    def with_new_tokens(self, new_tokens: int) -> "ParallelConfig":
        workload = replace(self.workload, new_tokens=new_tokens)
        return replace(self, request=replace(self.request, workload=workload))

    def with_executor(self, executor: str) -> "ParallelConfig":
        return replace(self, request=replace(self.request, executor=executor))


def rows_per_input(workload: Workload) -> int:
    return workload.beams if workload.mode == "generate" else 1


def is_one_f_one_b(workload: Workload) -> bool:
    """Return whether a step is a `train_step`. Every other kind returns the whole batch's outputs."""
    return workload.mode == "train" and workload.loop == "train_step"


# A search comes back to thousands of arrangements, whose degrees take far less room than their meshes.
@lru_cache(maxsize=1 << 14)
def _links(cluster: Cluster, degrees: Degrees, tp: int, gpus: GroupGpus | None) -> Links:
    return find_links(cluster, degrees.pipeline, tp, gpus)


@lru_cache(maxsize=1 << 12)
def _all_to_all_link(cluster: Cluster, degrees: Degrees, axis: MeshAxis) -> Link:
    return all_to_all_link(cluster, degrees.pipeline, axis)


@lru_cache(maxsize=256)
def _ranks(pipeline: Pipeline) -> Array:
    """Return the ranks by [stage, tp_rank, dp_rank]."""
    meshes = pipeline.meshes
    ranks = np.full((len(meshes), max(mesh.tp for mesh in meshes), meshes[0].replicas), _NO_RANK)
    for stage, mesh in enumerate(meshes):
        ranks[stage, : mesh.tp] = np.transpose(mesh.ranks)
    return ranks


@lru_cache(maxsize=256)
def _limits_bytes(by_rank: tuple[int, ...], pipeline: Pipeline, dp_ranks: tuple[int, ...]) -> Array:
    return np.array([*by_rank, np.inf])[_ranks(pipeline)[..., dp_ranks]].min(-1)


@lru_cache(maxsize=256)
def _replica_sets(cluster: Cluster, pipeline: Pipeline) -> tuple[tuple[int, ...], ...]:
    by_profiles: dict[tuple[int, ...], list[int]] = {}
    for dp_rank, groups in enumerate(zip(*(mesh.ranks for mesh in pipeline.meshes))):
        profiles = tuple(cluster.profile_of_rank[rank] for group in groups for rank in group)
        by_profiles.setdefault(profiles, []).append(dp_rank)
    return tuple(map(tuple, by_profiles.values()))
