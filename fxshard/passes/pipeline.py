"""Pipeline parallelism: where a graph can be cut, and its parts once the weights have their stages.

Each read of a weight or a cache entry is an anchor. Between two anchors of different stages the cut goes
where the fewest bytes cross. What depends on no weight never crosses: each stage makes its own.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from torch.fx import Node

from fxshard.core import collectives
from fxshard.core.graph import (
    ResultRole,
    Stored,
    Trace,
    ancestors,
    aten,
    info,
    nominal_elements,
    operands,
    results,
)
from fxshard.core.plan import Placement
from fxshard.core.ranges import count
from fxshard.core.sharding import Shard, sharding_of
from fxshard.passes.experts import stored_weight

NEVER = 2**100  # the width of what should not cross: a weight, a cache entry, an op's bundle of results


@dataclass(frozen=True)
class Boundaries:
    nodes: tuple[Node, ...]
    reads: tuple[Node, ...]
    starts: tuple[int, ...]  # for each anchor, the position at which a stage that begins with it starts
    widths: tuple[int, ...]  # bytes that cross there, at nominal sizes


@dataclass(frozen=True)
class StageGraph:
    """What one stage runs."""

    start: int | None  # its first position in the graph, if it has any
    nodes: tuple[Node, ...]
    received: tuple[Node, ...]
    sent: tuple[Node, ...]
    results: tuple[int, ...]  # which of the graph's results it returns, after what it sends
    regions: dict[Node, int]  # the nodes that are recomputed, by the region that they are in


def crosses_stages(node: Node) -> bool:
    return node.op != "placeholder" and not info(node).parameter_free


def storage(node: Node) -> Node:
    while info(node).alias:
        node = operands(node)[0]
    return node


def find_boundaries(trace: Trace, ranks: int) -> Boundaries:
    *nodes, _ = trace.graph.nodes
    position = {node: i for i, node in enumerate(nodes)}
    cached = {storage(x) for x, role in zip(results(trace.graph), trace.roles) if role is ResultRole.CACHE}
    changes = [0] * (len(nodes) + 1)
    for i, node in enumerate(nodes):
        last = max((position.get(user, i) for user in node.users), default=i)
        if last > i and crosses_stages(node):
            width = NEVER if cached and storage(node) in cached else _width(node, ranks)
            changes[i + 1] += width
            changes[last + 1] -= width
    widths = list(accumulate(changes))
    anchors = [i for i, node in enumerate(nodes) if info(node).stored in (Stored.WEIGHT, Stored.CACHE)]
    starts = [0] + [min(range(b, a, -1), key=widths.__getitem__) for a, b in pairwise(anchors)]
    starts = starts[: len(anchors)]
    return Boundaries(
        tuple(nodes), tuple(nodes[i] for i in anchors), tuple(starts), tuple(widths[i] for i in starts)
    )


def _width(node: Node, ranks: int) -> int:
    made, where = info(node).value, sharding_of(node)
    if made is None or info(storage(node)).stored or stored_weight(storage(node)):
        return NEVER
    whole = nominal_elements(made.shape) * made.dtype.itemsize
    return whole * sum(map(count, where.ranges)) // where.n if isinstance(where, Shard) else whole * ranks


def find_blocks(gaps: Boundaries) -> list[int]:
    """Each anchor's recomputation block. One starts wherever the graph is narrower than around it."""
    widths = gaps.widths
    usable = [k for k, width in enumerate(widths) if width < NEVER]
    begins = {
        k
        for i, k in enumerate(usable[1:], 1)
        if (i == 1 or widths[k] < widths[usable[i - 1]])
        and all(widths[k] <= widths[j] for j in usable[i : i + 4])
    }
    return list(accumulate(int(k in begins) for k in range(len(widths))))


def by_position(gaps: Boundaries, of_anchors: Sequence[int]) -> list[int]:
    """A number for every node, from one for every anchor."""
    ends = (*gaps.starts[1:], len(gaps.nodes))
    spread = [number for number, a, b in zip(of_anchors, gaps.starts, ends) for _ in range(b - a)]
    return spread or [0] * len(gaps.nodes)


