"""Makes the graphs of a stage's ranks in this process into one function, where they take turns op by op."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from fxshard.core import collectives, ops
from fxshard.core.graph import aten, drop_dead, results
from fxshard.core.local_graph import (
    CacheFeed,
    CallableFeed,
    DeviceFeed,
    Feed,
    KeepingFeed,
    LocalInfo,
    ReceivedFeed,
    WeightFeed,
    local_info,
    set_local_info,
)
from fxshard.core.torch_private import mortal_graph_module
from fxshard.passes.propagate.positions import gathers_again
from fxshard.passes.recompute import outline_regions
from fxshard.passes.to_local import RankGraph
from fxshard.runtime.backends import joint_chunks, joint_collectives, joint_routes, peer_copies
from fxshard.runtime.backends.folding import constant_ops, fold

# torch's bindings take the same arguments, at a fraction of the overhead. That shows in decoding.
_BINDINGS: dict[object, Callable[..., torch.Tensor]] = {
    aten.add.Tensor: torch.add,
    aten.mul.Tensor: torch.mul,
    aten.neg.default: torch.neg,
    aten.reshape.default: torch.reshape,
    aten.permute.default: torch.permute,
    aten.cat.default: torch.cat,
    aten.linear.default: nn.functional.linear,
    aten.matmul.default: torch.matmul,
    aten.rsqrt.default: torch.rsqrt,
    aten.pow.Tensor_Scalar: torch.pow,
    aten.mean.dim: torch.mean,
}


@dataclass(frozen=True, eq=False)
class StageFunction:
    """`run` takes one list, with a value for each of `feeds`, and returns a list of outputs for each rank.

    It empties the entries of received tensors and cache entries, so that each is freed after its last use.
    """

    run: Callable[[list[Any]], list[list[Any]]]
    feeds: tuple[tuple[int, Feed], ...]  # each with its rank's key in `graphs`
    graph: Graph  # that `run` was compiled from
    saves_less: bool  # whether autograd is to keep something else in place of some tensors that it saves

    @cached_property
    def other_than_weights(self) -> list[tuple[int, int, Feed]]:
        """The few feeds that are no plain weights, each after its index and its rank's key."""
        return [
            (i, key, feed) for i, (key, feed) in enumerate(self.feeds) if not isinstance(feed, WeightFeed)
        ]


def lockstep(
    graphs: Mapping[int, RankGraph],
    wanted: Sequence[Sequence[bool]],
    grad: bool,
    cp: int = 1,
    folds_constants: bool = True,
) -> StageFunction:
    """Interleave graphs, those of `cp` tensor groups. The collectives of several become copies and sums.

    A graph's key is `cp_rank * tp + tp_rank`.
    `wanted` says which of each graph's outputs to compute. The others are None.
    """
    interleaver = _Interleaver(graphs, grad, cp)
    for turn in zip(*map(interleaver.ops_of, graphs), strict=True):
        interleaver.add_turn(turn)
    interleaver.graph.output(
        [
            [
                interleaver.copies[node] if is_wanted else None
                for node, is_wanted in zip(results(rank.graph), flags)
            ]
            for rank, flags in zip(graphs.values(), wanted)
        ]
    )
    drop_dead(interleaver.graph)
    if folds_constants:
        constant = {interleaver.copies[node] for rank in graphs.values() for node in constant_ops(rank.graph)}
        fold(interleaver.graph, constant, interleaver.callables)
    joined = outline_regions(RankGraph(interleaver.graph, interleaver.callables))
    if len(graphs) > 1 or interleaver.graph.find_nodes(op="call_function", target=ops.dispatch):
        for call in joined.graph.find_nodes(op="call_function", target=ops.recompute):
            region, *arguments = call.args
            with joined.graph.inserting_before(call):
                joint = joined.graph.call_function(
                    joint_collectives.recompute, (region, len(call.users), *arguments)
                )
            call.replace_all_uses_with(joint)
            joined.graph.erase_node(call)
    run, feeds = mortal_graph_module(joined.callables, joined.graph).forward, tuple(interleaver.feeds)
    saves_less = any(isinstance(x, KeepingFeed) for _, x in feeds) or any(
        map(gathers_again, next(iter(graphs.values())).graph.nodes)
    )
    return StageFunction(run, feeds, joined.graph, grad and saves_less)


def _take(values: list[Any], index: int) -> Any:
    value, values[index] = values[index], None
    return value


