"""Stages of different widths and idle GPUs in one process. tests/distributed has them under torchrun."""

import json

import fxshard
from tests.distributed.any_count import assert_resumes_under_each, assert_tower_trains, tower_plan
from tests.distributed.kept_weights import kept_in_every_way
from tests.launch import ROOT
from tests.models import assert_same_gradients, batch, build, split

SAMPLE = ROOT / "tests/data/plan-format-2-widths.json"


def test_every_keeping_trains_across_widths():
    assert_tower_trains(kept_in_every_way(tower_plan((3, 2), dp=2, idle_ranks=(0, 4))))


def test_a_checkpoint_resumes_under_other_widths(tmp_path):
    plans = tower_plan((3, 1, 2)), tower_plan((2, 3), idle_ranks=(3,))
    assert_resumes_under_each(tmp_path, *plans)


def test_a_stored_plan_with_widths_and_an_idle_gpu_still_runs():
    plan, model = fxshard.Plan.load(SAMPLE), build("gpt2", n_layer=1)
    assert plan.format == json.loads(SAMPLE.read_text())["format"] == 2
    assert (plan.gpus, plan.widths, plan.idle_ranks) == (6, (3, 2), (5,))
    sharded = split(model, plan)
    rows_of_the_table = [
        sum(len(x) for name, x in graph.named_parameters() if name == "transformer.wte.weight")
        for graph in sharded.graphs.values()
    ]
    assert rows_of_the_table == [34, 34, 33, 51, 50, 0]
    assert_same_gradients(sharded, model, batch("gpt2", labels=True))
