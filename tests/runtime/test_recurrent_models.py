"""Linear attention and state spaces: their rows, heads and state are divided, and their loops are priced."""

from dataclasses import replace

import pytest
import torch

import fxshard
from fxshard.core.graph import aten, info
from fxshard.core.ranges import count
from fxshard.frontend import workload
from fxshard.frontend.trace.tracer import trace
from tests.models import assert_same_gradients, batch, build, collectives, split
from tests.runtime.test_generation import assert_same_tokens, prompts


def test_linear_attention_divides_its_rows_and_its_heads():
    """70 positions are two chunks, of which the second is padded."""
    model = build("qwen3_5_text")
    sharded = split(model, gpus=3, tp=3, microbatches=2, mode="train", seq=70)
    assert sharded.plan.microbatches == 2
    assert_same_gradients(sharded, model, batch("qwen3_5_text", 3, 70, labels=True))
    placements = sharded.plan.weights
    assert sorted(map(count, placements["model.layers.0.linear_attn.A_log"].ranges)) == [2, 3, 3]
    whole = [
        name for name, placement in placements.items() if "linear_attn" in name and placement.dim is None
    ]
    assert whole == ["model.layers.0.linear_attn.norm.weight"]
    graph = sharded.graphs[0]
    # The embedding, the mixer and the MLP each end in a sum, and the loss gathers its statistics.
    assert collectives(graph) == ["all_reduce"] * 3 + ["all_gather"]
    assert not graph.graph.find_nodes(op="call_function", target=aten.select_scatter.default)


def test_each_rank_has_the_state_of_its_own_heads_and_rows():
    """The heads share the 10 channels of B and C. A state keeps no memory of the prompt that it came from."""
    model = build("mamba2")
    sharded = split(model, gpus=4, tp=2, dp=2, mode="generate", batch=2, beams=2, seq=7, new_tokens=3)
    inputs = prompts("mamba2", (7, 3)) | {"num_beams": 2}
    assert_same_tokens(sharded, model, **inputs, max_new_tokens=4)
    with torch.no_grad():
        (layer,) = sharded(**prompts("mamba2", (7, 3, 5, 6)), use_cache=True).cache_params.layers
    states = layer.conv_states[0], layer.recurrent_states[0]
    for rank, planned in enumerate(sharded.plan.ranks):
        shards = [state.shards[rank] for state in states]
        assert [shard.shape for shard in shards] == [(2, 3 * 8 + 10, 4), (2, 3, 8, 5)]
        assert sum(shard.untyped_storage().nbytes() for shard in shards) == planned.memory.kv_cache


def test_a_folded_loop_costs_what_the_unrolled_one_does(monkeypatch):
    def planned(traced_by):
        def recorded(model, call):
            traces.append(traced_by(model, call))
            return traces[-1]

        monkeypatch.setattr(workload, "cached_trace", recorded)
        options = {"mode": "train", "batch": 2, "seq": 24, "recompute": "none"}
        return fxshard.plan(build("mamba", num_hidden_layers=1), gpus=1, gpu="a100-80gb", **options)

    traces = []
    folded = planned(lambda model, call: trace(model, replace(call, folds_loops=True)).trace)
    unrolled = planned(lambda model, call: trace(model, call).trace)
    assert any(info(node).repeats != 1 for node in list(traces[0].graph.nodes)[:-1])
    assert 2 * len(traces[0].graph.nodes) < len(traces[1].graph.nodes)
    assert folded.step_seconds == pytest.approx(unrolled.step_seconds, rel=0.01)
    activations = [plan.ranks[0].memory.activations for plan in (folded, unrolled)]
    assert activations[0] == pytest.approx(activations[1], rel=0.01)


def test_a_loop_that_is_slow_to_unroll_is_a_finding():
    model = build("mamba", num_hidden_layers=1)
    plans = [fxshard.plan(model, gpus=1, gpu="a100-80gb", batch=2, seq=seq) for seq in (64, 32768)]
    short, long = ([x.message for x in plan.findings if x.kind == "long-loops"] for plan in plans)
    assert not short and "backbone.layers.0.mixer" in long[0]


def test_a_loop_whose_turns_differ_is_unrolled():
    class Growing(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return torch.stack([y[:, : end + 2].sum(1) for end in range(x.shape[1] - 1)], 1)

    call = workload.describe_call((torch.ones(2, 7, 3),), {})
    graph = trace(Growing(3, 3, device="meta"), replace(call, folds_loops=True)).trace.graph
    assert len(graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)) == 6
