"""Finds the trace that stands for a call, and its program. Each is made once."""

import logging
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxshard.core import torch_private
from fxshard.core.batch_rows import replica_rows
from fxshard.core.errors import FxshardError, FxshardWarning
from fxshard.core.graph import BATCH, ResultRole, Stored, Trace, info
from fxshard.core.plan import Plan
from fxshard.core.request import NO_CHUNKING, Chunking
from fxshard.core.sharding import Sharding, weight_sharding
from fxshard.core.sizes import Size
from fxshard.frontend.host import HostCopies
from fxshard.frontend.trace.call import Call
from fxshard.frontend.trace.effects import Target
from fxshard.frontend.trace.guards import match, values_on_host
from fxshard.frontend.trace.host_methods import HostResults
from fxshard.frontend.trace.python_state import dotted
from fxshard.frontend.trace.pytree import Leaf
from fxshard.frontend.trace.source_lines import Method
from fxshard.frontend.trace.tracer import TracedCall, trace
from fxshard.passes.chunked_runs import ChunkedRun, find_runs
from fxshard.passes.context import short_lengths
from fxshard.passes.lower import StageAssignment, lower
from fxshard.passes.microbatch import BALANCING, REPEATED_TOWER, batch_coupling, divide_batch
from fxshard.passes.microbatch.spans import SpanSolver
from fxshard.passes.op_table import has_own_backward
from fxshard.runtime.division import Division, warning_of_coupling
from fxshard.runtime.generation.kv_cache import CacheHandle, cache_entry_name, shards_to_read
from fxshard.runtime.generation.static_cache import entries_in_place
from fxshard.runtime.generation.steps import Generating, Step, divide_step
from fxshard.runtime.model_state import ModelState
from fxshard.runtime.program import Program

log = logging.getLogger("fxshard")
MOST_TRACES = 64  # that are kept for each module that is called
# And the nodes in all of those but the last few. A tower may have some for each window of each image.
MOST_NODES, LEAST_TRACES = 200_000, 4

Kind = tuple[Hashable, ...]  # of a call; it starts with the path of the module


class CachePlacement(NamedTuple):
    """Where one of a call's cache entries is."""

    leaf: int
    stage: int
    sharding: Sharding


class _Lowering(NamedTuple):
    """What tells apart the programs of one trace."""

    trace: Trace  # the call's, or that of a chunk
    divides_batch: bool
    placements: tuple[CachePlacement, ...]
    cp: int
    undivided: frozenset[Size]  # the lengths that are shorter than that
    chunking: Chunking


class _Choice(NamedTuple):
    """How a call is run, after all the `facts` of it that decided that."""

    facts: object
    program: Program
    division: Division


@dataclass(eq=False)
class Entry:
    """A trace, and its programs by how they are lowered."""

    traced: TracedCall
    programs: dict["_Lowering", Program] = field(default_factory=dict)
    losses: list[ChunkedRun] | None = None  # those that can run in chunks, once they have been looked for
    last_choice: _Choice | None = None  # for a call without gradients that went on from a cache


class _Match(NamedTuple):
    """A trace that stands for a call, with that call's `sizes` and `inputs` as in `CompiledCall`."""

    entry: Entry
    sizes: dict[str, int]
    inputs: list[Any]


@dataclass(frozen=True)
class CompiledCall:
    """A call, with the trace whose guards it passes and the program that runs it."""

    call: Call  # with the model's varying attributes as further leaves
    inputs: list[Any]  # the values of those leaves, and then the results of the trace's host calls
    traced: TracedCall
    program: Program
    division: Division
    sizes: dict[str, int]  # the value of each symbol in this call
    buffers: Mapping[str, Tensor]  # that the model has now
    host: HostCopies  # of the tensors whose values were read for the call

    @cached_property
    def constants(self) -> Mapping[str, Tensor]:
        return _constants(self.traced, self.buffers)

    def take_cache_shards(self, generating: bool) -> dict[tuple[int, str], Tensor]:
        """Return the shards that the call reads. In `generate`, entries that it replaces give theirs up."""
        inputs, program = self.inputs, self.program
        handles = {cache_entry_name(leaf): inputs[leaf] for leaf in self.call.cache_shard_dims}
        keep = [inputs[leaf] for leaf in self.traced.returned_leaves] if generating else inputs
        read, written = program.cache_entries_read, program.cache_entries_written
        return shards_to_read(handles, read, written, self.division.rows, keep)

    def span_solver(self) -> SpanSolver | None:
        """Return what finds each microbatch's own images. It reads on the host which ones the rows take."""
        if (spans := self.program.lowered.spans) is None:
            return None
        values = values_on_host(spans.nodes_read, self.inputs, self.constants, self.sizes, self.host)
        return SpanSolver(spans, self.sizes, values)


