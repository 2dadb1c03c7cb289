"""Each bad model gets one message that names the cause and the fix."""

import json
from fractions import Fraction
from pathlib import Path
from unittest.mock import MagicMock

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from torch import nn

from fxshard import FxshardError, FxshardWarning
from fxshard.frontend.load.fingerprint import fingerprint
from tests.tiny_configs import config, opened, tiny, with_own_head


@pytest.fixture(autouse=True)
def download(monkeypatch):
    """Stands in for the hub."""
    mock = MagicMock(side_effect=errors.LocalEntryNotFoundError("No connection"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock)
    return mock


@pytest.fixture
def folder(tmp_path):
    tiny("llama", "causal-lm").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "novel"}, "unknown model type 'novel'.*upgrade"),
        ({"model_type": None}, "no model_type"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "a.B"}}, "--trust-remote-code"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantised \(awq\)"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers=1,000,000.*1,024"),
        ({"hidden_size": 10**12}, "hidden_size"),
        ({"hidden_size": "wide"}, "not valid.*hidden_size"),
        ({"intermediate_size": -1}, "negative"),
        ({"vocab_size": 51}, r"has the shape \(50, 16\)"),
    ],
)
def test_a_bad_config(folder, changes, words):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(FxshardError, match=words):
        opened(folder)


@pytest.mark.parametrize("text", ["", "{", "[1]"])
def test_bad_json(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(FxshardError, match="JSON"):
        opened(tmp_path)


@pytest.mark.parametrize(
    "name", ["./absent", "a/b/c", "absent.json", "models/absent", "my model", Path("absent")]
)
def test_a_missing_path_does_not_wait_on_the_hub(tmp_path, monkeypatch, download, name):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    with pytest.raises(FxshardError, match="no file or folder"):
        opened(name)
    download.assert_not_called()


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (errors.GatedRepoError("", response=MagicMock()), "gated.*login"),
        (errors.RepositoryNotFoundError("", response=MagicMock()), "spelling"),
        (errors.LocalEntryNotFoundError("No connection"), "unreachable"),
    ],
)
def test_the_hub_says_no(download, error, words):
    download.side_effect = error
    with pytest.raises(FxshardError, match=f"someone/model.*{words}"):
        opened("someone/model")


def test_planning_from_the_hub_asks_for_headers_and_no_weights(tmp_path, monkeypatch, download):
    model = with_own_head(tiny("t5", "seq2seq"))
    model.save_pretrained(tmp_path / "hub")
    model.config.save_pretrained(tmp_path / "commit")

    def serve(name, filename, **options):
        assert filename.endswith(".json")
        if filename != "config.json":
            raise errors.LocalEntryNotFoundError(filename)
        return tmp_path / "commit" / filename

    download.side_effect = serve
    header = MagicMock(
        return_value=huggingface_hub.parse_local_safetensors_file_metadata(tmp_path / "hub/model.safetensors")
    )
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
    assert fingerprint(opened("someone/model").meta_model) == fingerprint(model)
    header.side_effect = ConnectionError("No connection")
    with pytest.warns(FxshardWarning, match="config alone"):
        opened("someone/model")


def test_a_truncated_checkpoint(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FxshardError, match=r"model\.safetensors is truncated"):
        opened(folder, weights=True)


def test_a_missing_shard(tmp_path):
    tiny("llama", "causal-lm").save_pretrained(tmp_path, max_shard_size="4kB")
    next(tmp_path.glob("model-00002*")).unlink()
    with pytest.raises(FxshardError, match="lacks model-00002"):
        opened(tmp_path, weights=True)


def test_a_pickle_may_hold_only_tensors(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"lm_head.weight": Fraction(1, 2)}, folder / "pytorch_model.bin")
    with pytest.raises(FxshardError, match="never run"):
        opened(folder, weights=True)


def test_without_weights_a_model_can_only_be_planned(folder):
    (folder / "model.safetensors").unlink()
    for model in (folder, config("llama"), nn.Linear(2, 2, device="meta")):
        with pytest.raises(FxshardError, match="only be planned"):
            opened(model, weights=True)


def test_a_quantised_module():
    model = tiny("llama", "causal-lm")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(FxshardError, match=r"quantised.*int8"):
        opened(model)
    model.config.quantization_config = {"quant_method": "gptq"}
    with pytest.raises(FxshardError, match=r"quantised.*gptq"):
        opened(model)


@pytest.mark.parametrize(
    ("task", "words"), [("poetry", "Unknown task.*seq2seq"), ("ctc", "tasks are.*causal-lm")]
)
def test_a_task_that_there_is_not(task, words):
    with pytest.raises(FxshardError, match=words):
        opened(config("llama"), task=task)


def test_a_module_keeps_its_head():
    with pytest.raises(FxshardError, match="causal-lm, not classify"):
        opened(tiny("llama", "causal-lm"), task="classify")
