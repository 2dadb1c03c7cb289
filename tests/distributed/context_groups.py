"""Context parallelism against the unsplit model."""

import torch

from tests.models import assert_near, assert_same_gradients, assert_same_outputs, batch, build, split


def unpadded(rows, length):
    ids = batch("llama", rows, length)["input_ids"]
    return {"input_ids": ids, "labels": ids}


def fewer_heads_than_ranks(folder):
    """Three heads go over four ranks. A recomputed block exchanges them again while it fetches weights."""
    model = build("llama", num_hidden_layers=1, num_attention_heads=3, num_key_value_heads=1, hidden_size=24)
    sharded = split(model, gpus=4, cp=4, mode="train", batch=2, microbatches=1, zero=3, recompute="full")
    assert_same_gradients(sharded, model, unpadded(2, 13), unpadded(2, 5), unpadded(2, 3))


def context_groups_divide_the_batch(folder):
    """The loss is the caller's own, on the whole logits of a padded batch."""
    model, inputs = build("llama", num_hidden_layers=1), batch("llama", 5, 7)
    sharded = split(model, gpus=4, cp=2, dp=2, mode="train", loop="backward", batch=4, microbatches=2, zero=2)
    assert_same_outputs(sharded.eval(), model, inputs)
    for each in (sharded, model):
        each.train()(**inputs).logits[:, -3:].logsumexp(-1).square().mean().backward()
    gradients = sharded.full_gradients()
    for name, weight in model.named_parameters():
        assert_near(gradients[name], weight.grad, 1e-3)
    prompt = {"input_ids": inputs["input_ids"][:2], "max_new_tokens": 2, "do_sample": False}
    assert torch.equal(sharded.eval().generate(**prompt), model.eval().generate(**prompt))
