"""Guesses quickly that an interleaved configuration can't fit, or can't be fast enough.

Interleaved stages are no runs of reads, so only their totals are looked at. Their virtual stages take about
equally long, which tells how many microbatches each read has in flight. If all stages together lack the room
for those, the earliest reads are recomputed first, since they have the most in flight. That costs the price
that filling.py explains.

Unlike the tests there, this is no true bound: balancing may move reads to a later virtual stage, which has
fewer microbatches in flight. A margin allows for that.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from fxshard.core.pass_orders import PassOrder
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.step_time import least_config_seconds, least_partition_seconds, simulated_microbatches
from fxshard.search.stage_loads import ROUNDING, Activations, StageLoad, Sums, room_by_stage, sums

_IN_FLIGHT_MARGIN = 0.9


def may_finish_in_laps(
    config: ParallelConfig, loads: Sequence[StageLoad], max_seconds: float, rows: float
) -> bool:
    """Return whether a layout is likely to fit within `max_seconds`. A rank's microbatch has `rows`."""
    both_s, once_s, lasting_bytes = np.min(
        [(load.forward_s + load.backward_s, load.once_s, load.lasting_bytes) for load in loads], 0
    )
    room_bytes = room_by_stage(config).sum() * ROUNDING - lasting_bytes.sum()
    if room_bytes < 0:
        return False
    if len(loads) == 1 and (activations := loads[0].activations):
        if (recomputing_s := _recomputing_in_laps(config, activations, room_bytes / rows)) is None:
            return False
        total_s = rows * (activations.row_s.sum() + recomputing_s)
        if least_partition_seconds(config, np.full(config.pp, total_s / config.pp)) > max_seconds * ROUNDING:
            return False
    return least_config_seconds(config, both_s, once_s.sum()) <= max_seconds * ROUNDING


def _recomputing_in_laps(config: ParallelConfig, activations: Activations, room_bytes: float) -> float | None:
    """Return the least time for which a row is recomputed, or None if even the least saved has no room."""
    before_s = np.asarray(sums(activations.row_s))
    edges_s = np.linspace(0, before_s[-1], config.virtual_stages + 1)

    def by_virtual_stage(before_read: Sums | Array) -> Array:
        return np.diff(np.interp(edges_s, before_s, before_read))

    microbatches = simulated_microbatches(config.pp, config.microbatches)
    in_flight = _IN_FLIGHT_MARGIN * _in_flight(config.schedule, config.pp, microbatches)
    least_bytes = by_virtual_stage(activations.saved_bytes.to_stop)
    if in_flight @ least_bytes > room_bytes:
        return None
    if activations.price <= 0:
        return 0.0
    # A virtual stage that may save this much recomputes nothing.
    wanted_bytes = by_virtual_stage(activations.priced_s.to_stop - before_s) / activations.price
    spare_bytes = np.maximum(wanted_bytes - least_bytes, 0)
    excess_bytes = in_flight @ (least_bytes + spare_bytes) - room_bytes
    freed_bytes = np.interp(excess_bytes, sums(in_flight * spare_bytes), sums(spare_bytes))
    return float(activations.price * freed_bytes)


@lru_cache(maxsize=256)
def _in_flight(order: PassOrder, stages: int, microbatches: int) -> Array:
    """Return the microbatches in flight by virtual stage. No count is above the one before."""
    return np.array([order.first_in_flight(stage, stages, microbatches) for stage in range(stages)]).T.ravel()
