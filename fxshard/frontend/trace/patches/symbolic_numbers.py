"""Makes symbolic numbers pass for real ones in a model's code, where they would differ in silence.

Arithmetic and comparisons are torch's own. What a symbolic number can't do at all, such as be a key, raises,
and the call is then traced with fixed sizes.
"""

import sys
from collections.abc import Callable

import torch

from fxshard.core import torch_private
from fxshard.core.graph import leaves
from fxshard.frontend.trace.aliases import Function, Number, Patch, SymbolicNumber, Tree, Wrapper
from fxshard.frontend.trace.dispatch_mode import active_tracing
from fxshard.frontend.trace.proxy_tensor import ProxyTensor
from fxshard.frontend.trace.recorder import SYMBOLIC
from fxshard.frontend.trace.source_lines import is_in_message_of_check, is_model_code

_REAL_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_DIVISIONS = ("__mod__", "__rmod__", "__floordiv__", "__rfloordiv__")


def patches() -> list[Patch]:
    """Return the patches to torch's symbolic numbers, and to the functions that make tensors of them."""
    methods = {
        "__repr__": _as_text(repr),
        "__format__": _as_text(format),
        "__getattribute__": _with_real_type,
    }
    return [
        *((cls, name, wrap) for cls in SYMBOLIC for name, wrap in methods.items()),
        *(
            (cls, name, _real_with_floats(name))
            for cls in (torch.SymInt, torch.SymFloat)
            for name in _DIVISIONS
        ),
        *((torch.SymInt, name, _counting_rows) for name in ("__index__", "__int__")),
        (torch, "tensor", _keeping_symbols),
        (torch, "as_tensor", _keeping_symbols),
    ]


def _is_asked_by_model() -> bool:
    """Return whether the caller of a patched method is a model that is being traced, and not torch."""
    if not active_tracing():
        return False
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen"):  # an abstract base class asks
        frame = frame.f_back
    return is_model_code(frame.f_code.co_filename)


def _as_text(convert: Callable[..., str]) -> Wrapper:
    """Return a patch for `repr` or `format`. Text holds the number's digits, so it pins the number.

    A check's message does not, since a call for which the check fails is traced anew anyway.
    """

    def wrap(original: Function) -> Function:
        def as_text(number: SymbolicNumber, *spec: str) -> str:
            if (tracing := active_tracing()) and _is_asked_by_model():
                is_unread = is_in_message_of_check(sys._getframe(1))
                return convert(
                    (torch_private.example_of if is_unread else tracing.recorder.pin)(number), *spec
                )
            return original(number, *spec)

        return as_text

    return wrap


def _counting_rows(original: Function) -> Function:
    """Patch the conversion that `range` and `len` make, so that it can leave the batch its symbol."""

    def as_int(number: torch.SymInt) -> int:
        tracing = active_tracing()
        rows = tracing and _is_asked_by_model() and tracing.recorder.rows_to_loop_over(number)
        return rows or original(number)

    return as_int


def _real_with_floats(name: str) -> Wrapper:
    """Return a patch that divides floats as real numbers.

    torch takes every remainder for an integer, and rounds a quotient of floats unlike Python.
    """

    def wrap(original: Function) -> Function:
        def divide(*operands: Number) -> Number:
            kinds = {_REAL_TYPES.get(type(operand), type(operand)) for operand in operands}
            tracing = active_tracing()
            if not tracing or float not in kinds or not kinds <= {int, float}:
                return original(*operands)
            number, other = (tracing.recorder.pin(x) if isinstance(x, SYMBOLIC) else x for x in operands)
            return getattr(float(number), name)(other)

        return divide

    return wrap


def _with_real_type(original: Function) -> Function:
    """Answer with the real type when `isinstance` asks a symbolic number for its `__class__`."""

    def attribute(number: SymbolicNumber, name: str) -> object:
        if name == "__class__" and _is_asked_by_model():
            return _REAL_TYPES[type(number)]
        return original(number, name)

    return attribute


def _keeping_symbols(original: Function) -> Function:
    """Make a tensor of a symbolic number without fixing it, which would cost a trace for each value."""

    def tensor(*args: Tree, **kwargs: Tree) -> torch.Tensor:
        is_number = len(args) == 1 and type(args[0]) in (torch.SymInt, torch.SymFloat)
        if is_number and kwargs.keys() <= {"dtype", "device"} and active_tracing():
            return torch.full((), args[0], **kwargs)
        if len(args) == 1 and isinstance(args[0], list | tuple) and _holds_traced_scalars(args[0]):
            stacked = _stacked(args[0], original).detach()
            return stacked.to(kwargs.get("dtype") or stacked.dtype)
        return original(*args, **kwargs)

    return tensor


def _holds_traced_scalars(items: Tree) -> bool:
    """Return whether a list has traced scalars in it, whose memory `torch.tensor` would read."""
    traced = [item for item in leaves(items) if isinstance(item, ProxyTensor)]
    return bool(traced) and active_tracing() is not None and all(x.numel() == 1 for x in traced)


def _stacked(item: Tree, make_tensor: Function) -> torch.Tensor:
    if isinstance(item, list | tuple):
        return torch.stack([_stacked(part, make_tensor) for part in item])
    return item.reshape(()) if isinstance(item, torch.Tensor) else make_tensor(item)
