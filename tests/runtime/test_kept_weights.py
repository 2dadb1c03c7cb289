"""Weights that are divided, on the host or encoded, in one process. Other tests try random keepings."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxshard
from fxshard import FxshardError, FxshardWarning
from fxshard.runtime import free_memory
from tests.models import assert_same_gradients, batch, build, split
from tests.small_modules import Small, assert_same_calls, compiled, rows, without_warnings

ZERO_3 = {"tp": 2, "dp": 3, "zero": 3}
LAYOUTS = [{"tp": 2, "dp": 3, "zero": 2}, ZERO_3, {"tp": 2, "dp": 2, "offload": "full"}]


def loss(self, x):
    return self.mlp(x).square().mean()


def test_each_element_of_tied_and_overlapping_weights_is_owned_once():
    model = build("llama", tie_word_embeddings=True, num_key_value_heads=1)
    sharded = split(model, mode="train", tp=2, pp=2, dp=3, zero=3, batch=6)
    assert len(set(sharded.plan.weights["model.embed_tokens.weight"].stages)) == 2
    assert len(set(sharded.plan.weights["model.layers.0.self_attn.k_proj.weight"].ranges)) <= 1
    assert sum(x.numel() for x in sharded.parameters()) == sum(x.numel() for x in model.parameters())
    inputs = batch("llama", 5, labels=True)
    assert_same_gradients(sharded, model, inputs)
    for weight in sharded.parameters():
        assert weight.grad.untyped_storage().nbytes() == weight.nbytes
    model.train()(**inputs).loss.backward()
    assert_close(sharded.clip_grad_norm_(1.0), nn.utils.clip_grad_norm_(model.parameters(), 1.0))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_copy_has_weights_of_its_own(layout):
    model = nn.Sequential(nn.Linear(4, 10), nn.Tanh(), nn.Linear(10, 4))
    sharded, file = compiled(model, **layout), io.BytesIO()
    torch.save(sharded, file)
    twins = copy.deepcopy(sharded), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for weight in sharded.parameters():
        weight.detach().zero_()
    for twin in twins:
        twin_model = copy.deepcopy(model)
        for weight in (*twin.parameters(), *twin_model.parameters()):
            weight.detach().mul_(2)
        assert_same_calls(twin_model, sharded=twin)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_weight_that_changes_before_the_backward_pass_is_refused(layout):
    sharded = compiled(Small(loss), **layout)
    first = sharded(rows())
    (first + sharded(rows())).backward(retain_graph=True)
    torch.optim.SGD(sharded.parameters(), lr=0.1).step()
    sharded(rows())
    with pytest.raises((FxshardError, RuntimeError), match=r"in ?place"):
        first.backward()


def test_second_derivatives_of_a_replicated_weight_are_refused():
    sharded = compiled(Small(loss), **ZERO_3)
    with pytest.raises(FxshardError, match=r"bias can't be differentiated again"):
        torch.autograd.grad(sharded(rows()), list(sharded.parameters()), create_graph=True)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_penalty_on_the_gradient_of_an_input(layout):
    model = Small(loss)
    sharded = compiled(model, **layout)
    for each in (model, sharded):
        x = rows().requires_grad_()
        torch.autograd.grad(each(x), x, create_graph=True)[0].square().sum().backward()
    assert_close(sharded.full_gradients(), {name: x.grad for name, x in model.named_parameters()})


def test_master_weights_and_a_scaler_on_pieces():
    def trained(**layout):
        sharded = compiled(Small(loss).half(), rows(6).half(), dp=3, **layout)
        optimizer, scaler = sharded.make_optimizer(torch.optim.AdamW), torch.amp.GradScaler("cpu", 2.0**10)
        for _ in range(3):
            sharded.train_step(rows(6).half(), scaler=scaler)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return sharded.full_state_dict()

    want = trained(zero=0)
    assert not torch.equal(want["mlp.0.weight"], Small().half().mlp[0].weight)
    assert_close(trained(zero=3, offload="full"), want)


def test_an_8_bit_optimizer_steps_pieces_on_the_host_and_skips_an_empty_one():
    import bitsandbytes

    model, empty = Small(loss), nn.Parameter(torch.empty(0))
    sharded = compiled(model, offload="full", **ZERO_3)
    sharded.train_step(rows())
    model(rows()).backward()
    empty.grad = torch.empty(0)
    optimizer = sharded.make_optimizer(bitsandbytes.optim.AdamW8bit, [*sharded.parameters(), empty])
    optimizer.step()
    bitsandbytes.optim.AdamW8bit(model.parameters()).step()
    assert_close(sharded.full_state_dict(), model.state_dict())
    assert not optimizer.state[empty]


def test_an_optimizer_that_is_not_element_wise_is_warned_of():
    with pytest.warns(FxshardWarning, match="zero=0 or 1"):
        compiled(Small(loss), dp=2, zero=3).make_optimizer(torch.optim.Adafactor)


@pytest.mark.parametrize("layout", [{"tp": 2, "dp": 2, "zero": 0}, ZERO_3, LAYOUTS[-1]], ids=str)
def test_encoded_weights_are_frozen_and_can_be_copied(layout):
    model = nn.Sequential(nn.Linear(4, 10), nn.Tanh(), nn.Linear(10, 10), nn.Linear(10, 4))
    sharded = compiled(model, quantize="int8", **layout)
    assert_close(sharded.full_state_dict(), model.state_dict(), rtol=0, atol=0.01)
    model.load_state_dict(sharded.full_state_dict())
    file = io.BytesIO()
    torch.save(sharded, file)
    for each in (
        sharded,
        copy.deepcopy(sharded),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        encoded = next(weight for weight in each.parameters() if weight.dtype is torch.uint8)
        for change in (
            each.requires_grad_,
            encoded.zero_,
            lambda x=encoded: nn.init.normal_(x),
            lambda x=encoded: x.data.copy_(0.9 * x.data),
        ):
            with pytest.raises(FxshardError, match="quantised and frozen"):
                change()
        assert_close(each(rows()), model(rows()))
    assert_close(sharded.bfloat16()(rows().bfloat16()).float(), model(rows()), rtol=0, atol=0.03)


def test_compile_checks_the_hosts_free_memory(monkeypatch, tmp_path):
    meminfo, limit = tmp_path / "meminfo", tmp_path / "memory.max"
    monkeypatch.setattr(free_memory, "_MEMINFO", meminfo)
    monkeypatch.setattr(free_memory, "_CONTAINER_LIMIT", limit)
    options = {"mode": "train", "example_inputs": (rows(),)}
    plan = fxshard.plan(Small(), tp=2, offload="full", **options)
    on_cpu = {"devices": ["cpu"] * 2, "example_inputs": (rows(),)}
    meminfo.write_text(f"MemFree: 0 kB\nMemAvailable:  {plan.host_bytes // 1024 + 1} kB\n")
    limit.write_text("max\n")
    with without_warnings():
        fxshard.compile(Small(), plan, **on_cpu)
    limit.write_text(f"{plan.host_bytes - 1}\n")
    with pytest.warns(FxshardWarning, match="The plan offloads .* host_memory="):
        fxshard.compile(Small(), plan, **on_cpu)


def test_thawed_weights_on_the_host_are_compared_with_its_limit():
    model, options = Small(loss).requires_grad_(False), {"tp": 2, "offload": "full"}
    sharded = compiled(model, host_memory=compiled(model, **options).plan.host_bytes, **options)
    with pytest.warns(FxshardWarning, match="more than host_memory"):
        sharded.requires_grad_(True)(rows())
