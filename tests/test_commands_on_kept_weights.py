"""`verify` and `emit` for weights that are divided, offloaded or quantised."""

from collections import OrderedDict

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from fxshard import FxshardError
from fxshard.emit import emit
from fxshard.frontend.load.quantised import encoded
from fxshard.verify import verify
from tests.models import assert_near
from tests.quantised import rounded, to_4bit, to_fp8
from tests.runtime.test_saving_kept_weights import small

pytestmark = pytest.mark.filterwarnings("ignore:There is no CUDA")


def test_verify_rounds_its_reference_and_can_fail(monkeypatch):
    options = {
        "tp": 3,
        "dp": 2,
        "zero": 3,
        "mode": "train",
        "batch": 2,
        "seq": 8,
        "quantize": "nf4",
        "lora": 4,
    }
    assert verify(small(), **options).ok
    quantise = encoded.quantise

    def first_rows_on_every_rank(tensor, dtype, encoding, dim, ranges):
        size = sum(stop - start for start, stop in ranges)
        return quantise(tensor, dtype, encoding, dim, ((0, size),) if size else ranges)

    monkeypatch.setattr(encoded, "quantise", first_rows_on_every_rank)
    assert not verify(small(), **options).ok


def test_verify_takes_a_checkpoint_in_fp8(tmp_path):
    for folder, tile in (("even", (2, 2)), ("ragged", (8, 8))):
        small().save_pretrained(tmp_path / folder)
        to_fp8(tmp_path / folder, tile)
    assert verify(tmp_path / "even", tp=2, seq=8).ok
    with pytest.raises(FxshardError, match="transformers can't decode"):
        verify(tmp_path / "ragged", gpus=1, seq=8)


def test_verify_takes_a_checkpoint_or_a_module_of_bitsandbytes(tmp_path):
    small().save_pretrained(tmp_path)
    to_4bit(tmp_path, nested=True)
    assert verify(tmp_path, tp=2, seq=8, quantize="nf4").ok
    assert verify(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu"), tp=2, seq=8
    ).ok


def mlp():
    layers = {"up": nn.Linear(48, 80), "act": nn.ReLU(), "lm_head": nn.Linear(80, 48)}
    return nn.Sequential(OrderedDict(layers))


@pytest.mark.parametrize(
    "options",
    [
        {"gpus": 1, "quantize": "nf4"},
        {"gpus": 1, "quantize": "nf4", "mode": "train", "recompute": "full"},
        {"dp": 2, "zero": 2, "mode": "train"},
    ],
    ids=str,
)
def test_emitted_graphs_hold_their_shards_as_planned(options, tmp_path):
    model, x, rank = mlp(), torch.randn(4, 48), {}
    emit(model, None, tmp_path, weights=True, example_inputs=(x,), **options)
    exec((tmp_path / "rank_0.py").read_text(), rank)
    tensors = load_file(tmp_path / "rank_0.safetensors")
    feed = {
        "input:0": x,
        "size:batch": 4,
        "size:all_rows": 4,
        "size:first_row": 0,
        "device": x.device,
        "seed": 0,
    }
    got, *_ = rank["forward"](tensors, *(feed[key] for key in rank["INPUTS"]))
    assert_near(got, (rounded(model) if "quantize" in options else model)(x))
    assert (tensors["up.weight"].dtype == torch.uint8) == ("quantize" in options)


@pytest.mark.parametrize("options", [{"dp": 2, "zero": 3}, {"gpus": 1, "offload": "full"}], ids=str)
def test_emit_refuses_weights_that_are_fetched(options, tmp_path):
    with pytest.raises(FxshardError, match=r"fetches up\.weight"):
        emit(mlp(), None, tmp_path / "code", example_inputs=(torch.ones(4, 48),), **options)
    assert not (tmp_path / "code").exists()
