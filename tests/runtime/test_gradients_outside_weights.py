"""Gradients that lead elsewhere than to the weights: to the caller's graph, and to buffers."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxshard
from tests.small_modules import Small, compiled, rows, without_warnings


def loss_of(self, x):
    return self.mlp(x * self.table).square().mean()


@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}, {"dp": 2}], ids=str)
def test_a_training_step_runs_one_backward_pass_through_what_made_its_input(layout):
    model, encoder, gradients = Small(loss_of), nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
    sharded = compiled(model, microbatches=2, **layout)
    for step in (sharded.train_step, lambda x: model(x).backward()):
        encoder.zero_grad()
        encoded = encoder(rows())
        encoded.register_hook(lambda grad: grad / grad.norm())
        step(encoded)
        gradients.append(encoder[0].weight.grad)
    assert_close(*gradients)


def test_a_buffer_that_requires_grad_gets_its_gradient_or_is_refused():
    model = Small(loss_of)
    pipeline, tensor_group = compiled(model, pp=2, microbatches=2), compiled(model, tp=2)
    for module in (model, pipeline, tensor_group):
        module.table.requires_grad_()
    model(rows()).backward()
    pipeline.train_step(rows())
    assert_close(pipeline.table.grad, model.table.grad)
    for call in (tensor_group, tensor_group.train_step):
        with pytest.raises(fxshard.FxshardError, match="buffer table requires grad"):
            call(rows())
    with torch.no_grad():
        assert_close(tensor_group(rows()), model(rows()))


def test_a_gradient_from_one_call_into_another_through_a_buffer_is_warned_of():
    def remembering(keep):
        def forward(self, x):
            y = self.mlp(x + self.table)
            self.table = keep(y.mean((0, 1)))
            return y

        return compiled(Small(forward), tp=2, microbatches=1)

    with pytest.warns(fxshard.FxshardWarning, match="keeps only its value"):
        remembering(lambda state: state)(rows())
    detaching = remembering(torch.Tensor.detach)
    with without_warnings():
        detaching(rows())
