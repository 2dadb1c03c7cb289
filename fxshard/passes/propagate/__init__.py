"""Tensor parallelism: from the weights' shardings to the one graph that every rank of a tensor group runs.

Shardings flow forward. Where an op can't work on the shardings that it is given, a collective changes them.
So any sharding of the weights gives the right numbers, and a poor one only costs traffic.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import ResultRole, Stored, Trace, info, operands, results, shape
from fxshard.core.sharding import PARTIAL, PARTIAL_GRAD, REPLICATE, ROUTED, Shard, sharding_of
from fxshard.passes.op_table import has_own_backward
from fxshard.passes.propagate.builder import ShardedBuilder
from fxshard.passes.propagate.by_rule import shard_by_rule
from fxshard.passes.propagate.partial_sums import keep_partial
from fxshard.passes.propagate.positions import keep_only_shares, shard_by_position
from fxshard.passes.propagate.special_ops import shard_special_op
from fxshard.passes.propagate.width_changes import arrive, depart, receive_only_shards
from fxshard.passes.sections import Section, set_section


def propagate_shardings(trace: Trace, sections: Sequence[Section], sequence_parallel: bool = False) -> Trace:
    """Return the graph in which the ranks of each section's tensor group run its nodes."""
    builder = ShardedBuilder(sections[0], trace.grad, sequence_parallel)
    traced_results = results(trace.graph)
    returned: dict[int, Node] = {}
    sent: dict[Node, Node] = {}  # by the traced node
    for section, following in zip(sections, [*sections[1:], None]):
        first_position = len(builder.graph.nodes)
        builder.enter(section)
        for node, x in arrive(builder, sent).items():
            builder.copies[node] = builder.reshard(x, builder.shares_of(x) or REPLICATE)
        for node in section.nodes:
            builder.copies[node] = _shard_node(builder, node)
        for index, (node, role) in enumerate(zip(traced_results, trace.roles)):
            if node in builder.own_nodes:
                returned[index] = _as_result(builder, builder.copies[node], role)
        sent = (
            {node: depart(builder, builder.copies[node]) for node in following.received} if following else {}
        )
        if len(sections) > 1:
            for node in islice(builder.graph.nodes, first_position, None):
                set_section(node, section)
    builder.graph.output(tuple(returned[index] for index in range(len(traced_results))))
    receive_only_shards(builder.graph)
    keep_only_shares(builder.graph)
    return replace(trace, graph=builder.graph, measured={})


def _shard_node(builder: ShardedBuilder, node: Node) -> Node:
    if node.op == "call_function":
        return _shard_op(builder, node, [builder.copies[x] for x in operands(node)])
    is_placed = node.op == "get_attr" and info(node).stored is not Stored.CONSTANT
    sharding = builder.stored.get(str(node.target), REPLICATE) if is_placed else REPLICATE
    return builder.add(node.target, (), info(node), sharding)


def _as_result(builder: ShardedBuilder, x: Node, role: ResultRole) -> Node:
    stays = role is ResultRole.CACHE and _fits_the_next_call(x)
    return x if stays else builder.reshard(x, REPLICATE)


def _fits_the_next_call(cache_entry: Node) -> bool:
    """Return whether a cache entry's sharding still describes it in a call with other sizes."""
    sharding = sharding_of(cache_entry)
    if isinstance(sharding, Shard):
        return isinstance(shape(cache_entry)[sharding.dim], int)
    return sharding == PARTIAL_GRAD


def _shard_op(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node:
    """Add one op of the trace to the new graph, in which its operands are `inputs`."""
    if builder.grad and builder.tp > 1 and has_own_backward(node):
        return _with_whole_gradient(builder, node, inputs)
    shardings = [sharding_of(x) for x in inputs]
    if all(sharding == REPLICATE for sharding in shardings):
        return builder.copy(node, inputs, REPLICATE)
    if ROUTED in shardings and node.target is not ops.expert_linear:
        inputs = [x if sharding_of(x) == ROUTED else builder.reshard(x, PARTIAL_GRAD) for x in inputs]
        return builder.copy(node, inputs, ROUTED)
    if PARTIAL in shardings and (still_partial := keep_partial(builder, node, inputs)):
        return still_partial
    if on_shares := shard_by_position(builder, node, inputs):
        return on_shares
    if PARTIAL in shardings:
        inputs = [builder.reshard(x, REPLICATE) if sharding_of(x) == PARTIAL else x for x in inputs]
    if node.target is operator.getitem:
        return builder.copy(node, inputs, sharding_of(inputs[0]))
    return shard_special_op(builder, node, inputs) or shard_by_rule(builder, node, inputs)


def _with_whole_gradient(builder: ShardedBuilder, node: Node, inputs: list[Node]) -> Node:
    """Run an op unsharded, and sum the ranks' gradients before its backward pass, which may clip or round."""
    result = builder.copy(node, [builder.reshard(x, REPLICATE) for x in inputs], REPLICATE)
    if info(result).value is None or not builder.may_require_grad(result):
        return result
    return builder.reshard(builder.reshard(result, PARTIAL), REPLICATE)
