"""A stage's memory, time and traffic in one step, from the costs of its span of the graph."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fxshard.core.request import Request
from fxshard.cost_model.graph_arrays import Array
from fxshard.cost_model.network import Link, link_among, links_between_stages, ring_share
from fxshard.cost_model.segment_costs import Spans

BUCKET_BYTES = 25 * 2**20  # gradients are summed over replicas in pieces of this size

# In multiples of the gradients: the state, and the passes over memory that a step makes.
OPTIMIZER_STATE = {"adamw": 2.0, "sgd": 1.0, "adafactor": 0.01}
_PASSES = {"adamw": 20, "sgd": 8, "adafactor": 12}


@dataclass(frozen=True)
class Setting:
    """A layout, but for its cuts and what it recomputes."""

    request: Request
    tp: int
    pp: int
    dp: int
    microbatches: int
    zero: int

    @cached_property
    def links(self) -> list[Link]:
        return links_between_stages(self.request.cluster, self.tp, self.pp)

    @cached_property
    def limits(self) -> Array:
        """[stage, rank], of the smallest GPU in any replica."""
        return np.array(self.request.cluster.limits_bytes, float).reshape(self.dp, self.pp, self.tp).min(0)


@dataclass(frozen=True)
class StageCosts:
    memory: dict[str, Array]
    forward_s: Array  # of one microbatch
    backward_s: Array
    tail_s: Array  # once a step: summing gradients, the optimizer, returning outputs
    sent_per_microbatch: Array
    sent_once: Array

    @property
    def peak(self) -> Array:
        return sum(self.memory.values())  # type: ignore[return-value]


@dataclass(frozen=True)
class Totals:
    """What is known of the whole graph."""

    outputs: float  # bytes, for the whole batch
    passes: int


def optimizer_bytes(setting: Setting, gradients: Array, largest: Array) -> tuple[Array, Array]:
    """The state, and a step's temporaries."""
    name, dp = setting.request.workload.optimizer, setting.dp
    # ZeRO deals out whole tensors, largest first.
    own = np.minimum(gradients, gradients / dp + largest * (1 - 1 / dp)) if setting.zero else gradients
    if name == "adafactor":
        return own * OPTIMIZER_STATE[name], 3 * largest
    if setting.request.cluster.gpu.kind == "cuda":  # foreach kernels work on all tensors at once
        return own * OPTIMIZER_STATE[name], own
    return own * OPTIMIZER_STATE[name], np.minimum(2 * largest if name == "adamw" else largest, 2 * own)


def optimizer_seconds(setting: Setting, gradients: Array) -> Array:
    passes = _PASSES[setting.request.workload.optimizer] / (setting.dp if setting.zero else 1)
    return gradients * passes / setting.request.cluster.gpu.memory_bytes_per_s


def stage_costs(setting: Setting, spans: Spans, totals: Totals, stage: int) -> StageCosts:
    request, tp, pp, dp, m = setting.request, setting.tp, setting.pp, setting.dp, setting.microbatches
    work, cluster, gpu = request.workload, request.cluster, request.cluster.gpu
    training = work.mode == "train"
    returns = not training or work.loop == "backward"
    zeros = np.zeros_like(spans.weights)
    activations, gradients, state = spans.peak, zeros, zeros
    if returns:  # every rank is handed the whole batch's outputs
        collected = spans.outputs * m * (m > 1)
        # The stage that makes them also holds its own rows, and every replica's before they are joined.
        joining = totals.outputs + spans.outputs * m * (dp + 1) * (dp > 1 and work.mode != "generate")
        activations = activations + joining if training else np.maximum(activations + collected, joining)
    if training:
        flying = m if returns else min(m, pp - stage)
        edges = spans.received + spans.passed
        activations = activations + (flying - 1) * spans.kept + flying * edges + spans.passed_back
        # An ordinary backward pass sums the new gradients over replicas before it adds them to the old.
        gradients = spans.gradients * (2 if returns and dp > 1 else 1)
        state, temporaries = optimizer_bytes(setting, spans.gradients, spans.largest_gradient)
        state = state + np.maximum(np.maximum(temporaries, spans.overlap) - activations, 0)
    memory = {
        "weights": spans.weights,
        "gradients": gradients,
        "optimizer": state,
        "activations": activations,
        "kv_cache": spans.cache,
        "overhead": gpu.overhead_bytes + gpu.allocator_slack * (activations + gradients + spans.cache),
    }
    before, after = setting.links[stage], setting.links[stage + 1]
    inward, outward = (stage > 0) * totals.passes, (stage < pp - 1) * totals.passes
    # Half of each transfer is charged to either end, so that a pass through all stages pays it once.
    forward_s = (
        spans.forward_s
        + (before.seconds(spans.received_in_all, inward) + after.seconds(spans.passed_in_all, outward)) / 2
    )
    backward_s = spans.backward_s
    replicas, farthest = link_among(cluster, dp, tp * pp), link_among(cluster, pp * dp, tp)
    tail_s, sent_once = zeros, zeros
    if training:
        backward_s = (
            backward_s
            + (before.seconds(spans.received_back, inward) + after.seconds(spans.passed_back, outward)) / 2
        )
        among_replicas = spans.synced - spans.tied + setting.zero * spans.gradients * (dp - 1) / dp
        buckets = np.ceil(spans.gradients / BUCKET_BYTES)
        in_group = spans.overlap * ring_share(tp)
        sent_once = among_replicas + spans.tied + in_group
        tail_s = (
            replicas.seconds(among_replicas, 2 * (dp - 1) * buckets)
            + farthest.seconds(spans.tied, 0)
            + link_among(cluster, tp, 1).seconds(in_group, 0)
            + optimizer_seconds(setting, spans.gradients)
        )
    if returns:
        own = spans.outputs * m * totals.passes
        sharing = 1 if work.mode == "generate" else dp
        gathered, handed = own * (sharing - 1), own * sharing * (pp - 1)
        sent_once = sent_once + gathered + handed
        tail_s = tail_s + replicas.seconds(gathered, 0) + link_among(cluster, pp, tp).seconds(handed, 0)
    sent = spans.sent + spans.passed_in_all + spans.received_back
    return StageCosts(memory, forward_s, backward_s, tail_s, sent, sent_once)


def step_seconds(stage_s: Array, tail_s: Array, microbatches: int) -> float:
    """One microbatch passes through every stage; the slowest stage then paces the others."""
    return float(stage_s.sum() + ((microbatches - 1) * stage_s + tail_s).max())
