"""Weights that are quantised on loading or come quantised: every shard has the whole weight's numbers."""

import json
import sys
from functools import partial

import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit
from safetensors.torch import load_file, save_file

from fxshard import FxshardError
from fxshard.core import encoding as layout
from fxshard.core.ops.shards import select_ranges
from fxshard.core.request import Loading
from fxshard.frontend.load import lazy_tensor
from fxshard.frontend.load.quantised.quantise import quantise
from fxshard.frontend.load.whole_values import read_whole, with_whole_values
from tests.quantised import as_int8, as_nf4, rounded, to_4bit, to_8bit, to_fp8, to_mxfp4
from tests.tiny_configs import opened, tiny

# Rows of 40 and 70 elements end in the middle of blocks, and 40 x 70 is no whole number of them.
ODD = {"hidden_size": 40, "intermediate_size": 70}
MODELS = {
    "llama": partial(tiny, "llama", "causal-lm", **ODD),
    "gpt2": partial(tiny, "gpt2", "causal-lm", n_embd=40),
    "mixtral": partial(tiny, "mixtral", "causal-lm", hidden_size=32, num_local_experts=3),
    "odd-mixtral": partial(tiny, "mixtral", "causal-lm", num_local_experts=3, **ODD),
    "gpt_oss": partial(tiny, "gpt_oss", "causal-lm"),
}


def saved(kind, folder):
    model = MODELS[kind]()
    model.save_pretrained(folder)
    return model


def assert_reads_as(source, model):
    """Every weight is the model's, and so is any shard of an encoded one, at the size that is planned."""
    for name, weight in model.named_parameters():
        assert torch.equal(source.read(name, None, ()), weight), name
        assert source.meta_model.get_parameter(name).requires_grad == (name not in source.encodings)
    for name, encoding in source.encodings.items():
        weight = model.get_parameter(name)
        for dim, size in enumerate(weight.shape):
            for ranges in [((1, size),), ((0, 1), (size // 2 + 1, size)), ()]:
                assert torch.equal(source.read(name, dim, ranges), select_ranges(weight, dim, ranges)), name
                planned = layout.encoded_bytes(encoding, tuple(weight.shape), dim, ranges)
                assert source.read_encoded(name, dim, ranges).nbytes == planned


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "odd-mixtral"])
@pytest.mark.parametrize(("quantize", "rounding"), [("nf4", as_nf4), ("int8", as_int8)])
def test_quantised_on_loading(kind, quantize, rounding, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "CPU_CHUNK_ELEMENTS", 1000)
    model = saved(kind, tmp_path)
    source = opened(tmp_path, weights=True, loading=Loading(quantize=quantize))
    assert len(source.encodings) == {"llama": 7, "gpt2": 4}.get(kind, 6)
    assert_reads_as(source, rounded(model, rounding))


@pytest.mark.parametrize("encoding", [layout.Encoding("nf4"), layout.Encoding("int8", (1, 64))], ids=str)
def test_a_rank_reads_only_the_experts_that_it_holds(encoding):
    def unread():
        raise AssertionError("another rank's expert was read")

    other = lazy_tensor.deferred((2, 64), torch.float32, unread)
    weight = torch.cat([other, lazy_tensor.from_tensor(torch.randn(2, 64)), other])
    assert quantise(weight, torch.float32, encoding, 0, ((2, 4),)).any()


@pytest.mark.parametrize(
    ("kind", "pack", "encoded"),
    [
        ("llama", to_4bit, 7),
        ("llama", partial(to_4bit, kind="fp4", nested=True), 7),
        ("llama", to_8bit, 7),
        ("llama", to_fp8, 7),
        ("mixtral", partial(to_4bit, nested=True), 6),
        ("odd-mixtral", to_8bit, 6),
        ("odd-mixtral", to_fp8, 6),
        ("gpt_oss", to_mxfp4, 2),
    ],
)
def test_a_published_checkpoint_stays_as_it_is_stored(kind, pack, encoded, tmp_path):
    saved(kind, tmp_path)
    model, source = pack(tmp_path), opened(tmp_path, weights=True)
    assert len(source.encodings) == encoded and not source.findings
    assert_reads_as(source, model)
    assert opened(tmp_path).encodings == source.encodings
    if "mixtral" not in kind:
        (tmp_path / "model.safetensors").unlink()
        expected = {name: x for name, x in opened(tmp_path).encodings.items() if name in source.encodings}
        assert expected == source.encodings


@pytest.mark.parametrize("pack", [partial(to_4bit, nested=True), to_fp8])
def test_a_rank_can_take_the_quantised_weights_of_another(pack, tmp_path):
    for seed in (0, 1):
        MODELS["llama"](seed=seed).save_pretrained(tmp_path / str(seed))
        model = pack(tmp_path / str(seed))
    own, other = (opened(tmp_path / seed, weights=True) for seed in "01")
    values = {name: read_whole(other, name) for name, _ in model.named_parameters()}
    assert_reads_as(with_whole_values(own, values), model)


def test_experts_whose_blocks_do_not_survive_joining_are_decoded(tmp_path):
    saved("odd-mixtral", tmp_path)
    model, source = to_4bit(tmp_path), opened(tmp_path, weights=True)
    assert len(source.encodings) == 4 and [x.kind for x in source.findings] == ["dequantised"]
    assert_reads_as(source, model)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("bits", [4, 8])
def test_what_transformers_quantises_opens_as_a_module_and_from_its_files(kind, bits, tmp_path):
    model = saved(kind, tmp_path / "plain")
    settings = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_use_double_quant=True)
    packed = type(model).from_pretrained(tmp_path / "plain", quantization_config=settings, device_map="cpu")
    packed.save_pretrained(tmp_path / "packed")
    for name, weight in packed.named_parameters():
        if not weight.is_floating_point():
            is_4bit = bits == 4
            floats = (
                dequantize_4bit(weight, weight.quant_state)
                if is_4bit
                else weight * (weight.SCB / 127)[:, None]
            )
            model.get_parameter(name).data = floats.T if kind == "gpt2" else floats
    for each in (packed, tmp_path / "packed"):
        source = opened(each, weights=True)
        assert {x.bits for x in source.encodings.values()} == {bits}
        assert_reads_as(source, model)


