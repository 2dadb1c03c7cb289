"""Dropout inside a compiled part, with the mask that the rank's own seed gives.

The compiler's random numbers depend on how it fuses each rank's graph, so ranks that share a tensor could
drop different elements. Here the mask is one op that it can't look into, and a function of its key alone. So
recomputation draws it again too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph

from fxshard.core import ops
from fxshard.core.graph import aten, named
from fxshard.core.ops.seeding import seeded


def draw_by_key(graph: Graph) -> None:
    """Put `dropout` in place of each seeding, dropout and restoring in a rank's graph."""
    for node in graph.find_nodes(op="call_function", target=aten.dropout.default):
        reseed, restore, arguments = node.prev, node.next, named(node)
        is_seeded = reseed.target is ops.reseed and restore.target is ops.restore
        if not is_seeded or not isinstance(arguments["p"], int | float):
            continue
        with graph.inserting_before(reseed):
            key = graph.call_function(key_of, reseed.args[1:])
        node.target, node.args, node.kwargs = dropout, (arguments["input"], float(arguments["p"]), key), {}
        graph.erase_node(restore)
        graph.erase_node(reseed)


def key_of(*numbers: int) -> Tensor:
    """Return what `ops.reseed` takes as a tensor on the host, which is compiled once for all values."""
    return torch.tensor(numbers, device="cpu")


def dropout(x: Tensor, p: float, key: Tensor) -> Tensor:
    return x * _kept(key, x.shape, p, x.dtype, x.device) * (1 / (1 - p) if p < 1 else 0.0)


@torch.library.custom_op("fxshard::kept_by_dropout", mutates_args=())
def _kept(key: Tensor, size: Sequence[int], p: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with seeded(device, *key.tolist()):
        return torch.dropout(torch.ones(size, dtype=dtype, device=device), p, True) != 0


@_kept.register_fake
def _(key: Tensor, size: Sequence[int], p: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.bool, device=device)
