"""The commands, the README and the examples, with nothing replaced."""

import json
import re
import shlex

import pytest
import torch
from safetensors.torch import load_file, save_file

import fxshard
from fxshard.cli import main
from fxshard.core import collectives
from fxshard.emit import emit
from fxshard.runtime.backends import joint_collectives, peer_copies
from tests.launch import ROOT, finish, start, start_ranks, torchrun
from tests.models import assert_near, batch, build


@pytest.fixture
def run(capsys):
    def run(*args):
        with pytest.raises(SystemExit) as end:
            main(list(map(str, args)))
        return end.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("my model")
    build("gpt2").save_pretrained(path)
    return path


@pytest.mark.parametrize("mode", ["infer", "train", "generate"])
def test_verify_passes_and_can_fail(run, folder, monkeypatch, mode):
    args = "verify", folder, "--gpus", 4, "--tp", 2, "--pp", 2, "--mode", mode, "--seq", 8, "--new-tokens", 8
    status, output = run(*args)
    assert status == 0 and "MATCHES" in output

    def wrong_total(parts):
        return parts[0] + 0.5 * parts[1]

    monkeypatch.setattr(peer_copies, "_sum_in_order", wrong_total)
    status, output = run(*args)
    assert status == 1 and "MISMATCH" in output


def test_verify_sees_in_one_process_that_a_backward_all_reduce_is_missing(run, folder, monkeypatch):
    monkeypatch.setitem(joint_collectives.JOINT, collectives.copy_to_tensor_group, tuple)
    status, output = run("verify", folder, "--gpus", 2, "--tp", 2, "--mode", "train", "--seq", 8)
    assert status == 1 and output.count("MISMATCH") == 1


def test_a_saved_plan_is_used_and_another_models_is_refused(run, folder, tmp_path):
    saved = tmp_path / "plan.json"
    assert run("plan", folder, "--gpus", 3, "--pp", 3, "-o", saved)[0] == 0
    assert run("verify", folder, "--plan", saved)[0] == 0
    assert fxshard.compile(folder, saved, devices=["cpu"] * 3).plan == fxshard.Plan.load(saved)
    build("gpt2", n_layer=1).save_pretrained(tmp_path / "other")
    for command in (["verify"], ["emit", "-o", tmp_path / "code"]):
        status, output = run(*command, tmp_path / "other", "--plan", saved)
        assert status == 2 and "another model" in output
    assert run("verify", folder, "--plan", saved, "--gpus", 4)[0] == 2


def test_options_beside_a_plan_need_only_agree_with_it(folder, tmp_path):
    options = {
        "gpus": 2,
        "gpu": "T4",
        "memory": "8GiB",
        "objective": "time",
        "recompute": "none",
        "slack": 0.2,
    }
    fxshard.plan(folder, **options).save(tmp_path / "plan.json")
    assert emit(folder, tmp_path / "plan.json", tmp_path / "code", **options)
    for name, other in [("gpu", "a100-80gb"), ("memory", "2GiB"), ("objective", "comm"), ("slack", 0.1)]:
        with pytest.raises(fxshard.FxshardError, match=f"already settles {name}"):
            fxshard.compile(folder, tmp_path / "plan.json", **{name: other})


def test_what_a_plan_has_turned_on_cannot_be_turned_off_beside_it(folder):
    on = {"quantize": "int8", "offload": "full", "autocast": "bfloat16", "host_memory": "1GiB"}
    plan, plain = fxshard.plan(folder, gpus=1, **on), fxshard.plan(folder, gpus=1)
    assert fxshard.api.request_of(plan, on) == plan.request
    for name in ("quantize", "offload", "autocast"):
        assert fxshard.api.request_of(plain, {name: "none"}) == plain.request
        assert fxshard.api.request_of(plan, {name: None}) == plan.request
        with pytest.raises(fxshard.FxshardError, match=f"already settles {name}"):
            fxshard.api.request_of(plan, {name: "none"})


def test_a_plan_cannot_allow_remote_code(folder):
    plan = fxshard.plan(folder, gpus=1, trust_remote_code=True)
    assert not fxshard.api.request_of(plan, {}).trust_remote_code


