"""Runs a throwaway copy of the model on traced tensors."""

import contextlib
import random
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from fxshard.core import torch_private
from fxshard.core.errors import Untraceable
from fxshard.core.graph import BATCH, Stored
from fxshard.frontend import hf_private
from fxshard.frontend.trace import patches
from fxshard.frontend.trace.aliases import Number, Tree
from fxshard.frontend.trace.call import Call, Symbols
from fxshard.frontend.trace.dispatch_mode import TracingMode
from fxshard.frontend.trace.guards import SymbolSource
from fxshard.frontend.trace.host_methods import HostCall, HostMethods
from fxshard.frontend.trace.kernel_packages import unused_kernels
from fxshard.frontend.trace.loops import folded_loops
from fxshard.frontend.trace.opaque.trace_call import call_opaque
from fxshard.frontend.trace.prepare_model import copy_without_tensors, prepare
from fxshard.frontend.trace.proxy_tensor import ProxyTensor, wrap
from fxshard.frontend.trace.python_state import Address, Snapshot, dotted
from fxshard.frontend.trace.pytree import is_cache, is_plain_object, rebuild, without_caches
from fxshard.frontend.trace.recorder import SYMBOLIC, Recorder, Spec

_TOKEN_INPUTS = ("input_ids", "inputs_embeds")


class _InputBuilder:
    """Makes the traced twins of a call's leaves, and notes where each symbol's value is found."""

    def __init__(self, recorder: Recorder, call: Call) -> None:
        self._recorder, self._call = recorder, call
        self._symbols: dict[Hashable, Number] = {}
        self._with_rows = recorder.leaves_with_rows = _leaves_with_rows(call)
        with_rows = (call.leaves[index] for index in self._with_rows if not call.leaves[index].cached)
        has_tokens = any(name in _TOKEN_INPUTS or not x.is_floating_point() for x, name, _ in with_rows)
        recorder.keeps_batch_symbol = call.has_ragged_inputs and has_tokens  # A tower alone has none.
        self.symbol_sources: list[SymbolSource] = []

    def build(self) -> list[Tree]:
        twins: list[Tree] = []
        for index, leaf in enumerate(self._call.leaves):
            if index in self._call.same_as:
                twins.append(twins[self._call.same_as[index]])
            elif not isinstance(leaf.value, torch.Tensor):
                twins.append(self._number(index, None, leaf.value))
            elif index in self._call.cache_shard_dims:
                twins.append(self._cache_entry(index, leaf.value))
            else:
                twins.append(self._placeholder(index, leaf.value, leaf.name))
        return twins

    @property
    def lengths(self) -> frozenset[str]:
        """The symbols of the inputs' sizes after their first."""
        return frozenset(source.symbol for source in self.symbol_sources if source.dim)

    def _number(self, index: int, dim: int | None, example: int | float) -> Tree:
        """Return what the model sees of a leaf's size along `dim`, or with None of the leaf itself."""
        # Sizes share a symbol only where they surely mean the same; guards join the others.
        is_batch = dim == 0 and index in self._with_rows
        key: Hashable
        if is_batch:
            key = BATCH
        elif self._call.leaves[index].cached:
            key = self._call.leaves[index].name if dim is None else dim, example
        else:
            key = index, dim, example
        if key not in self._symbols:
            self._symbols[key] = self._recorder.symbol(example)
        number = self._symbols[key]
        if not isinstance(number, SYMBOLIC):
            return example
        self.symbol_sources.append(SymbolSource(index, dim, torch_private.expression(number).name))
        if is_batch:
            self._recorder.batch_symbol = self.symbol_sources[-1].symbol
        stays_symbolic = self._call.symbols is Symbols.ALL or (
            self._call.symbols is Symbols.BATCH and is_batch
        )
        return number if stays_symbolic else _fixed(number)

    def _spec(self, index: int, example: torch.Tensor) -> Spec:
        shape = [self._number(index, dim, size) for dim, size in enumerate(example.shape)]
        is_image = example.dim() > 3 and "pixel_values" in self._call.leaves[index].name
        if is_image and self._call.has_ragged_inputs:
            # A tower's tables or windows fix an image's sides sooner or later, and symbols for them are slow.
            shape[-3:] = map(_fixed, shape[-3:])
        return self._recorder.spec_of(shape, example.dtype)

    def _cache_entry(self, index: int, example: torch.Tensor) -> ProxyTensor:
        spec = self._spec(index, example)
        if (sharded_dim := self._call.cache_shard_dims[index]) is not None:
            torch_private.require(spec.size[sharded_dim] == example.shape[sharded_dim])
        return _stored_tensor(self._recorder, f"state_{index}", spec, Stored.CACHE)

    def _placeholder(self, index: int, example: torch.Tensor, name: str) -> ProxyTensor:
        recorder, spec = self._recorder, self._spec(index, example)
        if self._call.strided:
            spec = recorder.spec_with_strides(example)
        if self._call.has_ragged_inputs and example.is_floating_point() and name not in _TOKEN_INPUTS:
            recorder.ragged_sizes += spec.size
        target = name if name.isidentifier() else "input"
        requires_grad = self._call.grad and example.requires_grad
        node = recorder.add(target, (), {}, spec, parameter_free=not requires_grad, leaf=index)
        recorder.values[node] = example.detach().cpu()
        return wrap(recorder, node)


