"""Turns a recording into a trace: live nodes only, with sizes in terms of the fewest symbols."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

import sympy
from torch.fx import Graph, Node

from fxshard.core import torch_private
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
from fxshard.core.sizes import Size, compiled, concrete, plain, product, symbol, symbols
from fxshard.frontend.trace.aliases import Tree
from fxshard.frontend.trace.filled_by_loops import join_writes
from fxshard.frontend.trace.guards import Guards, SymbolSource
from fxshard.frontend.trace.recorder import Recorder
from fxshard.frontend.trace.whole_chunks import define_arguments, defined, with_definitions


def _readable_symbols(recorder: Recorder, batch_symbol: str | None) -> dict[sympy.Symbol, sympy.Symbol]:
    """Return a new symbol for each of the recorder's. The one for the inputs' first dim is BATCH."""
    known = [old for old in torch_private.symbols_of(recorder.shapes) if old.name in recorder.sizes]
    batch = next((recorder.shapes.replace(old) for old in known if old.name == batch_symbol), None)
    names = {}
    for position, old in enumerate(known):
        example = recorder.sizes[old.name]
        if isinstance(example, float):
            names[old] = sympy.Symbol(f"number_{position}", real=True)
        elif example < 0:
            names[old] = sympy.Symbol(f"number_{position}", integer=True)
        else:
            names[old] = symbol(BATCH if old == batch else f"size_{position}")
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
        zeros = [factor for factor in factors if factor.free_symbols and not factor.is_positive]
        if len(zeros) != 1 or not zeros[0].is_polynomial():
            continue
        last = max(zeros[0].free_symbols, key=lambda unknown: order[unknown.name])
        slope = zeros[0].diff(last)
        if slope in (1, -1):
            solution = sympy.expand(last - zeros[0] * slope)
            solved = {old: new.xreplace({last: solution}) for old, new in solved.items()} | {last: solution}
    return solved


def _sizes_fixed_by_guards(recorder: Recorder) -> dict[sympy.Expr, sympy.Expr]:
    """Return the expressions that a guard pins to a number, such as a count of blocks that has to be 1."""
    fixed = {}
    for guard in torch_private.guards_of(recorder.shapes):
        if isinstance(guard, sympy.Eq):
            constant, rest = (guard.lhs - guard.rhs).as_coeff_Add()
            is_scaled = rest.is_Mul and rest.args[0].is_number
            if rest.is_integer and not rest.is_Add and not is_scaled:
                fixed[rest] = -constant
    return fixed


def _sizes_fixed_by_reshapes(recorder: Recorder) -> dict[sympy.Expr, sympy.Expr]:
    """Return the sizes that must be a certain number for a reshape to keep the count of elements."""

    def sizes_of(tensor: Value) -> Counter[Size]:
        return Counter(plain(recorder.shapes.simplify(sympy.sympify(size))) for size in tensor.shape)

    fixed = {}
    reshapes = recorder.graph.find_nodes(op="call_function", target=aten.reshape.default)
    for operand, result in {(value(operands(node)[0]), value(node)) for node in reshapes}:
        if 0 in concrete(operand.shape, recorder.sizes):  # any two empty shapes have as many elements
            continue
        before, after = sizes_of(operand), sizes_of(result)
        removed, added = list((before - after).elements()), list((after - before).elements())
        for side, other_side in ((removed, added), (added, removed)):
            unknown = [size for size in side if not isinstance(size, int)]
            if len(unknown) == 1 and all(isinstance(size, int) for size in other_side):
                known = product(size for size in side if isinstance(size, int))
                fixed[unknown[0]] = sympy.Integer(product(other_side) // known)
    return fixed


def finish(
    recorder: Recorder,
    results: Sequence[tuple[Node, ResultRole]],
    checks: Sequence[Node],
    symbol_sources: Sequence[SymbolSource],
    numbers: Sequence[object],
) -> tuple[Trace, Guards, Callable[[Size], Size]]:
    """Return the trace, its guards, and the function that gives a recorded size in the trace's symbols.

    `checks` are nodes that stay though nothing reads them. `numbers` are those that the call leaves behind.
    """
    batch_symbol = next((source.symbol for source in symbol_sources if source.dim == 0), None)
    if recorder.keeps_batch_symbol:  # The first input may be the images.
        batch_symbol = recorder.batch_symbol
    new_symbols = _readable_symbols(recorder, batch_symbol)
    trace_names = {old.name: new.name for old, new in new_symbols.items()}
    solved = _equal_symbols(recorder) | _sizes_fixed_by_guards(recorder) | _sizes_fixed_by_reshapes(recorder)
    solved |= {chunks: solved[count] for chunks, count in recorder.definitions.items() if count in solved}

    @cache
    def renamed(size: Size) -> Size:
        if not isinstance(size, sympy.Basic):
            return size
        size = recorder.shapes.simplify(size)
        while (simpler := sympy.sympify(size.xreplace(solved))) != size:
            size = simpler
        size = defined(recorder, size).xreplace(new_symbols)
        _check_computable([size])
        return plain(size)

    live = ancestors([*(node for node, _ in results), *checks])
    used = {name for node in live for size in _expressions_in(node) for name in symbols(renamed(size))}
    measured = {name: origin for name, origin in recorder.measured.items() if trace_names[name] in used}
    live |= ancestors(node for node, _ in measured.values())
    graph = Graph()
    copies = _copy_nodes([node for node in recorder.graph.nodes if node in live], graph, renamed)
    graph.output(tuple(copies[node] for node, _ in results))
    join_writes(graph)
    counts = {chunks.name for chunks in recorder.definitions} | recorder.loop_counts
    trace = Trace(
        graph,
        tuple(role for _, role in results),
        {trace_names[name]: size for name, size in recorder.sizes.items() if name not in counts},
        recorder.constants,
        {trace_names[name]: (copies[node], dim) for name, (node, dim) in measured.items()},
    )
    _check_computable(map(renamed, numbers))
    return trace, _guards(recorder, symbol_sources, trace_names, solved), renamed


def _expressions_in(node: Node) -> list[sympy.Basic]:
    """Return the symbolic sizes among a node's arguments and in its shape."""
    sizes = list(leaves([node.args, list(node.kwargs.values())]))
    if (result := info(node).value) is not None:
        sizes += result.shape
    return [size for size in sizes if isinstance(size, sympy.Basic)]


