"""Open a hub name, a folder, a config or a module as a Source."""

import copy
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError, FxshardWarning
from fxshard.core.plan import Ranges
from fxshard.frontend.hf_private import may_be_missing
from fxshard.frontend.load import lazy_tensor
from fxshard.frontend.load.checkpoint_files import Checkpoint, hub_headers, open_checkpoint, peek_checkpoint
from fxshard.frontend.load.config import check_settings, read_config, read_generation_config
from fxshard.frontend.load.fingerprint import describe, fingerprint
from fxshard.frontend.load.hub import locate, read_json
from fxshard.frontend.load.init_missing import initial_values, is_unset
from fxshard.frontend.load.key_mapping import match_weights
from fxshard.frontend.load.lazy_tensor import Lazy
from fxshard.frontend.load.meta_model import build, check_module, meta_copy, set_buffers
from fxshard.frontend.load.source import Reader, Source
from fxshard.frontend.load.tasks import check_task, choose_class, task_of_module
from fxshard.frontend.load.tied_weights import aliases, doubtful_head, untie, untie_unequal

__all__ = ["describe", "fingerprint", "open_model"]

_DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")}


def open_model(
    model: str | os.PathLike[str] | PreTrainedConfig | nn.Module,
    *,
    task: str | None,
    dtype: str | None,
    trust_remote_code: bool,
    weights: bool,
    seed: int = 0,
) -> Source:
    """Without `weights`, no weight data is read or downloaded. `seed` makes the weights that are missing."""
    check_task(task)
    if dtype is not None and dtype not in _DTYPES:
        raise FxshardError(f"Unknown dtype {dtype!r}. Choose from: {', '.join(_DTYPES)}.")
    wanted = _DTYPES[dtype] if dtype else None
    if isinstance(model, nn.Module):
        return _open_module(model, task, wanted, weights, seed)
    if isinstance(model, PreTrainedConfig):
        return _open_config(model, task, wanted, trust_remote_code, weights, seed)
    if isinstance(model, str | os.PathLike):
        name = model if isinstance(model, str) else Path(model)
        return _open_named(name, task, wanted, trust_remote_code, weights, seed)
    raise FxshardError(
        f"The model is a {type(model).__name__}. Give a hub name, a folder, a config or an nn.Module."
    )


def _open_module(
    module: nn.Module, task: str | None, dtype: torch.dtype | None, weights: bool, seed: int
) -> Source:
    name = type(module).__name__
    check_module(module)
    task = task_of_module(module, task)
    state = module.state_dict(keep_vars=True) if weights else {}
    empty = [key for key, value in state.items() if isinstance(value, torch.Tensor) and value.is_meta]
    if empty:
        raise FxshardError(
            f"{name} has no weights to run: {empty[0]} is on the meta device. Such a module can only be "
            "planned; pass the model's name or folder, or a loaded module."
        )
    hooked = [key for key, weight in module.named_parameters() if torch_private.has_gradient_hooks(weight)]
    if hooked and weights:
        warnings.warn(
            f"The gradient hook on {hooked[0]} does not carry over. Hook the split model's parameters.",
            FxshardWarning,
            stacklevel=2,
        )
    meta_model = meta_copy(module, dtype)
    _rebuild_buffers(name, meta_model, seed, warn=weights)
    tensors = {key: lazy_tensor.held(weight) for key, weight in module.named_parameters()}
    return Source(name, meta_model, _reader(meta_model, tensors) if weights else None, task, loadable=False)


def _open_config(
    config: PreTrainedConfig,
    task: str | None,
    dtype: torch.dtype | None,
    trust_remote_code: bool,
    weights: bool,
    seed: int,
) -> Source:
    name = type(config).__name__
    check_settings(name, config.to_dict())
    if weights:
        raise FxshardError(
            f"A {name} has no weights, so it can only be planned. "
            "Pass the model's name or folder, or a loaded module."
        )
    task, cls = choose_class(name, config, task, trust_remote_code)
    dtype = dtype or _own_dtype(config) or torch.float32
    meta_model = build(name, cls, copy.deepcopy(config), dtype, trust_remote_code)
    _rebuild_buffers(name, meta_model, seed, warn=False)
    return Source(name, meta_model, None, task, loadable=False)


