"""Runs an in-place collective on many tensors, with few calls and little memory.

Tensors in host memory go through the rank's device, since NCCL takes no others.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fxshard.cost_model.network import BUCKET_BYTES


def in_buckets(
    tensors: Sequence[Tensor], device: torch.device, collective: Callable[[Tensor], object]
) -> None:
    """Give a collective the tensors' values, in dense tensors on a device, and keep what it writes there."""
    for bucket in _buckets(tensors, device):
        is_joined = len(bucket) > 1 or not bucket[0].is_contiguous()
        dense = torch.cat([x.flatten() for x in bucket]) if is_joined else bucket[0]
        on_device = dense.to(device)
        collective(on_device)
        if on_device is not dense:
            dense.copy_(on_device)
        if is_joined:
            for x, values in zip(bucket, dense.split([x.numel() for x in bucket])):
                x.copy_(values.view_as(x))


def _buckets(tensors: Sequence[Tensor], device: torch.device) -> Iterator[list[Tensor]]:
    """Join small tensors. Cut large ones that are not on the device, which may have no room for them."""
    by_kind: dict[tuple[torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
    for x in tensors:
        if x.numel():
            is_cut = x.device != device and x.is_contiguous()
            by_kind[x.dtype, x.device] += x.view(-1).split(BUCKET_BYTES // x.itemsize) if is_cut else [x]
    for alike in by_kind.values():
        bucket: list[Tensor] = []
        bucket_bytes = 0
        for x in alike:
            if bucket and bucket_bytes + x.nbytes > BUCKET_BYTES:
                yield bucket
                bucket, bucket_bytes = [], 0
            bucket.append(x)
            bucket_bytes += x.nbytes
        yield bucket
