"""One rank's graph, from its stage of the graph that the whole tensor group shares.

Sizes become arithmetic nodes, per-rank arguments become this rank's, and random ops get seeds. Weights that
are not plain are fetched and decoded, or the rows are dispatched to them. What several ops would each prepare
is prepared once: the routing of a layer of experts, and the alignment of a mask. Each placeholder and
attribute of the new graph has a `Feed`. It returns what the stage sends, then its results.
"""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

import sympy
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument, Target

from fxshard.core import context_collectives, ops
from fxshard.core.context_collectives import ContextGroup
from fxshard.core.graph import (
    BATCH,
    DEVICE,
    FILLING,
    FIRST_ROW,
    TAKE_A_SHAPE,
    TOTALS,
    Arg,
    HeadExchange,
    OpaqueTarget,
    Stored,
    Trace,
    aten,
    info,
    is_opaque,
    leaf_of,
    may_be_empty,
    may_draw,
    named,
    op_name,
    operands,
    results,
    shape,
    value,
)
from fxshard.core.local_graph import (
    AttributeFeed,
    CacheFeed,
    CallableFeed,
    ConstantFeed,
    ContextGroupFeed,
    DeviceFeed,
    DispatcherFeed,
    EncodingFeed,
    Feed,
    FetcherFeed,
    FillingFeed,
    GroupFeed,
    InputFeed,
    LocalInfo,
    OffloaderFeed,
    ReceivedFeed,
    SeedFeed,
    SizeFeed,
    TotalsFeed,
    WeightFeed,
    set_local_info,
)
from fxshard.core.ops.decoded_weights import EncodedShard
from fxshard.core.positions import CP_RANK, counts_own_positions
from fxshard.core.reshards import TENSOR_RESHARDS
from fxshard.core.sharding import (
    LOCAL_SHAPE,
    AnyShard,
    PerRank,
    Shard,
    Sharding,
    local_shape,
    query_groups,
    query_groups_by_rank,
    sharding_of,
    work_sharding,
)
from fxshard.core.sizes import fold, symbols
from fxshard.core.torch_private import OpOverload
from fxshard.passes.chunked_runs import ChunkedRun, outline
from fxshard.passes.dispatch import Dispatched
from fxshard.passes.fetching import Fetches
from fxshard.passes.op_table import is_grouped, rule_of
from fxshard.passes.pipeline import StageGraph, crosses_stages
from fxshard.passes.reshard import GROUP

_ACCEPT_EMPTY_SHARDS = {
    aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.select.int, aten.expand.default,
    aten.cat.default, ops.take, ops.class_statistics, operator.getitem, *TENSOR_RESHARDS,
}  # fmt: skip
_FEED_OF_STORED: dict[Stored, Callable[[str], Feed]] = {
    Stored.WEIGHT: WeightFeed,
    Stored.CACHE: CacheFeed,
    Stored.CONSTANT: ConstantFeed,
}


class _Call(NamedTuple):
    """What a node of the new graph calls."""

    target: Target
    args: tuple[Argument, ...]
    kwargs: Mapping[str, Argument] = {}


@dataclass(frozen=True)
class RankGraph:
    """What one rank runs."""

    graph: Graph
    callables: dict[str, OpaqueTarget | GraphModule] = field(
        default_factory=dict
    )  # opaque modules, recomputed regions, chunked runs, and what the owners of experts run


