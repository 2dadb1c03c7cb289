"""The array operations that the whole cost model uses. A position is a node's index in running order.

A table by [position, tp_rank] is stored rank by rank, in Fortran's order. NumPy is several times slower where
the few ranks are its innermost loop.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Uses(NamedTuple):
    """A list of pairs, as two arrays: `item[i]`, such as a tensor or a weight, is used at `position[i]`."""

    item: Array
    position: Array

    @staticmethod
    def from_pairs(pairs: Sequence[tuple[int, int]]) -> "Uses":
        return Uses(*np.array(pairs, int).reshape(-1, 2).T)

    @staticmethod
    def join(*parts: "Uses") -> "Uses":
        return Uses(*np.concatenate(parts, axis=1))

    def select(self, which: Array) -> "Uses":
        """Return the pairs that a mask or an array of indices picks."""
        return Uses(self.item[which], self.position[which])

    def first_of_each_item(self) -> "Uses":
        return self.select(np.unique(self.item, return_index=True)[1])


def sum_by_index(index: Array, rows: Array, length: int) -> Array:
    """Return a table of `length` rows, in which `rows[i]` has been added to row `index[i]`."""
    return np.array([np.bincount(index, column, length) for column in rows.T], float).T


def rows_at(table: Array, index: Array) -> Array:
    """Return `table[index]`, stored rank by rank."""
    return table.T.take(index, 1).T


def filled(tables: int, rows: int, ranks: int, entry: float = 0.0) -> Array:
    """Return so many tables by [row, tp_rank], each stored rank by rank."""
    return np.full((tables, ranks, rows), entry).transpose(0, 2, 1)


def live_bytes(first: Array, last: Array, nbytes: Array) -> Array:
    """Return the bytes that are alive at each position, and at one more past the end.

    There is a tensor for each position. Tensor `i` has `nbytes[i]`, and lives from `first[i]` to `last[i]`.
    """
    length = len(nbytes) + 2
    changes = sum_by_index(first, nbytes, length) - sum_by_index(last + 1, nbytes, length)
    return np.maximum(np.cumsum(changes, 0), 0)[:-1]


def padded(rows: Sequence[Array]) -> Array:
    """Return arrays by tp_rank as one by [stage, tp_rank], with zeros beyond each stage's width."""
    table = np.zeros((len(rows), max(map(len, rows))))
    for stage, row in enumerate(rows):
        table[stage, : len(row)] = row
    return table


def masked(mask: Array, table: Array) -> Array:
    """Return a table with zeros in the rows that a mask leaves out."""
    return np.where(mask[:, None], table, 0.0)
