"""What a lowered graph costs at least for any microbatch, from pricing it for one row and for endless rows.

A row costs the least in an endless microbatch, whose waves are full and whose weights are read once for all
rows. So `rows` take at least `rows` times that. They also take at least as long as a single row does. Where
`n` replicas divide the experts, a rank has at least one `n`th of what those take for that row.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fxshard.core.cluster import Cluster
from fxshard.core.request import Request
from fxshard.cost_model.activation_memory import least_saved_by_read
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.graph_arrays import NO_REGION
from fxshard.cost_model.host_time import NodeTimes, Seconds
from fxshard.cost_model.model import CostModel, SecondsByRead
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.passes.op_table.expert_costs import MOST_FIXED_LAUNCHES
from fxshard.search.recomputation import choices
from fxshard.search.stage_loads import Activations, Cheapest, Narrowest

_ENDLESS_ROWS = 2**16
# Those rows still have a last wave, and a few sharded ops read less than their part of the whole one.
_MARGIN = 0.99


class _Held(NamedTuple):
    """The least that a row in flight holds in training."""

    choices: list[bool]  # whether a block is recomputed
    saved_bytes: Array  # by [choice, read]
    least_saved_bytes: Cheapest
    narrowest: Narrowest


class RowCosts:
    """The least costs of one cost model under a request, if its tensor group is within a node."""

    def __init__(self, model: CostModel, request: Request) -> None:
        self._model, self._request, self._graph = model, request, model.graph
        self._by_rows: dict[tuple[int, int], SecondsByRead] = {}

    @cached_property
    def node_s(self) -> Array:
        """A row's time at each node, in an endless microbatch."""
        return self._row_times.forward.device + self._row_times.backward.device

    def in_endless_microbatch(self, rows: int, owners: int) -> SecondsByRead:
        """Return the times of so many rows among endless others. Decoding does not grow with the rows."""
        if self._request.workload.mode == "generate":
            return self.of_microbatch(1, owners)
        return SecondsByRead(*(rows * self._row_s_by_read))

    @cached_property
    def _row_s_by_read(self) -> Array:
        forward_s, backward_s = self._row_times.forward.device, self._row_times.backward.device
        return np.array([self.by_read(node_s) for node_s in (forward_s, backward_s, 0 * forward_s)])

    def of_microbatch(self, rows: int, owners: int) -> SecondsByRead:
        """Return the least times of so many rows, where `owners` replicas divide the experts.

        A prefill counts for nothing, since it may be in chunks.
        """
        if (rows, owners) not in self._by_rows:
            single, nothing = self._single_row_times, np.zeros(len(self._graph.nodes))
            if single.decode:
                steps = self._request.workload.new_tokens - 1
                node_s = nothing, nothing, self._at_least(single.decode, owners, nothing, steps)
            else:
                endless = self._row_times
                forward_s = self._at_least(single.forward, owners, rows * endless.forward.device)
                backward_s = self._at_least(single.backward, owners, rows * endless.backward.device)
                node_s = forward_s, backward_s, nothing
            self._by_rows[rows, owners] = SecondsByRead(*map(self.by_read, node_s))
        return self._by_rows[rows, owners]

    def _at_least(self, single_row: Seconds, owners: int, device_s: Array, passes: int = 1) -> Array:
        """In one process the host's times depend on where it waits, so only the devices' are taken."""
        least = single_row.scaled(np.where(self._is_outside_experts, 1, 1 / owners))
        gpu, host_s = self._graph.gpus[0], least.host
        if gpu.kind == "cuda":  # an owner of fewer experts still makes the launches that they all share
            shared_s = passes * MOST_FIXED_LAUNCHES * gpu.launch_s
            host_s = np.maximum(host_s, np.minimum(single_row.host, shared_s))
        seconds = Seconds(np.maximum(least.device, device_s), host_s)
        return seconds.limiting if self._request.executor == "torchrun" else seconds.device

    @cached_property
    def activations(self) -> Activations | None:
        """What a row saves, and what it takes to save less in an endless microbatch."""
        again_s = self._row_times.recompute.device * (self._graph.region != NO_REGION)
        return self.activations_at(np.array([self.by_read(self.node_s), self.by_read(self.node_s + again_s)]))

    def activations_at(self, row_s: Array) -> Activations | None:
        """Return the same where a row takes these times, by [whether recomputed, read]."""
        if self._held is None:
            return None
        seconds, saved_bytes = row_s[np.array(self._held.choices, int)], self._held.saved_bytes
        # Any price gives a bound. It is closest at the rate at which recomputing frees memory.
        freed_bytes = (saved_bytes[0] - saved_bytes[-1]).sum()
        price = float((seconds[-1] - seconds[0]).sum() / freed_bytes) if freed_bytes > 0 else 0.0
        priced_s = Cheapest.of(seconds + price * saved_bytes, self._graph.block_of_read)
        return Activations(self._held.least_saved_bytes, price, priced_s, seconds[0], self._held.narrowest)

    @cached_property
    def _held(self) -> _Held | None:
        """It leaves out the casts of weights, which may be fetched, and what is within a layer of experts."""
        graph, endless = self._graph, self._alone(_ENDLESS_ROWS)
        if endless.workload.mode != "train" or not graph.boundaries.reads:
            return None
        counts = self._is_outside_experts.copy()
        counts[self._model.weight_reads.result] = False
        recomputed = [graph.recomputed_nodes(np.full(graph.block_count, each)) for each in choices(endless)]
        costs = self._model.node_costs(endless)
        for_a_row = _MARGIN / _ENDLESS_ROWS * (1 + min(gpu.allocator_slack for gpu in graph.gpus))
        saved_bytes = for_a_row * least_saved_by_read(graph, costs, recomputed, counts)
        crossing_bytes = for_a_row * costs.boundary_bytes[graph.start_of_read[1:]].mean(1)
        least_saved_bytes = Cheapest.of(saved_bytes, graph.block_of_read)
        return _Held(choices(endless), saved_bytes, least_saved_bytes, Narrowest.of(crossing_bytes))

    @cached_property
    def weight_bytes(self) -> Array:
        """By [weights or gradients, all but experts or experts, read], the mean of the ranks."""
        model, is_expert = self._model, self._model.is_expert[:, None]
        return np.array(
            [
                [model.at_first_reads(mask * nbytes).mean(1) for mask in (~is_expert, is_expert)]
                for nbytes in (model.parameters.weight_bytes, model.parameters.gradient_bytes)
            ]
        )

    def by_read(self, by_node: Array) -> Array:
        return np.add.reduceat(by_node, self._graph.start_of_read)

    @cached_property
    def _row_times(self) -> NodeTimes:
        return self._times(_ENDLESS_ROWS).scaled(np.array(_MARGIN / _ENDLESS_ROWS))

    @cached_property
    def _single_row_times(self) -> NodeTimes:
        return self._times(1).scaled(np.array(_MARGIN))

    def _times(self, rows: int) -> NodeTimes:
        return self._model.unchunked_times(self._alone(rows))

    @cached_property
    def _is_outside_experts(self) -> Array:
        is_outside = np.ones(len(self._graph.nodes), bool)
        for layers in self._graph.experts:
            is_outside[np.concatenate([layers.projections, layers.weights, layers.hidden])] = False
        return is_outside

    def _alone(self, rows: int) -> ParallelConfig:
        """Return the configuration of one stage in one node, which has these rows as one microbatch."""
        request, tp, cp, gpus = self._request, self._graph.tp, self._model.cp, self._graph.gpus
        cluster = Cluster(gpus[0], (gpus[0].memory_bytes,) * tp * cp, gpus_per_node=tp * cp)
        cluster = cluster.with_profiles(gpus * cp)
        alone = replace(request, cluster=cluster, workload=replace(request.workload, batch=rows))
        return replace(ParallelConfig.uniform(alone, tp, 1, 1, 1, 0), cp=cp)
