"""Batches with images: each microbatch and replica runs the tower on its own rows' images."""

import gc
import runpy
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from fxshard import FxshardError
from fxshard.emit import emit
from fxshard.runtime import program_cache
from tests.models import split
from tests.small_modules import traces_of
from tests.towers import (
    BySizes,
    Checking,
    Flattened,
    Indexed,
    Masked,
    Mixing,
    Windows,
    WithTower,
    assert_same_step,
    with_images,
)

EVEN, UNEVEN = [[4, 4], [], [], [4]], [[2, 6], [], [], [3]]


def compiled(model, **layout):
    return split(model, mode="train", batch=4, example_inputs=with_images([4], [4]), **layout)


def flops_of(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def assert_no_work_is_repeated(sharded, model, inputs):
    """The call must have been traced before."""
    assert not {"coupled-rows", "repeated-tower"} & {finding.kind for finding in sharded.plan.findings}
    unsplit = flops_of(lambda: model(**inputs)["loss"].backward())
    assert 0.9 * unsplit < flops_of(lambda: sharded.train_step(**inputs)) <= unsplit


@pytest.mark.parametrize("cls", [Windows, Masked, Indexed, Flattened])
def test_images_of_different_sizes_are_divided_exactly(cls):
    model, inputs = cls(), with_images(*UNEVEN)
    sharded = compiled(model, gpus=4, pp=2, dp=2, microbatches=2, recompute="none")
    assert_same_step(sharded, model, inputs)
    assert_no_work_is_repeated(sharded, model, inputs)


def test_one_trace_serves_any_number_of_images_and_text_alone_leaves_the_tower_out():
    model = WithTower()
    sharded = compiled(model, gpus=2, dp=2, microbatches=2, zero=3, recompute="none")
    for rows in ([[4], [4]], [[], [], []], EVEN, [[], [4, 4], [4], [4], [4]]):
        assert_same_step(sharded, model, with_images(*rows))
    assert traces_of(sharded) == 2
    assert_no_work_is_repeated(sharded, model, with_images(*EVEN))
    assert_same_step(sharded, model, with_images(*EVEN), ordinary=True)


def test_a_tower_that_mixes_images_is_repeated_and_says_so():
    model = Mixing()
    sharded = compiled(model, gpus=1, microbatches=2)
    assert "repeated-tower" in {finding.kind for finding in sharded.plan.findings}
    assert_same_step(sharded, model, with_images(*UNEVEN))
    too_few = with_images([4], [4]) | {"pixels": torch.randn(7, 3)}
    with pytest.raises(RuntimeError, match=r"masked_scatter|number of ones"):
        sharded.train_step(**too_few)


def test_an_emitted_microbatch_runs_the_tower_on_all_images(tmp_path):
    model, inputs = WithTower(), with_images(*EVEN)
    example = with_images([4], [4])
    emit(model, None, tmp_path, weights=True, gpus=1, microbatches=2, example_inputs=example)
    save_file(inputs, tmp_path / "in")
    runpy.run_path(str(tmp_path / "run.py"))["main"](str(tmp_path / "in"), str(tmp_path / "out"))
    torch.testing.assert_close(load_file(tmp_path / "out"), model(**inputs))


def test_numbers_in_the_message_of_a_check_cost_no_trace():
    model = Checking()
    sharded = compiled(model, gpus=1, microbatches=2)
    for rows in (UNEVEN, [[5], [2]]):
        assert_same_step(sharded, model, with_images(*rows))
    assert traces_of(sharded) == 1
    with pytest.raises((ValueError, FxshardError), match="8 tokens for 7 features"):
        sharded.train_step(**with_images([4], [4]) | {"pixels": torch.randn(7, 3)})


@pytest.mark.parametrize("limits", [{"MOST_TRACES": 2}, {"MOST_NODES": 1, "LEAST_TRACES": 2}], ids=" ".join)
def test_new_sizes_free_the_traces_that_were_used_longest_ago(monkeypatch, limits):
    for name, limit in limits.items():
        monkeypatch.setattr(program_cache, name, limit)
    sharded, graphs = compiled(BySizes(), gpus=1), {}
    with pytest.warns(match="traced anew"):
        for size in (2, 3, 2, 4, 2, 5):
            sharded.train_step(**with_images([size], [2]))
            ((*_, entry),) = sharded._engine.programs._entries.values()
            (program,) = entry.programs.values()
            graphs[size] = [weakref.ref(x) for x in (entry.traced.trace.graph, program.function(0).graph)]
    gc.collect()
    assert traces_of(sharded) == len(graphs)
    assert {size for size, each in graphs.items() if any(graph() is not None for graph in each)} == {2, 5}
