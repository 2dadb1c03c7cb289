"""Batches with images under torchrun."""

from tests.models import split
from tests.towers import WithTower, assert_same_step, with_images


def rows_with_and_without_images(folder):
    """For four ranks. A replica has no image, so it skips the tower, and a step has none at all."""
    model, inputs = WithTower(), with_images([4, 4], [4], [], [])
    options = {"mode": "train", "dp": 2, "zero": 3, "microbatches": 2, "example_inputs": inputs}
    sharded = split(model, pp=2, recompute="full", **options)
    assert_same_step(sharded, model, inputs)
    assert_same_step(sharded, model, with_images([], [], []))
    assert_same_step(split(model, tp=2, recompute="none", **options), model, inputs, ordinary=True)
