"""Quantities of a graph's nodes that depend on the sizes of a call, evaluated for all nodes at once."""

import copy
import math
from collections.abc import Hashable

import numpy as np

from fxshard.core.ranges import count
from fxshard.core.sharding import AnyShard, RankRanges, Sharding, in_parts
from fxshard.core.sizes import Size, Sizes, evaluate
from fxshard.cost_model.arrays import Array, rows_at, sum_by_index
from fxshard.passes.op_table import Amount


class SymbolicAmounts:
    """A quantity at each position: a sum of terms `constant * product(sizes) * the rank's fraction`.

    A graph has few distinct shapes and shards, so each is evaluated once.
    """

    def __init__(self, positions: int, tp: int) -> None:
        self._positions = positions
        self._shape_ids: dict[tuple[Size, ...], int] = {}
        self._shard_ids: dict[tuple[int, RankRanges], int] = {}
        self._fractions = [[1.0] * tp]  # by shard id and rank; id 0 is for what is not sharded
        self._terms: list[tuple[int, int, int, float]] = []
        self._products: dict[Hashable, Array] = {}  # of the shapes, by the sizes
        self._table = np.zeros((0, 4))  # the terms, converted when they are first evaluated

    def __bool__(self) -> bool:
        return bool(self._terms)

    def add(self, position: int, amount: Amount, sharding: Sharding | None = None) -> None:
        sizes, constant = amount
        shape_id = self._shape_ids.setdefault(sizes, len(self._shape_ids))
        self._terms.append((position, shape_id, self._shard_id(sharding), constant))

    def _shard_id(self, sharding: Sharding | None) -> int:
        if not isinstance(sharding, AnyShard):
            return 0
        key = parts, by_rank = in_parts(sharding)
        shard_id = self._shard_ids.setdefault(key, len(self._fractions))
        if shard_id == len(self._fractions):
            fractions = [count(ranges) / parts for ranges in by_rank]
            lacking = len(self._fractions[0]) - len(fractions)  # on a narrower stage of the same graph
            self._fractions.append(fractions + [0.0] * lacking)
        return shard_id

    def terms_by_position(self) -> list[tuple[Hashable, ...]]:
        """Return what is equal for two positions only if their quantities always are."""
        by_position: list[tuple[Hashable, ...]] = [()] * self._positions
        for term in self._terms:
            by_position[term[0]] += term[1:]
        return by_position

    def only(self, positions: Array) -> "SymbolicAmounts":
        """Return the quantity at these positions, which are numbered anew."""
        renumbered = {position: index for index, position in enumerate(positions.tolist())}
        selected = copy.copy(self)
        selected._positions, selected._table = len(positions), np.zeros((0, 4))
        selected._terms = [(renumbered[term[0]], *term[1:]) for term in self._terms if term[0] in renumbered]
        return selected

    def _elements(self, sizes: Sizes) -> Array:
        """Return the product of each shape."""
        key = len(self._shape_ids), *sizes.items()
        if key not in self._products:
            self._products[key] = np.array(
                [math.prod(max(float(evaluate(n, sizes)), 0) for n in dims) for dims in self._shape_ids]
            )
        return self._products[key]

    def at(self, sizes: Sizes) -> Array:
        """Return the quantity by [position, tp_rank], for these values of the symbols."""
        if len(self._table) != len(self._terms):
            self._table = np.array(self._terms, float)
        position, shape_id, shard_id = self._table[:, :3].T.astype(int)
        unsharded = self._elements(sizes)[shape_id] * self._table[:, 3]
        if len(self._fractions) == 1:  # nothing is sharded, so all ranks have the same
            of_one_rank = np.bincount(position, unsharded, self._positions).astype(float)
            return np.repeat(of_one_rank[None], len(self._fractions[0]), 0).T
        by_rank = unsharded[:, None] * rows_at(np.array(self._fractions), shard_id)
        return sum_by_index(position, by_rank, self._positions)
