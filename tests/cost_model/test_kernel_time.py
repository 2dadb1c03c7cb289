"""A GPU's time for a matrix product: the roofline, and the waves of its tiles."""

import pytest
from torch import bfloat16, nn, ones

from fxshard.cost_model.kernel_time import KERNEL_START_S
from fxshard.cost_model.parallel_config import ParallelConfig
from tests.search.spaces import space_of

A100_FLOPS_PER_S, A100_BYTES_PER_S = 0.75 * 312e12, 2039e9
INNER = 4096


def product_seconds(rows, columns, mode="infer"):
    """Return the times of `rows x INNER` by `INNER x columns` in the forward and in the backward pass."""
    linear = nn.Linear(INNER, columns, bias=False, dtype=bfloat16)
    space, request = space_of(
        linear, (ones(rows, INNER, dtype=bfloat16),), gpus=1, gpu="a100-80gb", mode=mode
    )
    config = ParallelConfig.uniform(request, 1, 1, 1, 1, 0)
    model = space.cost_model(config)
    times, is_product = model.node_costs(config).times, model.graph.flags.launches_kernel
    forward_s, backward_s = (seconds.device[is_product].item() for seconds in (times.forward, times.backward))
    return forward_s - KERNEL_START_S, backward_s - 2 * KERNEL_START_S


@pytest.mark.parametrize(
    ("tiles", "tiles_paid_for"),
    [((9, 12), 108), ((9, 13), 216), ((18, 12), 216), ((9, 8), 108), ((9, 3), 54)],
)
def test_the_last_wave_takes_as_long_as_a_full_one(tiles, tiles_paid_for):
    """An A100 has 108 multiprocessors. A product that would leave most of them idle gets smaller tiles."""
    forward_s, _ = product_seconds(256 * tiles[0], 128 * tiles[1])
    assert forward_s == pytest.approx(tiles_paid_for * 2 * 256 * 128 * INNER / A100_FLOPS_PER_S)


def test_a_weights_gradient_has_the_waves_of_the_weight():
    rows, columns = 2304, 1024
    _, backward_s = product_seconds(rows, columns, mode="train")
    tiles = INNER * columns / (256 * 128)
    assert backward_s == pytest.approx(216 / tiles * 2 * rows * INNER * columns / A100_FLOPS_PER_S)


def test_a_product_with_few_rows_takes_the_time_of_its_bytes():
    forward_s, _ = product_seconds(2, INNER)
    assert forward_s == pytest.approx(2 * (INNER * INNER + 2 * 2 * INNER) / A100_BYTES_PER_S)
