"""Answers what the passes and the cost model ask about a node, from its op's entry in the table."""

import operator
from dataclasses import replace

import torch
from torch.fx import Node
from torch.fx.node import Target

from fxshard.core.graph import is_custom, is_opaque, operands, result_shape, shape
from fxshard.core.mesh import MeshAxis
from fxshard.core.sizes import Size
from fxshard.core.torch_private import OpOverload
from fxshard.passes.op_table import rules
from fxshard.passes.op_table.costs import Context, Launches, Needs, Products
from fxshard.passes.op_table.entries import OP_TABLE, Op, table_key
from fxshard.passes.op_table.rules import Label, Rule

LOOKUPS = frozenset(name for name, op in OP_TABLE.items() if op.is_lookup)
_UNKNOWN_OP = Op(target="unknown")
_RULE = "rule"


def _entry(node: Node) -> Op:
    return OP_TABLE.get(table_key(node.target), _UNKNOWN_OP)


def is_registered(target: Target) -> bool:
    """Return whether a target is a custom op that was given a rule."""
    return is_custom(target) and table_key(target) in OP_TABLE


def has_own_backward(node: Node) -> bool:
    """Return whether a node is an opaque module, a custom op without a rule, or a result of either."""
    target = operands(node)[0].target if node.target is operator.getitem else node.target
    return is_opaque(target) or (is_custom(target) and not is_registered(target))


def is_pointwise(node: Node) -> bool:
    """Return whether each element of a node's result depends only on its operands' elements at that place."""
    if not isinstance(node.target, OpOverload) or is_registered(node.target):
        return False
    return torch.Tag.pointwise in node.target.tags or _entry(node).rule is rules.pointwise


def is_linear(node: Node, axis: MeshAxis) -> bool:
    """Return whether a node's op may run on each summand of an operand that is partial along an axis."""
    return axis in _entry(node).linear_over


def has_products(node: Node) -> bool:
    return _entry(node).products is not None


def products(node: Node, context: Context) -> Products | None:
    """Return a node's matrix products, if it has any."""
    describe = _entry(node).products
    return describe(node, context) if describe else None


def needs(node: Node, context: Context) -> Needs:
    """Return the memory that a node needs besides its result."""
    return _entry(node).memory(node, context)


def launches(node: Node, context: Context) -> Launches:
    """Return how many kernels a node launches. It must not be a view, which launches none."""
    count = _entry(node).launches
    return count if isinstance(count, Launches) else count(node, context)


def rule_of(node: Node) -> Rule | None:
    """Return a node's sharding rule, if it has one."""
    if _RULE not in node.meta:
        node.meta[_RULE] = _find_rule(node)
    return node.meta[_RULE]


def _find_rule(node: Node) -> Rule | None:
    if node.op != "call_function":
        return None
    if node.target is operator.getitem:
        labels = tuple(range(len(shape(node))))
        return Rule((labels,), labels) if rule_of(operands(node)[0]) else None
    make_rule = rules.pointwise if is_pointwise(node) else _entry(node).rule
    rule = make_rule(node) if make_rule else None
    return fitted_to_sizes(rule, node) if rule else None


def fitted_to_sizes(rule: Rule, node: Node) -> Rule:
    """Take the label from each dim that is broadcast, and from all dims of a label whose sizes differ."""
    operand_dims = [
        list(zip(labels, result_shape(operand), strict=True))
        for labels, operand in zip(rule.operands, operands(node), strict=True)
    ]
    sizes: dict[Label | None, Size] = {}
    ambiguous = set()
    for dims in (*operand_dims, zip(rule.result, result_shape(node))):
        for label, size in dims:
            if size != 1 and sizes.setdefault(label, size) != size:
                ambiguous.add(label)
    return replace(
        rule,
        operands=tuple(
            tuple(None if size == 1 or label in ambiguous else label for label, size in dims)
            for dims in operand_dims
        ),
        result=tuple(None if label in ambiguous else label for label in rule.result),
    )
