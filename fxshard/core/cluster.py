"""The hardware that a plan is made for."""

from collections.abc import Iterator
from dataclasses import dataclass

# The fraction of a GPU's peak that a large matrix product reaches. CPU profiles give achieved rates.
MATMUL_EFFICIENCY = 0.75

# What a profile that names neither is taken to have: PCIe 4.0 used to 80%, and one core's memory rate.
DEFAULT_HOST_LINK_BYTES_PER_S = 25e9
DEFAULT_HOST_MEMORY_BYTES_PER_S = 12e9

_MAX_FIGURE = 1e30  # beyond any size or rate, and still far within a float's range
_NEVER_ZERO = ("memory_bytes", "compute_capability", "multiprocessors")  # besides the rates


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


@dataclass(frozen=True)
class Cluster:
    """The GPUs of a job: their profile, their memory limits, and how many share a node."""

    gpu: Gpu
    limits_bytes: tuple[int, ...]  # one for each rank
    gpus_per_node: int
    # The whole memory of each rank's device, if the limits are less because others use some of it.
    whole_bytes: tuple[int, ...] = ()
    host_memory_bytes: int | None = None  # the most that the ranks of one node may offload; None for no limit

    @property
    def gpus(self) -> int:
        return len(self.limits_bytes)
