"""Give an opened model PEFT's adapters, new or saved, without reading its weights whole.

PEFT itself builds them, on a copy of the meta model whose weights are read only when an op needs them. So
DoRA's magnitudes are computed one weight at a time, and a copy in `modules_to_save` is read by shards.
"""

import copy
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxshard.core.errors import FxshardError, first_line
from fxshard.core.ranges import Ranges
from fxshard.core.request import ALL_LINEAR, Loading
from fxshard.core.textfile import read_json
from fxshard.frontend.host import cpu_as_default
from fxshard.frontend.load.hooks import user_hooks
from fxshard.frontend.load.hub import Location, fetch
from fxshard.frontend.load.meta_model import copy_with, meta_copy, set_buffers
from fxshard.frontend.load.source import Source
from fxshard.frontend.load.tasks import PRETRAINED_TASKS, TASKS, head_names
from fxshard.frontend.load.unread_weight import (
    SET_DATA,
    UnreadWeight,
    WeightChanged,
    reader_of,
    unread_weight,
)

if TYPE_CHECKING:
    from peft import PeftConfig

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# These initialisations take the adapter out of each base weight, or need data. Planning runs on no values and
# would not notice, so they are refused by name. With values, any other that changes a weight is caught too.
_CHANGING_BASE = ("pissa", "olora", "loftq", "corda", "astra", "lora_ga")
_BY_HAND = "Add the adapters with peft yourself, and pass the module."


def with_new_adapters(source: Source, loading: Loading, revision: str | None, seed: int) -> Source:
    """Return the model with the adapters that `loading` asks for, drawn from `seed` alone.

    `revision` is that of the base model on the hub, which a saved adapter notes.
    """
    _require_peft("The option lora")
    from peft import get_peft_model

    with _refusing(f"Can't add adapters to {source.name}", "Check lora and lora_targets."):
        config = _config_from(_new_settings(source, loading) | {"revision": revision})
        return _wrapped(source, lambda model: get_peft_model(model, config), seed)


def with_saved_adapter(source: Source, adapter: Location, seed: int) -> Source:
    """Return the model with a saved adapter, which can be trained further if PEFT allows that."""
    _require_peft(f"The adapter in {adapter.name}")
    from peft import PeftModel, get_peft_model

    fix = "Check that it belongs to this base model, and give the task and num_labels that it was made with."
    with _refusing(f"Can't open the adapter in {adapter.name}", fix):
        config = _config_from(read_json(adapter.config))
        config.inference_mode = config.is_prompt_learning  # PEFT saves a prompt without its encoder
        if source.read is None:
            config.base_model_name_or_path = None  # PEFT warns if the base model is named otherwise now
            wrapped = _wrapped(source, lambda model: get_peft_model(model, config), seed)
        elif not any(fetch(adapter, filename) for filename in _WEIGHT_FILES):
            raise FxshardError(f"Found no weights for the adapter in {adapter.name} ({_WEIGHT_FILES[0]}).")
        else:
            load = partial(
                PeftModel.from_pretrained,
                model_id=str(adapter.config.parent),
                is_trainable=not config.inference_mode,
                torch_device="cpu",
                strict_adapter_check="error",
            )
            wrapped = _wrapped(source, load, seed)
    return replace(wrapped, name=adapter.name)


def _require_peft(subject: str) -> None:
    if importlib.util.find_spec("peft") is None:
        raise FxshardError(f"{subject} needs the package peft. Install it: pip install 'fxshard[peft]'.")


@contextmanager
def _refusing(failure: str, fix: str) -> Iterator[None]:
    try:
        yield
    except FxshardError:
        raise
    except WeightChanged:
        raise FxshardError(f"{failure}: its initialisation changes the base weights. {_BY_HAND}") from None
    except Exception as error:  # each of PEFT's methods meets a bad setting in its own way
        raise FxshardError(f"{failure}: {first_line(error)} {fix}") from error


def _new_settings(source: Source, loading: Loading) -> dict[str, object]:
    """Return the fields of the PEFT config that `lora` and `lora_targets` stand for."""
    targets = loading.lora_targets
    named = ALL_LINEAR if targets == (ALL_LINEAR,) else list(targets)
    if isinstance(loading.lora, dict):
        return loading.lora | ({"target_modules": named} if named else {})
    task = source.task or "base"
    return {
        "peft_type": "LORA",
        "r": loading.lora,
        "target_modules": named or ALL_LINEAR,
        "task_type": TASKS[task].peft_type,
        "modules_to_save": None if task in PRETRAINED_TASKS else head_names(source.meta_model),
    }


