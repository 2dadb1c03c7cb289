"""What a transformers model says of its inputs, in the signature of its `forward` and in its config."""

import inspect
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

# transformers' names for the argument that holds the images or the sound themselves.
IMAGE_INPUTS = ("pixel_values", "flattened_patches")
AUDIO_INPUTS = ("input_values", "input_features")


def forward_parameters(model: nn.Module | type[nn.Module]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def input_dtype(model: nn.Module) -> torch.dtype:
    """Return the dtype of the largest weight. The first may be a norm or an adapter in float32."""
    return max(
        (weight for weight in model.parameters() if weight.is_floating_point()), key=Tensor.numel
    ).dtype


def first_widths(model: PreTrainedModel) -> list[int]:
    """Return how many values the first linear layer takes, in each part of a model beside its decoder."""
    parts = [part for part in model.base_model.children() if part is not model.get_decoder()]
    layers = (
        next(
            (x for x in part.modules() if isinstance(x, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)), None
        )
        for part in parts
    )
    return [layer.in_features for layer in layers if isinstance(layer, nn.Linear)]


def positive_setting(config: PreTrainedConfig, *keys: str) -> int | None:
    """Return the first of these settings that is a positive integer."""
    values = (getattr(config, key, None) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def parts_of(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """Return a config and all that are nested in it, the outer ones first."""
    nested = (part for part in vars(config).values() if isinstance(part, PreTrainedConfig))
    return [config, *(inner for part in nested for inner in parts_of(part))]


def tower_setting(config: PreTrainedConfig, towers: tuple[str, ...], *keys: str) -> int | None:
    """Return a tower's setting, from the first config under one of the names `towers` or else the model's.

    Of a pair, such as a height and a width, this gives the last.
    """
    tower = next(
        (part for name in towers if isinstance(part := getattr(config, name, None), PreTrainedConfig)), None
    )
    for part in [*(parts_of(tower) if tower else ()), config]:
        for key in keys:
            value = getattr(part, key, None)
            value = value[-1] if isinstance(value, list | tuple) and value else value
            if isinstance(value, int) and value > 0:
                return value
    return None
