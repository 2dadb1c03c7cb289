"""What loading and saving need of transformers and torch beyond their documented interfaces."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    build_glob_alternation,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

__all__ = ["WeightConverter", "dot_natural_key", "revert_weight_conversion"]


def construct(model_class: Any, config: PreTrainedConfig, dtype: torch.dtype) -> nn.Module:
    return model_class._from_config(config, dtype=dtype)


def supports(auto_class: Any, config: PreTrainedConfig) -> bool:
    return type(config) in auto_class._model_mapping


def kept_in_float32(model: Any, dtype: torch.dtype) -> Callable[[str], bool]:
    """Whether from_pretrained leaves the tensor of that name in float32."""
    globs = list(model._get_dtype_plan(dtype))
    if not globs:
        return lambda name: False
    pattern = build_glob_alternation(globs)[0]
    return lambda name: pattern.search(name) is not None


def may_be_missing(model: Any) -> list[str]:
    """Patterns for the keys that a checkpoint is not expected to hold."""
    return list(model._keys_to_ignore_on_load_missing or ())


def mark_initialised(target: Any, done: bool) -> None:
    """`initialize_weights` passes over a module or tensor that is marked."""
    target._is_hf_initialized = done


def legacy_generation_config(folder: Path) -> GenerationConfig:
    """Old checkpoints keep their generation settings in config.json."""
    return GenerationConfig.from_pretrained(folder, config_file_name="config.json", _from_model_config=True)


def key_mapper(model: Any) -> Callable[[str], tuple[str, Any, str | None]]:
    """Checkpoint key -> (the model's key, the converter that takes it if any, the pattern matched)."""
    transforms = get_model_conversion_mapping(model)
    renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix

    def target(key: str) -> tuple[str, Any, str | None]:
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = rename_source_key(key, [], [], prefix, state)
        return name, None if pattern is None else by_pattern[pattern], pattern

    return target


def only_joins(converter: Any) -> bool:
    """Whether it does nothing but stack and concatenate."""
    return all(type(operation) in (Concatenate, MergeModulelist) for operation in converter.operations)


def convert(converter: Any, model: Any, name: str, inputs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Run a converter on (pattern, tensor) pairs, for the weights that are made along with `name`."""
    converter = copy.deepcopy(converter)
    for pattern, tensor in inputs:
        converter.add_tensor(name, name, pattern, lambda tensor=tensor: tensor)
    outputs = converter.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in outputs.items()}


def saved_together(model: Any, names: list[str]) -> dict[str, str]:
    """A label for each name, shared by the weights that the checkpoint's format fuses."""
    transforms = getattr(model, "_weight_conversions", None)
    if transforms is None:
        transforms = get_model_conversion_mapping(model, add_legacy=False)
    converters: list[Any] = [
        entry.reverse_transform() for entry in transforms if isinstance(entry, WeightConverter)
    ]
    return {name: rename_source_key(name, [], converters[::-1])[0] for name in names}


def has_adapter(model: nn.Module) -> bool:
    """A PEFT wrapper, or a transformers model that was given an adapter in place."""
    wrapper = hasattr(type(model), "get_base_model") and hasattr(model, "peft_config")
    return wrapper or getattr(model, "_hf_peft_config_loaded", False)


def placement_hooks(model: nn.Module) -> list[Any]:
    return [vars(module)["_hf_hook"] for module in model.modules() if "_hf_hook" in vars(module)]


def drop_placement_hooks(model: nn.Module) -> None:
    """Undo a `device_map`, whose hooks would move tensors back to the original's devices."""
    for module in model.modules():
        vars(module).pop("hf_device_map", None)
        if "_hf_hook" in vars(module):
            for name in (
                "_hf_hook",
                "_old_forward",
                "forward",
                *vars(module).get("_accelerate_added_attributes", ()),
            ):
                vars(module).pop(name, None)


def drop_hub_kernels(model: nn.Module) -> None:
    """`from_pretrained` may swap in downloaded kernels, and would do so again on each `train()`."""
    if any(vars(module).get("_use_kernels") for module in model.modules()):
        for module in model.modules():
            vars(module).pop("_use_kernels", None)
            vars(module).pop("_kernels_mode", None)
            if hasattr(type(module), "kernel_layer_name"):
                vars(module).pop("forward", None)


def frame_counter(model: nn.Module) -> Callable[[int], int] | None:
    """Audio samples -> the frames that the transformer sees, as the model itself counts them."""
    for module in model.modules():
        for name in ("_get_feat_extract_output_lengths", "_get_subsampling_output_length"):
            if hasattr(module, name):
                count = getattr(module, name)
                return lambda samples: int(count(torch.tensor(samples, device="cpu")))
    return None