class ProgramCache:
    """Keeps the latest traces of one model under one plan, and their programs."""

    def __init__(
        self, meta_model: nn.Module, plan: Plan, tp_ranks: Sequence[int], runs_all_replicas: bool = False
    ) -> None:
        self.meta_model, self.tp_ranks, self.runs_all_replicas = meta_model, tp_ranks, runs_all_replicas
        self.state = ModelState(meta_model)
        self.traced = 0  # how many traces were made
        self.is_tracing = False
        self._warned: set[str] = set()
        self._value_readers: frozenset[Method] = frozenset()  # that any trace has met
        self.start_anew(plan)

    def start_anew(self, plan: Plan) -> None:
        """Drop all traces, since the weights are no longer those that they were made for."""
        self.plan = plan
        self.trainable = {name for name, weight in self.meta_model.named_parameters() if weight.requires_grad}
        self._trained = frozenset(self.trainable)
        self._weight_shardings = {
            name: weight_sharding(placement) for name, placement in plan.weights.items()
        }
        self._entries: dict[Kind, list[Entry]] = {}  # by the kind of call, the latest used last

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, FxshardWarning, stacklevel=2)

    def compile(
        self,
        call: Call,
        generating: Generating | None = None,
        least_rows: int | None = None,
        host: HostCopies | None = None,
        divides_cache: bool = True,
    ) -> CompiledCall:
        """Return the program for a call in the model's present state.

        The batch is divided if the plan does that and it has `least_rows`, by default one for each replica.
        A call with a cache is divided only if it has no gradients, and `divides_cache`.
        """
        call, host = self._with_attributes(call), host or HostCopies()
        entry, sizes, inputs = self._matching(call, host) or self._traced(call, host)
        written = [
            call.leaves[write.key].value for write in entry.traced.writes if write.target is Target.INPUT
        ]
        if not all(tensor.is_contiguous() for tensor in written):
            # Strides decide which of the model's writes reach the caller's tensor.
            call = replace(call, strided=True)
            entry, sizes, inputs = self._matching(call, host) or self._traced(call, host)
        choose = partial(self._program_for, entry, call, sizes, inputs, generating, least_rows, divides_cache)
        if call.cache_shard_dims and divides_cache and not call.grad:
            # Nothing else of such a call has a say, and these stay the same from token to token.
            handles = [(leaf, inputs[leaf]) for leaf in call.cache_shard_dims]
            facts = [(leaf, x.stage, x.sharding) for leaf, x in handles], sizes.get(BATCH), generating
            if entry.last_choice is None or entry.last_choice.facts != facts:
                entry.last_choice = _Choice(facts, *choose())
            _, program, division = entry.last_choice
        else:
            program, division = choose()
        return CompiledCall(call, inputs, entry.traced, program, division, sizes, self.state.buffers, host)

    def _program_for(
        self,
        entry: Entry,
        call: Call,
        sizes: dict[str, int],
        inputs: list[Any],
        generating: Generating | None,
        least_rows: int | None,
        divides_cache: bool,
    ) -> tuple[Program, Division]:
        """Return how a call that passes a trace's guards is divided, and the program for that."""
        handles = {leaf: call.leaves[leaf].value for leaf in call.cache_shard_dims}
        placements = tuple(CachePlacement(leaf, x.stage, x.sharding) for leaf, x in handles.items())
        whole, rows = entry.traced.trace, range(sizes.get(BATCH, 1))
        has_cache = bool(placements) or ResultRole.CACHE in whole.roles
        cp = 1 if has_cache or generating else self.plan.cp
        if has_cache and self.plan.cp > 1 and not generating:
            self.warn_once(
                "A call with a cache does not divide its positions, and may need more memory than planned. "
                "Pass use_cache=False."
            )
        if not call.grad and divides_cache and (has_cache or generating):
            constants = _constants(entry.traced, self.state.buffers)
            step = Step(whole, sizes, inputs, constants, has_cache, reads_cache=bool(placements))
            divided, division = divide_step(self.plan, step, generating, self.warn_once)
            divides_batch = division.microbatches > 1 or division.working_replicas > 1
        else:
            has_rows = sizes.get(BATCH, 0) >= (least_rows or self.plan.dp)
            divided, divides_batch = whole, has_rows and not has_cache and self._can_divide_batch(entry)
            division = self._by_plan(rows) if divides_batch else Division((rows,) * self.plan.replicas)
        undivided: frozenset[Size] = frozenset()
        if cp > 1:
            by_rows = divide_batch(divided).trace if divides_batch else divided
            undivided = short_lengths(by_rows, cp, sizes)
        key = _Lowering(divided, divides_batch, placements, cp, undivided, self._chunking(entry, call, sizes))
        if key not in entry.programs:
            entry.programs[key] = self._lowered(key, entry.traced.overwritten)
        return entry.programs[key], division

    def _chunking(self, entry: Entry, call: Call, sizes: Mapping[str, int]) -> Chunking:
        """A small loss stays as it is, unless it would be large in a batch of the planned size."""
        if not call.grad:
            return NO_CHUNKING
        if entry.losses is None:
            entry.losses = find_runs(
                entry.traced.trace.graph.nodes, Chunking(call.loss_only, False, self._trained)
            )
        sizes = {**sizes, BATCH: max(sizes.get(BATCH, 1), self.plan.request.workload.batch)}
        return Chunking(
            any(run.is_long(sizes) for run in entry.losses), self.plan.chunked_mlps, self._trained
        )

    def _by_plan(self, rows: range) -> Division:
        plan = self.plan
        by_context_group = replica_rows(rows, plan.dp, plan.row_shares)
        return Division(tuple(own for own in by_context_group for _ in range(plan.cp)), plan.microbatches)

    def _with_attributes(self, call: Call) -> Call:
        self.state.refresh()
        if not (varying := self.state.varying):
            return call
        leaves = [*call.leaves, *(Leaf(item, dotted(address), False) for address, item in varying.items())]
        attributes = {address: leaf for leaf, address in enumerate(varying, len(call.leaves))}
        return replace(call, leaves=leaves, attributes=attributes)

    def _kind(self, call: Call) -> Kind:
        """Return all that a trace fixes of a call without a guard."""
        inputs = tuple([_kind_of_leaf(leaf.value, call) for leaf in call.leaves])
        modes = call.skips_entry_hooks, call.grad, call.autocast, call.loss_only, torch.get_default_dtype()
        return (
            call.entry,
            call.template,
            inputs,
            tuple(call.same_as.items()),
            tuple(call.attributes),
            modes,
            self.state.number,
        )

    def _matching(self, call: Call, host: HostCopies) -> _Match | None:
        kind = self._kind(call)
        if kind not in self._entries:
            return None
        entries = self._entries[kind] = self._entries.pop(kind)
        leaves = [leaf.value for leaf in call.leaves]
        shapes = [x.whole_shape if isinstance(x, CacheHandle) else getattr(x, "shape", x) for x in leaves]
        host_results = HostResults(self.meta_model, leaves, host)
        for entry in reversed(entries):
            if (inputs := self._inputs_for(entry.traced, host_results)) is None:
                continue
            constants = _constants(entry.traced, self.state.buffers)
            sizes = match(entry.traced.guards, inputs, shapes, constants, host, call.trainable)
            if sizes is not None:
                entries.remove(entry)
                entries.append(entry)
                return _Match(entry, sizes, inputs)
        return None

    def _inputs_for(self, traced: TracedCall, host_results: HostResults) -> list[Any] | None:
        """Return what a trace takes for a call, or None if its host calls give results of another kind."""
        inputs = host_results.inputs_with(traced.host_calls)
        if traced.host_calls and not self.state.is_current():
            raise FxshardError(
                f"{traced.host_calls[0].name}() changes the model for some inputs and not for others, which "
                "the split model can't follow. Return the value in place of storing it."
            )
        return inputs

    def _traced(self, call: Call, host: HostCopies) -> _Match:
        log.info("Tracing a new kind of call")
        self.traced += 1
        self.is_tracing = True
        try:
            entry = Entry(trace(self.meta_model, replace(call, host_methods=self._value_readers)))
        finally:
            self.is_tracing = False
        if changed := self.state.ignore_changes_by_tracing():
            self.warn_once(
                f"The model changes {dotted(changed[0])} as it runs. The split model does that only when it "
                "traces a call, and does not follow it."
            )
        self._value_readers |= entry.traced.value_readers
        host_results = HostResults(self.meta_model, [leaf.value for leaf in call.leaves], host)
        if (inputs := self._inputs_for(entry.traced, host_results)) is None:
            name = entry.traced.host_calls[0].name
            raise FxshardError(f"{name}() gives results of different shapes for the same arguments.")
        self._entries.setdefault(self._kind(call), []).append(entry)
        while kind := self._kind_to_drop(call.entry):
            self._drop_oldest(kind)
        return _Match(entry, entry.traced.trace.sizes, inputs)

    def _kind_to_drop(self, path: str) -> Kind | None:
        """Return the kind of call that was used longest ago, if too much is kept for a module."""
        kinds = [kind for kind in self._entries if kind[0] == path]
        nodes = [len(entry.traced.trace.graph.nodes) for kind in kinds for entry in self._entries[kind]]
        is_too_much = len(nodes) > MOST_TRACES or (len(nodes) > LEAST_TRACES and sum(nodes) > MOST_NODES)
        return kinds[0] if is_too_much else None

    def _drop_oldest(self, kind: Kind) -> None:
        entries = self._entries[kind]
        del entries[0]
        if not entries:
            del self._entries[kind]
        torch_private.forget_shape_reasoning()
        self.warn_once(
            "The model branches on its inputs' sizes or values, or on state that keeps changing, so most "
            "calls are traced anew, which is slow."
        )

    def _can_divide_batch(self, entry: Entry) -> bool:
        if self.plan.dp * self.plan.microbatches == 1:
            return False
        if coupling := batch_coupling(entry.traced.trace):
            self.warn_once(warning_of_coupling(coupling))
        return coupling is None

    def _lowered(self, lowering: _Lowering, overwritten: Mapping[int, int]) -> Program:
        plan, (whole, divides_batch, placements, cp, undivided, chunking) = self.plan, lowering
        by_name = {cache_entry_name(placement.leaf): placement for placement in placements}
        stored = self._weight_shardings | {name: placement.sharding for name, placement in by_name.items()}
        cache_stages = {name: placement.stage for name, placement in by_name.items()}
        recomputed = frozenset(plan.recomputed if whole.grad else ())
        offloaded = frozenset(plan.offloaded if whole.grad else ())
        weights = {name: placement.on_virtual_stages(plan.pp) for name, placement in plan.weights.items()}
        defers = whole.grad and plan.defers_weight_gradients
        assignment = StageAssignment(
            plan.virtual_widths, weights, cache_stages, recomputed, offloaded, plan.replicas, chunking, defers
        )
        lowered = lower(
            whole, plan.tp, stored, divides_batch, assignment, cp, undivided, plan.sequence_parallel
        )
        for kind, message in lowered.trace.notes:
            if kind not in ("opaque", REPEATED_TOWER, BALANCING[0]):  # which cost speed, but change no result
                self.warn_once(message)
        if any(info(node).stored is Stored.WEIGHT for stage in lowered.stages for node in stage.sent):
            self.warn_once(
                "This call uses weights in another order than the planned one, so some are sent between "
                "stages."
            )
        is_repeated = not self.runs_all_replicas and not divides_batch and plan.replicas > cp
        if is_repeated and whole.grad and any(map(has_own_backward, whole.graph.nodes)):
            self.warn_once(
                "Every replica repeats this call, with a share of its gradient. A backward pass of the "
                "model's own that is not linear, such as one that clips, then gives other gradients. "
                "Plan with dp=1."
            )
        names = {result: cache_entry_name(leaf) for result, leaf in overwritten.items()}
        in_place = entries_in_place(lowered.trace, names) if names else {}
        return Program(
            lowered,
            divides_batch,
            self.trainable,
            self.tp_ranks,
            in_place,
            plan.request.torch_compile,
            self.runs_all_replicas,
        )


def _constants(traced: TracedCall, buffers: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Return a trace's constants, with today's buffers in place of those that it was made with."""
    return {**traced.trace.constants, **buffers}


def _kind_of_leaf(leaf: object, call: Call) -> object:
    """Return what a trace fixes of an input. Its sizes from 2 up are symbols."""
    if isinstance(leaf, CacheHandle):
        return leaf.element_type, tuple([min(n, 2) for n in leaf.whole_shape]), leaf.sharded_dim
    if not isinstance(leaf, Tensor):
        return type(leaf), type(leaf) is int and leaf < 0
    strides = leaf.stride() if call.strided else None
    return leaf.dtype, tuple([min(n, 2) for n in leaf.shape]), call.grad and leaf.requires_grad, strides
