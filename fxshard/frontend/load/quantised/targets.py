"""Which of a model's weights are quantised: by the option `quantize`, or going by a config alone."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fxshard.core.encoding import Encoding, Shape
from fxshard.core.errors import FxshardError, first_line
from fxshard.frontend.hf_private import is_experts_module, key_mapper, quantiser_skips
from fxshard.frontend.load.meta_model import outermost_models
from fxshard.frontend.load.quantised.settings import BITSANDBYTES_BLOCK, Quantisation
from fxshard.frontend.load.tasks import PRETRAINED_TASKS, head_names, transformers_model
from fxshard.frontend.load.tied_weights import aliases

_OPTIONS = {"nf4": Encoding("nf4", (BITSANDBYTES_BLOCK,)), "int8": Encoding("int8", (1, 0))}


@dataclass(frozen=True)
class _Matrix:
    """A linear layer's weight, or a stack of experts' weights."""

    path: str  # of its module
    module: nn.Module
    shape: Shape

    @property
    def is_experts(self) -> bool:
        return len(self.shape) > 2


def requested_encodings(meta_model: nn.Module, task: str | None, kind: str) -> dict[str, Encoding]:
    """Return what `quantize` makes of the linear and expert weights, but for the heads and adapters."""
    spared = {id(weight) for module in _spared(meta_model, task) for weight in module.parameters()}
    return {
        name: _fitted(_OPTIONS[kind], matrix)
        for name, matrix in _matrices(meta_model).items()
        if id(meta_model.get_parameter(name)) not in spared
    }


def expected_encodings(name: str, model: PreTrainedModel, quantisation: Quantisation) -> dict[str, Encoding]:
    """Return the encodings of a checkpoint that is not at hand, as transformers would have chosen them."""
    patterns, map_key = quantisation.skipped, key_mapper(model)
    if patterns is not None:  # they may have the checkpoint's names for the modules
        patterns += tuple(map_key(f"{x}.weight").key.removesuffix(".weight") for x in patterns)
    is_skipped, head = quantiser_skips(model, patterns), model.get_output_embeddings()
    encodings = {}
    try:
        for key, matrix in _matrices(model).items():
            if matrix.is_experts:
                encoding = quantisation.experts
            elif isinstance(matrix.module, Conv1D):
                encoding = quantisation.linear if quantisation.method == "bitsandbytes" else None
            else:
                encoding = quantisation.linear if type(matrix.module) is nn.Linear else None
            if encoding and matrix.module is not head and not is_skipped(matrix.path):
                encodings[key] = _fitted(encoding, matrix)
    except re.error as error:
        raise FxshardError(
            f"The quantization_config of {name} names a module wrongly: {first_line(error)} Mend config.json."
        ) from error
    return encodings


def has_inputs_first(module: nn.Module) -> bool:
    """Return whether a module keeps its matrices as [input channels, output channels]."""
    return isinstance(module, Conv1D) or (is_experts_module(module) and bool(module.is_transposed))


def _fitted(encoding: Encoding, matrix: _Matrix) -> Encoding:
    """Return an encoding for a weight of this shape and orientation."""
    inputs_first = has_inputs_first(matrix.module)
    if not encoding.has_strips:
        tile = encoding.block[::-1] if inputs_first else encoding.block
        sizes = (min(size or whole, whole) for size, whole in zip(tile, matrix.shape[-2:]))
        return replace(encoding, block=(1,) * (len(matrix.shape) - 2) + tuple(sizes))
    if encoding.kind == "mxfp4" or not matrix.is_experts:  # a Conv1D is quantised as a linear layer
        return replace(encoding, transposed=inputs_first)
    return replace(encoding, scales="float32")


def _matrices(model: nn.Module) -> dict[str, _Matrix]:
    """Return the float weights that, under each of their names, belong to a linear layer or to experts."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        is_linear = isinstance(module, nn.Linear | Conv1D)
        for name, weight in module.named_parameters(path, recurse=False, remove_duplicate=False):
            is_weight = is_linear and name.rpartition(".")[2] == "weight" and weight.dim() == 2
            is_stack = is_experts_module(module) and weight.dim() == 3
            if (is_weight or is_stack) and weight.is_floating_point() and weight.numel():
                found[name] = _Matrix(path, module, tuple(weight.shape))
    return {first: found[first] for first, names in aliases(model).items() if all(x in found for x in names)}


def _spared(meta_model: nn.Module, task: str | None) -> Iterator[nn.Module]:
    """Yield the output heads, and the modules that PEFT has added or copied in order to train them."""
    heads = [x for model in outermost_models(meta_model) if (x := model.get_output_embeddings()) is not None]
    yield from heads
    if (model := transformers_model(meta_model)) is not None and task not in PRETRAINED_TASKS:
        yield from map(model.get_submodule, head_names(model) or ())
    if not heads:  # as in transformers, the last module that has weights is then taken for the head
        owners = [x for x in meta_model.modules() if any(True for _ in x.parameters(recurse=False))]
        yield from owners[-1:]
    for module in meta_model.modules():
        added = (*getattr(type(module), "adapter_layer_names", ()), "prompt_encoder")
        yield from (child for name, child in module.named_children() if name in added)
