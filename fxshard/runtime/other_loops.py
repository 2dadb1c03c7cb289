"""Under torchrun, stops other libraries' training loops as they take a split model.

They assume that every process has the whole model. So they would give each rank its own batch or the first
rank's shards, clip by one rank's norm, and save one rank's slices.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from fxshard.core.errors import FxshardError
from fxshard.runtime.model import ShardedModel

_REMEDY = (
    "Use fxshard.trainer_class(Trainer), which takes any trainer of transformers or TRL, or a loop of "
    "your own with the same batch on every rank."
)
# The methods in which a library first sees a model: its module, its class and the method's name.
_ENTRANCES = {
    "A stock trainer or accelerate": [("accelerate", "Accelerator", "verify_device_map")],
    "Lightning": [
        ("lightning.pytorch.strategies", "Strategy", "connect"),
        ("pytorch_lightning.strategies", "Strategy", "connect"),
        *(
            (package, "Fabric", method)
            for package in ("lightning.fabric", "lightning_fabric")
            for method in ("setup", "setup_module")
        ),
    ],
}
_guarded: set[tuple[type, str]] = set()


def refuse_other_loops() -> None:
    if importlib.util.find_spec("accelerate") is not None:
        importlib.import_module("accelerate")  # the script may import it only later
    _guard_entrances()
    _watch_parents()


def _guard_entrances() -> None:
    """Guard the libraries that have been imported."""
    for library, entrances in _ENTRANCES.items():
        for module, class_name, method in entrances:
            cls: Any = getattr(sys.modules.get(module), class_name, None)
            if hasattr(cls, method) and (cls, method) not in _guarded:
                _guarded.add((cls, method))
                setattr(cls, method, _refusing(library, getattr(cls, method)))


def _refusing(library: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if any(model.plan.gpus > 1 for x in (*args, *kwargs.values()) for model in _split_models_in(x)):
            raise FxshardError(
                f"{library} can't run a split model under torchrun, where a process has only a part of it. "
                + _REMEDY
            )
        return method(*args, **kwargs)

    return guarded


def _split_models_in(candidate: object) -> list[ShardedModel]:
    modules = candidate.modules() if isinstance(candidate, nn.Module) else ()
    return [module for module in modules if isinstance(module, ShardedModel)]


@functools.cache
def _watch_parents() -> None:
    """Look at each module that takes a split model as its child."""

    def check(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, nn.parallel.DistributedDataParallel):
            if any(model.plan.gpus > model.plan.replicas for model in _split_models_in(child)):
                raise FxshardError(
                    "A split model can't be wrapped in DistributedDataParallel: its ranks hold different "
                    f"weights, and it sums their gradients itself. Compile with dp= for replicas. {_REMEDY}"
                )
        elif any("lightning" in cls.__module__ for cls in type(parent).__mro__):
            _guard_entrances()  # of a library that was imported after compile()

    nn.modules.module.register_module_module_registration_hook(check)
