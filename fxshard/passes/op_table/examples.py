"""Small calls of ops, from which their tests are derived. No tensor is made until a test asks for it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from fxshard.core.graph import Arg


@dataclass(frozen=True)
class Operand:
    """Stands for a random tensor among an example's arguments."""

    draw: Callable[[], Tensor]


class Example:
    """The arguments of one call."""

    def __init__(self, *args: Arg, **kwargs: Arg) -> None:
        self.args, self.kwargs = args, kwargs

    def draw_args(self) -> tuple[Arg, ...]:
        """Return the positional arguments, with a new tensor for each operand."""
        return map_aggregate(self.args, lambda arg: arg.draw() if isinstance(arg, Operand) else arg)


def floats(*shape: int, dtype: torch.dtype = torch.float64) -> Operand:
    return Operand(lambda: torch.randn(shape, dtype=dtype, requires_grad=True))


def positive(*shape: int, requires_grad: bool = True) -> Operand:
    return Operand(lambda: (torch.rand(shape, dtype=torch.float64) + 0.5).requires_grad_(requires_grad))


def integers(*shape: int, below: int, dtype: torch.dtype = torch.long) -> Operand:
    return Operand(lambda: torch.randint(below, shape).to(dtype))


def rising(*shape: int) -> Operand:
    return Operand(lambda: torch.randint(3, shape).cumsum(-1))


def flags(*shape: int) -> Operand:
    return integers(*shape, below=2, dtype=torch.bool)
