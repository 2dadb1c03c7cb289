"""Joins at once what a loop writes into a tensor index by index, as in `out[:, i] = ...`.

In a functional graph each such write would copy the whole tensor.
"""

from dataclasses import replace

from torch.fx import Graph, Node

from fxshard.core.graph import Value, add_node, aten, info, operands, shape, value
from fxshard.core.sizes import Size

_WRITE = aten.select_scatter.default


def join_writes(graph: Graph) -> None:
    """Replace each chain of writes that fills a whole dim, in the order of its indices, by one `cat`."""
    for last in reversed(list(graph.find_nodes(op="call_function", target=_WRITE))):
        if last.users and (writes := _writes_that_fill(last)):
            _join(graph, writes)


def _writes_that_fill(last: Node) -> list[Node] | None:
    _, _, dim, index = last.args
    if not isinstance(index, int) or index < 1 or info(last).parameter_free:
        return None
    writes = [last]
    for earlier_index in reversed(range(index)):
        earlier = operands(writes[-1])[0]
        if earlier.target is not _WRITE or earlier.args[2:] != (dim, earlier_index) or len(earlier.users) > 1:
            return None
        writes.append(earlier)
    length: Size = shape(last)[dim]  # type: ignore[index]
    # The second write of a folded loop stands for all but the first and the last.
    is_folded = info(writes[-2]).repeats != info(writes[-1]).repeats
    if (length != len(writes) and not is_folded) or not info(operands(writes[-1])[0]).parameter_free:
        return None
    return writes[::-1]


def _join(graph: Graph, writes: list[Node]) -> None:
    first, last = writes[0], writes[-1]
    dim: int = last.args[2]  # type: ignore[assignment]
    piece = Value((*shape(last)[:dim], 1, *shape(last)[dim + 1 :]), value(last).dtype)
    pieces = []
    for write in writes:
        source = operands(write)[1]
        piece_info = replace(info(write), value=piece, parameter_free=info(source).parameter_free, alias=True)
        with graph.inserting_before(write):
            pieces.append(add_node(graph, aten.reshape.default, (source, list(piece.shape)), piece_info))
    with graph.inserting_before(last):
        joined_info = replace(info(last), repeats=info(first).repeats)
        last.replace_all_uses_with(add_node(graph, aten.cat.default, (pieces, dim), joined_info))
    unwritten = operands(first)[0]
    for write in reversed(writes):
        graph.erase_node(write)
    if not unwritten.users and unwritten.target is aten.full.default:
        graph.erase_node(unwritten)
