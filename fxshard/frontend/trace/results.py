"""Decides which of the values that a model returns are results of the graph, and where the rest come from."""

from enum import StrEnum
from typing import NamedTuple

import torch
from torch.fx import Node

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.graph import ResultRole, aten, info, operands
from fxshard.core.sizes import Size
from fxshard.frontend.trace.call import Call
from fxshard.frontend.trace.proxy_tensor import ProxyTensor, read, root_of
from fxshard.frontend.trace.pytree import Leaf
from fxshard.frontend.trace.recorder import symbolic, viewed_operand
from fxshard.frontend.trace.run_model import Run


class NoLoss(FxshardError):
    """A training step was asked of a call that returns no loss."""


class SourceKind(StrEnum):
    """Where a value that the model returns comes from."""

    RESULT = "result"  # the graph computes it
    INPUT = "input"  # it is one of the call's leaves, unchanged
    SIZE = "size"  # it is a number that follows from the call's sizes


class LeafSource(NamedTuple):
    """How to get one leaf of what the model returns."""

    kind: SourceKind
    key: Size  # the position among the graph's results, that among the call's leaves, or an expression


def graph_results(
    run: Run, call: Call, returned: list[Leaf]
) -> tuple[list[tuple[Node, ResultRole]], list[LeafSource]]:
    """Return the graph's results with their roles, and the source of each leaf that the model returns."""
    positions: dict[tuple[Node, ResultRole], int] = {}
    sources = []
    unchanged = {id(twin): index for index, twin in enumerate(run.twins) if not getattr(twin, "writes", 0)}
    memory = _ResultMemory(run)
    for item, name, cached in returned:
        if not isinstance(item, torch.Tensor):
            sources.append(LeafSource(SourceKind.SIZE, symbolic(item)))
        elif id(item) in unchanged:
            sources.append(LeafSource(SourceKind.INPUT, unchanged[id(item)]))
        else:
            tensor = run.tracing.lift(item)
            if cached and not info(node := read(tensor)).parameter_free:
                result = memory.cache_entry_for(tensor, node), ResultRole.CACHE
            else:
                role = ResultRole.LOSS if name == "loss" or call.loss_only else ResultRole.OUTPUT
                result = memory.node_for(tensor), role
            sources.append(LeafSource(SourceKind.RESULT, positions.setdefault(result, len(positions))))
    return list(positions), sources


def overwritten_entries(
    run: Run, call: Call, returned: list[Leaf], sources: list[LeafSource]
) -> dict[int, int]:
    """Return the leaf of each cache entry that the model writes in place, by the result with its value."""
    leaves = {id(run.twins[leaf]): leaf for leaf in call.cache_shard_dims}
    return {
        source.key: leaves[id(item)]
        for (item, _, cached), source in zip(returned, sources)
        if cached and source.kind is SourceKind.RESULT and id(item) in leaves
    }


class _ResultMemory:
    """Gives results memory of their own wherever they have it in a real run.

    The graph leaves out copies and computes equal values once. That can't be seen inside it, but a caller
    may write to a result.
    """

    def __init__(self, run: Run) -> None:
        self._recorder = run.tracing.recorder
        self._inputs = {id(twin) for twin in run.twins}
        self._owners: dict[Node, int] = {}  # for a node that has memory, the first tensor that claimed it
        self._nodes: dict[int, tuple[ProxyTensor, Node]] = {}

    def node_for(self, tensor: ProxyTensor) -> Node:
        if id(tensor) not in self._nodes:
            node = read(tensor)
            if self._needs_copy(root_of(tensor), node):
                node = self._recorder.add(
                    aten.clone.default, (node,), {}, tensor.spec, parameter_free=info(node).parameter_free
                )
            self._nodes[id(tensor)] = tensor, node
        return self._nodes[id(tensor)][1]

    def cache_entry_for(self, tensor: ProxyTensor, node: Node) -> Node:
        """Return a cache entry's node. A copy of a part of a tensor must not keep all of that alive."""
        source = node
        while _may_be_view(source) and source.target not in (aten.slice.Tensor, aten.select.int):
            source = operands(source)[0]
        if tensor.root is not None or not _may_be_view(source):
            return node
        return self._recorder.call(aten.clone.default, (node,), {"memory_format": torch.contiguous_format})

    def _needs_copy(self, root: ProxyTensor, node: Node) -> bool:
        while _may_be_view(node):
            node = operands(node)[0]
        if node.op == "placeholder":
            return id(root) not in self._inputs or root.writes > 0
        is_one_of_several_views = viewed_operand(node) is not None
        if node.op == "get_attr" or is_one_of_several_views or (root.is_copy and not root.writes):
            return True
        return self._owners.setdefault(node, id(root)) != id(root)


def _may_be_view(node: Node) -> bool:
    """Return whether a node can be a view. A reshape, for one, is so only for some ranks and sizes."""
    if not isinstance(node.target, torch_private.OpOverload) or node.target is aten.to.dtype:
        return False
    return info(node).alias or any(result.alias_info for result in torch_private.schema(node.target).returns)


def loss_of(result: object) -> torch.Tensor:
    """Return the scalar loss in a model's result, or raise NoLoss."""
    loss = result.get("loss") if isinstance(result, dict) else getattr(result, "loss", result)
    loss = loss[0] if isinstance(loss, tuple | list) else loss
    if not isinstance(loss, torch.Tensor) or loss.dim():
        raise NoLoss("The model returned no loss. Pass labels, or return a scalar from forward().")
    return loss
