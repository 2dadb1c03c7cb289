"""The Python state that a forward pass can read, which a graph has no place for.

A trace freezes this state: attributes, training flags, configs, and the closures, globals and class
attributes that the model's own functions name. A snapshot describes it, so that a change can be noticed.
"""

import dis
import enum
import functools
import logging
import operator
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from fxshard.core import torch_private

Address = tuple[Hashable, ...]  # the attribute names, keys and indices that lead from the root to a thing

SCALARS = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    enum.Enum,
    np.generic,
    torch.dtype,
    torch.device,
)
# Users change these packages' objects, but not their globals and classes.
_LIBRARIES = frozenset({"torch", "transformers", "peft", "accelerate", "numpy", *sys.stdlib_module_names})
_NOT_ENTERED = (type, types.ModuleType, logging.Logger, torch.SymInt, torch.SymFloat, torch.SymBool)
_NOT_READ_BY_CALLS = frozenset(vars(nn.Module())) - {
    "training", torch_private.BUFFERS, torch_private.CHILDREN, *torch_private.CALL_HOOKS,
}  # fmt: skip


class Identity:
    """Stands for an object in a key, and is equal only for that very object."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.item is self.item

    def __repr__(self) -> str:
        return type(self.item).__name__


class Snapshot:
    """Describes everything that can be reached from `root`, except at the addresses `ignored`.

    A copy of the root has its own data, but shares its functions and classes with the original. Without
    `through_code` the state that those hold is left out.
    """

    def __init__(self, root: Any, through_code: bool = True, ignored: Collection[Address] = ()) -> None:
        self.items: dict[Address, Any] = {}
        self.descriptions: dict[Address, object] = {}
        self.holders: dict[Address, Any] = {}  # the dict or list with an item's parts, if a copy has its own
        self._views: list[Iterable[Any]] = []  # these always show their containers' present contents
        self._probes: list[Callable[[], Hashable]] = []
        self._first_addresses: dict[int, Address] = {}
        self._ignored = ignored
        self._walk([((), root)], is_copied=True)
        visited = 0
        while through_code and visited < len(self.items):
            owners, visited = list(self.items.items())[visited:], len(self.items)
            self._walk(
                [pair for at, item in owners for pair in self._named_by_code(at, item)], is_copied=False
            )
        self._contents = list(chain.from_iterable(self._views))
        self._probed = [probe() for probe in self._probes]

    def is_current(self) -> bool:
        """Return True only if nothing has changed. This is quick enough for every call."""
        contents = list(chain.from_iterable(self._views))
        return (
            len(contents) == len(self._contents)
            and all(map(operator.is_, contents, self._contents))
            and [probe() for probe in self._probes] == self._probed
        )

    def changes_to(self, later: "Snapshot") -> list[Address]:
        """Return the addresses at which a later snapshot has something else, something new or nothing."""

        def differs(address: Address) -> bool:
            if self.descriptions.get(address) != later.descriptions.get(address):
                return True
            item = self.items[address]
            return isinstance(item, torch.Tensor) and item is not later.items[address]

        return [address for address in later.items | self.items if differs(address)]

    def assign(self, address: Address, value: Any) -> None:
        self.holders[address[:-1]][address[-1]] = value

    def attribute_of(self, address: Address) -> Address:
        """Return the start of an address, up to the attribute of the innermost module on its way."""
        depths = range(len(address) - 1, -1, -1)
        depth = next((n for n in depths if isinstance(self.items.get(address[:n]), nn.Module)), 0)
        return address[: depth + (2 if address[depth] == torch_private.BUFFERS else 1)]

    def _walk(self, starts: list[tuple[Address, Any]], is_copied: bool) -> None:
        """Go breadth first, so that a thing which several modules share gets its shortest address."""
        pending = deque(starts)
        while pending:
            address, item = pending.popleft()
            if address in self._ignored:
                continue
            self.items[address] = item
            if isinstance(item, SCALARS):
                self.descriptions[address] = describe_scalar(item)
            elif (first := self._first_addresses.setdefault(id(item), address)) is not address:
                self.descriptions[address] = ("same as", first)
            else:
                self.descriptions[address] = self._describe(address, item)
                pending += [((*address, step), part) for step, part in self._parts(address, item, is_copied)]

    def _describe(self, address: Address, item: Any) -> object:
        """Return what a trace fixes of an item, besides its parts. Tensors' values are read in each call."""
        if isinstance(item, torch.Tensor):
            is_buffer = address[-2:-1] == (torch_private.BUFFERS,)
            if is_buffer and type(item) is torch.Tensor:
                return item.shape, item.dtype
            return Identity(item)
        if isinstance(item, np.ndarray):
            self._probes.append(lambda: (item.shape, zlib.crc32(item.tobytes())))
            return self._probes[-1]()
        if isinstance(item, set | frozenset):
            self._views.append(item)
            return frozenset(item)
        if isinstance(item, list | tuple | deque):
            return type(item), len(item)
        if isinstance(item, types.FunctionType):  # a lambda that is made anew for each call stays the same
            return Identity(item.__code__)
        has_parts = isinstance(item, dict | types.MethodType) or _is_entered(item)
        return type(item) if has_parts else Identity(item)

    def _parts(self, address: Address, item: Any, is_copied: bool) -> Iterable[tuple[Hashable, Any]]:
        if isinstance(item, types.MethodType):
            return [("__func__", item.__func__), ("__self__", item.__self__)]
        if isinstance(item, functools.partial):
            return [("func", item.func), ("args", item.args), ("keywords", item.keywords)]
        if isinstance(item, tuple):
            return enumerate(item)
        if not isinstance(item, list | deque | dict) and not _is_entered(item):
            return ()
        holder = item if isinstance(item, list | deque | dict) else getattr(item, "__dict__", {})
        if is_copied:
            self.holders[address] = holder
        if not isinstance(holder, dict):
            self._views.append(holder)
            return enumerate(holder)
        self._views += [holder.keys(), holder.values()]
        unread = _NOT_READ_BY_CALLS if isinstance(item, nn.Module) else ()
        slots = {name: functools.partial(getattr, item, name, None) for name in _slot_names(type(item))}
        return [*((name, part) for name, part in holder.items() if name not in unread), *self._watched(slots)]

    def _named_by_code(self, address: Address, item: Any) -> list[tuple[Address, Any]]:
        """Return what a function reads besides its arguments, or an object's calls read from its class."""
        if isinstance(item, SCALARS) or self._first_addresses[id(item)] is not address:
            return []
        readers: dict[str, Callable[[], Any]] = {}
        if isinstance(item, types.FunctionType):
            for name, cell in zip(item.__code__.co_freevars, item.__closure__ or ()):
                readers[name] = functools.partial(_cell_contents, cell)
            if _is_users(item.__globals__.get("__name__")):
                readers["defaults"] = functools.partial(getattr, item, "__defaults__")
                readers["keyword defaults"] = functools.partial(getattr, item, "__kwdefaults__")
                for name in _global_names(item.__code__) & item.__globals__.keys():
                    readers[name] = functools.partial(item.__globals__.get, name)
        elif _is_entered(item) and _is_users(type(item).__module__):
            for name in _class_attributes_in_use(type(item)):
                readers[name] = functools.partial(_class_attribute, type(item), name)
        return [((*address, _IN_CODE, name), part) for name, part in self._watched(readers)]

    def _watched(self, readers: Mapping[str, Callable[[], Any]]) -> list[tuple[str, Any]]:
        if readers:
            self._views.append(_Readings(readers.values()))
        return [(name, read()) for name, read in readers.items()]


