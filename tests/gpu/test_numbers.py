"""Split models on CUDA's kernels give the numbers of the unsplit ones."""

import copy

import pytest
import torch

from fxshard.verify import verify
from tests.gpu.cards import FIRST, on_first, placed_on, skip_without, split
from tests.models import assert_near, batch, build


def assert_verified(model, ranks=4, **options):
    verdict = verify(model, batch=4, seq=12, **placed_on(ranks), **options)
    assert verdict.ok, verdict.checks


@pytest.mark.parametrize(
    "kind", ["llama", "gpt2", "falcon", "mixtral", "mamba", "t5", "deberta-v2", "wav2vec2", "vit", "resnet"]
)
def test_training(kind):
    assert_verified(build(kind), mode="train", tp=2, pp=2)


def test_replicas_of_uneven_shards():
    assert_verified(build("qwen3"), ranks=8, mode="train", tp=4, dp=2, microbatches=2, recompute="full")


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize(
    "kept", [{"zero": 2}, {"zero": 3}, {"offload": "full"}, {"zero": 3, "offload": "full"}], ids=str
)
def test_divided_and_offloaded_weights(kept, recompute):
    assert_verified(build("gpt2"), ranks=8, mode="train", tp=2, pp=2, dp=2, recompute=recompute, **kept)


@pytest.mark.parametrize(("kind", "beams"), [("llama", 1), ("mistral", 2), ("mixtral", 1), ("bart", 2)])
def test_generation(kind, beams):
    assert_verified(build(kind), mode="generate", tp=2, pp=2, beams=beams, new_tokens=6)


@pytest.mark.parametrize("mode", ["train", "generate"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(dtype, mode):
    skip_without(dtype)
    assert_verified(build("llama").to(dtype), mode=mode, tp=2, pp=2, new_tokens=6)


def test_a_model_that_is_on_the_gpu_under_a_default_device():
    model, inputs = build("llama").to(FIRST), on_first(batch("llama", labels=True))
    with torch.device(FIRST), torch.no_grad():
        assert_near(split(model, 2, tp=2)(**inputs).loss, model(**inputs).loss)


def test_recomputation_draws_the_same_dropout_and_leaves_the_generator_alone():
    model, inputs = build("gpt2", quiet=False), batch("gpt2", labels=True)

    def step(recompute):
        sharded = split(
            copy.deepcopy(model), 4, mode="train", tp=2, pp=2, microbatches=2, recompute=recompute
        )
        torch.manual_seed(7)
        sharded.train().train_step(**inputs)
        return sharded.full_gradients(), torch.rand(4, device=FIRST)

    torch.testing.assert_close(step("full"), step("none"), rtol=1e-3, atol=1e-5)
