"""The test that rules out configurations without pricing runs, against every layout that it stands for."""

import math
from dataclasses import replace
from itertools import combinations
from operator import attrgetter

import pytest
import torch
from torch import nn

from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.search.bounds import may_take
from fxshard.search.floors import Floors
from fxshard.search.recomputation import recompute_to_fit
from fxshard.search.stage_partition import candidate_boundaries, least_memory
from tests.search.spaces import space_of

ROWS, WIDTH = 8, 1024


class Blocks(nn.Module):
    """Residual MLPs whose activations are far larger than their weights."""

    def __init__(self):
        super().__init__()
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, hidden, False), nn.GELU(), nn.Linear(hidden, WIDTH, False))
            for hidden in (8192, 6144, 8192)
        )

    def forward(self, x):
        for mlp in self.mlps:
            x = x + mlp(x)
        return {"loss": x.mean()}


def three_stages(microbatches, zero, loop):
    """Return the space, and a configuration with two replicas."""
    with torch.device("meta"):
        model = Blocks()
    example = (torch.ones(1, 1, 1).expand(ROWS, 2**15, WIDTH),)
    space, request = space_of(model, example, gpus=6, gpu="a100-80gb", mode="train", loop=loop)
    return space, ParallelConfig.uniform(request, 1, 3, 2, microbatches, zero)


def with_least_memory(space, config, share):
    """Return the configuration on GPUs that have a share of what its leanest layout needs."""
    nbytes = int(share * least_memory(space.pipeline_model(config), config).peak_bytes.max())
    cluster = replace(config.request.cluster, limits_bytes=(nbytes,) * 6)
    return replace(config, request=replace(config.request, cluster=cluster))


@pytest.mark.parametrize(("microbatches", "zero", "loop"), [(2, 3, "train_step"), (4, 0, "backward")])
def test_a_layout_that_must_recompute_is_not_ruled_out(microbatches, zero, loop):
    space, config = three_stages(microbatches, zero, loop)
    config, model = with_least_memory(space, config, 1.001), space.pipeline_model(config)
    inner_boundaries = combinations(candidate_boundaries(model, 3)[1:], 2)
    layouts = (recompute_to_fit(model, config, (0, *inner)) for inner in inner_boundaries)
    best = min((layout for layout in layouts if layout.fits), key=attrgetter("step_s"))
    floors, leanest = Floors(space, config.request), replace(config, microbatches=ROWS // 2, zero=3)
    assert best.recomputed.any()
    assert may_take(space, config, best.step_s) and not may_take(space, config, best.step_s / 2)
    assert floors.may_take(config, best.step_s)
    assert floors.may_take(leanest, best.step_s, any_microbatches=True)
    assert floors.of_config(leanest, any_microbatches=True) <= best.step_s


def test_stages_with_room_for_their_weights_but_not_their_activations_are_ruled_out():
    space, config = three_stages(1, 0, "train_step")
    config = with_least_memory(space, config, 0.14)
    assert Floors(space, config.request).utilisation(config) < 1 and not may_take(space, config, math.inf)
