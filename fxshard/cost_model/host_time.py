"""The time of the host, which launches the kernels, and how it combines with the devices'.

A GPU works through its queue while the host launches the next kernels, so a pass over a run of nodes takes

    max(the sum of the device's times, the sum of the host's times)

Under torchrun each rank has a host to itself. In one process, one thread makes the calls of all ranks. A pass
then has the launches of its whole tensor group, and a step lasts at least as long as `one_thread_seconds`.

Backward passes on CUDA are the exception. Autograd has a thread for each device, and torch's own backward
functions do not hold the GIL, so the ranks of a tensor group launch them at once. Collectives and
recomputation are Python code, and take turns there too.

On the CPU the host is the device. The launch adds to each kernel, and ranks in one process take turns in all
of their work.
"""

from typing import NamedTuple

import numpy as np

from fxshard.core.sizes import Sizes
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.kernel_time import KERNEL_START_S
from fxshard.cost_model.like_nodes import LikeNodes
from fxshard.cost_model.parallel_config import ParallelConfig, is_one_f_one_b
from fxshard.passes.op_table.expert_costs import MOST_FIXED_LAUNCHES

_VIEW_S = 3e-6  # of a call that launches nothing: 1 to 5 us on one x86 core, with torch 2.13
_COLLECTIVE_LAUNCHES = 3  # under torchrun: the autograd function, a copy of the tensor, and the collective
_ALL_TO_ALL_LAUNCHES = 8  # assumed: to count the rows and put them in order, and the collective
_LAUNCHES_PER_MIRROR = 3  # of a weight in one process: copy its gradient, add it, and copy the new value back


class Seconds(NamedTuple):
    """What each node takes of a tensor group's slowest device, and of its host."""

    device: Array
    host: Array

    def plus(self, other: "Seconds") -> "Seconds":
        return Seconds(self.device + other.device, self.host + other.host)

    def scaled(self, factor: Array | int) -> "Seconds":
        """Return the times if each node runs so often. A mask picks the nodes that run."""
        return Seconds(self.device * factor, self.host * factor)

    def at(self, index: Array) -> "Seconds":
        return Seconds(self.device[index], self.host[index])

    @property
    def limiting(self) -> Array:
        """The times of whichever of the two takes longer over the whole graph."""
        return self.device if self.device.sum() >= self.host.sum() else self.host


class NodeTimes(NamedTuple):
    """The nodes' times in each pass over one microbatch."""

    forward: Seconds
    backward: Seconds
    recompute: Seconds  # the forward pass without its tensor group's collectives
    decode: Seconds | None = None  # a generation's passes after its prefill, each over all rows of a replica

    def scaled(self, factor: Array) -> "NodeTimes":
        decode = None if self.decode is None else self.decode.scaled(factor)
        return NodeTimes(
            self.forward.scaled(factor), self.backward.scaled(factor), self.recompute.scaled(factor), decode
        )

    def forward_passes(self, microbatches: int) -> Seconds:
        """Return the times of all forward passes of a replica's step."""
        passes = self.forward.scaled(microbatches)
        return passes if self.decode is None else passes.plus(self.decode)


class Work(NamedTuple):
    """The time that the devices work on each node in a pass, by [position, tp_rank]."""

    kernels_s: Array
    collectives_s: Array


class AllToAlls(NamedTuple):
    """Those of expert parallelism, by position. Their seconds are by tp_rank too."""

    forward: Array  # how many there are
    backward: Array
    forward_s: Array
    backward_s: Array
    host_reads: Array  # of the counts of rows
    owned_experts: Array  # of a projection's, by the rank with the most; infinite at other nodes


def node_times(
    like: LikeNodes,
    sizes: Sizes,
    config: ParallelConfig,
    forward: Work,
    backward: Work,
    all_to_alls: AllToAlls | None = None,
) -> NodeTimes:
    """Add the host's calls to the devices' work. That is by set of like nodes, and the times by position."""
    graph, flags, gpu = like.graph, like.graph.flags, config.gpu
    launches, backward_launches, host_reads = (counts.at(sizes)[:, 0] for counts in graph.launches)
    if all_to_alls:
        launches, backward_launches = _on_owners(config, all_to_alls, launches, backward_launches)
        host_reads = host_reads + all_to_alls.host_reads * (gpu.kind == "cuda")
        forward = forward._replace(kernels_s=forward.kernels_s + all_to_alls.forward_s)  # recomputed too
        backward = backward._replace(kernels_s=backward.kernels_s + all_to_alls.backward_s)
    backward_launches = (backward_launches + flags.is_stored) * flags.requires_grad  # a weight accumulates
    views_s = flags.is_view * (min(_VIEW_S, gpu.launch_s) if gpu.kind == "cuda" else gpu.launch_s)
    per_all_reduce, per_all_gather, per_backward_all_reduce = _collective_launches(config)
    collective_launches = flags.is_all_reduce * per_all_reduce + flags.is_all_gather * per_all_gather

    kernels = launched(config, forward.kernels_s, launches + host_reads, views_s)
    collectives = launched(config, forward.collectives_s, collective_launches)
    backward_kernels = launched(
        config, backward.kernels_s, backward_launches, views_s * flags.requires_grad, holds_gil=False
    )
    backward_collectives = launched(
        config, backward.collectives_s, flags.all_reduces_gradient * per_backward_all_reduce
    )
    host_reads = host_reads[like.set_of]
    return NodeTimes(
        forward=_with_waits(config, kernels.plus(collectives).at(like.set_of), host_reads),
        backward=backward_kernels.plus(backward_collectives).at(like.set_of),
        recompute=_with_waits(config, kernels.at(like.set_of), host_reads),
    )