def to_local(
    trace: Trace,
    stage: StageGraph,
    tp_rank: int,
    fetches: Fetches,
    dispatches: Sequence[Dispatched],
    offloaded_blocks: frozenset[int],
) -> RankGraph:
    """Return the graph of one rank of a stage."""
    builder = _LocalBuilder(tp_rank, stage, fetches)
    turns = _block_turns(stage, offloaded_blocks)
    dispatcher = DispatcherFeed(tuple(each.of_rank(tp_rank) for each in dispatches))
    dispatch_of = {node: i for i, each in enumerate(dispatches) for node in (*each.reads, *each.nodes)}
    run_of = {node: run for run in stage.chunked_runs for node in run.nodes}
    position = {node: i for i, node in enumerate(trace.graph.nodes)}
    for i, node in enumerate(stage.received):
        builder.copies[node] = builder.feed(ReceivedFeed(i))
    for node in stage.nodes:
        name = str(node.target) if node.op != "call_function" else ""
        if node in turns:
            is_offloaded = stage.blocks[node] in offloaded_blocks
            builder.graph.call_function(
                ops.enter_block, (builder.feed(OffloaderFeed()), turns[node], is_offloaded)
            )
        if node.op == "placeholder":
            builder.copies[node] = builder.feed(InputFeed(leaf_of(node)), name)
        elif (number := dispatch_of.get(node)) is not None:
            if node is dispatches[number].nodes[-1]:
                builder.copies[node] = builder.add_dispatch(dispatches[number], dispatcher, number)
        elif node in run_of:
            if node is run_of[node].last:
                builder.copies[node] = builder.add_chunked_run(run_of[node])
        elif node in fetches.by_read:
            builder.copies[node] = builder.add_fetched(node)
        elif node in fetches.casts:
            builder.copies[node] = builder.copies[operands(node)[0]]
        elif stored := info(node).stored:
            builder.copies[node] = builder.feed(_FEED_OF_STORED[stored](name), name)
        else:
            builder.copies[node] = builder.add_op(node, position[node])
    graph_results = results(trace.graph)
    returned = (*stage.sent, *(graph_results[i] for i in stage.results))
    builder.graph.output(tuple(builder.copies[node] for node in returned))
    return RankGraph(builder.graph, builder.callables)


def _block_turns(stage: StageGraph, offloaded_blocks: frozenset[int]) -> dict[Node, int]:
    """Number the nodes at which the stage enters a block, if it offloads any."""
    if not offloaded_blocks:
        return {}
    runs = groupby(filter(crosses_stages, stage.nodes), stage.blocks.__getitem__)
    first_nodes = [next(nodes) for _, nodes in runs]
    if offloaded_blocks.isdisjoint(stage.blocks[node] for node in first_nodes):
        return {}
    return {node: turn for turn, node in enumerate(first_nodes)}


