"""A plan: where every weight goes, what that is forecast to cost, and why it was chosen.

The names of these dataclasses' fields are the keys of the stored format. `Plan.pipeline` says which rank is
where.
"""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING, ClassVar, Protocol

from fxshard.core import choices, plan_format
from fxshard.core.expert_parallel import EXPERTS_DIM, divides_by_expert
from fxshard.core.keeping import PLAIN, Keeping, divided_dim, replica_ranges
from fxshard.core.mesh import Pipeline
from fxshard.core.pass_orders import PassOrder
from fxshard.core.ranges import Ranges, Span, common
from fxshard.core.request import Request
from fxshard.core.textfile import write_text

if TYPE_CHECKING:
    from rich.console import RenderableType

_MAX_STORED_BYTES = 2**100  # beyond any forecast, and still far within a float's range


@dataclass(frozen=True)
class Placement:
    """Where one parameter lives."""

    shape: tuple[int, ...]
    # One entry for each use in the planned graph. Tied weights have several, maybe on several stages.
    stages: tuple[int, ...]
    blocks: tuple[int, ...]  # the recomputation block of each use
    dim: int | None = None  # the dim that is sharded over the tensor group; None if it is replicated
    ranges: tuple[Ranges, ...] = ()  # of `dim`, for each tp_rank; they may overlap
    keeping: Keeping = PLAIN
    # A tied weight may be on stages of several widths. `ranges` are for one of them, and these for the rest.
    other_ranges: tuple[tuple[Ranges, ...], ...] = ()
    laps: tuple[int, ...] = ()  # of each use, under the interleaved schedule

    def on_virtual_stages(self, pp: int) -> "Placement":
        """Return the placement in a pipeline that has a stage for each lap of each of these."""
        if not self.laps:
            return self
        return replace(self, stages=tuple(lap * pp + s for lap, s in zip(self.laps, self.stages)), laps=())

    def at_width(self, tp: int) -> "Placement":
        """Return the placement as a stage of this width has it, if one holds the weight."""
        if all(len(ranges) != tp for ranges in self.other_ranges):
            return self
        by_width = {len(ranges): ranges for ranges in (self.ranges, *self.other_ranges)}
        return replace(self, ranges=by_width.pop(tp), other_ranges=tuple(by_width.values()))

    @property
    def divided_dim(self) -> int:
        """The dim of the pieces, if replicas divide the weight. An encoded shard's bytes have only one."""
        return EXPERTS_DIM if self.keeping.expert_parallel else divided_dim(self.shape, self.dim)

    @property
    def is_cut_twice(self) -> bool:
        """Whether the replicas divide the experts, and the tensor group shards another dim of each."""
        return self.keeping.expert_parallel and self.dim not in (None, EXPERTS_DIM)

    @property
    def owned_dim(self) -> int | None:
        """The dim that the owners of a weight in floats have ranges of; None if each has all of it.

        The owners of one that is cut twice also have only their replica's experts.
        """
        return self.divided_dim if self.keeping.divided and not self.is_cut_twice else self.dim

    def pieces(self, tp_rank: int, dp: int) -> tuple[Ranges, ...]:
        """Return each replica's ranges of `divided_dim`, of one rank's shard of a weight in floats."""
        first_replica = self.keeping.first_replica
        if self.dim != self.divided_dim:
            return replica_ranges((((0, self.shape[self.divided_dim]),),), dp, first_replica)
        by_replica = replica_ranges((*self.ranges, *chain(*self.other_ranges)), dp, first_replica)
        return tuple(common(self.ranges[tp_rank], owned) for owned in by_replica)

    def experts_of(self, dp_rank: int, dp: int) -> Span | None:
        """Return the experts that a replica's owners have, if the weight is cut twice."""
        return next(iter(self.pieces(0, dp)[dp_rank]), (0, 0)) if self.is_cut_twice else None

    def faults(self, widths: Sequence[int]) -> Iterator[str]:
        """Describe each way in which this is no placement on stages of these widths."""
        if not all(0 <= stage < len(widths) for stage in self.stages):
            yield f"is on stages {list(self.stages)}, but they run from 0 to {len(widths) - 1}"
            return
        needed = sorted({widths[stage] for stage in self.stages})
        given = sorted(map(len, (self.ranges, *self.other_ranges)))
        if len(self.blocks) != len(self.stages):
            yield "needs one block for each of its stages"
        if self.dim is None:
            if self.ranges or self.other_ranges:
                yield "has ranges but no dim"
        elif not 0 <= self.dim < len(self.shape):
            yield f"has no dim {self.dim}"
        elif given != needed:
            yield f"has ranges for {_listed(given)} ranks, but tp is {_listed(needed)}"
        else:
            for tp in needed:
                yield from self.at_width(tp)._range_faults(self.shape[self.dim])
        yield from self._keeping_faults()

    def _keeping_faults(self) -> Iterator[str]:
        keeping = self.keeping
        if keeping.divided and not self.shape:
            yield "is divided, but has no dims"
        if not (keeping.resident or keeping.divided or keeping.on_host):
            yield "is not resident, but is neither divided nor on the host"
        for fault in keeping.encoding.faults(self.shape) if keeping.encoding else ():
            yield f"can't be decoded: {fault}"
        if not keeping.expert_parallel:
            return
        if not (keeping.divided and (keeping.resident or keeping.on_host)):
            yield "is expert-parallel, so it must be divided, and resident or on the host"
        if not divides_by_expert(self.shape, keeping.encoding):
            yield "is expert-parallel, but is not stored as one matrix for each expert"

    def _range_faults(self, size: int) -> Iterator[str]:
        for shard in self.ranges:
            edges = (0, *chain.from_iterable(shard), size)
            if any(edge > following for edge, following in pairwise(edges)):
                yield f"has ranges that are not sorted, disjoint and within 0 to {size}"
        covered = 0
        for start, stop in sorted(chain.from_iterable(self.ranges)):
            if start <= covered:
                covered = max(covered, stop)
        if covered < size:
            yield f"has ranges that do not cover index {covered} of dim {self.dim}"


