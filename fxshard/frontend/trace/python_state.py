"""The Python state that a forward pass can read, which a graph has no place for.

A trace freezes this state: attributes, training flags, configs, and the closures, globals and class
attributes that the model's own functions name. A snapshot describes it, so that a change can be noticed.
"""

import dis
import enum
import functools
import logging
import operator
import os
import pickle
import random
import sys
import types
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from itertools import chain

import numpy as np
import torch
from torch import nn

from fxshard.core import torch_private
from fxshard.frontend.trace.aliases import Tree

Address = tuple[Hashable, ...]  # the attribute names, keys and indices that lead from the root to a thing
Namespace = type | types.ModuleType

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
_NOT_READ_BY_CALLS = frozenset([*vars(nn.Module()), "generation_config"]) - {
    "training", torch_private.BUFFERS, torch_private.CHILDREN, *torch_private.CALL_HOOKS,
}  # fmt: skip


class Identity:
    """Stands for an object in a key, and is equal only for that very object."""

    def __init__(self, item: object) -> None:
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

    def __init__(self, root: object, through_code: bool = True, ignored: Collection[Address] = ()) -> None:
        self.items: dict[Address, Tree] = {}
        self.descriptions: dict[Address, object] = {}
        self.holders: dict[Address, Tree] = {}  # the dict or list of an item's parts, if a copy has its own
        self._views: list[Iterable[object]] = []  # these always show their containers' present contents
        self._empty: list[Collection[object]] = []  # as most dicts of hooks are, which need no view
        self._probes: list[Callable[[], object]] = []
        self._tensors: list[torch.Tensor] = []
        self._first_addresses: dict[int, Address] = {}
        self._ignored = ignored
        self._walk([((), root)], is_copied=True)
        if through_code:
            self._walk_code()
        tensors = self._tensors  # the probe must not refer to the snapshot, or both would outlive their use
        self._probes.append(lambda: [(tensor.shape, tensor.dtype) for tensor in tensors])
        self._contents = list(chain.from_iterable(self._views))
        self._probed = [probe() for probe in self._probes]

    def is_current(self) -> bool:
        """Return True only if nothing has changed. This is quick enough for every call."""
        contents = list(chain.from_iterable(self._views))
        return (
            not any(map(len, self._empty))
            and len(contents) == len(self._contents)
            and all(map(operator.is_, contents, self._contents))
            and [probe() for probe in self._probes] == self._probed
        )

    def reaches(self, item: object) -> bool:
        return id(item) in self._first_addresses

    def changes_to(self, later: "Snapshot") -> list[Address]:
        """Return the addresses at which a later snapshot has something else, something new or nothing."""

        def differs(address: Address) -> bool:
            if self.descriptions.get(address) != later.descriptions.get(address):
                return True
            item = self.items[address]
            return isinstance(item, torch.Tensor) and item is not later.items[address]

        return [address for address in later.items | self.items if differs(address)]

    def assign(self, address: Address, value: object) -> None:
        self.holders[address[:-1]][address[-1]] = value

    def attribute_of(self, address: Address) -> Address:
        """Return the start of an address, up to the attribute of the innermost module on its way."""
        depths = range(len(address) - 1, -1, -1)
        depth = next((n for n in depths if isinstance(self.items.get(address[:n]), nn.Module)), 0)
        return address[: depth + (2 if address[depth] == torch_private.BUFFERS else 1)]

    def _walk(self, starts: list[tuple[Address, object]], is_copied: bool) -> None:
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

    def _describe(self, address: Address, item: object) -> object:
        """Return what a trace fixes of an item, besides its parts. Tensors' values are read in each call."""
        if isinstance(item, torch.Tensor):
            if type(item) is not torch.Tensor:
                return Identity(item)
            self._tensors.append(item)
            return item.shape, item.dtype, None if is_buffer(address) else Identity(item)
        if read_state := _hidden_state_reader(item):
            self._probes.append(read_state)
            return read_state()
        if isinstance(item, set | frozenset):
            self._views.append(item)
            return frozenset(item)
        if isinstance(item, list | tuple | deque):
            return type(item), len(item)
        if isinstance(item, dict):
            return type(item), tuple(item)
        if isinstance(item, types.FunctionType):  # a lambda that is made anew for each call stays the same
            return Identity(item.__code__)
        return type(item) if isinstance(item, types.MethodType) or _is_entered(item) else Identity(item)

    def _parts(self, address: Address, item: object, is_copied: bool) -> Iterable[tuple[Hashable, object]]:
        if isinstance(item, types.MethodType):
            return [("__func__", item.__func__), ("__self__", item.__self__)]
        if isinstance(item, functools.partial):
            return [("func", item.func), ("args", item.args), ("keywords", item.keywords)]
        if isinstance(item, tuple):
            return enumerate(item)
        is_container = isinstance(item, list | deque | dict)
        if not is_container and not _is_entered(item):
            return ()
        holder: Tree = item if is_container else getattr(item, "__dict__", {})
        if is_copied:
            self.holders[address] = holder
        if type(holder) in (dict, OrderedDict) and not holder:
            self._empty.append(holder)
            parts = []
        elif isinstance(holder, dict):
            self._views += [holder.keys(), holder.values()]
            unread = _NOT_READ_BY_CALLS if isinstance(item, nn.Module) else ()
            parts = [(name, part) for name, part in holder.items() if name not in unread]
        else:
            self._views.append(holder)
            parts = list(enumerate(holder))
        if is_container and getattr(item, "__dict__", None):  # a subclass with attributes of its own
            parts.append(("__dict__", vars(item)))
        slots = {name: functools.partial(getattr, item, name, None) for name in _slot_names(type(item))}
        return [*parts, *self._watched(slots)]

    def _walk_code(self) -> None:
        """Add what functions read besides their arguments, until that leads to no more functions.

        Of the user's classes and Python modules, the attributes count whose names some function mentions.
        """
        mentioned = {"forward", "__call__"}
        namespaces: dict[Namespace, tuple[Address, set[str]]] = {}  # each with the names that were followed
        visited = 0
        while visited < len(self.items):
            starts: list[tuple[Address, object]] = []
            for address, item in list(self.items.items())[visited:]:
                if isinstance(item, types.FunctionType):
                    parts = self._watched(_variables_of(item))
                    starts += [((*address, _IN_CODE, name), part) for name, part in parts]
                    mentioned |= _attribute_names(item)
                elif not isinstance(item, SCALARS):
                    for depth, namespace in enumerate(_users_namespaces(item)):
                        namespaces.setdefault(namespace, ((*address, f"{_IN_CODE}{depth}"), set()))
            visited = len(self.items)
            for namespace, (address, followed) in namespaces.items():
                names = sorted(mentioned & vars(namespace).keys() - followed)
                followed.update(names)
                readers = {name: functools.partial(_member, namespace, name) for name in names}
                starts += [((*address, name), part) for name, part in self._watched(readers)]
            self._walk(starts, is_copied=False)
        if mentioned & {"environ", "getenv"}:
            self._probes.append(lambda: frozenset(os.environ.items()))
            self.descriptions["os.environ",], self.items["os.environ",] = self._probes[-1](), os.environ

    def _watched(self, readers: Mapping[str, Callable[[], object]]) -> list[tuple[str, object]]:
        if readers:
            self._views.append(_Readings(readers.values()))
        return [(name, read()) for name, read in readers.items()]


