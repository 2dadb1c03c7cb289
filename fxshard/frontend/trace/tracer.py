"""Traces one call of a model without its weights. This is the place to start reading this folder.

`run_model` calls a copy of the model on proxy tensors (proxy_tensor.py), under a dispatch mode
(dispatch_mode.py) that rewrites each op (canonicalize/) and adds it to a graph (recorder.py). What the call
returns (results.py) and changes (effects.py) become the graph's results. finalize.py then makes the trace,
and the guards that say which calls it stands for (guards.py).

Autocast's casts become nodes (autocast.py). A module that can't be traced becomes one node (opaque/), and
where that does not help, failures.py words the error. A method that turns tokens into numbers in plain Python
may run on the host in place of being traced (host_methods.py).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch import nn

from fxshard.core import ops
from fxshard.core.errors import FxshardError, Untraceable
from fxshard.core.graph import ResultRole, Trace
from fxshard.frontend.host import cpu_as_default
from fxshard.frontend.trace import effects
from fxshard.frontend.trace.aliases import Arguments, Tree
from fxshard.frontend.trace.autocast import NO_AUTOCAST, Autocast
from fxshard.frontend.trace.call import Call, Symbols
from fxshard.frontend.trace.effects import Stateful, Write
from fxshard.frontend.trace.failures import explained
from fxshard.frontend.trace.finalize import finish
from fxshard.frontend.trace.guards import Guards
from fxshard.frontend.trace.host_methods import HostCall
from fxshard.frontend.trace.python_state import Address, dotted
from fxshard.frontend.trace.pytree import Leaf, Template, flatten
from fxshard.frontend.trace.recorder import NeedsValues, Recorder
from fxshard.frontend.trace.rescaling import Rescaling
from fxshard.frontend.trace.results import LeafSource, SourceKind, graph_results, loss_of, overwritten_entries
from fxshard.frontend.trace.run_model import Run, run_model
from fxshard.frontend.trace.source_lines import Method

# With more than this fraction of the weights in one untraceable module, there is little left to split.
MAX_OPAQUE_FRACTION = 0.5


@dataclass(frozen=True)
class TracedCall:
    """A trace for the passes, with what running it takes."""

    trace: Trace
    guards: Guards
    template: Template  # of (result, the caches passed in)
    sources: tuple[LeafSource, ...]  # one for each of that template's leaves
    writes: tuple[Write, ...]
    assignments: dict[Address, object]  # the attributes that the call sets, to constants or expressions
    unkept: tuple[Address, ...]  # the attributes in which the model would have stored tensors
    rescalings: tuple[Rescaling, ...]
    host_calls: tuple[HostCall, ...]  # whose results are the trace's inputs after the call's leaves
    value_readers: frozenset[Method]  # the methods that tie this trace to its inputs' values
    overwritten: dict[int, int]  # by result: the leaf of a cache entry to which the model writes it in place

    @cached_property
    def returned_leaves(self) -> list[int]:
        """The leaves of the call that the model returns as they are."""
        return [leaf for kind, leaf in self.sources if kind is SourceKind.INPUT]


def describe_call(
    args: tuple[Tree, ...],
    kwargs: Arguments,
    *,
    grad: bool = False,
    loss_only: bool = False,
    autocast: Autocast = NO_AUTOCAST,
) -> Call:
    """Return the call with these arguments. The keywords are fields of `Call`."""
    leaves: list[Leaf] = []
    return Call(
        flatten((args, kwargs), leaves, []), leaves, grad=grad, autocast=autocast, loss_only=loss_only
    )


@cpu_as_default()
def trace(meta_model: nn.Module, call: Call) -> TracedCall:
    """Trace a call. If its rows take features of other inputs, such as images, those get their own sizes."""
    call = replace(call, has_ragged_inputs=_has_placeholder_tokens(meta_model))
    traced = _with_most_symbols(meta_model, call)
    if call.has_ragged_inputs or not traced.trace.graph.find_nodes(
        op="call_function", target=ops.place_features
    ):
        return traced
    return _with_most_symbols(meta_model, replace(call, has_ragged_inputs=True))


def _has_placeholder_tokens(module: nn.Module) -> bool:
    """Return whether a transformers model has tokens that stand for features. Knowing that spares a trace."""
    config = getattr(module, "config", None)
    return any(getattr(config, f"{kind}_token_id", None) is not None for kind in ("image", "video", "audio"))


def _with_most_symbols(meta_model: nn.Module, call: Call) -> TracedCall:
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
    """Trace a call. A module that fails becomes an opaque call, and the trace starts again."""
    opaque: set[type] = set()
    first_failure: Untraceable | None = None
    # A model may compute differently without its default cache, so that is made, and dropped at the end.
    default_cache = True
    while True:
        recorder = Recorder(call.autocast.device_type)
        try:
            return _attempt(meta_model, call, recorder, opaque, default_cache)
        except (Exception, NeedsValues) as error:
            used_cache = default_cache and getattr(getattr(meta_model, "config", None), "use_cache", False)
            if isinstance(error, FxshardError) and not (used_cache and isinstance(error, Stateful)):
                raise
            if used_cache:
                default_cache = False
                continue
            if recorder.has_folded_loops:
                return _around_opaque_modules(meta_model, replace(call, folds_loops=False))
            first_failure = first_failure or explained(error, meta_model, call, recorder)
            culprit = _module_to_make_opaque(meta_model, call, recorder.modules, opaque)
            if culprit is None:
                raise first_failure from first_failure.__cause__
            opaque.add(type(culprit))


def _module_to_make_opaque(
    meta_model: nn.Module, call: Call, module_stack: list[str], opaque: set[type]
) -> nn.Module | None:
    """Return the innermost failing module that is not opaque yet, or None if making it so would not help."""
    callers = [meta_model.get_submodule(path) for path in module_stack if path not in ("", call.entry)]
    culprit = next((module for module in reversed(callers) if type(module) not in opaque), None)
    # A layer of torch's own fails on bad input only, and would do so as an opaque call too.
    if culprit is None or type(culprit).__module__.startswith("torch.nn.modules.linear"):
        return None
    is_too_large = _parameter_count(culprit) > MAX_OPAQUE_FRACTION * _parameter_count(meta_model)
    return None if is_too_large else culprit


def _parameter_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _attempt(
    meta_model: nn.Module, call: Call, recorder: Recorder, opaque: set[type], default_cache: bool
) -> TracedCall:
    """Run the model once with these opaque modules, and turn the recording into a trace."""
    run_with = partial(run_model, meta_model, call, opaque=opaque, default_cache=default_cache)
    run = run_with(recorder)
    changed = effects.changed_attributes(run)
    are_kept, frozen = _judge_changes(run, changed, run_with)
    if run.tracing.rescalings and changed and not are_kept:  # among them may be the flag that it is done
        raise Untraceable(f"The model rescales weights and changes {dotted(changed[0])}, which is not kept.")
    notes = list(run.tracing.notes)
    if frozen:
        message = f"{dotted(frozen)} changes with each call. In the split model every call is the first."
        notes.insert(0, ("frozen-attribute", message))

    returned: list[Leaf] = []
    result = loss_of(run.result) if call.loss_only else run.result
    template = flatten((result, run.passed_caches), returned, list(run.passed_caches))
    results, sources = graph_results(run, call, returned)

    written = effects.written_tensors(run, call)
    updates = effects.attribute_updates(run, changed, are_kept)
    writes = []
    for target, key, node in (*written, *updates.written):
        writes.append(Write(target, key, len(results)))
        results.append((node, ResultRole.EFFECT))

    numbers = [*(key for kind, key in sources if kind is SourceKind.SIZE), *updates.assignments.values()]
    run.tracing.expert_loops.check_merged([*(node for node, _ in results), *run.tracing.checks], numbers)
    graph_trace, guards, renamed = finish(recorder, results, run.tracing.checks, run.symbol_sources, numbers)
    return TracedCall(
        replace(graph_trace, grad=call.grad, notes=tuple(notes)),
        guards,
        template,
        tuple(LeafSource(kind, renamed(key) if kind is SourceKind.SIZE else key) for kind, key in sources),
        tuple(writes),
        {address: renamed(value) for address, value in updates.assignments.items()},
        tuple(dict.fromkeys(updates.unkept)),
        tuple(run.tracing.rescalings),
        tuple(run.host_calls),
        frozenset(recorder.value_readers),
        overwritten_entries(run, call, returned, sources),
    )


def _judge_changes(
    run: Run, changed: list[Address], run_with: Callable[..., Run]
) -> tuple[bool, Address | None]:
    """Return whether the split model can repeat a call's changes to attributes, and one to warn of if not."""
    are_kept = effects.are_plain_assignments(run, changed)
    frozen = None
    if not are_kept or any(effects.is_activation(run.after.items[address]) for address in changed):
        # The second call's nodes and guards must stay out of the trace.
        spare = Recorder(run.tracing.recorder.device_type)
        frozen = effects.frozen_attribute(run_with(spare), lambda left: run_with(spare, left=left))
    if are_kept and not frozen:
        return True, None
    return False, frozen or effects.dropped_setting(run, changed)
