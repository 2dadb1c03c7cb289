"""A Source holds what from_pretrained would have loaded."""

import copy
import json
import threading
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from fxshard import FxshardWarning
from fxshard.frontend.load.fingerprint import describe, fingerprint
from tests.tiny_configs import config, opened, tiny, with_own_head


def assert_holds(source, model):
    assert fingerprint(source.meta_model) == fingerprint(model)
    for name, weight in model.named_parameters():
        own = source.meta_model.get_parameter(name)
        assert own.is_meta and own.dtype == weight.dtype and own.requires_grad == weight.requires_grad
        torch.testing.assert_close(source.read(name, None, ()), weight.detach(), rtol=0, atol=0)
        for dim, size in enumerate(weight.shape):
            for ranges in [(), ((0, size // 3), (size // 2, size))]:
                index = torch.tensor([i for span in ranges for i in range(*span)], dtype=torch.long)
                piece = source.read(name, dim, ranges)
                assert piece.is_contiguous() and torch.equal(piece, weight.index_select(dim, index))
    assert_same_buffers(source.meta_model, model)


def assert_same_buffers(meta_model, model):
    torch.testing.assert_close(dict(meta_model.named_buffers()), dict(model.named_buffers()), rtol=0, atol=0)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("model_type", "task", "dtype"),
    [
        ("llama", "causal-lm", "bfloat16"),
        ("mixtral", "causal-lm", "float16"),  # experts are stacked and joined
        ("nomic_bert", "masked-lm", None),  # a fused projection is cut apart
        ("t5", "seq2seq", "float16"),  # some weights stay in float32
        ("bart", "seq2seq", None),
        ("wav2vec2", "ctc", None),
        ("whisper", "speech-seq2seq", None),  # its constructor freezes a table
        ("resnet", "image", None),
    ],
)
def test_a_folder_gives_what_from_pretrained_gives(tmp_path, model_type, task, dtype):
    model = tiny(model_type, task)
    for name, buffer in model.state_dict().items():
        buffer += name.endswith(("running_mean", "final_logits_bias"))
    model.save_pretrained(tmp_path, max_shard_size="8kB")
    source = opened(tmp_path, weights=True, dtype=dtype)
    assert_holds(source, type(model).from_pretrained(tmp_path, dtype=dtype))
    assert source.task == task and source.loadable and not source.meta_model.training
    planned = opened(str(tmp_path), dtype=dtype)
    assert planned.read is None and describe(planned) == describe(source)


def test_old_checkpoints_with_old_names_and_no_dtype(tmp_path):
    model = tiny("bert", "masked-lm").half()
    model.config.save_pretrained(tmp_path)
    state = {
        key.replace("LayerNorm.weight", "LayerNorm.gamma"): value for key, value in model.state_dict().items()
    }
    torch.save(state, tmp_path / "pytorch_model.bin")
    edit_config(tmp_path, dtype=None)
    assert_holds(opened(tmp_path, weights=True), model)
    assert describe(opened(tmp_path)).dtypes == ("float16",)


@pytest.mark.parametrize("said_tied", [True, False])
def test_a_head_stored_apart_is_untied_whatever_t5_config_says(tmp_path, said_tied):
    model = with_own_head(tiny("t5", "seq2seq"))
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=said_tied)
    assert_holds(opened(tmp_path, weights=True), model)
    assert fingerprint(opened(tmp_path).meta_model) == fingerprint(model)
    (tmp_path / "model.safetensors").unlink()
    assert (fingerprint(opened(tmp_path).meta_model) == fingerprint(model)) != said_tied


@pytest.mark.parametrize("tied", [True, False])
def test_equal_tables_are_tied_only_if_the_config_says_so(tmp_path, tied):
    model = tiny("llama", "causal-lm", tie_word_embeddings=tied)
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    model.save_pretrained(tmp_path)
    save_file(
        {key: value.clone() for key, value in model.state_dict().items()}, tmp_path / "model.safetensors"
    )
    assert_holds(opened(tmp_path, weights=True), model)
    assert fingerprint(opened(tmp_path).meta_model) == fingerprint(model)


def test_a_checkpoint_that_contradicts_its_config_wins(tmp_path):
    model = tiny("llama", "causal-lm")
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    with pytest.warns(FxshardWarning, match="tie_word_embeddings"):
        assert_holds(opened(tmp_path, weights=True), model)


def test_a_new_head_comes_from_the_seed_alone(tmp_path):
    base = tiny("bert", "base")
    base.save_pretrained(tmp_path)
    heads = []
    for global_seed, seed in [(1, 0), (2, 0), (1, 5)]:
        before = torch.manual_seed(global_seed).get_state()
        with pytest.warns(FxshardWarning, match="classifier.weight"):
            source = opened(tmp_path, weights=True, task="classify", seed=seed)
        assert torch.equal(torch.get_rng_state(), before)
        heads.append(source.read("classifier.weight", None, ()))
    assert torch.equal(heads[0], heads[1]) and not torch.equal(heads[0], heads[2])
    assert 0.01 < heads[0].std() < 0.03 and not source.read("classifier.bias", None, ()).any()
    assert torch.equal(source.read("bert.pooler.dense.weight", None, ()), base.pooler.dense.weight)


def test_generation_settings_come_from_the_checkpoint(tmp_path):
    model = tiny("gpt2", "causal-lm")
    model.generation_config.num_beams = 3
    model.save_pretrained(tmp_path)
    assert opened(tmp_path).meta_model.generation_config.num_beams == 3
    (tmp_path / "generation_config.json").unlink()
    edit_config(tmp_path, num_beams=4)
    assert opened(tmp_path).meta_model.generation_config.num_beams == 4


def test_a_config_saved_on_windows(tmp_path):
    model = tiny("roberta", "masked-lm")
    path = tmp_path / "my modèl" / "config.json"
    path.parent.mkdir()
    path.write_text(model.config.to_json_string(), encoding="utf-8-sig", newline="\r\n")
    source = opened(path)
    assert source.task == "masked-lm" and fingerprint(source.meta_model) == fingerprint(model)
    assert_same_buffers(source.meta_model, model)


def test_a_module_is_copied_and_left_alone():
    model = tiny("gpt2", "causal-lm").train()
    model.transformer.drop.eval()
    model.transformer.wpe.requires_grad_(False)
    before = copy.deepcopy(model)
    source = opened(model, weights=True)
    assert_holds(source, model)
    assert [m.training for m in source.meta_model.modules()] == [m.training for m in model.modules()]
    source.meta_model.config.problem_type = "regression"
    source.read("transformer.wte.weight", None, ()).zero_()
    assert model.config == before.config and not source.loadable
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "task"), [("t5", "seq2seq"), ("llama", "causal-lm"), ("m2m_100", "seq2seq")]
)
def test_a_module_is_converted_as_if_loaded_in_that_dtype(tmp_path, model_type, task):
    model = tiny(model_type, task)
    model.save_pretrained(tmp_path)
    assert_holds(
        opened(model, weights=True, dtype="float16"), type(model).from_pretrained(tmp_path, dtype="float16")
    )
    assert model.config.to_dict()["dtype"] == "float32" and model.dtype == torch.float32


