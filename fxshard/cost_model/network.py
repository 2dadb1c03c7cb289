"""The time and bytes of collectives, on rings of the slowest link that they use."""

from dataclasses import dataclass
from typing import Any

from fxshard.core.cluster import Cluster


@dataclass(frozen=True)
class Link:
    bytes_per_s: float
    latency_s: float

    def seconds(self, nbytes: Any, hops: Any = 1) -> Any:
        return nbytes / self.bytes_per_s + hops * self.latency_s


def ring_share(members: Any) -> Any:
    """What each member of an all-reduce sends, for each byte reduced: a scatter, then a gather."""
    return 2 * (members - 1) / members


def link_among(cluster: Cluster, members: int, stride: int) -> Link:
    """For groups of `members` ranks, `stride` apart, that all send at once."""
    gpu, node = cluster.gpu, cluster.gpus_per_node
    if cluster.gpus <= node or members == 1 or node % (members * stride) == 0:
        return Link(gpu.link_bytes_per_s, gpu.link_latency_s)
    # A ring leaves each node once, so its members there pool their shares of the network.
    pooled = max(min(node // stride, members // 2), 1)
    latency_s = gpu.link_latency_s + (gpu.network_latency_s - gpu.link_latency_s) / pooled
    return Link(min(gpu.link_bytes_per_s, gpu.network_bytes_per_s * pooled), latency_s)


def links_between_stages(cluster: Cluster, tp: int, pp: int) -> list[Link]:
    """The slowest link into each stage in any replica, and one more out of the last."""
    gpu, node = cluster.gpu, cluster.gpus_per_node
    near = Link(gpu.link_bytes_per_s, gpu.link_latency_s)
    far = Link(gpu.network_bytes_per_s, gpu.network_latency_s)
    firsts = range(0, min(cluster.gpus, tp * pp * node), tp * pp)  # the pattern repeats after that

    def leaves_node(stage: int) -> bool:
        return any(
            (first + (stage - 1) * tp) // node != (first + (stage + 1) * tp - 1) // node for first in firsts
        )

    return [far if 0 < stage < pp and leaves_node(stage) else near for stage in range(pp + 1)]