def find_regions(nodes: Sequence[Node], blocks: Sequence[object]) -> dict[Node, int]:
    """The runs of a block's nodes that are worth recomputing.

    They stop at collectives, so recomputation sends nothing, and no rank waits for another to do it.
    """
    runs: list[list[Node]] = [[]]
    for i, node in enumerate(nodes):
        sends = node.target in collectives.TOGETHER
        if sends or (i and blocks[i] != blocks[i - 1]):
            runs.append([])
        if node.op == "call_function" and not sends and not info(node).parameter_free:
            runs[-1].append(node)
    return {node: i for i, run in enumerate(runs) if any(map(_is_heavy, run)) for node in run}


def _is_heavy(node: Node) -> bool:
    if node.target in (aten.scaled_dot_product_attention.default, aten.softmax.int):
        return True
    return any(info(x).stored is Stored.WEIGHT and len(info(x).value.shape) > 1 for x in node.all_input_nodes)  # type: ignore[union-attr]


def _place_anchors(
    anchors: Sequence[Node], weights: Mapping[str, Placement], states: Mapping[str, int]
) -> list[tuple[int, int]]:
    """(stage, block) of each anchor. A graph other than the planned one may use a tied weight less often."""
    uses, seen = Counter(node.target for node in anchors), Counter[object]()
    options: list[list[tuple[int, int]]] = []
    for node in anchors:
        if info(node).stored is Stored.CACHE:
            options.append([(states[str(node.target)], -1)])
            continue
        placement = weights[str(node.target)]
        planned = list(zip(placement.stages, placement.blocks))
        options.append([planned[seen[node.target]]] if len(planned) == uses[node.target] else planned)
        seen[node.target] += 1
    chosen: list[tuple[int, int]] = []
    following = None
    for choices in reversed(options):  # as late as the next anchor allows
        following = max([c for c in choices if following is None or c[0] <= following[0]] or choices[:1])
        chosen.append(following)
    return chosen[::-1]


def split_stages(
    trace: Trace,
    ranks: int,
    stages: int,
    weights: Mapping[str, Placement],
    states: Mapping[str, int],
    recomputed: frozenset[int] = frozenset(),
) -> list[StageGraph]:
    """Tensors only pass forward, so a weight that is needed after its stage is sent there."""
    gaps = find_boundaries(trace, ranks)
    places = _place_anchors(gaps.reads, weights, states)
    stage_at = by_position(gaps, list(accumulate((stage for stage, _ in places), max)))
    block_at = by_position(gaps, [block for _, block in places])
    regions = find_regions(gaps.nodes, list(zip(stage_at, block_at))) if recomputed else {}
    again = {
        node: regions[node] for node, b in zip(gaps.nodes, block_at) if b in recomputed and node in regions
    }
    stage = {node: s for node, s in zip(gaps.nodes, stage_at) if crosses_stages(node)}
    stage |= {node: s for node, (s, _) in zip(gaps.reads, places)}
    own: list[list[Node]] = [[] for _ in range(stages)]
    crossing: list[list[Node]] = [[] for _ in range(stages + 1)]
    for node, s in stage.items():
        own[s].append(node)
        for later in range(s, max(stage.get(user, s) for user in (*node.users, node))):
            crossing[later + 1].append(node)
    ends = results(trace.graph)
    position = {node: i for i, node in enumerate(gaps.nodes)}
    parts = []
    for s in range(stages):
        returned = [i for i, x in enumerate(ends) if stage.get(x, stage_at[-1]) == s]
        wanted = [*(x for node in own[s] for x in node.all_input_nodes), *(ends[i] for i in returned)]
        nodes = sorted([*own[s], *ancestors(x for x in wanted if x not in stage)], key=position.__getitem__)
        start = stage_at.index(s) if s in stage_at else None
        parts.append(
            StageGraph(
                start, tuple(nodes), tuple(crossing[s]), tuple(crossing[s + 1]), tuple(returned), again
            )
        )
    return parts
