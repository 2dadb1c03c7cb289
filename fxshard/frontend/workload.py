"""What the search needs of a model: the trace of the workload that is budgeted, and its weights' sizes."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fxshard.core.encoding import Encoding
from fxshard.core.errors import FxshardError, Untraceable
from fxshard.core.graph import BATCH, Trace, Value, shape
from fxshard.core.request import NO_CHUNKING, Chunking, Request, Workload
from fxshard.core.sizes import symbols
from fxshard.core.torch_private import tree_leaves, tree_map_only
from fxshard.frontend.dense import check_dense
from fxshard.frontend.example_inputs import continues_text, example_inputs, example_length, length_limit
from fxshard.frontend.host import cpu_as_default
from fxshard.frontend.load.source import Source
from fxshard.frontend.load.tasks import MEDIA_TASKS, transformers_model
from fxshard.frontend.media.budget import budgeted_medium, has_default_media, text_alone, with_media
from fxshard.frontend.media.medium import kind_of
from fxshard.frontend.position_tables import has_no_position_table
from fxshard.frontend.trace.aliases import Arguments, Tree
from fxshard.frontend.trace.autocast import Autocast
from fxshard.frontend.trace.cache import cached_trace
from fxshard.frontend.trace.call import Call
from fxshard.frontend.trace.pytree import Leaf, flatten
from fxshard.frontend.trace.results import NoLoss
from fxshard.frontend.trace.tracer import describe_call

Example = tuple[tuple[Tree, ...], Arguments]  # a call's args and kwargs
log = logging.getLogger("fxshard")
_SHORT_SEQ = 64


@dataclass(frozen=True)
class TracedWorkload:
    """The trace of the call that a plan budgets, with the sizes of the model's tensors."""

    trace: Trace
    weights: dict[str, Value]  # in the order of the modules
    trainable: frozenset[str]
    buffer_bytes: int
    lengths: frozenset[str]  # the symbols that stand for `seq`
    decoder_input: str  # the placeholder of the tokens that generation feeds back
    encodings: dict[str, Encoding] = field(default_factory=dict)  # of the weights that are stored quantised
    least_seq: int = 1  # that holds a row's images or its sound
    # Of a workload of text alone, a call that has an image or a sound too. It shows how to place the tower.
    with_tower: Trace | None = None
    chunking: Chunking = NO_CHUNKING  # which the search chooses


def as_example(user_inputs: object) -> Example:
    """Return the user's `example_inputs` as args and kwargs."""
    example = _as_arguments(user_inputs)
    leaves: list[Leaf] = []
    flatten(example, leaves, [])
    for leaf in leaves:
        if isinstance(leaf.value, Tensor):
            check_dense(leaf.value, leaf.name)
    return example


def _as_arguments(user_inputs: object) -> Example:
    if isinstance(user_inputs, Tensor):
        return (user_inputs,), {}
    if isinstance(user_inputs, Mapping):
        return (), dict(user_inputs)
    if isinstance(user_inputs, tuple | list):
        return tuple(user_inputs), {}
    raise FxshardError(
        f"example_inputs must be a tuple or a dict of inputs, not a {type(user_inputs).__name__}."
    )


def _batch_size_of(example: Example | None) -> int | None:
    """Return the first dim of the first tensor that has one."""
    return next((len(x) for x in tree_leaves(example) if isinstance(x, Tensor) and x.dim()), None)


def _length_of(source: Source, example: Example) -> int | None:
    """Return the `seq` that an example stands for, or None if it is no sequence."""
    args, kwargs = example
    if transformers_model(source.meta_model) is not None:
        names = inspect.signature(source.meta_model.forward).parameters
        return example_length(source, dict(zip(names, args)) | kwargs)
    first = next((x for x in tree_leaves(example) if isinstance(x, Tensor)), None)
    if first is None:
        return None
    # A sequence is [batch, seq, features] of floats, or [batch, seq] of tokens.
    least_dims = 3 if first.is_floating_point() else 2
    return first.shape[1] if first.dim() >= least_dims else None


def resolve(source: Source, request: Request, user_inputs: object) -> Request:
    """Return the request with the sizes that the user left open filled in from the model or example."""
    workload, pins, limit = request.workload, request.pins, length_limit(source)
    example = None if user_inputs is None else as_example(user_inputs)
    batch, seq = workload.batch, workload.seq
    if "batch" in request.assumed:
        replicas = pins.replicas(request.cluster.gpus) or 1
        batch = max(_batch_size_of(example) or batch, replicas * (pins.microbatches or 1))
    if "seq" in request.assumed:
        seq = _assumed_seq(source, workload, example, limit)
    model = transformers_model(source.meta_model)
    if workload.mode == "generate" and not (model is not None and model.can_generate()):
        raise FxshardError(
            f"{source.name} can't generate. Choose a task that can, such as causal-lm or seq2seq."
        )
    request = replace(request, workload=replace(workload, batch=batch, seq=seq, task=source.task))
    return with_media(source, request, example is not None, _prompt_limit(source, workload, limit))


