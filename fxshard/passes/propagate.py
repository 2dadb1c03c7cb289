"""Tensor parallelism: from the weights' layouts to one graph that every rank of a group runs.

Layouts flow forward. Where an op can't work on the layout that it is given, a collective changes it,
so any layout of the weights gives the right numbers; a poor one only costs traffic.
"""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import (
    Info,
    ResultRole,
    Stored,
    Trace,
    Value,
    aten,
    info,
    is_custom,
    is_opaque,
    is_random,
    named,
    op_name,
    operands,
    shape,
    value,
)
from fxshard.core.graph import substitute as substituted
from fxshard.core.ranges import common, count, merged, moved, overlap, owned, positions
from fxshard.core.sharding import (
    LOCAL_SHAPE,
    PARTIAL,
    PARTIAL_GRAD,
    REPLICATE,
    ROUTED,
    PerRank,
    RankRanges,
    Shard,
    Sharding,
    covers,
    elements,
    make_shard,
    sharding_of,
    through_reshape,
)
from fxshard.passes.experts import next_expert_layer, stored_weight
from fxshard.passes.reshard import Builder
from fxshard.passes.rules import Rule, is_grouped, rule_of

_ADDS = (aten.add.Tensor, aten.sub.Tensor)
_LINEAR = {"reshape", "permute", "select", "slice", "neg", "clone", "contiguous", "sum", "mean", "dropout"}


class _Lowering(Builder):
    def __init__(self, ranks: int, grad: bool, stored: Mapping[str, Sharding]) -> None:
        super().__init__(ranks, grad)
        self.stored = stored
        self.new: dict[Node, Node] = {}

    def emit(self, node: Node, xs: Sequence[Node], where: Sharding, work: Shard | None = None) -> Node:
        """`node` on new operands. `work` is how its arithmetic is shared, if not as its result is."""
        feed = iter(xs)
        args = substituted(node.args, lambda _: next(feed))
        if isinstance(where, Shard) and node.target in (aten.reshape.default, aten.expand.default):
            args = (args[0], LOCAL_SHAPE)
        made = self.add(node.target, args, info(node), where, **node.kwargs)
        made.meta["work"] = work
        return made


def propagate_shardings(trace: Trace, stored: Mapping[str, Sharding], ranks: int) -> Trace:
    """`stored` has the layouts of the weights and cache entries. Results but cache entries end whole."""
    low = _Lowering(ranks, trace.grad, stored)
    for node in trace.graph.nodes:
        if node.op == "output":
            ends = [(low.new[x], role) for x, role in zip(node.args[0], trace.roles)]
            low.graph.output(
                tuple(
                    x if role is ResultRole.CACHE and _can_stay(x) else low.convert(x, REPLICATE)
                    for x, role in ends
                )
            )
        elif node.op == "call_function":
            low.new[node] = _lower(low, node, [low.new[x] for x in operands(node)])
        else:
            where = (
                stored.get(node.target, REPLICATE)
                if info(node).stored in (Stored.WEIGHT, Stored.CACHE)
                else REPLICATE
            )
            low.new[node] = low.add(node.target, (), info(node), where)
    return replace(trace, graph=low.graph, measured={})


def _can_stay(state: Node) -> bool:
    """Whether a layout still describes a cache entry in the next call, which has other sizes."""
    where = sharding_of(state)
    return isinstance(shape(state)[where.dim], int) if isinstance(where, Shard) else where is PARTIAL_GRAD


def _lower(low: _Lowering, node: Node, xs: list[Node]) -> Node:
    if low.grad and low.ranks > 1 and _has_own_backward(node):
        return _with_whole_gradient(low, node, xs)
    have = [sharding_of(x) for x in xs]
    if all(each is REPLICATE for each in have):
        return low.emit(node, xs, REPLICATE)
    if ROUTED in have and node.target is not ops.expert_linear:
        return low.emit(
            node, [x if sharding_of(x) is ROUTED else low.convert(x, PARTIAL_GRAD) for x in xs], ROUTED
        )
    if PARTIAL in have:
        if made := _keep_partial(low, node, xs):
            return made
        xs = [low.convert(x, REPLICATE) if sharding_of(x) is PARTIAL else x for x in xs]
    if info(xs[0]).value is None:  # one of several results
        return low.emit(node, xs, sharding_of(xs[0]))
    special = _SPECIAL.get(node.target)
    return (special and special(low, node, xs)) or _by_rule(low, node, xs)


def _has_own_backward(node: Node) -> bool:
    """An opaque module, an op from outside torch, or a result of one."""
    target: Any = operands(node)[0].target if node.target is operator.getitem else node.target
    return is_opaque(target) or is_custom(target)