def _leaves_with_rows(call: Call) -> set[int]:
    """Return the leaves whose first dim is taken to be the batch's. Guards may join others to them."""
    tensors = {
        i: leaf for i, leaf in enumerate(call.leaves) if torch.is_tensor(leaf.value) and leaf.value.dim()
    }
    if not tensors:
        return set()
    first = next(iter(tensors.values()))
    if not call.has_ragged_inputs:
        return {i for i, leaf in tensors.items() if len(leaf.value) == len(first.value)}
    tokens = next((leaf for leaf in tensors.values() if leaf.name in _TOKEN_INPUTS), first).value
    return {
        i
        for i, (x, _, is_cached) in tensors.items()
        if x is tokens
        or (is_cached and len(x) == len(tokens))
        or (x.shape == tokens.shape[:2] and not x.is_floating_point())
    }


def _stored_tensor(recorder: Recorder, name: str, spec: Spec, stored: Stored) -> ProxyTensor:
    """Return the twin of a weight or a cache entry, which the graph reads anew before each use."""
    twin = ProxyTensor(recorder, spec, None)
    twin.stored = partial(recorder.add, name, (), {}, spec, stored=stored)
    return twin


def _fixed(number: Tree) -> int | float:
    """Return a symbolic number as a real one. The conversion makes a guard of its value."""
    return float(number) if isinstance(number, torch.SymFloat) else int(number)


def _set_varying_attributes(model: nn.Module, numbers: Mapping[Address, object], opaque: set[type]) -> None:
    """Put traced twins in the attributes that change from call to call."""
    state = Snapshot(model, through_code=False)
    unseen = [Snapshot(module, through_code=False) for module in model.modules() if type(module) in opaque]
    # An opaque module runs with the real numbers that it has now.
    fixed = {id(holder) for snapshot in unseen for holder in snapshot.holders.values()}
    for address, number in numbers.items():
        is_fixed = id(state.holders[address[:-1]]) in fixed
        if is_fixed and isinstance(number, torch.Tensor):
            raise Untraceable(f"{dotted(address)} keeps changing, in a module that can't be traced.")
        state.assign(address, _fixed(number) if is_fixed else number)


def _install_proxies(model: nn.Module, recorder: Recorder) -> dict[str, ProxyTensor]:
    """Replace the model's weights and buffers by proxy tensors, and return those of the buffers."""
    twins: dict[int, ProxyTensor] = {}
    for name, weight in model.named_parameters():
        spec = recorder.spec_of(weight.shape, weight.dtype)
        twin = twins[id(weight)] = _stored_tensor(recorder, name, spec, Stored.WEIGHT)
        twin.is_trainable = name in recorder.trainable
        torch_private.mark_as_parameter(twin)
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


def _track_module_calls(
    model: nn.Module, meta_model: nn.Module, tracing: TracingMode, opaque: set[type]
) -> None:
    """Keep the recorder's stack of module paths up to date, and divert opaque modules' calls."""
    stack = tracing.recorder.modules

    def leave(*_: object) -> None:
        stack.pop()

    for path, module in model.named_modules():
        if type(module) in opaque:
            plain = copy_without_tensors(meta_model.get_submodule(path))
            torch_private.divide_hooks(module, plain)
            vars(module)["forward"] = partial(call_opaque, tracing, path, plain, module)
        module.register_forward_pre_hook(lambda *_, path=path: stack.append(path), prepend=True)
        module.register_forward_hook(leave)


