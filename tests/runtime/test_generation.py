import copy

import pytest
import torch
import transformers

import fxshard
from tests.models import assert_near, batch, build, split

GREEDY = {"max_new_tokens": 9, "no_repeat_ngram_size": 1}
SEARCHES = [
    GREEDY,
    {"max_new_tokens": 5, "num_beams": 3, "num_return_sequences": 2},
    {"max_new_tokens": 5, "do_sample": True, "top_p": 0.9},
]


def prompts(kind, lengths):
    ids = batch(kind, len(lengths), max(lengths))["input_ids"]
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask if kind in ("t5", "bart") else mask.flip(1)
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_same_tokens(sharded, model, **inputs):
    tokens = []
    for each in (sharded, model):
        torch.manual_seed(0)
        tokens.append(each.generate(**inputs).tolist())
    assert tokens[0] == tokens[1]


@pytest.fixture(scope="module")
def llama():
    model = build("llama")
    return split(model, gpus=8, tp=4, pp=2, mode="generate"), model


@pytest.mark.parametrize("kind", ["mistral", "bloom", "t5", "mamba"])
def test_same_tokens(kind):
    """Mistral's window is shorter than the text."""
    model = build(kind)
    sharded = split(model, gpus=8, tp=4, pp=2, mode="generate")
    for search in SEARCHES:
        assert_same_tokens(sharded, model, **prompts(kind, (1, 4, 9)), **search)


def test_a_one_token_prompt_twice(llama):
    for _ in range(2):
        assert_same_tokens(*llama, **prompts("llama", (1,)), **GREEDY)


def test_nothing_is_traced_again_as_the_text_grows(llama):
    sharded = llama[0]
    sharded.generate(**prompts("llama", (3, 5)), max_new_tokens=3)
    traced = sharded._engine.programs.traced
    sharded.generate(**prompts("llama", (2, 7, 4)), min_new_tokens=20, max_new_tokens=20)
    assert sharded._engine.programs.traced == traced


def test_each_rank_keeps_its_own_cache_as_planned():
    model, inputs = build("gpt2"), prompts("gpt2", (8, 8))
    sharded = split(model, gpus=8, tp=4, pp=2, mode="generate", batch=2, seq=8, new_tokens=6, beams=3)
    made = sharded.generate(
        **inputs, num_beams=3, min_new_tokens=7, max_new_tokens=7, return_dict_in_generate=True
    )
    entries = [x for layer in made.past_key_values.layers for x in (layer.keys, layer.values)]
    held = [sum(x.shards[rank].nbytes for x in entries if rank in x.shards) for rank in range(8)]
    assert held == [rank.memory.kv_cache for rank in sharded.plan.ranks]
    assert sum(held) == 2 * 3 * 14 * 2 * 2 * 48 * 4


def test_a_cache_is_reused_copied_and_never_lost_in_silence(llama):
    sharded, model = llama
    ids = prompts("llama", (6,))["input_ids"]
    with torch.no_grad():
        cache = sharded(ids[:, :4], use_cache=True).past_key_values
        for _ in range(2):
            assert_near(
                sharded(ids[:, 4:], past_key_values=copy.deepcopy(cache)).logits, model(ids).logits[:, 4:]
            )
        with pytest.raises(fxshard.FxshardError, match="use_cache=True"):
            sharded(ids[:, 4:], past_key_values=sharded(ids[:, :4]).past_key_values)
    with pytest.raises(fxshard.FxshardError, match="stays on its ranks"):
        cache.layers[0].keys.sum()


def test_options_of_the_stock_loop(llama):
    class Collecting(transformers.generation.BaseStreamer):
        seen = ()

        def put(self, value):
            self.seen += tuple(value.flatten().tolist())

        def end(self):
            pass

    inputs, streamer = prompts("llama", (5,)), Collecting()
    assert llama[0].generate(**inputs, **GREEDY, streamer=streamer)[0].tolist() == list(streamer.seen)
    assert_same_tokens(*llama, **inputs, max_new_tokens=4, use_cache=False)
    repeating = {"input_ids": inputs["input_ids"].repeat(1, 2)}
    assert_same_tokens(*llama, **repeating, max_new_tokens=6, prompt_lookup_num_tokens=2)


@pytest.mark.parametrize(
    "option",
    [
        {"cache_implementation": "offloaded_static"},
        {"cache_implementation": "quantized"},
        {"penalty_alpha": 0.5},
    ],
    ids=str,
)
def test_what_is_not_supported_is_refused_by_name(llama, option):
    with pytest.raises(fxshard.FxshardError, match=next(iter(option))):
        llama[0].generate(**prompts("llama", (3,)), **option)


def test_a_text_generation_pipeline():
    name, text = "distilbert/distilgpt2", "The capital of France is"
    models = split(name, gpus=4, tp=2, pp=2, mode="generate"), name
    made = [
        transformers.pipeline("text-generation", model=each, tokenizer=name)(
            text, do_sample=False, max_new_tokens=6
        )
        for each in models
    ]
    assert made[0] == made[1]


def test_whisper_on_four_ranks():
    name = "openai/whisper-tiny"
    seconds = torch.arange(48000) / 16000
    sound = torch.sin(2 * torch.pi * 220 * seconds * (1 + seconds)) * torch.sin(7 * seconds)
    inputs = transformers.AutoFeatureExtractor.from_pretrained(name)(
        sound.numpy(), sampling_rate=16000, return_tensors="pt"
    )
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    sharded = fxshard.compile(name, gpus=4, tp=2, pp=2, mode="generate", batch=1, devices=["cpu"] * 4)
    assert_same_tokens(sharded, model, **inputs, min_new_tokens=10, max_new_tokens=12)