def _with_whole_gradient(low: _Lowering, node: Node, xs: list[Node]) -> Node:
    """Such a backward pass may clip or round, so the ranks' shares of the gradient are summed before it."""
    made = low.emit(node, [low.convert(x, REPLICATE) for x in xs], REPLICATE)
    if info(made).value is None or not low.follows(made):
        return made
    return low.convert(low.convert(made, PARTIAL), REPLICATE)


def _keep_partial(low: _Lowering, node: Node, xs: list[Node]) -> Node | None:
    """Linear ops work on partial sums, so that sums which meet share one all-reduce."""
    have = [sharding_of(x) for x in xs]
    if any(len(old.users) > 1 for old, each in zip(operands(node), have) if each is PARTIAL):
        return None
    if any(isinstance(each, Shard) for each in have):
        return None
    name, first = op_name(node.target), xs[have.index(PARTIAL)]
    if name in _LINEAR and have == [PARTIAL] and value(node).dtype == value(first).dtype:
        if name == "dropout":  # the mask follows the memory layout
            xs = [low.add(aten.contiguous.default, (first,), replace(info(first), alias=True), PARTIAL)]
        return low.emit(node, xs, PARTIAL)
    made, source = info(node).value, info(first).value
    if made is None or source is None or made.shape != source.shape or not made.dtype.is_floating_point:
        return None
    if name == "to" and made.dtype.itemsize <= source.dtype.itemsize:
        return low.emit(node, xs, PARTIAL)
    scales = node.target in (aten.mul.Tensor, aten.mul.Scalar) or (
        node.target in (aten.div.Tensor, aten.div.Scalar)
        and node.args[0] is operands(node)[0]
        and first is xs[0]
    )
    if scales and have.count(PARTIAL) == 1:
        return low.emit(node, [x if x is first else low.convert(x, PARTIAL_GRAD) for x in xs], PARTIAL)
    if node.target in _ADDS and len(xs) == 2 and (have == [PARTIAL] * 2 or _meets_partial(low, node)):
        return low.emit(node, [low.convert(x, PARTIAL) for x in xs], PARTIAL)
    return None


def _meets_partial(low: _Lowering, node: Node) -> bool:
    user, *others = node.users
    if others or user.target not in _ADDS:
        return False
    return any(x in low.new and sharding_of(low.new[x]) is PARTIAL for x in operands(user))


def _choose(rule: Rule, xs: list[Node]) -> tuple[Hashable, Shard] | None:
    """The label to work along and its cut. A matrix of weights stays where it is."""
    offers = [
        (labels[where.dim], where, x)
        for x, labels in zip(xs, rule.operands)
        if isinstance(where := sharding_of(x), Shard) and labels[where.dim] is not None
    ]
    if not offers:
        return None
    label, chosen, _ = next(
        (offer for offer in offers if len(shape(offer[2])) > 1 and stored_weight(offer[2])), offers[0]
    )
    for other, where, _ in offers:
        if other == label and where is not chosen and covers(chosen, where):
            chosen = where
    return label, chosen


def _operands_along(low: _Lowering, rule: Rule, xs: list[Node], label: Hashable, along: Shard) -> list[Node]:
    def wanted(i: int, labels: tuple[Any, ...]) -> Sharding:
        if label in labels:
            return _on(along, labels.index(label))
        return PARTIAL if i in rule.added and label in rule.summed else PARTIAL_GRAD

    return [low.convert(x, wanted(i, labels)) for i, (x, labels) in enumerate(zip(xs, rule.operands))]


def _on(split: Shard, dim: int) -> Shard:
    return split if split.dim == dim else Shard(dim, split.n, split.inner, split.ranges)


def _disjoint(split: Shard) -> Shard:
    return Shard(split.dim, split.n, split.inner, owned(split.ranges))


def _uncut(low: _Lowering, node: Node, xs: list[Node]) -> Node:
    """Copies stay copies where that costs no all-reduce of an activation's gradient."""
    stays = all(
        sharding_of(x) is PARTIAL_GRAD or info(x).parameter_free or info(x).stored is Stored.WEIGHT
        for x in xs
    )
    where = PARTIAL_GRAD if stays and any(sharding_of(x) is PARTIAL_GRAD for x in xs) else REPLICATE
    return low.emit(node, [low.convert(x, where) for x in xs], where)