class _Interleaver:
    """Copies the ranks' nodes into one graph, a turn at a time."""

    def __init__(self, graphs: Mapping[int, RankGraph], grad: bool, cp: int) -> None:
        self.graphs, self.grad, self.tp = graphs, grad, len(graphs) // cp
        self.graph = Graph()
        self.values = self.graph.placeholder("values")
        self.copies: dict[Node, Node] = {}
        self.callables: dict[str, Any] = {}
        self.feeds: dict[tuple[int, Feed], Node] = {}

    def ops_of(self, tp_rank: int) -> Iterator[list[Node]]:
        """Yield a rank's ops, as many on every rank. Its feeds and arithmetic are copied on the way.

        A random op stays together with its seeding, since ranks may share a device and its generator.
        """
        together: list[Node] = []
        for node in self.graphs[tp_rank].graph.nodes:
            node_info = local_info(node)
            if node_info.feed is not None:
                self.copies[node] = self._read(tp_rank, node_info.feed)
            elif node_info.module is not None:  # only ops have one, and no arithmetic on sizes
                together.append(node)
                if together[0].target is not ops.reseed or node.target is ops.restore:
                    yield together
                    together = []
            elif node.op != "output":
                self._copy(node)

    def add_turn(self, by_rank: Sequence[list[Node]]) -> None:
        """Add one op of every rank. A context group whose shards are empty skips its collective."""
        tp = self.tp
        if tp > 1 and by_rank[0][0].target in joint_collectives.JOINT:
            for first in range(0, len(by_rank), tp):
                self._add_collective([node for (node,) in by_rank[first : first + tp]], first)
            return
        if len(by_rank) > 1 and by_rank[0][0].target is ops.in_chunks:
            self._add_chunked_run([node for (node,) in by_rank])
            return
        for context_group in (by_rank[tp_rank::tp] for tp_rank in range(tp)):
            if len(context_group) > 1 and context_group[0][0].target in joint_routes.JOINT:
                self._add_joint(joint_routes.JOINT[context_group[0][0].target], [x for (x,) in context_group])
                continue
            for node in chain.from_iterable(context_group):
                self._copy(node)

    def _copy(self, node: Node) -> None:
        copy = self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)
        copy.target = _BINDINGS.get(node.target, node.target)

    def _read(self, tp_rank: int, feed: Feed) -> Node:
        if isinstance(feed, CallableFeed):
            name = f"rank_{tp_rank}_{feed.name}"
            self.callables[name] = self.graphs[tp_rank].callables[feed.name]
            return self.graph.create_node("get_attr", name)
        if (tp_rank, feed) not in self.feeds:
            read = _take if isinstance(feed, ReceivedFeed | CacheFeed) else operator.getitem
            self.feeds[tp_rank, feed] = self.graph.call_function(read, (self.values, len(self.feeds)))
        return self.feeds[tp_rank, feed]

    def _add_chunked_run(self, nodes: list[Node]) -> None:
        """The ranks take turns within each chunk too."""
        names = [str(node.all_input_nodes[0].target) for node in nodes]
        name, by_rank = (
            f"together_{names[0]}",
            [x.callables[own] for x, own in zip(self.graphs.values(), names)],
        )
        self.callables[name] = joint_chunks.in_turns(by_rank, self.tp)
        arguments = torch.fx.map_arg([node.args[1:] for node in nodes], self.copies.__getitem__)
        outputs = self._call(
            nodes[0], joint_chunks.in_chunks, self.graph.create_node("get_attr", name), arguments
        )
        self.copies |= {node: self._call(node, operator.getitem, outputs, i) for i, node in enumerate(nodes)}

    def _add_collective(self, nodes: list[Node], first_rank: int) -> None:
        """Add a collective of the tensor group that starts at a key of `graphs`."""
        target = nodes[0].target
        if self.grad or target is not collectives.all_gather:
            only_sums = target is collectives.all_reduce and not self.grad
            self._add_joint(peer_copies.all_reduce if only_sums else joint_collectives.JOINT[target], nodes)
            return
        # Without a backward pass, only the ranks that go on with the whole tensor are sent the shards.
        gathering = self._call_with_all(peer_copies.all_gather, nodes)
        for rank, node in enumerate(nodes, first_rank):
            self.copies[node] = self.graph.call_method(
                "whole_on", (gathering, self._read(rank, DeviceFeed()))
            )

    def _add_joint(self, collective: Callable[..., Any], nodes: list[Node]) -> None:
        outputs = self._call_with_all(collective, nodes)
        self.copies |= {node: self._call(node, operator.getitem, outputs, i) for i, node in enumerate(nodes)}

    def _call_with_all(self, function: Callable[..., Any], nodes: list[Node]) -> Node:
        """Call a function with all ranks' operands of a collective, and its settings."""
        operands = [self.copies[node.all_input_nodes[0]] for node in nodes]
        settings = torch.fx.map_arg(nodes[0].args[1:-1], self.copies.__getitem__)  # between tensor and group
        return self._call(nodes[0], function, operands, *settings)

    def _call(self, beside: Node, function: Callable[..., Any], *args: Any) -> Node:
        node = self.graph.call_function(function, args)
        set_local_info(node, LocalInfo(region=local_info(beside).region))
        return node
