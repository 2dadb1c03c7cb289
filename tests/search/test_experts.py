"""The ways to divide a mixture's experts: their prices by hand, and the search's choice among them."""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
import transformers

import fxshard
from fxshard.cost_model.estimate import TIE
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.search.bounds import least_plain_seconds, lower_bound, may_take
from fxshard.search.branch_and_bound import search
from fxshard.search.floors import Floors
from tests.search.spaces import space_of
from tests.search.test_brute_force import every_layout

HIDDEN, SLOTS, ROWS, LENGTH, ITEMSIZE = 1024, 2, 4, 512, 2
OPTIONS = {"gpu": "h100-80gb", "mode": "train", "batch": ROWS, "seq": LENGTH, "executor": "torchrun"}


def mixture(experts, width):
    return transformers.MixtralConfig(
        num_hidden_layers=1,
        vocab_size=256,
        hidden_size=HIDDEN,
        intermediate_size=width,
        num_local_experts=experts,
        num_experts_per_tok=SLOTS,
        dtype="bfloat16",
    )


@cache
def on_four_gpus(experts, width):
    return space_of(mixture(experts, width), gpus=4, objective="time", **OPTIONS)


def priced(tp=1, zero=0, recomputes=False, **ways):
    space, request = on_four_gpus(10, 8192)
    config = ParallelConfig(request, (tp,), 4 // tp, 1, zero, **ways)
    model = space.pipeline_model(config)
    return model.estimate(config, (0,), np.full(model.block_count, recomputes))


@pytest.mark.parametrize(("tp", "whole_experts", "owned"), [(1, False, 3), (2, True, 3), (2, False, 5 / 2)])
def test_a_replica_keeps_its_own_experts_and_sends_rows_for_their_gradients(tp, whole_experts, owned):
    """Of 10 experts the fullest of 4 ranks has 3, or a half of each of 5."""
    dp, expert_bytes = 4 // tp, 3 * HIDDEN * 8192 * ITEMSIZE
    plain, divided = (priced(tp, whole_experts=whole_experts, expert_parallel=each) for each in (False, True))
    spared_bytes = (10 / tp - owned) * expert_bytes
    for part in ("weights", "gradients"):
        before, after = (getattr(layout.stages[0].memory, part)[0] for layout in (plain, divided))
        assert before - after == pytest.approx(spared_bytes)
    rows = ROWS / dp * LENGTH * SLOTS / (tp if whole_experts else 1)
    all_to_all_bytes = rows * HIDDEN * ITEMSIZE * (dp - 1) / dp
    all_reduce_bytes = 10 / tp * expert_bytes * 2 * (dp - 1) / dp
    sent_bytes = divided.sent_bytes[0, 0, 0]
    others_bytes = plain.sent_bytes[0, 0, 0] - all_reduce_bytes
    assert sent_bytes - others_bytes == pytest.approx(4 * all_to_all_bytes, rel=1e-3)
    again = priced(tp, recomputes=True, whole_experts=whole_experts, expert_parallel=True)
    assert again.sent_bytes[0, 0, 0] - sent_bytes == pytest.approx(2 * all_to_all_bytes, rel=1e-3)


def test_zero_does_not_divide_a_replicas_own_experts_again():
    own_bytes = 3 * 3 * HIDDEN * 8192 * ITEMSIZE
    whole, by_zero_1, by_zero_3 = (priced(zero=z, expert_parallel=True).stages[0].memory for z in (0, 1, 3))
    assert by_zero_1.optimizer >= 2 * own_bytes
    assert by_zero_3.weights - own_bytes == pytest.approx((whole.weights - own_bytes) / 4, rel=1e-3)


def test_a_balancing_loss_in_microbatches_pays_for_its_first_pass():
    config = mixture(4, 256)
    config.output_router_logits = True
    space, request = space_of(config, gpus=1, **OPTIONS)

    def forward_seconds(batch, microbatches):
        sized = replace(request, workload=replace(request.workload, batch=batch))
        return space.least_time(ParallelConfig(sized, (1,), 1, microbatches, 0)).stages[0].forward_s

    assert forward_seconds(4, microbatches=2) == pytest.approx(
        2 * forward_seconds(2, microbatches=1), rel=0.01
    )


def test_the_search_finds_the_fastest_of_all_ways():
    space, request = on_four_gpus(10, 8192)
    request = replace(request, pins=replace(request.pins, idle=0))
    floors, step_seconds = Floors(space, request), {}
    arrangements = [((1,), 4), ((2,), 2), ((4,), 1), ((1, 1), 2)]
    for (widths, dp), microbatches, zero, *ways in product(arrangements, (1, 2), (0, 1, 3), *[(0, 1)] * 2):
        whole_experts, expert_parallel = map(bool, ways)
        if microbatches * dp > ROWS or (dp == 1 and (zero or expert_parallel)):
            continue
        config = ParallelConfig(request, widths, dp, microbatches, zero)
        config = replace(config, whole_experts=whole_experts, expert_parallel=expert_parallel)
        layouts, bound = list(every_layout(space, config)), lower_bound(space, config)
        for layout in layouts:
            assert max(floors.of_config(config), bound.step_s) <= layout.step_s * TIE
            assert max(floors.utilisation(config), bound.utilisation) <= layout.utilisation
            assert bound.comm_bytes <= layout.comm_bytes * TIE
        step_seconds[config] = least_s = min(layout.step_s for layout in layouts)
        assert least_plain_seconds(space, config) <= least_s * TIE
        assert floors.may_take(config, least_s) and may_take(space, config, least_s)
    assert search(space, request).best.step_s <= min(step_seconds.values()) * TIE


@pytest.mark.parametrize(("experts", "width", "whole"), [(128, 200, True), (10, 8192, False)])
def test_many_narrow_experts_stay_whole_and_few_wide_ones_are_split(experts, width, whole):
    """Slices of 50 fill no tile, and the grouped matmul does not take them."""
    space, request = on_four_gpus(experts, width)
    request = replace(request, pins=replace(request.pins, tp=4))
    assert search(space, request).best.config.whole_experts == whole


def test_tokens_travel_where_they_are_fewer_than_the_weights_and_the_report_says_so():
    few, many = (
        fxshard.plan(mixture(64, 1024), gpus=4, dp=4, microbatches=1, **OPTIONS | {"batch": batch})
        for batch in (4, 1024)
    )
    assert few.expert_parallel and not many.expert_parallel
    assert fxshard.Plan.from_dict(few.to_dict()) == few
    (said,) = (finding.message for finding in few.findings if finding.kind == "experts")
    assert "all-to-all" in said and "Under ZeRO-3" in said and "all experts in every replica" in said
    alone = fxshard.plan(mixture(64, 1024), gpus=1, expert_parallel=True, **OPTIONS)
    assert "nothing-divided" in {finding.kind for finding in alone.findings}
