"""Every private torch API that fxshard uses, so that a new release breaks one file."""

import functools
import linecache
import logging
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, Self, TypeVar

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import Source
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy import functions as size_functions

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "size_functions",
    "tree_leaves",
    "tree_map_only",
]

# What an op raises that would need the values of a fake tensor.
FAKE_VALUE_ERRORS = (DataDependentOutputException, DynamicOutputShapeException)

TensorSubclass = TypeVar("TensorSubclass", bound=torch.Tensor)

# The attributes in which torch keeps a module's parts, and the hooks that its calls run.
BUFFERS, CHILDREN, PARAMETERS = "_buffers", "_modules", "_parameters"
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
LOADING_HOOKS = "_load_state_dict_pre_hooks"
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
CALL_HOOKS = (*FORWARD_HOOKS, "_backward_pre_hooks", "_backward_hooks")
BACKWARD_HOOK_KIND = "_is_full_backward_hook"
HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    BACKWARD_HOOK_KIND,
)
STATE_DICT_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks")

# The ATen ops that softmax and attention decompose into.
SOFTMAX = torch.ops.aten._softmax.default
LOG_SOFTMAX = torch.ops.aten._log_softmax.default
SAFE_SOFTMAX = torch.ops.aten._safe_softmax.default

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
untraced = _disable_current_modes


def keeping_composite_ops() -> AbstractContextManager[object]:
    """Return a context below autograd, in which a mode sees `linear` and attention undecomposed."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def tensor_without_data(
    cls: type[TensorSubclass],
    size: Sequence[int | torch.SymInt],
    stride: Sequence[int | torch.SymInt] | None,
    dtype: torch.dtype,
    device: torch.device,
    storage_bytes: int | torch.SymInt | None = None,
) -> TensorSubclass:
    """Return an instance of a tensor subclass that has a shape and strides, but no storage.

    Without `storage_bytes` torch works out the size that its storage claims, which is slow for symbols.
    """
    make: Callable[..., TensorSubclass] = torch.Tensor._make_wrapper_subclass
    return make(cls, size, strides=stride, dtype=dtype, device=device, storage_size=storage_bytes)


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def set_arguments(node: torch.fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Do what assigning to a node's `args` and to its `kwargs` does, in one step."""
    node._update_args_kwargs(args, kwargs)


def overload_of(custom_op: torch.library.CustomOpDef) -> OpOverload:
    return custom_op._opoverload


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


def other_tensors_sharing(x: torch.Tensor) -> int:
    """Return how many other tensors have a tensor's memory."""
    storage = x.untyped_storage()  # which counts as one user, and `x` as another
    return torch._C._storage_Use_Count(storage._cdata) - 2


def symbol_source(name: str) -> Source:
    """Return the origin that a shape environment asks for with each new symbol."""
    from torch._dynamo.source import ConstantSource

    return ConstantSource(name)


