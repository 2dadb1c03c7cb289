import transformers

from tests.models import build, split
from tests.runtime.test_generation import assert_same_tokens, prompts

EIGHT_TOKENS = {"min_new_tokens": 8, "max_new_tokens": 8}


def assert_stays_in_place(sharded, model, cache, inputs):
    """The tokens are the unsplit model's, and every step finds the cache's shards where the first did."""
    steps = []

    def note_shards(tokens, scores):
        entries = [x for layer in cache.layers for x in (layer.keys, layer.values)]
        steps.append([shard for entry in entries for shard in entry.shards.values()])
        return scores

    tokens = sharded.generate(**inputs, **EIGHT_TOKENS, cache=cache, logits_processor=[note_shards])
    assert tokens.tolist() == model.generate(**inputs, **EIGHT_TOKENS).tolist()
    assert len({tuple((shard.data_ptr(), shard.shape) for shard in shards) for shards in steps}) == 1
    return steps[0]


def test_each_rank_writes_its_own_share_in_place():
    """The second layer's window of 5 fills up on the way, and then rolls."""
    windows = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    model = build("qwen3", num_key_value_heads=2, **windows)
    sharded = split(model, mode="generate", tp=2, pp=2)
    cache = transformers.StaticCache(model.config, max_cache_len=12)
    shards = assert_stays_in_place(sharded, model, cache, prompts("qwen3", (2, 3)))
    assert sum(shard.untyped_storage().nbytes() for shard in shards) == 2 * 2 * 2 * (12 + 5) * 8 * 4

    traces = []
    for lengths in [(3, 2, 3), (3, 4, 2)]:
        inputs = prompts("qwen3", lengths)
        assert_same_tokens(sharded, model, **inputs, **EIGHT_TOKENS, cache_implementation="static")
        traces.append(sharded._engine.programs.traced)
    assert traces[0] == traces[1]  # A cache's length is a symbol once it has changed.

    cache.reset()
    assert not any(shard.any() for shard in shards)
