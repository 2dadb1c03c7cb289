"""Tests of a whole tensor for values that are not finite, as in `x.isnan().any()`.

A microbatch's answer is the whole batch's as long as no microbatch has such a value. That is enough where the
flag is only checked at run time. Models also compute with it to survive an overflow in float16, and there a
check is added. Any other use needs the whole batch.
"""

from collections.abc import Iterator

import torch
from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import Info, add_node, aten, info, op_name, operands, shape, value
from fxshard.passes.microbatch.builder import Merge, MicrobatchBuilder, Rewritten

_FINITE_TESTS = (aten.isinf.default, aten.isnan.default, aten.isfinite.default)
_LOGIC = {
    "__or__", "bitwise_or", "logical_or", "__and__", "bitwise_and", "logical_and", "bitwise_not",
    "logical_not",
}  # fmt: skip


def is_overflow_flag(node: Node) -> bool:
    if op_name(node.target) not in ("any", "all") or shape(node):
        return False
    return operands(node)[0].target in _FINITE_TESTS


def overflow_flag(builder: MicrobatchBuilder, node: Node) -> Rewritten | None:
    """Compute the flag from the microbatch alone, where that is safe."""
    (test,) = operands(node)
    is_only_checked = all(user.target is ops.expect for user in _final_users(node))
    if not is_only_checked and value(operands(test)[0]).dtype != torch.float16:
        return None
    flag = builder.copy(node, [builder.copy_of(test)])
    if not is_only_checked:
        module, if_finite = info(node).module, test.target is aten.isfinite.default
        add_node(builder.graph, ops.expect, (flag, if_finite, module or "the model"), Info(None, module))
    return Rewritten(flag, Merge.SAME)


def _final_users(flag: Node) -> Iterator[Node]:
    """Yield a flag's users, and in place of those that only combine flags, theirs."""
    for user in flag.users:
        if user.op == "call_function" and op_name(user.target) in _LOGIC:
            yield from _final_users(user)
        else:
            yield user
