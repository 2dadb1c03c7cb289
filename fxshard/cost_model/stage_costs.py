"""A stage's memory, time and traffic in one step, from the costs of its run of segments."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fxshard.core.cross_mesh import boundary_traffic
from fxshard.core.plan import PassSeconds
from fxshard.core.sharding import REPLICATE
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.network import BUCKET_BYTES, all_reduce_factor, all_reduce_hops
from fxshard.cost_model.optimizer_costs import optimizer_seconds
from fxshard.cost_model.parallel_config import ParallelConfig, is_one_f_one_b
from fxshard.cost_model.reshards import Reshards
from fxshard.cost_model.segment_costs import KeptCosts, SegmentCosts
from fxshard.cost_model.stage_memory import StageMemory, host_bytes, stage_memory
from fxshard.cost_model.step_time import StageSeconds, imbalance_factor


class PassCosts(NamedTuple):
    """What one microbatch costs a virtual stage, under a schedule whose transfers run beside the passes."""

    forward_s: Array
    backward_s: Array
    weight_gradients_s: Array  # which are a part of `backward_s`
    activation_transfer_s: Array  # across the boundary that follows
    gradient_transfer_s: Array
    sent_bytes: Array

    def of_slowest_rank(self) -> PassSeconds:
        forward_s, backward_s, weights_s, *transfers_s = (float(by_rank.max()) for by_rank in self[:-1])
        return PassSeconds(forward_s, max(backward_s - weights_s, 0.0), weights_s, *transfers_s)


@dataclass(frozen=True)
class StageCosts:
    """The arrays have the shape of the segment costs that were given: by tp_rank, or by candidate run."""

    memory: StageMemory
    forward_s: Array  # of one microbatch, with the transfers that it waits for
    backward_s: Array
    reduce_gradients_s: Array  # once a step, with the optimizer's update
    gather_results_s: Array  # once a step
    decode_s: Array  # of a generation's passes after its prefill, with their transfers
    sent_bytes_per_microbatch: Array
    sent_bytes_per_step: Array
    returned_bytes_per_microbatch: Array  # in one process, sent to rank 0 by the first rank of a tensor group
    host_bytes: Array  # at the peak
    copied_bytes: Array  # to and from the host, in a step
    laps: tuple[PassCosts, ...] = ()  # unless the schedule is 1F1B

    @property
    def transfers_s(self) -> Array | float:
        """The time of a microbatch's transfers to and from later stages, which run beside the passes."""
        return sum((lap.activation_transfer_s + lap.gradient_transfer_s for lap in self.laps), 0.0)

    @property
    def microbatch_s(self) -> Array:
        return self.forward_s + self.backward_s

    @property
    def once_s(self) -> Array:
        return self.reduce_gradients_s + self.gather_results_s

    def of_slowest_rank(self) -> StageSeconds:
        seconds = self.forward_s, self.backward_s, self.reduce_gradients_s, self.gather_results_s
        return StageSeconds(*(float(by_rank.max()) for by_rank in (*seconds, self.decode_s)))


class _Transfer(NamedTuple):
    seconds: Array
    sent_bytes: Array

    def plus(self, other: "_Transfer") -> "_Transfer":
        return _Transfer(self.seconds + other.seconds, self.sent_bytes + other.sent_bytes)


def stage_costs(
    config: ParallelConfig, run: SegmentCosts, stage: int, batch_output_bytes: float
) -> StageCosts:
    """Return the costs of a run of segments as this stage. `batch_output_bytes` is of the whole graph."""
    return next(costs_as_stages(config, run, [stage], batch_output_bytes))