def _on_owners(
    config: ParallelConfig, all_to_alls: AllToAlls, forward: Array, backward: Array
) -> tuple[Array, Array]:
    """Return the launches of both passes under expert parallelism, from those without it.

    A rank launches for its own experts only. But one process makes a replica's calls on every owner.
    """
    most = MOST_FIXED_LAUNCHES + all_to_alls.owned_experts
    owners = np.where(np.isfinite(most), config.replicas if config.is_one_process else 1, 1)
    return (
        owners * (np.minimum(forward, most) + _ALL_TO_ALL_LAUNCHES * all_to_alls.forward),
        owners * (np.minimum(backward, 2 * most) + _ALL_TO_ALL_LAUNCHES * all_to_alls.backward),
    )


def device_work(config: ParallelConfig, work_s: Array) -> Seconds:
    """Return the times of some work by [position, tp_rank]. All ranks wait for the slowest one."""
    slowest_s = work_s.max(1)
    if config.gpu.kind == "cuda":
        return Seconds(slowest_s, np.zeros_like(slowest_s))
    return Seconds(slowest_s, work_s.sum(1) if config.is_one_process else slowest_s)


def one_thread_seconds(
    config: ParallelConfig, times: NodeTimes, is_recomputed: Array, trained_weights: int, once_s: float
) -> float:
    """Return the time that one thread takes to make all ranks' calls of a step.

    `is_recomputed` is a mask over the positions. `once_s` is the devices' time for summing gradients and
    updating weights, added up over the ranks of one replica.

    `train_step` waits until each backward pass has been launched. In an ordinary loop a single `backward()`
    has all stages and replicas launch theirs at once, each on the threads of its devices.
    """
    gpu = config.gpu
    backward_s = times.backward.host.sum()
    if gpu.kind == "cuda":
        launches = trained_weights * config.tp * (1 + _LAUNCHES_PER_MIRROR * (config.replicas - 1))
        all_once_s = launches * gpu.launch_s
        if not is_one_f_one_b(config.workload):
            backward_s /= config.pp * config.replicas
    else:
        all_once_s = config.replicas * once_s
    backward_s += times.recompute.host[is_recomputed].sum()
    replica_s = times.forward_passes(config.microbatches).host.sum() + config.microbatches * backward_s
    return float(config.replicas * replica_s + all_once_s)


def turn_taking_seconds(
    config: ParallelConfig, times: NodeTimes, is_recomputed: Array, has_host_gradients: bool
) -> float:
    """Return the least that a step takes in one process, where a copy joins the streams of its two devices.

    Replicas that copy each other's pieces run one after the other: under ZeRO-3 in both passes, and under
    ZeRO-2 in the backward pass. So do those that copy rows to each other's experts, in both. Where the host
    waits for gradients, the stages' backward passes do too.
    """
    forward_s = times.forward_passes(config.microbatches).device.sum() / config.pp
    backward_s = times.backward.device.sum() + times.recompute.device[is_recomputed].sum()
    if not has_host_gradients:
        backward_s /= config.pp
    forward_turns = config.dp if config.zero == 3 or config.expert_parallel else 1
    backward_turns = config.dp if config.runs_in_step or has_host_gradients else 1
    return float(forward_turns * forward_s + backward_turns * config.microbatches * backward_s)


def launched(
    config: ParallelConfig,
    work_s: Array,
    launches: Array,
    views_s: Array | float = 0.0,
    holds_gil: bool = True,
) -> Seconds:
    """Return the times of some work, for which each rank makes these launches and views."""
    gpu = config.gpu
    calls_s = launches * gpu.launch_s + views_s
    takes_turns = config.is_one_process and (holds_gil or gpu.kind != "cuda")
    calls = Seconds(
        device=launches * KERNEL_START_S if gpu.kind == "cuda" else calls_s,
        host=calls_s * config.tp if takes_turns else calls_s,
    )
    return calls.plus(device_work(config, work_s))


def _with_waits(config: ParallelConfig, seconds: Seconds, host_reads: Array) -> Seconds:
    """Return a pass's times if the host reads results at some nodes, and so waits until the GPU is idle.

    The GPU then has no queue to hide that node's launches behind. And up to the last such node the host
    keeps the GPU's pace, which matters where it has other ranks to serve.
    """
    if not host_reads.any():
        return seconds
    device_s = seconds.device + np.where(host_reads > 0, seconds.host, 0)
    if not config.is_one_process:
        return Seconds(device_s, seconds.host)
    in_step = np.arange(len(host_reads)) <= np.flatnonzero(host_reads)[-1]
    paced_s = Seconds(device_s, seconds.host).scaled(in_step).limiting
    return Seconds(device_s, np.where(in_step, paced_s, seconds.host))


def _collective_launches(config: ParallelConfig) -> tuple[int, int, int]:
    """Return each rank's launches for an all-reduce, an all-gather, and an all-reduce in a backward pass.

    In one process the first is NCCL's kernel or an addition, and the second a copy from each peer and their
    concatenation. In the third a GPU copies a chunk from each peer, adds it, and copies the sum to all.
    """
    if not config.is_one_process:
        return _COLLECTIVE_LAUNCHES, _COLLECTIVE_LAUNCHES, _COLLECTIVE_LAUNCHES
    return 1, config.tp, 3 * config.tp - 2 if config.gpu.kind == "cuda" else 1
