"""An MLP with whatever forward pass a test gives it, and comparisons with its split model."""

import copy
import warnings
from contextlib import contextmanager

import torch
from torch import nn
from torch.testing import assert_close

import fxshard
from tests.models import split


class Small(nn.Module):
    def __init__(self, function=lambda self, x: self.mlp(x), **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.mlp = nn.Sequential(nn.Linear(4, 10), nn.Tanh(), nn.Linear(10, 4))
        self.register_buffer("table", torch.rand(4))
        self.function = function
        for name, attribute in attributes.items():
            setattr(self, name, attribute)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def rows(count=5, length=3):
    return torch.randn(count, length, 4, generator=torch.Generator().manual_seed(100 * count + length))


def compiled(model, *example, **layout):
    layout = layout or {"tp": 2, "microbatches": 2}
    return split(model, mode="train", example_inputs=example or (rows(),), **layout)


def assert_same_calls(model, *calls, sharded=None, **layout):
    """Compare results, gradients and buffers. Each call is a tensor or a tuple of arguments."""
    calls = [call if isinstance(call, tuple) else (call,) for call in calls or [rows()]]
    sharded = sharded or compiled(model, *copy.deepcopy(calls[0]), **layout)
    for call in calls:
        arguments = copy.deepcopy(call), copy.deepcopy(call)
        got, want = sharded(*arguments[0]), model(*arguments[1])
        assert_close(got, want, equal_nan=True)
        assert_close(*([x for x in each if torch.is_tensor(x)] for each in arguments), equal_nan=True)
        if torch.is_tensor(want) and want.requires_grad and want.isfinite().all():
            (got.sin().sum() + want.sin().sum()).backward()
    wanted = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert_close({name: sharded.full_gradients()[name] for name in wanted}, wanted, atol=1e-4, rtol=1e-4)
    assert_close(sharded.full_state_dict(), dict(model.state_dict()))
    return sharded


def traces_of(sharded):
    return sharded._engine.programs.traced


@contextmanager
def without_warnings():
    with warnings.catch_warnings(action="error", category=fxshard.FxshardWarning):
        yield
