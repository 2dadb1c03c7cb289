"""Builds the graph that a tensor group runs, and moves its tensors between layouts."""

from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node

from fxshard.core import collectives, ops
from fxshard.core.graph import Info, add_node, info, shape
from fxshard.core.ranges import count, positions
from fxshard.core.sharding import (
    PARTIAL,
    PARTIAL_GRAD,
    REPLICATE,
    ROUTED,
    PerRank,
    Shard,
    Sharding,
    aligned,
    covers,
    outer,
    sharding_of,
)


class Group:
    """Stands for the tensor group among a node's arguments."""


GROUP = Group()


class Builder:
    def __init__(self, ranks: int, grad: bool) -> None:
        self.graph = Graph()
        self.ranks, self.grad = ranks, grad
        self.rank = PerRank(tuple(range(ranks)))
        self._converted: dict[tuple[Node, Sharding], Node] = {}

    def add(self, target: Any, args: tuple[Any, ...], about: Info, where: Sharding, **kwargs: Any) -> Node:
        node = add_node(self.graph, target, args, about, **kwargs)
        node.meta["layout"] = where
        return node

    def _derive(
        self, target: Any, x: Node, args: tuple[Any, ...], where: Sharding, alias: bool = False
    ) -> Node:
        about = info(x)
        return self.add(
            target, (x, *args), Info(about.value, about.module, about.parameter_free, alias), where
        )

    def convert(self, x: Node, wanted: Sharding) -> Node:
        if sharding_of(x) == wanted:
            return x
        if (x, wanted) not in self._converted:
            self._converted[x, wanted] = self._convert(x, sharding_of(x), wanted)
        return self._converted[x, wanted]

    def _convert(self, x: Node, have: Sharding, wanted: Sharding) -> Node:
        assert have is not ROUTED, "routed rows never leave their experts"
        if isinstance(wanted, Shard):
            if isinstance(have, Shard) and have.dim == wanted.dim and covers(have, wanted):
                pair: Any = aligned(have, wanted)
                return self._take(x, pair[0], pair[1], wanted)
            everything = replace(wanted, ranges=(((0, wanted.n),),) * self.ranks)
            return self._take(self.convert(x, PARTIAL_GRAD), everything, wanted, wanted)
        if wanted is REPLICATE:
            if isinstance(have, Shard):
                factors = [outer(have, shape(x)[have.dim]), have.n, have.inner]
                held = PerRank((have.ranges,) * self.ranks)
                return self._derive(collectives.all_gather, x, (have.dim, factors, held, GROUP), REPLICATE)
            if have is PARTIAL:
                return self._derive(collectives.all_reduce, x, (GROUP,), REPLICATE)
            return (
                self._derive(collectives.keep_first_gradient, x, (self.rank, GROUP), REPLICATE, True)
                if self.follows(x)
                else x
            )
        whole = self.convert(x, REPLICATE)
        if wanted is PARTIAL:
            return self._derive(collectives.replicate_to_partial, whole, (self.rank, GROUP), PARTIAL)
        return (
            self._derive(collectives.copy_to_tensor_group, whole, (GROUP,), PARTIAL_GRAD, True)
            if self.follows(x)
            else whole
        )

    def follows(self, x: Node) -> bool:
        """Whether autograd may follow this tensor."""
        about = info(x)
        dtype = about.value.dtype  # type: ignore[union-attr]
        return self.grad and not about.parameter_free and (dtype.is_floating_point or dtype.is_complex)

    def _take(self, x: Node, have: Shard, wanted: Shard, result: Shard) -> Node:
        around = outer(have, shape(x)[have.dim])
        factors = PerRank(tuple((around, count(ranges), have.inner) for ranges in have.ranges))
        places = PerRank(tuple(map(positions, wanted.ranges, have.ranges)))
        is_view = around == 1 and all(len(ranges) < 2 for ranges in places.each)
        return self._derive(ops.take, x, (have.dim, factors, places), result, is_view)
