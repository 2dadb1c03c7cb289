"""The explanation of a count that is not even, held against the plans that it speaks of."""

from rich.console import Console

import fxshard
from fxshard.core.units import format_layout, format_seconds
from fxshard.visualize.page import html_page
from tests.search.test_plans import config

ONE_ROW = {"gpu": "t4", "gpus_per_node": 2, "batch": 1, "seq": 2048, "objective": "time"}


def plan_for(**options):
    return fxshard.plan(config(layers=1, hidden=4096, vocab=200, heads=4), **ONE_ROW | options)


def messages(plan):
    return {finding.kind: finding.message for finding in plan.findings}


def test_idle_gpus_are_explained_by_the_plan_that_uses_all():
    plan, on_all, even = plan_for(gpus=3), plan_for(gpus=3, idle=0), plan_for(gpus=2)
    said = messages(plan)
    assert plan.idle_ranks == (2,)
    assert "do not divide the 4 heads or the batch's 1 row" in said["uneven-count"]
    assert said["idle-gpus"].startswith("GPU 2 stays idle: it is across the network")
    layout, seconds = format_layout(on_all.widths, on_all.dp), format_seconds(on_all.step_seconds)
    assert f"({layout}) would take {seconds}" in said["idle-gpus"]
    assert f"is 2 (tp 2), at {format_seconds(even.step_seconds)}" in said["even-count"]
    assert "just as fast, so a step costs 50% more GPU time" in said["even-count"]
    assert not {"uneven-count", "even-count", "idle-gpus"} & set(messages(even))

    console = Console(width=400)
    with console.capture() as terminal:
        console.print(plan)
    for report in (terminal.get(), html_page(plan)):
        phrases = "3 GPUs are used", "do not divide", "one tensor group", "stays idle", "nearest even count"
        places = [report.index(phrase) for phrase in (*phrases, "Memory per GPU")]
        assert places == sorted(places)


def test_pinned_widths_are_set_beside_equal_stages_and_pinned_equal_ones_are_not():
    said = messages(plan_for(gpus=3, tp=(2, 1)))
    equal = plan_for(gpus=3, pp=3)
    assert f"(pp 3) would take {format_seconds(equal.step_seconds)}" in said["uneven-count"]
    assert "different widths, 2+1: a stage of 2 GPUs holds" in said["uneven-layout"]
    assert said["even-count"].endswith("With no pinned degrees or idle GPUs, more GPUs are never slower.")
    assert not {"uneven-count", "even-count"} & set(messages(equal))


def test_a_count_is_not_even_just_because_it_fills_its_one_node():
    assert "uneven-count" in messages(plan_for(gpus=3, gpus_per_node=3, tp=(2, 1)))
