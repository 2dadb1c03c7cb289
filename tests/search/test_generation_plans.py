"""What replicas and a prefill's microbatches do to the forecast of a generation."""

import pytest
import transformers

import fxshard
from fxshard.search import stage_partition
from fxshard.search.bounds import lower_bound
from fxshard.search.branch_and_bound import configs_of, search
from tests.search.spaces import space_of

CONFIG = transformers.GPT2Config(n_embd=4096, n_head=32, n_layer=2, n_positions=4096, vocab_size=512)
GENERATING = {"mode": "generate", "gpu": "a100-80gb", "seq": 2048, "new_tokens": 8}


@pytest.mark.parametrize("batch", [1, 4], ids=["chunks", "rows"])
def test_microbatches_speed_up_the_prefill_alone(batch):
    whole, divided = (
        fxshard.plan(CONFIG, gpus=2, pp=2, batch=batch, microbatches=count, **GENERATING) for count in (1, 4)
    )
    speedup = whole.generation.first_token_seconds / divided.generation.first_token_seconds
    assert 1.3 < speedup <= 2 * 4 / (4 + 1)
    assert divided.generation.tokens_per_second == pytest.approx(whole.generation.tokens_per_second)
    assert divided.comm_bytes == pytest.approx(whole.comm_bytes)
    assert [rank.memory.kv_cache for rank in divided.ranks] == [rank.memory.kv_cache for rank in whole.ranks]
    assert fxshard.Plan.from_dict(divided.to_dict()).stages == divided.stages


def test_the_search_finds_the_fastest_configuration():
    space, request = space_of(CONFIG, gpus=2, batch=2, objective="time", **GENERATING)
    configs = list(configs_of(space, request))
    seconds = [stage_partition.least_time(space.pipeline_model(each), each).step_s for each in configs]
    assert any(each.dp > 1 for each in configs) and any(each.chunks > 1 for each in configs)
    assert all(
        lower_bound(space, each).step_s <= step_s * (1 + 1e-9) for each, step_s in zip(configs, seconds)
    )
    assert search(space, request).best.step_s == pytest.approx(min(seconds))


def test_the_report_says_why_there_are_fewer_chunks_than_pinned():
    plan = fxshard.plan(CONFIG, gpus=1, batch=1, microbatches=2048, **GENERATING)
    assert plan.microbatches == 1024 and "whole-prompt" in [finding.kind for finding in plan.findings]
