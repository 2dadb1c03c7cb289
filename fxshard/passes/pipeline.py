"""Pipeline parallelism: where a graph can have stage boundaries, and its stages once the weights have theirs.

Each read of a weight or a cache entry belongs to a stage. Between two reads of different stages, the boundary
goes where the fewest bytes cross. A parameter-free tensor never crosses, since each stage computes its own.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby, pairwise

from torch.fx import Node

from fxshard.core.graph import (
    Arg,
    ResultRole,
    Stored,
    Trace,
    aten,
    info,
    nominal_elements,
    operands,
    results,
    shape,
)
from fxshard.core.plan import Placement
from fxshard.core.ranges import count
from fxshard.core.request import NO_CHUNKING, Chunking
from fxshard.core.reshards import FORWARD_COLLECTIVES
from fxshard.core.sharding import Shard, Sharding, SymbolicShard, has_sharding, sharding_of, weight_sharding
from fxshard.passes.chunked_runs import ChunkedRun, find_runs, outside_losses
from fxshard.passes.dataflow import dependency_graph, needed_for
from fxshard.passes.experts import stored_weight
from fxshard.passes.sections import Place, Section, changes_width, section_of, width_at

NEVER = 2**100  # the width of what should not cross: a weight, a cache entry, an op's bundle of results
_BLOCK_LOOKAHEAD = 4  # A block starts only where none of this many boundaries, from there on, is narrower.
_NO_BLOCK = -1


@dataclass(frozen=True)
class Boundaries:
    """The candidates for stage boundaries. There is one before each read of a weight or a cache entry."""

    nodes: tuple[Node, ...]  # all but the output, so that a position is an index into these
    reads: tuple[Node, ...]
    starts: tuple[int, ...]  # for each read, the position at which a stage that begins with it starts
    widths: tuple[int, ...]  # the bytes that cross there, at nominal sizes


@dataclass(frozen=True)
class StageGraph:
    """What one stage runs."""

    tp: int
    start: int | None  # its first position in the graph, if it has any
    nodes: tuple[Node, ...]
    received: tuple[Node, ...]  # what the stage before sends or, if that has another width, its `cross_mesh`
    sent: tuple[Node, ...]
    results: tuple[int, ...]  # which of the graph's results it returns, after what it sends
    regions: dict[Node, int]  # the number of the region, for each node that is recomputed
    blocks: dict[Node, int]
    chunked_runs: tuple[ChunkedRun, ...] = ()
    # The arguments of `ops.deferring_linear`, for each product that it stands for.
    deferred: Mapping[Node, tuple[Arg, ...]] = field(default_factory=dict)


def crosses_stages(node: Node) -> bool:
    """Return whether a node is computed by one stage and sent on, and not by each stage that needs it."""
    return node.op != "placeholder" and not info(node).parameter_free


def _is_read(node: Node) -> bool:
    return info(node).stored in (Stored.WEIGHT, Stored.CACHE)


def storage(node: Node) -> Node:
    """Return the node whose memory this one is a view of, or else the node itself."""
    while info(node).alias:
        node = operands(node)[0]
    return node


def find_boundaries(trace: Trace, tp: int) -> Boundaries:
    """Find the narrowest place between each two reads. In a graph that is not sharded, `tp` is 1."""
    *nodes, _ = trace.graph.nodes
    widths = _widths(trace, nodes, tp)
    reads = [i for i, node in enumerate(nodes) if _is_read(node)]
    starts = [0] if reads else []
    for previous, read in pairwise(reads):
        starts.append(min(range(read, previous, -1), key=widths.__getitem__))  # Of equals, it is the latest.
    return Boundaries(
        tuple(nodes), tuple(nodes[i] for i in reads), tuple(starts), tuple(widths[i] for i in starts)
    )


def _widths(trace: Trace, nodes: Sequence[Node], tp: int) -> list[int]:
    """Return the bytes that would cross a boundary before each position."""
    position = {node: i for i, node in enumerate(nodes)}
    cached = {storage(x) for x, role in zip(results(trace.graph), trace.roles) if role is ResultRole.CACHE}
    changes = [0] * (len(nodes) + 1)
    for i, node in enumerate(nodes):
        last_use = max((position.get(user, i) for user in node.users), default=i)
        if last_use > i and crosses_stages(node):
            width = NEVER if cached and storage(node) in cached else _width(node, tp)
            changes[i + 1] += width
            changes[last_use + 1] -= width
    return list(accumulate(changes))


def _width(node: Node, tp: int) -> int:
    """Return the bytes that all ranks of a tensor group together would send for one tensor.

    Shares of the positions count as whole, so that sequence parallelism moves no boundary and no block.
    """
    tensor = info(node).value
    if tensor is None or info(storage(node)).stored or stored_weight(storage(node)):
        return NEVER
    nbytes = nominal_elements(tensor.shape) * tensor.dtype.itemsize
    if has_sharding(node) and isinstance(sharding := sharding_of(node), Shard):
        return nbytes * sum(map(count, sharding.ranges)) // sharding.n
    return nbytes * width_at(node, tp)


def find_blocks(boundaries: Boundaries) -> list[int]:
    """Return each read's recomputation block. One starts wherever the graph is narrower than around it."""
    usable = [read for read, width in enumerate(boundaries.widths) if width < NEVER]
    widths = [boundaries.widths[read] for read in usable]
    starts_block = [0] * len(boundaries.reads)
    for i in range(1, len(usable)):
        narrows = i == 1 or widths[i] < widths[i - 1]
        if narrows and widths[i] == min(widths[i : i + _BLOCK_LOOKAHEAD]):
            starts_block[usable[i]] = 1
    # A start that is wider than both of its neighbours is inside a layer, such as between two projections
    # that each have an adapter. A block that began there would keep all that crosses it.
    starts = [read for read, is_start in enumerate(starts_block) if is_start]
    for before, start, after in zip(starts, starts[1:], starts[2:]):
        if boundaries.widths[start] > max(boundaries.widths[before], boundaries.widths[after]):
            starts_block[start] = 0
    return list(accumulate(starts_block))


