"""What it changes in a graph's costs that the loss or an MLP runs in chunks of positions.

A run that is long enough for that is priced as one op, at its *anchor*. That is an MLP's last node, and the
last product of a loss, where its weights are at hand. The run's other tensors then take no memory of their
own, and the anchor's scratch space has

    the peak of one chunk, forward and backward + the sums of the weights' gradients, in float32

A summed loss needs that in its forward pass, and saves the gradients. Any other run needs it in its backward
pass, which runs it again.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import info, nominal_elements, operands, shape, value
from fxshard.core.ranges import count
from fxshard.core.sharding import Shard, sharding_of, work_sharding
from fxshard.core.sizes import Sizes
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.symbolic_amounts import SymbolicAmounts
from fxshard.passes.chunked_runs import ChunkedRun
from fxshard.passes.op_table import Buffer, Context, needs
from fxshard.passes.op_table.costs import accumulator_bytes


class Tables(NamedTuple):
    """Arrays by [position, tp_rank], which are zero outside the runs. Bytes are at the anchors."""

    chunk_length: Array
    most_whole: Array
    is_inside: Array  # its result exists only for a chunk
    is_summed: Array
    is_spared_recomputation: Array  # its region's recomputation stops before it
    forward_bytes: Array
    backward_bytes: Array
    bytes_by_position: Array  # in either pass, for each position of the whole run
    saved_bytes: Array
    summing_bytes: Array  # that each chunk moves to add to the weights' gradients


class Chunked(NamedTuple):
    """The changes at some sizes, by [position, tp_rank]. All are zero for a run that is short."""

    is_in_run: Array
    is_inside: Array
    is_summed: Array
    runs_again: Array
    is_spared_recomputation: Array
    forward_scratch_bytes: Array
    backward_scratch_bytes: Array
    saved_bytes: Array
    summing_bytes: Array


@dataclass(frozen=True)
class ChunkArrays:
    """The chunked runs of a graph."""

    lengths: SymbolicAmounts  # at each node of a run, how many positions a rank has
    tables: Tables

    def at(self, sizes: Sizes) -> Chunked:
        lengths, tables = self.lengths.at(sizes), self.tables
        is_long, is_summed = lengths > tables.most_whole, tables.is_summed > 0
        later_chunks = np.ceil(lengths / np.maximum(tables.chunk_length, 1)) - 1
        growing_bytes = lengths * tables.bytes_by_position
        return Chunked(
            is_in_run=is_long,
            is_inside=is_long & (tables.is_inside > 0),
            is_summed=is_long & is_summed,
            runs_again=is_long & ~is_summed,
            is_spared_recomputation=is_long & (tables.is_spared_recomputation > 0),
            forward_scratch_bytes=is_long * (tables.forward_bytes + growing_bytes),
            backward_scratch_bytes=is_long * (tables.backward_bytes + growing_bytes * ~is_summed),
            saved_bytes=is_long * tables.saved_bytes,
            summing_bytes=is_long * later_chunks * tables.summing_bytes,
        )

    def traits(self) -> Iterator[Sequence[Hashable]]:
        """Yield by position each thing in which two nodes that are otherwise alike may differ."""
        yield self.lengths.terms_by_position()
        yield [row.tobytes() for row in np.hstack(self.tables)]

    def only(self, positions: Array) -> "ChunkArrays":
        tables = Tables(*(table[positions] for table in self.tables))
        return replace(self, lengths=self.lengths.only(positions), tables=tables)


def anchor_of(run: ChunkedRun) -> Node:
    return run.products[-1] if run.reduction else run.last


def chunk_arrays(
    runs: Sequence[ChunkedRun],
    position: Mapping[Node, int],
    regions: Mapping[Node, int],
    tp: int,
    context: Context,
) -> ChunkArrays | None:
    """Return the arrays of some runs, given the nodes' positions and their recomputed regions."""
    if not runs:
        return None
    may_be_recomputed = {regions[run.last] for run in runs if run.last in regions}
    last_saver = {
        region: position[node]
        for node, region in regions.items()
        if region in may_be_recomputed and _saves_anything(node, context)
    }
    lengths = SymbolicAmounts(len(position), tp)
    tables = Tables(*np.zeros((len(Tables._fields), len(position), tp)))
    for run in runs:
        members = [position[node] for node in run.nodes]
        sharding = sharding_of(run.reduction.labels if run.reduction else run.last)
        divides_positions = isinstance(sharding, Shard) and sharding.dim < len(run.position_sizes)
        for member in members:
            lengths.add(member, (run.position_sizes, 1), sharding if divides_positions else None)
        tables.chunk_length[members], tables.most_whole[members] = run.chunk_length, run.most_whole
        tables.is_inside[members[:-1]], tables.is_summed[members] = True, run.is_summed
        if run.last in regions:
            tables.is_spared_recomputation[members] = last_saver.get(regions[run.last], 0) <= members[-1]
        _ChunkMemory(run, tp, context).write(tables, position[anchor_of(run)])
    return ChunkArrays(lengths, tables)


def _saves_anything(node: Node, context: Context) -> bool:
    if node not in context.requires_grad or info(node).alias:
        return False
    memory = needs(node, context)
    return bool(memory.saved or memory.internal_saved)


