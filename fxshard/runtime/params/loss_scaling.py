"""Makes torch's own GradScaler right for a split model, whoever has made the scaler and the optimizer.

A scaler looks for overflows in the gradients that its optimizer has. Under torchrun those are one rank's, so
the ranks must pool what they find, or one would skip a step that another takes. In one process
the scaler would add up its devices' flags, and a fused optimizer skips a step only if that sum is exactly 1.

The scaler and fused Adam copy the scale to each gradient's device without waiting. The host would read such a
copy before it has arrived, so for gradients on the host those numbers are brought there first.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.runtime.backends.distributed import DistributedBackend
from fxshard.runtime.copies import to_device
from fxshard.runtime.params.gradient_buckets import release_memory
from fxshard.runtime.params.master_weights import MasterWeights
from fxshard.runtime.params.ownership import engine_of, innermost, weights_of

Overflows = dict[torch.device, Tensor]  # for each device, a number that is not zero if it has one


@functools.cache
def watch_scalers() -> None:
    """Step in wherever a GradScaler unscales or checks gradients. Other models' optimizers see no change."""
    torch_private.around_unscaling(_unscale)
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: _bring_scale_to_host(optimizer))


def _has_host_weights(optimizer: Optimizer) -> bool:
    return any(weight.is_cpu for weight in weights_of(optimizer))


def _bring_scale_to_host(optimizer: Optimizer) -> None:
    """A scaler gives a fused optimizer these two attributes for the time of its step."""
    for name in ("grad_scale", "found_inf"):
        number = vars(optimizer).get(name)
        is_on_device = isinstance(number, Tensor) and not number.is_cpu
        if is_on_device and _has_host_weights(optimizer) and engine_of(optimizer) is not None:
            setattr(optimizer, name, vars(optimizer)[name].cpu())


def _unscale(
    optimizer: Optimizer, no_overflow: Tensor, unscale: Callable[[torch.device], Overflows]
) -> Overflows:
    engine = engine_of(optimizer)
    if engine is None:
        return unscale(no_overflow.device)
    if isinstance(innermost(optimizer), MasterWeights):
        # Once they are unscaled, the small ones would be zero in float16.
        release_memory(engine.store)
        engine.store.widen_gradients(weights_of(optimizer))
    try:
        flags = unscale(torch.device("cpu") if _has_host_weights(optimizer) else no_overflow.device)
    except ValueError as error:  # torch's only one there
        raise FxshardError(
            f"{error} Compile with master_weights=True and use make_optimizer(), or keep float32 weights "
            "with autocast='float16'."
        ) from error
    backend = engine.backend
    overflows = sum((to_device(flag, no_overflow.device) for flag in flags.values()), no_overflow)
    if isinstance(backend, DistributedBackend):
        with backend.watched():
            backend.groups.sum_over_ranks(overflows)
    return {overflows.device: overflows.clamp(max=1)}
