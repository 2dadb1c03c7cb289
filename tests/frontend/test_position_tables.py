"""Lengths past those that a model was trained on."""

import pytest
import torch

import fxshard
from tests.tiny_configs import tiny


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert", "roberta"])
def test_a_length_is_refused_only_if_the_model_fails_at_it(model_type):
    model = tiny(model_type, "base")
    seq = 3 * model.config.max_position_embeddings
    try:
        model(input_ids=torch.full((1, seq), 5))
    except (IndexError, RuntimeError):
        assert model_type != "llama"
        with pytest.raises(fxshard.FxshardError, match="takes at most"):
            fxshard.plan(model, gpus=1, seq=seq)
    else:
        assert "past-trained-length" in {each.kind for each in fxshard.plan(model, gpus=1, seq=seq).findings}
