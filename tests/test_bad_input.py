"""Whatever a user passes by mistake gets an FxshardError, and exit status 2 on the command line."""

import functools
import json

import pytest
import torch
from torch import nn

import fxshard
from fxshard.cli import main
from fxshard.emit import emit
from tests.small_modules import Small, assert_same_calls, compiled, rows
from tests.tiny_configs import config

NO_PATHS = [None, 5, b"bytes", "x" * 300, "a\0b"]


@pytest.fixture(scope="module")
def sharded():
    return compiled(Small())


@pytest.mark.parametrize("path", NO_PATHS, ids=lambda path: repr(path)[:9])
def test_what_is_no_path(sharded, path):
    emits = functools.partial(emit, Small(), None, gpus=1, example_inputs=(rows(),))
    methods = [sharded.save_pretrained, sharded.save_checkpoint, sharded.load_checkpoint, sharded.plan.save]
    for takes_a_path in (*methods, fxshard.Plan.load, emits):
        with pytest.raises(fxshard.FxshardError):
            takes_a_path(path)


def with_sparse_buffer():
    model = Small()
    model.table = model.table.to_sparse()
    return model


MISTAKES = {
    "devices": lambda _: fxshard.compile(Small(), example_inputs=(rows(),), devices=2.0),
    "no devices": lambda _: fxshard.compile(Small(), example_inputs=(rows(),), devices=[]),
    "a sparse example": lambda _: compiled(Small(), rows().to_sparse()),
    "a sparse buffer": lambda _: compiled(with_sparse_buffer()),
    "a sparse input": lambda sharded: sharded(rows().to_sparse()),
    "nothing to compute": lambda _: compiled(nn.Identity()),
    "arrays as a state": lambda sharded: sharded.load_state_dict({"table": [1.0] * 4}, strict=False),
    "a path as a state": lambda sharded: sharded.load_state_dict("weights.pt"),
    "an optimizer's name": lambda sharded: sharded.make_optimizer("adamw"),
    "an optimizer's setting": lambda sharded: sharded.make_optimizer(torch.optim.SGD, rate=0.1),
    "no optimizer": lambda sharded: sharded.save_checkpoint("unused", torch.optim.SGD),
    "a norm": lambda sharded: sharded.clip_grad_norm_(None),
    "a step under inference_mode": lambda sharded: torch.inference_mode()(sharded.train_step)(rows()),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_and_does_no_harm(sharded, name):
    with pytest.raises(fxshard.FxshardError):
        MISTAKES[name](sharded)
    sharded.zero_grad()
    assert_same_calls(Small(), sharded=sharded)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module():
    with pytest.raises(fxshard.FxshardError, match="TorchScript"):
        compiled(nn.Sequential(torch.jit.script(nn.Linear(4, 4))))


def test_make_optimizer_takes_a_partial(sharded):
    assert sharded.make_optimizer(functools.partial(torch.optim.SGD, lr=0.25)).defaults["lr"] == 0.25


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({"architectures": 5}, ["plan"]),
        ({"auto_map": "x"}, ["plan"]),
        ({}, ["plan", "-o", "x" * 300]),
        ({}, ["plan", "--html", "x" * 300]),
        ({}, ["emit", "-o", "x" * 300]),
        ({}, ["verify", "--plan", "x" * 300]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_command_line_exits_with_2(tmp_path, capsys, changes, flags):
    (tmp_path / "config.json").write_text(json.dumps(config("gpt2").to_dict() | changes))
    with pytest.raises(SystemExit) as end:
        main([*flags, str(tmp_path), "--gpus", "1"])
    assert end.value.code == 2 and "Traceback" not in capsys.readouterr().err
