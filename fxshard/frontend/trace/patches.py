"""What must be arranged for a transformers model to trace well. Nothing here names a model."""

import contextlib
import copy
import inspect
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

from fxshard.core import ops, torch_private
from fxshard.core.errors import Untraceable
from fxshard.frontend.trace import symbolic_numbers
from fxshard.frontend.trace.canonicalize import record
from fxshard.frontend.trace.dispatch_mode import active_tracing
from fxshard.frontend.trace.proxy_tensor import ProxyTensor
from fxshard.frontend.trace.python_state import Snapshot
from fxshard.frontend.trace.recorder import NeedsValues

# Of the input and of its gradient. A backward pass that clips or rounds shows only at some scales.
_SCALES = ((3.0, 1.0), (1e-3, 1e20), (1e3, 1e-20))
_PATCHING = threading.RLock()


def prepare(model: nn.Module, default_cache: bool) -> list[tuple[str, str]]:
    """Change a throwaway copy of the model. Returns findings on what it no longer does."""
    notes = {}
    for module in model.modules():
        config = vars(module).get("config")
        if not default_cache and hasattr(config, "use_cache"):
            config.use_cache = False  # type: ignore[union-attr]
        attention = str(getattr(config, "_attn_implementation", ""))
        if any(word in attention for word in ("flash", "flex", "paged", "/")):
            raise Untraceable(
                f"{attention} is a custom kernel. Load the model with attn_implementation='sdpa' or 'eager'."
            )
        if getattr(module, "gradient_checkpointing", False):
            module.gradient_checkpointing = False  # type: ignore[assignment]  # the plan decides
        masking = getattr(config, "mask_time_prob", 0) or getattr(config, "mask_feature_prob", 0)
        if masking and getattr(config, "apply_spec_augment", True) and module.training:
            config.apply_spec_augment = False  # type: ignore[union-attr]
            notes["randomness-off"] = "SpecAugment masking draws from NumPy, outside the graph, so it is off."
        if hasattr(module, "_apply_gate") and hasattr(module, "is_transposed"):
            module.forward = partial(_experts, module)  # type: ignore[method-assign]
    return list(notes.items())


def _expert_linear(module: Any, name: str, x: ProxyTensor, experts: ProxyTensor) -> torch.Tensor:
    weight = getattr(module, name)
    weight = weight if module.is_transposed else weight.transpose(1, 2)
    if torch.is_autocast_enabled("cpu"):
        weight = weight.to(torch.get_autocast_dtype("cpu"))
    operands = x.to(weight.dtype), experts, weight
    with torch_private.untraced():
        result = record(x.recorder, ops.expert_linear, *operands, infer=_expert_result)
    if module.has_bias:
        result = result + getattr(module, f"{name}_bias")[experts].to(result.dtype)
    return result


