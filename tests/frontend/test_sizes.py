"""Sizes and numbers: whatever a model does with them, and whichever the example had."""

import functools
import math
import numbers

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.models import assert_same_gradients, batch, build, split
from tests.small_modules import Small, assert_same_calls, compiled, rows, traces_of, without_warnings

USES = {
    "str": lambda n: len(str(n**3)),
    "format": lambda n: float(f"1.{n:03d}"),
    "percent": lambda n: float("%s" % n),  # noqa: UP031
    "text of a comparison": lambda n: len(str(n > 3)),
    "text of a fraction": lambda n: len(f"{n / 4}"),
    "key": lambda n: {3: 2.0, 7: 3.0}.get(n, 1.0),
    "member of a set": lambda n: 1 + (n in {2, 7}),
    "isinstance": lambda n: (
        1 + isinstance(n, int) + isinstance(n, numbers.Integral) + isinstance(n / 2, float)
    ),
    "bits": lambda n: (n ^ 5) + (n & 6) + (n | 8) + (n << 2) + (n >> 1) + n.bit_length(),
    "remainders of floats": lambda n: (n / 4) % 1 + n % 0.7 + 1.0 // (n / 30) / 9,
    "invert": lambda n: ~n,
    "divmod": lambda n: sum(divmod(n, 2)),
    "rounding": lambda n: round(n / 3, 1) + round(n / 4) + math.ceil(n / 2) + -n // 2 + -n % 3,
    "math": lambda n: math.gcd(n, 6) + math.log(n + 1) + math.comb(n, 2) / 9 + 2**n % 7,
    "numpy": lambda n: float(np.sqrt(n)),
    "tensor": lambda n: torch.tensor(n) + torch.as_tensor(n / 2),
}


@pytest.mark.parametrize("name", USES)
def test_a_size_is_an_integer(name):
    model = Small(lambda self, x: self.mlp(x) * USES[name](x.shape[1]))
    with without_warnings():  # the batch is still divided
        assert_same_calls(model, *(rows(5, length) for length in (3, 7, 2, 12, 1, 3)))


def test_the_size_of_the_batch_as_a_key():
    assert_same_calls(Small(lambda self, x: self.mlp(x) * {5: 2}.get(len(x), 1)), rows(5), rows(4), tp=2)


def test_a_table_of_masks_outside_the_model():
    @functools.cache
    def mask(length):
        return torch.ones(length, length).tril()

    assert_same_calls(Small(lambda self, x: mask(x.shape[1]) @ self.mlp(x)), rows(), rows(2, 4), rows(4, 3))


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("first", [(10, 3), (3, 3), (7, 2), (3, 1)], ids=str)
def test_no_first_batch_leaves_a_graph_that_breaks_later_ones(kind, first):
    model = build(kind)
    sharded = split(model, gpus=4, tp=2, dp=2, microbatches=2, mode="train")
    shapes = [first, (4, 9), (9, 4), (5, 2)]
    if first[1] == 1:  # nothing is left to predict
        sharded.train().train_step(**batch(kind, *shapes.pop(0), labels=True))
    assert_same_gradients(sharded, model, *(batch(kind, *shape, labels=True) for shape in shapes))


@pytest.mark.parametrize("shape", [(5, 1), (0, 3), (4, 0), (1, 1)], ids=str)
def test_an_empty_tensor_says_nothing_of_other_sizes(shape):
    def shifted(self, x):
        y = self.mlp(x)
        return y[:, 1:].flatten(0, 1).sum() + y.sum(1) / max(len(x), 1)

    assert_same_calls(Small(shifted), rows(), rows(*shape), rows(6, shape[1]))


def test_a_length_that_equals_the_size_of_the_batch():
    def squares(self, x):
        y = self.mlp(x).flatten(0, 1)
        return (y.sin() if x.shape[0] == x.shape[1] else y), F.mse_loss(y, x.flatten(0, 1))

    with without_warnings():
        assert_same_calls(Small(squares), rows(), rows(4, 4), rows(6, 6), rows(3, 6))


NUMBERS = {
    "count": lambda i: i,
    "negative": lambda i: -i,
    "fraction": lambda i: 1 / i - 0.21,
    "tensor": lambda i: torch.tensor(i / 3),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_changes_with_each_call_is_no_reason_to_trace(name):
    def divides(self, x, number):
        number = number.item() if torch.is_tensor(number) else number
        return self.mlp(x).sum() / number + torch.tensor(number) * 0.5

    sharded = assert_same_calls(Small(divides), *((rows(), NUMBERS[name](i)) for i in range(1, 20)))
    assert traces_of(sharded) <= 3


def test_a_branch_on_a_changing_number():
    model = Small(lambda self, x, n: self.mlp(x)[:, :n] if n < 6 else self.mlp(x) * math.sqrt(n))
    assert_same_calls(model, *((rows(5, 4), n) for n in (2, 3, 4, 9, 5, 1, 0, -1, -2, 7.5, math.inf, 8)))


def test_only_so_many_traces_are_kept(monkeypatch):
    monkeypatch.setattr("fxshard.runtime.program_cache.MOST_TRACES", 3)
    sharded = compiled(Small(lambda self, x, text: self.mlp(x) * len(text)), rows(), "")
    with pytest.warns(UserWarning, match="traced anew"):
        for length in range(6):
            sharded(rows(), "x" * length)
    assert sum(map(len, sharded._engine.programs._entries.values())) == 3


def test_a_model_that_fixes_its_batch_is_planned_for_the_budgeted_one():
    model = Small(lambda self, x: torch.stack([self.mlp(row) for row in x]))
    sharded = compiled(model, rows(2), tp=2, batch=7)
    assert sharded.plan.ranks == compiled(model, rows(7), tp=2, batch=7).plan.ranks
    assert_same_calls(model, rows(7), sharded=sharded)
