"""What the ops in a rank's graph do on an accelerator: their waits, their copies and their seeds."""

import pytest
import torch
import torch.nn.functional as F

from fxshard.core import ops
from fxshard.core.torch_private import tree_map_only
from fxshard.passes.op_table.entries import OP_TABLE
from tests.devices import backend
from tests.devices.activity import recording
from tests.models import assert_near, batch, build, split

LAYERS = 2


def on_two_devices(model, **options):
    return split(model, devices=backend.devices(2), gpus=2, gpu="a100-80gb", microbatches=1, **options)


def waits_in_ops(activity):
    return sum(count for line, count in activity.wait_lines().items() if "core/ops" in str(line))


def test_experts_wait_once_a_layer_and_not_at_all_for_few_rows():
    model = build("mixtral").train()
    sharded = on_two_devices(model, tp=2, mode="train", recompute="none").train()
    many = batch("mixtral", rows=4, length=9, labels=True)
    with recording() as activity:
        loss = sharded.train_step(**many)
    assert waits_in_ops(activity) == LAYERS * sharded.plan.tp
    assert_near(loss.cpu(), model(**many).loss.detach())

    few = batch("mixtral", rows=4, length=3)
    with recording() as activity, torch.no_grad():
        logits = sharded(**few).logits
    assert waits_in_ops(activity) == 0
    assert_near(logits.cpu(), model(**few).logits.detach())


def test_recomputed_layers_share_one_aligned_mask(monkeypatch):
    model, masks, attention = build("llama").train(), [], F.scaled_dot_product_attention
    sharded, inputs = (
        on_two_devices(model, tp=2, mode="train", recompute="full").train(),
        batch("llama", labels=True),
    )
    want = model(**inputs).loss.detach()
    sharded.train_step(**inputs)

    def noting_the_mask(*args, **kwargs):
        masks.append(args[3])
        return attention(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting_the_mask)
    assert_near(sharded.train_step(**inputs).cpu(), want)
    assert len(masks) == 2 * LAYERS * sharded.plan.tp  # forward, and again in the backward pass
    assert {(mask.shape[-1], mask.stride(-2)) for mask in masks} == {(9, 16)}
    assert len({mask.untyped_storage() for mask in masks}) == sharded.plan.tp


def test_devices_draw_alike_under_one_seed_and_keep_their_generators():
    draws = []
    for device in map(torch.device, backend.devices(2)):
        torch.rand(1 + device.index, device=device)
        before = torch.sim.get_rng_state(device)
        state = ops.reseed(device, 11)
        draws.append(torch.rand(5, device=device).cpu())
        ops.restore(device, state)
        assert torch.equal(torch.sim.get_rng_state(device), before)
    assert torch.equal(*draws)


@pytest.mark.parametrize(
    "name", [name for name in ops.__all__ if name in OP_TABLE and OP_TABLE[name].examples]
)
def test_an_op_of_ours_waits_only_to_count_the_rows_of_looped_experts(name):
    op = OP_TABLE[name]
    args = tree_map_only(torch.Tensor, lambda x: x.to("sim:1"), op.examples[0].draw_args())
    with recording() as activity:
        op.target(*args)
    assert sum(activity.wait_lines().values()) == (op.target is ops.linear_by_expert)


def test_ctc_targets_are_taken_without_a_wait():
    targets, lengths = torch.arange(6, device="sim:0"), torch.arange(4, device="sim:0")
    with recording() as activity:
        ops.ctc_targets(targets, lengths, 1, 2)
    assert not activity.wait_lines()


def test_an_aligned_mask_has_the_same_values_and_stays_broadcast():
    mask = torch.randn(2, 1, 1, 9).to("sim:0").expand(2, 4, 9, 9)
    aligned = ops.aligned_mask(mask)
    assert torch.equal(aligned.cpu(), mask.cpu())
    assert aligned.stride() == (16, 0, 0, 1)
