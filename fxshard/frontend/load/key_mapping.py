"""Match a checkpoint's tensors to a model's, as from_pretrained does."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch

from fxshard.core.errors import FxshardError
from fxshard.frontend.hf_private import convert, dot_natural_key, key_mapper, only_joins
from fxshard.frontend.load.config import quantised
from fxshard.frontend.load.hub import first_line
from fxshard.frontend.load.lazy_tensor import Lazy, deferred, whole


def match_weights(name: str, model: Any, stored: dict[str, Lazy]) -> dict[str, Lazy]:
    """The stored tensors under the keys of the model's state_dict; those it has no use for are dropped."""
    target, state = key_mapper(model), model.state_dict()
    found: dict[str, Lazy] = {}
    converters: dict[str, Any] = {}
    inputs: dict[str, list[tuple[str, Lazy]]] = defaultdict(list)
    for stored_key in sorted(stored, key=dot_natural_key):  # expert 2 comes before expert 10
        key, converter, pattern = target(stored_key)
        if key in state and pattern is None:
            found.setdefault(key, stored[stored_key])
        elif key in state and pattern is not None:
            converters.setdefault(key, converter)
            inputs[key].append((pattern, stored[stored_key]))
    for key, converter in converters.items():
        try:
            found |= _converted(converter, model, key, inputs[key])
        except (RuntimeError, ValueError, KeyError) as error:
            raise FxshardError(
                f"The checkpoint of {name} can't be converted into {key}: {first_line(error)} "
                "Check that config.json belongs to these weights."
            ) from error
    found = {key: tensor for key, tensor in found.items() if key in state}
    if not found:
        raise FxshardError(
            f"The checkpoint of {name} holds none of the weights of {type(model).__name__}. "
            "Check that config.json belongs to these weights."
        )
    for key, tensor in found.items():
        _check(name, key, tensor, state[key])
    return found


def _converted(converter: Any, model: Any, key: str, inputs: list[tuple[str, Lazy]]) -> dict[str, Lazy]:
    if only_joins(converter):
        return convert(converter, model, key, inputs)

    # Any other conversion needs its whole inputs, so it runs when one of its results is read.
    def compute(output: str) -> torch.Tensor:
        return convert(converter, model, key, [(pattern, whole(tensor)) for pattern, tensor in inputs])[
            output
        ]

    blanks = [(pattern, torch.empty(t.shape, dtype=t.dtype, device="meta")) for pattern, t in inputs]
    outputs = convert(converter, model, key, blanks)
    return {output: deferred(t.shape, t.dtype, partial(compute, output)) for output, t in outputs.items()}


def _check(name: str, key: str, stored: Lazy, wanted: torch.Tensor) -> None:
    if wanted.is_floating_point() and stored.dtype.itemsize == 1 and stored.dtype != torch.bool:
        raise quantised(name, f"{key} is {str(stored.dtype).removeprefix('torch.')}")
    if stored.shape != tuple(wanted.shape):
        raise FxshardError(
            f"In {name}, {key} has the shape {stored.shape}, but the config asks for {tuple(wanted.shape)}. "
            "Check that config.json belongs to these weights, and that the task is theirs."
        )
