"""Scenarios for two ranks: collectives run beside the backward pass, and gradients keep their memory."""

import contextlib
import copy
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from fxshard.runtime.params import gradient_buckets
from fxshard.runtime.torchrun.pieces import ReduceScatter
from tests.devices import backend
from tests.devices.activity import recording
from tests.models import assert_near, batch, build, split


@dataclass
class Span:
    """The FLOPs that the device had done when a collective started, and when it was waited for."""

    start: int
    stop: int | None = None


class LateSum:
    """An all-reduce that takes place only when it is waited for. Until then its tensor holds NaN."""

    def __init__(self, x, reduce, span, clock):
        self.x, self.values, self.reduce, self.span, self.clock = x, x.clone(), reduce, span, clock
        x.fill_(torch.nan)

    def wait(self):
        self.span.stop = self.clock()
        self.reduce(self.values)
        self.x.copy_(self.values)


@contextlib.contextmanager
def spans_of_collectives():
    """Yield the spans of the asynchronous all-reduces and of the reduce-scatters, and the device's clock."""
    spans, all_reduce, start, finish = [], dist.all_reduce, ReduceScatter._start, ReduceScatter.finish

    def late(x, *args, async_op=False, **kwargs):
        if not async_op:
            return all_reduce(x, *args, **kwargs)
        spans.append(Span(clock()))
        return LateSum(x, lambda values: all_reduce(values, *args, **kwargs), spans[-1], clock)

    def noting_start(scatter, group):
        scatter.span = Span(clock())
        spans.append(scatter.span)
        return start(scatter, group)

    def noting_finish(scatter):
        scatter.span.stop = clock()
        return finish(scatter)

    with (
        recording() as activity,
        mock.patch.object(dist, "all_reduce", late),
        mock.patch.multiple(ReduceScatter, _start=noting_start, finish=noting_finish),
    ):
        clock = activity.busy.total
        yield spans, clock


def assert_gradients(sharded, reference):
    for name, grad in sharded.full_gradients().items():
        assert_near(grad, reference.get_parameter(name).grad, floor=1e-6)


def spans_of_a_step(model, inputs, ordinary=False, **layout):
    """Return the spans of a step whose gradients are right, and all its FLOPs."""
    reference = copy.deepcopy(model)
    reference(*inputs[0], **inputs[1])["loss"].backward()
    sharded = split(model, mode="train", devices=["sim"], gpu="a100-80gb", recompute="none", **layout).train()
    with spans_of_collectives() as (spans, clock):
        if ordinary:
            sharded(*inputs[0], **inputs[1])["loss"].backward()
        else:
            sharded.train_step(*inputs[0], **inputs[1])
    assert_gradients(sharded, reference)
    return spans, clock()


class Branches(nn.Module):
    """The first MLP's sum is not needed until the second MLP has run."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 1, bias=False)) for _ in range(2)
        )

    def forward(self, x):
        return {"loss": torch.maximum(self.first(x), self.second(x)).square().mean()}


def collectives_overlap(folder):
    backend.install()
    model = build("llama", num_hidden_layers=2, attention_bias=True, tie_word_embeddings=False)
    inputs = (), batch("llama", rows=4, labels=True)

    with mock.patch.object(gradient_buckets, "BUCKET_BYTES", 2**15):
        for ordinary in (False, True):
            spans, flops = spans_of_a_step(model, inputs, ordinary, dp=2, zero=0, microbatches=2)
            # The last backward pass is the last third of the step.
            assert 0.6 * flops < spans[0].start < 0.75 * flops and spans[-1].start == flops
            assert len({span.start for span in spans}) > 4 and {span.stop for span in spans} == {flops}

    spans, _ = spans_of_a_step(model, inputs, dp=2, zero=3, microbatches=1)
    assert len(spans) > 2 and all(span.stop > span.start for span in spans[:2])

    spans, _ = spans_of_a_step(model, inputs, tp=2, microbatches=1)
    assert sum(span.stop > span.start for span in spans) >= 4  # attention and the MLP of each layer

    torch.manual_seed(0)
    rows = torch.randn(4, 64)
    spans, _ = spans_of_a_step(Branches(), ((rows,), {}), tp=2, microbatches=1, example_inputs=(rows,))
    assert spans[0].stop - spans[0].start == 2 * 4 * 128 * (64 + 1)  # the second MLP's two products


def gradients_keep_their_memory(folder):
    model = build("llama", num_hidden_layers=1)
    sharded = split(model, mode="train", dp=2, zero=0).train()
    first, second = (batch("llama", rows=rows, labels=True) for rows in (3, 4))
    weight = next(sharded.parameters())

    def step(inputs):
        for each in (sharded, model):
            each.zero_grad()
        sharded.train_step(**inputs)
        model(**inputs).loss.backward()
        assert_gradients(sharded, model)

    step(first)
    (flat,) = gradient_buckets.memory_of(sharded._engine.store).values()
    step(second)
    assert weight.grad.untyped_storage() is flat.untyped_storage()

    kept, values = weight.grad, weight.grad.clone()
    step(first)
    assert torch.equal(kept, values) and not torch.equal(weight.grad, values)

    weight.grad = weight.grad.clone()  # which is no longer in its bucket
    sharded.train_step(**second)
    model(**second).loss.backward()
    assert_gradients(sharded, model)

    with torch.no_grad():
        sharded(**first)
    assert not gradient_buckets.memory_of(sharded._engine.store)
