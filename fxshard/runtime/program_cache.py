"""Compiles each kind of call once: trace, divide the rows, shard, cut into stages, localise."""

import logging
import warnings
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import sympy
import torch
from torch import nn
from torch.fx import Node

from fxshard.core.errors import FxshardWarning
from fxshard.core.graph import (
    ResultRole,
    Stored,
    Trace,
    info,
    is_random,
    leaves,
    may_draw,
    op_name,
    requiring_grad,
    results,
    starts_autograd,
)
from fxshard.core.local_graph import feed_of, local_info
from fxshard.core.plan import Plan
from fxshard.core.sharding import Sharding, weight_sharding
from fxshard.frontend.trace.effects import Target
from fxshard.frontend.trace.guards import match
from fxshard.frontend.trace.python_state import SCALARS, dotted
from fxshard.frontend.trace.pytree import Leaf
from fxshard.frontend.trace.run_model import Call
from fxshard.frontend.trace.tracer import TracedCall, trace
from fxshard.passes.lower import StageAssignment, lower
from fxshard.passes.microbatch import Merge
from fxshard.passes.microbatch_builder import BatchShard
from fxshard.passes.pipeline import StageGraph
from fxshard.passes.recompute import outline_regions
from fxshard.passes.to_local import RankGraph, to_local
from fxshard.runtime.backends.agreement import checksum
from fxshard.runtime.backends.lockstep import Runner, lockstep
from fxshard.runtime.generation.kv_cache import CacheHandle
from fxshard.runtime.model_state import ModelState

log = logging.getLogger("fxshard")
MOST_TRACES = 64  # that are kept

States = tuple[tuple[int, int, Sharding], ...]  # the leaf, stage and layout of each cache entry


@dataclass(frozen=True, eq=False)
class Stage:
    run: Runner
    keys: tuple[str, ...]  # what its ranks' feeds need
    callables: dict[int, dict[str, Any]]  # by member


@dataclass(eq=False)
class Program:
    trace: Trace  # the tensor group's
    parts: list[StageGraph]
    merges: tuple[BatchShard | Merge, ...]
    divided: bool
    trainable: set[str]
    members: Sequence[int]  # of a tensor group, in this process
    together: bool
    _stages: dict[int, Stage] = field(default_factory=dict)

    @cached_property
    def random(self) -> bool:
        return any(is_random(node.target, node.args, node.kwargs) for node in self._calls)

    @cached_property
    def takes_seed(self) -> bool:
        return any(may_draw(node.target, node.args, node.kwargs) for node in self._calls)

    @property
    def _calls(self) -> list[Node]:
        return [node for node in self.trace.graph.nodes if node.op == "call_function"]

    @cached_property
    def learning(self) -> set[Node]:
        starts = partial(starts_autograd, trainable=self.trainable)
        return requiring_grad(self.trace.graph, starts) if self.trace.grad else set()

    @cached_property
    def behind_loss(self) -> set[Node]:
        """The nodes that get a gradient in a training step."""
        ends = zip(results(self.trace.graph), self.trace.roles)
        reached = {node for node, role in ends if role is ResultRole.LOSS} & self.learning
        for node in reversed(self.trace.graph.nodes):
            if node in reached:
                reached.update(self.learning.intersection(node.all_input_nodes))
        return reached

    @cached_property
    def learning_weights(self) -> set[str]:
        return {str(node.target) for node in self.learning if info(node).stored is Stored.WEIGHT}

    @cached_property
    def weights_behind_loss(self) -> set[str]:
        return {str(node.target) for node in self.behind_loss if info(node).stored is Stored.WEIGHT}

    @cached_property
    def symbols(self) -> list[sympy.Symbol]:
        """The sizes and numbers that the graph's ops take, in the order of their first use."""
        expressions = [x for node in self._calls for x in _arguments(node) if isinstance(x, sympy.Basic)]
        return list(dict.fromkeys(each for x in expressions for each in sympy.ordered(x.free_symbols)))

    @cached_property
    def digest(self) -> int:
        """A checksum of the ops and their arguments, in which all Python state that the trace read shows.

        Symbols count by their order, since their names also depend on numbers that the trace did not read.
        """
        numbered = {each: sympy.Symbol(f"s{i}", **each.assumptions0) for i, each in enumerate(self.symbols)}
        spell = cache(lambda expression: str(expression.xreplace(numbered)))

        def spelled(node: Node) -> Iterator[str]:
            yield op_name(node.target) if node.op == "call_function" else str(node.target)
            for argument in _arguments(node):
                if isinstance(argument, sympy.Basic):
                    yield spell(argument)
                elif isinstance(argument, (*SCALARS, Node)):
                    yield str(argument)

        return checksum(list(spelled(node)) for node in self.trace.graph.nodes)

    @cached_property
    def result_stages(self) -> dict[int, int]:
        return {i: stage for stage, part in enumerate(self.parts) for i in part.results}

    def graph(self, stage: int, member: int) -> RankGraph:
        return outline_regions(to_local(self.trace, self.parts[stage], member))

    def stage(self, index: int) -> Stage:
        if index not in self._stages:
            part, graphs = self.parts[index], {member: self.graph(index, member) for member in self.members}
            kept = [self.trace.roles[i] is ResultRole.CACHE for i in part.results]
            # In one process the first member's copy of a result is enough.
            wanted = [
                [True] * len(part.sent) + [k or t == self.members[0] for k in kept] for t in self.members
            ]
            run = lockstep([each.graph for each in graphs.values()], wanted, self.together)
            keys = {
                str(feed_of(node)): None
                for each in graphs.values()
                for node in each.graph.nodes
                if local_info(node).feed
            }
            self._stages[index] = Stage(run, tuple(keys), {t: each.callables for t, each in graphs.items()})
        return self._stages[index]


