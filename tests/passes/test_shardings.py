"""Shardings as values, and the collectives that lead from one to another."""

import copy
import pickle

import pytest
import torch

from fxshard.core.graph import Info, Value, is_opaque, op_name
from fxshard.core.mesh import MeshAxis
from fxshard.core.sharding import (
    PARTIAL,
    PARTIAL_GRAD,
    REPLICATE,
    ROUTED,
    BatchShard,
    Replicate,
    Shard,
    make_shard,
    sharding_of,
)
from fxshard.passes.reshard import Resharder

ROWS = make_shard(0, 6, 1, (((0, 1),), ((1, 6),)))
OVERLAPPING_ROWS = make_shard(0, 6, 1, (((0, 3),), ((1, 6),)))
COLUMNS = ROWS.on_dim(1)


def test_shardings_survive_copying_and_stay_distinct():
    shardings = [REPLICATE, PARTIAL, PARTIAL_GRAD, ROUTED, ROWS, BatchShard(0, 1), Replicate(MeshAxis.DP)]
    assert pickle.loads(pickle.dumps(shardings)) == copy.deepcopy(shardings) == shardings
    assert len({*shardings, *copy.deepcopy(shardings)}) == len(shardings)
    assert [str(sharding.axis) for sharding in shardings] == ["tp"] * 5 + ["dp"] * 2


def test_a_repeating_pattern_is_a_shard_of_an_inner_factor():
    fused = make_shard(0, 24, 1, (((0, 4), (12, 16)), ((4, 12), (16, 24))))
    assert fused == Shard(0, n=3, inner=4, ranges=(((0, 1),), ((1, 3),)))


@pytest.mark.parametrize(
    ("have", "want", "steps"),
    [
        (ROWS, REPLICATE, "all_gather"),
        (PARTIAL, REPLICATE, "all_reduce"),
        (PARTIAL_GRAD, REPLICATE, "keep_first_gradient"),
        (REPLICATE, PARTIAL_GRAD, "copy_to_tensor_group"),
        (REPLICATE, PARTIAL, "replicate_to_partial"),
        (OVERLAPPING_ROWS, ROWS, "take"),
        (PARTIAL_GRAD, ROWS, "take"),
        (REPLICATE, ROWS, "copy_to_tensor_group take"),
        (ROWS, OVERLAPPING_ROWS, "all_gather copy_to_tensor_group take"),
        (ROWS, COLUMNS, "all_gather copy_to_tensor_group take"),
        (PARTIAL, ROWS, "all_reduce copy_to_tensor_group take"),
    ],
    ids=str,
)
def test_the_table_of_reshards(have, want, steps):
    resharder = Resharder(tp=2, grad=True)
    x = resharder.add("x", (), Info(Value((6, 6), torch.float32), module=""), have)
    assert sharding_of(resharder.reshard(x, want)) == want
    resharder.reshard(x, want)  # A second request adds nothing.
    assert " ".join(op_name(node.target) for node in list(resharder.graph.nodes)[1:]) == steps


def test_an_attribute_named_random_does_not_make_a_target_opaque():
    class Sampler:
        random = True

        def __call__(self):
            pass

    assert not is_opaque(Sampler())