def _listed(widths: Sequence[int]) -> str:
    return " and ".join(map(str, widths))


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    kv_cache: int
    overhead: int


@dataclass(frozen=True)
class Rank:
    """The forecast for one GPU."""

    rank: int
    stage: int | None  # None if it is idle
    limit_bytes: int
    sent_bytes: int
    memory: Memory
    host_bytes: int = 0  # what it offloads to host memory, at the peak
    copied_bytes: int = 0  # between its device and the host in one step, both ways together

    @property
    def peak_bytes(self) -> int:
        return sum(vars(self.memory).values())


def fullest(ranks: Iterable[Rank]) -> Rank:
    """Return the rank that uses the largest fraction of its memory limit."""
    return max(ranks, key=lambda rank: rank.peak_bytes / rank.limit_bytes)


@dataclass(frozen=True)
class Crossing:
    """A tensor that passes from one stage to the next."""

    module: str  # the path of the module that made it; empty for the model itself
    shape: tuple[int, ...]  # unsplit, for one microbatch
    nbytes: int  # sent by one tensor group for one microbatch


@dataclass(frozen=True)
class ModuleMemory:
    """One module's share of a rank's `Memory`, or that of several repeated ones together."""

    module: str  # its path, with ranges such as `0-19` for repeated ones; empty for the model itself
    # "whole"; "own" for a module without its submodules; or without a path "boundary", for the tensors that
    # enter and leave the stage, and "rest", for all modules that have no entry.
    kind: str
    weights: int
    gradients: int
    optimizer: int
    activations: int
    kv_cache: int

    @property
    def parts(self) -> dict[str, int]:
        """The bytes by the name of the field of `Memory`. The overhead is no module's."""
        return {name: nbytes for name, nbytes in vars(self).items() if name not in ("module", "kind")}

    @property
    def nbytes(self) -> int:
        return sum(self.parts.values())


def largest_entries(entries: Iterable[ModuleMemory], most: int) -> tuple[ModuleMemory, ...]:
    """Return at most `most` entries, the largest first. Where that leaves some out, the last is their sum."""
    ordered = sorted(entries, key=lambda entry: (entry.kind == "rest", -entry.nbytes))
    if len(ordered) <= most:
        return tuple(ordered)
    columns = zip(*(entry.parts.values() for entry in ordered[most - 1 :]))
    return (*ordered[: most - 1], ModuleMemory("", "rest", *map(sum, columns)))


