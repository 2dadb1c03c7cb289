"""Builds the graph that a tensor group runs, and moves its tensors between layouts."""

from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node

from fxshard.core import collectives, ops
from fxshard.core.graph import Info, add_node, info, shape
from fxshard.core.ranges import count, positions
from fxshard.passes.layout import (
    COPIES,
    PARTIAL,
    ROUTED,
    WHOLE,
    Cut,
    Layout,
    PerRank,
    aligned,
    covers,
    layout,
    outer,
)


class Group:
    """Stands for the tensor group among a node's arguments."""


GROUP = Group()


class Builder:
    def __init__(self, ranks: int, grad: bool) -> None:
        self.graph = Graph()
        self.ranks, self.grad = ranks, grad
        self.rank = PerRank(tuple(range(ranks)))
        self._converted: dict[tuple[Node, Layout], Node] = {}

    def add(self, target: Any, args: tuple[Any, ...], about: Info, where: Layout, **kwargs: Any) -> Node:
        node = add_node(self.graph, target, args, about, **kwargs)
        node.meta["layout"] = where
        return node

    def _derive(
        self, target: Any, x: Node, args: tuple[Any, ...], where: Layout, alias: bool = False
    ) -> Node:
        about = info(x)
        return self.add(target, (x, *args), Info(about.value, about.module, about.free, alias), where)

    def convert(self, x: Node, wanted: Layout) -> Node:
        if layout(x) == wanted:
            return x
        if (x, wanted) not in self._converted:
            self._converted[x, wanted] = self._convert(x, layout(x), wanted)
        return self._converted[x, wanted]

    def _convert(self, x: Node, have: Layout, wanted: Layout) -> Node:
        assert have is not ROUTED, "routed rows never leave their experts"
        if isinstance(wanted, Cut):
            if isinstance(have, Cut) and have.dim == wanted.dim and covers(have, wanted):
                pair: Any = aligned(have, wanted)
                return self._take(x, pair[0], pair[1], wanted)
            everything = replace(wanted, held=(((0, wanted.n),),) * self.ranks)
            return self._take(self.convert(x, COPIES), everything, wanted, wanted)
        if wanted is WHOLE:
            if isinstance(have, Cut):
                factors = [outer(have, shape(x)[have.dim]), have.n, have.inner]
                held = PerRank((have.held,) * self.ranks)
                return self._derive(collectives.all_gather, x, (have.dim, factors, held, GROUP), WHOLE)
            if have is PARTIAL:
                return self._derive(collectives.all_reduce, x, (GROUP,), WHOLE)
            return (
                self._derive(collectives.leave, x, (self.rank, GROUP), WHOLE, True) if self.follows(x) else x
            )
        whole = self.convert(x, WHOLE)
        if wanted is PARTIAL:
            return self._derive(collectives.once, whole, (self.rank, GROUP), PARTIAL)
        return self._derive(collectives.enter, whole, (GROUP,), COPIES, True) if self.follows(x) else whole

    def follows(self, x: Node) -> bool:
        """Whether autograd may follow this tensor."""
        about = info(x)
        dtype = about.value.dtype  # type: ignore[union-attr]
        return self.grad and not about.free and (dtype.is_floating_point or dtype.is_complex)

    def _take(self, x: Node, have: Cut, wanted: Cut, result: Cut) -> Node:
        around = outer(have, shape(x)[have.dim])
        factors = PerRank(tuple((around, count(ranges), have.inner) for ranges in have.held))
        places = PerRank(tuple(map(positions, wanted.held, have.held)))
        is_view = around == 1 and all(len(ranges) < 2 for ranges in places.each)
        return self._derive(ops.take, x, (have.dim, factors, places), result, is_view)
