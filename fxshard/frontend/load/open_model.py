"""Open a hub name, a folder, a config or a module as a Source."""

import copy
import os
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError, FxshardWarning, first_line
from fxshard.core.ranges import Ranges
from fxshard.core.request import FILE_OPTIONS, Loading
from fxshard.core.textfile import read_json
from fxshard.frontend.hf_private import attention_implementation, has_adapter, may_be_missing
from fxshard.frontend.host import cpu_as_default
from fxshard.frontend.load import lazy_tensor
from fxshard.frontend.load.adapters import with_new_adapters, with_saved_adapter
from fxshard.frontend.load.checkpoint_files import Checkpoint, hub_headers, open_checkpoint, peek_checkpoint
from fxshard.frontend.load.config import (
    DTYPES,
    Json,
    apply_loading,
    check_attention,
    check_settings,
    dtype_of_parts,
    read_config,
    read_generation_config,
    stated_dtype,
)
from fxshard.frontend.load.fingerprint import fingerprint
from fxshard.frontend.load.hooks import user_hooks
from fxshard.frontend.load.hub import Access, Location, locate_with_adapter
from fxshard.frontend.load.init_missing import initial_values, is_unset
from fxshard.frontend.load.key_mapping import match_checkpoint
from fxshard.frontend.load.lazy_tensor import LazyTensor
from fxshard.frontend.load.meta_model import build, check_module, meta_copy, outermost_models, set_buffers
from fxshard.frontend.load.processor import read_processor
from fxshard.frontend.load.quantised.encoded import Published, published_in, with_encodings
from fxshard.frontend.load.quantised.layers import make_plain, packed_weights, quantiser_state
from fxshard.frontend.load.quantised.settings import take_quantisation
from fxshard.frontend.load.quantised.targets import expected_encodings
from fxshard.frontend.load.source import Reader, Source
from fxshard.frontend.load.tasks import (
    check_task,
    choose_class,
    task_of_adapter,
    task_of_module,
    with_own_code,
)
from fxshard.frontend.load.tied_weights import aliases, doubtful_head, untie, untie_unequal

__all__ = ["fingerprint", "open_model"]


@dataclass(frozen=True)
class _Wishes:
    """What `open_model` was asked for, whichever way the model is given."""

    task: str | None
    dtype: torch.dtype | None
    trust_remote_code: bool
    weights: bool
    seed: int
    loading: Loading
    training: bool
    planned_task: str | None

    @property
    def trains_base(self) -> bool:
        """Whether the model's own weights are to be trained, unless it has adapters already."""
        return self.training and self.loading.lora is None


@cpu_as_default()
def open_model(
    model: str | os.PathLike[str] | PreTrainedConfig | nn.Module,
    *,
    task: str | None,
    dtype: str | None,
    trust_remote_code: bool,
    weights: bool,
    seed: int = 0,
    loading: Loading | None = None,
    remembered: Collection[str] = (),
    access: Access | None = None,
    training: bool = False,
    planned_task: str | None = None,
) -> Source:
    """Return a model's structure and, with `weights`, a way to read them.

    Without `weights`, no weight data is read or downloaded. `seed` makes the weights that the checkpoint
    lacks, and new adapters. `remembered` names those of the loading options that only a plan gives. They say
    how its model came about, so a model that is past that step, such as a loaded one, does without them.
    For `training` without adapters, a quantised checkpoint is decoded. `planned_task` is the one that
    an earlier planning has found, where `task` was left open.
    """
    check_task(task)
    if dtype is not None and dtype not in DTYPES:
        raise FxshardError(f"Unknown dtype {dtype!r}. Choose from: {', '.join(DTYPES)}.")
    loading, access = loading or Loading(), access or Access()
    wanted_dtype = DTYPES[dtype] if dtype else None
    wishes = _Wishes(task, wanted_dtype, trust_remote_code, weights, seed, loading, training, planned_task)
    if isinstance(model, str | os.PathLike):
        with access.hiding_token():
            base, adapter = locate_with_adapter(model, loading.revision, loading.subfolder, access)
            source, revision = _open_named(base, adapter, wishes), base.revision
    elif isinstance(model, nn.Module | PreTrainedConfig):
        given = {name for name in FILE_OPTIONS if name in loading.chosen and name not in remembered}
        _refuse_file_options(model, given | {name for name, x in vars(access).items() if x is not None})
        source = _open_module(model, wishes) if isinstance(model, nn.Module) else _open_config(model, wishes)
        revision = None
    else:
        raise FxshardError(
            f"The model is a {type(model).__name__}. Give a hub name, a folder, a config or an nn.Module."
        )
    _refuse_without_forward(source)
    if loading.lora is None:
        return source
    if not any(map(has_adapter, source.meta_model.modules())):
        return with_new_adapters(source, loading, revision, seed + 1)  # `seed` has made the new heads
    if "lora" not in remembered:
        raise FxshardError(f"{source.name} has adapters already. Leave lora out to train those.")
    return source


