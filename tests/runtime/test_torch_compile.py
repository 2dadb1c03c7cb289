import pytest
import torch

import fxshard
from tests.compiling import Noisy, assert_same_step, compiled_graphs
from tests.launch import ROOT
from tests.models import split
from tests.small_modules import Small, assert_same_calls

X = torch.linspace(-2, 2, 30).view(5, 6)


def test_ranks_in_one_process_keep_their_numbers_and_masks():
    """The head that the loss leaves out gets no gradient, and not zeros."""
    options = {"mode": "train", "tp": 2, "microbatches": 1, "recompute": "full", "example_inputs": (X,)}
    compiled, eager = (split(Noisy(), torch_compile=flag, **options) for flag in (True, False))
    with compiled_graphs() as graphs:
        assert_same_step(compiled, eager, X, ordinary=True)
    assert graphs and any(weight.grad is None for weight in compiled.parameters())


def test_a_part_that_fails_to_compile_runs_eagerly_and_says_so():
    def failing(module, inputs):
        raise RuntimeError("no C++ compiler")

    with (
        torch.compiler.set_stance(force_backend=failing),
        pytest.warns(fxshard.FxshardWarning, match="runs without it.*no C"),
    ):
        assert_same_calls(Small(), gpus=1, torch_compile=True)


def test_a_plan_remembers_the_option_and_runs_either_way():
    plan = fxshard.Plan.load(ROOT / "tests/data/plan-format-2-compiled.json")
    assert plan.request.torch_compile and plan.format == 2
    assert split(Small(), plan).plan.request.torch_compile
    assert "torch_compile" not in split(Small(), plan, torch_compile=False).plan.to_dict()["request"]
