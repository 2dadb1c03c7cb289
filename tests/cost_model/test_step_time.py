"""The step time against replays by hand and the simulator, and the search's bounds against the step time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, ones

import fxshard
from fxshard.core import schedule
from fxshard.core.request import Workload
from fxshard.core.simulator import critical_path_seconds, simulate
from fxshard.cost_model import step_time
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.step_time import StageSeconds, simulate_step, step_seconds
from fxshard.options import parse_options

TRAIN_STEP, ORDINARY_LOOP, INFER = {"mode": "train"}, {"mode": "train", "loop": "backward"}, {"mode": "infer"}


@pytest.mark.parametrize(
    ("stage_s", "simulated_s", "nominal_s"),
    [((1, 1, 1, 1), 7, 7), ((1.2, 1, 1, 1), 7.2, 7.8), ((2, 1, 1, 1), 9, 11), ((1, 1, 1, 2), 11, 11)],
)
def test_a_heavy_first_stage_costs_less_than_a_heavy_last_one(stage_s, simulated_s, nominal_s):
    stages = [StageSeconds(seconds / 3, 2 * seconds / 3) for seconds in stage_s]
    assert step_seconds(Workload(**TRAIN_STEP), stages, 4) == pytest.approx(simulated_s)
    assert step_time.nominal_seconds(stages, 4) == pytest.approx(nominal_s)


@pytest.mark.parametrize(
    ("workload", "first", "last", "seconds"),
    [
        (TRAIN_STEP, (1, 2, 5, 0), (1, 2, 0, 0), 6 + 5),
        (TRAIN_STEP, (1, 2, 0, 0), (1, 2, 5, 0), 4 + 5),  # it overlaps with the first stage's backward pass
        (ORDINARY_LOOP, (1, 2, 5, 0), (1, 2, 0, 7), 6 + 7 + 5),
        (INFER, (1, 0, 0, 0), (1, 0, 0, 7), 2 + 7),
    ],
)
def test_the_work_of_once_a_step(workload, first, last, seconds):
    assert step_seconds(Workload(**workload), [StageSeconds(*first), StageSeconds(*last)], 1) == seconds


def test_a_million_microbatches():
    assert step_seconds(Workload(**TRAIN_STEP), [StageSeconds(1, 2)] * 8, 10**6) == 3 * (10**6 + 7)


@st.composite
def pipelines(draw):
    workload = draw(st.sampled_from([TRAIN_STEP, TRAIN_STEP, ORDINARY_LOOP, INFER]))
    pp = draw(st.integers(1, 6))
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    seconds = 1 + draw(st.sampled_from([0.01, 1, 30])) * rng.random((pp, 4)) ** 3
    if workload is INFER:
        seconds[:, 1:3] = 0
    return parse_options(gpus=pp, gpu="cpu", **workload), [StageSeconds(*row) for row in seconds]


@settings(max_examples=300)
@given(pipelines(), st.integers(1, 12))
def test_the_lower_bounds_hold(pipeline, microbatches):
    request, stages = pipeline
    config = ParallelConfig.uniform(request, 1, len(stages), 1, microbatches, 0)
    stage_s = np.array([stage.forward + stage.backward for stage in stages])
    step_s = step_seconds(request.workload, stages, microbatches) * (1 + 1e-12)
    assert step_time.least_partition_seconds(config, stage_s) + stages[0].reduce_gradients <= step_s
    later_s = stage_s.sum() - stage_s.cumsum()
    assert step_time.least_step_seconds(config, stage_s.sum(), stage_s, later_s, stage=0).max() <= step_s
    once_s = sum(stage.reduce_gradients for stage in stages)
    assert step_time.least_config_seconds(config, stage_s, once_s) <= step_s


@settings(max_examples=40)
@given(pipelines())
def test_extrapolation_is_too_long_by_less_than_the_bubble(pipeline):
    (request, stages), microbatches = pipeline, 120
    exact_s = critical_path_seconds(simulate_step(request.workload, stages, microbatches))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step_time, "_SIMULATED_PASSES", 0)
        extrapolated_s = step_seconds(request.workload, stages, microbatches)
    bubble_s = sum(map(sum, stages))
    assert exact_s * (1 - 1e-12) <= extrapolated_s <= exact_s + bubble_s


def test_a_plan_takes_the_critical_path_of_its_schedule():
    module = nn.Sequential(nn.Linear(512, 4096), nn.Tanh(), nn.Linear(4096, 8), nn.Tanh(), nn.Linear(8, 8))
    module.register_forward_hook(lambda _module, _inputs, output: {"loss": output.sum()})
    options = {"gpus": 3, "pp": 3, "microbatches": 4, "mode": "train", "gpu": "cpu", "optimizer": "sgd"}
    plan = fxshard.plan(module, example_inputs=(ones(64, 512),), schedule="1f1b", **options)
    assert plan.request.workload.loop == "train_step"

    def seconds(instruction):
        stage, gradient_bytes = plan.stages[instruction.stage], plan.ranks[instruction.stage].memory.gradients
        return {
            schedule.Forward: stage.forward_seconds,
            schedule.Backward: stage.backward_seconds,
            schedule.ReduceGradients: 8 * gradient_bytes / plan.request.cluster.gpu.memory_bytes_per_s,
            schedule.GatherResults: 0,
        }[type(instruction)]

    streams = tuple(schedule.one_f_one_b(stage, 3, 4) for stage in range(3))
    assert plan.step_seconds == pytest.approx(critical_path_seconds(simulate(streams, seconds)))


@pytest.mark.parametrize(("pp", "microbatches"), [(1, 64), (4, 1), (2, 64), (8, 32)])
def test_imbalance_is_what_the_simulator_finds_for_stages_with_errors(pp, microbatches):
    request = parse_options(gpus=pp, gpu="cpu", **INFER)
    errors = np.random.default_rng(0).normal(0, step_time.STAGE_ERROR, (50, pp))
    errors = np.concatenate([errors, -errors])
    steps_s = [step_seconds(request.workload, [*map(StageSeconds, 1 + row)], microbatches) for row in errors]
    lost = step_time.imbalance_factor(ParallelConfig.uniform(request, 1, pp, 1, microbatches, 0)) - 1
    assert lost == pytest.approx(np.mean(steps_s) / (microbatches + pp - 1) - 1, rel=0.2, abs=1e-9)
