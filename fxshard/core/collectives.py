"""The collectives of a tensor group, on torch.distributed and for ranks that share a process.

Between processes gradients follow a convention: a whole or partial tensor has its whole gradient on
every rank, and a split one has a share, to be summed where ranks hold the same elements. In one
process the collectives are copies and sums, and autograd needs no convention.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fxshard.core.ops import select_ranges
from fxshard.core.plan import Ranges
from fxshard.core.ranges import count, owned, positions

Group = Any  # a torch.distributed process group, or None for ranks that share a process


def _summed(x: Tensor, group: Group) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        return _summed(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, ctx.group), None


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """Partial sums to the whole."""
    return _AllReduce.apply(x, group) if x.requires_grad else _summed(x, group)


def copy_to_tensor_group(x: Tensor, group: Group) -> Tensor:
    """A whole tensor as an operand of split ops: its gradient is summed over the ranks."""
    return _Enter.apply(x, group) if x.requires_grad and group is not None else x


class _Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.zeros_like(grad)


def keep_first_gradient(x: Tensor, rank: int, group: Group) -> Tensor:
    """Every rank's copy of a tensor to the whole: the first rank alone passes the gradient on."""
    return x if rank == 0 or group is None else _Blocked.apply(x)


class _Zeroed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return torch.zeros_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def replicate_to_partial(x: Tensor, rank: int, group: Group) -> Tensor:
    """A whole tensor, such as a bias, as partial sums: the first rank alone adds it."""
    if rank == 0:
        return x
    return _Zeroed.apply(x) if x.requires_grad and group is not None else torch.zeros_like(x)


def _own_part(x: Tensor, dim: int, factors: Sequence[int], held: tuple[Ranges, ...], rank: int) -> Tensor:
    x = x.unflatten(dim, (factors[0], count(held[rank]), factors[2]))
    return select_ranges(x, dim + 1, positions(owned(held)[rank], held[rank]))


def _joined(parts: Sequence[Tensor], dim: int, held: tuple[Ranges, ...]) -> Tensor:
    pieces = []
    for part, ranges in zip(parts, owned(held)):
        offset = 0
        for start, stop in ranges:
            pieces.append((start, part.narrow(dim + 1, offset, stop - start)))
            offset += stop - start
    pieces.sort(key=lambda piece: piece[0])
    return torch.cat([piece for _, piece in pieces], dim + 1).flatten(dim, dim + 2)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, part: Tensor, dim: int, factors: Sequence[int], held: tuple[Ranges, ...], group: Group
    ) -> Tensor:
        ctx.where = dim, factors, owned(held)[dist.get_rank(group)]
        size = list(part.shape)
        size[dim + 1] = max(map(count, owned(held)))  # backends gather equal sizes only
        parts = [part.new_empty(size) for _ in held]
        padded = parts[dist.get_rank(group)]
        padded.narrow(dim + 1, 0, part.shape[dim + 1]).copy_(part)
        dist.all_gather(parts, padded, group=group)
        return _joined(parts, dim, held)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dim, factors, ranges = ctx.where
        return select_ranges(grad.unflatten(dim, factors), dim + 1, ranges), None, None, None, None


def all_gather(x: Tensor, dim: int, factors: Sequence[int], held: tuple[Ranges, ...], group: Group) -> Tensor:
    """Split to whole. `held` is each rank's ranges of the middle of `dim`'s three factors."""
    return _AllGather.apply(_own_part(x, dim, factors, held, dist.get_rank(group)), dim, factors, held, group)


def total(xs: Sequence[Tensor]) -> Tensor:
    """The sum, on the first rank's device."""
    result = xs[0] + xs[1].to(xs[0].device)
    for x in xs[2:]:
        result += x.to(result.device)
    return result


def join(xs: Sequence[Tensor], dim: int, factors: Sequence[int], held: tuple[Ranges, ...]) -> Tensor:
    """The whole tensor, on the first rank's device."""
    parts = [_own_part(x, dim, factors, held, rank).to(xs[0].device) for rank, x in enumerate(xs)]
    return _joined(parts, dim, held)


# The collectives that send in the forward pass, and what each does given all ranks' tensors at once.
TOGETHER: dict[Any, Callable[..., Tensor]] = {all_reduce: total, all_gather: join}

# Emitted code of release 0.1 calls these names.
enter, leave, once = copy_to_tensor_group, keep_first_gradient, replicate_to_partial
