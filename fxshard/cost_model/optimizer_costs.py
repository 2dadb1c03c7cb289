"""An optimizer's memory and time, from the bytes of the gradients that a rank holds."""

from typing import NamedTuple

import numpy as np

from fxshard.core.choices import MASTER_BUCKET_BYTES
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.group_gpus import memory_rates
from fxshard.cost_model.parallel_config import ParallelConfig


class OptimizerTraits(NamedTuple):
    """What an optimizer of torch needs, in multiples of the bytes that it updates."""

    state: float
    memory_passes: int  # the reads and writes of one step
    temporaries: int  # alive while it updates one tensor
    uses_foreach: bool  # on CUDA it updates all tensors at once
    fuses: bool = False  # `make_optimizer` gives it a kernel without temporaries


OPTIMIZERS = {
    "adamw": OptimizerTraits(state=2.0, memory_passes=20, temporaries=2, uses_foreach=True, fuses=True),
    "sgd": OptimizerTraits(state=1.0, memory_passes=8, temporaries=1, uses_foreach=True),
    "adafactor": OptimizerTraits(state=0.01, memory_passes=12, temporaries=3, uses_foreach=False),
}

_WIDENING = 2  # the bytes of float32 for each byte of half precision
# Before an update, what was written to a weight is merged into its master, with a mask and two wide tensors.
_MERGE_TEMPORARIES = 0.5 + 2 * _WIDENING
_MASTER_COPY_PASSES = 6  # over the half-precision bytes, to widen the gradients and to round the weights back


def optimizer_bytes(
    config: ParallelConfig,
    gradient_bytes: Array,
    largest: Array,
    half_bytes: Array | float = 0.0,
    float16_bytes: Array | float = 0.0,
    on_host: bool = False,
    expert_bytes: Array | float = 0.0,
) -> tuple[Array, Array]:
    """Return the bytes of the state, and of a step's temporaries.

    `largest` is the bytes of a single gradient. `half_bytes` is the part of `gradient_bytes` that is in half
    precision, and `float16_bytes` the part of that in float16. With master weights, each such weight has a
    float32 copy and float32 state. A step widens the gradients of one bucket at a time, but a loss scale
    replaces all float16 gradients by wide ones first:

        state       = traits.state * plain + (1 + traits.state) * masters
        temporaries = those of updating plain + max(bucket, unscaled) + those of updating bucket

    The temporaries are also at least what it takes to merge the largest weight into its master.
    `expert_bytes` are the gradients of experts that no other replica has, and so none shares in updating.
    """
    traits = OPTIMIZERS[config.workload.optimizer]
    all_at_once = traits.uses_foreach and config.gpu.kind == "cuda" and not on_host

    # A GPU keeps room for the temporaries of an optimizer that the user makes, since it can't swap.
    is_fused = traits.fuses and config.gpu.kind == "cpu" and not on_host

    def update_bytes(updated: Array, largest_updated: Array) -> Array:
        if is_fused:
            return np.zeros_like(updated)
        return updated if all_at_once else traits.temporaries * np.minimum(largest_updated, updated)

    share = _share_updated(config, gradient_bytes, largest, expert_bytes)
    if not config.workload.master_weights:
        plain = share * gradient_bytes
        return traits.state * plain, update_bytes(plain, largest)
    plain, masters = share * (gradient_bytes - half_bytes), share * _WIDENING * half_bytes
    bucket = np.minimum(masters, np.maximum(MASTER_BUCKET_BYTES, _WIDENING * largest))
    unscaled = float16_bytes + np.minimum(largest, float16_bytes)  # the last narrow one is still there
    widened = np.maximum(bucket, unscaled)
    state = traits.state * plain + (1 + traits.state) * masters
    updating = update_bytes(plain, largest) + widened + update_bytes(bucket, _WIDENING * largest)
    merging = float16_bytes + _MERGE_TEMPORARIES * np.minimum(largest, half_bytes)
    return state, np.maximum(updating, merging)


def _share_updated(
    config: ParallelConfig, gradient_bytes: Array, largest: Array, expert_bytes: Array | float
) -> Array | float:
    """Return the largest share of its weights that a replica updates.

    ZeRO-1 (Rajbhandari et al. 2020) gives each whole tensor to the replica that has the least so far. So no
    one of `n` gets more than `gradient_bytes / n + largest * (1 - 1 / n)`, which is Graham's bound.
    Under the higher levels a replica has only the gradients of its pieces, and updates them all.
    """
    if config.zero != 1:
        return 1.0
    alone_bytes = largest + expert_bytes
    return np.minimum(
        1 / config.replicas + alone_bytes / np.maximum(gradient_bytes, 1) * (1 - 1 / config.replicas), 1
    )


def optimizer_seconds(
    config: ParallelConfig, gradient_bytes: Array, expert_bytes: Array | float, on_host: bool = False
) -> Array:
    """Return the time of an update. With master weights, all weights are taken to be in half precision."""
    passes = OPTIMIZERS[config.workload.optimizer].memory_passes
    if config.workload.master_weights:
        passes = _WIDENING * passes + _MASTER_COPY_PASSES
    # Replicas in one process always divide the update.
    owners = config.replicas if config.zero == 1 or (config.is_one_process and not config.zero) else 1
    bytes_per_s = config.gpu.host_memory_bytes_per_s if on_host else memory_rates(config.gpus)
    return ((gradient_bytes - expert_bytes) / owners + expert_bytes) * passes / bytes_per_s
