"""Follows the positions through ops by their sharding rules, and starts dividing them at the weights."""

import torch
from torch.fx import Node

from fxshard.core.graph import BATCH, aten, info, may_be_empty, operands, result_shape, shape, value
from fxshard.core.sizes import Size, ratio, symbol, symbols
from fxshard.passes.context.builder import SUMMAND, WHOLE, ContextBuilder, Divided, can_divide
from fxshard.passes.experts import stored_weight
from fxshard.passes.op_table import Label, Rule, rule_of


def by_rule(builder: ContextBuilder, node: Node) -> bool:
    """Run an op on the rank's own positions, and return whether its rule allows that."""
    rule = rule_of(node)
    if rule is None or (chosen := _following(builder, node, rule) or _starting(builder, node, rule)) is None:
        return False
    label, part = chosen
    inputs = builder.operands_along(node, rule.operands, label, part)
    if label in rule.result:
        part = part._replace(dim=rule.result.index(label))
        builder.record(node, builder.copy(node, inputs, part), part)
        return True
    summand = builder.copy(node, inputs)
    if rule.averages:
        fraction = builder.own(part.length) / part.length
        summand = builder.call(aten.mul.Tensor, (summand, fraction), value(node), info(node).module)
    builder.record(node, total_of(builder, summand))
    return True


def total_of(builder: ContextBuilder, summand: Node) -> Node:
    return builder.reshard(summand, SUMMAND, WHOLE)


def _following(builder: ContextBuilder, node: Node, rule: Rule) -> tuple[Label, Divided] | None:
    """Return the first label along which an operand is divided. One that is summed over comes last."""
    result = info(node).value
    can_sum = result is not None and result.dtype != torch.bool and not rule.added
    kept, summed = [], []
    for x, labels in zip(operands(node), rule.operands):
        part = builder.divided.get(x)
        if part is None or (label := labels[part.dim]) is None or not can_divide(rule, label):
            continue
        if label in rule.result:
            kept.append((label, part))
        elif label in rule.summed and can_sum:
            summed.append((label, part))
    return next(iter(kept + summed), None)


def _starting(builder: ContextBuilder, node: Node, rule: Rule) -> tuple[Label, Divided] | None:
    """Return the label of the positions, if an op applies a weight matrix to each of them.

    Cheaper ops stay whole, so that a run of ops that mix positions gathers them only once.
    """
    inputs = operands(node)
    if any(info(x).value is None or may_be_empty(x) for x in inputs):
        return None
    matrices = [labels for x, labels in zip(inputs, rule.operands) if len(shape(x)) > 1 and stored_weight(x)]
    for dim, (label, size) in enumerate(zip(rule.result, result_shape(node)) if matrices else ()):
        if label is None or not can_divide(rule, label) or any(label in labels for labels in matrices):
            continue
        if (length := _of_one_row(size)) is not None and builder.is_length(length):
            return label, Divided(dim, length)
    return None


def _of_one_row(size: Size) -> Size | None:
    return ratio(size, symbol(BATCH)) if BATCH in symbols(size) else size
