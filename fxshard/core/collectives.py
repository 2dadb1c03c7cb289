"""The collectives of a tensor group on torch.distributed, and the gradient convention that they carry.

Every rank runs its own backward pass, and a tensor's sharding says what each rank's gradient is:

    Sharding of the tensor   Its gradient on each rank
    Replicate                the whole gradient
    Partial                  the whole gradient
    PartialGrad              a part, which the ranks' gradients add up to
    Shard                    that of its shard; where shards overlap, a part

So each collective's backward pass is another of them:

    Collective               From          To            Backward
    copy_to_tensor_group     Replicate     PartialGrad   all_reduce
    all_reduce               Partial       Replicate     copy_to_tensor_group
    replicate_to_partial     Replicate     Partial       keep_first_gradient
    keep_first_gradient      PartialGrad   Replicate     replicate_to_partial
    all_gather               Shard         Replicate     split
    split                    Replicate     Shard         all_gather
    reduce_scatter           Partial       Shard         gather_to_tensor_group
    gather_to_tensor_group   Shard         PartialGrad   reduce_scatter
    all_to_all               Shard         Shard         all_to_all

The first two are `f` and `g` in Shoeybi et al. 2019, "Megatron-LM". A backward pass here does only its
collective's forward work, because second derivatives are refused under torchrun. Ranks in one process follow
the same convention, in runtime/backends/joint_collectives.py.

The same functions merge the replicas' results along the `dp` axis. Emitted code calls them, so they keep
their names and arguments.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fxshard.core import exchanges, pairs
from fxshard.core.exchanges import Partition, owned_shard
from fxshard.core.ops import select_ranges
from fxshard.core.ops.context import Context
from fxshard.core.ops.regathering import note_gathered
from fxshard.core.ranges import Ranges, owned

_Move = Callable[[Tensor], Tensor]


def _summed(x: Tensor, group: ProcessGroup | None) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    pairs.sum_in_place(total, group)
    return total


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, group: ProcessGroup | None) -> Tensor:
        return _summed(x, group)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def all_reduce(x: Tensor, group: ProcessGroup | None) -> Tensor:
    """Return the sum of the ranks' partial tensors. This follows every row-parallel product."""
    return _AllReduce.apply(x, group) if x.requires_grad else _summed(x, group)


class _CopyToTensorGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, ctx.group), None


def copy_to_tensor_group(x: Tensor, group: ProcessGroup | None) -> Tensor:
    """Return `x` unchanged, and all-reduce its gradient. This goes before every column-parallel product."""
    return _CopyToTensorGroup.apply(x, group) if x.requires_grad and group is not None else x


class _ZeroGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Tensor:
        return _ZeroValue.apply(grad)


class _ZeroValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        return torch.zeros_like(x)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Tensor:
        return _ZeroGradient.apply(grad)


def keep_first_gradient(x: Tensor, rank: int, group: ProcessGroup | None) -> Tensor:
    """Return `x` unchanged. The first rank alone passes its gradient on, so that their sum counts it once."""
    return x if rank == 0 else _ZeroGradient.apply(x)


def replicate_to_partial(x: Tensor, rank: int, group: ProcessGroup | None) -> Tensor:
    """Return `x` on the first rank and zeros on the others, so that a sum over the ranks adds a bias once."""
    if rank == 0:
        return x
    return _ZeroValue.apply(x) if x.requires_grad else torch.zeros_like(x)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        shard: Tensor,
        dim: int,
        dim_sizes: Sequence[int],
        ranges_by_rank: tuple[Ranges, ...],
        group: ProcessGroup,
    ) -> Tensor:
        ctx.dim, ctx.dim_sizes, ctx.ranges = dim, dim_sizes, owned(ranges_by_rank)[dist.get_rank(group)]
        return exchanges.gather_unflattened(shard, dim, owned(ranges_by_rank), group)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        own_grad = select_ranges(grad.unflatten(ctx.dim, ctx.dim_sizes), ctx.dim + 1, ctx.ranges)
        return own_grad, None, None, None, None


