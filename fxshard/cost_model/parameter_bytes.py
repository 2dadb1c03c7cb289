"""The bytes of the weights and of their gradients on each rank, and where the graph reads them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from fxshard.core.encoding import Encoding, encoded_bytes
from fxshard.core.expert_parallel import EXPERTS_DIM
from fxshard.core.keeping import divided_dim
from fxshard.core.ranges import Ranges, count, overlap
from fxshard.core.sharding import RankRanges
from fxshard.cost_model.arrays import Array, Uses, masked
from fxshard.cost_model.graph_arrays import GraphArrays
from fxshard.frontend.workload import TracedWorkload

HALF_PRECISION = (torch.float16, torch.bfloat16)


class WeightShard(NamedTuple):
    """The dim along which a weight is sharded, and each rank's ranges of it."""

    dim: int
    ranges: RankRanges


class Totals(NamedTuple):
    """Sums over all weights, by tp_rank."""

    weight_bytes: Array
    gradient_bytes: Array
    expert_gradient_bytes: Array


@dataclass(frozen=True, eq=False)
class ParameterBytes:
    """Arrays of bytes are by [weight, tp_rank], with the weights in the order of `reads`."""

    reads: dict[str, list[int]]  # by name, the indices of its reads in `Boundaries.reads`
    uses: Uses  # the same, as positions
    weight_bytes: Array  # as they are stored, so encoded ones count their codes and scales
    gradient_bytes: Array
    half_gradient_bytes: Array  # those of the weights in half precision, which may have master weights
    float16_gradient_bytes: Array  # of those, the ones that need a loss scale
    replicated_gradient_bytes: Array  # those of the weights that are not sharded
    expert_gradient_bytes: Array  # those of experts that no other replica has
    overlap_bytes: Array  # the part of the gradient that a tensor group sums, because shards overlap
    divisible_length: Array  # of the dim that replicas would divide; 0 for a weight of no dims
    encodings: Mapping[str, Encoding]
    buffer_bytes: int
    # Under expert parallelism, the layer of each weight whose bytes are those of a replica's piece.
    expert_layer: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def empty(tp: int) -> "ParameterBytes":
        nothing = np.zeros((0, tp))
        return ParameterBytes(
            {},
            Uses.from_pairs([]),
            nothing,
            nothing,
            nothing,
            nothing,
            nothing,
            nothing,
            nothing,
            nothing,
            {},
            0,
        )

    def scaled(self, factor: Array) -> "ParameterBytes":
        """Return a share of each weight and of its gradient. What a tensor group sums stays as it is."""
        return replace(
            self,
            weight_bytes=factor * self.weight_bytes,
            gradient_bytes=factor * self.gradient_bytes,
            half_gradient_bytes=factor * self.half_gradient_bytes,
            float16_gradient_bytes=factor * self.float16_gradient_bytes,
            expert_gradient_bytes=factor * self.expert_gradient_bytes,
        )

    @cached_property
    def totals(self) -> Totals:
        return Totals(self.weight_bytes.sum(0), self.gradient_bytes.sum(0), self.expert_gradient_bytes.sum(0))

    @cached_property
    def is_expert_parallel(self) -> Array:
        return np.array([name in self.expert_layer for name in self.reads], bool)

    @cached_property
    def is_trained(self) -> Array:
        return np.any(self.gradient_bytes, 1)

    @cached_property
    def is_encoded(self) -> Array:
        return np.array([name in self.encodings for name in self.reads], bool)


def expert_shares(
    traced: TracedWorkload,
    shards: Mapping[str, WeightShard],
    experts: Collection[str],
    tp: int,
    replicas: int,
) -> Array:
    """Return by [weight, tp_rank] the share of a shard that is the largest of the replicas' pieces."""
    shares = np.ones((len(traced.weights), tp))
    for row, (name, weight) in enumerate(traced.weights.items()):
        if name in experts:
            cuts = cuts_of(shards.get(name))
            held = [
                count(ranges) if dim == EXPERTS_DIM else weight.shape[EXPERTS_DIM] for dim, ranges in cuts
            ]
            shares[row] = np.ceil(np.divide(held, replicas)) / np.maximum(held, 1)
    return shares


