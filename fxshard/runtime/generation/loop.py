"""generate(): transformers' own loop, on a copy of the model whose forward passes run on the ranks."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.frontend.load.tasks import transformers_model
from fxshard.frontend.trace.patches import copy_without_tensors
from fxshard.frontend.trace.python_state import SCALARS
from fxshard.runtime.backends.agreement import SAME_CALLS, agree_on, checksum
from fxshard.runtime.engine import Engine

_DYNAMIC = (None, "dynamic", "dynamic_full")
# These read the weights outside forward(), or bring a loop or a cache of their own.
_REFUSED = ("custom_generate", "dola_layers", "penalty_alpha", "assistant_early_exit", "compile_config")
_REFUSED_CACHES = ("Static", "Quant", "Offload", "Paged")


def _make_driver(engine: Engine) -> nn.Module:
    driver = copy_without_tensors(engine.meta_model)
    model: Any = transformers_model(driver)
    if model is None or not model.can_generate():
        raise FxshardError(
            f"{type(engine.meta_model).__name__} can't generate. Compile it with a task that can."
        )
    if any(config.is_prompt_learning for config in getattr(driver, "peft_config", {}).values()):
        raise FxshardError("generate() on a split model does not support PEFT's prompt-learning methods.")
    paths = {module: path for path, module in driver.named_modules()}

    def on_the_ranks(original: Callable[..., Any], path: str) -> Callable[..., Any]:
        @functools.wraps(original)  # generate() reads the signature
        def forward(*args: Any, **kwargs: Any) -> Any:
            return engine.call(args, kwargs, path, generating=True)

        return forward

    for module in (model, *([model.get_encoder()] if model.config.is_encoder_decoder else [])):
        module.forward = on_the_ranks(module.forward, paths[module])
    cls, dtype = type(model), model.dtype
    facts = {
        "device": property(lambda _: engine.device),
        "dtype": property(lambda _: dtype),
        "__module__": cls.__module__,
    }
    model.__class__ = type(cls.__name__, (cls,), facts)
    return driver


def _check(model: Any, kwargs: dict[str, Any]) -> None:
    config = kwargs.get("generation_config")
    for name in _REFUSED:
        if kwargs.get(name, getattr(config, name, None)):
            raise FxshardError(f"generate() on a split model does not support {name}.")
    kind = kwargs.get("cache_implementation", getattr(config, "cache_implementation", None))
    if kind not in _DYNAMIC:
        raise FxshardError(
            f"A split model keeps a dynamic cache on its ranks, not cache_implementation={kind!r}."
        )
    if kind is None and model.generation_config.cache_implementation not in _DYNAMIC:
        kwargs["cache_implementation"] = "dynamic"  # the checkpoint's default is only a matter of speed
    cache = kwargs.get("past_key_values", kwargs.get("cache"))
    for part in [getattr(cache, "self_attention_cache", cache)] if cache is not None else ():
        for name in (type(each).__name__ for each in (part, *getattr(part, "layers", ()))):
            if any(word in name for word in _REFUSED_CACHES) or getattr(part, "offloading", False):
                raise FxshardError(
                    f"A split model can't use this {type(part).__name__}. Pass a DynamicCache, or none."
                )


@contextmanager
def _in_step(engine: Engine, model: Any, kwargs: dict[str, Any]) -> Iterator[None]:
    """All ranks have the same logits. With the first one's random state and verdicts, they choose alike."""
    world, device = engine.world, engine.device
    module = torch.cuda if device.type == "cuda" else torch
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=bool(world.rank)):
        with engine.guarded():
            module.set_rng_state(world.from_all(module.get_rng_state())[0])
        config = kwargs.get("generation_config") or model.generation_config
        if kwargs.get("stopping_criteria") or kwargs.get("max_time", config.max_time):
            _stop_together(engine, model)
        try:
            yield
        finally:
            vars(model).pop("_get_stopping_criteria", None)


def _stop_together(engine: Engine, model: Any) -> None:
    from transformers import StoppingCriteriaList

    class FirstRankDecides(StoppingCriteriaList):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            done = super().__call__(*args, **kwargs)
            verdict = done.to("cpu", torch.uint8)
            with engine.guarded():
                dist.broadcast(verdict, 0, engine.world.control)
            return verdict.to(done)

    original = model._get_stopping_criteria
    model._get_stopping_criteria = lambda *args, **kwargs: FirstRankDecides(original(*args, **kwargs))


def _agree_on_request(engine: Engine, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Later steps compare only tokens, and ranks with other settings would wait for each other."""
    config = kwargs.get("generation_config") or model.generation_config
    # The first rank alone decides when time is up.
    settings = {key: x for key, x in sorted((config.to_dict() | kwargs).items()) if key != "max_time"}
    values = [
        x for x in torch_private.tree_leaves((args, settings)) if type(x) is Tensor or isinstance(x, SCALARS)
    ]
    plain = [x for x in values if x is not None and not isinstance(x, torch.device)]
    with engine.guarded():
        agree_on(
            engine.world, "generate()'s inputs or settings", f"checksum {checksum(plain):08x}", SAME_CALLS
        )


def generate(engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with engine.exclusive():
        engine.prepare()
        state = engine.programs.state
        state.refresh()
        if engine.driver is None or engine.driver[0] != state.number:
            engine.driver = state.number, _make_driver(engine)
        driver: Any = engine.driver[1]
    model: Any = transformers_model(driver)
    own: Any = transformers_model(engine.meta_model)
    model.generation_config, model.config = own.generation_config, own.config
    _check(model, kwargs)
    args = tuple(x.to(engine.device) if isinstance(x, Tensor) else x for x in args)
    kwargs = {key: x.to(engine.device) if isinstance(x, Tensor) else x for key, x in kwargs.items()}
    if engine.world.rank is None:
        return driver.generate(*args, **kwargs)
    with engine.exclusive():
        _agree_on_request(engine, model, args, kwargs)
        with _in_step(engine, model, kwargs):
            made = driver.generate(*args, **kwargs | {"synced_gpus": False})
        with engine.guarded():
            tokens = made if isinstance(made, Tensor) else made["sequences"]
            agree_on(engine.world, "the tokens", f"checksum {checksum([tokens]):08x}", "")
    return made
