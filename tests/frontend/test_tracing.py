"""What a trace must not freeze, and what it refuses."""

import json
import random
import sys
import types
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

import fxshard
from fxshard.core.graph import aten
from fxshard.frontend.load.meta_model import meta_copy
from fxshard.frontend.trace import cache, kernel_packages
from fxshard.frontend.trace.autocast import Autocast
from fxshard.frontend.trace.guards import match
from fxshard.frontend.trace.pytree import flatten, rebuild
from fxshard.frontend.trace.tracer import describe_call, trace
from tests.models import assert_near, assert_same_outputs, batch, build, split


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 12), Calls(function), nn.Linear(12, 4)

    def forward(self, x):
        return self.last(self.middle(self.first(x), x))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, hidden, x):
        return self.function(hidden, x)


def through_a_view(hidden, x):
    hidden = hidden.clone()
    row = hidden[0]
    hidden[:, 2:5] *= 3
    row += 1
    return hidden + row


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


FUNCTIONS = {
    "branch on a size": lambda h, x: h * 2 if x.shape[0] > 4 else h,
    "branch on an input": lambda h, x: h.sin() if x.sum() > 0 else h,
    "number from an input": lambda h, x: h * int((x > 0).sum()),
    "length from an input": lambda h, x: (
        h * x[x > 0].sum() * (x > 0).sum(1).repeat_interleave((x > 0).sum(1)).sum()
    ),
    "branch on a weight": lambda h, x: h.sin() if h.sum() > 0 else h,
    "writes through views": through_a_view,
    "own backward": lambda h, x: Reversed.apply(h),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_nothing_is_frozen(name):
    torch.manual_seed(0)
    model = Between(FUNCTIONS[name])
    sharded = split(model, gpus=4, tp=2, pp=2, example_inputs=(torch.ones(3, 4),))
    for x in (torch.ones(3, 4), -torch.ones(3, 4), torch.randn(7, 4), torch.randn(1, 4)):
        got, want = sharded(x), model(x)
        assert_near(got, want)
        (got.sum() + want.sum()).backward()
    assert_near(sharded.full_gradients()["first.weight"], model.first.weight.grad)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda h, x: h * random.random(), "random"),
        (lambda h, x: h[h.sum(1) > 0].sum(0) + h.no_such, r"Can't trace middle .*test_tracing.py:\d+"),
    ],
)
def test_a_refusal_names_the_cause(function, words):
    with pytest.raises(fxshard.FxshardError, match=words):
        fxshard.plan(Between(function), gpus=2, example_inputs=(torch.ones(3, 4),))


def test_a_count_of_nans_is_taken_to_be_zero():
    model = Between(lambda h, x: h.sin() if h.isnan().sum() == 0 else h)
    traced = traced_call(model, torch.ones(3, 4)).trace
    assert not traced.notes and traced.graph.find_nodes(op="call_function", target=aten.sin.default)


def checks_its_input(hidden, x):
    assert x.dim() == 2, "one row for each example"
    return hidden


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ((torch.ones(3, 5),), r"\(float32\[3, 5\]\), in first \(Linear\) at .*3x5 and 4x12"),
        ({"x": torch.ones(3, 2, 4)}, r"\(x float32\[3, 2, 4\]\), in middle .*one row for each example"),
        ({"y": torch.ones(3, 4)}, "unexpected keyword argument 'y'"),
    ],
)
def test_wrong_inputs_are_not_called_a_fault_of_tracing(inputs, words):
    with pytest.raises(fxshard.FxshardError, match=f"The model itself rejects these inputs .*{words}"):
        fxshard.plan(Between(checks_its_input), gpus=2, example_inputs=inputs)


def test_a_custom_attention_kernel_is_refused_by_name():
    model = build("llama")
    model.set_attn_implementation("flex_attention")
    with pytest.raises(fxshard.FxshardError, match="flex_attention"):
        fxshard.plan(model, gpus=2)


