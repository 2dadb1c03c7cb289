"""The links between ranks. A collective runs on a ring, at the speed of the ring's slowest link."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from typing import TypeVar

from fxshard.core.cluster import Cluster, Gpu
from fxshard.core.mesh import Mesh, MeshAxis, Pipeline
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.group_gpus import GroupGpus, group_gpus

BUCKET_BYTES = 25 * 2**20  # smaller gradients are joined up to this size before they are summed

_Numbers = TypeVar("_Numbers", float, Array)


@dataclass(frozen=True)
class Link:
    """A connection in the alpha-beta model: each hop takes a latency, and each byte its time on the wire."""

    bytes_per_s: float
    latency_s: float

    def seconds(self, nbytes: Array, hops: Array | int = 0) -> Array:
        return nbytes / self.bytes_per_s + hops * self.latency_s


@dataclass(frozen=True)
class Links:
    """The slowest link of each kind of group, when all groups of that kind send at once."""

    tensor_group: Link
    replica_group: Link
    pipeline_group: Link
    tied_weights: Link  # among the ranks of all stages and replicas that have one `tp_rank`
    boundaries: tuple[Link, ...]  # from each stage to the next


def all_reduce_factor(ranks: _Numbers) -> _Numbers:
    """Return the bytes that each rank of a ring all-reduce sends, for each byte of the tensor.

    A reduce-scatter and an all-gather each send `(ranks - 1) / ranks` (Patarasuk and Yuan 2009).
    """
    return 2 * (ranks - 1) / ranks


def all_reduce_hops(ranks: int) -> int:
    return 2 * (ranks - 1)


def find_links(
    cluster: Cluster, pipeline: Pipeline, tp: int | None = None, gpus: GroupGpus | None = None
) -> Links:
    """Return the links, with that of the tensor groups of one width that have these GPUs.

    Idle ranks change none of them. A group of unlike GPUs has the slowest of their links.
    """
    meshes = pipeline.meshes
    tensor_groups = [group for mesh in meshes if tp in (None, mesh.tp) for group in mesh.ranks]
    if gpus:
        tensor_groups = [group for group in tensor_groups if group_gpus(cluster, group) == gpus]
    # If any ring through the stages leaves a node, then so does that of their first or of their last ranks.
    ends, replicas = (0, -1), range(meshes[0].replicas)
    through_stages = [[mesh.ranks[dp_rank][end] for mesh in meshes] for end in ends for dp_rank in replicas]
    through_all = [[mesh.ranks[dp_rank][end] for dp_rank in replicas for mesh in meshes] for end in ends]
    return Links(
        tensor_group=ring_link(cluster, tensor_groups),
        replica_group=ring_link(cluster, [mesh.replica_group(end) for mesh in meshes for end in ends]),
        pipeline_group=ring_link(cluster, through_stages),
        tied_weights=ring_link(cluster, through_all),
        boundaries=_boundary_links(cluster, pipeline),
    )


def links_in_memory(cpu: Gpu, pp: int) -> Links:
    """Return the links of CPU ranks in one process, where to send a byte is to read it and write it."""
    link = Link(cpu.memory_bytes_per_s / 2, latency_s=0)
    return Links(link, link, link, link, boundaries=(link,) * (pp - 1))


def ring_link(cluster: Cluster, groups: Sequence[Sequence[int]]) -> Link:
    """Return the slowest link of some rings that are alike, each of rising and about evenly spaced ranks."""
    gpu, node_size, group = cluster.weakest_of(chain(*groups)), cluster.gpus_per_node, groups[0]
    if all(ring[0] // node_size == ring[-1] // node_size for ring in groups):
        return Link(gpu.link_bytes_per_s, gpu.link_latency_s)
    # A ring leaves each node once, so its ranks there pool their shares of the network.
    stride = (group[-1] - group[0]) // (len(group) - 1)
    pooled = max(min(node_size // stride, len(group) // 2), 1)
    mean_latency_s = gpu.link_latency_s + (gpu.network_latency_s - gpu.link_latency_s) / pooled
    return Link(min(gpu.link_bytes_per_s, gpu.network_bytes_per_s * pooled), mean_latency_s)


def all_to_all_link(cluster: Cluster, pipeline: Pipeline, axis: MeshAxis = MeshAxis.DP) -> Link:
    """Return the link over which a rank sends every other along an axis as much, directly and at once.

    What goes to other nodes takes the rank's own share of the network, which nothing pools here.
    """
    groups = [mesh.replica_group(end) for mesh in pipeline.meshes for end in (0, -1)]
    size = pipeline.meshes[0].size(axis)
    groups = [group[first : first + size] for group in groups for first in range(0, len(group), size)]
    gpu = cluster.weakest_of(chain(*groups))
    fewest_in_node = min(
        min(Counter(rank // cluster.gpus_per_node for rank in group).values()) for group in groups
    )
    if fewest_in_node == size:
        return Link(gpu.link_bytes_per_s, gpu.link_latency_s)
    remote_share = (size - fewest_in_node) / (size - 1)
    return Link(min(gpu.link_bytes_per_s, gpu.network_bytes_per_s / remote_share), gpu.network_latency_s)


@lru_cache(maxsize=4)  # each width of a pipeline asks for the same
def _boundary_links(cluster: Cluster, pipeline: Pipeline) -> tuple[Link, ...]:
    return tuple(_boundary_link(cluster, *neighbours) for neighbours in pairwise(pipeline.meshes))


def _boundary_link(cluster: Cluster, sender: Mesh, receiver: Mesh) -> Link:
    """Return the network if the two stages span nodes in any replica, and otherwise the link in a node."""
    gpu = cluster.weakest_of(chain(*sender.ranks, *receiver.ranks))
    for senders, receivers in zip(sender.ranks, receiver.ranks):
        if senders[0] // cluster.gpus_per_node != receivers[-1] // cluster.gpus_per_node:
            return _shared_link(gpu.network_bytes_per_s, gpu.network_latency_s)
    return _shared_link(gpu.link_bytes_per_s, gpu.link_latency_s)


_shared_link = lru_cache(maxsize=64)(Link)
