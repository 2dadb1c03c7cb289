"""An optimizer's memory and time, from the bytes of the gradients that a rank holds."""

from typing import NamedTuple

import numpy as np

from fxshard.cost_model.arrays import Array
from fxshard.cost_model.parallel_config import ParallelConfig


class OptimizerTraits(NamedTuple):
    """What an optimizer of torch needs, in multiples of the bytes that it updates."""

    state: float
    memory_passes: int  # the reads and writes of one step
    temporaries: int  # alive while it updates one tensor
    uses_foreach: bool  # on CUDA it updates all tensors at once


OPTIMIZERS = {
    "adamw": OptimizerTraits(state=2.0, memory_passes=20, temporaries=2, uses_foreach=True),
    "sgd": OptimizerTraits(state=1.0, memory_passes=8, temporaries=1, uses_foreach=True),
    "adafactor": OptimizerTraits(state=0.01, memory_passes=12, temporaries=3, uses_foreach=False),
}


def optimizer_bytes(config: ParallelConfig, gradient_bytes: Array, largest: Array) -> tuple[Array, Array]:
    """Return the bytes of the state, and of a step's temporaries. `largest` is that of a single gradient.

    ZeRO-1 (Rajbhandari et al. 2020) gives each whole tensor to the replica that has the least so far. So no
    replica gets more than `gradient_bytes / dp + largest * (1 - 1 / dp)`, which is Graham's bound.
    """
    traits, dp = OPTIMIZERS[config.workload.optimizer], config.dp
    updated_bytes = gradient_bytes
    if config.zero:
        updated_bytes = np.minimum(gradient_bytes, gradient_bytes / dp + largest * (1 - 1 / dp))
    all_at_once = traits.uses_foreach and config.request.cluster.gpu.kind == "cuda"
    return traits.state * updated_bytes, updated_bytes if all_at_once else traits.temporaries * largest


def optimizer_seconds(config: ParallelConfig, gradient_bytes: Array) -> Array:
    passes = OPTIMIZERS[config.workload.optimizer].memory_passes / (config.dp if config.zero else 1)
    return gradient_bytes * passes / config.request.cluster.gpu.memory_bytes_per_s