def test_the_module_passed_in_is_not_changed():
    model = build("roberta", task="classify")
    before = {key: x.clone() for key, x in model.state_dict().items()}
    sharded = split(model, gpus=2, tp=2, mode="train").train()
    sharded.train_step(**batch("roberta", labels=True, task="classify"))
    torch.optim.SGD(sharded.parameters(), lr=1).step()
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert not model.training and model.config.problem_type is None


def test_a_change_to_the_config_is_followed():
    model, inputs = build("gpt2", task="classify"), batch("gpt2")
    sharded = split(model, gpus=2, tp=2)
    for token in (0, int(inputs["input_ids"][0, -1])):
        sharded.config.pad_token_id = model.config.pad_token_id = token
        assert_same_outputs(sharded, model, inputs)


@pytest.fixture
def traces(monkeypatch, tmp_path):
    """The calls that missed the cache."""
    monkeypatch.setenv("FXSHARD_CACHE", str(tmp_path))
    calls = []
    monkeypatch.setattr(cache, "trace", lambda *args: calls.append(args) or trace(*args))
    return calls


@pytest.mark.parametrize("kind", ["t5", "wav2vec2", "mixtral"])
def test_a_cached_trace_gives_the_same_plan(traces, kind):
    first, again = (fxshard.plan(build(kind), gpus=4, tp=2, pp=2, mode="train", seq=16) for _ in range(2))
    assert first == again and len(traces) == 1


def test_the_cache_is_keyed_by_what_shapes_the_trace(traces):
    changed, hooked = build("llama"), build("llama")
    changed.model.layers[1].self_attn.scaling = 0.5
    hooked.lm_head.register_forward_hook(lambda module, args, result: result * 2)
    for model, options in [
        (build("llama"), {}),
        (changed, {}),
        (hooked, {}),
        (hooked, {}),
        (changed, {"dtype": "bf16"}),
        (changed, {"mode": "train"}),
    ]:
        fxshard.plan(model, gpus=1, seq=16, **options)
    fxshard.plan(changed, gpus=2, seq=16, batch=3)
    assert len(traces) == 6


