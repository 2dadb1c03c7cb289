"""Runs a throwaway copy of the model on traced tensors."""

import contextlib
import enum
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fxshard.core import torch_private
from fxshard.core.errors import Untraceable
from fxshard.core.graph import Stored
from fxshard.frontend.trace import patches
from fxshard.frontend.trace.dispatch_mode import TracingMode
from fxshard.frontend.trace.opaque import call_opaque
from fxshard.frontend.trace.proxy_tensor import ProxyTensor, wrap
from fxshard.frontend.trace.python_state import Address, Snapshot, dotted
from fxshard.frontend.trace.pytree import Leaf, Template, is_cache, rebuild, without_caches
from fxshard.frontend.trace.recorder import SYMBOLIC, Recorder


class Symbols(enum.Enum):
    """Which of a call's sizes and varying numbers the model sees as symbols."""

    ALL = enum.auto()
    BATCH = enum.auto()
    NONE = enum.auto()


@dataclass(frozen=True)
class Call:
    """Everything that shapes a trace, besides the model."""

    template: Template  # of (args, kwargs)
    leaves: Sequence[Leaf]  # the template's, and then those of `attributes`
    entry: str = ""  # the submodule that is called
    grad: bool = False
    autocast: tuple[str, torch.dtype] | None = None  # device kind and dtype
    # The leaves that are cache entries on the ranks, with the dimension that is cut.
    held: Mapping[int, int | None] = field(default_factory=dict)
    loss_only: bool = False
    same_as: Mapping[int, int] = field(default_factory=dict)  # for a tensor passed again, its first leaf
    attributes: Mapping[Address, int] = field(default_factory=dict)  # the leaves of those that vary
    strided: bool = False  # inputs have their real strides, and are otherwise taken to be contiguous
    symbols: Symbols = Symbols.ALL


def _inputs(recorder: Recorder, call: Call) -> tuple[list[Any], list[tuple[int, int | None, str]]]:
    """Traced twins of the call's leaves, and where each symbol's value is found."""
    shared: dict[Any, Any] = {}
    twins: list[Any] = []
    slots: list[tuple[int, int | None, str]] = []
    rows = next((len(x.value) for x in call.leaves if isinstance(x.value, torch.Tensor) and x.value.dim()), 0)

    def size(leaf: int, dim: int | None, example: Any) -> Any:
        # Sizes share a symbol only where they surely mean the same; guards join the others.
        key: Any = (dim, example) if call.leaves[leaf].cached else (leaf, dim, example)
        key = "rows" if dim == 0 and example == rows else key
        if key not in shared:
            shared[key] = recorder.symbol(example)
        if not isinstance(shared[key], SYMBOLIC):
            return example
        slots.append((leaf, dim, torch_private.expression(shared[key]).name))
        is_symbol = call.symbols is Symbols.ALL or (call.symbols is Symbols.BATCH and key == "rows")
        return shared[key] if is_symbol else _fixed(shared[key])

    for i, (example, name, _) in enumerate(call.leaves):
        if i in call.same_as:
            twins.append(twins[call.same_as[i]])
            continue
        if not isinstance(example, torch.Tensor):
            twins.append(size(i, None, example))
            continue
        spec = recorder.spec_of([size(i, dim, n) for dim, n in enumerate(example.shape)], example.dtype)
        if i in call.held:
            if (cut := call.held[i]) is not None:
                torch_private.require(spec.size[cut] == example.shape[cut])
            twins.append(ProxyTensor(recorder, spec, None))
            twins[-1].stored = partial(recorder.add, f"state_{i}", (), {}, spec, stored=Stored.CACHE)
            continue
        spec = recorder.spec_with_strides(example) if call.strided else spec
        free = not (call.grad and example.requires_grad)
        node = recorder.add(
            name if name.isidentifier() else "input", (), {}, spec, parameter_free=free, leaf=i
        )
        recorder.values[node] = example.detach().cpu()
        twins.append(wrap(recorder, node))
    return twins, slots


def _fixed(number: Any) -> int | float:
    """Return a symbolic number as a real one. The conversion makes a guard of its value."""
    return float(number) if isinstance(number, torch.SymFloat) else int(number)


