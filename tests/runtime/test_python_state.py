"""Python state that a trace has read: a change to it is followed, or refused."""

import functools
import itertools
import os
import random
import threading
import types

import numpy as np
import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxshard
from tests import small_modules
from tests.models import assert_same_outputs, batch, build, split
from tests.small_modules import Small, assert_same_calls, compiled, rows, traces_of, without_warnings


def reads_everything(self, x):
    y = self.finish(self.layers(self.mlp(x))) * self.gain * self.factors[1] * self.settings.nested["scale"]
    return y + self.plain + self.table + torch.from_numpy(self.array) + getattr(self, "late", 0)


def reader():
    return Small(
        reads_everything,
        layers=nn.Sequential(nn.LeakyReLU(0.1), nn.BatchNorm1d(3)),
        finish=torch.tanh,
        gain=1,
        factors=[1.0, 2.0],
        settings=types.SimpleNamespace(nested={"scale": 1.5}),
        plain=torch.ones(4),
        array=np.ones(4, np.float32),
    )


def each(model, cls):
    return [module for module in model.modules() if isinstance(module, cls)]


CHANGES = {
    "a number": lambda m: setattr(m, "gain", 2.5),
    "a new attribute": lambda m: setattr(m, "late", 3),
    "a function": lambda m: setattr(m, "finish", torch.sin),
    "an element of a list": lambda m: m.factors.__setitem__(1, 3.0),
    "an entry of an object's dict": lambda m: m.settings.nested.update(scale=0.5),
    "a plain tensor, in place": lambda m: m.plain.data.mul_(3),
    "a plain tensor, replaced": lambda m: setattr(m, "plain", torch.arange(4.0)),
    "an array": lambda m: m.array.fill(5),
    "a buffer, in place": lambda m: m.table.data.zero_(),
    "a buffer, replaced": lambda m: setattr(m, "table", torch.arange(4.0)),
    "a buffer's data of another shape": lambda m: setattr(m.table, "data", torch.ones(3, 1)),
    "a buffer of another shape": lambda m: setattr(m, "table", torch.ones(3, 1)),
    "a submodule's attribute": lambda m: setattr(each(m, nn.LeakyReLU)[0], "negative_slope", 0.7),
    "a submodule's mode": lambda m: each(m, nn.BatchNorm1d)[0].eval(),
    "a submodule's flag": lambda m: setattr(m.layers[1], "training", False),
    "a frozen submodule": lambda m: m.mlp[0].requires_grad_(False),
    "a submodule": lambda m: m.mlp.__setitem__(1, nn.ReLU()),
    "a submodule of the model": lambda m: setattr(m, "layers", nn.Identity()),
    "a function by a module": lambda m: setattr(m, "finish", nn.ReLU()),
    "one more layer": lambda m: m.mlp.append(nn.ReLU()),
    "an inserted layer": lambda m: m.mlp.insert(0, nn.ReLU()),
    "a layer less": lambda m: m.mlp.__delitem__(1),
    "a sliced weight's data": lambda m: setattr(m.mlp[0].weight, "data", torch.ones(10, 4)),
    "a sliced weight, in place": lambda m: m.mlp[0].weight.data.zero_(),
    "a sliced weight's flag": lambda m: setattr(m.mlp[0].weight, "requires_grad", False),
    "a submodule's forward": lambda m: setattr(m.mlp, "forward", torch.sin),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed(name):
    model = reader()
    sharded = assert_same_calls(model, tp=2)
    for target in (model, sharded):
        CHANGES[name](target)
        target.zero_grad()
    assert_same_calls(model, sharded=sharded)


REFUSED = {
    "a weight": lambda m: setattr(m.mlp[2], "bias", nn.Parameter(torch.ones(4))),
    "a weight, by deleting it": lambda m: delattr(m.mlp[0], "weight"),
    "a sliced weight's shape": lambda m: setattr(m.mlp[0].weight, "data", torch.ones(3, 4)),
    "a wider dtype": lambda m: m.mlp.double(),
    "a callable object that is new": lambda m: (setattr(m, "late", threading.Lock()), m(rows())),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_change_is_refused(name):
    model = reader()
    sharded = compiled(model, tp=2)
    with pytest.raises(fxshard.FxshardError):
        REFUSED[name](sharded)
    if hasattr(sharded, "late"):
        del sharded.late
    assert_same_calls(model, sharded=sharded)


def test_what_is_attached_and_not_read_is_no_obstacle():
    model = Small()
    sharded = compiled(model)
    sharded.lock = threading.Lock()
    with pytest.warns(fxshard.FxshardWarning, match="head was added after compile"):
        sharded.head = nn.Linear(4, 1)
    assert sharded.head(sharded(rows())).shape == (5, 3, 1)
    assert "head.weight" in dict(sharded.named_parameters())


SCALE = 2


class Settings:
    offset = 1

    def applied_to(self, y):
        return y + Settings.offset + float(os.environ.get("FXSHARD_TEST_OFFSET", 0)) + small_modules.UNIT


class Derived(Small):
    def forward(self, x):
        return self.settings.applied_to(super().forward(x))


def test_what_helpers_read_from_classes_modules_and_the_environment(monkeypatch):
    monkeypatch.setattr(small_modules, "UNIT", 1, raising=False)
    model = Derived(settings=Settings())
    sharded = assert_same_calls(model)
    for target, name in [(Settings, "offset"), (small_modules, "UNIT")]:
        monkeypatch.setattr(target, name, 3)
        assert_same_calls(model, sharded=sharded)
    monkeypatch.setenv("FXSHARD_TEST_OFFSET", "2")
    assert_same_calls(model, sharded=sharded)


@pytest.mark.parametrize(
    "source",
    [random.Random(0), np.random.default_rng(0), itertools.count()],
    ids=["Python", "NumPy", "count"],
)
def test_a_generator_that_the_model_has_is_warned_of(source):
    model = Small(
        lambda self, x: self.mlp(x) * getattr(self.rng, "random", lambda: next(self.rng))(), rng=source
    )
    with pytest.warns(fxshard.FxshardWarning, match="rng changes"):
        compiled(model)(rows())


def test_a_tensor_that_is_replaced_for_each_call_costs_no_traces():
    model = Small(lambda self, x: self.mlp(x) + self.context.sum(0), context=torch.ones(2, 4))
    sharded = compiled(model)
    for length in range(2, 12):
        model.context = sharded.context = torch.rand(length * 6, 4)
        assert_same_calls(model, sharded=sharded)
    assert traces_of(sharded) == 2


def test_rotary_embeddings_that_grow_and_shrink():
    settings = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model = build("llama", max_position_embeddings=8, rope_parameters=settings)
    sharded = split(model, tp=2, pp=2, microbatches=2, seq=8)
    for length in (14, 10, 5, 10):
        assert_same_outputs(sharded, model, batch("llama", 4, length))
    prompt = batch("llama", 2, 6) | {"max_new_tokens": 12}
    assert torch.equal(sharded.generate(**prompt), model.generate(**prompt))


def test_asking_for_hidden_states_does_not_freeze_the_rotary_frequencies():
    """The second call must use the frequencies that the first one has left."""
    settings = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model = build("llama", num_hidden_layers=1, max_position_embeddings=8, rope_parameters=settings)
    sharded = split(model, gpus=1, seq=8)
    for length in (14, 10):
        assert_same_outputs(sharded, model, batch("llama", 2, length) | {"output_hidden_states": True})


class ReadsOutside(Small):
    shift = 1

    def shifted(self, y):
        return y + self.shift

    def forward(self, x):
        return self.shifted(super().forward(x) * SCALE)


def test_globals_class_attributes_and_closures(monkeypatch):
    power = 1
    model = ReadsOutside(lambda self, x: self.mlp(x) ** power)
    sharded = assert_same_calls(model)
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert_same_calls(model, sharded=sharded)
    monkeypatch.setattr(ReadsOutside, "shift", 5)
    assert_same_calls(model, sharded=sharded)
    power = 2
    assert_same_calls(model, sharded=sharded)


def test_a_callable_argument():
    model, activation = Small(lambda self, x, finish: finish(self.mlp(x))), nn.LeakyReLU(0.1)
    sharded = compiled(model, rows(), activation)
    for slope in (0.1, 0.5, 0.1, 0.5):
        activation.negative_slope = slope
        anew = [lambda y, slope=slope: y * slope, functools.partial(torch.mul, other=slope)]
        for finish in (activation, *anew):
            assert_close(sharded(rows(), finish), model(rows(), finish))
    assert traces_of(sharded) == 6


def test_switching_back_and_a_schedule_cost_no_traces():
    model = Small(
        lambda self, x: nn.functional.dropout(self.mlp(x), 0.0, self.training) / self.heat, heat=1.0
    )
    sharded = compiled(model)
    for step in range(20):
        for target in (model, sharded):
            target.train(step % 2 == 0).heat = 1 + step / 7
        assert_close(sharded(rows()), model(rows()))
    assert traces_of(sharded) == 4


def initialises(self, x):
    if not self.is_ready:
        self.table.copy_(x.mean((0, 1)))
        self.is_ready = True
    self.calls, self.length = self.calls + 1, x.shape[1]
    return self.mlp(x - self.table) / self.calls


def test_flags_and_counters_that_the_model_sets():
    model = Small(initialises, is_ready=False, calls=0)
    with without_warnings():
        sharded = assert_same_calls(model, *(rows(5, 3 + i % 2) + i for i in range(20)))
    assert (sharded.is_ready, sharded.calls, sharded.length) == (True, 20, 4)
    assert traces_of(sharded) <= 5


def test_a_stored_tensor_is_not_read_as_its_old_value():
    def stores(self, x):
        y = self.mlp(x)
        self.penalty = y.square().mean()
        return y

    sharded = assert_same_calls(Small(stores, penalty=0.0))
    with pytest.raises(fxshard.FxshardError, match="penalty"):
        sharded.penalty + 1


def test_a_table_that_the_model_keeps_is_no_reason_to_warn():
    def keeps(self, x):
        if x.shape[1] > self.longest:
            self.longest, self.positions = x.shape[1], torch.arange(x.shape[1]).cos()[:, None]
        return self.mlp(x) * self.positions[: x.shape[1]]

    with without_warnings():
        assert_same_calls(Small(keeps, longest=0), rows(5, 4), rows(5, 2), rows(5, 7))


def test_side_effects_outside_the_model_are_warned_of():
    seen = []
    model = Small(lambda self, x, log: (seen.append(1), log.append(1), self.mlp(x))[-1])
    sharded = compiled(model, rows(), [])
    with pytest.warns(fxshard.FxshardWarning) as told:
        for _ in range(3):
            sharded(rows(), [])
    text = " ".join(str(warning.message) for warning in told)
    assert "seen" in text and "argument 2" in text and traces_of(sharded) == 1


def test_a_loss_function_and_a_nested_setting_of_a_transformers_model():
    model, inputs = build("llama"), batch("llama", labels=True)
    sharded = split(model, tp=2)
    sharded(**inputs)
    for target in (model, sharded):
        target.loss_function = lambda logits, **_: logits.square().mean()
        target.model.layers[1].self_attn.scaling = 0.9
        target.config.num_hidden_layers = 1
    assert_close(sharded(**inputs).loss, model(**inputs).loss)


def test_an_adapter_that_is_switched_off_layer_by_layer():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model, prompt = peft.get_peft_model(build("llama"), config), batch("llama") | {"max_new_tokens": 4}
    sharded = split(model, tp=2)
    for is_on in (False, True):
        for layer in (*each(model, peft.tuners.lora.LoraLayer), *each(sharded, peft.tuners.lora.LoraLayer)):
            layer.enable_adapters(is_on)
        assert_same_outputs(sharded, model, batch("llama"))
        assert torch.equal(sharded.generate(**prompt), model.generate(**prompt))


def test_a_forward_that_reads_requires_grad_follows_a_freeze():
    model = Small(lambda self, x: self.mlp(x) * (2 if self.mlp[0].weight.requires_grad else 3))
    sharded = assert_same_calls(model)
    for each in (sharded, model):
        each.mlp[0].requires_grad_(False)
    assert_same_calls(model, sharded=sharded)


class Progress:
    def __init__(self, gain):
        self.gain, self.offsets = gain, [torch.randn(())]


FIRST_PROGRESS = Progress(1)


def test_a_plain_object_is_passed_by_its_attributes_if_a_copy_will_do():
    def forward(self, x, progress=None, counts=False):
        if progress is None or progress is FIRST_PROGRESS:
            return self.mlp(x)
        if counts:
            progress.gain += 1
        return self.mlp(x) * progress.gain + sum(progress.offsets)

    model, x = Small(forward), rows()
    sharded = compiled(model)
    for progress in (Progress(2), Progress(2), Progress(3)):
        assert_close(sharded(x, progress), model(x, progress))
    assert traces_of(sharded) == 2
    with pytest.raises(fxshard.FxshardError, match=r"changes progress\.gain"):
        sharded(x, progress=Progress(2), counts=True)
    with pytest.raises(fxshard.FxshardError, match="is a Progress"):
        sharded(x, progress=FIRST_PROGRESS)
