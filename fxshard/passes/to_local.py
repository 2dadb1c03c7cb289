"""One rank's graph, from its stage's part of the graph that the tensor group shares.

Each of its placeholders and attributes has a `Feed`. It returns what the stage sends, then its results.
"""

import operator
from dataclasses import dataclass, field
from typing import Any

import sympy
from torch.fx import Graph, Node

from fxshard.core import collectives, ops
from fxshard.core.graph import (
    BATCH,
    DEVICE,
    FIRST_ROW,
    Trace,
    aten,
    info,
    is_opaque,
    leaf_of,
    may_draw,
    named,
    operands,
    results,
    shape,
)
from fxshard.core.local_graph import Feed, FeedKind, LocalInfo, set_local_info
from fxshard.core.sharding import LOCAL_SHAPE, PerRank, Shard, local_shape, sharding_of, work_sharding
from fxshard.core.sizes import fold, symbols
from fxshard.passes.pipeline import StageGraph
from fxshard.passes.reshard import GROUP
from fxshard.passes.rules import is_grouped

# These run on empty tensors as on any others.
_ALWAYS_RUN = {
    aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.select.int, aten.expand.default,
    aten.cat.default, ops.take, ops.class_statistics, operator.getitem, collectives.all_gather,
}  # fmt: skip
_ADD_A_BIAS = {aten.linear.default, aten.addmm.default, aten.baddbmm.default}


@dataclass(frozen=True)
class RankGraph:
    graph: Graph
    callables: dict[str, Any] = field(default_factory=dict)  # opaque modules and recomputed regions


class _Localiser:
    def __init__(self, rank: int) -> None:
        self.rank, self.made = rank, RankGraph(Graph())
        self.new: dict[Any, Any] = {}  # by the shared graph's node, a key, or a size
        self.last_input: Node | None = None

    def given(self, feed: Feed, name: str | None = None) -> Node:
        if feed not in self.new:
            graph = self.made.graph
            if feed.kind in (FeedKind.WEIGHT, FeedKind.CONSTANT, FeedKind.CALLABLE):
                node = graph.create_node("get_attr", str(feed.name))
            else:
                place = (
                    graph.inserting_after(self.last_input) if self.last_input else graph.inserting_before()
                )
                with place:
                    node = self.last_input = graph.placeholder(name or str(feed).replace(":", "_"))
                node.target = node.name  # two inputs may have come with one name
            set_local_info(node, LocalInfo(feed=feed))
            self.new[feed] = node
        return self.new[feed]

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        return self.made.graph.create_node("call_function", target, args, kwargs)

    def local(self, arg: Any) -> Any:
        if isinstance(arg, Node):
            return self.new[arg]
        if isinstance(arg, list | tuple):
            items = [self.local(item) for item in arg]
            return items if isinstance(arg, list) else tuple(items)
        if isinstance(arg, PerRank):
            return self.local(arg.each[self.rank])
        if isinstance(arg, sympy.Basic):
            return fold(arg, lambda name: self.given(Feed(FeedKind.SIZE, name), name), self._arithmetic)
        return (
            self.given(Feed(FeedKind.GROUP))
            if arg is GROUP
            else self.given(Feed(FeedKind.DEVICE))
            if arg is DEVICE
            else arg
        )

    def _arithmetic(self, function: Any, *args: Any) -> Node:
        key = (function, *((type(arg), arg) for arg in args))
        if key not in self.new:
            self.new[key] = self.call(function, *args)
        return self.new[key]


def to_local(trace: Trace, part: StageGraph, rank: int) -> RankGraph:
    own = _Localiser(rank)
    streams = {node: i for i, node in enumerate(trace.graph.nodes)}
    for i, node in enumerate(part.received):
        own.new[node] = own.given(Feed(FeedKind.RECEIVED, i))
    for node in part.nodes:
        if node.op == "placeholder":
            own.new[node] = own.given(Feed(FeedKind.INPUT, leaf_of(node)), str(node.target))
        elif node.op == "get_attr":
            own.new[node] = own.given(
                Feed(FeedKind(str(info(node).stored)), str(node.target)), str(node.target)
            )
        else:
            target, args, kwargs = _local_call(own, node)
            seed = _seed(own, node, streams[node]) if may_draw(node.target, node.args, node.kwargs) else None
            made = [own.call(ops.reseed, *seed)] if seed else []
            own.new[node] = own.call(target, *args, **kwargs)
            made += [own.new[node], *([own.call(ops.restore, seed[0], made[0])] if seed else [])]
            for each in made:
                set_local_info(each, LocalInfo(module=info(node).module, region=part.regions.get(node)))
    ends = results(trace.graph)
    own.made.graph.output(tuple(own.new[x] for x in (*part.sent, *(ends[i] for i in part.results))))
    return own.made


def _seed(own: _Localiser, node: Node, stream: int) -> tuple[Any, ...]:
    """Ranks draw alike for a tensor that they share, and apart for their parts of one."""
    tensors = [node] if info(node).value else node.users
    by_rows = any(BATCH in symbols(size) for tensor in tensors for size in shape(tensor))
    first_row = own.given(Feed(FeedKind.SIZE, FIRST_ROW), FIRST_ROW) if by_rows else 0
    part = own.rank if isinstance(sharding_of(node), Shard) else 0
    return own.given(Feed(FeedKind.DEVICE)), own.given(Feed(FeedKind.SEED)), stream, part, first_row


def _is_idle(node: Node, rank: int) -> bool:
    """Whether this rank has no share of an op."""
    if node.target in _ALWAYS_RUN or info(node).value is None:
        return False
    work = work_sharding(node) if node.target not in _ADD_A_BIAS else None
    return any(isinstance(each, Shard) and not each.ranges[rank] for each in (sharding_of(node), work))


def _local_call(own: _Localiser, node: Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    target: Any = node.target
    if _is_idle(node, own.rank) or (len(node.args) > 1 and node.args[1] is LOCAL_SHAPE):
        size = own.local(list(local_shape(shape(node), sharding_of(node), own.rank)))
        if target in _ALWAYS_RUN:
            return target, (own.local(node.args[0]), size), {}
        return ops.zeros_after, (size, info(node).value.dtype, *own.local(operands(node))), {}  # type: ignore[union-attr]
    args = own.local(node.args)
    if is_grouped(node):
        a, (heads, key_heads) = named(node), (shape(x)[-3] for x in operands(node)[:2])
        groups = node.meta["groups"][own.rank] if "groups" in node.meta else (heads // key_heads,) * key_heads
        rest = a["attn_mask"], groups, a["dropout_p"], a["is_causal"], a["scale"]
        return ops.grouped_attention, (*args[:3], *own.local(rest)), {}
    if target is ops.take:
        x, dim, (around, _, inner), ranges = args
        if around == 1 and isinstance(inner, int) and len(ranges) == 1 and isinstance(ranges[0][0], int):
            return aten.slice.Tensor, (x, dim, ranges[0][0] * inner, ranges[0][1] * inner), {}
    if is_opaque(target):
        name = f"opaque_{len(own.made.callables)}"
        own.made.callables[name] = target
        return operator.call, (own.given(Feed(FeedKind.CALLABLE, name)), *args), {}
    return target, args, {key: own.local(arg) for key, arg in node.kwargs.items()}
