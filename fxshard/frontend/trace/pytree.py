"""Takes a call's arguments and results apart into tensors and a template, and puts them together again."""

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from fxshard.core.errors import FxshardError
from fxshard.frontend.trace.python_state import Identity, Snapshot, describe_scalar

Template = tuple[Any, ...]
_PLAIN = (bool, int, str, type(None), torch.dtype, type, enum.Enum)


class Leaf(NamedTuple):
    value: Any  # a tensor, or a number that changes from call to call
    name: str
    cached: bool  # part of a cache


class Varying(NamedTuple):
    """Marks a number among the arguments that is to be a symbol in the trace."""

    number: int | float


class _NotKept(FxshardError, AttributeError):
    pass


class Dropped:
    """In place of a cache that the call did not ask for. None would pass for "no context" in silence."""

    HINT = "A split model keeps its cache only when asked to. Pass use_cache=True in the call that makes it."

    def __getattr__(self, name: str) -> Any:
        raise _NotKept(self.HINT)


def without_caches(result: Any) -> Any:
    if type(result) is tuple:
        return tuple(Dropped() if is_cache(each) else each for each in result)
    for key in [key for key, each in result.items() if is_cache(each)] if isinstance(result, dict) else ():
        result[key] = Dropped()
    return result


def is_cache(item: Any) -> bool:
    return not isinstance(item, type) and _is_cache_class(type(item))


_cache_classes: dict[type, bool] = {}


def _is_cache_class(cls: type) -> bool:
    if cls not in _cache_classes:
        _cache_classes[cls] = any("Cache" in base.__name__ for base in cls.__mro__) or (
            cls.__module__ == "transformers.cache_utils"
        )
    return _cache_classes[cls]


def flatten(
    item: Any, found: list[Leaf], caches: list[Any], name: str = "", cached: bool = False
) -> Template:
    """A hashable template. Leaves go to `found`; cache objects are numbered by their place in `caches`."""
    cls: Any = type(item)
    if cls is int and cached and item > 1 and ("length" in name or "seen" in name):
        found.append(Leaf(item, name, cached))  # a cache's count of its tokens
        return ("leaf",)
    if cls is Varying:
        found.append(Leaf(item.number, name, cached))
        return ("leaf",)
    if issubclass(cls, float | np.generic):
        return ("opaque", _ByState(item, describe_scalar(item)))
    if cls is slice:
        return ("sequence", _sliced, tuple(flatten(x, found, caches, name) for x in _bounds(item)))
    if isinstance(item, _PLAIN):
        return ("plain", cls, item)
    if isinstance(item, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
        found.append(Leaf(item, name, cached))
        return ("leaf",)
    if isinstance(item, torch.device):
        return ("plain", cls, torch.device("cpu"))  # a cache's note of where it is, as the trace sees it
    if isinstance(item, list | tuple):
        return ("sequence", cls, tuple([flatten(each, found, caches, name, cached) for each in item]))
    if isinstance(item, Mapping):
        cls = _Defaulting(item.default_factory) if isinstance(item, defaultdict) else cls
        kind, number, fields = "mapping", 0, item
    elif is_cache(item):
        number = next((i for i, each in enumerate(caches) if each is item), len(caches))
        caches[number:] = caches[number:] or [item]
        kind, fields, cached = "cache", vars(item), True
    elif dataclasses.is_dataclass(item) and not cached:
        kind, number, fields = "object", 0, vars(item)
    elif cached or cls is Dropped:
        return ("opaque", Identity(item))
    elif callable(item):
        return ("opaque", _ByState(item, frozenset(Snapshot(item).descriptions.items())))
    else:
        raise FxshardError(
            f"`{name}` is a {cls.__name__}; a split model passes tensors, numbers and containers."
        )
    parts = [
        flatten(each, found, caches, key if isinstance(key, str) else name, cached)
        for key, each in fields.items()
    ]
    return (kind, cls, tuple(fields), tuple(parts), number)


def check_dense(tensor: torch.Tensor, name: str) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise FxshardError(f"{name or 'An input'} is sparse, nested or quantised. Make it a dense tensor.")


def leaf_names(template: Template, name: str = "") -> Iterator[str]:
    if template[0] == "leaf":
        yield name
    elif template[0] == "sequence":
        for each in template[2]:
            yield from leaf_names(each, name)
    elif template[0] in ("mapping", "cache", "object"):
        for key, each in zip(template[2], template[3]):
            yield from leaf_names(each, key if isinstance(key, str) else name)


def _bounds(span: slice) -> tuple[Any, ...]:
    return span.start, span.stop, span.step


def _sliced(bounds: list[Any]) -> slice:
    return slice(*bounds)


class _Defaulting(NamedTuple):
    factory: Any

    def __call__(self, fields: dict[Any, Any]) -> Any:
        return defaultdict(self.factory, fields)


class _ByState:
    """Stands for an argument that is passed on as it is, and is equal for another in the same state."""

    def __init__(self, item: Any, state: Hashable) -> None:
        self.item, self.state = item, state

    def __hash__(self) -> int:
        return hash(self.state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByState) and other.state == self.state

    def __repr__(self) -> str:
        return repr(self.item) if isinstance(self.item, float | np.generic) else type(self.item).__name__


def rebuild(template: Template, values: Iterator[Any], caches: dict[int, Any]) -> Any:
    """The reverse of `flatten`. Cache objects already in `caches` are updated in place."""
    kind = template[0]
    if kind == "leaf":
        return next(values)
    if kind == "plain":
        return template[2]
    if kind == "opaque":
        return template[1].item
    cls: Any = template[1]
    if kind == "sequence":
        items = [rebuild(each, values, caches) for each in template[2]]
        return cls(*items) if hasattr(cls, "_fields") else cls(items)
    fields = {key: rebuild(each, values, caches) for key, each in zip(template[2], template[3])}
    if kind == "mapping":
        return cls(**fields) if hasattr(cls, "__dataclass_fields__") else cls(fields)
    item = caches.setdefault(template[4], object.__new__(cls)) if kind == "cache" else object.__new__(cls)
    vars(item).update(fields)
    return item