def _refuse_without_forward(source: Source) -> None:
    """Refuse a model that only chains others in `generate`, such as one for text and one for speech."""
    model = source.meta_model
    parts = [name for name, part in model.named_children() if isinstance(part, PreTrainedModel)]
    if parts and type(model).forward is nn.Module.forward and "forward" not in vars(model):
        raise FxshardError(
            f"{source.name} has no forward pass of its own, and only holds other models: {', '.join(parts)}. "
            f"Load it with transformers, and pass one of those, such as `model.{parts[0]}`."
        )


def _refuse_file_options(model: nn.Module | PreTrainedConfig, names: Collection[str]) -> None:
    if names:
        raise FxshardError(
            f"A {type(model).__name__} is loaded already, so {' and '.join(sorted(names))} can't apply. "
            "Give that to from_pretrained, or pass the model's name."
        )


def _open_module(module: nn.Module, wishes: _Wishes) -> Source:
    """Open a module that the user built. Its weights are read from where they are."""
    name, weights = type(module).__name__, wishes.weights
    check_module(module)
    task = task_of_module(module, wishes.task)
    packed = packed_weights(name, module)
    state: dict[str, torch.Tensor] = {}
    if weights:  # saving its state can change a layer of bitsandbytes
        state = dict(module.named_parameters()) if packed else module.state_dict(keep_vars=True)
    on_meta = [key for key, value in state.items() if isinstance(value, torch.Tensor) and value.is_meta]
    if on_meta:
        raise FxshardError(
            f"{name} has no weights to run: {on_meta[0]} is on the meta device. Such a module can only be "
            "planned; pass the model's name or folder, or a loaded module."
        )
    hooked = [key for key, weight in module.named_parameters() if torch_private.has_gradient_hooks(weight)]
    if hooked and weights:
        warnings.warn(
            f"The gradient hook on {hooked[0]} does not carry over. Hook the split model's parameters.",
            FxshardWarning,
            stacklevel=2,
        )
    meta_model = meta_copy(module, wishes.dtype, quantiser_state(module))
    make_plain(meta_model, packed, wishes.dtype)
    _apply_to_built(name, meta_model, wishes.loading)
    _rebuild_buffers(name, meta_model, wishes.seed, warn=weights)
    tensors = {key: lazy_tensor.from_tensor(weight) for key, weight in module.named_parameters()} | packed
    read = _reader(meta_model, tensors) if weights else None
    source = Source(name, meta_model, read, task, loadable=False, hooks=tuple(user_hooks(module)))
    # Layers that the user has quantised are meant to be frozen.
    trains_base = wishes.trains_base and not packed and not any(map(has_adapter, module.modules()))
    return with_encodings(source, tensors, published_in(source, packed), wishes.loading.quantize, trains_base)


