"""The zero-bubble and interleaved schedules in one process."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.modeling_outputs import CausalLMOutput

import fxshard
from fxshard.emit import emit
from fxshard.runtime.interpreter import Interpreter
from fxshard.visualize.timeline import timeline
from tests.launch import ROOT
from tests.models import assert_same_gradients, batch, build, split

SAMPLE = ROOT / "tests/data/plan-format-2-interleaved.json"


def test_zero_bubble_puts_the_weights_gradients_off_and_does_no_product_twice(monkeypatch):
    model, inputs = build("llama"), batch("llama", 5, labels=True)
    sharded = split(model, mode="train", batch=6, tp=2, pp=2, microbatches=3, schedule="zero-bubble")
    assert_same_gradients(sharded, model, inputs, batch("llama", 2, labels=True))
    assert {bar.kind for bar in timeline(sharded.plan).rows[1]} == {"forward", "backward", "gradients"}

    flops, execute = {"Forward": 0, "Backward": 0, "WeightGradients": 0}, Interpreter._execute

    def counted(interpreter, dp_rank, instruction):
        with FlopCounterMode(display=False) as counter:
            execute(interpreter, dp_rank, instruction)
        if type(instruction).__name__ in flops:
            flops[type(instruction).__name__] += counter.get_flop_counts()["Global"].get(torch.ops.aten.mm, 0)

    monkeypatch.setattr(Interpreter, "_execute", counted)
    sharded.train_step(**inputs)
    assert flops["Forward"] == flops["Backward"] == flops["WeightGradients"] > 0


class Offsets(nn.Module):
    """For a microbatch of one row, each offset's first gradient is a view of that of a product's result."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))
        self.offsets = nn.ParameterList(torch.randn(3, 8) for _ in range(6))

    def forward(self, x):
        for layer, offset in zip(self.layers, self.offsets):
            x = (layer(x) + offset[None]).tanh()
        return CausalLMOutput(loss=x.square().mean())


def test_a_gradient_that_waits_is_not_added_to_by_later_microbatches():
    torch.manual_seed(0)
    model, inputs = Offsets(), {"x": torch.randn(4, 3, 8)}
    layout = {"pp": 3, "microbatches": 4, "schedule": "zero-bubble", "recompute": "none"}
    assert_same_gradients(split(model, mode="train", example_inputs=inputs, **layout), model, inputs)


def test_a_saved_interleaved_plan_runs_every_kind_of_call(tmp_path):
    """Its stages differ in width, and its head is tied to the first stage's table."""
    model, plan = build("gpt2"), fxshard.Plan.load(SAMPLE)
    assert (plan.format, plan.schedule, plan.laps, plan.widths) == (2, "interleaved", 2, (2, 1))
    assert fxshard.Plan.from_dict(plan.to_dict()) == plan
    assert {bar.lap for bar in timeline(plan).rows[0]} == {0, 1}
    sharded = split(model, plan)
    assert_same_gradients(sharded, model, batch("gpt2", 5, labels=True))
    assert_same_gradients(sharded, model, batch("gpt2", 5, labels=True), ordinary=True)
    prompt = batch("gpt2") | {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(sharded.eval().generate(**prompt), model.generate(**prompt))
    for graph in sharded.graphs.values():
        read = {node.target for node in graph.graph.find_nodes(op="get_attr")}
        assert read >= dict(graph.named_parameters()).keys()

    with pytest.raises(fxshard.FxshardError, match="interleaved schedule"):
        emit(model, plan, tmp_path)
    with pytest.raises(fxshard.FxshardError, match="laps is 2, but schedule is '1f1b'"):
        fxshard.Plan.from_dict(plan.to_dict() | {"schedule": "1f1b"})
