"""What release 0.1.0 (commit 0776f0c) wrote still opens and runs, and its requests keep their layouts.

That release made everything under data/release-0.1. Nothing there is ever written again.
"""

import hashlib
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import fxshard
from tests.launch import ROOT, torchrun
from tests.models import assert_near, split

RELEASE = ROOT / "tests/data/release-0.1"
LAYOUTS = json.loads((RELEASE / "layouts.json").read_text())


def layout_of(plan):
    placements = [(name, p.stages, p.dim, p.ranges) for name, p in plan.weights.items()]
    return {
        **{name: getattr(plan, name) for name in ("tp", "pp", "dp", "microbatches", "zero")},
        "recomputed": list(plan.recomputed),
        "stages_begin_at": [stage.modules[0] for stage in plan.stages],
        "placements": hashlib.sha256(json.dumps(placements).encode()).hexdigest()[:16],
    }


def planned(request):
    config = transformers.AutoConfig.for_model(**LAYOUTS["models"][request["model"]])
    return fxshard.plan(config, **request["options"])


def describe(request):
    return " ".join([request["model"], *(f"{name}={value}" for name, value in request["options"].items())])


@pytest.mark.parametrize("frozen", LAYOUTS["requests"], ids=describe)
def test_a_request_keeps_its_layout(frozen):
    assert layout_of(planned(frozen)) == frozen["layout"]


@pytest.mark.parametrize("name", ["emitted-infer", "emitted-train"])
def test_an_emitted_folder_gives_the_unsplit_results(name, tmp_path):
    folder = RELEASE / name
    ranks = fxshard.Plan.load(folder / "plan.json").gpus
    inputs = RELEASE / f"{name}-inputs.safetensors"
    torchrun(ranks, folder / "run.py", inputs, tmp_path / "out")
    (got,) = load_file(tmp_path / "out").values()
    want = transformers.AutoModelForCausalLM.from_pretrained(RELEASE / "model")(**load_file(inputs))
    assert_near(got, want.logits if name == "emitted-infer" else want.loss)


@pytest.mark.parametrize("layout", [{"tp": 3}, {"pp": 2, "dp": 2}], ids=str)
def test_a_checkpoint_resumes(layout):
    """It holds the model after one AdamW step on tp=2, pp=2."""
    model = transformers.AutoModelForCausalLM.from_pretrained(RELEASE / "model").train()
    inputs, settings = load_file(RELEASE / "emitted-train-inputs.safetensors"), {"lr": 1e-2, "eps": 1e-4}
    sharded = split(model, mode="train", **layout)
    resumed = sharded.make_optimizer(torch.optim.AdamW)
    sharded.load_checkpoint(RELEASE / "checkpoint", resumed)
    sharded.train_step(**inputs)
    resumed.step()
    unbroken = torch.optim.AdamW(model.parameters(), **settings)
    for _ in range(2):
        model(**inputs).loss.backward()
        unbroken.step()
        unbroken.zero_grad()
    torch.testing.assert_close(sharded.full_state_dict(), dict(model.state_dict()), atol=1e-4, rtol=0)