def _copy_nodes(nodes: Sequence[Node], graph: Graph, renamed: Callable[[Size], Size]) -> dict[Node, Node]:
    """Append the nodes to `graph` with their sizes renamed, and return the copy of each."""
    copies: dict[Node, Node] = {}

    @cache
    def renamed_value(old: Value | None) -> Value | None:
        return None if old is None else Value(tuple(map(renamed, old.shape)), old.dtype)

    def copied(arg: object) -> Tree:
        if isinstance(arg, list | tuple):
            return [copied(item) for item in arg]
        if isinstance(arg, Node):
            return copies[arg]
        return renamed(arg) if isinstance(arg, sympy.Basic) else arg

    for node in nodes:
        if node.target is aten.alias.default:  # it only carried strides; see `Recorder.laid_out`
            copies[node] = copies[operands(node)[0]]
        else:
            node_info = replace(info(node), value=renamed_value(info(node).value))
            if node_info.repeats != 1:
                node_info = replace(node_info, repeats=renamed(node_info.repeats))
            kwargs = {key: copied(arg) for key, arg in node.kwargs.items()}
            copies[node] = add_node(graph, node.target, tuple(copied(node.args)), node_info, **kwargs)
    return copies


def _torch_conditions(recorder: Recorder) -> list[sympy.Basic]:
    return torch_private.guards_of(recorder.shapes) + torch_private.runtime_asserts_of(recorder.shapes)


def _guards(
    recorder: Recorder,
    symbol_sources: Sequence[SymbolSource],
    trace_names: dict[str, str],
    solved: dict[sympy.Expr, sympy.Expr],
) -> Guards:
    """Collect what torch and the recorder have assumed, and the equations that removed symbols."""
    conditions = [*_torch_conditions(recorder), *recorder.conditions]
    equations = [*torch_private.replacements_of(recorder.shapes).items(), *solved.items()]
    conditions += [sympy.Eq(old, new, evaluate=False) for old, new in equations]
    conditions += [_is_like_example(sympy.Symbol(name), recorder.sizes[name]) for name in recorder.measured]
    conditions = [with_definitions(recorder, condition) for condition in conditions]
    _check_computable(conditions)
    on_inputs, on_measured = [], []
    for condition in dict.fromkeys(conditions):
        if symbols(condition) & recorder.measured.keys():
            on_measured.append(condition)
        else:
            on_inputs.append(condition)
    probed = [node for node, _ in (*recorder.expected, *recorder.measured.values())]
    probes = tuple(sorted(ancestors(probed)))
    for probe in probes:
        define_arguments(recorder, probe)
    return Guards(
        tuple(symbol_sources),
        tuple(on_inputs),
        tuple(on_measured),
        dict(recorder.expected),
        probes,
        recorder.measured,
        trace_names,
        recorder.trainable if recorder.depends_on_trainable else None,
    )


def _is_like_example(measured: sympy.Symbol, example: int | float) -> sympy.Basic:
    """Return the condition that a measured number is of its symbol's kind: finite, a size, or negative."""
    if isinstance(example, float):
        return sympy.Le(sympy.Abs(measured), sys.float_info.max)
    return sympy.Ge(measured, 2) if example > 0 else sympy.Lt(measured, 0)


def _check_computable(expressions: Iterable[object]) -> None:
    """Raise NotImplementedError now, while the call can still be traced with fixed sizes."""
    for expression in expressions:
        if isinstance(expression, sympy.Basic):
            compiled(expression)
