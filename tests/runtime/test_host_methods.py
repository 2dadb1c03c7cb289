"""A method that works out each token's position in plain Python runs on the host, so one trace serves."""

import itertools

import pytest
import torch
from torch import nn

from fxshard import FxshardError
from tests.models import split
from tests.small_modules import traces_of
from tests.towers import assert_same_step


class Counting(nn.Module):
    """A token's position is the number of runs of equal tokens before it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(3, 4), nn.Linear(4, 2)
        self.register_buffer("start", torch.tensor(1))
        self.step = 1

    def positions(self, input_ids):
        runs = [[len(list(run)) for _, run in itertools.groupby(row)] for row in input_ids.tolist()]
        rows = [torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in runs]
        return self.step * torch.stack(rows)

    def forward(self, input_ids):
        x = self.embed(input_ids) * self.positions(input_ids).unsqueeze(-1).cos()
        return {"loss": self.head(x).square().mean()}


class ChangedBefore(Counting):
    def forward(self, input_ids):
        self.step = 2
        result = super().forward(input_ids)
        self.step = 1
        return result


class WritesABuffer(Counting):
    def positions(self, input_ids):
        return super().positions(input_ids) + self.start.add_(1)


class ShapeByValues(Counting):
    def positions(self, input_ids):
        positions = super().positions(input_ids)
        return positions[:, -1:] if input_ids.tolist()[0][0] == 2 else positions


class StoresSometimes(Counting):
    def positions(self, input_ids):
        self.step = 5 if input_ids.tolist()[0][0] == 2 else self.step
        return super().positions(input_ids)


def batch(first, rows, length):
    input_ids = torch.randint(2, (rows, length), generator=torch.Generator().manual_seed(length))
    input_ids[0, 0] = first
    return {"input_ids": input_ids}


BATCHES = [batch(0, 2, 5), batch(1, 3, 3), batch(2, 4, 6)]


def compiled(cls):
    return split(cls(), gpus=1, microbatches=2, mode="train", batch=2, example_inputs=BATCHES[0])


@pytest.mark.parametrize(
    ("cls", "traces"), [(Counting, 2), (ChangedBefore, 3), (WritesABuffer, 3), (ShapeByValues, 3)]
)
@pytest.mark.filterwarnings("ignore:This call's batch is not divided")
def test_only_a_method_that_follows_from_its_arguments_spares_traces(cls, traces):
    model, sharded = cls(), compiled(cls)
    for inputs in BATCHES:
        assert_same_step(sharded, model, inputs)
    assert traces_of(sharded) == traces


@pytest.mark.filterwarnings("ignore:This call's batch is not divided")
def test_a_method_that_changes_the_model_only_later_is_refused():
    sharded = compiled(StoresSometimes)
    for inputs in BATCHES[:2]:
        sharded.train_step(**inputs)
    with pytest.raises(FxshardError, match=r"positions\(\) changes the model"):
        sharded.train_step(**BATCHES[2])
