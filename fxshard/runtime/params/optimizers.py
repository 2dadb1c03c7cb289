"""The optimizer that a plan budgets: fused, and with master weights and with ZeRO-1, where it has them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from fxshard.core.errors import FxshardError, first_line
from fxshard.core.torch_private import zero_optimizer_class
from fxshard.runtime.backends.distributed import DistributedBackend
from fxshard.runtime.engine import Engine
from fxshard.runtime.params.fused_steps import guard_fused_steps, with_fused_kernel
from fxshard.runtime.params.master_weights import Settings, with_master_weights
from fxshard.runtime.params.optimizer_check import check_optimizer
from fxshard.runtime.params.ownership import innermost, note_maker, weights_of
from fxshard.runtime.params.store import ParameterStore
from fxshard.runtime.torchrun.buckets import in_buckets


def make_optimizer(
    engine: Engine, cls: Callable[..., Optimizer], params: Iterable[Any], settings: Settings
) -> Optimizer:
    """Return an optimizer of `params`, which may be parameter groups.

    From ZeRO-2 on the parameters are pieces, so any optimizer's state is divided as they are.
    """
    if isinstance(cls, functools.partial) and not cls.args:
        settings = cls.keywords | settings
        cls = cls.func
    make = with_master_weights(cls) if engine.plan.has_master_weights else cls
    try:
        given = list(params)
        # A stage may have nothing to train, and torch takes an empty group where it refuses an empty list.
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        groups = [{**group, "params": _listed(group["params"])} for group in groups]
        groups = [with_fused_kernel(cls, group, settings) for group in groups]
        backend = engine.backend
        has_state = any(group["params"] for group in groups) and bool(backend.working_devices)
        if isinstance(backend, DistributedBackend) and engine.plan.zero == 1 and has_state:
            optimizer = _with_zero(backend, engine.store, make, groups, settings)
        else:
            optimizer = make(groups, **settings)
    except (TypeError, ValueError, KeyError) as error:
        raise FxshardError(
            f"Can't make the optimizer: {first_line(error)} make_optimizer() takes a class such as "
            "torch.optim.AdamW, and that class's settings."
        ) from error
    if isinstance(optimizer, Optimizer):
        note_maker(optimizer, engine)
        check_optimizer(innermost(optimizer))
        if any(group.get("fused") for group in optimizer.param_groups):
            guard_fused_steps(optimizer)
    return optimizer


def _listed(weights: Tensor | Iterable[Any]) -> list[Any]:
    return [weights] if isinstance(weights, Tensor) else list(weights)


def _with_zero(
    backend: DistributedBackend, store: ParameterStore, cls: Any, groups: list[Any], settings: Settings
) -> Optimizer:
    def broadcast(weights: list[Tensor], replica: int) -> None:
        send = functools.partial(dist.broadcast, group=backend.groups.replicas, group_src=replica)
        for weight in weights:
            in_buckets([weight], backend.device, send)

    pieces = {
        id(each.parameter) for each in store.slices.values() if store.plan.weights[each.name].keeping.divided
    }
    zero_optimizer = zero_optimizer_class(broadcast, lambda weight: id(weight) in pieces)  # slow to import

    class WatchedZeroOptimizer(zero_optimizer):  # type: ignore[misc, valid-type]
        """Its step broadcasts the new weights, so there too a rank must learn of another's fault."""

        def step(self, closure: Callable[[], float] | None = None, **kwargs: Any) -> Any:
            with backend.watched():
                return super().step(closure, **kwargs)

        def consolidate_state_dict(self, to: int = 0) -> None:
            if any(id(weight) in pieces for weight in weights_of(self)):
                raise FxshardError(
                    "Each replica has other experts, so their state does not fit one state dict. "
                    "Use save_checkpoint()."
                )
            super().consolidate_state_dict(to)

    return WatchedZeroOptimizer(groups, cls, backend.groups.replicas, **settings)
