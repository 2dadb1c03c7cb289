"""The optimizer that a plan budgets."""

from collections.abc import Iterable
from typing import Any

import torch

from fxshard.runtime.engine import Engine


def make_optimizer(engine: Engine, cls: Any, params: Iterable[Any] | None, settings: dict[str, Any]) -> Any:
    pieces = engine.weights.pieces.values()
    given = (
        [piece.parameter for piece in pieces if piece.parameter.requires_grad]
        if params is None
        else list(params)
    )
    # A stage may have nothing to train, and torch takes an empty group where it refuses an empty list.
    groups: Any = given if given and isinstance(given[0], dict) else [{"params": given}]
    if "adafactor" in cls.__name__.lower() and engine.plan.tp > 1:
        engine.programs.tell(
            "Adafactor's update of a sliced weight differs from that of the whole. Use tp=1."
        )
    if engine.world.rank is None or not engine.plan.zero or not given:
        return cls(groups, **settings)
    from torch.distributed.optim import ZeroRedundancyOptimizer

    # It takes one dtype at first, and any other in later groups.
    by_dtype: list[dict[str, Any]] = []
    for group in groups:
        weights: list[torch.Tensor] = list(group["params"])
        for dtype in dict.fromkeys(weight.dtype for weight in weights):
            by_dtype.append({**group, "params": [weight for weight in weights if weight.dtype == dtype]})
    optimizer = ZeroRedundancyOptimizer(by_dtype[:1], cls, engine.groups.replicas, **settings)  # type: ignore[arg-type]
    for group in by_dtype[1:]:
        optimizer.add_param_group(group)
    return optimizer
