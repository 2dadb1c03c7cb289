"""Finds the factors, such as a layer's heads, along which several weights can be sharded together.

One walk over the trace unifies the dims that each op's rule labels alike, and notes what sharding each dim
would send. The result is advice on what is cheap. The numbers never depend on it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import (
    ResultRole,
    Stored,
    Trace,
    aten,
    info,
    named,
    nominal_elements,
    operands,
    result_shape,
    results,
    shape,
)
from fxshard.passes.experts import next_expert_layer, stored_weight
from fxshard.passes.factors import (
    Dim,
    DimClasses,
    concatenation_of,
    factors,
    find,
    product_of,
    regroup,
    reshaped,
    section,
    terms,
    unify,
)
from fxshard.passes.op_table import Label, is_grouped, rule_of
from fxshard.passes.op_table.rules import EXPERT, TABLE_ROW

# Traffic, in multiples of a tensor's size. A gather inside the graph leads to sharded ops again, whose
# gradient takes an all-reduce.
_ALL_GATHER, _ALL_REDUCE = 1, 2
_GATHER_AND_SHARD_AGAIN = _ALL_GATHER + _ALL_REDUCE
_BATCHED_PRODUCTS = (aten.matmul.default, aten.einsum.default)


@dataclass(frozen=True)
class Use:
    """One term of one dim of a weight, in which a factor appears."""

    weight: str
    dim: int
    term: int
    elements: int  # of the weight that the term spans


@dataclass(eq=False)
class ShardableFactor:
    """A factor of some weights' dims, with what sharding it saves and costs."""

    factor: Dim
    uses: list[Use] = field(default_factory=list)
    traffic: float = 0  # the elements that are sent for a call of nominal size
    sums: bool = False  # A matrix product sums over it, so its result is not gathered.
    kind: str = "width"  # heads, experts, rows (of a table) or width
    group: Dim | None = None  # the query heads of one key head, which can go to different ranks

    @property
    def size(self) -> int:
        return self.factor.size * (self.group.size if self.group else 1)


@dataclass(frozen=True)
class FactorAnalysis:
    """The factors of a trace's weights."""

    factors: tuple[ShardableFactor, ...]
    dims: dict[str, list[Dim]]  # of each weight


class _Traffic(NamedTuple):
    """What sharding a dim would send at one place in the graph."""

    dim: Dim
    elements: float
    is_matrix_product: bool = False


def analyse_factors(trace: Trace) -> FactorAnalysis:
    walk = _Walk()
    for node in trace.graph.nodes:
        if node.op == "get_attr" and info(node).stored is Stored.WEIGHT:
            walk.dims[node] = walk.weight_dims(node)
        elif node.op == "call_function" and not info(node).parameter_free:
            walk.dims[node] = walk.restructure(node) or walk.follow_rule(node)
    for result, role in zip(results(trace.graph), trace.roles):
        if role is not ResultRole.CACHE:
            for dim in range(len(shape(result))):
                walk.needs_whole(result, dim, _ALL_GATHER)
    shardable = _shardable_factors(walk)
    _group_heads(walk, shardable)
    return FactorAnalysis(tuple(shardable.values()), walk.weights)


def _elements(node: Node) -> int:
    """Return the elements that a node gives in a call of nominal size, over all turns of its loop."""
    return nominal_elements((*shape(node), info(node).repeats))


