"""Builds the graph of one rank of a context group, and gives each traced tensor divided or whole."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Graph, Node
from torch.fx.node import Target

from fxshard.core import ops
from fxshard.core.context_collectives import ContextGroup
from fxshard.core.graph import (
    ALL_ROWS,
    BATCH,
    HELD,
    TAKE_A_SHAPE,
    Arg,
    Info,
    Value,
    add_node,
    aten,
    info,
    may_draw,
    op_name_for_users,
    operands,
    shape,
    substitute,
    value,
)
from fxshard.core.mesh import MeshAxis
from fxshard.core.positions import FIRST_OWN, OWN
from fxshard.core.reshards import reshard_between
from fxshard.core.sharding import Partial, PartialGrad, Replicate, Sharding, SymbolicShard, through_reshape
from fxshard.core.sizes import Size, product, ratio, symbol, symbols
from fxshard.passes.op_table import Label, Labels, Rule, rule_of

# How a tensor that is not divided lies on a context group.
WHOLE, WITH_WHOLE_GRADIENT, SUMMAND = PartialGrad(MeshAxis.CP), Replicate(MeshAxis.CP), Partial(MeshAxis.CP)


class Divided(NamedTuple):
    """Dim `dim` has the size `outer * length * inner`, and each rank has its own positions of the length."""

    dim: int
    length: Size
    inner: Size = 1


class Gather(NamedTuple):
    """An op that can't work on a rank's own positions, so that every rank is sent all of them."""

    op: str
    module: str


def can_divide(rule: Rule, label: Label | None) -> bool:
    """Return whether an op runs on some positions of a label with its arguments as they are."""
    is_an_argument = rule.size_argument is not None and rule.size_argument[1] == label
    return label is not None and label not in rule.special and not is_an_argument


class ContextBuilder:
    """Holds the new graph, and what became of each traced node.

    `fixed_lengths` are the numbers that count positions, and `undivided` the lengths that stay whole.
    """

    def __init__(self, cp: int, fixed_lengths: frozenset[int], undivided: frozenset[Size]) -> None:
        self.graph, self.group = Graph(), ContextGroup(cp)
        self.copies: dict[Node, Node] = {}
        self.divided: dict[Node, Divided] = {}  # for the traced nodes whose copies are not whole
        self.lengths: dict[Size, int] = {}  # each with the number of its symbols
        self.gathers: dict[Gather, None] = {}
        self._fixed_lengths, self._undivided = fixed_lengths, undivided
        self._other_forms: dict[tuple[Node, Divided | None], Node] = {}

    # Sizes.

    def is_length(self, size: Size) -> bool:
        """Return whether a size counts positions that may be divided. Rows are not, nor a tower's spans."""
        if size in self._undivided:
            return False
        if isinstance(size, int):
            return size in self._fixed_lengths and size >= self.group.cp
        return not any(name in (BATCH, ALL_ROWS) or name.startswith(HELD) for name in symbols(size))

    def own(self, length: Size, prefix: str = OWN) -> Size:
        """Return the symbol for the count of a rank's positions, or for where they start."""
        return symbol(f"{prefix}{self.lengths.setdefault(length, len(self.lengths))}")

    def own_value(self, whole: Value, part: Divided) -> Value:
        sizes = list(whole.shape)
        sizes[part.dim] = product((ratio(sizes[part.dim], part.length), self.own(part.length)))
        return Value(tuple(sizes), whole.dtype)

    # Adding nodes.

    def record(self, node: Node, copy: Node, part: Divided | None = None) -> None:
        self.copies[node] = copy
        if part:
            self.divided[node] = part

    def copy(self, node: Node, inputs: Sequence[Node], part: Divided | None = None) -> Node:
        """Add a traced node's op with other operands, on which it gives that part of its result."""
        remaining, node_info = iter(inputs), info(node)
        args = list(substitute(node.args, lambda _: next(remaining)))
        if part and node_info.value:
            own = self.own_value(node_info.value, part)
            node_info = replace(node_info, value=own)
            if node.target in TAKE_A_SHAPE:
                args[1] = list(own.shape)
            elif node.target is aten.full.default:
                args[0] = list(own.shape)
        return add_node(self.graph, node.target, tuple(args), node_info, **node.kwargs)

    def call(
        self, target: Target, args: tuple[Arg, ...], result: Value, module: str, /, **kwargs: Arg
    ) -> Node:
        """Add an op that the trace does not have."""
        inputs = [info(arg) for arg in args if isinstance(arg, Node)]
        is_free = all(operand.parameter_free for operand in inputs)
        return add_node(
            self.graph, target, args, Info(result, module, is_free, repeats=inputs[0].repeats), **kwargs
        )

    def view(self, target: Target, args: tuple[Arg, ...], result: Value) -> Node:
        """Add an op that shares the memory of its first argument."""
        view_info = replace(info(args[0]), value=result, alias=True, stored=None, leaf=None, exchange=None)
        return add_node(self.graph, target, args, view_info)

    def reshard(
        self,
        x: Node,
        have: Sharding,
        want: Sharding,
        settings: tuple[Arg, ...] = (),
        result: Value | None = None,
    ) -> Node:
        """Add the table's step from one sharding to another. By default its result is like its operand."""
        reshard, result = reshard_between(have, want), result or value(x)
        if reshard.is_view:
            return self.view(reshard.target, (x, *settings), result)
        return self.call(reshard.target, (x, *settings, self.group), result, info(x).module)

    def sharding(self, part: Divided) -> SymbolicShard:
        return SymbolicShard.even(*part, self.group.cp, MeshAxis.CP)

    # A traced node in the forms that ops ask for.

    def gathered(self, node: Node, start: Size, count: Size) -> Node:
        """Add a gather of some positions of a divided node."""
        part, sizes = self.divided[node], list(shape(node))
        outer, _, inner = dim_sizes = self._dim_sizes(node)
        sizes[part.dim] = product((outer, count, inner))
        settings, result = (part.dim, dim_sizes, start, count), Value(tuple(sizes), value(node).dtype)
        return self.reshard(self.copies[node], self.sharding(part), WHOLE, settings, result)

    def gathered_result(self, node: Node) -> Node:
        """Add a gather of a divided node that the graph returns."""
        part = self.divided[node]
        settings = part.dim, self._dim_sizes(node)
        return self.reshard(
            self.copies[node], self.sharding(part), WITH_WHOLE_GRADIENT, settings, value(node)
        )

    def _dim_sizes(self, node: Node) -> list[Size]:
        """Return (outer, length, inner) of a divided node."""
        dim, length, inner = self.divided[node]
        return [ratio(shape(node)[dim], product((length, inner))), length, inner]

    def copy_of(self, node: Node) -> Node:
        """Return a traced node with all of its positions."""
        if node not in self.divided:
            return self.copies[node]
        if (node, None) not in self._other_forms:
            self._other_forms[node, None] = self.gathered(node, 0, self.divided[node].length)
        return self._other_forms[node, None]

    def whole_for(self, user: Node, node: Node) -> Node:
        """Return `copy_of` a node, and note it if the user is the first to need it gathered."""
        if node in self.divided and (node, None) not in self._other_forms:
            self.gathers[Gather(op_name_for_users(user.target), info(user).module)] = None
        return self.copy_of(node)

    def part_for(self, user: Node, node: Node, part: Divided) -> Node:
        """Return the rank's own positions of a traced node."""
        if self.divided.get(node) == part:
            return self.copies[node]
        if (node, part) not in self._other_forms:
            own = self._computed_part(node, part) or self._sliced(self.whole_for(user, node), part)
            self._other_forms[node, part] = own
        return self._other_forms[node, part]

    def operands_along(
        self, node: Node, by_operand: Sequence[Labels], label: Label, part: Divided
    ) -> list[Node]:
        """Return a node's operands, divided in the dims that have a label."""
        return [
            self.part_for(node, x, part._replace(dim=labels.index(label)))
            if label in labels
            else self.whole_for(node, x)
            for x, labels in zip(operands(node), by_operand)
        ]

    def _computed_part(self, node: Node, part: Divided) -> Node | None:
        """Compute a parameter-free tensor for the own positions alone, so that no rank has a whole mask."""
        if node.op != "call_function" or not info(node).parameter_free:
            return None
        inputs = operands(node)
        if may_draw(node.target, node.args, node.kwargs) or any(info(x).value is None for x in inputs):
            return None
        if node.target is aten.full.default:
            return self.copy(node, [], part)
        if node.target is aten.reshape.default:
            source = reshaped(part, shape(node), shape(inputs[0]))
            return self.copy(node, [self.part_for(node, inputs[0], source)], part) if source else None
        rule = rule_of(node)
        if rule is None or (label := rule.result[part.dim]) is None or not can_divide(rule, label):
            return None
        return self.copy(node, self.operands_along(node, rule.operands, label, part), part)

    def _sliced(self, whole: Node, part: Divided) -> Node:
        dim, length, inner = part
        start, own = self.own(length, FIRST_OWN), self.own_value(value(whole), part)
        stop, outer = start + self.own(length), ratio(shape(whole)[dim], product((length, inner)))
        if outer == 1:
            return self.view(aten.slice.Tensor, (whole, dim, start * inner, stop * inner, 1), own)
        args = whole, dim, [outer, length, inner], [[start, stop]]
        return self.call(ops.take, args, own, info(whole).module)


def reshaped(part: Divided, before: tuple[Size, ...], after: tuple[Size, ...]) -> Divided | None:
    """Return where a reshape puts the positions, or None if it cuts them up."""
    place = through_reshape(before, after, *part)
    return Divided(place[0], part.length, place[1]) if place else None