def costs_as_stages(
    config: ParallelConfig,
    run: SegmentCosts,
    stages: Iterable[int],
    batch_output_bytes: float,
    reshards: Reshards | None = None,
) -> Iterator[StageCosts]:
    """Yield the costs of a run of segments as each of these stages. What they share is priced once."""
    zeros = np.zeros_like(run.weight_bytes)
    is_training, imbalance = config.workload.mode == "train", imbalance_factor(config)
    forward_s, backward_s = imbalance * run.forward_s, imbalance * run.backward_s
    reduction = _reduce_gradients(config, run) if is_training else _Transfer(zeros, zeros)
    output_bytes = zeros if is_one_f_one_b(config.workload) else run.output_bytes * _pipeline_passes(config)
    gathering = _Transfer(zeros, zeros) if config.is_one_process else _gather_results(config, output_bytes)
    sent_bytes_per_step = reduction.sent_bytes + gathering.sent_bytes
    copied_bytes, kept = zeros, run.kept
    if kept:  # these are the same for a microbatch of any size
        sent_bytes_per_step = sent_bytes_per_step + config.microbatches * kept.sent_bytes_per_microbatch
        copied_bytes = config.microbatches * kept.copied_bytes_per_microbatch + kept.copied_bytes_per_step
    for stage in stages:
        forward, backward, decode_s = _boundaries(config, run, stage, reshards)
        costs = StageCosts(
            memory=stage_memory(config, run, stage, batch_output_bytes),
            forward_s=forward_s + forward.seconds,
            backward_s=backward_s + backward.seconds if is_training else zeros,
            reduce_gradients_s=reduction.seconds,
            gather_results_s=(
                _return_seconds(config, output_bytes, stage) if config.is_one_process else gathering.seconds
            ),
            decode_s=run.decode_s + decode_s,
            sent_bytes_per_microbatch=run.collective_bytes + forward.sent_bytes + backward.sent_bytes,
            sent_bytes_per_step=sent_bytes_per_step,
            returned_bytes_per_microbatch=output_bytes if config.is_one_process else zeros,
            host_bytes=host_bytes(config, kept, stage) if kept else zeros,
            copied_bytes=copied_bytes,
        )
        if config.schedule.splits_backward:  # The laps of an interleaved stage are runs of their own.
            lap = _pass_costs(config, run, stage, reshards, forward, backward)
            costs = replace(costs, forward_s=lap.forward_s, backward_s=lap.backward_s, laps=(lap,))
        yield costs


def pass_costs(config: ParallelConfig, run: SegmentCosts, stage: int, reshards: Reshards | None) -> PassCosts:
    """Price a virtual stage."""
    forward, backward, _ = _boundaries(config, run, stage, reshards)
    return _pass_costs(config, run, stage, reshards, forward, backward)


def _pass_costs(
    config: ParallelConfig,
    run: SegmentCosts,
    stage: int,
    reshards: Reshards | None,
    forward: _Transfer,
    backward: _Transfer,
) -> PassCosts:
    """In one process a copy holds up both devices, so there the boundaries' transfers add to the passes."""
    imbalance, zeros = imbalance_factor(config), np.zeros(run.weight_bytes.shape)
    forward_s, backward_s, transfers_s = imbalance * run.forward_s, imbalance * run.backward_s, [zeros, zeros]
    if config.is_one_process:
        forward_s, backward_s = forward_s + forward.seconds, backward_s + backward.seconds
    elif stage + 1 < config.virtual_stages:
        crossing = run.outbound_traffic_bytes, run.outbound_gradient_bytes
        if reshards and config.width_of(stage) != config.width_of(stage + 1):
            crossing = reshards.outbound
        transfers_s = [
            zeros
            + _crossing(config, sender, receiver, nbytes, sends=True).seconds
            + _crossing(config, receiver, sender, nbytes, sends=False).seconds
            for (sender, receiver), nbytes in zip([(stage, stage + 1), (stage + 1, stage)], crossing)
        ]
    weights_s = imbalance * run.deferred.seconds if run.deferred else zeros
    sent_bytes = run.collective_bytes + forward.sent_bytes + backward.sent_bytes
    return PassCosts(forward_s, backward_s, weights_s, transfers_s[0], transfers_s[1], sent_bytes)


def surroundings(config: ParallelConfig, stage: int) -> Hashable:
    """Return all by which time and traffic differ among stages of one width: their neighbours and links."""
    boundaries, widths = config.links.boundaries, config.widths
    before = (widths[stage - 1], boundaries[stage - 1]) if stage else None
    return before, (widths[stage + 1], boundaries[stage]) if stage < config.pp - 1 else None


