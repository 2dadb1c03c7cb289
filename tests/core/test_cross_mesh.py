"""The parts that ranks exchange at a boundary between widths."""

import itertools

import pytest
import torch

from fxshard.core import ops
from fxshard.core.cross_mesh import CrossMeshReshard, Side, boundary_traffic
from fxshard.core.sharding import PARTIAL, PARTIAL_GRAD, REPLICATE, Shard, outer_size
from fxshard.runtime.backends.peer_copies import cross_mesh

CPU = torch.device("cpu")
SIDES = [
    (REPLICATE, 1),
    (REPLICATE, 2),
    (REPLICATE, 3),
    (Shard(1, 3, 2, (((0, 1), (2, 3)), ((1, 2),))), 2),  # which repeats twice along the dim
    (Shard(1, 4, 1, (((1, 4),), (), ((0, 1),))), 3),
]


def on_ranks(x, sharding, tp):
    if not isinstance(sharding, Shard):
        return [x] * tp
    dim_sizes = outer_size(sharding, x.shape[1]), sharding.n, sharding.inner
    return [ops.take(x, 1, dim_sizes, ranges) for ranges in sharding.ranges]


@pytest.mark.parametrize("shape", [(2, 12, 3), (0, 12, 3)], ids=str)
def test_each_element_crosses_once_and_as_priced(shape):
    x = torch.randn(shape)
    for source, target in itertools.permutations(SIDES, 2):
        way = CrossMeshReshard(shape, x.dtype, Side.of(*source), Side.of(*target))
        sent = on_ranks(x, *source)
        for got, want in zip(cross_mesh(sent, way, [CPU] * target[1]), on_ranks(x, *target), strict=True):
            assert torch.equal(got, want)

        by_sender = [way.messages_from(sender, own) for sender, own in enumerate(sent)]
        for receiver, messages in enumerate(zip(*by_sender)):
            assert [m.shape for m in messages] == [m.shape for m in way.empty_messages_to(receiver, CPU)]
        elements = [sum(message.numel() for message in messages) for messages in by_sender]
        assert sum(elements) == x.numel()
        if isinstance(source[0], Shard) or not isinstance(target[0], Shard):
            assert elements == pytest.approx([part * x.numel() for part in boundary_traffic(*source).parts])


def test_a_scalar_goes_to_every_receiver():
    x = torch.tensor(3)
    assert cross_mesh([x, x], CrossMeshReshard((), x.dtype, Side(2), Side(3)), [CPU] * 3) == [x] * 3


def test_summands_are_reduced_and_overlaps_cross_once():
    assert boundary_traffic(PARTIAL, 4) == ((0.25,) * 4, 0.75, True, False)
    assert boundary_traffic(PARTIAL_GRAD, 4) == ((0.25,) * 4, 0.75, False, True)
    assert boundary_traffic(Shard(0, 4, 1, (((0, 3),), ((1, 4),))), 2) == ((0.75, 0.25), 0, False, False)
