"""What is known of the nodes of one rank's graph, and how that graph is called.

A feed says what a placeholder or an attribute stands for. Its text is the key that emitted folders use.
"""

from dataclasses import dataclass, field

from torch.fx import Node

from fxshard.core.ops.decoded_weights import EncodedShard
from fxshard.core.ops.dispatch import Dispatch
from fxshard.core.ops.fetching import Bucket


@dataclass(frozen=True)
class InputFeed:
    """A tensor of the call."""

    leaf: int

    def __str__(self) -> str:
        return f"input:{self.leaf}"


@dataclass(frozen=True)
class ReceivedFeed:
    """One of the tensors that the stage before sends."""

    position: int

    def __str__(self) -> str:
        return f"received:{self.position}"


@dataclass(frozen=True)
class CacheFeed:
    """The rank's shard of a cache entry."""

    entry: str

    def __str__(self) -> str:
        return f"cache:{self.entry}"


@dataclass(frozen=True)
class FillingFeed:
    """The cache entries that the rank fills from one chunk of a prompt to the next."""

    def __str__(self) -> str:
        return "filling"


@dataclass(frozen=True)
class TotalsFeed:
    """What gives a microbatch the sums over its whole batch."""

    def __str__(self) -> str:
        return "totals"


@dataclass(frozen=True)
class SizeFeed:
    """The value of a symbol."""

    symbol: str

    def __str__(self) -> str:
        return f"size:{self.symbol}"


@dataclass(frozen=True)
class SeedFeed:
    """The call's seed, which is the same on all ranks."""

    def __str__(self) -> str:
        return "seed"


@dataclass(frozen=True)
class GroupFeed:
    """The process group of the rank's tensor group."""

    def __str__(self) -> str:
        return "group"


@dataclass(frozen=True)
class ContextGroupFeed:
    """The process group of the rank's context group."""

    def __str__(self) -> str:
        return "context_group"


@dataclass(frozen=True)
class DeviceFeed:
    """The rank's device."""

    def __str__(self) -> str:
        return "device"


@dataclass(frozen=True)
class FetcherFeed:
    """What brings the rank the weights that are not plain. A graph has at most one."""

    buckets: tuple[Bucket, ...] = field(compare=False)

    def __str__(self) -> str:
        return "fetcher"


@dataclass(frozen=True)
class DispatcherFeed:
    """What takes the rank's rows to the replicas that own their experts. A graph has at most one."""

    dispatches: tuple[Dispatch, ...] = field(compare=False)

    def __str__(self) -> str:
        return "dispatcher"


@dataclass(frozen=True)
class EncodingFeed:
    """What the bytes of the rank's shard of an encoded weight stand for."""

    name: str
    shard: EncodedShard

    def __str__(self) -> str:
        return f"encoding:{self.name}"


@dataclass(frozen=True)
class OffloaderFeed:
    """What moves saved activations to the host."""

    def __str__(self) -> str:
        return "offloader"


@dataclass(frozen=True)
class WeightFeed:
    """The rank's shard of a plain weight."""

    name: str

    def __str__(self) -> str:
        return f"weight:{self.name}"


@dataclass(frozen=True)
class ConstantFeed:
    """A buffer, or a tensor that the trace holds."""

    name: str

    def __str__(self) -> str:
        return f"constant:{self.name}"


@dataclass(frozen=True)
class CallableFeed:
    """An opaque module, a recomputed region, a chunked run, or what the owners of some experts run."""

    name: str

    def __str__(self) -> str:
        return f"callable:{self.name}"


KeepingFeed = FetcherFeed | DispatcherFeed | EncodingFeed | OffloaderFeed
PlaceholderFeed = (
    InputFeed
    | ReceivedFeed
    | CacheFeed
    | FillingFeed
    | TotalsFeed
    | SizeFeed
    | SeedFeed
    | GroupFeed
    | ContextGroupFeed
    | DeviceFeed
    | KeepingFeed
)
AttributeFeed = WeightFeed | ConstantFeed | CallableFeed
Feed = PlaceholderFeed | AttributeFeed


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
