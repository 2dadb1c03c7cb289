"""Generation over replicas, and a prefill in microbatches of rows or in chunks of positions."""

import pytest
import torch

import fxshard
from fxshard.runtime import engine
from fxshard.runtime.job import Job
from tests.models import assert_near, build, split
from tests.runtime.test_generation import SEARCHES, assert_same_tokens, prompts

WITH_LOGITS = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(scope="module")
def replicated():
    model = build("gpt2", n_layer=1)
    workload = {"mode": "generate", "batch": 3, "seq": 8, "new_tokens": 3, "beams": 3}
    return split(model, gpus=7, tp=(2, 1), dp=2, idle=1, microbatches=2, **workload), model


def test_each_replica_has_the_cache_of_its_own_prompts_as_planned(replicated):
    sharded, model = replicated
    search = {"num_beams": 3, "min_new_tokens": 4, "max_new_tokens": 4, "return_dict_in_generate": True}
    got, want = (each.generate(**prompts("gpt2", (8, 3, 5)), **search) for each in replicated)
    assert got.sequences.tolist() == want.sequences.tolist()
    (layer,) = got.past_key_values.layers
    held = [
        sum(x.shards[rank].nbytes for x in (layer.keys, layer.values) if rank in x.shards)
        for rank in range(7)
    ]
    assert held == [rank.memory.kv_cache for rank in sharded.plan.ranks]
    assert sum(held[:3]) == 2 * sum(held[3:]) == 2 * 3 * 11 * 2 * model.config.n_embd * 4


@pytest.mark.parametrize("lengths", [(8, 3, 5), (8,)], ids=["more prompts", "fewer prompts"])
def test_replicas_give_the_same_tokens(replicated, lengths):
    for search in SEARCHES[1:]:
        assert_same_tokens(*replicated, **prompts("gpt2", lengths), **search)


@torch.no_grad()
def assert_rows_move(sharded, model):
    ids, chosen = prompts("gpt2", (6, 6, 6))["input_ids"], torch.tensor([2, 2, 1, 0])
    cache = sharded(ids[:, :5], use_cache=True).past_key_values
    cache.batch_select_indices(chosen)
    assert_near(sharded(ids[chosen, 5:], past_key_values=cache).logits, model(ids[chosen]).logits[:, 5:])


def test_rows_of_a_cache_move_between_replicas(replicated):
    assert_rows_move(*replicated)


@pytest.fixture
def chunks(monkeypatch):
    """The chunks of each call that runs."""
    seen = []

    def recorded(**fields):
        seen.append(fields["division"].chunks)
        return Job(**fields)

    monkeypatch.setattr(engine, "Job", recorded)
    return seen


def in_three_chunks(model):
    return split(model, gpus=2, pp=2, mode="generate", batch=1, seq=11, microbatches=3)


def assert_same_logits(sharded, model, inputs):
    assert_near(*(torch.stack(each.generate(**inputs, **WITH_LOGITS).logits) for each in (sharded, model)))


@pytest.mark.parametrize("kind", ["mistral", "bloom"])
def test_a_prompt_in_chunks_gives_the_same_logits(kind, chunks):
    """Mistral has fused attention and a window, and BLOOM a softmax. One row's first chunk is all padding."""
    model = build(kind, num_hidden_layers=1)
    assert_same_logits(in_three_chunks(model), model, prompts(kind, (11, 6)))
    assert chunks == [(range(4), range(4, 8), range(8, 11)), ()]


def test_a_prompt_stays_whole_if_its_mask_shows_later_positions(chunks):
    model = build("gpt2", n_layer=1, is_causal=False)
    with pytest.warns(fxshard.FxshardWarning, match="depend on later ones"):
        assert_same_logits(in_three_chunks(model), model, prompts("gpt2", (11, 6)))
    assert chunks == [(), ()]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]}
        | {"original_max_position_embeddings": 8, "factor": 2.0},
    ],
    ids=["dynamic", "longrope"],
)
def test_the_longest_position_of_the_whole_batch_decides_the_rotary_frequencies(rope, chunks):
    """The trained length is 8. One replica's rows stay below it, and so does each prompt's first chunk."""
    settings = {"max_position_embeddings": 8, "rope_parameters": rope | {"rope_theta": 100.0}}
    model = build("llama", num_hidden_layers=1, **settings)
    sharded = split(model, gpus=4, pp=2, dp=2, mode="generate", batch=2, seq=8, new_tokens=1, microbatches=2)
    for lengths in [(11, 3), (8, 3)]:
        assert_same_logits(sharded, model, prompts("llama", lengths))
    assert chunks[::2] == [(range(6), range(6, 11)), (range(4), range(4, 8))]