class _LocalBuilder:
    """Builds the graph of one rank."""

    def __init__(self, tp_rank: int, stage: StageGraph, fetches: Fetches) -> None:
        self.tp_rank, self._fetches = tp_rank, fetches
        self._regions, self._deferred = stage.regions, stage.deferred
        self.graph = Graph()
        self.callables: dict[str, OpaqueTarget | GraphModule] = {}
        self.copies: dict[Node, Node] = {}  # by the node of the tensor group's graph
        self._feeds: dict[Feed, Node] = {}
        self._size_arithmetic: dict[Hashable, Node] = {}
        self._routings: dict[tuple[object, ...], Node] = {}
        self._aligned_masks: dict[Node, Node] = {}
        self._shards: dict[int, list[Node]] = {}  # by their bucket
        self._last_placeholder: Node | None = None

    def feed(self, feed: Feed, name: str | None = None) -> Node:
        """Return the placeholder or the attribute for a feed, which is added on its first use."""
        if feed not in self._feeds:
            if isinstance(feed, AttributeFeed):
                node = self.graph.create_node("get_attr", feed.name)
            else:
                node = self._add_placeholder(name or str(feed).replace(":", "_"))
            set_local_info(node, LocalInfo(feed=feed))
            self._feeds[feed] = node
        return self._feeds[feed]

    def _add_placeholder(self, name: str) -> Node:
        last = self._last_placeholder
        with self.graph.inserting_after(last) if last else self.graph.inserting_before():
            node = self._last_placeholder = self.graph.placeholder(name)
        node.target = node.name  # Two inputs may have come with one name, and fx has made this one unique.
        return node

    def add_op(self, node: Node, position: int) -> Node:
        """Add this rank's version of an op. If it may draw random numbers, it runs under its own seed."""
        node_info = LocalInfo(module=info(node).module, region=self._regions.get(node))
        if exchange := info(node).exchange:
            return self._add_exchanged_attention(node, exchange, position, node_info)
        # The ranks take turns op by op, so even one that is idle prepares what the others do.
        if node.target is ops.expert_linear:
            source, _, weight = self._local(operands(node))
            call = _Call(ops.routed_linear, (source, self._routing(node, node_info), weight))
        elif node.target is aten.scaled_dot_product_attention.default:
            call = self._attention_call(node, node_info)
        elif node in self._deferred:
            call = _Call(ops.deferring_linear, tuple(self._local(self._deferred[node])))
        else:
            call = self._local_call(node)
        if self._is_idle(node):
            call = _Call(
                ops.zeros_after, (self._shape(node), value(node).dtype, *self._local(operands(node)))
            )
        elif may_be_empty(node) and _can_be_skipped(call.target):
            name = str(call.target) if isinstance(call.target, OpOverload) else op_name(call.target)
            args = name, self._shape(node), value(node).dtype, *call.args
            call = _Call(ops.unless_empty, args, call.kwargs)
        return self._add_seeded(call, node, position, node_info)

    def _add_exchanged_attention(
        self, node: Node, exchange: HeadExchange, position: int, node_info: LocalInfo
    ) -> Node:
        """Add attention on the rank's blocks, between the exchanges. A rank without heads has as many ops."""
        args, by_rank = named(node), query_groups_by_rank(node)
        groups, is_causal = by_rank[self.tp_rank if by_rank[1:] else 0], args["is_causal"]
        queries, keys, group = self._local((exchange.queries, exchange.keys, ContextGroup(exchange.cp)))

        def call(target: Target, tensors: Sequence[Node], *settings: Argument) -> _Call:
            if self._is_idle(node):
                return _Call(ops.zeros_after, (self._shape(node), value(node).dtype, *tensors))
            return _Call(target, (*tensors, *settings))

        query, key, values = self._local(operands(node))
        scatters = [
            call(context_collectives.scatter_queries, [query], groups, queries, is_causal, group),
            *(call(context_collectives.scatter_keys, [x], groups, keys, group) for x in (key, values)),
        ]
        exchanged = [self._add(scatter, node_info) for scatter in scatters]
        dropout_p, scale = self._local((args["dropout_p"], args["scale"]))
        blocks = groups, queries, exchange.cp, self.feed(SizeFeed(CP_RANK), CP_RANK)
        attention = call(ops.attend_in_blocks, exchanged, *blocks, dropout_p, is_causal, scale)
        by_block = self._add_seeded(attention, node, position, node_info)
        gather = call(context_collectives.gather_heads, [by_block], groups, queries, is_causal, group)
        return self._add(gather, node_info)

    def _add_seeded(self, call: _Call, node: Node, position: int, node_info: LocalInfo) -> Node:
        if not may_draw(node.target, node.args, node.kwargs):
            return self._add(call, node_info)
        device, *key = self._seed(node, position)
        generator_state = self._add(_Call(ops.reseed, (device, *key)), node_info)
        result = self._add(call, node_info)
        self._add(_Call(ops.restore, (device, generator_state)), node_info)
        return result

    def add_fetched(self, read: Node) -> Node:
        """Add a read of a weight that is not plain. The first one of a bucket fetches all of it."""
        fetch, buckets = self._fetches.by_read[read], self._fetches.buckets
        node_info = LocalInfo(module=info(read).module, region=fetch.region)
        if fetch.bucket not in self._shards:
            shards = self._add(_Call(ops.fetch, (self.feed(FetcherFeed(buckets)), fetch.bucket)), node_info)
            self._shards[fetch.bucket] = [
                self._add(_Call(operator.getitem, (shards, position)), node_info)
                for position in range(len(buckets[fetch.bucket].names))
            ]
        shard, placement = self._shards[fetch.bucket][fetch.position], fetch.placement
        if placement.keeping.encoding is None:
            return shard
        ranges = placement.ranges[self.tp_rank] if placement.ranges else ()
        encoded = EncodedShard(placement.keeping.encoding, placement.shape, placement.dim, ranges)
        encoding = self.feed(EncodingFeed(str(read.target), encoded), "encoding")
        return self._add(_Call(ops.decoded, (shard, encoding, fetch.dtype)), node_info)

    def add_dispatch(self, dispatched: Dispatched, dispatcher: DispatcherFeed, number: int) -> Node:
        """Add one op for some layers of experts. A rank whose shard has no experts sends nothing."""
        last, edges = dispatched.nodes[-1], dispatcher.dispatches[number].edges
        node_info = LocalInfo(module=info(last).module, region=self._regions.get(last))
        chosen, by_row, shared = self._local((dispatched.chosen, dispatched.by_row, dispatched.shared))
        if edges[0] == edges[-1]:
            zeros = _Call(ops.zeros_after, (self._shape(last), value(last).dtype, *by_row, *shared))
            return self._add(zeros, node_info)
        name = f"experts_{number}"
        self.callables[name] = dispatched.layers(self._local)
        feeds = self.feed(dispatcher), number, self.feed(CallableFeed(name))
        return self._add(_Call(ops.dispatch, (*feeds, chosen, by_row, shared)), node_info)

    def add_chunked_run(self, run: ChunkedRun) -> Node:
        """Add one op for a run, at the place of its last node."""
        node_info = LocalInfo(module=info(run.products[-1]).module, region=self._regions.get(run.last))

        def call(target: Target, args: tuple[Argument, ...]) -> Node:
            return self._add(_Call(target, args), node_info)

        def attribute(layers: GraphModule) -> Node:
            name = f"chunked_{len(self.callables)}"
            self.callables[name] = layers
            return self.feed(CallableFeed(name))

        return outline.add_run(run, outline.Rank(self._local, self._shape, call, attribute))

    def _add(self, call: _Call, node_info: LocalInfo) -> Node:
        added = self.graph.create_node("call_function", call.target, call.args, dict(call.kwargs))
        set_local_info(added, node_info)
        return added

    def _seed(self, node: Node, position: int) -> tuple[Argument, ...]:
        """Return `ops.reseed`'s arguments. Ranks draw alike for a shared tensor, and apart for shards."""
        tensors = [node] if info(node).value else node.users
        has_rows = any(BATCH in symbols(size) for tensor in tensors for size in shape(tensor))
        first_row = self.feed(SizeFeed(FIRST_ROW), FIRST_ROW) if has_rows or may_be_empty(node) else 0
        shard = self.tp_rank if isinstance(sharding_of(node), AnyShard) else 0
        is_divided = any(counts_own_positions(size) for tensor in tensors for size in shape(tensor))
        cp_rank = [self.feed(SizeFeed(CP_RANK), CP_RANK)] if is_divided else []
        return self.feed(DeviceFeed()), self.feed(SeedFeed()), position, shard, first_row, *cp_rank

    def _local_call(self, node: Node) -> _Call:
        if node.target in TAKE_A_SHAPE and node.args[1] is LOCAL_SHAPE:
            return _Call(node.target, (self._local(node.args[0]), self._shape(node)))
        args = self._local(node.args)
        if node.target is ops.take and (slice_args := _take_as_slice(*args)):
            return _Call(aten.slice.Tensor, slice_args)
        if is_opaque(node.target):
            name = f"opaque_{len(self.callables)}"
            self.callables[name] = node.target
            return _Call(operator.call, (self.feed(CallableFeed(name)), *args))
        return _Call(node.target, args, {name: self._local(arg) for name, arg in node.kwargs.items()})

    def _routing(self, projection: Node, node_info: LocalInfo) -> Node:
        """Return the routing that a layer's projections share. It is no tensor, so it stays in its region."""
        _, chosen, weight = operands(projection)
        starts = projection.args[3:] or (0,)
        sharding = sharding_of(weight)
        experts_by_rank = sharding if isinstance(sharding, Shard) and sharding.dim == 0 else None
        key = chosen, starts, shape(weight)[0], experts_by_rank, node_info.region
        if key not in self._routings:
            args = self.copies[chosen], *self._local(starts), self._shape(weight)[0]
            self._routings[key] = self._add(_Call(ops.route, args), node_info)
        return self._routings[key]

    def _attention_call(self, node: Node, node_info: LocalInfo) -> _Call:
        args = named(node)
        tensors = *self._local(operands(node)[:3]), self._mask(args["attn_mask"], node_info)
        dropout_p, is_causal, scale = self._local((args["dropout_p"], args["is_causal"], args["scale"]))
        if not is_grouped(node):
            kwargs = {name: self._local(arg) for name, arg in node.kwargs.items()}
            return _Call(node.target, (*tensors, dropout_p, is_causal), kwargs)
        query_heads, key_heads = shape(args["query"])[-3], shape(args["key"])[-3]
        groups = self._local(query_groups(node) or (query_heads // key_heads,) * key_heads)
        return _Call(ops.grouped_attention, (*tensors, groups, dropout_p, is_causal, scale))

    def _mask(self, mask: Node | None, node_info: LocalInfo) -> Node | None:
        """Return attention's mask. One that several layers share is aligned once, and not by each of them."""
        if mask is None or not _is_shared_mask(mask):
            return self._local(mask)
        if mask not in self._aligned_masks:
            if self._regions.get(mask) != node_info.region:  # The later layers keep it anyway.
                node_info = replace(node_info, region=None)
            self._aligned_masks[mask] = self._add(_Call(ops.aligned_mask, (self.copies[mask],)), node_info)
        return self._aligned_masks[mask]

    def _is_idle(self, node: Node) -> bool:
        """Return whether this rank has no work in an op, which then need not accept empty tensors."""
        if node.target in _ACCEPT_EMPTY_SHARDS or info(node).value is None:
            return False
        if self._has_nothing(sharding_of(node)):
            return True
        if not self._has_nothing(work_sharding(node)):
            return False
        rule = rule_of(node)
        return rule is None or not rule.added  # Even an empty sum may have a bias to add.

    def _has_nothing(self, sharding: Sharding | None) -> bool:
        return isinstance(sharding, Shard) and not sharding.ranges[self.tp_rank]

    def _shape(self, node: Node) -> list[Argument]:
        return self._local(list(local_shape(shape(node), sharding_of(node), self.tp_rank)))

    def _local(self, arg: Arg) -> Arg:
        """Return an argument as this rank's graph has it."""
        if isinstance(arg, Node):
            return self.copies[arg]
        if isinstance(arg, list | tuple):
            items = [self._local(item) for item in arg]
            return items if isinstance(arg, list) else tuple(items)
        if isinstance(arg, PerRank):
            return self._local(arg.values[self.tp_rank])
        if isinstance(arg, sympy.Basic):
            return fold(arg, lambda name: self.feed(SizeFeed(name), name), self._compute_size)
        if arg is GROUP:
            return self.feed(GroupFeed())
        if isinstance(arg, ContextGroup):
            return self.feed(ContextGroupFeed())
        if arg is FILLING:
            return self.feed(FillingFeed())
        if arg is TOTALS:
            return self.feed(TotalsFeed())
        if arg is DEVICE:
            return self.feed(DeviceFeed())
        return arg

    def _compute_size(self, function: Callable[..., object], *args: Argument) -> Node:
        key = (function, *((type(arg), arg) for arg in args))  # 1 and 1.0 are equal, but not alike.
        if key not in self._size_arithmetic:
            self._size_arithmetic[key] = self.graph.create_node("call_function", function, args)
        return self._size_arithmetic[key]


def _can_be_skipped(target: Target) -> bool:
    """Return whether a target computes. Collectives run on empty tensors too, so that ranks stay in step."""
    return isinstance(target, OpOverload) or getattr(ops, op_name(target), None) is target


def _is_shared_mask(mask: Node) -> bool:
    return sum(user.target is aten.scaled_dot_product_attention.default for user in mask.users) > 1


def _take_as_slice(
    x: Node, dim: int, dim_sizes: Sequence[int | Node], ranges: Sequence[Sequence[int | Node]]
) -> tuple[Argument, ...] | None:
    """Return the arguments of a plain slice that does what this `ops.take` does, if there is one."""
    outer, _, inner = dim_sizes
    if outer != 1 or not isinstance(inner, int) or len(ranges) != 1:
        return None
    start, stop = ranges[0]
    return (x, dim, start * inner, stop * inner) if isinstance(start, int) and isinstance(stop, int) else None
