"""The collectives for ranks that share a process. Each takes and returns one tensor for every rank.

They follow the gradient convention of core/collectives.py, so a graph that is right here is right under
torchrun. Their backward passes are collectives too, which makes second derivatives right as well.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from fxshard.core import collectives, ops
from fxshard.core.cross_mesh import CrossMeshReshard
from fxshard.core.exchanges import Partition, owned_shard
from fxshard.core.ops.context import Context
from fxshard.core.ops.regathering import note_gathered
from fxshard.core.ranges import Ranges, owned
from fxshard.runtime.backends import peer_copies

Gradients = tuple[Tensor | None, ...]
_Move = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def _told_apart(by_rank: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """Return a tensor for each rank. Ranks on one device share memory, but autograd must tell them apart."""
    return tuple(x.detach() for x in by_rank)


class Joint(torch.autograd.Function):
    """A collective whose backward pass has either all ranks' gradients or none."""

    @staticmethod
    def remember(ctx: Context, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        ctx.set_materialize_grads(False)  # a weight outside the loss must get no gradient, and not zeros
        ctx.likes = [(x.shape, x.dtype, x.device) for x in outputs]
        return outputs

    @staticmethod
    def complete(ctx: Context, grads: Gradients) -> list[Tensor]:
        if all(grad is None for grad in grads):
            return []
        return [
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(grads, ctx.likes)
        ]


class _AllReduce(Joint):
    @staticmethod
    def forward(ctx: Context, *xs: Tensor) -> Sequence[Tensor]:
        return Joint.remember(ctx, _told_apart(peer_copies.all_reduce(xs)))

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        complete = Joint.complete(ctx, grads)
        return copy_to_tensor_group(complete) if complete else grads


def all_reduce(xs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return _AllReduce.apply(*xs)


class _CopyToTensorGroup(Joint):
    @staticmethod
    def forward(ctx: Context, *xs: Tensor) -> Sequence[Tensor]:
        return Joint.remember(ctx, _told_apart(xs))

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        complete = Joint.complete(ctx, grads)
        return all_reduce(complete) if complete else grads


def copy_to_tensor_group(xs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    is_followed = torch.is_grad_enabled() and any(x.requires_grad for x in xs)
    return _CopyToTensorGroup.apply(*xs) if is_followed else tuple(xs)


class _AllGather(Joint):
    @staticmethod
    def forward(
        ctx: Context, dim: int, dim_sizes: Sequence[int], ranges_by_rank: tuple[Ranges, ...], *shards: Tensor
    ) -> Sequence[Tensor]:
        ctx.dim, ctx.dim_sizes, ctx.ranges = dim, dim_sizes, owned(ranges_by_rank)
        gathering = peer_copies.Gathering(shards, dim, ranges_by_rank)
        return Joint.remember(ctx, _told_apart(gathering.whole_on(shard.device) for shard in shards))

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        if complete := Joint.complete(ctx, grads):
            grads = tuple(
                ops.select_ranges(grad.unflatten(ctx.dim, ctx.dim_sizes), ctx.dim + 1, ranges)
                for grad, ranges in zip(copy_to_tensor_group(complete), ctx.ranges)
            )
        return None, None, None, *grads


def all_gather(
    xs: Sequence[Tensor], dim: int, dim_sizes: Sequence[int], ranges_by_rank: tuple[Ranges, ...]
) -> tuple[Tensor, ...]:
    shards = [owned_shard(x, dim, dim_sizes, ranges_by_rank, rank) for rank, x in enumerate(xs)]
    return _AllGather.apply(dim, dim_sizes, ranges_by_rank, *shards)


class _Exchange(Joint):
    """Moves the ranks' tensors in one way, and their gradients by another collective."""

    @staticmethod
    def forward(ctx: Context, there: _Move, back: _Move, *xs: Tensor) -> Sequence[Tensor]:
        ctx.back = back
        return Joint.remember(ctx, _told_apart(there(xs)))

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        complete = Joint.complete(ctx, grads)
        return None, None, *(ctx.back(complete) if complete else grads)


def split(
    xs: Sequence[Tensor], dim: int, dim_sizes: Sequence[int], ranges_by_rank: tuple[Ranges, ...]
) -> tuple[Tensor, ...]:
    partition = Partition(dim, dim_sizes, ranges_by_rank)
    return _Exchange.apply(
        lambda wholes: list(map(partition.copy_of_shard, wholes, partition.ranks)),
        lambda grads: all_gather(grads, *partition),
        *xs,
    )


def reduce_scatter(
    xs: Sequence[Tensor], dim: int, dim_sizes: Sequence[int], ranges_by_rank: tuple[Ranges, ...]
) -> tuple[Tensor, ...]:
    partition = Partition(dim, dim_sizes, ranges_by_rank)
    return _Exchange.apply(
        partial(peer_copies.reduce_scatter, partition=partition),
        lambda grads: gather_to_tensor_group(grads, *partition, gathers_again=False),
        *xs,
    )


def gather_to_tensor_group(
    xs: Sequence[Tensor],
    dim: int,
    dim_sizes: Sequence[int],
    ranges_by_rank: tuple[Ranges, ...],
    gathers_again: bool,
) -> tuple[Tensor, ...]:
    partition = Partition(dim, dim_sizes, ranges_by_rank)

    def gather(shards: Sequence[Tensor]) -> list[Tensor]:
        return list(map(peer_copies.all_gather(shards, *partition).whole_on, (x.device for x in shards)))

    def gather_on(device: torch.device, shards: Sequence[Tensor]) -> Tensor:
        return peer_copies.all_gather(shards, *partition).whole_on(device)

    wholes = _Exchange.apply(gather, lambda grads: reduce_scatter(grads, *partition), *xs)
    for whole in wholes if gathers_again else ():
        note_gathered(whole, xs, partial(gather_on, whole.device))
    return wholes


def all_to_all(
    xs: Sequence[Tensor],
    dim: int,
    dim_sizes: Sequence[int],
    ranges_by_rank: tuple[Ranges, ...],
    new_dim: int,
    new_dim_sizes: Sequence[int],
    new_ranges_by_rank: tuple[Ranges, ...],
) -> tuple[Tensor, ...]:
    old = Partition(dim, dim_sizes, ranges_by_rank)
    new = Partition(new_dim, new_dim_sizes, new_ranges_by_rank)
    there = partial(peer_copies.all_to_all, source=old, target=new)
    return _Exchange.apply(there, lambda grads: all_to_all(grads, *new, *old), *xs)


JOINT: dict[object, Callable[..., tuple[Tensor, ...]]] = {
    collectives.all_reduce: all_reduce,
    collectives.all_gather: all_gather,
    collectives.copy_to_tensor_group: copy_to_tensor_group,
    collectives.split: split,
    collectives.reduce_scatter: reduce_scatter,
    collectives.gather_to_tensor_group: gather_to_tensor_group,
    collectives.all_to_all: all_to_all,
}


class _CrossMesh(Joint):
    @staticmethod
    def forward(
        ctx: Context, way: CrossMeshReshard, devices: Sequence[torch.device], *xs: Tensor
    ) -> Sequence[Tensor]:
        ctx.way_back, ctx.senders = way.reversed(), [x.device for x in xs]
        return Joint.remember(ctx, _told_apart(peer_copies.cross_mesh(xs, way, devices)))

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        if complete := Joint.complete(ctx, grads):
            return None, None, *cross_mesh(complete, ctx.way_back, ctx.senders)
        return (None,) * len(ctx.needs_input_grad)


def cross_mesh(
    xs: Sequence[Tensor], way: CrossMeshReshard, devices: Sequence[torch.device]
) -> Sequence[Tensor]:
    """Hand a tensor to a group of another width, on these devices. Its gradient comes back the same way."""
    is_followed = torch.is_grad_enabled() and any(x.requires_grad for x in xs)
    return _CrossMesh.apply(way, devices, *xs) if is_followed else peer_copies.cross_mesh(xs, way, devices)


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(copy.detach() for copy in (x, *others))

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        first, *others = grads
        if first is not None and torch.is_grad_enabled():
            first = take_first_copy([first, *(grad for grad in others if grad is not None)])
        return first, *[None] * len(others)


def replicate(x: Tensor, others: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Hand one of the caller's tensors to a tensor group, given the copies that its other ranks have.

    Each rank computes its whole gradient, so that of the first is passed on.
    """
    return _Replicate.apply(x, *(copy.detach() for copy in others))


class _TakeFirstCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, *xs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.devices = [x.device for x in xs]
        return xs[0].detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        if grad is None:
            return (None,) * len(ctx.devices)
        return replicate(grad, [grad.to(device) for device in ctx.devices[1:]])


def take_first_copy(xs: Sequence[Tensor]) -> Tensor:
    """Hand a replicated tensor to the caller. Its gradient goes to every rank."""
    return _TakeFirstCopy.apply(*xs)


class _Sentinel(torch.autograd.Function):
    """Saves a tensor inside a recomputed region, so that reading it starts the recomputation."""

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.clone()


def recompute(region: Callable[..., tuple[object, ...]], results: int, *args: object) -> tuple[object, ...]:
    """Run a region for all ranks, and keep only its inputs for the backward pass.

    Autograd has a thread for each device, and two of them must not recompute the region at once. So before a
    gradient enters the region, its thread takes a lock and asks for a saved tensor.
    """

    def with_sentinels(*args: object) -> tuple[list[Tensor], tuple[object, ...]]:
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        return [_Sentinel.apply(anchor) for _ in range(results)], region(*args)

    sentinels, outputs = ops.recompute(with_sentinels, *args)
    lock = threading.Lock()

    def hook_for(sentinel: Context) -> Callable[[Tensor], None]:
        def recompute_first(grad: Tensor) -> None:
            with lock:
                _ = sentinel.saved_tensors

        return recompute_first

    for sentinel, output in zip(sentinels, outputs):
        if (
            isinstance(output, Tensor)
            and output.grad_fn is not None
            and all(output is not arg for arg in args)
        ):
            output.register_hook(hook_for(sentinel.grad_fn))
    return outputs
