"""Context parallelism: from a graph for whole sequences to the one that each rank of a context group runs.

A tensor is divided, so that each rank has its own positions, or whole on every rank. An op that can't work on
some positions has them gathered, so any graph gives the right numbers. All results are whole.
"""

from dataclasses import dataclass, replace

import sympy
from torch.fx import Node

from fxshard.core.graph import Trace, aten, drop_dead, info, operands, results, shape
from fxshard.core.positions import CP_RANK, FIRST_OWN, OWN, context_sizes
from fxshard.core.sizes import Size, Sizes, evaluate, plain, symbol
from fxshard.passes.context.builder import WHOLE, WITH_WHOLE_GRADIENT, ContextBuilder, Gather
from fxshard.passes.context.by_rule import by_rule
from fxshard.passes.context.special_ops import special_op
from fxshard.passes.gradients import may_require_grad
from fxshard.passes.once import once_per_trace
from fxshard.passes.op_table import has_own_backward

__all__ = ["ContextDivided", "Gather", "divide_context", "short_lengths"]


@dataclass(frozen=True)
class ContextDivided:
    """The graph of one rank of a context group."""

    trace: Trace
    cp: int
    lengths: tuple[Size, ...]  # that are divided, in the order of their symbols' numbers
    gathers: tuple[Gather, ...]

    def sizes_of(self, cp_rank: int, sizes: Sizes) -> dict[str, int]:
        """Return a rank's values of the symbols that this pass adds, given those of the others."""
        return context_sizes([evaluate(length, sizes) for length in self.lengths], self.cp, cp_rank)

    def is_even(self, sizes: Sizes) -> bool:
        """Return whether all ranks have as many positions."""
        return not any(evaluate(length, sizes) % self.cp for length in self.lengths)


def divide_context(trace: Trace, cp: int, undivided: frozenset[Size] = frozenset()) -> ContextDivided:
    """Return the graph in which `cp` ranks divide all lengths but the `undivided`."""
    return _rewrite_graph(trace, cp, undivided)


def short_lengths(trace: Trace, cp: int, sizes: Sizes) -> frozenset[Size]:
    """Return the lengths that must stay undivided in a call, since some rank would have no position."""
    short: frozenset[Size] = frozenset()
    while more := {x for x in divide_context(trace, cp, short).lengths if evaluate(x, sizes) < cp}:
        short |= more
    return short


@once_per_trace
def _rewrite_graph(trace: Trace, cp: int, undivided: frozenset[Size]) -> ContextDivided:
    builder = ContextBuilder(cp, _fixed_lengths(trace), undivided)
    *nodes, _ = trace.graph.nodes
    for node in nodes:
        is_dividable = node.op == "call_function" and not info(node).parameter_free
        if not (is_dividable and (special_op(builder, node) or by_rule(builder, node))):
            builder.record(node, _whole(builder, node, trace.grad))
    builder.graph.output(tuple(_result(builder, node, trace.grad) for node in results(trace.graph)))
    drop_dead(builder.graph)

    priced: dict[str, Size] = {CP_RANK: 0}  # The first rank has the most positions.
    for length, number in builder.lengths.items():
        most = plain(sympy.ceiling((length - sympy.S.Half) / cp))  # The half keeps floats from rounding up.
        priced |= {f"{OWN}{number}": most, f"{FIRST_OWN}{number}": 0}
    sizes = trace.sizes | {name: evaluate(size, trace.sizes) for name, size in priced.items()}
    own = replace(trace, graph=builder.graph, sizes=sizes, measured={}, estimated=trace.estimated | priced)
    return ContextDivided(own, cp, tuple(builder.lengths), tuple(builder.gathers))


def _fixed_lengths(trace: Trace) -> frozenset[int]:
    """Return the lengths that are no symbols, as of an image's patches. They show in attention."""
    fused = trace.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    scores = map(shape, trace.graph.find_nodes(op="call_function", target=aten.softmax.int))
    lengths = [shape(node)[-2] for node in fused]
    lengths += [size[-1] for size in scores if len(size) > 2 and size[-2] == size[-1]]
    return frozenset(length for length in lengths if isinstance(length, int))


def _counted_once(builder: ContextBuilder, x: Node) -> Node:
    if not may_require_grad(x):
        return x
    return builder.reshard(x, WHOLE, WITH_WHOLE_GRADIENT, (symbol(CP_RANK),))


def _whole(builder: ContextBuilder, node: Node, grad: bool) -> Node:
    """Add an op on whole tensors.

    A backward pass of the op's own may clip, normalise or add to the gradient, so no summand will do for it,
    not even zeros. Every rank runs it on the whole gradient, and the first passes on what it gives.
    """
    inputs = [builder.whole_for(node, x) for x in operands(node)]
    if not (grad and has_own_backward(node)):
        return builder.copy(node, inputs)
    once = {x: _counted_once(builder, x) for x in inputs}
    copy = builder.copy(node, [once[x] for x in inputs])
    if not may_require_grad(copy):
        return copy
    return builder.reshard(copy, WITH_WHOLE_GRADIENT, WHOLE)


def _result(builder: ContextBuilder, node: Node, grad: bool) -> Node:
    if node in builder.divided:
        return builder.gathered_result(node)
    whole = builder.copies[node]
    return _counted_once(builder, whole) if grad else whole
