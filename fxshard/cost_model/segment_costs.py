"""The costs of every run of consecutive segments of a graph, which is what a stage is.

The search makes these tables for all candidate boundaries. A chosen layout's figures come from the same code,
with its stages as the segments.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fxshard.cost_model.activation_memory import activation_memory
from fxshard.cost_model.arrays import Array, Uses, masked
from fxshard.cost_model.graph_arrays import GraphArrays
from fxshard.cost_model.host_time import Seconds
from fxshard.cost_model.network import BUCKET_BYTES, all_reduce_factor
from fxshard.cost_model.node_costs import NodeCosts
from fxshard.cost_model.parameter_bytes import ParameterBytes
from fxshard.cost_model.segments import Segments


class KeptCosts(NamedTuple):
    """The tables that there are only if some weight is not kept plainly, or activations are offloaded."""

    pinned_bytes: Array  # the owners on the host, and their gradients
    host_gradient_bytes: Array
    host_expert_gradient_bytes: Array
    host_half_gradient_bytes: Array
    host_float16_gradient_bytes: Array
    host_largest_gradient_bytes: Array
    host_saved_bytes: Array  # of one microbatch
    sent_bytes_per_microbatch: Array  # among the replicas, to gather weights and to reduce-scatter gradients
    sent_bytes_per_step: Array  # to refresh working copies
    copied_bytes_per_microbatch: Array  # to and from the host
    copied_bytes_per_step: Array


class DeferredCosts(NamedTuple):
    """The tables of the weights' gradients that a microbatch's backward pass puts off."""

    seconds: Array  # which are a part of `backward_s`
    kept_bytes: Array  # until then


@dataclass(frozen=True)
class SegmentCosts:
    """Tables by [first segment, last segment, tp_rank]. What concerns activations is for one microbatch.

    Weights, gradients and saved activations are those on the device.
    """

    weight_bytes: Array
    gradient_bytes: Array
    half_gradient_bytes: Array
    float16_gradient_bytes: Array
    replicated_gradient_bytes: Array
    largest_gradient_bytes: Array
    gradient_buckets: Array
    overlap_bytes: Array
    expert_gradient_bytes: Array
    tied_traffic_bytes: Array  # sent to sum the gradients of weights that other stages hold too
    cache_bytes: Array
    saved_bytes: Array  # until the backward pass
    peak_activation_bytes: Array
    output_bytes: Array
    forward_s: Array
    backward_s: Array
    decode_s: Array  # of all of a replica's rows and tokens
    collective_bytes: Array
    # What crosses the boundary before the run, and the one after it. See `NodeCosts.boundary_bytes`.
    inbound_bytes: Array
    inbound_gradient_bytes: Array
    inbound_traffic_bytes: Array
    outbound_bytes: Array
    outbound_gradient_bytes: Array
    outbound_traffic_bytes: Array
    kept: KeptCosts | None = None
    deferred: DeferredCosts | None = None

    def select(self, first: Array | int, last: Array | int, tp_rank: slice | int) -> "SegmentCosts":
        """Return the same entries of every table."""
        *tables, kept, deferred = vars(self).values()
        entries = first, last, tp_rank
        kept, deferred = (each and each._make(table[entries] for table in each) for each in (kept, deferred))
        return SegmentCosts(*[*(table[entries] for table in tables), kept, deferred])

    def of_segment(self, segment: int) -> "SegmentCosts":
        """Return the costs of a single segment, by tp_rank."""
        return self.select(segment, segment, slice(None))


def segment_costs(
    graph: GraphArrays,
    costs: NodeCosts,
    parameters: ParameterBytes,
    starts: Array,
    recomputed: Array,
    replicas: int,
    tp_rank: int | None = None,
    offloaded: Array | None = None,
) -> SegmentCosts:
    """Return the tables of one rank, or of all.

    `starts` are the segments' first positions, and `recomputed` and `offloaded` are masks over the blocks.
    """
    costs = costs.for_ranks(columns(tp_rank))
    segments = Segments(starts, len(graph.nodes))
    is_recomputed = graph.recomputed_nodes(recomputed)
    activations = activation_memory(graph, costs, segments, is_recomputed, offloaded)
    weights = _parameter_tables(parameters, tuple(starts), len(graph.nodes), tp_rank)
    times, table_shape = costs.times, activations.saved_bytes.shape
    forward_s = pass_seconds(segments, times.forward)
    decode_s = 0.0 if times.decode is None else pass_seconds(segments, times.decode)
    backward_s = pass_seconds(segments, times.backward.plus(times.recompute.scaled(is_recomputed)))
    return SegmentCosts(
        **weights._asdict(),
        tied_traffic_bytes=tied_traffic(segments, parameters, replicas, tp_rank),
        cache_bytes=segments.total(costs.cache_bytes),
        saved_bytes=activations.saved_bytes,
        peak_activation_bytes=activations.peak_bytes,
        output_bytes=segments.total(masked(graph.flags.is_output, costs.result_bytes)),
        forward_s=np.broadcast_to(forward_s, table_shape),
        backward_s=np.broadcast_to(backward_s, table_shape),
        decode_s=np.broadcast_to(decode_s, table_shape),
        collective_bytes=segments.total(costs.collective_bytes + masked(is_recomputed, costs.resent_bytes)),
        inbound_bytes=segments.at_start(costs.boundary_bytes),
        inbound_gradient_bytes=segments.at_start(costs.boundary_gradient_bytes),
        inbound_traffic_bytes=segments.at_start(costs.boundary_traffic_bytes),
        outbound_bytes=segments.at_stop(costs.boundary_bytes),
        outbound_gradient_bytes=segments.at_stop(costs.boundary_gradient_bytes),
        outbound_traffic_bytes=segments.at_stop(costs.boundary_traffic_bytes),
    )


def with_replicas(
    tables: SegmentCosts, segments: Segments, parameters: ParameterBytes, replicas: int, tp_rank: int | None
) -> SegmentCosts:
    """Return the tables for another number of replicas, on which only one of them depends."""
    return replace(tables, tied_traffic_bytes=tied_traffic(segments, parameters, replicas, tp_rank))


def pass_seconds(segments: Segments, seconds: Seconds) -> Array:
    """Return the table of a pass over each run, in which the host and the devices work at once."""
    return np.maximum(segments.total(seconds.device[:, None]), segments.total(seconds.host[:, None]))


class _ParameterTables(NamedTuple):
    """The tables that are the same for every size of microbatch, whatever is recomputed."""

    weight_bytes: Array
    gradient_bytes: Array
    half_gradient_bytes: Array
    float16_gradient_bytes: Array
    replicated_gradient_bytes: Array
    largest_gradient_bytes: Array
    gradient_buckets: Array
    overlap_bytes: Array
    expert_gradient_bytes: Array


@lru_cache(maxsize=8)
def _parameter_tables(
    parameters: ParameterBytes, starts: tuple[int, ...], positions: int, tp_rank: int | None
) -> _ParameterTables:
    return parameter_tables(parameters, Segments(np.array(starts), positions), tp_rank)


def parameter_tables(parameters: ParameterBytes, segments: Segments, tp_rank: int | None) -> _ParameterTables:
    ranks, uses = columns(tp_rank), parameters.uses
    gradient_bytes, expert_bytes = (
        parameters.gradient_bytes[:, ranks],
        parameters.expert_gradient_bytes[:, ranks],
    )
    return _ParameterTables(
        weight_bytes=segments.total_used(uses, parameters.weight_bytes[:, ranks]) + parameters.buffer_bytes,
        gradient_bytes=segments.total_used(uses, gradient_bytes),
        half_gradient_bytes=segments.total_used(uses, parameters.half_gradient_bytes[:, ranks]),
        float16_gradient_bytes=segments.total_used(uses, parameters.float16_gradient_bytes[:, ranks]),
        replicated_gradient_bytes=segments.total_used(uses, parameters.replicated_gradient_bytes[:, ranks]),
        largest_gradient_bytes=largest_used(segments, uses, gradient_bytes),
        gradient_buckets=segments.total_used(
            uses, np.minimum((gradient_bytes - expert_bytes) / BUCKET_BYTES, 1)
        ),
        overlap_bytes=segments.total_used(uses, parameters.overlap_bytes[:, ranks]),
        expert_gradient_bytes=segments.total_used(uses, expert_bytes),
    )


def largest_used(segments: Segments, uses: Uses, by_weight: Array) -> Array:
    """Return the table of the most that any weight has which a run uses."""
    weight, position = segments.first_uses(uses)
    largest = np.zeros((segments.count, by_weight.shape[1]))
    np.maximum.at(largest, segments.of_position[position], by_weight[weight])
    return segments.maximum(largest[None])


def tied_traffic(segments: Segments, parameters: ParameterBytes, replicas: int, tp_rank: int | None) -> Array:
    """Return what it adds to all-reduce a tied weight's gradient over its holders, and not only replicas.

    Each segment that uses the weight counts as a holder, which is exact when the segments are the stages.
    """
    gradient_bytes = parameters.gradient_bytes[:, columns(tp_rank)]
    weights = len(gradient_bytes)
    if len(parameters.uses.item) == weights:  # none is tied
        return segments.zeros(gradient_bytes.shape[1])
    weight, position = segments.first_uses(parameters.uses)
    first_segment, last_segment = np.full(weights, segments.count - 1), np.zeros(weights, int)
    np.minimum.at(first_segment, weight, segments.of_position[position])
    np.maximum.at(last_segment, weight, segments.of_position[position])
    holders = np.maximum(np.bincount(weight, minlength=weights), 1)[:, None]
    extra_bytes = gradient_bytes * (all_reduce_factor(replicas * holders) - all_reduce_factor(replicas))
    used = segments.total_used(parameters.uses, extra_bytes)
    return np.maximum(used - segments.total_contained(first_segment, last_segment, extra_bytes), 0)


def columns(tp_rank: int | None) -> slice:
    return slice(None) if tp_rank is None else slice(tp_rank, tp_rank + 1)
