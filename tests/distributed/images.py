"""Batches with images under torchrun."""

from tests.models import split
from tests.towers import Windows, assert_same_step, with_images


def rows_with_and_without_images(folder):
    """For four ranks. A replica has no image, and a step has none, so no rank fetches the tower's weights."""
    model, example = Windows(), with_images([4], [4])
    for layout in ({"tp": 2, "dp": 2, "zero": 3}, {"pp": 2, "dp": 2, "zero": 2}):
        sharded = split(model, mode="train", batch=4, example_inputs=example, microbatches=2, **layout)
        inputs = with_images([2, 6], [3], [], [])
        assert_same_step(sharded, model, inputs)
        assert_same_step(sharded, model, with_images([], [], []))
        assert_same_step(sharded, model, inputs, ordinary=True)
