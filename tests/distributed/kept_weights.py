"""Weights that are divided, offloaded or encoded, under torchrun."""

import copy
from dataclasses import replace
from itertools import cycle
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import fxshard
from fxshard.core import keeping
from fxshard.core.keeping import PLAIN, Keeping
from fxshard.core.ops import select_ranges
from fxshard.runtime.torchrun import pieces
from fxshard.runtime.torchrun.pieces import Division, Gather, ReduceScatter
from tests.distributed.backward_passes import Tower, assert_same_grads
from tests.models import assert_near, assert_same_gradients, batch, build, split
from tests.small_modules import Small, assert_same_calls, rows

CPU = torch.device("cpu")
KEEPINGS = [
    Keeping(divided=True, resident=False),
    Keeping(divided=True, first_replica=1),
    PLAIN,
    Keeping(divided=True, on_host=True, resident=False, first_replica=1),
    Keeping(on_host=True),
    Keeping(on_host=True, resident=False),
    Keeping(divided=True, on_host=True),
]
EVEN_BUCKET = [Division((2, 48), 1, (((0, 16),), ((16, 32),), ((32, 48),)))]
UNEVEN_BUCKET = [
    Division((3, 7), 1, (((0, 1), (5, 7)), (), ((1, 5),))),
    Division((1,), 0, ((), (), ((0, 1),))),
    Division((0, 2), 0, ((), (), ())),
]


def collectives_of_pieces(folder):
    """For three ranks. NCCL's calls run over gloo too."""
    rank, group = dist.get_rank(), dist.group.WORLD
    for backend, divisions in [("gloo", UNEVEN_BUCKET), ("nccl", UNEVEN_BUCKET), ("nccl", EVEN_BUCKET)]:
        torch.manual_seed(0)
        shards = [torch.randint(50, each.shape).float() for each in divisions]
        own = [select_ranges(x, each.dim, each.pieces[rank]) for x, each in zip(shards, divisions)]
        dtypes = [torch.bfloat16, torch.uint8, torch.float64][: len(divisions)]
        with mock.patch.object(pieces, "backend_for", return_value=backend):
            gather = Gather(divisions, dtypes, CPU, group)
            assert gather.buffer.layout.is_padded == (divisions is EVEN_BUCKET)
            gather.start(own)
            gathered = gather.finish([None] * len(divisions))
            gradients = [None if rank == 0 else (rank + 1) * x.half() for x in shards]
            sums = list(ReduceScatter(gradients, divisions, torch.float32, CPU, group).finish())
        assert_close(gathered, [x.to(dtype) for x, dtype in zip(shards, dtypes)], rtol=0, atol=0)
        assert_close(sums, [5 * x for x in own], rtol=0, atol=0)


def kept_in_every_way(plan):
    """Return a plan whose weights take turns at the keepings."""
    weights = {
        name: replace(placement, keeping=kept)
        for (name, placement), kept in zip(plan.weights.items(), cycle(KEEPINGS))
    }
    return replace(plan, weights=weights, zero=3)


def kept_towers(devices=None, **layout):
    """Return a split model with every keeping, and the unsplit one. With `tp`, two shards overlap."""
    model = Tower()
    plan = fxshard.plan(model, mode="train", example_inputs=(rows(),), microbatches=2, **layout)
    plan = kept_in_every_way(plan)
    if plan.tp == 2:
        overlapping = {"dim": 0, "ranges": (((0, 7),), ((4, 10),))}
        names = ("first.0.weight", "first.0.bias", "second.0.weight")
        cut = {name: replace(plan.weights[name], **overlapping) for name in names}
        plan = replace(plan, weights=dict(plan.weights) | cut)
    return split(model, plan, devices=devices, example_inputs=(rows(),)).train(), model


def assert_trains_alike(sharded, model):
    """Each step adds up both kinds of pass. Of three rows, the second replica has a microbatch too few."""
    settings = {"lr": 0.05, "eps": 1e-3}
    optimizers = (
        sharded.make_optimizer(torch.optim.AdamW, **settings),
        torch.optim.AdamW(model.parameters(), **settings),
    )
    for _ in range(2):
        for x, is_ordinary in [(rows(3), False), (rows(3), True), (rows(), False)]:
            want = model(x)["loss"]
            want.backward()
            got = sharded(x)["loss"] if is_ordinary else sharded.train_step(x)
            if is_ordinary:
                got.backward()
            assert_near(got.detach().cpu(), want.detach())
        assert_same_grads(sharded, model)
        norm = sharded.clip_grad_norm_(0.1)
        assert_near(norm.cpu(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(sharded.full_state_dict(), dict(model.state_dict()), rtol=1e-4, atol=1e-5)


def every_keeping(folder):
    for layout in ({"tp": 2, "dp": 2}, {"pp": 2, "dp": 2}):
        sharded, model = kept_towers(**layout)
        assert_trains_alike(sharded, model)
        for path in ("first.0", "second.0", "second.2"):
            whole = sharded.get_submodule(path).weight.detach().clone()
            assert_near(whole, model.get_submodule(path).weight.detach())
    sharded.save_checkpoint(folder / "kept")
    loss = sharded(rows())["loss"]
    sharded.load_checkpoint(folder / "kept")
    with pytest.raises(fxshard.FxshardError, match="changed in place"):
        loss.backward()


def replicas_that_save_differently(folder):
    """The first replica has two rows, and its product saves a copy of the weight. The others save a view."""
    model = Small(lambda self, x: (self.mlp(x)[:, None] @ self.heads).sum(1).tanh())
    model.heads = torch.nn.Parameter(torch.randn(2, 4, 4))
    dp = dist.get_world_size()
    with mock.patch.object(keeping, "FETCH_BUCKET_BYTES", 1):
        assert_same_calls(model, rows(dp + 1), dp=dp, zero=3, microbatches=1)


def quantised_pieces(folder):
    """The replicas divide the bytes of a weight, and train adapters on it."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = build("llama", num_hidden_layers=1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    options = {"dp": dist.get_world_size(), "zero": 3, "quantize": "nf4", "lora": copy.deepcopy(config)}
    other = copy.deepcopy(model)
    other.model.layers[0].mlp.up_proj.weight.data += dist.get_rank()
    with pytest.warns(fxshard.FxshardWarning, match="rank 0's values"):
        sharded = split(other, mode="train", **options)
    for linear in model.model.modules():
        if isinstance(linear, torch.nn.Linear):
            linear.weight.data = dequantize_4bit(*quantize_4bit(linear.weight.data, quant_type="nf4"))
    model = peft.get_peft_model(model, config)
    state = sharded.full_state_dict()
    model.load_state_dict({key: x for key, x in state.items() if "lora_" in key}, strict=False)
    assert_close(state, dict(model.state_dict()), rtol=0, atol=0)
    path = "base_model.model.model.layers.0.mlp.up_proj"
    wanted = model.get_submodule(path).weight
    assert_close(sharded.get_submodule(path).weight.detach().clone(), wanted, rtol=0, atol=0)
    assert sharded.get_parameter(f"{path}.weight").nbytes < 0.4 * wanted.numel()
    assert_same_gradients(sharded, model, batch("llama", 3, labels=True))
