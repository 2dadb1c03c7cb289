"""Hands out configurations in the order of their bounds on time, and works out only as much as that takes.

With idle GPUs and widths there are thousands of configurations, and most are hopeless at a glance. So this is
a best-first search of a tree, in which each level has a closer and dearer bound than the one above it:

    a count of idle GPUs    `Floors.of_count`
    a configuration         `Floors.of_config`, and again after each of its widths has been lowered
    its `LowerBound`        which prices the graph for its microbatches
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from fxshard.core.request import Request
from fxshard.cost_model.estimate import TIE, idle_ranks_have_room
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.search.bounds import LowerBound, lower_bound
from fxshard.search.configs import Tier, allowed_degrees, configs_with, idle_choices
from fxshard.search.floors import Floors
from fxshard.search.space import SearchSpace, tensor_groups

ConfigFilter = Callable[[ParallelConfig], bool]


@dataclass(frozen=True)
class Scope:
    """A set of configurations: those of a tier with some counts of idle GPUs, which pass a filter."""

    request: Request
    tier: Tier
    idle_counts: tuple[int, ...]
    across_nodes: bool = False
    accepts: ConfigFilter = lambda config: True

    def configs(
        self, space: SearchSpace, idle_counts: Iterable[int] | None = None
    ) -> Iterator[ParallelConfig]:
        request, traits = self.request, space.traits(self.request)
        for idle in self.idle_counts if idle_counts is None else idle_counts:
            for idle_ranks in idle_choices(request.cluster, idle, traits.speeds):
                for degrees in allowed_degrees(request, traits, idle_ranks, self.across_nodes):
                    yield from filter(self.accepts, configs_with(request, traits, self.tier, degrees))


@dataclass(frozen=True, order=True)
class _Node:
    least_s: float
    order: tuple[int, ...]  # in which the configurations are listed, which settles ties
    expand: Callable[[], None] = field(compare=False)


class Frontier:
    """The bounds of a scope's configurations that may fit. It can be iterated more than once."""

    def __init__(self, space: SearchSpace, scope: Scope) -> None:
        self._space, self.scope, self._floors = space, scope, Floors(space, scope.request)
        self._nodes: list[_Node] = []
        self._found: list[LowerBound] = []
        # The floors need the graph of one GPU, which is not worth lowering if there is only one width.
        self._has_floors = not scope.request.pins.tp
        for idle in scope.idle_counts:
            least_s = self._floors.of_count(scope.request.cluster.gpus - idle) if self._has_floors else 0.0
            self._add(least_s, (idle,), partial(self._add_configs, idle))

    def __iter__(self) -> Iterator[LowerBound]:
        return self.within(lambda: math.inf)

    def within(self, max_seconds: Callable[[], float]) -> Iterator[LowerBound]:
        """Yield the bounds, rising, up to a time that may fall meanwhile."""
        index = 0
        while True:
            while index == len(self._found) and self._nodes and self._nodes[0].least_s <= max_seconds() * TIE:
                heapq.heappop(self._nodes).expand()
            if index == len(self._found) or self._found[index].step_s > max_seconds() * TIE:
                return
            yield self._found[index]
            index += 1

    def _add(self, least_s: float, order: tuple[int, ...], expand: Callable[[], None]) -> None:
        heapq.heappush(self._nodes, _Node(least_s, order, expand))

    def _add_configs(self, idle: int) -> None:
        for index, config in enumerate(self.scope.configs(self._space, [idle])):
            if not self._has_floors:
                self._add_bound((idle, index), config)
            elif self._floors.utilisation(config) <= 1:
                self._add_floor((idle, index), config)

    def _add_floor(self, order: tuple[int, ...], config: ParallelConfig) -> None:
        if self._space.known(config).least is not None:
            self._add_bound(order, config)
            return
        groups = tensor_groups(config)
        widest_first = sorted(dict.fromkeys(groups), key=lambda group: -len(group.capacities))
        stages = (config.at_stage(groups.index(group)) for group in widest_first)
        unlowered = next((stage for stage in stages if not self._space.is_lowered(stage)), None)

        def expand() -> None:
            if unlowered is None:
                self._add_bound(order, config)
            else:
                self._space.lowered(unlowered)
                self._add_floor(order, config)

        self._add(self._floors.of_config(config), order, expand)

    def _add_bound(self, order: tuple[int, ...], config: ParallelConfig) -> None:
        bound = lower_bound(self._space, config)
        if bound.may_fit and has_room_for_idle_ranks(self._space, config):
            self._add(bound.step_s, order, partial(self._found.append, bound))


def has_room_for_idle_ranks(space: SearchSpace, config: ParallelConfig) -> bool:
    if not config.idle_ranks:
        return True
    output_bytes = space.cost_model(config).returned_bytes(config)
    return idle_ranks_have_room(config.request.cluster, config.idle_ranks, output_bytes)
