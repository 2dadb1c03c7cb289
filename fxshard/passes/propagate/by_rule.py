"""Shards an op by its rule: one label is chosen, and every operand is resharded to match it."""

from typing import NamedTuple

import torch
from torch.fx import Node

from fxshard.core.graph import Stored, aten, info, is_random, shape, value
from fxshard.core.ranges import count
from fxshard.core.sharding import (
    PARTIAL,
    PARTIAL_GRAD,
    REPLICATE,
    AnyShard,
    PerRank,
    Shard,
    Sharding,
    covers,
    element_ranges,
    set_work_sharding,
    sharding_of,
)
from fxshard.passes.experts import stored_weight
from fxshard.passes.op_table import Label, Rule, rule_of
from fxshard.passes.propagate.builder import ShardedBuilder


class _Candidate(NamedTuple):
    """A label that an operand is already sharded along."""

    label: Label
    shard: Shard
    operand: Node


def shard_by_rule(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node:
    """Add an op on shards if its rule allows that, and else on whole tensors."""
    rule = rule_of(node)
    chosen = _choose_label(rule, inputs) if rule else None
    if rule is None or chosen is None or chosen.label in rule.special:
        return _unsharded(builder, node, inputs)
    label, shard, _ = chosen
    if label in rule.summed:
        if value(node).dtype == torch.bool:  # Flags do not add up.
            return _unsharded(builder, node, inputs)
        return _partial_sum(builder, node, inputs, rule, label, shard.disjoint())
    if is_random(node.target, node.args, node.kwargs):
        shard = shard.disjoint()  # Two ranks would draw different numbers for one element.
    dim = rule.result.index(label)
    changed_args = {}
    if rule.size_argument and rule.size_argument[1] == label:
        local_sizes = tuple(map(count, element_ranges(shard, shape(node)[dim])))
        changed_args[rule.size_argument[0]] = PerRank(local_sizes)
    inputs = reshard_along(builder, inputs, rule, label, shard)
    return builder.copy(node, inputs, shard.on_dim(dim), changed_args)


def reshard_along(
    builder: ShardedBuilder, inputs: list[Node], rule: Rule, label: Label, shard: AnyShard
) -> list[Node]:
    """Return the operands as an op needs them to work on this shard of a label."""
    resharded = []
    for position, (x, labels) in enumerate(zip(inputs, rule.operands)):
        want: Sharding = PARTIAL_GRAD
        if label in labels:
            want = shard.on_dim(labels.index(label))
        elif label in rule.summed and position in rule.added:
            want = PARTIAL
        resharded.append(builder.reshard(x, want))
    return resharded


def _choose_label(rule: Rule, inputs: list[Node]) -> _Candidate | None:
    """Choose the label to work along. A weight matrix stays as it is sharded, or else the first operand."""
    candidates = [
        _Candidate(label, sharding, x)
        for x, labels in zip(inputs, rule.operands)
        if isinstance(sharding := sharding_of(x), Shard) and (label := labels[sharding.dim]) is not None
    ]
    if not candidates:
        return None
    matrices = (c for c in candidates if len(shape(c.operand)) > 1 and stored_weight(c.operand))
    chosen = next(matrices, candidates[0])
    # Of two shardings along the label, the narrower one can be sliced from the other without traffic.
    for other in candidates:
        if (
            other.label == chosen.label
            and other.shard is not chosen.shard
            and covers(chosen.shard, other.shard)
        ):
            chosen = other
    return chosen


def _partial_sum(
    builder: ShardedBuilder, node: Node, inputs: list[Node], rule: Rule, label: Label, shard: Shard
) -> Node:
    """Add an op of which each rank sums its shard of a label."""
    result = builder.copy(node, reshard_along(builder, inputs, rule, label, shard), PARTIAL)
    set_work_sharding(result, shard)
    if not rule.averages:
        return result
    fractions = PerRank(tuple(count(ranges) / shard.n for ranges in shard.ranges))
    return builder.add(aten.mul.Tensor, (result, fractions), info(node), PARTIAL)


def _unsharded(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node:
    """Add an op on whole tensors. It keeps PartialGrad if that costs no all-reduce of an activation."""
    others = [info(x) for x in inputs if sharding_of(x) != PARTIAL_GRAD]
    are_cheap = all(node_info.parameter_free or node_info.stored is Stored.WEIGHT for node_info in others)
    sharding: Sharding = PARTIAL_GRAD if are_cheap and len(others) < len(inputs) else REPLICATE
    return builder.copy(node, [builder.reshard(x, sharding) for x in inputs], sharding)