@dataclass(frozen=True)
class PassSeconds:
    """One microbatch's times in one lap of a stage, under a schedule other than 1F1B."""

    forward: float
    backward: float  # without the weights' gradients that are put off
    weight_gradients: float
    # Those of the transfers across the boundary that follows, as far as they run beside the passes.
    activation_transfer: float
    gradient_transfer: float


@dataclass(frozen=True)
class Stage:
    """The forecast for one stage of the pipeline."""

    modules: tuple[str, ...]  # the largest modules that it holds whole, in running order
    forward_seconds: float  # for one microbatch, with its collectives, and the transfers that it waits for
    backward_seconds: float
    blocks: int
    recomputed_blocks: int
    sends: tuple[Crossing, ...]
    memory_rank: int | None = None  # the stage's fullest rank
    memory_by_module: tuple[ModuleMemory, ...] = ()  # of that rank, the largest first
    tp: int = 0  # its width. In a plan, a stage that has none gets the plan's.
    decode_seconds: float = 0.0  # for all tokens of a generation after the first
    passes: tuple[PassSeconds, ...] = ()  # by lap


@dataclass(frozen=True)
class Finding:
    """Something about the plan that its user should know, such as heads that divide unevenly."""

    kind: str
    message: str


@dataclass(frozen=True)
class Alternative:
    """A parallel configuration that lost."""

    kind: str  # "runner-up", or "even-split" for the same number of layers on every GPU
    tp: int
    pp: int
    dp: int
    microbatches: int
    step_seconds: float
    comm_bytes: int
    peak_bytes: int  # of its fullest rank
    fits: bool
    reason: str  # why it lost, in a few words
    widths: tuple[int, ...] = ()  # of the stages, if they differ; `tp` is then the widest
    idle: int = 0
    schedule: str = "1f1b"
    cp: int = 1


@dataclass(frozen=True)
class Advice:
    """A change that was planned too, and fits."""

    message: str  # "the fewest GPUs"
    flags: str  # "--gpus 14"
    changes_numbers: bool = False  # the model would compute or learn something else


@dataclass(frozen=True)
class Generation:
    """The forecast for `generate`."""

    first_token_seconds: float
    tokens_per_second: float  # over the whole batch
    longest_context: int  # prompt and new tokens together


@dataclass(frozen=True)
class ModelInfo:
    """What a plan remembers of the model that it was made for."""

    name: str  # as the user gave it, or the class of a module
    architecture: str  # the class
    parameters: int
    trainable: int
    dtypes: tuple[str, ...]  # of the weights, the most common first
    fingerprint: str  # of the parameters' names, shapes and ties
    loadable: bool  # `name` is a hub name or a path that `compile` takes

    @property
    def has_half_weights(self) -> bool:
        return any(dtype in choices.HALF_DTYPES for dtype in self.dtypes)


class Renderer(Protocol):
    """Turns a plan into something to look at."""

    def for_terminal(self, plan: "Plan") -> "RenderableType": ...

    def for_notebook(self, plan: "Plan") -> str: ...


