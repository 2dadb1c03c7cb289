"""The dynamic programs against brute force."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, ones

from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.search import partition_dp, stage_partition
from fxshard.search.bounds import lower_bound
from fxshard.search.recomputation import recompute_to_fit
from tests.search.spaces import space_of


class Costs(NamedTuple):
    sent_bytes: float
    nominal_s: float
    slowest_stage_s: float


@st.composite
def random_tables(draw):
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    segments = draw(st.integers(1, 8))
    is_run = np.add.outer(range(segments), range(segments)) < segments
    stages = []
    for _ in range(draw(st.integers(1, min(segments, 4)))):
        allowed = (rng.random(is_run.shape) < 0.9) & is_run
        stages.append(partition_dp.StageTables(*rng.integers(1, 9, (3, *is_run.shape))).only(allowed))
    return stages


def every_partition(stages):
    segments, costs = len(stages[0].seconds), {}
    for inner in itertools.combinations(range(1, segments), len(stages) - 1):
        runs = list(zip(stages, (0, *inner), (*inner, segments)))
        seconds, pace, sent = (
            [getattr(tables, name)[first, stop - 1 - first] for tables, first, stop in runs]
            for name in ("seconds", "pace", "sent_bytes")
        )
        if np.isfinite(sum(seconds)):
            costs[0, *inner] = Costs(sum(sent), sum(seconds) + max(pace), max(seconds))
    return costs


@settings(max_examples=200)
@given(random_tables(), st.sampled_from([0, 0.1, 0.5, 3]))
def test_tables(stages, slack):
    costs = every_partition(stages)
    if not costs:
        assert partition_dp.least_time(stages) is None
        assert partition_dp.least_traffic(partition_dp.balanced(stages, slack), np.inf) is None
        return
    _, least_s, best_balance_s = map(min, zip(*costs.values()))
    assert partition_dp.least_maximum([stage.seconds for stage in stages]) == best_balance_s
    assert costs[tuple(partition_dp.least_time(stages))].nominal_s == least_s
    allowed = [
        (sent_bytes, nominal_s)
        for sent_bytes, nominal_s, slowest_s in costs.values()
        if slowest_s <= best_balance_s * (1 + slack) and nominal_s <= least_s * (1 + slack)
    ]
    chosen = partition_dp.least_traffic(partition_dp.balanced(stages, slack), least_s * (1 + slack))
    assert (chosen and costs[tuple(chosen)][:2]) == min(allowed, default=None)


def slowest_stage_seconds(estimate):
    return max(stage.microbatch_s.max() for stage in estimate.stages)


@settings(max_examples=15)
@given(st.lists(st.integers(8, 900), min_size=5, max_size=8), st.integers(2, 4), st.integers(1, 4))
def test_graphs(widths, pp, microbatches):
    """GELU saves its input. The tables count twice what two segments save, such as the result of a tanh."""
    module = nn.Sequential(
        *(layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.GELU()))
    )
    space, request = space_of(
        module, (ones(64, widths[0]),), gpus=pp, mode="train", recompute="none", slack=0.3
    )
    config = ParallelConfig.uniform(request, 1, pp, 1, microbatches, 0)
    model = space.pipeline_model(config)
    candidates = stage_partition.candidate_boundaries(model, pp)[1:]
    layouts = [
        recompute_to_fit(model, config, (0, *inner)) for inner in itertools.combinations(candidates, pp - 1)
    ]

    least_s = min(layout.nominal_s for layout in layouts)
    assert stage_partition.least_time(model, config).nominal_s == pytest.approx(least_s)
    least_utilisation = min(layout.utilisation for layout in layouts)
    assert stage_partition.least_memory(model, config).utilisation == pytest.approx(least_utilisation)

    best_balance_s = min(map(slowest_stage_seconds, layouts))
    allowed = [
        layout.comm_bytes
        for layout in layouts
        if layout.nominal_s <= 1.3 * least_s and slowest_stage_seconds(layout) <= 1.3 * best_balance_s
    ]
    chosen = stage_partition.least_traffic(model, config, stage_partition.Deadline(np.inf, 1.3 * least_s))
    assert (chosen and chosen.comm_bytes) == pytest.approx(min(allowed, default=None))

    bound = lower_bound(space, config)
    for layout in layouts:
        assert bound.step_s <= layout.step_s and bound.comm_bytes <= layout.comm_bytes
        assert bound.utilisation <= layout.utilisation
        assert layout.takes_at_most(layout.step_s) and not layout.takes_at_most(0.999 * layout.step_s)
