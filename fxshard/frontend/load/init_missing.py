"""Values for the tensors that no checkpoint gives: new heads, rotary tables, position ids."""

import math
from collections.abc import Collection

import torch
from torch import nn

from fxshard.core.errors import FxshardError
from fxshard.frontend.hf_private import mark_initialised
from fxshard.frontend.load.meta_model import copy_with, named_tensors, outermost_models

MAX_BUFFER_BYTES = 16 * 2**30  # buffers are real even for planning
FALLBACK_STD = 0.02  # for a parameter that no initialiser knows


def initial_values(model: nn.Module, names: Collection[str], seed: int) -> dict[str, torch.Tensor]:
    """Return what the model's own initialisers give those tensors, from `seed` alone.

    A float tensor that no initialiser knows is random if it is a parameter, and NaN otherwise.
    """
    if not names:
        return {}
    tensors = named_tensors(model)
    _check_size([tensors[name] for name in names if not isinstance(tensors[name], nn.Parameter)])
    wanted = {id(tensors[name]) for name in names}

    def blank(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in wanted:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        fill = math.nan if tensor.is_floating_point() else 0
        return torch.full(tensor.shape, fill, dtype=tensor.dtype, device="cpu")

    # Initialisers write to whatever they like, so they get a copy in which all else is on meta.
    scratch = copy_with(model, blank)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        _initialise(scratch)
    values = named_tensors(scratch)
    return {name: values[name].detach().to(tensors[name].dtype) for name in names}


def is_unset(tensor: torch.Tensor) -> bool:
    """Return whether a tensor still holds the NaN that it had before the initialisers ran."""
    return not tensor.is_meta and tensor.is_floating_point() and bool(tensor.isnan().any())


def _initialise(scratch: nn.Module) -> None:
    """Run transformers' initialisers, then torch's on what is left, then a normal distribution."""
    _mark_meta_as_initialised(scratch)
    for model in outermost_models(scratch):
        model.initialize_weights()
    for module in scratch.modules():
        reset = getattr(type(module), "reset_parameters", None)
        if reset and any(map(is_unset, _direct_tensors(module))):
            reset(module)
    for parameter in filter(is_unset, scratch.parameters()):
        parameter.normal_(0, FALLBACK_STD)


def _mark_meta_as_initialised(module: nn.Module) -> bool:
    """Mark all that is on the meta device as done, and return whether the whole module is."""
    done = [_mark_meta_as_initialised(child) for child in module.children()]
    for tensor in _direct_tensors(module):
        mark_initialised(tensor, tensor.is_meta)
        done.append(tensor.is_meta)
    mark_initialised(module, all(done))
    return all(done)


def _direct_tensors(module: nn.Module) -> list[torch.Tensor]:
    """Return a module's parameters and buffers, without those of its children."""
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _check_size(buffers: list[torch.Tensor]) -> None:
    nbytes = sum(buffer.numel() * buffer.element_size() for buffer in buffers)
    if nbytes > MAX_BUFFER_BYTES:
        raise FxshardError(
            f"The model's buffers take {nbytes / 2**30:,.0f} GiB, and the limit is "
            f"{MAX_BUFFER_BYTES // 2**30} GiB. Check the sizes in its config."
        )