def test_a_stored_plan_of_the_first_format_still_runs():
    plan = fxshard.Plan.load(ROOT / "tests/data/plan-format-1-llama.json")
    model = build("llama")
    assert_near(
        fxshard.compile(model, plan, devices=["cpu"] * 8)(**batch("llama")).logits,
        model(**batch("llama")).logits,
    )


def test_an_emitted_folder_runs_under_torchrun(run, folder, tmp_path):
    code, inputs = tmp_path / "code", batch("gpt2", 3, 11)
    assert run("emit", folder, "--gpus", 4, "--tp", "2,1,1", "--weights", "-o", code)[0] == 0
    text = (code / "rank_0.py").read_text()
    assert "# transformer.wte\n" in text and "collectives.all_reduce(" in text and "reshards_out" in text
    save_file({name: x.contiguous() for name, x in inputs.items()}, tmp_path / "in")
    torchrun(4, code / "run.py", tmp_path / "in", tmp_path / "out")
    assert_near(load_file(tmp_path / "out")["logits"], build("gpt2")(**inputs).logits)
    checks = {}
    exec((code / "checks.py").read_text(), checks)
    with pytest.raises(fxshard.FxshardError, match="differently"):
        checks["sizes_of"](load_file(code / "constants.safetensors"), *batch("gpt2", 3, 1).values())


def test_names_stay_text_in_emitted_code(tmp_path):
    name = "x'\"]\nraise SystemExit#"
    model = torch.nn.Sequential()
    model.add_module(name, torch.nn.Linear(2, 2))
    emit(model, None, tmp_path, weights=True, gpus=1, example_inputs=(torch.ones(3, 2),))
    rank = {}
    exec((tmp_path / "rank_0.py").read_text(), rank)
    assert_near(
        rank["forward"](load_file(tmp_path / "rank_0.safetensors"), torch.ones(3, 2))[0],
        model(torch.ones(3, 2)),
    )


def test_emit_overwrites_only_its_own_files(run, folder, tmp_path):
    (tmp_path / "run.py").write_text("mine")
    assert run("emit", folder, "--gpus", 2, "-o", tmp_path)[0] == 2
    assert (tmp_path / "run.py").read_text() == "mine"
    for flags in (
        ["--gpus", 3, "--pp", 3, "--weights"],
        ["--gpus", 2, "--tp", 2, "--mode", "train", "--recompute", "full"],
    ):
        assert run("emit", folder, *flags, "-o", tmp_path / "code")[0] == 0
    assert sorted(path.name for path in (tmp_path / "code").glob("rank_*")) == ["rank_0.py", "rank_1.py"]
    compile((tmp_path / "code/rank_1.py").read_text(), "rank_1.py", "exec")


def test_too_few_gpus(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(fxshard.FxshardError, match="for 4 GPUs, but this machine has 2"):
        fxshard.compile(folder, gpus=4, gpu="t4")


def test_a_quantised_checkpoint_is_refused_by_name(run, folder, tmp_path):
    config = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "gptq"}
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, output = run("plan", tmp_path, "--gpus", 2)
    assert status == 2 and "gptq" in output


def test_the_readme(run, monkeypatch, tmp_path):
    text = (ROOT / "README.md").read_text()
    monkeypatch.chdir(ROOT)
    commands = re.findall(r"^fxshard ((?:plan|verify) .*)$", text, re.M)
    assert len(commands) >= 2
    for command in commands:
        assert run(*shlex.split(command, comments=True))[0] == 0
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", text, re.S)
    exec(code, {})
    assert list(tmp_path.glob("*/model.safetensors"))


def test_the_fine_tuning_example(tmp_path):
    output = finish(start_ranks(2, ROOT / "examples/finetune_t5.py", "--steps", 3, "--output", tmp_path))
    losses = [float(each) for each in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 3 and losses[-1] < losses[0] and (tmp_path / "config.json").exists()


def test_the_trainer_example(tmp_path):
    assert "eval_loss" in finish(
        start(ROOT / "examples/trainer_roberta.py", "--gpus", 2, "--steps", 1, "--output", tmp_path)
    )
    assert (tmp_path / "config.json").exists()


def test_the_generation_example():
    assert "Das Haus ist klein." in finish(start(ROOT / "examples/generate.py", "--gpus", 3))
