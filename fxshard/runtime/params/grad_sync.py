"""Under torchrun: sums the gradients of weights that several ranks hold, and takes their norm."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fxshard.core.ops import select_ranges
from fxshard.core.plan import Placement, Plan
from fxshard.core.ranges import Ranges, common, count, merged, overlap, positions, without
from fxshard.runtime.copies import to_device
from fxshard.runtime.job import Job
from fxshard.runtime.params.gradient_buckets import GradientBuckets, GradientMemory, Summing
from fxshard.runtime.params.store import owned_ranges, ranges_of
from fxshard.runtime.params.tied_gradients import sum_over_holders
from fxshard.runtime.torchrun.buckets import in_buckets
from fxshard.runtime.torchrun.groups import Groups, stages_holding


class GradientSync:
    """A weight has copies in every replica, on every stage that uses it, and where its shards overlap.

    A whole weight also has one on each rank of a tensor group, each with the whole gradient. Some CUDA
    kernels add in no fixed order, so those can differ in their last bits, and the copies would drift apart.

    The gradient of a divided weight's piece has been summed over the replicas when it gets here. The piece's
    other copies are all in the same replica.
    """

    def __init__(self, plan: Plan, rank: int, groups: Groups, device: torch.device) -> None:
        self.plan, self.rank, self.groups, self.device = plan, rank, groups, device
        self.coordinates = plan.pipeline.coordinates[rank]
        self.dp_rank, self.stage, self.tp_rank = self.coordinates
        self._width = plan.widths[self.stage]
        own = {name: placement for name, placement in plan.weights.items() if self.stage in placement.stages}
        self._placements = {name: self._of_owners(name, self.stage) for name in own}
        self._across_widths = {
            name for name, placement in own.items() if not plan.pipeline.have_one_width(placement.stages)
        }
        self._overlaps = {
            name: ranges
            for name, placement in self._placements.items()
            if name not in self._across_widths and (ranges := overlap(placement.ranges))
        }
        self._whole = {name for name, placement in own.items() if placement.dim is None and self._width > 1}
        self._divides_any = any(placement.keeping.divided for placement in plan.weights.values())

    def _of_owners(self, name: str, stage: int) -> Placement:
        """Return a weight's placement on a stage, with only those ranges that this replica's owners have."""
        placement = self.plan.placement(name, stage)
        if not (placement.keeping.divided and placement.ranges) or placement.is_cut_twice:
            return placement
        pieces = (placement.pieces(tp_rank, self.plan.replicas) for tp_rank in range(len(placement.ranges)))
        return replace(placement, ranges=tuple(piece[self.dp_rank] for piece in pieces), other_ranges=())

    def prepare(self, weights: Mapping[str, Tensor]) -> None:
        """Before a step, leave each earlier gradient with one holder, so that the sum counts it once."""
        for name, weight in weights.items():
            placement = self._placements[name]
            if weight.grad is None:
                if weight.device != self.device:  # The others get their places in buckets.
                    weight.grad = torch.zeros_like(weight)
            elif not self._is_in_first_group(placement):
                weight.grad.zero_()
            elif placement.dim is not None and (name in self._overlaps or name in self._across_widths):
                ranges = placement.ranges[self.tp_rank]
                not_owned = without(ranges, owned_ranges(placement, self._width)[self.tp_rank])
                for view in _views(weight.grad, placement.dim, not_owned, ranges):
                    view.zero_()

    def buckets(self, weights: Mapping[str, Tensor], job: Job, memory: GradientMemory) -> GradientBuckets:
        """Return the buckets of those weights that are on the device, which sum all but the tied ones.

        Divided weights have collectives of their own among the replicas, whose order among the sums could
        differ from rank to rank. An opaque module may run backward passes of its own. Then no sum is early.
        """
        program = job.program
        may_be_early = not (self._divides_any or program.has_opaque_calls)

        def summing_of(name: str) -> Summing:
            placement = self._placements[name]
            stages = stages_holding(placement)
            if len(stages) > 1 or program.stages_reading[name] > 1:
                return Summing(None, is_early=False)
            group = self.groups.holding(stages, placement.keeping.divided)
            return Summing(group, is_early=may_be_early and group is not None)

        in_order = (name for name in reversed(program.stages_reading) if name in weights)
        on_device = {name: weights[name] for name in in_order if weights[name].device == self.device}
        return GradientBuckets(on_device, summing_of, len(job.microbatches(self.dp_rank)), memory)

    def reduce(self, grads: Mapping[str, Tensor], summed: Container[str] = ()) -> None:
        """Replace each gradient by its sum over all copies. Those that are `summed` lack no replica's.

        The replicas come first, since each rank of a tensor group, or of stages with different widths, may
        add them up in another order.
        """
        by_holders: dict[tuple[bool, tuple[int, ...]], list[Tensor]] = defaultdict(list)
        for name, grad in grads.items():
            if name not in summed:
                placement = self._placements[name]
                by_holders[placement.keeping.divided, stages_holding(placement)].append(grad)
        for is_divided, stages in sorted(by_holders):
            if (group := self.groups.holding(stages, is_divided)) is not None:
                self._all_reduce(by_holders[is_divided, stages], group)
        for name in sorted(self._across_widths.intersection(grads)):
            self._reduce_across_widths(name, grads[name])
        self._reduce_in_tensor_group(grads)

    def has_copies(self, name: str) -> bool:
        """Return whether `reduce` does anything for a weight."""
        placement = self._placements[name]
        holders = self.groups.holding(stages_holding(placement), placement.keeping.divided)
        return holders is not None or any(
            name in names for names in (self._overlaps, self._whole, self._across_widths)
        )

    def reduce_inputs(self, grads: Sequence[Tensor]) -> None:
        """Replace the gradients of a call's inputs by their sums over the replicas and the stages."""
        if self.tp_rank > 0 and not self.plan.has_equal_widths:  # the pipeline's group has each one's copy
            for grad in grads:
                grad.zero_()
        for group in (self.groups.replicas, self.groups.pipeline):
            if group is not None:
                self._all_reduce(grads, group)
        self.groups.hand_to_idle_ranks(grads)

    def own_norm(self, weights: Mapping[str, Tensor], order: float) -> Tensor | None:
        """Return the norm of the gradient's elements that no earlier rank has, or None if there are none."""
        norms: dict[torch.device, list[Tensor]] = defaultdict(list)
        for name, weight in weights.items():
            placement, grad = self._placements[name], weight.grad
            owned = owned_ranges(placement, self._width)[self.tp_rank]
            if grad is None or not (owned and grad.numel() and self._is_in_first_group(placement)):
                continue
            if placement.dim is not None:
                grad = select_ranges(
                    grad, placement.dim, positions(owned, ranges_of(placement, self.tp_rank))
                )
            wide = torch.promote_types(grad.dtype, torch.float32)
            norms[grad.device].append(torch.linalg.vector_norm(grad, order, dtype=wide).double())
        if not norms:
            return None
        own = torch.cat([to_device(torch.stack(each), self.device) for each in norms.values()])
        return torch.linalg.vector_norm(own, order)

    def _is_in_first_group(self, placement: Placement) -> bool:
        """Return whether no tensor group before this one has the same owners."""
        return (placement.keeping.divided or self.dp_rank == 0) and self.stage == min(placement.stages)

    def _reduce_across_widths(self, name: str, grad: Tensor) -> None:
        """Of a whole weight only the stages' first ranks sum theirs, which their tensor groups then take."""
        placement, pipeline = self._placements[name], self.plan.pipeline
        stages = stages_holding(placement)
        if placement.dim is None:
            grad = torch.atleast_1d(grad)
            shards = {pipeline.rank_at(self.dp_rank, stage, 0): merged([(0, len(grad))]) for stage in stages}
        else:
            shards = {
                pipeline.rank_at(self.dp_rank, stage, tp_rank): ranges
                for stage in stages
                for tp_rank, ranges in enumerate(self._of_owners(name, stage).ranges)
            }
        if self.rank in shards:
            sum_over_holders(grad, placement.dim or 0, shards, self.rank, self.groups, self.device)

    def _reduce_in_tensor_group(self, grads: Mapping[str, Tensor]) -> None:
        """Sum the elements that several shards have, such as copied key heads. Other ranks give zeros.

        For a whole weight all ranks but the first give zeros. Unlike a mean, that changes no bit of copies
        that agree.
        """
        buffers: list[Tensor] = []
        pairs: list[tuple[Tensor, Tensor]] = []
        for name, grad in grads.items():
            if name in self._whole:
                buffers.append(grad if self.tp_rank == 0 else grad.zero_())
            if name not in self._overlaps:
                continue
            placement, overlapping = self._placements[name], self._overlaps[name]
            dim, ranges = placement.dim or 0, placement.ranges[self.tp_rank]
            buffers.append(grad.new_zeros(*grad.shape[:dim], count(overlapping), *grad.shape[dim + 1 :]))
            shared = common(ranges, overlapping)
            pairs += zip(_views(grad, dim, shared, ranges), _views(buffers[-1], dim, shared, overlapping))
        for in_grad, in_buffer in pairs:
            in_buffer.copy_(in_grad)
        self._all_reduce(buffers, self.groups.tensor)
        for in_grad, in_buffer in pairs:
            in_grad.copy_(in_buffer)

    def _all_reduce(self, tensors: Sequence[Tensor], group: ProcessGroup | None) -> None:
        in_buckets(tensors, self.device, lambda flat: dist.all_reduce(flat, group=group))


def _views(shard: Tensor, dim: int, wanted: Ranges, ranges: Ranges) -> Iterator[Tensor]:
    """Yield a view of each wanted range, in a shard that has `ranges`."""
    for one_range in wanted:
        ((start, stop),) = positions((one_range,), ranges)
        yield shard.narrow(dim, start, stop - start)
