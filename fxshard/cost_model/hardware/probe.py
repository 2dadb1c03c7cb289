"""One rank of a calibration. The ranks compute at the same time, as those of a real job do."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

_CALLS_PER_SAMPLE = 20  # for work so short that the clock and the synchronisation would dominate
_MATMUL_SIZES = (128, 256, 512, 1024, 2048, 4096, 8192)


def measure(device: torch.device, ranks: int, seconds: float) -> dict[str, float]:
    """Return the measured figures, under the keys of a profile."""
    is_gpu = device.type == "cuda"
    figures = {
        "fp32_tflops": _matmul_flops_per_s(device, torch.float32, seconds) / 1e12,
        "fp16_tflops": _matmul_flops_per_s(device, torch.float16, seconds) / 1e12,
        "bf16_tflops": 0.0,
    }
    if not is_gpu or torch.cuda.is_bf16_supported(including_emulation=False):
        figures["bf16_tflops"] = _matmul_flops_per_s(device, torch.bfloat16, seconds) / 1e12

    source = torch.ones(2**26 if is_gpu else 2**25, device=device)  # well beyond the caches
    copy = partial(torch.empty_like(source).copy_, source)
    figures["memory_gb_per_s"] = 2 * source.nbytes / _seconds(copy, device, seconds) / 1e9
    figures["launch_us"] = _launch_seconds(device, seconds) * 1e6
    if is_gpu:
        figures |= architecture(device) | _host_figures(source, seconds)

    if ranks == 2:
        # A ring of two makes two hops, and each rank sends the whole tensor's worth of bytes.
        tiny = torch.zeros(8, device=device)
        large = torch.zeros(2**26 if is_gpu else 2**22, device=device)
        small_s = _seconds(partial(dist.all_reduce, tiny), device, seconds, 10, together=True)
        large_s = _seconds(partial(dist.all_reduce, large), device, seconds, together=True)
        figures["link_gb_per_s"] = large.nbytes / large_s / 1e9
        figures["link_latency_us"] = small_s / 2 * 1e6
    return figures


def architecture(gpu: torch.device) -> dict[str, float]:
    """Return what decides a GPU's kernels and their waves. AMD's have no compute capability, which is 0."""
    properties = torch.cuda.get_device_properties(gpu)
    return {
        "compute_capability": 0 if torch.version.hip else properties.major + properties.minor / 10,
        "multiprocessors": properties.multi_processor_count,
    }


def _host_figures(on_gpu: torch.Tensor, seconds: float) -> dict[str, float]:
    """Return the rates that offloading depends on: of a copy from pinned memory, and of one in the host's."""
    pinned = torch.ones(on_gpu.shape, pin_memory=True)
    upload = partial(on_gpu.copy_, pinned, non_blocking=True)
    copy = partial(torch.empty(pinned.shape).copy_, pinned)
    return {
        "host_link_gb_per_s": pinned.nbytes / _seconds(upload, on_gpu.device, seconds) / 1e9,
        "host_memory_gb_per_s": 2 * pinned.nbytes / _seconds(copy, pinned.device, seconds) / 1e9,
    }


def launch_mix(device: torch.device) -> list[Callable[[], torch.Tensor]]:
    """Return calls of one kernel each, on tensors so small that only the launch takes time.

    They are the kinds of op that a model makes, which differ severalfold in the host's time.
    """
    x, weight = torch.ones(2, 4, 8, device=device), torch.ones(8, 8, device=device)
    row, ids = weight[0], torch.zeros(2, 4, dtype=torch.long, device=device)
    return [
        lambda: F.linear(x, weight),
        lambda: F.embedding(ids, weight),
        lambda: torch.add(x, x),
        lambda: torch.mul(x, row),
        lambda: torch.pow(x, 2),
        lambda: F.silu(x),
        lambda: torch.mean(x, -1, keepdim=True),
        lambda: torch.softmax(x, -1),
        lambda: torch.cat([x, x], -1),
        lambda: x.to(torch.float16),
    ]


def _launch_seconds(device: torch.device, seconds: float) -> float:
    calls = launch_mix(device)
    return _seconds(lambda: [call() for call in calls], device, seconds, _CALLS_PER_SAMPLE) / len(calls)


def _matmul_flops_per_s(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """Return the best rate over growing sizes. It stops early where a dtype is emulated, and so very slow."""
    best = 0.0
    for size in _MATMUL_SIZES:
        left, right = torch.randn(2, size, size, device=device, dtype=dtype)
        taken = _seconds(partial(F.linear, left, right), device, seconds / len(_MATMUL_SIZES))
        best = max(best, 2 * size**3 / taken)
        if 8 * taken > seconds / 2:  # the next size is 8 times the work
            break
    return best


def _seconds(
    work: Callable[[], object], device: torch.device, budget_s: float, calls: int = 1, together: bool = False
) -> float:
    """Return the median time of one call. With `together`, all ranks make the same number of calls."""

    def sample() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    sample()  # loads kernels, touches pages and opens connections
    count = torch.tensor(max(3, int(budget_s / sample())), device=device)
    if together:
        dist.all_reduce(count, dist.ReduceOp.MIN)
    return statistics.median(sample() for _ in range(int(count))) / calls


def main(kind: str, rank: int, ranks: int, seconds: float, folder: Path) -> None:
    device = torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    # The ranks meet in a file, and the backend picks its own free ports.
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=ranks)
    figures = measure(device, ranks, seconds)
    dist.destroy_process_group()
    if rank == 0:
        (folder / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]), Path(sys.argv[5]))
