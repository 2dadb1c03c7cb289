"""Rescales the weights that the model would rescale in a call, before that call runs."""

from collections.abc import Sequence

import torch

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.plan import Plan
from fxshard.frontend.trace.rescaling import Rescaling
from fxshard.runtime.params.store import ParameterStore


@torch.no_grad()
def rescale(rescalings: Sequence[Rescaling], plan: Plan, store: ParameterStore) -> None:
    """Rescale this process's slices. No rank needs another's values for that."""
    for name, _, _ in rescalings:
        if plan.weights[name].keeping.encoding is not None:
            raise FxshardError(f"The model rescales {name} as it runs, so that weight can't be quantised.")
    for name, function, numbers in rescalings:
        for weight_slice in store.slices_of[name]:
            values = weight_slice.parameter.detach()
            rescaled = function(values, *numbers)
            # A model clamps in every call, and a write would break the backward pass of an earlier one.
            if not torch.equal(rescaled, values):
                torch_private.copy_and_count(weight_slice.parameter, rescaled)
