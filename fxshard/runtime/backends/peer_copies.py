"""How the collectives of ranks in one process move their data. No device relays that of the others.

Ranks that share a device share the tensor that they get.
"""

import os
import threading
import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad
from torch.cuda import nccl

from fxshard.core import torch_private
from fxshard.core.cross_mesh import CrossMeshReshard
from fxshard.core.errors import FxshardWarning, first_line
from fxshard.core.exchanges import Partition, join_unflattened, owned_shard
from fxshard.core.ranges import Ranges, owned

_NCCL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WARM_UP_ELEMENTS = (1, 2**22)  # NCCL sets up other buffers for large messages than for small ones
_groups_on_nccl: set[tuple[torch.device, ...]] = set()  # which `warm_up` has found to work
_nccl_lock = threading.Lock()  # two split models may share a communicator, which takes one thread at a time


def all_reduce(xs: Sequence[Tensor]) -> list[Tensor]:
    """Return the sum of the ranks' tensors, on each one's device."""
    devices = tuple(x.device for x in xs)
    if len(set(devices)) == 1:
        return [_sum_in_order(xs)] * len(xs)
    return (
        _all_reduce_by_nccl(xs)
        if devices in _groups_on_nccl and _suits_nccl(xs)
        else _all_reduce_by_copies(xs)
    )


def _suits_nccl(xs: Sequence[Tensor]) -> bool:
    """NCCL launches its kernels one GPU after the other, and each waits for the rest.

    In a backward pass autograd has a thread for each GPU. A copy that one of them queued between two of those
    launches would make the kernels wait for each other for ever.
    """
    has_tangent = any(forward_ad.unpack_dual(x).tangent is not None for x in xs)  # which NCCL would drop
    is_taken = xs[0].dtype in _NCCL_DTYPES and xs[0].numel() > 0
    return is_taken and not has_tangent and not torch_private.is_in_backward_pass()


def warm_up(devices: Sequence[torch.device]) -> None:
    """Make a tensor group's NCCL buffers, while torch's cache still leaves room for them."""
    are_distinct_gpus = len({device for device in devices if device.type == "cuda"}) == len(devices) > 1
    launches_block = os.environ.get("CUDA_LAUNCH_BLOCKING", "0") != "0"  # so the first would never return
    if not are_distinct_gpus or launches_block or not (dist.is_available() and dist.is_nccl_available()):
        return
    try:
        for elements in _WARM_UP_ELEMENTS:
            _all_reduce_by_nccl([torch.zeros(elements, device=device) for device in devices])
    except RuntimeError as error:
        message = f"NCCL did not start, so the GPUs copy to each other, which is slower: {first_line(error)}"
        warnings.warn(message, FxshardWarning, stacklevel=2)
    else:
        _groups_on_nccl.add(tuple(devices))


def _sum_in_order(summands: Sequence[Tensor]) -> Tensor:
    total = summands[0] + summands[1]
    for summand in summands[2:]:
        total += summand
    return total


def _all_reduce_by_nccl(xs: Sequence[Tensor]) -> list[Tensor]:
    """Launch one kernel on each GPU's current stream."""
    summands = [x.contiguous() for x in xs]
    sums = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in summands]
    with _nccl_lock:
        nccl.all_reduce(summands, sums)
    return sums


def _all_reduce_by_copies(xs: Sequence[Tensor]) -> list[Tensor]:
    """Each of `n` devices sums an `n`th of the elements, and hands that chunk to the others.

    So each sends `2 (n - 1) / n` of a tensor, as on a ring, and all get the same bits.
    """
    sums = {x.device: x.new_empty(x.numel()) for x in xs}
    chunks_by_rank = [x.reshape(-1).tensor_split(len(sums)) for x in xs]
    start = 0
    for device, chunks in zip(sums, zip(*chunks_by_rank)):
        summed = _sum_in_order([chunk.to(device) for chunk in chunks])
        for whole in sums.values():
            whole.narrow(0, start, len(summed)).copy_(summed)
        start += len(summed)
    return [sums[x.device].view(x.shape) for x in xs]


class Gathering:
    """An all-gather that sends the shards only to the devices that ask for the whole."""

    def __init__(self, owned_shards: Sequence[Tensor], dim: int, ranges_by_rank: tuple[Ranges, ...]) -> None:
        self._shards, self._dim, self._ranges_by_rank = owned_shards, dim, ranges_by_rank
        self._wholes: dict[torch.device, Tensor] = {}

    def whole_on(self, device: torch.device) -> Tensor:
        if device not in self._wholes:
            shards = [shard.to(device) for shard in self._shards]
            self._wholes[device] = join_unflattened(shards, self._dim, owned(self._ranges_by_rank))
        return self._wholes[device]


def all_gather(
    xs: Sequence[Tensor], dim: int, dim_sizes: Sequence[int], ranges_by_rank: tuple[Ranges, ...]
) -> Gathering:
    shards = [owned_shard(x, dim, dim_sizes, ranges_by_rank, rank) for rank, x in enumerate(xs)]
    return Gathering(shards, dim, ranges_by_rank)


def reduce_scatter(xs: Sequence[Tensor], partition: Partition) -> list[Tensor]:
    """Return each rank's shard of the sum of the ranks' tensors, on its device."""
    return [
        _sum_in_order([partition.shard_of(x, rank).to(own.device) for x in xs]).contiguous()
        for rank, own in enumerate(xs)
    ]


def all_to_all(xs: Sequence[Tensor], source: Partition, target: Partition) -> list[Tensor]:
    """Return each rank's shard along one dim, given their shards along another."""
    return [source.join([target.shard_of(x, rank).to(own.device) for x in xs]) for rank, own in enumerate(xs)]


def cross_mesh(xs: Sequence[Tensor], way: CrossMeshReshard, devices: Sequence[torch.device]) -> list[Tensor]:
    """Return a tensor as the ranks on these devices have it, given how a group of another width has it."""
    by_receiver = zip(*(way.messages_from(sender, x) for sender, x in enumerate(xs)))
    parts = [
        way.part_of(receiver, [message.to(device) for message in messages])
        for receiver, (device, messages) in enumerate(zip(devices, by_receiver, strict=True))
    ]
    if way.needs_gather:
        parts = list(map(all_gather(parts, *way.gather_settings).whole_on, devices))
    return [way.shaped_for(receiver, x) for receiver, x in enumerate(parts)]