@dataclass(frozen=True, repr=False)
class Plan:
    """How a model is split over GPUs, and what that is forecast to cost."""

    model: ModelInfo
    request: Request
    tp: int  # the widest stage's
    pp: int
    dp: int
    microbatches: int
    zero: int
    recomputed: tuple[int, ...]  # blocks whose activations are made again in the backward pass
    step_seconds: float
    ranks: tuple[Rank, ...]
    stages: tuple[Stage, ...]
    weights: dict[str, Placement]
    findings: tuple[Finding, ...] = ()
    alternatives: tuple[Alternative, ...] = ()
    advice: tuple[Advice, ...] = ()
    generation: Generation | None = None
    other_step_seconds: float | None = None  # of this layout under `request.other_executor`
    offloaded: tuple[int, ...] = ()  # blocks whose saved activations wait in host memory
    offload_seconds: float = 0.0  # of one step's copies to and from the host, on the rank with the most
    idle_ranks: tuple[int, ...] = ()  # the GPUs that stay unused
    # The proportions in which the replicas divide a batch, unless they are equal. See `rows_by_replica`.
    row_shares: tuple[int, ...] = ()
    cp: int = 1  # the replicas of a context group, which divide the positions of the same rows
    chunked_mlps: bool = False  # whether the MLPs of a call with gradients run in chunks of positions
    sequence_parallel: bool = False  # a tensor group divides the activations between its blocks by position
    schedule: str = "1f1b"  # of `train_step`
    laps: int = 1  # how often a microbatch goes round the stages, in any call

    renderer: ClassVar[Renderer]  # set in fxshard/__init__.py

    def __post_init__(self) -> None:
        stages = tuple(stage if stage.tp else replace(stage, tp=self.tp) for stage in self.stages)
        object.__setattr__(self, "stages", stages)

    @property
    def gpus(self) -> int:
        """How many GPUs were asked for, the idle ones included."""
        return sum(self.widths) * self.replicas + self.idle

    @property
    def replicas(self) -> int:
        """How many times the ranks have the weights. Gradients are summed, and ZeRO divides, over all."""
        return self.dp * self.cp

    @property
    def replica_shares(self) -> tuple[int, ...]:
        """The `row_shares` by `dp_rank`."""
        return tuple(share for share in self.row_shares for _ in range(self.cp))

    @property
    def idle(self) -> int:
        """How many GPUs stay unused."""
        return len(self.idle_ranks)

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """The size of each stage's tensor groups."""
        return tuple(stage.tp for stage in self.stages)

    @property
    def has_equal_widths(self) -> bool:
        return set(self.widths) == {self.tp}

    def placement(self, name: str, stage: int) -> Placement:
        """Return a weight's placement, with the ranges of that stage's ranks."""
        return self.weights[name].at_width(self.widths[stage])

    @cached_property
    def pipeline(self) -> Pipeline:
        """The mesh of each stage."""
        return Pipeline.of(self.widths, self.replicas, self.idle_ranks, self.cp)

    @cached_property
    def pass_order(self) -> PassOrder:
        return PassOrder(self.schedule, self.laps)

    @cached_property
    def virtual_widths(self) -> tuple[int, ...]:
        """The width of each virtual stage. Without laps those are the stages."""
        return self.widths * self.laps

    @property
    def defers_weight_gradients(self) -> bool:
        """Whether a backward pass leaves them for later. A fetched weight's is sent off with its bucket."""
        if not self.pass_order.splits_backward or self.request.torch_compile:
            return False
        is_on_host = self.offloaded or any(placement.keeping.on_host for placement in self.weights.values())
        return self.zero < 2 and not is_on_host

    @property
    def mode(self) -> str:
        return self.request.workload.mode

    @property
    def comm_bytes(self) -> int:
        return sum(rank.sent_bytes for rank in self.ranks)

    @property
    def fits(self) -> bool:
        return self.fits_host and all(rank.peak_bytes <= rank.limit_bytes for rank in self.ranks)

    @property
    def host_bytes(self) -> int:
        """The host memory that offloading needs on the fullest node."""
        per_node = self.request.cluster.gpus_per_node
        nodes = (self.ranks[first : first + per_node] for first in range(0, len(self.ranks), per_node))
        return max(sum(rank.host_bytes for rank in node) for node in nodes)

    @property
    def fits_host(self) -> bool:
        limit_bytes = self.request.cluster.host_memory_bytes
        return limit_bytes is None or self.host_bytes <= limit_bytes

    @property
    def keeps_plainly(self) -> bool:
        """Whether every graph reads its weights' owners, and keeps its saved activations on the device."""
        return not self.offloaded and all(placement.keeping.is_plain for placement in self.weights.values())

    @property
    def expert_parallel(self) -> bool:
        """Whether the replicas divide any layer's experts, and send each other their tokens."""
        return any(placement.keeping.expert_parallel for placement in self.weights.values())

    @property
    def has_master_weights(self) -> bool:
        """Whether master weights are on, and the model has half-precision weights to keep them for."""
        return bool(self.request.workload.master_weights) and self.model.has_half_weights

    @property
    def format(self) -> int:
        """The oldest format that says this plan.

        Format 1 loads and keeps weights plainly, has `tp * pp * dp` like GPUs, and divides a batch evenly.
        """
        is_plain = self.keeps_plainly and self.zero <= 1 and not self.has_master_weights
        is_plain = is_plain and not self.chunked_mlps
        is_box = self.has_equal_widths and not self.idle and not self.row_shares and self.cp == 1
        is_usual = not self.request.loading.chosen and not self.request.cluster.is_mixed
        is_usual = is_usual and self.request.workload.padded and not self.request.torch_compile
        is_usual = is_usual and not self.sequence_parallel
        is_usual = is_usual and self.pass_order.is_plain
        return 1 if is_plain and is_box and is_usual else 2

    def to_dict(self) -> plan_format.Document:
        """Return the whole plan in JSON's types, with the totals that readers would otherwise add up."""
        totals = {
            "gpus": int(self.gpus),
            "mode": self.mode,
            "fits": self.fits,
            "comm_bytes": int(self.comm_bytes),
            "host_bytes": int(self.host_bytes),
        }
        document = plan_format.encode(self, self.format, totals)
        for entry, rank in zip(document["ranks"], self.ranks):
            entry["peak_bytes"] = int(rank.peak_bytes)
        return document

    @staticmethod
    def from_dict(data: plan_format.Document) -> "Plan":
        """Return the plan that `to_dict` gave, refusing one that is damaged or has a newer format."""
        return _checked_plan(data, "The plan")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON. An interrupted save leaves the previous file as it was."""
        write_text(path, plan_format.to_json(self.to_dict()), "plan")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        """Read a saved plan, refusing one that is damaged or has a newer format."""
        return _checked_plan(plan_format.read_document(path), f"The plan {path}")

    def __rich__(self) -> "RenderableType":
        return self.renderer.for_terminal(self)

    def _repr_html_(self) -> str:
        return self.renderer.for_notebook(self)

    def __repr__(self) -> str:
        tp, idle = self.tp if self.has_equal_widths else self.widths, f", idle={self.idle}" * bool(self.idle)
        cp = f", cp={self.cp}" * (self.cp > 1)
        degrees = f"tp={tp}, pp={self.pp}, dp={self.dp}{cp}{idle}, microbatches={self.microbatches}"
        return f"Plan({self.model.name!r}, mode={self.mode!r}, gpus={self.gpus}, {degrees}, fits={self.fits})"


def _checked_plan(document: plan_format.Document, name: str) -> Plan:
    """Return the plan in a document, or raise at its first fault. Each check relies on those before it."""
    plan = plan_format.decode(document, Plan, name)
    faults = chain(
        _option_faults(plan),
        _placement_faults(plan, document),
        _schedule_faults(plan),
        _keeping_faults(plan),
        _forecast_faults(plan),
    )
    if fault := next(faults, None):
        raise plan_format.damaged(f"{name} is inconsistent: {fault}")
    return plan


def _option_faults(plan: Plan) -> Iterator[str]:
    request = plan.request
    for settings in (plan, request, request.cluster, request.workload, request.pins, request.loading):
        yield from choices.faults_in(settings)
    if plan.zero not in choices.ZERO_LEVELS:
        yield f"zero is {plan.zero}, not from 0 to 3"
    if not 0 <= request.slack <= choices.MAX_SLACK:
        yield f"slack is {request.slack}, not from 0 to {choices.MAX_SLACK:g}"
    if not 0 <= request.headroom < 1:
        yield f"headroom is {request.headroom}, not at least 0 and below 1"
    if not all(0 < limit < _MAX_STORED_BYTES for limit in request.cluster.limits_bytes):
        yield "a memory limit is out of range"
    if (
        host_limit := request.cluster.host_memory_bytes
    ) is not None and not 0 < host_limit < _MAX_STORED_BYTES:
        yield "the limit of host memory is out of range"
    yield from request.cluster.profile_faults()


def _placement_faults(plan: Plan, document: plan_format.Document) -> Iterator[str]:
    if len(plan.stages) != plan.pp:
        yield f"pp is {plan.pp}, but the number of stages is {len(plan.stages)}"
    if min(plan.widths) < 1 or max(plan.widths) != plan.tp:
        yield f"tp is {plan.tp}, but the stages' widths are {list(plan.widths)}"
    gpu_counts = {
        "gpus": document.get("gpus", plan.gpus),
        "the number of ranks": len(plan.ranks),
        "the number of memory limits": plan.request.cluster.gpus,
    }
    for what, count in gpu_counts.items():
        if count != plan.gpus:
            yield f"the stages, replicas and idle ranks make {plan.gpus} GPUs, but {what} is {count}"
    if list(plan.idle_ranks) != sorted({rank for rank in plan.idle_ranks if 0 <= rank < plan.gpus}):
        yield f"idle_ranks must rise, and be from 0 to {plan.gpus - 1}"
    if len(plan.row_shares) not in (0, plan.dp):
        yield f"dp is {plan.dp}, but the number of row_shares is {len(plan.row_shares)}"
    if not all(1 <= share <= choices.MAX_BATCH for share in plan.row_shares):
        yield f"row_shares must be from 1 to {choices.MAX_BATCH:,}"
    if document.get("mode", plan.mode) != plan.mode:
        yield f"mode is {document['mode']!r}, but the request's is {plan.mode!r}"
    stage_of = {rank: coordinates.stage for rank, coordinates in plan.pipeline.coordinates.items()}
    for index, rank in enumerate(plan.ranks):
        if (rank.rank, rank.stage) != (index, stage_of.get(index)):
            place = f"on stage {stage_of[index]}" if index in stage_of else "which is idle"
            yield f"entry {index} of ranks must be rank {index}, {place}"
    for name, placement in plan.weights.items():
        for fault in placement.faults(plan.widths):
            yield f"the weight {name!r} {fault}"


def _schedule_faults(plan: Plan) -> Iterator[str]:
    if not 1 <= plan.laps <= choices.MAX_LAPS or (plan.laps > 1) != (plan.schedule == "interleaved"):
        yield f"laps is {plan.laps}, but schedule is {plan.schedule!r}"
    if plan.pp == 1 and not plan.pass_order.is_plain:
        yield f"schedule is {plan.schedule!r}, but there is only one stage"
    if not plan.pass_order.is_plain and any(len(stage.passes) != plan.laps for stage in plan.stages):
        yield "each stage needs the passes of each lap"
    for name, placement in plan.weights.items():
        has_all = len(placement.laps) == (len(placement.stages) if plan.laps > 1 else 0)
        if not has_all or not all(0 <= lap < plan.laps for lap in placement.laps):
            yield f"the weight {name!r} has the laps {list(placement.laps)}, but laps is {plan.laps}"


def _keeping_faults(plan: Plan) -> Iterator[str]:
    for name, placement in plan.weights.items():
        keeping = placement.keeping
        if keeping.divided and not keeping.expert_parallel and plan.zero < 2:
            yield f"the weight {name!r} is divided, but zero is {plan.zero}"
        if not 0 <= keeping.first_replica < plan.replicas:
            degree = f"dp is {plan.dp}" if plan.cp == 1 else f"dp * cp is {plan.replicas}"
            yield f"the weight {name!r} has first_replica {keeping.first_replica}, but {degree}"
    if any(block < 0 for block in plan.offloaded):
        yield "an offloaded block has a negative number"


def _forecast_faults(plan: Plan) -> Iterator[str]:
    times = [plan.step_seconds, plan.other_step_seconds or 0.0, plan.offload_seconds]
    times += [alternative.step_seconds for alternative in plan.alternatives]
    if plan.generation:
        times += [plan.generation.first_token_seconds, plan.generation.tokens_per_second]
    for stage in plan.stages:
        times += [stage.forward_seconds, stage.backward_seconds, stage.decode_seconds]
        times += chain.from_iterable(map(astuple, stage.passes))
    if not all(0 <= seconds < math.inf for seconds in times):
        yield "a time is negative or not finite"
    for rank in plan.ranks:
        sizes = (rank.limit_bytes, rank.sent_bytes, rank.host_bytes, rank.copied_bytes, *astuple(rank.memory))
        if rank.limit_bytes == 0 or not all(0 <= nbytes < _MAX_STORED_BYTES for nbytes in sizes):
            yield f"a size of rank {rank.rank} is out of range"
    for index, stage in enumerate(plan.stages):
        sizes = tuple(nbytes for entry in stage.memory_by_module for nbytes in entry.parts.values())
        if not all(0 <= nbytes < _MAX_STORED_BYTES for nbytes in sizes):
            yield f"a size in memory_by_module of stage {index} is out of range"
        if sizes and stage.memory_rank not in [rank.rank for rank in plan.ranks if rank.stage == index]:
            yield f"memory_rank of stage {index} is none of that stage's ranks"