def test_full_training_decodes_a_checkpoint_and_adapters_do_not(tmp_path):
    saved("llama", tmp_path)
    model, source = to_fp8(tmp_path), opened(tmp_path, weights=True, training=True)
    assert not source.encodings and [x.kind for x in source.findings] == ["dequantised"]
    assert_reads_as(source, model)
    adapted = opened(tmp_path, weights=True, training=True, loading=Loading(lora=2))
    assert len(adapted.encodings) == 7 and all("base_layer" in name for name in adapted.encodings)


def test_a_checkpoint_is_quantised_again_only_to_fewer_bits(tmp_path):
    saved("llama", tmp_path)
    model = to_fp8(tmp_path)
    assert_reads_as(opened(tmp_path, weights=True, loading=Loading(quantize="int8")), model)
    assert_reads_as(opened(tmp_path, weights=True, loading=Loading(quantize="nf4")), rounded(model))


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors", "novel"])
def test_another_method_is_refused_by_name(method):
    config = transformers.LlamaConfig(quantization_config={"quant_method": method})
    with pytest.raises(FxshardError, match=rf"quantised \({method}\)"):
        opened(config)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("pack", "changes", "words"),
    [
        (None, {f"{UP}.weight": None, f"{UP}.qweight": torch.ones(5, 70).int()}, "GPTQ or AWQ"),
        (None, {f"{UP}.weight_scale": torch.ones(1)}, "compressed-tensors"),
        (None, {f"{UP}.weight": torch.ones(70, 40).char(), f"{UP}.SCB": torch.ones(70)}, "does not say so"),
        (to_fp8, {f"{UP}.weight_scale_inv": None}, "up_proj.weight is float8"),
        (to_fp8, {f"{UP}.weight_scale_inv": torch.ones(3, 3)}, "fit neither"),
        (to_4bit, {f"{UP}.weight.absmax": None}, "lacks.*absmax"),
        (to_4bit, {f"{UP}.weight.absmax": torch.ones(3)}, "don't fit its shape"),
        (to_8bit, {f"{UP}.weight_format": torch.tensor(2, dtype=torch.uint8)}, "not in rows"),
    ],
)
def test_tensors_that_could_be_misread_are_refused(pack, changes, words, tmp_path):
    saved("llama", tmp_path)
    if pack:
        pack(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({key: x.clone() for key, x in (load_file(file) | changes).items() if x is not None}, file)
    with pytest.raises(FxshardError, match=words):
        opened(tmp_path, weights=True)


def test_a_bad_quantization_config(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [0]}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": settings})
    )
    with pytest.raises(FxshardError, match="weight_block_size must be two positive integers"):
        opened(tmp_path)


def test_only_loading_nf4_needs_the_extra(monkeypatch):
    model = MODELS["llama"]()
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    assert opened(model, loading=Loading(quantize="nf4")).encodings
    assert_reads_as(opened(model, weights=True, loading=Loading(quantize="int8")), rounded(model, as_int8))
    with pytest.raises(FxshardError, match=r"fxshard\[bitsandbytes\]"):
        opened(model, weights=True, loading=Loading(quantize="nf4"))
