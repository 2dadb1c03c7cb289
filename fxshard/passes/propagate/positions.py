"""Sequence parallelism: what would be whole on every rank of a tensor group is divided by position.

A partial sum is reduce-scattered where it would be all-reduced. Each op whose rule keeps the positions apart
then runs on the ranks' shares. Any other op, and any that has a sharded weight, reshards its operands as it
always does, which gathers them. See Korthikanti et al. 2022, "Reducing Activation Recomputation in Large
Transformer Models".
"""

import operator
from collections.abc import Iterator
from dataclasses import replace

from torch.fx import Graph, Node

from fxshard.core import collectives, ops
from fxshard.core.graph import aten, info, is_custom, may_be_empty, result_shape, shape, value
from fxshard.core.request import Chunking
from fxshard.core.reshards import FORWARD_COLLECTIVES
from fxshard.core.sharding import (
    Partial,
    Shard,
    SymbolicShard,
    sharding_of,
    through_reshape,
    work_sharding,
)
from fxshard.passes.chunked_runs import find_runs
from fxshard.passes.op_table import Label, Labels, Rule, rule_of
from fxshard.passes.propagate.builder import ShardedBuilder
from fxshard.passes.propagate.by_rule import reshard_along
from fxshard.passes.propagate.special_ops import has_handler

# A rank routes all tokens, since replicas may exchange them in step.
_TAKE_ALL_POSITIONS = (ops.expert_linear, ops.linear_by_expert)
_GATHERS_AGAIN = 4  # the position of that argument of `gather_to_tensor_group`


def shard_by_position(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node | None:
    """Add an op on the ranks' shares of the positions, or return None if it is to run in another way."""
    if not builder.divides_positions or not _takes_any_share(node):
        return None
    if has_handler(node) and any(isinstance(sharding_of(x), Shard) for x in inputs):
        return None
    if node.target is aten.reshape.default:
        return _reshape(builder, node, inputs[0])
    rule = rule_of(node)
    if rule is None:
        return None
    for label, shares in _candidates(builder, rule, inputs):
        if _keeps_apart(rule, label) and _is_worth_moving_shards(node, inputs, rule, label):
            inputs = reshard_along(builder, inputs, rule, label, shares)
            return _add(builder, node, inputs, shares.on_dim(rule.result.index(label)))
    return None


def _takes_any_share(node: Node) -> bool:
    """A share may be empty, which an op from outside ATen need not accept."""
    is_excepted = node.target is operator.getitem or node.target in _TAKE_ALL_POSITIONS
    return not (is_excepted or is_custom(node.target) or may_be_empty(node))


def _reshape(builder: ShardedBuilder, node: Node, x: Node) -> Node | None:
    shares = builder.shares_of(x) if isinstance(sharding_of(x), SymbolicShard | Partial) else None
    if shares is None:
        return None
    place = through_reshape(shape(x), shape(node), shares.dim, shares.n, shares.inner)
    if place is None:
        return None
    dim, inner = place
    return builder.copy(node, [builder.reshard(x, shares)], replace(shares, dim=dim, inner=inner))


def _candidates(
    builder: ShardedBuilder, rule: Rule, inputs: list[Node]
) -> Iterator[tuple[Label, SymbolicShard]]:
    """Yield the label of the positions of each operand that is not whole, first of those that have shares."""
    by_operand = list(zip(inputs, rule.operands))
    for kind in SymbolicShard, Partial, Shard:
        for x, labels in by_operand:
            shares = builder.shares_of(x) if isinstance(sharding_of(x), kind) else None
            if shares and (label := labels[shares.dim]) is not None:
                yield label, shares


def _keeps_apart(rule: Rule, label: Label) -> bool:
    takes_its_size = rule.size_argument is not None and rule.size_argument[1] == label
    return label in rule.result and label not in rule.special and not takes_its_size


def _is_worth_moving_shards(node: Node, inputs: list[Node], rule: Rule, label: Label) -> bool:
    """Return whether the operands that are sharded along another dim, if any, should become shares.

    That takes an all-to-all. It pays where they would be gathered, or where shares as large would be.
    """
    meets_shares = any(
        isinstance(sharding_of(x), SymbolicShard) and shape(x) == result_shape(node) for x in inputs
    )

    def is_worth_moving(x: Node, labels: Labels, shard: Shard) -> bool:
        is_activation = label in labels and info(x).stored is None
        return is_activation and labels[shard.dim] != label and (meets_shares or labels[shard.dim] is None)

    return all(
        is_worth_moving(x, labels, sharding)
        for x, labels in zip(inputs, rule.operands)
        if isinstance(sharding := sharding_of(x), Shard)
    )


def _add(builder: ShardedBuilder, node: Node, inputs: list[Node], shares: SymbolicShard) -> Node:
    """Autocast casts a tensor for each product that takes it. They share one cast, and so one gather."""
    if node.target is not aten.to.dtype or any(user.op == "output" for user in node.users):
        return builder.copy(node, inputs, shares)
    key = inputs[0], value(node).dtype
    if key not in builder.casts:
        builder.casts[key] = builder.copy(node, inputs, shares)
    return builder.casts[key]


def keep_only_shares(graph: Graph) -> None:
    """Mark the gathers whose results autograd does not keep, so that the backward pass gathers them again.

    A rank does that when it first reads such a result, be it to recompute a region, which ends at the next
    collective. All ranks must get there at the same point among their collectives. So up to there none may be
    idle, since it would read nothing. What a loss takes is kept: in chunks it saves a gradient as large.
    """
    gathers = graph.find_nodes(op="call_function", target=collectives.gather_to_tensor_group)
    losses = find_runs(graph.nodes, Chunking(loss=True, mlps=False)) if gathers else []
    taken_by_losses = {each.tensor for loss in losses for each in loss.inputs}
    for gather in gathers:
        gather.update_arg(_GATHERS_AGAIN, gather not in taken_by_losses and _all_ranks_save_alike(gather))


def gathers_again(node: Node) -> bool:
    return node.target is collectives.gather_to_tensor_group and bool(node.args[_GATHERS_AGAIN])


def _all_ranks_save_alike(gather: Node) -> bool:
    views, users, node = {gather}, set(gather.users), gather.next
    while node.op != "output" and (users or node.target not in FORWARD_COLLECTIVES):
        for sharding in sharding_of(node), work_sharding(node):
            if isinstance(sharding, Shard) and not all(sharding.ranges):
                return False
        if node in users and info(node).alias and node.all_input_nodes[0] in views:
            views.add(node)
            users.update(node.users)
        users.discard(node)
        node = node.next
    return not users  # A result is the caller's to keep.
