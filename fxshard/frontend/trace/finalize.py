"""Turns a recording into a trace: live nodes only, with sizes in terms of the fewest symbols."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import sympy
from torch.fx import Graph, Node

from fxshard.core.graph import (
    BATCH,
    ResultRole,
    Trace,
    Value,
    add_node,
    ancestors,
    aten,
    info,
    leaves,
    operands,
    value,
)
from fxshard.core.sizes import compiled, concrete, plain, product, symbol, symbols
from fxshard.frontend.trace.guards import Guards, needed_for
from fxshard.frontend.trace.recorder import Recorder


def _names(recorder: Recorder, rows: str | None) -> dict[sympy.Symbol, sympy.Symbol]:
    """Readable symbols. The one that the inputs' first dimension came down to is the batch."""
    known = [each for each in recorder.shapes.var_to_range if each.name in recorder.sizes]
    batch = next((recorder.shapes.replace(each) for each in known if each.name == rows), None)
    names = {}
    for i, each in enumerate(known):
        example = recorder.sizes[each.name]
        if isinstance(example, float):
            names[each] = sympy.Symbol(f"number_{i}", real=True)
        elif example < 0:
            names[each] = sympy.Symbol(f"number_{i}", integer=True)
        else:
            names[each] = symbol(BATCH if each == batch else f"size_{i}")
    return names


def _equal_symbols(recorder: Recorder) -> dict[sympy.Expr, sympy.Expr]:
    """Solve the guards that torch has left unsolved, such as `rows * a == rows * b`, for their last symbol.

    Which ones those are depends on the example's sizes, and a graph's form must not.
    """
    order = {name: position for position, name in enumerate(recorder.sizes)}
    solved: dict[sympy.Expr, sympy.Expr] = {}
    for condition in _torch_conditions(recorder):
        if not isinstance(condition, sympy.Eq) or not condition.lhs.is_integer:
            continue
        difference = recorder.shapes.simplify(sympy.sympify(condition.lhs - condition.rhs)).xreplace(solved)
        factors = sympy.Mul.make_args(sympy.factor(difference))
        # A factor that is a size can't be the one that is zero.
        zeros = [each for each in factors if each.free_symbols and not each.is_positive]
        if len(zeros) != 1 or not zeros[0].is_polynomial():
            continue
        last = max(zeros[0].free_symbols, key=lambda each: order[each.name])
        slope = zeros[0].diff(last)
        if slope in (1, -1):
            solution = sympy.expand(last - zeros[0] * slope)
            solved = {old: new.xreplace({last: solution}) for old, new in solved.items()} | {last: solution}
    return solved