def expression(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> sympy.Basic:
    """Return a symbolic number's sympy form as it was made, which is cheaper than as it is now known."""
    return size.node._expr


def example_of(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> int | float:
    """Return the value that a symbolic number has in the traced call, without making a guard of it."""
    return number.node.hint


def set_parameter(module: torch.nn.Module, name: str, value: torch.Tensor) -> None:
    own_parameters(module)[name] = value


def children(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dict of a module's children, which takes even the names that `add_module` refuses."""
    return module._modules


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dict in which a module keeps its buffers, those that are None included."""
    return module._buffers


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dict in which a module keeps its parameters, those that are None included."""
    return module._parameters


def state_metadata(state: object) -> dict[str, dict[str, Any]]:
    """Return what a state dict carries for each module besides its tensors, by the module's path."""
    return getattr(state, "_metadata", None) or {}


def plain_tensors() -> AbstractContextManager[object]:
    """Return a context in which tensor subclasses' `__torch_function__` is off."""
    return torch._C.DisableTorchFunctionSubclass()


def default_store() -> Any:
    """Return the key-value store through which the default process group met."""
    return torch.distributed.distributed_c10d._get_default_store()


def default_group_timeout() -> timedelta | None:
    """Return the default process group's limit on one collective, if its backend tells."""
    group = torch.distributed.distributed_c10d._get_default_group()
    options = [getattr(group._get_backend(device), "options", None) for device in group._device_types]
    return max((each._timeout for each in options if each is not None), default=None)


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Have autograd call a function when the running backward pass has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_pass_retains_graph() -> bool:
    """Return whether the running backward pass was started with `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_pass_fills_every_grad() -> bool:
    """Return whether the running backward pass is neither `autograd.grad` nor limited by `inputs=`."""
    return torch.autograd._is_checkpoint_valid()


def saved_tensor_hooks() -> tuple[Callable[[torch.Tensor], object], Callable[[object], torch.Tensor]] | None:
    """Return the pair that packs and unpacks what autograd saves, as under `checkpoint` and `save_on_cpu`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def has_saved_tensor_hooks() -> bool:
    return saved_tensor_hooks() is not None


def set_buffer(module: torch.nn.Module, name: str, value: torch.Tensor | None) -> None:
    module._buffers[name] = value


def require(condition: bool | torch.SymBool) -> None:
    """Raise unless it holds; on symbolic sizes it also becomes a guard."""
    torch._check(condition)


def _decomposing_composite_ops() -> AbstractContextManager[object]:
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)


@contextmanager
def with_autograd() -> Iterator[None]:
    """Undo `keeping_composite_ops` for a while."""
    with (
        _decomposing_composite_ops(),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


@contextmanager
def inferring_shapes(mode: FakeTensorMode) -> Iterator[None]:
    """Run ops on fake tensors with symbolic sizes. A failure is ours to report, so torch does not log it.

    Composite ops decompose as they do in a real run. Below autograd they would meet decompositions that
    no real run uses, and that of `nll_loss` takes an unreduced loss for a mean.
    """
    with quiet_fake_tensors(), mode, enable_python_dispatcher(), _decomposing_composite_ops():
        yield


@contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """Keep torch from logging the ops that fail on fake tensors."""
    log = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def inside_custom_function() -> bool:
    """Return whether an `autograd.Function` is running, which turns forward-mode autograd off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def writes_to(x: torch.Tensor) -> int:
    """Return how often a tensor was written in place. Tensors made under inference mode keep no count."""
    return 0 if x.is_inference() else x._version


def witness_of_writes(x: torch.Tensor) -> torch.Tensor:
    """Return an empty tensor that shares `x`'s count of writes, and does not keep its memory alive."""
    witness = x.detach()
    witness.data = x.new_empty(0)
    return witness


def copy_and_count(target: torch.Tensor, values: torch.Tensor) -> None:
    """Write to a tensor from inside a dispatch, where torch would not count the write."""
    target.detach().copy_(values)
    torch.autograd.graph.increment_version(target)


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def has_call_hooks(module: torch.nn.Module) -> bool:
    return any(vars(module)[kind] for kind in CALL_HOOKS)


def has_gradient_hooks(x: torch.Tensor) -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def divide_hooks(outer: torch.nn.Module, inner: torch.nn.Module) -> None:
    """Divide the hooks of two copies of a module: forward hooks stay on the caller, the rest go inside."""
    for hooks in (outer._forward_pre_hooks, outer._backward_pre_hooks, outer._backward_hooks):
        hooks.clear()
    inner._forward_hooks.clear()


def active_mode() -> TorchDispatchMode | None:
    """Return this thread's innermost dispatch mode."""
    return _get_current_dispatch_mode()


def python_source_of(scripted: object) -> Callable[..., object] | None:
    """Return the function that `torch.jit.script` was given, or None."""
    return getattr(scripted, "_torchdynamo_inline", None)


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Make an instance of a tensor subclass pass `isinstance(tensor, nn.Parameter)`."""
    vars(tensor)["_is_param"] = True


def symbols_of(shapes: ShapeEnv) -> list[sympy.Symbol]:
    """Return a shape environment's symbols, in the order in which they were made."""
    return list(shapes.var_to_range)


def guards_of(shapes: ShapeEnv) -> list[sympy.Basic]:
    """Return the conditions on which code has branched."""
    return [guard.expr for guard in shapes.guards]


def runtime_asserts_of(shapes: ShapeEnv) -> list[sympy.Basic]:
    """Return the conditions that torch has assumed, and would check when a graph runs."""
    return [check.expr for checks in shapes.deferred_runtime_asserts.values() for check in checks]


def replacements_of(shapes: ShapeEnv) -> dict[sympy.Symbol, sympy.Expr]:
    """Return the symbols that torch has solved for, each with its solution."""
    return shapes.replacements


def allow_foreach_kernels(cls: type[torch.Tensor]) -> None:
    """Let optimizers update parameters of a subclass all at once. By default they ask for the exact type."""
    from torch.optim.optimizer import _foreach_supported_types

    _foreach_supported_types.append(cls)


def around_unscaling(wrapper: Callable[..., dict[torch.device, torch.Tensor]]) -> None:
    """Route every GradScaler's search for overflows through `wrapper(optimizer, zero, search)`.

    `search(device)` first moves the scaler's numbers to that device.
    """
    search = torch.amp.GradScaler._unscale_grads_

    def wrapped(
        scaler: torch.amp.GradScaler,
        optimizer: torch.optim.Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        allow_fp16: bool,
    ) -> dict[torch.device, torch.Tensor]:
        def search_from(device: torch.device) -> dict[torch.device, torch.Tensor]:
            return search(scaler, optimizer, inv_scale.to(device), found_inf.to(device), allow_fp16)

        return wrapper(optimizer, torch.zeros_like(found_inf), search_from)

    setattr(torch.amp.GradScaler, "_unscale_grads_", wrapped)  # noqa: B010  # mypy refuses the assignment


class ModuleWithPublicHooks(torch.nn.Module):
    """Gives public names to two methods that torch calls on every module of a tree."""

    def convert_tensors(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Stand behind `to`, `cuda` and `half`. By default nothing is converted."""

    def load_own_state(
        self, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any]
    ) -> tuple[list[str], list[str]]:
        """Load this module's own tensors for a parent. Return the missing and the unexpected keys."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.convert_tensors(fn)
        return self

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        missing, unexpected = self.load_own_state(state_dict, prefix, local_metadata)
        missing_keys += missing
        unexpected_keys += unexpected


def _autocast_key(device_type: str) -> str:
    return f"Autocast{torch._C._dispatch_key_for_device(device_type)}"


def has_autocast_kernel(op: OpOverload, device_type: str) -> bool:
    """Return whether autocast on a type of device acts on an op. Builds without that device know it too."""
    return torch.amp.is_autocast_available(device_type) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), _autocast_key(device_type)
    )


def call_autocast_kernel(
    op: OpOverload, device_type: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Call an op's autocast kernel, which casts the operands on that type of device and calls the op."""
    return op._op_dk(torch._C._dispatch_key_parse(_autocast_key(device_type)), *args, **kwargs)


def custom_function_cast() -> tuple[object, str]:
    """Return the owner and the name of the function with which `torch.amp.custom_fwd` casts its inputs."""
    return torch.amp.autocast_mode, "_cast"


def is_composite(op: OpOverload) -> bool:
    """Return whether an op is made of others, which autograd and autocast then see in its place."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)


def call_parts(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call the ops that a composite one is made of in a real run. `decompose` prefers a compiler's."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def zero_optimizer_class(
    broadcast: Callable[[list[torch.Tensor], int], None], is_piece: Callable[[torch.Tensor], bool]
) -> type[torch.optim.Optimizer]:
    """Return torch's ZeRO-1, for weights of several dtypes and devices. Only its buckets, here off, care.

    After a step `broadcast` is given the weights that each replica has updated, with that replica's number.
    A weight that `is_piece` is another in each replica, so each updates its own, and sends it to none.
    """
    from torch.distributed.optim import ZeroRedundancyOptimizer

    unstubbed: Any = ZeroRedundancyOptimizer  # torch's stubs leave out its private members

    class ZeroForAnyDtypes(unstubbed):
        param_groups: list[dict[str, Any]]

        def _verify_same_dense_param_type(self) -> None:
            return

        def _partition_parameters(self, params_per_rank: Any = None) -> list[list[dict[str, Any]]]:
            if self._partition_parameters_cache:
                return self._partition_parameters_cache
            groups = self.param_groups
            self.param_groups = [
                group | {"params": [x for x in group["params"] if not is_piece(x)]} for group in groups
            ]
            try:
                by_replica = super()._partition_parameters(params_per_rank)
            finally:
                self.param_groups = groups
            for own, group in zip(by_replica[self.rank], groups):
                own["params"] += filter(is_piece, group["params"])
            return by_replica

        def _sync_params(self) -> None:
            for replica, groups in enumerate(self._partition_parameters()):
                broadcast([x.data for group in groups for x in group["params"] if not is_piece(x)], replica)

    return ZeroForAnyDtypes


# torch.compile. Importing it takes seconds, so each function does that itself.


def compile_errors() -> tuple[type[Exception], ...]:
    """Return what a compiled function raises, before it has run any op, if it can't be compiled."""
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

    return TorchDynamoException, FailOnRecompileLimitHit


@contextmanager
def compile_settings(most_versions: int) -> Iterator[None]:
    """Let a function have so many compiled versions, whose backward passes may run more than once."""
    from torch._dynamo import config as dynamo_config
    from torch._functorch import config as autograd_config

    with dynamo_config.patch(recompile_limit=most_versions), autograd_config.patch(donated_buffer=False):
        yield


def prefer_oldest_compiled_version() -> None:
    """Have a compiled function run the same version for the same arguments, whatever is compiled later."""
    eval_frame: Any = torch._C._dynamo.eval_frame
    eval_frame._set_lru_cache(False)


def mark_static_address(x: torch.Tensor) -> None:
    """Tell CUDA graphs to use an argument where it is, and not a copy of it."""
    from torch._dynamo import mark_static_address as mark

    mark(x)


def keep_in_order(custom_op: torch.library.CustomOpDef) -> None:
    """Forbid the compiler to drop, merge, repeat or reorder the calls of an op."""
    from torch._library.effects import EffectType

    custom_op.register_effect(EffectType.ORDERED)


def process_group_named(name: str) -> Any:
    c10d: Any = torch.distributed.distributed_c10d
    return c10d._resolve_process_group(name)


def give_ranks_of(group: Any, stand_in: Any) -> None:
    """Have `torch.distributed.get_rank` answer for another object as it does for a process group."""
    ranks = torch.distributed.distributed_c10d._world.pg_group_ranks
    ranks[stand_in] = ranks[group]


# Caches that torch never empties.


def mortal_graph_module(root: Any, graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """Return a GraphModule whose source goes when it does. torch keeps every source, for tracebacks."""
    module = torch.fx.GraphModule(root, graph)
    name = module.forward.__code__.co_filename
    for sources in (torch.fx.graph_module._loader.eval_cache, linecache.cache):
        weakref.finalize(module, sources.pop, name, None)
    return module


def forget_shape_reasoning() -> None:
    """Empty the caches of torch's reasoning on symbols, which keep the shapes of every trace."""
    for cached in (*vars(symbolic_shapes).values(), *vars(symbolic_shapes.ShapeEnv).values()):
        if isinstance(cached, functools._lru_cache_wrapper | types.FunctionType):
            getattr(cached, "cache_clear", lambda: None)()
