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
from fxshard.cost_model.expert_layers import layer_of_expert_weights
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
        self._last_spread: tuple[Hashable, float] = None, 0.0
        self._limits_bytes: dict[tuple[int, ...], float] = {}  # of the working GPUs, by the idle ones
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
        by_kind = {
            kind: self._row_seconds(config.at_stage(kinds.index(kind))) for kind in dict.fromkeys(kinds)
        }
        # Configurations that differ in nothing that a floor sees are listed one after another.
        key = config.widths, config.microbatches, tuple(map(id, by_kind.values())), kinds
        if key != self._last_spread[0]:
            self._last_spread = key, spread_seconds(config, [by_kind[kind] for kind in kinds])
        return config.microbatch_rows * self._last_spread[1]

    def utilisation(self, config: ParallelConfig) -> float:
        """Return the share of the working GPUs' memory that weights, gradients, state and overhead take."""
        cluster, (weight_bytes, gradient_bytes) = self._request.cluster, self._unsharded_bytes
        if config.offloads_to_fit or self._request.offload == "full":
            return 0.0
        state = OPTIMIZERS[config.workload.optimizer].state
        by_level = np.array([state * gradient_bytes, gradient_bytes, weight_bytes])
        others, experts = by_level.T.tolist()
        nbytes = sum(others[: config.zero]) + config.dp * sum(others[config.zero :])
        copies = 1 if config.expert_parallel else config.dp
        nbytes += sum(experts[: config.zero]) + copies * sum(experts[config.zero :])
        if config.idle_ranks not in self._limits_bytes:
            self._limits_bytes[config.idle_ranks] = float(
                np.delete(cluster.limits_bytes, config.idle_ranks).sum()
            )
        limits_bytes, working = self._limits_bytes[config.idle_ranks], cluster.gpus - len(config.idle_ranks)
        overhead_bytes = min(
            gpu.overhead_bytes + (working > 1) * gpu.communicator_bytes
            for gpu in cluster.profiles or (cluster.gpu,)
        )
        return (nbytes + working * overhead_bytes) / limits_bytes

    @cached_property
    def _unsharded_bytes(self) -> tuple[Array, Array]:
        """The weights and the gradients, each of all but the experts, and of the experts."""
        model = self._space.unsharded()
        experts, parameters = layer_of_expert_weights(model.graph.nodes), model.parameters
        is_expert = np.array([name in experts for name in parameters.reads], int)
        return (
            np.bincount(is_expert, parameters.weight_bytes[:, 0], 2),
            np.bincount(is_expert, parameters.gradient_bytes[:, 0], 2),
        )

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
        gpus, tp = at_stage.gpus, at_stage.tp
        if (gpus, tp) not in self._row_s:
            rates = sum(1 / np.maximum(self._unsharded_row_s(gpu), _TINY_S) for gpu in gpus)
            self._row_s[gpus, tp] = _by_read(self._space.unsharded(), len(gpus) / np.asarray(rates) / tp)
        return self._row_s[gpus, tp]

    def _priced_for_endless_rows(self, model: CostModel) -> Array:
        """Return a row's time at each node, if the tensor group is within a node of the cluster."""
        request, tp, gpus = self._request, model.graph.tp, model.graph.gpus
        cluster = Cluster(gpus[0], (gpus[0].memory_bytes,) * tp, gpus_per_node=tp).with_profiles(gpus)
        endless = replace(request, cluster=cluster, workload=replace(request.workload, batch=_ENDLESS_ROWS))
        times = model.node_costs(ParallelConfig.uniform(endless, tp, 1, 1, 1, 0)).times
        return _MARGIN * (times.forward.device + times.backward.device) / _ENDLESS_ROWS


def _by_read(model: CostModel, node_s: Array) -> Array:
    return np.add.reduceat(node_s, model.graph.start_of_read)
