"""Traces one call of a model without its weights."""

import traceback
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError, Untraceable
from fxshard.core.graph import ResultRole, Trace, aten, info, operands
from fxshard.frontend.trace import effects
from fxshard.frontend.trace.dispatch_mode import place
from fxshard.frontend.trace.effects import Stateful, Write
from fxshard.frontend.trace.finalize import finish
from fxshard.frontend.trace.guards import Guards
from fxshard.frontend.trace.proxy_tensor import ProxyTensor, read, root_of
from fxshard.frontend.trace.python_state import Address, dotted
from fxshard.frontend.trace.pytree import Leaf, Template, flatten
from fxshard.frontend.trace.recorder import SYMBOLIC, NeedsValues, Recorder, symbolic
from fxshard.frontend.trace.run_model import Call, Run, Symbols, run_model

# With more than this share of the weights in one untraceable module, there is little left to split.
MOST_OPAQUE_SHARE = 0.5


class NoLoss(FxshardError):
    """A training step was asked of a call that returns no loss."""


@dataclass(frozen=True)
class TracedCall:
    """A trace for the passes, with what running it takes."""

    trace: Trace
    guards: Guards
    template: Template  # of (result, the caches passed in)
    # For each of that template's leaves: ("result", index), ("input", leaf) or ("size", expression).
    sources: tuple[tuple[str, Any], ...]
    writes: tuple[Write, ...]
    assignments: dict[Address, Any]  # the attributes that the call sets, to constants or expressions
    unkept: tuple[Address, ...]  # the attributes in which the model would have stored tensors


def describe_call(args: tuple[Any, ...], kwargs: dict[str, Any], **how: Any) -> Call:
    found: list[Leaf] = []
    return Call(flatten((args, kwargs), found, []), found, **how)


def trace(meta_model: nn.Module, call: Call) -> TracedCall:
    """Trace with as many symbols as the model's code can take. The others are fixed by guards."""
    *hopeful, last = [Symbols.NONE] if call.strided else Symbols
    for symbols in hopeful:
        try:
            return _around_opaque_modules(meta_model, replace(call, symbols=symbols))
        except Untraceable as error:
            if error.__cause__ is None:  # a refusal of the whole model, which sizes have no part in
                raise
    return _around_opaque_modules(meta_model, replace(call, symbols=last))


def _around_opaque_modules(meta_model: nn.Module, call: Call) -> TracedCall:
    """Where a module can't be followed it becomes an opaque call, and the trace starts again."""
    opaque: set[type] = set()
    first: Untraceable | None = None
    # A model may compute differently without its default cache, so that is made, and dropped at the end.
    default_cache = True
    total = sum(weight.numel() for weight in meta_model.parameters())
    while True:
        recorder = Recorder()
        try:
            return _attempt(meta_model, call, recorder, opaque, default_cache)
        except (Exception, NeedsValues) as error:
            caches = default_cache and getattr(getattr(meta_model, "config", None), "use_cache", False)
            if isinstance(error, FxshardError) and not (caches and isinstance(error, Stateful)):
                raise
            if caches:
                default_cache = False
                continue
            modules = [meta_model.get_submodule(path) for path in recorder.modules]
            reason = str(error).strip().split("\n")[0] or type(error).__name__
            first = first or Untraceable(
                f"Can't trace {recorder.modules[-1] or 'the model'} ({type(modules[-1]).__name__}) at "
                f"{place(traceback.extract_tb(error.__traceback__))}: {reason}"
            )
            first.__cause__ = first.__cause__ or error
            # An opaque module that fails hands the problem to its parent.
            callers = [m for path, m in zip(recorder.modules, modules) if path not in ("", call.entry)]
            culprit = next((m for m in reversed(callers) if type(m) not in opaque), None)
            # A layer of torch's own fails on bad input only, and would do so as an opaque call too.
            if culprit is None or type(culprit).__module__.startswith("torch.nn.modules.linear"):
                raise first from first.__cause__
            if sum(weight.numel() for weight in culprit.parameters()) > MOST_OPAQUE_SHARE * total:
                raise first from first.__cause__
            opaque.add(type(culprit))


