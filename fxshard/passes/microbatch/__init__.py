"""Microbatches and replicas: from the graph of a whole batch to one for some of its rows.

A mean over the batch becomes a sum over the rows at hand, divided by the whole batch's count. So the
microbatches' losses, and their gradients, add up to those of the whole batch.
"""

import operator
from dataclasses import dataclass, replace

from torch.fx import Node

from fxshard.core.graph import (
    ALL_ROWS,
    BATCH,
    FIRST_ROW,
    ResultRole,
    Stored,
    Trace,
    drop_dead,
    info,
    op_name,
    op_name_for_users,
    operands,
    results,
    shape,
    value,
)
from fxshard.core.sharding import BatchShard
from fxshard.core.sizes import symbols
from fxshard.passes.gradients import may_require_grad
from fxshard.passes.microbatch.balancing import (
    counts_of_rows,
    needs_first_pass,
    product_of_sums,
    takes_totals,
)
from fxshard.passes.microbatch.builder import (
    ROWS,
    BatchCoupled,
    Merge,
    MicrobatchBuilder,
    PickedRows,
    Rewritten,
    State,
    batch_dim,
    of_whole_batch,
)
from fxshard.passes.microbatch.by_rule import along_label, first_meeting_with_rows, reshape_rows
from fxshard.passes.microbatch.indexing import index_into_rows
from fxshard.passes.microbatch.losses import LOSSES, ctc_loss, loss
from fxshard.passes.microbatch.overflow import is_overflow_flag, overflow_flag
from fxshard.passes.microbatch.spans import Spans
from fxshard.passes.microbatch.sums import on_summands
from fxshard.passes.microbatch.tower import find_tower
from fxshard.passes.microbatch.tower_builder import REPEATED_TOWER, TowerBuilder, with_estimates
from fxshard.passes.once import once_per_trace
from fxshard.passes.op_table import has_own_backward, rule_of

__all__ = [
    "BALANCING",
    "REPEATED_TOWER",
    "BatchCoupled",
    "Merge",
    "Microbatched",
    "batch_coupling",
    "divide_batch",
    "needs_first_pass",
]

BALANCING = (
    "balancing-loss",
    "The experts' balancing loss needs the whole batch's counts of tokens, so each call first runs forward "
    "to take them. It does not with microbatches=1, under torchrun or with dp=1.",
)
_CACHE_ROWS = BatchShard(dim=0, inner=1)


@dataclass(frozen=True)
class Microbatched:
    """The graph of one microbatch."""

    trace: Trace
    merges: tuple[BatchShard | Merge, ...]  # how the microbatches' values of each result become the batch's
    spans: Spans | None = None  # from which each microbatch's part of a tower follows


def divide_batch(trace: Trace) -> Microbatched:
    """Return the graph of a microbatch, or raise BatchCoupled if some rows' results depend on other rows."""
    outcome = _outcome(trace)
    if isinstance(outcome, str):
        raise BatchCoupled(outcome)
    return outcome


def batch_coupling(trace: Trace) -> str | None:
    """Return why a trace's batch can't be divided, or None if it can."""
    outcome = _outcome(trace)
    return outcome if isinstance(outcome, str) else None


@once_per_trace
def _outcome(trace: Trace) -> Microbatched | str:
    """Return the graph of a microbatch, or why there is none."""
    try:
        return _rewrite_graph(trace)
    except BatchCoupled as error:
        return str(error)


