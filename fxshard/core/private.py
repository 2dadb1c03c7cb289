"""Every private torch API that fxshard uses, so that a new release breaks one file."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy import functions as size_functions

__all__ = [
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "size_functions",
    "tree_leaves",
    "tree_map_only",
]

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
untraced = _disable_current_modes


def keeping_composite_ops() -> AbstractContextManager[Any]:
    """Below autograd a dispatch mode sees `linear` and attention whole, not decomposed."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def tensor_without_data(cls: type, size: Any, stride: Any, dtype: torch.dtype, device: Any) -> Any:
    return torch.Tensor._make_wrapper_subclass(cls, size, strides=stride, dtype=dtype, device=device)  # type: ignore[arg-type]


def schema(op: OpOverload) -> Any:
    return op._schema


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


def symbol_source(name: str) -> Any:
    from torch._dynamo.source import ConstantSource

    return ConstantSource(name)


def expression(size: Any) -> Any:
    """The sympy form of a symbolic number as it was made, which is cheaper than as it is now known."""
    return size.node._expr


def set_parameter(module: torch.nn.Module, name: str, value: Any) -> None:
    module._parameters[name] = value


def children(module: torch.nn.Module) -> dict[str, Any]:
    """Open to names that `add_module` refuses because the class has such an attribute."""
    return module._modules


def plain_tensors() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def set_buffer(module: torch.nn.Module, name: str, value: Any) -> None:
    module._buffers[name] = value


def require(condition: Any) -> None:
    """Raise unless it holds; on symbolic sizes it also becomes a guard."""
    torch._check(condition)


@contextmanager
def with_autograd() -> Iterator[None]:
    """Undoes `keeping_composite_ops` for a while."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


@contextmanager
def inferring_shapes(mode: FakeTensorMode) -> Iterator[None]:
    """Ops on fake tensors with symbolic sizes. A failure is ours to report, so torch does not log it."""
    log = logging.getLogger(FakeTensorMode.__module__)
    was, log.disabled = log.disabled, True
    try:
        with mode, enable_python_dispatcher():
            yield
    finally:
        log.disabled = was


def inside_custom_function() -> bool:
    """`autograd.Function.apply` turns forward-mode autograd off, which `no_grad` does not."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def writes_to(x: torch.Tensor) -> int:
    return x._version


def has_gradient_hooks(x: torch.Tensor) -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def divide_hooks(outer: torch.nn.Module, inner: torch.nn.Module) -> None:
    """Of two copies of a module, one calling the other: forward hooks stay outside, and the rest inside."""
    for hooks in (outer._forward_pre_hooks, outer._backward_pre_hooks, outer._backward_hooks):
        hooks.clear()
    inner._forward_hooks.clear()


def active_mode() -> TorchDispatchMode | None:
    """Of this thread."""
    return _get_current_dispatch_mode()


def python_source_of(scripted: Any) -> Any:
    """The function that `torch.jit.script` was given, or None."""
    return getattr(scripted, "_torchdynamo_inline", None)
