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
    """Multiply or divide this process's slices. No rank needs another's values for that."""
    for name, _, _ in rescalings:
        if plan.weights[name].keeping.encoding is not None:
            raise FxshardError(f"The model rescales {name} as it runs, so that weight can't be quantised.")
    for name, number, divides in rescalings:
        for weight_slice in store.slices_of[name]:
            values = weight_slice.parameter.detach()
            rescaled = values / number if divides else values * number
            torch_private.copy_and_count(weight_slice.parameter, rescaled)
