"""Match a checkpoint's tensors to a model's, as from_pretrained does."""

from collections import defaultdict
from functools import partial

import torch
from transformers import PreTrainedModel

from fxshard.core.errors import FxshardError, first_line
from fxshard.frontend.hf_private import WeightConverter, convert, dot_natural_key, key_mapper, only_joins
from fxshard.frontend.load.checkpoint_files import Checkpoint
from fxshard.frontend.load.lazy_tensor import LazyTensor, deferred, materialise
from fxshard.frontend.load.quantised.formats import check_no_other_method, float_tensors, with_packed
from fxshard.frontend.load.quantised.packed import is_packed
from fxshard.frontend.load.quantised.settings import Quantisation, quantised_error
from fxshard.frontend.load.quantised.targets import has_inputs_first


def match_checkpoint(
    name: str, model: PreTrainedModel, checkpoint: Checkpoint, quantisation: Quantisation | None
) -> dict[str, LazyTensor]:
    """Return what `match_weights` does, with quantised tensors as the floats that they stand for."""
    map_key, state = key_mapper(model), model.state_dict()
    transposed = {path for path, module in model.named_modules() if has_inputs_first(module)}

    def is_transposed(key: str) -> bool:
        if not transposed:
            return False
        mapped = map_key(key)
        return mapped.converter is None and mapped.key.rpartition(".")[0] in transposed

    if checkpoint.has_data or quantisation is None:
        stored = with_packed(name, checkpoint.tensors, quantisation, is_transposed)
    else:  # headers lack the shapes of some codes, and the floats tell which weights are tied
        stored = float_tensors(checkpoint.tensors)
    check_no_other_method(name, stored, lambda key: map_key(key).key in state)
    return match_weights(name, model, stored)


def match_weights(name: str, model: PreTrainedModel, stored: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Return the stored tensors under the keys of the model's state dict, dropping the others."""
    map_key, state = key_mapper(model), model.state_dict()
    matched: dict[str, LazyTensor] = {}
    converters: dict[str, WeightConverter] = {}
    inputs: dict[str, list[tuple[str, LazyTensor]]] = defaultdict(list)
    for stored_key in sorted(stored, key=dot_natural_key):  # expert 2 comes before expert 10
        key, converter, pattern = map_key(stored_key)
        if key not in state:
            continue
        if converter is None or pattern is None:
            matched.setdefault(key, stored[stored_key])
        else:
            converters.setdefault(key, converter)
            inputs[key].append((pattern, stored[stored_key]))
    for key, converter in converters.items():
        try:
            matched |= _converted(name, converter, model, key, inputs[key])
        except (RuntimeError, ValueError, KeyError) as error:
            raise FxshardError(
                f"The checkpoint of {name} can't be converted into {key}: {first_line(error)} "
                "Check that config.json belongs to these weights."
            ) from error
    matched = {key: tensor for key, tensor in matched.items() if key in state}
    if not matched:
        raise FxshardError(
            f"The checkpoint of {name} holds none of the weights of {type(model).__name__}. "
            "Check that config.json belongs to these weights."
        )
    for key, tensor in matched.items():
        _check_stored(name, key, tensor, state[key])
    return matched


def _converted(
    name: str,
    converter: WeightConverter,
    model: PreTrainedModel,
    key: str,
    inputs: list[tuple[str, LazyTensor]],
) -> dict[str, LazyTensor]:
    """Return a converter's results without reading its inputs."""
    for _, tensor in inputs:  # joining gives all the first one's dtype
        if tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool:
            _check_stored(name, key, tensor, model.state_dict()[key])
    if only_joins(converter):
        return convert(converter, model, key, inputs)

    # Any other conversion needs its whole inputs, so it runs when one of its results is read.
    def compute(output: str) -> torch.Tensor:
        full_inputs = [(pattern, materialise(tensor)) for pattern, tensor in inputs]
        return convert(converter, model, key, full_inputs)[output]

    blanks = [(pattern, torch.empty(t.shape, dtype=t.dtype, device="meta")) for pattern, t in inputs]
    outputs = convert(converter, model, key, blanks)
    origin = inputs if any(is_packed(tensor) for _, tensor in inputs) else None
    return {made: deferred(t.shape, t.dtype, partial(compute, made), origin) for made, t in outputs.items()}


def _check_stored(name: str, key: str, stored: LazyTensor, wanted: torch.Tensor) -> None:
    """Refuse a stored tensor that is codes without scales, or has another shape than the model's."""
    if wanted.is_floating_point() and stored.dtype.itemsize == 1 and stored.dtype != torch.bool:
        raise quantised_error(name, f"{key} is {str(stored.dtype).removeprefix('torch.')}, with no scales")
    if stored.shape != tuple(wanted.shape):
        raise FxshardError(
            f"In {name}, {key} has the shape {stored.shape}, but the config asks for {tuple(wanted.shape)}. "
            "Check that config.json belongs to these weights, and that task and num_labels are theirs."
        )
