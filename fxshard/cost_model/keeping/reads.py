"""Where a graph reads its weights, and what each read gives the nodes that use it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch.fx import Node

from fxshard.core.encoding import decoding_bytes
from fxshard.core.graph import Stored, aten, info, value
from fxshard.core.ranges import count
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.graph_arrays import GraphArrays
from fxshard.cost_model.parameter_bytes import WeightShard, cuts_of
from fxshard.frontend.workload import TracedWorkload


@dataclass(frozen=True)
class WeightReads:
    """Arrays by read, in running order. Those of bytes are by [read, tp_rank]."""

    weight: Array  # its row in `ParameterBytes`
    position: Array
    result: Array  # the position of the tensor that is computed with: the read's own, or that of its cast
    last_use: Array  # of that tensor, or of any view of it
    is_saved: Array  # for the backward pass
    result_bytes: Array
    decoding_bytes: Array  # the temporaries of decoding, besides the result

    def of_pieces(self, shares: Array) -> "WeightReads":
        """Return the reads of a share of each shard, by [weight, tp_rank]. Decoding may take as much room."""
        return replace(self, result_bytes=self.result_bytes * shares[self.weight])


def weight_reads(
    traced: TracedWorkload, shards: Mapping[str, WeightShard], graph: GraphArrays, on_cpu: bool
) -> WeightReads:
    """Return the reads of the workload's weights. The graph may read others too, which are left out."""
    rows = {name: row for row, name in enumerate(traced.weights)}
    position_of = {node: position for position, node in enumerate(graph.nodes)}
    reads = [
        node for node in graph.boundaries.reads if info(node).stored is Stored.WEIGHT and node.target in rows
    ]
    result = np.array([position_of[_cast_of(read) or read] for read in reads], int)
    result_bytes, temporaries = np.zeros((2, len(reads), graph.tp))
    for index, read in enumerate(reads):
        name, itemsize = str(read.target), int(graph.itemsize[result[index]])
        shape, cuts = traced.weights[name].shape, cuts_of(shards.get(name))
        shares = [1 if dim is None else count(ranges) / shape[dim] for dim, ranges in cuts]
        result_bytes[index] = np.prod(shape) * itemsize * np.array(shares)
        if encoding := traced.encodings.get(name):
            temporaries[index] = [decoding_bytes(encoding, shape, *cut, itemsize, on_cpu) for cut in cuts]
    last_use = graph.positions
    np.maximum.at(last_use, graph.storage, graph.last_use)
    return WeightReads(
        weight=np.array([rows[str(read.target)] for read in reads], int),
        position=np.array([position_of[read] for read in reads], int),
        result=result,
        last_use=last_use[result],
        is_saved=np.isin(result, graph.saved.item),
        result_bytes=result_bytes,
        decoding_bytes=temporaries,
    )


def _cast_of(read: Node) -> Node | None:
    """Return the cast to a narrower dtype that is all that a read is used for, as under autocast."""
    if len(read.users) != 1:
        return None
    (user,) = read.users
    is_cast = user.target is aten.to.dtype and value(user).dtype.is_floating_point
    return user if is_cast and value(user).dtype.itemsize < value(read).dtype.itemsize else None
