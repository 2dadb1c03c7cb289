"""What each op computes and keeps. The op table has these facts, beside the op's sharding rule."""

from fxshard.passes.op_table import LOOKUPS, Amount, flops, needs

__all__ = ["LOOKUPS", "Amount", "flops", "needs"]
