"""The ways that are tried to give faster GPUs more heads and more rows. Stage boundaries give them layers.

A GPU's speed is how often a second it would run the whole workload alone. Each division by speed is tried
beside the usual one, and does not replace it: a faster GPU need not have the memory for more.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fxshard.core.batch_rows import rows_by_replica
from fxshard.core.mesh import Mesh, Pipeline
from fxshard.cost_model.parallel_config import Capacities

_ALIKE = 0.95  # a group is divided evenly if its slowest rank has this much of the fastest one's speed
_CAPACITY_DIGITS = 2  # so that groups which are all but alike are lowered only once
_FINEST_ROW_SHARE = 1e-4  # of the fastest replica's


class WorkShares(NamedTuple):
    """Two fields of a `ParallelConfig`, which are empty for the usual division."""

    capacities: tuple[Capacities, ...] = ()
    row_shares: tuple[int, ...] = ()


def work_shares(
    pipeline: Pipeline, speeds: Sequence[float], limits_bytes: Sequence[int], rows: int
) -> Iterator[WorkShares]:
    """Yield the usual division first. `rows` is what the replicas divide; the sequences are by rank."""
    if len({speeds[rank] for rank in pipeline.coordinates}) == 1:
        yield WorkShares()
        return
    even = tuple((1.0,) * mesh.tp for mesh in pipeline.meshes)
    by_speed = tuple(_capacities(mesh, speeds) for mesh in pipeline.meshes)
    # A single stage is usually divided by memory, and so an even division is something new.
    is_by_memory = len(even) == 1 and any(
        len({limits_bytes[rank] for rank in group}) > 1 for group in pipeline.meshes[0].ranks
    )
    for capacities in [(), by_speed] if by_speed != even or is_by_memory else [()]:
        yield WorkShares(capacities)
        if row_shares := _row_shares(pipeline, capacities or even, speeds, rows):
            yield WorkShares(capacities, row_shares)


def _capacities(mesh: Mesh, speeds: Sequence[float]) -> Capacities:
    """All replicas have the same shards, so each tp_rank counts as it is in the one where it lags most."""
    by_rank = np.take(speeds, mesh.ranks)  # by [dp_rank, tp_rank]
    relative = (by_rank / by_rank.max(1, keepdims=True)).min(0)
    relative = relative / relative.max()
    if relative.min() >= _ALIKE:
        return (1.0,) * mesh.tp
    return tuple(np.maximum(relative.round(_CAPACITY_DIGITS), 10**-_CAPACITY_DIGITS).tolist())


def _row_shares(
    pipeline: Pipeline, capacities: Sequence[Capacities], speeds: Sequence[float], rows: int
) -> tuple[int, ...]:
    """Return each replica's rows by its speed, or nothing if that is the even division.

    A tensor group goes at the pace of the rank with the most work for its speed, and a replica's speed is
    the sum of its stages':

        sum(capacity) * min(speed[r] / capacity[r])
    """
    dp = pipeline.meshes[0].replicas
    if pipeline.meshes[0].cp > 1:  # a context group's replicas have the same rows
        return ()
    by_replica = np.zeros(dp)
    for mesh, of_stage in zip(pipeline.meshes, capacities):
        by_replica += sum(of_stage) * (np.take(speeds, mesh.ranks) / of_stage).min(1)
    shares = np.maximum(np.rint(by_replica / by_replica.max() / _FINEST_ROW_SHARE), 1).astype(int)
    counts = rows_by_replica(rows, dp, tuple(shares.tolist()))
    return () if counts == rows_by_replica(rows, dp) else counts
