"""How a layout keeps each weight, and the bytes that last from one step to the next. See `core.keeping`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fxshard.core.keeping import Keeping
from fxshard.cost_model.arrays import Array, masked
from fxshard.cost_model.keeping.offload import Offload, as_mask
from fxshard.cost_model.parameter_bytes import ParameterBytes


@dataclass(frozen=True, eq=False)
class KeptWeights:
    """The masks are over the weights of `shards`, and arrays of bytes are by [weight, tp_rank].

    Under expert parallelism a rank's piece of the experts is its shard here, and does not count as divided.
    """

    shards: ParameterBytes
    replicas: int
    is_divided: Array
    is_on_host: Array
    is_resident: Array

    @staticmethod
    def chosen(shards: ParameterBytes, replicas: int, zero: int, offload: Offload) -> "KeptWeights":
        """Return the keeping under a ZeRO level. ZeRO-2 divides only the weights that have gradients."""
        weights = len(shards.reads)
        is_divided = shards.divisible_length.any(1) & ((zero == 3) | ((zero == 2) & shards.is_trained))
        is_fetched = (is_divided & (zero == 3)) | as_mask(offload.weights, weights)
        return KeptWeights(shards, replicas, is_divided, as_mask(offload.owners, weights), ~is_fetched)

    @staticmethod
    def planned(shards: ParameterBytes, replicas: int, keepings: Sequence[Keeping]) -> "KeptWeights":
        """Return what `keepings` gave, from one entry for each weight."""
        flags = np.array(
            [(each.divided and not each.expert_parallel, each.on_host, each.resident) for each in keepings],
            bool,
        )
        return KeptWeights(shards, replicas, *flags.reshape(-1, 3).T)

    @property
    def is_plain(self) -> Array:
        return ~(self.is_divided | self.is_on_host | self.shards.is_encoded)

    @property
    def has_working_copy(self) -> Array:
        return self.is_resident & (self.is_divided | self.is_on_host)

    def keepings(self) -> dict[str, Keeping]:
        """Return each weight's keeping by name. The replicas take turns at the larger of uneven pieces.

        A layer's projections take the same turn, so that its rows stay with their owner between them.
        """
        expert_layer, is_divided = self.shards.expert_layer, self.is_divided | self.shards.is_expert_parallel
        return {
            name: Keeping(
                divided=bool(is_divided[row]),
                on_host=bool(self.is_on_host[row]),
                resident=bool(self.is_resident[row]),
                encoding=self.shards.encodings.get(name),
                first_replica=expert_layer.get(name, row) % self.replicas if is_divided[row] else 0,
                expert_parallel=name in expert_layer,
            )
            for row, name in enumerate(self.shards.reads)
        }

    @cached_property
    def owned_share(self) -> Array:
        """The share of a shard that its owner has. Replicas are priced alike, each with the largest piece."""
        length = np.maximum(self.shards.divisible_length, 1)
        return np.where(self.is_divided[:, None], np.ceil(length / self.replicas) / length, 1)

    @cached_property
    def owners(self) -> ParameterBytes:
        """The bytes of the owners, wherever they are."""
        if not self.is_divided.any():
            return self.shards
        shards, share = self.shards, self.owned_share
        return replace(
            shards.scaled(share),
            replicated_gradient_bytes=share * shards.replicated_gradient_bytes,
            overlap_bytes=share * shards.overlap_bytes,
        )

    @cached_property
    def on_device(self) -> ParameterBytes:
        """The owners on the device and the working copies, with the gradients that any owners sum."""
        if not (self.is_on_host.any() or self.has_working_copy.any()):
            return self.owners
        owners = self.owners.scaled(~self.is_on_host[:, None])
        working_bytes = masked(self.has_working_copy, self.shards.weight_bytes)
        return replace(owners, weight_bytes=owners.weight_bytes + working_bytes)

    @cached_property
    def on_host(self) -> ParameterBytes:
        return replace(self.owners.scaled(self.is_on_host[:, None]), buffer_bytes=0)

    def gathered_share(self, is_one_process: bool) -> Array:
        """Return the share of each shard that a rank sends when the replicas gather or reduce-scatter it.

        In one process a device reads all pieces that are on the host itself.
        """
        is_gathered = self.is_divided & ~(self.is_on_host & is_one_process)
        return is_gathered[:, None] * (self.replicas - 1) / self.replicas

    def copied_bytes(self, is_one_process: bool) -> Array:
        """Return what it takes to copy each weight from the host, or its gradient to the host."""
        return masked(self.is_on_host, (self.shards if is_one_process else self.owners).weight_bytes)
