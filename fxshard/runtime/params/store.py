"""The weights that the ranks in this process have.

A graph reads a plain weight's parameter itself. Any other has owners that are pieces, on the host, or encoded
(core/keeping.py), and the graph fetches its shard from them or from a working copy.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from fxshard.core.encoding import Encoding, encoded_bytes, shard_shape
from fxshard.core.errors import FxshardError
from fxshard.core.expert_parallel import EXPERTS_DIM, expert_bytes
from fxshard.core.keeping import replica_ranges
from fxshard.core.mesh import Mesh
from fxshard.core.ops import decode, select_ranges
from fxshard.core.plan import Placement, Plan
from fxshard.core.ranges import Ranges, Span, count, merged, owned
from fxshard.frontend.load.source import Source
from fxshard.runtime.copies import pinned
from fxshard.runtime.params.assembly import Assembly
from fxshard.runtime.params.encoded import EncodedParameter, frozen_error
from fxshard.runtime.params.working_copies import WorkingCopies

T = TypeVar("T")
WeightReader = Callable[[int | None, Ranges], Tensor]  # a `Reader` of one weight


@dataclass(frozen=True)
class WeightSlice:
    """What one parameter holds of a weight: `ranges` of `dim` side by side, or all for None.

    With an `encoding`, those are the ranges of a shard, and the parameter holds `byte_ranges` of its bytes.
    """

    name: str
    shape: tuple[int, ...]  # of the whole weight
    dim: int | None
    ranges: Ranges
    parameter: nn.Parameter
    suffix: str = ""  # what the parameter's name adds to the weight's, such as ".rank0"
    rank: int | None = None  # that owns it, if the weight is not plain
    encoding: Encoding | None = None
    byte_ranges: Ranges = ()
    shard_bytes: int = 0  # of the encoded shard
    experts: Span | None = None  # it has only these of dim 0, if the weight is in floats and cut twice

    @property
    def sliced(self) -> bool:
        return self.encoding is not None or tuple(self.parameter.shape) != tuple(self.shape)

    def part_of(self, whole: Tensor) -> Tensor:
        """Return the elements that this slice has, of a tensor of the whole weight's shape."""
        whole = of_experts(whole, self.experts)
        return whole if self.dim is None else select_ranges(whole, self.dim, self.ranges)

    def read(self, read: WeightReader) -> Tensor:
        """Return this slice's elements of a stored weight."""
        return _read_part(read, self.dim, self.ranges, self.experts)


class Fetched(NamedTuple):
    """What the ranks fetch of the weights that are not plain, by rank and name."""

    assemblies: dict[int, dict[str, Assembly]]  # how each is put together, if its owners are all here
    working: dict[int, dict[str, Tensor]]  # those that stay on the device

    @staticmethod
    def nothing(ranks: Collection[int]) -> "Fetched":
        return Fetched({rank: {} for rank in ranks}, {rank: {} for rank in ranks})

    def renamed(self, new_names: Mapping[str, str]) -> "Fetched":
        return Fetched(
            {rank: renamed(by_name, new_names) for rank, by_name in self.assemblies.items()},
            {rank: renamed(by_name, new_names) for rank, by_name in self.working.items()},
        )

    def without_values(self) -> tuple[dict[int, dict[str, Assembly]], dict[int, list[str]]]:
        return self.assemblies, {rank: list(by_name) for rank, by_name in self.working.items()}


class NewWeight(NamedTuple):
    """A weight that the user has added to a split model."""

    parameter: nn.Parameter
    counterpart: str | None  # the weight that it is placed like


IDLE_PARAMETER = "fxshard_idle"  # the name under which a module lists the empty parameter

# The user's parameters that were sliced, and so are no longer the model's, each with its weight's name.
SUPERSEDED = WeakTensorKeyDictionary()


def ranges_of(placement: Placement, tp_rank: int) -> Ranges:
    """Return a rank's ranges of a weight. A replicated weight counts as one element, which every rank has."""
    return placement.ranges[tp_rank] if placement.dim is not None else ((0, 1),)


def owned_ranges(placement: Placement, tp: int) -> tuple[Ranges, ...]:
    """Return, for each rank of a tensor group, those of its ranges that no earlier rank has."""
    return owned(tuple(ranges_of(placement.at_width(tp), tp_rank) for tp_rank in range(tp)))


