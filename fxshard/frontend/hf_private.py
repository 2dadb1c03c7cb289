"""Every private name of transformers that fxshard uses, so that a new release breaks one file."""

import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    PreTrainedConfig,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    build_glob_alternation,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils import output_capturing

__all__ = ["WeightConverter", "dot_natural_key", "revert_weight_conversion"]

Loaded = TypeVar("Loaded")  # a tensor, or something that stands for one until it is read
Built = TypeVar("Built")  # a list of logits processors or of stopping criteria

ORIGIN_ATTRIBUTES = ("_name_or_path", "name_or_path")  # where a config and a model note their files' place
_HAD_HUB_KERNELS = "_fxshard_had_hub_kernels"
_QUANTISER_MARKS = (
    "hf_quantizer",
    "is_quantized",
    "quantization_method",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
    "is_4bit_serializable",
    "is_8bit_serializable",
    "_weight_conversions",  # saving would undo the quantiser's own
)


def _pretrained(model: nn.Module) -> PreTrainedModel:
    """Return a module that the caller knows to be a model of transformers."""
    return cast(PreTrainedModel, model)


def construct(model_class: type, config: PreTrainedConfig, dtype: torch.dtype) -> nn.Module:
    """Build a model from its config alone."""
    return cast(type[PreTrainedModel], model_class)._from_config(config, dtype=dtype)


def supports(auto_class: type, config: PreTrainedConfig) -> bool:
    """Return whether an Auto class has a model for this config."""
    return type(config) in getattr(auto_class, "_model_mapping", ())


def kept_in_float32(model: nn.Module, dtype: torch.dtype) -> Callable[[str], bool]:
    """Return a test of whether from_pretrained leaves the tensor of a name in float32."""
    globs = list(_pretrained(model)._get_dtype_plan(dtype))
    if not globs:
        return lambda name: False
    pattern = build_glob_alternation(globs)[0]
    return lambda name: pattern.search(name) is not None


def may_be_missing(model: nn.Module) -> list[str]:
    """Return patterns for the keys that a checkpoint is not expected to hold."""
    return list(_pretrained(model)._keys_to_ignore_on_load_missing or ())


def mark_initialised(target: nn.Module | Tensor, done: bool) -> None:
    """Mark a module or tensor, so that `initialize_weights` passes over it if `done`."""
    vars(target)["_is_hf_initialized"] = done


def legacy_generation_config(folder: Path) -> GenerationConfig:
    """Read the generation settings from config.json, where old checkpoints keep them."""
    return GenerationConfig.from_pretrained(folder, config_file_name="config.json", _from_model_config=True)


class MappedKey(NamedTuple):
    """Where a tensor of a checkpoint goes in the model."""

    key: str  # in the model's state dict
    converter: WeightConverter | None  # None if the tensor is only renamed
    pattern: str | None  # that of the converter's inputs which it matched


def key_mapper(model: nn.Module) -> Callable[[str], MappedKey]:
    """Return a function that maps a checkpoint's key as from_pretrained does."""
    transforms = get_model_conversion_mapping(_pretrained(model))
    renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
    state, prefix = model.state_dict(), _pretrained(model).base_model_prefix

    def map_key(key: str) -> MappedKey:
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = rename_source_key(key, [], [], prefix, state)
        return MappedKey(name, None if pattern is None else by_pattern[pattern], pattern)

    return map_key


def only_joins(converter: WeightConverter) -> bool:
    """Return whether a converter does nothing but stack and concatenate."""
    return all(type(operation) in (Concatenate, MergeModulelist) for operation in converter.operations)


def convert(
    converter: WeightConverter, model: nn.Module, name: str, inputs: list[tuple[str, Loaded]]
) -> dict[str, Loaded]:
    """Run a converter on (pattern, tensor) pairs, for the weights that are made along with `name`."""
    converter = copy.deepcopy(converter)
    for pattern, tensor in inputs:
        # It takes a function in place of a future, though its annotation does not say so.
        converter.add_tensor(name, name, pattern, cast(Future, lambda tensor=tensor: tensor))
    outputs = converter.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in outputs.items()}


