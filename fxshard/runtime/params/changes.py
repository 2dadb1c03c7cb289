"""Tells whether a parameter may have changed, without reading its values.

torch counts the writes to a tensor, but misses those through `.data` or a raw pointer, and those of a fused
optimizer's kernel. So a watched parameter also counts as written whenever it hands out the means for one: its
`.data`, its address, a view, or the gradient that any update needs. So does every optimizer's step. Later
writes to a `.data` that was kept are counted too.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from fxshard.core import torch_private

Version = tuple[int, int, int]
_PLAIN_DATA, _PLAIN_GRAD = (inspect.getattr_static(Tensor, name) for name in ("data", "grad"))


@dataclass
class _Record:
    alias: Tensor  # of the parameter's memory; every `.data` shares its count of writes
    uncounted_writes: int = 0  # that may have happened where torch does not count them
    is_lasting: bool = True  # Otherwise the parameter is watched only within `watching`.


_RECORDS = WeakTensorKeyDictionary()  # by parameter; an attribute would be saved along with it


def watch(parameter: nn.Parameter) -> None:
    """Make `version_of` work for a parameter. Its class becomes a subclass of what it was."""
    _count_optimizer_steps()
    if not issubclass(type(parameter), _Watched):
        parameter.__class__ = _watched_class(type(parameter))
    _record_of(parameter).is_lasting = True


def version_of(parameter: nn.Parameter) -> Version:
    """Return something that stays the same only as long as a watched parameter's values do."""
    return _version(parameter, _record_of(parameter))


@contextlib.contextmanager
def watching(parameters: Collection[nn.Parameter]) -> Iterator[Callable[[], list[Version]]]:
    """Watch parameters for a while, and yield what returns all their versions quickly."""
    old_classes = [(x, type(x)) for x in parameters if not issubclass(type(x), _Watched)]
    for parameter, _ in old_classes:
        watch(parameter)
        _record_of(parameter).is_lasting = False
    records = list(map(_record_of, parameters))
    try:
        yield lambda: list(map(_version, parameters, records))
    finally:
        for parameter, cls in old_classes:
            if not _record_of(parameter).is_lasting:
                parameter.__class__ = cls
                del _RECORDS[parameter]


def _version(parameter: Tensor, record: _Record) -> Version:
    return torch_private.writes_to(parameter), torch_private.writes_to(record.alias), record.uncounted_writes


def _record_of(parameter: Tensor) -> _Record:
    if (record := _RECORDS.get(parameter)) is None:
        record = _RECORDS[parameter] = _Record(_PLAIN_DATA.__get__(parameter))
    return record


class _Calls(threading.local):
    depth = 0


_calls = _Calls()


@contextlib.contextmanager
def only_reading() -> Iterator[None]:
    """Let a graph take views of the weights, to which it never writes."""
    _calls.depth += 1
    try:
        yield
    finally:
        _calls.depth -= 1


def _count_a_write(parameter: Tensor) -> None:
    if not _calls.depth:
        _record_of(parameter).uncounted_writes += 1


class _Watched(Tensor):
    """What a watched parameter does differently."""

    @property
    def data(self) -> Tensor:
        _count_a_write(self)
        return _record_of(self).alias.detach()

    @data.setter
    def data(self, replacement: Tensor) -> None:
        _PLAIN_DATA.__set__(self, replacement)
        _record_of(self).alias = replacement.detach()  # whoever gave it may go on writing to it
        _count_a_write(self)

    @property
    def grad(self) -> Tensor | None:
        if (gradient := _PLAIN_GRAD.__get__(self)) is not None:
            _count_a_write(self)
        return gradient

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        _PLAIN_GRAD.__set__(self, gradient)


def _counting(name: str) -> Callable[..., object]:
    def method(self: Tensor, *args: object, **kwargs: object) -> object:
        _count_a_write(self)
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


def _methods_that_share_memory() -> Iterator[str]:
    yield from ("__getitem__", "__iter__", "data_ptr", "untyped_storage", "numpy")
    # `to` and `contiguous` give the parameter itself, or else a copy.
    names = {name for name in dir(Tensor) if not name.startswith("_")} - {"to", "contiguous"}
    for name in names:
        op, is_method = getattr(torch.ops.aten, name, None), callable(inspect.getattr_static(Tensor, name))
        if op is not None and is_method and any(getattr(op, each).is_view for each in op.overloads()):
            yield name


@functools.cache
def _watched_class(cls: type) -> type:
    methods = {name: _counting(name) for name in _methods_that_share_memory()}
    watched = type(cls.__name__, (cls, _Watched), {**methods, "__module__": __name__})
    if cls is nn.Parameter:
        torch_private.allow_foreach_kernels(watched)
    return watched


@functools.cache
def _count_optimizer_steps() -> None:
    def count(optimizer: Optimizer, args: object, kwargs: object) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if isinstance(parameter, _Watched) and _PLAIN_GRAD.__get__(parameter) is not None:
                    _count_a_write(parameter)

    # A step may make the gradients with its closure, and may drop them when it has used them.
    register_optimizer_step_pre_hook(count)
    register_optimizer_step_post_hook(count)
