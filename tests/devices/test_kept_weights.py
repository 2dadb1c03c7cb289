"""Divided and offloaded weights on devices whose memory is not the host's, with and without side streams."""

import contextlib
import copy
import functools
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

import fxshard
from fxshard.core.keeping import Keeping
from fxshard.runtime import copies
from tests.devices import backend, random_keepings
from tests.devices.activity import Activity, recording
from tests.devices.streams import with_streams
from tests.devices.test_one_process import WRITES, assert_follows, on_devices
from tests.models import assert_near, batch, build, split
from tests.small_modules import Small, rows

ROWS, LENGTH, LAYERS = 4, 16, 2
CASES = {
    "ZeRO-2": {"dp": 2, "zero": 2},
    "ZeRO-3": {"dp": 2, "zero": 3},
    "offload": {"pp": 2, "offload": "full"},
    "ZeRO-3 with offload": {"dp": 2, "zero": 3, "offload": "full"},
}


class Step(NamedTuple):
    plan: fxshard.Plan
    peak_bytes: dict[int, int]  # from loading on
    lasting_bytes: dict[int, int]  # after the second step
    activity: Activity  # of that step
    side_stream_bytes: int  # likewise


@functools.cache
def two_steps(case):
    """The layers are wide, so that the weights outweigh the activations."""
    model = build("llama", num_hidden_layers=LAYERS, hidden_size=128, intermediate_size=512).train()
    inputs = batch("llama", ROWS, LENGTH, labels=True)
    reference = torch.optim.AdamW(model.parameters(), eps=1e-3)
    with with_streams() as streams, recording() as whole_run:
        options = {"mode": "train", "batch": ROWS, "microbatches": 2, "recompute": "none"}
        sharded = on_devices(model, **options, **CASES[case]).train()
        optimizer = sharded.make_optimizer(torch.optim.AdamW, eps=1e-3, fused=True)
        for _ in range(2):
            streams.uploaded_bytes = streams.downloaded_bytes = 0
            with recording() as activity:
                loss = sharded.train_step(**inputs)
                assert streams.host_is_free_to_write()
                optimizer.step()
                optimizer.zero_grad()
            lasting_bytes = dict(whole_run.held_bytes)
            want = model(**inputs).loss
            want.backward()
            reference.step()
            reference.zero_grad()
            assert_near(loss.cpu(), want.detach())
        assert_close(sharded.full_state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)
    side_stream_bytes = streams.uploaded_bytes + streams.downloaded_bytes
    return Step(sharded.plan, whole_run.peak_bytes, lasting_bytes, activity, side_stream_bytes)


@pytest.mark.parametrize("case", CASES)
def test_no_device_holds_more_than_planned(case):
    step = two_steps(case)
    for rank in step.plan.ranks:
        planned_bytes = rank.peak_bytes - rank.memory.overhead
        assert 0.5 * planned_bytes <= step.peak_bytes[rank.rank] <= planned_bytes, rank


@pytest.mark.parametrize(
    ("case", "copies_kept"), [("ZeRO-2", 2 + 3), ("ZeRO-3", 3), ("offload", 0), ("ZeRO-3 with offload", 0)]
)
def test_no_fetched_weight_or_gradient_outlasts_a_step(case, copies_kept):
    """A weight and AdamW's two moments are three copies, and under ZeRO-2 each replica has a working copy."""
    step = two_steps(case)
    model_bytes = 4 * step.plan.model.parameters
    assert sum(step.lasting_bytes.values()) / model_bytes == pytest.approx(copies_kept, abs=0.005)


@pytest.mark.parametrize("case", ["offload", "ZeRO-3 with offload"])
def test_offloading_copies_what_was_planned_on_side_streams(case):
    step = two_steps(case)
    assert step.side_stream_bytes == pytest.approx(
        sum(rank.copied_bytes for rank in step.plan.ranks), rel=0.1
    )
    assert not step.activity.waits, step.activity.wait_lines()


@pytest.mark.parametrize("seed", range(2, 6))
def test_any_keeping_gives_the_unsplit_models_numbers(seed):
    random_keepings.trial(seed)


def kept(model, keeping, **layout):
    """Return a small module's split model, with all weights kept alike."""
    count = layout.get("tp", 1) * layout.get("dp", 1)
    options = {"mode": "train", "example_inputs": (rows(6),)}
    plan = fxshard.plan(model, gpu="a100-80gb", **options, **{"tp": 1, "pp": 1, "dp": 1} | layout)
    weights = {name: replace(each, keeping=keeping) for name, each in plan.weights.items()}
    plan = replace(plan, weights=weights, zero=3 if keeping.divided else 0)
    return split(model, plan, devices=backend.devices(count), example_inputs=(rows(6),))


