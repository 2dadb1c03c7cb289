"""The loss and MLPs in chunks of positions, and batches without padding."""

import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxshard
from fxshard.core import ops
from fxshard.passes.chunked_runs import run
from tests.models import VOCAB, assert_near, assert_same_gradients, batch, build, split

WIDTH = 4
SAMPLE = Path(__file__).parents[1] / "data" / "plan-format-2-chunks.json"


@pytest.fixture
def short_chunks(monkeypatch):
    """A head's chunks then have 7 positions, and an MLP's 10."""
    monkeypatch.setattr(run, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(run, "MOST_ELEMENTS", 7 * VOCAB)


def chunked_calls(sharded, rank):
    modules = [x for x in sharded.graphs[rank].modules() if isinstance(x, torch.fx.GraphModule)]
    return [node for module in modules for node in module.graph.nodes if node.target is ops.in_chunks]


def shifted(logits, labels):
    return F.cross_entropy((logits / 3).tanh()[:, :-1].reshape(-1, VOCAB) * 3, labels[:, 1:].flatten())


def picked(logits, labels):
    return F.cross_entropy(logits[labels > 20], labels[labels > 20], reduction="sum", label_smoothing=0.1)


def weighted(logits, labels):
    return (F.cross_entropy(logits.transpose(1, 2), labels, reduction="none") * (labels % 3)).mean()


class Head(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.loss = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB), loss
        self.head.weight = self.table.weight

    def forward(self, ids, labels):
        return self.loss(self.head(self.table(ids)), labels)


@pytest.mark.parametrize(
    ("loss", "layout", "is_summed"),
    [
        (shifted, {"tp": 3}, True),
        (shifted, {"dp": 2, "zero": 3, "microbatches": 2}, True),
        (picked, {"tp": 2, "microbatches": 1}, True),
        (weighted, {"gpus": 1, "microbatches": 2}, False),
    ],
)
def test_a_loss_in_chunks_has_the_same_gradients(short_chunks, loss, layout, is_summed):
    model, (ids, labels) = (
        Head(loss),
        torch.randint(VOCAB, (2, 5, 13), generator=torch.Generator().manual_seed(0)),
    )
    labels[0, 4:] = -100
    sharded = split(model, mode="train", example_inputs=(ids, labels), **layout).train()
    assert [call.args[3] for call in chunked_calls(sharded, 0)] == [is_summed]
    for labels in (labels, torch.full_like(labels, -100)):  # noqa: B020
        model.zero_grad(), sharded.zero_grad()
        (want := model(ids, labels)).backward()
        torch.testing.assert_close(sharded.train_step(ids, labels), want.detach(), equal_nan=True)
        for name, weight in model.named_parameters():
            assert_near(sharded.full_gradients()[name], weight.grad)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"tp": 2, "microbatches": 1, "recompute": "full"}),
        ("gpt2", {"pp": 2, "microbatches": 2, "offload": "full"}),
        ("gpt2", {"tp": 2, "sequence_parallel": True, "cp": 2, "zero": 3, "microbatches": 1}),
    ],
)
def test_mlps_in_chunks_have_the_same_gradients(short_chunks, kind, options):
    model = build(kind, n_inner=70)
    plan = fxshard.plan(model, mode="train", batch=6, seq=21, **options)
    sharded = split(model, replace(plan, chunked_mlps=True))
    assert sum(len(chunked_calls(sharded, stage * plan.tp)) for stage in range(plan.pp)) == 3
    assert_same_gradients(sharded, model, batch(kind, 6, 21, labels=True), batch(kind, 2, 3, labels=True))


def test_chunks_run_once_where_they_can_and_have_second_derivatives():
    lengths = []

    def layers(x, weight):
        lengths.append(len(x))
        return ((x @ weight).sin().sum(1),)

    def chunked(x, weight, is_summed=False):
        return ops.in_chunks(layers, 2, 2, is_summed, [5], x.dtype, [x], [weight]).sum() * 3

    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((5, 2), (2, 3))]
    chunked(*inputs, is_summed=True).backward()
    torch.autograd.grad(ops.recompute(chunked, *inputs), inputs)
    assert lengths == [2, 2, 1] * 3  # once for the loss, and twice for the recomputed region
    assert torch.autograd.gradgradcheck(chunked, inputs)


def test_mlps_run_in_chunks_only_where_memory_demands_it():
    model = build("llama", intermediate_size=8192, num_hidden_layers=1, max_position_embeddings=8192)
    options = {"gpus": 1, "gpu": "cpu", "mode": "train", "batch": 1, "seq": 8192, "padded": False}
    plain = fxshard.plan(model, recompute="none", **options)
    chunked = fxshard.plan(model, memory=plain.ranks[0].peak_bytes - 2**29, **options)
    assert (plain.chunked_mlps, chunked.chunked_mlps) == (False, True)
    assert chunked.ranks[0].memory.activations < plain.ranks[0].memory.activations / 5
    stored = fxshard.Plan.load(SAMPLE)
    assert (stored.format, stored.chunked_mlps, stored.request.workload.padded) == (2, True, False)


def test_a_padded_call_on_a_plan_without_padding():
    model = build("llama", num_hidden_layers=1, hidden_size=16)
    plan = fxshard.plan(model, gpus=1, gpu="cpu", mode="train", batch=2, seq=256, padded=False)
    (rank,) = plan.ranks
    sharded = split(model, replace(plan, ranks=(replace(rank, limit_bytes=rank.peak_bytes),)))
    padded = batch("llama", 2, 256, labels=True)
    with warnings.catch_warnings(action="error"):
        assert_same_gradients(
            sharded, model, padded | {"attention_mask": torch.ones(2, 256, dtype=torch.long)}
        )
    with pytest.warns(fxshard.FxshardWarning, match="mask of length by length: GPU 0 would need"):
        assert_same_gradients(sharded, model, padded)
