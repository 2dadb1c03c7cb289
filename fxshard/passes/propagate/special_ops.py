"""Ops that can run on shards in ways that a rule can't describe, because each rank needs other arguments.

Each handler takes the traced node and its operands in the new graph. It returns None to leave it to the rule.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.fx import Node
from torch.fx.node import Target

from fxshard.core import ops
from fxshard.core.graph import Info, Value, aten, info, named, operands, shape, value
from fxshard.core.ranges import Ranges, common, count, merged, moved, overlap, owned, positions
from fxshard.core.sharding import (
    PARTIAL,
    PARTIAL_GRAD,
    REPLICATE,
    ROUTED,
    PerRank,
    RankRanges,
    Shard,
    Sharding,
    element_ranges,
    make_shard,
    set_query_groups,
    set_work_sharding,
    sharding_of,
    through_reshape,
)
from fxshard.passes.experts import next_expert_layer, stored_weight
from fxshard.passes.op_table import is_grouped, rule_of
from fxshard.passes.propagate.builder import ShardedBuilder
from fxshard.passes.propagate.by_rule import reshard_along

_STATISTICS_PER_LABEL = 3  # See `ops.class_statistics`.


def shard_special_op(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node | None:
    """Add an op through its handler, if it has one that applies to these operands."""
    handler = _HANDLERS.get(node.target)
    return handler(builder, node, inputs) if handler else None


def has_handler(node: Node) -> bool:
    return node.target in _HANDLERS


def _sharded_ranges(x: Node, dim: int) -> RankRanges | None:
    """Return each rank's elements of a dim, if `x` is sharded along it and its size is a number."""
    sharding, size = sharding_of(x), shape(x)[dim]
    if isinstance(sharding, Shard) and sharding.dim == dim and isinstance(size, int):
        return element_ranges(sharding, size)
    return None


def _disjoint_sharding(x: Node) -> Shard:
    sharding = sharding_of(x)
    assert isinstance(sharding, Shard)
    return sharding.disjoint()


def _starts(shards: RankRanges) -> PerRank:
    return PerRank(tuple(ranges[0][0] if ranges else 0 for ranges in shards))


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


# Ops that rearrange the sharded dim.


