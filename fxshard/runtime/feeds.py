"""Finds the values that a stage's function takes. Each is looked up only as often as it can change.

Weights, their encodings, devices and groups are looked up once. Each call brings its inputs, constants and
seed, and a supply of the weights that are not plain. Each microbatch has its own sizes, received tensors,
cache entries, batch totals, fetcher, dispatcher and offloader.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxshard.core.local_graph import (
    CacheFeed,
    ConstantFeed,
    ContextGroupFeed,
    DeviceFeed,
    DispatcherFeed,
    EncodingFeed,
    Feed,
    FetcherFeed,
    FillingFeed,
    GroupFeed,
    InputFeed,
    OffloaderFeed,
    ReceivedFeed,
    SeedFeed,
    SizeFeed,
    TotalsFeed,
    WeightFeed,
)
from fxshard.core.ops.dispatch import Dispatcher
from fxshard.core.ops.fetching import Fetcher
from fxshard.runtime.backends.base import ByRank, Transport
from fxshard.runtime.effects import DeviceConstants
from fxshard.runtime.job import Job
from fxshard.runtime.offloaded_activations import Offloader

Totals = Callable[[int, Tensor], Tensor] | None  # what a `TotalsFeed` stands for
_PER_CALL = (ConstantFeed, SeedFeed, FillingFeed, FetcherFeed, DispatcherFeed)
_PER_MICROBATCH = (SizeFeed, ReceivedFeed, FetcherFeed, DispatcherFeed, OffloaderFeed, TotalsFeed)


class StageFeeds:
    """The feeds of one stage's function in one replica, for a job and for those that repeat it."""

    def __init__(
        self,
        job: Job,
        transport: Transport,
        devices: Mapping[int, torch.device],
        constants: DeviceConstants,
        dp_rank: int,
        stage: int,
    ) -> None:
        self._transport, self._devices, self._constants = transport, devices, constants
        self._dp_rank, self._tp = dp_rank, job.program.stages[stage].tp
        function = job.program.function(stage)
        self.ranks = job.ranks_of(dp_rank, stage)  # by their keys in the function
        self._values: list[Any] = [self._lasting(self.ranks[member], feed) for member, feed in function.feeds]
        self._cache_keys: list[tuple[int, tuple[int, str]]] = []  # each feed's index, and its key in the job
        self._input_indices: dict[int, dict[int, int]] = {}  # by leaf, and by the key of a rank that reads it
        self._per_call: list[tuple[int, int, Feed]] = []  # each after its index and its rank's key
        self._per_microbatch: list[tuple[int, int, Feed]] = []
        for index, member, feed in function.other_than_weights:
            if isinstance(feed, CacheFeed):
                self._cache_keys.append((index, (self.ranks[member], feed.entry)))
            elif isinstance(feed, InputFeed):
                self._input_indices.setdefault(feed.leaf, {})[member] = index
            if isinstance(feed, _PER_CALL):
                self._per_call.append((index, member, feed))
            if isinstance(feed, _PER_MICROBATCH):
                self._per_microbatch.append((index, member, feed))

    def _lasting(self, rank: int, feed: Feed) -> object:
        """Return a feed's value if it is the same in all calls, and otherwise None."""
        match feed:
            case WeightFeed(name):
                return self._transport.weight(rank, name)
            case EncodingFeed(_, shard):
                return shard
            case DeviceFeed():
                return self._devices[rank]
            case GroupFeed():
                return self._transport.tensor_group
            case ContextGroupFeed():
                return self._transport.context_group
        assert isinstance(feed, (InputFeed, CacheFeed, *_PER_CALL, *_PER_MICROBATCH))
        return None

    def of_call(self, job: Job) -> list[Any]:
        """Send a call's inputs to the ranks, and return the values that all its microbatches share."""
        values = self._values.copy()
        for leaf, indices in sorted(self._input_indices.items()):
            for member, copy in zip(self.ranks, self._copies_of(job.inputs[leaf]), strict=True):
                if member in indices:
                    values[indices[member]] = copy
        for index, member, feed in self._per_call:
            rank = self.ranks[member]
            match feed:
                case ConstantFeed(name):
                    values[index] = self._constants.on(job.constants[name], self._devices[rank])
                case SeedFeed():
                    values[index] = job.seed
                case FillingFeed():
                    values[index] = {}
                case FetcherFeed():  # Each microbatch has a fetcher of its own, which draws on this.
                    values[index] = self._transport.supply(rank)
                case DispatcherFeed():  # as for a fetcher
                    values[index] = self._transport.exchange(rank)
        return values

    def _copies_of(self, x: Tensor) -> Iterator[Tensor]:
        """Yield an input on the device of each rank."""
        ranks = list(self.ranks.values())
        for first in range(0, len(ranks), self._tp):
            yield from self._transport.replicate_input(x, ranks[first : first + self._tp])

    def of_microbatch(
        self,
        job: Job,
        of_call: list[Any],
        microbatch: int,
        rows: range,
        received: ByRank,
        totals_of: Callable[[int], Totals],
    ) -> list[Any]:
        """Return a value for each feed. `totals_of` takes a rank's key in the function."""
        values, offloader = of_call.copy(), None
        for index, key in self._cache_keys:
            values[index] = job.cache_shards.pop(key)
        replicas = range(self._dp_rank, self._dp_rank + job.program.replicas_together)
        sizes = [job.sizes_for(rows, microbatch, dp_rank) for dp_rank in replicas]
        received_by_rank = dict(zip(self.ranks, received))
        for index, member, feed in self._per_microbatch:
            match feed:
                case SizeFeed(symbol):
                    values[index] = sizes[member // self._tp][symbol]
                case ReceivedFeed(position):
                    values[index] = received_by_rank[member][position]
                case FetcherFeed(buckets):
                    values[index] = Fetcher(values[index], buckets)
                case DispatcherFeed(dispatches):
                    on_arrival = partial(job.routing_load.add, self.ranks[member], microbatch)
                    values[index] = Dispatcher(values[index], dispatches, on_arrival)
                case OffloaderFeed():
                    values[index] = offloader = offloader or Offloader()
                case TotalsFeed():
                    values[index] = totals_of(member)
        return values
