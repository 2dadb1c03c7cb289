"""Microbatches give the whole batch's loss and gradient, or the plan does without them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxshard
from tests.models import assert_near, build, split
from tests.small_modules import Small, assert_same_calls, compiled, rows, without_warnings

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


def flagged(self, x):
    y = self.mlp(x)
    return torch.where(y.isnan().any(), 0, y).nan_to_num()


EXACT = {
    "unreduced": lambda self, x: F.cross_entropy(self.mlp(x).mT, x.argmax(-1), reduction="none"),
    "count of unreduced": lambda self, x: (each := EXACT["unreduced"](self, x)).sum() / each.numel(),
    "batchmean": lambda self, x: F.kl_div(self.mlp(x), x, reduction="batchmean", log_target=True),
    "broadcast": lambda self, x: F.kl_div(self.mlp(x)[:, :1], x.softmax(-1), reduction="mean"),
    "integer sums": lambda self, x: (self.mlp(x) > 0).sum() - (self.mlp(x) > 0.3).sum((0, 1)),
    "one minus a mean": lambda self, x: 1 - self.mlp(x).mean(),
}
WHOLE = {
    "a number divided by a mean": lambda self, x: torch.div(1.0, self.mlp(x).square().mean()),
    "an integer sum and a number": lambda self, x: (self.mlp(x) > 0).sum() + 1,
    "a truncated sum": lambda self, x: self.mlp(x).detach().sum((0, 1)).sum(dtype=torch.long),
    "flags that are summed": lambda self, x: (self.mlp(x) > 0).sum(0, dtype=torch.bool),
    "rows as classes": lambda self, x: F.cross_entropy(self.mlp(x).mean((1, 2)), torch.tensor(4)),
    "a returned flag": lambda self, x: self.mlp(x).isnan().any(),
    "a flag in use": flagged,
}


@pytest.mark.parametrize("name", EXACT)
def test_reductions_that_are_exact(name):
    with without_warnings():
        sharded = assert_same_calls(Small(EXACT[name]), rows(), rows(9, 2), dp=2, microbatches=2)
    assert sharded.plan.microbatches == 2


@pytest.mark.parametrize("name", WHOLE)
def test_reductions_that_leave_the_batch_whole(name):
    spoiled = rows()
    spoiled[-1, 0, 0] = torch.nan if "flag" in name else 1
    model = Small(WHOLE[name])
    sharded = compiled(model, gpus=1, microbatches=2)
    assert "coupled-rows" in {finding.kind for finding in sharded.plan.findings}
    assert_close(sharded(spoiled), model(spoiled))


def test_a_guard_against_overflow_divides_the_batch_and_is_checked():
    model = Small(flagged).half()
    sharded, x = compiled(model, rows().half(), gpus=1, microbatches=2), rows().half()
    assert sharded.plan.microbatches == 2
    assert_close(sharded(x), model(x))
    x[-1] = torch.nan
    with pytest.raises(fxshard.FxshardError, match="not finite"):
        sharded(x)


DRAWS = {
    "bernoulli": lambda x: torch.bernoulli(torch.full(x.shape, 0.5)),
    "dropout": lambda x: F.dropout(x),
    "in place": lambda x: torch.empty_like(x).uniform_(),
    "with its mask": lambda x: torch.native_dropout(x, 0.5, True)[0],
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_random_tensor_is_one_draw_across_its_uses(name):
    model = Small(lambda self, x: (noise := DRAWS[name](x), self.mlp(noise) * noise))
    noise, y = compiled(model, tp=2, pp=2, dp=2, microbatches=2)(rows())
    assert_close(y, model.mlp(noise) * noise)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = build("mixtral").model

    def forward(self, input_ids):
        first = self.model(input_ids, output_hidden_states=True).hidden_states
        return first[1].mean(0).square().sum() + first[-1].mean()


def test_a_product_of_two_means_with_gradients_is_not_taken_for_a_balancing_loss():
    model, ids = Centred(), torch.randint(50, (4, 5))
    assert_near(compiled(model, ids, gpus=1, microbatches=2).train_step(ids), model(ids))
