"""A stage's peak memory, from the costs of its run of segments.

In training, with `k` microbatches in flight:

    activations = peak of one + (k - 1) * saved by one + k * (inbound + outbound) + one outbound gradient
    optimizer   = state + max(0, a step's temporaries - activations)

The temporaries count only beyond the activations, which are gone by the time that the optimizer steps.
In every mode:

    overhead    = context + communicators * NCCL's buffers + slack * (activations + gradients + cache)

What is fetched or decoded for a moment counts among the activations. Under zero-bubble so do three buffers of
transfers under way, and on stage `s` what `s` microbatches keep for their weights' gradients.
"""

from typing import NamedTuple

import numpy as np

from fxshard.core.keeping import FETCH_BUCKET_BYTES
from fxshard.core.pass_orders import microbatch_groups
from fxshard.core.plan import Memory
from fxshard.core.schedule import microbatches_in_flight
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.group_gpus import per_rank
from fxshard.cost_model.optimizer_costs import optimizer_bytes
from fxshard.cost_model.parallel_config import ParallelConfig, is_one_f_one_b
from fxshard.cost_model.segment_costs import KeptCosts, SegmentCosts


class StageMemory(NamedTuple):
    """The fields of a plan's `Memory`, as arrays of bytes."""

    weights: Array
    gradients: Array
    optimizer: Array
    activations: Array
    kv_cache: Array
    overhead: Array

    @property
    def peak_bytes(self) -> Array:
        return (
            self.weights + self.gradients + self.optimizer + self.activations + self.kv_cache + self.overhead
        )

    def of_rank(self, tp_rank: int) -> Memory:
        return Memory(**{name: int(nbytes[tp_rank]) for name, nbytes in self._asdict().items()})


def stage_memory(
    config: ParallelConfig, run: SegmentCosts, stage: int, batch_output_bytes: float
) -> StageMemory:
    if config.workload.mode == "train":
        activations = _training_activations(config, run, stage, batch_output_bytes)
        gradients = run.gradient_bytes * _gradient_copies(config)
        state, temporaries = optimizer_bytes(
            config,
            run.gradient_bytes,
            run.largest_gradient_bytes,
            run.half_gradient_bytes,
            run.float16_gradient_bytes,
            expert_bytes=run.expert_gradient_bytes,
        )
        optimizer = state + np.maximum(np.maximum(temporaries, run.overlap_bytes) - activations, 0)
    else:
        collected = run.output_bytes * config.row_parts if config.row_parts > 1 else 0
        gathering = _gathering_bytes(config, run, batch_output_bytes)
        activations = np.maximum(run.peak_activation_bytes + collected, gathering)
        gradients = optimizer = np.zeros_like(run.weight_bytes)
    overhead = (
        per_rank(config.gpus, lambda gpu: gpu.overhead_bytes)
        + per_rank(config.gpus, lambda gpu: gpu.communicator_bytes) * _communicators(config, run, stage)
        + per_rank(config.gpus, lambda gpu: gpu.allocator_slack) * (activations + gradients + run.cache_bytes)
    )
    # A layout is kept for long, and a view would keep the tables of all runs with it.
    weights, cache = run.weight_bytes.copy(), run.cache_bytes.copy()
    return StageMemory(weights, gradients, optimizer, activations, cache, overhead)


def host_bytes(config: ParallelConfig, run: KeptCosts, stage: int) -> Array:
    """Return a rank's peak in host memory. Two buckets' gradients are on their way there at a time."""
    if config.workload.mode != "train":
        return run.pinned_bytes
    gradients, largest = run.host_gradient_bytes, run.host_largest_gradient_bytes
    state, temporaries = optimizer_bytes(
        config,
        gradients,
        largest,
        run.host_half_gradient_bytes,
        run.host_float16_gradient_bytes,
        on_host=True,
        expert_bytes=run.host_expert_gradient_bytes,
    )
    bucket_bytes = np.maximum(
        FETCH_BUCKET_BYTES / (config.replicas if config.divides_weights else 1), largest
    )
    arriving = np.minimum(2 * bucket_bytes, gradients) + (_gradient_copies(config) - 1) * gradients
    return (
        run.pinned_bytes
        + arriving
        + state
        + temporaries
        + microbatches_held(config, stage) * run.host_saved_bytes
    )


def _gradient_copies(config: ParallelConfig) -> int:
    """In an ordinary loop the new gradients are summed over the replicas before they join the old ones."""
    return 2 if config.replicas > 1 and not is_one_f_one_b(config.workload) else 1


def microbatches_held(config: ParallelConfig, stage: int) -> int:
    """Return how many are in flight. Under 1F1B, stages of one width differ in nothing else for memory."""
    if config.workload.mode != "train":
        return 1
    if config.schedule.laps > 1:  # at most, in any one lap
        return min(2 * len(microbatch_groups(config.pp, config.microbatches)[0]), config.microbatches)
    if is_one_f_one_b(config.workload):
        return microbatches_in_flight(stage, config.pp, config.microbatches)
    return config.microbatches


def _communicators(config: ParallelConfig, run: SegmentCosts, stage: int) -> Array:
    """Return how many process groups a rank uses under torchrun. A budget holds under either executor.

    Each degree above 1 has a group, and so have the stages that sum the gradients of a tied weight. With
    two stages and no replicas, those are the pipeline's own group.
    """
    of_degrees = sum(degree > 1 for degree in (config.widths[stage], config.pp, config.replicas))
    if config.cp > 1 and config.dp > 1:  # the replicas that divide the positions, and those that divide rows
        of_degrees += 2
    shares_tied_weight = run.tied_traffic_bytes >= 1  # less is a rounding error of the tables
    shares_tied_weight &= config.pp * config.replicas > 2
    return of_degrees + shares_tied_weight.astype(int)


def _training_activations(
    config: ParallelConfig, run: SegmentCosts, stage: int, batch_output_bytes: float
) -> Array:
    peak, in_flight = run.peak_activation_bytes, microbatches_held(config, stage)
    if not is_one_f_one_b(config.workload):
        peak = peak + _gathering_bytes(config, run, batch_output_bytes)
    boundaries = run.inbound_bytes + run.outbound_bytes
    nbytes = peak + (in_flight - 1) * run.saved_bytes + in_flight * boundaries + run.outbound_gradient_bytes
    if not config.schedule.splits_backward or config.microbatches == 1:
        return nbytes
    nbytes = nbytes + run.inbound_bytes + run.outbound_gradient_bytes + run.inbound_gradient_bytes
    if run.deferred is None:
        return nbytes
    # Microbatches wait for their weights' gradients, first beside all in flight and then in their place.
    waiting = min(stage, config.microbatches - 1)
    beside = min(waiting, config.microbatches - in_flight)
    in_place_bytes = np.maximum(run.deferred.kept_bytes - run.saved_bytes - boundaries, 0)
    return nbytes + beside * run.deferred.kept_bytes + (waiting - beside) * in_place_bytes


def _gathering_bytes(config: ParallelConfig, run: SegmentCosts, batch_output_bytes: float) -> Array:
    """Return the memory that it takes to hand every rank the whole batch's outputs."""
    if config.dp == 1:
        return np.full_like(run.output_bytes, batch_output_bytes)
    # The stage that makes them also holds its own rows, and every replica's before they are joined.
    return batch_output_bytes + run.output_bytes * config.gathered_microbatches * (config.dp + 1)
