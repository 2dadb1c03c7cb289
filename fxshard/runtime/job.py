"""One call that is about to run: its program, its microbatches, and the tensors that its ranks are fed."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.fx import Node

from fxshard.core.batch_rows import divide, replica_rows, rows_by_replica
from fxshard.core.cross_mesh import CrossMeshReshard
from fxshard.core.graph import ALL_ROWS, BATCH, FIRST_ROW, shape
from fxshard.core.plan import Plan
from fxshard.core.schedule import Payload, Receive, Send
from fxshard.core.sharding import local_shape, sharding_of
from fxshard.core.sizes import concrete
from fxshard.passes.sections import reshard_of
from fxshard.runtime.program import Program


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
    mode: Mode
    inputs: Sequence[Any]  # the call's leaves
    sizes: Mapping[str, int]  # the value of each symbol for the whole batch
    seed: int
    constants: Mapping[str, Tensor]  # on the CPU
    cache_shards: dict[tuple[int, str], Tensor]  # by rank and name; each is taken out when it is used
    loss_scale: Tensor | None = None  # by which a training step multiplies its gradients
    is_training: bool = False  # whether the model is in training mode
    requiring_grad: frozenset[str] = frozenset()  # the weights that do so now, on any rank
    replicas_in_step: bool = False  # whether they make collectives together in every microbatch

    @property
    def rows(self) -> range:
        return range(self.sizes.get(BATCH, 1))

    def rows_of(self, dp_rank: int) -> range:
        if not self.program.divides_batch:
            return self.rows
        return replica_rows(self.rows, self.plan.dp, self.plan.row_shares)[dp_rank]

    def microbatches(self, dp_rank: int) -> list[range]:
        """Replicas in step all run as many. One that has too few rows fills up with its last again."""
        own = self._own_microbatches(dp_rank)
        if not self.replicas_in_step:
            return own
        return own + own[-1:] * (len(self._own_microbatches(self._longest_replica)) - len(own))

    @cached_property
    def _longest_replica(self) -> int:
        counts = rows_by_replica(len(self.rows), self.plan.dp, self.plan.row_shares)
        return counts.index(max(counts))

    def is_filler(self, dp_rank: int, microbatch: int) -> bool:
        """Return whether a microbatch runs only for its collectives. It gives no result and no gradient."""
        return self.replicas_in_step and microbatch >= len(self._own_microbatches(dp_rank))

    def _own_microbatches(self, dp_rank: int) -> list[range]:
        return divide(self.rows_of(dp_rank), self.plan.microbatches if self.program.divides_batch else 1)

    def sizes_for(self, rows: range) -> dict[str, int]:
        return {**self.sizes, BATCH: len(rows), FIRST_ROW: rows.start, ALL_ROWS: len(self.rows)}

    def reshards(
        self, dp_rank: int, transfer: Send | Receive, nodes: Sequence[Node]
    ) -> list[CrossMeshReshard] | None:
        """Return the way of each node's value or gradient, or None between stages of one width."""
        if self.plan.widths[transfer.stage] == self.plan.widths[transfer.peer]:
            return None
        sizes = self.sizes_for(self.microbatches(dp_rank)[transfer.microbatch])
        reshards = [reshard_of(node, sizes) for node in nodes]
        return reshards if transfer.payload is Payload.ACTIVATIONS else [x.reversed() for x in reshards]

    def local_shape(self, node: Node, rows: range, tp_rank: int) -> tuple[int, ...]:
        """Return the shape of one rank's part of a node's result."""
        return concrete(local_shape(shape(node), sharding_of(node), tp_rank), self.sizes_for(rows))
