"""The unsplit model, to compare a split one with."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxshard.frontend.load.hub import locate
from fxshard.frontend.load.meta_model import copy_with
from fxshard.frontend.load.source import Source

_RANDOMNESS = ("drop", "jitter", "mask_time_prob", "mask_feature_prob")


def reference_model(
    model: Any, source: Source, split_weights: Callable[[], dict[str, torch.Tensor]], trust_remote_code: bool
) -> nn.Module:
    """On the CPU. transformers loads it by itself, so that a fault in our loading shows too."""
    if isinstance(model, str | os.PathLike):
        location, cls = locate(model if isinstance(model, str) else Path(model)), type(source.meta_model)
        meta_model: Any = source.meta_model
        where = location.name if location.revision else location.config.parent
        settings = {
            "dtype": meta_model.config.dtype,
            "trust_remote_code": trust_remote_code,
            "output_loading_info": True,
        }
        reference, report = cls.from_pretrained(where, **settings)  # type: ignore[attr-defined]
        if report["missing_keys"]:  # such as a new head, which each side would draw for itself
            drawn = split_weights()
            reference.load_state_dict({key: drawn[key] for key in report["missing_keys"]}, strict=False)
    else:
        planned = dict(source.meta_model.named_parameters()) | dict(source.meta_model.named_buffers())
        names = {id(x): name for name, x in (*model.named_parameters(), *model.named_buffers())}
        reference = copy_with(
            model, lambda x: x.detach().to("cpu", planned.get(names.get(id(x), ""), x).dtype, copy=True)
        )
    return without_randomness(reference)


def without_randomness(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if "Dropout" in type(module).__name__ and hasattr(module, "p"):
            module.p = 0.0  # type: ignore[assignment]
        for settings in (vars(module), getattr(vars(module).get("config"), "__dict__", {})):
            for name, value in settings.items():
                if isinstance(value, float) and any(word in name for word in _RANDOMNESS):
                    settings[name] = 0.0
    return model
