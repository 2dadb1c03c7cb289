"""Attention in a chunk: its queries, against the keys up to its end. The mask must hide all later ones."""

import torch
from torch.fx import Node

from fxshard.core.graph import (
    DEVICE,
    Info,
    Value,
    add_node,
    aten,
    info,
    named,
    op_name,
    operands,
    shape,
    value,
)
from fxshard.passes.chunks.builder import CHUNK, START, STOP, ChunkBuilder, Extent, Span
from fxshard.passes.chunks.by_rule import COPYING

_QUERIES, _KEYS = Span(Extent.CHUNK), Span(Extent.SO_FAR)


def fused(builder: ChunkBuilder, node: Node) -> bool:
    """Rewrite `scaled_dot_product_attention`, and return whether its keys and values come from the cache."""
    args = named(node)
    (query, key, values), mask, dim = operands(node)[:3], args["attn_mask"], len(shape(node)) - 2
    for x in (query, key, values):
        if len(shape(x)) != dim + 2 or shape(x)[dim] != builder.length or set(builder.spans[x]) - {dim}:
            return False
    if mask is None and args["is_causal"] is True:
        chunk_mask = _causal_mask(builder, info(node).module)
    elif mask is not None and args["is_causal"] is False and (source := _mask_source(builder, mask)):
        builder.masks[source] = None
        chunk_mask = builder.sliced(mask, _of_scores(mask))
    else:
        return False
    inputs = [
        builder.sliced(x, {dim: span}) for x, span in ((query, _QUERIES), (key, _KEYS), (values, _KEYS))
    ]
    spans = builder.spans[node] = {dim: _QUERIES}
    chunk_info = Info(builder.value_with(value(node), spans), info(node).module)
    builder.copies[node] = add_node(
        builder.graph, node.target, (*inputs, chunk_mask, 0.0, False), chunk_info, **node.kwargs
    )
    return True


def masked_softmax(builder: ChunkBuilder, node: Node) -> bool:
    """Rewrite a node if it is the softmax of attention's scores, to which a mask was added."""
    if node.target is not aten.softmax.int:
        return False
    (scores,) = operands(node)
    if builder.spans[scores] != _of_scores(scores) or named(node)["dim"] not in (-1, len(shape(node)) - 1):
        return False
    if (mask := _added_mask(builder, scores)) is None:
        return False
    builder.masks[mask] = None
    builder.add(node, [builder.copies[scores]], builder.spans[scores])
    builder.zero_beyond.add(node)
    return True


def _of_scores(node: Node) -> dict[int, Span]:
    return {len(shape(node)) - 2: _QUERIES, len(shape(node)) - 1: _KEYS}


def _mask_source(builder: ChunkBuilder, mask: Node) -> Node | None:
    """Return the parameter-free mask that attention's is, or that is added to a learned bias to make it."""
    return mask if _is_mask(builder, mask) else _added_mask(builder, mask)


def _added_mask(builder: ChunkBuilder, scores: Node) -> Node | None:
    while op_name(scores.target) in COPYING:
        scores = operands(scores)[0]
    if scores.target is not aten.add.Tensor or named(scores)["alpha"] != 1:
        return None
    masks = [x for x in operands(scores) if _is_mask(builder, x) and value(x).dtype.is_floating_point]
    return masks[-1] if masks else None


def _is_mask(builder: ChunkBuilder, node: Node) -> bool:
    return info(node).parameter_free and shape(node)[-2:] == (builder.length, builder.length)


def _causal_mask(builder: ChunkBuilder, module: str) -> Node:
    """Return what `is_causal` stands for. That flag itself would take the chunk to be the prompt's first."""
    if builder.causal_mask is None:
        size = Value((CHUNK, STOP), torch.bool)
        mask_info = Info(size, module, parameter_free=True)
        args = [CHUNK, STOP], True
        ones = add_node(builder.graph, aten.full.default, args, mask_info, dtype=torch.bool, device=DEVICE)
        builder.causal_mask = add_node(builder.graph, aten.tril.default, (ones, START), mask_info)
    return builder.causal_mask