def on_first_stage(plan: Plan, name: str) -> tuple[Placement, Mesh]:
    """Return a weight's placement on the stage of its first use, and that stage's mesh."""
    stage = plan.weights[name].stages[0]
    return plan.placement(name, stage), plan.pipeline.meshes[stage]


def byte_pieces(placement: Placement, tp_rank: int, dp: int) -> tuple[Ranges, ...]:
    """Return each replica's ranges of an encoded shard's bytes, if the replicas divide it."""
    keeping = placement.keeping
    assert keeping.encoding is not None
    shard = (
        keeping.encoding,
        placement.shape,
        placement.dim,
        placement.ranges[tp_rank] if placement.ranges else (),
    )
    if keeping.expert_parallel:
        by_replica = expert_bytes(*shard, placement.pieces(tp_rank, dp))
        return tuple(merged(scales + codes) for scales, codes in by_replica)
    return replica_ranges((((0, encoded_bytes(*shard)),),), dp, keeping.first_replica)


def of_experts(whole: Tensor, experts: Span | None) -> Tensor:
    """Return a view of some of a weight's experts, or for None all of the weight."""
    return whole if experts is None else whole[slice(*experts)]


def part_shape(
    shape: tuple[int, ...], dim: int | None, ranges: Ranges, experts: Span | None
) -> tuple[int, ...]:
    """Return the shape of the slice that has some ranges of a weight, of some experts or of all."""
    return shard_shape(shape if experts is None else (count((experts,)), *shape[1:]), dim, ranges)


def write_ranges(whole: Tensor, dim: int | None, ranges: Ranges, shard: Tensor) -> None:
    """Copy a shard to its place in the whole tensor."""
    if dim is None:
        whole.copy_(shard)
    if dim is None or not ranges:
        return
    for (start, stop), run in zip(ranges, shard.split([stop - start for start, stop in ranges], dim)):
        whole.narrow(dim, start, stop - start).copy_(run)


