"""The hardware that a plan is made for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from itertools import groupby
from typing import Any

# The fraction of a GPU's peak that a large matrix product reaches. CPU profiles give achieved rates.
MATMUL_EFFICIENCY = 0.75

# What a profile that names neither is taken to have: PCIe 4.0 used to 80%, and one core's memory rate.
DEFAULT_HOST_LINK_BYTES_PER_S = 25e9
DEFAULT_HOST_MEMORY_BYTES_PER_S = 12e9

_MAX_FIGURE = 1e30  # beyond any size or rate, and still far within a float's range
_NEVER_ZERO = ("memory_bytes", "compute_capability", "multiprocessors")  # besides the rates
# The figures of which more is worse. Of the others, less is.
_COSTS = (
    "overhead_bytes",
    "allocator_slack",
    "launch_s",
    "link_latency_s",
    "network_latency_s",
    "communicator_bytes",
)


@dataclass(frozen=True)
class Gpu:
    """A hardware profile. Rates are peaks, and a link's rate is one way, for one GPU."""

    name: str
    kind: str  # "cuda" or "cpu": they keep different tensors for the backward pass
    memory_bytes: int
    overhead_bytes: int  # what a process takes besides its tensors and its communicators: the CUDA context
    allocator_slack: float  # lost to fragmentation, as a fraction of the activations and gradients
    fp32_flops_per_s: float
    fp16_flops_per_s: float
    bf16_flops_per_s: float | None  # None: no hardware support
    memory_bytes_per_s: float
    launch_s: float  # the least that one op costs
    link_bytes_per_s: float  # inside a node
    link_latency_s: float  # of one hop
    network_bytes_per_s: float  # between nodes
    network_latency_s: float
    sources: tuple[str, ...] = ()
    compute_capability: float | None = None  # NVIDIA's, such as 8.6, which decides the kernels it has
    multiprocessors: int | None = None  # each of them works on one tile of a matrix product at a time
    communicator_bytes: int = 0  # NCCL's buffers for one process group; 0 if `overhead_bytes` covers them all
    host_link_bytes_per_s: float = DEFAULT_HOST_LINK_BYTES_PER_S  # of a copy to or from pinned host memory
    host_memory_bytes_per_s: float = DEFAULT_HOST_MEMORY_BYTES_PER_S  # read and written, as one rank's share

    def faults(self) -> Iterator[str]:
        """Describe each figure that no hardware can have."""
        if self.kind not in ("cuda", "cpu"):
            yield f"kind is {self.kind!r}, not cuda or cpu"
        for name, figure in vars(self).items():
            if not isinstance(figure, int | float):
                continue
            must_be_positive = name.endswith("_per_s") or name in _NEVER_ZERO
            if not 0 <= figure < _MAX_FIGURE or (must_be_positive and figure == 0):
                yield f"{name} is {figure}"
        if self.allocator_slack > 1:
            yield f"allocator_slack is {self.allocator_slack}, not from 0 to 1"


def weakest(profiles: Iterable[Gpu]) -> Gpu:
    """Return what all these GPUs can be counted on for: the worst of each figure, named as the slowest."""
    distinct = tuple(dict.fromkeys(profiles))
    return distinct[0] if len(distinct) == 1 else _weakest(distinct)


@lru_cache(maxsize=64)
def _weakest(profiles: tuple[Gpu, ...]) -> Gpu:
    worst: dict[str, Any] = {}
    for name in (field.name for field in fields(Gpu) if field.name not in ("name", "kind", "sources")):
        figures = [getattr(gpu, name) for gpu in profiles]
        worst[name] = None if None in figures else max(figures) if name in _COSTS else min(figures)
    sources = tuple(dict.fromkeys(source for gpu in profiles for source in gpu.sources))
    return replace(min(profiles, key=lambda gpu: gpu.fp16_flops_per_s), sources=sources, **worst)