def _apply_to_built(name: str, meta_model: nn.Module, loading: Loading) -> None:
    """Give a module's copy the attention that was asked for, and refuse another number of labels."""
    models, attention = outermost_models(meta_model), loading.attn_implementation
    if loading.num_labels and {model.config.num_labels for model in models} != {loading.num_labels}:
        raise FxshardError(
            f"{name} is built already, and not with num_labels={loading.num_labels}. "
            "Give that to from_pretrained, or pass the model's name."
        )
    if not attention:
        return
    if not models:
        raise FxshardError(f"{name} holds no transformers model, so attn_implementation can't apply to it.")
    for model in models:
        check_attention(model.config, attention)
        try:
            model.set_attn_implementation(attention)
        except (ValueError, ImportError) as error:
            raise FxshardError(f"Can't set attn_implementation on {name}: {first_line(error)}") from error
        # A model whose layers are built for one implementation only logs that it keeps it.
        for part, wanted in (attention if isinstance(attention, dict) else {"": attention}).items():
            if attention_implementation(getattr(model.config, part) if part else model.config) != wanted:
                raise FxshardError(
                    f"{name} can't change its attn_implementation once it is built. "
                    "Give that to from_pretrained, or pass the model's name."
                )


def _open_config(original: PreTrainedConfig, wishes: _Wishes) -> Source:
    """Open a config object, which can only be planned."""
    name, config = type(original).__name__, copy.deepcopy(original)
    check_settings(name, config.to_dict())
    if wishes.weights:
        raise FxshardError(
            f"A {name} has no weights, so it can only be planned. "
            "Pass the model's name or folder, or a loaded module."
        )
    quantisation = take_quantisation(name, config)
    apply_loading(config, wishes.loading)
    task, cls = choose_class(name, config, wishes.task, wishes.trust_remote_code, wishes.planned_task)
    dtype = wishes.dtype or stated_dtype(config) or dtype_of_parts(config) or torch.float32
    meta_model = build(name, cls, config, dtype, wishes.trust_remote_code)
    _rebuild_buffers(name, meta_model, wishes.seed, warn=False)
    published = Published(expected_encodings(name, meta_model, quantisation) if quantisation else {})
    source = Source(name, meta_model, None, task, loadable=False)
    return with_encodings(source, {}, published, wishes.loading.quantize, wishes.trains_base)


def _open_named(location: Location, adapter: Location | None, wishes: _Wishes) -> Source:
    """Open a model's files and those of its adapter, as from_pretrained would."""
    name, settings = location.name, read_json(location.config)
    weights, variant = wishes.weights, wishes.loading.variant
    config = read_config(location, settings, wishes.trust_remote_code)
    quantisation = take_quantisation(name, config)
    apply_loading(config, wishes.loading)
    task = wishes.task or (task_of_adapter(config, read_json(adapter.config)) if adapter else None)
    task, cls = choose_class(name, config, task, wishes.trust_remote_code, wishes.planned_task)
    if wishes.trust_remote_code:
        cls = with_own_code(name, location, config, cls)
    checkpoint = open_checkpoint(location, variant) if weights else peek_checkpoint(location, variant)
    dtype = wishes.dtype or stated_dtype(config)
    # Headers on the hub cost a request a file, so they are asked for only where the config leaves a doubt.
    can_ask_hub = checkpoint is None and location.commit is not None
    if can_ask_hub and dtype is None:
        checkpoint, can_ask_hub = hub_headers(location, variant), False
    dtype = dtype or (checkpoint.dtype if checkpoint else dtype_of_parts(config)) or torch.float32
    meta_model = build(name, cls, config, dtype, wishes.trust_remote_code)
    head = doubtful_head(meta_model)
    if can_ask_hub and head:
        checkpoint = hub_headers(location, variant)
    stored = match_checkpoint(name, meta_model, checkpoint, quantisation) if checkpoint else {}
    if head and _stores_untied_head(meta_model, head, settings, checkpoint, stored):
        untie(meta_model, head)
    for weight in meta_model.parameters():  # from_pretrained thaws what a constructor froze
        weight.requires_grad_(weight.is_floating_point())
    if meta_model.can_generate():
        meta_model.generation_config = read_generation_config(location, settings)
    from_adapter = _saved_modules(adapter) if adapter else []
    tensors = _load_weights(name, meta_model, stored, from_adapter, wishes.seed) if weights else {}
    _rebuild_buffers(name, meta_model, wishes.seed, warn=weights)
    source = Source(
        name,
        meta_model,
        _reader(meta_model, tensors) if weights else None,
        task,
        loadable=True,
        processor=read_processor(location, task),
    )
    if quantisation and not (checkpoint and checkpoint.has_data):
        published = Published(expected_encodings(name, meta_model, quantisation))
    else:
        published = published_in(source, stored if quantisation else {})
    trains_base = wishes.trains_base and adapter is None
    source = with_encodings(source, tensors, published, wishes.loading.quantize, trains_base)
    return with_saved_adapter(source, adapter, wishes.seed) if adapter else source


