"""Weights that are divided, offloaded or encoded: reading, writing, saving and resuming them."""

import json

import peft
import pytest
import torch
import transformers
from torch.distributed.checkpoint import FileSystemReader
from torch.testing import assert_close

from fxshard import FxshardError
from fxshard.runtime.params.master_weights import MASTER
from fxshard.runtime.params.store import write_ranges
from tests.models import assert_near, assert_same_outputs, batch, build, split
from tests.quantised import rounded

ZERO_3 = {"tp": 1, "pp": 1, "dp": 3, "zero": 3}
LAYOUTS = [
    {"tp": 3, "pp": 1, "dp": 2, "zero": 3},
    {"tp": 1, "pp": 2, "dp": 1, "offload": "full"},
    {"tp": 1, "pp": 1, "dp": 2, "zero": 2},
    {"gpus": 1},
]
QLORA = {"quantize": "nf4", "lora": 4}
QUERY = "model.layers.0.self_attn.q_proj"


def small():
    return build("llama", num_hidden_layers=1)


def to_train(model, **options):
    return split(model, mode="train", microbatches=1, **options).train()


def with_optimizer(sharded):
    return sharded, sharded.make_optimizer(torch.optim.AdamW, lr=0.01, eps=1e-3)


def step(sharded, optimizer):
    sharded.train_step(**batch("llama", labels=True))
    optimizer.step()
    optimizer.zero_grad()


def assert_resumes(folder, models, **tolerances):
    """Each model takes one step from the checkpoint of the one before, which goes on beside it."""
    previous = with_optimizer(next(models))
    step(*previous)
    for following in map(with_optimizer, models):
        previous[0].save_checkpoint(folder, previous[1])
        following[0].load_checkpoint(folder, following[1])
        assert_close(following[0].full_state_dict(), previous[0].full_state_dict(), rtol=0, atol=0)
        step(*previous)
        step(*following)
        tolerances = tolerances or {"rtol": 0, "atol": 1e-4}
        assert_close(following[0].full_state_dict(), previous[0].full_state_dict(), **tolerances)
        previous = following


def test_a_checkpoint_resumes_under_any_keeping(tmp_path):
    assert_resumes(tmp_path, (to_train(small(), **layout) for layout in [*LAYOUTS, ZERO_3]))
    assert json.loads((tmp_path / "checkpoint.json").read_text())["format"] == 2


def test_master_weights_resume_under_another_keeping(tmp_path):
    def masters(sharded, optimizer):
        wholes = {name: torch.zeros(x.shape) for name, x in sharded.plan.weights.items()}
        for each in sharded._tensors().slices():
            write_ranges(wholes[each.name], each.dim, each.ranges, optimizer.state[each.parameter][MASTER])
        return wholes

    first, second = (
        with_optimizer(to_train(small(), dtype="bfloat16", master_weights=True, **layout))
        for layout in (ZERO_3, LAYOUTS[1])
    )
    step(*first)
    first[0].save_checkpoint(tmp_path, first[1])
    second[0].load_checkpoint(tmp_path, second[1])
    assert_close(masters(*second), masters(*first), rtol=0, atol=0)


def test_a_qlora_checkpoint_has_no_encoded_weights_and_knows_its_base(tmp_path):
    assert_resumes(tmp_path, (to_train(small(), **QLORA, **layout) for layout in LAYOUTS[:2]))
    manifest = json.loads((tmp_path / "checkpoint.json").read_text())
    stored = FileSystemReader(tmp_path / manifest["state"]).read_metadata().state_dict_metadata
    assert manifest["format"] == 4 and len(manifest["encoded"]) == 7
    assert not any("base_layer" in key for key in stored) and any("lora_B" in key for key in stored)
    other = small()
    other.model.layers[0].mlp.up_proj.weight.data[3, 5] += 1
    for model, options, message in [
        (other, QLORA, "another base model.*up_proj"),
        (small(), QLORA | {"quantize": "int8"}, "q_proj.* in nf4.* has it in int8"),
        (small(), {"lora": 4}, "in nf4.* has it not quantised"),
    ]:
        sharded = to_train(model, gpus=1, **options)
        before = sharded.full_state_dict()
        with pytest.raises(FxshardError, match=message):
            sharded.load_checkpoint(tmp_path)
        assert_close(sharded.full_state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS[1:3], ids=str)
def test_weights_read_and_write_whole(layout, tmp_path):
    model = small()
    sharded = to_train(model, **layout).eval()
    assert_same_outputs(sharded, model, batch("llama"))
    sharded.load_state_dict({key: x * 0.9 for key, x in model.state_dict().items()})
    model.load_state_dict({key: x * 0.9 for key, x in model.state_dict().items()})
    for each in (sharded, model):
        each.model.norm.weight.data[5:40] += 1
        each.lm_head.weight.square().sum().backward()
    assert_same_outputs(sharded, model, batch("llama"))
    assert_near(sharded.full_gradients()["lm_head.weight"], model.lm_head.weight.grad)
    sharded.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_encoded_weights_read_decoded_and_refuse_other_values(tmp_path):
    model, want = small(), rounded(small())
    sharded = to_train(model, quantize="nf4", **LAYOUTS[0]).eval()
    weight = sharded.get_submodule(QUERY).weight
    for write in (
        lambda: weight.data[0].zero_(),
        lambda: setattr(weight, "data", torch.zeros(weight.shape)),
        lambda: weight.requires_grad_(),
        lambda: sharded.load_state_dict({key: x + 1 for key, x in model.state_dict().items()}),
    ):
        with pytest.raises(FxshardError, match=rf"{QUERY}\.weight is quantised"):
            write()
    sharded.load_state_dict(sharded.state_dict())
    assert_close(weight.clone(), want.get_submodule(QUERY).weight, rtol=0, atol=0)
    assert not sharded.full_gradients()[f"{QUERY}.weight"].any()
    sharded.save_pretrained(tmp_path)
    reopened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not hasattr(reopened.config, "quantization_config")
    assert_close(reopened.state_dict(), want.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_peft_after_compile(quantize, tmp_path):
    model = rounded(small()) if quantize else small()
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    sharded = peft.get_peft_model(to_train(small(), quantize=quantize, loop="backward", **ZERO_3), config)
    optimizer = torch.optim.SGD([x for x in sharded.parameters() if x.requires_grad], lr=0.3)
    sharded(**batch("llama", labels=True)).loss.backward()
    optimizer.step()
    sharded.eval().save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(model, tmp_path)
    if quantize:
        with pytest.raises(FxshardError, match="merge it with plain PEFT"):
            sharded.merge_and_unload()
    else:
        sharded = sharded.merge_and_unload()
    assert_same_outputs(sharded, model, batch("llama"))


def test_a_second_adapter_is_divided_like_the_first():
    sharded = to_train(small(), lora=4, **ZERO_3)
    sharded.add_adapter("second", peft.LoraConfig(r=4, target_modules="all-linear"))
    for name, parameter in list(sharded.named_parameters()):
        if ".default." in name:
            sharded.get_parameter(name.replace(".default.", ".second.")).data.copy_(parameter)
    first, second = (peft.get_peft_model_state_dict(sharded, adapter_name=x) for x in ("default", "second"))
    assert_close(second, first, rtol=0, atol=0)


def test_a_graph_has_what_its_rank_owns():
    model = small()
    graphs = to_train(model, **ZERO_3).graphs.values()
    elements = [sum(x.numel() for x in graph.parameters()) for graph in graphs]
    assert sum(elements) == model.num_parameters() and max(elements) < 0.35 * sum(elements)