_IN_CODE = "<code>"


class _Readings:
    """A view of values that no container holds."""

    def __init__(self, readers: Iterable[Callable[[], Any]]) -> None:
        self._readers = list(readers)

    def __iter__(self) -> Iterator[Any]:
        return map(operator.call, self._readers)


def describe_scalar(scalar: Any) -> object:
    """Return a key under which 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN equals itself."""
    return type(scalar), repr(scalar) if isinstance(scalar, float | np.floating) else scalar


def dotted(address: Address) -> str:
    """Return an address as a user would write it."""
    return ".".join(
        str(step) for step in address if step not in (torch_private.CHILDREN, torch_private.BUFFERS, _IN_CODE)
    )


def _is_users(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] not in (*_LIBRARIES, "fxshard") or module_name == "__main__"


def _is_entered(item: Any) -> bool:
    """Return whether an object's attributes are state. Those of fxshard's own objects are not."""
    cls = type(item)
    if isinstance(item, (*_NOT_ENTERED, torch.Tensor)) or str(cls.__module__).partition(".")[0] == "fxshard":
        return False
    return cls.__dictoffset__ != 0 or bool(_slot_names(cls))


def _slot_names(cls: type) -> tuple[str, ...]:
    if not hasattr(cls, "__slots__"):
        return ()
    classes = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    members = [(name, member) for base in classes for name, member in vars(base).items()]
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=1 << 10)
def _global_names(code: types.CodeType) -> frozenset[str]:
    steps = chain.from_iterable(map(dis.get_instructions, _with_nested(code)))
    return frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")


def _class_attribute(cls: type, name: str) -> Any:
    """Return an attribute that a user's class defines, with a method or a property as its function."""
    bases = (base for base in cls.__mro__ if name in vars(base) and _is_users(base.__module__))
    attribute = next((vars(base)[name] for base in bases), None)
    if isinstance(attribute, staticmethod | classmethod):
        return attribute.__func__
    return attribute.fget if isinstance(attribute, property) else attribute


def _class_attributes_in_use(cls: type) -> list[str]:
    """Return the class attributes that a call of an instance names, by itself or through its methods."""
    defined = {name for base in cls.__mro__ if _is_users(base.__module__) for name in vars(base)}
    names: list[str] = [name for name in ("forward", "__call__") if name in defined]
    for name in names:  # which grows
        method = _class_attribute(cls, name)
        if isinstance(method, types.FunctionType):
            mentioned = {each for code in _with_nested(method.__code__) for each in code.co_names}
            names += sorted(mentioned & defined - set(names))
    return names
