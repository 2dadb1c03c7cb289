"""Copies on side streams are ordered against the device's work and the host's, however long either takes."""

import pytest
import torch

from fxshard.runtime import copies
from tests.gpu.cards import FIRST, IS_REHEARSAL, KIND, needs_cuda_itself, split
from tests.models import assert_near, batch, build

DEVICE = torch.device(FIRST)


def keep_the_device_busy():
    """Queue work that outlasts the host's next few calls."""
    square = torch.ones((64, 64) if IS_REHEARSAL else (4096, 4096), device=DEVICE)
    for _ in range(20):
        square @ square


def test_copies_wait_for_the_work_before_them_and_keep_their_memory():
    values = torch.arange(2.0**20)
    source = values.to(DEVICE)
    keep_the_device_busy()
    download = copies.start_download([source + 1])
    torch.zeros_like(source)  # which would get the sum's memory, if that had been freed
    upload = copies.start_upload(download.wait(), DEVICE)
    assert torch.equal(upload.wait()[0].cpu(), values + 1)


@needs_cuda_itself
def test_owners_are_pinned():
    sharded = split(build("llama"), 1, mode="train", offload="full")
    assert all(weight.is_pinned() for weight in sharded.parameters())


def test_the_host_may_write_to_a_weight_as_soon_as_a_call_returns():
    model, inputs = build("llama"), batch("llama")
    sharded = split(model, 1, offload="full")
    with torch.no_grad():
        for _ in range(2):  # the first call traces, which gives the device time to finish
            sharded.load_state_dict(model.state_dict())
            keep_the_device_busy()
            logits = sharded(**inputs).logits
            for weight in sharded.parameters():
                weight.fill_(torch.nan)
        assert_near(logits.cpu(), model(**inputs).logits)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_steps_weights_on_the_host(fused):
    model, inputs = build("llama").train(), batch("llama", labels=True)
    sharded = split(model, 2, mode="train", pp=2, offload="full").train()
    optimizer = sharded.make_optimizer(torch.optim.AdamW, eps=1.0, lr=0.1, fused=fused)
    reference, scaler = torch.optim.AdamW(model.parameters(), eps=1.0, lr=0.1), torch.amp.GradScaler(KIND)
    for _ in range(2):
        sharded.train_step(**inputs, scaler=scaler)
        keep_the_device_busy()
        scaler.step(optimizer)
        scaler.update()
        model(**inputs).loss.backward()
        reference.step()
        for each in (optimizer, reference):
            each.zero_grad()
    torch.testing.assert_close(sharded.full_state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)
