"""Prices layouts of one traced model, lowering its graph once for each size of tensor group."""

import logging
import math
import statistics
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fxshard.core.cluster import Gpu
from fxshard.core.graph import ALL_ROWS, BATCH, ResultRole, Trace, Value, results, value
from fxshard.core.ranges import count, overlap
from fxshard.core.sharding import make_shard
from fxshard.cost_model.graph_arrays import Array, Profile, profile_of
from fxshard.cost_model.node_costs import Loads, generating, loads_of
from fxshard.cost_model.segment_costs import Holdings, Spans, spans_of
from fxshard.cost_model.stage_costs import Setting, StageCosts, Totals, stage_costs, step_seconds
from fxshard.frontend.workload import TracedWorkload, input_lengths
from fxshard.passes.factor_analysis import FactorAnalysis, analyse_factors
from fxshard.passes.lower import batch_coupling, lower, microbatched
from fxshard.search.shares import Shares, deal_evenly, deal_shares

log = logging.getLogger("fxshard")


@dataclass(frozen=True, eq=False)
class Lowered:
    shares: Shares
    profile: Profile
    holdings: Holdings
    uses: dict[str, list[int]]  # each weight's anchors; an unused weight borrows its neighbour's


@dataclass(frozen=True, eq=False)
class Priced:
    setting: Setting
    lowered: Lowered
    cuts: tuple[int, ...]  # each stage's first anchor
    recomputed: Array  # a flag for each block
    stages: tuple[StageCosts, ...]  # arrays by rank

    @cached_property
    def step_s(self) -> float:
        each = np.array([(stage.forward_s + stage.backward_s).max() for stage in self.stages])
        return step_seconds(
            each, np.array([stage.tail_s.max() for stage in self.stages]), self.setting.microbatches
        )

    @cached_property
    def peaks(self) -> Array:
        return np.array([stage.peak for stage in self.stages])

    @property
    def fullness(self) -> float:
        return float((self.peaks / self.setting.limits).max())

    @property
    def fits(self) -> bool:
        return self.fullness <= 1

    @cached_property
    def sent(self) -> Array:
        """[replica, stage, rank]"""
        each = np.array([stage.sent_per_microbatch for stage in self.stages])
        return rounds(self.setting)[:, None, None] * each + np.array(
            [stage.sent_once for stage in self.stages]
        )


def microbatch_rows(setting: Setting) -> int:
    work = setting.request.workload
    if work.mode == "generate":
        return work.batch * work.beams
    return math.ceil(math.ceil(work.batch / setting.dp) / setting.microbatches)