def _attempt(
    meta_model: nn.Module, call: Call, recorder: Recorder, opaque: set[type], default_cache: bool
) -> TracedCall:
    run = run_model(meta_model, call, recorder, opaque, default_cache)
    changed = effects.changed_attributes(run)
    is_kept = effects.are_plain_assignments(run, changed)
    frozen = None
    if not is_kept or any(effects.is_activation(run.after.items[address]) for address in changed):
        spare = Recorder()  # the second call's nodes and guards must stay out of the trace
        first = run_model(meta_model, call, spare, opaque, default_cache)
        frozen = effects.frozen_attribute(
            first, lambda left: run_model(meta_model, call, spare, opaque, default_cache, left)
        )
        is_kept = is_kept and not frozen
    notes = list(run.tracing.notes)
    if not is_kept and (frozen := frozen or effects.dropped_setting(run, changed)):
        message = f"{dotted(frozen)} changes with each call. In the split model every call is the first."
        notes.insert(0, ("frozen-attribute", message))
    returned: list[Leaf] = []
    result = _loss(run.result) if call.loss_only else run.result
    template = flatten((result, run.passed), returned, list(run.passed))
    ends, sources = _results(run, call, returned)
    written = effects.written_tensors(run, call)
    assignments: dict[Address, Any] = {}
    unkept = []
    for address in changed:
        new = run.after.items.get(address)
        if isinstance(new, torch.Tensor) and (not is_kept or effects.is_activation(new)):
            unkept.append(run.after.attribute_of(address))
            new = effects.TensorThatWasNotKept.INSTANCE
        if is_kept and isinstance(new, torch.Tensor):
            written.append((effects.Target.ATTRIBUTE, address, read(run.tracing.lift(new))))
        elif is_kept:
            assignments[address] = symbolic(new) if isinstance(new, SYMBOLIC) else new
    writes = []
    for target, key, node in written:
        writes.append(Write(target, key, len(ends)))
        ends.append((node, ResultRole.EFFECT))
    rows = next((name for _, dim, name in run.slots if dim == 0), None)
    numbers = [*(each for kind, each in sources if kind == "size"), *assignments.values()]
    traced, guards, renamed = finish(recorder, ends, run.tracing.checks, run.slots, rows, numbers)
    return TracedCall(
        replace(traced, grad=call.grad, notes=tuple(notes)),
        guards,
        template,
        tuple((kind, renamed(each) if kind == "size" else each) for kind, each in sources),
        tuple(writes),
        {address: renamed(value) for address, value in assignments.items()},
        tuple(dict.fromkeys(unkept)),
    )


def _results(run: Run, call: Call, returned: list[Leaf]) -> tuple[list[tuple[Node, ResultRole]], list[Any]]:
    """Return the graph's results with their roles, and the source of each leaf that the model returns."""
    ends: dict[tuple[Node, ResultRole], int] = {}
    sources: list[tuple[str, Any]] = []
    unchanged = {id(twin): i for i, twin in enumerate(run.twins) if not getattr(twin, "writes", 0)}
    memory = _ResultMemory(run)
    for item, name, cached in returned:
        if not isinstance(item, torch.Tensor):
            sources.append(("size", symbolic(item)))
        elif id(item) in unchanged:
            sources.append(("input", unchanged[id(item)]))
        else:
            tensor = run.tracing.lift(item)
            if cached and not info(node := read(tensor)).parameter_free:
                end = node, ResultRole.CACHE
            else:
                role = ResultRole.LOSS if name == "loss" or call.loss_only else ResultRole.OUTPUT
                end = memory.node_for(tensor), role
            sources.append(("result", ends.setdefault(end, len(ends))))
    return list(ends), sources


class _ResultMemory:
    """Gives results memory of their own wherever they have it in a real run.

    The graph leaves out copies and computes equal values once. That can't be seen inside it, but a caller
    may write to a result.
    """

    def __init__(self, run: Run) -> None:
        self._recorder = run.tracing.recorder
        self._inputs = {id(twin) for twin in run.twins}
        self._owners: dict[Node, int] = {}  # for a node that has memory, the first tensor that claimed it
        self._nodes: dict[int, tuple[ProxyTensor, Node]] = {}

    def node_for(self, tensor: ProxyTensor) -> Node:
        if id(tensor) not in self._nodes:
            node = read(tensor)
            if self._needs_copy(root_of(tensor), node):
                node = self._recorder.add(
                    aten.clone.default, (node,), {}, tensor.spec, parameter_free=info(node).parameter_free
                )
            self._nodes[id(tensor)] = tensor, node
        return self._nodes[id(tensor)][1]

    def _needs_copy(self, root: ProxyTensor, node: Node) -> bool:
        while _may_be_view(node):
            node = operands(node)[0]
        if node.op == "placeholder":
            return id(root) not in self._inputs or root.writes > 0
        is_one_of_several_views = node.meta.get("viewed") is not None
        if node.op == "get_attr" or is_one_of_several_views or (root.is_copy and not root.writes):
            return True
        return self._owners.setdefault(node, id(root)) != id(root)


def _may_be_view(node: Node) -> bool:
    """A reshape, for one, is a view on some ranks or for some sizes, and a copy otherwise."""
    if not isinstance(node.target, torch_private.OpOverload) or node.target is aten.to.dtype:
        return False
    return info(node).alias or any(each.alias_info for each in torch_private.schema(node.target).returns)


def _loss(result: Any) -> torch.Tensor:
    loss = result.get("loss") if isinstance(result, dict) else getattr(result, "loss", result)
    loss = loss[0] if isinstance(loss, tuple | list) else loss
    if not isinstance(loss, torch.Tensor) or loss.dim():
        raise NoLoss("The model returned no loss. Pass labels, or return a scalar from forward().")
    return loss
