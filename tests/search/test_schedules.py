"""The search among schedules."""

from dataclasses import replace

import torch
import transformers

import fxshard
from fxshard.core.pass_orders import ZERO_BUBBLE, interleaved
from fxshard.cost_model.estimate import TIE
from fxshard.search.bounds import lower_bound, may_take
from fxshard.search.branch_and_bound import configs_of, search
from fxshard.search.floors import Floors
from tests.search.spaces import space_of
from tests.search.test_brute_force import Mlps

MODEL = Mlps(8192, [32768] * 6)
EXAMPLE = (torch.ones(1, 1, 1).expand(4, 2048, 8192),)
OPTIONS = {"gpus": 3, "gpus_per_node": 2, "gpu": "a100-80gb", "mode": "train"}


def test_the_bounds_hold_under_every_schedule_and_the_search_finds_the_fastest():
    space, request = space_of(MODEL, EXAMPLE, **OPTIONS, memory="24GiB", objective="time", zero=0)
    best, floors, found = search(space, request).best, Floors(space, request), []
    for plain in configs_of(space, request):
        orders = [ZERO_BUBBLE, interleaved(2), interleaved(4)] if plain.pp > 1 else []
        for config in [plain, *(replace(plain, schedule=order) for order in orders)]:
            if layout := space.least_time(config):
                assert max(floors.of_config(config), lower_bound(space, config).step_s) <= layout.step_s * TIE
                assert floors.may_take(config, layout.step_s) and may_take(space, config, layout.step_s)
                found.append(layout)
    assert {layout.config.schedule.name for layout in found} == {"1f1b", "zero-bubble", "interleaved"}
    assert not best.config.schedule.is_plain and best.step_s <= min(layout.step_s for layout in found) * TIE


def test_by_default_another_schedule_must_gain_more_than_the_slack():
    def planned(**options):
        return fxshard.plan(MODEL, example_inputs=EXAMPLE, **OPTIONS, pp=3, microbatches=4, **options)

    chosen, plain = planned(), planned(schedule="1f1b")
    assert chosen.format == 2 and chosen.step_seconds < plain.step_seconds / 1.1
    assert plain.format == 1 and planned(slack=1).schedule == "1f1b"
    pinned = planned(schedule="zero-bubble", recompute="full")
    assert any("puts no gradient off" in finding.message for finding in pinned.findings)


def test_the_bound_of_an_interleaved_layout_sees_what_its_microbatches_in_flight_must_recompute():
    model = transformers.LlamaConfig(num_hidden_layers=16, dtype="bfloat16")
    options = {"gpus": 4, "pp": 4, "microbatches": 8, "schedule": "interleaved", "batch": 8, "seq": 2048}
    roomy_s = {}
    for memory in ("80GiB", "14GiB", "12GiB"):
        space, request = space_of(model, None, **options, gpu="a100-80gb", mode="train", memory=memory)
        for config in configs_of(space, request):
            step_s = space.least_time(config).step_s
            assert may_take(space, config, step_s) and Floors(space, request).may_take(config, step_s)
            roomy_s.setdefault(config.schedule, step_s)
    assert not may_take(space, config, roomy_s[config.schedule])
