"""Sums and maxima over every run of consecutive segments of a graph, all at once.

A segment is the stretch between two neighbouring candidates for a stage boundary, so a stage is a run of
them. A table is by [first segment, last segment, tp_rank]. Its entries below the diagonal mean nothing.
"""

import numpy as np

from fxshard.cost_model.arrays import Array, Uses, rows_at, sum_by_index


class Segments:
    """The segments that begin at the positions `starts`, of a graph with so many `positions`."""

    def __init__(self, starts: Array, positions: int) -> None:
        self.starts, self.count = starts, len(starts)
        self.stops = np.append(starts[1:], positions)
        self.of_position = np.cumsum(np.bincount(starts, minlength=positions)[:positions]) - 1

    def total(self, by_position: Array) -> Array:
        """Return the table of each run's sum, as a difference of prefix sums."""
        by_segment = np.add.reduceat(by_position, self.starts, 0)
        if not by_segment.any():
            return self.zeros(by_segment.shape[1])
        through = np.cumsum(by_segment, 0)
        return through[None] - (through - by_segment)[:, None]

    def maximum(self, table: Array) -> Array:
        """Return the table whose entry `[first, last]` is the most of `table[first, first..last]`."""
        is_run = np.triu(np.ones((self.count, self.count), bool))[..., None]
        return np.maximum.accumulate(np.where(is_run, table, 0), 1)

    def at_start(self, by_position: Array) -> Array:
        """Return the table of the value at each run's first position."""
        return self._spread(by_position[self.starts][:, None])

    def at_stop(self, by_position: Array) -> Array:
        """Return the table of the value at the position after each run's last."""
        return self._spread(by_position[self.stops][None])

    def first_uses(self, uses: Uses) -> Uses:
        """Return each item's first use in each segment, sorted by item and then by position."""
        positions = len(self.of_position)
        uses = Uses(*np.divmod(np.sort(uses.item * positions + uses.position), positions))
        item_and_segment = uses.item * self.count + self.of_position[uses.position]
        return uses.select(np.diff(item_and_segment, prepend=-1) != 0)

    def total_used(self, uses: Uses, by_item: Array) -> Array:
        """Return the table of the sum over the items that a run uses, each counted once.

        A use counts for the runs in which it is the item's first: those that start after its previous use.
        """
        item, position = self.first_uses(uses)
        segment = self.of_position[position]
        was_used_before = np.diff(item, prepend=-1) == 0
        earliest_first = np.where(was_used_before, np.roll(segment, 1) + 1, 0)
        return self._sum_rectangles(earliest_first, segment, segment, rows_at(by_item, item))

    def total_contained(self, first_segment: Array, last_segment: Array, by_item: Array) -> Array:
        """Return the table of the sum over the items whose first and last uses are both in a run."""
        return self._sum_rectangles(np.zeros_like(first_segment), first_segment, last_segment, by_item)

    def _sum_rectangles(
        self, earliest_first: Array, latest_first: Array, earliest_last: Array, amounts: Array
    ) -> Array:
        """Add each amount to a rectangle of the table, by marking its corners and taking prefix sums."""
        if not amounts.any():
            return self.zeros(amounts.shape[1])
        side = self.count
        entries = (side + 1) * side
        corners = sum_by_index(earliest_first * side + earliest_last, amounts, entries)
        corners -= sum_by_index((latest_first + 1) * side + earliest_last, amounts, entries)
        return np.maximum(corners.reshape(side + 1, side, -1)[:-1].cumsum(0).cumsum(1), 0)

    def _spread(self, table: Array) -> Array:
        return np.broadcast_to(table, (self.count, self.count, table.shape[-1]))

    def zeros(self, ranks: int) -> Array:
        return self._spread(np.zeros(ranks))
