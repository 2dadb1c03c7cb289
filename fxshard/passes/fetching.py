"""Where a stage fetches the weights that are not plain, and in which dtype. All its ranks do that alike."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import torch
from torch.fx import Node

from fxshard.core.encoding import encoded_bytes
from fxshard.core.graph import Stored, aten, info, value
from fxshard.core.keeping import buckets
from fxshard.core.ops.fetching import Bucket
from fxshard.core.plan import Placement
from fxshard.core.ranges import count
from fxshard.passes.pipeline import StageGraph, crosses_stages


@dataclass(frozen=True)
class Fetch:
    """How one read of a weight is served."""

    placement: Placement
    bucket: int
    position: int  # in the bucket
    dtype: torch.dtype  # that the read gives, which is its cast's if that is made on the way
    region: int | None  # that it is recomputed with


@dataclass(frozen=True)
class Fetches:
    """The fetches of one stage."""

    buckets: tuple[Bucket, ...] = ()
    by_read: dict[Node, Fetch] = field(default_factory=dict)
    casts: frozenset[Node] = frozenset()  # that the reads before them have made already


def plan_fetches(
    stage: StageGraph, weights: Mapping[str, Placement], results: Sequence[Node], dispatched: Container[Node]
) -> Fetches:
    """Cut a stage's reads of weights that are not plain into buckets, but for those that are dispatched."""
    reads = [
        node
        for node in stage.nodes
        if info(node).stored is Stored.WEIGHT and not weights[str(node.target)].keeping.is_plain
        if node not in dispatched
    ]
    if not reads:
        return Fetches()
    widest_bytes = [_widest_bytes(read, weights[str(read.target)]) for read in reads]
    by_bucket: dict[int, list[Node]] = defaultdict(list)
    for read, number in zip(reads, buckets([stage.blocks[read] for read in reads], widest_bytes)):
        by_bucket[number].append(read)

    places, leaving = Places(stage), {*stage.sent, *results}
    found, by_read, casts = [], {}, set[Node]()
    for number, its_reads in by_bucket.items():
        by_name: dict[str, list[Node]] = defaultdict(list)
        for read in its_reads:
            by_name[str(read.target)].append(read)
        dtypes = []
        for position, (name, same) in enumerate(by_name.items()):
            cast_dtype = None if leaving.intersection(same) else _cast_on_the_way(same, weights[name])
            dtypes.append(cast_dtype or value(same[0]).dtype)
            for read in same:
                by_read[read] = Fetch(weights[name], number, position, dtypes[-1], places.region_at(read))
                casts.update(read.users if cast_dtype else ())
        is_resident = tuple(weights[name].keeping.keeps_whole_shard for name in by_name)
        is_recomputed = places.region_at(its_reads[0]) is not None
        found.append(
            Bucket(tuple(by_name), tuple(dtypes), is_resident, *places.span(its_reads), is_recomputed)
        )
    return Fetches(tuple(found), by_read, frozenset(casts))


def _widest_bytes(read: Node, placement: Placement) -> float:
    """Return the stored bytes of the tensor group's largest shard."""
    shape, dim, encoding = placement.shape, placement.dim, placement.keeping.encoding
    if encoding:
        return max(encoded_bytes(encoding, shape, dim, ranges) for ranges in placement.ranges or [()])
    share = 1 if dim is None else max(map(count, placement.ranges)) / max(shape[dim], 1)
    return prod(shape) * value(read).dtype.itemsize * share


def _cast_on_the_way(reads: Sequence[Node], placement: Placement) -> torch.dtype | None:
    """Return the narrower dtype in which alone a weight is used, as under autocast.

    A fetch in that dtype moves fewer bytes, and leaves autograd no cast to keep. A working copy in floats is
    there already, so it is cast as a plain weight is.
    """
    users = [user for read in reads for user in read.users]
    if placement.keeping.keeps_whole_shard and not placement.keeping.encoding:
        return None
    if any(user.target is not aten.to.dtype for user in users):
        return None
    dtypes = {value(user).dtype for user in users}
    if len(dtypes) != 1:
        return None
    (dtype,) = dtypes
    return dtype if dtype.is_floating_point and dtype.itemsize < value(reads[0]).dtype.itemsize else None


class Places:
    """The positions of a stage's nodes, and of its recomputed regions."""

    def __init__(self, stage: StageGraph) -> None:
        self._stage = stage
        self._position = {node: position for position, node in enumerate(stage.nodes)}
        self._regions: dict[int, list[int]] = defaultdict(list)
        self._runs_at = {node: run.last for run in stage.chunked_runs for node in run.nodes}
        for node, position in self._position.items():
            if node in stage.regions:
                self._regions[stage.regions[node]].append(position)

    def region_at(self, read: Node) -> int | None:
        """Return the region of the first op after a read, which the read's own ops can join."""
        for position in range(self._position[read], len(self._stage.nodes)):
            node = self._stage.nodes[position]
            if node.op == "call_function" and crosses_stages(node):
                return self._stage.regions.get(node)
        return None

    def span(self, reads: Sequence[Node]) -> tuple[int, int]:
        """Return the first and the last position at which the backward pass may need some reads."""
        users = [user for read in reads for user in read.users if user in self._position]
        users += [self._runs_at[user] for user in users if user in self._runs_at]
        positions = [self._position[node] for node in (*reads, *users)]
        regions = {*map(self.region_at, reads), *map(self._stage.regions.get, users)}
        for region in regions:
            if region is not None:
                positions += self._regions[region]
        return min(positions), max(positions)
