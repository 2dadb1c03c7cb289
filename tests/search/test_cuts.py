"""The dynamic programs against brute force."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, ones

from fxshard.api import open_source
from fxshard.cost_model.stage_costs import Setting
from fxshard.frontend.workload import resolve, trace_workload
from fxshard.options import parse_options
from fxshard.search import cuts, fitting
from fxshard.search.pricing import Pricer


@st.composite
def tables(draw):
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    places = draw(st.integers(1, 8))
    made = []
    for _ in range(draw(st.integers(1, min(places, 4)))):
        allowed = (rng.random((places, places)) < 0.9) & (np.add.outer(range(places), range(places)) < places)
        made.append(
            cuts.StageTables(
                *(np.where(allowed, rng.integers(1, 9, allowed.shape), np.inf) for _ in range(3))
            )
        )
    return made


def every_choice(stages):
    """(slowest stage, step, bytes) of each."""
    places, found = len(stages[0].seconds), {}
    for inner in itertools.combinations(range(1, places), len(stages) - 1):
        spans = list(zip(stages, (0, *inner), (*inner, places)))
        seconds, pace, sent = (
            [getattr(t, name)[i, j - 1 - i] for t, i, j in spans] for name in ("seconds", "pace", "sent")
        )
        if np.isfinite(sum(seconds)):
            found[0, *inner] = max(seconds), sum(seconds) + max(pace), sum(sent)
    return found


@settings(max_examples=200)
@given(tables(), st.sampled_from([0, 0.1, 0.5, 3]))
def test_tables(stages, slack):
    choices = every_choice(stages)
    if not choices:
        assert cuts.fastest(stages) is None
        return
    level, fastest, _ = map(min, zip(*choices.values()))
    assert cuts.lowest_peak([each.seconds for each in stages]) == level
    assert choices[tuple(cuts.fastest(stages))][1] == fastest
    allowed = [
        (sent, step)
        for top, step, sent in choices.values()
        if top <= level * (1 + slack) and step <= fastest * (1 + slack)
    ]
    quiet = cuts.quietest(stages, slack, fastest * (1 + slack))
    assert (quiet and choices[tuple(quiet)][:0:-1]) == min(allowed, default=None)


@settings(max_examples=15)
@given(st.lists(st.integers(8, 900), min_size=5, max_size=8), st.integers(2, 4), st.integers(1, 4))
def test_graphs(widths, stages, microbatches):
    model = nn.Sequential(
        *(layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.Tanh()))
    )
    example = (ones(64, widths[0]),)
    request = parse_options(gpus=stages, gpu="cpu", mode="train", recompute="none", slack=0.3)
    source = open_source(model, request, weights=False)
    subject, request = trace_workload(source, resolve(source, request, example), example)
    pricer, setting = (
        Pricer(subject, request.cluster.gpu, False),
        Setting(request, 1, stages, 1, microbatches, 0),
    )
    starts = fitting.places(pricer.lowered(setting), stages)[1:]
    every = [
        fitting.fit(pricer, setting, (0, *inner), 1) for inner in itertools.combinations(starts, stages - 1)
    ]
    fastest = min(each.step_s for each in every)
    assert fitting.fastest(pricer, setting).step_s == pytest.approx(fastest)
    assert fitting.emptiest(pricer, setting).fullness == pytest.approx(min(each.fullness for each in every))

    def slowest(priced):
        return max((stage.forward_s + stage.backward_s).max() for stage in priced.stages)

    level = min(map(slowest, every))
    allowed = [
        each.sent.sum() for each in every if each.step_s <= 1.3 * fastest and slowest(each) <= 1.3 * level
    ]
    quiet = fitting.quietest(pricer, setting, 1.3 * fastest)
    assert (quiet and quiet.sent.sum()) == pytest.approx(min(allowed, default=None))
