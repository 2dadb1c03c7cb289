"""What a layout keeps in host memory."""

from dataclasses import dataclass

import numpy as np

from fxshard.core.cluster import Gpu
from fxshard.cost_model.arrays import Array


@dataclass(frozen=True)
class Offload:
    """Weights are named by their rows in `ParameterBytes`."""

    owners: frozenset[int] = frozenset()  # these are on the host, with their gradients and optimizer state
    weights: frozenset[int] = frozenset()  # of those, the ones without a working copy on the device
    activations: frozenset[int] = frozenset()  # the blocks whose saved activations wait on the host

    def __bool__(self) -> bool:
        return bool(self.owners or self.activations)


NO_OFFLOAD = Offload()


def as_mask(members: frozenset[int], length: int) -> Array:
    mask = np.zeros(length, bool)
    mask[list(members)] = True
    return mask


def pinned_bytes(gpu: Gpu, tensor_bytes: Array) -> Array:
    """Return the host memory that each tensor takes. torch rounds a pinned one up to a power of two."""
    if gpu.kind != "cuda":
        return tensor_bytes
    return np.where(tensor_bytes > 0, 2 ** np.ceil(np.log2(np.maximum(np.round(tensor_bytes), 1))), 0)
