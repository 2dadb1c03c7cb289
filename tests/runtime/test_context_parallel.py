"""Context parallelism in one process. tests/distributed has it under torchrun."""

import json
from itertools import chain, product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fxshard
from fxshard.core.graph import op_name
from fxshard.core.positions import blocks_of
from tests.distributed.context_groups import unpadded
from tests.launch import ROOT
from tests.models import assert_near, assert_same_gradients, batch, build, split
from tests.small_modules import Small, assert_same_calls, rows

SAMPLE = ROOT / "tests/data/plan-format-2-context.json"


@pytest.mark.parametrize("is_causal", [True, False])
def test_ranks_have_equal_shares_of_attention_for_any_heads(is_causal):
    for groups, cp in product([(1,), (7,), (1,) * 5, (4, 4), (2, 4, 3)], (2, 3, 4, 8)):
        length = 6 * cp
        by_rank = [blocks_of(groups, length, is_causal, cp, cp_rank) for cp_rank in range(cp)]
        queries = [[cell for x in blocks for cell in product(x.heads, x.positions)] for blocks in by_rank]
        assert sorted(chain(*queries)) == list(product(range(sum(groups)), range(length)))
        assert len({sum(at + 1 if is_causal else length for _, at in own) for own in queries}) == 1


def test_a_stored_plan_trains_on_padded_packed_and_full_rows_across_widths():
    plan, model = fxshard.Plan.load(SAMPLE), build("llama", num_hidden_layers=1)
    assert plan.format == json.loads(SAMPLE.read_text())["format"] == 2
    assert (plan.gpus, plan.widths, plan.dp, plan.cp) == (9, (2, 1), 1, 3)
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2], [0, 1, 0, 1, 2, 3, 4, 5]])
    packed = unpadded(2, 8) | {"position_ids": positions, "use_cache": False}
    assert_same_gradients(
        split(model, plan), model, batch("llama", 3, 7, labels=True), packed, unpadded(2, 7)
    )


class Largest(TorchDispatchMode):
    """Notes the most elements that any op's result has in memory."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, torch.Tensor):
                self.elements = max(self.elements, x.untyped_storage().nbytes() // x.itemsize)
        return result


class Mixer(nn.Module):
    """One causal head, an op that needs all positions, and a loss on shifted logits."""

    def __init__(self):
        super().__init__()
        self.words, self.project, self.head = nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5)
        self.dropout = nn.Dropout(0.0)

    def forward(self, ids):
        x = self.dropout(self.words(ids))[:, None]
        mixed = F.scaled_dot_product_attention(self.project(x), x, x, is_causal=True)[:, 0].cumsum(1)
        logits = self.head(mixed / 100)
        return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()), "x": x}


def test_only_what_mixes_positions_is_gathered_and_no_mask_is_made():
    torch.manual_seed(0)
    model, ids = Mixer(), torch.randint(5, (2, 301))
    sharded = split(model, gpus=3, cp=3, mode="train", microbatches=1, example_inputs={"ids": ids})
    want = model(ids)["loss"]
    want.backward()
    assert_near(sharded.train_step(ids=ids), want.detach())
    gradients = sharded.full_gradients()
    for name, weight in model.named_parameters():
        assert_near(gradients[name], weight.grad, 1e-3)

    with Largest() as largest:
        sharded.train_step(ids=ids)
    assert largest.elements <= ids.numel() * 5
    nodes = sharded.graphs[1].graph.nodes
    after_gathers = [next(iter(x.users)) for x in nodes if op_name(x.target) == "gather_positions"]
    assert [op_name(x.target) for x in after_gathers] == ["cumsum"]

    sharded.dropout.p = 0.5
    dropped = sharded.train()(ids=ids[:, :300])["x"] == 0
    first, second, _ = dropped.chunk(3, 2)
    assert 0.4 < (first != second).float().mean() < 0.6


class WithPenalty(torch.autograd.Function):
    """Its backward pass is wrong for any summand of the gradient, and for zeros."""

    @staticmethod
    def forward(ctx, x, penalty):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm(), torch.ones(())


class Penalised(nn.Module):
    def forward(self, x, penalty):
        return WithPenalty.apply(x, penalty)


def test_an_op_with_its_own_backward_pass_gets_the_whole_gradient_on_every_rank():
    def forward(self, x):
        x = self.mlp(x)
        return self.mlp(self.penalised(x, x.square().mean()))

    model = Small(forward, penalised=Penalised())
    assert_same_calls(model, rows(2, 7), gpus=3, cp=3, microbatches=1)


def test_the_batch_is_not_divided_around_such_an_op_even_if_it_takes_only_weights():
    def forward(self, x):
        return F.linear(x, self.penalised(self.mlp[0].weight, self.mlp[0].bias.sum()))

    sharded = assert_same_calls(Small(forward, penalised=Penalised()), gpus=1, microbatches=2)
    assert any("gradient of all its rows" in finding.message for finding in sharded.plan.findings)


def test_generation_is_not_planned_with_a_context_group():
    with pytest.raises(fxshard.FxshardError, match="keeps a cache"):
        fxshard.plan(build("llama"), gpus=2, cp=2, mode="generate")