def _fixed_sizes(recorder: Recorder) -> dict[sympy.Expr, sympy.Expr]:
    """Expressions that the guards pin to a number, such as a count of blocks that has to be 1."""
    found = {}
    for guard in recorder.shapes.guards:
        if isinstance(guard.expr, sympy.Eq):
            constant, rest = (guard.expr.lhs - guard.expr.rhs).as_coeff_Add()
            if not rest.is_Add and rest.is_integer and not (rest.is_Mul and rest.args[0].is_number):
                found[rest] = -constant
    reshapes = recorder.graph.find_nodes(op="call_function", target=aten.reshape.default)
    for pair in {(value(operands(node)[0]), value(node)) for node in reshapes}:
        if 0 in concrete(pair[0].shape, recorder.sizes):  # any two empty shapes have as many elements
            continue
        ours, theirs = (
            Counter(plain(recorder.shapes.simplify(sympy.sympify(n))) for n in each.shape) for each in pair
        )
        sides = [list((ours - theirs).elements()), list((theirs - ours).elements())]
        for a, b in (sides, sides[::-1]):
            unknown, known = (
                [n for n in a if not isinstance(n, int)],
                product(n for n in a if isinstance(n, int)),
            )
            if len(unknown) == 1 and all(isinstance(n, int) for n in b):
                found[unknown[0]] = sympy.Integer(product(b) // known)
    return found


def finish(
    recorder: Recorder,
    results: Sequence[tuple[Node, ResultRole]],
    checks: Sequence[Node],
    slots: Sequence[tuple[int, int | None, str]],
    rows: str | None,
    numbers: Sequence[Any],
) -> tuple[Trace, Guards, Callable[[Any], Any]]:
    """Return the trace, its guards, and the renaming of sizes. `numbers` are those that the call leaves."""
    names = _names(recorder, rows)
    spelled = {old.name: new.name for old, new in names.items()}
    fixed = _equal_symbols(recorder) | _fixed_sizes(recorder)

    @cache
    def renamed(size: Any) -> Any:
        if not isinstance(size, sympy.Basic):
            return size
        size = recorder.shapes.simplify(size)
        while (simpler := sympy.sympify(size.xreplace(fixed))) != size:
            size = simpler
        size = size.xreplace(names)
        _check_computable([size])
        return plain(size)

    @cache
    def revalued(old: Value | None) -> Value | None:
        return old and Value(tuple(map(renamed, old.shape)), old.dtype)

    copies: dict[Node, Node] = {}

    def copied(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [copied(item) for item in arg]
        return copies[arg] if isinstance(arg, Node) else renamed(arg) if isinstance(arg, sympy.Basic) else arg

    live = ancestors([*(node for node, _ in results), *checks])
    used = {
        name
        for node in live
        for size in (*leaves(node.args), *(info(node).value or Value((), None)).shape)  # type: ignore[arg-type]
        if isinstance(size, sympy.Basic)
        for name in symbols(renamed(size))
    }
    measured = {name: at for name, at in recorder.measured.items() if spelled[name] in used}
    live |= ancestors(node for node, _ in measured.values())
    graph = Graph()
    for node in recorder.graph.nodes:
        if node in live and node.target is aten.alias.default:
            copies[node] = copies[operands(node)[0]]
        elif node in live:
            about = replace(info(node), value=revalued(info(node).value))
            kwargs = {key: copied(arg) for key, arg in node.kwargs.items()}
            copies[node] = add_node(graph, node.target, tuple(copied(node.args)), about, **kwargs)
    graph.output(tuple(copies[node] for node, _ in results))
    traced = Trace(
        graph,
        tuple(role for _, role in results),
        {spelled[name]: size for name, size in recorder.sizes.items()},
        recorder.constants,
        {spelled[name]: (copies[node], dim) for name, (node, dim) in measured.items()},
    )
    _check_computable(map(renamed, numbers))
    return traced, _guards(recorder, slots, spelled, fixed), renamed


def _torch_conditions(recorder: Recorder) -> list[sympy.Basic]:
    shapes = recorder.shapes
    checks = [check for checks in shapes.deferred_runtime_asserts.values() for check in checks]
    return [*(guard.expr for guard in shapes.guards), *(check.expr for check in checks)]


def _guards(
    recorder: Recorder, slots: Any, spelled: dict[str, str], substitutions: dict[sympy.Expr, sympy.Expr]
) -> Guards:
    conditions = [*_torch_conditions(recorder), *recorder.conditions]
    equal = [*recorder.shapes.replacements.items(), *substitutions.items()]
    conditions += [sympy.Eq(old, new, evaluate=False) for old, new in equal]
    for name in recorder.measured:  # each must be the kind of number that its symbol stands for
        example, measured = recorder.sizes[name], sympy.Symbol(name)
        if isinstance(example, float):
            conditions.append(sympy.Le(sympy.Abs(measured), sys.float_info.max))
        else:
            conditions.append(sympy.Ge(measured, 2) if example > 0 else sympy.Lt(measured, 0))
    _check_computable(conditions)
    late = {each for each in conditions if symbols(each) & recorder.measured.keys()}
    recording = Trace(recorder.graph, (), recorder.sizes, recorder.constants, recorder.measured)
    return Guards(
        tuple(slots),
        tuple(each for each in dict.fromkeys(conditions) if each not in late),
        tuple(each for each in dict.fromkeys(conditions) if each in late),
        dict(recorder.expected),
        needed_for([node for node, _ in recorder.expected], recording),
        recorder.measured,
        spelled,
    )


def _check_computable(expressions: Iterable[Any]) -> None:
    """Raise NotImplementedError now, while the call can still be traced with fixed sizes."""
    for expression in expressions:
        if isinstance(expression, sympy.Basic):
            compiled(expression)