@pytest.mark.parametrize(("model_type", "task"), [("llama", "causal-lm"), ("roberta", "masked-lm")])
def test_buffers_are_rebuilt_for_meta_modules_and_configs(model_type, task):
    model, settings = tiny(model_type, task), config(model_type)
    on_meta = copy.deepcopy(model).to("meta")
    assert_same_buffers(opened(on_meta).meta_model, model)
    assert_same_buffers(opened(settings, dtype="bfloat16").meta_model, model)
    assert all(buffer.is_meta for buffer in on_meta.buffers()) and settings == config(model_type)


def test_a_device_map_stays_with_the_original():
    model = tiny("gpt2", "causal-lm")
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    source = opened(model, weights=True)
    assert_holds(source, model)
    assert "forward" in vars(model) and not any("forward" in vars(m) for m in source.meta_model.modules())


def test_lora():
    model = peft.get_peft_model(tiny("llama", "causal-lm"), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    source = opened(model, weights=True)
    assert_holds(source, model)
    info = describe(source)
    assert (source.task, info.architecture, info.trainable) == ("causal-lm", "LlamaForCausalLM", 64)


def test_a_plain_module():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    untied = fingerprint(model)
    model[2].weight = model[0].weight
    model.scale = torch.tensor([2.0])
    source = opened(model, weights=True)
    assert_holds(source, model)
    assert source.task is None and fingerprint(model) != untied
    assert source.meta_model.scale.item() == 2 and source.meta_model.scale is not model.scale


@pytest.mark.parametrize(
    ("model_type", "architecture", "task"),
    [
        ("bart", None, "seq2seq"),
        ("bart", "BartForCausalLM", "causal-lm"),
        ("bert", "BertForPreTraining", "masked-lm"),
        ("bert", "BertForTokenClassification", "token-classify"),
        ("t5", "T5WithLMHeadModel", "seq2seq"),
        ("t5", "T5EncoderModel", "base"),
        ("whisper", None, "speech-seq2seq"),
        ("wav2vec2", "Wav2Vec2ForSequenceClassification", "audio-classify"),
    ],
)
def test_the_task_is_inferred(model_type, architecture, task):
    assert opened(config(model_type, architectures=architecture and [architecture])).task == task


def test_remote_code_runs_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, folder = tiny("gpt2", "causal-lm"), tmp_path / "custom"
    model.save_pretrained(folder)
    (folder / "own.py").write_text(
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        "class OwnConfig(GPT2Config):\n    model_type = 'own'\n"
        "class Own(GPT2LMHeadModel):\n    config_class = OwnConfig\n"
    )
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit_config(folder, model_type="own", architectures=["Own"], auto_map=auto_map)
    source = opened(folder, weights=True, trust_remote_code=True)
    assert_holds(source, model)
    assert (describe(source).architecture, source.task) == ("Own", "causal-lm")


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's memory counters")
def test_a_slice_costs_no_more_memory_than_itself(tmp_path):
    def anonymous():
        return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])

    def watch():
        while not done.wait(0.001):
            seen.append(anonymous())

    tiny("llama", "causal-lm").save_pretrained(tmp_path)
    opened(tmp_path, weights=True)
    table = torch.ones(2**20, 16)
    state = load_file(tmp_path / "model.safetensors") | {"model.embed_tokens.weight": table}
    del state["lm_head.weight"]
    save_file({key: value.clone() for key, value in state.items()}, tmp_path / "model.safetensors")
    edit_config(tmp_path, vocab_size=len(table), tie_word_embeddings=True)
    seen, done = [anonymous()], threading.Event()
    watcher = threading.Thread(target=watch)
    watcher.start()
    piece = opened(tmp_path, weights=True, dtype="float16").read("model.embed_tokens.weight", 1, ((0, 4),))
    done.set()
    watcher.join()
    assert max(*seen, anonymous()) - seen[0] < 2 * piece.nbytes == table.nbytes / 4