def _saved_modules(adapter: Location) -> list[str]:
    """Return patterns for the weights that an adapter has whole, so that its base model need not."""
    names = read_json(adapter.config).get("modules_to_save")
    return [rf"{re.escape(str(name))}\." for name in names] if isinstance(names, list) else []


def _stores_untied_head(
    meta_model: nn.Module,
    head: str,
    settings: dict[str, Json],
    checkpoint: Checkpoint | None,
    stored: dict[str, LazyTensor],
) -> bool:
    """Return whether the output table is a weight of its own, though the config ties it.

    Keys and config.json decide it, and values never do, so that planning and loading agree.
    """
    said_untied = settings.get("tie_word_embeddings") is False
    if checkpoint is None:
        return said_untied
    tied = next(group for group in aliases(meta_model).values() if head in group)
    stored_apart = head in stored and sum(key in stored for key in tied) > 1
    return stored_apart and (said_untied or not checkpoint.pickled)


def _load_weights(
    name: str, meta_model: PreTrainedModel, stored: dict[str, LazyTensor], from_adapter: list[str], seed: int
) -> dict[str, LazyTensor]:
    """Fill in the stored buffers, initialise the weights that are missing, and return all by name."""
    untie_unequal(name, meta_model, stored)
    tensors = {}
    for first_name, names in aliases(meta_model).items():
        if stored_names := [key for key in names if key in stored]:
            tensors[first_name] = stored[stored_names[0]]
    buffers = {key: buffer.dtype for key, buffer in meta_model.named_buffers() if key in tensors}
    set_buffers(
        meta_model, {key: lazy_tensor.read(tensors[key], None, (), dtype) for key, dtype in buffers.items()}
    )
    missing = [key for key, _ in meta_model.named_parameters() if key not in tensors]
    tensors |= {
        key: lazy_tensor.from_tensor(value)
        for key, value in initial_values(meta_model, missing, seed).items()
    }
    expected = may_be_missing(meta_model) + from_adapter
    unexpected = [key for key in missing if not any(re.search(pattern, key) for pattern in expected)]
    if unexpected:
        warnings.warn(
            f"The checkpoint of {name} lacks {_first_few(unexpected)}: "
            "newly initialised, and in need of training.",
            FxshardWarning,
            stacklevel=2,
        )
    return tensors


def _rebuild_buffers(name: str, meta_model: nn.Module, seed: int, warn: bool) -> None:
    """Give values to the buffers that are still on the meta device."""
    values = initial_values(
        meta_model, [key for key, buffer in meta_model.named_buffers() if buffer.is_meta], seed
    )
    unknown = [key for key, value in values.items() if is_unset(value)]
    set_buffers(meta_model, values | {key: torch.zeros_like(values[key]) for key in unknown})
    if unknown and warn:
        warnings.warn(
            f"{name} neither stores nor initialises {_first_few(unknown)}: set to zero. "
            "Load the model yourself and pass the module.",
            FxshardWarning,
            stacklevel=2,
        )


def _reader(meta_model: nn.Module, tensors: dict[str, LazyTensor]) -> Reader:
    dtypes = {name: weight.dtype for name, weight in meta_model.named_parameters()}

    @cpu_as_default()
    def read(name: str, dim: int | None, ranges: Ranges) -> torch.Tensor:
        return lazy_tensor.read(tensors[name], dim, ranges, dtypes[name])

    return read


def _first_few(names: list[str], most: int = 4) -> str:
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed
