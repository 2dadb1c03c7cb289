"""Batches with images: each microbatch and replica runs the tower on its own rows' images."""

import gc
import weakref

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fxshard.runtime import program_cache
from tests.models import split
from tests.small_modules import traces_of
from tests.towers import Masked, Mixing, Windows, WithTower, assert_same_step, with_images

EVEN, UNEVEN = [[4, 4], [], [], [4]], [[2, 6], [], [], [3]]


def compiled(model, **layout):
    return split(model, mode="train", batch=4, example_inputs=with_images([4], [4]), **layout)


def flops_of_projection(run):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        run()
    return counter.get_flop_counts()["Global"][torch.ops.aten.addmm]


@pytest.mark.parametrize(("cls", "images"), [(WithTower, EVEN), (Windows, UNEVEN), (Masked, UNEVEN)])
def test_the_towers_work_is_divided_and_exact(cls, images):
    model, inputs = cls(), with_images(*images)
    sharded = compiled(model, gpus=8, tp=2, pp=2, dp=2, microbatches=2)
    assert not {"coupled-rows", "repeated-tower"} & {finding.kind for finding in sharded.plan.findings}
    assert_same_step(sharded, model, inputs)
    assert_same_step(sharded, model, inputs, ordinary=True)
    assert flops_of_projection(lambda: sharded(**inputs)) == flops_of_projection(lambda: model(**inputs))


def test_one_trace_serves_any_number_of_images_and_text_alone_leaves_the_tower_out():
    model = WithTower()
    sharded = compiled(model, gpus=2, dp=2, microbatches=2, zero=3)
    for rows in ([[4], [4]], [[], [], []], EVEN, [[], [4, 4], [4], [4], [4]]):
        assert_same_step(sharded, model, with_images(*rows))
    assert traces_of(sharded) == 2


def test_a_tower_that_mixes_images_is_repeated_and_says_so():
    model = Mixing()
    sharded = compiled(model, gpus=1, microbatches=2)
    assert "repeated-tower" in {finding.kind for finding in sharded.plan.findings}
    assert_same_step(sharded, model, with_images(*UNEVEN), ordinary=True)
    too_few = with_images([4], [4]) | {"pixels": torch.randn(7, 3)}
    with pytest.raises(RuntimeError, match="masked_scatter|number of ones"):
        sharded.train_step(**too_few)


def test_the_traces_of_earlier_image_sizes_are_freed(monkeypatch):
    monkeypatch.setattr(program_cache, "MOST_NODES", 1)
    monkeypatch.setattr(program_cache, "LEAST_TRACES", 1)
    sharded, graphs = compiled(Windows(), gpus=1, microbatches=2), []
    with pytest.warns(match="traced anew"):
        for size in (2, 3):
            sharded.train_step(**with_images([size], [4]))
            ((entry,),) = sharded._engine.programs._entries.values()
            (program,) = entry.programs.values()
            graphs.append(
                [weakref.ref(each) for each in (entry.traced.trace.graph, program.function(0).graph)]
            )
    gc.collect()
    assert [[graph() is None for graph in each] for each in graphs] == [[True, True], [False, False]]
