"""Models that reach into autograd, or keep values between calls: the unsplit numbers, or a word why not."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxshard
from tests.models import assert_near, split


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-10, 10)


reverse = Reversed.apply


class Branches(nn.Module):
    def forward(self, h):
        return h.sin() if h.sum() > 0 else h.cos()


class Triples(nn.Module):
    def forward(self, h):
        if h.sum() > -1e9:
            h.mul_(3)


class Middle(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.branches, self.triples = function, Branches(), Triples()

    def forward(self, h):
        return self.function(self, h)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = nn.Linear(8, 8), Middle(function), nn.Linear(8, 8)

    def forward(self, x):
        h = self.first(x)
        return self.last(self.middle(h) + 0.5 * h).square().mean()


def hooks_its_own(self, h):
    h = h * 2
    if h.requires_grad:
        h.register_hook(torch.neg)
    return h


def clamps_unseen(self, h):
    h = h.clone()
    with torch.no_grad():
        h.clamp_(-0.1, 0.1)
    return h


def fills_a_view_unseen(self, h):
    h = h.clone()
    with torch.no_grad():
        h[:, :3] = 1
    return h


def fills_a_constant(self, h):
    with torch.no_grad():
        factor = h.sin()
        factor[:, :3] = 1
    return h * factor


def calls_opaque_unseen(self, h):
    with torch.no_grad():
        factor = self.branches(h)
    return h * factor


def lets_opaque_write(self, h):
    h = h.clone()
    self.triples(h)
    return h


FUNCTIONS = {
    "apply bound early": lambda self, h: reverse(h),
    "clips large gradients": lambda self, h: Clipped.apply(h) * 300,
    "asks for requires_grad": lambda self, h: h * 2 if h.requires_grad else h,
    "asks for grad_fn": lambda self, h: h if h.grad_fn is None else h * 2,
    "differentiates": lambda self, h: torch.autograd.grad(h.sin().sum(), h, create_graph=True)[0],
    "checkpoints": lambda self, h: checkpoint(torch.sin, h, use_reentrant=True),
} | {
    function.__name__: function
    for function in (
        hooks_its_own, clamps_unseen, fills_a_view_unseen, fills_a_constant, calls_opaque_unseen,
        lets_opaque_write,
    )
}  # fmt: skip


def compiled(model):
    return split(model, tp=2, mode="train", example_inputs=(torch.ones(4, 8),)).train()


def assert_same_training(model):
    sharded, model = compiled(model), copy.deepcopy(model)
    for x in torch.randn(2, 4, 8):
        want = model(x)
        want.backward()
        assert_near(sharded.train_step(x), want)
    for name, grad in sharded.full_gradients().items():
        assert_near(grad, model.get_parameter(name).grad)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients(name):
    assert_same_training(Model(FUNCTIONS[name]))


def test_each_hook_of_an_opaque_module_runs_once():
    model = Model(lambda self, h: self.branches(h))
    model.middle.branches.register_forward_pre_hook(lambda _, args: args[0] * 2)
    model.middle.branches.register_forward_hook(lambda _, args, result: result * 3)
    assert_same_training(model)


def test_a_backward_hook_runs():
    model = Model(lambda self, h: h * 2)
    model.middle.register_full_backward_hook(lambda _, grads, __: (-grads[0],))
    assert_same_training(model)


def hooks_its_argument(self, h):
    h.register_hook(torch.neg)
    return h


def remembers(self, h):
    before, self.mean = getattr(self, "mean", 0), h.detach().mean()
    return h + before


@pytest.mark.parametrize(("function", "words"), [(hooks_its_argument, "hooks"), (remembers, "middle.mean")])
def test_refusals(function, words):
    with pytest.raises(fxshard.FxshardError, match=words):
        compiled(Model(function))


def test_a_value_that_is_only_stored_is_no_obstacle():
    def stores(self, h):
        self.latest = h.detach()
        return h

    assert_same_training(Model(stores))


def test_a_counter_is_warned_of():
    def counts(self, h):
        self.calls = getattr(self, "calls", 0) + 1
        return h

    with pytest.warns(fxshard.FxshardWarning, match="middle.calls"):
        compiled(Model(counts)).train_step(torch.ones(4, 8))


def test_a_hook_on_a_weight_is_warned_of():
    model = Model(lambda self, h: h)
    model.first.weight.register_hook(torch.neg)
    with pytest.warns(fxshard.FxshardWarning, match="first.weight"):
        compiled(model)
