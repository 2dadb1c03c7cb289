"""The zero-bubble and interleaved schedules under torchrun."""

import pytest
import torch.distributed as dist

from benchmarks.memory import measure
from tests.models import assert_same_gradients, batch, build, split


def fuller_schedules(folder):
    """With two stages both neighbours of an interleaved stage are one rank. The replicas' rows are uneven."""
    model, dp = build("llama", tie_word_embeddings=True), dist.get_world_size() // 2
    inputs = batch("llama", 3 * dp - 1, labels=True)
    for schedule in ("zero-bubble", "interleaved"):
        sharded = split(model, mode="train", batch=3 * dp, pp=2, dp=dp, microbatches=3, schedule=schedule)
        assert_same_gradients(sharded, model, inputs, inputs)
    assert_same_gradients(sharded, model, inputs, ordinary=True)


def memory_of_fuller_schedules(folder):
    model = build("llama", hidden_size=128, intermediate_size=512, num_hidden_layers=4)
    options = {"mode": "train", "pp": 2, "tp": 1, "microbatches": 4, "seq": 256, "recompute": "none"}
    for schedule in ("zero-bubble", "interleaved"):
        found = measure(model, **options, batch=2 * dist.get_world_size(), zero=0, schedule=schedule)
        assert 0.95 * found.used_bytes - 2**21 <= found.planned_bytes <= 1.1 * found.used_bytes + 2**21, found
        assert found.planned_sent == pytest.approx(found.sent, rel=0.05), found
