"""Autocast as the ranks' type of device does it, for tensors that claim to be on the CPU.

Every build of torch has the autocast kernels of CUDA and the other types, and all that such a kernel does
is to cast its operands and call the op. So it is run on stand-ins that claim to be on that device, and the
call that it makes is repeated on the traced tensors.

An op without a kernel may be made of ops that have one, as `square` is of `pow`. A trace keeps it whole, and
casts its operands to the dtype that its parts would give its result.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from fxshard.core import torch_private
from fxshard.core.graph import aten, leaves
from fxshard.core.torch_private import OpOverload, tree_map_only
from fxshard.frontend.trace.aliases import Arguments, Tree
from fxshard.frontend.trace.recorder import SYMBOLIC, NeedsValues

Cast = Callable[[Tree, torch.dtype], Tensor]


class Autocast(NamedTuple):
    """The type of device that the ranks are on, and the state of its autocast."""

    device_type: str = "cpu"
    dtype: torch.dtype | None = None  # None while it is off

    @staticmethod
    def current(device_type: str) -> "Autocast":
        """Return the state that this thread is in."""
        is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        return Autocast(device_type, torch.get_autocast_dtype(device_type) if is_on else None)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Put this thread in the state. Unlike `torch.autocast`, this needs no such device to be present."""
        was_on, old_dtype = (
            torch.is_autocast_enabled(self.device_type),
            torch.get_autocast_dtype(self.device_type),
        )
        torch.set_autocast_enabled(self.device_type, self.dtype is not None)
        torch.set_autocast_dtype(self.device_type, self.dtype or old_dtype)
        torch.autocast_increment_nesting()
        try:
            yield
        finally:
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()
            torch.set_autocast_enabled(self.device_type, was_on)
            torch.set_autocast_dtype(self.device_type, old_dtype)


NO_AUTOCAST = Autocast()


def without_autocast(device_types: Iterable[str]) -> contextlib.AbstractContextManager[object]:
    """Return a context in which autocast is off on some types of device, as a graph has its own casts."""
    turned_on = [device_type for device_type in device_types if Autocast.current(device_type).dtype]
    return _turned_off(turned_on) if turned_on else contextlib.nullcontext()


@contextlib.contextmanager
def _turned_off(device_types: Iterable[str]) -> Iterator[None]:
    with contextlib.ExitStack() as states:
        for device_type in device_types:
            states.enter_context(Autocast(device_type).entered())
        yield


def has_own_autocast(device_type: str) -> bool:
    """Return whether a type of device has autocast kernels. One that has none follows CUDA's."""
    return torch_private.has_autocast_kernel(aten.linear.default, device_type)


def is_eligible(item: object) -> bool:
    """Return whether autocast would cast this argument. It leaves float64 alone."""
    return isinstance(item, Tensor) and item.is_floating_point() and item.dtype != torch.float64


class OpCall(NamedTuple):
    """An op with its arguments."""

    op: OpOverload
    args: list[Tree]
    kwargs: Arguments

    def operands(self) -> list[Tensor]:
        return [x for x in leaves([self.args, list(self.kwargs.values())]) if isinstance(x, Tensor)]

    def with_operands(self, change: Callable[[Tree], Tensor]) -> "OpCall":
        """Return the call with each tensor changed, in the order of `operands`."""

        def changed(arg: Tree) -> Tree:
            if isinstance(arg, list | tuple):
                return [changed(item) for item in arg]
            return change(arg) if isinstance(arg, Tensor) else arg

        return OpCall(self.op, changed(self.args), {name: changed(arg) for name, arg in self.kwargs.items()})

    def run(self) -> Tree:
        return self.op(*self.args, **self.kwargs)


class AutocastMode(torch_private.TorchDispatchMode):
    """Runs ops on CPU tensors in the dtypes that autocast would give them on another type of device.

    It must see composite ops whole, so below autograd, and it serves forward passes only.
    """

    def __init__(self, device_type: str) -> None:
        super().__init__()
        # Whose flags say whether autocast is on. A type that autocast does not know borrows CUDA's.
        self.device_type = device_type if torch.amp.is_autocast_available(device_type) else "cuda"
        self._kernels_of = device_type if has_own_autocast(device_type) else "cuda"
        self._changes: dict[Hashable, _Change] = {}  # by the kind of call

    @contextlib.contextmanager
    def running(self, dtype: torch.dtype | None) -> Iterator[None]:
        """Enter this mode, with autocast to `dtype` or with none."""
        with (
            NO_AUTOCAST.entered(),
            Autocast(self.device_type, dtype).entered(),
            torch_private.keeping_composite_ops(),
            self,
        ):
            yield

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type],
        args: Sequence[Tree] = (),
        kwargs: Arguments | None = None,
    ) -> Tree:
        return self.autocast(OpCall(op, list(args), kwargs or {}), Tensor.to).run()

    def autocast(self, call: OpCall, cast: Cast) -> OpCall:
        """Return the call that autocast makes of the one that is being dispatched."""
        # In a dispatch torch turns autocast off. The state to follow is the one that the caller was in.
        with torch.overrides.enable_reentrant_dispatch():
            dtype = Autocast.current(self.device_type).dtype
        if dtype is None:
            return call
        autocast = Autocast(self._kernels_of, dtype)
        has_kernel = torch_private.has_autocast_kernel(call.op, autocast.device_type)
        if not (has_kernel or _may_have_cast_parts(call.op)) or not any(map(is_eligible, call.operands())):
            return call
        key = call.op, dtype, _kind_of([call.args, list(call.kwargs.items())])
        if key not in self._changes:
            self._changes[key] = (
                _change_by_kernel(call, autocast) if has_kernel else _change_by_parts(call, autocast)
            )
        return _changed(call, self._changes[key], cast)