def with_own_experts(
    shards: ParameterBytes, expert_layer: Mapping[str, int], shares: Array
) -> ParameterBytes:
    """Return the bytes of a rank that has only its piece of the experts, which ZeRO can't divide again."""
    is_expert = np.array([name in expert_layer for name in shards.reads], bool)
    return replace(
        shards.scaled(shares),
        replicated_gradient_bytes=shares * shards.replicated_gradient_bytes,
        expert_gradient_bytes=masked(is_expert, shares * shards.gradient_bytes),
        overlap_bytes=shares * shards.overlap_bytes,
        divisible_length=masked(~is_expert, shards.divisible_length),
        expert_layer=expert_layer,
    )


def cuts_of(shard: WeightShard | None) -> list[tuple[int | None, Ranges]]:
    """Return each rank's dim and ranges, or a single entry that stands for all of a replicated weight."""
    return [(shard.dim, ranges) for ranges in shard.ranges] if shard else [(None, ())]


def _reads_of_tower(traced: TracedWorkload, actual_reads: Mapping[str, list[int]]) -> dict[str, int]:
    """Return for each weight of a call with the tower the workload's latest read up to there."""
    latest, reads = 0, {}
    for node in traced.with_tower.graph.find_nodes(op="get_attr") if traced.with_tower else ():
        latest = reads[str(node.target)] = max(latest, actual_reads.get(str(node.target), [0])[0])
    return reads


def parameter_bytes(
    traced: TracedWorkload, shards: Mapping[str, WeightShard], graph: GraphArrays
) -> ParameterBytes:
    """Return each rank's bytes. A weight that is never read goes with the one before it in the model.

    A tower that the workload leaves out goes with what is read before it in a call that has it.
    """
    actual_reads: dict[str, list[int]] = {}
    for index, node in enumerate(graph.boundaries.reads):
        actual_reads.setdefault(str(node.target), []).append(index)
    reads: dict[str, list[int]] = {}
    previous_read, tower_reads = 0, _reads_of_tower(traced, actual_reads)
    weight_bytes, gradient_bytes, overlap_bytes, lengths = np.zeros((4, len(traced.weights), graph.tp))
    for row, (name, weight) in enumerate(traced.weights.items()):
        reads[name] = actual_reads.get(name) or [tower_reads.get(name, previous_read)]
        previous_read = reads[name][0]
        has_gradient = graph.has_backward and name in actual_reads and name in traced.trainable
        weight_bytes[row] = unsharded_bytes = weight.nbytes({})
        if name in shards:
            dim, ranges = shards[name]
            lengths[row] = [count(of_rank) for of_rank in ranges]
            weight_bytes[row] *= lengths[row] / weight.shape[dim]
            if has_gradient:
                overlap_bytes[row] = unsharded_bytes * count(overlap(ranges)) / weight.shape[dim]
        elif weight.shape:
            lengths[row] = weight.shape[divided_dim(weight.shape, None)]
        if has_gradient:
            gradient_bytes[row] = weight_bytes[row]
        if encoding := traced.encodings.get(name):
            stored = [encoded_bytes(encoding, weight.shape, *cut) for cut in cuts_of(shards.get(name))]
            weight_bytes[row] = lengths[row] = stored
    starts = graph.start_of_read
    uses = Uses.from_pairs([(row, starts[read]) for row, name in enumerate(reads) for read in reads[name]])

    def gradients_in(*dtypes: torch.dtype) -> Array:
        has_dtype = np.array([weight.dtype in dtypes for weight in traced.weights.values()], bool)
        return masked(has_dtype, gradient_bytes)

    is_replicated = np.array([name not in shards for name in traced.weights], bool)
    return ParameterBytes(
        reads=reads,
        uses=uses,
        weight_bytes=weight_bytes,
        gradient_bytes=gradient_bytes,
        half_gradient_bytes=gradients_in(*HALF_PRECISION),
        float16_gradient_bytes=gradients_in(torch.float16),
        replicated_gradient_bytes=masked(is_replicated, gradient_bytes),
        expert_gradient_bytes=np.zeros_like(gradient_bytes),
        overlap_bytes=overlap_bytes,
        divisible_length=lengths,
        encodings=traced.encodings,
        buffer_bytes=traced.buffer_bytes,
    )
