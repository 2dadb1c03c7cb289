"""The weights of a trainer's model under their unsplit names, and its files of them.

That model is a split one, or has some inside it, as PEFT's wrapper or a module of the user's may.
"""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from fxshard.core.errors import FxshardWarning
from fxshard.frontend.hf_private import has_adapter
from fxshard.frontend.load import lazy_tensor
from fxshard.frontend.load.checkpoint_files import open_checkpoint
from fxshard.frontend.load.hub import Location
from fxshard.frontend.load.key_mapping import match_weights
from fxshard.runtime.engine import Engine
from fxshard.runtime.model import ShardedModel
from fxshard.runtime.params.state_dict import check_keeps_encoded
from fxshard.runtime.params.store import WeightSlice
from fxshard.runtime.tree.proxy import Proxy
from fxshard.runtime.tree.tree import ORIGINAL, TREE


class Weight(NamedTuple):
    """One weight of the unsplit model, and this process's slices of it."""

    shape: tuple[int, ...]
    dim: int | None
    slices: list[WeightSlice]

    @classmethod
    def replicated(cls, name: str, parameter: nn.Parameter) -> "Weight":
        shape = tuple(parameter.shape)
        return cls(shape, None, [WeightSlice(name, shape, None, (), parameter)])


def _engine_of(proxy: Proxy) -> Engine:
    tree = vars(proxy)[TREE]
    tree.settle()
    return tree.engine


def _split_parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Proxy]]:
    """Yield the outermost modules that are split, each with the prefix of its keys."""
    if isinstance(module, Proxy):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _split_parts(child, f"{prefix}{name}.")


def engines_in(model: object) -> list[Engine]:
    parts = _split_parts(model) if isinstance(model, nn.Module) else ()
    return list(dict.fromkeys(_engine_of(proxy) for _, proxy in parts))


def weights_of(model: nn.Module) -> dict[str, Weight]:
    """Return the weights under the names and in the order of the unsplit model's `named_parameters`."""
    seen = {id(parameter) for engine in engines_in(model) for parameter in engine.store.parameters()}
    weights = {}
    for path, module in model.named_modules():
        if isinstance(module, Proxy):
            engine = _engine_of(module)
            for key, original in vars(module)[ORIGINAL].named_parameters(path, recurse=False):
                if id(original) not in seen:
                    seen.add(id(original))
                    name = engine.name_of(original)
                    dim = engine.plan.weights[name].owned_dim
                    weights[key] = Weight(tuple(original.shape), dim, engine.store.slices_of[name])
        for key, parameter in module.named_parameters(path, recurse=False):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                weights[key] = Weight.replicated(key, parameter)
    return weights


def saves_itself(model: nn.Module) -> bool:
    """Return whether a trainer calls the model's `save_pretrained`, in which all ranks then take part."""
    return has_adapter(model) or (isinstance(model, ShardedModel) and isinstance(model, PreTrainedModel))


def whole_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return a model's state dict under torchrun. Only the first rank gets the split weights' values."""
    state = model.state_dict()
    for prefix, proxy in _split_parts(model):
        engine = _engine_of(proxy)
        for key, original in vars(proxy)[ORIGINAL].named_parameters(prefix[:-1], remove_duplicate=False):
            with engine.backend.watched():
                name = engine.name_of(original)
                state[key] = engine.backend.whole_tensor(engine.store, name, Tensor.detach, everywhere=False)
    return state


def reads_own_shards(model: nn.Module) -> bool:
    """Return whether a model's checkpoints are those that `load_shards` opens."""
    return isinstance(model, ShardedModel) and isinstance(model, PreTrainedModel) and not has_adapter(model)


@torch.no_grad()
def load_shards(model: nn.Module, folder: str) -> None:
    """Read this process's slices from what `save_pretrained` wrote, as `compile` reads a named model's."""
    (engine,) = engines_in(model)
    meta_model = vars(model)[ORIGINAL]
    checkpoint = open_checkpoint(Location(folder, Path(folder, CONFIG_NAME)), variant=None)
    stored = match_weights(folder, meta_model, checkpoint.tensors)
    by_name: dict[str, lazy_tensor.LazyTensor] = {}
    missing: list[str] = []
    for key, original in meta_model.named_parameters(remove_duplicate=False):
        if key in stored:
            by_name.setdefault(engine.name_of(original), stored[key])
    encoded = [name for name in by_name if engine.plan.weights[name].keeping.encoding]
    for name in encoded:
        check_keeps_encoded(
            engine, name, lazy_tensor.read(by_name[name], None, (), engine.store.dtypes[name])
        )
    for key, original in meta_model.named_parameters():
        name = engine.name_of(original)
        if name not in by_name:
            missing += [key] * engine.store.requires_grad(name)
            continue
        if name in encoded:
            continue
        for each in engine.store.slices_of[name]:
            each.parameter.copy_(
                each.read(partial(lazy_tensor.read, by_name[name], dtype=each.parameter.dtype))
            )
    for key, buffer in meta_model.named_buffers():
        if key in stored:
            buffer.copy_(lazy_tensor.read(stored[key], None, (), buffer.dtype))
    engine.lost_writes.forget()
    if missing:
        message = f"{folder} lacks {len(missing)} weights, such as {missing[0]}. They keep their values."
        warnings.warn(message, FxshardWarning, stacklevel=2)