class _ChunkMemory:
    """Follows the tensors of one chunk, as `activation_memory` does those of a microbatch. All is by rank."""

    def __init__(self, run: ChunkedRun, tp: int, context: Context) -> None:
        self._run, self._tp, self._context = run, tp, context
        self._index = {node: index for index, node in enumerate(run.nodes)}
        self._last_use = {x: self._index[node] for node, taken in run.taken.items() for x in taken}
        self._trained = {  # with the index of the last node that uses each
            x: self._index[node]
            for node, taken in run.taken.items()
            for x in node.all_input_nodes
            if x not in taken and x in context.requires_grad
        }

    def write(self, tables: Tables, anchor: int) -> None:
        run, nothing = self._run, np.zeros(self._tp)
        gradient_bytes = sum((self._elements(x) * value(x).dtype.itemsize for x in self._trained), nothing)
        sum_bytes = sum((self._elements(x) * accumulator_bytes(x) for x in self._trained), nothing)
        forward_bytes, peak_bytes = self._peaks()
        # The graph's own costs have the weights' gradients, as saved or as they flow.
        working_bytes = peak_bytes + sum_bytes - gradient_bytes
        tables.summing_bytes[anchor] = gradient_bytes + 2 * sum_bytes
        for x, moves in run.inputs:
            copies = bool(moves) + (run.is_summed and x in self._context.requires_grad)
            tables.bytes_by_position[anchor] += copies * self._width_bytes(x)
        if run.is_summed:
            tables.forward_bytes[anchor], tables.saved_bytes[anchor] = working_bytes, gradient_bytes
        else:
            tables.forward_bytes[anchor], tables.backward_bytes[anchor] = forward_bytes, working_bytes

    def _peaks(self) -> tuple[Array, Array]:
        """Return the most that a chunk holds without gradients, and with them."""
        run, requires_grad = self._run, self._context.requires_grad
        saved: set[Node] = set()
        internal, without, peak = np.zeros((3, self._tp))
        for index, node in enumerate(run.nodes):
            memory, scratch, backward_scratch = needs(node, self._context), np.zeros(self._tp), 0.0 * peak
            if not self._is_view(node):
                scratch = self._buffer_bytes(memory.forward, node)
            if node in requires_grad and not self._is_view(node):
                saved.update(self._storage(x) for x in memory.saved)
                internal = internal + self._buffer_bytes(memory.internal_saved, node)
                backward_scratch = self._buffer_bytes(memory.backward, node)
            live = [x for x, last in self._last_use.items() if self._index.get(x, -1) < index <= last]
            alive = {*map(self._storage, live), self._storage(node)}
            without = np.maximum(without, self._made_bytes(alive) + scratch)
            flowing = [x for x in (*live, *([] if self._is_view(node) else [node])) if x in requires_grad]
            forward = self._made_bytes(saved | alive) + internal + scratch
            backward = self._made_bytes(saved) + internal + backward_scratch
            backward = backward + run.chunk_length * sum(map(self._width_bytes, flowing))
            for x, last in self._trained.items():
                backward = backward + (last >= index) * self._elements(x) * value(x).dtype.itemsize
            peak = np.maximum.reduce([peak, forward, backward])
        return without, peak

    def _is_view(self, node: Node) -> bool:
        return info(node).alias or node in self._run.moving

    def _storage(self, x: Node) -> Node:
        while x in self._index and self._is_view(x):
            x = operands(x)[0]
        return x

    def _made_bytes(self, tensors: set[Node]) -> Array:
        made = (self._width_bytes(x) for x in tensors if x in self._index)
        return self._run.chunk_length * sum(made, np.zeros(self._tp))

    def _width_bytes(self, x: Node) -> Array:
        """Return a tensor's bytes for one position. Those of labels, statistics and losses are left out."""
        if self._is_by_label(x):
            return np.zeros(self._tp)
        return self._width(x) * value(x).dtype.itemsize * self._fractions(x)

    def _is_by_label(self, x: Node) -> bool:
        run = self._run
        is_statistics = any(each.target is ops.class_statistics for each in (x, *x.all_input_nodes))
        return run.is_labels(x) or (run.reduction is not None and (x is run.last or is_statistics))

    def _width(self, x: Node) -> int:
        are_logits = self._run.reduction is not None and x in self._run.taken[self._run.last]
        return shape(x)[1 if are_logits else -1]

    def _buffer_bytes(self, buffers: Sequence[Buffer], node: Node) -> Array:
        source = operands(node)[0] if self._is_by_label(node) else node
        if self._is_by_label(source):
            return np.zeros(self._tp)
        positions = max(nominal_elements(shape(source)) / self._width(source), 1)
        total = np.zeros(self._tp)
        for buffer in buffers:
            nbytes = nominal_elements(buffer.sizes) * buffer.element_bytes / positions
            total += nbytes * (self._fractions(source, of_work=True) if buffer.divided else 1)
        return self._run.chunk_length * total

    def _fractions(self, x: Node, of_work: bool = False) -> Array:
        """Return each rank's part of a position's features."""
        if of_work and (work := work_sharding(x)):
            return self._parts(work)
        sharding = sharding_of(x)
        return self._parts(
            sharding if isinstance(sharding, Shard) and sharding.dim == len(shape(x)) - 1 else None
        )

    def _elements(self, x: Node) -> Array:
        return nominal_elements(shape(x)) * self._parts(sharding_of(x))

    def _parts(self, sharding: object) -> Array:
        if not isinstance(sharding, Shard) or not isinstance(sharding.n, int):
            return np.ones(self._tp)
        parts = [count(ranges) / sharding.n for ranges in sharding.ranges]
        return np.array(parts + [0.0] * (self._tp - len(parts)))  # A narrower stage lacks some ranks.