def _open_named(
    model: str | Path,
    task: str | None,
    dtype: torch.dtype | None,
    trust_remote_code: bool,
    weights: bool,
    seed: int,
) -> Source:
    location = locate(model)
    name, settings = location.name, read_json(location.config)
    config = read_config(location, settings, trust_remote_code)
    task, cls = choose_class(name, config, task, trust_remote_code)
    checkpoint = open_checkpoint(location) if weights else peek_checkpoint(location)
    dtype = dtype or _own_dtype(config)
    # Headers on the hub cost a request a file, so they are asked for only where the config leaves a doubt.
    can_ask = checkpoint is None and location.revision is not None
    if can_ask and dtype is None:
        checkpoint, can_ask = hub_headers(location), False
    dtype = dtype or (checkpoint.dtype if checkpoint else None) or torch.float32
    meta_model = build(name, cls, config, dtype, trust_remote_code)
    head = doubtful_head(meta_model)
    if can_ask and head:
        checkpoint = hub_headers(location)
    found = match_weights(name, meta_model, checkpoint.tensors) if checkpoint else {}
    if head and _has_own_head(meta_model, head, settings, checkpoint, found):
        untie(meta_model, head)
    for weight in meta_model.parameters():  # from_pretrained thaws what a constructor froze
        weight.requires_grad_(weight.is_floating_point())
    if meta_model.can_generate():
        meta_model.generation_config = read_generation_config(location, settings)
    read = _load(name, meta_model, found, seed) if weights else None
    _rebuild_buffers(name, meta_model, seed, warn=weights)
    return Source(name, meta_model, read, task, loadable=True)


def _has_own_head(
    meta_model: nn.Module,
    head: str,
    settings: dict[str, Any],
    checkpoint: Checkpoint | None,
    found: dict[str, Lazy],
) -> bool:
    """Decided from keys and config.json, never from values, so that planning and loading agree."""
    said_untied = settings.get("tie_word_embeddings") is False
    if checkpoint is None:
        return said_untied
    tied = next(group for group in aliases(meta_model).values() if head in group)
    stored_apart = head in found and sum(key in found for key in tied) > 1
    return stored_apart and (said_untied or not checkpoint.pickled)


def _load(name: str, meta_model: nn.Module, found: dict[str, Lazy], seed: int) -> Reader:
    """Fill in the stored buffers, and make up the weights that the checkpoint lacks."""
    untie_unequal(name, meta_model, found)
    tensors = {
        first: found[key]
        for first, group in aliases(meta_model).items()
        for key in group[::-1]
        if key in found
    }
    buffers = {key: buffer.dtype for key, buffer in meta_model.named_buffers() if key in tensors}
    set_buffers(
        meta_model, {key: lazy_tensor.read(tensors[key], None, (), dtype) for key, dtype in buffers.items()}
    )
    missing = [key for key, _ in meta_model.named_parameters() if key not in tensors]
    tensors |= {
        key: lazy_tensor.held(value) for key, value in initial_values(meta_model, missing, seed).items()
    }
    expected = may_be_missing(meta_model)
    new = [key for key in missing if not any(re.search(pattern, key) for pattern in expected)]
    if new:
        warnings.warn(
            f"The checkpoint of {name} lacks {_some(new)}: newly initialised, and in need of training.",
            FxshardWarning,
            stacklevel=2,
        )
    return _reader(meta_model, tensors)


def _rebuild_buffers(name: str, meta_model: nn.Module, seed: int, warn: bool) -> None:
    values = initial_values(
        meta_model, [key for key, buffer in meta_model.named_buffers() if buffer.is_meta], seed
    )
    unknown = [key for key, value in values.items() if is_unset(value)]
    set_buffers(meta_model, values | {key: torch.zeros_like(values[key]) for key in unknown})
    if unknown and warn:
        warnings.warn(
            f"{name} neither stores nor initialises {_some(unknown)}: set to zero. "
            "Load the model yourself and pass the module.",
            FxshardWarning,
            stacklevel=2,
        )


def _reader(meta_model: nn.Module, tensors: dict[str, Lazy]) -> Reader:
    dtypes = {name: weight.dtype for name, weight in meta_model.named_parameters()}

    def read(name: str, dim: int | None, ranges: Ranges) -> torch.Tensor:
        return lazy_tensor.read(tensors[name], dim, ranges, dtypes[name])

    return read


def _own_dtype(config: Any) -> torch.dtype | None:
    return _DTYPES.get(str(config.dtype).removeprefix("torch."))


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
