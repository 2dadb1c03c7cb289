"""What a trainer does otherwise for a split model. With an ordinary model in one process it does nothing."""

import warnings
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from fxshard.core.errors import FxshardError, FxshardWarning
from fxshard.runtime.params.optimizers import make_optimizer
from fxshard.runtime.torchrun import environment
from fxshard.runtime.torchrun.watchdog import make_current
from fxshard.trainer.accelerator import SplitAccelerator
from fxshard.trainer.agreement import AgreeingHandler, take_first_ranks_random_state, wait_for_all
from fxshard.trainer.planned_step import StandIn, model_with_the_loss
from fxshard.trainer.trainer_private import CheckpointingTrainer, set_device
from fxshard.trainer.weights import engines_in
from fxshard.trainer.world_of_one import world_of_one

UNSCOPED = "fxshard_unscoped"  # on a method that runs in a world of one: the method that it calls

_PLANNED = "The plan says how the model is split"
_REFUSED = {
    "deepspeed_plugin": _PLANNED,
    "fsdp": _PLANNED,
    "parallelism_config": _PLANNED,
    "torch_compile": "Pass torch_compile=True to fxshard.compile() instead",
    "use_liger_kernel": "The split model runs torch's own kernels",
    "use_vllm": "vLLM would be sent slices in place of weights",
}
_REFUSED_UNDER_TORCHRUN = {
    "save_on_each_node": "Only the first rank has whole weights to write",
    "enable_jit_checkpoint": "Each rank would begin to save at a step of its own",
}
_UPDATES_IN_BACKWARD = ("lomo", "adalomo")


class SplitTrainer(CheckpointingTrainer):
    """Stands just above `Trainer` in the bases of what `trainer_class` returns."""

    split_device: torch.device | None = None  # where the split model returns its results

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.split_world.rank is not None:
            self.callback_handler.__class__ = AgreeingHandler
            vars(self.callback_handler)["world"] = self.split_world

    def create_accelerator_and_postprocess(self) -> None:
        if self.model is not None:
            self._take_up(self.model)
        with world_of_one(self.split_device):
            super().create_accelerator_and_postprocess()
        if self.split_device is not None:
            self.accelerator.__class__ = SplitAccelerator

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = super().call_model_init(*args, **kwargs)
        self._take_up(model)
        if self.split_device is not None:
            with world_of_one(self.split_device):
                self.accelerator.__class__ = SplitAccelerator
        return model

    def _take_up(self, model: nn.Module) -> None:
        """Check the settings, and point them at the split model's device."""
        engines, args = engines_in(model), self.args
        if not engines:
            if environment.rank_and_size()[1] > 1:
                raise FxshardError(
                    f"This {type(model).__name__} is not split. Under torchrun, give trainer_class() the "
                    "model that fxshard.compile() returns."
                )
            return
        backend = engines[0].backend
        for name, reason in (_REFUSED | (_REFUSED_UNDER_TORCHRUN if backend.is_distributed else {})).items():
            if getattr(args, name, None):
                raise FxshardError(f"A split model can't be trained with {name}. {reason}.")
        self.split_world, self.split_device = backend.world, backend.device
        args.distributed_state = PartialState(cpu=args.use_cpu)  # a copy of the settings has a stale one
        set_device(args, backend.device)
        make_current(backend.device)  # the settings may have made the first GPU current

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        """Make the trainer's optimizer, with master weights and ZeRO-1 where they are planned."""
        model: Any = self.model
        is_given, engines = self.optimizer is not None, engines_in(model)
        optimizer = super().create_optimizer(*args, **kwargs)
        planned = [
            x for x in engines if x.plan.has_master_weights or (x.plan.zero == 1 and x.backend.is_distributed)
        ]
        if is_given or not planned:
            return optimizer
        cls, settings = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, model)
        if type(optimizer) is not cls or len(engines) > 1 or {"model", "optimizer_dict"} & settings.keys():
            message = f"This {type(optimizer).__name__} goes without the plan's master weights and ZeRO-1."
            warnings.warn(message, FxshardWarning, stacklevel=2)
            return optimizer
        settings = {key: value for key, value in settings.items() if key != "params"}
        self.optimizer = make_optimizer(planned[0], cls, optimizer.param_groups, settings)
        return self.optimizer

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        wait_for_all(self.split_world, "the trainer's train()")
        take_first_ranks_random_state(self.split_world, self.args.device)
        return super().train(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        """Run the plan's schedule if the loss is the model's own, and otherwise the ordinary loop."""
        split = model_with_the_loss(model, inputs) if self._leaves_the_loss_to_the_model() else None
        if split is None:
            return super().training_step(model, inputs, *args, **kwargs)
        stand_in = StandIn(self.args.device)
        logged_share = super().training_step(stand_in, inputs, *args, **kwargs)
        model.train()
        with self.compute_loss_context_manager(), self.accelerator.autocast():
            return stand_in.replay_on(split) * logged_share

    def _leaves_the_loss_to_the_model(self) -> bool:
        compute_loss = getattr(self.compute_loss, UNSCOPED, getattr(self.compute_loss, "__func__", None))
        return (
            compute_loss is Trainer.compute_loss
            and self.label_smoother is None
            and self.compute_loss_func is None
            and self.args.optim not in _UPDATES_IN_BACKWARD
        )

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Return the first rank's metrics, by which all choose the best model and stop early."""
        wait_for_all(self.split_world, "the trainer's evaluate() or predict()")
        take_first_ranks_random_state(self.split_world, self.args.device)
        output = super().evaluation_loop(*args, **kwargs)
        return output._replace(metrics=self.split_world.from_first_rank(output.metrics))