def _reshape(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node | None:
    shard = sharding_of(inputs[0])
    if not isinstance(shard, Shard):
        return None
    place = through_reshape(shape(inputs[0]), shape(node), shard.dim, shard.n, shard.inner)
    if place is None:
        return None
    dim, inner = place
    return builder.copy(node, inputs, Shard(dim, shard.n, inner, shard.ranges, shard.axis))


def _slice(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node | None:
    """Each rank slices what it has of the slice."""
    _, dim, start, stop, step = named(node).values()
    shards = _sharded_ranges(inputs[0], dim)
    if not shards or not all(isinstance(bound, int) for bound in (start, stop, step)) or start == stop:
        return None
    local_starts, local_stops, result_shards = [], [], []
    for ranges in shards:
        inside = common(ranges, ((start, stop),))
        if step > 1 and len(inside) > 1:
            return None
        result_ranges = merged((_ceil_div(a - start, step), _ceil_div(b - start, step)) for a, b in inside)
        local_start = local_stop = 0
        if result_ranges:
            local_start, local_stop = positions(inside, ranges)[0]
            local_start += (start - inside[0][0]) % step  # to the first element that the step lands on
        local_starts.append(local_start)
        local_stops.append(local_stop)
        result_shards.append(result_ranges)
    args = inputs[0], dim, PerRank(tuple(local_starts)), PerRank(tuple(local_stops)), step
    return builder.add(
        node.target, args, info(node), make_shard(dim, shape(node)[dim], 1, tuple(result_shards))
    )


def _select(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node | None:
    """An element that every rank has needs no gather."""
    _, dim, index = named(node).values()
    shards = _sharded_ranges(inputs[0], dim)
    if not shards or not isinstance(index, int):
        return None
    index %= shape(inputs[0])[dim]
    local_ranges = tuple(positions(((index, index + 1),), ranges) for ranges in shards)
    if not all(local_ranges):
        return None
    return builder.add(node.target, (inputs[0], dim, _starts(local_ranges)), info(node), PARTIAL_GRAD)


def _cat(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node | None:
    """Each rank joins its shards, and the whole of the operands that are not sharded."""
    dim = named(node)["dim"]
    shards = [sharding for x in inputs if isinstance(sharding := sharding_of(x), Shard)]
    if not shards or any(shard.dim != dim for shard in shards):
        return None
    if not all(isinstance(shape(x)[dim], int) for x in inputs):
        return None
    spans: list[list[tuple[int, int]]] = [[] for _ in range(builder.tp)]
    offset = 0
    for x in inputs:
        whole: Ranges = ((0, shape(x)[dim]),)
        for rank_spans, ranges in zip(spans, _sharded_ranges(x, dim) or [whole] * builder.tp):
            rank_spans.extend(moved(ranges, shift=offset))
        offset += shape(x)[dim]
    inputs = [x if isinstance(sharding_of(x), Shard) else builder.reshard(x, PARTIAL_GRAD) for x in inputs]
    return builder.copy(node, inputs, make_shard(dim, offset, 1, tuple(map(merged, spans))))


# A sharded vocabulary, as in Megatron-LM (Shoeybi et al. 2019).


def _as_one_range_each(builder: ShardedBuilder, x: Node, dim: int) -> tuple[Node, PerRank] | None:
    """Return `x` without overlaps and where each rank's range starts, if no rank has several of `dim`."""
    shards = _sharded_ranges(x, dim)
    if not shards or any(len(ranges) > 1 for ranges in owned(shards)):
        return None
    if overlap(shards):
        x = builder.reshard(x, _disjoint_sharding(x))
    return x, _starts(owned(shards))


def _embedding(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node | None:
    """Each rank looks up the ids in its rows of the table, and gives zeros for the others."""
    sharded_rows = _as_one_range_each(builder, inputs[0], 0) if rule_of(node) else None
    if sharded_rows is None:
        return None
    (table, starts), ids = sharded_rows, builder.reshard(inputs[1], REPLICATE)
    args = table, ids, named(node)["padding_idx"], starts, shape(table)[0]
    result = builder.add(ops.embedding_range, args, info(node), PARTIAL)
    set_work_sharding(result, sharding_of(table))
    return result


def _cross_entropy(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node | None:
    """The ranks exchange three numbers for each label instead of their logits."""
    args = named(node)
    if [len(shape(x)) for x in inputs] != [2, 1] or args["label_smoothing"]:
        return None
    sharded_classes = _as_one_range_each(builder, inputs[0], 1)
    if sharded_classes is None:
        return None
    (logits, starts), target = sharded_classes, builder.reshard(inputs[1], REPLICATE)
    (rows, classes), dtype = shape(logits), value(node).dtype
    all_statistics = Value(
        (builder.tp, _STATISTICS_PER_LABEL, rows), torch.promote_types(dtype, torch.float32)
    )
    statistics = builder.add(
        ops.class_statistics,
        (logits, target, starts, classes, args["ignore_index"]),
        Info(all_statistics, info(node).module),
        Shard(0, builder.tp, 1, tuple(((tp_rank, tp_rank + 1),) for tp_rank in range(builder.tp))),
    )
    loss_args = builder.reshard(statistics, REPLICATE), target, args["reduction"], args["ignore_index"], dtype
    return builder.add(ops.cross_entropy_of, loss_args, info(node), REPLICATE)


# Grouped-query attention.


def _attention(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node | None:
    """Each rank takes the key heads that its query heads read, so several ranks may have the same one."""
    query, key, values, *mask = inputs
    dim, rule = len(shape(query)) - 3, rule_of(node)
    query_heads = _sharded_ranges(query, dim) if is_grouped(node) else None
    if not query_heads or rule is None:
        return None
    query_heads, key_head_count = owned(query_heads), shape(key)[dim]
    group = shape(query)[dim] // key_head_count
    key_heads = tuple(merged((a // group, _ceil_div(b, group)) for a, b in ranges) for ranges in query_heads)
    query_sharding = _disjoint_sharding(query)
    key_sharding: Sharding = (
        PARTIAL_GRAD if key_head_count == 1 else make_shard(dim, key_head_count, 1, key_heads)
    )

    query_and_mask = replace(rule, operands=(rule.operands[0], *rule.operands[3:]))
    query, *mask = reshard_along(builder, [query, *mask], query_and_mask, dim, query_sharding)
    key, values = builder.reshard(key, key_sharding), builder.reshard(values, key_sharding)
    result = builder.copy(node, [query, key, values, *mask], query_sharding)

    def served_by_each_key_head(queries: Ranges, keys: Ranges) -> tuple[int, ...]:
        heads = (head for start, stop in keys for head in range(start, stop))
        return tuple(count(common(queries, ((head * group, (head + 1) * group),))) for head in heads)

    set_query_groups(result, PerRank(tuple(map(served_by_each_key_head, query_heads, key_heads))))
    return result


# Experts.


def _expert_ranges(builder: ShardedBuilder, layer: Node | None) -> RankRanges | None:
    """Return each rank's experts, if a traced layer's weight is sharded into one run of them for each."""
    weight = stored_weight(operands(layer)[2]) if layer else None
    if weight is None or not builder.own_nodes.issuperset((layer, weight.read)):  # Other widths have others.
        return None
    sharding = builder.stored.get(str(weight.read.target))
    if not isinstance(sharding, Shard) or sharding.dim != weight.dims[0]:
        return None
    shards = element_ranges(sharding, shape(weight.read)[sharding.dim])
    return None if overlap(shards) or any(len(ranges) > 1 for ranges in shards) else shards


def _expert_linear(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node | None:
    """Each rank computes the rows of its experts. They stay there if the next layer has the same experts."""
    experts = _expert_ranges(builder, node)
    if experts is None:
        return None
    rows, chosen_experts, weight = inputs
    if sharding_of(rows) != ROUTED:
        rows = builder.reshard(rows, PARTIAL_GRAD)
    args = rows, builder.reshard(chosen_experts, REPLICATE), weight, _starts(experts)
    stays_routed = _expert_ranges(builder, next_expert_layer(node)) == experts
    result = builder.add(node.target, args, info(node), ROUTED if stays_routed else PARTIAL)
    set_work_sharding(result, sharding_of(weight))
    return result


_HANDLERS: dict[Target, Callable[[ShardedBuilder, Node, list[Node]], Node | None]] = {
    aten.reshape.default: _reshape,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.cat.default: _cat,
    aten.embedding.default: _embedding,
    aten.cross_entropy_loss.default: _cross_entropy,
    aten.scaled_dot_product_attention.default: _attention,
    ops.expert_linear: _expert_linear,
}
