"""Writes a static cache in place, so that its shards keep their addresses from one token to the next.

A trace is functional: it makes a new value of each cache entry that the model writes. In a call without
gradients a rank's graph may put that value where the old one was, once nothing else reads the old one.
"""

import operator
from collections.abc import Mapping
from functools import partial

from torch.fx import Graph, Node

from fxshard.core import ops
from fxshard.core.graph import TAKE_A_SHAPE, Stored, Trace, aten, info, results
from fxshard.core.local_graph import CacheFeed, feed_of
from fxshard.core.sharding import sharding_of

_WRITES = (aten.index_copy.default, aten.index_put.default)


def entries_in_place(trace: Trace, overwritten: Mapping[int, str]) -> dict[int, str]:
    """Return those of the cache entries that the model overwrites which the ranks overwrite too.

    They are given by the results of a sharded trace that have their new values.
    """
    may_run_twice = trace.graph.find_nodes(op="call_function", target=ops.batch_total)
    if trace.grad or may_run_twice:
        return {}
    reads: dict[str, list[Node]] = {}
    for node in trace.graph.find_nodes(op="get_attr"):
        if info(node).stored is Stored.CACHE:
            reads.setdefault(str(node.target), []).append(node)
    returned = results(trace.graph)
    return {
        result: name
        for result, name in overwritten.items()
        if name in reads and _is_only_use(returned[result], reads[name])
    }


def _is_only_use(new: Node, reads: list[Node]) -> bool:
    """Return whether the old entry serves for nothing but the new one, which writes some of its places.

    A full window is first rolled by one place.
    """
    steps = [new]
    while steps[-1].target in (*_WRITES, aten.roll.default, *TAKE_A_SHAPE):
        steps.append(steps[-1].all_input_nodes[0])
    if reads != steps[-1:] or sharding_of(steps[-1]) != sharding_of(new):
        return False
    return any(step.target in _WRITES for step in steps) and not any(len(x.users) > 1 for x in steps[1:])


def write_in_place(graph: Graph, entries: Mapping[int, str]) -> None:
    """Have a rank's graph overwrite some cache entries, which are given by their places among its outputs."""
    feeds, outputs = {feed_of(node): node for node in graph.find_nodes(op="placeholder")}, results(graph)
    for position, name in entries.items():
        old, new = feeds.get(CacheFeed(name)), outputs[position]
        if old is None:  # an earlier stage has the entry, and sends it
            continue
        if new.target is aten.index_copy.default and new.args[0] is old:
            new.target = aten.index_copy_.default
            continue
        with graph.inserting_after(new):
            copy = graph.call_function(aten.copy_.default, (old, new))
        new.replace_all_uses_with(copy, partial(operator.is_not, copy))
