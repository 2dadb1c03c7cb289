"""The sharding rule of a node, which the op table has."""

from fxshard.passes.op_table import rule_of

__all__ = ["rule_of"]
