"""What no layout of a parallel configuration can beat. The graph is spread perfectly over its stages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fxshard.cost_model.arrays import Array, masked
from fxshard.cost_model.keeping.offload import NO_OFFLOAD, Offload
from fxshard.cost_model.optimizer_costs import optimizer_bytes, optimizer_seconds
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.parameter_bytes import ParameterBytes
from fxshard.cost_model.pipeline_model import PipelineModel, StageKind
from fxshard.cost_model.stage_costs import (
    boundary_latency_seconds,
    early_sum_seconds,
    least_once_seconds,
    replica_traffic_bytes,
)
from fxshard.cost_model.step_time import imbalance_factor, least_config_seconds, least_unlike_seconds
from fxshard.search import recomputation
from fxshard.search.filling import may_finish
from fxshard.search.space import SearchSpace
from fxshard.search.stage_loads import StageLoad

_TINY = 1e-30


@dataclass(frozen=True)
class LowerBound:
    """What no layout of a configuration can beat, whatever its boundaries and its recomputation."""

    config: ParallelConfig
    step_s: float
    comm_bytes: float
    utilisation: float

    @property
    def may_fit(self) -> bool:
        return self.utilisation <= 1


def lower_bound(space: SearchSpace, config: ParallelConfig) -> LowerBound:
    known = space.known(config)
    if known.least is None:
        model = space.pipeline_model(config)
        offload = model.most_offload(config)
        comm_bytes = min(_least_traffic_bytes(kind, config, offload) for kind in model.kinds)
        known.least = (
            _least_step_seconds(model, config),
            comm_bytes,
            max(_least_utilisation(*replica, offload) for replica in model.replicas(config)),
        )
    return LowerBound(config, *known.least)


def least_plain_seconds(space: SearchSpace, config: ParallelConfig) -> float:
    """Return the least step at any ZeRO level and with any offload, from the passes with plain weights."""
    model, config = space.pipeline_model(config), replace(config, zero=0)
    recomputed, both_s, decode_s = recomputation.extremes(model, config)[0], {}, {}
    for kind in model.kinds:
        seconds = kind.model.least_seconds_by_read(kind.config(config), recomputed[kind.blocks], NO_OFFLOAD)
        both_s[kind] = imbalance_factor(config) * (seconds.forward + seconds.backward)
        decode_s[kind] = seconds.decode
    least_s = spread_seconds(config, [both_s[kind] for kind in model.kind_of_stage])
    return least_s + least_sum([decode_s[kind] for kind in model.kind_of_stage])


def may_take(space: SearchSpace, config: ParallelConfig, max_seconds: float) -> bool:
    """Return False only if no layout fits within `max_seconds`. This sees more than a `LowerBound` does."""
    model = space.pipeline_model(config)
    recomputed, offload = recomputation.extremes(model, config)[0], model.least_offload(config)
    imbalance, loads, decode_s = imbalance_factor(config), {}, {}
    for kind in model.kinds:
        at_stage, by_read = kind.config(config), kind.model.at_first_reads
        layout = at_stage, recomputed[kind.blocks], kind.offload(offload)
        forward_s, backward_s, decode_s[kind] = kind.model.least_seconds_by_read(*layout)
        row_s = imbalance * kind.model.device_seconds_by_read(*layout) / config.microbatch_rows
        row_costs = space.row_costs(kind.model, config.request)
        on_device = kind.model.kept_weights(at_stage, kind.offload(offload)).on_device
        gradient_bytes, expert_bytes = (
            by_read(on_device.gradient_bytes),
            by_read(on_device.expert_gradient_bytes),
        )
        state_bytes, _ = optimizer_bytes(at_stage, gradient_bytes, np.zeros(1), expert_bytes=expert_bytes)
        loads[kind] = StageLoad(
            imbalance * forward_s,
            imbalance * backward_s,
            least_once_seconds(at_stage, gradient_bytes, expert_bytes).mean(1),
            (by_read(on_device.weight_bytes) + gradient_bytes + state_bytes).mean(1),
            row_costs.activations_at(row_s) if space.divides_batch else None,
            early_sum_seconds(at_stage, gradient_bytes).mean(1),
        )
    max_seconds -= least_sum([decode_s[kind] for kind in model.kind_of_stage])
    return may_finish(config, [loads[kind] for kind in model.kind_of_stage], max_seconds)


def _least_traffic_bytes(kind: StageKind, config: ParallelConfig, offload: Offload) -> float:
    """Return the bytes that are sent if all stages are of this kind, and boundaries are free."""
    model, config = kind.model, kind.config(config)
    leanest = model.kept_weights(config, kind.offload(offload))
    summed = leanest.on_device if config.is_one_process else leanest.owners
    reduced_bytes = replica_traffic_bytes(
        config, summed.totals.gradient_bytes - summed.totals.expert_gradient_bytes
    )
    collective_bytes = model.node_totals(config).collective_bytes
    return float(collective_bytes * config.full_microbatches.sum() + config.replicas * reduced_bytes.sum())


def _least_utilisation(model: PipelineModel, config: ParallelConfig, offload: Offload) -> float:
    """Among like stages each tp_rank has its own bytes. Otherwise it is enough that the sum has room."""
    overhead_bytes, by_kind = _least_overhead_bytes(config), []
    for kind in model.kinds:
        at_stage = kind.config(config)
        on_device = kind.model.kept_weights(at_stage, kind.offload(offload)).on_device
        by_kind.append(
            _lasting_bytes(at_stage, on_device) + kind.model.node_totals(at_stage).least_held_bytes
        )
    if len(by_kind) == 1:
        return float(((by_kind[0] + config.pp * overhead_bytes) / config.limits_bytes.sum(0)).max())
    limits_bytes = config.limits_bytes[np.isfinite(config.limits_bytes)]
    return float((min(map(np.sum, by_kind)) + len(limits_bytes) * overhead_bytes) / limits_bytes.sum())


def _least_overhead_bytes(config: ParallelConfig) -> int:
    cluster = config.request.cluster
    return min(gpu.overhead_bytes for gpu in cluster.profiles or (cluster.gpu,))


def _lasting_bytes(config: ParallelConfig, on_device: ParameterBytes) -> Array:
    """Return by tp_rank the least that all stages together hold from one step to the next."""
    weight_bytes, gradient_bytes, expert_bytes = on_device.totals
    state_bytes, _ = optimizer_bytes(
        config, gradient_bytes, np.zeros_like(gradient_bytes), expert_bytes=expert_bytes
    )
    return weight_bytes + gradient_bytes + state_bytes


def _least_host_gradient_bytes(config: ParallelConfig, on_device: ParameterBytes) -> Array:
    """Return by tp_rank the gradients that must go to the host, even if all frozen weights have gone."""
    trained = replace(on_device, weight_bytes=masked(on_device.is_trained, on_device.weight_bytes))
    lasting_bytes = _lasting_bytes(config, trained) + config.pp * _least_overhead_bytes(config)
    excess_share = np.maximum(1 - config.limits_bytes.sum(0) / np.maximum(lasting_bytes, 1), 0)
    return excess_share * on_device.gradient_bytes.sum(0)


class _Work(NamedTuple):
    """The least that a kind of stage would take for the whole graph."""

    by_read_s: Array  # for one microbatch, from each read to the next
    once_s: float
    decode_s: Array  # from each read to the next


def _least_work(kind: StageKind, config: ParallelConfig, recomputed: Array, offload: Offload) -> _Work:
    model, config = kind.model, kind.config(config)
    recomputed, offload = recomputed[kind.blocks], kind.offload(offload)
    kept = model.kept_weights(config, offload)
    forward_s, backward_s, decode_s = model.least_seconds_by_read(config, recomputed, offload)
    once_s = least_once_seconds(config, *kept.on_device.totals[1:])
    if len(kind.stages) == config.pp:  # The last backward pass and the early sums take the longer of the two.
        early_s = early_sum_seconds(config, kept.on_device.totals.gradient_bytes)
        once_s = once_s + np.maximum(early_s - imbalance_factor(config) * backward_s.sum(), 0)
    if offload:
        once_s = once_s + optimizer_seconds(config, *kept.on_host.totals[1:], on_host=True)
    if config.offloads_to_fit and len(kind.stages) == config.pp:
        on_host_s = optimizer_seconds(
            config, _least_host_gradient_bytes(config, kept.on_device), 0, on_host=True
        )
        once_s = np.maximum(once_s, on_host_s)
    return _Work(imbalance_factor(config) * (forward_s + backward_s), float(once_s.max()), decode_s)


def _least_step_seconds(model: PipelineModel, config: ParallelConfig) -> float:
    """Bound the time by that of the least recomputation and the least offload."""
    recomputed, offload = recomputation.extremes(model, config)[0], model.least_offload(config)
    least_s = max(_least_replica_seconds(*each, recomputed, offload) for each in model.replicas(config))
    return max(least_s, model.least_one_thread_seconds(config, recomputed, offload))


def _least_replica_seconds(
    model: PipelineModel, config: ParallelConfig, recomputed: Array, offload: Offload
) -> float:
    work = {kind: _least_work(kind, config, recomputed, offload) for kind in model.kinds}
    by_stage = [work[kind].by_read_s for kind in model.kind_of_stage]
    least_s = spread_seconds(config, by_stage, min(each.once_s for each in work.values()))
    decode_s = least_sum([work[kind].decode_s for kind in model.kind_of_stage])
    if not config.schedule.is_plain:  # under which a microbatch's way may be shorter than its passes
        return least_s
    return max(least_s, least_sum(by_stage) + boundary_latency_seconds(config)) + decode_s


def spread_seconds(config: ParallelConfig, by_stage: Sequence[Array], once_s: float = 0.0) -> float:
    """Return the least step of stages that would take these times from each read to the next.

    Stages of one kind have the same array.
    """
    kinds = {id(by_read_s): by_read_s for by_read_s in by_stage}
    least_s = least_config_seconds(config, np.min(list(kinds.values()), 0), once_s)
    if len(kinds) == 1:
        return least_s
    # Counted in parts of its own time for the whole graph, the stages' work adds up to about 1.
    whole_s = {kind: max(float(by_read_s.sum()), _TINY) for kind, by_read_s in kinds.items()}
    parts = {kind: by_read_s / whole_s[kind] for kind, by_read_s in kinds.items()}
    least_parts = least_sum([parts[id(each)] for each in by_stage] * config.schedule.laps)
    return max(least_s, least_parts * least_unlike_seconds(config, [whole_s[id(each)] for each in by_stage]))


def least_sum(by_stage: Sequence[Array]) -> float:
    """Return the least total of any partition, even one with empty stages, given each stage's cost by read.

    With `P` for a stage's prefix sums, the least for the first `j` reads is `P[j] + min(least[i] - P[i])`
    over `i <= j`, where `least` is that of the stages before it.
    """
    least = None
    for _, (by_read, *_) in groupby(by_stage, id):
        prefix = np.append(0, np.cumsum(by_read))
        least = prefix if least is None else prefix + np.minimum.accumulate(least - prefix)
    assert least is not None
    return float(least[-1])
