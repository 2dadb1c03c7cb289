"""Users' own ops are sharded and microbatched once they have a rule."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxshard
from fxshard.passes.op_table import register_rule
from fxshard.passes.op_table.entries import OP_TABLE
from tests.models import assert_near, collectives, fullest_share, split
from tests.op_cases import SHARES, Case, shard_by_hand
from tests.small_modules import assert_same_calls, rows

RULE = "... k, n k, n -> ... n"


@torch.library.custom_op("fxshard_rules::dense", mutates_args=())
def dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def save_operands(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def dense_backward(ctx, grad):
    x, weight, bias = ctx.saved_tensors
    flat = grad.flatten(0, -2)
    return grad @ weight, flat.T @ x.flatten(0, -2), None if bias is None else flat.sum(0)


dense.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]))
dense.register_autograd(dense_backward, setup_context=save_operands)


@torch.library.custom_op("fxshard_rules::normalise", mutates_args=())
def normalise(x: Tensor) -> Tensor:
    return x.softmax(-1)


normalise.register_fake(torch.empty_like)


@torch.library.custom_op("fxshard_rules::pair", mutates_args=())
def pair(x: Tensor) -> tuple[Tensor, Tensor]:
    return x + 1, x - 1


@torch.library.custom_op("fxshard_rules::total", mutates_args=())
def total(xs: list[Tensor]) -> Tensor:
    return sum(xs)


@pytest.fixture(autouse=True)
def _forget_rules():
    built_in = dict(OP_TABLE)
    yield
    OP_TABLE.clear()
    OP_TABLE.update(built_in)


class Mlp(nn.Module):
    def __init__(self, linear=dense):
        super().__init__()
        torch.manual_seed(0)
        self.linear = lambda *args: linear(*args)  # A custom op's own function can't be deep-copied.
        self.up, self.down = nn.Linear(4, 50, bias=False), nn.Linear(50, 4)

    def forward(self, x):
        hidden = self.linear(x, self.up.weight, None).tanh()
        return self.linear(hidden, self.down.weight, self.down.bias).log_softmax(-1).mean()


def planned(model):
    return fxshard.plan(model, mode="train", example_inputs=(rows(),), gpus=2, tp=2, microbatches=2)


def example():
    return tuple(torch.randn(shape, requires_grad=True) for shape in [(2, 3, 4), (5, 4), (5,)])


def test_a_registered_op_is_sharded_and_microbatched_in_training():
    assert planned(Mlp()).microbatches == 1
    register_rule(dense, RULE, summed="k", added="bias", example=example())
    model = Mlp()
    sharded = assert_same_calls(model, rows(), rows(9, 2), tp=3, dp=2, microbatches=2)
    assert (sharded.plan.dp, sharded.plan.microbatches) == (2, 2)
    assert fullest_share(sharded, model) < 0.4
    assert {tuple(collectives(graph)) for graph in sharded.graphs.values()} == {("all_reduce",)}

    model.zero_grad()
    sharded.zero_grad()
    (loss := model(rows())).backward()
    assert_near(sharded.train_step(rows()), loss.detach())
    for name, grad in sharded.full_gradients().items():
        assert_near(grad, model.get_parameter(name).grad)


@pytest.mark.parametrize("shares", SHARES)
def test_the_bias_is_added_once_for_any_shards(shares):
    register_rule(torch.ops.fxshard_rules.dense, RULE, summed="k", added="bias")
    model = Case(lambda *weights: dense(*weights), [(3, 6), (5, 6), (5,)])
    sharded = shard_by_hand(model, SHARES[shares])
    assert_near(sharded(torch.ones(())), model(torch.ones(())))
    assert collectives(sharded.graphs[0]) == ["all_reduce"]


def test_with_its_flops_an_op_is_priced_as_the_product_that_it_is():
    def seconds(linear):
        model = Mlp(linear)
        with torch.device("meta"):
            model.up, model.down = nn.Linear(4096, 4096, bias=False), nn.Linear(4096, 4096)
        inputs = (torch.ones(64, 16, 4096),)
        return fxshard.plan(model, example_inputs=inputs, gpus=1, microbatches=1).step_seconds

    register_rule(dense, RULE, summed="k", added="bias")
    without_flops = seconds(dense)
    register_rule(dense, RULE, summed="k", added="bias", flops=2)
    assert seconds(dense) == pytest.approx(seconds(F.linear))
    assert seconds(dense) > 2 * without_flops


@pytest.mark.parametrize("shape", [(6, 4), (4, 6)])
def test_a_replicated_label_is_gathered_first(shape):
    register_rule(normalise, "... d -> ... d", replicated="d", example=(torch.randn(3, 4),))
    model = Case(lambda weight: normalise(weight), [shape])
    sharded = shard_by_hand(model, SHARES["uneven"])
    with torch.no_grad():
        assert_near(sharded(torch.ones(())), model(torch.ones(())))


BAD_REGISTRATIONS = {
    "not an op of torch.library": (F.normalize, "a -> a", {}),
    "torch's own ops": (torch.ops.aten.mm, "m k, k n -> m n", {}),
    "exactly one tensor": (pair, "a -> a", {}),
    "a list of tensors": (total, "a -> a", {}),
    "needs one '->'": (dense, "... k, n k, n", {}),
    "labels 2 of .* x, weight, bias": (dense, "... k, n k -> ... n", {}),
    "'...k' is no label": (dense, "...k, n k, n -> ... n", {}),
    "'k' is on two dims": (dense, "... k, k k, n -> ... n", {}),
    "must be strings": (dense, RULE, {"summed": ["k"]}),
    "'j' is on no argument": (dense, RULE, {"summed": "j"}),
    "'n' is also in the result": (dense, RULE, {"summed": "n"}),
    "'j' is not in the rule": (dense, RULE, {"replicated": "j"}),
    "both summed and replicated": (dense, RULE, {"summed": "k", "replicated": "k"}),
    "added names 'b'": (dense, RULE, {"summed": "k", "added": "b"}),
    "'weight' is added after a sum": (dense, RULE, {"summed": "k", "added": "weight"}),
    "flops must be a positive number": (dense, RULE, {"flops": -2}),
    "'k' sharded, the op gives another result": (dense, RULE, {"summed": "k", "example": example()}),
    "'d' sharded, the op gives another": (normalise, "... d -> ... d", {"example": (torch.randn(3, 4),)}),
    "fails on the example": (dense, RULE, {"example": example()[::-1]}),
    "example must be a tuple": (normalise, "d -> d", {"example": torch.ones(3)}),
}


@pytest.mark.parametrize("cause", BAD_REGISTRATIONS)
def test_a_bad_registration_names_its_cause_and_registers_nothing(cause):
    op, rule, options = BAD_REGISTRATIONS[cause]
    before = dict(OP_TABLE)
    with pytest.raises(fxshard.FxshardError, match=cause):
        register_rule(op, rule, **options)
    assert before == OP_TABLE


def test_a_rule_with_the_wrong_number_of_dims_is_refused_when_it_meets_the_call():
    register_rule(dense, "m k, n k, n -> m n", summed="k", added="bias")
    with pytest.raises(fxshard.FxshardError, match="dense: it labels x 'm k', but that has the shape"):
        split(Mlp(), example_inputs=(rows(),), tp=2)
