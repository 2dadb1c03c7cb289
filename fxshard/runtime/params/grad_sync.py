"""Under torchrun: sums the gradients of weights that several ranks hold, and takes their norm."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fxshard.core.ops import select_ranges
from fxshard.core.plan import Placement, Plan, Ranges
from fxshard.core.ranges import common, count, overlap, positions, without
from fxshard.cost_model.stage_costs import BUCKET_BYTES
from fxshard.runtime.params.store import owned_ranges, ranges_of
from fxshard.runtime.world import Groups, place_of


def _stages(placement: Placement) -> tuple[int, ...]:
    return tuple(sorted(set(placement.stages)))


def _views(x: Tensor, dim: int, wanted: Ranges, held: Ranges) -> Iterator[Tensor]:
    for span in wanted:
        ((start, stop),) = positions((span,), held)
        yield x.narrow(dim, start, stop - start)


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(x.dtype for x in tensors):
        bucket: list[Tensor] = []
        for x in (x for x in tensors if x.dtype == dtype):
            if bucket and sum(each.nbytes for each in bucket) + x.nbytes > BUCKET_BYTES:
                yield bucket
                bucket = []
            bucket.append(x)
        yield bucket


def _sum_in_place(tensors: Sequence[Tensor], group: Any) -> None:
    for bucket in _buckets([x for x in tensors if x.numel()]):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            dist.all_reduce(bucket[0], group=group)
            continue
        flat = torch.cat([x.flatten() for x in bucket])
        dist.all_reduce(flat, group=group)
        for x, summed in zip(bucket, flat.split([x.numel() for x in bucket])):
            x.copy_(summed.view_as(x))


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: "GradientSums", names: list[str], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.sums, ctx.names = sums, names
        ctx.set_materialize_grads(False)
        return tuple(weight.view_as(weight) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        """A weight outside the loss has no gradient on any rank, since all run the same graph."""
        own = {
            name: grad.clone(memory_format=torch.contiguous_format)
            for name, grad in zip(ctx.names, grads)
            if grad is not None
        }
        ctx.sums.complete(own)
        return None, None, *map(own.get, ctx.names)


class GradientSums:
    def __init__(self, plan: Plan, rank: int, groups: Groups) -> None:
        self.plan, self.groups = plan, groups
        self.replica, self.stage, self.member = place_of(plan, rank)
        self._overlaps = {name: found for name, p in plan.weights.items() if (found := overlap(p.ranges))}

    def _is_first(self, placement: Placement) -> bool:
        return self.replica == 0 and self.stage == min(placement.stages)

    def begin(self, weights: Mapping[str, Tensor]) -> None:
        """Leave each earlier gradient with one holder, so that the coming sum counts it once."""
        for name, weight in weights.items():
            placement = self.plan.weights[name]
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            elif not self._is_first(placement):
                weight.grad.zero_()
            elif name in self._overlaps and placement.dim is not None:
                held = placement.ranges[self.member]
                foreign = without(held, owned_ranges(placement, self.plan.tp)[self.member])
                for view in _views(weight.grad, placement.dim, foreign, held):
                    view.zero_()

    def complete(self, grads: Mapping[str, Tensor]) -> None:
        self._sum_overlaps({name: grad for name, grad in grads.items() if name in self._overlaps})
        for stages, group in self.groups.holders.items():
            if group is not None and self.stage in stages:
                _sum_in_place(
                    [g for name, g in grads.items() if _stages(self.plan.weights[name]) == stages], group
                )

    def _sum_overlaps(self, grads: Mapping[str, Tensor]) -> None:
        """Copies of key heads. Each rank gives zeros for those that it does not hold."""
        buffers: list[Tensor] = []
        pairs: list[tuple[Tensor, Tensor]] = []
        for name, grad in grads.items():
            placement, shared = self.plan.weights[name], self._overlaps[name]
            dim, held = placement.dim or 0, placement.ranges[self.member]
            buffers.append(grad.new_zeros(*grad.shape[:dim], count(shared), *grad.shape[dim + 1 :]))
            mine = common(held, shared)
            pairs += zip(_views(grad, dim, mine, held), _views(buffers[-1], dim, mine, shared))
        for own, place in pairs:
            place.copy_(own)
        _sum_in_place(buffers, self.groups.tensor)
        for own, place in pairs:
            own.copy_(place)

    def summing(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Stand-ins for those weights whose gradients an ordinary backward pass must sum."""
        names = [name for name in weights if self.plan.dp > 1 or name in self._overlaps]
        return dict(
            zip(names, _Shared.apply(self, names, *(weights[name] for name in names)) if names else ())
        )

    def norm(self, weights: Mapping[str, Tensor], order: float, control: Any) -> Tensor:
        """Of the whole model's gradient, each element counted once."""
        norms = []
        for name, weight in weights.items():
            placement = self.plan.weights[name]
            mine = owned_ranges(placement, self.plan.tp)[self.member]
            if weight.grad is not None and mine and self._is_first(placement):
                places = positions(mine, ranges_of(placement, self.member))
                part = (
                    weight.grad
                    if placement.dim is None
                    else select_ranges(weight.grad, placement.dim, places)
                )
                wide = torch.promote_types(part.dtype, torch.float32)
                norms.append(torch.linalg.vector_norm(part, order, dtype=wide).double())
        own = torch.linalg.vector_norm(torch.stack(norms), order).cpu() if norms else torch.zeros(()).double()
        every = [torch.empty_like(own) for _ in range(self.plan.gpus)]
        dist.all_gather(every, own, group=control)
        return torch.linalg.vector_norm(torch.stack(every), order).float()
