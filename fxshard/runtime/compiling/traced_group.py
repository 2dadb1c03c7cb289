"""A process group for torch.compile to trace, so that the functions of core/collectives.py serve as they are.

Each collective becomes a custom op that takes the group's name. The ranks' graphs differ, and are compiled
apart. So these ops are declared to have an effect: otherwise one rank could drop, merge or reorder
collectives that another keeps, and sum tensors that do not belong together.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fxshard.core import torch_private
from fxshard.core.torch_private import process_group_named


@torch.library.custom_op("fxshard::all_reduce", mutates_args=())
def _all_reduce(x: Tensor, group: str) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=process_group_named(group))
    return total


@_all_reduce.register_fake
def _(x: Tensor, group: str) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("fxshard::all_gather", mutates_args=())
def _all_gather(x: Tensor, ranks: int, group: str) -> Tensor:
    by_rank = x.new_empty(ranks, *x.shape)
    dist.all_gather(list(by_rank), x.contiguous(), group=process_group_named(group))
    return by_rank


@_all_gather.register_fake
def _(x: Tensor, ranks: int, group: str) -> Tensor:
    return x.new_empty(ranks, *x.shape)


@torch.library.custom_op("fxshard::all_to_all", mutates_args=())
def _all_to_all(
    x: Tensor, size: Sequence[int], received: Sequence[int], sent: Sequence[int], group: str
) -> Tensor:
    result = x.new_empty(size)
    dist.all_to_all_single(result, x.contiguous(), list(received), list(sent), process_group_named(group))
    return result


@_all_to_all.register_fake
def _(x: Tensor, size: Sequence[int], received: Sequence[int], sent: Sequence[int], group: str) -> Tensor:
    return x.new_empty(size)


@torch.library.custom_op("fxshard::reduce_scatter", mutates_args=())
def _reduce_scatter(x: Tensor, size: Sequence[int], group: str) -> Tensor:
    total = x.new_empty(size)
    dist.reduce_scatter_single(total, x.contiguous(), group=process_group_named(group))
    return total


@_reduce_scatter.register_fake
def _(x: Tensor, size: Sequence[int], group: str) -> Tensor:
    return x.new_empty(size)


for _op in (_all_reduce, _all_gather, _all_to_all, _reduce_scatter):
    torch_private.keep_in_order(_op)


class TracedGroup:
    """Has the methods of a process group that torch.distributed's functions call. None is asynchronous."""

    def __init__(self, name: str) -> None:
        self.name = name

    def size(self) -> int:
        return process_group_named(self.name).size()

    def allreduce(self, tensors: Sequence[Tensor], options: Any) -> None:
        _check_is_sum(options)
        for x in tensors:
            x.copy_(_all_reduce(x, self.name))

    def allgather(self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], options: Any) -> None:
        for by_rank, x in zip(outputs, inputs):
            for output, gathered in zip(by_rank, _all_gather(x, len(by_rank), self.name).unbind()):
                output.copy_(gathered)

    def all_to_all_single(
        self, output: Tensor, x: Tensor, received: Sequence[int], sent: Sequence[int], options: Any
    ) -> None:
        output.copy_(_all_to_all(x, output.shape, received, sent, self.name))

    def reduce_scatter_single(self, output: Tensor, x: Tensor, options: Any) -> None:
        _check_is_sum(options)
        output.copy_(_reduce_scatter(x, output.shape, self.name))

    alltoall_base = all_to_all_single  # its name in earlier releases of torch


def _check_is_sum(options: Any) -> None:
    if options.reduceOp != dist.ReduceOp.SUM:
        raise NotImplementedError("A traced group only sums.")


def traced_group(name: str) -> TracedGroup:
    """Return what stands for the process group of this name."""
    group = _group_named(name)
    torch_private.give_ranks_of(process_group_named(name), group)
    return group


_group_named = cache(TracedGroup)