class _Walk:
    """What the walk over a trace has learned so far."""

    def __init__(self) -> None:
        self.classes = DimClasses()
        self.dims: dict[Node, list[Dim]] = {}  # of the weights' reads, and of all that depends on them
        self.weights: dict[str, list[Dim]] = {}
        self.traffic: list[_Traffic] = []
        self.kinds: list[tuple[Dim, str]] = []
        self.unshardable: set[tuple[str, int]] = set()  # the weights' dims that their own op needs whole

    def dims_of(self, node: Node) -> list[Dim]:
        """Return a node's dims. Every rank has a parameter-free tensor whole, so its dims are always new."""
        return self.dims.get(node) or [self.classes.new(size) for size in result_shape(node)]

    def weight_dims(self, read: Node) -> list[Dim]:
        return self.weights.setdefault(str(read.target), self.dims_of(read))

    def needs_whole(self, x: Node, dim: int, cost: int = _GATHER_AND_SHARD_AGAIN) -> None:
        """Note that a dim of a tensor would have to be gathered if it were sharded."""
        if info(x).stored is Stored.WEIGHT:
            self.unshardable.add((str(x.target), dim))
        elif weight_dim := self._viewed_weight_dim(x, dim):
            self.unshardable.add(weight_dim)
        elif x in self.dims and info(x).value and shape(x)[dim] != 1:
            self.traffic.append(_Traffic(self.dims[x][dim], cost * _elements(x)))

    def _viewed_weight_dim(self, x: Node, dim: int) -> tuple[str, int] | None:
        """Return the weight and its dim, if `x` only reshapes that weight and leaves the dim as it is."""
        read = x
        while read.target is aten.reshape.default:
            (read,) = operands(read)
        if info(read).stored is not Stored.WEIGHT or self.dims[x][dim].size == 1:
            return None
        same = (index for index, own in enumerate(self.dims[read]) if find(own) is find(self.dims[x][dim]))
        return next(((str(read.target), index) for index in same), None)

    def restructure(self, node: Node) -> list[Dim] | None:
        """Return the dims of an op that makes a dim out of others, and None for any other op."""
        if node.target is aten.reshape.default and 0 not in shape(node):
            (source,) = operands(node)
            new_dims, mixed = reshaped(self.classes, self.dims_of(source), shape(node))
            elements = _GATHER_AND_SHARD_AGAIN * _elements(source)
            self.traffic += [_Traffic(factor, elements) for factor in mixed]
            return new_dims
        if node.target is aten.cross_entropy_loss.default and len(shape(operands(node)[0])) == 2:
            return self.dims_of(node) or [self.classes.new(1)]  # Sharded classes cost it almost nothing.
        if node.target is not aten.slice.Tensor and node.target is not aten.cat.default:
            return None
        dim = named(node)["dim"]
        if not all(isinstance(shape(x)[dim], int) for x in operands(node)):
            return None
        if node.target is aten.cat.default and sum(shape(x)[dim] for x in operands(node)) != shape(node)[dim]:
            return None  # It joins the results of a folded loop.
        parts = [self.dims_of(x)[dim] for x in operands(node) if shape(x)[dim] != 0]
        if not parts:
            return None
        new_dim = concatenation_of(parts) if node.target is aten.cat.default else self._slice(node, parts[0])
        if new_dim is None:
            return None
        new_dims = self.follow_rule(node, restructured_dim=dim)
        new_dims[dim] = new_dim
        return new_dims

    def _slice(self, node: Node, dim: Dim) -> Dim | None:
        _, _, start, stop, step = named(node).values()
        if not all(isinstance(bound, int) for bound in (start, stop, step)):
            return None
        if step == 1:
            return section(dim, start, stop) if start < stop else None
        if dim.size % step or start >= step or stop != dim.size:
            return None
        (strided, _), mixed = regroup(self.classes, [dim], [dim.size // step, step])
        return None if mixed else strided

    def follow_rule(self, node: Node, restructured_dim: int | None = None) -> list[Dim]:
        """Unify the operands' dims that have one label, and return the result's dims."""
        rule, grouped = rule_of(node), is_grouped(node)
        by_label: dict[Label | None, Dim] = {}
        for position, x in enumerate(operands(node)):
            if x not in self.dims:
                continue
            labels = rule.operands[position] if rule else (None,) * len(result_shape(x))
            for index, (label, dim) in enumerate(zip(labels, self.dims[x])):
                if grouped and position in (1, 2) and index == len(labels) - 3:
                    # The query's heads are the key's heads, times the size of a group.
                    label, dim = index, product_of([dim, self.classes.new(shape(node)[index] // dim.size)])
                if label is None:
                    if index != restructured_dim:
                        self.needs_whole(x, index)
                elif not unify(by_label.setdefault(label, dim), dim):
                    self.needs_whole(x, index)
        if rule is None:
            return self.dims_of(node)
        self._note_kind(node, by_label)
        for label, dim in by_label.items():
            if label in rule.summed and not (label == EXPERT and self._rows_stay_routed(node)):
                elements = _ALL_REDUCE * _elements(node)
                self.traffic.append(_Traffic(dim, elements, is_matrix_product=len(operands(node)) > 1))
        return [
            by_label.get(label) or self.classes.new(n) for label, n in zip(rule.result, result_shape(node))
        ]

    def _rows_stay_routed(self, node: Node) -> bool:
        """Unify a layer's experts with those of the next layer, and return whether that was possible."""
        next_layer = next_expert_layer(node) if node.target is ops.expert_linear else None
        next_weight = stored_weight(operands(next_layer)[2]) if next_layer else None
        if next_weight is None:
            return False
        next_experts = self.weight_dims(next_weight.read)[next_weight.dims[0]]
        return unify(self.dims_of(operands(node)[2])[0], next_experts)

    def _note_kind(self, node: Node, by_label: dict[Label | None, Dim]) -> None:
        label: Label
        if node.target is ops.expert_linear:
            label, kind = EXPERT, "experts"
        elif node.target is aten.embedding.default:
            label, kind = TABLE_ROW, "rows"
        elif node.target in (aten.scaled_dot_product_attention.default, aten.softmax.int):
            label, kind = len(shape(node)) - 3, "heads"
        elif node.target in _BATCHED_PRODUCTS:
            self._note_heads_of_product(node, by_label)
            return
        else:
            return
        if label in by_label:
            self.kinds.append((by_label[label], kind))

    def _note_heads_of_product(self, node: Node, by_label: dict[Label | None, Dim]) -> None:
        """Linear attention has no softmax. Its heads are what a product of activations is batched over."""
        rule = rule_of(node)
        if rule and len(shape(node)) > 3 and not any(map(stored_weight, operands(node))):
            shared = [label for label in by_label if all(label in x for x in (*rule.operands, rule.result))]
            self.kinds += [(by_label[label], "heads") for label in shared]


def _shardable_factors(walk: _Walk) -> dict[Dim, ShardableFactor]:
    """Return the plain factors of the weights' dims, each with its uses, its traffic and its kind."""
    shardable: dict[Dim, ShardableFactor] = {}
    for name, dims in walk.weights.items():
        weight_elements = math.prod(dim.size for dim in dims)
        for index, dim in enumerate(dims):
            if weight_elements == 0 or (name, index) in walk.unshardable:
                continue
            for number, term in enumerate(terms(dim)):
                elements = math.prod(factor.size for factor in term) * weight_elements // dim.size
                for factor in term:
                    shardable.setdefault(factor, ShardableFactor(factor)).uses.append(
                        Use(name, index, number, elements)
                    )

    @cache
    def within(dim: Dim) -> set[ShardableFactor]:
        return {shardable[factor] for term in terms(dim) for factor in term if factor in shardable}

    for traffic in walk.traffic:
        for affected in within(find(traffic.dim)):
            affected.traffic += traffic.elements
            affected.sums |= traffic.is_matrix_product
    for dim, kind in walk.kinds:
        for affected in within(find(dim)):
            affected.kind = kind
    return shardable


def _group_heads(walk: _Walk, shardable: dict[Dim, ShardableFactor]) -> None:
    """Treat heads that are made of two factors as one, if the inner one never appears without the outer."""
    outer_neighbours: dict[Dim, set[Dim | None]] = defaultdict(set)  # by the inner factor
    for dim, kind in walk.kinds:
        fixed = [factor for factor in factors(dim) if isinstance(factor.size, int)]
        if kind == "heads" and len(fixed) == 2 and all(factor in shardable for factor in fixed):
            outer_neighbours[fixed[1]].add(fixed[0])
    if not outer_neighbours:
        return
    # The expand that repeats the key heads is the one place where the inner factor is a dim by itself.
    all_dims = {
        find(dim)
        for node, dims in walk.dims.items()
        if node.target is not aten.expand.default
        for dim in dims
    }
    for dim in all_dims:
        previous = None
        for factor in factors(dim):
            if factor in outer_neighbours:
                outer_neighbours[factor].add(previous)
            previous = factor
    for inner, (outer, *others) in outer_neighbours.items():
        if outer and not others:
            shardable[outer].group = inner
