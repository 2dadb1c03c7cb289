"""A trainer's accelerator, where each rank has the whole batch and only a part of the model."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fxshard.core.errors import FxshardError, FxshardWarning
from fxshard.runtime.backends.distributed import DistributedBackend
from fxshard.runtime.engine import Engine, live_engines
from fxshard.runtime.torchrun import environment
from fxshard.trainer.trainer_private import prepared_models
from fxshard.trainer.weights import engines_in


class SplitAccelerator(Accelerator):
    """Parameters outside the split model, such as a head of the user's, are replicated on all ranks."""

    writes_on_every_rank = False

    @property
    def is_main_process(self) -> bool:
        return self.writes_on_every_rank or super().is_main_process

    @property
    def process_index(self) -> int:
        """Which share of the data this process has. `is_main_process` still tells the ranks apart."""
        return 0

    def verify_device_map(self, model: nn.Module) -> bool:
        """Let what is around a split model be moved to its device. The ranks stay where they are."""
        return not engines_in(model) and super().verify_device_map(model)

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        model = super().prepare_model(model, *args, **kwargs)
        if engines := engines_in(model):
            with torch.no_grad():
                for parameter in _outside(model.parameters()):
                    parameter.copy_(engines[0].backend.first_ranks(parameter.detach()))
        if self.scaler is None and any(
            x.requires_grad and x.dtype is torch.float16 for x in model.parameters()
        ):
            message = (
                "Small gradients are rounded to zero in float16, unless the loss is scaled. Set fp16=True."
            )
            warnings.warn(message, FxshardWarning, stacklevel=2)
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Optimizer:
        """Leave the state beside the weights, where accelerate would first move it all to one device."""
        return super().prepare_optimizer(optimizer, device_placement=False)

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> DataLoader[Any]:
        """Have every rank load the batches that the first one does."""
        self.dataloader_config.dispatch_batches = False
        seed_worker = data_loader.worker_init_fn
        if isinstance(seed_worker, functools.partial) and "rank" in seed_worker.keywords:
            data_loader.worker_init_fn = functools.partial(seed_worker, rank=0)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_under_torchrun("save_state")
        return super().save_state(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self._refuse_under_torchrun("save_model")
        super().save_model(*args, **kwargs)

    @staticmethod
    def _refuse_under_torchrun(method: str) -> None:
        if environment.rank_and_size()[1] > 1:
            raise FxshardError(
                f"Under torchrun accelerate's {method}() would write only the first rank's slices. "
                "Use the trainer's save_model(), or its checkpoints."
            )

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip by the norm over all ranks, and return it."""
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        engines = [engine for model in prepared_models(self) for engine in engines_in(model)]
        if not engines or not engines[0].backend.is_distributed:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        norm_type = float(norm_type)
        norms = [_norm_over_ranks(engine, parameters, norm_type) for engine in dict.fromkeys(engines)]
        for parameter in _outside(parameters):
            if parameter.grad is not None:  # some kernels add in no fixed order, and copies must not drift
                parameter.grad.copy_(engines[0].backend.first_ranks(parameter.grad))
                norms.append(torch.linalg.vector_norm(parameter.grad.float(), norm_type).to(norms[0].device))
        norm = torch.linalg.vector_norm(torch.stack(norms), norm_type)
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm


def _norm_over_ranks(engine: Engine, parameters: list[Tensor], order: float) -> Tensor:
    assert isinstance(engine.backend, DistributedBackend)
    return engine.backend.gradient_norm(engine.store, parameters, order)


def _outside(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return the parameters that are no split model's. Another stage's weight may leave an empty one."""
    inside = {id(parameter) for engine in live_engines() for parameter in engine.store.parameters()}
    return [parameter for parameter in parameters if id(parameter) not in inside and parameter.numel()]
