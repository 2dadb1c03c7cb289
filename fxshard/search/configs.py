"""Lists the parallel configurations that a request allows."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, chain, pairwise, product, starmap
from typing import NamedTuple

from fxshard.core.batch_rows import least_replica_batch, rows_by_replica
from fxshard.core.choices import ZERO_LEVELS
from fxshard.core.cluster import Cluster
from fxshard.core.pass_orders import ONE_F_ONE_B, PassOrder, interleaved
from fxshard.core.request import Request
from fxshard.cost_model.parallel_config import Degrees, ParallelConfig, is_one_f_one_b, rows_per_input
from fxshard.passes.chunks import LEAST_CHUNK_LENGTH
from fxshard.search.widths import unequal_widths
from fxshard.search.work_shares import WorkShares, work_shares

_MAX_ROWS_FOR_EVERY_SIZE = 16  # with more, a microbatch's rows are a divisor of them or a power of two
MAX_NODES_PARTLY_USED = 8  # a larger cluster is searched and advised in whole nodes
_SHORTEST_SEARCHED_CHUNK = 128  # a shorter one takes about as long, for reading the weights
# The fewest positions that a searched `cp` leaves a rank: if every replica could have a row, and if not.
_LEAST_POSITIONS, _LEAST_POSITIONS_OF_FEW_ROWS = 4096, 2048
_SHORTEST_SEARCHED_SHARES = 4096  # a shorter sequence gains too little to be worth lowering each width twice
LAPS = (2, 4)  # that are tried under the interleaved schedule
_WHOLE_LEVELS, _DIVIDING_LEVELS = (0, 1), (2, 3)  # of ZeRO: each replica has whole shards, or pieces of them


class Tier(NamedTuple):
    """Means of saving memory. Those of a later tier are used only if nothing fits with the earlier ones."""

    zero_levels: tuple[int, ...]  # to choose from, unless the level is pinned
    offloads_to_fit: bool = False


def _updates_elementwise(request: Request) -> bool:
    """Return whether a piece of a weight gets the same update as it would in the whole."""
    return request.workload.mode != "train" or request.workload.optimizer != "adafactor"


def may_divide_weights(request: Request) -> bool:
    """Return whether the search may choose ZeRO-2 and 3."""
    return request.pins.zero is None and _updates_elementwise(request)


def tiers(request: Request) -> list[Tier]:
    """Return the tiers that a request allows, in the order in which they are searched."""
    if not may_divide_weights(request):
        levels: tuple[int, ...] = _WHOLE_LEVELS
        without_offload = [Tier(levels)]
    else:
        levels = _WHOLE_LEVELS + _DIVIDING_LEVELS
        is_for_time = request.objective == "time"
        without_offload = [Tier(levels)] if is_for_time else [Tier(_WHOLE_LEVELS), Tier(_DIVIDING_LEVELS)]
    return without_offload + ([Tier(levels, offloads_to_fit=True)] if request.offload == "auto" else [])


class ModelTraits(NamedTuple):
    """What the choice of configurations takes from the model."""

    rows_independent: bool  # it allows its batch to be divided
    heads: int  # the greatest common divisor of its attentions' heads, or 1
    speeds: tuple[float, ...] = ()  # at which each rank runs it, if their profiles differ
    allows_chunks: bool = False  # its prompts can go through in chunks of positions
    has_two_expert_shardings: bool = False  # a tensor group can divide its experts, or split each
    allows_expert_parallel: bool = False
    has_positions: bool = False  # its inputs have a length that follows `seq`


def optional_idle_counts(request: Request) -> Sequence[int]:
    """Return how many GPUs the search may leave unused, besides those that the request pins.

    Under `time` any count may be, so that one more GPU is never slower. Under `comm` fewer than half are, and
    a large cluster is left with whole nodes.
    """
    pins, gpus, node_size = request.pins, request.cluster.gpus, request.cluster.gpus_per_node
    if pins.idle is not None or pins.has_degrees or request.objective == "memory":
        return range(0)
    if request.objective == "time":
        return range(1, gpus)
    return [
        idle
        for idle in range(1, math.ceil(gpus / 2))
        if (gpus - idle) % node_size == 0 or gpus - idle <= MAX_NODES_PARTLY_USED * node_size
    ]


def idle_choices(cluster: Cluster, idle: int, speeds: Sequence[float] = ()) -> list[tuple[int, ...]]:
    """Return the sets of so many ranks that may stay unused: some last ones, then the smallest or slowest.

    So every choice for the cluster without its last GPU is among them, with that one idle too.
    """
    limits, working = cluster.limits_bytes, cluster.gpus - idle
    if not idle or (len(set(limits)) == 1 and not speeds):
        return [tuple(range(working, cluster.gpus))]
    choices = []
    worths: list[list[tuple[float, ...]]] = [list(zip(limits)), list(zip(speeds, limits))]
    for worth in worths if speeds else worths[:1]:
        for considered in range(cluster.gpus, working - 1, -1):
            best = sorted(range(considered), key=worth.__getitem__, reverse=True)[:working]
            choices.append(tuple(sorted(set(range(cluster.gpus)).difference(best))))
    return list(dict.fromkeys(choices))


class Family(NamedTuple):
    """The configurations that differ only in their microbatches and their ZeRO level."""

    leanest: ParallelConfig  # it has the most microbatches, and the highest level
    microbatch_counts: Sequence[int]
    zero_levels: Sequence[int]

    def member(self, microbatches: int, zero: int) -> ParallelConfig:
        return replace(self.leanest, microbatches=microbatches, zero=zero)

    def members(self) -> Iterator[ParallelConfig]:
        """Yield them all, with the microbatches and then the ZeRO level rising."""
        return starmap(self.member, product(self.microbatch_counts, self.zero_levels))


def configs_with(
    request: Request, traits: ModelTraits, tier: Tier, degrees: Degrees
) -> Iterator[ParallelConfig]:
    """Yield the configurations of some degrees, family by family."""
    return chain.from_iterable(map(Family.members, families_with(request, traits, tier, degrees)))


def families_with(request: Request, traits: ModelTraits, tier: Tier, degrees: Degrees) -> Iterator[Family]:
    widths, dp, idle_ranks, cp = degrees
    if not (levels := _zero_levels(request, degrees.replicas, tier)):
        return
    for capacities, row_shares in _work_shares(request, traits, degrees):
        rows = max(rows_by_replica(request.workload.batch, dp, row_shares)) * rows_per_input(request.workload)
        counts = _microbatch_counts(request, rows, len(widths), traits)
        for whole_experts, expert_parallel in expert_choices(request, traits, degrees):
            leanest = ParallelConfig(
                request,
                *(widths, dp, counts[-1], levels[-1], tier.offloads_to_fit, idle_ranks),
                row_shares=row_shares,
                capacities=capacities,
                whole_experts=whole_experts,
                expert_parallel=expert_parallel,
                cp=cp,
            )
            ways = _sequence_parallel_choices(request, widths), _pinned_schedules(request, len(widths))
            for sequence_parallel, order in product(*ways):
                variant = replace(leanest, sequence_parallel=sequence_parallel, schedule=order)
                yield Family(variant, counts, levels)


def _sequence_parallel_choices(request: Request, widths: tuple[int, ...]) -> tuple[bool, ...]:
    """It is tried for training on long sequences. Between widths it would gather what it has divided."""
    pinned, workload = request.pins.sequence_parallel, request.workload
    if max(widths) == 1 or pinned is not None:
        return (bool(pinned) and max(widths) > 1,)
    may_pay = workload.mode == "train" and workload.seq >= _SHORTEST_SEARCHED_SHARES and len(set(widths)) == 1
    return (False, True) if may_pay else (False,)


def _pinned_schedules(request: Request, pp: int) -> list[PassOrder]:
    """Return what the pin stands for. Without one that is 1F1B, and schedules.py adds the others."""
    pinned = request.pins.schedule
    if pinned is None or pp == 1 or not is_one_f_one_b(request.workload):
        return [ONE_F_ONE_B]
    return list(map(interleaved, LAPS)) if pinned == "interleaved" else [PassOrder(pinned)]


def expert_choices(request: Request, traits: ModelTraits, degrees: Degrees) -> list[tuple[bool, bool]]:
    """Return each pair of `whole_experts` and `expert_parallel` that makes a difference, and is allowed."""
    in_tensor_group = (
        (False, True) if traits.has_two_expert_shardings and max(degrees.widths) > 1 else (False,)
    )
    pinned = request.pins.expert_parallel
    among_replicas: tuple[bool, ...] = (False,)
    if traits.allows_expert_parallel and degrees.replicas > 1:
        if pinned is not None:
            among_replicas = (pinned,)
        elif _updates_elementwise(request):
            among_replicas = (False, True)
    return list(product(in_tensor_group, among_replicas))


def _work_shares(request: Request, traits: ModelTraits, degrees: Degrees) -> Iterable[WorkShares]:
    if not traits.speeds:
        return [WorkShares()]
    return work_shares(degrees.pipeline, traits.speeds, request.cluster.limits_bytes, request.workload.batch)


def allowed_degrees(
    request: Request, traits: ModelTraits, idle_ranks: tuple[int, ...], across_nodes: bool = False
) -> list[Degrees]:
    """Return the degrees that the pins and the batch allow. A preference gives way if it would leave none.

    Those of equal widths come first. With `across_nodes`, their tensor groups may span nodes even where there
    are others.
    """
    pins, workload, cluster = request.pins, request.workload, request.cluster
    max_dp = (
        max(workload.batch // least_replica_batch(workload.mode, pins.microbatches), 1)
        if traits.rows_independent
        else 1
    )
    working = cluster.gpus - len(idle_ranks)
    vectors = [(tp,) * pp for tp in divisors(working) for pp in divisors(working // tp)]
    if not (pins.has_degrees or across_nodes):
        for gpus in divisors(working):
            vectors += unequal_widths(gpus, working, cluster.gpus_per_node, traits.heads)
    allowed = []
    for widths in [pins.widths] if pins.widths else vectors:
        replicas, left = divmod(working, sum(widths))
        if left or pins.tp not in (None, widths[0]) or pins.pp not in (None, len(widths)):
            continue
        for cp in _context_degrees(request, traits, widths, replicas):
            if pins.dp in (None, replicas // cp) and replicas // cp <= max_dp:
                allowed.append(Degrees(widths, replicas // cp, idle_ranks, cp))
    if not _updates_elementwise(request):
        allowed = _preferring(allowed, lambda degrees: max(degrees.widths) == 1)
    if pins.expert_parallel and traits.allows_expert_parallel:
        allowed = _preferring(allowed, lambda degrees: degrees.replicas > 1)
    if pins.sequence_parallel:
        allowed = _preferring(allowed, lambda degrees: max(degrees.widths) > 1)
    if not across_nodes:
        allowed = _preferring(allowed, lambda degrees: not spans_nodes(cluster, degrees))
    return allowed


def _context_degrees(
    request: Request, traits: ModelTraits, widths: tuple[int, ...], replicas: int
) -> list[int]:
    """Return the values of `cp` that are tried for so many replicas.

    To divide rows takes no traffic, and leaves a rank as little work. So `cp` can gain only on long rows,
    where one is too much for a replica or there are too few of them. Each value has a graph of its own.
    """
    pins, workload = request.pins, request.workload
    if pins.cp:
        return [pins.cp] * (replicas % pins.cp == 0)
    if pins.has_degrees or workload.mode == "generate" or not traits.has_positions or len(set(widths)) > 1:
        return [1]
    least_positions = _LEAST_POSITIONS if workload.batch >= replicas else _LEAST_POSITIONS_OF_FEW_ROWS
    return [cp for cp in divisors(replicas) if cp == 1 or workload.seq >= cp * least_positions]


def spans_nodes(cluster: Cluster, degrees: Degrees) -> bool:
    """Return whether some tensor group has ranks on two nodes."""
    nodes = _nodes_of_working_gpus(cluster.gpus, cluster.gpus_per_node, degrees.idle_ranks)
    edges = accumulate([width for width in degrees.widths for _ in range(degrees.cp)] * degrees.dp, initial=0)
    return any(nodes[first] != nodes[stop - 1] for first, stop in pairwise(edges))


@lru_cache(maxsize=1)
def _nodes_of_working_gpus(gpus: int, node_size: int, idle_ranks: tuple[int, ...]) -> list[int]:
    return [rank // node_size for rank in sorted(set(range(gpus)).difference(idle_ranks))]


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _preferring(options: list[Degrees], is_preferred: Callable[[Degrees], bool]) -> list[Degrees]:
    return list(filter(is_preferred, options)) or options


def _microbatch_counts(request: Request, rows: int, pp: int, traits: ModelTraits) -> list[int]:
    """Return the counts that are tried for the replica with the most rows. Those above them are chunks."""
    workload = request.workload
    if not traits.rows_independent:
        return [1]
    most_chunks = workload.seq // LEAST_CHUNK_LENGTH if traits.allows_chunks else 1
    if request.pins.microbatches:
        return [min(request.pins.microbatches, max(rows, most_chunks))]
    if rows <= _MAX_ROWS_FOR_EVERY_SIZE:
        sizes = set(range(1, rows + 1))
    else:
        sizes = {*divisors(rows), *(2**power for power in range(rows.bit_length()))}
    most_chunks = min(most_chunks, workload.seq // _SHORTEST_SEARCHED_CHUNK) if pp > 1 else 1
    chunks = [2**power for power in range(rows.bit_length(), most_chunks.bit_length())]
    return sorted({math.ceil(rows / size) for size in sizes}) + chunks


def _zero_levels(request: Request, replicas: int, tier: Tier) -> list[int]:
    """Return the levels that divide something. A pinned one that does not stands for level 0."""
    if replicas == 1:
        meaningful: tuple[int, ...] = (0,)
    else:
        meaningful = ZERO_LEVELS if request.workload.mode == "train" else (0, 3)
    if (pinned := request.pins.zero) is not None:
        return [pinned if pinned in meaningful else 0]
    return [level for level in tier.zero_levels if level in meaningful]
