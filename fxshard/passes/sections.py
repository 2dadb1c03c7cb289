"""Sections of the pipeline: runs of stages that have one width. Most plans have only one.

Boundaries between sections are chosen before the graph is sharded. The sharded graph is still one graph,
whose width changes at each of them. There a `cross_mesh` node stands for each tensor as it is received.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from fxshard.core.cross_mesh import CrossMeshReshard, Side, cross_mesh
from fxshard.core.graph import Trace, operands, shape, value
from fxshard.core.sharding import Sharding, sharding_of
from fxshard.core.sizes import Sizes, concrete

_SECTION = "section"


class Place(NamedTuple):
    """Where the plan puts one read of a weight or a cache entry."""

    stage: int
    block: int


@dataclass(frozen=True, eq=False)
class Section:
    """Consecutive stages of one width, and their part of a graph that is not sharded yet."""

    stages: range
    tp: int
    stored: Mapping[str, Sharding]  # the shardings of the weights and cache entries that it reads
    nodes: tuple[Node, ...]
    received: tuple[Node, ...] = ()  # what earlier sections compute for this one, or for a later one
    places: tuple[Place, ...] = ()  # of its reads, in order

    @staticmethod
    def whole(trace: Trace, tp: int, stored: Mapping[str, Sharding]) -> "Section":
        """Return all of a graph as one section, for the search, which has not chosen stages yet."""
        *nodes, _ = trace.graph.nodes
        return Section(range(1), tp, stored, tuple(nodes))


def section_of(node: Node) -> Section | None:
    """Return the section of a node of the sharded graph, if that has several."""
    return node.meta.get(_SECTION)


def set_section(node: Node, section: Section) -> None:
    node.meta[_SECTION] = section


def width_at(node: Node, default: int) -> int:
    """Return how many ranks have a node of the sharded graph. In a graph of one section it is `default`."""
    section = section_of(node)
    return section.tp if section else default


def changes_width(node: Node) -> bool:
    return node.target is cross_mesh


def sides_of(received: Node) -> tuple[Side, Side]:
    """Return how the senders and the receivers have the tensor of a `cross_mesh` node."""
    source, target = (Side.of(sharding_of(x), width_at(x, 1)) for x in (*operands(received), received))
    return source, target


def reshard_of(received: Node, sizes: Sizes) -> CrossMeshReshard:
    """Return the way of a `cross_mesh` node's tensor at these sizes."""
    return CrossMeshReshard(concrete(shape(received), sizes), value(received).dtype, *sides_of(received))