@pytest.mark.parametrize("streams", [with_streams, contextlib.nullcontext], ids=["streams", "no streams"])
def test_an_ordinary_loop_with_tied_weights(streams):
    model = build("gpt2")
    with streams() as state:
        sharded = on_devices(model, mode="train", tp=2, pp=2, offload="full", batch=4)
        assert all(weight.is_cpu and weight.is_pinned() == bool(state) for weight in sharded.parameters())
        inputs = batch("gpt2", labels=True)
        model.train()(**inputs).loss.backward()
        sharded.train()(**inputs).loss.backward()
        for name, gradient in sharded.full_gradients().items():
            assert_near(gradient, model.get_parameter(name).grad, floor=1e-2)
        norm = sharded.clip_grad_norm_(0.1)
    assert norm.device == sharded.device
    assert_close(norm.cpu(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))


def test_the_host_may_write_after_a_backward_pass_that_only_fetches():
    model, x = Small().requires_grad_(False), rows(6).requires_grad_()
    with with_streams() as streams:
        sharded = kept(model, Keeping(on_host=True, resident=False))
        result = sharded(x.to(sharded.device))
        forward_bytes = streams.uploaded_bytes
        result.sum().backward()
        assert streams.uploaded_bytes > forward_bytes
        assert streams.host_is_free_to_write()


def write_through_numpy(weight):
    weight.requires_grad_(False).numpy()[...] = 0


@pytest.mark.parametrize("write", [*WRITES.values(), write_through_numpy], ids=[*WRITES, "through NumPy"])
def test_a_working_copy_is_uploaded_when_its_owner_has_changed(write):
    model = Small()
    with with_streams():
        sharded = kept(model, Keeping(on_host=True))
    weight = sharded.get_parameter("mlp.0.weight")

    def bytes_of_a_call():
        with recording() as activity, torch.no_grad():
            sharded(rows(6))
        return activity.from_host_bytes() - rows(6).nbytes

    assert bytes_of_a_call() == sum(x.nbytes for x in model.parameters())
    assert bytes_of_a_call() == 0
    write(weight)
    assert bytes_of_a_call() == weight.nbytes
    assert not weight.any()
    assert_follows(sharded, model)


def test_copies_and_conversions_stay_pinned():
    model = Small()
    with with_streams():
        sharded = copy.deepcopy(kept(model, Keeping(divided=True, on_host=True), tp=2, dp=2))
        assert all(weight.is_pinned() for weight in sharded.parameters())
        assert_follows(sharded, model)
        sharded.bfloat16()
        assert all(weight.is_pinned() for weight in sharded.parameters())
        with torch.no_grad():
            x = rows(6).bfloat16()
            assert_near(sharded(x).cpu(), model.bfloat16()(x), share=0.03)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_steps_weights_on_the_host(fused):
    """The simulated device refuses the copy to the host that torch would make without waiting."""
    model = Small(lambda self, x: self.mlp(x).square().mean())
    sharded = kept(model, Keeping(on_host=True), tp=2)
    optimizer, scaler = (
        torch.optim.AdamW(sharded.parameters(), eps=1.0, fused=fused),
        torch.amp.GradScaler("sim"),
    )
    for overflows in (True, False):
        optimizer.zero_grad()
        sharded.train_step(rows(6), scaler=scaler)
        if overflows:
            next(sharded.parameters()).grad.fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
    model(rows(6)).backward()
    torch.optim.AdamW(model.parameters(), eps=1.0).step()
    assert_close(sharded.full_state_dict(), model.state_dict(), rtol=0, atol=1e-7)


def test_master_weights_of_host_owners_stay_on_the_host():
    model, x = Small(lambda self, x: self.mlp(x).square().mean()), rows(6).half()
    options = {"mode": "train", "tp": 2, "dp": 2, "zero": 3, "offload": "full", "example_inputs": (x,)}
    with with_streams():
        sharded = on_devices(copy.deepcopy(model.half()), **options)
        optimizer = sharded.make_optimizer(torch.optim.AdamW, eps=0.1, lr=0.1)
        scaler = torch.amp.GradScaler("sim", 2.0**10)
        sharded.train_step(x, scaler=scaler)
        scaler.step(optimizer)
    states = [x for state in optimizer.state.values() for x in state.values()]
    assert {(x.device.type, x.dtype) for x in states} == {("cpu", torch.float32)}
    model.float()(x.float()).backward()
    torch.optim.AdamW(model.parameters(), eps=0.1, lr=0.1).step()
    assert_close(sharded.full_state_dict(), model.half().state_dict(), rtol=0, atol=1e-3)


def test_a_copy_holds_garbage_until_it_is_waited_for_and_one_that_is_dropped_waits():
    device, values = torch.device("sim:1"), torch.arange(6.0)
    with with_streams():
        upload = copies.start_upload([copies.pinned(values, device)], device, [torch.float64])
        (target,) = upload.results
        assert target.cpu().isnan().all()
        del upload
        assert_close(target.cpu(), values.double())
        download = copies.start_download([target + 1])
        assert download.results[0].isnan().all()
        assert_close(download.synchronize(), [values.double() + 1])
