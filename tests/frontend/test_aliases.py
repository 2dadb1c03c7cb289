"""Views and writes: the graph is functional, and nobody can tell."""

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

import fxshard
from tests.small_modules import Small, assert_same_calls, compiled, rows, traces_of

VIEWS = {
    "einsum": lambda y: torch.einsum("bsd->dbs", y)[1:],
    "adjoint": lambda y: y.adjoint()[:, 0],
    "hsplit": lambda y: y.hsplit([1])[1],
    "dsplit": lambda y: y.dsplit(2)[0],
    "atleast_3d": lambda y: torch.atleast_3d(y[0]),
    "complex": lambda y: torch.view_as_complex(y.unflatten(-1, (2, 2))).imag,
    "positive": lambda y: +y,
    "real": lambda y: y.real,
    "sum_to_size": lambda y: y.sum_to_size(y.shape),
    "after a copy": lambda y: y.copy_(y.mT.contiguous().mT * 2).flatten()[:7],
    "no view": lambda y: y.mT.flatten(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_and_its_parent_see_each_others_writes(name):
    def writes(self, x):
        y = self.mlp(x) * 1
        view = VIEWS[name](y)
        view.mul_(2)
        y.add_(1)
        return y + view.mean()

    assert_same_calls(Small(writes), rows(), rows(2, 6))


def test_a_write_to_a_repeated_tensor():
    def writes(self, x):
        table = self.table[None].repeat(x.shape[1], 1)
        table.reshape(-1)[:3] = 7
        return self.mlp(x) * table

    assert_same_calls(Small(writes))


@pytest.mark.parametrize("write", [lambda y: y.data.zero_(), lambda y: y.detach()[0].mul_(2)])
def test_a_write_behind_autograds_back_is_refused(write):
    with pytest.raises(fxshard.FxshardError, match="detach"):
        compiled(Small(lambda self, x: (y := self.mlp(x), write(y))[0].sum()))


def test_what_is_added_to_a_detached_tensor_keeps_its_gradient():
    def adds(self, x, then=lambda base: None):
        base = x * 2
        total = base.detach()
        total += self.mlp(x)
        total[:, 0] *= 3
        then(base)
        return total + base.square()  # which has the same values, and no gradient

    assert_same_calls(Small(adds))
    with pytest.raises(fxshard.FxshardError, match="detached alias"):
        compiled(Small(lambda self, x: adds(self, x, Tensor.neg_)))


def halves_a_weight_for_evaluation(self, x):
    if self.is_halved == self.training:
        with torch.no_grad():
            self.mlp[0].weight.mul_(2) if self.training else self.mlp[0].weight.div_(2)
        self.is_halved = not self.training
    return self.mlp(x)


@pytest.mark.parametrize("layout", [{"tp": 2, "dp": 2}, {"dp": 2, "zero": 2}], ids=str)
def test_a_weight_that_is_rescaled_before_its_use(layout):
    model = Small(halves_a_weight_for_evaluation, is_halved=False)
    sharded = compiled(model, **layout)
    for training in (False, False, True, False):
        assert_same_calls(model.train(training), sharded=sharded.train(training))


def test_a_weight_that_is_rescaled_after_its_use_is_refused():
    model = Small(lambda self, x: self.mlp(x) + halves_a_weight_for_evaluation(self, x), is_halved=True)
    with pytest.raises(fxshard.FxshardError, match="writes under no_grad"):
        compiled(model)


def replaces(self, x):
    y = self.mlp(x) * self.table
    self.table = self.table * 0.5 + y.detach().mean((0, 1))
    return y


def writes_a_copy_of(self, x):
    y = self.mlp(x) * self.table.clone()
    self.table.data.add_(y.mean((0, 1)).data)
    return y


@pytest.mark.parametrize("function", [replaces, writes_a_copy_of])
def test_a_buffer_that_is_written_after_it_was_read(function):
    model = Small(function)
    sharded = compiled(model)
    for each in (sharded, model):  # both calls come before either's backward pass
        (each(rows()) * each(rows() + 1)).sum().backward()
    assert traces_of(assert_same_calls(model, sharded=sharded)) == 1


def test_a_plain_tensor_that_is_written():
    model = Small(lambda self, x: self.mlp(x) + self.steps.add_(1), steps=torch.zeros(4))
    assert assert_same_calls(model, rows(), rows()).steps.tolist() == [2] * 4


RESULTS = {
    "a weight": lambda self, x: self.mlp[2].bias.clone(),
    "a buffer": lambda self, x: self.table.clone()[1:],
    "a constant": lambda self, x: torch.tensor([1.0, 2.0]),
    "the input": lambda self, x: x.clone(),
    "a repeated buffer": lambda self, x: self.table.repeat(3, 1),
    "the other result": lambda self, x: x.sin(),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_has_memory_of_its_own(name):
    model, x = Small(lambda self, x: (RESULTS[name](self, x), x.sin(), self.mlp(x))), rows()
    sharded = compiled(model, gpus=1)
    with torch.no_grad():
        first, *others = sharded(x)
        first.zero_()
    assert_close([x, *others], [rows(), *model(rows())[1:]])
    assert_same_calls(model, sharded=sharded)


def test_a_returned_copy_can_be_written_before_the_backward_pass():
    model = Small(lambda self, x: self.mlp(x).tanh().clone())
    sharded = compiled(model, gpus=1)
    for each in (sharded, model):
        each(rows()).mul_(2).sum().backward()
    assert_same_calls(model, sharded=sharded)


def test_one_tensor_passed_twice():
    def compares(self, query, key):
        query.mul_(2)
        return self.mlp(key) * (2 if query is key else 3)

    x = rows()
    assert_same_calls(Small(compares), (x, x), (x, rows()), (x, x))


def test_a_write_to_an_input_reaches_the_caller_only_if_it_would():
    model = Small(lambda self, x: self.mlp(x.contiguous().relu_()))
    assert_same_calls(model, rows(), rows(3, 5).transpose(0, 1), rows(), tp=2)


def test_a_write_to_inputs_that_overlap_is_refused():
    model, x = Small(lambda self, a, b: self.mlp(a.mul_(2)) + b), rows(5, 6)
    sharded = compiled(model, rows(), rows(), tp=2)
    assert_same_calls(model, (x[:, :3], x[:, 3:]), sharded=sharded)
    with pytest.raises(fxshard.FxshardError, match="shares its memory"):
        sharded(x[:, :3], x[:, 1:4])


@torch.library.custom_op("fxshard_tests::mm", mutates_args=())
def rectified(a: Tensor, b: Tensor) -> Tensor:
    return (a @ b).relu()


@torch.library.custom_op("fxshard_tests::clone", mutates_args=())
def noisy(a: Tensor) -> Tensor:
    return a + torch.rand_like(a)


@torch.library.custom_op("fxshard_tests::add_", mutates_args=("a",))
def subtracts(a: Tensor, b: Tensor) -> None:
    a.sub_(b)


rectified.register_fake(lambda a, b: a @ b)
noisy.register_fake(torch.empty_like)


@torch.no_grad()
def test_a_custom_op_is_not_the_one_of_torch_with_its_name():
    model = Small(lambda self, x: rectified(self.mlp[0](x), self.mlp[0].weight))
    assert_close(
        fxshard.compile(model, tp=2, devices=["cpu"] * 2, example_inputs=(rows(),))(rows()), model(rows())
    )


@torch.no_grad()
def test_a_custom_op_may_draw():
    model = Small(lambda self, x: (first := noisy(x), noisy(x), self.mlp(first)))
    first, second, y = compiled(model)(rows())
    assert_close(y, model.mlp(first))
    assert not torch.equal(first, second)


class Subtracts(nn.Module):
    def forward(self, x):
        x = x.clone()
        subtracts(x, torch.ones(4))
        return x


def test_a_custom_op_that_writes():
    assert_same_calls(Small(lambda self, x: self.mlp(self.first(x)), first=Subtracts()), tp=2)


def test_a_weight_that_is_clamped_before_each_use():
    class Clamps(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-0.2, 0.2)
            return super().forward(x)

    model = nn.Sequential(Clamps(4, 6), nn.Linear(6, 4))
    sharded = assert_same_calls(model)  # which compares the weights too
    (sharded(rows()) + sharded(rows())).sum().backward()


def test_a_weight_that_is_clamped_after_it_was_copied_is_refused():
    class Copies(nn.Linear):
        def forward(self, x):
            before = self.weight.data.clone()
            self.weight.data.clamp_(-0.2, 0.2)
            return super().forward(x) + x @ before.T

    with pytest.raises(fxshard.FxshardError, match="writes"):
        compiled(Copies(4, 6))
