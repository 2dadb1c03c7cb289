"""The shardings on both sides of a boundary between widths. core/cross_mesh.py moves the elements."""

from collections.abc import Mapping

from torch.fx import Graph, Node

from fxshard.core import collectives, ops
from fxshard.core.cross_mesh import cross_mesh, crossing_sharding
from fxshard.core.graph import Info, info, operands
from fxshard.core.sharding import REPLICATE, Shard, Sharding, set_sharding, sharding_of
from fxshard.passes.reshard import Resharder


def depart(senders: Resharder, x: Node) -> Node:
    """Return a tensor in a sharding that can cross, with no summands in its value or its gradient."""
    return senders.reshard(x, crossing_sharding(sharding_of(x)))


def arrive(receivers: Resharder, sent: Mapping[Node, Node]) -> dict[Node, Node]:
    """Add each tensor that was sent, whole on every rank. Both dicts are by the traced node."""
    received = {
        x: receivers.add(cross_mesh, (x,), Info(info(x).value, info(x).module), REPLICATE)
        for x in dict.fromkeys(sent.values())
    }
    return {traced: received[x] for traced, x in sent.items()}


def receive_only_shards(graph: Graph) -> None:
    """Where ranks only take their shards of a tensor that they receive, have them receive those shards.

    That saves the gather of the value and the all-reduce of the gradient, as at a boundary inside an MLP.
    """
    for received in graph.find_nodes(op="call_function", target=cross_mesh):
        steps = _steps_to_a_shard(received)
        if steps and _can_cross_as(sharding_of(operands(received)[0]), sharding_of(steps[-1])):
            set_sharding(received, sharding_of(steps[-1]))
            steps[-1].replace_all_uses_with(received)
            for step in reversed(steps):
                graph.erase_node(step)


def _steps_to_a_shard(x: Node) -> list[Node]:
    """Return the nodes that take a shard of a replicated tensor, if nothing else uses it."""
    steps = []
    while len(x.users) == 1:
        (x,) = x.users
        steps.append(x)
        if x.target is not collectives.copy_to_tensor_group:
            return steps if x.target is ops.take else []
    return []


def _can_cross_as(sent: Sharding, wanted: Sharding) -> bool:
    if not isinstance(wanted, Shard) or crossing_sharding(wanted) != wanted:
        return False
    return not isinstance(sent, Shard) or sent.dim == wanted.dim
