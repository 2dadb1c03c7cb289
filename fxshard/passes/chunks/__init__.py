"""Chunks of a prompt: from the graph of a prefill to one for some of its positions.

The chunks run in order, and each writes its keys and values into the cache for the later ones to read. Every
tensor of the new graph is a slice of the traced one. That is so for an op whose rule lets the positions be
sharded, and for three that mix them:

    attention               if no query sees a later key, it needs only the keys up to the chunk's end
    the last position       is that of the last chunk
    a slice of the cache    is right once the cache is full

Any other op that mixes positions leaves the prompt whole. The last chunk gives all results.
"""

import operator
from dataclasses import dataclass, replace

from torch.fx import Node

from fxshard.core.graph import (
    BATCH,
    CHUNK_LENGTH,
    FIRST_POSITION,
    ResultRole,
    Stored,
    Trace,
    aten,
    drop_dead,
    info,
    may_draw,
    named,
    op_name_for_users,
    operands,
    result_shape,
    results,
    shape,
)
from fxshard.core.sizes import symbols
from fxshard.passes.chunks import attention
from fxshard.passes.chunks.builder import ChunkBuilder, Extent, PositionsCoupled, Span
from fxshard.passes.chunks.by_rule import along_labels, reshape_positions
from fxshard.passes.once import once_per_trace

__all__ = ["LEAST_CHUNK_LENGTH", "Chunked", "divide_positions", "position_coupling"]

LEAST_CHUNK_LENGTH = 2  # a trace stands for sizes from 2 up


@dataclass(frozen=True)
class Chunked:
    """The graph of one chunk. It stands for a call only if `masks` hide every later key from every query."""

    trace: Trace
    length: str  # the symbol of the whole prompt's length
    masks: tuple[Node, ...]  # parameter-free nodes of the traced graph


@once_per_trace
def divide_positions(trace: Trace) -> Chunked | str:
    """Return the graph of a chunk, or why the prompt has to stay whole."""
    try:
        return _rewrite_graph(trace)
    except PositionsCoupled as error:
        return str(error)


def position_coupling(trace: Trace) -> str | None:
    """Return why a trace's positions can't be divided, or None if they can."""
    outcome = divide_positions(trace)
    return outcome if isinstance(outcome, str) else None


def _rewrite_graph(trace: Trace) -> Chunked:
    length = _length_symbol(trace)
    builder = ChunkBuilder(length)
    entries = [x for x, role in zip(results(trace.graph), trace.roles) if role is ResultRole.CACHE]
    # A sliding window keeps the end of the keys that attention reads.
    windows = {x for x in entries if _sliced_positions(builder, x) is not None}
    filled = {operands(x)[0] if x in windows else x for x in entries}
    *nodes, _ = trace.graph.nodes
    for node in nodes:
        if node.op != "call_function" or info(node).parameter_free:
            builder.add_whole(node)
        elif node in windows:
            builder.add_for_last_chunk(node)
        elif not _rewrite(builder, node):
            raise PositionsCoupled(
                f"{op_name_for_users(node.target)} in {info(node).module or 'the model'} may mix them"
            )
        if node in filled:
            builder.fill_cache_with(node)
    if not all(map(builder.is_whole_in_the_end, results(trace.graph))):
        raise PositionsCoupled("the model returns a value for each of them")
    builder.graph.output(tuple(builder.copies[x] for x in results(trace.graph)))
    drop_dead(builder.graph)
    sizes = trace.sizes | {CHUNK_LENGTH: trace.sizes[length], FIRST_POSITION: 0}
    return Chunked(replace(trace, graph=builder.graph, sizes=sizes, measured={}), length, (*builder.masks,))


def _length_symbol(trace: Trace) -> str:
    """Return the symbol of the prompt's length: the one size of the activations besides the batch's."""
    if trace.grad or ResultRole.CACHE not in trace.roles:
        raise PositionsCoupled("the call keeps no cache, or has gradients")
    *nodes, _ = trace.graph.nodes
    if any(info(node).stored is Stored.CACHE for node in nodes):
        raise PositionsCoupled("the call goes on from a cache")
    sizes = {size for node in nodes if not info(node).parameter_free for size in result_shape(node)}
    lengths = {name for size in sizes for name in symbols(size)} - {BATCH}
    if len(lengths) != 1:
        raise PositionsCoupled("the model has several lengths" if lengths else "the model fixes their number")
    return lengths.pop()


def _rewrite(builder: ChunkBuilder, node: Node) -> bool:
    """Add an op to the chunk's graph, and return whether that was possible."""
    inputs = operands(node)
    if may_draw(node.target, node.args, node.kwargs):
        return False
    if any(x in builder.of_last_chunk for x in inputs):
        builder.add_for_last_chunk(node)
    elif not any(builder.spans[x] for x in inputs):
        if not along_labels(builder, node):  # Chunks begin where the inputs first meet a weight.
            builder.add_whole(node)
    elif node.target is operator.getitem:
        builder.add(node, [builder.copies[inputs[0]]], builder.spans[inputs[0]])
    elif node.target is aten.cat.default and len(inputs) == 1:  # as when keys are appended to an empty cache
        builder.copies[node], builder.spans[node] = builder.copies[inputs[0]], builder.spans[inputs[0]]
    elif node.target is aten.reshape.default:
        return reshape_positions(builder, node)
    elif node.target is aten.scaled_dot_product_attention.default:
        return attention.fused(builder, node)
    elif _takes_last_position(builder, node):
        builder.add(node, [builder.copies[inputs[0]]], {})
        builder.of_last_chunk.add(node)
    else:
        return attention.masked_softmax(builder, node) or along_labels(builder, node)
    return True


def _sliced_positions(builder: ChunkBuilder, node: Node) -> int | None:
    """Return the dim along which a node is a slice, if that dim has the positions."""
    if node.target is not aten.slice.Tensor:
        return None
    source = shape(operands(node)[0])
    dim = named(node)["dim"] % len(source)
    return dim if source[dim] == builder.length else None


def _takes_last_position(builder: ChunkBuilder, node: Node) -> bool:
    dim = _sliced_positions(builder, node)
    if dim is None or named(node)["start"] != -1 or shape(node)[dim] != 1:
        return False
    return builder.spans[operands(node)[0]] == {dim: Span(Extent.CHUNK)}