def _by_rule(low: _Lowering, node: Node, xs: list[Node]) -> Node:
    rule = rule_of(node)
    chosen = rule and _choose(rule, xs)
    if not rule or not chosen or chosen[0] in ("row", "expert"):
        return _uncut(low, node, xs)
    label, along = chosen
    if label in rule.summed and value(node).dtype == torch.bool:  # flags do not add up
        return _uncut(low, node, xs)
    if label in rule.summed or is_random(node.target, node.args, node.kwargs):
        along = _disjoint(along)  # an element is summed, or drawn for, once
    xs = _operands_along(low, rule, xs, label, along)
    if label in rule.summed:
        return (
            _mean(low, node, xs[0], along)
            if op_name(node.target) == "mean"
            else low.emit(node, xs, PARTIAL, along)
        )
    made = low.emit(node, xs, _on(along, rule.result.index(label)))
    if op_name(node.target).startswith("conv") and named(node)["groups"] > 1:
        groups: Any = PerRank(tuple(map(count, elements(along, shape(node)[1]))))
        made.update_arg(6, groups)
    return made


def _mean(low: _Lowering, node: Node, x: Node, along: Shard) -> Node:
    """A rank's mean, weighted by its share of the elements."""
    shares = PerRank(tuple(count(ranges) / along.n for ranges in along.ranges))
    return low.add(aten.mul.Tensor, (low.emit(node, [x], PARTIAL, along), shares), info(node), PARTIAL)


def _reshape(low: _Lowering, node: Node, xs: list[Node]) -> Node | None:
    where = sharding_of(xs[0])
    if not isinstance(where, Shard):
        return None
    landed = through_reshape(shape(xs[0]), shape(node), where.dim, where.n, where.inner)
    return landed and low.emit(node, xs, Shard(landed[0], where.n, landed[1], where.ranges))


def _held(low: _Lowering, x: Node, dim: int) -> RankRanges | None:
    """Each rank's elements of a dimension, unless another one is cut or its size varies."""
    where, size = sharding_of(x), shape(x)[dim]
    if not isinstance(size, int):
        return None
    if isinstance(where, Shard):
        return elements(where, size) if where.dim == dim else None
    return (((0, size),),) * low.ranks


def _is_cut(x: Node, dim: int) -> bool:
    return isinstance(where := sharding_of(x), Shard) and where.dim == dim


