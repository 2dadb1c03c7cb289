"""Takes a call's arguments and results apart into leaves and a template, and puts them together again.

Templates are named tuples, because every call builds, hashes and compares one.
"""

import dataclasses
import enum
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from fxshard.core.errors import FxshardError
from fxshard.frontend.trace.aliases import Function, Tree
from fxshard.frontend.trace.proxy_tensor import ProxyTensor
from fxshard.frontend.trace.python_state import Identity, Snapshot, describe_scalar

_PLAIN = (bool, int, str, type(None), torch.dtype, type, enum.Enum)
_NUMBERS_BY_STATE = (float, np.generic)  # for which `==` is wrong about NaN and -0.0
_CACHE_SIZES = ("max_cache_len", "batch_size")
_LEAF_TYPES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class Leaf(NamedTuple):
    """A part of a call that its template leaves open."""

    value: Tree  # a tensor, or a number that changes from call to call
    name: str  # the innermost keyword, key or attribute that it is under
    cached: bool  # part of a cache


class Varying(NamedTuple):
    """Marks a number among the arguments that is to be a symbol in the trace."""

    number: int | float


class ByAttributes(NamedTuple):
    """Marks a plain object among the arguments, for which a copy with the same attributes may stand."""

    item: object


class _LeafTemplate(NamedTuple):
    """The place of the next leaf."""

    def rebuild(self, values: Iterator[object], caches: dict[int, object]) -> Tree:
        return next(values)


class _HostLeafTemplate(NamedTuple):
    """The place of the next leaf, which is a tensor that the model returns on the CPU."""

    device: str = "cpu"  # also tells it from the other leaves' template, as tuples compare by their items

    def rebuild(self, values: Iterator[Tree], caches: dict[int, object]) -> Tree:
        return next(values).to(self.device)


class _PlainTemplate(NamedTuple):
    """A constant that is compared by value."""

    cls: type  # tells 1 from True
    value: object

    def rebuild(self, values: Iterator[object], caches: dict[int, object]) -> Tree:
        return self.value


class _OpaqueTemplate(NamedTuple):
    """An object that is passed on as it is."""

    key: "Identity | _ByState"

    def rebuild(self, values: Iterator[object], caches: dict[int, object]) -> Tree:
        return self.key.item


class _SequenceTemplate(NamedTuple):
    """A list, a tuple or a slice."""

    cls: type
    items: tuple["Template", ...]

    def rebuild(self, values: Iterator[object], caches: dict[int, object]) -> Tree:
        items = [item.rebuild(values, caches) for item in self.items]
        takes_items_apart = self.cls is slice or hasattr(self.cls, "_fields")
        return self.cls(*items) if takes_items_apart else self.cls(items)


class _MappingTemplate(NamedTuple):
    """A dict, or one of transformers' output classes."""

    construct: Function
    keys: tuple[Tree, ...]
    items: tuple["Template", ...]

    def rebuild(self, values: Iterator[object], caches: dict[int, object]) -> Tree:
        fields = {key: item.rebuild(values, caches) for key, item in zip(self.keys, self.items)}
        if isinstance(self.construct, type) and dataclasses.is_dataclass(self.construct):
            return _output_of(self.construct, fields)
        return self.construct(fields)


def _output_of(cls: type, items: dict[str, object]) -> object:
    """Return an instance of an output class that has these items in this order, in which it is indexed.

    Its constructor puts the fields in the class's order, but those that the model has set later come last.
    """
    declared = {field.name for field in dataclasses.fields(cls)}
    output = cls(**{key: item for key, item in items.items() if key in declared})
    if isinstance(output, OrderedDict) and list(output) != list(items):
        for key, item in items.items():
            output[key] = item
            output.move_to_end(key)
    return output


