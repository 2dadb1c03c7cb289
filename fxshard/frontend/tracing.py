"""Traces one call of a model without its weights."""

import traceback
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fxshard.core.errors import FxshardError, Untraceable
from fxshard.core.graph import Trace, ancestors, info
from fxshard.frontend import attributes
from fxshard.frontend.dispatch import place
from fxshard.frontend.finishing import finish
from fxshard.frontend.guards import Guards
from fxshard.frontend.recorder import NeedsValues, Recorder, symbolic
from fxshard.frontend.running import Call, run_model
from fxshard.frontend.structure import Leaf, Template, flatten
from fxshard.frontend.traced import Traced, read

# With more than this share of the weights in one untraceable module, there is little left to split.
MOST_OPAQUE_SHARE = 0.5


class NoLoss(FxshardError):
    """A training step was asked of a call that returns no loss."""


class _Stateful(Untraceable):
    pass


@dataclass(frozen=True)
class Traces:
    """A trace for the passes, with what running it takes."""

    trace: Trace
    guards: Guards
    template: Template  # of (result, the caches passed in)
    # For each of that template's leaves: ("result", index), ("input", leaf) or ("size", expression).
    sources: tuple[tuple[str, Any], ...]


def describe_call(args: tuple[Any, ...], kwargs: dict[str, Any], **how: Any) -> Call:
    found: list[Leaf] = []
    return Call(flatten((args, kwargs), found, []), found, **how)


def trace(skeleton: nn.Module, call: Call) -> Traces:
    """Where a module can't be followed it becomes an opaque call, and the trace starts again."""
    opaque: set[type] = set()
    first: Untraceable | None = None
    # A model may compute differently without its default cache, so that is made, and dropped at the end.
    default_cache = True
    total = sum(weight.numel() for weight in skeleton.parameters())
    while True:
        recorder = Recorder()
        try:
            return _attempt(skeleton, call, recorder, opaque, default_cache)
        except (Exception, NeedsValues) as error:
            caches = default_cache and getattr(getattr(skeleton, "config", None), "use_cache", False)
            if isinstance(error, FxshardError) and not (caches and isinstance(error, _Stateful)):
                raise
            if caches:
                default_cache = False
                continue
            modules = [skeleton.get_submodule(path) for path in recorder.modules]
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


def _check_two_calls(
    skeleton: nn.Module, call: Call, opaque: set[type], default_cache: bool
) -> list[tuple[str, str]]:
    """Every call of a graph is the model's first. Refuses a model whose second call reads its first.

    Returns the attributes to warn of, such as numbers that go on changing.
    """
    recorder = Recorder()
    first = run_model(skeleton, call, recorder, opaque, default_cache)
    inputs = set(recorder.graph.find_nodes(op="placeholder"))
    recorder.expected.clear()
    try:
        second = run_model(skeleton, call, recorder, opaque, default_cache, first)
    except (Exception, NeedsValues):  # what the first call left has sent it another way
        return first.changed
    found: list[Leaf] = []
    flatten(second.result, found, [])
    ends = [read(leaf.value) for leaf in found if isinstance(leaf.value, Traced)]
    if inputs & ancestors([*ends, *(node for node, _ in recorder.expected)]):
        name = attributes.dotted(first.changed[0])
        raise _Stateful(f"The model keeps values between calls, as in {name}. Hold them in a buffer.")
    return [key for key in second.changed if type(second.left[key][0]) in (int, float)]


def _attempt(
    skeleton: nn.Module, call: Call, recorder: Recorder, opaque: set[type], default_cache: bool
) -> Traces:
    run = run_model(skeleton, call, recorder, opaque, default_cache)
    model, tracing, twins, slots, buffers = run.model, run.tracing, run.twins, run.slots, run.buffers
    frozen = _check_two_calls(skeleton, call, opaque, default_cache) if run.changed else []
    frozen += [key for key, held in run.left.items() if any(map(tracing.wrote_to, held))]
    message = "{} changes with each call. In the split model every call is the first."
    notes = [("frozen-attribute", message.format(attributes.dotted(key))) for key in frozen[:1]]
    result, passed = run.result, run.passed
    found: list[Leaf] = []
    template = flatten((_loss(result) if call.loss_only else result, passed), found, list(passed))
    made: dict[Any, int] = {}  # (node, role) -> index
    sources: list[tuple[str, Any]] = []
    unchanged = {id(twin): i for i, twin in enumerate(twins) if not getattr(twin, "writes", 0)}
    for each, name, cached in found:
        if not isinstance(each, torch.Tensor):
            sources.append(("size", symbolic(each)))
        elif id(each) in unchanged:
            sources.append(("input", unchanged[id(each)]))
        else:
            node = read(tracing.lift(each))
            role = "loss" if name == "loss" or call.loss_only else "output"
            role = "state" if cached and not info(node).free else role
            sources.append(("result", made.setdefault((node, role), len(made))))
    stored = skeleton.state_dict().keys() if buffers else ()
    for name, twin in buffers.items():
        now: Any = model.get_buffer(name)  # a module may also replace a buffer
        if name not in stored and not _carries_on(twin, now):
            now = twin
        if now is not twin and (now is None or symbolic(now.shape) != symbolic(twin.shape)):
            raise Untraceable(f"The model changes the shape of its buffer {name} as it runs.")
        if now is not twin or twin.writes:
            made[read(tracing.lift(now)), f"buffer:{name}"] = 0
    rows = next((name for leaf, dim, name in slots if dim == 0), None)
    traced, guards, renamed = finish(recorder, list(made), tracing.checks, slots, rows)
    return Traces(
        replace(traced, grad=call.grad, notes=(*notes, *tracing.notes)),
        guards,
        template,
        tuple((kind, renamed(each) if kind == "size" else each) for kind, each in sources),
    )


def _carries_on(old: Traced, new: Any) -> bool:
    """Whether a buffer that no checkpoint holds is state. Otherwise it is a cache, made again next time."""
    if not isinstance(new, Traced) or not read(old).users:
        return False
    return not info(read(new)).free or read(old) in ancestors([read(new)])


def _loss(result: Any) -> torch.Tensor:
    loss = result.get("loss") if isinstance(result, dict) else getattr(result, "loss", result)
    loss = loss[0] if isinstance(loss, tuple | list) else loss
    if not isinstance(loss, torch.Tensor) or loss.dim():
        raise NoLoss("The model returned no loss. Pass labels, or return a scalar from forward().")
    return loss
