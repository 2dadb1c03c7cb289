"""The GPUs of one tensor group, which need not be alike.

Each rank works at its own GPU's rates. Kernels are chosen for the group as a whole, and are those that its
`weakest` GPU has.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fxshard.core.cluster import Cluster, Gpu
from fxshard.cost_model.arrays import Array

GroupGpus = tuple[Gpu, ...]  # by tp_rank, or a single one for all if they are alike


def group_gpus(cluster: Cluster, ranks: Iterable[int]) -> GroupGpus:
    if not cluster.is_mixed:
        return (cluster.gpu,)
    indices = [cluster.profile_of_rank[rank] for rank in ranks]
    return tuple(cluster.profiles[index] for index in (indices if len(set(indices)) > 1 else indices[:1]))


def per_rank(gpus: GroupGpus, figure: Callable[[Gpu], float]) -> Array | float:
    """Return a figure of the GPUs, to be broadcast against arrays whose last dim is the tp_rank."""
    return figure(gpus[0]) if len(gpus) == 1 else np.array([figure(gpu) for gpu in gpus])


def memory_rates(gpus: GroupGpus) -> Array | float:
    return per_rank(gpus, lambda gpu: gpu.memory_bytes_per_s)


@lru_cache(maxsize=256)
def without_overheads(gpus: GroupGpus) -> GroupGpus:
    """Return all that the costs of nodes depend on. A leaner budget changes the rest."""
    return tuple(replace(gpu, overhead_bytes=0, communicator_bytes=0) for gpu in gpus)
