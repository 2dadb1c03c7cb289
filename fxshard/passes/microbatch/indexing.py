"""Indices into the batch's rows, as when a classifier takes each row's last token, or its labelled rows."""

import torch
from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import DEVICE, Value, aten, info, named, op_name, operands, shape
from fxshard.core.sharding import BatchShard
from fxshard.core.sizes import product
from fxshard.passes.microbatch.builder import (
    ROWS,
    START_ROW,
    TOTAL_ROWS,
    MicrobatchBuilder,
    PickedRows,
    Rewritten,
    Rows,
)
from fxshard.passes.op_table import Label, Rule


def index_into_rows(builder: MicrobatchBuilder, node: Node, rule: Rule, rows: Rows) -> Rewritten | None:
    """Rewrite an op that indexes the dim of its first operand which has the rows."""
    source, *indices = operands(node)
    name = op_name(node.target)
    if name not in ("index", "index_select", "gather") or not all(info(x).parameter_free for x in indices):
        return None
    if rows != BatchShard(rows.dim, inner=1) or shape(source)[rows.dim] != ROWS:
        return None
    if name == "gather":
        return _gather_rows(builder, node, rows.dim)
    earlier_indices = named(node)["indices"][: rows.dim] if name == "index" else []
    position = sum(index is not None for index in earlier_indices)
    row_index = indices[position]
    label = rule.operands[1 + position][0] if len(shape(row_index)) == 1 else None
    if label is None:
        return None
    if row_index.target is aten.arange.default and shape(row_index) == (ROWS,):
        return _every_row(builder, node, rule, label, position)
    return _pick_rows(builder, node, row_index, row_index, rule.result.index(label))


def _gather_rows(builder: MicrobatchBuilder, node: Node, dim: int) -> Rewritten | None:
    """A gather picks whole rows if its index is one column of row numbers, expanded."""
    source, index = operands(node)
    column = operands(index)[0] if index.target is aten.expand.default else index
    is_one_column = product(shape(column)) == shape(column)[dim] == shape(node)[dim]
    if named(node)["dim"] % len(shape(source)) != dim or not is_one_column:
        return None
    return _pick_rows(builder, node, index, column, dim)


def _every_row(builder: MicrobatchBuilder, node: Node, rule: Rule, label: Label, position: int) -> Rewritten:
    """In `x[arange(batch), i]` each row reads only itself, so the result has the microbatch's rows."""
    source, *indices = operands(node)
    inputs = [
        builder.rows_of(index, BatchShard(labels.index(label), 1))
        if label in labels
        else builder.copy_of(index)
        for index, labels in zip(indices, rule.operands[1:])
    ]
    row_numbers = Value((ROWS,), torch.long)
    inputs[position] = builder.call(
        aten.arange.default, (ROWS,), row_numbers, info(node).module, device=DEVICE
    )
    dim = rule.result.index(label)
    return Rewritten(builder.copy(node, [builder.copy_of(source), *inputs], dim), BatchShard(dim, 1))


def _pick_rows(builder: MicrobatchBuilder, node: Node, row_index: Node, column: Node, dim: int) -> Rewritten:
    """Read the nearest row of the microbatch for every entry, and mark the entries for which that is right.

    `column` has one row number for each entry of the result's `dim`, and `row_index` may be its expansion.
    """
    module, span = info(node).module, (START_ROW, ROWS, TOTAL_ROWS)
    inputs = []
    for x in operands(node):
        copy = builder.copy_of(x)
        if x is row_index:
            copy = builder.call(ops.nearest_row, (copy, *span), Value(shape(copy), torch.long), module)
        inputs.append(copy)
    picked = builder.copy(node, inputs)
    flags = Value((shape(picked)[dim],), torch.bool)
    is_real = builder.call(ops.among_rows, (builder.copy_of(column), *span), flags, module)
    return Rewritten(picked, PickedRows(dim, is_real))
