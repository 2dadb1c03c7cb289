"""Context parallelism in the cost model and the search."""

import math
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn

import fxshard
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.search.bounds import lower_bound
from fxshard.search.branch_and_bound import configs_of, fastest
from fxshard.search.floors import Floors
from tests.search.spaces import space_of

HIDDEN, HEADS, KEY_HEADS, LENGTH = 512, 8, 4, 16384
LLAMA = transformers.LlamaConfig(
    hidden_size=HIDDEN, num_attention_heads=HEADS, num_key_value_heads=KEY_HEADS, intermediate_size=1024,
    num_hidden_layers=2, vocab_size=1000, max_position_embeddings=LENGTH, dtype="bfloat16",
)  # fmt: skip
LONG_ROW = {"gpu": "a100-80gb", "mode": "train", "batch": 1, "seq": LENGTH, "padded": False}


@pytest.fixture(scope="module")
def asked():
    return space_of(LLAMA, gpus=4, objective="time", **LONG_ROW)


def priced(space, request, recompute, cp):
    request = replace(request, pins=replace(request.pins, recompute=recompute))
    idle_ranks = tuple(range(cp, 4))
    return space.least_time(ParallelConfig(request, (1,), 1, 1, 0, idle_ranks=idle_ranks, cp=cp)).stages[0]


def test_a_rank_has_its_share_of_the_activations_and_sends_the_rest_of_its_heads(asked):
    whole, divided, recomputed = (
        priced(*asked, "none", 1),
        priced(*asked, "none", 4),
        priced(*asked, "full", 4),
    )
    assert 0.25 <= divided.memory.activations / whole.memory.activations <= 0.3
    # In each of two layers: queries, results, keys and values of two bytes, for the three other ranks.
    one_pass = 2 * (2 * HIDDEN + 2 * HIDDEN * KEY_HEADS / HEADS) * 2 * LENGTH / 4 * 3 / 4
    assert divided.sent_bytes_per_microbatch == pytest.approx(2 * one_pass, rel=0.01)
    assert recomputed.sent_bytes_per_microbatch == pytest.approx(3 * one_pass, rel=0.01)


def test_the_floors_hold_and_the_search_finds_the_fastest(asked):
    space, request = asked
    floors, least_s = Floors(space, request), math.inf
    for config in configs_of(space, request):
        if config.cp > 1 and not config.idle_ranks:
            step_s = space.least_time(config).step_s
            space.lowered(config)
            assert max(floors.of_config(config), lower_bound(space, config).step_s) <= step_s * (1 + 1e-9)
            assert floors.may_take(config, step_s)
            least_s = min(least_s, step_s)
    best = fastest(space, request)
    assert best.config.cp > 1 and best.step_s == pytest.approx(least_s)


@pytest.mark.parametrize("changes", [{"seq": 2048}, {"batch": 4, "seq": 4096}, {"mode": "generate"}])
def test_short_rows_and_generation_are_not_searched_for_it(asked, changes):
    space, request = asked
    request = replace(request, workload=replace(request.workload, **changes))
    assert {config.cp for config in configs_of(space, request)} == {1}


def test_grouped_heads_are_counted_as_one_number(asked):
    assert asked[0].head_counts == [HEADS]


class RunningSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.second(self.first(x).cumsum(1))


def test_the_report_names_an_op_that_gathers_its_positions():
    plan = fxshard.plan(RunningSum(), gpus=2, cp=2, gpu="cpu", example_inputs=(torch.ones(2, 12, 8),))
    assert "cumsum" in {finding.kind: finding.message for finding in plan.findings}["gathered-positions"]
