"""What follows from sizes and buffers alone is computed once, and is never out of date."""

import torch
from torch.testing import assert_close

from fxshard.runtime.backends import folding
from tests.small_modules import Small, assert_same_calls, compiled, rows


def angles(self, length):
    return (torch.arange(length)[:, None] * self.table).cos() * 2


def turned(self, x):
    return self.mlp(x) * angles(self, x.shape[1])


def traced_on_two_ranks():
    sharded = compiled(Small(turned), tp=2, microbatches=1)
    sharded(rows(5, 3))
    return sharded


def cosines_in(sharded, x):
    with torch.profiler.profile() as profile:
        sharded(x)
    return sum(event.name == "aten::cos" for event in profile.events())


def test_a_table_is_computed_once_for_a_length_unless_it_is_large(monkeypatch):
    sharded = traced_on_two_ranks()
    assert [cosines_in(sharded, rows(5, length)) for length in (3, 7, 7, 3)] == [0, 2, 0, 2]
    monkeypatch.setattr(folding, "MOST_KEPT_BYTES", 16)
    assert cosines_in(traced_on_two_ranks(), rows(5, 3)) == 2


def test_a_table_follows_its_length_and_its_buffer():
    model = Small(turned)
    sharded = assert_same_calls(model, rows(5, 3), rows(4, 3), rows(5, 7))
    for each in (model, sharded):
        each.table.data.add_(1)
    assert_same_calls(model, rows(5, 7), sharded=sharded)


def test_a_table_that_is_returned_is_the_callers_own():
    model = Small(lambda self, x: (self.mlp(x), angles(self, x.shape[1])))
    sharded = compiled(model, gpus=1, microbatches=1)
    first, second = sharded(rows())[1], sharded(rows())[1]
    first.zero_()
    assert_close(second, model(rows())[1])
