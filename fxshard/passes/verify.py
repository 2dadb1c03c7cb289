"""The IR's invariants, phase by phase. Each `check_` function raises BrokenInvariant at the first fault."""

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NoReturn

import networkx as nx
import sympy
from torch.fx import Graph, GraphModule, Node

from fxshard.core.cross_mesh import crossing_sharding
from fxshard.core.graph import (
    BATCH,
    Device,
    ResultRole,
    Trace,
    has_info,
    info,
    is_differentiable,
    leaves,
    requiring_grad,
    results,
    shape,
    value,
)
from fxshard.core.local_graph import local_info
from fxshard.core.mesh import MeshAxis
from fxshard.core.positions import counts_own_positions
from fxshard.core.ranges import merged
from fxshard.core.reshards import CONTEXT_RESHARDS, FORWARD_COLLECTIVES, TENSOR_RESHARDS, Reshard
from fxshard.core.sharding import (
    REPLICATE,
    AnyShard,
    BatchShard,
    Partial,
    PartialGrad,
    PerRank,
    Replicate,
    Routed,
    Shard,
    SymbolicShard,
    has_sharding,
    in_parts,
    is_disjoint,
    outer_size,
    sharding_of,
)
from fxshard.core.sizes import symbols
from fxshard.passes.dataflow import dependency_graph
from fxshard.passes.microbatch import Microbatched
from fxshard.passes.pipeline import StageGraph, crosses_stages
from fxshard.passes.printer import format_node
from fxshard.passes.reshard import Group
from fxshard.passes.sections import changes_width, section_of, width_at
from fxshard.passes.to_local import RankGraph


class BrokenInvariant(AssertionError):
    """A pass has made a graph that is not valid. This is a bug in fxshard, and not in the model."""


def _broken(invariant: str, node: Node | None = None) -> NoReturn:
    raise BrokenInvariant(f"{invariant}\n    {format_node(node)}" if node else invariant)


# Every phase.


def check_order(graph: Graph) -> None:
    """Every operand is an earlier node of the same graph."""
    defined: set[Node] = set()
    for node in graph.nodes:
        if not defined.issuperset(node.all_input_nodes):
            try:
                cycle = nx.find_cycle(dependency_graph(graph.nodes), node)
            except nx.NetworkXNoCycle:
                _broken("An operand must be an earlier node of the same graph.", node)
            _broken(f"The graph must have no cycle, but has one of {len(cycle)} nodes.", cycle[0][0])
        defined.add(node)


def check_trace(trace: Trace) -> None:
    """Check what holds from the tracer's graph until `to_local`."""
    check_order(trace.graph)
    *nodes, output = trace.graph.nodes
    if output.op != "output" or len(results(trace.graph)) != len(trace.roles):
        _broken("The graph must end by returning one tensor for each role.")
    for node in nodes:
        if not has_info(node):
            _broken("Every node must have an Info.", node)
        node_info = info(node)
        if (node.op == "get_attr") != (node_info.stored is not None):
            _broken("The attributes, and no other nodes, must read a stored tensor.", node)
        if node_info.parameter_free and not all(info(x).parameter_free for x in node.all_input_nodes):
            _broken("A parameter-free node must have only parameter-free operands.", node)
        if node_info.value is None and any(user.target is not operator.getitem for user in node.users):
            _broken("Only getitem may use an op that has several results.", node)
        if node.kwargs and any(isinstance(arg, Node) for arg in leaves(list(node.kwargs.values()))):
            _broken("A tensor must not be passed by keyword.", node)


# After `divide_batch`.


def check_microbatched(microbatch: Microbatched) -> None:
    check_trace(microbatch.trace)
    graph_results = results(microbatch.trace.graph)
    if len(microbatch.merges) != len(graph_results):
        _broken("Every result must say how it is merged.")
    for node, merge in zip(graph_results, microbatch.merges):
        dims_with_rows = [dim for dim, size in enumerate(shape(node)) if BATCH in symbols(size)]
        if dims_with_rows != ([merge.dim] if isinstance(merge, BatchShard) else []):
            _broken("A result must have the microbatch's rows in the dim that is joined, and no other.", node)


# After `divide_context`.


