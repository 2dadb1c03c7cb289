"""The parameter that holds the bytes of a quantised weight."""

from collections.abc import Callable
from typing import Any, NoReturn, Self, SupportsIndex

import torch
from torch import Tensor, nn

from fxshard.core.errors import FxshardError


def frozen_error(refused: str, name: str = "This weight") -> FxshardError:
    return FxshardError(
        f"{name} is quantised and frozen, so it can't {refused}. "
        "Train adapters with lora=, or compile a model that is not quantised."
    )


class EncodedParameter(nn.Parameter):
    """A quantised weight's bytes, which only `copy_` of other such bytes may change."""

    def __init__(self, data: Tensor, requires_grad: bool = False) -> None:
        # Memory audits walk the live objects for exact tensor types, and would miss the bytes of a subclass.
        self._plain_alias = self.detach()

    def __setattr__(self, name: str, value: object) -> None:
        if name == "requires_grad" and value:
            raise frozen_error("require grad")
        super().__setattr__(name, value)

    @property
    def data(self) -> Tensor:
        """Loops over all parameters usually write through this, so it refuses what the parameter does."""
        return EncodedParameter(super().data, requires_grad=False)

    @data.setter
    def data(self, replacement: Tensor) -> None:
        inherited: Any = super(EncodedParameter, type(self))
        inherited.data.__set__(self, replacement)
        self._plain_alias = self.detach()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A parameter is pickled as its `data`, which here would never end."""
        return nn.Parameter(self.detach(), requires_grad=False).__reduce_ex__(protocol)

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        if not isinstance(other, Tensor) or (other.dtype, other.shape) != (torch.uint8, self.shape):
            raise frozen_error("be given other values")
        return super().copy_(other, non_blocking)


def _refusing(name: str) -> Callable[..., NoReturn]:
    def method(self: Tensor, *args: object, **kwargs: object) -> NoReturn:
        raise frozen_error(f"be written by {name}()")

    return method


def _refuse_writes() -> None:
    in_place = {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")}
    operators = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
    for name in (in_place | operators) - {"copy_", "detach_", "requires_grad_", "share_memory_"}:
        setattr(EncodedParameter, name, _refusing(name))


_refuse_writes()
