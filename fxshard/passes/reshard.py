"""Moves a tensor from its sharding to the one that an op wants, by the steps of core/reshards.py."""

from dataclasses import replace

from torch.fx import Graph, Node
from torch.fx.node import Target

from fxshard.core import ops
from fxshard.core.graph import Arg, Info, add_node, info, shape
from fxshard.core.ranges import count, positions
from fxshard.core.reshards import reshard_between
from fxshard.core.sharding import (
    PARTIAL_GRAD,
    REPLICATE,
    AnyShard,
    Partial,
    PartialGrad,
    PerRank,
    Replicate,
    Routed,
    Shard,
    Sharding,
    SymbolicShard,
    aligned,
    covers,
    is_disjoint,
    outer_size,
    set_sharding,
    sharding_of,
)
from fxshard.core.sizes import Size
from fxshard.passes.gradients import may_require_grad


class Group:
    """As an argument, this stands for the tensor group."""

    def __repr__(self) -> str:
        return "group"


GROUP = Group()


class Resharder:
    """Appends nodes with shardings to a new graph, and reshards each tensor to each sharding only once."""

    def __init__(self, tp: int, grad: bool) -> None:
        self.graph = Graph()
        self.grad = grad
        self.set_width(tp)

    def set_width(self, tp: int) -> None:
        """Have `tp` ranks run the nodes that follow. They can't use what other ranks have resharded."""
        self.tp = tp
        self._tp_rank = PerRank(tuple(range(tp)))
        self._resharded: dict[tuple[Node, Sharding], Node] = {}

    def add(
        self, target: Target, args: tuple[Arg, ...], node_info: Info, sharding: Sharding, **kwargs: Arg
    ) -> Node:
        node = add_node(self.graph, target, args, node_info, **kwargs)
        set_sharding(node, sharding)
        return node

    def may_require_grad(self, x: Node) -> bool:
        """Return whether a tensor requires grad if all weights are trainable."""
        return self.grad and may_require_grad(x)

    def reshard(self, x: Node, want: Sharding) -> Node:
        """Return `x` with the sharding `want`. Without a gradient, Replicate and PartialGrad are alike."""
        if sharding_of(x) == want:
            return x
        if (x, want) not in self._resharded:
            self._resharded[x, want] = self._reshard(x, want)
        return self._resharded[x, want]

    def _reshard(self, x: Node, want: Sharding) -> Node:
        match sharding_of(x), want:
            case (Routed(), _) | (_, Routed()):
                raise AssertionError("Only a layer of experts makes or takes routed rows.")
            case Shard() | SymbolicShard() | Partial(), Replicate():
                return self._step(x, want)
            case PartialGrad(), Replicate():
                return self._step(x, want, self._tp_rank) if self.may_require_grad(x) else x
            case Shard() as have, Shard() as shard if have.dim == shard.dim and covers(have, shard):
                return self._take(x, have, shard)
            case Partial(), SymbolicShard():
                return self._step(x, want)
            case Replicate(), SymbolicShard() if self.may_require_grad(x):
                return self._step(x, want)
            case SymbolicShard(), PartialGrad() if self.may_require_grad(x):
                return self._step(x, want, False)  # `keep_only_shares` decides on `gathers_again`
            case Shard() as have, SymbolicShard() as shares if have.dim != shares.dim:
                return self._step(self.reshard(x, have.disjoint()), want)
            case SymbolicShard() as have, Shard() as shard if have.dim != shard.dim and is_disjoint(shard):
                return self._step(x, want)
            # The other ways lead through the whole tensor.
            case _, SymbolicShard() as shares:
                return self._take_share(self.reshard(x, PARTIAL_GRAD), shares)
            case _, Shard() as shard:
                everything = replace(shard, ranges=(((0, shard.n),),) * self.tp)
                return self._take(self.reshard(x, PARTIAL_GRAD), everything, shard)
            case _, Partial():
                return self._step(self.reshard(x, REPLICATE), want, self._tp_rank, have=REPLICATE)
            case _, PartialGrad() if self.may_require_grad(x):
                return self._step(self.reshard(x, REPLICATE), want)
            case _:
                return self.reshard(x, REPLICATE)

    def _step(self, x: Node, want: Sharding, *settings: Arg, have: Sharding | None = None) -> Node:
        """Add the table's reshard that leads straight to `want`, from `have` or else from what `x` has."""
        have = have or sharding_of(x)
        reshard, partitions = reshard_between(have, want), []
        for side in have, want:
            if isinstance(side, AnyShard):
                partitions += [side.dim, _dim_sizes(x, side), PerRank((side.ranges,) * self.tp)]
        return self._add_step(reshard.target, x, (*partitions, *settings, GROUP), want, reshard.is_view)

    def _add_step(
        self, target: Target, x: Node, args: tuple[Arg, ...], sharding: Sharding, alias: bool = False
    ) -> Node:
        """Add a node that stands for the same unsharded tensor as `x`."""
        node_info = info(x)
        return self.add(
            target,
            (x, *args),
            Info(
                node_info.value, node_info.module, node_info.parameter_free, alias, repeats=node_info.repeats
            ),
            sharding,
        )

    def _take_share(self, whole: Node, want: SymbolicShard) -> Node:
        dim_sizes = _dim_sizes(whole, want)
        is_view = dim_sizes[0] == 1 and all(len(parts) < 2 for parts in want.parts)
        return self._add_step(ops.take, whole, (want.dim, dim_sizes, PerRank(want.ranges)), want, is_view)

    def _take(self, x: Node, have: Shard, want: Shard) -> Node:
        """Let each rank take the shard that it wants from the one that it has."""
        source, wanted = have, want
        if (have.n, have.inner) != (want.n, want.inner):
            pair = aligned(have, want)
            assert pair is not None
            source, wanted = pair
        outer = outer_size(source, shape(x)[have.dim])
        dim_sizes = PerRank(tuple((outer, count(ranges), source.inner) for ranges in source.ranges))
        local_ranges = tuple(map(positions, wanted.ranges, source.ranges))
        is_view = outer == 1 and all(len(ranges) < 2 for ranges in local_ranges)
        return self._add_step(ops.take, x, (have.dim, dim_sizes, PerRank(local_ranges)), want, is_view)


def _dim_sizes(x: Node, shard: AnyShard) -> list[Size]:
    return [outer_size(shard, shape(x)[shard.dim]), shard.n, shard.inner]
