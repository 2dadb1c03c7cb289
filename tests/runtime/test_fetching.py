"""When a rank fetches and decodes its weights, and what autograd keeps of them meanwhile."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxshard
from fxshard.core import keeping
from fxshard.core.ops import decoded_weights
from fxshard.runtime.backends.local_supply import LocalSupply
from tests.models import split

LAYERS, WIDTH = 3, 64


class Stack(nn.Module):
    """Each layer is a block with two weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Tanh(), nn.Linear(4 * WIDTH, WIDTH, False)
            )
            for _ in range(LAYERS)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


def rows():
    return torch.randn(2, 3, WIDTH, generator=torch.Generator().manual_seed(0), requires_grad=True)


def compiled(model, recomputed=False, **options):
    plan = fxshard.plan(model, gpus=1, mode="train", example_inputs=(rows(),), microbatches=1, **options)
    blocks = sorted({block for placement in plan.weights.values() for block in placement.blocks})
    return fxshard.compile(
        model, replace(plan, recomputed=tuple(blocks) if recomputed else ()), devices=["cpu"]
    )


class Fetches:
    """Records each fetch, and how many fetched weights were alive at most."""

    def __init__(self, monkeypatch):
        self.names, self.dtypes, self.alive, self.most_alive = [], set(), weakref.WeakSet(), 0
        start_fetch = LocalSupply.start_fetch

        def recorded(supply, names, dtypes):
            shards = start_fetch(supply, names, dtypes)()
            self.names += [name.removeprefix("layers.").removesuffix(".weight") for name in names]
            self.dtypes.update(dtypes)
            self.alive.update(shard.untyped_storage() for shard in shards)
            self.most_alive = max(self.most_alive, len(self.alive))
            return lambda: shards

        monkeypatch.setattr(LocalSupply, "start_fetch", recorded)


@pytest.mark.parametrize(
    ("recomputed", "backward_order", "most_alive"),
    [(False, "2.2 2.0 1.2 1.0 0.2 0.0", 2), (True, "2.0 2.2 1.0 1.2 0.0 0.2", 3)],
)
def test_each_pass_fetches_each_bucket_once_and_keeps_none(
    monkeypatch, recomputed, backward_order, most_alive
):
    model = Stack()
    sharded, fetches = compiled(model, recomputed, offload="full"), Fetches(monkeypatch)
    monkeypatch.setattr(keeping, "FETCH_BUCKET_BYTES", 1)
    got, want = rows(), rows()
    loss = sharded(got).square().sum()
    assert fetches.names == ["0.0", "0.2", "1.0", "1.2", "2.0", "2.2"] and not fetches.alive
    for _ in range(2):  # A retained graph keeps no more.
        fetches.names.clear()
        loss.backward(retain_graph=True)
        model(want).square().sum().backward()
        assert fetches.names == backward_order.split() and not fetches.alive
    assert fetches.most_alive == most_alive
    assert_close(got.grad, want.grad)
    assert_close(sharded.full_gradients(), {name: weight.grad for name, weight in model.named_parameters()})


def test_autocast_fetches_the_narrow_dtype(monkeypatch):
    sharded, fetches = compiled(Stack(), offload="full"), Fetches(monkeypatch)
    with torch.autocast("cpu", torch.bfloat16):
        sharded(rows()).sum().backward()
    assert fetches.dtypes == {torch.bfloat16}
    assert {weight.grad.dtype for weight in sharded.parameters()} == {torch.float32}


@pytest.mark.parametrize("recomputed", [False, True])
def test_one_decoded_weight_is_alive_at_a_time(monkeypatch, recomputed):
    alive, counts, decode = weakref.WeakSet(), [], decoded_weights.decode

    def counted(*args, **kwargs):
        result = decode(*args, **kwargs)
        alive.add(result.untyped_storage())
        counts.append(len(alive))
        return result

    monkeypatch.setattr(decoded_weights, "decode", counted)
    model = nn.Sequential(Stack(), nn.LayerNorm(WIDTH))
    compiled(model, recomputed, quantize="int8")(rows()).square().sum().backward()
    assert len(counts) >= 4 * LAYERS and set(counts) == {1}


def test_the_users_own_hooks_get_all_but_the_weights():
    sharded, shapes = compiled(Stack(), offload="full"), set()

    def pack(x):
        shapes.add(tuple(x.shape))
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        sharded(rows()).sum().backward()
    assert shapes and not shapes & {(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)}


def test_a_write_to_a_saved_result_is_still_noticed():
    model = nn.Sequential(nn.Linear(WIDTH, 4), nn.Tanh())
    result = split(model, gpus=1, mode="train", example_inputs=(rows(),), microbatches=1, offload="full")(
        rows()
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.mul_(2).sum().backward()
