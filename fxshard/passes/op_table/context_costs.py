"""What the ranks of a context group send each other. The table of reshards says that of each node."""

from typing import NamedTuple

from torch.fx import Node

from fxshard.core import context_collectives
from fxshard.core.context_collectives import ContextGroup
from fxshard.core.graph import HeadExchange, info, named, operands, shape, value
from fxshard.core.reshards import CONTEXT_RESHARDS, Sends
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
    if (reshard := CONTEXT_RESHARDS.get(node.target)) is None or reshard.route is None:
        return None
    forward = _sent(node, reshard.forward)
    backward = _sent(node, reshard.backward) if node in context.requires_grad else ()
    return Traffic(forward, backward, len(forward), len(backward))


def _sent(node: Node, sends: Sends) -> tuple[Buffer, ...]:
    """Return what a rank sends in one pass of a collective, which is one all-to-all or none."""
    _, *settings, group = node.args
    assert isinstance(group, ContextGroup)
    others = group.cp - 1
    match sends:
        case Sends.ALL_GATHER | Sends.REDUCE_SCATTER:
            return (buffer_like(node, others / group.cp),)
        case Sends.ALL_REDUCE:
            return (buffer_like(node, others),)
        case Sends.SHIFT:  # A slice seldom moves more than one position.
            sizes = tuple(size for dim, size in enumerate(shape(node)) if dim != settings[0])
            return (Buffer(sizes, value(node).dtype.itemsize),)
    assert sends is Sends.NOTHING  # Attention is still one node, whose exchanges are counted below.
    return ()


def _of_attention(node: Node, exchange: HeadExchange, context: Context, cp_rank: int) -> Traffic:
    """The routes are taken for a sequence with two positions for each rank, which is one for each run."""
    cp, is_causal, units = exchange.cp, named(node)["is_causal"], 2 * exchange.cp
    groups = max(query_groups_by_rank(node), key=lambda each: (sum(each), len(each)))
    keys = _route_of(context_collectives.scatter_keys, cp, groups, units)
    queries = _route_of(context_collectives.scatter_queries, cp, groups, units, is_causal)
    ways = queries, keys, keys, _route_of(context_collectives.gather_heads, cp, groups, units, is_causal)
    lengths = exchange.queries, exchange.keys, exchange.keys, exchange.queries
    rows, heads, _, _ = shape(node)

    def sent(x: Node, route: Route, length: object) -> Buffer:
        share = route.cells_sent_by(cp_rank) / (sum(groups) * units)
        return Buffer((rows, heads, length, shape(x)[-1]), share * value(x).dtype.itemsize)

    exchanged = list(zip((*operands(node), node), ways, lengths, strict=True))
    backward = [sent(x, way.reversed(), length) for x, way, length in exchanged if x in context.requires_grad]
    return Traffic(tuple(sent(*each) for each in exchanged), tuple(backward), _EXCHANGES, len(backward))


def _route_of(collective: object, cp: int, *settings: object) -> Route:
    make_route = CONTEXT_RESHARDS[collective].route
    assert make_route is not None
    return make_route(cp, *settings)


def gather_memory(node: Node, context: Context) -> Needs:
    """What has arrived exists beside the tensor that it is put into, and its gradient takes two buffers."""
    sends_back = CONTEXT_RESHARDS[node.target].backward is not Sends.NOTHING
    return Needs(forward=(buffer_like(node),), backward=(buffer_like(node, 2),) if sends_back else ())
