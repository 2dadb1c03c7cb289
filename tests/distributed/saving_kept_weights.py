"""A scenario for any even number of ranks: saving and resuming divided, offloaded and encoded weights."""

import os

import pytest
import torch.distributed as dist
from torch.testing import assert_close

from fxshard import FxshardError
from tests.quantised import rounded
from tests.runtime.test_saving_kept_weights import QLORA, QUERY, assert_resumes, small, to_train


def saving_kept_weights(folder):
    ranks = int(os.environ["WORLD_SIZE"])
    divided = {"tp": ranks // 2, "pp": 1, "dp": 2, "zero": 3}
    offloaded = {"tp": 1, "pp": 2, "dp": ranks // 2, "offload": "full"}
    layouts = divided, offloaded, {"tp": 1, "pp": 1, "dp": ranks, "zero": 2}
    assert_resumes(folder / "full", (to_train(small(), **layout) for layout in layouts[1:]))
    assert_resumes(folder / "qlora", (to_train(small(), **QLORA, **layout) for layout in layouts[:2]))
    _own_slices(folder / "slices", to_train(small(), quantize="nf4", **divided))


def _own_slices(folder, sharded):
    """What `state_dict` gives is put together for saving, and loads only on the rank that it is from."""
    want, own = rounded(small()), sharded.state_dict()
    assert_close(
        sharded.get_submodule(QUERY).weight.clone(), want.get_submodule(QUERY).weight, rtol=0, atol=0
    )
    sharded.load_state_dict(own)
    sharded.load_state_dict(want.state_dict())
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, own._metadata)
    others = own.copy()
    others._metadata = by_rank[dist.get_rank() - 1]
    with pytest.raises(FxshardError, match="this process has others"):
        sharded.load_state_dict(others)
    sharded.save_pretrained(
        folder, state_dict={key: -x if x.is_floating_point() else x for key, x in own.items()}
    )
    negated = {key: x if "_proj" in key else -x for key, x in want.state_dict().items()}
    assert_close(type(want).from_pretrained(folder).state_dict(), negated, rtol=0, atol=0)
