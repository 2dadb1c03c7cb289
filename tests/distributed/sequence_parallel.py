"""Three ranks that divide their activations by position."""

from tests.models import assert_same_gradients, batch, build, split
from tests.runtime.test_sequence_parallel import SHARES, moving_between_dims, with_weights_cut
from tests.small_modules import assert_same_calls, rows


def shares_of_positions(folder):
    """With two heads a rank is idle in attention, and so would not gather again with the others."""
    model = build("llama", num_attention_heads=2, num_hidden_layers=1)
    sharded = split(model, mode="train", batch=4, recompute="full", **SHARES)
    assert_same_gradients(sharded, model, *(batch("llama", 4, length, labels=True) for length in (7, 2)))
    model, dims = moving_between_dims()
    assert_same_calls(model, rows(2, 7), rows(3, 2), sharded=with_weights_cut(model, dims))
