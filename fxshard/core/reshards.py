"""The table of reshards: the steps from one sharding to another on each mesh axis, and what each sends.

Lowering takes its nodes from here, the verifier checks them against it, and the cost model prices them by it.
A node's arguments are its tensor, then its settings, and last the group. On the `tp` axis the settings start
with the `dim`, `dim_sizes` and ranges of each side that is sharded. On the `cp` axis they are a route's.

A context group's ranks are replicas, whose gradients are summed anyway. So its whole tensors stay
`PartialGrad`, where those of a tensor group are mostly `Replicate`, and the two axes need different steps.
"""

import enum
from collections.abc import Callable
from types import UnionType
from typing import Any, NamedTuple

from fxshard.core import collectives, routes
from fxshard.core import context_collectives as context
from fxshard.core.mesh import MeshAxis
from fxshard.core.routes import Route
from fxshard.core.sharding import AnyShard, Partial, PartialGrad, Replicate, Shard, Sharding, SymbolicShard


class Sends(enum.Enum):
    """What the ranks do together in one pass."""

    NOTHING = enum.auto()
    ALL_REDUCE = enum.auto()
    ALL_GATHER = enum.auto()
    REDUCE_SCATTER = enum.auto()
    ALL_TO_ALL = enum.auto()
    SHIFT = enum.auto()  # The ends of each rank's run go to its neighbours.


class Reshard(NamedTuple):
    """One step. Its result stands for the same unsharded tensor as its operand, or for a slice of it."""

    target: Callable[..., Any]
    takes: type | UnionType
    gives: type | UnionType
    forward: Sends = Sends.NOTHING
    backward: Sends = Sends.NOTHING
    route: Callable[..., Route] | None = None  # on the `cp` axis, from the group's size and the settings
    is_view: bool = False
    needs_disjoint_shards: bool = True

    def leads(self, have: Sharding, want: Sharding) -> bool:
        return isinstance(have, self.takes) and isinstance(want, self.gives)


_ON_TP = (
    Reshard(collectives.all_reduce, Partial, Replicate, Sends.ALL_REDUCE),
    Reshard(
        collectives.copy_to_tensor_group, Replicate, PartialGrad, backward=Sends.ALL_REDUCE, is_view=True
    ),
    Reshard(collectives.replicate_to_partial, Replicate, Partial),
    Reshard(collectives.keep_first_gradient, PartialGrad, Replicate, is_view=True),
    Reshard(collectives.all_gather, AnyShard, Replicate, Sends.ALL_GATHER, needs_disjoint_shards=False),
    Reshard(collectives.split, Replicate, AnyShard, backward=Sends.ALL_GATHER),
    Reshard(collectives.reduce_scatter, Partial, AnyShard, Sends.REDUCE_SCATTER, Sends.ALL_GATHER),
    Reshard(
        collectives.gather_to_tensor_group, AnyShard, PartialGrad, Sends.ALL_GATHER, Sends.REDUCE_SCATTER
    ),
    Reshard(collectives.all_to_all, AnyShard, AnyShard, Sends.ALL_TO_ALL, Sends.ALL_TO_ALL),
)
# A `SymbolicShard` divides the positions here, and a `Shard` the heads of attention.
_BOTH_WAYS = Sends.ALL_TO_ALL, Sends.ALL_TO_ALL
_ON_CP = (
    Reshard(
        context.sum_over_positions, Partial, PartialGrad, Sends.ALL_REDUCE, Sends.ALL_REDUCE, routes.summing
    ),
    Reshard(
        context.copy_to_context_group,
        Replicate,
        PartialGrad,
        Sends.NOTHING,
        Sends.ALL_REDUCE,
        routes.summing_gradients,
    ),
    Reshard(context.count_gradient_once, PartialGrad, Replicate, is_view=True),
    Reshard(
        context.gather_positions,
        SymbolicShard,
        PartialGrad,
        Sends.ALL_GATHER,
        Sends.REDUCE_SCATTER,
        routes.gathering,
    ),
    Reshard(context.gather_result, SymbolicShard, Replicate, Sends.ALL_GATHER, route=routes.gathering_result),
    Reshard(context.shift_positions, SymbolicShard, SymbolicShard, Sends.SHIFT, Sends.SHIFT, routes.shifting),
    Reshard(context.scatter_queries, SymbolicShard, Shard, *_BOTH_WAYS, routes.to_queries),
    Reshard(
        context.scatter_keys, SymbolicShard, Shard, *_BOTH_WAYS, routes.to_keys, needs_disjoint_shards=False
    ),
    Reshard(context.gather_heads, Shard, SymbolicShard, *_BOTH_WAYS, routes.from_queries),
)

# By the axis, and by the function that a node calls.
RESHARDS: dict[MeshAxis, dict[object, Reshard]] = {
    MeshAxis.TP: {reshard.target: reshard for reshard in _ON_TP},
    MeshAxis.CP: {reshard.target: reshard for reshard in _ON_CP},
}
TENSOR_RESHARDS, CONTEXT_RESHARDS = RESHARDS[MeshAxis.TP], RESHARDS[MeshAxis.CP]
# Those of a tensor group. A context group's are recomputed like any other op.
FORWARD_COLLECTIVES = frozenset(reshard.target for reshard in _ON_TP if reshard.forward is not Sends.NOTHING)


def reshard_between(have: Sharding, want: Sharding) -> Reshard:
    """Return the step that leads from one sharding straight to another on the same axis."""
    return next(reshard for reshard in RESHARDS[have.axis].values() if reshard.leads(have, want))
