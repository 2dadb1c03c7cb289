"""Where a graph has layers of experts, and what each rank of a tensor group holds of them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch.fx import Node

from fxshard.core import ops
from fxshard.core.encoding import Encoding
from fxshard.core.expert_parallel import EXPERTS_DIM, divides_by_expert
from fxshard.core.graph import Trace, info, operands, shape
from fxshard.core.sharding import Shard, has_sharding, local_shape, sharding_of
from fxshard.core.sizes import Size
from fxshard.cost_model.arrays import Array
from fxshard.passes.experts import next_expert_layer, path_to_weight

_TILE_WIDTH = 128  # a narrower matrix leaves part of a GPU's tiles empty


class ExpertShapes(NamedTuple):
    """What like layers have in common."""

    tokens: Size
    slots: Size
    experts: int
    held: tuple[int, ...]  # how many of the experts each tp_rank has, whole or in part


class ExpertLayers(NamedTuple):
    """The positions of like layers. A layer is the projections through which a row stays with its expert."""

    shapes: ExpertShapes
    projections: Array
    tile_padding: Array  # by [projection, tp_rank], the elements of a matrix in whole tiles, over its own
    weights: Array  # the reads, and their casts and transposes
    hidden: Array  # what a layer makes before its last projection
    # By layer:
    first: Array
    last: Array
    sources: Array  # what the first projection takes
    has_row_for_each_slot: Array  # whether the source has, or else one for each token
    first_weights: Array


def expert_layers(nodes: Sequence[Node], tp: int) -> tuple[ExpertLayers, ...]:
    """Return the layers of a lowered graph, in groups of like ones."""
    position = {node: index for index, node in enumerate(nodes)}
    by_shapes = defaultdict(list)
    for layer in _layers(nodes):
        _, chosen, weight = operands(layer[0])
        held = tuple(int(local[EXPERTS_DIM]) for local in _local_shapes(weight, tp))
        tokens, slots = shape(chosen)
        by_shapes[ExpertShapes(tokens, slots, int(shape(weight)[EXPERTS_DIM]), held)].append(layer)

    def positions(chosen: Sequence[Node]) -> Array:
        return np.array([position[node] for node in chosen], int)

    groups = []
    for shapes, layers in by_shapes.items():
        projections = [projection for layer in layers for projection in layer]
        first, last = [layer[0] for layer in layers], [layer[-1] for layer in layers]
        weights = [node for projection in projections for node in path_to_weight(projection)]
        within = [node for a, b in zip(first, last) for node in nodes[position[a] : position[b]]]
        groups.append(
            ExpertLayers(
                shapes,
                positions(projections),
                np.array([_tile_padding(operands(projection)[2], tp) for projection in projections]),
                positions(weights),
                np.setdiff1d(positions([x for x in within if not info(x).stored]), positions(weights)),
                positions(first),
                positions(last),
                positions([operands(node)[0] for node in first]),
                np.array([shape(operands(node)[0])[1] == shapes.slots for node in first]),
                positions([operands(node)[2] for node in first]),
            )
        )
    return tuple(groups)


def layer_of_expert_weights(nodes: Sequence[Node]) -> dict[str, int]:
    """Return for each weight of experts the number of its routing, which a layer's projections share."""
    routings: dict[Node, int] = {}
    return {
        str(path[0].target): routings.setdefault(operands(node)[1], len(routings))
        for node in nodes
        if node.target is ops.expert_linear and (path := path_to_weight(node))
    }


def why_experts_stay(trace: Trace, encodings: Mapping[str, Encoding]) -> str | None:
    """Return why replicas can't divide a trace's experts, or None if they can."""
    nodes = trace.graph.nodes
    paths = [path_to_weight(node) for node in nodes if node.target is ops.expert_linear]
    if not paths:
        return "the model has no layer of experts"
    reads = Counter(node.target for node in nodes if node.op == "get_attr")
    for path in paths:
        if not path:
            return "the experts' matrices are computed from other weights"
        name = str(path[0].target)
        if reads[name] > 1 or any(len(node.users) > 1 for node in path):
            return f"{name} is used more than once"
        if not divides_by_expert([int(size) for size in shape(path[0])], encodings.get(name)):
            return f"the experts of {name} share their scales"
    return None


def _layers(nodes: Sequence[Node]) -> list[list[Node]]:
    layers: list[list[Node]] = []
    for node in nodes:
        if node.target is not ops.expert_linear:
            continue
        if layers and next_expert_layer(layers[-1][-1]) is node:
            layers[-1].append(node)
        else:
            layers.append([node])
    return layers


def _local_shapes(weight: Node, tp: int) -> list[tuple[Size, ...]]:
    """Return a weight's shape on each rank. Those that a narrower stage lacks are like its first."""
    shard = sharding_of(weight) if has_sharding(weight) else None
    if not isinstance(shard, Shard):
        return [shape(weight)] * tp
    return [local_shape(shape(weight), shard, rank % len(shard.ranges)) for rank in range(tp)]


def _tile_padding(weight: Node, tp: int) -> Array:
    widths = np.maximum(np.array([local[1:] for local in _local_shapes(weight, tp)], float), 1)
    return np.asarray((np.ceil(widths / _TILE_WIDTH) * _TILE_WIDTH / widths).prod(1))
