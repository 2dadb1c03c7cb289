"""What the compiler knows about each op: its sharding rule, its linearity and its costs.

entries.py is the table. Its entries are made from rules.py, the files of costs and examples.py. lookup.py
reads the table for a node, check.py tests a rule against its op, and custom.py adds a user's op.
"""

from fxshard.passes.op_table.attention_costs import AttentionKernel, attention_kernel
from fxshard.passes.op_table.context_costs import Traffic, context_traffic
from fxshard.passes.op_table.costs import Amount, Buffer, Context, Launches, Needs, Products
from fxshard.passes.op_table.custom import register_rule
from fxshard.passes.op_table.lookup import (
    LOOKUPS,
    has_own_backward,
    has_products,
    is_linear,
    is_pointwise,
    is_registered,
    launches,
    needs,
    products,
    rule_of,
)
from fxshard.passes.op_table.rules import Label, Labels, Rule, is_grouped

__all__ = [
    "LOOKUPS",
    "Amount",
    "AttentionKernel",
    "Buffer",
    "Context",
    "Label",
    "Labels",
    "Launches",
    "Needs",
    "Products",
    "Rule",
    "Traffic",
    "attention_kernel",
    "context_traffic",
    "has_own_backward",
    "has_products",
    "is_grouped",
    "is_linear",
    "is_pointwise",
    "is_registered",
    "launches",
    "needs",
    "products",
    "register_rule",
    "rule_of",
]