def _set_varying_attributes(model: nn.Module, numbers: Mapping[Address, Any], opaque: set[type]) -> None:
    state = Snapshot(model, through_code=False)
    unseen = [Snapshot(module, through_code=False) for module in model.modules() if type(module) in opaque]
    # An opaque module runs with the real numbers that it has now.
    fixed = {id(holder) for snapshot in unseen for holder in snapshot.holders.values()}
    for address, number in numbers.items():
        is_fixed = id(state.holders[address[:-1]]) in fixed
        if is_fixed and isinstance(number, torch.Tensor):
            raise Untraceable(f"{dotted(address)} keeps changing, in a module that can't be traced.")
        state.assign(address, _fixed(number) if is_fixed else number)


def _install(model: nn.Module, recorder: Recorder) -> dict[str, ProxyTensor]:
    """Replace the model's tensors by traced ones. Returns the buffers."""
    twins: dict[int, ProxyTensor] = {}
    for name, weight in model.named_parameters():
        spec = recorder.spec_of(weight.shape, weight.dtype)
        twin = twins[id(weight)] = ProxyTensor(recorder, spec, None)
        twin.stored = partial(recorder.add, name, (), {}, spec, stored=Stored.WEIGHT)
        vars(twin).update(_is_param=True, learns=weight.requires_grad)
    buffers = {
        name: wrap(recorder, recorder.constant(buffer, name)) for name, buffer in model.named_buffers()
    }
    twins |= {id(buffer): buffers[name] for name, buffer in model.named_buffers()}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            torch_private.set_parameter(module, name, twins[id(weight)])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            torch_private.set_buffer(module, name, twins[id(buffer)])
    return buffers


def _follow_modules(model: nn.Module, meta_model: nn.Module, tracing: TracingMode, opaque: set[type]) -> None:
    stack = tracing.recorder.modules
    for path, module in model.named_modules():
        if type(module) in opaque:
            plain = patches.copy_without_tensors(meta_model.get_submodule(path))
            torch_private.divide_hooks(module, plain)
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
    tracing: TracingMode
    twins: list[Any]
    slots: list[tuple[int, int | None, str]]
    model_buffers: dict[str, ProxyTensor]  # as they were before the call, each under its first name
    buffers_by_alias: dict[str, Any]  # the same under all their names
    passed: list[Any]  # caches
    result: Any
    before: Snapshot
    after: Snapshot


def run_model(
    meta_model: nn.Module,
    call: Call,
    recorder: Recorder,
    opaque: set[type],
    default_cache: bool,
    left: Mapping[Address, Any] | None = None,
) -> Run:
    """Run the call, as the model's first or with the attributes that an earlier call has `left`."""
    model = patches.copy_without_tensors(meta_model)
    twins, slots = _inputs(recorder, call)
    if call.attributes:
        _set_varying_attributes(model, {at: twins[leaf] for at, leaf in call.attributes.items()}, opaque)
    tracing = TracingMode(recorder, call.grad, call.autocast is not None and call.autocast[0] == "cuda")
    tracing.notes |= dict.fromkeys(patches.prepare(model, default_cache))
    if call.grad:
        recorder.trainable = {name for name, weight in model.named_parameters() if weight.requires_grad}
    buffers = _install(model, recorder)
    by_alias = dict(model.named_buffers(remove_duplicate=False))
    _follow_modules(model, meta_model, tracing, opaque)
    if left:
        state = Snapshot(model, through_code=False)
        for address, value in left.items():
            state.assign(address, value)
    before = Snapshot(model, through_code=False)
    caches: dict[int, Any] = {}
    args, kwargs = rebuild(call.template, iter(twins), caches)
    passed = [caches[number] for number in sorted(caches)]
    arguments = {f"argument {i + 1}": arg for i, arg in enumerate(args)} | kwargs
    given = Snapshot(arguments)
    with (
        _no_host_randomness(),
        patches.patched(),
        torch.inference_mode(False),
        torch.set_grad_enabled(call.grad),
        torch.autocast("cpu", call.autocast and call.autocast[1], enabled=bool(call.autocast)),
        torch_private.keeping_composite_ops(),
        tracing,
    ):
        result = model.get_submodule(call.entry)(*args, **kwargs)
    if not passed and not kwargs.get("use_cache"):
        result = without_caches(result)
    for address in given.changes_to(Snapshot(arguments)):
        if not any(is_cache(given.items.get(address[:depth])) for depth in range(len(address))):
            message = (
                f"The model changes {address[0]} as it runs. The split model does not do that in each call."
            )
            tracing.notes["frozen-attribute", message] = None
    after = Snapshot(model, through_code=False)
    return Run(model, tracing, twins, slots, buffers, by_alias, passed, result, before, after)