def all_gather(
    x: Tensor,
    dim: int,
    dim_sizes: Sequence[int],
    ranges_by_rank: tuple[Ranges, ...],
    group: ProcessGroup | None,
) -> Tensor:
    """Return the whole of a sharded tensor, given each rank's ranges of `n` in (outer, n, inner)."""
    if isinstance(dim_sizes[1], torch.SymInt):  # Shares of a length are disjoint, and can't be hashed.
        partition = Partition(dim, dim_sizes, ranges_by_rank)
        own_shard = partial(partition.shard_of, rank=dist.get_rank(group))
        return _Exchange.apply(x, _gathering(partition, group), own_shard)
    shard = owned_shard(x, dim, dim_sizes, ranges_by_rank, dist.get_rank(group))
    return _AllGather.apply(shard, dim, dim_sizes, ranges_by_rank, group)


class _Exchange(torch.autograd.Function):
    """Moves a tensor in one way, and its gradient in another."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, there: _Move, back: _Move) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


def _gathering(partition: Partition, group: ProcessGroup | None) -> _Move:
    return partial(exchanges.gather, partition=partition, group=group)


def _summing(partition: Partition, group: ProcessGroup | None) -> _Move:
    return partial(exchanges.sum_shards, partition=partition, group=group)


def split(
    x: Tensor,
    dim: int,
    dim_sizes: Sequence[int],
    ranges_by_rank: tuple[Ranges, ...],
    group: ProcessGroup | None,
) -> Tensor:
    """Return this rank's shard of a replicated tensor, and gather its gradient. The shards are disjoint."""
    partition = Partition(dim, dim_sizes, ranges_by_rank)
    own_shard = partial(partition.copy_of_shard, rank=dist.get_rank(group))
    return _Exchange.apply(x, own_shard, _gathering(partition, group))


def reduce_scatter(
    x: Tensor,
    dim: int,
    dim_sizes: Sequence[int],
    ranges_by_rank: tuple[Ranges, ...],
    group: ProcessGroup | None,
) -> Tensor:
    """Return this rank's shard of the sum of the ranks' partial tensors. The shards are disjoint."""
    partition = Partition(dim, dim_sizes, ranges_by_rank)
    return _Exchange.apply(x, _summing(partition, group), _gathering(partition, group))


def gather_to_tensor_group(
    x: Tensor,
    dim: int,
    dim_sizes: Sequence[int],
    ranges_by_rank: tuple[Ranges, ...],
    gathers_again: bool,
    group: ProcessGroup | None,
) -> Tensor:
    """Return the whole of a tensor in disjoint shards, and reduce-scatter its gradient.

    With `gathers_again`, autograd may keep the shard in place of the whole. See core/ops/regathering.py.
    """
    partition = Partition(dim, dim_sizes, ranges_by_rank)
    gather = _gathering(partition, group)
    whole = _Exchange.apply(x, gather, _summing(partition, group))
    if gathers_again:
        note_gathered(whole, [x], lambda shards: gather(shards[0]))
    return whole


def all_to_all(
    x: Tensor,
    dim: int,
    dim_sizes: Sequence[int],
    ranges_by_rank: tuple[Ranges, ...],
    new_dim: int,
    new_dim_sizes: Sequence[int],
    new_ranges_by_rank: tuple[Ranges, ...],
    group: ProcessGroup | None,
) -> Tensor:
    """Return this rank's shard along `new_dim`, given its shard along another dim. Both are disjoint."""
    old = Partition(dim, dim_sizes, ranges_by_rank)
    new = Partition(new_dim, new_dim_sizes, new_ranges_by_rank)
    there = partial(exchanges.repartition, source=old, target=new, group=group)
    return _Exchange.apply(x, there, partial(exchanges.repartition, source=new, target=old, group=group))


# Folders that release 0.1 emitted call these names.
enter, leave, once = copy_to_tensor_group, keep_first_gradient, replicate_to_partial
