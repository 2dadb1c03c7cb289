"""Follows the Python state of the model that is traced, as its user and its own calls change it."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

from fxshard.frontend.trace.python_state import Address, Snapshot, describe_scalar, is_buffer
from fxshard.frontend.trace.pytree import ByAttributes, Varying, is_plain_object
from fxshard.frontend.trace.recorder import takes_symbol

# A number that has had this many values is taken to go on changing. With two it may be a switch.
VALUES_UNTIL_VARYING = 3
MOST_STATES = 64  # that are told apart; an older one gets a new number, and so new traces


class NumberHistory:
    """Tells the numbers that change from call to call, which become symbols, from those that stay."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, set[object]] = {}

    def varies(self, place: Hashable, item: object) -> bool:
        """Note the number or tensor at a place, and return whether traces should take it as an input."""
        is_number = type(item) is int or isinstance(item, float)
        if not is_number and type(item) is not Tensor:
            return False
        seen = self._seen.setdefault(place, set())
        if len(seen) < VALUES_UNTIL_VARYING:
            seen.add(describe_scalar(item) if is_number else WeakIdRef(item))
        return len(seen) == VALUES_UNTIL_VARYING and (not isinstance(item, int | float) or takes_symbol(item))

    def marked(self, argument: Any, place: Address = ()) -> Any:
        """Return a call's arguments with each number that varies marked as such."""
        if type(argument) is dict:
            return {key: self.marked(item, (*place, key)) for key, item in argument.items()}
        if type(argument) in (list, tuple):
            return type(argument)([self.marked(item, (*place, i)) for i, item in enumerate(argument)])
        is_varying = isinstance(argument, int | float) and self.varies(place, argument)
        return Varying(_plain(argument)) if is_varying else argument


def _plain(item: Any) -> Any:
    """Return NumPy's float as Python's, and anything else as it is."""
    return float(item) if isinstance(item, float) else item


class ModelState:
    """After `refresh`, `number` is the same only for states in which the model gives the same trace."""

    number: int
    varying: dict[Address, int | float | Tensor]  # the attributes that traces take as inputs
    buffers: dict[str, Tensor]

    def __init__(self, meta_model: nn.Module) -> None:
        self.meta_model = meta_model
        self._history = NumberHistory()
        self._numbers: OrderedDict[Hashable, int] = OrderedDict()
        self._counter = itertools.count()
        self._ignored: set[Address] = set()
        self._unkept: set[tuple[int, Hashable]] = set()  # the id of a module, and an attribute of it
        self._describe()

    def is_current(self) -> bool:
        return self._snapshot.is_current()

    def refresh(self) -> None:
        if not self.is_current():
            self._describe()

    def marked(self, argument: object) -> object:
        """Mark a plain object to be passed by its attributes, unless the model could tell it from a copy."""
        if not is_plain_object(argument):
            return argument
        self.refresh()
        return argument if self._snapshot.reaches(argument) else ByAttributes(argument)

    def ignore_changes_by_tracing(self) -> list[Address]:
        """Stop following what the model's code has just changed outside the model, and return that.

        A trace runs on a copy of the model, which shares closures and globals with it. A list there that
        grows with each trace would otherwise outdate every trace as it is made.
        """
        if self._snapshot.is_current():
            return []
        changed = self._snapshot.changes_to(Snapshot(self.meta_model, ignored=self._ignored))
        self._ignored.update(changed)
        self._describe()
        return changed

    def assign(self, values: Mapping[Address, Any]) -> None:
        """Set the attributes that a call sets."""
        for address, value in values.items():
            self._snapshot.assign(address, value)

    def drop(self, addresses: Iterable[Address]) -> None:
        """Note the attributes in which a call of the original would have stored tensors."""
        self._unkept |= {(id(self._snapshot.items.get(at[:-1])), at[-1]) for at in addresses}

    def is_dropped(self, module: nn.Module, name: str) -> bool:
        return (id(module), name) in self._unkept

    def restore(self, module: nn.Module, name: str) -> None:
        self._unkept.discard((id(module), name))

    def _describe(self) -> None:
        snapshot = self._snapshot = Snapshot(self.meta_model, ignored=self._ignored)
        self.varying = {
            address: _plain(item)
            for address, item in snapshot.items.items()
            if address[:-1] in snapshot.holders
            and not is_buffer(address)
            and self._history.varies(address, item)
        }
        self.buffers = dict(self.meta_model.named_buffers())
        key = frozenset((snapshot.descriptions | dict.fromkeys(self.varying, Varying)).items())
        self.number = self._numbers[key] = (
            self._numbers.pop(key) if key in self._numbers else next(self._counter)
        )
        if len(self._numbers) > MOST_STATES:
            self._numbers.popitem(last=False)