def _expert_result(x: torch.Tensor, experts: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x.new_empty(*experts.shape, weight.shape[2])


def _experts(
    module: Any, hidden_states: ProxyTensor, top_k_index: ProxyTensor, top_k_weights: ProxyTensor
) -> torch.Tensor:
    """transformers' experts interface, with tokens left in order so that routing is never frozen."""
    x: Any = hidden_states.unsqueeze(1)
    x = _expert_linear(module, "gate_up_proj" if module.has_gate else "up_proj", x, top_k_index)
    x = (module._apply_gate if module.has_gate else module.act_fn)(x.flatten(0, 1))
    x = _expert_linear(module, "down_proj", x.unflatten(0, top_k_index.shape), top_k_index)
    if getattr(module, "has_post_expert_norm", False):
        x = module._apply_post_expert_norm(x.flatten(0, 1), top_k_index.flatten()).view(x.shape)
    return (x * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


class _Context:
    """Takes what a custom autograd function keeps for its backward pass."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args: None


def _forward(function: Any, args: tuple[Any, ...]) -> Any:
    separate = function.setup_context is not torch.autograd.Function.setup_context
    return function.forward(*args) if separate else function.forward(_Context(), *args)


def _backward_is_the_derivative(function: Any, args: tuple[Any, ...], apply: Any) -> bool:
    """Whether a function of one tensor can be replaced by its forward pass, tried on random values."""
    if sum(isinstance(arg, torch.Tensor) for arg in args) != 1 or not isinstance(args[0], torch.Tensor):
        return False
    with torch_private.untraced(), torch_private.with_autograd():
        rng = torch.Generator().manual_seed(0)
        for x_scale, seed_scale in _SCALES:
            x = x_scale * torch.randn([7] * args[0].dim(), generator=rng, dtype=torch.float64)
            outputs = apply(function, x.requires_grad_(), *args[1:]), _forward(function, (x, *args[1:]))
            if not isinstance(outputs[1], torch.Tensor) or not outputs[1].requires_grad:
                return False
            seed = seed_scale * torch.randn(outputs[0].shape, generator=rng, dtype=outputs[0].dtype)
            custom, derived = (torch.autograd.grad(y, x, seed)[0] / seed_scale for y in outputs)
            if not torch.allclose(custom, derived, rtol=1e-6, atol=1e-6):
                return False
    return True


def _inlining_functions(original: Any) -> Any:
    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        return original.__get__(None, function)(*args, **kwargs)  # a class method, in Python or in C

    def inlined(function: Any, *args: Any, **kwargs: Any) -> Any:
        tracing = active_tracing()
        if not tracing or kwargs or not any(isinstance(arg, ProxyTensor) for arg in args):
            return apply(function, *args, **kwargs)
        learns = tracing.grad and any(
            isinstance(arg, ProxyTensor) and arg.is_floating_point() for arg in args
        )
        if learns and not _backward_is_the_derivative(function, args, apply):
            raise NeedsValues(f"{function.__name__} has a backward pass of its own")
        return _forward(function, args)

    return classmethod(inlined)


def _inlining_scripts(original: Any) -> Any:
    """TorchScript would fix every size that it reads."""

    def call(scripted: Any, *args: Any, **kwargs: Any) -> Any:
        source = active_tracing() and torch_private.python_source_of(scripted)
        return source(*args, **kwargs) if source else original(scripted, *args, **kwargs)

    return call


def _refusing_seeds(original: Any) -> Any:
    def seed(*args: Any, **kwargs: Any) -> Any:
        if active_tracing():
            raise NeedsValues("it seeds the random generator")
        return original(*args, **kwargs)

    return seed


def _always_grouped(original: Any) -> Any:
    """Left grouped, key heads are repeated by each rank for its own query heads, if its kernel needs it."""
    return lambda *args: bool(active_tracing()) or original(*args)


@contextlib.contextmanager
def patched() -> Iterator[None]:
    from transformers.integrations import sdpa_attention

    patches: list[symbolic_numbers.Patch] = [
        (torch.autograd.Function, "apply", _inlining_functions),
        (torch, "manual_seed", _refusing_seeds),
        (torch.random, "manual_seed", _refusing_seeds),
        (sdpa_attention, "use_gqa_in_sdpa", _always_grouped),
        *symbolic_numbers.patches(),
    ]
    if hasattr(torch.jit, "ScriptFunction"):  # torch is removing TorchScript
        patches.append((torch.jit.ScriptFunction, "__call__", _inlining_scripts))
    with _PATCHING, contextlib.ExitStack() as stack:
        for owner, name, wrapped in patches:
            stack.enter_context(mock.patch.object(owner, name, wrapped(inspect.getattr_static(owner, name))))
        yield


def copy_without_tensors(model: nn.Module) -> nn.Module:
    """Return a copy of a module tree that shares its parameters, its buffers and its other tensors."""
    tensors = [item for item in Snapshot(model, through_code=False).items.values() if torch.is_tensor(item)]
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *tensors)})
