"""The orders in which a pipeline's stages can run the passes of a training step, and what each one holds.

With `p` equal stages whose passes over a microbatch take `t = F + B + W`, each stage is idle for

    1f1b          (p - 1) * t
    interleaved   (p - 1) * t / laps
    zero-bubble   (p - 1) * (F + B - W)

where `B` is the backward pass for the inputs' gradients, and `W` that for the weights'.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile, zip_longest

from fxshard.core import schedule
from fxshard.core.batch_rows import divide
from fxshard.core.early_transfers import with_transfers
from fxshard.core.schedule import (
    Backward,
    Forward,
    GatherResults,
    Pass,
    ReduceGradients,
    Schedule,
    Stream,
    WeightGradients,
)


@dataclass(frozen=True)
class PassOrder:
    """One of the schedules. Its streams come from a stage, and the counts of stages and microbatches."""

    name: str = "1f1b"
    laps: int = 1  # how often a microbatch goes round the stages, which is more than once if interleaved

    @property
    def is_plain(self) -> bool:
        return self.name == "1f1b"

    @property
    def splits_backward(self) -> bool:
        return self.name == "zero-bubble"

    @property
    def ticks(self) -> dict[type, int]:
        """The usual proportions of the passes' times."""
        return {Forward: 10, Backward: 15 if self.splits_backward else 20, WeightGradients: 5}

    @property
    def bubble_share(self) -> float:
        """The part of 1F1B's bubble that is left, where `F`, `B` and `W` are equal."""
        return 1 / 3 if self.splits_backward else 1 / self.laps

    def train_step(self, stage: int, stages: int, microbatches: int) -> Stream:
        if self.is_plain:
            return schedule.one_f_one_b(stage, stages, microbatches)
        stream = _train_step(self, stages, microbatches)[stage]
        return (*stream, ReduceGradients(stage), GatherResults(stage))

    def forward_only(self, stage: int, stages: int, microbatches: int) -> Stream:
        if self.laps == 1:
            return schedule.forward_only(stage, stages, microbatches)
        return (*_one_direction(self, stages, microbatches, Forward)[stage], GatherResults(stage))

    def backward_only(self, stage: int, stages: int, microbatches: int) -> Stream:
        if self.laps == 1:
            return schedule.backward_only(stage, stages, microbatches)
        return (*_one_direction(self, stages, microbatches, Backward)[stage], ReduceGradients(stage))

    def first_in_flight(self, stage: int, stages: int, microbatches: int) -> list[int]:
        """Return a stage's microbatches in flight in each lap, when its first backward pass runs."""
        forwards = takewhile(lambda work: isinstance(work, Forward), self.passes(stage, stages, microbatches))
        by_stage = Counter(work.stage for work in forwards)
        return [by_stage[lap * stages + stage] for lap in range(self.laps)]

    def passes(self, stage: int, stages: int, microbatches: int) -> Iterator[Pass]:
        """Yield a stage's passes of a training step, in order."""
        if self.laps > 1:
            return _interleaved(stage, stages, microbatches, self.laps)
        forwards = [Forward(stage, microbatch) for microbatch in range(microbatches)]
        backwards = [Backward(stage, microbatch) for microbatch in range(microbatches)]
        in_turns = _in_turns(forwards, backwards, warmup=stages - stage - 1)
        return _with_weight_gradients(in_turns, stage, microbatches) if self.splits_backward else in_turns


ONE_F_ONE_B, ZERO_BUBBLE = PassOrder(), PassOrder("zero-bubble")


def interleaved(laps: int) -> PassOrder:
    return PassOrder("interleaved", laps)


def microbatch_groups(stages: int, microbatches: int) -> list[range]:
    """Return the microbatches that do each lap together. With fewer than there are stages, some wait."""
    return divide(range(microbatches), max(microbatches // stages, 1))


def _in_turns(forwards: Sequence[Pass], backwards: Sequence[Pass], warmup: int) -> Iterator[Pass]:
    """Yield some forward passes, and then one forward and one backward as long as there are any."""
    yield from forwards[:warmup]
    for turn in zip_longest(forwards[warmup:], backwards):
        yield from filter(None, turn)


def _with_weight_gradients(passes: Iterator[Pass], stage: int, microbatches: int) -> Iterator[Pass]:
    """Make 1F1B into ZB-H1 (Qi et al. 2024, "Zero Bubble Pipeline Parallelism").

        stage 0   F0 F1 F2       B0 W0 F3 B1 W1    B2 W2    B3 W3
        stage 1      F0 F1    B0 F2 B1 W0 F3 B2 W1    B3 W2 W3
        stage 2         F0 B0 F1 B1 F2 B2 W0 F3 B3 W1 W2 W3

    Stage `s` puts each `W` off by `s` microbatches. So the first gradients come back sooner, and the late
    stages have work while the last ones travel.
    """
    for work in passes:
        yield work
        if isinstance(work, Backward) and work.microbatch >= stage:
            yield WeightGradients(stage, work.microbatch - stage)
    for microbatch in range(max(microbatches - stage, 0), microbatches):
        yield WeightGradients(stage, microbatch)


def _by_lap(kind: type[Pass], virtual_stages: Sequence[int], groups: Sequence[range]) -> list[Pass]:
    return [kind(each, microbatch) for group in groups for each in virtual_stages for microbatch in group]


def _interleaved(stage: int, stages: int, microbatches: int, laps: int) -> Iterator[Pass]:
    """Return interleaved 1F1B (Narayanan et al. 2021, "Efficient Large-Scale Language Model Training").

    A group of microbatches does one lap after the other. Each stage runs two forward passes more than the
    next before its first backward pass, where 1F1B has one, so a transfer has a whole pass's time to arrive.
    The paper's groups have one microbatch for each stage. These share what is left over, so any count works.
    """
    groups, own = microbatch_groups(stages, microbatches), range(stage, stages * laps, stages)
    warmup = 2 * (stages - stage - 1) + (laps - 1) * max(map(len, groups))
    return _in_turns(_by_lap(Forward, own, groups), _by_lap(Backward, own[::-1], groups), warmup)


@lru_cache(maxsize=16)
def _train_step(order: PassOrder, stages: int, microbatches: int) -> Schedule:
    by_stage = [list(order.passes(stage, stages, microbatches)) for stage in range(stages)]
    return with_transfers(by_stage, order.laps, order.ticks)


@lru_cache(maxsize=16)
def _one_direction(order: PassOrder, stages: int, microbatches: int, kind: type[Pass]) -> Schedule:
    groups, step = microbatch_groups(stages, microbatches), 1 if kind is Forward else -1
    virtual_stages = range(stages * order.laps)
    by_stage = [_by_lap(kind, virtual_stages[stage::stages], groups)[::step] for stage in range(stages)]
    return with_transfers(by_stage, order.laps, order.ticks)
