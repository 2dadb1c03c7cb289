"""Moves a tensor from the sharding that it has to the one that an op wants. `_reshard` is the whole table."""

from dataclasses import replace

from torch.fx import Graph, Node
from torch.fx.node import Target

from fxshard.core import collectives, ops
from fxshard.core.graph import Arg, Info, add_node, info, is_differentiable, shape, value
from fxshard.core.ranges import count, positions
from fxshard.core.sharding import (
    PARTIAL_GRAD,
    REPLICATE,
    Partial,
    PartialGrad,
    PerRank,
    Replicate,
    Routed,
    Shard,
    Sharding,
    aligned,
    covers,
    outer_size,
    set_sharding,
    sharding_of,
)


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
        return self.grad and not info(x).parameter_free and is_differentiable(value(x).dtype)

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
            case Shard() as have, Replicate():
                return self._all_gather(x, have)
            case Partial(), Replicate():
                return self._add_step(collectives.all_reduce, x, (GROUP,), want)
            case PartialGrad(), Replicate() if self.may_require_grad(x):
                return self._add_step(
                    collectives.keep_first_gradient, x, (self._tp_rank, GROUP), want, alias=True
                )
            case PartialGrad(), Replicate():
                return x
            case Shard() as have, Shard() as shard if have.dim == shard.dim and covers(have, shard):
                return self._take(x, have, shard)
            # The other ways lead through Replicate.
            case _, Shard() as shard:
                everything = replace(shard, ranges=(((0, shard.n),),) * self.tp)
                return self._take(self.reshard(x, PARTIAL_GRAD), everything, shard)
            case _, Partial():
                whole = self.reshard(x, REPLICATE)
                return self._add_step(collectives.replicate_to_partial, whole, (self._tp_rank, GROUP), want)
            case _, PartialGrad() if self.may_require_grad(x):
                whole = self.reshard(x, REPLICATE)
                return self._add_step(collectives.copy_to_tensor_group, whole, (GROUP,), want, alias=True)
            case _:
                return self.reshard(x, REPLICATE)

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

    def _all_gather(self, x: Node, have: Shard) -> Node:
        dim_sizes = [outer_size(have, shape(x)[have.dim]), have.n, have.inner]
        all_ranges = PerRank((have.ranges,) * self.tp)
        return self._add_step(collectives.all_gather, x, (have.dim, dim_sizes, all_ranges, GROUP), REPLICATE)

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
