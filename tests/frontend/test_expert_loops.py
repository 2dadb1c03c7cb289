"""Python loops over experts are split where one turn can stand for all, and are opaque calls otherwise."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxshard.core import ops
from fxshard.frontend.load.meta_model import meta_copy
from fxshard.frontend.trace.tracer import describe_call, trace
from tests.small_modules import assert_same_calls, rows

EXPERTS, SLOTS, CAPACITY = 3, 2, 2


class Experts(nn.ModuleDict):
    def __init__(self, in_turn, at_end):
        super().__init__(
            {f"e{e}": nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4)) for e in range(EXPERTS)}
        )
        self.in_turn, self.at_end = in_turn, at_end

    def forward(self, x, chosen, gates):
        total, mask, turns = torch.zeros_like(x), chosen.permute(2, 1, 0), 0
        for expert in (mask.sum((-1, -2)) > 0).nonzero():
            slot, token = torch.where(mask[expert].squeeze(0))
            y = self[f"e{expert[0]}"](x[token]) * gates[token, slot, None]
            total.index_add_(0, token, self.in_turn(y, turns))
            turns += 1
        return self.at_end(total, turns)


class Mixture(nn.Module):
    """Each row's tokens beyond an expert's capacity are dropped."""

    def __init__(self, in_turn=lambda y, turn: y, at_end=lambda total, turns: total):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Sequential(nn.Linear(4, 24), nn.Linear(24, 4))
        self.router, self.experts = nn.Linear(4, EXPERTS), Experts(in_turn, at_end)

    def forward(self, x):
        gates, chosen = self.router(x).softmax(-1).topk(SLOTS)
        chosen = F.one_hot(chosen, EXPERTS)
        chosen = chosen * (chosen.cumsum(1) <= CAPACITY)
        return self.experts(*(each.flatten(0, 1) for each in (self.first(x), chosen, gates))).view_as(x)


def test_a_loop_over_experts_is_split_and_divides_its_batch():
    one_token = rows(1, 1)  # which leaves an expert idle
    sharded = assert_same_calls(Mixture(), rows(5, 6), rows(2, 9), one_token, tp=2, microbatches=2)
    assert sharded.plan.microbatches == 2
    assert not [finding for finding in sharded.plan.findings if finding.kind in ("opaque", "no-rule")]


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"in_turn": lambda y, turn: y - y.mean(0)},
        {"in_turn": lambda y, turn: y / y.shape[0]},
        {"in_turn": lambda y, turn: y * 2 if y.shape[0] > 4 else y},
        {"in_turn": lambda y, turn: y * turn},
        {"at_end": lambda total, turns: total / turns},
    ],
    ids=["plain", "mixes rows", "uses the count", "branches on the count", "turns differ", "counts turns"],
)
def test_a_loop_that_one_turn_cannot_stand_for_is_opaque(change):
    traced = trace(meta_copy(Mixture(**change)), describe_call((rows(),), {})).trace
    products = traced.graph.find_nodes(op="call_function", target=ops.linear_by_expert)
    assert (len(products), [kind for kind, _ in traced.notes]) == ((0, ["opaque"]) if change else (2, []))
