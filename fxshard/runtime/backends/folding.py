"""Constant folding: what follows from a call's sizes and the model's buffers alone is computed once.

That is a table of rotary angles, say, or of relative positions. Sizes are symbols and buffers may change, so
the values are worked out in a call, and kept for the later ones that have the same operands.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxshard.core.graph import ancestors, leaves, may_draw, results
from fxshard.core.local_graph import (
    CacheFeed,
    ConstantFeed,
    DeviceFeed,
    InputFeed,
    KeepingFeed,
    ReceivedFeed,
    SizeFeed,
    WeightFeed,
    local_info,
)
from fxshard.core.torch_private import OpOverload, schema, share_storage, writes_to
from fxshard.passes.recompute import outline

# What a stage's function keeps between calls, which no plan budgets. Larger tensors are computed each time.
MOST_KEPT_BYTES = 2**20
_LEAST_OPS = 3  # Fewer take less time than comparing their operands does.
_VARYING = WeightFeed | KeepingFeed | InputFeed | ReceivedFeed | CacheFeed


def constant_ops(graph: Graph) -> set[Node]:
    """Return the ops of a rank's graph that can be folded.

    A result that no weight or input has a part in may be a view of one of them, and the caller may write
    to it. So all that leads to such a result is left out.
    """
    known: set[Node] = set()
    varying: set[Node] = set()
    for node in graph.nodes:
        feed, operands = local_info(node).feed, node.all_input_nodes
        is_known = node.op == "call_function" and known.issuperset(operands) and _is_pure(node)
        if is_known or isinstance(feed, SizeFeed | DeviceFeed | ConstantFeed):
            known.add(node)
        elif isinstance(feed, _VARYING) or not varying.isdisjoint(operands):
            varying.add(node)
    returned = ancestors(node for node in results(graph) if node not in varying)
    return {node for node in known - returned if _is_op(node) and local_info(node).region is None}


def _is_op(node: Node) -> bool:
    """Feeds and the arithmetic on sizes come from no module."""
    return local_info(node).module is not None


def _is_pure(node: Node) -> bool:
    if not _is_op(node):
        return True
    if not isinstance(node.target, OpOverload) or may_draw(node.target, node.args, node.kwargs):
        return False
    return bool(node.users) and not schema(node.target).is_mutable


def fold(graph: Graph, constant: Collection[Node], callables: dict[str, Any]) -> None:
    """Replace each run of consecutive `constant` ops by one call, which is added to the `callables`."""
    runs = [run for run in _runs(graph, constant) if len(run) >= _LEAST_OPS]
    for run in runs:
        module, inputs, outputs = outline(run)
        name = f"folded_{len(callables)}"
        callables[name] = Folded(module.forward, MOST_KEPT_BYTES // len(runs))
        with graph.inserting_before(run[-1]):
            call = graph.call_function(operator.call, (graph.create_node("get_attr", name), *inputs))
            for position, output in enumerate(outputs):
                output.replace_all_uses_with(graph.call_function(operator.getitem, (call, position)))
        for node in reversed(run):
            graph.erase_node(node)


def _runs(graph: Graph, constant: Collection[Node]) -> Iterator[list[Node]]:
    """Only feeds and arithmetic lie between the ops of a run, so no tensor lives longer than it did."""
    computing = (node for node in graph.nodes if _is_op(node) or _takes_any(node, constant))
    return (list(run) for is_constant, run in groupby(computing, constant.__contains__) if is_constant)


def _takes_any(node: Node, nodes: Collection[Node]) -> bool:
    return any(operand in nodes for operand in node.all_input_nodes)


class _Seen:
    """Tells whether an operand is as it was in an earlier call."""

    def __init__(self, operand: object) -> None:
        self._writes = writes_to(operand) if isinstance(operand, Tensor) else 0
        self._operand = operand.clone() if isinstance(operand, Tensor) and operand.is_cpu else operand

    def is_like(self, operand: object) -> bool:
        """On the CPU values are compared, since a write through `.data` leaves no other sign.

        A buffer's copy on a device is made anew when the buffer has changed, so the host need not wait.
        """
        seen = self._operand
        if not (isinstance(seen, Tensor) and isinstance(operand, Tensor)):
            return type(seen) is type(operand) and seen == operand
        if seen.is_cpu and operand.is_cpu:
            return seen.dtype == operand.dtype and not operand.requires_grad and torch.equal(seen, operand)
        return seen is operand and writes_to(operand) == self._writes


class _Kept(NamedTuple):
    operands: list[_Seen]
    outputs: Sequence[Tensor]
    writes: list[int]  # to each output, which a module that can't be traced may add to


class Folded:
    """Computes some tensors, or returns the last call's if the operands are the same."""

    def __init__(self, compute: Callable[..., Sequence[Tensor]], most_bytes: int) -> None:
        self._compute, self._most_bytes = compute, most_bytes
        self._kept: _Kept | None = None

    def __call__(self, *operands: object) -> Sequence[Tensor]:
        key = (*operands, torch.is_inference_mode_enabled())  # whose tensors autograd can't save
        kept = self._kept
        if kept and all(map(_Seen.is_like, kept.operands, key)) and _writes(kept.outputs) == kept.writes:
            return kept.outputs
        outputs = self._compute(*operands)
        can_keep = self._can_keep(_tensors(operands), _tensors(outputs))
        self._kept = _Kept(list(map(_Seen, key)), outputs, _writes(outputs)) if can_keep else None
        return outputs

    def _can_keep(self, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
        """A view of a buffer is not kept, since it would change with that buffer."""
        return (
            sum(x.untyped_storage().nbytes() for x in (*operands, *outputs)) <= self._most_bytes
            and not any(x.requires_grad for x in operands)
            and not any(share_storage(output, operand) for output in outputs for operand in operands)
        )


def _tensors(values: Sequence[object]) -> list[Tensor]:
    return [x for x in leaves(values) if isinstance(x, Tensor)]


def _writes(outputs: Sequence[Tensor]) -> list[int]:
    return list(map(writes_to, _tensors(outputs)))
