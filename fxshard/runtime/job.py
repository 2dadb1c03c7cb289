"""One call that is about to run: its program, its microbatches, and the tensors that its ranks are fed."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from fxshard.core.cross_mesh import CrossMeshReshard
from fxshard.core.graph import ALL_ROWS, BATCH, CHUNK_LENGTH, FIRST_POSITION, FIRST_ROW, shape
from fxshard.core.plan import Plan
from fxshard.core.schedule import Payload, Receive, Send
from fxshard.core.sharding import local_shape, sharding_of
from fxshard.core.sizes import concrete
from fxshard.passes.microbatch.spans import SpanSolver
from fxshard.passes.sections import reshard_of
from fxshard.runtime.division import Division
from fxshard.runtime.program import Program
from fxshard.runtime.routing_load import RoutingLoad


class Mode(enum.Enum):
    """How a call runs."""

    NO_GRAD = "a forward pass alone"
    AUTOGRAD = "a forward pass that autograd records, for the caller's own backward pass"
    TRAIN_STEP = "forward and backward passes on the plan's schedule"


@dataclass(frozen=True, eq=False)
class Job:
    """All that the interpreter needs for one call, apart from the weights."""

    plan: Plan
    program: Program
    division: Division
    mode: Mode
    inputs: Sequence[Any]  # the call's leaves
    sizes: Mapping[str, int]  # the value of each symbol for the whole batch
    seed: int
    constants: Mapping[str, Tensor]  # on the CPU
    cache_shards: dict[tuple[int, str], Tensor]  # by rank and name; each is taken out when it is used
    routing_load: RoutingLoad  # which is told of the rows that arrive at the owners of experts
    loss_scale: Tensor | None = None  # by which a training step multiplies its gradients
    is_training: bool = False  # whether the model is in training mode
    requiring_grad: frozenset[str] = frozenset()  # the weights that do so now, on any rank
    replicas_in_step: bool = False  # whether they make collectives together in every microbatch
    spans: SpanSolver | None = None  # which finds each microbatch's part of a tower

    @property
    def rows(self) -> range:
        return range(self.sizes.get(BATCH, 1))

    def rows_of(self, dp_rank: int) -> range:
        return self.division.rows[dp_rank]

    def microbatches(self, dp_rank: int) -> list[range]:
        """Replicas in step all run as many. One that has too few rows fills up with its last again."""
        own = self.division.microbatches_of(dp_rank)
        if not self.replicas_in_step:
            return own
        return own + own[-1:] * (self.division.most_microbatches - len(own))

    def is_filler(self, dp_rank: int, microbatch: int) -> bool:
        """Return whether a microbatch gives no result and no gradient.

        It runs only for its collectives, or is a chunk before the last and runs only to fill the cache.
        """
        if self.division.chunks:
            return microbatch < len(self.division.chunks) - 1
        return self.replicas_in_step and microbatch >= len(self.division.microbatches_of(dp_rank))

    def sizes_for(self, rows: range, microbatch: int = 0, dp_rank: int = 0) -> dict[str, int]:
        """Return a replica's values of the symbols for some rows. `microbatch` picks a prompt's chunk."""
        sizes = {**self.sizes, BATCH: len(rows), FIRST_ROW: rows.start, ALL_ROWS: len(self.rows)}
        if self.spans:
            sizes |= self.spans.sizes_for(rows)
        if chunks := self.division.chunks:
            sizes |= {CHUNK_LENGTH: len(chunks[microbatch]), FIRST_POSITION: chunks[microbatch].start}
        if context := self.program.lowered.context:
            sizes |= context.sizes_of(dp_rank % context.cp, sizes)
        return sizes

    def ranks_of(self, dp_rank: int, stage: int) -> dict[int, int]:
        """Return the ranks that run a stage's function from a replica on, by their keys in it."""
        mesh, members = self.plan.pipeline.mesh_of(stage), self.program.members_of(stage)
        return {
            member: mesh.rank_at(dp_rank + replica, tp_rank) for member, (replica, tp_rank) in members.items()
        }

    def reshards(
        self, dp_rank: int, transfer: Send | Receive, nodes: Sequence[Node]
    ) -> list[CrossMeshReshard] | None:
        """Return the way of each node's value or gradient, or None between stages of one width."""
        if self.plan.virtual_widths[transfer.stage] == self.plan.virtual_widths[transfer.peer]:
            return None
        sizes = self.sizes_for(self.microbatches(dp_rank)[transfer.microbatch], transfer.microbatch, dp_rank)
        reshards = [reshard_of(node, sizes) for node in nodes]
        return reshards if transfer.payload is Payload.ACTIVATIONS else [x.reversed() for x in reshards]

    def local_shape(
        self, node: Node, rows: range, tp_rank: int, microbatch: int = 0, dp_rank: int = 0
    ) -> tuple[int, ...]:
        """Return the shape of one rank's part of a node's result."""
        return concrete(
            local_shape(shape(node), sharding_of(node), tp_rank), self.sizes_for(rows, microbatch, dp_rank)
        )
