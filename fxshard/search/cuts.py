"""Chooses a pipeline's cuts, by dynamic programming over each stage's tables of costs.

A table is [first segment, how many more]; infinity marks a span that the stage can't take. A choice is
the list of the stages' first segments, and its step time is `sum(seconds) + max(pace)`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fxshard.cost_model.graph_arrays import Array

_ROUNDING = 1 + 1e-9
# Partial choices kept for each place. More than this many only arise from near ties in deep models.
MOST_LABELS = 48


@dataclass(frozen=True)
class StageTables:
    seconds: Array
    pace: Array
    sent: Array


def _following(table: Array) -> Array:
    """For each of a table's spans, the segment at which the next stage starts."""
    places, widest = table.shape
    return np.minimum(np.arange(places)[:, None] + np.arange(widest) + 1, places)


def _remaining(tables: Sequence[Array], combine: Callable[[Array, Array], Array]) -> list[Array]:
    """For each stage and first segment, the least that this stage and the later ones can cost."""
    rest = [np.append(np.full(len(tables[0]), np.inf), 0)]
    following = _following(tables[0])
    for table in reversed(tables):
        rest.append(np.append(combine(table, rest[-1][following]).min(1), np.inf))
    return rest[::-1]


def lowest_peak(tables: Sequence[Array]) -> float:
    """The least that the worst stage can have."""
    return float(_remaining(tables, np.maximum)[0][0])


def within(tables: Sequence[StageTables], allowed: Sequence[Array]) -> list[StageTables]:
    return [
        StageTables(*(np.where(ok, t, np.inf) for t in vars(each).values()))
        for each, ok in zip(tables, allowed)
    ]


def _cheapest(tables: Sequence[Array]) -> list[int]:
    rest, starts = _remaining(tables, np.add), [0]
    following = _following(tables[0])
    for table, after in zip(tables[:-1], rest[1:]):
        ends = following[starts[-1]]
        starts.append(int(ends[(table[starts[-1]] + after[ends]).argmin()]))
    return starts


def _evenest(tables: Sequence[Array]) -> list[int]:
    """Of the cheapest choices, one whose worst stage costs least. With one microbatch many are as cheap."""
    rest, following = _remaining(tables, np.add), _following(tables[0])
    tied = [
        np.where(table + after[following] <= least[:-1, None] * (1 + 1e-12), table, np.inf)
        for table, least, after in zip(tables, rest, rest[1:])
    ]
    peak = lowest_peak(tied)
    return _cheapest([np.where(table <= peak, table, np.inf) for table in tied])


def _along(tables: Sequence[Array], starts: Sequence[int]) -> Array:
    return np.array(
        [table[i, j - 1 - i] for table, i, j in zip(tables, starts, [*starts[1:], len(tables[0])])]
    )


def step_of(tables: Sequence[StageTables], starts: Sequence[int]) -> float:
    seconds, pace = [each.seconds for each in tables], [each.pace for each in tables]
    return float(_along(seconds, starts).sum() + _along(pace, starts).max())


def fastest(tables: Sequence[StageTables]) -> list[int] | None:
    pace = lowest_peak([each.pace for each in tables])
    if not np.isfinite(pace):
        return None
    level = _evenest([np.where(each.pace <= pace, each.seconds, np.inf) for each in tables])
    silent = [
        StageTables(each.seconds, each.pace, np.where(np.isfinite(each.pace), 0, np.inf)) for each in tables
    ]
    other = _best_by(silent, step_of(tables, level))
    # Of equally fast choices, the level one leaves the most room.
    return other if other and step_of(tables, other) * _ROUNDING < step_of(tables, level) else level


def quietest(tables: Sequence[StageTables], slack: float, most_seconds: float) -> list[int] | None:
    """The fewest bytes in at most `most_seconds`, with the slowest stage within `slack` of its least."""
    bound = lowest_peak([each.seconds for each in tables]) * (1 + slack) * _ROUNDING
    if not np.isfinite(bound):
        return None
    return _best_by(within(tables, [each.seconds <= bound for each in tables]), most_seconds)


def _best_by(tables: Sequence[StageTables], most_seconds: float) -> list[int] | None:
    """The fewest bytes and then the least time, keeping each partial choice that no other beats on all."""
    rest_s = _remaining([each.seconds for each in tables], np.add)
    rest_pace = _remaining([each.pace for each in tables], np.maximum)
    rest_sent = _remaining([each.sent for each in tables], np.add)
    quiet = _cheapest([each.sent for each in tables])
    most_sent = rest_sent[0][0] * _ROUNDING if step_of(tables, quiet) <= most_seconds else np.inf
    labels = np.array([[0.0, 0.0, rest_pace[0][0]]])  # bytes, seconds, pace
    paths, following = np.zeros((1, 1), int), _following(tables[0].sent)
    for stage, each in enumerate(tables, 1):
        at = paths[:, -1]
        ends = following[at]
        sent = np.round(labels[:, :1] + each.sent[at])
        seconds = labels[:, 1:2] + each.seconds[at]
        pace = np.maximum(np.maximum(labels[:, 2:], each.pace[at]), rest_pace[stage][ends])
        step = seconds + pace + rest_s[stage][ends]
        hopeful = np.isfinite(step) & (step <= most_seconds * _ROUNDING)
        source, width = np.nonzero(hopeful & (sent + rest_sent[stage][ends] <= most_sent + len(tables)))
        end = ends[source, width]
        if not len(end):
            return None
        found = np.stack([table[source, width] for table in (sent, seconds, pace)], 1)
        order = np.lexsort((step[source, width], found[:, 0], end))
        keep = np.concatenate(
            [_undominated(found, rows) for rows in np.split(order, np.flatnonzero(np.diff(end[order])) + 1)]
        )
        labels, paths = found[keep], np.column_stack([paths[source[keep]], end[keep]])
    return [int(start) for start in paths[0, :-1]]


def _undominated(labels: Array, rows: Array) -> Array:
    """`rows` come best first."""
    kept: list[int] = []
    while len(rows) and len(kept) < MOST_LABELS:
        kept.append(rows[0])
        rows = rows[(labels[rows] * _ROUNDING < labels[rows[0]]).any(1)]
    if len(rows):  # the fastest stays, so that a choice in time is never lost
        kept.append(rows[labels[rows, 1:].sum(1).argmin()])
    return np.array(kept, int)
