"""PEFT's adapters, added before or after compile."""

import peft
import pytest
import torch
from torch.testing import assert_close

import fxshard
from tests.models import assert_near, assert_same_outputs, batch, build, split

LAYOUT = {"tp": 2, "pp": 2, "dp": 2, "mode": "train", "loop": "backward"}
TARGETS = ["q_proj", "down_proj"]


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": TARGETS, "init_lora_weights": False} | options)


CONFIGS = {
    "all linear, dora": lambda: lora(target_modules="all-linear", use_dora=True),
    "embedding, saved head": lambda: lora(target_modules=["embed_tokens"], modules_to_save=["lm_head"]),
    "trainable tokens": lambda: lora(trainable_token_indices=[5, 9, 70]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def adapted(config, when):
    """Return the split model and the plain one, with the same adapter."""
    model, original = build("llama", num_hidden_layers=1), build("llama", num_hidden_layers=1)
    torch.manual_seed(1)
    model = peft.get_peft_model(model, config())
    sharded = split(model, **LAYOUT) if when == "before" else split(original, **LAYOUT)
    if when == "after":
        torch.manual_seed(1)
        sharded = peft.get_peft_model(sharded, config())
    return sharded, model


def take_a_step(*models):
    for each in models:
        optimizer = torch.optim.SGD(each.parameters(), lr=0.3)
        each.train()(**batch("llama", labels=True)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("name", CONFIGS)
def test_an_adapter_added_after_compile_trains(name):
    sharded, model = adapted(CONFIGS[name], "after")
    with torch.no_grad():
        before = model(**batch("llama")).logits
    take_a_step(sharded, model)
    assert_same_outputs(sharded, model, batch("llama"))
    assert (model(**batch("llama")).logits - before).abs().max() > 0.01
    assert_close(*(peft.get_peft_model_state_dict(each) for each in (sharded, model)), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("when", ["before", "after"])
def test_adapters_are_added_switched_mixed_and_merged(when):
    pair = sharded, model = adapted(lora, when)
    inputs = batch("llama")
    assert isinstance(sharded, peft.PeftModel)
    for each in pair:
        each.add_adapter("second", lora())
        for name, weight in each.named_parameters():
            if ".default." in name:
                each.get_parameter(name.replace(".default.", ".second.")).data.copy_(weight.data * 2)
        each.set_adapter("second")
    take_a_step(*pair)
    assert_same_outputs(sharded.eval(), model.eval(), inputs)
    assert_same_outputs(*pair, inputs | {"adapter_names": ["second", "__base__", "default", "second"]})
    with sharded.disable_adapter(), model.disable_adapter():
        assert_same_outputs(*pair, inputs)
    statuses = [peft.get_model_status(each) for each in pair]
    assert len({(x.num_adapter_layers, x.trainable_params, *x.active_adapters) for x in statuses}) == 1

    want = model(**inputs).logits
    sharded.delete_adapter("default")
    merged = sharded.merge_and_unload()
    assert_near(merged(**inputs).logits, want)
    assert merged.state_dict().keys() == build("llama", num_hidden_layers=1).state_dict().keys()
    prompt = inputs | {"max_new_tokens": 3}
    assert torch.equal(merged.generate(**prompt), model.generate(**prompt))


def test_an_optimizer_that_missed_the_slicing_says_so():
    sharded = split(adapted(lora, "before")[1], tp=2)
    layer = sharded.get_submodule("base_model.model.model.layers.0.self_attn.q_proj")
    layer.lora_B["late"] = torch.nn.Linear(4, 64, bias=False)
    optimizer = torch.optim.SGD(layer.lora_B["late"].parameters())
    sharded(**batch("llama"))
    with pytest.raises(fxshard.FxshardError, match="before it was sliced"):
        optimizer.step()


def test_an_adapter_added_after_compile_names_its_base_model(tmp_path):
    build("llama", num_hidden_layers=1).save_pretrained(tmp_path / "base")
    sharded = split(tmp_path / "base", **LAYOUT)
    peft.get_peft_model(sharded, lora()).save_pretrained(tmp_path)
    assert peft.PeftConfig.from_pretrained(tmp_path).base_model_name_or_path == str(tmp_path / "base")
    sharded.name_or_path = "renamed"
    assert sharded.name_or_path == "renamed"


def test_transformers_own_load_adapter(tmp_path):
    model = build("llama", num_hidden_layers=1)
    sharded = split(model, **LAYOUT)
    model = peft.get_peft_model(model, lora())
    model.save_pretrained(tmp_path)
    sharded.load_adapter(tmp_path)
    assert_same_outputs(sharded, model, batch("llama"))


def test_a_tied_half_precision_model_takes_two_adapters_and_merges():
    model = build("gpt2", n_layer=1).bfloat16()
    pair = [split(model, tp=2), model]
    for position, each in enumerate(pair):
        torch.manual_seed(1)
        each = pair[position] = peft.get_peft_model(each, lora(target_modules=["c_fc"], fan_in_fan_out=True))
        each(**batch("gpt2"))
        each.add_adapter("second", lora(r=2, target_modules=["c_fc"], fan_in_fan_out=True))
        with each.disable_adapter():
            each(**batch("gpt2"))
    assert repr(pair[0]) == repr(pair[1])
    assert_close(*(dict(each.merge_and_unload().state_dict()) for each in pair))


def test_adapters_on_sliced_experts():
    model = build("mixtral", num_hidden_layers=1)
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    pair = [split(model, tp=2), model]
    for position, each in enumerate(pair):
        torch.manual_seed(1)
        pair[position] = peft.get_peft_model(each, lora(**targets))
    assert_same_outputs(*pair, batch("mixtral"))


def test_a_prompt_added_after_compile_generates():
    prompt = batch("llama") | {"max_new_tokens": 3}
    assert_close(*(each.eval().generate(**prompt) for each in adapted(CONFIGS["prompt"], "after")))
