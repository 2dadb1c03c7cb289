"""Read a model's config, and refuse those that can't or shouldn't be built."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from fxshard.core.errors import FxshardError, first_line
from fxshard.core.request import Loading
from fxshard.core.textfile import read_json
from fxshard.frontend.hf_private import legacy_generation_config, select_attention
from fxshard.frontend.load.hub import Location, fetch
from fxshard.frontend.load.quantised.settings import CONFIG_KEYS, parse_quantisation

Json = Any  # what `json.loads` gives, whose form only the file tells

DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")}

MAX_LAYERS = 1024
MAX_COUNT = 1_000_000  # of heads, experts or labels
MAX_WIDTH = 100_000_000  # of any one dimension

_LIMITS = (
    (re.compile(r"(^|_)(n_layer|layers|depths?|blocks)$"), MAX_LAYERS),
    (re.compile(r"(^|_)(heads?|experts|labels)$"), MAX_COUNT),
    (re.compile(r"^d_|(vocab|hidden|intermediate|image)_size$|_(dim|embd|embeddings|positions)$"), MAX_WIDTH),
)


def read_config(location: Location, settings: dict[str, Json], trust_remote_code: bool) -> PreTrainedConfig:
    """Return the config that `settings`, the content of config.json, stands for."""
    name, model_type = location.name, settings.get("model_type")
    check_settings(name, settings)
    auto_map = settings.get("auto_map")
    remote_class = auto_map.get("AutoConfig") if isinstance(auto_map, dict) else None
    known = isinstance(model_type, str) and model_type in CONFIG_MAPPING
    if remote_class and not known and not trust_remote_code:
        raise remote_code_error(name)
    if not remote_class and not known:
        cause = (
            f"has the unknown model type {model_type!r}" if model_type else "has no model_type in its config"
        )
        raise FxshardError(f"{name} {cause}. Check config.json, or upgrade transformers if the model is new.")
    try:
        with _clean_copy(settings) as folder:
            if remote_class and trust_remote_code:
                config_class: type[PreTrainedConfig] = remote_class_of(location, remote_class)
                config_class.register_for_auto_class()
                config = config_class.from_pretrained(folder)
            else:
                config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each config class validates in its own way
        raise FxshardError(
            f"The config of {name} is not valid: {first_line(error)} Mend config.json."
        ) from error
    config.name_or_path = location.origin
    return config


def remote_class_of(location: Location, reference: str) -> type:
    """Return the class that an entry of a config's auto_map names, from the model's own Python files."""
    access = location.access
    return get_class_from_dynamic_module(
        reference, location.origin, revision=location.commit, token=access.token, cache_dir=access.cache_dir
    )


def apply_loading(config: PreTrainedConfig, loading: Loading) -> None:
    """Give a config the number of labels and the attention that were asked for."""
    if loading.num_labels:
        config.num_labels = loading.num_labels
    if loading.attn_implementation:
        check_attention(config, loading.attn_implementation)
        select_attention(config, loading.attn_implementation)


def check_attention(config: PreTrainedConfig, wanted: str | dict[str, str]) -> None:
    """Refuse a custom kernel before transformers would download it, and a sub-config that there is not."""
    by_part = wanted if isinstance(wanted, dict) else {"": wanted}
    for part, name in by_part.items():
        if is_custom_attention(name):
            raise FxshardError(f"attn_implementation {name} is a custom kernel. Choose sdpa or eager.")
        if part and part not in config.sub_configs:
            raise FxshardError(f"attn_implementation names {part!r}, which is no sub-config of this model.")


def is_custom_attention(name: str) -> bool:
    """Return whether an attention implementation is a kernel that no trace can hold."""
    return any(word in name for word in ("flash", "flex", "paged", "/"))


def stated_dtype(config: PreTrainedConfig) -> torch.dtype | None:
    """Return the dtype that a config gives the whole model."""
    return DTYPES.get(str(config.dtype).removeprefix("torch."))


def dtype_of_parts(config: PreTrainedConfig) -> torch.dtype | None:
    """Return the first dtype that a sub-config gives, the text model's first.

    from_pretrained loads all parts in the checkpoint's dtype, and without the checkpoint this tells it best.
    """
    declared = [getattr(config, key, None) for key in config.sub_configs]
    parts = [part for part in declared if isinstance(part, PreTrainedConfig)]
    parts.sort(key=lambda part: not hasattr(part, "vocab_size"))
    return next(filter(None, (stated_dtype(part) or dtype_of_parts(part) for part in parts)), None)


def read_generation_config(location: Location, settings: dict[str, Json]) -> GenerationConfig:
    """Read generation_config.json, or without it the same settings from config.json."""
    path = fetch(location, "generation_config.json")
    try:
        if path:
            return GenerationConfig.from_dict(read_json(path))
        with _clean_copy(settings) as folder:
            return legacy_generation_config(folder)
    except (ValueError, TypeError) as error:
        raise FxshardError(
            f"The generation settings of {location.name} are not valid: {first_line(error)} "
            f"Mend {(path or location.config).name}."
        ) from error


def check_settings(name: str, settings: dict[str, Json]) -> None:
    """Refuse settings that are malformed, absurdly large, or quantised in a way that can't be read.

    This comes before the config is built, because some config classes loop over their layers.
    """
    for key, kind, spelled in [("architectures", list | tuple, "a list"), ("auto_map", dict, "an object")]:
        if not isinstance(settings.get(key) or None, kind | None):
            raise FxshardError(f"{key} in the config of {name} must be {spelled}, not {settings[key]!r}.")
    for key, value in settings.items():
        if key in CONFIG_KEYS and value:
            parse_quantisation(name, value)
            continue
        if isinstance(value, dict):
            check_settings(name, value)
            continue
        limit = next((limit for pattern, limit in _LIMITS if pattern.search(str(key))), None)
        for size in value if isinstance(value, list | tuple) else [value]:
            if limit and isinstance(size, int) and size > limit:
                raise FxshardError(
                    f"{name} has {key}={size:,}, and the limit is {limit:,}. Check its config."
                )


def remote_code_error(name: str) -> FxshardError:
    return FxshardError(
        f"{name} needs remote code: Python files that come with the model. If you trust them, "
        "pass --trust-remote-code (trust_remote_code=True)."
    )


@contextmanager
def _clean_copy(settings: dict[str, Json]) -> Iterator[Path]:
    """Yield a folder with the settings as config.json in plain UTF-8, which is all transformers reads."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings), encoding="utf-8")
        yield Path(folder)
