"""Finds a graph's axes: the factors, such as a layer's heads, along which its weights can be cut together.

The result is advice on what is cheap. The numbers never depend on it.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import ResultRole, Stored, Trace, aten, info, nominal_elements, operands, shape
from fxshard.passes.experts import next_expert_layer, stored_weight
from fxshard.passes.factors import Dim, factors, find, joined, regroup, section, terms, times, unify
from fxshard.passes.rules import Rule, is_grouped, result_shape, rule_of


@dataclass(frozen=True)
class Use:
    """One term of one dimension of a weight."""

    weight: str
    dim: int
    term: int
    elements: int  # of the weight that the term spans


@dataclass(eq=False)
class ShardableFactor:
    factor: Dim
    uses: list[Use] = field(default_factory=list)
    traffic: float = 0  # elements sent in a forward pass of nominal size
    sums: bool = False  # a matrix product sums over it, so its result is not gathered
    kind: str = "width"  # heads, experts, rows (of a table) or width
    group: Dim | None = None  # the query heads of a key head, which can be dealt singly

    @property
    def size(self) -> int:
        return self.factor.size * (self.group.size if self.group else 1)


@dataclass(frozen=True)
class FactorAnalysis:
    axes: tuple[ShardableFactor, ...]
    dims: dict[str, list[Dim]]  # of each weight


class _Analysis:
    def __init__(self) -> None:
        self.dims: dict[Node, list[Dim]] = {}
        self.weights: dict[str, list[Dim]] = {}
        self.costs: list[tuple[Dim, float, bool]] = []  # what a cut of the dimension would send here
        self.kinds: list[tuple[Dim, str]] = []
        self.pinned: set[tuple[str, int]] = set()  # weights' dimensions that their own op needs whole

    def of(self, x: Node) -> list[Dim]:
        """Any rank can cut a tensor that depends on no weight, so it ties nothing together."""
        return self.dims.get(x) or [Dim(size) for size in result_shape(x)]

    def gathered(self, x: Node, dim: int, times: int = 3) -> None:
        """Inside the graph, a gather leads to split ops again, whose gradient takes an all-reduce."""
        if info(x).stored is Stored.WEIGHT:
            self.pinned.add((str(x.target), dim))
        elif x in self.dims and info(x).value and shape(x)[dim] != 1:
            self.costs.append((self.dims[x][dim], times * nominal_elements(shape(x)), False))


def analyse_factors(trace: Trace) -> FactorAnalysis:
    found = _Analysis()
    for node in trace.graph.nodes:
        if node.op == "output":
            for x, role in zip(node.args[0], trace.roles):
                for dim in range(len(shape(x)) if role is not ResultRole.CACHE else 0):
                    found.gathered(x, dim, 1)
        elif info(node).stored is Stored.WEIGHT:
            found.dims[node] = found.weights.setdefault(node.target, found.of(node))
        elif node.op == "call_function" and not info(node).parameter_free:
            found.dims[node] = _structural(found, node) or _by_rule(found, node, rule_of(node))
    return FactorAnalysis(_collect(found), found.weights)


def _structural(found: _Analysis, node: Node) -> list[Dim] | None:
    """The ops that make a dimension out of others."""
    x = operands(node)[0] if node.all_input_nodes else node
    if node.target is aten.reshape.default and 0 not in shape(node):
        made, lost = regroup(found.of(x), shape(node))
        found.costs += [(factor, 3 * nominal_elements(shape(x)), False) for factor in lost]
        return made
    if node.target is aten.cross_entropy_loss.default and len(shape(x)) == 2:
        return found.of(node) or [Dim(1)]  # works on cut classes, at almost no cost
    if node.target not in (aten.slice.Tensor, aten.cat.default):
        return None
    dim, *span = node.args[1:]  # type: ignore[misc]
    assert isinstance(dim, int)
    if not all(isinstance(n, int) for n in (*span, *(shape(each)[dim] for each in operands(node)))):
        return None
    parts = [found.of(each)[dim] for each in operands(node) if shape(each)[dim]]
    along = _sliced(parts[0], *span) if span and parts else joined(parts) if parts else None  # type: ignore[arg-type]
    if along is None:
        return None
    made = _by_rule(found, node, rule_of(node), spared=dim)
    made[dim] = along
    return made


def _sliced(dim: Dim, start: int, stop: int, step: int) -> Dim | None:
    if step == 1:
        return section(dim, start, stop) if start < stop else None
    if dim.size % step or start >= step or stop != dim.size:
        return None
    (strided, _), lost = regroup([dim], [dim.size // step, step])
    return None if lost else strided


def _by_rule(found: _Analysis, node: Node, rule: Rule | None, spared: int | None = None) -> list[Dim]:
    xs = operands(node)
    by_label: dict[Any, Dim] = {}
    grouped = is_grouped(node)
    for i, x in enumerate(xs):
        if x not in found.dims:
            continue
        labels = rule.operands[i] if rule else (None,) * len(result_shape(x))
        for dim, label in enumerate(labels):
            own = found.dims[x][dim]
            if grouped and i in (1, 2) and dim == len(labels) - 3:
                label, own = dim, times([own, Dim(shape(node)[dim] // own.size)])
            if label is None:
                if dim != spared:
                    found.gathered(x, dim)
            elif not unify(by_label.setdefault(label, own), own):
                found.gathered(x, dim)
    if rule is None:
        return found.of(node)
    _note_kinds(found, node, by_label)
    for label in rule.summed & by_label.keys():
        if label != "expert" or not _joins_experts(found, node):
            found.costs.append((by_label[label], 2 * nominal_elements(shape(node)), len(xs) > 1))
    return [by_label.get(label) or Dim(size) for label, size in zip(rule.result, result_shape(node))]


def _joins_experts(found: _Analysis, node: Node) -> bool:
    following = next_expert_layer(node)
    source = following and stored_weight(operands(following)[2])
    if not source:
        return False
    dims = found.weights.setdefault(str(source[0].target), found.of(source[0]))
    return unify(found.of(operands(node)[2])[0], dims[source[1][0]])


def _note_kinds(found: _Analysis, node: Node, by_label: dict[Any, Dim]) -> None:
    attends = node.target in (aten.scaled_dot_product_attention.default, aten.softmax.int)
    label, kind = {ops.expert_linear: ("expert", "experts"), aten.embedding.default: ("row", "rows")}.get(
        node.target, (len(result_shape(node)) - 3 if attends else None, "heads")
    )
    if label in by_label:
        found.kinds.append((by_label[label], kind))


def _collect(found: _Analysis) -> tuple[ShardableFactor, ...]:
    axes: dict[Dim, ShardableFactor] = {}
    for name, dims in found.weights.items():
        total = 1
        for dim in dims:
            total *= dim.size
        for i, dim in enumerate(dims):
            for j, term in enumerate(terms(dim) if (name, i) not in found.pinned and total else ()):
                share = times(term).size * total // dim.size if term else 0
                for factor in term:
                    axes.setdefault(factor, ShardableFactor(factor)).uses.append(Use(name, i, j, share))

    @cache
    def within(dim: Dim) -> set[ShardableFactor]:
        return {axes[factor] for term in terms(dim) for factor in term if factor in axes}

    for dim, elements, sums in found.costs:
        for axis in within(find(dim)):
            axis.traffic += elements
            axis.sums |= sums
    for dim, kind in found.kinds:
        for axis in within(find(dim)):
            axis.kind = kind
    _find_groups(found, axes)
    return tuple(axes.values())


def _find_groups(found: _Analysis, axes: dict[Dim, ShardableFactor]) -> None:
    """Heads made of two factors are one axis, if the inner factor never appears without the outer."""
    pairs: dict[Dim, set[Dim]] = defaultdict(set)
    for dim, kind in found.kinds:
        fixed = [factor for factor in factors(dim) if isinstance(factor.size, int)]
        if kind == "heads" and len(fixed) == 2 and all(factor in axes for factor in fixed):
            pairs[fixed[1]].add(fixed[0])
    seen = {
        find(dim)
        for node, dims in found.dims.items()
        if node.target is not aten.expand.default
        for dim in dims
    }
    for dim in seen if pairs else ():
        chain = factors(dim)
        for before, factor in zip([None, *chain], chain):
            if factor in pairs:
                pairs[factor].add(before)  # type: ignore[arg-type]
    for inner, (outer, *others) in pairs.items():
        if not others:
            axes[outer].group = inner