def _rewrite_graph(trace: Trace) -> Microbatched:
    if BATCH not in trace.sizes:
        raise BatchCoupled("the model's code fixes the size of the batch")
    builder = MicrobatchBuilder(trace.graph)
    tower = find_tower(trace)
    tower_builder = tower and TowerBuilder(builder, tower)
    for node in trace.graph.nodes:
        if node.op == "output" or info(node).parameter_free:
            continue  # The builder copies parameter-free nodes when they are needed.
        if node.op != "call_function":
            if info(node).stored is Stored.CACHE:
                _check_cache_entry(node, _CACHE_ROWS)
                builder.record(node, Rewritten(builder.copy(node, [], _CACHE_ROWS.dim), _CACHE_ROWS))
            builder.copy_of(node)
            continue
        if tower_builder and node in tower_builder.tower.parts:
            builder.record(node, tower_builder.add(node))
            continue
        rewritten = _rewrite(builder, node) or counts_of_rows(builder, node) or product_of_sums(builder, node)
        if rewritten is None:
            raise _coupled_by(node, "mixes its rows" if rule_of(node) else "may mix its rows")
        if trace.grad and has_own_backward(node) and any(map(may_require_grad, operands(node))):
            # Even on weights alone, its backward pass may clip or round each microbatch's summand.
            raise _coupled_by(node, "may need the gradient of all its rows at once")
        if tower_builder and node in tower_builder.tower.rows:
            tower_builder.note_first_feature(node, rewritten)
        builder.record(node, rewritten)

    returned = [
        (tower_builder.summand_of(node), Merge.SUM)
        if tower_builder and node in tower_builder.tower.parts
        else _result(builder, node, role)
        for node, role in zip(results(trace.graph), trace.roles)
    ]
    builder.graph.output(tuple(node for node, _ in returned))
    drop_dead(builder.graph)
    sizes = trace.sizes | {ALL_ROWS: trace.sizes[BATCH], FIRST_ROW: 0}
    microbatch = replace(trace, graph=builder.graph, sizes=sizes, measured={})
    if takes_totals(microbatch):
        microbatch = replace(microbatch, notes=(*trace.notes, BALANCING))
    merges = tuple(merge for _, merge in returned)
    if tower is None:
        return Microbatched(microbatch, merges)
    return Microbatched(with_estimates(microbatch, tower), merges, tower.spans if tower.parts else None)


def _coupled_by(node: Node, reason: str) -> BatchCoupled:
    return BatchCoupled(f"{op_name_for_users(node.target)} in {info(node).module or 'the model'} {reason}")


def _rewrite(builder: MicrobatchBuilder, node: Node) -> Rewritten | None:
    """Add an op to the microbatch's graph, or return None if it needs the whole batch."""
    inputs = operands(node)
    states = [builder.state_of(x) for x in inputs]
    if Merge.SUM in states:
        return on_summands(builder, node)
    with_rows = [(position, state) for position, state in enumerate(states) if not isinstance(state, Merge)]
    if not with_rows:
        rewritten = first_meeting_with_rows(builder, node)
        return rewritten or Rewritten(builder.copy(node, [builder.copy_of(x) for x in inputs]), Merge.SAME)

    (position, rows), name = with_rows[0], op_name(node.target)
    is_only_first_operand = position == 0 and len(with_rows) == 1
    if node.target is operator.getitem:
        return Rewritten(builder.copy(node, [builder.copy_of(inputs[0])], batch_dim(rows)), rows)
    if name == "reshape":
        return reshape_rows(builder, node, rows)
    if is_overflow_flag(node):
        return overflow_flag(builder, node)
    if name in LOSSES:
        return loss(builder, node, position, rows)
    if name == "ctc_loss":
        return ctc_loss(builder, node, rows) if is_only_first_operand else None
    rule = rule_of(node)
    if rule is None:
        return None
    label = rule.operands[position][rows.dim]
    if label is not None:
        return along_label(builder, node, rule, label, rows)
    return index_into_rows(builder, node, rule, rows) if is_only_first_operand else None


def _check_cache_entry(node: Node, state: State) -> None:
    """A replica keeps its own rows of the cache, which must be an entry's first dim."""
    dims_with_rows = [(dim, size) for dim, size in enumerate(shape(node)) if BATCH in symbols(size)]
    if state != _CACHE_ROWS or dims_with_rows != [(_CACHE_ROWS.dim, ROWS)]:
        raise BatchCoupled("an entry of its cache does not have the batch's rows as its first dim")


def _result(builder: MicrobatchBuilder, node: Node, role: ResultRole) -> tuple[Node, BatchShard | Merge]:
    """Return what the microbatch's graph returns for one result, and how those values are merged."""
    state = builder.state_of(node)
    if isinstance(state, PickedRows):
        raise BatchCoupled("the model returns rows chosen from the whole batch")
    if role is ResultRole.CACHE:
        _check_cache_entry(node, state)
    if isinstance(state, BatchShard):
        return builder.copy_of(node), replace(state, inner=of_whole_batch(state.inner))
    # Every microbatch runs a backward pass, so each must have only its fraction of a loss.
    if role is ResultRole.LOSS and value(node).dtype.is_floating_point:
        return builder.summand_of(node), Merge.SUM
    return builder.copy_of(node), state
