"""Partitions a chain of segments into stages, by dynamic programming over each stage's tables of costs.

A table is by [first segment, how many more segments], and infinity marks a run that the stage can't take. A
partition is the list of the stages' first segments. Its nominal step time (see `cost_model.step_time`) is

    sum of the stages' `seconds` + max of their `pace`

For a sum alone or a maximum alone, the least cost of the stages from `s` on, starting at segment `i`, is

    rest[s][i] = min over j of  combine(table[s][i, j], rest[s + 1][i + j + 1])

as in PipeDream's partitioner (Narayanan et al. 2019). Alpa (Zheng et al. 2022) minimises a sum plus a
maximum too, by trying each value of the maximum. Bytes are a third criterion here, so `_label_search` keeps a
Pareto front of partial partitions, and prunes it with `rest`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fxshard.cost_model.arrays import Array

Partition = list[int]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_ROUNDING = 1 + 1e-9  # costs within this factor are equal
_SUM_ROUNDING = 1 + 1e-12  # the same numbers, added in another order
_MAX_LABELS = 48  # partial partitions kept at a boundary; more arise only from near ties in deep models
_SENT, _SECONDS, _PACE = range(3)  # the columns of a label


@dataclass(frozen=True)
class StageTables:
    """What each run of segments would cost as one particular stage."""

    seconds: Array  # for one microbatch
    pace: Array
    sent_bytes: Array

    def only(self, allowed: Array) -> "StageTables":
        """Return the tables with the runs outside a mask forbidden."""
        return StageTables(*(np.where(allowed, table, np.inf) for table in vars(self).values()))


def each_once(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Apply a function to each stage's item. Like stages have the same object, and get the same result."""
    results = {key: function(item) for key, item in {id(item): item for item in items}.items()}
    return [results[id(item)] for item in items]


def least_maximum(tables: Sequence[Array]) -> float:
    """Return the least that the costliest stage can cost, or infinity if there is no partition."""
    return float(_cost_to_go(tables, np.maximum)[0][0])


def least_total(tables: Sequence[Array]) -> Partition | None:
    """Return the partition whose stages cost the least together, if there is any."""
    rest = _cost_to_go(tables, np.add)
    return _least_sum(tables, rest) if np.isfinite(rest[0][0]) else None


def costs_along(tables: Sequence[Array], partition: Partition) -> Array:
    """Return each stage's cost under a partition."""
    stops = [*partition[1:], len(tables[0])]
    return np.array([table[first, stop - 1 - first] for table, first, stop in zip(tables, partition, stops)])


def _nominal_seconds(stages: Sequence[StageTables], partition: Partition) -> float:
    seconds = costs_along([stage.seconds for stage in stages], partition)
    pace = costs_along([stage.pace for stage in stages], partition)
    return float(seconds.sum() + pace.max())


def least_time(stages: Sequence[StageTables]) -> Partition | None:
    """Return the partition with the least nominal step time. Of equals, the most even leaves most memory."""
    rest_pace = _cost_to_go([stage.pace for stage in stages], np.maximum)
    if not np.isfinite(pace := rest_pace[0][0]):
        return None
    even = _most_even_least_sum(
        each_once(lambda stage: np.where(stage.pace <= pace, stage.seconds, np.inf), stages)
    )
    even_s = _nominal_seconds(stages, even)
    rival = _label_search(stages, rest_pace, even_s / _ROUNDING, counts_bytes=False)
    return rival if rival and _nominal_seconds(stages, rival) * _ROUNDING < even_s else even


def balanced(stages: Sequence[StageTables], slack: float) -> list[StageTables]:
    """Return tables that allow only the partitions whose slowest stage is within `slack` of its least."""
    max_seconds = least_maximum([stage.seconds for stage in stages]) * (1 + slack) * _ROUNDING
    return each_once(lambda stage: stage.only(stage.seconds <= max_seconds), stages)


def least_traffic(stages: Sequence[StageTables], max_seconds: float) -> Partition | None:
    """Return the partition that sends the fewest bytes, of those with at most this nominal step time."""
    rest_pace = _cost_to_go([stage.pace for stage in stages], np.maximum)
    if not np.isfinite(rest_pace[0][0]):
        return None
    return _label_search(stages, rest_pace, max_seconds * _ROUNDING, counts_bytes=True)


def _next_first(table: Array) -> Array:
    """Return, for each of a table's runs, the segment at which the next stage starts."""
    segments, longest_run = table.shape
    return np.minimum(np.arange(longest_run)[:, None] + np.arange(segments) + 1, segments).T