def saved_together(model: nn.Module, names: list[str]) -> dict[str, str]:
    """Return a label for each name, shared by the weights that the checkpoint's format fuses."""
    transforms = getattr(model, "_weight_conversions", None)
    if transforms is None:
        transforms = get_model_conversion_mapping(_pretrained(model), add_legacy=False)
    converters = [
        cast(WeightConverter, entry.reverse_transform())
        for entry in transforms
        if isinstance(entry, WeightConverter)
    ]
    return {name: rename_source_key(name, [], converters[::-1])[0] for name in names}


def quantiser_skips(model: nn.Module, patterns: Sequence[str] | None) -> Callable[[str], bool]:
    """Return a test of whether transformers leaves a module unquantised, given a config's list."""
    pretrained, listed = _pretrained(model), None if patterns is None else list(patterns)
    in_float32 = list(pretrained._keep_in_fp32_modules or ())
    skipped = HfQuantizer.get_modules_to_not_convert(pretrained, listed, in_float32)
    return lambda path: not should_convert_module(path, skipped)


def forget_quantiser(model: nn.Module) -> None:
    """Remove the marks by which transformers, PEFT and accelerate know a model that was loaded quantised."""
    if "hf_quantizer" in vars(model):
        for name in _QUANTISER_MARKS:
            vars(model).pop(name, None)


def has_adapter(model: nn.Module) -> bool:
    """Return whether this is a PEFT wrapper, or a model that was given an adapter in place."""
    wrapper = hasattr(type(model), "get_base_model") and hasattr(model, "peft_config")
    return wrapper or getattr(model, "_hf_peft_config_loaded", False)


def placement_hooks(model: nn.Module) -> list[object]:
    """Return the hooks with which accelerate carries out a `device_map`."""
    return [vars(module)["_hf_hook"] for module in model.modules() if "_hf_hook" in vars(module)]


def drop_placement_hooks(model: nn.Module) -> None:
    """Undo a `device_map`, whose hooks would move tensors back to the original's devices."""
    for module in model.modules():
        vars(module).pop("hf_device_map", None)
        if "_hf_hook" in vars(module):
            for name in (
                "_hf_hook",
                "_old_forward",
                "forward",
                *vars(module).get("_accelerate_added_attributes", ()),
            ):
                vars(module).pop(name, None)


def drop_hub_kernels(model: nn.Module) -> None:
    """Undo the downloaded kernels that `from_pretrained` swapped in, and `train()` would again."""
    if any(vars(module).get("_use_kernels") for module in model.modules()):
        for module in model.modules():
            if vars(module).pop("_use_kernels", None):
                vars(module)[_HAD_HUB_KERNELS] = True
            vars(module).pop("_kernels_mode", None)
            # A layer's functions, such as its scan, are modules too, but not its children.
            for layer in (module, *vars(module).get("_kernel_funcs", {}).values()):
                if hasattr(type(layer), "kernel_layer_name"):
                    vars(layer).pop("forward", None)
                    vars(layer).pop("_kernel_repo", None)


def had_hub_kernels(model: nn.Module) -> bool:
    """Return whether `drop_hub_kernels` found any in the model that this one is a copy of."""
    return any(_HAD_HUB_KERNELS in vars(module) for module in model.modules())


def frame_counter(model: nn.Module) -> Callable[[int], int] | None:
    """Return the model's own function from audio samples to the frames that its transformer sees."""
    for module in model.modules():
        for name in ("_get_feat_extract_output_lengths", "_get_subsampling_output_length"):
            if hasattr(module, name):
                count = getattr(module, name)
                return lambda samples: int(count(torch.tensor(samples, device="cpu")))
    return None


def has_own_decoding_loop(model: nn.Module) -> bool:
    """Return whether a model replaces transformers' loop for sampling or for beam search."""
    return any(
        getattr(type(model), name) is not getattr(GenerationMixin, name)
        for name in ("_sample", "_beam_search")
    )


class LeavesStaticCachesToRanks:
    """Comes before `GenerationMixin` in a model's bases, so that its loop only passes a static cache on."""

    _previous_max_cache_length: int  # which the loop notes, and no trace depends on

    def _valid_auto_compile_criteria(self, *args: object, **kwargs: object) -> bool:
        """On a GPU the loop would put torch.compile around the whole call."""
        return False

    def _get_static_cache_init_shape(self) -> None:
        """Before a prefill in chunks the loop would allocate the whole cache on one device."""


