"""Bounds that are rougher than those of `bounds`, but need no graph lowered or priced for the purpose.

A row costs the least in an endless microbatch, whose waves are full and whose weights are read once for all
rows. So `rows` take at least `rows` times that. Until a width has been lowered, it is taken to divide the
work of one GPU perfectly, and to send nothing. A node for which GPU `g` alone takes `t[g]` then takes

    1 / sum(1 / t[g])
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np

from fxshard.core.cluster import Cluster, Gpu
from fxshard.core.request import Request
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.model import CostModel
from fxshard.cost_model.optimizer_costs import OPTIMIZERS
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.search.bounds import spread_seconds
from fxshard.search.space import SearchSpace, tensor_groups

_ENDLESS_ROWS = 2**16
# Those rows still have a last wave, and a few sharded ops read less than their part of the whole one.
_MARGIN = 0.99
_TINY_S = 1e-30


class Floors:
    """The floors of one request's configurations."""

    def __init__(self, space: SearchSpace, request: Request) -> None:
        self._space, self._request = space, request
        self._row_s: dict[Hashable, Array] = {}
        # A generation's steps are bound by the weights and the launches, which no number of rows tells.
        self._grows_with_rows = space.divides_batch and request.workload.mode != "generate"

    def of_count(self, working_gpus: int) -> float:
        """Return the least step of any configuration in which so many GPUs work.

        With `T[g]` for a row's time on GPU `g` alone, a second there does `1 / T[g]` of a row. A node is
        `t[g] / T[g]` of a row, so all of them together are at least `sum(min(t[g] / T[g]))`.
        """
        if not self._grows_with_rows:
            return 0.0
        cluster = self._request.cluster
        by_profile = np.array([self._unsharded_row_s(gpu) for gpu in cluster.profiles or (cluster.gpu,)])
        whole_s = np.maximum(by_profile.sum(1), _TINY_S)
        least_rows = self._request.workload.batch * (by_profile / whole_s[:, None]).min(0).sum()
        by_rank = whole_s[list(cluster.profile_of_rank or [0] * cluster.gpus)]
        return float(least_rows / (1 / np.sort(by_rank)[:working_gpus]).sum())

    def of_config(self, config: ParallelConfig) -> float:
        if not self._grows_with_rows:
            return 0.0
        return max(map(self._of_replica, (config, *config.unlike_replicas)))

    def _of_replica(self, config: ParallelConfig) -> float:
        kinds: tuple[Hashable, ...] = tensor_groups(config)
        if config.request.cluster.is_mixed:
            kinds = tuple(zip(kinds, config.gpus_by_stage))
        by_kind = {kind: self._row_seconds(config.at_stage(kinds.index(kind))) for kind in set(kinds)}
        return config.microbatch_rows * spread_seconds(config, [by_kind[kind] for kind in kinds])

    def utilisation(self, config: ParallelConfig) -> float:
        """Return the share of the working GPUs' memory that weights, gradients, state and overhead take."""
        cluster, (weight_bytes, gradient_bytes) = self._request.cluster, self._unsharded_bytes
        if config.offloads_to_fit or self._request.offload == "full":
            return 0.0
        state_bytes = OPTIMIZERS[config.workload.optimizer].state * gradient_bytes
        divided_by_level = state_bytes, gradient_bytes, weight_bytes
        nbytes = sum(divided_by_level[: config.zero]) + config.dp * sum(divided_by_level[config.zero :])
        limits_bytes = sum(cluster.limits_bytes) - sum(
            cluster.limits_bytes[rank] for rank in config.idle_ranks
        )
        working = cluster.gpus - len(config.idle_ranks)
        overhead_bytes = min(
            gpu.overhead_bytes + (working > 1) * gpu.communicator_bytes
            for gpu in cluster.profiles or (cluster.gpu,)
        )
        return (nbytes + working * overhead_bytes) / limits_bytes

    @cached_property
    def _unsharded_bytes(self) -> tuple[float, float]:
        parameters = self._space.unsharded().parameters
        return float(parameters.weight_bytes.sum()), float(parameters.gradient_bytes.sum())

    def _unsharded_row_s(self, gpu: Gpu) -> Array:
        """Return a row's time at each node, on one GPU."""
        if gpu not in self._row_s:
            model = self._space.on_gpus(self._space.unsharded(), (gpu,))
            self._row_s[gpu] = self._priced_for_endless_rows(model)
        return self._row_s[gpu]

    def _row_seconds(self, at_stage: ParallelConfig) -> Array:
        """Return a row's time from each read to the next."""
        if self._space.is_lowered(at_stage):
            model = self._space.lowered(at_stage)
            if model not in self._row_s:
                self._row_s[model] = _by_read(model, self._priced_for_endless_rows(model))
            return self._row_s[model]
        gpus = at_stage.gpus
        if gpus not in self._row_s:
            rates = sum(1 / np.maximum(self._unsharded_row_s(gpu), _TINY_S) for gpu in gpus)
            self._row_s[gpus] = _by_read(self._space.unsharded(), len(gpus) / np.asarray(rates))
        return self._row_s[gpus] / at_stage.tp

    def _priced_for_endless_rows(self, model: CostModel) -> Array:
        """Return a row's time at each node, if the tensor group is within a node of the cluster."""
        request, tp, gpus = self._request, model.graph.tp, model.graph.gpus
        cluster = Cluster(gpus[0], (gpus[0].memory_bytes,) * tp, gpus_per_node=tp).with_profiles(gpus)
        endless = replace(request, cluster=cluster, workload=replace(request.workload, batch=_ENDLESS_ROWS))
        times = model.node_costs(ParallelConfig.uniform(endless, tp, 1, 1, 1, 0)).times
        return _MARGIN * (times.forward.device + times.backward.device) / _ENDLESS_ROWS


def _by_read(model: CostModel, node_s: Array) -> Array:
    return np.add.reduceat(node_s, model.graph.start_of_read)