_IN_CODE = "<code>"


class _Readings:
    """A view of values that no container holds."""

    def __init__(self, readers: Iterable[Callable[[], object]]) -> None:
        self._readers = list(readers)

    def __iter__(self) -> Iterator[object]:
        return map(operator.call, self._readers)


def describe_scalar(scalar: object) -> object:
    """Return a key under which 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN equals itself."""
    return type(scalar), repr(scalar) if isinstance(scalar, float | np.floating) else scalar


def dotted(address: Address) -> str:
    """Return an address as a user would write it."""
    steps = (str(step) for step in address if step not in (torch_private.CHILDREN, torch_private.BUFFERS))
    return ".".join(step for step in steps if not step.startswith(_IN_CODE))


def _is_users(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] not in (*_LIBRARIES, "fxshard") or module_name == "__main__"


def _is_entered(item: object) -> bool:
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


def _cell_contents(cell: types.CellType) -> object:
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


def _variables_of(function: types.FunctionType) -> dict[str, Callable[[], object]]:
    """Return a reader for each of a function's closure variables and, if it is the user's, its globals."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    # The cell that `super()` uses holds the class, whose attributes are followed through its instances.
    readers = {name: functools.partial(_cell_contents, cell) for name, cell in cells if name != "__class__"}
    if _is_users(function.__globals__.get("__name__")):
        readers["defaults"] = functools.partial(getattr, function, "__defaults__")
        readers["keyword defaults"] = functools.partial(getattr, function, "__kwdefaults__")
        for name in sorted(_global_names(function.__code__) & function.__globals__.keys()):
            readers[name] = functools.partial(function.__globals__.get, name)
    return dict(readers)


def _attribute_names(function: types.FunctionType) -> set[str]:
    if not _is_users(function.__globals__.get("__name__")):
        return set()
    return {name for code in _with_nested(function.__code__) for name in code.co_names}


def _users_namespaces(item: object) -> list[Namespace]:
    """Return the user's Python module that an item is, or the user's classes that it is or belongs to."""
    if isinstance(item, types.ModuleType):
        return [item] if _is_users(item.__name__) else []
    cls = item if isinstance(item, type) else type(item)
    if str(cls.__module__).partition(".")[0] == "fxshard":
        return []
    return [base for base in cls.__mro__ if _is_users(base.__module__)]


def _member(namespace: Namespace, name: str) -> object:
    """Return an attribute of a class or a Python module, with a method or a property as its function."""
    member = vars(namespace).get(name)
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def _hidden_state_reader(item: object) -> Callable[[], Hashable] | None:
    """Return a reader of the state of an array, a random generator or an iterator."""
    if isinstance(item, np.ndarray):
        return lambda: (item.shape, zlib.crc32(item.tobytes()))
    if isinstance(item, np.random.Generator):
        return lambda: pickle.dumps(item.bit_generator.state)
    if isinstance(item, np.random.RandomState):
        return lambda: pickle.dumps(item.get_state())
    if type(item) is random.Random:
        return item.getstate
    if isinstance(item, Iterator) and not _is_entered(item):
        return lambda: (repr(item), operator.length_hint(item))
    return None


def is_buffer(address: Address) -> bool:
    return address[-2:-1] == (torch_private.BUFFERS,)
