"""A residual MLP, sharded unevenly over two ranks as in Megatron, for the tests that read its graphs."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

from fxshard.core.plan import Placement
from fxshard.core.sharding import make_shard
from fxshard.frontend.load.meta_model import meta_copy
from fxshard.frontend.trace.tracer import describe_call, trace
from fxshard.passes.lower import StageAssignment

RANGES = (((0, 4),), ((4, 7),))
SHARDINGS = {"up.weight": make_shard(0, 7, 1, RANGES), "down.weight": make_shard(1, 7, 1, RANGES)}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(3), nn.Linear(3, 7, bias=False), nn.Linear(7, 3)

    def forward(self, x, labels=None):
        x = self.norm(x)
        x = x + self.down(self.up(x).relu())
        return x if labels is None else F.cross_entropy(x, labels)


def traced(with_loss=False):
    args = (torch.ones(5, 3), torch.zeros(5, dtype=torch.long)) if with_loss else (torch.ones(5, 3),)
    return trace(meta_copy(Block()), describe_call(args, {}, grad=True, loss_only=with_loss)).trace


def on_stages(*stages, tp=2, recomputed=False):
    """Put the four weights on these stages, all in one block."""
    names = ["norm.weight", "up.weight", "down.weight", "down.bias"]
    weights = {name: Placement((), (stage,), (0,)) for name, stage in zip(names, stages, strict=True)}
    return StageAssignment((tp,) * (max(stages) + 1), weights, {}, frozenset({0} if recomputed else ()))


def on_widths():
    """The boundary is inside the MLP, between stages of two and of three ranks."""
    assignment = on_stages(0, 0, 1, 1)
    weights = assignment.weights | {
        "up.weight": Placement((7, 3), (0,), (0,), 0, RANGES),
        "down.weight": Placement((3, 7), (1,), (0,), 1, (((0, 3),), ((3, 5),), ((5, 7),))),
    }
    return replace(assignment, widths=(2, 3), weights=weights)
