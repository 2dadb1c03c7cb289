"""How a rank's shard of a weight is put together from its owners, and how its gradient is taken apart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxshard.core.ranges import Ranges, common, count, positions
from fxshard.runtime.copies import Copy, start_filling


class Run(NamedTuple):
    """Consecutive indices that a shard and an owner have in common."""

    start_in_shard: int
    start_in_owner: int
    length: int


@dataclass(frozen=True)
class Assembly:
    """One rank's shard as it is stored, with each owner of some of it."""

    shape: tuple[int, ...]
    dim: int | None  # along which the owners lie; None if one has all of it
    owners: list[nn.Parameter]
    runs: list[list[Run]]  # for each owner
    first_experts: list[int] | None = None  # for each owner, where its own start, if the weight is cut twice

    @classmethod
    def along(cls, dim: int, ranges: Ranges, pieces: Sequence[tuple[nn.Parameter, Ranges]]) -> "Assembly":
        """Return the assembly of a shard with some ranges, from owners that each have ranges of their own."""
        like, _ = pieces[0]
        shape = (*like.shape[:dim], count(ranges), *like.shape[dim + 1 :])
        # An empty shard takes no index from the first owner. That keeps its rank in the backward pass.
        used = [(owner, owned) for owner, owned in pieces if common(ranges, owned)] or pieces[:1]
        runs = [
            [
                Run(position(start, ranges), position(start, owned), stop - start)
                for start, stop in common(ranges, owned)
            ]
            for _, owned in used
        ]
        return cls(shape, dim, [owner for owner, _ in used], runs)

    @classmethod
    def of_one(cls, owner: nn.Parameter) -> "Assembly":
        return cls(tuple(owner.shape), None, [owner], [[]])

    @classmethod
    def stacked(cls, parts: Sequence["Assembly"]) -> "Assembly":
        """Return the assembly of a shard that is cut twice, given those of its runs of experts in order."""
        *starts, experts = accumulate((part.shape[0] for part in parts), initial=0)
        return cls(
            (experts, *parts[0].shape[1:]),
            parts[0].dim,
            [owner for part in parts for owner in part.owners],
            [runs for part in parts for runs in part.runs],
            [start for part, start in zip(parts, starts) for _ in part.owners],
        )

    def _by_owner(self, shard: Tensor) -> Iterator[tuple[Tensor, nn.Parameter, list[Run]]]:
        """Yield each owner with its runs, and before them the view of a shard that has its experts."""
        for index, (owner, runs) in enumerate(zip(self.owners, self.runs)):
            starts = self.first_experts
            yield shard if starts is None else shard.narrow(0, starts[index], len(owner)), owner, runs

    def pairs(self, shard: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each part of a shard, with the part of an owner that has its values."""
        for view, owner, runs in self._by_owner(shard):
            if self.dim is None:
                yield view, owner.detach()
                continue
            for run in runs:
                yield (
                    view.narrow(self.dim, run.start_in_shard, run.length),
                    owner.detach().narrow(self.dim, run.start_in_owner, run.length),
                )

    def split_gradient(self, gradient: Tensor) -> list[Tensor | None]:
        """Return each owner's gradient, in its dtype. They stay on the device, and may be views."""
        return [
            self._part_of(view, owner, runs).to(owner.dtype)
            if owner.requires_grad and (runs or self.dim is None or not owner.numel())
            else None
            for view, owner, runs in self._by_owner(gradient)
        ]

    def _part_of(self, gradient: Tensor, owner: Tensor, runs: list[Run]) -> Tensor:
        if self.dim is None:
            return gradient
        if len(runs) == 1 and runs[0].length == owner.shape[self.dim]:
            return gradient.narrow(self.dim, runs[0].start_in_shard, runs[0].length)
        part = gradient.new_zeros(owner.shape)  # where shards overlap, this one may have only some of it
        for run in runs:
            values = gradient.narrow(self.dim, run.start_in_shard, run.length)
            part.narrow(self.dim, run.start_in_owner, run.length).copy_(values)
        return part


def start_assembling(shards: Sequence[tuple[Assembly, Tensor]], device: torch.device) -> Copy:
    """Begin to fill one device's shards from their owners. Those on the host come on a side stream."""
    uploads = []
    for assembly, shard in shards:
        for target, source in assembly.pairs(shard):
            if source.is_cpu:
                uploads.append((target, source))
            else:
                target.copy_(source)
    return start_filling(uploads, device)


def position(index: int, ranges: Ranges) -> int:
    """Return where an index of the whole weight is in a tensor that has these ranges."""
    return positions(((index, index + 1),), ranges)[0][0]