class _ObjectTemplate(NamedTuple):
    """A dataclass, a plain object or a cache, by its attributes."""

    cls: type
    keys: tuple[str, ...]
    items: tuple["Template", ...]
    cache_number: int | None  # None for all but a cache

    def rebuild(self, values: Iterator[object], caches: dict[int, object]) -> Tree:
        instance: object = object.__new__(self.cls)
        if self.cache_number is not None:
            instance = caches.setdefault(self.cache_number, instance)
        vars(instance).update({key: item.rebuild(values, caches) for key, item in zip(self.keys, self.items)})
        return instance


class _SameCacheTemplate(NamedTuple):
    """A cache that an earlier part of the template has."""

    cache_number: int

    def rebuild(self, values: Iterator[object], caches: dict[int, object]) -> Tree:
        return caches[self.cache_number]


Template = (
    _LeafTemplate
    | _HostLeafTemplate
    | _PlainTemplate
    | _OpaqueTemplate
    | _SequenceTemplate
    | _MappingTemplate
    | _ObjectTemplate
    | _SameCacheTemplate
)
_LEAF = _LeafTemplate()
_CPU = _PlainTemplate(torch.device, torch.device("cpu"))


def flatten(item: Tree, leaves: list[Leaf], caches: list[object], name: str = "") -> Template:
    """Return a hashable template of `item`, and append its leaves to `leaves`.

    A cache object is known by its position in `caches`, to which it is appended if it is new. Its leaves
    come only where it is first met.
    """
    return _Flattener(leaves, caches).template(item, name, cached=False)


class _Flattener:
    """Takes one item apart."""

    def __init__(self, leaves: list[Leaf], caches: list[object]) -> None:
        self._leaves, self._caches = leaves, caches
        self._numbers = {id(cache): number for number, cache in enumerate(caches)}
        self._met: set[int] = set()  # the caches that the template has so far, by their numbers

    def template(self, item: Tree, name: str, cached: bool) -> Template:
        cls = type(item)
        if cls is int and cached and item > 1 and _is_count_of_tokens(name):
            self._leaves.append(Leaf(item, name, cached))
            return _LEAF
        if cls is Varying:
            self._leaves.append(Leaf(item.number, name, cached))
            return _LEAF
        if cls is ByAttributes:
            return self._by_attributes(item.item, name)
        if issubclass(cls, _NUMBERS_BY_STATE):
            return _OpaqueTemplate(_ByState(item, describe_scalar(item)))
        if isinstance(item, _PLAIN):
            return _PlainTemplate(cls, item)
        if isinstance(item, _LEAF_TYPES):
            self._leaves.append(Leaf(item, name, cached))
            is_on_host = type(item) is ProxyTensor and item.is_on_host
            return _HostLeafTemplate() if is_on_host and not cached else _LEAF
        if isinstance(item, torch.device):
            return _CPU  # a cache's note of where it is, as the trace sees it
        if cls is slice:
            bounds = item.start, item.stop, item.step
            return _SequenceTemplate(slice, tuple([self.template(bound, name, False) for bound in bounds]))
        if isinstance(item, (list, tuple)):
            return _SequenceTemplate(cls, tuple([self.template(part, name, cached) for part in item]))
        if isinstance(item, Mapping):
            construct: Function = cls
            if isinstance(item, defaultdict):
                construct = _DefaultDictOf(item.default_factory)
            return _MappingTemplate(construct, tuple(item), self._fields(item, name, cached))
        if is_cache(item):
            return self._cache(item, name)
        if dataclasses.is_dataclass(item) and not cached:
            return self._by_attributes(item, name)
        if cached or cls is Dropped:
            return _OpaqueTemplate(Identity(item))
        if callable(item):
            return _OpaqueTemplate(_ByState(item, frozenset(Snapshot(item).descriptions.items())))
        raise FxshardError(
            f"`{name}` is a {cls.__name__}; a split model passes tensors, numbers and containers."
        )

    def _cache(self, cache: object, name: str) -> Template:
        number = self._numbers.setdefault(id(cache), len(self._caches))
        if number in self._met:
            return _SameCacheTemplate(number)
        if number == len(self._caches):
            self._caches.append(cache)
        self._met.add(number)
        fields = dict(vars(cache))
        return _ObjectTemplate(type(cache), tuple(fields), self._fields(fields, name, cached=True), number)

    def _by_attributes(self, item: object, name: str) -> Template:
        fields = dict(vars(item))
        return _ObjectTemplate(type(item), tuple(fields), self._fields(fields, name, cached=False), None)

    def _fields(self, fields: Tree, name: str, cached: bool) -> tuple[Template, ...]:
        return tuple(
            [self.template(x, key if isinstance(key, str) else name, cached) for key, x in fields.items()]
        )


