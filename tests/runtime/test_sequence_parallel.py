"""A tensor group that divides the activations between its blocks by position."""

import copy
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

import fxshard
from fxshard.core.reshards import TENSOR_RESHARDS
from fxshard.core.sharding import SymbolicShard
from fxshard.core.sizes import evaluate, symbol
from tests.launch import ROOT
from tests.models import assert_same_gradients, assert_same_outputs, batch, build, split
from tests.small_modules import Small, assert_same_calls, compiled, rows

SHARES = {"tp": 3, "sequence_parallel": True}


def reshards_of(sharded, rank=0):
    return Counter(
        node.target.__name__ for node in sharded.graphs[rank].graph.nodes if node.target in TENSOR_RESHARDS
    )


def with_weights_cut(model, dims):
    """Return a `Small` on three ranks. Only the weights in `dims` are sharded, and unevenly."""
    plan = compiled(copy.deepcopy(model), **SHARES).plan
    weights = {name: replace(each, dim=None, ranges=()) for name, each in plan.weights.items()}
    for name, dim in dims.items():
        ranges = ((0, 1),), ((1, 2),), ((2, weights[name].shape[dim]),)
        weights[name] = replace(weights[name], dim=dim, ranges=ranges)
    return split(model, replace(plan, weights=weights), example_inputs=(rows(),))


def moving_between_dims():
    """Its residual is added to features that are sharded, and its last layer sums over shares' features."""

    def forward(self, x):
        x = self.mlp(x).tanh()
        return self.narrow((x + self.widen(x)).softmax(-1))

    model = Small(forward, widen=nn.Linear(4, 4), narrow=nn.Linear(4, 4))
    return model, {"mlp.0.weight": 0, "mlp.2.weight": 1, "widen.weight": 0, "narrow.weight": 1}


@pytest.mark.parametrize("length", range(8))
def test_shares_cover_any_length(length):
    in_zigzag = (((0, 1), (5, 6)), ((1, 2), (4, 5)), ((2, 4),))
    for shares in SymbolicShard.even(1, symbol("n"), 1, 3), SymbolicShard(1, symbol("n"), 1, in_zigzag):
        by_rank = [
            [i for span in ranges for i in range(*(evaluate(edge, {"n": length}) for edge in span))]
            for ranges in shares.ranges
        ]
        assert sorted(i for share in by_rank for i in share) == list(range(length))
        assert max(map(len, by_rank)) - min(map(len, by_rank)) <= 2


def test_stages_that_recompute_train_alike_on_rows_shorter_than_the_group():
    model = build("llama")
    sharded = split(model, mode="train", batch=4, pp=2, microbatches=2, recompute="full", **SHARES)
    assert_same_gradients(sharded, model, *(batch("llama", 4, length, labels=True) for length in (7, 2)))
    assert_same_outputs(sharded.eval(), model, batch("llama"))
    assert reshards_of(sharded)["reduce_scatter"] and not reshards_of(sharded)["all_reduce"]


def test_the_stored_sample_runs():
    plan = fxshard.Plan.load(ROOT / "tests/data/plan-format-2-shares.json")
    assert plan.sequence_parallel and plan.to_dict()["format"] == 2
    model = Small()
    sharded = split(model, plan, example_inputs=(rows(),))
    assert_same_calls(model, sharded=sharded)


def test_shards_of_features_and_shares_of_positions_meet_by_all_to_all():
    model, dims = moving_between_dims()
    sharded = with_weights_cut(model, dims)
    assert_same_calls(model, rows(2, 7), rows(3, 2), sharded=sharded)
    assert reshards_of(sharded)["all_to_all"] == 2


def test_autograd_keeps_only_shares():
    """Besides the input, nothing that is saved has all positions of the four unsharded features."""
    model = Small(lambda self, x: self.mlp(self.mlp(x).tanh()).square().sum())
    sharded, x, saved = with_weights_cut(model, {"mlp.0.weight": 0, "mlp.2.weight": 1}), rows(1, 15), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        sharded(x)
    assert any(each.shape == (1, 5, 4) for each in saved)
    assert all(torch.equal(each.view_as(x), x) for each in saved if each.numel() == x.numel())


def test_each_share_draws_its_own_mask():
    model = Small(lambda self, x: nn.functional.dropout(self.mlp(x)))
    is_dropped = compiled(model, **SHARES).train()(rows(2, 24)) == 0
    first, second, _ = is_dropped.chunk(3, 1)
    assert 0.3 < is_dropped.float().mean() < 0.7 and not torch.equal(first, second)


def test_an_op_along_the_positions_gathers_them_and_is_reported():
    model = Small(lambda self, x: self.mlp(x).tanh().cumsum(1))
    sharded = compiled(model, **SHARES)
    assert_same_calls(model, rows(2, 5), sharded=sharded)
    assert [
        "cumsum" in each.message for each in sharded.plan.findings if each.kind == "gathered-positions"
    ] == [True]


def test_long_sequences_get_it_where_it_saves_the_memory_that_they_need():
    config = build("llama", max_position_embeddings=8192).config
    options = {"mode": "train", "gpu": "a100-80gb", "tp": 4, "batch": 1, "seq": 8192, "recompute": "none"}
    options |= {"padded": False, "objective": "memory"}
    chosen, plain = (fxshard.plan(config, **options, **pin) for pin in ({}, {"sequence_parallel": False}))
    assert chosen.sequence_parallel and not plain.sequence_parallel
    assert chosen.ranks[0].memory.activations < 0.75 * plain.ranks[0].memory.activations
    # The backward pass gathers again what the forward pass did not keep.
    assert 1.1 < chosen.comm_bytes / plain.comm_bytes < 1.3