# What autocast makes of a call: a call on stand-ins, one dtype for all operands, or with None nothing else.
_Change = OpCall | torch.dtype | None


def _changed(call: OpCall, change: _Change, cast: Cast) -> OpCall:
    if change is None:
        return call
    if isinstance(change, torch.dtype):
        return call.with_operands(lambda x: cast(x, change) if is_eligible(x) else x)
    operands = call.operands()
    return change.with_operands(lambda stand_in: cast(operands[stand_in.position], stand_in.dtype))


def _kind_of(argument: object) -> Hashable:
    """Return all that autocast can depend on in an argument."""
    if isinstance(argument, list | tuple):
        return tuple(map(_kind_of, argument))
    if isinstance(argument, Tensor):
        return argument.dtype, argument.dim()
    return torch_private.expression(argument) if isinstance(argument, SYMBOLIC) else repr(argument)


class _Redispatched(Exception):
    """Stops an autocast kernel at the op that it calls after its casts."""

    def __init__(self, call: OpCall) -> None:
        self.call = call


class _StandIn(Tensor):
    """Shows an autocast kernel an operand's dtype on the kernel's own device, and follows its casts."""

    position: int  # among the call's operands

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def of(position: int, dims: int, dtype: torch.dtype, device: torch.device) -> "_StandIn":
        stand_in = torch_private.tensor_without_data(_StandIn, [1] * dims, None, dtype, device)
        stand_in.position = position
        return stand_in

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Sequence[type], args: Sequence[Tree] = (), kwargs: Arguments | None = None
    ) -> "_StandIn":
        if op is not aten.to.dtype:
            raise _Redispatched(OpCall(op, list(args), kwargs or {}))
        stand_in, dtype, *_ = args
        return _StandIn.of(stand_in.position, stand_in.dim(), dtype, stand_in.device)


def _change_by_kernel(call: OpCall, autocast: Autocast) -> _Change:
    """Return the call that an op's autocast kernel makes. That may be of another overload, with a dtype."""
    device, positions = torch.device(autocast.device_type, 0), itertools.count()
    op, args, kwargs = call.with_operands(lambda x: _StandIn.of(next(positions), x.dim(), x.dtype, device))
    made = None
    try:
        with torch_private.untraced(), torch_private.keeping_composite_ops(), autocast.entered():
            torch_private.call_autocast_kernel(op, autocast.device_type, args, kwargs)
    except _Redispatched as redispatched:
        made = redispatched.call
    except RuntimeError:  # CUDA refuses `binary_cross_entropy` as unsafe in half precision
        return torch.float32
    if made is None or made.op.overloadpacket is not op.overloadpacket:
        raise NeedsValues(f"the autocast kernel of {op} does more than cast")
    dtypes = {x.dtype for x in (*call.operands(), *made.operands()) if is_eligible(x)}
    # With float32 operands it has at most asked for the float32 result that it would get anyway.
    return None if dtypes == {torch.float32} else made


@cache
def _may_have_cast_parts(op: OpOverload) -> bool:
    """Return whether an op is composite. Autocast never acts on views and on writes in place."""
    return torch_private.is_composite(op) and not op.is_view and not torch_private.schema(op).is_mutable


class _Parts(torch_private.TorchDispatchMode):
    """Runs the parts of composite ops under autocast, and notes whether that acts on any."""

    def __init__(self, autocast: Autocast) -> None:
        super().__init__()
        self._autocast = autocast
        self.has_kernel = False

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type],
        args: Sequence[Tree] = (),
        kwargs: Arguments | None = None,
    ) -> Tree:
        call = OpCall(op, list(args), kwargs or {})
        if torch_private.has_autocast_kernel(op, self._autocast.device_type):
            self.has_kernel = True
            return _changed(call, _change_by_kernel(call, self._autocast), Tensor.to).run()
        if not _may_have_cast_parts(op):
            return call.run()
        with self:
            return torch_private.call_parts(*call)


def _change_by_parts(call: OpCall, autocast: Autocast) -> _Change:
    """Return the dtype of a composite op's result, or None if autocast has no part in it."""

    def on_meta(argument: object) -> object:
        if isinstance(argument, Tensor):
            size = tree_map_only(SYMBOLIC, torch_private.example_of, list(argument.shape))
            return torch.empty(size, dtype=argument.dtype, device="meta")
        return torch_private.example_of(argument) if isinstance(argument, SYMBOLIC) else argument

    args, kwargs = tree_map_only(object, on_meta, (call.args, call.kwargs))
    try:
        with _Parts(autocast) as parts:
            results = call.op(*args, **kwargs)
    except Exception:  # it needs values, or its operands don't fit, which recording it will report
        return None
    return next((x.dtype for x in leaves(results) if is_eligible(x) and parts.has_kernel), None)
