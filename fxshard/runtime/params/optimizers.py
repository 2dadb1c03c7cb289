"""The optimizer that a plan budgets."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from fxshard.core.errors import FxshardError, first_line
from fxshard.runtime.backends.distributed import DistributedBackend
from fxshard.runtime.engine import Engine
from fxshard.runtime.params.optimizer_check import check_optimizer


def make_optimizer(
    engine: Engine, cls: Callable[..., Optimizer], params: Iterable[Any] | None, settings: dict[str, Any]
) -> Any:
    pieces = engine.store.pieces.values()
    trainable = [piece.parameter for piece in pieces if piece.parameter.requires_grad]
    try:
        given = trainable if params is None else list(params)
        # A stage may have nothing to train, and torch takes an empty group where it refuses an empty list.
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        if not engine.backend.is_distributed or not engine.plan.zero or not given:
            optimizer = cls(groups, **settings)
        else:
            optimizer = _with_zero(engine, cls, groups, settings)
    except (TypeError, ValueError, KeyError) as error:
        raise FxshardError(
            f"Can't make the optimizer: {first_line(error)} make_optimizer() takes a class such as "
            "torch.optim.AdamW, and that class's settings."
        ) from error
    if isinstance(optimizer, Optimizer):
        check_optimizer(getattr(optimizer, "optim", optimizer))
    return optimizer


def _with_zero(
    engine: Engine, cls: Callable[..., Optimizer], groups: list[Any], settings: dict[str, Any]
) -> Optimizer:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    assert isinstance(engine.backend, DistributedBackend)
    if isinstance(cls, functools.partial):
        settings = cls.keywords | settings
        cls = cls.func
    # It takes one dtype at first, and any other in later groups.
    by_dtype: list[dict[str, Any]] = []
    for group in groups:
        weights: list[torch.Tensor] = list(group["params"])
        for dtype in dict.fromkeys(weight.dtype for weight in weights):
            by_dtype.append({**group, "params": [weight for weight in weights if weight.dtype == dtype]})
    optimizer = ZeroRedundancyOptimizer(by_dtype[:1], cls, engine.backend.groups.replicas, **settings)  # type: ignore[arg-type]
    for group in by_dtype[1:]:
        optimizer.add_param_group(group)
    return optimizer
