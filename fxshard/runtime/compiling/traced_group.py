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

from fxshard.core import pairs, torch_private
from fxshard.core.torch_private import process_group_named


@torch.library.custom_op("fxshard::all_reduce", mutates_args=())
def _all_reduce(x: Tensor, group: str) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    pairs.sum_in_place(total, process_group_named(group))
    return total


@_all_reduce.register_fake
def _(x: Tensor, group: str) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("fxshard::all_gather", mutates_args=())
def _all_gather(x: Tensor, ranks: int, group: str) -> Tensor:
    by_rank, process_group = x.new_empty(ranks, *x.shape), process_group_named(group)
    by_rank[process_group.rank()] = x
    pairs.fill_from_ranks(by_rank.unbind(), process_group)
    return by_rank


@_all_gather.register_fake
def _(x: Tensor, ranks: int, group: str) -> Tensor:
    return x.new_empty(ranks, *x.shape)


for _op in (_all_reduce, _all_gather):
    torch_private.keep_in_order(_op)


class TracedGroup:
    """Has the methods of a process group that torch.distributed's functions call. None is asynchronous."""

    def __init__(self, name: str) -> None:
        self.name = name

    def size(self) -> int:
        return process_group_named(self.name).size()

    def allreduce(self, tensors: Sequence[Tensor], options: Any) -> None:
        if options.reduceOp != dist.ReduceOp.SUM:
            raise NotImplementedError("A traced group only sums.")
        for x in tensors:
            x.copy_(_all_reduce(x, self.name))

    def allgather(self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], options: Any) -> None:
        for by_rank, x in zip(outputs, inputs):
            for output, gathered in zip(by_rank, _all_gather(x, len(by_rank), self.name).unbind()):
                output.copy_(gathered)


def traced_group(name: str) -> TracedGroup:
    """Return what stands for the process group of this name."""
    group = _group_named(name)
    torch_private.give_ranks_of(process_group_named(name), group)
    return group


_group_named = cache(TracedGroup)