def replica_traffic_bytes(config: ParallelConfig, gradient_bytes: Array) -> Array:
    """Return what a rank sends to all-reduce its gradients, and under ZeRO-1 to broadcast its new weights.

    In one process the new weights are the second half of the all-reduce. The gradients of pieces need
    neither, since each microbatch has reduce-scattered them.
    """
    if config.divides_weights:
        return np.zeros_like(gradient_bytes)
    broadcast = (config.replicas - 1) / config.replicas if config.zero and not config.is_one_process else 0
    return gradient_bytes * (all_reduce_factor(config.replicas) + broadcast)


def least_once_seconds(
    config: ParallelConfig, gradient_bytes: Array, expert_bytes: Array | float = 0.0
) -> Array:
    """Return the time to sum gradients over the replicas and to update their weights, without latencies.

    It leaves out `early_sum_seconds`.
    """
    sum_s = config.links.replica_group.seconds(replica_traffic_bytes(config, gradient_bytes - expert_bytes))
    early_s = early_sum_seconds(config, gradient_bytes)
    return np.maximum(sum_s - early_s, 0) + optimizer_seconds(config, gradient_bytes, expert_bytes)


def early_sum_seconds(config: ParallelConfig, gradient_bytes: Array, hops: Array | int = 0) -> Array:
    """Return the time of the all-reduces that may run beside the last backward pass."""
    if not config.hides_gradient_sums:
        return np.zeros_like(gradient_bytes)
    return config.links.replica_group.seconds(gradient_bytes * all_reduce_factor(config.replicas), hops)


def boundary_latency_seconds(config: ParallelConfig) -> float:
    """Return what the boundaries add to a microbatch's way through the pipeline, even if nothing crosses."""
    messages = _pipeline_passes(config) * (2 if config.workload.mode == "train" else 1)
    return messages * sum(link.latency_s for link in config.links.boundaries)


def _boundaries(
    config: ParallelConfig, run: SegmentCosts, stage: int, reshards: Reshards | None
) -> tuple[_Transfer, _Transfer, Array]:
    """Return what a stage's two boundaries add to its forward pass, its backward pass, and its decoding."""
    forward = backward = _Transfer(*np.zeros((2, *run.weight_bytes.shape)))
    decode_s = forward.seconds
    for neighbour, sends, first_pass, activations, gradients in (
        (stage - 1, False, run.inbound_bytes, run.inbound_traffic_bytes, run.inbound_gradient_bytes),
        (stage + 1, True, run.outbound_bytes, run.outbound_traffic_bytes, run.outbound_gradient_bytes),
    ):
        if neighbour not in range(config.virtual_stages):
            continue
        all_passes = activations
        if reshards and config.width_of(neighbour) != config.width_of(stage):
            activations, gradients = reshards.outbound if sends else reshards.inbound
        crossing = partial(_crossing, config, stage, neighbour)
        transfer = crossing(activations, sends)
        if config.workload.mode == "generate":
            prefill = activations * first_pass / np.maximum(all_passes, 1)
            decoded = (activations - prefill) * config.replica_rows / config.microbatch_rows
            transfer = transfer._replace(seconds=crossing(prefill / config.chunks, sends).seconds)
            decode_s = decode_s + crossing(decoded, sends, messages=config.workload.new_tokens - 1).seconds
        forward, backward = forward.plus(transfer), backward.plus(crossing(gradients, not sends))
    return forward, backward, decode_s


def _crossing(
    config: ParallelConfig, stage: int, neighbour: int, nbytes: Array, sends: bool, messages: int = 1
) -> _Transfer:
    """Price one end of a transfer. `nbytes` are one rank's, or between widths those of the whole tensors.

    Each end has half of the time, so that a pass through all stages pays for the transfer once.
    """
    link = config.boundary_link(min(stage, neighbour))
    tp, other_tp = config.width_of(stage), config.width_of(neighbour)
    if tp == other_tp:
        return _Transfer(link.seconds(nbytes, messages) / 2, nbytes * sends)
    seconds = link.seconds(nbytes / min(tp, other_tp), messages) / 2
    traffic = boundary_traffic(REPLICATE, tp)
    if sends:
        return _Transfer(seconds, nbytes * traffic.parts[0])
    passed_on = nbytes * traffic.gathered
    return _Transfer(seconds + config.links.tensor_group.seconds(passed_on, messages * (tp - 1)), passed_on)


