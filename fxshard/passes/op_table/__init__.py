"""What the compiler knows about each op: its sharding rule, its linearity, its FLOPs and its memory.

entries.py is the table. Its entries are made of the parts in rules.py, costs.py and examples.py. lookup.py
reads the table for a node, check.py tests a rule against its op, and custom.py adds a user's op.
"""

from fxshard.passes.op_table.costs import Amount, Needs
from fxshard.passes.op_table.custom import register_rule
from fxshard.passes.op_table.lookup import (
    LOOKUPS,
    flops,
    is_linear,
    is_pointwise,
    is_registered,
    needs,
    rule_of,
)
from fxshard.passes.op_table.rules import Label, Labels, Rule, is_grouped

__all__ = [
    "LOOKUPS",
    "Amount",
    "Label",
    "Labels",
    "Needs",
    "Rule",
    "flops",
    "is_grouped",
    "is_linear",
    "is_pointwise",
    "is_registered",
    "needs",
    "register_rule",
    "rule_of",
]