def check_context_divided(own: Trace) -> None:
    check_trace(own)
    for node in own.graph.nodes:
        if node.op != "output" and info(node).value and sum(map(counts_own_positions, shape(node))) > 1:
            _broken("A tensor must have a rank's own positions in at most one dim.", node)
        if reshard := CONTEXT_RESHARDS.get(node.target):
            for x, kind in (node.all_input_nodes[0], reshard.takes), (node, reshard.gives):
                if any(map(counts_own_positions, shape(x))) != (kind is SymbolicShard):
                    _broken(
                        "This collective must take and give positions as the table of reshards says.", node
                    )
    for node in results(own.graph):
        if any(map(counts_own_positions, shape(node))):
            _broken("A result must have all positions.", node)


# After `propagate_shardings`.


def check_sharded(trace: Trace, tp: int) -> None:
    check_trace(trace)
    requires_grad = requiring_grad(trace.graph, _may_be_trained) if trace.grad else set()
    *nodes, _ = trace.graph.nodes
    for node in nodes:
        if not has_sharding(node) or sharding_of(node).axis is not MeshAxis.TP:
            _broken("Every node must have a sharding along the tensor group's axis.", node)
        if isinstance(shard := sharding_of(node), AnyShard):
            _check_shard(node, shard, width_at(node, tp))
        if changes_width(node):
            _check_width_change(node, node in requires_grad)
            continue
        if any(
            section_of(x) is not section_of(node) and not _fits_any_width(x) for x in node.all_input_nodes
        ):
            _broken("A tensor must go through cross_mesh before ranks of another width use it.", node)
        if node.target in TENSOR_RESHARDS:
            _check_reshard(node, TENSOR_RESHARDS[node.target], node in requires_grad)
        else:
            for operand in node.all_input_nodes:
                _check_operand(node, operand, operand in requires_grad)
    for node, role in zip(results(trace.graph), trace.roles):
        sharding = sharding_of(node)
        if isinstance(sharding, PartialGrad) and node not in requires_grad:
            continue  # Without a gradient, that is Replicate.
        allowed = (Replicate, Shard, PartialGrad) if role is ResultRole.CACHE else (Replicate,)
        if not isinstance(sharding, allowed):
            _broken("A result must be replicated. Only a cache entry may stay sharded.", node)


def _may_be_trained(source: Node) -> bool:
    return not info(source).parameter_free and is_differentiable(value(source).dtype)


def _fits_any_width(node: Node) -> bool:
    return not crosses_stages(node) and isinstance(sharding_of(node), Replicate)


def _check_width_change(node: Node, requires_grad: bool) -> None:
    shardings = [sharding_of(x) for x in (*node.all_input_nodes, node)]
    for sharding in shardings:
        is_replicated = isinstance(sharding, PartialGrad) and not requires_grad
        if sharding != crossing_sharding(sharding) and not is_replicated:
            _broken("What crosses between widths must be replicated, or in disjoint shards.", node)
    if len({sharding.dim for sharding in shardings if isinstance(sharding, Shard)}) > 1:
        _broken("Shards on both sides of a boundary between widths must be of one dim.", node)


def _check_reshard(node: Node, reshard: Reshard, requires_grad: bool) -> None:
    have, want = sharding_of(node.all_input_nodes[0]), sharding_of(node)
    # Without a gradient, PartialGrad is Replicate.
    is_alike = isinstance(have, PartialGrad) and not requires_grad and reshard.takes is Replicate
    if not reshard.leads(REPLICATE if is_alike else have, want):
        takes, gives = (getattr(kind, "__name__", "Shard") for kind in (reshard.takes, reshard.gives))
        _broken(f"This collective must turn {takes} into {gives}.", node)
    shards = [side for side in (have, want) if isinstance(side, AnyShard)]
    if reshard.needs_disjoint_shards and not all(map(is_disjoint, shards)):
        _broken("This collective's shards must be disjoint.", node)
    if len(shards) == 2 and shards[0].dim == shards[1].dim:
        _broken("An all-to-all must lead from one dim to another.", node)


def _check_shard(node: Node, shard: AnyShard, tp: int) -> None:
    if len(shard.ranges) != tp or not _has_every_index(shard):
        _broken("A Shard must have ranges for each rank, which together are the whole factor.", node)
    tensor = info(node).value
    if tensor and not (
        0 <= shard.dim < len(tensor.shape) and outer_size(shard, tensor.shape[shard.dim]) is not None
    ):
        _broken("A Shard's n * inner must divide one of the tensor's dims.", node)


@lru_cache(maxsize=1 << 10)
def _has_every_index(shard: AnyShard) -> bool:
    parts, by_rank = in_parts(shard)
    return merged(span for ranges in by_rank for span in ranges) == ((0, parts),)