def _assumed_seq(source: Source, workload: Workload, example: Example | None, limit: int | None) -> int:
    """Return the example's length, or else the default as far as the model's limit allows."""
    if example and (length := _length_of(source, example)):
        return length
    return min(workload.seq, _prompt_limit(source, workload, limit) or workload.seq)


def _prompt_limit(source: Source, workload: Workload, limit: int | None) -> int | None:
    """Return the longest default `seq`. A generation's new tokens need positions too."""
    if limit and workload.mode == "generate" and continues_text(source):
        return max(limit - workload.new_tokens, limit // 2)
    return limit


@cpu_as_default()
def example_for(source: Source, workload: Workload, user_inputs: object, rows: int = 2) -> Example:
    """Return the call to trace. Sizes are symbols in a trace, so two rows stand for any batch."""
    if user_inputs is None:
        inputs = example_inputs(
            source,
            batch=rows,
            seq=max(workload.seq, 2),
            labels=workload.mode == "train",
            padded=workload.padded,
            images=workload.media_per_row,
            image_size=workload.media_size,
        )
        args, kwargs = (), Arguments(inputs)
    else:
        args, kwargs = as_example(user_inputs)
    model = transformers_model(source.meta_model)
    if workload.mode == "generate" and model is not None:
        kwargs = kwargs | {"use_cache": True}
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            kwargs["logits_to_keep"] = 1
        if model.config.is_encoder_decoder:
            kwargs["decoder_input_ids"] = torch.ones(_batch_size_of((args, kwargs)) or 1, 2, dtype=torch.long)
    return args, kwargs


def call_for(example: Example, workload: Workload, device_kind: str) -> Call:
    """Return an example as the tracer takes it, with the workload's grad mode and autocast."""
    training = workload.mode == "train"
    return describe_call(
        *example,
        grad=training,
        loss_only=training and workload.loop == "train_step",
        autocast=Autocast(device_kind, getattr(torch, workload.autocast) if workload.autocast else None),
    )


@contextmanager
def in_mode(model: torch.nn.Module, training: bool) -> Iterator[None]:
    """Put a model in training or evaluation mode, and give each module its own mode back afterwards."""
    modes = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


@cpu_as_default()
def trace_workload(source: Source, request: Request, user_inputs: object) -> tuple[TracedWorkload, Request]:
    """Trace the call that a request budgets, and return it with the request as it then stands.

    A model that returns no loss is budgeted for an ordinary loop, and one with inputs of a fixed length for
    that length. One whose tower can't be traced is budgeted for text alone, unless images were asked for.
    """
    log.info("Tracing %s", source.name)
    notes = _notes_on_length(source, request, user_inputs)
    traced, request = _trace_or_drop_media(source, request, user_inputs)
    return replace(traced, trace=replace(traced.trace, notes=(*notes, *traced.trace.notes))), request


def _notes_on_length(source: Source, request: Request, user_inputs: object) -> list[tuple[str, str]]:
    """Say if `seq` is more than the model was trained on, and refuse it if the model can't take it."""
    seq, limit = request.workload.seq, length_limit(source)
    if not limit or seq <= limit:
        return []
    if _takes_any_length(source, request, limit):
        message = (
            f"seq is {seq:,}, and the config says that the model was trained on at most {limit:,} positions. "
            "It has no table of them, so it runs, but may predict badly until it is trained at this length."
        )
        return [("past-trained-length", message)]
    if user_inputs is None:
        raise FxshardError(f"seq is {seq:,}, but {source.name} takes at most {limit:,}. Lower seq.")
    return []


def _takes_any_length(source: Source, request: Request, limit: int) -> bool:
    """Trace a short text, and look in it for a table of positions."""
    short = Workload(seq=min(limit - 1, _SHORT_SEQ), task=request.workload.task, images=0, sounds=0)
    with suppress(FxshardError), in_mode(source.meta_model, False):
        example = example_for(source, short, None)
        trace = cached_trace(source.meta_model, call_for(example, short, request.cluster.gpu.kind))
        return has_no_position_table(trace, _symbols_for(trace, _length_of(source, example)))
    return False


def _symbols_for(trace: Trace, length: int | None) -> frozenset[str]:
    return frozenset(name for name, size in trace.sizes.items() if size == length and name != BATCH)


def _trace_or_drop_media(
    source: Source, request: Request, user_inputs: object
) -> tuple[TracedWorkload, Request]:
    try:
        return _trace_workload(source, request, user_inputs)
    except Untraceable as error:
        if not has_default_media(request):
            raise
        reason = str(error)
    traced, request = _trace_workload(source, text_alone(source, request, None), user_inputs)
    return traced, text_alone(source, request, reason)


def _trace_workload(source: Source, request: Request, user_inputs: object) -> tuple[TracedWorkload, Request]:
    workload = request.workload
    with in_mode(source.meta_model, workload.mode == "train"):
        example = example_for(source, workload, user_inputs)
        try:
            trace = _trace(source, request, example, user_inputs)
        except NoLoss:
            request = replace(request, workload=replace(workload, loop="backward"))
            trace = _trace(source, request, example, user_inputs)
    length = _length_of(source, example)
    _, kwargs = example
    decoder_input = "decoder_input_ids" if "decoder_input_ids" in kwargs else "input_ids"
    lengths = _symbols_for(trace, length)
    if workload.mode == "generate" and decoder_input == "decoder_input_ids":
        lengths -= input_lengths(trace, decoder_input)  # that length counts new tokens, not the prompt
    weights = dict(source.meta_model.named_parameters())
    medium = budgeted_medium(source, workload)
    traced = TracedWorkload(
        trace,
        {name: Value(tuple(weight.shape), weight.dtype) for name, weight in weights.items()},
        frozenset(name for name, weight in weights.items() if weight.requires_grad),
        sum(buffer.nbytes for buffer in source.meta_model.buffers()),
        lengths,
        decoder_input,
        dict(source.encodings),
        medium.least_seq(workload.media_per_row) if medium else 1,
        _trace_with_tower(source, request),
    )
    if (
        user_inputs is not None
        and "seq" not in request.assumed
        and length != workload.seq
        and not traced.lengths
    ):
        raise FxshardError(
            f"seq is {workload.seq}, but the example's length can't be scaled. Give an example that long."
        )
    if length and not traced.lengths and "seq" in request.assumed:  # such as a spectrogram of fixed length
        request = replace(request, workload=replace(request.workload, seq=length))
    return traced, request


def _trace_with_tower(source: Source, request: Request) -> Trace | None:
    """Trace a call with a small image or sound, if the workload has none and its weights are to be placed."""
    workload = request.workload
    if 0 not in (workload.images, workload.sounds) or request.cluster.gpus == 1 or not kind_of(source):
        return None
    is_training = workload.mode == "train"
    small = replace(workload, seq=min(workload.seq, _SHORT_SEQ), images=1, image_size=None)
    with suppress(FxshardError), in_mode(source.meta_model, is_training):  # the plan can do without it
        call = call_for(example_for(source, small, None), small, request.cluster.gpu.kind)
        return cached_trace(source.meta_model, call)
    return None


def input_lengths(trace: Trace, name: str) -> frozenset[str]:
    """Return the symbols in an input's shape, after its batch dim."""
    inputs = [node for node in trace.graph.find_nodes(op="placeholder") if node.target == name]
    return frozenset(symbol for node in inputs for size in shape(node)[1:] for symbol in symbols(size))


def _trace(source: Source, request: Request, example: Example, user_inputs: object) -> Trace:
    """Trace an example with a symbolic batch size, or at the budgeted one if the model's code fixes it."""
    workload, kind = request.workload, request.cluster.gpu.kind
    if _batch_size_of(example) == 1 and workload.batch > 1:
        example = _with_rows(source, example, 2)
    trace = cached_trace(source.meta_model, call_for(example, workload, kind))
    if BATCH in trace.sizes or _batch_size_of(example) in (workload.batch, None):
        return trace
    if user_inputs is None:
        example = example_for(source, workload, None, workload.batch)
    else:
        example = _with_rows(source, example, workload.batch)
    try:
        return cached_trace(source.meta_model, call_for(example, workload, kind))
    except FxshardError as error:
        if user_inputs is None:
            raise
        raise FxshardError(
            f"The model's code fixes the batch's size, so give an example with {workload.batch} rows."
        ) from error


def _with_rows(source: Source, example: Example, rows: int) -> Example:
    """Return an example whose batch has some number of rows, which repeat those that it has."""
    given_rows = _batch_size_of(example) or rows
    if source.task in MEDIA_TASKS and rows % given_rows == 0:  # images and patches are not counted in rows
        return tree_map_only(
            Tensor, lambda x: torch.cat([x] * (rows // given_rows)) if x.dim() else x, example
        )

    def repeated(x: Tensor) -> Tensor:
        return x[torch.arange(rows) % len(x)] if x.shape[:1] == (given_rows,) else x

    return tree_map_only(Tensor, repeated, example)
