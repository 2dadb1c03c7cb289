"""The large arrays that a search's cost models keep, within one budget however many models there are."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from fxshard.cost_model.node_costs import LikeCosts, NodeCosts
from fxshard.cost_model.segment_costs import SegmentCosts

_MAX_CACHED_POSITIONS = 2**20  # of the costs of like nodes, whose times take about 60 bytes for each
_MAX_CACHED_ENTRIES = 2**21  # of node costs, as positions times ranks; each is about 100 bytes
_MAX_CACHED_RUNS = 2**20  # of the search's tables; each run is about 100 bytes

_Value = TypeVar("_Value")


class SizedCache(Generic[_Value]):
    """Drops what was used least recently, once the sizes add up to more than the capacity."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: OrderedDict[Hashable, tuple[_Value, int]] = OrderedDict()

    def get(self, key: Hashable) -> _Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def add(self, key: Hashable, value: _Value, size: int) -> _Value:
        """Keep a value under a new key, even one that is too large by itself, and return it."""
        while self._entries and self._room < size:
            _, (_, freed) = self._entries.popitem(last=False)
            self._room += freed
        self._entries[key], self._room = (value, size), self._room - size
        return value


@dataclass(frozen=True)
class Caches:
    """Their keys begin with the model."""

    like_costs: SizedCache[LikeCosts] = field(default_factory=lambda: SizedCache(_MAX_CACHED_POSITIONS))
    node_costs: SizedCache[NodeCosts] = field(default_factory=lambda: SizedCache(_MAX_CACHED_ENTRIES))
    tables: SizedCache[SegmentCosts] = field(default_factory=lambda: SizedCache(_MAX_CACHED_RUNS))