@dataclass(frozen=True)
class Cluster:
    """The GPUs of a job: their profiles, their memory limits, and how many share a node."""

    gpu: Gpu  # the profile of all ranks, or if they differ the `weakest` of theirs
    limits_bytes: tuple[int, ...]  # one for each rank
    gpus_per_node: int
    # The whole memory of each rank's device, if the limits are less because others use some of it.
    whole_bytes: tuple[int, ...] = ()
    host_memory_bytes: int | None = None  # the most that the ranks of one node may offload; None for no limit
    profiles: tuple[Gpu, ...] = ()  # the distinct ones, if there are several
    profile_of_rank: tuple[int, ...] = ()  # indices into `profiles`

    @property
    def gpus(self) -> int:
        return len(self.limits_bytes)

    @property
    def is_mixed(self) -> bool:
        """Whether the ranks' profiles differ."""
        return bool(self.profiles)

    def gpu_of(self, rank: int) -> Gpu:
        return self.profiles[self.profile_of_rank[rank]] if self.profiles else self.gpu

    def weakest_of(self, ranks: Iterable[int]) -> Gpu:
        """Return what all these ranks can be counted on for, such as the link that joins them."""
        if not self.profiles:
            return self.gpu
        return weakest(self.profiles[index] for index in sorted({self.profile_of_rank[r] for r in ranks}))

    @property
    def spelled(self) -> str:
        """The profiles as the option `gpu` takes them: `t4`, or `2xrtx-4090,rtx-3090`."""
        if not self.profiles:
            return self.gpu.name
        names = (self.profiles[index].name for index in self.profile_of_rank)
        runs = ((len(list(run)), name) for name, run in groupby(names))
        return ",".join(name if count == 1 else f"{count}x{name}" for count, name in runs)

    def with_profiles(self, by_rank: Sequence[Gpu]) -> "Cluster":
        """Return the cluster with a profile for each rank. If they are all the same, it is not mixed."""
        indices = {gpu: index for index, gpu in enumerate(dict.fromkeys(by_rank))}
        if len(indices) == 1:
            return replace(self, gpu=by_rank[0], profiles=(), profile_of_rank=())
        of_rank = tuple(indices[gpu] for gpu in by_rank)
        return replace(self, gpu=weakest(indices), profiles=tuple(indices), profile_of_rank=of_rank)

    def with_each_profile(self, change: Callable[[Gpu], Gpu]) -> "Cluster":
        if not self.profiles:
            return replace(self, gpu=change(self.gpu))
        changed = [change(gpu) for gpu in self.profiles]
        return self.with_profiles([changed[index] for index in self.profile_of_rank])

    def of_ranks(self, ranks: Sequence[int]) -> "Cluster":
        """Return the cluster whose GPUs are like those of these ranks, which may repeat."""
        limits = tuple(self.limits_bytes[rank] for rank in ranks)
        whole = tuple(self.whole_bytes[rank] for rank in ranks) if self.whole_bytes else limits
        chosen = replace(self, limits_bytes=limits, whole_bytes=whole if whole != limits else ())
        return chosen.with_profiles([self.gpu_of(rank) for rank in ranks]) if self.profiles else chosen

    def with_gpus(self, gpus: int) -> "Cluster":
        """Return the cluster of its first GPUs, or with more that are like its smallest."""
        smallest = self.limits_bytes.index(min(self.limits_bytes))
        return self.of_ranks([rank if rank < self.gpus else smallest for rank in range(gpus)])

    def profile_faults(self) -> Iterator[str]:
        """Describe each way in which the profiles are not those of these ranks."""
        for gpu in (self.gpu, *self.profiles):
            for fault in gpu.faults():
                yield f"the hardware profile's {fault}"
        if len(self.profile_of_rank) != (self.gpus if self.profiles else 0):
            yield "profile_of_rank needs an entry for each rank if there are profiles, and else none"
        if not all(0 <= index < len(self.profiles) for index in self.profile_of_rank):
            yield f"profile_of_rank must be from 0 to {len(self.profiles) - 1}"
        if any(gpu.kind != self.gpu.kind for gpu in self.profiles):
            yield "the profiles are of different kinds"
