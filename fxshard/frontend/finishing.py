"""Turns a recording into a trace: live nodes only, with sizes in terms of the fewest symbols."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import sympy
from torch.fx import Graph, Node

from fxshard.core.graph import BATCH, Trace, Value, add_node, ancestors, aten, info, leaves, operands, value
from fxshard.core.sizes import plain, product, symbol, symbols
from fxshard.frontend.guards import Guards, needed_for
from fxshard.frontend.recorder import Recorder


def _names(recorder: Recorder, rows: str | None) -> dict[sympy.Symbol, sympy.Symbol]:
    """Readable symbols. The one that the inputs' first dimension came down to is the batch."""
    known = [each for each in recorder.shapes.var_to_range if each.name in recorder.sizes]
    batch = next((recorder.shapes.replace(each) for each in known if each.name == rows), None)
    return {each: symbol(BATCH if each == batch else f"size_{i}") for i, each in enumerate(known)}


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
        ours, theirs = (
            Counter(plain(recorder.shapes.simplify(sympy.sympify(n))) for n in each.shape) for each in pair
        )
        sides = [list((ours - theirs).elements()), list((theirs - ours).elements())]
        for a, b in (sides, sides[::-1]):
            unknown, known = (
                [n for n in a if not isinstance(n, int)],
                product(n for n in a if isinstance(n, int)),
            )
            if len(unknown) == 1 and all(isinstance(n, int) for n in b) and known:
                found[unknown[0]] = sympy.Integer(product(b) // known)
    return found


def finish(
    recorder: Recorder,
    results: Sequence[tuple[Node, str]],
    checks: Sequence[Node],
    slots: Sequence[tuple[int, int | None, str]],
    rows: str | None,
) -> tuple[Trace, Guards, Callable[[Any], Any]]:
    """Returns the trace, its guards, and the renaming of sizes."""
    names = _names(recorder, rows)
    spelled = {old.name: new.name for old, new in names.items()}

    fixed = _fixed_sizes(recorder)

    @cache
    def renamed(size: Any) -> Any:
        if not isinstance(size, sympy.Basic):
            return size
        size = recorder.shapes.simplify(size)
        while (simpler := sympy.sympify(size.xreplace(fixed))) != size:
            size = simpler
        return plain(size.xreplace(names))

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
        if node in live:
            about = replace(info(node), value=revalued(info(node).value))
            kwargs = {key: copied(arg) for key, arg in node.kwargs.items()}
            copies[node] = add_node(graph, node.target, tuple(copied(node.args)), about, **kwargs)
            if node.op == "placeholder":
                copies[node].meta["leaf"] = node.meta["leaf"]
    graph.output(tuple(copies[node] for node, _ in results))
    traced = Trace(
        graph,
        tuple(role for _, role in results),
        {spelled[name]: size for name, size in recorder.sizes.items()},
        recorder.constants,
        {spelled[name]: (copies[node], dim) for name, (node, dim) in measured.items()},
    )
    recording = Trace(recorder.graph, (), recorder.sizes, recorder.constants, recorder.measured)
    return traced, _guards(recorder, recording, slots, spelled), renamed


def _guards(recorder: Recorder, recording: Trace, slots: Any, spelled: dict[str, str]) -> Guards:
    shapes = recorder.shapes
    conditions = [guard.expr for guard in shapes.guards]
    conditions += [check.expr for checks in shapes.deferred_runtime_asserts.values() for check in checks]
    conditions += [sympy.Eq(old, new, evaluate=False) for old, new in shapes.replacements.items()]
    conditions += [sympy.Ge(sympy.Symbol(name), 2) for name in recorder.measured]
    late = {each for each in conditions if symbols(each) & recorder.measured.keys()}
    return Guards(
        tuple(slots),
        tuple(each for each in dict.fromkeys(conditions) if each not in late),
        tuple(late),
        dict(recorder.expected),
        needed_for([node for node, _ in recorder.expected], recording),
        recorder.measured,
        spelled,
    )