@contextlib.contextmanager
def _no_host_randomness() -> Iterator[None]:
    """Refuse a model that draws from Python's or NumPy's global generator."""

    def states() -> object:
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
    twins: list[Tree]  # what the model saw for each of the call's leaves
    symbol_sources: list[SymbolSource]
    model_buffers: dict[str, ProxyTensor]  # as they were before the call, each under its first name
    buffers_by_alias: dict[str, Tree]  # the same under all their names
    passed_caches: list[object]  # the cache objects among the arguments
    result: Tree
    before: Snapshot
    after: Snapshot
    host_calls: list[HostCall]


def run_model(
    meta_model: nn.Module,
    call: Call,
    recorder: Recorder,
    opaque: set[type],
    default_cache: bool,
    left: Mapping[Address, object] | None = None,
) -> Run:
    """Run the call, as the model's first or with the attributes that an earlier call has `left`."""
    model = copy_without_tensors(meta_model)
    inputs = _InputBuilder(recorder, call)
    twins = inputs.build()
    if call.attributes:
        _set_varying_attributes(
            model, {address: twins[leaf] for address, leaf in call.attributes.items()}, opaque
        )
    tracing = TracingMode(recorder, call.grad)
    tracing.notes |= dict.fromkeys(prepare(model, default_cache))
    # Added during the call, these would count as a change that can't be kept, and then none is.
    hf_private.install_capturing_hooks(model)
    if recorder.device_type != "cpu":
        tracing.notes |= dict.fromkeys(unused_kernels(model))
    trainable = frozenset(name for name, weight in model.named_parameters() if weight.requires_grad)
    recorder.grad, recorder.trainable = call.grad, trainable if call.trainable is None else call.trainable
    buffers = _install_proxies(model, recorder)
    by_alias = dict(model.named_buffers(remove_duplicate=False))
    if call.skips_entry_hooks:
        for kind in torch_private.CALL_HOOKS:
            vars(model.get_submodule(call.entry))[kind].clear()
    _track_module_calls(model, meta_model, tracing, opaque)
    host_methods = HostMethods(meta_model, tracing, len(call.leaves))
    host_methods.divert(model, call.host_methods)
    if left:
        state = Snapshot(model, through_code=False)
        for address, value in left.items():
            state.assign(address, value)
    before = Snapshot(model, through_code=False)
    host_methods.start(before, buffers.values())
    caches: dict[int, object] = {}
    args, kwargs = rebuild(call.template, iter(twins), caches)
    passed_caches = [caches[number] for number in sorted(caches)]
    arguments = {f"argument {i + 1}": arg for i, arg in enumerate(args)} | kwargs
    arguments_before = Snapshot(arguments)
    with (
        _no_host_randomness(),
        patches.patched(),
        folded_loops(model, recorder, inputs.lengths) if call.folds_loops else contextlib.nullcontext(),
        torch.inference_mode(False),
        torch.set_grad_enabled(call.grad),
        tracing.running(call.autocast.dtype),
    ):
        result = model.get_submodule(call.entry)(*args, **kwargs)
    if not passed_caches and not kwargs.get("use_cache"):
        result = without_caches(result)
    _note_changed_arguments(tracing, arguments_before, Snapshot(arguments))
    after = Snapshot(model, through_code=False)
    return Run(
        model,
        tracing,
        twins,
        inputs.symbol_sources,
        buffers,
        by_alias,
        passed_caches,
        result,
        before,
        after,
        host_methods.calls,
    )


def _note_changed_arguments(tracing: TracingMode, before: Snapshot, after: Snapshot) -> None:
    """Note each argument that the model has changed in place, unless the change is inside a cache.

    A plain object that it changes is refused, since the caller passes it to read those changes.
    """
    for address in before.changes_to(after):
        if not any(is_cache(before.items.get(address[:depth])) for depth in range(len(address))):
            if is_plain_object(before.items.get(address[:1])):
                raise Untraceable(
                    f"The model changes {dotted(address)}, but a split model gets a copy of that object. "
                    "Return the new value from forward() instead."
                )
            message = (
                f"The model changes {address[0]} as it runs. The split model does not do that in each call."
            )
            tracing.notes["frozen-attribute", message] = None
