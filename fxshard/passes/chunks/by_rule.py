"""Follows a prompt's positions through reshapes, and through ops by their sharding rules."""

from torch.fx import Node

from fxshard.core.graph import aten, op_name, operands, result_shape, shape
from fxshard.core.sharding import through_reshape
from fxshard.core.sizes import ratio, symbols
from fxshard.passes.chunks.builder import ChunkBuilder, Extent, Span
from fxshard.passes.op_table import Label, Rule, rule_of

# Each element of these ops' results is one of their operand's.
COPYING = frozenset({"to", "_to_copy", "clone", "contiguous"})


def reshape_positions(builder: ChunkBuilder, node: Node) -> bool:
    """Follow the positions through a reshape that leaves each run of them in a dim of its own."""
    (source,) = operands(node)
    spans = {}
    for dim, span in builder.spans[source].items():
        place = through_reshape(shape(source), shape(node), dim, builder.length, span.inner)
        if place is None or builder.length.name in symbols(ratio(shape(node)[place[0]], builder.length)):
            return False
        spans[place[0]] = Span(span.extent, place[1])
    builder.add(node, [builder.copies[source]], spans)
    if source in builder.zero_beyond:
        builder.zero_beyond.add(node)
    return True


def along_labels(builder: ChunkBuilder, node: Node) -> bool:
    """Run an op on some positions of its labels, and return whether its rule allows that."""
    rule = rule_of(node)
    spans = _spans_by_label(builder, node, rule) if rule else None
    if rule is None or not spans or not rule.special.isdisjoint(spans):
        return False
    if not all(label in rule.result or _sums_zeros_beyond(builder, node, rule, label) for label in spans):
        return False
    inputs = [
        builder.sliced(x, {dim: spans[label] for dim, label in enumerate(labels) if label in spans})
        for x, labels in zip(operands(node), rule.operands)
    ]
    builder.add(node, inputs, {dim: spans[label] for dim, label in enumerate(rule.result) if label in spans})
    if op_name(node.target) in COPYING and operands(node)[0] in builder.zero_beyond:
        builder.zero_beyond.add(node)
    return True


def _spans_by_label(builder: ChunkBuilder, node: Node, rule: Rule) -> dict[Label, Span] | None:
    """Return the positions that all operands can give, or None if one has positions that must be whole."""
    spans: dict[Label, Span] = {}
    for x, labels in zip(operands(node), rule.operands):
        for dim, span in builder.spans[x].items():
            if (label := labels[dim]) is None:
                return None
            if label not in spans or span.extent < spans[label].extent:
                spans[label] = span
    if not spans:
        return _first_spans(builder, node, rule)
    if all(span.extent is Extent.FILLED for span in spans.values()):
        return spans
    # A chunk never reads the part of the cache that is still empty.
    return {label: Span(min(extent, Extent.SO_FAR), inner) for label, (extent, inner) in spans.items()}


def _first_spans(builder: ChunkBuilder, node: Node, rule: Rule) -> dict[Label, Span] | None:
    """Divide an op none of whose operands is divided yet, if one dim of its result has the positions."""
    sizes = result_shape(node)
    dims = [dim for dim, size in enumerate(sizes) if builder.length.name in symbols(size)]
    if len(dims) != 1 or sizes[dims[0]] != builder.length or (label := rule.result[dims[0]]) is None:
        return None
    return {label: Span(Extent.CHUNK)}


def _sums_zeros_beyond(builder: ChunkBuilder, node: Node, rule: Rule, label: Label) -> bool:
    """Return whether an op is a product with attention's weights, so that later keys add nothing to it."""
    if node.target not in (aten.matmul.default, aten.bmm.default) or label not in rule.summed:
        return False
    weights, labels = operands(node)[0], rule.operands[0]
    if weights not in builder.zero_beyond or label not in labels:
        return False
    return builder.spans[weights].get(labels.index(label)) == Span(Extent.SO_FAR)