def _check_operand(node: Node, operand: Node, requires_grad: bool) -> None:
    """Check that an op which is no collective may take an operand with its sharding."""
    result = sharding_of(node)
    match sharding_of(operand):
        case Replicate() if requires_grad and not isinstance(result, Replicate):
            _broken(
                "A replicated tensor that requires grad must go through copy_to_tensor_group before a "
                "sharded op uses it, or each rank has only a summand of its gradient.",
                node,
            )
        case PartialGrad() if requires_grad and isinstance(result, Replicate):
            _broken(
                "A PartialGrad tensor that requires grad must go through keep_first_gradient before a "
                "replicated op uses it, or its gradient is counted once for each rank.",
                node,
            )
        case Partial() if not isinstance(result, Partial):
            _broken("A partial sum must go through all_reduce, or stay partial.", node)
        case Shard() if isinstance(result, Replicate):
            _broken("A shard must go through all_gather before a replicated op uses it.", node)
        case SymbolicShard() as shares if not (
            isinstance(result, SymbolicShard) and (result.n, result.parts) == (shares.n, shares.parts)
        ):
            _broken("Shares of the positions must be gathered, unless the op keeps them apart.", node)
        case Shard() if isinstance(result, SymbolicShard):
            _broken("A shard must go through all_to_all before an op on shares uses it.", node)
        case Routed() if not isinstance(result, Routed | Partial):
            _broken("Routed rows must stay routed until a layer of experts sums them.", node)


# After `split_stages`.


def check_stages(trace: Trace, stages: Sequence[StageGraph]) -> None:
    graph_results = results(trace.graph)
    arriving: tuple[Node, ...] = ()
    for number, stage in enumerate(stages):
        received = stage.received
        if number and stage.tp != stages[number - 1].tp:
            if not all(map(changes_width, received)):
                _broken(f"Stage {number} has another width, so it must receive only cross_mesh nodes.")
            received = tuple(node.all_input_nodes[0] for node in received)
        if received != arriving:
            _broken(f"Stage {number} must receive what the stage before it sends, in the same order.")
        available = set(stage.received)
        for node in stage.nodes:
            if not available.issuperset(node.all_input_nodes):
                _broken(f"Stage {number} must receive or compute each operand before it uses it.", node)
            if width_at(node, stage.tp) != stage.tp and not _fits_any_width(node):
                _broken(f"Stage {number} must run only what was sharded for its width.", node)
            if node in stage.regions and node.target in FORWARD_COLLECTIVES:
                _broken("A recomputed region must not communicate.", node)
            available.add(node)
        for node in (*stage.sent, *(graph_results[i] for i in stage.results)):
            if node not in available:
                _broken(f"Stage {number} must have what it sends or returns.", node)
        arriving = stage.sent
    if arriving:
        _broken("The last stage must send nothing.")
    if sorted(i for stage in stages for i in stage.results) != list(range(len(graph_results))):
        _broken("Each result must be returned by exactly one stage.")
    times_computed = Counter(node for stage in stages for node in stage.nodes)
    for node in trace.graph.nodes:
        if (
            node.op != "output"
            and crosses_stages(node)
            and times_computed[node] != int(not changes_width(node))
        ):
            _broken("A node that depends on a weight must be on exactly one stage.", node)


# After `to_local`, and again after `outline_regions`.


def check_rank_graph(rank: RankGraph, stage: StageGraph) -> None:
    check_order(rank.graph)
    for node in rank.graph.nodes:
        if node.op in ("placeholder", "get_attr") and local_info(node).feed is None:
            _broken("Every placeholder and attribute must have a Feed.", node)
        args = leaves([node.args, list(node.kwargs.values())])
        if any(isinstance(arg, (PerRank, Group, Device, sympy.Basic)) for arg in args):
            _broken("No argument may stand for another value any more.", node)
    if len(results(rank.graph)) != len(stage.sent) + len(stage.results):
        _broken("A rank must return what its stage sends, and then the stage's results.")
    chunked = {node for run in stage.chunked_runs for node in run.nodes}
    if _communication(rank.graph.nodes) != _communication(x for x in stage.nodes if x not in chunked):
        _broken("Every rank must run all of its stage's collectives, in the stage's order.")
    for region in rank.callables.values():
        if isinstance(region, GraphModule):
            check_order(region.graph)


def _communication(nodes: Iterable[Node]) -> list[object]:
    return [node.target for node in nodes if node.target in FORWARD_COLLECTIVES]
