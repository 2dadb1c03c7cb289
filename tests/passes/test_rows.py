"""Microbatches give the whole batch's loss and gradient, or the plan does without them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxshard
from tests.models import assert_near, split

WEIGHTS = torch.tensor([1.0, 3.0, 0.5])
LOSSES = {
    "mean": lambda z, y: F.cross_entropy(z, y),
    "sum": lambda z, y: F.cross_entropy(z, y, reduction="sum"),
    "weighted classes": lambda z, y: F.cross_entropy(z, y, WEIGHTS, label_smoothing=0.1),
    "two means": lambda z, y: (F.cross_entropy(z, y) + z.square().mean()) / 2 + 1,
    "masked mean": lambda z, y: (z[:, 0] * (y > 0)).sum() / (y > 0).sum(),
    "squared error": lambda z, y: F.mse_loss(z[:, 0], y.clamp(min=0).float()),
    "soft targets": lambda z, y: F.cross_entropy(z, F.one_hot(y.clamp(min=0), 3).float()),
    "equal constants of three types": lambda z, y: (z.mean(1, True) * 1.0 + (y[:, None] * 1) % 2).mean(),
    "divided by the batch": lambda z, y: z.sum() / z.shape[0],
    "picked per row": lambda z, y: z[torch.arange(z.shape[0]), y.clamp(min=0)].mean(),
    "labelled rows": lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
}
COUPLED = {
    "contrastive": lambda z, y: (z @ z.T).logsumexp(1).mean(),
    "root of a mean": lambda z, y: z.square().mean().sqrt(),
    "centred": lambda z, y: (z - z.mean(0)).square().mean(),
}


class Head(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.loss = nn.Linear(4, 5), nn.Linear(5, 3), loss

    def forward(self, x, y):
        return self.loss(self.second(self.first(x).tanh()), y) + self.first.weight.square().sum()


def example():
    return torch.randn(7, 4), torch.tensor([-100, -100, 2, 0, -100, 1, 1])


def check(model, **layout):
    inputs, reference = example(), copy.deepcopy(model)
    sharded = split(model, mode="train", example_inputs=inputs, **layout)
    (want := reference(*inputs)).backward()
    assert_near(sharded.train_step(*inputs), want.detach())
    for name, grad in sharded.full_gradients().items():
        assert_near(grad, reference.get_parameter(name).grad, floor=1e-2)
    return sharded.plan


@pytest.mark.parametrize("name", LOSSES)
def test_losses_that_add_up(name):
    plan = check(Head(LOSSES[name]), gpus=4, pp=2, dp=2, microbatches=2)
    assert (plan.microbatches, plan.dp) == (2, 2)


@pytest.mark.parametrize("name", COUPLED)
def test_losses_that_couple_rows(name):
    plan = check(Head(COUPLED[name]), gpus=2, microbatches=3)
    assert (plan.microbatches, plan.dp) == (1, 1)
    assert "coupled-rows" in {finding.kind for finding in plan.findings}
    with pytest.raises(fxshard.FxshardError, match="dp=1"):
        fxshard.plan(Head(COUPLED[name]), gpus=2, dp=2, mode="train", example_inputs=example())
