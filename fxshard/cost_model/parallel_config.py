"""A parallel configuration. With stage boundaries and the blocks to recompute, it makes a layout."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from fxshard.core.mesh import Pipeline
from fxshard.core.request import Request, Workload
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.network import Links, find_links, links_in_memory

_NO_RANK = -1  # at a place beyond a stage's width


class Degrees(NamedTuple):
    """How the GPUs are arranged: the width of each stage, the replicas, and those that stay unused."""

    widths: tuple[int, ...]
    dp: int
    idle_ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class ParallelConfig:
    """The stages' widths, the replicas, the microbatches of each, and the ZeRO stage, for a request.

    Stages need not be alike. What concerns one tensor group is priced under `at_stage`.
    """

    request: Request
    widths: tuple[int, ...]
    dp: int
    microbatches: int
    zero: int
    offloads_to_fit: bool = False  # its layouts keep as much in host memory as they need to
    idle_ranks: tuple[int, ...] = ()
    stage: int | None = None  # the one that `tp` and `links.tensor_group` speak of; None for the widest

    @staticmethod
    def uniform(
        request: Request, tp: int, pp: int, dp: int, microbatches: int, zero: int
    ) -> "ParallelConfig":
        """Return stages of one width, with no idle rank."""
        return ParallelConfig(request, (tp,) * pp, dp, microbatches, zero)

    def at_stage(self, stage: int) -> "ParallelConfig":
        return replace(self, stage=stage)

    @cached_property
    def tp(self) -> int:
        return max(self.widths) if self.stage is None else self.widths[self.stage]

    @property
    def pp(self) -> int:
        return len(self.widths)

    @cached_property
    def has_equal_widths(self) -> bool:
        return len(set(self.widths)) == 1

    @property
    def degrees(self) -> Degrees:
        return Degrees(self.widths, self.dp, self.idle_ranks)

    @property
    def workload(self) -> Workload:
        return self.request.workload

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline.of(self.widths, self.dp, self.idle_ranks)

    @property
    def is_one_process(self) -> bool:
        return self.request.executor == "one-process"

    @property
    def divides_weights(self) -> bool:
        """Whether each replica owns a piece of the weights, as under ZeRO-2 and 3."""
        return self.zero >= 2

    @cached_property
    def links(self) -> Links:
        if self.is_one_process and self.request.cluster.gpu.kind == "cpu":
            return links_in_memory(self.request.cluster.gpu, self.pp)
        return find_links(self.request.cluster, self.pipeline, self.tp)

    @cached_property
    def limits_bytes(self) -> Array:
        """The memory limits by [stage, tp_rank]. Replicas are alike, so the smallest GPU of them counts.

        Beyond a stage's width they are infinite.
        """
        return _limits_bytes(self.request.cluster.limits_bytes, self.pipeline)

    @property
    def replicas_dividing_batch(self) -> int:
        """How many replicas share the batch's rows. In `generate` each has them all."""
        return 1 if self.workload.mode == "generate" else self.dp

    @property
    def microbatch_rows(self) -> int:
        """The rows of the largest microbatch, which is the one that is priced."""
        if self.workload.mode == "generate":
            return self.workload.batch * self.workload.beams
        return math.ceil(math.ceil(self.workload.batch / self.dp) / self.microbatches)

    @property
    def full_microbatches(self) -> Array:
        """Each replica's rows, in units of the largest microbatch. Traffic is in proportion to this."""
        if self.workload.mode == "generate":
            generating_replicas = 1 if self.is_one_process else self.dp
            return (np.arange(self.dp) < generating_replicas).astype(float)
        rows, remainder = divmod(self.workload.batch, self.dp)
        by_replica = np.where(np.arange(self.dp) < remainder, rows + 1, rows)
        if self.divides_weights:  # all replicas take part in each gather, so one that is short repeats a row
            by_replica = np.maximum(by_replica, self.microbatches)
        return by_replica / self.microbatch_rows

    def on_fullest_node(self, nbytes: Array) -> float:
        """Return the most that the ranks of one node have together, of bytes by [stage, tp_rank]."""
        ranks = _ranks(self.pipeline)
        by_rank, exists = np.broadcast_to(nbytes[..., None], ranks.shape), ranks != _NO_RANK
        return float(np.bincount(ranks[exists] // self.request.cluster.gpus_per_node, by_rank[exists]).max())

    def on_one_gpu(self) -> "ParallelConfig":
        """Return the same microbatches, for replicas of a single GPU."""
        return replace(self, widths=(1,), stage=None)

    def with_new_tokens(self, new_tokens: int) -> "ParallelConfig":
        workload = replace(self.workload, new_tokens=new_tokens)
        return replace(self, request=replace(self.request, workload=workload))

    def with_executor(self, executor: str) -> "ParallelConfig":
        return replace(self, request=replace(self.request, executor=executor))


def is_one_f_one_b(workload: Workload) -> bool:
    """Return whether a step is a `train_step`. Every other kind returns the whole batch's outputs."""
    return workload.mode == "train" and workload.loop == "train_step"


@lru_cache(maxsize=256)
def _ranks(pipeline: Pipeline) -> Array:
    """Return the ranks by [stage, tp_rank, dp_rank]."""
    meshes = pipeline.meshes
    ranks = np.full((len(meshes), max(mesh.tp for mesh in meshes), meshes[0].dp), _NO_RANK)
    for stage, mesh in enumerate(meshes):
        ranks[stage, : mesh.tp] = np.transpose(mesh.ranks)
    return ranks


@lru_cache(maxsize=256)
def _limits_bytes(by_rank: tuple[int, ...], pipeline: Pipeline) -> Array:
    return np.array([*by_rank, np.inf])[_ranks(pipeline)].min(-1)
