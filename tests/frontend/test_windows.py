"""Windows: the overlapping ones of `as_strided`, and those that an image is padded to or cut into."""

import pytest
import torch
from torch import nn

from fxshard.core.errors import Untraceable
from tests.small_modules import assert_same_calls, compiled, rows, traces_of


class Windowed(nn.Module):
    def __init__(self, windows):
        super().__init__()
        self.first, self.last, self.windows = nn.Linear(4, 6), nn.Linear(6, 4), windows

    def forward(self, x):
        return self.last(self.windows(self.first(x)).sin().sum(2))


def half_overlapping(x):
    chunks = x.view(x.size(0), torch.div(x.size(1), 4, rounding_mode="trunc"), 4, x.size(2))
    size, stride = list(chunks.size()), list(chunks.stride())
    size[1], stride[1] = 2 * size[1] - 1, stride[1] // 2
    return chunks.as_strided(size, stride)


def test_windows_are_split_with_one_trace_for_all_lengths():
    sharded = assert_same_calls(Windowed(half_overlapping), rows(5, 8), rows(3, 20))
    assert traces_of(sharded) == 1
    assert sharded.plan.microbatches == 2


def test_strides_that_reach_into_the_next_row_are_refused():
    def too_many(x):
        return x.as_strided((2, 8, 4, 6), (48, 6, 6, 1))

    with pytest.raises(Untraceable, match="memory addresses"):
        compiled(Windowed(too_many), rows(5, 8))


def test_an_image_that_is_padded_to_whole_windows_has_a_trace_for_each_size():
    def in_windows(x):
        return nn.functional.pad(x, (0, 0, 0, (3 - x.shape[2] % 3) % 3, 0, (3 - x.shape[1] % 3) % 3), value=1)

    images = [torch.randn(count, side, 5, 4) for count, side in [(2, 4), (3, 4), (2, 7)]]
    assert traces_of(assert_same_calls(Windowed(in_windows), *images, tp=2)) == 2


def test_an_image_that_is_cut_into_windows_has_a_trace_for_each_size():
    def in_windows(x):
        count, height, width, channels = x.shape
        return x.view(count, height // 2, 2, width // 2, 2, channels)

    images = [torch.randn(count, side, 6, 4) for count, side in [(5, 8), (3, 8), (5, 10)]]
    assert traces_of(assert_same_calls(Windowed(in_windows), *images, tp=2)) == 2