def _reduce_gradients(config: ParallelConfig, run: SegmentCosts) -> _Transfer:
    """Price the sums over replicas, tied weights and overlapping shards, and the optimizer's update.

    Under torchrun a tensor group also sums its unsharded weights' gradients, so that no copy drifts.
    """
    links = config.links
    among_replicas = replica_traffic_bytes(config, run.gradient_bytes - run.expert_gradient_bytes)
    shared_bytes = run.overlap_bytes + (0 if config.is_one_process else run.replicated_gradient_bytes)
    in_tensor_group = shared_bytes * all_reduce_factor(config.tp)
    hops = 0 if config.divides_weights else all_reduce_hops(config.replicas) * np.ceil(run.gradient_buckets)
    seconds = (
        links.replica_group.seconds(among_replicas, hops)
        - _hidden_seconds(config, run, hops)
        + links.tied_weights.seconds(run.tied_traffic_bytes)
        + links.tensor_group.seconds(in_tensor_group)
        + optimizer_seconds(config, run.gradient_bytes, run.expert_gradient_bytes)
    )
    sent_bytes = among_replicas + run.tied_traffic_bytes + in_tensor_group
    if run.kept is None:
        return _Transfer(seconds, sent_bytes)
    kept = _update_kept(config, run.kept)
    return _Transfer(seconds + kept.seconds, sent_bytes + kept.sent_bytes)


def _hidden_seconds(config: ParallelConfig, run: SegmentCosts, hops: Array | int) -> Array | float:
    """Return how much of the replicas' sums is done when the last backward pass ends.

    With a share `q` of the bytes in a bucket, the pass `B` completes the first bucket after `q B`, and the
    last at its end. So sums that take `S` end at

        max(q B + S, B + q S) = B + S - (1 - q) min(S, B)
    """
    if config.replicas == 1 or not config.hides_gradient_sums:
        return 0.0
    bucket_bytes = np.maximum(run.largest_gradient_bytes, BUCKET_BYTES)
    bucket_share = bucket_bytes / np.maximum(run.gradient_bytes, bucket_bytes)
    return (1 - bucket_share) * np.minimum(
        early_sum_seconds(config, run.gradient_bytes, hops), run.backward_s
    )


def _update_kept(config: ParallelConfig, run: KeptCosts) -> _Transfer:
    """Price summing and updating the owners on the host, and refreshing the working copies.

    In one process all replicas have the same owner on the host, so its gradient needs no sum.
    """
    sent_bytes = run.sent_bytes_per_step
    if not config.is_one_process:
        sent_bytes = sent_bytes + replica_traffic_bytes(
            config, run.host_gradient_bytes - run.host_expert_gradient_bytes
        )
    seconds = (
        config.links.replica_group.seconds(sent_bytes)
        + run.copied_bytes_per_step / config.gpu.host_link_bytes_per_s
        + optimizer_seconds(config, run.host_gradient_bytes, run.host_expert_gradient_bytes, on_host=True)
    )
    return _Transfer(seconds, sent_bytes)


def _gather_results(config: ParallelConfig, microbatch_bytes: Array) -> _Transfer:
    """Price gathering the outputs over the replicas, and then handing them to the other stages."""
    links, replicas = config.links, config.dp
    output_bytes = microbatch_bytes * config.gathered_microbatches
    receivers = sum(config.widths) / config.tp - 1  # on other stages, for each rank of this one
    batch_bytes = microbatch_bytes * config.returned_microbatches()
    to_replicas, to_stages = output_bytes * (replicas - 1), batch_bytes * receivers
    hops = (replicas - 1) * (_pipeline_passes(config) - 1)  # these add up over a generation's tokens
    seconds = links.replica_group.seconds(to_replicas, hops) + links.pipeline_group.seconds(to_stages)
    return _Transfer(seconds, to_replicas + to_stages)


def _return_seconds(config: ParallelConfig, microbatch_bytes: Array, stage: int) -> Array:
    """Return the time to copy the replicas' outputs to rank 0, whose link takes one after the other."""
    sent = config.returned_microbatches(first_replica=1 if stage == 0 else 0)
    link = config.links.pipeline_group if stage else config.links.replica_group
    return link.seconds(microbatch_bytes * sent)


def _pipeline_passes(config: ParallelConfig) -> int:
    """Return how often a microbatch goes through the pipeline."""
    return config.workload.new_tokens if config.workload.mode == "generate" else 1
