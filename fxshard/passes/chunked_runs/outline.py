"""Makes a chunked run one call in a rank's graph, of a module that takes any number of positions.

In that module each tensor keeps its number of dims, so that the ops' arguments still hold. All positions are
in the last dim but one.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import Target

from fxshard.core import ops
from fxshard.core.graph import Arg, aten, named, shape, value
from fxshard.core.torch_private import mortal_graph_module
from fxshard.passes.chunked_runs.run import ChunkedRun, Input
from fxshard.passes.microbatch.losses import MEAN, NO_REDUCTION


class Rank(NamedTuple):
    """What is needed of the builder of a rank's graph."""

    local: Callable[[Arg], Arg]  # gives an argument as that graph has it
    shape_of: Callable[[Node], list[Arg]]  # of the rank's part of a tensor
    call: Callable[[Target, tuple[Arg, ...]], Node]  # adds an op
    attribute: Callable[[GraphModule], Node]  # adds a module


def add_run(run: ChunkedRun, rank: Rank) -> Node:
    """Add a run to a rank's graph, and return its result."""
    layers = _Layers(run, rank)
    by_position = [_by_position(run, each, rank) for each in run.inputs]
    reduction, dtype = run.reduction, value(run.last).dtype
    settings = rank.attribute(layers.module()), run.chunk_length, run.most_whole, run.is_summed
    result_shape = rank.shape_of(reduction.labels if reduction else run.last)
    result = rank.call(ops.in_chunks, (*settings, result_shape, dtype, by_position, list(layers.whole)))
    if reduction is None or reduction.kind == NO_REDUCTION:
        return result
    labels, class_weights = rank.local((reduction.labels, reduction.class_weights))
    is_mean = reduction.kind == MEAN
    return rank.call(ops.reduce_losses, (result, labels, class_weights, is_mean, reduction.ignore_index))


def _by_position(run: ChunkedRun, source: Input, rank: Rank) -> Node:
    """Return an input with the positions that the run's result has, and with one dim for them."""
    x = rank.local(source.tensor)
    if run.is_labels(source.tensor):
        return rank.call(aten.reshape.default, (x, [-1]))
    width = rank.shape_of(source.tensor)[-1]
    for move in source.moves:
        is_reshape = move.target is aten.reshape.default
        args = ([*rank.shape_of(move)[:-1], width],) if is_reshape else rank.local(move.args[1:])
        x = rank.call(move.target, (x, *args))
    return rank.call(aten.reshape.default, (x, [-1, width]))


class _Layers:
    """Builds the module of a run. It takes the run's inputs, and then the values of `whole`."""

    def __init__(self, run: ChunkedRun, rank: Rank) -> None:
        self._run, self._rank, self._graph = run, rank, Graph()
        self.whole: dict[Node, Node] = {}  # the placeholders, by their nodes in the rank's graph
        self._placeholders = [self._graph.placeholder(f"by_position_{i}") for i in range(len(run.inputs))]
        self._inputs = {
            each: x if run.is_labels(each.tensor) else self._shaped_as(each.tensor, x)
            for each, x in zip(run.inputs, self._placeholders)
        }
        self._copies: dict[Node, Node] = {}
        for node in run.nodes:
            self._copies[node] = self._copy(node)
        self._graph.output((self._copies[run.last],))

    def module(self) -> GraphModule:
        return mortal_graph_module(nn.Module(), self._graph)

    def _shaped_as(self, tensor: Node, x: Node, ndim: int | None = None) -> Node:
        ones = [1] * ((ndim or len(shape(tensor))) - 2)
        return self._graph.call_function(
            aten.reshape.default, (x, [*ones, -1, self._rank.shape_of(tensor)[-1]])
        )

    def _copy(self, node: Node) -> Node:
        run = self._run
        if node in run.moving:  # The inputs have been moved in its place.
            (source,) = run.taken[node]
            are_logits = run.reduction is not None and node in run.taken[run.last]
            return self._shaped_as(
                source, self._argument(source, node), 2 if are_logits else len(shape(node))
            )
        args = node.args
        if node is run.last and run.reduction:
            args = _without_reduction(node)
        kwargs = {name: self._argument(arg, node) for name, arg in node.kwargs.items()}
        return self._graph.create_node("call_function", node.target, self._argument(args, node), kwargs)

    def _argument(self, arg: Arg, user: Node) -> Arg:
        taken = self._run.taken[user]
        if isinstance(arg, Node) and arg in taken:
            return self._copies[arg] if arg in self._copies else self._inputs[Input(arg, taken[arg])]
        if isinstance(arg, list | tuple):
            items = [self._argument(item, user) for item in arg]
            return items if isinstance(arg, list) else tuple(items)
        return map_arg(self._rank.local(arg), self._whole)

    def _whole(self, outer: Node) -> Node:
        if outer not in self.whole:
            with self._graph.inserting_after(self._placeholders[-1]):
                self.whole[outer] = self._graph.placeholder(f"whole_{len(self.whole)}")
            self._placeholders.append(self.whole[outer])
        return self.whole[outer]


def _without_reduction(loss: Node) -> tuple[Arg, ...]:
    """Return the arguments with which a cross-entropy gives the loss of each label."""
    if loss.target is ops.cross_entropy_of:
        return *loss.args[:2], NO_REDUCTION, *loss.args[3:]
    return tuple((named(loss) | {"reduction": NO_REDUCTION}).values())