class ParameterStore:
    """Under torchrun, a rank has one parameter for each of its weights, which its optimizer sees."""

    def __init__(self, source: Source, plan: Plan, devices: dict[int, torch.device]) -> None:
        assert source.read is not None
        self.plan, self._devices = plan, devices
        weights = dict(source.meta_model.named_parameters())
        # As last heard from the other processes. A weight's new slices take their flag from this too.
        self.requiring_grad_elsewhere = {name for name, weight in weights.items() if weight.requires_grad}
        self.dtypes = {name: weight.dtype for name, weight in weights.items()}
        self._widened: list[Tensor] = []  # the parameters whose gradients are in float32 for now
        # The shards of the plain weights, by rank.
        self.local: dict[int, dict[str, nn.Parameter]] = {rank: {} for rank in devices}
        self.shards = Fetched.nothing(devices)  # of the others
        self.own_experts = Fetched.nothing(devices)  # the replica's part of each expert-parallel shard
        self.slices: dict[str, WeightSlice] = {}  # by the name that the model lists the parameter under
        self.slices_of: dict[str, list[WeightSlice]] = {name: [] for name in weights}
        # All that a rank without weights has, such as an idle one: stock optimizers refuse an empty list.
        stages_with_weights = {stage for placement in plan.weights.values() for stage in placement.stages}
        dtype = getattr(torch, plan.model.dtypes[0]) if plan.model.dtypes else None
        self.idle_parameters = {
            rank: nn.Parameter(torch.empty(0, dtype=dtype, device=device))
            for rank, device in devices.items()
            if rank in plan.idle_ranks
            or (weights and plan.pipeline.coordinates[rank].stage not in stages_with_weights)
        }
        for name in weights:
            placement, holders = plan.weights[name], self._holders(name)
            if not placement.keeping.is_plain:
                read = source.read_encoded if placement.keeping.encoding else source.read
                assert read is not None
                self._keep(name, holders, functools.partial(read, name))
                continue
            for rank in holders:
                shard = source.read(name, placement.dim, self._ranges(name, rank))
                self.local[rank][name] = nn.Parameter(shard.to(devices[rank]), requires_grad=False)
            self._make_slices(name, holders)
        self._note_slices()

    @property
    def working(self) -> dict[int, dict[str, Tensor]]:
        """The working copies of whole shards, by rank."""
        return self.shards.working

    def _keep(self, name: str, holders: list[int], read: WeightReader) -> None:
        """Make the owners and the working copies of a weight that is not plain."""
        placement = self.plan.weights[name]
        keeping = placement.keeping
        load = self._load_encoded if keeping.encoding else self._load_floats
        self.slices_of[name] = list(load(name, self._owning_ranks(name, holders), read))
        self.slices |= {name + each.suffix: each for each in self.slices_of[name]}
        for rank in holders:
            assembly = self._assembly(name, rank)
            if assembly is not None:
                self.shards.assemblies[rank][name] = assembly
            if keeping.keeps_whole_shard or not (keeping.divided or keeping.on_host):
                self.working[rank][name] = self._working_copy(name, rank)
            if keeping.expert_parallel:
                self.own_experts.assemblies[rank][name] = self._assembly_of_experts(name, rank)
                if keeping.resident:
                    self.own_experts.working[rank][name] = self._working_experts(name, rank)

    def _owning_ranks(self, name: str, holders: list[int]) -> list[int]:
        """Return the ranks here that own some of a weight that is not plain."""
        return holders

    def _owned_by(self, name: str, rank: int) -> Ranges:
        """Return the ranges that a rank owns of a weight in floats that is divided or sharded."""
        placement, at = self._placement(name, rank), self.plan.pipeline.coordinates[rank]
        if placement.keeping.divided and not placement.is_cut_twice:
            return placement.pieces(at.tp_rank, self.plan.replicas)[at.dp_rank]
        return self._ranges(name, rank)

    def _suffix(self, name: str, rank: int) -> str:
        return ""

    def _load_floats(self, name: str, ranks: list[int], read: WeightReader) -> Iterator[WeightSlice]:
        placement = self.plan.weights[name]
        dim = placement.owned_dim
        for rank in ranks:
            ranges, experts = self._owned_by(name, rank), self._experts_of(name, rank)
            values = self._placed(name, rank, _read_part(read, dim, ranges, experts))
            owner, suffix = (
                nn.Parameter(values, name in self.requiring_grad_elsewhere),
                self._suffix(name, rank),
            )
            yield WeightSlice(name, placement.shape, dim, ranges, owner, suffix, rank, experts=experts)

    def _experts_of(self, name: str, rank: int) -> Span | None:
        return self.plan.weights[name].experts_of(
            self.plan.pipeline.coordinates[rank].dp_rank, self.plan.replicas
        )

    def _load_encoded(self, name: str, ranks: list[int], read: WeightReader) -> Iterator[WeightSlice]:
        """A shard is encoded as a whole, so a rank reads all of it, and keeps its own bytes."""
        placement, read_once = self.plan.weights[name], functools.lru_cache(maxsize=1)(read)
        for rank in ranks:
            ranges = self._ranges(name, rank)
            values = read_once(placement.dim, ranges)
            shard_bytes = len(values)
            byte_ranges: Ranges = ((0, shard_bytes),)
            if placement.keeping.divided:
                dp_rank, _, tp_rank = self.plan.pipeline.coordinates[rank]
                byte_ranges = byte_pieces(self._placement(name, rank), tp_rank, self.plan.replicas)[dp_rank]
                values = select_ranges(values, 0, byte_ranges).clone()
            yield WeightSlice(
                name,
                placement.shape,
                placement.dim,
                ranges,
                EncodedParameter(self._placed(name, rank, values), requires_grad=False),
                self._suffix(name, rank),
                rank,
                placement.keeping.encoding,
                byte_ranges,
                shard_bytes,
            )

    def _placed(self, name: str, rank: int, values: Tensor) -> Tensor:
        """Return an owner's values in the memory where they are kept."""
        device = self._devices[rank]
        return pinned(values, device) if self.plan.weights[name].keeping.on_host else values.to(device)

    def _assembly(self, name: str, rank: int) -> Assembly | None:
        """Return how a rank's shard is put together, or None if other processes own some of it."""
        if self.plan.weights[name].keeping.divided:
            return None
        return Assembly.of_one(self.slices_of[name][0].parameter)

    def _working_copy(self, name: str, rank: int) -> Tensor:
        """Return memory for a rank's shard, which is not filled yet, or the owner if that is the shard."""
        keeping, shape = self.plan.weights[name].keeping, self.stored_shape(name, rank)
        own = [each.parameter for each in self.slices_of[name] if each.rank == rank]
        if own and own[0].shape == shape and not (keeping.divided or keeping.on_host):
            return own[0]
        dtype = self.slices_of[name][0].parameter.dtype
        return torch.empty(shape, dtype=dtype, device=self._devices[rank])

    def _assembly_of_experts(self, name: str, rank: int) -> Assembly:
        """Return how the part of a rank's shard is put together that has its replica's experts."""
        return Assembly.of_one(self.slices_of[name][0].parameter)

    def _working_experts(self, name: str, rank: int) -> Tensor:
        """Return memory for that part, which is not filled yet, or the owner if that is all of it."""
        assembly = self.own_experts.assemblies[rank][name]
        owner = assembly.owners[0]
        is_own = any(each.parameter is owner and each.rank == rank for each in self.slices_of[name])
        if is_own and owner.shape == assembly.shape and not self.plan.weights[name].keeping.on_host:
            return owner
        return torch.empty(assembly.shape, dtype=owner.dtype, device=self._devices[rank])

    def stored_shape(self, name: str, rank: int) -> tuple[int, ...]:
        """Return the shape in which a rank fetches its shard. An encoded one is its bytes."""
        placement, ranges = self.plan.weights[name], self._ranges(name, rank)
        if placement.keeping.encoding:
            return (next(each.shard_bytes for each in self.slices_of[name] if each.ranges == ranges),)
        return tuple(
            count(ranges) if dim == placement.dim else size for dim, size in enumerate(placement.shape)
        )

    def _note_slices(self) -> None:
        """Take the parameters as they are now to be what the graphs read."""
        self._kinds = {label: _kind_of(weight_slice.parameter) for label, weight_slice in self.slices.items()}
        self._working_copies = [
            WorkingCopies(x.working, x.assemblies) for x in (self.shards, self.own_experts)
        ]

    def _holders(self, name: str) -> list[int]:
        coordinates, stages = self.plan.pipeline.coordinates, self.plan.weights[name].stages
        return [rank for rank in self._devices if rank in coordinates and coordinates[rank].stage in stages]

    def restructure(self, plan: Plan, new_names: Mapping[str, str], added: Mapping[str, NewWeight]) -> None:
        """Rename the weights, drop those without a new name, and place new ones."""
        self.plan = plan
        self._rename(new_names)
        for name, weight in added.items():
            self._adopt(name, weight)
        self.slices_of = {name: self.slices_of[name] for name in plan.weights}
        self.slices = {name + each.suffix: each for name, slices in self.slices_of.items() for each in slices}
        self._note_slices()

    def _rename(self, new_names: Mapping[str, str]) -> None:
        self.requiring_grad_elsewhere = {
            new for old, new in new_names.items() if old in self.requiring_grad_elsewhere
        }
        self.dtypes = renamed(self.dtypes, new_names)
        self.local = {rank: renamed(weights, new_names) for rank, weights in self.local.items()}
        self.shards, self.own_experts = self.shards.renamed(new_names), self.own_experts.renamed(new_names)
        self.slices_of = {
            name: [replace(weight_slice, name=name) for weight_slice in slices]
            for name, slices in renamed(self.slices_of, new_names).items()
        }

    def _adopt(self, name: str, weight: NewWeight) -> None:
        """Place a weight. If it stays whole, the user's object is its owner: an optimizer may have it."""
        parameter, dim, holders = weight.parameter, self.plan.weights[name].dim, self._holders(name)
        self.dtypes[name], self.slices_of[name] = parameter.dtype, []
        if parameter.requires_grad:
            self.requiring_grad_elsewhere.add(name)
            for idle_parameter in self.idle_parameters.values():  # PEFT freezes all that it has not added
                idle_parameter.requires_grad_(True)
        owner = self._choose_owner(name, weight.counterpart, holders)
        if not self.plan.weights[name].keeping.is_plain:
            self._keep(name, holders, functools.partial(_copy_of_ranges, parameter.detach()))
            SUPERSEDED[parameter] = name
            parameter.data = parameter.new_empty(0)
            return
        for rank in holders:
            if dim is None and rank == owner:
                self.local[rank][name] = _moved(parameter, self._devices[rank])
                continue
            shard = _copy_of_ranges(parameter.detach(), dim, self._ranges(name, rank))
            self.local[rank][name] = nn.Parameter(shard.to(self._devices[rank]), requires_grad=False)
        self._make_slices(name, holders)
        if dim is not None:
            SUPERSEDED[parameter] = name
        if dim is not None or not holders:
            parameter.data = parameter.new_empty(0)

    def _choose_owner(self, name: str, counterpart: str | None, holders: list[int]) -> int | None:
        return next(iter(holders), None)

    def convert(self, dtypes: Mapping[str, torch.dtype]) -> None:
        """Give some weights another dtype, and their gradients too. An encoded one is only decoded to it."""
        self.narrow_gradients()
        for name, dtype in dtypes.items():
            self.dtypes[name] = dtype
            if self.plan.weights[name].keeping.encoding:
                continue
            shards = [weights[name] for weights in self.local.values() if name in weights]
            for parameter in {*shards, *(weight_slice.parameter for weight_slice in self.slices_of[name])}:
                gradient, parameter.grad = parameter.grad, None
                parameter.data, parameter.grad_dtype = parameter.data.to(dtype), dtype
                parameter.grad = None if gradient is None else gradient.to(dtype)
            for idle_parameter in self.idle_parameters.values():  # which stands for the model's dtype
                idle_parameter.data = idle_parameter.data.to(dtype)
            self._pin(name)
            for working in (*self.working.values(), *self.own_experts.working.values()):
                if name in working:
                    working[name] = working[name].to(dtype)
        self._note_slices()

    def _pin(self, name: str) -> None:
        """Move a weight's host owners back to pinned memory, which a copy of them is not in."""
        for each in self.slices_of[name]:
            if each.rank is not None and self.plan.weights[name].keeping.on_host:
                each.parameter.data = self._placed(name, each.rank, each.parameter.data)

    def __getstate__(self) -> dict[str, Any]:
        """Working copies follow from their owners, so only their names are stored."""
        state = {key: value for key, value in vars(self).items() if key != "_working_copies"}
        return state | {
            "shards": self.shards.without_values(),
            "own_experts": self.own_experts.without_values(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name, slices in self.slices_of.items():
            for each in slices:
                if each.encoding and not isinstance(each.parameter, EncodedParameter):  # pickle drops a class
                    each.parameter.__class__ = EncodedParameter
            self._pin(name)
        self.shards, self.own_experts = (Fetched(state[key][0], {}) for key in ("shards", "own_experts"))
        for fetched, (_, names_by_rank), allocate in [
            (self.shards, state["shards"], self._working_copy),
            (self.own_experts, state["own_experts"], self._working_experts),
        ]:
            for rank, names in names_by_rank.items():
                fetched.working[rank] = {name: allocate(name, rank) for name in names}
        self._note_slices()

    def _placement(self, name: str, rank: int) -> Placement:
        """Return a weight's placement at the width of a rank's stage."""
        return self.plan.placement(name, self.plan.pipeline.coordinates[rank].stage)

    def _ranges(self, name: str, rank: int) -> Ranges:
        placement = self._placement(name, rank)
        return () if placement.dim is None else placement.ranges[self.plan.pipeline.coordinates[rank].tp_rank]

    def _make_slices(self, name: str, holders: list[int]) -> None:
        for rank in holders:
            self._add_slice(name, name, self._ranges(name, rank), self.local[rank][name])

    def _add_slice(self, label: str, name: str, ranges: Ranges, parameter: nn.Parameter) -> None:
        placement = self.plan.weights[name]
        parameter.requires_grad_(name in self.requiring_grad_elsewhere)
        weight_slice = WeightSlice(
            name,
            placement.shape,
            placement.dim,
            () if placement.dim is None else ranges,
            parameter,
            label.removeprefix(name),
        )
        self.slices[label] = weight_slice
        self.slices_of[name].append(weight_slice)

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yield all that an optimizer may have of the model in this process."""
        yield from (weight_slice.parameter for weight_slice in self.slices.values())
        yield from self.idle_parameters.values()

    def empty_whole(self, name: str) -> Tensor:
        return torch.empty(self.plan.weights[name].shape, dtype=self.dtypes[name], device="cpu")

    def write_whole(self, name: str, whole: Tensor, data_of: Callable[[nn.Parameter], Tensor]) -> None:
        """Copy the data of a weight's owners here to their places. Encoded ones must make up whole shards."""
        placement, slices = self.plan.weights[name], self.slices_of[name]
        if (encoding := placement.keeping.encoding) is None:
            for each in slices:
                write_ranges(
                    of_experts(whole, each.experts), each.dim, each.ranges, data_of(each.parameter).detach()
                )
            return
        for ranges, shard_bytes in {each.ranges: each.shard_bytes for each in slices}.items():
            encoded = whole.new_empty(shard_bytes, dtype=torch.uint8)
            for each in slices:
                if each.ranges == ranges:
                    write_ranges(encoded, 0, each.byte_ranges, data_of(each.parameter))
            shard = decode(encoded, encoding, placement.shape, placement.dim, ranges, whole.dtype)
            write_ranges(whole, placement.dim, ranges, shard)

    def refresh(self) -> None:
        """Take up what the user has done to the parameters, or refuse it if the graphs can't."""
        for label, weight_slice in self.slices.items():
            if (kind := _kind_of(weight_slice.parameter)) != self._kinds[label]:
                raise FxshardError(
                    f"The data of {label} was replaced by a tensor of another shape, dtype or device: "
                    f"{kind}, not {self._kinds[label]}. Make such changes before compile()."
                )
        for working_copies in self._working_copies:
            working_copies.refresh()

    def copied_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that the graphs read through copies, which a write to them outdates."""
        return [each.parameter for name in self._copied_weights() for each in self.slices_of[name]]

    def _copied_weights(self) -> set[str]:
        own = {id(each.parameter) for each in self.slices.values()}
        by_rank = (*self.working.values(), *self.own_experts.working.values())
        return {name for shards in by_rank for name, shard in shards.items() if id(shard) not in own}

    def requires_grad(self, name: str) -> bool:
        if slices := self.slices_of[name]:
            return any(weight_slice.parameter.requires_grad for weight_slice in slices)
        return name in self.requiring_grad_elsewhere

    def requiring_grad(self) -> frozenset[str]:
        """Return the weights that require grad now."""
        own = (each.name for each in self.slices.values() if each.parameter.requires_grad)
        return frozenset(
            [*own, *(name for name in self.requiring_grad_elsewhere if not self.slices_of[name])]
        )

    def set_requires_grad(self, name: str, requires_grad: bool) -> None:
        if requires_grad and self.plan.weights[name].keeping.encoding:  # also where no slice is here
            raise frozen_error("require grad", name)
        for weight_slice in self.slices_of[name]:
            weight_slice.parameter.requires_grad_(requires_grad)
        if requires_grad:
            self.requiring_grad_elsewhere.add(name)
        else:
            self.requiring_grad_elsewhere.discard(name)

    def widen_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Hold the float16 gradients of some parameters in float32, until `narrow_gradients`."""
        for parameter in parameters:
            if parameter.grad is not None and parameter.grad.dtype is torch.float16:
                _convert_gradient(parameter, torch.float32)
                self._widened.append(parameter)

    def narrow_gradients(self) -> None:
        while self._widened:
            parameter = self._widened.pop()
            _convert_gradient(parameter, parameter.dtype)


def renamed(by_name: Mapping[str, T], new_names: Mapping[str, str]) -> dict[str, T]:
    return {new_names[name]: item for name, item in by_name.items() if name in new_names}


def _read_part(read: WeightReader, dim: int | None, ranges: Ranges, experts: Span | None) -> Tensor:
    """A reader takes ranges of one dim. Of a weight that is cut twice it reads whole experts."""
    if experts is None:
        return read(dim, ranges)
    return _copy_of_ranges(read(EXPERTS_DIM, merged([experts])), dim, ranges)


def _copy_of_ranges(whole: Tensor, dim: int | None, ranges: Ranges) -> Tensor:
    part = whole if dim is None else select_ranges(whole, dim, ranges)
    return part.clone(memory_format=torch.contiguous_format)


def _moved(parameter: nn.Parameter, device: torch.device) -> nn.Parameter:
    """Return the same object, on a device."""
    if parameter.device != device:
        torch.utils.swap_tensors(
            parameter, nn.Parameter(parameter.detach().to(device), parameter.requires_grad)
        )
    return parameter


def _convert_gradient(parameter: Tensor, dtype: torch.dtype) -> None:
    old, parameter.grad = parameter.grad, None
    parameter.grad_dtype = dtype
    parameter.grad = None if old is None else old.to(dtype)


def _kind_of(weight: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return weight.shape, weight.dtype, weight.device
