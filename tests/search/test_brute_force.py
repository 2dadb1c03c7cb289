"""The whole search, with widths and idle GPUs, against brute force and against itself on fewer GPUs."""

from dataclasses import replace
from itertools import combinations, pairwise, product

import pytest
import torch
from torch import nn

import fxshard
from fxshard.cost_model.estimate import TIE
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.search.bounds import lower_bound, may_take
from fxshard.search.branch_and_bound import search
from fxshard.search.floors import Floors
from fxshard.search.recomputation import recompute_to_fit
from fxshard.search.stage_partition import allowed_beginnings, candidate_boundaries
from tests.search.spaces import space_of


class Mlps(nn.Module):
    """Residual MLPs of unequal sizes."""

    def __init__(self, width, hidden_widths):
        super().__init__()
        self.mlps = nn.ModuleList(
            nn.Sequential(
                nn.Linear(width, hidden, bias=False, device="meta"),
                nn.ReLU(),
                nn.Linear(hidden, width, bias=False, device="meta"),
            )
            for hidden in hidden_widths
        )

    def forward(self, x):
        for mlp in self.mlps:
            x = x + mlp(x)
        return {"loss": x.mean()}


def every_config(request):
    """Yield all whose tensor groups are within nodes, without asking the search what it would try."""
    gpus, node_size, batch = request.cluster.gpus, request.cluster.gpus_per_node, request.workload.batch
    for pp, dp in product(range(1, gpus + 1), range(1, batch + 1)):
        for widths in product(range(1, node_size + 1), repeat=pp):
            idle_ranks = tuple(range(sum(widths) * dp, gpus))
            for microbatches in range(1, batch // dp + 1) if sum(widths) * dp <= gpus else ():
                config = ParallelConfig(request, widths, dp, microbatches, 0, idle_ranks=idle_ranks)
                groups = [group for mesh in config.pipeline.meshes for group in mesh.ranks]
                if all(group[0] // node_size == group[-1] // node_size for group in groups):
                    yield config


def every_layout(space, config):
    model = space.pipeline_model(config)
    candidates = candidate_boundaries(model, config.pp)
    may_begin = allowed_beginnings(model, config, candidates)
    for inner in combinations(range(1, len(candidates)), config.pp - 1):
        if all(may_begin[stage][index] for stage, index in enumerate(inner, 1)):
            yield recompute_to_fit(model, config, (0, *map(int, candidates[list(inner)])))


@pytest.mark.parametrize(
    ("gpus", "mode", "tokens", "memory", "widths"),
    [(4, "infer", 8, "80GiB", (3,)), (3, "infer", 8, "11.5GiB", (2, 1)), (3, "train", 2048, "42GiB", (2, 1))],
)
def test_the_search_finds_the_fastest_of_all_layouts(gpus, mode, tokens, memory, widths):
    """The last GPU is in another node. It stays idle, or is a stage of its own where memory needs it."""
    options = {"gpus": gpus, "gpus_per_node": gpus - 1, "gpu": "a100-80gb", "memory": memory, "mode": mode}
    options |= {"objective": "time", "zero": 0, "recompute": "none"}
    options |= {"schedule": "1f1b"} if mode == "train" else {}
    example = (torch.ones(1, 1, 1).expand(2, tokens, 8192),)
    space, request = space_of(Mlps(8192, [131072, 98304, 114688]), example, **options)
    best, floors, step_seconds = search(space, request).best, Floors(space, request), []
    for config in every_config(request):
        layouts = [layout for layout in every_layout(space, config) if layout.fits]
        working = gpus - len(config.idle_ranks)
        bounds = floors.of_count(working), floors.of_config(config), lower_bound(space, config).step_s
        assert all(max(bounds) <= layout.step_s * TIE for layout in layouts)
        assert all(floors.utilisation(config) <= layout.utilisation for layout in layouts)
        if layouts:
            least_s = min(layout.step_s for layout in layouts)
            assert floors.may_take(config, least_s) and may_take(space, config, least_s)
            assert config.pp == 1 or not may_take(space, config, least_s / 2)
        step_seconds += [layout.step_s for layout in layouts]
    assert best.fits and best.step_s == pytest.approx(min(step_seconds))
    assert best.config.widths == widths


def test_a_gpu_that_makes_room_for_the_headroom_does_not_slow_a_step():
    """Two GPUs fit only without headroom. The third is in another node, so a layout with it is slower."""
    model, example = Mlps(4096, [32768] * 3), (torch.ones(1, 1, 1).expand(1, 64, 4096),)
    options = {"example_inputs": example, "gpu": "a100-80gb", "gpus_per_node": 2, "objective": "time"}
    options["memory"] = max(rank.peak_bytes for rank in fxshard.plan(model, gpus=2, **options).ranks) + 1
    plans = fxshard.sweep(model, "2-4", **options).plans
    assert all(more.step_seconds <= fewer.step_seconds for fewer, more in pairwise(plans.values()))
    assert plans[3].fits and plans[3].idle_ranks == (2,)
    assert any("Nothing as fast fits" in finding.message for finding in plans[3].findings)
    assert fxshard.plan(model, gpus=3, idle=0, **options).step_seconds > plans[2].step_seconds
    alone = fxshard.plan(model, gpus=3, **options)
    assert replace(alone, stages=plans[3].stages, alternatives=()) == plans[3]
