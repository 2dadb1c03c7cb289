"""The costs of every run of segments, where weights are not kept plainly or activations are offloaded."""

from dataclasses import replace

import numpy as np

from fxshard.cost_model.activation_memory import offloaded_items
from fxshard.cost_model.arrays import Array, masked
from fxshard.cost_model.graph_arrays import GraphArrays
from fxshard.cost_model.keeping.fetching import Fetching, Transfers
from fxshard.cost_model.keeping.offload import pinned_bytes
from fxshard.cost_model.keeping.weights import KeptWeights
from fxshard.cost_model.node_costs import NodeCosts
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.segment_costs import (
    KeptCosts,
    SegmentCosts,
    columns,
    largest_used,
    segment_costs,
    tied_traffic,
)
from fxshard.cost_model.segments import Segments


def kept_segment_costs(
    config: ParallelConfig,
    graph: GraphArrays,
    costs: NodeCosts,
    kept: KeptWeights,
    fetching: Fetching | None,
    starts: Array,
    recomputed: Array,
    offloaded: Array,
    tp_rank: int | None,
) -> SegmentCosts:
    """Return the tables of one rank, or of all. `recomputed` and `offloaded` are masks over the blocks."""
    gpu, segments, ranks = config.gpu, Segments(starts, len(graph.nodes)), columns(tp_rank)
    if fetching:
        costs, transfers = fetching.added_to(costs), fetching.transfers()
    else:
        transfers = Transfers(*np.zeros((len(Transfers._fields), len(graph.nodes), graph.tp)))
    tables = segment_costs(
        graph, costs, kept.on_device, starts, recomputed, config.replicas, tp_rank, offloaded
    )
    sent, forward_up, backward_up, gradients_down = (segments.total(nbytes[:, ranks]) for nbytes in transfers)
    items, item_bytes = offloaded_items(graph, costs, graph.recomputed_nodes(recomputed), offloaded)
    saved_bytes = segments.total_used(items, item_bytes[:, ranks])

    def of_weights(nbytes: Array) -> Array:
        return segments.total_used(kept.shards.uses, nbytes[:, ranks])

    host = kept.on_host
    refreshed_bytes, copied_bytes = _once_a_step(config, kept)
    kept_costs = KeptCosts(
        pinned_bytes=of_weights(
            pinned_bytes(gpu, host.weight_bytes) + pinned_bytes(gpu, host.gradient_bytes)
        ),
        host_gradient_bytes=of_weights(host.gradient_bytes),
        host_expert_gradient_bytes=of_weights(host.expert_gradient_bytes),
        host_half_gradient_bytes=of_weights(host.half_gradient_bytes),
        host_float16_gradient_bytes=of_weights(host.float16_gradient_bytes),
        host_largest_gradient_bytes=largest_used(segments, host.uses, host.gradient_bytes[:, ranks]),
        host_saved_bytes=segments.total_used(items, pinned_bytes(gpu, item_bytes[:, ranks])),
        sent_bytes_per_microbatch=sent,
        sent_bytes_per_step=of_weights(refreshed_bytes),
        copied_bytes_per_microbatch=forward_up + backward_up + gradients_down + 2 * saved_bytes,
        copied_bytes_per_step=of_weights(copied_bytes),
    )
    # Copies run beside the kernels, and each direction of the link is as fast as if it were alone.
    backward_copy_bytes = np.maximum(saved_bytes + backward_up, gradients_down)
    replicas = 1 if config.divides_weights else config.replicas  # all copies of a piece are in one replica
    return replace(
        tables,
        tied_traffic_bytes=tied_traffic(segments, kept.owners, replicas, tp_rank),
        forward_s=np.maximum(tables.forward_s, saved_bytes / gpu.host_link_bytes_per_s),
        backward_s=np.maximum(tables.backward_s, backward_copy_bytes / gpu.host_link_bytes_per_s),
        kept=kept_costs,
    )


def refresh_traffic_bytes(config: ParallelConfig, kept: KeptWeights) -> Array:
    """Return by [weight, tp_rank] what a rank sends to refresh the working copies of divided weights."""
    return kept.gathered_share(config.is_one_process) * masked(kept.is_resident, kept.shards.gradient_bytes)


def _once_a_step(config: ParallelConfig, kept: KeptWeights) -> tuple[Array, Array]:
    """Return by [weight, tp_rank] the bytes that a rank sends once a step, and those that it copies.

    Under torchrun a gradient on the host that other ranks have too is summed by way of the device, and so
    are ZeRO-1's new weights broadcast.
    """
    shards, host = kept.shards, kept.on_host
    copied_bytes = masked(kept.is_resident & shards.is_trained, kept.copied_bytes(config.is_one_process))
    if not config.is_one_process:
        among_replicas = masked(
            ~kept.is_divided & (config.replicas > 1), host.gradient_bytes - host.expert_gradient_bytes
        )
        in_tensor_group = (config.tp > 1) * (host.replicated_gradient_bytes + host.overlap_bytes)
        summed_bytes = among_replicas + masked(kept.is_on_host, in_tensor_group)
        copied_bytes = copied_bytes + 2 * summed_bytes + (config.zero == 1) * among_replicas
    return refresh_traffic_bytes(config, kept), copied_bytes