def _is_count_of_tokens(name: str) -> bool:
    """Return whether a number in a cache counts its tokens, or is a static cache's size."""
    return "length" in name or "seen" in name or name in _CACHE_SIZES


def rebuild(template: Template, values: Iterator[object], caches: dict[int, object]) -> Tree:
    """Undo `flatten`, with `values` as the leaves. Cache objects already in `caches` are updated in place."""
    return template.rebuild(values, caches)


def leaf_names(template: Template, name: str = "") -> Iterator[str]:
    """Yield the name of each leaf of a template, as `flatten` gave it."""
    if isinstance(template, _LeafTemplate | _HostLeafTemplate):
        yield name
    elif isinstance(template, _SequenceTemplate):
        for item in template.items:
            yield from leaf_names(item, name)
    elif isinstance(template, _MappingTemplate | _ObjectTemplate):
        for key, item in zip(template.keys, template.items):
            yield from leaf_names(item, key if isinstance(key, str) else name)


@dataclasses.dataclass(frozen=True)
class _DefaultDictOf:
    """Constructs a defaultdict with this factory."""

    factory: Callable[[], object] | None

    def __call__(self, fields: dict[Hashable, object]) -> dict[Hashable, object]:
        return defaultdict(self.factory, fields)


class _ByState:
    """Stands for an argument that is passed on as it is, and is equal for another in the same state."""

    def __init__(self, item: object, state: Hashable) -> None:
        self.item, self.state = item, state

    def __hash__(self) -> int:
        return hash(self.state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByState) and other.state == self.state

    def __repr__(self) -> str:
        return repr(self.item) if isinstance(self.item, _NUMBERS_BY_STATE) else type(self.item).__name__


class _NotKept(FxshardError, AttributeError):
    """A dropped cache was used. It is an AttributeError too, so that `hasattr` still answers."""


class Dropped:
    """Stands in for a cache that the call did not ask for. None would pass for "no context" in silence."""

    HINT = "A split model keeps its cache only when asked to. Pass use_cache=True in the call that makes it."

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotKept(self.HINT)


def without_caches(result: Tree) -> Tree:
    """Return a model's result with `Dropped` in place of each cache. A dict is changed in place."""
    if type(result) is tuple:
        return tuple(Dropped() if is_cache(part) else part for part in result)
    if isinstance(result, dict):
        for key, part in list(result.items()):
            if is_cache(part):
                result[key] = Dropped()
    return result


def is_plain_object(item: object) -> bool:
    """Return whether an object has all its state in attributes, and is of no kind that `flatten` knows."""
    cls: Tree = type(item)
    if cls.__new__ is not object.__new__ or not getattr(item, "__dict__", None) or cls is Dropped:
        return False
    is_known = callable(item) or isinstance(item, Mapping) or dataclasses.is_dataclass(item) or is_cache(item)
    return not is_known and not any(vars(base).get("__slots__") for base in cls.__mro__)


def is_cache(item: object) -> bool:
    """Return whether an object is a key-value cache or a part of one, by the names of its classes."""
    return not isinstance(item, type) and _is_cache_class(type(item))


_cache_classes: dict[type, bool] = {}


def _is_cache_class(cls: type) -> bool:
    if cls not in _cache_classes:
        is_named_so = any("Cache" in base.__name__ for base in cls.__mro__)
        _cache_classes[cls] = is_named_so or cls.__module__ == "transformers.cache_utils"
    return _cache_classes[cls]
