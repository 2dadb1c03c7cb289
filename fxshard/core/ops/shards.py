"""Taking a shard of a tensor, and standing in for an op whose shard is empty."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxshard.core.plan import Ranges


def select_ranges(x: Tensor, dim: int, ranges: Ranges) -> Tensor:
    runs = [x.narrow(dim, start, stop - start) for start, stop in ranges or ((0, 0),)]
    return runs[0] if len(runs) == 1 else torch.cat(runs, dim)


def take(x: Tensor, dim: int, dim_sizes: Sequence[int], ranges: Ranges) -> Tensor:
    """Return `ranges` of the factor `n` of a dim that is the product of `dim_sizes`, (outer, n, inner)."""
    return select_ranges(x.unflatten(dim, dim_sizes), dim + 1, ranges).flatten(dim, dim + 2)


def zeros_after(size: Sequence[int], dtype: torch.dtype, *operands: Tensor) -> Tensor:
    """Stand for an op on a rank whose shard is empty, and keep that rank in the backward pass."""
    if not dtype.is_floating_point:
        return operands[0].new_zeros(size, dtype=dtype)
    summed_in = dtype if dtype.itemsize > 1 else torch.float32  # torch can't add floats of 8 bits
    result = operands[0].new_zeros(size, dtype=summed_in)
    for x in operands:
        if x.requires_grad:
            result = result + x.unsqueeze(0)[:0].to(summed_in).sum()
    return result.to(dtype)
