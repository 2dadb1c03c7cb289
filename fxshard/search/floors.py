"""Bounds that are rougher than those of `bounds`, but need no graph lowered or priced for the purpose.

A row costs the least in an endless microbatch, whose waves are full and whose weights are read once for all
rows. So `rows` take at least `rows` times that. Until a width has been lowered, it is taken to divide the
work of one GPU perfectly, and to send nothing.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np

from fxshard.core.request import Request
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.model import CostModel
from fxshard.cost_model.optimizer_costs import OPTIMIZERS
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.search.bounds import spread_seconds
from fxshard.search.space import SearchSpace

_ENDLESS_ROWS = 2**16
# Those rows still have a last wave, and a few sharded ops read less than their part of the whole one.
_MARGIN = 0.99


class Floors:
    """The floors of one request's configurations."""

    def __init__(self, space: SearchSpace, request: Request) -> None:
        self._space, self._request = space, request
        self._row_s: dict[Hashable, Array] = {}
        # A generation's steps are bound by the weights and the launches, which no number of rows tells.
        self._grows_with_rows = space.divides_batch and request.workload.mode != "generate"

    def of_count(self, working_gpus: int) -> float:
        """Return the least step of any configuration in which so many GPUs work."""
        if not self._grows_with_rows:
            return 0.0
        return self._request.workload.batch * float(self._unsharded_row_s.sum()) / working_gpus

    def of_config(self, config: ParallelConfig) -> float:
        if not self._grows_with_rows:
            return 0.0
        by_width = {
            tp: self._row_seconds(config.at_stage(config.widths.index(tp))) for tp in set(config.widths)
        }
        return config.microbatch_rows * spread_seconds(config, [by_width[tp] for tp in config.widths])

    def utilisation(self, config: ParallelConfig) -> float:
        """Return the share of all working GPUs' memory that the weights, gradients and state take."""
        cluster, (weight_bytes, gradient_bytes) = self._request.cluster, self._unsharded_bytes
        if config.offloads_to_fit or self._request.offload == "full":
            return 0.0
        state_bytes = OPTIMIZERS[config.workload.optimizer].state * gradient_bytes
        divided_by_level = state_bytes, gradient_bytes, weight_bytes
        nbytes = sum(divided_by_level[: config.zero]) + config.dp * sum(divided_by_level[config.zero :])
        limits_bytes = sum(cluster.limits_bytes) - sum(
            cluster.limits_bytes[rank] for rank in config.idle_ranks
        )
        return nbytes / limits_bytes

    @cached_property
    def _unsharded_bytes(self) -> tuple[float, float]:
        parameters = self._space.unsharded().parameters
        return float(parameters.weight_bytes.sum()), float(parameters.gradient_bytes.sum())

    @cached_property
    def _unsharded_row_s(self) -> Array:
        return self._priced_for_endless_rows(self._space.unsharded())

    def _row_seconds(self, at_stage: ParallelConfig) -> Array:
        if not self._space.is_lowered(at_stage):
            return self._unsharded_row_s / at_stage.tp
        model = self._space.lowered(at_stage)
        if model not in self._row_s:
            self._row_s[model] = self._priced_for_endless_rows(model)
        return self._row_s[model]

    def _priced_for_endless_rows(self, model: CostModel) -> Array:
        """Return a row's time from each read to the next, if the tensor group is within a node."""
        request, tp = self._request, model.graph.tp
        cluster = replace(request.cluster, gpus_per_node=max(tp, request.cluster.gpus_per_node))
        endless = replace(request, cluster=cluster, workload=replace(request.workload, batch=_ENDLESS_ROWS))
        times = model.node_costs(ParallelConfig.uniform(endless, tp, 1, 1, 1, 0)).times
        node_s = times.forward.device + times.backward.device
        return _MARGIN * np.add.reduceat(node_s, model.graph.start_of_read) / _ENDLESS_ROWS
