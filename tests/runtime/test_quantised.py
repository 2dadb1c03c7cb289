"""Split models with quantised weights, against the unsplit model with the same rounded weights."""

import dataclasses

import peft
import pytest
import torch

import fxshard
from tests.models import assert_near, assert_same_gradients, assert_same_outputs, batch, build, split
from tests.quantised import as_int8, as_nf4, rounded, to_fp8, to_mxfp4
from tests.tiny_configs import tiny


@pytest.mark.parametrize(
    ("kind", "quantize", "rounding", "layout"),
    [("gpt2", "nf4", as_nf4, {"tp": 5}), ("mixtral", "int8", as_int8, {"tp": 2, "dp": 2, "zero": 3})],
)
def test_the_numbers_do_not_depend_on_the_layout(kind, quantize, rounding, layout):
    model = build(kind, num_hidden_layers=1)
    sharded = split(model, gpus=layout["tp"] * layout.get("dp", 1), quantize=quantize, **layout)
    assert_same_outputs(sharded, rounded(model, rounding), batch(kind))


def test_qlora_by_name_trains_resumes_and_saves_an_adapter(tmp_path):
    model, inputs = build("llama", num_hidden_layers=1), batch("llama", labels=True)
    model.save_pretrained(tmp_path / "base")

    def start(**layout):
        sharded = split(tmp_path / "base", mode="train", quantize="nf4", lora=4, **layout).train()
        return sharded, sharded.make_optimizer(torch.optim.AdamW, lr=0.01)

    def losses(sharded, optimizer):
        found = []
        for _ in range(2):
            found.append(sharded.train_step(**inputs))
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(found)

    (first, first_optimizer), (resumed, optimizer) = start(gpus=3, tp=3), start(gpus=2, dp=2, zero=3)
    before = losses(first, first_optimizer)
    first.save_checkpoint(tmp_path / "checkpoint", first_optimizer)
    resumed.load_checkpoint(tmp_path / "checkpoint", optimizer)
    after = losses(resumed, optimizer)
    assert_near(after, losses(first, first_optimizer))
    assert after[-1] < 0.9 * before[0]
    resumed.save_pretrained(tmp_path / "adapter")
    reopened = peft.PeftModel.from_pretrained(rounded(model), tmp_path / "adapter", is_trainable=True)
    assert_same_gradients(resumed, reopened, inputs)


def test_an_mxfp4_checkpoint_is_split_as_it_is_stored(tmp_path):
    tiny("gpt_oss", "causal-lm", vocab_size=101).save_pretrained(tmp_path)
    model, sharded = to_mxfp4(tmp_path), split(tmp_path, gpus=3, tp=3)
    assert_same_outputs(sharded, model, batch("llama"))
    assert sum(x.dtype == torch.uint8 for x in sharded.parameters()) == 2 * 3


def test_a_saved_plan_takes_the_encodings_of_the_checkpoint(tmp_path):
    build("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    for_floats = fxshard.plan(tmp_path, gpus=3, tp=3, seq=16)
    model = to_fp8(tmp_path)
    plan = fxshard.plan(tmp_path, gpus=3, tp=3, seq=16)
    with pytest.raises(fxshard.FxshardError, match="quantised otherwise"):
        split(tmp_path, for_floats)
    name = "model.layers.0.mlp.up_proj.weight"
    placement = plan.weights[name]
    unaware = dataclasses.replace(placement, keeping=for_floats.weights[name].keeping)
    sharded = split(tmp_path, dataclasses.replace(plan, weights=plan.weights | {name: unaware}))
    assert sharded.plan.weights[name] == placement
    held = sum(x.nbytes for x in (*sharded.graphs[0].parameters(), *model.buffers()))
    assert held == plan.ranks[0].memory.weights < for_floats.ranks[0].memory.weights
    assert_same_outputs(sharded, model, batch("llama"))


def test_full_training_of_an_fp8_checkpoint_decodes_it_and_says_so(tmp_path):
    build("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    model, sharded = to_fp8(tmp_path), split(tmp_path, gpus=2, tp=2, mode="train")
    assert "dequantised" in [finding.kind for finding in sharded.plan.findings]
    assert_same_gradients(sharded, model, batch("llama", labels=True))
