"""A small model of any type, with large random weights, so that a wrong split shows."""

import torch
import transformers

from benchmarks.zoo.model_types import model_types
from benchmarks.zoo.overrides import merged, overrides_of
from benchmarks.zoo.shrink import shrunk
from fxshard.frontend.load.reference_model import without_randomness


def small_config(model_type: str) -> transformers.PreTrainedConfig:
    """Return a type's default config, shrunk, with its overrides."""
    own = overrides_of(model_type)
    own.pop("inputs", None)
    own.pop("prompt", None)
    default = transformers.AutoConfig.for_model(own.pop("config_of", model_type), **own.pop("default", {}))
    settings = merged(shrunk(default.to_dict()), own)
    settings.pop("model_type", None)
    return type(default)(**settings)


def small_model(model_type: str) -> transformers.PreTrainedModel:
    """Return a model in evaluation mode and without dropout, the same every time."""
    config = small_config(model_type)
    torch.manual_seed(0)
    model = getattr(transformers, model_types()[model_type].class_name)(config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.numel():
                scale = weight[0].numel() ** -0.5 / 2 if weight.dim() > 1 else 0.1
                weight += torch.randn_like(weight) * scale
    return without_randomness(model).eval()