def _config_from(settings: Mapping[str, object]) -> "PeftConfig":
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig

    method, initialisation = settings.get("peft_type"), settings.get("init_lora_weights")
    if method not in PEFT_TYPE_TO_CONFIG_MAPPING:
        raise FxshardError(f"peft has no method {method!r}. Check peft_type in the adapter's config.")
    if str(initialisation).lower().startswith(_CHANGING_BASE):
        raise FxshardError(f"init_lora_weights={initialisation!r} changes the base weights. {_BY_HAND}")
    if settings.get("megatron_config"):  # PEFT would import whichever module the config names
        raise FxshardError(
            "An adapter with a megatron_config is for Megatron's layers, which can't be split."
        )
    return PeftConfig.from_peft_type(**copy.deepcopy(settings))


def _wrapped(source: Source, wrap: Callable[[nn.Module], nn.Module], seed: int) -> Source:
    """Return the source that `wrap` makes of another. Without a reader, no tensor gets values."""
    base = _with_unread_weights(source)
    base_modules = set(base.modules())
    encoded = {name: (x, _contents_of(x)) for name, x in base.named_parameters() if name in source.encodings}
    for hook in source.hooks:  # stand-ins show where each hook ends up, and in which copies of its module
        vars(base.get_submodule(hook.path))[hook.kind].setdefault(hook.key, _HookStandIn())
    with torch.random.fork_rng(devices=[]), nullcontext() if source.read else _WithoutInitialisers():
        torch.default_generator.manual_seed(seed)
        model = wrap(base)
    for module in set(model.modules()) - base_modules:
        module.training = base.training
    registries = {hook.key: hook.registry for hook in source.hooks}
    hooks = tuple(hook._replace(registry=registries[hook.key]) for hook in user_hooks(model))
    meta_model = meta_copy(model)
    blanks = {name: x for name, x in meta_model.named_buffers() if x.is_meta}
    set_buffers(meta_model, {name: torch.zeros_like(x, device="cpu") for name, x in blanks.items()})
    readers = {name: reader_of(weight, weight.dtype) for name, weight in model.named_parameters()}

    @cpu_as_default()
    def read(name: str, dim: int | None, ranges: Ranges) -> Tensor:
        return readers[name](dim, ranges)

    # A weight stays quantised under its new name, unless PEFT has overwritten it or trains it.
    kept = {id(x): name for name, (x, contents) in encoded.items() if _contents_of(x) is contents}
    frozen = {name: id(x) for name, x in model.named_parameters() if not x.requires_grad}
    old_names = {name: kept[key] for name, key in frozen.items() if key in kept}

    def read_encoded(name: str, dim: int | None, ranges: Ranges) -> Tensor:
        assert source.read_encoded is not None
        return source.read_encoded(old_names[name], dim, ranges)

    return replace(
        source,
        meta_model=meta_model,
        read=read if source.read else None,
        hooks=hooks,
        encodings={name: source.encodings[old_name] for name, old_name in old_names.items()},
        read_encoded=read_encoded if source.read_encoded else None,
    )


def _contents_of(weight: Tensor) -> object:
    """Return something that is replaced when an unread weight is overwritten."""
    return weight.contents.read if isinstance(weight, UnreadWeight) else None


class _WithoutInitialisers(TorchFunctionMode):
    """Skips torch.nn.init, and the assignment of values that were computed from meta weights.

    PEFT fills each adapter on the CPU, even if it then goes to the meta device.
    """

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == nn.init.__name__:
            return args[0] if args else kwargs["tensor"]
        return None if func == SET_DATA and getattr(args[1], "is_meta", False) else func(*args, **kwargs)


def _with_unread_weights(source: Source) -> nn.Module:
    """Return a copy of the meta model whose weights have values, or without a reader the meta model."""
    read = source.read
    if read is None:
        return source.meta_model
    names = {id(weight): name for name, weight in source.meta_model.named_parameters()}
    return copy_with(
        source.meta_model, lambda x: unread_weight(x, partial(read, names[id(x)])) if id(x) in names else x
    )


class _HookStandIn:
    """Takes the place of a hook that runs as Python. Being an object, it is not traced either."""

    def __call__(self, *args: object, **kwargs: object) -> None:
        return None
