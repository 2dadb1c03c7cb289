"""A checkpoint's optimizer.pt, which has the form that the unsplit model's optimizer would give it.

So a run resumes under any layout, and from or as an unsplit run. The file numbers the weights by their order
in the parameter groups, and each one's state has whole tensors. A state that is not element-wise, such as an
8-bit one, can't be put together: it is kept slice by slice, and needs the same slices to resume.
"""

import itertools
import pickle
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from fxshard.core.errors import FxshardError, first_line
from fxshard.core.ranges import Ranges, Span
from fxshard.core.torch_private import tree_map_only
from fxshard.runtime.params.master_weights import MASTER, MasterWeights
from fxshard.runtime.params.ownership import innermost
from fxshard.runtime.params.store import WeightSlice, of_experts, part_shape, write_ranges
from fxshard.runtime.world import World
from fxshard.trainer.agreement import wait_for_all
from fxshard.trainer.weights import Weight, weights_of

State = dict[str, Any]  # of one weight, or of one slice
_BY_SLICE = "fxshard_by_slice"  # the only key of a state that is kept slice by slice
# Not hyperparameters: these say which weights a group has, and which kernels suit their device.
_LOCAL = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class _Place(NamedTuple):
    """Where a slice lies in its weight."""

    ranges: Ranges
    experts: Span | None

    @property
    def key(self) -> object:
        """What the file has the slice's state under, if that is kept slice by slice."""
        return self.ranges if self.experts is None else tuple(self)


class OptimizerFile:
    """Writes and reads the state of one optimizer of a model. Every rank makes the same calls."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, world: World) -> None:
        self._outer: Optimizer = getattr(optimizer, "optimizer", optimizer)  # accelerate's wrapper
        self._inner, self._world = innermost(self._outer), world
        self._weights = weights_of(model)
        self._slices = {
            id(each.parameter): (name, each)
            for name, weight in self._weights.items()
            for each in weight.slices
        }
        groups = [group["params"] for group in self._outer.param_groups]
        # An adapter of another stage leaves an empty parameter in an optimizer that was made early.
        strangers = [x for x in itertools.chain(*groups) if id(x) not in self._slices and x.numel()]
        for number, parameter in enumerate(strangers):  # such as a loss's own temperature
            name = f"parameter {number} outside the model"
            self._weights[name] = Weight.replicated(name, parameter)
            self._slices[id(parameter)] = name, self._weights[name].slices[0]
        wait_for_all(world, "saving or loading a trainer's optimizer")
        own = [[self._slices[id(x)][0] for x in group if id(x) in self._slices] for group in groups]
        self._names_by_rank = world.from_all(own)

    def _unsplit_groups(self, must_be_sure: bool) -> list[list[str]]:
        """Return the names in each of the unsplit model's parameter groups.

        A module lists its slices after its whole weights, so within a module the order is the model's. The
        modules' order is the optimizer's, unless each stage has seen only some of them.
        """
        if len({len(groups) for groups in self._names_by_rank}) > 1:
            raise FxshardError(
                "The ranks' optimizers differ in their groups. Give each all groups, if empty."
            )
        position = {name: number for number, name in enumerate(self._weights)}
        groups = []
        for by_rank in zip(*self._names_by_rank):
            names = sorted(set().union(*by_rank), key=position.__getitem__)
            orders = [_modules_in_order(own) for own in by_rank]
            if len(fullest := max(orders, key=len)) == len(in_model := _modules_in_order(names)):
                names = _by_module(names, fullest)
            elif must_be_sure and any(
                list(order) != sorted(order, key=in_model.__getitem__) for order in orders
            ):
                raise FxshardError(
                    "The checkpoint does not name its weights, and a pipeline's stages can't tell their "
                    "order. List each parameter group in the model's order, or resume with pp=1."
                )
            groups.append(names)
        return groups

    # Writing.

    def write(self, file: Path) -> None:
        """Put the state together on the first rank's host, and write it there."""
        groups, packed = self._unsplit_groups(must_be_sure=False), self._inner.state_dict()
        own = {
            (name, _Place(weight_slice.ranges, weight_slice.experts)): packed["state"][index]
            for index, name, weight_slice in self._numbered(packed)
            if packed["state"].get(index) and weight_slice.parameter.numel()
        }
        holders: dict[str, dict[_Place, int]] = defaultdict(dict)
        for rank, keys in enumerate(self._world.from_all(list(own))):
            for name, place in keys:
                holders[name].setdefault(place, rank)
        numbers = {name: number for number, name in enumerate(itertools.chain(*groups))}
        states = {}
        for name, number in numbers.items():
            parts = {
                place: self._on_first_rank(own.get((name, place), {}), holder)
                for place, holder in holders[name].items()
            }
            if parts and not self._world.rank:
                states[number] = _joined(self._weights[name], parts)
        settings = [
            group | {"params": [numbers[name] for name in names], "param_names": names}
            for group, names in zip(self._outer.param_groups, groups)
        ]
        if not self._world.rank:
            torch.save({"state": states, "param_groups": settings}, file)

    def _numbered(self, packed: StateDict) -> list[tuple[int, str, WeightSlice]]:
        """Return the slices that this process updates, with their numbers in the state dict and names."""
        return [
            (index, *self._slices[id(parameter)])
            for group, packed_group in zip(self._inner.param_groups, packed["param_groups"])
            for parameter, index in zip(group["params"], packed_group["params"])
            if id(parameter) in self._slices
        ]

    def _on_first_rank(self, state: State, holder: int) -> State:
        world = self._world
        is_holder = holder == (world.rank or 0)
        message: list[Any] = [tree_map_only(Tensor, lambda x: x.detach().cpu(), state) if is_holder else {}]
        wait_for_all(world, "saving a trainer's optimizer")  # so that none waits out the whole of a long save
        with world.watched():
            if holder != 0 and is_holder:
                dist.send_object_list(message, 0, world.control, torch.device("cpu"))
            elif holder != 0 and world.rank == 0:
                dist.recv_object_list(message, holder, world.control, torch.device("cpu"))
        return message[0]

    # Reading.

    def read(self, file: Path) -> None:
        """Take up this process's part of the file, which is mapped. If one rank can't, none does."""
        problem, packed = None, {}
        try:
            packed = self._own_part(torch.load(file, map_location="cpu", weights_only=True, mmap=True))
        except (FxshardError, OSError, RuntimeError, KeyError, pickle.UnpicklingError) as error:
            cause = str(error) if isinstance(error, FxshardError) else first_line(error)
            problem = f"Can't resume from {file}. {cause}"
        if problem := next(filter(None, self._world.from_all(problem)), None):
            raise FxshardError(problem)
        self._inner.load_state_dict(packed)
        for group, loaded in zip(self._outer.param_groups, self._inner.param_groups):
            group.update(_hyperparameters(loaded))

    def _own_part(self, saved: StateDict) -> StateDict:
        saved_groups, packed = saved["param_groups"], self._inner.state_dict()
        is_named = all(
            set(group.get("param_names", [None])) <= self._weights.keys() for group in saved_groups
        )
        groups = self._unsplit_groups(must_be_sure=not is_named)
        sizes, saved_sizes = (
            [len(names) for names in groups],
            [len(group["params"]) for group in saved_groups],
        )
        if sizes != saved_sizes:
            raise FxshardError(
                f"Its parameter groups have {saved_sizes} weights, and this run's have {sizes}. Train the "
                "same weights as before. Only a stock trainer can resume what it saved of a model's slices."
            )
        numbers: dict[str, int] = {}
        for names, saved_group, packed_group in zip(groups, saved_groups, packed["param_groups"]):
            saved_names = saved_group["param_names"] if is_named else names
            if strangers := set(saved_names) ^ set(names):
                raise FxshardError(f"{min(strangers)} is not in the parameter group that it was in.")
            numbers |= dict(zip(saved_names, saved_group["params"]))
            packed_group.update(_hyperparameters(saved_group))
        packed["state"] = {}
        for index, name, weight_slice in self._numbered(packed):
            state = dict(saved["state"].get(numbers[name], {}))
            if state and weight_slice.parameter.numel():
                packed["state"][index] = _cut(name, state, weight_slice)
                if not isinstance(self._inner, MasterWeights):
                    packed["state"][index].pop(MASTER, None)
        return packed


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _modules_in_order(names: list[str]) -> dict[str, int]:
    return {module: number for number, module in enumerate(dict.fromkeys(map(_module_of, names)))}


