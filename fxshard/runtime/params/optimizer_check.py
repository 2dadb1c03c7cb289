"""Warns of any optimizer whose update of the ranks' slices differs from its update of the whole model."""

import functools
import inspect
import itertools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxshard.core.errors import FxshardError, FxshardWarning
from fxshard.runtime.engine import Engine, live_engines
from fxshard.runtime.params.master_weights import MasterWeights, Settings
from fxshard.runtime.params.ownership import innermost, weights_of
from fxshard.runtime.params.store import SUPERSEDED

_CHECKED: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()  # with so many groups
KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")
_FLOAT16_ROUNDS_TO_ZERO = 2**-25


@functools.cache
def watch_optimizers() -> None:
    """Check each optimizer of a split model's weights at its first step, whoever has made it."""
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: check_optimizer(optimizer))


def check_optimizer(optimizer: Optimizer) -> None:
    """Warn if an optimizer is wrong on some split model's weights. Each is checked once."""
    is_wrapper = innermost(optimizer) is not optimizer  # whose inner one steps as well
    if is_wrapper or _CHECKED.get(optimizer) == len(optimizer.param_groups):
        return
    for weight in weights_of(optimizer):
        if weight in SUPERSEDED:
            raise FxshardError(
                f"The optimizer has {SUPERSEDED[weight]} as it was before it was sliced, and so would not "
                "train it. Make the optimizer from the split model's parameters()."
            )
    _CHECKED[optimizer] = len(optimizer.param_groups)
    for engine, group in itertools.product(live_engines(), optimizer.param_groups):
        if message := next(_warnings(optimizer, group, engine), None):
            warnings.warn(message, FxshardWarning, stacklevel=2)
            return


def _warnings(optimizer: Optimizer, group: Settings, engine: Engine) -> Iterator[str]:
    name, plan = type(optimizer).__name__, engine.plan
    stepped = {id(weight) for weight in group["params"]}
    slices = [
        weight_slice for weight_slice in engine.store.slices.values() if id(weight_slice.parameter) in stepped
    ]
    if not slices:
        return
    cls = type(optimizer.prototype if isinstance(optimizer, MasterWeights) else optimizer)
    sliced = next((each.name for each in slices if each.sliced and not each.encoding), None)
    if sliced and (fault := _fault(cls, group, sliced=True)):
        cure = "tp=1 and zero=0 or 1" if plan.zero > 1 else "tp=1"
        cure += ", with expert_parallel=False" * plan.expert_parallel
        yield f"{name}'s update of a sliced weight, such as {sliced}, {fault} that of the whole. Use {cure}."
    is_spread = engine.backend.is_distributed and (sum(plan.widths) > 1 or plan.zero or plan.expert_parallel)
    if is_spread and (fault := _fault(cls, group, sliced=False)):
        yield f"{name}'s update of one rank's weights {fault} that of the whole model. Use one process."
    if isinstance(optimizer, MasterWeights):
        if len(optimizer.buckets) > 1 and (fault := _fault(cls, group, sliced=False)):
            yield f"{name}'s update of master weights, a bucket at a time, {fault} that of the whole model."
        return
    if plan.has_master_weights and any(x.itemsize == 2 and x.requires_grad for x in group["params"]):
        yield (
            f"The plan has master weights, but this {name} updates the half-precision ones. "
            "Make it with make_optimizer(), or use fxshard.trainer_class()."
        )
    trains_float16 = any(x.dtype is torch.float16 and x.requires_grad for x in group["params"])
    if trains_float16 and isinstance(eps := group.get("eps"), float) and eps <= _FLOAT16_ROUNDS_TO_ZERO:
        yield (
            f"{name}'s eps is zero in float16, so its updates may be NaN. Compile with mode='train' and "
            "master_weights=True, and use make_optimizer()."
        )


def _fault(cls: type[Optimizer], group: Settings, sliced: bool) -> str | None:
    """Try an optimizer's class and settings on a small matrix in two slices, and say if the slices matter.

    With `sliced`, the two slices are compared with the whole matrix. Otherwise they are two weights, and
    an optimizer for each is compared with one for both.
    """
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(4, 8, 6, generator=generator, device="cpu")
    scales = torch.linspace(0.2, 3, 8, device="cpu")[:, None]  # so that the slices' norms differ
    accepted = inspect.signature(cls).parameters
    settings = {
        key: x for key, x in group.items() if key in accepted and key not in ("params", *KERNEL_CHOICES)
    }
    if settings.get("lr") is not None:  # a warm-up begins at 0
        settings["lr"] = 0.1

    def update(sizes: list[int], apart: bool) -> Tensor:
        weights: list[Tensor] = [nn.Parameter(rows.clone()) for rows in (start * scales).split(sizes)]
        owners = [[weight] for weight in weights] if apart else [weights]
        trials: list[Any] = [cls(owned, **settings) for owned in owners]
        for gradient in gradients:
            for trial in trials:
                # The loss is the sum of squares of (weight - gradient), for optimizers that ask for it.
                def closure(target: Tensor = gradient) -> Tensor:
                    for weight, rows in zip(weights, target.split(sizes)):
                        weight.grad = 2 * (weight.detach() - rows)
                    return (torch.cat(weights).detach() - target).square().sum()

                trial.step(closure)
        return torch.cat(weights).detach() - start * scales

    try:
        with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
            whole = update([8] if sliced else [3, 5], apart=False)
            slices = update([3, 5], apart=not sliced)
    except Exception:  # an optimizer may need any arguments, or a GPU
        return "could not be checked, and unless it is element-wise differs from"
    return None if (whole - slices).abs().max() <= 1e-3 * whole.abs().max() else "differs from"
