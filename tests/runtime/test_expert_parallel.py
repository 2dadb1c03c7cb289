"""Replicas that divide a mixture's experts, and its balancing loss under any division, in one process."""

import warnings
from dataclasses import replace

import pytest
import torch

from fxshard import FxshardError, FxshardWarning, Plan
from fxshard.core.expert_parallel import budgeted_rows
from tests.expert_layouts import EXPERTS, balanced_mixture, dispatches, mixture, with_divided_experts
from tests.launch import ROOT
from tests.models import assert_near, assert_same_gradients, assert_same_outputs, batch, split
from tests.runtime.test_saving_kept_weights import assert_resumes

SAMPLE = ROOT / "tests/data/plan-format-2-experts.json"


def test_fewer_experts_than_replicas_train_and_resume(tmp_path):
    model = balanced_mixture(experts=2)
    sharded = with_divided_experts(model, tp=2, dp=3, microbatches=2, recompute="full")
    assert dispatches(sharded) == 1
    owners = [weight for name, weight in sharded.named_parameters() if f"{EXPERTS}.down_proj" in name]
    assert sorted(tuple(weight.shape) for weight in owners) == [(1, 48, 5)] * 2 + [(1, 48, 7)] * 2
    assert_same_gradients(sharded, model, batch("mixtral", 5, labels=True))
    assert_same_gradients(sharded, model, batch("mixtral", 5, labels=True), ordinary=True)
    assert_resumes(tmp_path, iter([sharded, split(model, mode="train", gpus=1).train()]))


def test_quantised_experts_are_decoded_by_their_owners():
    model = mixture()
    sharded = with_divided_experts(model, mode="infer", tp=2, dp=2, quantize="nf4").eval()
    stored = sharded.full_state_dict()
    for name, weight in model.named_parameters():
        assert_near(stored[name], weight.detach(), share=0.2)
        weight.data = stored[name]
    assert dispatches(sharded) == 1
    assert_same_outputs(sharded, model, batch("mixtral", 3))


def test_the_budget_is_twice_the_even_share_and_at_most_the_worst_case():
    assert budgeted_rows(tokens=100, slots=8, own_experts=16, experts=256) == 100
    assert budgeted_rows(tokens=100, slots=2, own_experts=1, experts=2) == 100
    assert budgeted_rows(tokens=100, slots=2, own_experts=0, experts=2) == 0


def test_a_lopsided_router_is_warned_of_only_where_memory_may_run_out():
    """Like tokens all choose the same two of six experts, which is three times their owners' even share."""
    model, tokens = mixture(experts=6), torch.full((6, 16), 5)
    plan = with_divided_experts(model, mode="infer", dp=6, batch=6, microbatches=1).plan
    full = replace(plan, ranks=tuple(replace(rank, limit_bytes=rank.peak_bytes) for rank in plan.ranks))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "The router")
        split(model, plan)(tokens)
        sharded = split(model, full)
        sharded(tokens[:, :8])
        with pytest.raises(FxshardWarning, match="more than 2 times its even share"):
            sharded(tokens)


def test_the_sample_loads_and_contradictions_are_refused():
    plan, name = Plan.load(SAMPLE), f"{EXPERTS}.down_proj"
    assert (plan.format, plan.expert_parallel, plan.zero) == (2, True, 0)
    placement = plan.weights[name]
    assert [placement.experts_of(dp_rank, plan.dp) for dp_rank in range(2)] == [(0, 1), (1, 3)]
    whole = replace(placement, keeping=replace(placement.keeping, divided=False))
    with pytest.raises(FxshardError, match="expert-parallel, so it must be divided"):
        Plan.from_dict(replace(plan, weights=plan.weights | {name: whole}).to_dict())
