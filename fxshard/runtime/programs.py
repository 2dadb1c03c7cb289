"""Compiles each kind of call once: trace, divide the rows, shard, cut into stages, localise."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from fxshard.core.errors import FxshardWarning
from fxshard.core.graph import Trace, info, is_random, needing_grad, starts_autograd
from fxshard.core.plan import Plan
from fxshard.frontend.guards import match
from fxshard.frontend.running import Call
from fxshard.frontend.tracing import Traces, trace
from fxshard.passes.layout import Layout, weight_layout
from fxshard.passes.localise import RankGraph, localise
from fxshard.passes.lockstep import Runner, lockstep
from fxshard.passes.recompute import outline_regions
from fxshard.passes.row_builder import Rows
from fxshard.passes.rows import Coupled, Merge, Rowwise, split_rows
from fxshard.passes.shard import shard
from fxshard.passes.stages import Part, split_stages
from fxshard.runtime.held import Held

log = logging.getLogger("fxshard")
MOST_TRACES = 32  # of one kind of call

States = tuple[tuple[int, int, Layout], ...]  # the leaf, stage and layout of each cache entry


@dataclass(frozen=True, eq=False)
class Stage:
    run: Runner
    keys: tuple[str, ...]  # what its ranks' feeds need
    callables: dict[int, dict[str, Any]]  # by member


@dataclass(eq=False)
class Program:
    trace: Trace  # the tensor group's
    parts: list[Part]
    merges: tuple[Rows | Merge, ...]
    divided: bool
    trainable: set[str]
    members: Sequence[int]  # of a tensor group, in this process
    together: bool
    _stages: dict[int, Stage] = field(default_factory=dict)

    @cached_property
    def random(self) -> bool:
        return any(
            is_random(n.target, n.args, n.kwargs) for n in self.trace.graph.nodes if n.op == "call_function"
        )

    @cached_property
    def learning(self) -> set[Any]:
        starts = partial(starts_autograd, trainable=self.trainable)
        return needing_grad(self.trace.graph, starts) if self.trace.grad else set()

    @cached_property
    def learning_weights(self) -> set[str]:
        return {node.target for node in self.learning if info(node).role == "weight"}

    @cached_property
    def result_stages(self) -> dict[int, int]:
        return {i: stage for stage, part in enumerate(self.parts) for i in part.results}

    def graph(self, stage: int, member: int) -> RankGraph:
        return outline_regions(localise(self.trace, self.parts[stage], member))

    def stage(self, index: int) -> Stage:
        if index not in self._stages:
            part, graphs = self.parts[index], {member: self.graph(index, member) for member in self.members}
            kept = [self.trace.roles[i] == "state" for i in part.results]
            # In one process the first member's copy of a result is enough.
            wanted = [
                [True] * len(part.sent) + [k or t == self.members[0] for k in kept] for t in self.members
            ]
            run = lockstep([each.graph for each in graphs.values()], wanted, self.together)
            keys = {
                node.meta["key"]: None
                for each in graphs.values()
                for node in each.graph.nodes
                if "key" in node.meta
            }
            self._stages[index] = Stage(run, tuple(keys), {t: each.callables for t, each in graphs.items()})
        return self._stages[index]


@dataclass(eq=False)
class Entry:
    """A trace, and what was compiled from it."""

    traces: Traces
    programs: dict[tuple[bool, States], Program] = field(default_factory=dict)

    @cached_property
    def rowwise(self) -> Rowwise | str:
        """Or why the batch can't be divided."""
        try:
            return split_rows(self.traces.trace)
        except Coupled as error:
            return str(error)


def _kind_of(leaf: Any, grad: bool) -> Any:
    """What a trace fixes of an input. Sizes from 2 up are symbols."""
    if isinstance(leaf, Held):
        return (
            leaf.element_type,
            tuple([min(n, 2) for n in leaf.whole_shape]),
            getattr(leaf.placed, "dim", -1),
        )
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, tuple([min(n, 2) for n in leaf.shape]), grad and leaf.requires_grad
    return None


class Programs:
    def __init__(self, skeleton: nn.Module, plan: Plan, members: Sequence[int], together: bool) -> None:
        self.skeleton, self.plan, self.members, self.together = skeleton, plan, members, together
        self.trainable = {name for name, weight in skeleton.named_parameters() if weight.requires_grad}
        self.traced = 0
        self._layouts: Mapping[str, Layout] = {
            name: weight_layout(each) for name, each in plan.weights.items()
        }
        self._entries: dict[Any, list[Entry]] = {}
        self._told: set[str] = set()
        configs = (vars(module).get("config") for module in skeleton.modules())
        self._configs = [
            vars(each) for each in {id(c): c for c in configs if hasattr(c, "__dict__")}.values()
        ]
        self._settings = [dict(each) for each in self._configs]

    def tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warnings.warn(message, FxshardWarning, stacklevel=2)

    def entry(self, call: Call, mode: object) -> tuple[Entry, dict[str, int]]:
        """A trace that stands for the call, and the call's sizes. `mode` tells training flags apart."""
        if self._configs != self._settings:  # the user has changed the config
            self._settings = [dict(each) for each in self._configs]
            self._entries.clear()
        inputs = [leaf.value for leaf in call.leaves]
        kinds = tuple([_kind_of(leaf, call.grad) for leaf in inputs])
        entries = self._entries.setdefault(
            (call.template, kinds, call.entry, call.grad, call.autocast, call.loss_only, mode), []
        )
        shapes = [x.whole_shape if isinstance(x, Held) else getattr(x, "shape", x) for x in inputs]
        for entry in reversed(entries):
            if (
                sizes := match(entry.traces.guards, inputs, shapes, entry.traces.trace.constants)
            ) is not None:
                return entry, sizes
        log.info("Tracing a new kind of call")
        self.traced += 1
        entries.append(Entry(trace(self.skeleton, call)))
        if len(entries) > MOST_TRACES:
            del entries[0]
            self.tell(
                "The model branches on its inputs' sizes or values, so most calls are traced anew, "
                "which is slow."
            )
        return entries[-1], entries[-1].traces.trace.sizes

    def program(self, entry: Entry, divided: bool, states: States) -> Program:
        if (divided, states) not in entry.programs:
            plan, whole = self.plan, entry.traces.trace
            rows: Any = entry.rowwise if divided else Rowwise(whole, (Merge.SAME,) * len(whole.roles))
            stored = {**self._layouts, **{f"state_{leaf}": where for leaf, _, where in states}}
            sharded = shard(rows.trace, stored, plan.tp)
            stages = {f"state_{leaf}": stage for leaf, stage, _ in states}
            recomputed = frozenset(plan.recomputed if whole.grad else ())
            parts = split_stages(sharded, plan.tp, plan.pp, plan.weights, stages, recomputed)
            for kind, message in sharded.notes:
                if kind != "opaque":
                    self.tell(message)
            if any(info(node).role == "weight" for part in parts for node in part.sent):
                self.tell(
                    "This call uses weights in another order than the planned one, so some are sent "
                    "between stages."
                )
            program = Program(
                sharded, parts, rows.merges, divided, self.trainable, self.members, self.together
            )
            entry.programs[divided, states] = program
        return entry.programs[divided, states]
