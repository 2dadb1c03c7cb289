"""What a plan remembers of its model."""

import hashlib
import json
from collections import Counter

from torch import nn

from fxshard.core.plan import ModelInfo
from fxshard.frontend.load.source import Source
from fxshard.frontend.load.tasks import transformers_model
from fxshard.frontend.load.tied_weights import aliases


def fingerprint(meta_model: nn.Module) -> str:
    """Return a digest of the parameters' names, shapes and ties. Dtypes and values don't count."""
    names = aliases(meta_model)
    entries = sorted(
        (sorted(names[name]), list(weight.shape)) for name, weight in meta_model.named_parameters()
    )
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:16]


def describe(source: Source) -> ModelInfo:
    """Return what a plan stores about a model."""
    weights = list(source.meta_model.parameters())
    by_dtype: Counter[str] = Counter()
    for weight in weights:
        by_dtype[str(weight.dtype).removeprefix("torch.")] += weight.numel()
    model = transformers_model(source.meta_model)
    return ModelInfo(
        name=source.name,
        architecture=type(source.meta_model if model is None else model).__name__,
        parameters=by_dtype.total(),
        trainable=sum(weight.numel() for weight in weights if weight.requires_grad),
        dtypes=tuple(dtype for dtype, _ in by_dtype.most_common()),
        fingerprint=fingerprint(source.meta_model),
        loadable=source.loadable,
    )
