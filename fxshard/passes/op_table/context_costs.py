"""What the ranks of a context group send each other. It is counted on the routes that they will take."""

from typing import NamedTuple

from torch.fx import Node

from fxshard.core import context_collectives, routes
from fxshard.core.context_collectives import ContextGroup
from fxshard.core.graph import HeadExchange, info, named, operands, shape, value
from fxshard.core.routes import Route
from fxshard.core.sharding import query_groups_by_rank
from fxshard.passes.op_table.costs import Buffer, Context, Needs, buffer_like

_EXCHANGES = 4  # of attention: its queries, keys and values, and its result


class Traffic(NamedTuple):
    """The bytes that one rank sends for a node, and in how many all-to-alls."""

    forward: tuple[Buffer, ...]
    backward: tuple[Buffer, ...]
    forward_calls: int
    backward_calls: int


def context_traffic(node: Node, context: Context, cp_rank: int = 0) -> Traffic | None:
    """Return what a rank sends the rest of its context group for a node, if it sends anything."""
    if exchange := info(node).exchange:
        return _of_attention(node, exchange, context, cp_rank)
    if node.target not in context_collectives.ROUTES:
        return None
    source, *settings, group = node.args
    assert isinstance(source, Node) and isinstance(group, ContextGroup)
    others, sends_back = group.cp - 1, node in context.requires_grad
    if node.target is context_collectives.gather_positions:
        forward = backward = buffer_like(node, others / group.cp)
        sends_back = sends_back and not settings[-1]
    elif node.target is context_collectives.shift_positions:  # A slice seldom moves more than one position.
        sizes = tuple(size for dim, size in enumerate(shape(node)) if dim != settings[0])
        forward = backward = Buffer(sizes, value(node).dtype.itemsize)
    else:
        forward = backward = buffer_like(node, others)
    sends = node.target is not context_collectives.copy_to_context_group
    return Traffic((forward,) * sends, (backward,) * sends_back, int(sends), int(sends_back))


def _of_attention(node: Node, exchange: HeadExchange, context: Context, cp_rank: int) -> Traffic:
    """The routes are taken for a sequence with two positions for each rank, which is one for each run."""
    cp, is_causal, units = exchange.cp, named(node)["is_causal"], 2 * exchange.cp
    groups = max(query_groups_by_rank(node), key=lambda each: (sum(each), len(each)))
    keys = routes.to_keys(cp, groups, units)
    ways = routes.to_queries(cp, groups, units, is_causal), keys, keys
    lengths = exchange.queries, exchange.keys, exchange.keys, exchange.queries
    rows, heads, _, _ = shape(node)

    def sent(x: Node, route: Route, length: object) -> Buffer:
        share = route.cells_sent_by(cp_rank) / (sum(groups) * units)
        return Buffer((rows, heads, length, shape(x)[-1]), share * value(x).dtype.itemsize)

    exchanged = list(zip((*operands(node), node), (*ways, ways[0].reversed()), lengths, strict=True))
    backward = [sent(x, way.reversed(), length) for x, way, length in exchanged if x in context.requires_grad]
    return Traffic(tuple(sent(*each) for each in exchanged), tuple(backward), _EXCHANGES, len(backward))


def gather_memory(node: Node, context: Context) -> Needs:
    """What has arrived exists beside the tensor that it is put into, and its gradient takes two buffers."""
    is_result = node.args[-2]
    return Needs(forward=(buffer_like(node),), backward=() if is_result else (buffer_like(node, 2),))
