"""Runs a throwaway copy of the model on traced tensors."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fxshard.core import private
from fxshard.core.errors import Untraceable
from fxshard.frontend import attributes, habits
from fxshard.frontend.dispatch import Tracing
from fxshard.frontend.opaque import call_opaque
from fxshard.frontend.recorder import Recorder, symbolic
from fxshard.frontend.structure import Leaf, Template, rebuild, without_caches
from fxshard.frontend.traced import Traced, wrap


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
        vars(twin).update(_is_param=True, learns=weight.requires_grad)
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
        if type(module) in opaque:
            plain = habits.copy_without_tensors(skeleton.get_submodule(path))
            private.divide_hooks(module, plain)
            module.forward = partial(call_opaque, tracing, path, plain, module)  # type: ignore[method-assign]
        module.register_forward_pre_hook(lambda *_, path=path: stack.append(path), prepend=True)
        module.register_forward_hook(lambda *_: stack.__delitem__(-1))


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


@dataclass(frozen=True)
class Run:
    """One forward pass of a throwaway copy of the model."""

    model: nn.Module
    tracing: Tracing
    twins: list[Any]
    slots: list[tuple[int, int | None, str]]
    buffers: dict[str, Traced]
    passed: list[Any]  # caches
    result: Any
    left: attributes.Attributes  # the modules' plain attributes afterwards
    changed: list[tuple[str, str]]  # of those


def run_model(
    skeleton: nn.Module,
    call: Call,
    recorder: Recorder,
    opaque: set[type],
    default_cache: bool,
    after: Run | None = None,
) -> Run:
    model = habits.copy_without_tensors(skeleton)
    tracing = Tracing(recorder, call.grad, call.autocast is not None and call.autocast[0] == "cuda")
    tracing.notes |= dict.fromkeys(habits.prepare(model, default_cache))
    if call.grad:
        recorder.trainable = {name for name, weight in model.named_parameters() if weight.requires_grad}
    twins, slots = _inputs(recorder, call)
    buffers = _install(model, recorder)
    _follow_modules(model, skeleton, tracing, opaque)
    if after:
        attributes.carry_over(after.model, model, after.changed)
    before = attributes.snapshot(model)
    caches: dict[int, Any] = {}
    args, kwargs = rebuild(call.template, iter(twins), caches)
    passed = [caches[number] for number in sorted(caches)]
    with (
        _no_host_randomness(),
        habits.patched(),
        torch.inference_mode(False),
        torch.set_grad_enabled(call.grad),
        torch.autocast("cpu", call.autocast and call.autocast[1], enabled=bool(call.autocast)),
        private.keeping_composite_ops(),
        tracing,
    ):
        result = model.get_submodule(call.entry)(*args, **kwargs)
    if not passed and not kwargs.get("use_cache"):
        result = without_caches(result)
    left = attributes.snapshot(model)
    return Run(model, tracing, twins, slots, buffers, passed, result, left, attributes.changed(before, left))