class Follower(Protocol):
    """Replaces parts of generate()'s loop. Each method is given what transformers has made itself."""

    def logits_processors(
        self, own: LogitsProcessorList, config: GenerationConfig
    ) -> LogitsProcessorList: ...

    def stopping_criteria(
        self, own: StoppingCriteriaList, config: GenerationConfig
    ) -> StoppingCriteriaList: ...

    def beam_continuations(self, own: Sequence[Tensor]) -> Sequence[Tensor]: ...


class _GenerationLoop(Protocol):
    """The methods that `generate` calls. A model has them from a mixin, which its base class lacks."""

    _get_logits_processor: Callable[..., LogitsProcessorList]
    _get_stopping_criteria: Callable[..., StoppingCriteriaList]
    _get_top_k_continuations: Callable[..., Sequence[Tensor]]


@contextmanager
def following(model: PreTrainedModel, follower: Follower) -> Iterator[None]:
    """While this is active, `model.generate` passes the parts of its loop through the follower."""

    def with_config(
        build: Callable[..., Built], replace: Callable[[Built, GenerationConfig], Built]
    ) -> Callable[..., Built]:
        return lambda *args, **kwargs: replace(
            build(*args, **kwargs), kwargs.get("generation_config") or args[0]
        )

    loop = cast(_GenerationLoop, model)
    choose = loop._get_top_k_continuations
    methods = {
        "_get_logits_processor": with_config(loop._get_logits_processor, follower.logits_processors),
        "_get_stopping_criteria": with_config(loop._get_stopping_criteria, follower.stopping_criteria),
        "_get_top_k_continuations": lambda *args, **kwargs: follower.beam_continuations(
            choose(*args, **kwargs)
        ),
    }
    attributes = vars(model)
    overridden = {name: attributes[name] for name in methods if name in attributes}
    attributes.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del attributes[name]
        attributes.update(overridden)


def attention_implementation(config: object) -> str:
    """Return the name of the attention function that a config selects, or "" if it is no such config."""
    return str(getattr(config, "_attn_implementation", ""))


def select_attention(config: PreTrainedConfig, name: str | dict[str, str]) -> None:
    """Select the attention function of a config and its sub-configs, before a model is built from it."""
    config._attn_implementation = name


def grouped_attention_test() -> tuple[ModuleType, str]:
    """Return the module and the name of the function that decides whether SDPA gets grouped key heads."""
    from transformers.integrations import sdpa_attention

    return sdpa_attention, "use_gqa_in_sdpa"


class _Experts(Protocol):
    """transformers' common interface for the experts of a mixture, which is no base class."""

    has_gate: bool
    act_fn: Callable[[Tensor], Tensor]
    _apply_gate: Callable[[Tensor], Tensor]
    _apply_post_expert_norm: Callable[[Tensor, Tensor], Tensor]


def is_experts_module(module: nn.Module) -> bool:
    """Return whether a module has transformers' common interface for the experts of a mixture."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def expert_activation(experts: nn.Module, x: Tensor) -> Tensor:
    """Apply what comes between the experts' two products: their gate, or a plain activation."""
    layer = cast(_Experts, experts)
    return layer._apply_gate(x) if layer.has_gate else layer.act_fn(x)


def post_expert_norm(experts: nn.Module, x: Tensor, expert_indices: Tensor) -> Tensor:
    """Normalise each row of `x` as the expert that computed it does."""
    return cast(_Experts, experts)._apply_post_expert_norm(x, expert_indices)


def install_capturing_hooks(model: nn.Module) -> None:
    """Add the hooks that transformers adds when a model is first asked for its hidden states.

    That hooks the models inside it too, so one that has them already would get them twice.
    """
    if not isinstance(model, PreTrainedModel) or not model._can_record_outputs:
        for child in model.children():
            install_capturing_hooks(child)
    elif not any(getattr(module, "_output_capturing_hooks_installed", False) for module in model.modules()):
        output_capturing.maybe_install_capturing_hooks(model)


def is_capturing_outputs() -> bool:
    """Return whether a model's `forward` is collecting hidden states or attentions through its hooks."""
    return bool(output_capturing._active_collector.get())


def has_replaced_forward(model: nn.Module) -> bool:
    """Return whether anything but accelerate's autocast stands in for the `forward` of a model's class."""
    forward = getattr(model, "_original_forward", None) if "forward" in vars(model) else None
    return getattr(forward or model.forward, "__func__", None) is not type(model).forward
