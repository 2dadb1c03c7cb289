"""Hands out configurations in the order of their bounds on time, and works out only as much as that takes.

With idle GPUs and widths there are thousands of configurations, and most are hopeless at a glance. So this is
a best-first search of a tree, in which each level has a closer and dearer bound than the one above it:

    a count of idle GPUs    `Floors.of_count`
    a family                `Floors.of_config`, for any microbatches; one node stands for its other schedules
    its microbatches        `Floors.of_config`, and again after each of its widths has been lowered
    the same, priced        `least_plain_seconds`, which prices the graph for them
    a configuration         its `LowerBound`, which adds what depends on the ZeRO level

Below a count, a node also has a test of whether its stages can be filled within the time to beat. That is
closer than its bound, but gives no order. So each walk starts at the top, and only the children are kept.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain

from fxshard.core.request import Request
from fxshard.cost_model.estimate import TIE, idle_ranks_have_room
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.search.bounds import LowerBound, least_plain_seconds, lower_bound, may_take
from fxshard.search.configs import Family, Tier, allowed_degrees, families_with, idle_choices
from fxshard.search.floors import Floors
from fxshard.search.schedules import fuller_families, fuller_schedules
from fxshard.search.space import SearchSpace, tensor_groups

ConfigFilter = Callable[[ParallelConfig], bool]


@dataclass(frozen=True)
class Scope:
    """A set of configurations: those of a tier with some counts of idle GPUs, which pass a filter.

    The filter must not look at the microbatches or the ZeRO level.
    """

    request: Request
    tier: Tier
    idle_counts: tuple[int, ...]
    across_nodes: bool = False
    accepts: ConfigFilter = lambda config: True
    # Whether a frontier has them under the pinned schedule or 1F1B, which needs the least memory, and under
    # the others that are searched. The methods here give only the former.
    plain: bool = True
    fuller: bool = False

    def configs(self, space: SearchSpace) -> Iterator[ParallelConfig]:
        families = chain.from_iterable(self.families(space, idle) for idle in self.idle_counts)
        return chain.from_iterable(map(Family.members, families))

    def families(self, space: SearchSpace, idle: int) -> Iterator[Family]:
        request, traits = self.request, space.traits(self.request)
        for idle_ranks in idle_choices(request.cluster, idle, traits.speeds):
            for degrees in allowed_degrees(request, traits, idle_ranks, self.across_nodes):
                families = families_with(request, traits, self.tier, degrees)
                yield from (family for family in families if self.accepts(family.leanest))


_Order = tuple[int, ...]  # in which the configurations are listed, which settles ties


@dataclass(order=True)
class _Node:
    least_s: float
    order: _Order
    expand: Callable[[], Iterable["_Node"]] = field(default=tuple, compare=False)
    may_take: Callable[[float], bool] = field(default=lambda seconds: True, compare=False)
    bound: LowerBound | None = field(default=None, compare=False)  # of a leaf

    @cached_property
    def children(self) -> list["_Node"]:
        return list(self.expand())


class Frontier:
    """The bounds of a scope's configurations that may fit. It can be iterated more than once."""

    def __init__(self, space: SearchSpace, scope: Scope) -> None:
        self._space, self.scope, self._floors = space, scope, Floors(space, scope.request)
        # The floors need the graph of one GPU, which is not worth lowering if there is only one width.
        self._has_floors = not scope.request.pins.tp
        self._fuller = fuller_schedules(space, scope.request) if scope.fuller else []
        self._counts = sorted(map(self._count, scope.idle_counts))

    def __iter__(self) -> Iterator[LowerBound]:
        return self.within(lambda: math.inf)

    def within(self, max_seconds: Callable[[], float]) -> Iterator[LowerBound]:
        """Yield the bounds, rising, of those that may take at most a time that may fall meanwhile."""
        nodes = list(self._counts)
        while nodes and nodes[0].least_s <= max_seconds() * TIE:
            node = heapq.heappop(nodes)
            if not node.may_take(max_seconds()):
                continue
            if node.bound:
                yield node.bound
            for child in node.children:
                heapq.heappush(nodes, child)

    def _count(self, idle: int) -> _Node:
        least_s = self._floors.of_count(self.scope.request.cluster.gpus - idle) if self._has_floors else 0.0
        return _Node(least_s, (idle,), partial(self._families, idle))

    def _families(self, idle: int) -> Iterator[_Node]:
        for index, family in enumerate(self.scope.families(self._space, idle)):
            if self._has_floors and self._floors.utilisation(family.leanest) > 1:
                continue
            if self.scope.plain:
                yield from self._family((idle, index, 0), family)
            if fuller := list(fuller_families(family, self._fuller)):
                # The floor of the schedule with the least bubble holds for all.
                best_case = replace(family.leanest, schedule=self._fuller[0])
                least_s = self._floors.of_config(best_case, any_microbatches=True) if self._has_floors else 0
                yield _Node(least_s, (idle, index, 1), partial(self._schedules, (idle, index), fuller))

    def _schedules(self, order: _Order, families: list[Family]) -> Iterator[_Node]:
        for number, family in enumerate(families, 1):
            yield from self._family((*order, number), family)

    def _family(self, order: _Order, family: Family) -> Iterator[_Node]:
        floors, leanest = self._floors, family.leanest
        if not self._has_floors:
            for config in family.members():
                yield from self._leaf((*order, config.microbatches, config.zero), config)
            return
        yield _Node(
            floors.of_config(leanest, any_microbatches=True),
            order,
            partial(self._microbatch_counts, order, family),
            partial(floors.may_take, leanest, any_microbatches=True),
        )

    def _microbatch_counts(self, order: _Order, family: Family) -> Iterator[_Node]:
        for count in family.microbatch_counts:
            yield self._microbatches((*order, count), family, family.member(count, family.leanest.zero))

    def _microbatches(self, order: _Order, family: Family, leanest: ParallelConfig) -> _Node:
        least_s, groups = self._floors.of_config(leanest), tensor_groups(leanest)
        widest_first = sorted(dict.fromkeys(groups), key=lambda group: -len(group.capacities))
        stages = (leanest.at_stage(groups.index(group)) for group in widest_first)
        unlowered = next((stage for stage in stages if not self._space.is_lowered(stage)), None)

        def expand() -> Iterator[_Node]:
            if unlowered:
                self._space.lowered(unlowered)
                yield self._microbatches(order, family, leanest)
            else:
                priced_s = least_plain_seconds(self._space, leanest)
                yield _Node(priced_s, order, partial(self._zero_levels, order, family, leanest.microbatches))

        return _Node(least_s, order, expand, partial(self._floors.may_take, leanest))

    def _zero_levels(self, order: _Order, family: Family, microbatches: int) -> Iterator[_Node]:
        for zero in family.zero_levels:
            config = family.member(microbatches, zero)
            if self._floors.utilisation(config) <= 1:
                yield from self._leaf((*order, zero), config)

    def _leaf(self, order: _Order, config: ParallelConfig) -> Iterator[_Node]:
        bound = lower_bound(self._space, config)
        if bound.may_fit and has_room_for_idle_ranks(self._space, config):
            yield _Node(bound.step_s, order, may_take=partial(may_take, self._space, config), bound=bound)


def has_room_for_idle_ranks(space: SearchSpace, config: ParallelConfig) -> bool:
    if not config.idle_ranks:
        return True
    output_bytes = space.cost_model(config).returned_bytes(config)
    return idle_ranks_have_room(config.request.cluster, config.idle_ranks, output_bytes)
