"""The split model as users hold it."""

import functools
import os
import warnings
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from transformers import PreTrainedModel

from fxshard.core.errors import FxshardError, FxshardWarning
from fxshard.core.plan import Plan
from fxshard.frontend.source import Source
from fxshard.frontend.subject import call_for, example_for, in_mode
from fxshard.frontend.tasks import transformers_model
from fxshard.runtime import generation, whole
from fxshard.runtime.engine import Engine
from fxshard.runtime.graphs import attach, graph_module
from fxshard.runtime.saving import MAX_SHARD_BYTES, write_pretrained
from fxshard.runtime.world import World, place_of

Folder = str | os.PathLike[str]


class Loaded(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _Norm(nn.LayerNorm):
    """Holds a LayerNorm's weights. Trainer leaves them out of weight decay by this class."""

    def __init__(self) -> None:
        nn.Module.__init__(self)

    def extra_repr(self) -> str:
        return ""


class ShardedModel(nn.Module):
    """Called like the original. Under torchrun every rank makes the same calls, and gets the same results."""

    def __init__(self, source: Source, engine: Engine, example_inputs: Any) -> None:
        nn.Module.__init__(self)
        self.source, self._engine, self._example_inputs = source, engine, example_inputs
        self.training = source.skeleton.training
        self.plan: Plan = engine.plan
        norms = {path for path, module in source.skeleton.named_modules() if isinstance(module, nn.LayerNorm)}
        for name, piece in engine.weights.pieces.items():
            attach(self, name, piece.parameter, lambda path: _Norm if path in norms else nn.Module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._engine.call(args, kwargs)

    def train_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """Forward and backward on the plan's schedule. Adds to `.grad`, and returns the batch's loss."""
        return self._engine.call(args, kwargs, step=True)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """As in transformers."""
        if "driver" not in vars(self):  # kept out of the module tree
            vars(self)["driver"] = generation.make_driver(self._engine)
        return generation.generate(self._engine, vars(self)["driver"], args, kwargs)

    @cached_property
    def graphs(self) -> dict[int, GraphModule]:
        """The graphs of this process's ranks, for the plan's mode."""
        engine, work = self._engine, self.plan.request.workload
        example = example_for(self.source, work, self._example_inputs, max(2, self.plan.dp))
        with in_mode(engine.skeleton, work.mode == "train"):
            call = call_for(example, work, engine.device.type)
            program = engine.compiled(call, work.mode == "train")[1]
        return {
            rank: graph_module(
                program, *place_of(self.plan, rank)[1:], engine.weights.local[rank],
                functools.partial(engine.constant, device=device),
            )
            for rank, device in engine.devices.items()
        }  # fmt: skip

    @property
    def device(self) -> torch.device:
        """Where results are returned. Inputs may be anywhere."""
        return self._engine.device

    def train(self, mode: bool = True) -> Self:
        if self._engine.mode is not mode:
            super().train(mode)
            self._engine.skeleton.train(mode)
            self._engine.mode = mode
        return self

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """Behind `to`, `cuda` and `half`. The ranks stay on their devices."""
        for dtype in {weight.dtype for weight in self.parameters()}:
            if fn(torch.empty(0, dtype=dtype)).dtype != dtype:
                raise FxshardError(
                    "A split model keeps the dtype that it was planned for. Pass dtype= to compile()."
                )
        return self

    def make_optimizer(
        self, cls: type[torch.optim.Optimizer], params: Iterable[Any] | None = None, **kwargs: Any
    ) -> Any:
        """The optimizer as budgeted, with ZeRO-1 where planned. `params` may give parameter groups."""
        from fxshard.runtime.optimizers import make_optimizer

        return make_optimizer(self._engine, cls, params, kwargs)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips by the whole model's norm, and returns it."""
        engine = self._engine
        if engine.world.rank is None:
            return nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)
        with engine.guarded():
            norm = engine.sums.norm(
                engine.weights.local[engine.world.rank], float(norm_type), engine.world.control
            )
        nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm.to(self.device))
        return norm.to(self.device)

    def full_state_dict(self) -> dict[str, Tensor]:
        """The original's keys and shapes, on the CPU, on every rank."""
        with self._engine.guarded():
            return whole.full_state_dict(self._engine)

    def full_gradients(self) -> dict[str, Tensor]:
        """Each of the original's parameters' gradient, on the CPU, on every rank; zeros where it has none."""
        with self._engine.guarded():
            return dict(whole.whole_tensors(self._engine, grads=True))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """In one process, as `full_state_dict`. Under torchrun, this rank's slices."""
        if self._engine.world.rank is not None:
            return super().state_dict(*args, **kwargs)
        found = kwargs.get("destination") if kwargs.get("destination") is not None else {}
        found.update({kwargs.get("prefix", "") + key: x for key, x in self.full_state_dict().items()})  # type: ignore[union-attr]
        return found

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Takes the original's keys and shapes."""
        return Loaded(*whole.load_whole(self._engine, state_dict, strict))

    def save_pretrained(
        self, save_directory: Folder, max_shard_size: int | str = MAX_SHARD_BYTES, **kwargs: Any
    ) -> None:
        """Write a checkpoint that plain `from_pretrained` opens. Under torchrun the first rank writes."""
        if kwargs.get("push_to_hub") or kwargs.get("variant"):
            raise FxshardError("save_pretrained() of a split model takes neither push_to_hub nor variant.")
        engine, problem = self._engine, None
        with engine.guarded():
            tensors = whole.whole_tensors(engine, everywhere=False)
            try:
                if not engine.world.rank:
                    write_pretrained(save_directory, engine.skeleton, tensors, max_shard_size)
            except FxshardError as error:
                problem = error
            deque(tensors if engine.world.rank is not None else (), 0)  # the other ranks send all theirs
            if message := engine.world.from_all(problem and str(problem))[0]:
                raise problem or FxshardError(message)

    def save_checkpoint(self, folder: Folder, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Weights, optimizer state and random state, for `load_checkpoint` under this plan or another."""
        from fxshard.runtime.checkpoint import save_checkpoint

        self._checkpoint(save_checkpoint, folder, optimizer)

    def load_checkpoint(self, folder: Folder, optimizer: torch.optim.Optimizer | None = None) -> None:
        from fxshard.runtime.checkpoint import load_checkpoint

        self._checkpoint(load_checkpoint, folder, optimizer)
        self._engine.buffers_changed()

    def _checkpoint(self, action: Any, folder: Folder, optimizer: Any) -> None:
        engine = self._engine
        pieces, buffers = list(engine.weights.pieces.values()), whole.stored_buffers(engine)
        with engine.guarded():
            action(folder, pieces, buffers, optimizer, self.plan.model.fingerprint, engine.world.control)


def _shared(name: str) -> property:
    """An attribute that lives on the model which is traced."""
    return property(
        lambda self: getattr(transformers_model(self.source.skeleton), name),
        lambda self, value: setattr(transformers_model(self.source.skeleton), name, value),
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
        except AttributeError:
            found = (
                getattr(transformers_model(vars(self)["source"].skeleton), name)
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

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise FxshardError("A split model can't be resized. Resize the original, and compile that.")


def sharded_model(
    source: Source, plan: Plan, world: World, devices: dict[int, torch.device], example: Any
) -> ShardedModel:
    engine = Engine(source, plan, world, devices)
    source = replace(source, read=None)  # which would keep the original's weights alive
    inner: Any = transformers_model(source.skeleton)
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
