"""Losses made outside the model, under torchrun. Each use runs on the split and the unsplit model."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxshard
from tests.models import assert_near, batch, build, split
from tests.small_modules import rows


class Tower(nn.Module):
    """Has a weight that both ends use, an input that both ends read, and a head that few losses reach."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = (nn.Sequential(nn.Linear(4, 10), nn.Tanh(), nn.Linear(10, 4)) for _ in "ab")
        self.head = nn.Linear(4, 3)
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x, counts=False):
        early = self.first(x).softmax(-1)
        late = self.second(early * self.scale.clone()) + x
        if counts:
            self.scale.mul_(1.5)
        tied = nn.functional.linear(late, self.first[0].weight)
        return {
            "loss": tied.square().mean(),
            "early": early,
            "late": late,
            "head": self.head(late),
            "norm": self.second[2].bias.square().sum(),
            "detached": late.detach(),
        }


def several_results(model, x):
    out = model(x)
    assert not out["detached"].requires_grad
    (out["loss"] + out["early"].sin().sum() + out["head"].mul_(2).cos().sum() + out["norm"]).backward()


def first_stage_alone(model, x):
    model(x)["early"].sin().sum().backward()


def undivided_batch(model, x):
    model(x[:1])["late"].sin().sum().backward()


def calls_feed_each_other(model, x):
    unused = model(x * 2)
    y = model(model(model.first(x))["late"])["late"]
    (model.head(y).sin().sum() + model(x)["loss"] + unused["loss"].detach()).backward()


def gradients_on_request(model, x):
    """No `.grad` is touched. The first call has none of the second stage's weights."""
    loss, weights = model.second(model.first(x.detach())).sin().sum(), list(model.parameters())
    grads = torch.autograd.grad(loss, weights, allow_unused=True)
    (of_input,) = torch.autograd.grad(model(x)["loss"], x)
    assert all(weight.grad is None for weight in [x, *weights])
    for weight, grad in zip([x, *weights], [of_input, *grads]):
        weight.grad = grad


def retained_and_accumulated(model, x):
    out = model(x)
    out["early"].sin().sum().backward(retain_graph=True)
    out["loss"].backward(retain_graph=True)
    out["late"].sin().sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        out["loss"].backward()


def checkpointed(model, x):
    for is_reentrant in (True, False):
        y = checkpoint(lambda x: model(x.sin())["late"].cos(), x, use_reentrant=is_reentrant)
        y.sum().backward()


def written_buffer(model, x):
    sum(model(x, counts=True)["loss"] for _ in range(2)).backward()


def in_eval_mode(model, x):
    calls_feed_each_other(model.eval(), x)
    model.train()


def hooks_on_parameters(model, x):
    handles = [weight.register_hook(torch.tanh) for weight in model.second.parameters()]
    model(x)["late"].sin().sum().backward()
    for handle in handles:
        handle.remove()


def step_after_a_call(model, x):
    y = model.second(x)
    model.train_step(y) if hasattr(model, "train_step") else model(y)["loss"].backward()


def frozen_stage(model, x):
    model.first.requires_grad_(False)
    out = model(x.detach())
    assert not out["early"].requires_grad
    out["loss"].backward()
    model.requires_grad_(False)
    assert not model(x.detach())["loss"].requires_grad
    model(x)["loss"].backward()
    model.requires_grad_(True)


USES = [
    several_results,
    first_stage_alone,
    undivided_batch,
    calls_feed_each_other,
    gradients_on_request,
    retained_and_accumulated,
    checkpointed,
    written_buffer,
    in_eval_mode,
    hooks_on_parameters,
    step_after_a_call,
    frozen_stage,
]


def assert_same_grads(sharded, model):
    """A weight that the unsplit model leaves without a gradient has none on any rank."""
    found, own = sharded.full_gradients(), dict(sharded.named_parameters())
    for name, weight in model.named_parameters():
        if weight.grad is not None:
            assert_near(found[name], weight.grad, floor=1e-3)
        assert name not in own or (own[name].grad is None) == (weight.grad is None), name


def check_all(layout):
    check_uses(split(Tower(), mode="train", example_inputs=(rows(),), microbatches=2, **layout).train())


def check_uses(sharded):
    model = Tower()
    assert len(set(sharded.plan.weights["first.0.weight"].stages)) == 2
    for use in USES:
        inputs = [rows().requires_grad_() for _ in range(2)]
        try:
            for each, x in zip((sharded, model), inputs):
                each.zero_grad()
                use(each, x)
            assert_same_grads(sharded, model)
            assert_close(inputs[0].grad, inputs[1].grad)
        except Exception as error:
            error.add_note(f"in {use.__name__} with {sharded.plan}")
            raise
    _a_dropped_result_frees_its_graph(sharded)
    loss = sharded.eval()(rows())["loss"]
    with torch.no_grad():
        for weight in sharded.parameters():
            weight += 1
    with pytest.raises(fxshard.FxshardError, match="changed in place"):
        loss.backward()


def _a_dropped_result_frees_its_graph(sharded):
    gc.disable()
    try:
        x = rows()
        storage, loss = weakref.ref(x.untyped_storage()), sharded(x)["loss"]
        del x
        assert storage() is not None
        del loss
        assert storage() is None
    finally:
        gc.enable()


def through_a_cache(layout):
    """The first call's only way to the loss is its cache, whose rows are reordered in between."""
    model, ids = build("llama"), batch("llama", 2)["input_ids"]
    sharded = split(model, mode="train", loop="backward", **layout)
    for each in (sharded, model := copy.deepcopy(model)):
        cache = each(ids[:, :5], use_cache=True).past_key_values
        cache.reorder_cache(torch.tensor([1, 0]))
        each(ids[:, 5:], past_key_values=cache).logits.square().mean().backward()
    assert_same_grads(sharded, model)
