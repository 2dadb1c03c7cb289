"""What a plan remembers of its model."""

import hashlib
import json
from collections import Counter

from torch import nn

from fxshard.core.plan import ModelInfo
from fxshard.frontend.source import Source
from fxshard.frontend.tasks import transformers_model
from fxshard.frontend.ties import aliases


def fingerprint(skeleton: nn.Module) -> str:
    """A digest of the parameters' names, shapes and ties. Dtypes and values don't count."""
    names = aliases(skeleton)
    entries = sorted(
        (sorted(names[name]), list(weight.shape)) for name, weight in skeleton.named_parameters()
    )
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:16]


def describe(source: Source) -> ModelInfo:
    weights = list(source.skeleton.parameters())
    by_dtype: Counter[str] = Counter()
    for weight in weights:
        by_dtype[str(weight.dtype).removeprefix("torch.")] += weight.numel()
    model = transformers_model(source.skeleton)
    return ModelInfo(
        name=source.name,
        architecture=type(source.skeleton if model is None else model).__name__,
        parameters=by_dtype.total(),
        trainable=sum(weight.numel() for weight in weights if weight.requires_grad),
        dtypes=tuple(dtype for dtype, _ in by_dtype.most_common()),
        fingerprint=fingerprint(source.skeleton),
        loadable=source.loadable,
    )
