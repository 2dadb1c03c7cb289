"""Sizes that are numbers or expressions over a call's batch and lengths."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any, TypeVar

import sympy

# An int or a sympy expression. sympy annotates neither its arithmetic nor its classes' attributes.
Size = Any
Number = int | float  # a flag is an int too
Sizes = Mapping[str, int]  # by symbol name
Step = TypeVar("Step")

# By the name of sympy's or torch's class. One with more than two arguments is folded from the left.
FUNCTIONS: dict[str, Callable[..., Size]] = {
    "Add": operator.add, "Mul": operator.mul, "Pow": operator.pow, "PowByNatural": operator.pow,
    "FloatPow": operator.pow, "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "Mod": operator.mod, "PythonMod": operator.mod, "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv, "And": operator.and_, "Or": operator.or_, "Not": operator.not_,
    "Equality": operator.eq, "Unequality": operator.ne, "LessThan": operator.le,
    "StrictLessThan": operator.lt, "GreaterThan": operator.ge, "StrictGreaterThan": operator.gt,
    "Max": max, "Min": min, "Abs": abs, "ToFloat": float, "Identity": operator.pos, "floor": math.floor,
    "FloorToInt": math.floor, "ceiling": math.ceil, "CeilToInt": math.ceil, "TruncToInt": math.trunc,
    "RoundToInt": round, "OpaqueUnaryFn_sqrt": math.sqrt, "OpaqueUnaryFn_log2": math.log2,
    "BitwiseFn_bitwise_and": operator.and_, "BitwiseFn_bitwise_or": operator.or_,
    "BitwiseFn_bitwise_xor": operator.xor, "RoundDecimal": round, "Quotient": operator.floordiv,
}  # fmt: skip


class Quotient(sympy.Function):
    """A whole number divided by another, rounded down. sympy's `floor` would go through a float."""

    is_integer = True


def quotient(a: Size, b: int) -> Size:
    return a // b if isinstance(a, int) else Quotient(a, b)


def part_edges(n: Size, parts: int) -> list[Size]:
    """Return where each of some even parts of `n` starts, which is `ceil(n * k / parts)`, and last `n`."""
    return [0, *(quotient(n * part + parts - 1, parts) for part in range(1, parts)), n]


def symbol(name: str) -> Size:
    return sympy.Symbol(name, integer=True, positive=True)


def plain(size: Size) -> Size:
    """Return a Python number where there is no symbol."""
    if not isinstance(size, sympy.Basic) or size.free_symbols:
        return size
    if isinstance(size, sympy.logic.boolalg.BooleanAtom):
        return bool(size)
    return int(size) if size.is_integer else float(size)


def fold(size: Size, lookup: Callable[[str], Step], call: Callable[..., Step]) -> Step | Number:
    """Rebuild an expression: `call(function, *arguments)` stands for each step of computing it."""
    if not isinstance(size, sympy.Basic) or (size.is_Atom and not size.is_Symbol):
        return plain(size)
    if size.is_Symbol:
        return lookup(size.name)
    if type(size).__name__ not in FUNCTIONS:
        raise NotImplementedError(f"sizes computed with {type(size).__name__}")
    function = FUNCTIONS[type(size).__name__]
    first, *rest = (fold(part, lookup, call) for part in size.args)
    folded = reduce(lambda a, b: call(function, a, b), rest, first) if rest else call(function, first)
    # Such as a product with a fraction in it, which Python computes as a float.
    inexact = size.is_integer and not all(part.is_integer for part in size.args)
    return call(round, folded) if inexact else folded


@lru_cache(maxsize=1 << 14)
def compiled(size: Size) -> Callable[[Sizes], Size]:
    """Return a function that evaluates an expression, which is much faster than sympy's substitution."""

    def call(
        function: Callable[..., Size], *parts: Callable[[Sizes], Size] | Number
    ) -> Callable[[Sizes], Size]:
        first, *rest = (part if callable(part) else lambda _, part=part: part for part in parts)
        if not rest:
            return lambda sizes: function(first(sizes))
        return lambda sizes: function(first(sizes), rest[0](sizes))

    folded = fold(size, operator.itemgetter, call)
    return folded if callable(folded) else lambda sizes: folded


def evaluate(size: Size, sizes: Sizes) -> Size:
    return compiled(size)(sizes) if isinstance(size, sympy.Basic) else size


def concrete(shape: Sequence[Size], sizes: Sizes) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for size in shape)


def product(sizes: Iterable[Size]) -> Size:
    return _product(tuple(sizes))


@lru_cache(maxsize=1 << 14)
def _product(sizes: tuple[Size, ...]) -> Size:
    return plain(math.prod(sizes))


@lru_cache(maxsize=1 << 14)
def ratio(a: Size, b: Size) -> Size | None:
    """Return `a / b` if that is whole for every value of the symbols."""
    if b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    fraction = sympy.cancel(sympy.sympify(a) / b)
    return plain(fraction) if fraction.as_numer_denom()[1] == 1 else None


@lru_cache(maxsize=1 << 14)
def symbols(size: Size) -> frozenset[str]:
    return frozenset(s.name for s in size.free_symbols) if isinstance(size, sympy.Basic) else frozenset()
