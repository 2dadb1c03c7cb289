"""Methods that make a number for each token in plain Python, and so run on the host before each call.

Such a method, as one that works out positions row by row, reads its arguments with `tolist`. Traced, it would
tie the trace to one arrangement of tokens. So the first trace notes which methods read values, and later ones
take their results as further inputs, after the call's leaves. A method that does not qualify is traced.
"""

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.graph import aten, info, is_differentiable, leaf_of
from fxshard.frontend.host import HostCopies, cpu_as_default
from fxshard.frontend.trace.aliases import Arguments, Function, Tree
from fxshard.frontend.trace.autocast import NO_AUTOCAST
from fxshard.frontend.trace.dispatch_mode import TracingMode
from fxshard.frontend.trace.prepare_model import copy_without_tensors
from fxshard.frontend.trace.proxy_tensor import ProxyTensor, read, wrap
from fxshard.frontend.trace.python_state import Snapshot
from fxshard.frontend.trace.pytree import Leaf, Template, flatten, rebuild
from fxshard.frontend.trace.source_lines import Method


class _SizeOf(NamedTuple):
    """A result's size that is one of an argument's."""

    argument: int
    dim: int


class _Result(NamedTuple):
    """What a trace assumes of a tensor that a method returns."""

    sizes: tuple[int | _SizeOf, ...]
    dtype: torch.dtype

    def shape_for(self, arguments: Sequence[Tensor]) -> list[int]:
        return [n if isinstance(n, int) else arguments[n.argument].shape[n.dim] for n in self.sizes]


@dataclass(frozen=True)
class HostCall:
    """A call of a method whose results a trace takes as inputs."""

    path: str  # of the module
    name: str
    template: Template  # of (args, kwargs)
    leaves: tuple[int, ...]  # the inputs that are its arguments
    result_template: Template | None = None
    results: tuple[_Result, ...] = ()

    def run(self, module: nn.Module, arguments: Sequence[Tensor]) -> tuple[Template, list[Tree]] | None:
        """Return the result's template and leaves, or None if the method fails or does more than compute."""
        copies = [x.clone() for x in arguments]
        args, kwargs = rebuild(self.template, iter(copies), {})
        leaves: list[Leaf] = []
        watch = _OnlyArguments(copies)
        try:
            with cpu_as_default(), NO_AUTOCAST.entered(), torch.no_grad(), watch:
                result = getattr(module, self.name)(*args, **kwargs)
            template = flatten(result, leaves, [])
        except Exception:  # tracing the method reports a real fault
            return None
        results = [leaf.value for leaf in leaves]
        if watch.has_refused or not all(map(torch.equal, copies, arguments)):
            return None
        return (template, results) if _are_own_integers(results, copies, watch) else None

    def results_for(self, module: nn.Module, arguments: Sequence[Tensor]) -> list[Tensor] | None:
        """Return the method's results, or None if they are not of the kind that was traced."""
        template, results = self.run(module, arguments) or (None, [])
        found = [(list(x.shape), x.dtype) for x in results]
        wanted = [(result.shape_for(arguments), result.dtype) for result in self.results]
        return results if template == self.result_template and found == wanted else None


class HostResults:
    """Runs the host calls of the traces that are tried for one call, each at most once."""

    def __init__(self, meta_model: nn.Module, inputs: Sequence[Tree], host: HostCopies) -> None:
        self._meta_model, self._inputs, self._host = meta_model, inputs, host
        self._results: dict[HostCall, list[Tensor] | None] = {}

    def inputs_with(self, calls: Iterable[HostCall]) -> list[Tree] | None:
        """Return the call's inputs and then those calls' results, or None if their trace does not hold."""
        inputs = list(self._inputs)
        for call in calls:
            if call not in self._results:
                arguments = self._host.of(self._inputs[leaf] for leaf in call.leaves)
                self._results[call] = call.results_for(self._meta_model.get_submodule(call.path), arguments)
            if (results := self._results[call]) is None:
                return None
            inputs += results
        return inputs


