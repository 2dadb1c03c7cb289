"""The split model as users hold it."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from fxshard.core.errors import FxshardError
from fxshard.core.plan import Plan
from fxshard.frontend.hf_private import has_replaced_forward
from fxshard.frontend.load.fingerprint import fingerprint
from fxshard.frontend.load.source import Source
from fxshard.frontend.load.tasks import transformers_model
from fxshard.frontend.trace.results import loss_of
from fxshard.frontend.workload import call_for, example_for, in_mode
from fxshard.runtime.checkpoint.encoded_weights import describe_encoded
from fxshard.runtime.checkpoint.save_options import MAX_SHARD_BYTES
from fxshard.runtime.checkpoint.save_pretrained import save_pretrained
from fxshard.runtime.generation.loop import generate
from fxshard.runtime.graphs import graph_module
from fxshard.runtime.params import state_dict
from fxshard.runtime.params.optimizers import make_optimizer
from fxshard.runtime.params.peft_state import refuse_slices_given_to_peft
from fxshard.runtime.torchrun.agreement import SAME_CALLS, agree_on
from fxshard.runtime.tree.proxy import Proxy
from fxshard.runtime.tree.tree import has_python_hooks

Folder = str | os.PathLike[str]


class ShardedModel(Proxy):
    """Called like the original. Under torchrun every rank makes the same calls, and gets the same results.

    A transformers model inside the split model is one too, such as the one that a PEFT model wraps.
    """

    @property
    def source(self) -> Source:
        return self._tree.source

    @property
    def plan(self) -> Plan:
        return self._engine.plan

    def _is_a_model(self) -> bool:
        return True

    def train_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """Run forward and backward on the plan's schedule, add to `.grad`, and return the batch's loss.

        With `scaler=`, a `torch.amp.GradScaler`, the gradients are those of `scaler.scale(loss)`.
        """
        scaler = self._take_scaler(kwargs)
        if "forward" in vars(self) and has_replaced_forward(self):
            self._engine.programs.warn_once(
                "train_step() runs the model's own forward, not the one that replaced it."
            )
        if not self._has_python_below() and not has_python_hooks(self):
            return self._engine.call(args, kwargs, self._path, train_step=True, scaler=scaler)
        self._engine.programs.warn_once(
            "Hooks see the whole batch, so with them train_step() is an ordinary forward and backward pass, "
            "which may need more memory than planned."
        )
        with torch.enable_grad():
            loss = loss_of(self(*args, **kwargs))
            (loss if scaler is None else scaler.scale(loss)).backward()
        return loss.detach()

    def _take_scaler(self, kwargs: dict[str, Any]) -> torch.amp.GradScaler | None:
        """Remove the GradScaler from a step's arguments. Any other `scaler` may be the model's own."""
        if "scaler" not in kwargs:
            return None
        if isinstance(kwargs["scaler"], torch.amp.GradScaler):
            return kwargs.pop("scaler")
        parameters = inspect.signature(self._original.forward).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        # A transformers model takes any name, and ignores those that it does not know.
        if "scaler" in parameters or (takes_any and transformers_model(self._original) is None):
            return None
        if (other := kwargs.pop("scaler")) is not None:
            raise FxshardError(
                f"scaler must be a torch.amp.GradScaler or None, not a {type(other).__name__}."
            )
        return None

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Generate as in transformers."""
        return generate(self._engine, self, type(self._original), args, kwargs)

    @cached_property
    def graphs(self) -> dict[int, GraphModule]:
        """The graphs of this process's ranks, for the plan's mode."""
        engine, workload = self._engine, self.plan.request.workload
        example = example_for(self.source, workload, self._tree.example_inputs, max(2, self.plan.dp))
        with engine.exclusive(), in_mode(engine.meta_model, workload.mode == "train"):
            compiled = engine.programs.compile(call_for(example, workload, self.device.type))
        return {rank: graph_module(engine, compiled, rank) for rank in engine.backend.devices}

    @property
    def device(self) -> torch.device:
        """Where results are returned. Inputs may be anywhere."""
        return self._tree.engine.backend.device

    def make_optimizer(
        self, cls: Callable[..., torch.optim.Optimizer], params: Iterable[Any] | None = None, **kwargs: Any
    ) -> Any:
        """Return the optimizer as budgeted, with master weights and ZeRO-1 where they are planned."""
        if params is None:
            params = [each.parameter for each in self._tensors().slices() if each.parameter.requires_grad]
        return make_optimizer(self._engine, cls, params, kwargs)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the gradients by the whole model's norm, and return that norm."""
        try:
            max_norm, norm_type = float(max_norm), float(norm_type)
        except (TypeError, ValueError):
            raise FxshardError(
                f"clip_grad_norm_() takes numbers, not {max_norm!r} and {norm_type!r}."
            ) from None
        engine = self._engine
        return engine.backend.clip_grad_norm_(engine.store, list(self.parameters()), max_norm, norm_type)

    def full_state_dict(self) -> dict[str, Tensor]:
        """Return tensors with the original's keys and shapes, on the CPU, on every rank."""
        with self._engine.backend.watched():
            return state_dict.full_state_dict(self._engine, self._path)

    def full_gradients(self) -> dict[str, Tensor]:
        """Return each of the original's parameters' gradient, on the CPU, on every rank; zeros for none."""
        with self._engine.backend.watched():
            return state_dict.full_gradients(self._engine, self._path)

    def save_pretrained(
        self, save_directory: Folder, max_shard_size: int | str = MAX_SHARD_BYTES, **kwargs: Any
    ) -> None:
        """Write a checkpoint that plain `from_pretrained` opens. Under torchrun the first rank writes.

        The other arguments are those of transformers and PEFT. One that can't be honoured is refused.
        """
        with self._engine.backend.watched():
            save_pretrained(self._tensors(), save_directory, max_shard_size, kwargs)

    def save_checkpoint(self, folder: Folder, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Save weights, optimizer state and random state, for `load_checkpoint` under any plan."""
        from fxshard.runtime.checkpoint.resume import save_checkpoint

        self._checkpoint(save_checkpoint, folder, optimizer)

    def load_checkpoint(self, folder: Folder, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Load what `save_checkpoint` wrote. A checkpoint that is refused changes nothing."""
        from fxshard.runtime.checkpoint.resume import load_checkpoint

        self._checkpoint(load_checkpoint, folder, optimizer)

    def _checkpoint(
        self, action: Callable[..., None], folder: Folder, optimizer: torch.optim.Optimizer | None
    ) -> None:
        from fxshard.runtime.checkpoint.resume import HeldModel

        tensors, backend = self._tensors(), self._engine.backend
        with backend.watched():
            agree_on(backend.world, "the call", f"{action.__name__}()", SAME_CALLS)
            model = HeldModel(
                tensors.slices(),
                tensors.buffers,
                fingerprint(tensors.module),
                backend.devices.values(),
                describe_encoded(tensors),
            )
            action(folder, model, optimizer, backend.world.control)

    def _tensors(self) -> state_dict.ModuleTensors:
        return state_dict.ModuleTensors(self._engine, self._path)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Yield what torch does. This is all that PEFT asks of a model when it is handed a state dict."""
        if self._tree.engine.backend.is_distributed:
            refuse_slices_given_to_peft(self._tree, self._original)
        return super().named_modules(*args, **kwargs)
