"""Traces one call of a model without its weights."""

import contextlib
import random
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fxshard.core import private
from fxshard.core.errors import FxshardError, Untraceable
from fxshard.core.graph import Trace, info
from fxshard.frontend import habits
from fxshard.frontend.dispatch import Tracing, place
from fxshard.frontend.finishing import finish
from fxshard.frontend.guards import Guards
from fxshard.frontend.opaque import call_opaque
from fxshard.frontend.recorder import Recorder, symbolic
from fxshard.frontend.structure import Leaf, Template, flatten, rebuild, without_caches
from fxshard.frontend.traced import Traced, read, wrap

# With more than this share of the weights in one untraceable module, there is little left to split.
MOST_OPAQUE_SHARE = 0.5


class NoLoss(FxshardError):
    """A training step was asked of a call that returns no loss."""


@dataclass(frozen=True)
class Call:
    """Everything that shapes a trace, besides the model."""

    template: Template  # of (args, kwargs)
    leaves: Sequence[Leaf]
    entry: str = ""  # the submodule that is called
    grad: bool = False
    autocast: tuple[str, torch.dtype] | None = None  # device kind and dtype
    # The leaves that are cache entries on the ranks, with the dimension that is cut.
    held: Mapping[int, int | None] = field(default_factory=dict)
    loss_only: bool = False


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
        except FxshardError:
            raise
        except Exception as error:
            if default_cache and getattr(getattr(skeleton, "config", None), "use_cache", False):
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


def _inputs(recorder: Recorder, call: Call) -> tuple[list[Any], list[tuple[int, int | None, str]]]:
    """Traced twins of the call's leaves, and where each symbol's value is found."""
    shared: dict[Any, Any] = {}
    twins: list[Any] = []
    slots: list[tuple[int, int | None, str]] = []
    rows = next((len(x.value) for x in call.leaves if isinstance(x.value, torch.Tensor) and x.value.dim()), 0)

    def size(leaf: int, dim: int | None, example: int) -> Any:
        # Sizes share a symbol only where they surely mean the same; guards join the others.
        key: Any = (dim, example) if call.leaves[leaf].cached else (leaf, dim, example)
        key = "rows" if dim == 0 and example == rows else key
        if key not in shared:
            shared[key] = recorder.symbol(example)
        if example > 1:
            slots.append((leaf, dim, symbolic(shared[key]).name))
        return shared[key]

    for i, (example, name, _) in enumerate(call.leaves):
        if not isinstance(example, torch.Tensor):
            twins.append(size(i, None, example))
            continue
        spec = recorder.spec_of([size(i, dim, n) for dim, n in enumerate(example.shape)], example.dtype)
        if i in call.held:
            if (cut := call.held[i]) is not None:
                private.require(spec.size[cut] == example.shape[cut])
            twins.append(Traced(recorder, spec, None))
            twins[-1].stored = partial(recorder.add, f"state_{i}", (), {}, spec, role="state")
            continue
        free = not (call.grad and example.requires_grad)
        node = recorder.add(name if name.isidentifier() else "input", (), {}, spec, free=free)
        node.meta["leaf"] = i
        recorder.values[node] = example.detach().cpu()
        twins.append(wrap(recorder, node))
    return twins, slots


def _install(model: nn.Module, recorder: Recorder) -> dict[str, Traced]:
    """Replace the model's tensors by traced ones. Returns the buffers."""
    twins: dict[int, Traced] = {}
    for name, weight in model.named_parameters():
        spec = recorder.spec_of(weight.shape, weight.dtype)
        twin = twins[id(weight)] = Traced(recorder, spec, None)
        twin.stored = partial(recorder.add, name, (), {}, spec, role="weight")
        vars(twin)["_is_param"] = True
    buffers = {
        name: wrap(recorder, recorder.constant(buffer, name)) for name, buffer in model.named_buffers()
    }
    twins |= {id(buffer): buffers[name] for name, buffer in model.named_buffers()}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            private.set_parameter(module, name, twins[id(weight)])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            private.set_buffer(module, name, twins[id(buffer)])
    return buffers


def _follow_modules(model: nn.Module, skeleton: nn.Module, tracing: Tracing, opaque: set[type]) -> None:
    stack = tracing.recorder.modules
    for path, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, path=path: stack.append(path), prepend=True)
        module.register_forward_hook(lambda *_: stack.__delitem__(-1))
        if type(module) in opaque:
            plain = habits.copy_without_tensors(skeleton.get_submodule(path))
            module.forward = partial(call_opaque, tracing, path, plain, module)  # type: ignore[method-assign]


@contextlib.contextmanager
def _no_host_randomness() -> Iterator[None]:
    def states() -> Any:
        return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]

    before = states()
    yield
    if states() != before:
        raise Untraceable(
            "The model draws from Python's or NumPy's random numbers, which a trace would freeze. "
            "Draw with torch, or turn that feature off."
        )


def _attempt(
    skeleton: nn.Module, call: Call, recorder: Recorder, opaque: set[type], default_cache: bool
) -> Traces:
    model = habits.copy_without_tensors(skeleton)
    notes = habits.prepare(model, default_cache)
    tracing = Tracing(recorder, call.grad, call.autocast is not None and call.autocast[0] == "cuda")
    twins, slots = _inputs(recorder, call)
    buffers = _install(model, recorder)
    _follow_modules(model, skeleton, tracing, opaque)
    caches: dict[int, Any] = {}
    args, kwargs = rebuild(call.template, iter(twins), caches)
    passed = [caches[number] for number in sorted(caches)]
    with (
        _no_host_randomness(),
        habits.patched(call.grad),
        torch.inference_mode(False),
        torch.set_grad_enabled(call.grad),
        torch.autocast("cpu", call.autocast and call.autocast[1], enabled=bool(call.autocast)),
        private.keeping_composite_ops(),
        tracing,
    ):
        result = model.get_submodule(call.entry)(*args, **kwargs)
    if not passed and not kwargs.get("use_cache"):
        result = without_caches(result)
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
        # A module may also replace a buffer. One that no checkpoint holds is a cache, made again next time.
        now: Any = model.get_buffer(name) if name in stored else twin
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


def _loss(result: Any) -> torch.Tensor:
    loss = result.get("loss") if isinstance(result, dict) else getattr(result, "loss", result)
    loss = loss[0] if isinstance(loss, tuple | list) else loss
    if not isinstance(loss, torch.Tensor) or loss.dim():
        raise NoLoss("The model returned no loss. Pass labels, or return a scalar from forward().")
    return loss