class HostMethods:
    """Diverts the calls of some methods while a copy of the model is traced."""

    def __init__(self, meta_model: nn.Module, tracing: TracingMode, leaves: int) -> None:
        self.calls: list[HostCall] = []
        self._meta_model, self._tracing, self._leaves = meta_model, tracing, leaves
        self._new_leaves = itertools.count(leaves)
        self._unsuited: set[tuple[str, str]] = set()  # a module's path and a method's name
        self._buffers: list[ProxyTensor] = []
        self._state: Snapshot | None = None

    def divert(self, model: nn.Module, methods: Collection[Method]) -> None:
        for path, module in model.named_modules():
            for cls, name in methods:
                if type(module) is cls and name not in vars(module):
                    vars(module)[name] = self._diverted(path, name, getattr(module, name))

    def start(self, state: Snapshot, buffers: Iterable[ProxyTensor]) -> None:
        """Note how the call finds the model. A host call sees that, so it stands in only until it changes."""
        self._state, self._buffers = state, list(buffers)

    def _diverted(self, path: str, name: str, method: Function) -> Function:
        @functools.wraps(method)
        def diverted(*args: Tree, **kwargs: Tree) -> Tree:
            if (path, name) not in self._unsuited:
                with torch_private.untraced():
                    result = self._as_inputs(path, name, args, kwargs)
                if result is not NotImplemented:
                    return result
                self._unsuited.add((path, name))
            return method(*args, **kwargs)

        return diverted

    def _as_inputs(self, path: str, name: str, args: tuple[Tree, ...], kwargs: Arguments) -> Tree:
        """Return a call's result as new inputs of the trace, or NotImplemented if it must be traced."""
        leaves: list[Leaf] = []
        caches: list[object] = []
        try:
            template = flatten((args, kwargs), leaves, caches)
        except FxshardError:  # an argument that no call can take
            return NotImplemented
        twins = [leaf.value for leaf in leaves]
        tokens = next((index for index, x in enumerate(twins) if _may_be_tokens(x)), None)
        if caches or tokens is None or not all(map(self._is_input, twins)) or not self._is_unchanged():
            return NotImplemented

        call = HostCall(path, name, template, tuple(leaf_of(read(x)) for x in twins))
        arguments = [self._tracing.recorder.example(read(x)) for x in twins]
        spare = copy_without_tensors(self._meta_model.get_submodule(path))
        before = Snapshot(spare, through_code=False)
        result_template, examples = call.run(spare, arguments) or (None, [])
        results = tuple(_Result(_sizes_of(x, arguments[tokens], tokens), x.dtype) for x in examples)
        if not before.is_current() or not any(_SizeOf(tokens, 1) in result.sizes for result in results):
            return NotImplemented

        assert result_template is not None
        self.calls.append(replace(call, result_template=result_template, results=results))
        new_inputs = [
            self._new_input(name, result.shape_for(twins), x) for result, x in zip(results, examples)
        ]
        return rebuild(result_template, iter(new_inputs), {})

    def _is_input(self, x: object) -> bool:
        """Return whether something is one of the call's own tensors, as it was passed."""
        if not isinstance(x, ProxyTensor) or (node := read(x)).op != "placeholder":
            return False
        return info(node).parameter_free and leaf_of(node) < self._leaves

    def _is_unchanged(self) -> bool:
        is_written = any(twin.writes for twin in self._buffers) or self._tracing.written_constants()
        return self._state is not None and self._state.is_current() and not is_written

    def _new_input(self, name: str, shape: list[int], example: Tensor) -> ProxyTensor:
        recorder, leaf = self._tracing.recorder, next(self._new_leaves)
        spec = recorder.spec_of(shape, example.dtype)
        node = recorder.add(name, (), {}, spec, parameter_free=True, leaf=leaf)
        recorder.values[node] = example
        return wrap(recorder, node)


class _OnlyArguments(torch_private.TorchDispatchMode):
    """Stops a method that draws random numbers, or uses a tensor which does not follow from its arguments."""

    def __init__(self, arguments: Iterable[Tensor]) -> None:
        super().__init__()
        self.known = {id(x): x for x in arguments}  # the tensors keep their ids in use
        self.has_refused = False  # the method may catch the error

    def __torch_dispatch__(self, op: Tree, types: Tree, args: Tree = (), kwargs: Tree = None) -> Tree:
        is_literal = op is aten.lift_fresh.default  # as from `torch.tensor`
        is_foreign = not is_literal and any(id(x) not in self.known for x in _tensors_in((args, kwargs)))
        if is_foreign or torch.Tag.nondeterministic_seeded in op.tags:
            self.has_refused = True
            raise RuntimeError(f"{op} can't run before the call")
        result = op(*args, **kwargs or {})
        self.known |= {id(x): x for x in _tensors_in(result)}
        return result


def _tensors_in(tree: Tree) -> list[Tensor]:
    return [x for x in torch_private.tree_leaves(tree) if isinstance(x, Tensor)]


def _may_be_tokens(x: object) -> bool:
    return isinstance(x, Tensor) and x.dim() == 2 and not is_differentiable(x.dtype)


def _are_own_integers(results: list[Tree], arguments: list[Tensor], watch: _OnlyArguments) -> bool:
    """Return whether results are tensors that every device would compute alike, each in memory of its own."""
    return all(
        id(x) in watch.known
        and not is_differentiable(x.dtype)
        and not any(torch_private.share_storage(x, other) for other in (*arguments, *results[:index]))
        for index, x in enumerate(results)
    )


def _sizes_of(result: Tensor, tokens: Tensor, argument: int) -> tuple[int | _SizeOf, ...]:
    """Guess which of a result's sizes are the tokens' rows and length. Every call checks the guess."""
    sizes: list[int | _SizeOf] = list(result.shape)
    rows, length = _SizeOf(argument, 0), _SizeOf(argument, 1)
    starts = [dim for dim in range(result.dim() - 1) if result.shape[dim : dim + 2] == tokens.shape]
    if starts:
        sizes[starts[-1] : starts[-1] + 2] = rows, length
    elif result.shape[:1] == tokens.shape[:1]:
        sizes[0] = rows
    return tuple(sizes)
