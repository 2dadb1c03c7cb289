"""A loss in chunks under torchrun."""

import pytest
import torch.distributed as dist

from benchmarks.memory import measure
from tests.models import assert_same_gradients, batch, build, split


def a_loss_in_chunks(folder):
    """The vocabulary is sharded, the head is tied and fetched, and the whole logits would take 41 MB."""
    model = build("llama", num_hidden_layers=1, vocab_size=32000, tie_word_embeddings=True)
    dp = dist.get_world_size() // 2
    options = {"mode": "train", "tp": 2, "dp": dp, "zero": 3, "batch": dp, "seq": 320, "recompute": "none"}
    assert_same_gradients(split(model, **options), model, batch("llama", dp, 170, labels=True))
    found = measure(model, **options)
    assert 0.95 * found.used_bytes <= found.planned_bytes <= 1.1 * found.used_bytes + 3 * 2**20, found
    assert found.planned_sent == pytest.approx(found.sent, rel=0.05), found
