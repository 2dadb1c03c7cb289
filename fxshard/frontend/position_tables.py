"""Tells from a trace whether a model has a table of positions, which no longer input can go beyond.

A table is a tensor of a fixed size that is cut to the input's length, or in which positions are looked up.
Rotary angles and ALiBi's slopes are computed from the positions instead, and a recurrence needs none.
"""

from collections.abc import Iterator

from torch import nn
from torch.fx import Node

from fxshard.core.graph import Trace, aten, info, is_opaque, named, op_name, operands, shape
from fxshard.core.sizes import Size, symbols

_COUNTING = ("arange", "cumsum")


def has_no_position_table(trace: Trace, lengths: frozenset[str]) -> bool:
    """Return True only if that is certain. `lengths` are the symbols that stand for the input's length."""

    def grows(size: Size) -> bool:
        return not lengths.isdisjoint(symbols(size))

    def has_length(node: Node) -> bool:
        return info(node).value is not None and any(map(grows, shape(node)))

    positions: set[Node] = set()  # what is computed from a count along the length, and from no weight
    for node in trace.graph.nodes:
        if node.op != "call_function":
            continue
        if is_opaque(node.target):
            if _may_hold_table(node.target.module):
                return False
            continue
        if node.target is aten.slice.Tensor and has_length(node) and not has_length(operands(node)[0]):
            return False
        if any(index in positions and not grows(entries) for entries, index in _lookups(node)):
            return False
        counts = op_name(node.target) in _COUNTING and has_length(node)
        if info(node).parameter_free and (counts or not positions.isdisjoint(node.all_input_nodes)):
            positions.add(node)
    return any(map(has_length, trace.graph.find_nodes(op="placeholder")))


def _may_hold_table(module: nn.Module) -> bool:
    return any(True for _ in module.buffers()) or any(isinstance(x, nn.Embedding) for x in module.modules())


def _lookups(node: Node) -> Iterator[tuple[Size, Node]]:
    """Yield each index that a node takes, after the number of entries among which it chooses."""
    if node.target is aten.embedding.default:
        table, index = operands(node)
        yield shape(table)[0], index
    elif node.target in (aten.index_select.default, aten.gather.default, aten.take_along_dim.default):
        table, index = operands(node)
        yield shape(table)[named(node)["dim"] or 0], index
    elif node.target is aten.index.Tensor:
        args = named(node)
        yield from (pair for pair in zip(shape(args["self"]), args["indices"]) if pair[1] is not None)
