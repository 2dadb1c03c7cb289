"""The batch that a model type is tried on.

fxshard makes it from the config, as it does for a user. Where it can't, the user passes `example_inputs`, and
so does the sweep. A type's `inputs` in overrides.toml then describe each tensor:

    { shape = [3, 12, 4] }                                normal random floats
    { shape = [3, 12], tokens = true }                    random ordinary tokens
    { shape = [3, 12], tokens = true, start = [2, 205] }  the same, after these tokens
    { shape = [3, 12], fill = 1 }                         one value; or the values that all rows get

A list or a table of these gives a tuple or a dict. `labels` are left out of the calls that compute no loss.
"""

from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.zoo.overrides import overrides_of
from fxshard.frontend.example_inputs import example_inputs
from fxshard.frontend.load.source import Source

BATCH, SEQ = 3, 12
_ORDINARY_TOKENS = (3, 30)


@dataclass(frozen=True)
class Batches:
    """One batch for inference and one for training."""

    plain: dict[str, Any]
    labelled: dict[str, Any]
    are_given: bool  # as `example_inputs`


def batches_for(model_type: str, source: Source, dtype: torch.dtype) -> Batches:
    described = overrides_of(model_type).get("inputs")
    if described is None:
        plain, labelled = (example_inputs(source, batch=BATCH, seq=SEQ, labels=x) for x in (False, True))
        return Batches(plain, labelled, are_given=False)
    labelled = _made(described, dtype, torch.Generator().manual_seed(0))
    return Batches({name: x for name, x in labelled.items() if name != "labels"}, labelled, are_given=True)


def own_prompt(model_type: str, dtype: torch.dtype) -> dict[str, Any]:
    """Return the inputs of `generate` that a type's `prompt` describes, or nothing if it has none."""
    return dict(_made(overrides_of(model_type).get("prompt", {}), dtype, torch.Generator().manual_seed(0)))


def _made(described: Any, dtype: torch.dtype, rng: torch.Generator) -> Any:
    if isinstance(described, list):
        return tuple(_made(each, dtype, rng) for each in described)
    if "shape" not in described:
        return {name: _made(each, dtype, rng) for name, each in described.items()}
    if "fill" in described:
        return torch.tensor(described["fill"]).expand(described["shape"]).clone()
    if not described.get("tokens"):
        return torch.randn(described["shape"], generator=rng).to(dtype)
    tokens = torch.randint(*_ORDINARY_TOKENS, described["shape"], generator=rng)
    if start := described.get("start"):
        tokens[:, : len(start)] = torch.tensor(start)
    return tokens
