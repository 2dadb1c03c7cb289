"""What a config says about how its checkpoint is quantised."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from transformers import PreTrainedConfig

from fxshard.core.encoding import Encoding
from fxshard.core.errors import FxshardError

CONFIG_KEYS = ("quantization_config", "compression_config")
BITSANDBYTES_BLOCK = 64  # unless the checkpoint's tensors say otherwise
MXFP4 = Encoding("mxfp4", (32,), "e8m0")
_DEFAULT_FP8_TILE = (128, 128)
_MXFP8_TILE = (1, 32)


@dataclass(frozen=True)
class Quantisation:
    """A config's `quantization_config`."""

    method: str  # bitsandbytes, fp8 or mxfp4
    # Of the linear weights and of the experts' weights; None if they are floats. A tile here is [output
    # channels, input channels], in which 0 stands for all.
    linear: Encoding | None
    experts: Encoding | None
    skipped: tuple[str, ...] | None  # patterns of the modules that stay floats; None for transformers' choice


def take_quantisation(name: str, config: PreTrainedConfig) -> Quantisation | None:
    """Remove the quantisation from a config and return it. The model that is then built has float weights."""
    found = [vars(part).pop(key, None) for part in _with_parts(config) for key in CONFIG_KEYS]
    settings = next(filter(None, found), None)
    return None if settings is None else parse_quantisation(name, settings, _predates_fused_experts(config))


def parse_quantisation(name: str, settings: object, experts_are_linear: bool = False) -> Quantisation:
    """Return what a `quantization_config` stands for, or refuse its method by name."""
    to_dict = getattr(settings, "to_dict", None)
    given = to_dict() if to_dict else settings
    if not isinstance(given, Mapping):
        raise quantised_error(name, "quantization_config")
    has_bits = given.get("load_in_4bit") or given.get("load_in_8bit")
    method = given.get("quant_method") or ("bitsandbytes" if has_bits else "quantization_config")
    method = str(getattr(method, "value", method))
    if method == "bitsandbytes":
        linear = _bitsandbytes_encoding(name, given)
        skipped = _names(name, given, "llm_int8_skip_modules")
        return Quantisation(method, linear, linear if experts_are_linear else None, skipped)
    skipped = _names(name, given, "modules_to_not_convert") or _names(name, given, "ignored_layers")
    if method == "mxfp4":
        return Quantisation(method, None, MXFP4, skipped)
    if method in ("fp8", "mxfp8"):
        linear = _fp8_encoding(name, given, is_microscaled=method == "mxfp8")
        return Quantisation("fp8", linear, MXFP4 if given.get("expert_dtype") == "fp4" else linear, skipped)
    raise quantised_error(name, method)


def quantised_error(name: str, method: str) -> FxshardError:
    return FxshardError(
        f"{name} is quantised ({method}) in a way that can't be read. Use the unquantised model, with "
        "quantize=nf4 or int8 if need be, or a checkpoint in bitsandbytes, block-wise FP8 or MXFP4."
    )


def _bitsandbytes_encoding(name: str, given: Mapping[str, object]) -> Encoding:
    if given.get("load_in_8bit"):
        return Encoding("int8", (1, 0))
    kind = given.get("bnb_4bit_quant_type", "fp4")
    if not given.get("load_in_4bit") or kind not in ("nf4", "fp4"):
        raise _invalid(name, "it must set load_in_8bit, or load_in_4bit with the type nf4 or fp4")
    scales = "nested" if given.get("bnb_4bit_use_double_quant") else "float32"
    return Encoding(str(kind), (BITSANDBYTES_BLOCK,), scales)


def _fp8_encoding(name: str, given: Mapping[str, object], is_microscaled: bool) -> Encoding:
    tile = given.get("weight_block_size", _MXFP8_TILE if is_microscaled else _DEFAULT_FP8_TILE)
    if tile is None:
        return Encoding("fp8", (0, 0))
    if (
        not isinstance(tile, list | tuple)
        or len(tile) != 2
        or not all(type(x) is int and x > 0 for x in tile)
    ):
        raise _invalid(name, f"weight_block_size must be two positive integers, not {tile!r}")
    has_exponents = is_microscaled or given.get("scale_fmt") == "ue8m0"
    return Encoding("fp8", tuple(tile), "e8m0" if has_exponents else "float32")


def _names(name: str, given: Mapping[str, object], key: str) -> tuple[str, ...] | None:
    names = given.get(key)
    if names is None:
        return None
    if not isinstance(names, list | tuple) or not all(isinstance(x, str) for x in names):
        raise _invalid(name, f"{key} must be a list of names, not {names!r}")
    return tuple(names)


def _invalid(name: str, fault: str) -> FxshardError:
    return FxshardError(f"The quantization_config of {name} is not valid: {fault}. Mend config.json.")


def _predates_fused_experts(config: PreTrainedConfig) -> bool:
    """Return whether transformers 4 saved the model. Its experts were linear layers to bitsandbytes."""
    return str(getattr(config, "transformers_version", "")).startswith("4.")


def _with_parts(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for part in list(vars(config).values()):
        if isinstance(part, PreTrainedConfig):
            yield from _with_parts(part)
