"""generate(): transformers' own loop, on a model whose forward passes run on the ranks."""

import functools

from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from fxshard.core.errors import FxshardError
from fxshard.frontend.hf_private import has_own_decoding_loop
from fxshard.frontend.load.tasks import transformers_model
from fxshard.runtime.backends.distributed import DistributedBackend
from fxshard.runtime.engine import Engine
from fxshard.runtime.generation.in_step import Output, Settings, generate_in_step

_DYNAMIC = (None, "dynamic", "dynamic_full")
_STATIC = ("static", "sliding_window", "hybrid", "hybrid_chunked")  # the last three are its older names
# These read the weights outside forward(), or bring a loop or a cache of their own.
_REFUSED = ("custom_generate", "dola_layers", "penalty_alpha", "assistant_early_exit", "compile_config")
_REFUSED_CACHES = ("Quant", "Offload", "Paged")


def _check(model: PreTrainedModel, kwargs: dict[str, object]) -> None:
    """Refuse settings that a split model can't serve, and replace a default cache that it can't."""
    config = kwargs.get("generation_config")
    for name in _REFUSED:
        if kwargs.get(name, getattr(config, name, None)):
            raise FxshardError(f"generate() on a split model does not support {name}.")
    kind = kwargs.get("cache_implementation", getattr(config, "cache_implementation", None))
    if kind not in (*_DYNAMIC, *_STATIC):
        raise FxshardError(
            f"A split model keeps a dynamic or a static cache, not cache_implementation={kind!r}."
        )
    cache = kwargs.get("past_key_values", kwargs.get("cache"))
    if kind is None and model.generation_config.cache_implementation not in _DYNAMIC:
        # The checkpoint's default is only a matter of speed.
        kwargs["cache_implementation"] = "dynamic" if cache is None else None
    cache = getattr(cache, "self_attention_cache", cache)
    class_names = " ".join(type(part).__name__ for part in (cache, *getattr(cache, "layers", ())))
    if any(word in class_names for word in _REFUSED_CACHES) or getattr(cache, "offloading", False):
        raise FxshardError(
            f"A split model can't use this {type(cache).__name__}. Pass a DynamicCache or a StaticCache."
        )


def _beams(model: PreTrainedModel, args: tuple[object, ...], kwargs: Settings) -> int:
    """Return the beams of each prompt, if the loop is transformers' own, which keeps prompts apart."""
    if has_own_decoding_loop(model):
        return 1
    configs = [x for x in (*args, kwargs.get("generation_config")) if isinstance(x, GenerationConfig)]
    choices = [kwargs.get("num_beams"), *(config.num_beams for config in (*configs, model.generation_config))]
    return next((beams for beams in choices if isinstance(beams, int) and beams > 0), 1)


def generate(
    engine: Engine, proxy: nn.Module, cls: type, args: tuple[object, ...], kwargs: Settings
) -> Output:
    """Return what the method `generate` of a proxy's original class does on the proxy."""
    model = transformers_model(proxy)
    if not hasattr(cls, "generate") or (model is not None and not model.can_generate()):
        raise FxshardError(f"{cls.__name__} can't generate. Compile it with a task that can.")
    run = functools.partial(getattr(cls, "generate"), proxy)  # noqa: B009  # mypy does not narrow by hasattr
    args, kwargs = engine.on_result_device(args, kwargs)
    if model is not proxy:  # a wrapper, whose method calls that of the model inside
        return run(*args, **kwargs)
    _check(model, kwargs)
    with engine.exclusive():
        engine.refresh()
    with engine.generating(_beams(model, args, kwargs)):
        if not isinstance(engine.backend, DistributedBackend):
            return run(*args, **kwargs)
        with engine.exclusive():
            return generate_in_step(engine.backend, model, run, args, kwargs)
