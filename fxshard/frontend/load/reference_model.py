"""The unsplit model, to compare a split one with."""

import copy
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import AutoQuantizationConfig

from fxshard.core import ops
from fxshard.core.errors import FxshardError, first_line
from fxshard.core.request import Loading
from fxshard.core.textfile import read_json
from fxshard.frontend.hf_private import has_adapter
from fxshard.frontend.host import cpu_as_default
from fxshard.frontend.load import lazy_tensor
from fxshard.frontend.load.hub import ADAPTER_CONFIG, Access, Location, locate_with_adapter
from fxshard.frontend.load.meta_model import copy_with, is_bitsandbytes_layer, named_tensors, outermost_models
from fxshard.frontend.load.quantised.layers import make_plain, packed_weights, quantiser_state
from fxshard.frontend.load.quantised.quantise import encode
from fxshard.frontend.load.quantised.settings import parse_quantisation
from fxshard.frontend.load.quantised.targets import requested_encodings
from fxshard.frontend.load.source import Source
from fxshard.frontend.load.tasks import transformers_model

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")  # where PEFT moves a module to
_FROM_PRETRAINED = ("variant", "attn_implementation", "num_labels")  # the options that apply to a folder

# A float setting with one of these in its name is a rate of noise in training.
_RANDOMNESS = ("drop", "jitter", "mask_time_prob", "mask_feature_prob")


@cpu_as_default()
def reference_model(
    model: str | os.PathLike[str] | nn.Module,
    source: Source,
    split_weights: Callable[[], dict[str, torch.Tensor]],
    loading: Loading,
    access: Access,
) -> nn.Module:
    """Return the unsplit model on the CPU, in the split one's dtypes and without dropout.

    transformers and PEFT load it by themselves, so that a fault in our loading shows too. Only what each side
    would draw for itself, such as a new head or new adapters, comes from `split_weights`.
    """
    drawn: list[torch.Tensor] = []
    if isinstance(model, nn.Module):
        reference = _copy_to_cpu(model, source.meta_model)
        if loading.attn_implementation:
            for inner in outermost_models(reference):
                inner.set_attn_implementation(loading.attn_implementation)
    else:
        with access.hiding_token():
            base, adapter = locate_with_adapter(model, loading.revision, loading.subfolder, access)
        reference, drawn = _from_pretrained(base, source, loading)
        if adapter is not None:
            from peft import PeftModel

            is_trainable = any(weight.requires_grad for weight in source.meta_model.parameters())
            folder = adapter.config.parent
            reference = PeftModel.from_pretrained(
                reference, folder, is_trainable=is_trainable, torch_device="cpu"
            )
    if has_adapter(source.meta_model) and not has_adapter(reference):
        from peft import get_peft_model

        base_weights = set(reference.parameters())
        (config,) = cast("dict[str, PeftConfig]", source.meta_model.peft_config).values()
        reference = get_peft_model(cast(PreTrainedModel, reference), copy.deepcopy(config))
        drawn += set(reference.parameters()) - base_weights
    if drawn:
        values, ids = split_weights(), set(map(id, drawn))
        state = reference.state_dict(keep_vars=True)
        reference.load_state_dict(
            {key: values[key] for key, x in state.items() if id(x) in ids}, strict=False
        )
    _round_and_freeze(reference, source, loading.quantize)
    return without_randomness(reference)


def _round_and_freeze(reference: nn.Module, source: Source, quantize: str | None) -> None:
    """Give the weights that the split model has encoded the same values, and freeze them.

    Each is rounded whole, so that a fault in slicing shows.
    """
    requested = requested_encodings(source.meta_model, source.task, quantize) if quantize else {}
    for name, encoding in source.encodings.items():
        weight = reference.get_parameter(name).requires_grad_(False)
        if encoding == requested.get(name):
            encoded = encode(weight.data, encoding, None, ())
            weight.data = ops.decode(encoded, encoding, tuple(weight.shape), None, (), weight.dtype)


