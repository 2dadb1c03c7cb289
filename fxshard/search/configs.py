"""Lists the parallel configurations that a request allows."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fxshard.core.choices import ZERO_LEVELS
from fxshard.core.cluster import Cluster
from fxshard.core.mesh import Pipeline
from fxshard.core.request import Request
from fxshard.cost_model.parallel_config import Degrees, ParallelConfig

_MAX_ROWS_FOR_EVERY_SIZE = 16  # with more, a microbatch's rows are a divisor of them or a power of two
_WHOLE_LEVELS, _DIVIDING_LEVELS = (0, 1), (2, 3)  # of ZeRO: each replica has whole shards, or pieces of them


class Tier(NamedTuple):
    """Means of saving memory. Those of a later tier are used only if nothing fits with the earlier ones."""

    zero_levels: tuple[int, ...]  # to choose from, unless the level is pinned
    offloads_to_fit: bool = False


def tiers(request: Request) -> list[Tier]:
    """Return the tiers that a request allows, in the order in which they are searched."""
    workload = request.workload
    has_level = request.pins.zero is not None
    if has_level or (workload.mode == "train" and workload.optimizer == "adafactor"):  # not elementwise
        levels, without_offload = _WHOLE_LEVELS, [Tier(_WHOLE_LEVELS)]
    else:
        levels = _WHOLE_LEVELS + _DIVIDING_LEVELS
        is_for_time = request.objective == "time"
        without_offload = [Tier(levels)] if is_for_time else [Tier(_WHOLE_LEVELS), Tier(_DIVIDING_LEVELS)]
    return without_offload + ([Tier(levels, offloads_to_fit=True)] if request.offload == "auto" else [])


def parallel_configs(
    request: Request, rows_independent: bool, tier: Tier, across_nodes: bool = False
) -> Iterator[ParallelConfig]:
    """Yield the configurations, with the microbatches and then the ZeRO stage rising for the same degrees.

    `rows_independent` says that the model allows its batch to be divided. With `across_nodes`, tensor groups
    that span nodes are included even where there are others.
    """
    for widths, dp, idle_ranks in allowed_degrees(request, rows_independent, across_nodes):
        for microbatches in _microbatch_counts(request, dp, rows_independent):
            for zero in _zero_levels(request, dp, tier):
                yield ParallelConfig(
                    request, widths, dp, microbatches, zero, tier.offloads_to_fit, idle_ranks
                )


def allowed_degrees(request: Request, rows_independent: bool, across_nodes: bool) -> list[Degrees]:
    """Return the degrees that the pins and the batch allow. A preference gives way if it would leave none."""
    pins, workload, cluster = request.pins, request.workload, request.cluster
    max_dp = max(workload.batch // (pins.microbatches or 1), 1) if rows_independent else 1
    working = cluster.gpus - (pins.idle or 0)
    idle_ranks = tuple(
        sorted(sorted(range(cluster.gpus), key=lambda rank: -cluster.limits_bytes[rank])[working:])
    )
    vectors = [(tp,) * pp for tp in divisors(working) for pp in divisors(working // tp)]
    allowed = []
    for widths in [pins.widths] if pins.widths else vectors:
        dp, left = divmod(working, sum(widths))
        is_pinned = pins.tp in (None, widths[0]) and pins.pp in (None, len(widths)) and pins.dp in (None, dp)
        if is_pinned and not left and dp <= max_dp:
            allowed.append(Degrees(widths, dp, idle_ranks))
    if workload.mode == "generate":  # it does not divide its batch
        allowed = _preferring(allowed, lambda degrees: degrees.dp == 1)
    if workload.mode == "train" and workload.optimizer == "adafactor":  # its update is not elementwise
        allowed = _preferring(allowed, lambda degrees: max(degrees.widths) == 1)
    if not across_nodes:
        allowed = _preferring(allowed, lambda degrees: not spans_nodes(cluster, degrees))
    return allowed


def spans_nodes(cluster: Cluster, degrees: Degrees) -> bool:
    """Return whether some tensor group has ranks on two nodes."""
    node_size = cluster.gpus_per_node
    groups = (group for mesh in Pipeline.of(*degrees).meshes for group in mesh.ranks)
    return any(group[0] // node_size != group[-1] // node_size for group in groups)


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _preferring(options: list[Degrees], is_preferred: Callable[[Degrees], bool]) -> list[Degrees]:
    return list(filter(is_preferred, options)) or options


def _microbatch_counts(request: Request, dp: int, rows_independent: bool) -> list[int]:
    rows = math.ceil(request.workload.batch / dp)
    if not rows_independent or request.workload.mode == "generate":
        return [1]
    if request.pins.microbatches:
        return [min(request.pins.microbatches, rows)]
    if rows <= _MAX_ROWS_FOR_EVERY_SIZE:
        sizes = set(range(1, rows + 1))
    else:
        sizes = {*divisors(rows), *(2**power for power in range(rows.bit_length()))}
    return sorted({math.ceil(rows / size) for size in sizes})


def _zero_levels(request: Request, dp: int, tier: Tier) -> list[int]:
    """Return the levels that divide something. A pinned one that does not stands for level 0."""
    if dp == 1:
        meaningful: tuple[int, ...] = (0,)
    else:
        meaningful = ZERO_LEVELS if request.workload.mode == "train" else (0, 3)
    if (pinned := request.pins.zero) is not None:
        return [pinned if pinned in meaningful else 0]
    return [level for level in tier.zero_levels if level in meaningful]