def test_the_cache_holds_json_and_survives_damage(traces, tmp_path):
    want = fxshard.plan(build("llama"), gpus=2, seq=16)
    (entry,) = tmp_path.iterdir()
    text = entry.read_text()
    assert json.loads(text.partition("\n")[2])["nodes"]
    for damaged in ("", text[: len(text) // 2], text.replace("101", "102")):
        entry.write_text(damaged)
        assert fxshard.plan(build("llama"), gpus=2, seq=16) == want
    assert len(traces) == 4


def test_entries_are_whole_while_others_write_them(traces, tmp_path):
    fxshard.plan(build("llama"), gpus=2, seq=16)
    (entry,) = tmp_path.iterdir()
    text = entry.read_text()
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda _: cache.write_text(entry, text, "trace") or entry.read_text(), range(40))
    assert set(found) == {text}


def traced_call(model, *args, device_type="cpu", grad=False, trainable=None):
    call = describe_call(args, {}, grad=grad, autocast=Autocast(device_type))
    return trace(meta_copy(model), replace(call, trainable=trainable))


@pytest.mark.parametrize("reads", [lambda model, hidden: model.first.weight, lambda model, hidden: hidden])
def test_a_trace_that_read_requires_grad_stands_only_for_those_weights(reads):
    class Asks(Between):
        def forward(self, x):
            hidden = self.first(x)
            return self.last(hidden.sin() if reads(self, hidden).requires_grad else hidden)

    model, x = Asks(None), torch.ones(3, 4)
    everything, head = frozenset(dict(model.named_parameters())), frozenset({"last.weight"})

    def stands_for(traced, trainable):
        return match(traced.guards, [x], [x.shape], {}, trainable=trainable) is not None

    for trainable, other in [(everything, head), (head, everything)]:
        traced = traced_call(model, x, grad=True, trainable=trainable)
        assert (aten.sin.default in {node.target for node in traced.trace.graph.nodes}) == (other is head)
        assert stands_for(traced, trainable) and not stands_for(traced, other)
    assert stands_for(traced_call(Between(lambda h, x: h), x, grad=True), head)


def test_a_plan_says_when_installed_kernels_go_unused(monkeypatch, traces):
    def kinds(model, gpu="a100-80gb"):
        return {
            finding.kind: finding.message for finding in fxshard.plan(model, gpus=1, gpu=gpu, seq=4).findings
        }

    mamba = build("mamba", num_hidden_layers=1)
    monkeypatch.setattr(kernel_packages, "_PACKAGES", ())
    assert "reference-kernels" not in kinds(mamba)
    monkeypatch.setattr(kernel_packages, "_PACKAGES", ("fla", "mamba_ssm"))
    for package in ("fla", "mamba_ssm"):
        monkeypatch.setitem(sys.modules, package, types.ModuleType(package))
    assert "kernels of mamba_ssm on a GPU" in kinds(mamba)["reference-kernels"]
    assert "reference-kernels" not in kinds(mamba, gpu="cpu") | kinds(build("llama"))

    def hub_kernel(*args, **kwargs):
        raise AssertionError("It takes only tensors on a GPU.")

    scan = mamba.backbone.layers[0].mixer._kernel_funcs["mamba_scan_forward"]
    mamba._use_kernels, scan.forward = True, types.MethodType(hub_kernel, scan)
    findings = kinds(mamba)
    assert "mamba_ssm and the Hugging Face hub" in findings["reference-kernels"] and "opaque" not in findings


@pytest.mark.parametrize(
    ("mask", "op"), [(lambda x: x[0] > 0, aten.nonzero_static), (lambda x: x.sum(0) > 0, aten.nonzero)]
)
def test_a_length_from_the_cpu_is_trusted_only_where_no_rounding_can_change_it(mask, op):
    graph = traced_call(Between(lambda h, x: h * mask(x).nonzero().sum()), torch.ones(3, 4)).trace.graph
    assert any(node.users for node in graph.find_nodes(op="call_function", target=op.default))


def test_an_output_keeps_the_order_of_items_that_were_set_later():
    first, hidden, pooled, extra = torch.arange(4.0)
    output = BaseModelOutputWithPooling(last_hidden_state=first, hidden_states=hidden)
    output.pooler_output, output["extra"] = pooled, extra
    rebuilt = rebuild(flatten(output, [], []), iter(output.values()), {})
    assert list(rebuilt.items()) == list(output.items())
    assert (rebuilt[2], rebuilt.pooler_output, rebuilt.extra) == (pooled, pooled, extra)


def test_a_cache_that_is_met_twice_has_its_leaves_once():
    cache, leaves = transformers.DynamicCache(), []
    cache.update(torch.ones(1, 1, 3, 2), torch.zeros(1, 1, 3, 2), 0)
    template = flatten((cache, cache.layers[0], cache), leaves, [])
    assert [leaf.name for leaf in leaves] == ["keys", "values"]
    first, layer, second = rebuild(template, iter("kv"), {})
    assert first is second and first.layers == [layer] and (layer.keys, layer.values) == ("k", "v")


def test_a_defaultdict_is_rebuilt_with_its_factory():
    rebuilt = rebuild(flatten(defaultdict(list, layer=3), [], []), iter(()), {})
    assert (rebuilt, rebuilt["other"]) == ({"layer": 3, "other": []}, [])


def test_a_tensor_is_detached_once_under_the_models_no_grad():
    def gated(hidden, x):
        with torch.no_grad():
            gate = hidden.exp().sum(-1, keepdim=True).log().sigmoid()
        return hidden * gate

    graph = trace(meta_copy(Between(gated)), describe_call((torch.randn(3, 4),), {}, grad=True)).trace.graph
    (detach,) = graph.find_nodes(op="call_function", target=aten.detach.default)
    assert [user.target for user in detach.users] == [aten.exp.default]
