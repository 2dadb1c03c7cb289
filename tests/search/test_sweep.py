"""Several counts of GPUs from one trace."""

import json
from dataclasses import replace

import pytest

import fxshard
from fxshard import api
from fxshard.cli import main
from tests.search.test_plans import config

TRAINING = {"gpu": "cpu", "mode": "train", "seq": 64, "batch": 4, "objective": "time", "memory": "60MiB"}


def model():
    return config(layers=1, hidden=512, vocab=200, heads=4)


def test_each_count_has_the_plan_that_it_gets_alone_from_one_trace(monkeypatch):
    traces, trace_workload = [], api.trace_workload
    monkeypatch.setattr(api, "trace_workload", lambda *args: traces.append(args) or trace_workload(*args))
    sweep = fxshard.sweep(model(), "1-4", **TRAINING)
    assert len(traces) == 1
    assert sweep.fewest_that_fit == 2 and "GPU 0 needs" in sweep.rows[0].reason
    alone = fxshard.plan(model(), gpus=3, **TRAINING)
    stages = tuple(replace(stage, memory_rank=None, memory_by_module=()) for stage in alone.stages)
    assert sweep.plans[3] == replace(alone, stages=stages, alternatives=())
    assert fxshard.Plan.from_dict(sweep.plans[3].to_dict()) == sweep.plans[3]
    with pytest.raises(fxshard.FxshardError, match="is a sweep"):
        fxshard.Plan.from_dict(sweep.to_dict())


def test_pins_rule_counts_out_and_raise_the_default_batch_for_all():
    sweep = fxshard.sweep(model(), [2, 3, 10], gpu="cpu", tp=1, pp=2, microbatches=2, seq=16)
    assert sweep.rows[1].plan is None and "does not divide gpus=3" in sweep.rows[1].reason
    assert [plan.request.workload.batch for plan in sweep.plans.values()] == [10, 10]
    assert "batch" not in sweep.plans[2].request.assumed


def test_a_count_takes_the_first_of_a_list_of_gpus():
    sweep = fxshard.sweep(model(), "2,4", gpu="cpu", memory="2GiB,2x1GiB", tp=1, seq=16)
    assert sweep.plans[2].request.cluster.limits_bytes == (2**31, 2**30)
    assert "3 limits for 4 gpus" in sweep.rows[1].reason


def test_the_command_writes_json_and_a_page_and_advises_if_no_count_fits(tmp_path, capsys):
    model().save_pretrained(tmp_path)
    saved, page = tmp_path / "sweep.json", tmp_path / "sweep.html"
    flags = [
        "--gpus",
        "1..2",
        "--gpu",
        "cpu",
        "--tp",
        "1",
        "--dp",
        "1",
        "--pp",
        "2",
        "--batch",
        "1",
        "--seq",
        "16",
        "--dtype",
        "bf16",
        "--memory",
        "1kB",
    ]
    with pytest.raises(SystemExit) as end:
        main(["plan", str(tmp_path), *flags, "--json", "-o", str(saved), "--html", str(page)])
    document = json.loads(capsys.readouterr().out)
    assert end.value.code == 1 and document == json.loads(saved.read_text())
    assert [(row["gpus"], row["fits"], bool(row.get("advice"))) for row in document["rows"]] == [
        (1, False, False),
        (2, False, True),
    ]
    assert "What would fit" in page.read_text()
    with pytest.raises(fxshard.FxshardError, match="is a sweep"):
        fxshard.Plan.load(saved)
