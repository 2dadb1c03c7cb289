"""Modules that can't be traced run as they are, behind one node with declared result shapes."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.sizes import concrete, evaluate
from fxshard.frontend.trace.canonicalize import nodes
from fxshard.frontend.trace.dispatch_mode import TracingMode
from fxshard.frontend.trace.patches import copy_without_tensors
from fxshard.frontend.trace.proxy_tensor import wrap
from fxshard.frontend.trace.python_state import Snapshot, dotted
from fxshard.frontend.trace.pytree import Leaf, Template, flatten, rebuild
from fxshard.frontend.trace.recorder import NeedsValues, symbolic


@dataclass(frozen=True, eq=False)
class OpaqueCall:
    """Called with its results' shapes, then the module's tensor arguments, then its weights and buffers."""

    path: str
    module: nn.Module
    template: Template
    names: tuple[str, ...]
    random: bool
    written: tuple[int, ...] = ()  # the arguments that it changes in place, which follow its results
    __name__ = "opaque_call"

    def run(self, tensors: Any) -> tuple[Template, list[torch.Tensor], list[torch.Tensor]]:
        """The results, and the arguments as the module leaves them."""
        split = len(tensors) - len(self.names)
        given = [x.clone() for x in tensors[:split]]  # the graph is functional
        args, kwargs = rebuild(self.template, iter(given), {})
        found: list[Leaf] = []
        made = functional_call(self.module, dict(zip(self.names, tensors[split:])), args, kwargs)
        return flatten(made, found, []), [leaf.value for leaf in found], given

    def __call__(self, shapes: Any, *tensors: torch.Tensor) -> list[torch.Tensor]:
        _, made, given = self.run(tensors)
        made += [given[i] for i in self.written]
        if [list(x.shape) for x in made] != [list(size) for size in shapes]:
            raise FxshardError(
                f"{self.path} can't be traced, and its results' shapes depend on their values."
            )
        return made


def _trial(call: OpaqueCall, tensors: list[Any], tracing: TracingMode, sizes: dict[str, int]) -> Any:
    """A run on made-up values: the results' template, the results, and the arguments that it wrote to."""
    rng = torch.Generator().manual_seed(0)
    values = []
    for x in tensors:
        size = concrete(symbolic(x.shape), sizes)
        if x.is_floating_point():  # one row stands for all, so that a large weight takes no memory
            values.append((0.1 * torch.randn(size[-1:], generator=rng)).to(x.dtype).expand(size))
        else:
            values.append(torch.ones(size, dtype=x.dtype))
    with torch.random.fork_rng([]), torch_private.with_autograd(), torch.set_grad_enabled(tracing.grad):
        values = [each.requires_grad_(x.requires_grad) for each, x in zip(values, tensors)]
        template, made, given = call.run(values)
    if any(map(torch_private.writes_to, values[len(given) :])):
        raise NeedsValues("it can't be traced, and writes to its weights or buffers")
    if any(map(torch_private.has_gradient_hooks, given)):  # which would miss the caller's other uses of it
        raise NeedsValues("it hooks the gradient of its argument")
    written = {i for i, x in enumerate(given) if torch_private.writes_to(x) or not torch.equal(x, values[i])}
    return template, made, written


def call_opaque(
    tracing: TracingMode, path: str, plain: nn.Module, traced: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """Record a call of `plain`, with the tensors of its twin `traced`. Two trial runs give the shapes."""
    recorder = tracing.recorder
    found: list[Leaf] = []
    caches: list[Any] = []
    template = flatten((args, kwargs), found, caches)
    if caches or not all(isinstance(leaf.value, torch.Tensor) for leaf in found):
        raise NeedsValues("it can't be traced, and takes a cache or a size")
    if plain.training and any(True for _ in plain.buffers()):
        raise NeedsValues("it can't be traced, and may update its buffers")
    own = dict(traced.named_parameters()) | dict(traced.named_buffers())
    call = OpaqueCall(path, plain, template, tuple(own), plain.training)
    with torch_private.untraced():
        tensors = tracing.operands(tracing.lift([*(leaf.value for leaf in found), *own.values()]))
        trials = [
            recorder.sizes,
            {name: size + 1 + i for i, (name, size) in enumerate(recorder.sizes.items())},
        ]
        # Symbols that the trace has found equal must stay so.
        known = {s.name: recorder.shapes.replace(s) for s in recorder.shapes.var_to_range}
        trials[1] = {name: evaluate(known.get(name, size), trials[1]) for name, size in trials[1].items()}
        spare = replace(call, module=copy_without_tensors(plain))  # trial runs must leave no state behind
        state = Snapshot(spare.module, through_code=False)
        runs = [_trial(spare, tensors, tracing, sizes) for sizes in trials]
        for address in state.changes_to(Snapshot(spare.module, through_code=False))[:1]:
            message = (
                f"{path}.{dotted(address)} changes with each call. The module can't be traced, so in the "
                "split model it does not change as in the original."
            )
            tracing.notes["frozen-attribute", message] = None
        (made, first, wrote), (again, second, more) = runs
        dims = [size for x in tensors for size in x.shape if not isinstance(size, int)]
        options = {concrete([symbolic(d)] * 1, trials[0]) + concrete([symbolic(d)], trials[1]): d
                   for d in [*(a * b for a in dims for b in dims), *dims]}  # fmt: skip
        try:
            shapes = [
                [a if a == b else options[a, b] for a, b in zip(x.shape, y.shape)]
                for x, y in zip(first, second)
            ]
        except KeyError:
            made = None
        if made != again:
            raise NeedsValues("it can't be traced, and its results' shapes don't follow from its arguments'")
        call = replace(call, written=tuple(sorted(wrote | more)))
        shapes += [list(tensors[i].shape) for i in call.written]
        several = recorder.add(call, (symbolic(shapes), *nodes(tensors)), {}, None)
        parts = [
            recorder.add(operator.getitem, (several, i), {}, recorder.spec_of(size, x.dtype))
            for i, (size, x) in enumerate(zip(shapes, [*first, *(tensors[i] for i in call.written)]))
        ]
        results = [wrap(recorder, part) for part in parts[: len(first)]]
        for i, part in zip(call.written, parts[len(first) :]):
            tracing.write(tracing.lift(found[i].value), part)
    tracing.notes["opaque", f"{type(plain).__name__} can't be traced, so it runs whole, as it is."] = None
    return rebuild(made, iter(results), {})
