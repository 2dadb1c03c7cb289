"""Sizes that are numbers or expressions over a call's batch and lengths."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import sympy

Size = Any  # int | sympy.Expr
Sizes = Mapping[str, int]  # by symbol name

_INFIX = {
    "Add": "+", "Mul": "*", "Pow": "**", "PowByNatural": "**", "FloatPow": "**",
    "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%",
    "IntTrueDiv": "/", "FloatTrueDiv": "/", "And": "and", "Or": "or",
    "Equality": "==", "Unequality": "!=", "LessThan": "<=", "StrictLessThan": "<",
    "GreaterThan": ">=", "StrictGreaterThan": ">",
}  # fmt: skip
_CALLS = {
    "Max": "max", "Min": "min", "Abs": "abs", "Not": "not ", "ToFloat": "float", "Identity": "",
    "floor": "math.floor", "FloorToInt": "math.floor", "ceiling": "math.ceil", "CeilToInt": "math.ceil",
    "TruncToInt": "math.trunc", "RoundToInt": "round", "OpaqueUnaryFn_sqrt": "math.sqrt",
    "OpaqueUnaryFn_log2": "math.log2",
}  # fmt: skip


def plain(size: Size) -> Size:
    """A Python number where there is no symbol."""
    if not isinstance(size, sympy.Basic) or size.free_symbols:
        return size
    if isinstance(size, sympy.logic.boolalg.BooleanAtom):
        return bool(size)
    return int(size) if size.is_integer else float(size)


def source(size: Size, name: Callable[[str], str] = str) -> str:
    """Python code for a size; `name` spells its symbols."""
    if not isinstance(size, sympy.Basic) or (size.is_Atom and not size.is_Symbol):
        return f"({plain(size)!r})"
    if size.is_Symbol:
        return name(size.name)
    kind, parts = type(size).__name__, [source(part, name) for part in size.args]
    if kind in _INFIX:
        return "(" + f" {_INFIX[kind]} ".join(parts) + ")"
    if kind in _CALLS:
        return f"({_CALLS[kind]}({', '.join(parts)}))"
    raise NotImplementedError(f"sizes computed with {kind}")


@lru_cache(maxsize=1 << 14)
def compiled(size: Size) -> Callable[[Sizes], Any]:
    code = source(size, lambda name: f"sizes[{name!r}]")
    return eval(f"lambda sizes: {f'round({code})' if size.is_integer else code}", {"math": math})


def evaluate(size: Size, sizes: Sizes) -> Any:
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
    """`a / b` if that is whole for every value of the symbols."""
    if b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    quotient = sympy.cancel(sympy.sympify(a) / b)
    return plain(quotient) if quotient.as_numer_denom()[1] == 1 else None


@lru_cache(maxsize=1 << 14)
def symbols(size: Size) -> frozenset[str]:
    return frozenset(s.name for s in size.free_symbols) if isinstance(size, sympy.Basic) else frozenset()
