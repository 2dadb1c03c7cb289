"""The batch that a model type is tried on.

fxshard makes it from the config, as it does for a user. Where it can't, the user passes `example_inputs`, and
so does the sweep. A type's `inputs` in overrides.toml then describe each tensor:

    { shape = [3, 12, 4] }               normal random floats
    { shape = [3, 12], tokens = true }   random ordinary tokens
    { shape = [3, 12], fill = 1 }        one value; or the values of one row, which all rows get

`labels` are left out of the calls that compute no loss.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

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
    rng = torch.Generator().manual_seed(0)
    labelled = {name: _tensor(rng, dtype, **description) for name, description in described.items()}
    return Batches({name: x for name, x in labelled.items() if name != "labels"}, labelled, are_given=True)


def _tensor(
    rng: torch.Generator, dtype: torch.dtype, shape: list[int], tokens: bool = False, fill: Any = None
) -> Tensor:
    if fill is not None:
        return torch.tensor(fill).expand(shape).clone()
    if tokens:
        return torch.randint(*_ORDINARY_TOKENS, shape, generator=rng)
    return torch.randn(shape, generator=rng).to(dtype)
