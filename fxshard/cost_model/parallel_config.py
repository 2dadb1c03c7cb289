"""A parallel configuration. With stage boundaries and the blocks to recompute, it makes a layout."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from fxshard.core.mesh import MeshAxis, Pipeline
from fxshard.core.request import Request, Workload
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.network import Links, find_links, links_in_memory


@dataclass(frozen=True)
class ParallelConfig:
    """The degrees of parallelism, the microbatches of each replica, and the ZeRO stage, for a request."""

    request: Request
    tp: int
    pp: int
    dp: int
    microbatches: int
    zero: int
    offloads_to_fit: bool = False  # its layouts keep as much in host memory as they need to

    @property
    def workload(self) -> Workload:
        return self.request.workload

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline.uniform(self.tp, self.pp, self.dp)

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
        return find_links(self.request.cluster, self.pipeline)

    @cached_property
    def limits_bytes(self) -> Array:
        """The memory limits by [stage, tp_rank]. Replicas are alike, so the smallest GPU of them counts."""
        by_rank = np.array(self.request.cluster.limits_bytes, float)
        return by_rank[_replica_groups(self.pipeline)].min(-1)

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
        groups = _replica_groups(self.pipeline)
        by_rank = np.broadcast_to(nbytes[..., None], groups.shape)
        return float(np.bincount(groups.ravel() // self.request.cluster.gpus_per_node, by_rank.ravel()).max())

    def with_new_tokens(self, new_tokens: int) -> "ParallelConfig":
        workload = replace(self.workload, new_tokens=new_tokens)
        return replace(self, request=replace(self.request, workload=workload))

    def with_executor(self, executor: str) -> "ParallelConfig":
        return replace(self, request=replace(self.request, executor=executor))


def is_one_f_one_b(workload: Workload) -> bool:
    """Return whether a step is a `train_step`. Every other kind returns the whole batch's outputs."""
    return workload.mode == "train" and workload.loop == "train_step"


@lru_cache(maxsize=256)
def _replica_groups(pipeline: Pipeline) -> Array:
    """Return the ranks by [stage, tp_rank, dp_rank]."""
    return np.array([mesh.groups(MeshAxis.DP) for mesh in pipeline.meshes])
