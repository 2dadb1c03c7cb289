"""The original's tensors, put together from the ranks' slices one at a time, and taken apart again."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.plan import Plan
from fxshard.frontend.load.tied_weights import aliases
from fxshard.runtime.backends.distributed import DistributedBackend
from fxshard.runtime.engine import Engine
from fxshard.runtime.params.encoded import frozen_error
from fxshard.runtime.params.store import WeightSlice
from fxshard.runtime.torchrun.agreement import agree_on, checksum

SLICES_OF = "fxshard_slices_of"  # in a state dict's metadata: the rank and the plan that its tensors are from
_EXTRA_STATE = "_extra_state"  # torch's key for what a module's `get_extra_state` returns


class ModuleTensors:
    """The weights and stored buffers under one of the meta model's modules, by the names that it gives them.

    A tensor with several names goes by the first.
    """

    def __init__(self, engine: Engine, path: str = "") -> None:
        self.engine, self.module = engine, engine.meta_model.get_submodule(path)
        self.first_names = {key: first for first, keys in aliases(self.module).items() for key in keys}
        self.names_in_plan = {name: engine.name_of(x) for name, x in self.module.named_parameters()}
        self.buffers = {name: x for name, x in self.module.named_buffers() if self._is_stored(name)}

    def _is_stored(self, buffer_name: str) -> bool:
        path, _, attribute = buffer_name.rpartition(".")
        return attribute not in vars(self.module.get_submodule(path))[torch_private.UNSAVED_BUFFERS]

    @property
    def names(self) -> list[str]:
        return [*self.names_in_plan, *self.buffers]

    def is_encoded(self, name: str) -> bool:
        placement = self.engine.plan.weights.get(self.names_in_plan.get(name, ""))
        return placement is not None and placement.keeping.encoding is not None

    def slices(self) -> list[WeightSlice]:
        """Return this process's slices of the weights."""
        return [
            replace(weight_slice, name=name)
            for name, name_in_plan in self.names_in_plan.items()
            for weight_slice in self.engine.store.slices_of[name_in_plan]
        ]

    def wholes(self, names: Iterable[str], everywhere: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield copies of some weights and buffers, on the CPU.

        Under torchrun all ranks iterate, but unless `everywhere` only the first is given any weights.
        """
        backend, store = self.engine.backend, self.engine.store
        for name in names:
            if name in self.buffers:
                yield name, self.buffers[name].clone()
                continue
            whole = backend.whole_tensor(store, self.names_in_plan[name], Tensor.detach, everywhere)
            if whole is not None:
                yield name, whole


def full_state_dict(engine: Engine, path: str = "") -> dict[str, Tensor]:
    """Return copies of the tensors in the state dict of the original, or of one of its modules."""
    tensors = ModuleTensors(engine, path)
    state, first_names = tensors.module.state_dict(), tensors.first_names
    listed = {first_names.get(key) for key in state}
    wholes = dict(tensors.wholes(name for name in tensors.names if name in listed))
    return {key: wholes.get(first_names.get(key, ""), value) for key, value in state.items()}


def full_gradients(engine: Engine, path: str = "") -> dict[str, Tensor]:
    def gradient(weight: Tensor) -> Tensor:
        return torch.zeros_like(weight) if weight.grad is None else weight.grad.detach()

    tensors, gradients = ModuleTensors(engine, path), {}
    for name, name_in_plan in tensors.names_in_plan.items():
        if tensors.is_encoded(name):
            gradients[name] = engine.store.empty_whole(name_in_plan).zero_()
        elif (whole := engine.backend.whole_tensor(engine.store, name_in_plan, gradient, True)) is not None:
            gradients[name] = whole
    return gradients


def has_whole_parameters(plan: Plan) -> bool:
    """Return whether under torchrun every rank's parameters are the original's tensors."""
    keepings = (placement.keeping for placement in plan.weights.values())
    return plan.gpus == plan.replicas and not any(keeping.divided or keeping.encoding for keeping in keepings)


def holder_of(engine: Engine) -> str:
    """Return words for this rank and its plan, by which its own slices are told from others."""
    assert isinstance(engine.backend, DistributedBackend)
    return f"rank {engine.backend.rank} of {engine.backend.layout}"


def holder_in(state: object) -> str | None:
    """Return the rank and the plan whose slices a state dict has, if it says so."""
    by_module = torch_private.state_metadata(state).values()
    return next((metadata[SLICES_OF] for metadata in by_module if SLICES_OF in metadata), None)


def check_holder(engine: Engine, holder: str | None) -> None:
    """Refuse the slices of another rank or plan."""
    if holder is not None and not (engine.backend.is_distributed and holder == holder_of(engine)):
        raise FxshardError(
            f"The state dict has the slices of {holder}, and this process has others. Use "
            "full_state_dict() or save_checkpoint(), which load anywhere."
        )


def check_has_values(key: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout is not torch.strided:
        raise FxshardError(f"{key} in the state dict is no dense tensor with values.")


def check_keeps_encoded(engine: Engine, name: str, values: Tensor) -> None:
    """Refuse to load whole values into an encoded weight, unless they are its own. Every rank calls this."""
    with engine.backend.watched():
        own = engine.backend.whole_tensor(engine.store, name, Tensor.detach, everywhere=True)
    assert own is not None
    if not torch.equal(own, values.detach().to(own)):
        raise frozen_error("be given other values", name)


def load(
    engine: Engine,
    path: str,
    state: Mapping[str, Any],
    holder: str | None,
    strict: bool,
    recurse: bool = True,
) -> tuple[list[str], list[str]]:
    """Load a module's state dict. Return the missing and the unexpected keys.

    The tensors are whole, unless a `holder` says which rank's slices they are. Nothing changes unless all
    is well. An encoded weight is frozen, and takes only the values that it has.
    """
    check_holder(engine, holder)
    tensors = ModuleTensors(engine, path)
    module, names, slices = tensors.module, tensors.first_names, tensors.slices()
    expected = {key: x for key, x in module.state_dict().items() if recurse or "." not in key}
    targets = {weight_slice.name: weight_slice.parameter for weight_slice in slices} | tensors.buffers
    shapes = {names[key]: x.shape for key, x in expected.items() if key in names}
    are_slices = holder is not None
    if are_slices:
        shapes = {name: targets[name].shape for name in shapes if name in targets}
    keys = [key for key in expected if names.get(key) in shapes]
    given = {names[key]: state[key] for key in keys if key in state}
    # One of a tied weight's names is enough. Whoever is not strict hears of the others, as from torch.
    missing = [key for key in keys if (names[key] not in given if strict else key not in state)]
    unexpected = [key for key in state if key not in expected]
    if strict and (missing or unexpected):
        raise FxshardError(
            f"The state dict does not match the model: it lacks {missing[:5]} and adds {unexpected[:5]}."
        )
    for name, tensor in given.items():
        check_has_values(name, tensor)
        if tensor.shape != shapes[name]:
            raise FxshardError(f"{name} has the shape {tuple(tensor.shape)}, not {tuple(shapes[name])}.")
    if engine.backend.is_distributed and given and not are_slices:
        with engine.backend.watched():
            values = f"checksum {checksum(given.values()):08x}"
            agree_on(
                engine.backend.world, "the state dict's values", values, "Load the same one on every rank."
            )
    for name in filter(tensors.is_encoded, list(given)):
        values = given.pop(name)
        if not are_slices:
            check_keeps_encoded(engine, tensors.names_in_plan[name], values)
        elif not torch.equal(targets[name].cpu(), values.cpu()):
            raise frozen_error("be given other values", name)
    with torch.no_grad():
        for weight_slice in slices:
            if (tensor := given.get(weight_slice.name)) is not None:
                weight_slice.parameter.copy_(tensor if are_slices else weight_slice.part_of(tensor))
        for name, buffer in tensors.buffers.items():
            if name in given:
                buffer.copy_(given[name])
    for key in expected.keys() & state.keys():
        owner, _, attribute = key.rpartition(".")
        if attribute == _EXTRA_STATE:
            module.get_submodule(owner).set_extra_state(state[key])
    engine.lost_writes.forget()
    return missing, unexpected
