"""Open a module that holds bitsandbytes' layers, as if their weights came from a checkpoint."""

import copy
from typing import cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fxshard.core.errors import FxshardError
from fxshard.frontend.hf_private import forget_quantiser
from fxshard.frontend.load.lazy_tensor import LazyTensor, from_tensor
from fxshard.frontend.load.meta_model import is_bitsandbytes_layer
from fxshard.frontend.load.quantised.formats import with_packed
from fxshard.frontend.load.quantised.packed import is_packed
from fxshard.frontend.load.quantised.settings import CONFIG_KEYS, Quantisation

_BITSANDBYTES = Quantisation("bitsandbytes", None, None, None)
_PEFTS_WRAPPERS = "peft.tuners.lora.bnb"


def packed_weights(name: str, module: nn.Module) -> dict[str, LazyTensor]:
    """Return the weights of a module's bitsandbytes layers, without copying or decoding them."""
    weights = {}
    for path, layer in module.named_modules():
        if not is_bitsandbytes_layer(layer):
            continue
        prefix = f"{path}." if path else ""
        # Saving undoes in place how a layer has arranged its codes for the CPU's kernel.
        is_rearranged = getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False)
        state = (copy.deepcopy(layer) if is_rearranged else layer).state_dict(prefix=prefix)
        tensors = {key: from_tensor(x) for key, x in state.items() if isinstance(x, Tensor)}
        key, transposed = f"{prefix}weight", [f"{prefix}weight"] if _was_conv1d(layer) else []
        weights[key] = with_packed(name, tensors, _BITSANDBYTES, transposed.__contains__)[key]
        if not is_packed(weights[key]):
            raise FxshardError(
                f"{key} of {name} belongs to a layer of bitsandbytes, but is not quantised yet. Move the "
                "module to a device first, or pass it with plain layers and the option quantize."
            )
    return weights


def quantiser_state(module: nn.Module) -> list[object]:
    """Return what bitsandbytes and transformers keep beside the weights, which a meta copy does without."""
    kept = [vars(x).get("hf_quantizer") for x in module.modules()]
    for layer in filter(is_bitsandbytes_layer, module.modules()):
        kept += [vars(layer).get("quant_state"), vars(layer).get("state")]
    return [x for x in kept if x is not None]


def make_plain(meta_model: nn.Module, weights: dict[str, LazyTensor], dtype: torch.dtype | None) -> None:
    """Turn the bitsandbytes layers of a meta copy into the layers that they replaced, with frozen weights."""
    if not weights:
        return
    # Such a layer returns the dtype of its input, which is that of the weights around it.
    others = (
        x.dtype for key, x in meta_model.named_parameters() if key not in weights and x.is_floating_point()
    )
    dtype = dtype or next(others, torch.get_default_dtype())
    for key, tensor in weights.items():
        _make_plain_layer(meta_model.get_submodule(key.rpartition(".")[0]), tensor.shape, dtype)
    for module in meta_model.modules():
        forget_quantiser(module)
        for key in CONFIG_KEYS:
            getattr(vars(module).get("config"), "__dict__", {}).pop(key, None)
        if type(module).__module__ == _PEFTS_WRAPPERS:  # these merge into the codes
            from peft.tuners.lora import Linear

            is_conv1d = isinstance(module.base_layer, Conv1D)
            vars(module).update(fan_in_fan_out=is_conv1d, is_target_conv_1d_layer=is_conv1d)
            module.__class__ = Linear


def _make_plain_layer(layer: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """Change a layer's class in place, so that its parents and its hooks stay its own."""
    if _was_conv1d(layer):
        vars(layer).update(nx=shape[0], nf=shape[1])
    layer.__class__ = Conv1D if _was_conv1d(layer) else nn.Linear
    layer.weight = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
    if (bias := cast(Tensor | None, layer.bias)) is not None:
        bias.data = bias.data.to(dtype)


def _was_conv1d(layer: nn.Module) -> bool:
    return issubclass(vars(layer).get("source_cls", nn.Linear), Conv1D)
