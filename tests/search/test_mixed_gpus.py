"""GPUs of different speeds: what each gets, the search against brute force, and the numbers."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import fxshard
from fxshard.search import stage_partition
from fxshard.search.bounds import lower_bound
from fxshard.search.branch_and_bound import configs_of, search
from fxshard.search.floors import Floors
from fxshard.search.recomputation import recompute_to_fit
from fxshard.search.space import SearchSpace
from tests.distributed import mixed_gpus
from tests.search.spaces import space_of

SAMPLE = Path(__file__).parents[1] / "data" / "plan-format-2-mixed.json"


def mlps(layers, rows):
    """Return a module that is bound by the GPUs' work, and its inputs."""
    with torch.device("meta"):
        blocks = (
            nn.Sequential(nn.Linear(1024, 65536, False), nn.Tanh(), nn.Linear(65536, 1024, False))
            for _ in range(layers)
        )
        module = nn.Sequential(*blocks)
    return module, (torch.ones(rows, 256, 1024),)


def plan_for(gpu, layers=1, rows=24, **options):
    module, example = mlps(layers, rows)
    return fxshard.plan(module, gpu=gpu, example_inputs=example, objective="time", **options)


def every_layout(space, config):
    model = space.pipeline_model(config)
    candidates = stage_partition.candidate_boundaries(model, config.pp)[1:]
    inner_boundaries = itertools.combinations(candidates, config.pp - 1)
    return [recompute_to_fit(model, config, (0, *inner)) for inner in inner_boundaries]


def assert_search_is_exact(space, request):
    """Each floor is asked for before and after the configuration's graphs are lowered."""
    floors, layouts = Floors(space, request), []
    configs = list(configs_of(space, request))
    for config, rough_s in zip(configs, list(map(floors.of_config, configs))):
        bound, count_s = lower_bound(space, config), floors.of_count(len(config.pipeline.coordinates))
        for layout in every_layout(space, config):
            assert max(count_s, rough_s, floors.of_config(config), bound.step_s) <= layout.step_s * (1 + 1e-9)
            assert bound.utilisation <= layout.utilisation * (1 + 1e-9)
            assert bound.comm_bytes <= layout.comm_bytes * (1 + 1e-9)
            layouts.append(layout)
    best = search(SearchSpace(space.traced, request), request).best
    assert best.step_s == pytest.approx(min(layout.step_s for layout in layouts if layout.fits))
    return configs


@pytest.mark.parametrize(
    ("gpu", "mode"), [("rtx-3090,2xrtx-4090", "train"), ("l40s,a100-40gb,2xh100-80gb", "infer")]
)
def test_the_search_against_brute_force(gpu, mode):
    options = {"gpu": gpu, "mode": mode, "objective": "time", "microbatches": 2, "zero": 0}
    configs = assert_search_is_exact(*space_of(*mlps(2, rows=8), **options))
    assert any(config.row_shares for config in configs) and any(config.capacities for config in configs)


def test_a_faster_stage_gets_more_layers():
    plan = plan_for("rtx-3090,rtx-4090", layers=3, pp=2)
    assert [stage.modules for stage in plan.stages] == [("0",), ("1", "2")]


def test_faster_replicas_get_more_rows_as_far_as_they_have_the_memory():
    plan = plan_for("rtx-3090,2xrtx-4090", dp=3, mode="train")
    assert plan.row_shares == (4, 10, 10)
    options = {"dp": 3, "mode": "train", "microbatches": 1, "recompute": "none", "zero": 0, "headroom": 0}
    even_bytes = plan_for("rtx-4090", gpus=3, **options).ranks[0].peak_bytes
    plan = plan_for("rtx-3090,2xrtx-4090", memory=even_bytes, **options)
    assert plan.fits and not plan.row_shares


def test_a_gpu_that_does_not_work_changes_no_price():
    mixed, alike = plan_for("2xh100-80gb,t4", idle=1), plan_for("2xh100-80gb")
    assert mixed.idle_ranks == (2,) and mixed.step_seconds == alike.step_seconds
    assert mixed.ranks[0].memory == alike.ranks[0].memory
    assert (mixed.format, alike.format) == (2, 1)
    assert plan_for("rtx-3090,2xrtx-4090", rows=2, idle=1).idle_ranks == (0,)  # though it is the largest


@pytest.mark.parametrize("check", [mixed_gpus.more_heads_and_rows, mixed_gpus.stages_with_their_own_shards])
def test_the_numbers_are_the_unsplit_model_s(check, tmp_path):
    check(tmp_path)


def test_the_frozen_sample_loads():
    plan = fxshard.Plan.load(SAMPLE)
    assert (plan.format, plan.row_shares) == (2, (10, 10, 4))
    assert plan.request.cluster.spelled == "2xrtx-4090,rtx-3090"


@pytest.mark.parametrize(
    ("field", "value"),
    [("row_shares", [10, 14]), ("row_shares", [12, 12, 0]), ("profile_of_rank", [0, 0, 2]), ("profiles", [])],
)
def test_a_damaged_sample_is_refused(field, value):
    data = json.loads(SAMPLE.read_text())
    (data if field == "row_shares" else data["request"]["cluster"])[field] = value
    with pytest.raises(fxshard.FxshardError, match=field):
        fxshard.Plan.from_dict(data)
