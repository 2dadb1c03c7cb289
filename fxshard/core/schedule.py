"""The instruction stream: what each stage does in one call, and in what order.

The interpreter runs these streams, and the simulator prices them, draws them and shows them free of deadlock.
All ranks of a stage run the same stream. This module writes the plain ones, and pass_orders.py the others.

Where a microbatch goes round the stages in several laps, a stage runs one part of the graph in each: a
virtual stage. Passes and transfers name those, in running order, so number `v` is on stage `v % stages`.
"""

from dataclasses import dataclass
from enum import StrEnum


class Payload(StrEnum):
    """What a transfer between two stages carries."""

    ACTIVATIONS = "activations"
    GRADIENTS = "gradients"


@dataclass(frozen=True)
class Forward:
    """Run a stage's graph on one microbatch."""

    stage: int
    microbatch: int


@dataclass(frozen=True)
class Backward:
    """Run a microbatch's backward pass, which frees what its forward pass has kept."""

    stage: int
    microbatch: int


@dataclass(frozen=True)
class WeightGradients:
    """Compute the weights' gradients that a microbatch's backward pass has put off."""

    stage: int
    microbatch: int


@dataclass(frozen=True)
class Send:
    """Post a transfer to the stage `peer`. It starts at the next `Start` or `Wait`."""

    stage: int
    microbatch: int
    peer: int
    payload: Payload

    @property
    def other_end(self) -> "Receive":
        return Receive(self.peer, self.microbatch, self.stage, self.payload)


@dataclass(frozen=True)
class Receive:
    """Post a transfer from the stage `peer`. It starts at the next `Start` or `Wait`."""

    stage: int
    microbatch: int
    peer: int
    payload: Payload


@dataclass(frozen=True)
class Start:
    """Start the transfers that were posted, as one batch. A stage's batches run one after the other."""

    stage: int


@dataclass(frozen=True)
class Wait:
    """Start the transfers that were posted, and wait for all batches but the last `pending` ones."""

    stage: int
    pending: int = 0


@dataclass(frozen=True)
class ReduceGradients:
    """Sum the gradients of the weights that several ranks hold."""

    stage: int


@dataclass(frozen=True)
class GatherResults:
    """Merge the microbatches' results, and hand the whole batch's to the caller."""

    stage: int


Pass = Forward | Backward | WeightGradients
Instruction = Pass | Send | Receive | Start | Wait | ReduceGradients | GatherResults
Stream = tuple[Instruction, ...]
Schedule = tuple[Stream, ...]  # by stage


def microbatches_in_flight(stage: int, stages: int, microbatches: int) -> int:
    """Return the most microbatches whose activations a stage holds at once under 1F1B."""
    return min(stages - stage, microbatches)


class _StreamWriter:
    """Writes a stage's stream, and leaves out what names a stage or a microbatch that does not exist."""

    def __init__(self, stage: int, stages: int, microbatches: int) -> None:
        self.stage, self.stages, self.microbatches = stage, stages, microbatches
        self.instructions: list[Instruction] = []

    def compute(self, kind: type[Forward | Backward], microbatch: int) -> None:
        if microbatch < self.microbatches:
            self.instructions.append(kind(self.stage, microbatch))

    def exchange(self, *transfers: tuple[type[Send | Receive], Payload, int]) -> None:
        posted = []
        for kind, payload, microbatch in transfers:
            is_with_next_stage = (kind is Send) == (payload is Payload.ACTIVATIONS)
            peer = self.stage + 1 if is_with_next_stage else self.stage - 1
            if 0 <= peer < self.stages and microbatch < self.microbatches:
                posted.append(kind(self.stage, microbatch, peer, payload))
        if posted:
            self.instructions += [*posted, Wait(self.stage)]

    def forward_pass(self, microbatch: int) -> None:
        self.exchange((Receive, Payload.ACTIVATIONS, microbatch))
        self.compute(Forward, microbatch)
        self.exchange((Send, Payload.ACTIVATIONS, microbatch))


def forward_only(stage: int, stages: int, microbatches: int) -> Stream:
    """Return a stage's stream for a call without a backward pass."""
    writer = _StreamWriter(stage, stages, microbatches)
    for microbatch in range(microbatches):
        writer.forward_pass(microbatch)
    return (*writer.instructions, GatherResults(stage))


def one_f_one_b(stage: int, stages: int, microbatches: int) -> Stream:
    """Return a stage's stream for a training step under 1F1B (Narayanan et al. 2021, "PipeDream-Flush").

        stage 0   F0 F1 F2       B0 F3 B1    B2    B3
        stage 1      F0 F1    B0 F2 B1 F3 B2    B3
        stage 2         F0 B0 F1 B1 F2 B2 F3 B3

    Neighbours that send to each other post the send together with the matching receive. So the order is
    safe where a send blocks until it is received and nothing is matched by tags, as on NCCL.
    """
    writer = _StreamWriter(stage, stages, microbatches)
    warmup = min(stages - stage - 1, microbatches)
    for microbatch in range(warmup):
        writer.forward_pass(microbatch)
    writer.exchange((Receive, Payload.ACTIVATIONS, warmup))
    for oldest in range(microbatches):
        newest = oldest + warmup
        writer.compute(Forward, newest)
        writer.exchange((Send, Payload.ACTIVATIONS, newest), (Receive, Payload.GRADIENTS, oldest))
        writer.compute(Backward, oldest)
        writer.exchange((Send, Payload.GRADIENTS, oldest), (Receive, Payload.ACTIVATIONS, newest + 1))
    return (*writer.instructions, ReduceGradients(stage), GatherResults(stage))


def backward_only(stage: int, stages: int, microbatches: int) -> Stream:
    """Return a stage's stream for the backward pass of a call whose microbatches have all run forward."""
    writer = _StreamWriter(stage, stages, microbatches)
    for microbatch in reversed(range(microbatches)):
        writer.exchange((Receive, Payload.GRADIENTS, microbatch))
        writer.compute(Backward, microbatch)
        writer.exchange((Send, Payload.GRADIENTS, microbatch))
    return (*writer.instructions, ReduceGradients(stage))


def forward_then_backward(stage: int, stages: int, microbatches: int) -> Stream:
    """Return what a stage does in an ordinary loop. The user makes the loss between the two halves.

    Under torchrun the interpreter runs both. In one process the second is autograd's own work.
    """
    return (*forward_only(stage, stages, microbatches), *backward_only(stage, stages, microbatches))
