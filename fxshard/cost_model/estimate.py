"""A layout with its forecast, from the costs of its stages."""

import math
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np

from fxshard.core.cluster import Cluster, Gpu
from fxshard.core.plan import Memory, PassSeconds
from fxshard.cost_model import step_time
from fxshard.cost_model.arrays import Array, padded
from fxshard.cost_model.group_gpus import per_rank
from fxshard.cost_model.keeping.offload import NO_OFFLOAD, Offload
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.stage_costs import StageCosts

TIE = 1 + 1e-9  # costs within this factor are equal


@dataclass(frozen=True, eq=False)
class Estimate:
    """A layout, and what it is forecast to cost. Arrays by tp_rank have zeros beyond a stage's width."""

    config: ParallelConfig
    first_reads: tuple[int, ...]  # the stage boundaries: each virtual stage's first of `Boundaries.reads`
    recomputed: Array  # a mask over the blocks of its `PipelineModel`
    stages: tuple[StageCosts, ...]  # their arrays are by tp_rank
    one_thread_s: float  # see `host_time.one_thread_seconds`
    offload: Offload = NO_OFFLOAD
    output_bytes: int = 0  # that a call returns to every rank
    # The layout on the configuration's `unlike_replicas`. The step's time and the utilisation cover them.
    others: tuple["Estimate", ...] = ()

    def among(self, config: ParallelConfig) -> "Estimate":
        """Return the layout under a configuration that differs only in idle GPUs, or in what is pinned."""
        if config is self.config:
            return self
        others = tuple(map(Estimate.among, self.others, config.unlike_replicas))
        return replace(self, config=config, others=others)

    def of_replica(self, dp_rank: int) -> "Estimate":
        """Return the layout as it is priced for the replicas that have this one's GPUs."""
        return next((other for other in self.others if dp_rank in other.config.like_replicas), self)

    @cached_property
    def stage_seconds(self) -> list[step_time.StageSeconds]:
        return [stage.of_slowest_rank() for stage in self.stages]

    @cached_property
    def virtual_seconds(self) -> list[PassSeconds]:
        """The passes of each virtual stage, unless the schedule is 1F1B."""
        return [each.of_slowest_rank() for lap in zip(*(stage.laps for stage in self.stages)) for each in lap]

    @property
    def microbatch_seconds(self) -> Array:
        return np.array([stage.forward + stage.backward for stage in self.stage_seconds])

    @cached_property
    def step_s(self) -> float:
        config = self.config
        if config.schedule.is_plain:
            schedule_s = step_time.step_seconds(config.workload, self.stage_seconds, config.microbatches)
        else:
            once_s = [stage.reduce_gradients + stage.gather_results for stage in self.stage_seconds]
            schedule_s = step_time.fuller_step_seconds(config, self.virtual_seconds, once_s)
        return max(schedule_s, self.one_thread_s, *(other.step_s for other in self.others))

    @property
    def nominal_s(self) -> float:
        return max(each._own_nominal_s for each in (self, *self.others))

    @property
    def _own_nominal_s(self) -> float:
        """Transfers that run beside the passes count in full here, so that boundaries stay narrow."""
        microbatches, share = self.config.microbatches, self.config.schedule.bubble_share
        if self.config.schedule.is_plain:
            return step_time.nominal_seconds(self.stage_seconds, microbatches)
        once_s = np.array([(stage.once_s + microbatches * stage.transfers_s).max() for stage in self.stages])
        pace_s = step_time.pace_seconds(self.microbatch_seconds, once_s, microbatches, share)
        return float(share * self.microbatch_seconds.sum() + pace_s.max())

    def takes_at_most(self, seconds: float) -> bool:
        """Return whether the step is this fast. It is simulated only if its lower bound allows that."""
        if seconds == math.inf:
            return True
        least_s = step_time.least_partition_seconds(self.config, self.microbatch_seconds)
        if self.config.schedule.is_plain:
            # The paths of the bound end on the first stage, which then still has its gradients to reduce.
            least_s += self.stage_seconds[0].reduce_gradients
        elif self.config.schedule.splits_backward:
            least_s = max(least_s, step_time.least_zero_bubble_seconds(self.config, self.virtual_seconds))
        return max(least_s, self.one_thread_s) <= seconds * TIE and self.step_s <= seconds * TIE

    @cached_property
    def peak_bytes(self) -> Array:
        """The peak memory by [stage, tp_rank]."""
        return padded([stage.memory.peak_bytes for stage in self.stages])

    @property
    def stage_utilisation(self) -> Array:
        """For each stage, the largest share of its memory limit that any of its ranks uses."""
        own = (self.peak_bytes / self.config.limits_bytes).max(1)
        return np.max([own, *(other.stage_utilisation for other in self.others)], 0) if self.others else own

    @property
    def utilisation(self) -> float:
        return float(self.stage_utilisation.max())

    @cached_property
    def host_bytes(self) -> float:
        """The host memory that the fullest node needs."""
        if not self.offload:
            return 0.0
        return self.config.on_fullest_node(padded([stage.host_bytes for stage in self.stages]))

    @property
    def host_utilisation(self) -> float:
        return self.host_bytes / (self.config.request.cluster.host_memory_bytes or math.inf)

    @property
    def fits_host(self) -> bool:
        return self.host_utilisation <= 1

    @property
    def fits(self) -> bool:
        has_room = idle_ranks_have_room(
            self.config.request.cluster, self.config.idle_ranks, self.output_bytes
        )
        return self.utilisation <= 1 and self.fits_host and has_room

    @cached_property
    def sent_bytes(self) -> Array:
        """The bytes sent in a step, by [dp_rank, stage, tp_rank]."""
        per_microbatch = padded([stage.sent_bytes_per_microbatch for stage in self.stages])
        per_step = padded([stage.sent_bytes_per_step for stage in self.stages])
        microbatches = self.config.full_microbatches[:, None, None]
        returned = microbatches * padded([stage.returned_bytes_per_microbatch for stage in self.stages])
        returned[:, :, 1:] = returned[0, 0] = 0
        returned[np.arange(len(returned)) % self.config.cp > 0] = 0  # a context group's results are all alike
        sent_bytes = microbatches * per_microbatch + per_step + returned
        if not self.config.is_one_process:
            pipeline = self.config.pipeline
            for sender in pipeline.idle_senders.values():
                sent_bytes[pipeline.coordinates[sender]] += self.output_bytes
        return sent_bytes

    @property
    def comm_bytes(self) -> float:
        return float(self.sent_bytes.sum())

    @property
    def offload_s(self) -> float:
        """The time of a step's copies to and from the host, hidden or not, on the rank with the most."""
        return max(
            float(np.max(stage.copied_bytes / per_rank(gpus, lambda gpu: gpu.host_link_bytes_per_s)))
            for replica in (self, *self.others)
            for stage, gpus in zip(replica.stages, replica.config.gpus_by_stage)
        )


def idle_memory(gpu: Gpu, output_bytes: int) -> Memory:
    """Return what an idle rank holds under torchrun: its process, and the outputs that it is handed."""
    overhead = gpu.overhead_bytes + gpu.communicator_bytes + int(gpu.allocator_slack * output_bytes)
    return Memory(0, 0, 0, activations=output_bytes, kv_cache=0, overhead=overhead)


def idle_ranks_have_room(cluster: Cluster, idle_ranks: tuple[int, ...], output_bytes: int) -> bool:
    kinds = {(cluster.gpu_of(rank), cluster.limits_bytes[rank]) for rank in idle_ranks}
    return all(sum(astuple(idle_memory(gpu, output_bytes))) <= limit for gpu, limit in kinds)