def _slice(low: _Lowering, node: Node, xs: list[Node]) -> Node | None:
    _, dim, start, stop, step = node.args  # type: ignore[misc]
    assert isinstance(dim, int)
    held = _held(low, xs[0], dim) if _is_cut(xs[0], dim) else None
    if not held or not (isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)):
        return None
    inside = [common(ranges, ((start, stop),)) for ranges in held]
    if start == stop or (step > 1 and any(len(ranges) > 1 for ranges in inside)):
        return None
    kept = tuple(merged((-((start - a) // step), -((start - b) // step)) for a, b in r) for r in inside)
    spans = []
    for ranges, own, mine in zip(held, inside, kept):
        a, b = positions(own, ranges)[0] if mine else (0, 0)
        spans.append((a + (start - own[0][0]) % step if mine else 0, b))
    starts, stops = map(PerRank, zip(*spans))
    where = make_shard(dim, shape(node)[dim], 1, kept)
    return low.add(node.target, (xs[0], dim, starts, stops, step), info(node), where)


def _select(low: _Lowering, node: Node, xs: list[Node]) -> Node | None:
    _, dim, index = node.args
    assert isinstance(dim, int)
    held = _held(low, xs[0], dim) if _is_cut(xs[0], dim) else None
    if not held or not isinstance(index, int):
        return None
    index %= shape(xs[0])[dim]
    places = [positions(((index, index + 1),), ranges) for ranges in held]
    if not all(places):
        return None
    return low.add(
        node.target, (xs[0], dim, PerRank(tuple(p[0][0] for p in places))), info(node), PARTIAL_GRAD
    )


def _cat(low: _Lowering, node: Node, xs: list[Node]) -> Node | None:
    dim: Any = node.args[1]
    parts = [_held(low, x, dim) for x in xs] if any(_is_cut(x, dim) for x in xs) else [None]
    if not all(parts):
        return None
    offsets = [0, *accumulate(shape(x)[dim] for x in xs)]
    held = tuple(
        merged(span for part, offset in zip(parts, offsets) for span in moved(part[rank], shift=offset))  # type: ignore[index]
        for rank in range(low.ranks)
    )
    xs = [x if _is_cut(x, dim) else low.convert(x, PARTIAL_GRAD) for x in xs]
    return low.emit(node, xs, make_shard(dim, offsets[-1], 1, held))


def _one_range_each(low: _Lowering, x: Node, dim: int) -> tuple[Node, PerRank] | None:
    """`x` without overlaps, and where each rank's single range of `dim` starts."""
    held = _held(low, x, dim) if _is_cut(x, dim) else None
    if not held or any(len(ranges) > 1 for ranges in owned(held)):
        return None
    starts = PerRank(tuple(ranges[0][0] if ranges else 0 for ranges in owned(held)))
    return (low.convert(x, _disjoint(sharding_of(x))) if overlap(held) else x), starts  # type: ignore[arg-type]


def _summing(low: _Lowering, target: Any, args: tuple[Any, ...], node: Node, table: Node) -> Node:
    made = low.add(target, args, info(node), PARTIAL)
    made.meta["work"] = sharding_of(table)
    return made


def _embedding(low: _Lowering, node: Node, xs: list[Node]) -> Node | None:
    found = rule_of(node) and _one_range_each(low, xs[0], 0)
    if not found:
        return None
    args = found[0], low.convert(xs[1], REPLICATE), named(node)["padding_idx"], found[1], shape(xs[0])[0]
    return _summing(low, ops.embedding_range, args, node, found[0])


def _cross_entropy(low: _Lowering, node: Node, xs: list[Node]) -> Node | None:
    """The ranks exchange three numbers for each label instead of their logits."""
    a = named(node)
    plain = len(xs) == 2 and len(shape(xs[0])) == 2 and len(shape(xs[1])) == 1 and not a["label_smoothing"]
    found = _one_range_each(low, xs[0], 1) if plain else None
    if not found:
        return None
    (rows, classes), target = shape(xs[0]), low.convert(xs[1], REPLICATE)
    dtype = info(node).value.dtype  # type: ignore[union-attr]
    about = Info(Value((low.ranks, 3, rows), torch.promote_types(dtype, torch.float32)), info(node).module)
    each = Shard(0, low.ranks, 1, tuple(((rank, rank + 1),) for rank in range(low.ranks)))
    local = low.add(
        ops.class_statistics, (found[0], target, found[1], classes, a["ignore_index"]), about, each
    )
    args = low.convert(local, REPLICATE), target, a["reduction"], a["ignore_index"], dtype
    return low.add(ops.cross_entropy_of, args, info(node), REPLICATE)


def _attention(low: _Lowering, node: Node, xs: list[Node]) -> Node | None:
    """With grouped queries a rank takes the key heads that its query heads read."""
    dim = len(shape(xs[0])) - 3
    held = _held(low, xs[0], dim) if is_grouped(node) and _is_cut(xs[0], dim) else None
    if not held:
        return None
    heads, key_heads = shape(xs[0])[dim], shape(xs[1])[dim]
    size, held = heads // key_heads, owned(held)
    along = _disjoint(sharding_of(xs[0]))  # type: ignore[arg-type]
    needed = tuple(merged((a // size, -(-b // size)) for a, b in ranges) for ranges in held)
    keys = PARTIAL_GRAD if key_heads == 1 else make_shard(dim, key_heads, 1, needed)
    rule = rule_of(node)
    assert rule is not None
    query, *mask = _operands_along(
        low, Rule((rule.operands[0], *rule.operands[3:]), rule.result), [xs[0], *xs[3:]], dim, along
    )
    made = low.emit(node, [query, low.convert(xs[1], keys), low.convert(xs[2], keys), *mask], along)
    made.meta["groups"] = tuple(
        tuple(count(common(ranges, ((k * size, k * size + size),))) for a, b in mine for k in range(a, b))
        for ranges, mine in zip(held, needed)
    )
    return made


def _expert_ranges(low: _Lowering, layer: Node | None) -> RankRanges | None:
    """Which experts each rank has, if that is how the layer's weight is cut."""
    found = layer and stored_weight(operands(layer)[2])
    if not found:
        return None
    where = low.stored.get(str(found[0].target))
    if not isinstance(where, Shard) or where.dim != found[1][0]:
        return None
    held = elements(where, shape(found[0])[where.dim])
    return held if not overlap(held) and all(len(ranges) < 2 for ranges in held) else None


def _expert_layer(low: _Lowering, node: Node, xs: list[Node]) -> Node | None:
    held = _expert_ranges(low, node)
    if held is None:
        return None
    x = xs[0] if sharding_of(xs[0]) is ROUTED else low.convert(xs[0], PARTIAL_GRAD)
    starts = PerRank(tuple(ranges[0][0] if ranges else 0 for ranges in held))
    made = _summing(low, node.target, (x, low.convert(xs[1], REPLICATE), xs[2], starts), node, xs[2])
    if _expert_ranges(low, next_expert_layer(node)) == held:
        made.meta["layout"] = ROUTED
    return made


_SPECIAL: dict[Any, Callable[[_Lowering, Node, list[Node]], Node | None]] = {
    aten.reshape.default: _reshape,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.cat.default: _cat,
    aten.embedding.default: _embedding,
    aten.cross_entropy_loss.default: _cross_entropy,
    aten.scaled_dot_product_attention.default: _attention,
    ops.expert_linear: _expert_layer,
}
