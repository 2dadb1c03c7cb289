"""Inductor's kernels give the unsplit model's numbers, and a static cache lets CUDA graphs decode."""

import pytest
import torch
import transformers

from tests.gpu.cards import FIRST, needs_cuda_itself, on_first, split
from tests.models import assert_near, batch, build
from tests.runtime.test_generation import prompts
from tests.runtime.test_static_cache import EIGHT_TOKENS, assert_stays_in_place

pytestmark = pytest.mark.filterwarnings("error:torch.compile failed")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_training_step(ranks):
    model, inputs = build("llama", num_hidden_layers=1).train(), on_first(batch("llama", labels=True))
    sharded = split(model, ranks, tp=ranks, mode="train", recompute="full", torch_compile=True).train()
    loss = model.to(FIRST)(**inputs).loss
    loss.backward()
    assert_near(sharded.train_step(**inputs), loss.detach())
    gradients = sharded.full_gradients()
    for name, weight in model.named_parameters():
        assert_near(gradients[name].to(FIRST), weight.grad, 1e-3)


@needs_cuda_itself
def test_decoding_replays_a_cuda_graph(monkeypatch, note_figure):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(graph), replay(graph)))
    model = build("llama")
    sharded = split(model, 1, mode="generate", torch_compile=True)
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    assert_stays_in_place(sharded, model.to(FIRST), cache, on_first(prompts("llama", (3, 5))))
    note_figure(f"{len(replays)} replays of {len(set(replays))} graphs")
    assert len(set(replays)) == 1 and len(replays) >= EIGHT_TOKENS["max_new_tokens"] // 2
