"""A small model for torch.compile, and a backend for it that needs no C++ compiler."""

import contextlib

import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

from tests.small_modules import without_warnings


class Noisy(nn.Module):
    """Its dropout is on a tensor that the ranks share. The loss leaves one head out."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gain = nn.Parameter(torch.rand(6))
        self.up, self.down, self.spare = nn.Linear(6, 11), nn.Linear(11, 6), nn.Linear(6, 2)

    def forward(self, x):
        hidden = self.down(self.up(nn.functional.dropout(x * self.gain, 0.3)).tanh())
        return {"loss": (hidden * x).sin().mean(), "spare": self.spare(hidden).tanh()}


@contextlib.contextmanager
def compiled_graphs():
    """Give the list of the graphs that are compiled. Falling back to eager ops is an error."""
    graphs = []

    def backend(module, inputs):
        graphs.append(module.graph)
        return aot_eager(module, inputs)

    with torch.compiler.set_stance(force_backend=backend), without_warnings():
        yield graphs


def assert_same_step(compiled, eager, x, ordinary=False):
    """Two split models draw the same masks, and so have the same loss and gradients."""
    outcomes = []
    for each in (compiled, eager):
        torch.manual_seed(len(x))
        each.train().zero_grad()
        loss = each(x)["loss"] if ordinary else each.train_step(x)
        if ordinary:
            loss.backward()
        outcomes.append([loss, *(weight.grad for weight in each.parameters())])
    torch.testing.assert_close(*outcomes)