def rounds(setting: Setting) -> Array:
    """Each replica's rows, in microbatches of the largest size."""
    work, dp = setting.request.workload, setting.dp
    if work.mode == "generate":
        return np.ones(dp)
    return (work.batch // dp + (np.arange(dp) < work.batch % dp)) / microbatch_rows(setting)


class Pricer:
    def __init__(self, subject: TracedWorkload, gpu: Gpu, generates: bool) -> None:
        self.subject, self.gpu = subject, gpu
        self.coupling = None if generates else batch_coupling(subject.trace)  # why the batch can't be divided
        self.divides_batch = not generates and self.coupling is None
        self.trace: Trace = microbatched(subject.trace).trace if self.divides_batch else subject.trace
        self._lowered: dict[tuple[float, ...], Lowered] = {}
        self._products_s: dict[object, float] = {}
        self._loads: dict[object, Loads] = {}

    @cached_property
    def axes(self) -> FactorAnalysis:
        return analyse_factors(self.subject.trace)

    def _room(self, setting: Setting) -> tuple[float, ...]:
        """Between stages, cuts make up for GPUs of different sizes; within the only stage, shares do."""
        room = setting.limits[0] if setting.pp == 1 else np.ones(setting.tp)
        room = np.where(room > 2 * self.gpu.overhead_bytes, room - self.gpu.overhead_bytes, room / 2)
        return tuple(room / room.max())

    def has_lowered(self, setting: Setting) -> bool:
        return self._room(setting) in self._lowered

    def least_seconds(self, setting: Setting) -> float:
        """The step's matrix products alone, spread evenly over all ranks."""
        work = setting.request.workload
        if work not in self._products_s:
            profile = self._lowered[min(self._lowered, key=len)].profile
            sizes = self.sizes(setting)
            each = profile.amounts["product_s"].at(sizes | {BATCH: sizes[ALL_ROWS]}, len(profile.root))
            self._products_s[work] = float((each.max(1) * (1 + profile.backward_products)).sum())
        return self._products_s[work] / setting.request.cluster.gpus

    def lowered(self, setting: Setting) -> Lowered:
        key = self._room(setting)
        if key not in self._lowered:
            log.info("Splitting the graph for tp=%d", setting.tp)
            self._lowered[key] = self._lower(key)
        return self._lowered[key]

    def _lower(self, room: tuple[float, ...]) -> Lowered:
        weights, ranks = self.subject.weights, len(room)
        shares = deal_shares(self.axes, room) if ranks > 1 else Shares({}, ())
        typical = statistics.median(
            [math.prod(weight.shape) for weight in weights.values() if len(weight.shape) > 1] or [0]
        )
        for name, weight in weights.items() if ranks > 1 else ():
            # A matrix that this workload never reads still takes room. Any cut of it is correct.
            if name not in self.axes.dims and len(weight.shape) > 1 and math.prod(weight.shape) >= typical:
                shares.weights[name] = 0, deal_evenly(weight.shape[0], room)
        layouts = {
            name: make_shard(dim, weights[name].shape[dim], 1, held)
            for name, (dim, held) in shares.weights.items()
        }
        profile = profile_of(
            lower(self.subject.trace, ranks, layouts, self.divides_batch).trace,
            ranks,
            set(self.subject.trainable),
            self.gpu,
        )
        read: dict[str, list[int]] = {}
        for k, anchor in enumerate(profile.gaps.reads):
            read.setdefault(str(anchor.target), []).append(k)
        uses, neighbour = {}, 0
        for name in weights:
            uses[name] = read.get(name, [neighbour])
            neighbour = uses[name][0]
        return Lowered(shares, profile, self._holdings(shares, profile, uses, set(read)), uses)

    def _holdings(
        self, shares: Shares, profile: Profile, uses: dict[str, list[int]], read: set[str]
    ) -> Holdings:
        weights = self.subject.weights
        nbytes, shared = np.zeros((2, len(weights), profile.ranks))
        for i, (name, weight) in enumerate(weights.items()):
            nbytes[i] = whole = weight.nbytes({})
            if name in shares.weights:
                dim, held = shares.weights[name]
                nbytes[i] *= np.array([count(ranges) for ranges in held]) / weight.shape[dim]
                shared[i] = whole * count(overlap(held)) / weight.shape[dim]
        learns = np.array(
            [profile.trace.grad and name in read and name in self.subject.trainable for name in weights]
        )
        learns, starts = learns.reshape(-1, 1), profile.gaps.starts or (0,)
        pairs = np.array([(i, starts[k]) for i, name in enumerate(weights) for k in uses[name]], int).reshape(
            -1, 2
        )
        return Holdings(pairs.T, nbytes, nbytes * learns, shared * learns, self.subject.buffer_bytes)

    def sizes(self, setting: Setting, decoded: int | None = None) -> dict[str, int]:
        """For one microbatch. `decoded` is the length of the decoder's input, if not the prompt's."""
        work, subject = setting.request.workload, self.subject
        rows = microbatch_rows(setting)
        sizes = self.trace.sizes | dict.fromkeys(subject.lengths, work.seq)
        sizes |= {BATCH: rows, ALL_ROWS: max(rows, work.batch)}
        if work.mode == "generate":
            growing = input_lengths(subject.trace, subject.decoder_input)
            prompted = bool(growing & subject.lengths)
            sizes |= dict.fromkeys(
                subject.lengths if prompted else growing, decoded or (work.seq if prompted else 1)
            )
        return sizes

    def loads(self, setting: Setting) -> Loads:
        lowered, request = self.lowered(setting), setting.request
        key = (
            lowered,
            microbatch_rows(setting),
            request.workload,
            request.cluster.gpus > request.cluster.gpus_per_node,
        )
        if key not in self._loads:
            if len(self._loads) * lowered.profile.root.size * setting.tp > 2**21:
                self._loads.clear()
            first = loads_of(lowered.profile, self.sizes(setting), request.cluster)
            self._loads[key] = (
                self._generating(setting, first) if request.workload.mode == "generate" else first
            )
        return self._loads[key]

    def _generating(self, setting: Setting, prefill: Loads) -> Loads:
        profile, work = self.lowered(setting).profile, setting.request.workload
        name = self.subject.decoder_input
        decoding: set[object] = set()
        for node in profile.gaps.nodes:
            if (node.op, node.target) == ("placeholder", name) or not decoding.isdisjoint(
                node.all_input_nodes
            ):
                decoding.add(node)
        longest = work.new_tokens + (work.seq if name == "input_ids" else 1)
        step, final = (
            loads_of(profile, self.sizes(setting, n), setting.request.cluster) for n in (1, longest)
        )
        decodes = np.array([node in decoding for node in profile.gaps.nodes])
        return generating(profile, prefill, step, final, decodes, work.new_tokens, self.gpu)

    def totals(self, setting: Setting) -> Totals:
        work = setting.request.workload
        sizes = self.sizes(setting)
        sizes[BATCH] = sizes[ALL_ROWS]
        ends: list[Value] = [
            value(x) for x, r in zip(results(self.trace.graph), self.trace.roles) if r is not ResultRole.CACHE
        ]
        return Totals(
            sum(each.nbytes(sizes) for each in ends), work.new_tokens if work.mode == "generate" else 1
        )

    def spans(self, setting: Setting, cuts: Array, recomputed: Array, rank: int | None = None) -> Spans:
        lowered = self.lowered(setting)
        starts = np.array(lowered.profile.gaps.starts or (0,))[cuts]
        return spans_of(
            lowered.profile, self.loads(setting), lowered.holdings, starts, recomputed, setting.dp, rank
        )

    def price(self, setting: Setting, cuts: tuple[int, ...], recomputed: Array) -> Priced:
        spans, totals = self.spans(setting, np.array(cuts), recomputed), self.totals(setting)
        stages = (stage_costs(setting, spans.pick((s, s)), totals, s) for s in range(setting.pp))
        return Priced(setting, self.lowered(setting), cuts, recomputed, tuple(stages))
