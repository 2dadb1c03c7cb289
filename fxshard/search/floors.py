"""Bounds that are rougher than those of `bounds`, but need no graph lowered or priced for the purpose.

They take a lowered width's times from its `RowCosts`. Until a width has been lowered, it is taken to divide
the work of one GPU perfectly, and to send nothing. A node for which GPU `g` alone takes `t[g]` then takes

    1 / sum(1 / t[g])

A context group is taken to divide a tensor group's times and activations perfectly too, so its own graph is
lowered only if that may win.
"""

from collections.abc import Hashable
from functools import cached_property

import numpy as np

from fxshard.core.cluster import Gpu
from fxshard.core.request import Request
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.model import SecondsByRead
from fxshard.cost_model.optimizer_costs import OPTIMIZERS
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.step_time import imbalance_factor
from fxshard.search.bounds import least_sum, spread_seconds
from fxshard.search.filling import may_finish
from fxshard.search.row_costs import RowCosts
from fxshard.search.space import SearchSpace, tensor_groups
from fxshard.search.stage_loads import StageLoad

_TINY_S = 1e-30


class Floors:
    """The floors of one request's configurations."""

    def __init__(self, space: SearchSpace, request: Request) -> None:
        self._space, self._request = space, request
        self._perfectly_divided: dict[Hashable, Array] = {}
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
        by_profile = np.array([self._unsharded(gpu).node_s for gpu in cluster.profiles or (cluster.gpu,)])
        whole_s = np.maximum(by_profile.sum(1), _TINY_S)
        least_rows = self._request.workload.batch * (by_profile / whole_s[:, None]).min(0).sum()
        by_rank = whole_s[list(cluster.profile_of_rank or [0] * cluster.gpus)]
        return float(least_rows / (1 / np.sort(by_rank)[:working_gpus]).sum())

    def of_config(self, config: ParallelConfig, any_microbatches: bool = False) -> float:
        """Return the least step at any ZeRO level.

        With `any_microbatches`, a configuration whose microbatches have one row stands for all larger ones.
        """
        if not self._space.divides_batch:
            return 0.0
        return max(self._of_replica(each, any_microbatches) for each in (config, *config.unlike_replicas))

    def _of_replica(self, config: ParallelConfig, any_microbatches: bool) -> float:
        kind_of_stage, at_stages = _kinds(config)
        seconds = [self._seconds(at_stage, any_microbatches) for at_stage in at_stages]
        if not self._grows_with_rows:
            return least_sum([seconds[kind].decode for kind in kind_of_stage])
        both_s = [each.forward + each.backward for each in seconds]
        return spread_seconds(config, [both_s[kind] for kind in kind_of_stage])

    def may_take(self, config: ParallelConfig, max_seconds: float, any_microbatches: bool = False) -> bool:
        """Return False only if no layout fits within `max_seconds`, at this ZeRO level or a lower one."""
        if not self._grows_with_rows:
            return True
        kind_of_stage, at_stages = _kinds(config)
        if not all(map(self._space.is_lowered, at_stages)):
            return True
        imbalance, loads = 1.0 if any_microbatches else imbalance_factor(config), []
        for at_stage in at_stages:
            costs, (forward_s, backward_s, _) = (
                self._costs(at_stage),
                self._seconds(at_stage, any_microbatches),
            )
            lasting_bytes = (_copies(config)[..., None] * costs.weight_bytes).sum((0, 1)) / config.replicas
            once_s = np.zeros_like(forward_s)
            loads.append(
                StageLoad(
                    imbalance * forward_s, imbalance * backward_s, once_s, lasting_bytes, costs.activations
                )
            )
        return may_finish(config, [loads[kind] for kind in kind_of_stage], max_seconds, 1 / config.cp)

    def utilisation(self, config: ParallelConfig) -> float:
        """Return the share of the working GPUs' memory that weights, gradients, state and overhead take."""
        cluster = self._request.cluster
        if config.offloads_to_fit or self._request.offload == "full":
            return 0.0
        nbytes = float((_copies(config) * self._unsharded_bytes).sum())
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
    def _unsharded_bytes(self) -> Array:
        """The weights and the gradients, each of all but the experts, and of the experts."""
        model = self._space.unsharded()
        both = model.parameters.weight_bytes, model.parameters.gradient_bytes
        return np.array([np.bincount(model.is_expert, nbytes[:, 0], 2) for nbytes in both])

    def _unsharded(self, gpu: Gpu) -> RowCosts:
        return self._space.row_costs(self._space.on_gpus(self._space.unsharded(), (gpu,)), self._request)

    def _costs(self, at_stage: ParallelConfig) -> RowCosts:
        return self._space.row_costs(self._space.lowered(at_stage), self._request)

    def _seconds(self, at_stage: ParallelConfig, any_microbatches: bool) -> SecondsByRead:
        """Return the least times of a microbatch."""
        seconds = self._seconds_without_cp(at_stage, any_microbatches)
        return seconds if at_stage.cp == 1 else SecondsByRead(*(each / at_stage.cp for each in seconds))

    def _seconds_without_cp(self, at_stage: ParallelConfig, any_microbatches: bool) -> SecondsByRead:
        """Before a lowering, both passes count as the forward one."""
        rows = at_stage.microbatch_rows
        if self._space.is_lowered(at_stage):
            costs = self._costs(at_stage)
            owners = at_stage.replicas if at_stage.expert_parallel else 1
            return (costs.in_endless_microbatch if any_microbatches else costs.of_microbatch)(rows, owners)
        nothing = np.zeros(len(self._space.unsharded().graph.start_of_read))
        if not self._grows_with_rows:
            return SecondsByRead(nothing, nothing, nothing)
        gpus, tp = key = at_stage.gpus, at_stage.tp
        if key not in self._perfectly_divided:
            rates = sum(1 / np.maximum(self._unsharded(gpu).node_s, _TINY_S) for gpu in gpus)
            self._perfectly_divided[key] = self._unsharded(gpus[0]).by_read(
                len(gpus) / np.asarray(rates) / tp
            )
        return SecondsByRead(rows * self._perfectly_divided[key], nothing, nothing)


def _kinds(config: ParallelConfig) -> tuple[list[int], list[ParallelConfig]]:
    """Return the number of each stage's kind, and the configuration at a stage of each kind."""
    kinds: tuple[Hashable, ...] = tensor_groups(config)
    if config.request.cluster.is_mixed:
        kinds = tuple(zip(kinds, config.gpus_by_stage))
    numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
    if len(numbers) == 1:
        return [0] * config.pp, [config]
    return [numbers[kind] for kind in kinds], [config.at_stage(kinds.index(kind)) for kind in numbers]


def _copies(config: ParallelConfig) -> Array:
    """Return how often all replicas together hold a byte, by [weights or gradients, others or experts].

    The optimizer's state counts with the gradients.
    """
    whole = np.array([config.replicas, 1 if config.expert_parallel else config.replicas])
    state, gradients, weights = (np.ones(2) if config.zero >= level else whole for level in (1, 2, 3))
    return np.array([weights, gradients + OPTIMIZERS[config.workload.optimizer].state * state])