def _cost_to_go(tables: Sequence[Array], combine: np.ufunc) -> Array:
    """Return `rest`. After the last stage, it is 0 if no segment is left and otherwise infinite.

    Tables are stored column by column, so that the minimum over a row's few runs is taken for all at once.
    """
    segments, longest_run = tables[0].shape
    rest = np.full((len(tables) + 1, segments + longest_run), np.inf)
    rest[-1, segments] = 0
    after_run = sliding_window_view(rest[:, 1:], segments, axis=1)  # by [stage, length of the run, first]
    for stage in reversed(range(len(tables))):
        combine(tables[stage].T, after_run[stage + 1]).min(0, out=rest[stage, :segments])
    return rest[:, : segments + 1]


def _least_sum(tables: Sequence[Array], rest: Array | None = None) -> Partition:
    rest = _cost_to_go(tables, np.add) if rest is None else rest
    partition, next_first = [0], _next_first(tables[0])
    for table, later in zip(tables[:-1], rest[1:]):
        stops = next_first[partition[-1]]
        partition.append(int(stops[(table[partition[-1]] + later[stops]).argmin()]))
    return partition


def _most_even_least_sum(tables: Sequence[Array]) -> Partition:
    """Return, of the partitions with the least sum, one whose costliest stage costs least."""
    rest, next_first = _cost_to_go(tables, np.add), _next_first(tables[0])
    optimal = [
        np.where(table + later[next_first] <= least[:-1, None] * _SUM_ROUNDING, table, np.inf)
        for table, least, later in zip(tables, rest, rest[1:])
    ]
    maximum = least_maximum(optimal)
    return _least_sum([np.where(table <= maximum, table, np.inf) for table in optimal])


def _label_search(
    stages: Sequence[StageTables], rest_pace: Array, max_seconds: float, counts_bytes: bool
) -> Partition | None:
    """Return the partition with the fewest bytes and then the least time, of those within `max_seconds`.

    A label is a partial partition's (bytes, seconds, pace). Each stage extends every label by every run, and
    drops the results that can't finish in time, or that another one at the same boundary beats on all three.
    """
    rest_seconds = _cost_to_go([stage.seconds for stage in stages], np.add)
    if rest_seconds[0][0] + rest_pace[0][0] > max_seconds:
        return None
    sent_tables = [np.zeros_like(stages[0].seconds)] * len(stages)
    rest_sent, max_sent = np.zeros_like(rest_seconds), np.inf
    if counts_bytes:
        sent_tables = [stage.sent_bytes for stage in stages]
        rest_sent = _cost_to_go(sent_tables, np.add)
        if _nominal_seconds(stages, _least_sum(sent_tables)) <= max_seconds:
            max_sent = rest_sent[0][0] * _ROUNDING + len(stages)  # each stage rounds to whole bytes

    labels = np.array([[0.0, 0.0, rest_pace[0][0]]])
    partitions, next_first = np.zeros((1, 1), int), _next_first(sent_tables[0])
    for following, stage in enumerate(stages, 1):
        # These arrays are by [label, length of the run].
        first = partitions[:, -1]
        stops = next_first[first]
        sent = np.round(labels[:, _SENT, None] + sent_tables[following - 1][first])
        seconds = labels[:, _SECONDS, None] + stage.seconds[first]
        pace = np.maximum(np.maximum(labels[:, _PACE, None], stage.pace[first]), rest_pace[following][stops])
        least_step = seconds + pace + rest_seconds[following][stops]
        is_in_time = np.isfinite(least_step) & (least_step <= max_seconds)
        parent, length = np.nonzero(is_in_time & (sent + rest_sent[following][stops] <= max_sent))
        if not len(parent):
            return None

        stop = stops[parent, length]
        extended = np.stack([table[parent, length] for table in (sent, seconds, pace)], 1)
        best_first = np.lexsort((least_step[parent, length], extended[:, _SENT], stop))
        by_boundary = np.split(best_first, np.flatnonzero(np.diff(stop[best_first])) + 1)
        kept = np.concatenate([_pareto_front(extended, rows) for rows in by_boundary])
        labels, partitions = extended[kept], np.column_stack([partitions[parent[kept]], stop[kept]])
    return [int(first) for first in partitions[0, :-1]]


def _pareto_front(labels: Array, rows: Array) -> Array:
    """Return those of `rows`, which come best first, whose labels no earlier one beats or equals."""
    if len(rows) == 1:
        return rows
    front: list[int] = []
    while len(rows) and len(front) < _MAX_LABELS:
        front.append(rows[0])
        rows = rows[(labels[rows] * _ROUNDING < labels[rows[0]]).any(1)]
    if len(rows):  # the fastest of the others stays, so that a partition that is in time is not lost
        front.append(rows[(labels[rows, _SECONDS] + labels[rows, _PACE]).argmin()])
    return np.array(front, int)
