"""What is known of the nodes of one rank's graph, and how that graph is called."""

from dataclasses import dataclass
from enum import StrEnum

from torch.fx import Node


class FeedKind(StrEnum):
    """What a rank's graph is given. The values are the spellings that emitted folders use."""

    INPUT = "input"  # a tensor of the call, by its leaf
    RECEIVED = "received"  # a tensor from the stage before, by its position
    CACHE = "state"  # the rank's part of a cache entry
    SIZE = "size"  # the value of a symbol
    SEED = "seed"
    GROUP = "group"  # the tensor-parallel group
    DEVICE = "device"
    WEIGHT = "weight"
    CONSTANT = "constant"
    CALLABLE = "callable"  # an opaque module or a recomputed region


@dataclass(frozen=True)
class Feed:
    """Names an argument of a rank's graph, or the weight, constant or callable behind an attribute."""

    kind: FeedKind
    name: str | int = ""

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}" if self.name != "" else str(self.kind)


@dataclass(frozen=True)
class LocalInfo:
    """What is known of a node of a rank's graph."""

    feed: Feed | None = None  # for a placeholder or an attribute
    module: str | None = None  # the path of the module that an op comes from; None for arithmetic on sizes
    region: int | None = None  # the run of ops that it is recomputed with


_KEY = "local_info"
_NOTHING_KNOWN = LocalInfo()


def local_info(node: Node) -> LocalInfo:
    return node.meta.get(_KEY, _NOTHING_KNOWN)


def set_local_info(node: Node, node_info: LocalInfo) -> None:
    node.meta[_KEY] = node_info


def feed_of(node: Node) -> Feed:
    """Return what a placeholder or an attribute stands for."""
    feed = local_info(node).feed
    assert feed is not None
    return feed