def _arguments(node: Node) -> Iterator[Any]:
    return leaves([node.args, list(node.kwargs.values())])


@dataclass(eq=False)
class Entry:
    """A trace, and what was compiled from it."""

    traces: TracedCall
    programs: dict[tuple[bool, States], Program] = field(default_factory=dict)


def _kind_of(leaf: Any, call: Call) -> object:
    """What a trace fixes of an input. Sizes from 2 up are symbols."""
    if isinstance(leaf, CacheHandle):
        return (
            leaf.element_type,
            tuple([min(n, 2) for n in leaf.whole_shape]),
            getattr(leaf.placed, "dim", -1),
        )
    if not isinstance(leaf, torch.Tensor):
        return type(leaf), type(leaf) is int and leaf < 0
    strides = leaf.stride() if call.strided else None
    return leaf.dtype, tuple([min(n, 2) for n in leaf.shape]), call.grad and leaf.requires_grad, strides


class Programs:
    def __init__(self, meta_model: nn.Module, plan: Plan, members: Sequence[int], together: bool) -> None:
        self.meta_model, self.plan, self.members, self.together = meta_model, plan, members, together
        self.trainable = {name for name, weight in meta_model.named_parameters() if weight.requires_grad}
        self.state = ModelState(meta_model)
        self.traced = 0
        self._layouts: Mapping[str, Sharding] = {
            name: weight_sharding(each) for name, each in plan.weights.items()
        }
        self._entries: dict[Hashable, list[Entry]] = {}  # by the kind of call, the latest used last
        self._told: set[str] = set()

    def tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warnings.warn(message, FxshardWarning, stacklevel=2)

    def with_attributes(self, call: Call) -> Call:
        """Return a call with the model's varying attributes as further leaves."""
        self.state.refresh()
        varying = self.state.varying
        leaves = [*call.leaves, *(Leaf(item, dotted(address), False) for address, item in varying.items())]
        attributes = {address: index for index, address in enumerate(varying, len(call.leaves))}
        return replace(call, leaves=leaves, attributes=attributes)

    def entry(self, call: Call) -> tuple[Entry, dict[str, int]]:
        """Return a trace that stands for the call in the model's present state, and the call's sizes."""
        entry, sizes = self._matching(call) or self._traced(call)
        written = [
            call.leaves[write.key].value for write in entry.traces.writes if write.target is Target.INPUT
        ]
        if not all(tensor.is_contiguous() for tensor in written):  # which of its writes reach the caller?
            call = replace(call, strided=True)
            entry, sizes = self._matching(call) or self._traced(call)
        return entry, sizes

    def _kind(self, call: Call) -> Hashable:
        """Return all that a trace fixes of a call without a guard."""
        inputs = tuple([_kind_of(leaf.value, call) for leaf in call.leaves])
        how = call.entry, call.grad, call.autocast, call.loss_only, torch.get_default_dtype()
        return (
            call.template,
            inputs,
            tuple(call.same_as.items()),
            tuple(call.attributes),
            how,
            self.state.number,
        )

    def _matching(self, call: Call) -> tuple[Entry, dict[str, int]] | None:
        kind = self._kind(call)
        if kind not in self._entries:
            return None
        entries = self._entries[kind] = self._entries.pop(kind)
        inputs = [leaf.value for leaf in call.leaves]
        shapes = [x.whole_shape if isinstance(x, CacheHandle) else getattr(x, "shape", x) for x in inputs]
        for entry in reversed(entries):
            if (sizes := match(entry.traces.guards, inputs, shapes, self.constants(entry))) is not None:
                return entry, sizes
        return None

    def _traced(self, call: Call) -> tuple[Entry, dict[str, int]]:
        log.info("Tracing a new kind of call")
        self.traced += 1
        entry = Entry(trace(self.meta_model, call))
        for address in self.state.ignore_changes_by_tracing()[:1]:
            self.tell(
                f"The model changes {dotted(address)} as it runs. The split model does that only when it "
                "traces a call, and does not follow it."
            )
        self._entries.setdefault(self._kind(call), []).append(entry)
        if sum(map(len, self._entries.values())) > MOST_TRACES:
            unused, entries = next(iter(self._entries.items()))
            del entries[0]
            if not entries:
                del self._entries[unused]
            self.tell(
                "The model branches on its inputs' sizes or values, or on state that keeps changing, so "
                "most calls are traced anew, which is slow."
            )
        return entry, entry.traces.trace.sizes

    def constants(self, entry: Entry) -> Mapping[str, torch.Tensor]:
        """Return a trace's constants, with the buffers that the model has now."""
        return ChainMap(self.state.buffers, entry.traces.trace.constants)

    def program(self, entry: Entry, divided: bool, states: States) -> Program:
        if (divided, states) not in entry.programs:
            plan, whole = self.plan, entry.traces.trace
            stored = {**self._layouts, **{f"state_{leaf}": where for leaf, _, where in states}}
            stages = {f"state_{leaf}": stage for leaf, stage, _ in states}
            recomputed = frozenset(plan.recomputed if whole.grad else ())
            rows = lower(
                whole, plan.tp, stored, divided, StageAssignment(plan.pp, plan.weights, stages, recomputed)
            )
            sharded, parts = rows.trace, list(rows.stages)
            for kind, message in sharded.notes:
                if kind != "opaque":
                    self.tell(message)
            if any(info(node).stored is Stored.WEIGHT for part in parts for node in part.sent):
                self.tell(
                    "This call uses weights in another order than the planned one, so some are sent "
                    "between stages."
                )
            program = Program(
                sharded, parts, rows.merges, divided, self.trainable, self.members, self.together
            )
            entry.programs[divided, states] = program
        return entry.programs[divided, states]
