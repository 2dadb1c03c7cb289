"""The split model as users hold it."""

import functools
import os
import warnings
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from transformers import PreTrainedModel

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError, FxshardWarning
from fxshard.core.plan import Plan
from fxshard.frontend.load.source import Source
from fxshard.frontend.load.tasks import transformers_model
from fxshard.frontend.workload import call_for, example_for, in_mode
from fxshard.runtime.checkpoint.pretrained import MAX_SHARD_BYTES, write_pretrained
from fxshard.runtime.engine import Engine
from fxshard.runtime.generation import loop
from fxshard.runtime.graphs import graph_module
from fxshard.runtime.params import state_dict
from fxshard.runtime.params.optimizers import make_optimizer, watch_optimizers
from fxshard.runtime.submodules import Proxy, Tree
from fxshard.runtime.world import World, place_of

Folder = str | os.PathLike[str]
_MADE_ANEW = ("_engine", "_original", "_path", "_example_inputs", "source", "plan", "graphs")


class ShardedModel(Proxy):
    """Called like the original. Under torchrun every rank makes the same calls, and gets the same results."""

    source: Source
    plan: Plan
    _example_inputs: Any

    def __init__(self, source: Source, engine: Engine, example_inputs: Any) -> None:
        self._stand_for(engine, "", Tree(engine))
        vars(self).update(source=source, plan=engine.plan, _example_inputs=example_inputs)
        watch_optimizers(engine)
        if engine.world.rank is not None:
            _refuse_wrappers()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles make the tree anew, and then take what was attached to this model itself."""
        made_anew = {
            *_MADE_ANEW,
            torch_private.BUFFERS,
            torch_private.UNSAVED_BUFFERS,
            torch_private.PARAMETERS,
            torch_private.CHILDREN,
        }
        attached = {name: item for name, item in vars(self).items() if name not in made_anew}
        return _model_of, (self._engine, self.source, self._example_inputs), attached

    def __setstate__(self, attached: dict[str, Any]) -> None:
        vars(self).update(attached)
        for name, item in attached.items():
            if isinstance(item, nn.Module | nn.Parameter):
                self._add_part(name, item)

    def train_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """Forward and backward on the plan's schedule. Adds to `.grad`, and returns the batch's loss."""
        self._warn_of_hooks("train_step")
        return self._engine.call(args, kwargs, step=True)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """As in transformers."""
        self._warn_of_hooks("generate")
        return loop.generate(self._engine, args, kwargs)

    def _warn_of_hooks(self, method: str) -> None:
        if any(vars(self)[hooks] for hooks in torch_private.CALL_HOOKS):
            self._engine.programs.tell(
                f"Hooks on the split model run when it is called, but not in {method}()."
            )

    @cached_property
    def graphs(self) -> dict[int, GraphModule]:
        """The graphs of this process's ranks, for the plan's mode."""
        engine, work = self._engine, self.plan.request.workload
        example = example_for(self.source, work, self._example_inputs, max(2, self.plan.dp))
        with engine.exclusive(), in_mode(engine.meta_model, work.mode == "train"):
            program = engine.compiled(
                engine.programs.with_attributes(call_for(example, work, engine.device.type))
            )[1]
        return {
            rank: graph_module(
                program, *place_of(self.plan, rank)[1:], engine.weights.local[rank],
                functools.partial(engine.constants.on, device=device),
            )
            for rank, device in engine.devices.items()
        }  # fmt: skip

    @property
    def device(self) -> torch.device:
        """Where results are returned. Inputs may be anywhere."""
        return self._engine.device

    def make_optimizer(
        self, cls: type[torch.optim.Optimizer], params: Iterable[Any] | None = None, **kwargs: Any
    ) -> Any:
        """The optimizer as budgeted, with ZeRO-1 where planned. `params` may give parameter groups."""
        return make_optimizer(self._engine, cls, params, kwargs)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips by the whole model's norm, and returns it."""
        engine = self._engine
        try:
            max_norm, norm_type = float(max_norm), float(norm_type)
        except (TypeError, ValueError):
            raise FxshardError(
                f"clip_grad_norm_() takes numbers, not {max_norm!r} and {norm_type!r}."
            ) from None
        if engine.world.rank is None:
            return nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)
        with engine.guarded():
            norm = engine.sums.norm(engine.weights.local[engine.world.rank], norm_type, engine.world.control)
        nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm.to(self.device))
        return norm.to(self.device)

    def full_state_dict(self) -> dict[str, Tensor]:
        """The original's keys and shapes, on the CPU, on every rank."""
        with self._engine.guarded():
            return state_dict.full_state_dict(self._engine)

    def full_gradients(self) -> dict[str, Tensor]:
        """Each of the original's parameters' gradient, on the CPU, on every rank; zeros where it has none."""
        with self._engine.guarded():
            return dict(state_dict.whole_tensors(self._engine, grads=True))

    def save_pretrained(
        self, save_directory: Folder, max_shard_size: int | str = MAX_SHARD_BYTES, **kwargs: Any
    ) -> None:
        """Write a checkpoint that plain `from_pretrained` opens. Under torchrun the first rank writes."""
        if kwargs.get("push_to_hub") or kwargs.get("variant"):
            raise FxshardError("save_pretrained() of a split model takes neither push_to_hub nor variant.")
        engine, problem = self._engine, None
        with engine.guarded():
            tensors = state_dict.whole_tensors(engine, everywhere=False)
            try:
                if not engine.world.rank:
                    write_pretrained(save_directory, engine.meta_model, tensors, max_shard_size)
            except FxshardError as error:
                problem = error
            deque(tensors if engine.world.rank is not None else (), 0)  # the other ranks send all theirs
            if message := engine.world.from_all(problem and str(problem))[0]:
                raise problem or FxshardError(message)

    def save_checkpoint(self, folder: Folder, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Weights, optimizer state and random state, for `load_checkpoint` under this plan or another."""
        from fxshard.runtime.checkpoint.resume import save_checkpoint

        self._checkpoint(save_checkpoint, folder, optimizer)

    def load_checkpoint(self, folder: Folder, optimizer: torch.optim.Optimizer | None = None) -> None:
        from fxshard.runtime.checkpoint.resume import load_checkpoint

        self._checkpoint(load_checkpoint, folder, optimizer)

    def _checkpoint(self, action: Any, folder: Folder, optimizer: Any) -> None:
        engine = self._engine
        pieces, buffers = list(engine.weights.pieces.values()), state_dict.stored_buffers(engine)
        with engine.guarded():
            action(folder, pieces, buffers, optimizer, self.plan.model.fingerprint, engine.world.control)


def _shared(name: str) -> property:
    """An attribute that lives on the model which is traced."""
    return property(
        lambda self: getattr(transformers_model(self.source.meta_model), name),
        lambda self, value: setattr(transformers_model(self.source.meta_model), name, value),
    )


class _ShardedPreTrained(ShardedModel, PreTrainedModel):  # type: ignore[misc]
    """What Trainer and pipelines expect of a transformers model."""

    config = _shared("config")  # type: ignore[assignment]
    generation_config = _shared("generation_config")
    dtype = _shared("dtype")

    @property
    def hf_device_map(self) -> dict[str, Any]:
        """Trainer neither moves a model nor wraps it in DataParallel if this holds two unequal values.

        The name beside the devices makes that so even where all ranks share one GPU.
        """
        return {"": str(self.device)} | {
            f"rank{rank}": device for rank, device in self._engine.devices.items()
        }

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            if isinstance(error, FxshardError):
                raise
            found = (
                getattr(transformers_model(vars(self)["source"].meta_model), name)
                if "source" in vars(self)
                else None
            )
            if found is None or callable(found):
                raise
            return found

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        """Ties are kept by the plan."""

    def gradient_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        message = "The plan decides what is recomputed. For everything, compile with recompute='full'."
        warnings.warn(message, FxshardWarning, stacklevel=2)

    def enable_input_require_grads(self) -> None:
        """Do nothing, since recomputation here needs no input with a gradient."""

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise FxshardError("A split model can't be resized. Resize the original, and compile that.")


def sharded_model(
    source: Source, plan: Plan, world: World, devices: dict[int, torch.device], example: Any
) -> ShardedModel:
    engine = Engine(source, plan, world, devices)
    return _model_of(
        engine, replace(source, read=None), example
    )  # a reader keeps the original's weights alive


def _model_of(engine: Engine, source: Source, example: Any) -> ShardedModel:
    inner: Any = transformers_model(source.meta_model)
    if inner is None:
        return ShardedModel(source, engine, example)

    # Trainer reads the label names from the class's signature, and the task from its name.
    @functools.wraps(type(inner).forward)
    def forward(self: ShardedModel, *args: Any, **kwargs: Any) -> Any:
        return self._engine.call(args, kwargs)

    generates = inner.can_generate()
    names = ("main_input_name", "base_model_prefix", "input_modalities")
    namespace = {name: getattr(inner, name) for name in names if hasattr(inner, name)}
    namespace |= {
        "forward": forward,
        "can_generate": classmethod(lambda _: generates),
        "__module__": __name__,
    }
    return type(type(inner).__name__, (_ShardedPreTrained,), namespace)(source, engine, example)


@functools.cache
def _refuse_wrappers() -> None:
    """Stop DDP as it takes a split model, before it gives every rank the first one's slices."""

    def check(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is None or not isinstance(parent, nn.parallel.DistributedDataParallel):
            return
        for module in child.modules():
            if isinstance(module, Proxy) and module._engine.plan.tp * module._engine.plan.pp > 1:
                raise FxshardError(
                    "A split model can't be wrapped in DistributedDataParallel: its ranks hold different "
                    "weights, and it sums their gradients itself. Call it directly, with dp= for replicas."
                )

    nn.modules.module.register_module_module_registration_hook(check)
