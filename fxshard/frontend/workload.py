"""What the search needs of a model: the trace of the workload that is budgeted, and its weights' sizes."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fxshard.core.errors import FxshardError
from fxshard.core.graph import BATCH, Trace, Value, shape
from fxshard.core.request import Request, Workload
from fxshard.core.sizes import symbols
from fxshard.core.torch_private import tree_leaves, tree_map_only
from fxshard.frontend.example_inputs import example_inputs, example_length, length_limit
from fxshard.frontend.load.source import Source
from fxshard.frontend.load.tasks import transformers_model
from fxshard.frontend.trace.cache import cached_trace
from fxshard.frontend.trace.pytree import Leaf, check_dense, flatten
from fxshard.frontend.trace.run_model import Call
from fxshard.frontend.trace.tracer import NoLoss, describe_call

Example = tuple[tuple[Any, ...], dict[str, Any]]
log = logging.getLogger("fxshard")


@dataclass(frozen=True)
class TracedWorkload:
    trace: Trace
    weights: dict[str, Value]  # in the order of the modules
    trainable: frozenset[str]
    buffer_bytes: int
    lengths: frozenset[str]  # the symbols that stand for `seq`
    decoder_input: str  # the placeholder of the tokens that generation feeds back


def as_example(given: Any) -> Example:
    example = _as_arguments(given)
    leaves: list[Leaf] = []
    flatten(example, leaves, [])
    for leaf in leaves:
        if isinstance(leaf.value, Tensor):
            check_dense(leaf.value, leaf.name)
    return example


def _as_arguments(given: Any) -> Example:
    if isinstance(given, Tensor):
        return (given,), {}
    if isinstance(given, Mapping):
        return (), dict(given)
    if isinstance(given, tuple | list):
        return tuple(given), {}
    raise FxshardError(f"example_inputs must be a tuple or a dict of inputs, not a {type(given).__name__}.")


def rows_of(example: Any) -> int | None:
    return next((len(x) for x in tree_leaves(example) if isinstance(x, Tensor) and x.dim()), None)


def _length_of(source: Source, example: Example) -> int | None:
    first = next((x for x in tree_leaves(example) if isinstance(x, Tensor)), None)
    if transformers_model(source.meta_model) is not None:
        names = inspect.signature(source.meta_model.forward).parameters
        return example_length(source, dict(zip(names, example[0])) | example[1])
    is_sequence = first is not None and first.dim() > (2 if first.is_floating_point() else 1)
    return first.shape[1] if is_sequence else None  # type: ignore[union-attr]


def resolve(source: Source, request: Request, given: Any) -> Request:
    """The request with the sizes that the user left open filled in from the model or the example."""
    work, pins, limit = request.workload, request.pins, length_limit(source)
    example = None if given is None else as_example(given)
    batch, seq = work.batch, work.seq
    if "batch" in request.assumed:
        replicas = request.cluster.gpus // (pins.tp * pins.pp) if pins.tp and pins.pp else pins.dp or 1
        batch = max(rows_of(example) or batch, replicas * (pins.microbatches or 1))
    if "seq" in request.assumed:
        room = limit and (max(limit - work.new_tokens, limit // 2) if _context_grows(source, work) else limit)
        seq = (example and _length_of(source, example)) or min(seq, room or seq)
    elif limit and seq > limit and example is None:
        raise FxshardError(f"seq is {seq:,}, but {source.name} takes at most {limit:,}. Lower seq.")
    model = transformers_model(source.meta_model)
    if work.mode == "generate" and not (model is not None and model.can_generate()):
        raise FxshardError(
            f"{source.name} can't generate. Choose a task that can, such as causal-lm or seq2seq."
        )
    return replace(request, workload=replace(work, batch=batch, seq=seq, task=source.task))


def _context_grows(source: Source, work: Workload) -> bool:
    return work.mode == "generate" and source.task == "causal-lm"


def example_for(source: Source, work: Workload, given: Any, rows: int = 2) -> Example:
    """Sizes are symbols in a trace, so two rows stand for any batch."""
    if given is None:
        made = example_inputs(source, batch=rows, seq=max(work.seq, 2), labels=work.mode == "train")
        args, kwargs = (), dict[str, Any](made)
    else:
        args, kwargs = as_example(given)
    if work.mode == "generate":
        model: Any = transformers_model(source.meta_model)
        kwargs = kwargs | {"use_cache": True}
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            kwargs["logits_to_keep"] = 1
        if model.config.is_encoder_decoder:
            kwargs["decoder_input_ids"] = torch.ones(rows_of((args, kwargs)) or 1, 2, dtype=torch.long)
    return args, kwargs


def call_for(example: Example, work: Workload, device_kind: str) -> Call:
    training = work.mode == "train"
    return describe_call(
        *example,
        grad=training,
        loss_only=training and work.loop == "train_step",
        autocast=(device_kind, getattr(torch, work.autocast)) if work.autocast else None,
    )


@contextmanager
def in_mode(model: torch.nn.Module, training: bool) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, was in modes.items():
            module.training = was


def trace_workload(source: Source, request: Request, given: Any) -> tuple[TracedWorkload, Request]:
    """A model that returns no loss is budgeted for an ordinary loop, which the request then says."""
    log.info("Tracing %s", source.name)
    work = request.workload
    with in_mode(source.meta_model, work.mode == "train"):
        example = example_for(source, work, given)
        try:
            trace = _trace(source, request, example, given)
        except NoLoss:
            request = replace(request, workload=replace(work, loop="backward"))
            trace = _trace(source, request, example, given)
    length = _length_of(source, example)
    decoder_input = "decoder_input_ids" if "decoder_input_ids" in example[1] else "input_ids"
    generated = work.mode == "generate" and decoder_input != "input_ids"
    lengths = {name for name, size in trace.sizes.items() if size == length and name != BATCH}
    weights = dict(source.meta_model.named_parameters())
    subject = TracedWorkload(
        trace,
        {name: Value(tuple(weight.shape), weight.dtype) for name, weight in weights.items()},
        frozenset(name for name, weight in weights.items() if weight.requires_grad),
        sum(buffer.nbytes for buffer in source.meta_model.buffers()),
        frozenset(lengths - input_lengths(trace, decoder_input) if generated else lengths),
        decoder_input,
    )
    if given is not None and "seq" not in request.assumed and length != work.seq and not subject.lengths:
        raise FxshardError(
            f"seq is {work.seq}, but the example's length can't be scaled. Give an example that long."
        )
    if length and not subject.lengths and "seq" in request.assumed:  # such as a spectrogram of fixed length
        request = replace(request, workload=replace(request.workload, seq=length))
    return subject, request


def input_lengths(trace: Trace, name: str) -> frozenset[str]:
    inputs = [node for node in trace.graph.find_nodes(op="placeholder") if node.target == name]
    return frozenset(each for node in inputs for size in shape(node)[1:] for each in symbols(size))


def _trace(source: Source, request: Request, example: Example, given: Any) -> Trace:
    work, kind = request.workload, request.cluster.gpu.kind
    rows = rows_of(example)
    if rows == 1 and work.batch > 1:
        example = tree_map_only(Tensor, lambda x: torch.cat([x, x]) if x.shape[:1] == (1,) else x, example)
    trace = cached_trace(source.meta_model, call_for(example, work, kind))
    if BATCH in trace.sizes or rows_of(example) in (work.batch, None):
        return trace
    if given is not None:
        raise FxshardError(
            f"The model's code fixes the batch's size, so give an example with {work.batch} rows."
        )
    return cached_trace(source.meta_model, call_for(example_for(source, work, None, work.batch), work, kind))
