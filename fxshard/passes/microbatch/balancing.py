"""The experts' balancing loss, which microbatches and replicas give exactly.

It is a product of two sums over the batch: the fraction `f` of the tokens that each expert gets, and its mean
probability `P` (Fedus et al. 2021, "Switch Transformers", equation 4). With a summand from each microbatch,

    f * P = (f_1 + f_2 + ...) * (P_1 + P_2 + ...) = f * P_1 + f * P_2 + ...

`f` counts choices, and has no gradient. So a microbatch that is given the whole batch's `f` has a summand of
the loss and of its gradient. `ops.batch_total` gives it that.
"""

from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import (
    TOTALS,
    Trace,
    ancestors,
    aten,
    info,
    named,
    op_name,
    operands,
    requiring_grad,
    shape,
    value,
)
from fxshard.core.sharding import BatchShard
from fxshard.passes.microbatch.builder import Merge, MicrobatchBuilder, Rewritten, has_rows

_PRODUCTS = {"mul", "dot", "matmul"}


def takes_totals(microbatch: Trace) -> bool:
    """Return whether a microbatch's graph needs sums over the whole batch."""
    return bool(microbatch.graph.find_nodes(op="call_function", target=ops.batch_total))


def needs_first_pass(microbatch: Trace, microbatches: int, replicas_in_turn: int) -> bool:
    """Return whether a call first runs forward without gradients, only to add up those sums.

    A process that runs one replica's only microbatch gets them from an all-reduce instead.
    """
    return microbatches * replicas_in_turn > 1 and takes_totals(microbatch)


def counts_of_rows(builder: MicrobatchBuilder, node: Node) -> Rewritten | None:
    """Add an op that adds each row's entries into bins. The microbatches' bins add up to the batch's."""
    if node.target is aten.histc.default:
        (x,), args = operands(node), named(node)
        has_fixed_bins = args["min"] != args["max"]  # otherwise they follow from the data
        if not (has_fixed_bins and isinstance(builder.state_of(x), BatchShard)):
            return None
        return Rewritten(builder.copy(node, [builder.copy_of(x)]), Merge.SUM)
    if node.target is not aten.scatter_add.default:
        return None
    bins, index, source = operands(node)
    rows = builder.state_of(index)
    if not isinstance(rows, BatchShard) or len(shape(index)) != 1 or shape(source) != shape(index):
        return None
    if has_rows(bins) or not (
        isinstance(builder.state_of(bins), Merge) and value(bins).dtype.is_floating_point
    ):
        return None
    if builder.state_of(source) not in (rows, Merge.SAME):
        return None
    entries = builder.copy_of(source) if builder.state_of(source) == rows else builder.rows_of(source, rows)
    return Rewritten(
        builder.copy(node, [builder.summand_of(bins), builder.copy_of(index), entries]), Merge.SUM
    )


def product_of_sums(builder: MicrobatchBuilder, node: Node) -> Rewritten | None:
    """Add a product of two sums over the batch, if one of them has no gradient."""
    factors = operands(node)
    if op_name(node.target) not in _PRODUCTS or list(map(builder.state_of, factors)) != [Merge.SUM] * 2:
        return None
    with_gradient = requiring_grad(node.graph, lambda x: not info(x).parameter_free)
    counts = next((x for x in factors if x not in with_gradient), None)
    if counts is None or factors[0] is factors[1]:
        return None
    summand = builder.copy_of(counts)
    if any(x.target is ops.batch_total for x in ancestors([summand])):  # One first pass would not do.
        return None
    number = len(builder.graph.nodes)
    total = builder.call(ops.batch_total, (summand, TOTALS, number), value(summand), info(node).module)
    return Rewritten(
        builder.copy(node, [total if x is counts else builder.copy_of(x) for x in factors]), Merge.SUM
    )
