"""Under torchrun: rewrites a rank's graph so that its all-reduces copy less, and run beside other work.

    forward    An all-reduce starts when its operand is made, and is waited for at its first use.
               It sums in place, if nothing else has that operand.
    backward   Projections of one input sum its gradient while their weights' gradients are computed.

The ranks of a tensor group differ in their ops where a shard is empty. So the order of the collectives
follows only from the positions of the nodes, which are the same on all of them.
"""

import operator
from collections.abc import Callable

from torch.fx import Graph, Node

from fxshard.core import collectives, ops
from fxshard.core.graph import aten
from fxshard.core.local_graph import WeightFeed, local_info, set_local_info
from fxshard.runtime.backends import overlapped

# Each gives a new tensor, which autograd does not save.
_MAKE_NEW_TENSORS = {
    aten.linear.default, aten.matmul.default, aten.mm.default, aten.addmm.default, aten.add.Tensor,
    ops.embedding_range,
}  # fmt: skip


def overlap_collectives(graph: Graph, joins_projections: bool) -> None:
    """Rewrite a graph in place. Joined projections give their input's and weights' gradients in one pass."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.find_nodes(op="call_function", target=collectives.all_reduce):
        _split_all_reduce(node, position.__getitem__)
    if joins_projections:
        for node in graph.find_nodes(op="call_function", target=collectives.copy_to_tensor_group):
            _join_projections(node)


def _split_all_reduce(node: Node, position_of: Callable[[Node], int]) -> None:
    graph, operand, node_info = node.graph, node.all_input_nodes[0], local_info(node)
    node.args = *node.args, _is_spare(operand)
    node.target = overlapped.all_reduce
    if node_info.region is not None or not node.users:
        return
    first_user = min(node.users, key=position_of)
    if len(operand.users) == 1 and _is_outside_regions(operand) and operand.next.target is not ops.restore:
        operand.append(node)
    if node.next is not first_user and _is_outside_regions(first_user):
        with graph.inserting_before(first_user):
            wait = graph.call_function(overlapped.wait, (node,))
        set_local_info(wait, node_info)
        node.replace_all_uses_with(wait, lambda user: user is not wait)
        node.target = overlapped.start_all_reduce


def _is_outside_regions(node: Node) -> bool:
    """Return whether a node is an op that is not recomputed."""
    return local_info(node).module is not None and local_info(node).region is None


def _is_spare(node: Node) -> bool:
    """Return whether a node's only user may write to its result."""
    if len(node.users) != 1:
        return False
    if node.target is aten.reshape.default:
        return _is_spare(node.all_input_nodes[0])
    return node.target in _MAKE_NEW_TENSORS


def _join_projections(copy: Node) -> None:
    """Only siblings are joined, such as the query, key and value. Others' results would be kept too long."""
    linears = list(copy.users)
    if not linears or not all(_is_plain_projection(linear, copy) for linear in linears):
        return
    if len({str(local_info(linear).module).rpartition(".")[0] for linear in linears}) > 1:
        return
    parameters = [x for linear in linears for x in (*linear.args[1:], None)[:2]]
    for parameter in parameters:
        if isinstance(parameter, Node):
            _move_before(parameter, copy)
    copy.target, copy.args = overlapped.projections, (*copy.args, *parameters)
    for index, linear in enumerate(linears):
        linear.target, linear.args = operator.getitem, (copy, index)


def _is_plain_projection(node: Node, x: Node) -> bool:
    if node.target is not aten.linear.default or node.args[0] is not x or node.kwargs:
        return False
    region = local_info(x).region
    parameters = [each for each in node.args[1:] if isinstance(each, Node)]
    return local_info(node).region == region and all(_is_weight(each, region) for each in parameters)


def _is_weight(node: Node, region: int | None) -> bool:
    """Return whether a node is a plain weight, or a cast of one that is made in a region."""
    if node.target is aten.to.dtype and local_info(node).region == region:
        node = node.all_input_nodes[0]
    return isinstance(local_info(node).feed, WeightFeed)


def _move_before(node: Node, anchor: Node) -> None:
    if node > anchor:
        for operand in node.all_input_nodes:
            _move_before(operand, anchor)
        anchor.prepend(node)
