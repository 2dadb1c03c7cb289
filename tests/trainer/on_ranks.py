"""What each of two ranks runs: on_ranks.py FOLDER NAME... The folder has the unsplit runs' results."""

import contextlib
import io
import re
import runpy
import sys
import types
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from torch import nn

import fxshard
from tests.launch import ROOT
from tests.models import assert_near, split
from tests.trainer import runs

TP, PP, ZERO = {"tp": 2}, {"pp": 2}, {"dp": 2, "zero": 1}
LAYOUTS = {
    "whole_course": PP,
    "resuming": TP,
    "on_the_schedule": PP,
    "own_head_and_loss": TP | {"offload": "full"},
    "sft_with_peft_config": PP,
    "sft_with_qlora": {"dp": 2, "zero": 3},
    "dpo_with_a_precomputed_reference": ZERO,
    "dpo_with_adapters": PP,
    "grpo": TP,
}


def float16_with_master_weights(folder):
    """Under ZeRO-1, with a first step that overflows. A resumed run ends with the same bits."""

    def train(checkpoint=None):
        model = split(runs.small(), mode="train", batch=4, dtype="float16", **ZERO)
        args = transformers.TrainingArguments(
            folder, per_device_train_batch_size=4, max_steps=4, save_steps=3, **runs.ADAM
        )
        trainer = fxshard.trainer_class(transformers.Trainer)(model, args, train_dataset=runs.rows())
        # accelerate scales no loss on the CPU, so it is given what fp16=True makes on a GPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-32)
        with mock.patch.object(trainer.accelerator, "unscale_gradients") as unscale:
            unscale.side_effect = lambda: trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)
            trainer.train(checkpoint)
        assert trainer.accelerator.scaler.get_scale() == 2.0**8
        assert len(trainer.optimizer.optimizer.optim.state) < len(list(model.parameters()))
        return runs.logged(trainer), torch.load(folder / "checkpoint-4/optimizer.pt")["state"]

    history, state = train()
    model = runs.small()
    assert len(state) == len(list(model.parameters()))
    assert all(each["master_weight"].dtype is torch.float32 and each["step"] == 3 for each in state.values())
    args = transformers.TrainingArguments(folder / "float32", per_device_train_batch_size=4, **runs.SGD)
    wide = fxshard.trainer_class(transformers.Trainer)(
        split(model, mode="train", batch=4, **ZERO), args, train_dataset=runs.rows()
    )
    wide.args.learning_rate = 0.0
    wide.train()
    assert_near(torch.tensor(history[1]["grad_norm"]), torch.tensor(runs.logged(wide)[1]["grad_norm"]), 0.01)
    torch.testing.assert_close(train(str(folder / "checkpoint-3"))[1], state, rtol=0, atol=0)


def refusals(folder):
    model, names_the_call = split(runs.small(), mode="train", **TP), r"fxshard\.trainer_class"
    args = transformers.TrainingArguments(folder, **runs.SGD)
    trainer = fxshard.trainer_class(transformers.Trainer)(model, args, train_dataset=runs.rows())
    with pytest.raises(fxshard.FxshardError, match="only the first rank's slices"):
        trainer.accelerator.save_state(folder)
    with pytest.raises(fxshard.FxshardError, match=r"train\(\); the other to save_model\(\)"):
        trainer.train() if dist.get_rank() else trainer.save_model()
    assert args.world_size == accelerate.PartialState().num_processes == 2  # outside the trainer's methods
    with pytest.raises(fxshard.FxshardError, match=names_the_call):
        transformers.Trainer(model, args, train_dataset=runs.rows()).train()
    with pytest.raises(fxshard.FxshardError, match=names_the_call):
        accelerate.Accelerator().prepare(nn.Sequential(model))
    with pytest.raises(fxshard.FxshardError, match=names_the_call):
        nn.parallel.DistributedDataParallel(model)
    with pytest.raises(fxshard.FxshardError, match="is not split"):
        fxshard.trainer_class(transformers.Trainer)(runs.small(), args)
    config = trl.GRPOConfig(
        folder, per_device_train_batch_size=3, num_generations=2, use_cpu=True, bf16=False
    )
    with pytest.raises(fxshard.FxshardError, match="multiple of the 2 generations"):
        fxshard.trainer_class(trl.GRPOTrainer)(model, args=config)

    # A stand-in for Lightning, which is imported after compile().
    strategy = type("Strategy", (), {"connect": lambda self, model: None})
    with mock.patch.dict(
        sys.modules, {"lightning.pytorch.strategies": types.SimpleNamespace(Strategy=strategy)}
    ):
        module = type("LightningModule", (nn.Module,), {"__module__": "lightning.pytorch.core.module"})()
        module.inner = model
    strategy().connect(nn.Linear(1, 1))
    with pytest.raises(fxshard.FxshardError, match=names_the_call):
        strategy().connect(module)


def the_example(folder):
    flags = ["--model", "distilbert/distilgpt2", "--steps", "2", "--output", str(folder)]
    with (
        mock.patch.object(sys, "argv", ["trl_lora.py", *flags]),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        runpy.run_path(str(ROOT / "examples/trl_lora.py"), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", out.getvalue())]
    if dist.get_rank() == 0:
        before, after, reopened = losses
        assert after < before and after == pytest.approx(reopened, abs=1e-3)
    else:
        assert not losses


CHECKS = [float16_with_master_weights.__name__, refusals.__name__, the_example.__name__]

if __name__ == "__main__":
    root, names = Path(sys.argv[1]), sys.argv[2:]
    for name in names:
        if name in LAYOUTS:
            got = getattr(runs, name)(runs.Setup(root / "ranks" / name, LAYOUTS[name], root / name))
            runs.assert_same_results(got, torch.load(root / f"{name}.pt", weights_only=False))
        else:
            globals()[name](root / "ranks" / name)
        (root / f"{name}.passed-on-{dist.get_rank()}").touch()
    dist.destroy_process_group()