def by_position(boundaries: Boundaries, by_read: Sequence[int]) -> list[int]:
    """Return a number for every node, given one for every read."""
    if not boundaries.reads:
        return [0] * len(boundaries.nodes)
    spans = pairwise((*boundaries.starts, len(boundaries.nodes)))
    return [number for number, (start, stop) in zip(by_read, spans) for _ in range(start, stop)]


def find_regions(nodes: Sequence[Node], blocks: Sequence[object]) -> dict[Node, int]:
    """Number the runs of nodes within a block that are worth recomputing.

    They stop at collectives, so recomputation sends nothing, and no rank waits for another to do it.
    """
    runs: list[list[Node]] = [[]]
    for i, node in enumerate(nodes):
        communicates = node.target in FORWARD_COLLECTIVES
        if communicates or (i > 0 and blocks[i] != blocks[i - 1]):
            runs.append([])
        if node.op == "call_function" and not communicates and not info(node).parameter_free:
            runs[-1].append(node)
    return {node: number for number, run in enumerate(runs) if any(map(_saves_much, run)) for node in run}


def _saves_much(node: Node) -> bool:
    """Return whether a node is attention, or uses a weight matrix, or any weight on shares as norms do."""
    if node.target in (aten.scaled_dot_product_attention.default, aten.softmax.int):
        return True
    if has_sharding(node) and isinstance(sharding_of(node), SymbolicShard):
        return any(info(storage(x)).stored is Stored.WEIGHT for x in node.all_input_nodes)
    return any(info(x).stored is Stored.WEIGHT and len(shape(x)) > 1 for x in node.all_input_nodes)


def _place_reads(
    reads: Sequence[Node], weights: Mapping[str, Placement], cache_stages: Mapping[str, int]
) -> list[Place]:
    """Return each read's place. A graph other than the planned one may read a tied weight less often."""
    names = [str(read.target) for read in reads]
    total_reads, earlier_reads = Counter(names), Counter[str]()
    options: list[list[Place]] = []
    for read, name in zip(reads, names):
        if info(read).stored is Stored.CACHE:
            options.append([Place(cache_stages[name], _NO_BLOCK)])
            continue
        planned = list(map(Place, weights[name].stages, weights[name].blocks))
        options.append([planned[earlier_reads[name]]] if len(planned) == total_reads[name] else planned)
        earlier_reads[name] += 1
    backwards: list[Place] = []
    for places in reversed(options):  # Each read goes as late as the next one allows.
        in_order = [place for place in places if not backwards or place.stage <= backwards[-1].stage]
        backwards.append(max(in_order, default=places[0]))
    return backwards[::-1]


def find_sections(
    trace: Trace,
    widths: Sequence[int],
    stored: Mapping[str, Sharding],
    weights: Mapping[str, Placement],
    cache_stages: Mapping[str, int],
) -> list[Section]:
    """Divide a graph that is not sharded yet where the stages' width changes.

    If it does, each weight has the ranges that its placement has for the width, whatever `stored` says.
    """
    runs = [list(stages) for _, stages in groupby(range(len(widths)), widths.__getitem__)]
    places = _place_reads(list(filter(_is_read, tuple(trace.graph.nodes)[:-1])), weights, cache_stages)
    if len(runs) == 1:
        whole = Section.whole(trace, widths[0], stored)
        return [replace(whole, stages=range(len(widths)), places=tuple(places))]

    boundaries = find_boundaries(trace, 1)
    stage_at = _stages_by_position(boundaries, places)
    stage_of = _computing_stages(boundaries, places, stage_at)
    entering, place_of = _entering(stage_of, len(widths)), dict(zip(boundaries.reads, places))
    sections = []
    for run in runs:
        stages, tp = range(run[0], run[-1] + 1), widths[run[0]]
        nodes = tuple(x for x, stage in zip(boundaries.nodes, stage_at) if stage_of.get(x, stage) in stages)
        names = {str(node.target) for node in nodes if info(node).stored is Stored.WEIGHT}
        shardings = {**stored, **{name: weight_sharding(weights[name].at_width(tp)) for name in names}}
        own_places = tuple(place_of[node] for node in nodes if node in place_of)
        sections.append(Section(stages, tp, shardings, nodes, tuple(entering[run[0]]), own_places))
    return sections


