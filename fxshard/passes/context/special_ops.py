"""Ops that work on a rank's own positions in ways that no rule describes.

Each handler returns whether it has added the node. If not, the op's rule is tried.
"""

import operator
from collections.abc import Callable
from dataclasses import replace

from torch.fx import Node
from torch.fx.node import Target

from fxshard.core import ops
from fxshard.core.graph import (
    HeadExchange,
    Value,
    aten,
    info,
    named,
    op_name,
    operands,
    set_info,
    shape,
    value,
)
from fxshard.passes.context.builder import ContextBuilder, Divided, reshaped
from fxshard.passes.context.by_rule import total_of
from fxshard.passes.microbatch import losses
from fxshard.passes.op_table import is_grouped


def special_op(builder: ContextBuilder, node: Node) -> bool:
    """Add an op through its handler, if it has one and an operand is divided."""
    handler = _loss if op_name(node.target) in losses.LOSSES else _HANDLERS.get(node.target)
    has_divided = any(x in builder.divided for x in operands(node))
    return handler is not None and has_divided and handler(builder, node)


def _as_it_is(builder: ContextBuilder, node: Node) -> bool:
    """Add an op whose result is divided as its one operand is."""
    (source,) = operands(node)
    part = builder.divided[source]
    builder.record(node, builder.copy(node, [builder.copies[source]], part), part)
    return True


def _cat(builder: ContextBuilder, node: Node) -> bool:
    """A cache that starts empty leaves a join of one tensor."""
    return len(operands(node)) == 1 and _as_it_is(builder, node)


def _take(builder: ContextBuilder, node: Node) -> bool:
    """A microbatch takes its rows."""
    return builder.divided[operands(node)[0]].dim != node.args[1] and _as_it_is(builder, node)


def _reshape(builder: ContextBuilder, node: Node) -> bool:
    (source,) = operands(node)
    if part := reshaped(builder.divided[source], shape(source), shape(node)):
        builder.record(node, builder.copy(node, [builder.copies[source]], part), part)
    return part is not None


def _cuts_positions(builder: ContextBuilder, node: Node) -> bool:
    """Return whether an op's `dim` is that of its operand's positions, and has nothing else."""
    (source,) = operands(node)
    dim, length, _ = builder.divided[source]
    return named(node)["dim"] % len(shape(source)) == dim and shape(source)[dim] == length


def _slice(builder: ContextBuilder, node: Node) -> bool:
    """A long slice, as of logits that are shifted against their labels, is divided anew."""
    source, _, start, _, step = named(node).values()
    if step != 1 or not _cuts_positions(builder, node):
        return False
    dim, length, _ = builder.divided[source]
    start, count = start or 0, shape(node)[dim]
    if not builder.is_length(count):
        builder.record(node, builder.gathered(source, start, count))
        return True
    part = Divided(dim, count)
    settings, own = (dim, length, start, count), builder.own_value(value(node), part)
    have, want = builder.sharding(builder.divided[source]), builder.sharding(part)
    builder.record(node, builder.reshard(builder.copies[source], have, want, settings, own), part)
    return True


def _select(builder: ContextBuilder, node: Node) -> bool:
    """Only the one position is sent, as where a classifier pools its first token."""
    source, dim, index = named(node).values()
    if not _cuts_positions(builder, node):
        return False
    builder.record(node, builder.view(node.target, (builder.gathered(source, index, 1), dim, 0), value(node)))
    return True


def _loss(builder: ContextBuilder, node: Node) -> bool:
    """A rank sums the losses of its own positions, as a microbatch does those of its rows."""
    unreduced, scores = losses.unreduced_form(node), operands(node)[0]
    if unreduced is None or (part := builder.divided.get(scores)) is None:
        return False
    if (label := unreduced.operands[0][part.dim]) is None:
        return False
    by_operand = zip(operands(node), unreduced.operands)
    if len({shape(x)[labels.index(label)] for x, labels in by_operand if label in labels}) > 1:
        return False  # The sizes are equal only by a guard.
    inputs = builder.operands_along(node, unreduced.operands, label, part)
    part = part._replace(dim=unreduced.result.index(label))
    own = builder.own_value(Value(unreduced.shape, value(node).dtype), part)
    by_position = losses.without_reduction(builder, node, inputs, own)
    if named(node)["reduction"] == losses.NO_REDUCTION:
        builder.record(node, by_position, part)
    else:
        builder.record(node, total_of(builder, losses.summand(builder, node, by_position, unreduced.shape)))
    return True


def _attention(builder: ContextBuilder, node: Node) -> bool:
    """Without a mask, the ranks exchange positions for heads.

    With one, a rank keeps its queries and is sent all keys and values. It then needs only its own rows of the
    mask, which is the larger part, and a masked kernel does as much work for one query as for another.
    """
    (query, key, values, *mask), dim = operands(node), len(shape(node)) - 2
    length, is_causal = shape(node)[dim], named(node)["is_causal"]
    if not builder.is_length(length) or any(len(shape(x)) != dim + 2 for x in (query, key, values)):
        return False
    if query in builder.divided and builder.divided[query].dim < dim:  # as where windows are rows
        return False
    part = Divided(dim, length)
    if _can_exchange(builder, node):
        inputs = [builder.part_for(node, x, Divided(dim, shape(x)[dim])) for x in (query, key, values)]
        own = builder.copy(node, inputs, part)
        set_info(own, replace(info(own), exchange=HeadExchange(builder.group.cp, length, shape(key)[dim])))
    elif is_causal is False:
        inputs = [builder.part_for(node, query, part), builder.copy_of(key), builder.copy_of(values)]
        for x in mask:
            has_queries = len(shape(x)) > 1 and shape(x)[-2] != 1
            if has_queries and shape(x)[-2] != length:  # They are equal only by a guard.
                return False
            rows = part._replace(dim=len(shape(x)) - 2)
            inputs.append(builder.part_for(node, x, rows) if has_queries else builder.whole_for(node, x))
        own = builder.copy(node, inputs, part)
    else:
        return False
    builder.record(node, own, part)
    return True


def _can_exchange(builder: ContextBuilder, attention: Node) -> bool:
    args, (query, key, values) = named(attention), map(shape, operands(attention)[:3])
    if args["attn_mask"] is not None or len(query) != 4 or key[:3] != values[:3] or query[0] != key[0]:
        return False
    has_heads = all(isinstance(x[1], int) for x in (query, key)) and (
        query[1] == key[1] or is_grouped(attention)
    )
    is_aligned = args["is_causal"] is False or (args["is_causal"] is True and query[2] == key[2])
    return has_heads and is_aligned and builder.is_length(key[2])


_HANDLERS: dict[Target, Callable[[ContextBuilder, Node], bool]] = {
    operator.getitem: _as_it_is,
    ops.take: _take,
    aten.cat.default: _cat,
    aten.reshape.default: _reshape,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.scaled_dot_product_attention.default: _attention,
}
