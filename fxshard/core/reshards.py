"""The table of reshards: the steps from one sharding to another, and what each sends in either pass.

Lowering takes its nodes from here, the verifier checks them against it, and the cost model prices them by it.
The entries hold on any axis of the mesh. A node's arguments are its tensor, then the `dim`, `dim_sizes` and
ranges of each side that is sharded, then its own settings, and last the group.
"""

import enum
from collections.abc import Callable
from types import UnionType
from typing import NamedTuple

from torch import Tensor

from fxshard.core import collectives
from fxshard.core.sharding import AnyShard, Partial, PartialGrad, Replicate, Sharding


class Sends(enum.Enum):
    """What the ranks do together in one pass."""

    NOTHING = enum.auto()
    ALL_REDUCE = enum.auto()
    ALL_GATHER = enum.auto()
    REDUCE_SCATTER = enum.auto()
    ALL_TO_ALL = enum.auto()


class Reshard(NamedTuple):
    """One step. Its result stands for the same unsharded tensor as its operand."""

    target: Callable[..., Tensor]
    takes: type | UnionType
    gives: type | UnionType
    forward: Sends = Sends.NOTHING
    backward: Sends = Sends.NOTHING
    is_view: bool = False
    needs_disjoint_shards: bool = True

    def leads(self, have: Sharding, want: Sharding) -> bool:
        return isinstance(have, self.takes) and isinstance(want, self.gives)


_TABLE = (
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

RESHARDS: dict[object, Reshard] = {reshard.target: reshard for reshard in _TABLE}
FORWARD_COLLECTIVES = frozenset(reshard.target for reshard in _TABLE if reshard.forward is not Sends.NOTHING)


def reshard_between(have: Sharding, want: Sharding) -> Reshard:
    """Return the step that leads from one sharding straight to another."""
    return next(reshard for reshard in _TABLE if reshard.leads(have, want))
