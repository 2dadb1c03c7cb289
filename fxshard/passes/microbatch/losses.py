"""torch's loss functions. A microbatch sums its rows' losses, and divides by the whole batch's count."""

from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Protocol

import torch
from torch.fx import Node
from torch.fx.node import Target

from fxshard.core import ops
from fxshard.core.graph import Arg, Value, aten, info, named, op_name, operands, shape, value
from fxshard.core.sharding import BatchShard
from fxshard.core.sizes import Size, product
from fxshard.core.torch_private import OpOverload, schema
from fxshard.passes.microbatch.builder import (
    ROWS,
    START_ROW,
    Merge,
    MicrobatchBuilder,
    PickedRows,
    Rewritten,
    Rows,
    batch_dim,
    in_microbatch,
    of_whole_batch,
)
from fxshard.passes.microbatch.by_rule import operands_along
from fxshard.passes.op_table import Labels

_CLASS_LOSSES = {"cross_entropy_loss", "nll_loss_nd", "nll_loss"}
LOSSES = _CLASS_LOSSES | {
    "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
}  # fmt: skip
NO_REDUCTION, MEAN = 0, 1  # ATen's values of the argument `reduction`; the third is a sum


class _Builder(Protocol):
    """Builds the graph of a microbatch, or of a rank that has some of the positions."""

    def call(
        self, target: Target, args: tuple[Arg, ...], result: Value, module: str, /, **kwargs: Arg
    ) -> Node: ...

    def copy_of(self, node: Node) -> Node: ...


@dataclass(frozen=True)
class _Unreduced:
    """The sharding rule and the shape that a loss has with `reduction="none"`."""

    operands: list[Labels]
    result: Labels
    shape: tuple[Size, ...]


def loss(builder: MicrobatchBuilder, node: Node, position: int, rows: Rows) -> Rewritten | None:
    """Rewrite a loss whose operand at `position` has these rows."""
    unreduced = unreduced_form(node)
    label = unreduced.operands[position][rows.dim] if unreduced else None
    if unreduced is None or label is None:
        return None
    inputs = operands_along(builder, node, unreduced.operands, label, rows)
    # The count of a mean over class indices is taken from the whole batch's labels.
    can_be_counted = not _takes_class_indices(node) or all(info(x).parameter_free for x in operands(node)[1:])
    if inputs is None or not can_be_counted:
        return None
    rows = replace(rows, dim=unreduced.result.index(label))
    result = in_microbatch(Value(unreduced.shape, value(node).dtype), batch_dim(rows))
    losses = without_reduction(builder, node, inputs, result)
    if named(node)["reduction"] == NO_REDUCTION:
        return Rewritten(losses, rows)
    if isinstance(rows, PickedRows):
        if len(unreduced.shape) > 1:
            return None
        losses = builder.call(aten.where.ScalarOther, (rows.is_real, losses, 0.0), result, info(node).module)
    return Rewritten(summand(builder, node, losses, unreduced.shape), Merge.SUM)


def _takes_class_indices(node: Node) -> bool:
    return op_name(node.target) in _CLASS_LOSSES and not value(operands(node)[1]).dtype.is_floating_point


def unreduced_form(node: Node) -> _Unreduced | None:
    shapes = [shape(x) for x in operands(node)]
    operand_labels: list[Labels]
    if op_name(node.target) in _CLASS_LOSSES:
        sizes = shapes[0]
        if len(sizes) < 2:  # The rows are its classes, as in a ranking loss.
            return None
        dims = (0, *range(2, len(sizes)))
        scores: Labels = (0, None, *dims[1:])
        class_weights = (None,)
        operand_labels = [scores, dims if _takes_class_indices(node) else scores, class_weights]
    else:  # There is one loss for each element, after broadcasting.
        from_the_last = zip_longest(*map(reversed, shapes), fillvalue=1)
        sizes = tuple(next((size for size in aligned if size != 1), 1) for aligned in from_the_last)[::-1]
        dims = tuple(range(len(sizes)))
        operand_labels = [dims[len(dims) - len(operand_shape) :] for operand_shape in shapes]
    without_broadcast = [
        tuple(None if size == 1 else label for label, size in zip(labels, operand_shape))
        for labels, operand_shape in zip(operand_labels, shapes)
    ]
    return _Unreduced(without_broadcast, dims, tuple(sizes[dim] for dim in dims))


def without_reduction(builder: _Builder, node: Node, inputs: list[Node], result: Value) -> Node:
    assert isinstance(node.target, OpOverload)
    by_name = named(node) | {"reduction": NO_REDUCTION}
    positional = [by_name[arg.name] for arg in schema(node.target).arguments if not arg.kwarg_only]
    remaining = iter(inputs)
    args = tuple(next(remaining) if isinstance(arg, Node) else of_whole_batch(arg) for arg in positional)
    return builder.call(node.target, args, result, info(node).module, **node.kwargs)


def summand(builder: _Builder, node: Node, losses: Node, whole_shape: tuple[Size, ...]) -> Node:
    """Return a summand of a loss, from the losses of some rows or positions."""
    dtype, module = value(node).dtype, info(node).module
    # A sum overflows half precision where a mean does not.
    wide = Value((), torch.promote_types(dtype, torch.float32))
    total = builder.call(aten.sum.default, (_cast(builder, losses, wide.dtype),), wide, module)
    if named(node)["reduction"] == MEAN:
        count = (
            _label_count(builder, node)
            if _takes_class_indices(node)
            else of_whole_batch(product(whole_shape))
        )
        total = builder.call(aten.div.Tensor, (total, count), wide, module)
    return _cast(builder, total, dtype)


def _label_count(builder: _Builder, node: Node) -> Node:
    """Return the number, or the weight, of the whole batch's labels that are not ignored."""
    args = named(node)
    labels = builder.copy_of(args["target"])
    class_weights = builder.copy_of(args["weight"]) if args["weight"] else None
    count = Value((), value(node).dtype if class_weights else torch.long)
    return builder.call(
        ops.label_weight, (labels, class_weights, args["ignore_index"]), count, info(node).module
    )


def _cast(builder: _Builder, x: Node, dtype: torch.dtype) -> Node:
    if value(x).dtype == dtype:
        return x
    return builder.call(aten.to.dtype, (x, dtype), Value(shape(x), dtype), info(x).module)


def ctc_loss(builder: MicrobatchBuilder, node: Node, rows: Rows) -> Rewritten | None:
    """Rewrite a CTC loss whose scores have these rows. Its mean gives every row the same weight."""
    if rows != BatchShard(dim=1, inner=1) or len(operands(node)) != 4:
        return None
    scores, targets, input_lengths, target_lengths = operands(node)
    all_targets, by_row = builder.copy_of(targets), BatchShard(dim=0, inner=1)
    args = all_targets, builder.copy_of(target_lengths), START_ROW, ROWS
    inputs = [
        builder.copy_of(scores),
        builder.call(ops.ctc_targets, args, value(all_targets), info(node).module),
        builder.rows_of(input_lengths, by_row),
        builder.rows_of(target_lengths, by_row),
    ]
    reduction = named(node)["reduction"]
    if reduction == NO_REDUCTION:
        return Rewritten(builder.copy(node, inputs, by_row.dim), by_row)
    reduced = builder.copy(node, inputs)
    return Rewritten(builder.times_fraction(reduced) if reduction == MEAN else reduced, Merge.SUM)