def _from_pretrained(
    base: Location, source: Source, loading: Loading
) -> tuple[nn.Module, list[torch.Tensor]]:
    """Return the model without adapters, and those of its tensors that its checkpoint lacks."""
    planned = transformers_model(source.meta_model)
    assert planned is not None
    settings: dict[str, Any] = {name: x for name, x in loading.chosen.items() if name in _FROM_PRETRAINED}
    decoding = _decoding_settings(base)
    # The files are all on this machine by now. from_pretrained would load an adapter beside them in place.
    with tempfile.TemporaryDirectory() as links:
        folder = base.config.parent
        if (folder / ADAPTER_CONFIG).exists():
            for file in folder.iterdir():
                if file.name != ADAPTER_CONFIG:
                    Path(links, file.name).symlink_to(file.resolve())
            folder = Path(links)
        try:
            loaded = type(planned).from_pretrained(
                folder, dtype=planned.config.dtype, output_loading_info=True, **settings, **decoding
            )
        except (RuntimeError, ImportError) as error:
            if not decoding:
                raise
            raise FxshardError(
                f"transformers can't decode {base.name} on the CPU, so there is no unsplit model to compare "
                f"with. It does not for FP8 weights that their blocks don't divide. {first_line(error)}"
            ) from error
    reference, report = cast(tuple[PreTrainedModel, dict[str, set[str]]], loaded)
    if any(map(is_bitsandbytes_layer, reference.modules())):
        reference.dequantize().requires_grad_(True)
    reference.name_or_path = planned.name_or_path
    state = reference.state_dict(keep_vars=True)
    return reference, [state[key] for key in report["missing_keys"]]


def _decoding_settings(base: Location) -> dict[str, Any]:
    """Return the arguments with which from_pretrained opens a quantised checkpoint on the CPU."""
    config = read_json(base.config)
    stored = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not stored:
        return {}
    if parse_quantisation(base.name, stored).method == "bitsandbytes":  # it can't decode while it loads
        return {"device_map": "cpu"}
    return {"quantization_config": AutoQuantizationConfig.from_dict(stored | {"dequantize": True})}


def _copy_to_cpu(module: nn.Module, meta_model: nn.Module) -> nn.Module:
    """Return a copy of a module with the dtypes of its meta model, and plain layers for bitsandbytes'."""
    is_wrapped_anew = has_adapter(meta_model) and not has_adapter(module)
    planned = _base_tensors(meta_model) if is_wrapped_anew else named_tensors(meta_model)
    dtypes = {id(x): planned[name].dtype for name, x in named_tensors(module).items() if name in planned}
    copied = copy_with(
        module, lambda x: x.detach().to("cpu", dtypes.get(id(x), x.dtype), copy=True), quantiser_state(module)
    )
    packed = packed_weights(type(module).__name__, module)
    make_plain(copied, packed, dtype=None)
    for name, weight in packed.items():
        values = lazy_tensor.read(weight, None, (), planned[name].dtype)
        copied.get_submodule(name.rpartition(".")[0]).weight = nn.Parameter(values, requires_grad=False)
    return copied


def _base_tensors(meta_model: nn.Module) -> dict[str, torch.Tensor]:
    """Return a PEFT model's tensors under the names that they have without the adapters."""
    tensors = named_tensors(cast("PeftModel", meta_model).get_base_model())
    return {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}


def without_randomness(model: nn.Module) -> nn.Module:
    """Set every rate of dropout, jitter and masking in a model to zero, and return the model."""
    for module in model.modules():
        if "Dropout" in type(module).__name__ and hasattr(module, "p"):
            vars(module)["p"] = 0.0
        for settings in (vars(module), getattr(vars(module).get("config"), "__dict__", {})):
            for name, value in settings.items():
                if isinstance(value, float) and any(word in name for word in _RANDOMNESS):
                    settings[name] = 0.0
    return model
