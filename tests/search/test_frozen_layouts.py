"""The requests of release 0.1.0 keep their layouts, unless today's cost model shows a better one."""

import hashlib
import json

import numpy as np
import pytest
import transformers

import fxshard
from fxshard.core.graph import info
from fxshard.search import stage_partition
from tests.launch import ROOT

LAYOUTS = json.loads((ROOT / "tests/data/release-0.1/layouts.json").read_text())
DEGREES = ("tp", "pp", "dp", "microbatches", "zero")


def is_faster(new, old):
    return new.step_seconds < old.step_seconds


def needs_less_memory(new, old):
    new_share, old_share = (
        max(rank.peak_bytes / rank.limit_bytes for rank in plan.ranks) for plan in (new, old)
    )
    return new_share < old_share


def alone_fits(new, old):
    return not old.fits


# The requests whose layouts have changed, each with the way in which the new one is better.
CHANGED = {
    "llama gpus=3 gpu=a100-80gb mode=generate batch=4 seq=256 beams=3": is_faster,
    "gptj gpus=2 gpu=t4 pp=2 mode=generate new_tokens=256": is_faster,
    "llama gpus=3 gpu=t4 memory=8GiB,4GiB,4GiB objective=memory": needs_less_memory,
    "llama gpus=4 gpu=t4 mode=train batch=32 seq=1024 memory=3GiB": alone_fits,
    "llama gpus=16 gpu=h100-80gb mode=train batch=32 seq=1024 objective=memory": needs_less_memory,
    "llama gpus=10 gpu=v100-16gb mode=train batch=32 seq=1024 objective=time": is_faster,
    "gpt2 gpus=4 gpu=v100-16gb mode=train tp=2 pp=2 recompute=full": is_faster,
    "gptj gpus=10 gpu=v100-16gb mode=generate gpus_per_node=10 objective=time": is_faster,
    "t5 gpus=4 gpu=v100-16gb mode=train pp=4 batch=16 seq=256": is_faster,
    "roberta gpus=4 gpu=t4 mode=train task=classify batch=64 seq=128 zero=1": is_faster,
}


def layout_of(plan):
    placements = [(name, p.stages, p.dim, p.ranges) for name, p in plan.weights.items()]
    return {
        **{name: getattr(plan, name) for name in DEGREES},
        "recomputed": list(plan.recomputed),
        "stages_begin_at": [stage.modules[0] for stage in plan.stages],
        "placements": hashlib.sha256(json.dumps(placements).encode()).hexdigest()[:16],
    }


def planned(request, **more_options):
    config = transformers.AutoConfig.for_model(**LAYOUTS["models"][request["model"]])
    return fxshard.plan(config, **request["options"] | more_options)


def planned_as_released(frozen, monkeypatch):
    """Return today's forecast for the release's degrees and boundaries. Recomputation is chosen anew."""

    def released_boundaries(model, pp):
        paths = [f"{info(read).module or read.target}." for read in model.widest.graph.boundaries.reads]
        return np.array(
            [
                next(read for read, path in enumerate(paths) if path.startswith(f"{module}."))
                for module in frozen["layout"]["stages_begin_at"]
            ]
        )

    monkeypatch.setattr(stage_partition, "candidate_boundaries", released_boundaries)
    monkeypatch.setattr("fxshard.search.planner.advise", lambda *_: ())  # adapters rename the modules
    try:
        plan = planned(frozen, schedule="1f1b", **{name: frozen["layout"][name] for name in DEGREES})
    except fxshard.DoesNotFit as error:
        return error.plan
    assert layout_of(plan)["placements"] == frozen["layout"]["placements"]
    return plan


def describe(request):
    return " ".join([request["model"], *(f"{name}={value}" for name, value in request["options"].items())])


@pytest.mark.parametrize("frozen", LAYOUTS["requests"], ids=describe)
def test_a_request_keeps_its_layout_or_gets_a_better_one(frozen, monkeypatch):
    new = planned(frozen)
    if describe(frozen) not in CHANGED:
        assert layout_of(new) == frozen["layout"]
        return
    old = planned_as_released(frozen, monkeypatch)
    assert new.fits and CHANGED[describe(frozen)](new, old)
