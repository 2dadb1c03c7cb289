"""A state dict that the user passes to `save_pretrained`, as whole tensors on the first rank.

It may have whole tensors, or under torchrun each rank's own slices. The shapes say which, since a dict that
was filtered or moved to the CPU has lost torch's metadata. An encoded weight's slices are bytes that never
change, so they stand for the model's own values.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from fxshard.core.errors import FxshardError
from fxshard.core.plan import Plan
from fxshard.core.ranges import Ranges, Span
from fxshard.runtime.params.encoded import frozen_error
from fxshard.runtime.params.state_dict import ModuleTensors, check_has_values, check_holder, holder_in
from fxshard.runtime.params.store import (
    of_experts,
    on_first_stage,
    owned_ranges,
    part_shape,
    ranges_of,
    write_ranges,
)
from fxshard.runtime.torchrun.agreement import SAME_CALLS, agree_on

Shapes = dict[str, tuple[int, ...]]  # of the tensors that one rank was given, by name
Part = tuple[Ranges, Span | None]  # the ranges of a slice, and its experts if the weight is cut twice

_HINT = "Pass whole tensors, or under torchrun on every rank what state_dict() gave there."


def by_first_name(tensors: ModuleTensors, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict with a tied weight only once. Unknown keys stay, as in transformers."""
    check_holder(tensors.engine, holder_in(state))
    slice_names = {each.name + each.suffix for each in tensors.slices() if each.suffix}
    encoded = {each.name: each.parameter for each in tensors.slices() if each.encoding}
    given: dict[str, Tensor] = {}
    for key, tensor in state.items():
        check_has_values(key, tensor)
        if key in slice_names:
            raise FxshardError(f"{key} in the state dict is a slice. {_HINT}")
        name = tensors.first_names.get(key, key)
        if name in encoded and not tensor.is_floating_point() and not _is_same(tensor, encoded[name]):
            raise frozen_error("be saved from other bytes", key)
        first = given.setdefault(name, tensor)
        if first is not tensor and not _is_same(first, tensor):
            raise FxshardError(f"{key} is tied to {name}, but the state dict gives them different values.")
    return given


def _is_same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return torch.allclose(first, second.to(first), rtol=0, atol=0, equal_nan=True)


def _owning_ranks(plan: Plan, name: str) -> Iterator[tuple[int, Part]]:
    """Yield enough of the ranks under torchrun to make a weight whole, each with the part that it has."""
    placement, mesh = on_first_stage(plan, name)
    for tp_rank, owned in enumerate(owned_ranges(placement, mesh.tp)):
        if owned and placement.is_cut_twice:
            for dp_rank, rank in enumerate(mesh.replica_group(tp_rank)):
                yield rank, (ranges_of(placement, tp_rank), placement.experts_of(dp_rank, mesh.replicas))
        elif owned and placement.keeping.divided:
            for rank, piece in zip(mesh.replica_group(tp_rank), placement.pieces(tp_rank, mesh.replicas)):
                yield rank, (piece, None)
        elif owned:
            yield mesh.rank_at(0, tp_rank), (ranges_of(placement, tp_rank), None)


class GivenState:
    """Every rank makes one, and all raise if their tensors together are not whole."""

    def __init__(self, tensors: ModuleTensors, given: dict[str, Tensor]) -> None:
        self._tensors, self._given = tensors, given
        self._plan, self._world = tensors.engine.plan, tensors.engine.backend.world
        shapes = self._world.from_all({name: tuple(tensor.shape) for name, tensor in given.items()})
        weights = [name for name in tensors.names_in_plan if any(name in each for each in shapes)]
        self.names = weights + [name for name in shapes[0] if name not in tensors.names_in_plan]
        # The encoded weights that were given as their bytes, which are flat.
        self.as_bytes = {name for name in filter(tensors.is_encoded, weights) if self._is_flat(name, shapes)}
        # For each weight that the first rank lacks whole: the ranks that send, and the ranges that each has.
        self._senders = {
            name: senders
            for name in weights
            if name not in self.as_bytes and (senders := self._senders_of(name, shapes))
        }
        self._check_no_stage_is_silent(shapes)

    def _is_flat(self, name: str, shapes: list[Shapes]) -> bool:
        return self._world.rank is not None and all(len(each[name]) == 1 for each in shapes if name in each)

    def _senders_of(self, name: str, shapes: list[Shapes]) -> dict[int, Part]:
        placement = self._plan.weights[self._tensors.names_in_plan[name]]
        if shapes[0].get(name) == tuple(placement.shape):
            return {}
        if self._world.rank is None:
            raise FxshardError(
                f"{name} in the state dict has the shape {shapes[0][name]}, not "
                f"{tuple(placement.shape)}. {_HINT}"
            )
        senders = dict(_owning_ranks(self._plan, self._tensors.names_in_plan[name]))
        for rank, (ranges, experts) in senders.items():
            shape = part_shape(placement.shape, placement.owned_dim, ranges, experts)
            if shapes[rank].get(name) != shape:
                raise FxshardError(
                    f"The state dict of rank {rank} lacks its slice of {name}, {shape}. {_HINT}"
                )
        return senders

    def _check_no_stage_is_silent(self, shapes: list[Shapes]) -> None:
        """Refuse to take the first rank's weights alone for a part of the model that the user chose."""
        stages = {
            name: self._plan.weights[name_in_plan].stages
            for name, name_in_plan in self._tensors.names_in_plan.items()
        }
        own_stage = self._plan.ranks[0].stage
        has_others = any(own_stage not in stages[name] for name in shapes[0] if name in stages)
        if self._world.rank is None or has_others:
            return
        for name, (stage, *_) in stages.items():
            rank = self._plan.pipeline.rank_at(0, stage, 0)
            if name not in self.names and stage != own_stage and not shapes[rank]:
                raise FxshardError(f"Rank {rank} was given no state dict, and rank 0's lacks {name}. {_HINT}")

    def wholes(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield whole tensors on the first rank. All ranks iterate."""
        for name in names:
            # All ranks meet first, so that none waits out the whole of a long save in one collective.
            agree_on(self._world, "the weight to put together", f"{name} for save_pretrained()", SAME_CALLS)
            if name in self._senders:
                yield from self._put_together(name)
            elif not self._world.rank:
                yield name, self._copy_of(name)

    def _copy_of(self, name: str) -> Tensor:
        return self._given[name].detach().to("cpu", memory_format=torch.contiguous_format, copy=True)

    def _put_together(self, name: str) -> Iterator[tuple[str, Tensor]]:
        senders, rank = self._senders[name], self._world.rank
        shards = None if rank else [torch.empty(0, device="cpu")] * self._world.size
        dist.gather_object(self._copy_of(name) if rank in senders else None, shards, 0, self._world.control)
        if shards is not None:
            placement = self._plan.weights[self._tensors.names_in_plan[name]]
            whole = shards[min(senders)].new_empty(placement.shape)
            for sender, (ranges, experts) in senders.items():
                write_ranges(of_experts(whole, experts), placement.owned_dim, ranges, shards[sender])
            yield name, whole
