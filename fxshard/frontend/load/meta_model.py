"""Make a model's structure without its weights, from a config or from a module."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar, cast

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from fxshard.core.errors import FxshardError, first_line
from fxshard.frontend.dense import check_dense
from fxshard.frontend.hf_private import (
    construct,
    drop_hub_kernels,
    drop_placement_hooks,
    kept_in_float32,
    placement_hooks,
)
from fxshard.frontend.load.hooks import is_traced, user_hooks
from fxshard.frontend.load.quantised.settings import parse_quantisation, quantised_error
from fxshard.frontend.load.tasks import ModelClass
from fxshard.frontend.load.tied_weights import aliases

Module = TypeVar("Module", bound=nn.Module)


def build(
    name: str, cls: ModelClass, config: PreTrainedConfig, dtype: torch.dtype, trust_remote_code: bool
) -> PreTrainedModel:
    """Return the model on the meta device, with the dtypes that from_pretrained would give it."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            if issubclass(cls, PreTrainedModel):
                model = construct(cls, config, dtype)
            else:
                model = cls.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    except Exception as error:  # a constructor meets a bad setting in its own way
        raise FxshardError(
            f"Can't build {name} from its config: {first_line(error)} Check the config."
        ) from error
    if not all(weight.is_meta for weight in model.parameters()):  # torch.Tensor(n) ignores the default device
        model = meta_copy(model)
    stays_float32 = kept_in_float32(model, dtype)
    for key, tensor in model.state_dict(keep_vars=True).items():
        if stays_float32(key) and tensor.is_floating_point():
            tensor.data = tensor.data.float()
    return cast(PreTrainedModel, model.eval())


def copy_with(
    module: Module, replace: Callable[[torch.Tensor], torch.Tensor], dropped: Iterable[object] = ()
) -> Module:
    """Return a deep copy in which `replace` stands in for copying each tensor, and None for the `dropped`.

    It shares the user's hooks.
    """
    memo: dict[int, object] = {id(each): None for each in (*placement_hooks(module), *dropped)}
    memo |= {id(each.hook): each.hook for each in user_hooks(module)}
    for tensor in _all_tensors(module):
        if id(tensor) not in memo:
            value = replace(tensor)
            is_parameter = isinstance(tensor, nn.Parameter)
            memo[id(tensor)] = nn.Parameter(value, tensor.requires_grad) if is_parameter else value
    try:
        result = copy.deepcopy(module, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise FxshardError(
            f"Can't copy {type(module).__name__}: {first_line(error)} "
            "Remove the attribute that copy.deepcopy fails on."
        ) from error
    drop_placement_hooks(result)
    drop_hub_kernels(result)
    return result


def meta_copy(module: Module, dtype: torch.dtype | None = None, dropped: Iterable[object] = ()) -> Module:
    """Return a copy with parameters on the meta device, and every other tensor with data on the CPU."""
    dtypes = _dtypes_if_loaded_as(module, dtype) if dtype else {}

    def replace(tensor: torch.Tensor) -> torch.Tensor:
        wanted = dtypes.get(id(tensor), tensor.dtype)
        if isinstance(tensor, nn.Parameter) or tensor.is_meta:
            return torch.empty(tensor.shape, dtype=wanted, device="meta")
        return tensor.detach().to("cpu", wanted, copy=True)

    result = copy_with(module, replace, dropped)
    for each in user_hooks(module):
        if not is_traced(each.hook, each.kind, module):
            del vars(result.get_submodule(each.path))[each.kind][each.key]
    for submodule in result.modules():
        if dtype and isinstance(submodule, PreTrainedModel):
            submodule.config.dtype = dtype
    return result


def set_buffers(model: nn.Module, values: dict[str, torch.Tensor]) -> None:
    """Replace buffers, under every name that each one has."""
    names = aliases(model)
    for first, value in values.items():
        for name in names[first]:
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, value)


def check_module(module: nn.Module) -> None:
    """Refuse a module that is scripted, not yet initialised, split, or quantised but by bitsandbytes."""
    name = type(module).__name__
    for submodule in module.modules():
        settings = getattr(vars(submodule).get("config"), "quantization_config", None)
        if settings and (method := parse_quantisation(name, settings).method) != "bitsandbytes":
            raise FxshardError(
                f"{name} is quantised ({method}), and its layers call kernels that can't be split. "
                "Pass its name or folder instead."
            )
        if isinstance(submodule, getattr(torch.jit, "ScriptModule", ())):  # torch is removing TorchScript
            raise FxshardError(f"{name} is or holds a TorchScript module. Pass the module that was scripted.")
        if "quantized" in type(submodule).__module__.split("."):
            raise quantised_error(name, type(submodule).__module__)
    for key, tensor in named_tensors(module).items():
        if nn.parameter.is_lazy(tensor):
            raise FxshardError(f"{key} of {name} has no shape yet. Run the module once first.")
        if _is_plain(tensor):
            check_dense(tensor, f"{key} of {name}")
    packed = {id(layer.weight) for layer in module.modules() if is_bitsandbytes_layer(layer)}
    for key, parameter in module.named_parameters():
        if id(parameter) in packed:
            continue
        if hasattr(parameter, "quant_state"):  # its codes may be stored as floats
            raise quantised_error(name, f"{key} has bitsandbytes' codes, but is in none of its linear layers")
        if parameter.dtype.itemsize == 1 and parameter.dtype != torch.bool:
            raise quantised_error(name, f"{key} is {str(parameter.dtype).removeprefix('torch.')}")
        if not _is_plain(parameter):
            raise FxshardError(
                f"{key} of {name} is a {type(parameter.data).__name__}, so it is quantised or split already. "
                "Pass the model with plain weights."
            )


def is_bitsandbytes_layer(module: nn.Module) -> bool:
    """Return whether a module is one of bitsandbytes' linear layers, and computes as those do."""
    forward = getattr(type(module).forward, "__module__", None) or ""
    return isinstance(module, nn.Linear) and forward.startswith("bitsandbytes.")


def _is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is of its device's ordinary class, which for one in Python is a subclass."""
    cls = type(tensor.data)
    return cls is torch.Tensor or cls is type(torch.empty(0, device=tensor.device))


def _all_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    """Yield the parameters, the buffers, and the tensors in plain attributes."""
    yield from module.parameters()
    yield from module.buffers()
    for submodule in module.modules():
        for value in vars(submodule).values():
            items = value if isinstance(value, list | tuple) else [value]
            yield from (item for item in items if isinstance(item, torch.Tensor))


def _dtypes_if_loaded_as(module: nn.Module, dtype: torch.dtype) -> dict[int, torch.dtype]:
    """Return, by the id of each float tensor, the dtype that loading as `dtype` would give it."""
    dtypes = {id(tensor): dtype for tensor in _all_tensors(module) if tensor.is_floating_point()}
    for model in outermost_models(module):
        stays_float32 = kept_in_float32(model, dtype)
        float32 = {key for key in model.state_dict() if stays_float32(key)}
        # Only the constructor knows which tensors follow the default dtype; a subclass's may need more
        # than a config.
        with suppress(FxshardError):
            twin = build(type(model).__name__, type(model), copy.deepcopy(model.config), dtype, False)
            float32 |= {key for key, tensor in named_tensors(twin).items() if tensor.dtype == torch.float32}
        for key, tensor in named_tensors(model).items():
            if key in float32 and tensor.is_floating_point():
                dtypes[id(tensor)] = torch.float32
    return dtypes


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and the buffers by name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def outermost_models(module: nn.Module) -> list[PreTrainedModel]:
    """Return the transformers models in a module that are not inside another one."""
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in outermost_models(child)]
