"""Stages of different widths and idle ranks, against the unsplit model. Most runs in one process too."""

from dataclasses import replace
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import fxshard
from fxshard.runtime.params import tied_gradients
from tests.distributed.backward_passes import Tower
from tests.distributed.kept_weights import assert_trains_alike
from tests.models import split
from tests.small_modules import rows

# Uneven and overlapping ranges of the tied weight's ten rows, by the width of a stage.
TIED_RANGES = {1: (((0, 10),),), 2: (((0, 7),), ((4, 10),)), 3: (((0, 2), (8, 10)), (), ((2, 8),))}


def with_idle_ranks(plan, *idle_ranks):
    """Return a plan with other ranks idle than the planner chose."""
    assert plan.idle == len(idle_ranks)
    working = (rank for rank in plan.ranks if rank.stage is not None)
    idle = (rank for rank in plan.ranks if rank.stage is None)
    ranks = tuple(replace(next(idle if n in idle_ranks else working), rank=n) for n in range(plan.gpus))
    stages = tuple(replace(stage, memory_rank=None, memory_by_module=()) for stage in plan.stages)
    return replace(plan, ranks=ranks, stages=stages, idle_ranks=idle_ranks)


def tower_plan(widths, dp=1, idle_ranks=(), **options):
    """The tied weight is sharded in other ranges at each width, and its bias is whole on both stages."""
    gpus = sum(widths) * dp + len(idle_ranks)
    layout = {"gpus": gpus, "tp": widths, "dp": dp, "idle": len(idle_ranks), "microbatches": 2}
    plan = fxshard.plan(Tower(), mode="train", example_inputs=(rows(),), **layout | options)
    tied, bias = plan.weights["first.0.weight"], plan.weights["first.0.bias"]
    assert set(tied.stages) == {0, len(widths) - 1}
    ranges, *other_ranges = (TIED_RANGES[width] for width in dict.fromkeys((widths[0], widths[-1])))
    weights = {
        "first.0.weight": replace(tied, dim=0, ranges=ranges, other_ranges=tuple(other_ranges)),
        "first.0.bias": replace(
            bias, stages=tied.stages, blocks=tied.blocks, dim=None, ranges=(), other_ranges=()
        ),
    }
    return with_idle_ranks(replace(plan, weights=plan.weights | weights), *idle_ranks)


def split_tower(plan, devices=None):
    return split(Tower(), plan, devices=devices, example_inputs=(rows(),)).train()


def assert_tower_trains(plan, devices=None):
    """The tied gradient goes in several rounds."""
    sharded, model = split_tower(plan, devices), Tower()
    with mock.patch.object(tied_gradients, "BUCKET_BYTES", 64):
        assert_trains_alike(sharded, model)
    assert_close(sharded.first[0].weight.detach().clone().cpu(), sharded.full_state_dict()["first.0.weight"])
    return sharded


def assert_resumes_under_each(folder, *plans):
    """Each plan takes one step from the checkpoint of the one before it, and the first takes the last."""
    model, settings = Tower(), {"lr": 0.05, "eps": 1e-3}
    plain = torch.optim.AdamW(model.parameters(), **settings)
    models = [split_tower(plan) for plan in plans]
    for step, sharded in enumerate([*models, models[0]]):
        optimizer = torch.optim.AdamW(sharded.parameters(), **settings)
        if step:
            sharded.load_checkpoint(folder, optimizer)
        sharded.train_step(rows())
        model(rows())["loss"].backward()
        for each in (optimizer, plain):
            each.step()
            each.zero_grad()
        assert_close(sharded.full_state_dict(), dict(model.state_dict()), rtol=1e-4, atol=1e-5)
        sharded.save_checkpoint(folder, optimizer)
    return models


def resuming_across_widths(folder):
    """For three ranks. The first plan has the tied weight both sliced and whole."""
    plans = tower_plan((2, 1)), tower_plan((1,), dp=2, idle_ranks=(0,), zero=3)
    _, sharded = assert_resumes_under_each(folder / "widths", *plans)
    if dist.get_rank() == 0:
        assert [x.numel() for each in (sharded, sharded.graphs[0]) for x in each.parameters()] == [0, 0]
        assert list(sharded.state_dict()) == ["scale"]
    sharded.load_state_dict(sharded.state_dict())
    adapted = peft.get_peft_model(sharded, peft.LoraConfig(r=2, target_modules=["head"]))
    assert len(peft.get_peft_model_state_dict(adapted)) == 2
    if dist.get_rank() == 0:
        with pytest.raises(fxshard.FxshardError, match="without state_dict="):
            peft.get_peft_model_state_dict(adapted, dict(adapted.state_dict()))