def _by_module(names: list[str], order: Mapping[str, int]) -> list[str]:
    return sorted(names, key=lambda name: order[_module_of(name)])


def _hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _LOCAL}


def _has_elements(value: object) -> bool:
    """Return whether an entry of a state is more than a counter."""
    return value.dim() > 0 if isinstance(value, Tensor) else isinstance(value, dict | list | tuple)


def _is_elementwise(state: State, shape: tuple[int, ...]) -> bool:
    return all(getattr(value, "shape", None) == shape for value in state.values() if _has_elements(value))


def _joined(weight: Weight, parts: dict[_Place, State]) -> State:
    """Return a weight's state, given those of its slices."""
    shape, dim, first = weight.shape, weight.dim, next(iter(parts.values()))
    if dim is None or [part_shape(shape, dim, *place) for place in parts] == [shape]:
        return first
    if not all(_is_elementwise(state, part_shape(shape, dim, *place)) for place, state in parts.items()):
        return {_BY_SLICE: {place.key: state for place, state in parts.items()}}
    joined = dict(first)
    for key, value in first.items():
        if _has_elements(value):
            joined[key] = value.new_zeros(shape)
            for (ranges, experts), state in parts.items():
                write_ranges(of_experts(joined[key], experts), dim, ranges, state[key])
    return joined


def _cut(name: str, state: State, weight_slice: WeightSlice) -> State:
    """Return a copy of a slice's part of its weight's state."""
    shape, place = weight_slice.shape, _Place(weight_slice.ranges, weight_slice.experts)
    if place.key in state.get(_BY_SLICE, {}):
        return tree_map_only(Tensor, Tensor.clone, state[_BY_SLICE][place.key])
    if not _may_belong_to(state, shape):
        raise FxshardError(f"The state in the place of {name} is not of a weight of the shape {shape}.")
    if _BY_SLICE in state or (weight_slice.sliced and not _is_elementwise(state, shape)):
        raise FxshardError(
            f"The state of {name} is not element-wise, so it can't be sliced otherwise than it was saved. "
            "Resume with the same tp, dp and zero."
        )
    if weight_slice.sliced:
        state = {key: weight_slice.part_of(x) if _has_elements(x) else x for key, x in state.items()}
    return tree_map_only(Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), state)


def _may_belong_to(state: State, shape: tuple[int, ...]) -> bool:
    """Return whether a state's tensors fit a weight. A factored one has size 1 along some dimensions."""
    shapes = [x.shape for x in state.values() if isinstance(x, Tensor) and x.dim() >= max(len(shape), 1)]
    return not shapes or any(
        len(other) == len(shape) and all(size in (1, whole) for size, whole in zip(other, shape))
        for other in shapes
    )