def _stages_by_position(boundaries: Boundaries, places: Sequence[Place]) -> list[int]:
    return by_position(boundaries, list(accumulate((place.stage for place in places), max)))


def _computing_stages(
    boundaries: Boundaries, places: Sequence[Place], stage_at: Sequence[int]
) -> dict[Node, int]:
    """Return the stage of each node that only one stage has. A read is on its own, wherever it stands."""
    stage_of = {node: stage for node, stage in zip(boundaries.nodes, stage_at) if crosses_stages(node)}
    return stage_of | {read: place.stage for read, place in zip(boundaries.reads, places)}


def _entering(stage_of: Mapping[Node, int], pp: int) -> list[list[Node]]:
    """Return what crosses the boundary before each stage, and an empty list for that after the last."""
    entering: list[list[Node]] = [[] for _ in range(pp + 1)]
    for node, stage in stage_of.items():
        last_stage = max((stage_of.get(user, stage) for user in node.users), default=stage)
        for later in range(stage + 1, last_stage + 1):
            entering[later].append(node)
    return entering


def _within_its_section(node: Node, stage: int) -> int:
    """Return the nearest stage of a node's section. What a section receives enters at its first."""
    section = section_of(node)
    if section is None:
        return stage
    return (
        section.stages[0] if changes_width(node) else min(max(stage, section.stages[0]), section.stages[-1])
    )


def split_stages(
    trace: Trace,
    sections: Sequence[Section],
    recomputed_blocks: frozenset[int] = frozenset(),
    chunking: Chunking = NO_CHUNKING,
) -> list[StageGraph]:
    """Divide a sharded graph into stages. A weight that is needed after its stage is sent there."""
    widths = [section.tp for section in sections for _ in section.stages]
    places = [place for section in sections for place in section.places]
    boundaries = find_boundaries(trace, widths[0])
    nodes = boundaries.nodes
    stage_at = list(map(_within_its_section, nodes, _stages_by_position(boundaries, places)))
    block_at = by_position(boundaries, [place.block for place in places])
    regions = _recomputed_regions(nodes, stage_at, block_at, recomputed_blocks)

    stage_of = _computing_stages(boundaries, places, stage_at)
    runs = [run for run in find_runs(nodes, chunking) if len({stage_of[x] for x in run.nodes}) == 1]
    regions = outside_losses(regions, runs)
    entering = _entering(stage_of, len(widths))
    computed: list[list[Node]] = [[] for _ in widths]
    arrivals: list[dict[Node, Node]] = [{} for _ in widths]  # each `cross_mesh`, by its operand
    for node, stage in stage_of.items():
        if changes_width(node):
            arrivals[stage][operands(node)[0]] = node
        else:
            computed[stage].append(node)

    graph_results = results(trace.graph)
    position = {node: i for i, node in enumerate(nodes)}
    computed_anywhere = dependency_graph(node for node in nodes if node not in stage_of)
    blocks = dict(zip(nodes, block_at))
    stages = []
    for stage, tp in enumerate(widths):
        returned = [i for i, x in enumerate(graph_results) if stage_of.get(x, stage_at[-1]) == stage]
        used = [x for node in computed[stage] for x in node.all_input_nodes]
        used += [graph_results[i] for i in returned]
        repeated = needed_for(computed_anywhere, {x for x in used if x not in stage_of})
        stages.append(
            StageGraph(
                tp=tp,
                start=stage_at.index(stage) if stage in stage_at else None,
                nodes=tuple(sorted([*computed[stage], *repeated], key=position.__getitem__)),
                received=tuple(arrivals[stage].get(x, x) for x in entering[stage]),
                sent=tuple(entering[stage + 1]),
                results=tuple(returned),
                regions=regions,
                blocks=blocks,
                chunked_runs=tuple(run for run in runs if stage_of[run.last] == stage),
            )
        )
    return stages


def _recomputed_regions(
    nodes: Sequence[Node], stage_at: Sequence[int], block_at: Sequence[int], recomputed_blocks: frozenset[int]
) -> dict[Node, int]:
    if not recomputed_blocks:
        return {}
    regions = find_regions(nodes, list(zip(stage_at, block_at)))
    return {
        node: regions[node]
        for node, block in zip(nodes, block_at)
        if block in recomputed_blocks and node in regions
    }
