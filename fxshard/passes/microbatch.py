"""Microbatches and replicas: from a whole batch's graph to one for some of its rows.

A mean over the batch becomes a sum over the rows at hand, divided by the whole batch's count. So the
microbatches' losses, and their gradients, add up to the whole batch's.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from itertools import zip_longest
from typing import Any

import torch
from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import (
    ALL_ROWS,
    BATCH,
    DEVICE,
    FIRST_ROW,
    Info,
    ResultRole,
    Trace,
    Value,
    add_node,
    aten,
    drop_dead,
    info,
    named,
    op_name,
    operands,
    results,
    shape,
    value,
)
from fxshard.core.sharding import through_reshape
from fxshard.core.sizes import product, ratio, symbols
from fxshard.core.torch_private import OpOverload, schema
from fxshard.passes.balancing import balancing_nodes, has_rows
from fxshard.passes.microbatch_builder import (
    EVERY,
    FIRST,
    OWN,
    BatchCoupled,
    BatchShard,
    MicrobatchBuilder,
    of_whole_batch,
    revalued,
)
from fxshard.passes.rules import Rule, result_shape, rule_of

_CLASS_LOSSES = {"cross_entropy_loss", "nll_loss_nd", "nll_loss"}
_LOSSES = _CLASS_LOSSES | {
    "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
}  # fmt: skip
_LINEAR = {"reshape", "permute", "select", "slice", "neg", "clone", "contiguous", "sum", "mean", "detach"}
_FINITE_TESTS = (aten.isinf.default, aten.isnan.default, aten.isfinite.default)
_LOGIC = {
    "__or__",
    "bitwise_or",
    "logical_or",
    "__and__",
    "bitwise_and",
    "logical_and",
    "bitwise_not",
    "logical_not",
}
_NONE, _MEAN, _SUM = range(3)  # ATen's reductions
BALANCING = (
    "balancing-loss",
    "The experts' balancing loss is taken in each microbatch and averaged, so it differs a little from the "
    "whole batch's. With microbatches=1 and dp=1 it is exact.",
)


class Merge(Enum):
    SAME = "the same in every microbatch"
    SUM = "the microbatches' values add up to it"
    ESTIMATE = "computed as if the microbatch were the batch"


@dataclass(frozen=True)
class _Picked:
    """Rows chosen by an index. All microbatches have every entry; `mine` marks those that are real here."""

    dim: int
    mine: Node


@dataclass(frozen=True)
class Microbatched:
    trace: Trace
    merges: tuple[BatchShard | Merge, ...]  # of each result


class _Splitting(MicrobatchBuilder):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.state: dict[Node, Any] = {}
        self.balancing = balancing_nodes(trace.graph)
        self._naive: dict[Node, Node] = {}

    def of(self, node: Node) -> Any:
        return self.state.get(node, Merge.SAME)

    def as_sum(self, x: Node) -> Node:
        if self.of(x) is Merge.SUM:
            return self.new[x]
        made = self.whole(x)
        return self.call(aten.mul.Tensor, (made, OWN / EVERY), shape(made), value(x).dtype, info(x).module)

    def naive(self, x: Node) -> Node:
        if not info(x).parameter_free:
            return self.new[x]
        if x.op != "call_function":
            return self.rows(x, BatchShard(0, 1)) if shape(x)[:1] == (OWN,) else self.whole(x)
        if x not in self._naive:
            self._naive[x] = self.copy(x, [self.naive(each) for each in operands(x)], naive=True)
        return self._naive[x]


def split_batch(trace: Trace) -> Microbatched:
    """Raises Coupled, naming the op, if the result for some rows depends on the others."""
    if BATCH not in trace.sizes:
        raise BatchCoupled("the model's code fixes the size of the batch")
    build = _Splitting(trace)
    for node in trace.graph.nodes:
        if node.op in ("get_attr", "placeholder") and not info(node).parameter_free:
            build.whole(node)
        elif node.op == "call_function" and not info(node).parameter_free:
            found = _follow(build, node)
            if found is None or found[1] is Merge.SUM:
                found = _estimate(build, node) or found
            if found is None:
                verb = "mixes" if rule_of(node) else "may mix"
                raise BatchCoupled(
                    f"{op_name(node.target)} in {info(node).module or 'the model'} {verb} its rows"
                )
            build.new[node], build.state[node] = found
    ends, merges = [], []
    for node, role in zip(results(trace.graph), trace.roles):
        state = build.of(node)
        if isinstance(state, _Picked) or role is ResultRole.CACHE:
            raise BatchCoupled("the model returns a cache, or rows chosen from the whole batch")
        if state is Merge.ESTIMATE and (has_rows(node) or role is ResultRole.EFFECT):
            raise BatchCoupled("the model returns or stores a statistic of its routers' scores")
        summed = role is ResultRole.LOSS and state is Merge.SAME and value(node).dtype.is_floating_point
        summed |= state is Merge.ESTIMATE
        ends.append(build.as_sum(node) if summed else build.whole(node))
        merge = BatchShard(state.dim, of_whole_batch(state.inner)) if isinstance(state, BatchShard) else state
        merges.append(Merge.SUM if summed else merge)
    build.graph.output(tuple(ends))
    drop_dead(build.graph)
    notes = trace.notes + (BALANCING,) * (Merge.ESTIMATE in build.state.values())
    sizes = trace.sizes | {ALL_ROWS: trace.sizes[BATCH], FIRST_ROW: 0}
    return Microbatched(
        replace(trace, graph=build.graph, sizes=sizes, measured={}, notes=notes), tuple(merges)
    )


def _follow(build: _Splitting, node: Node) -> tuple[Node, Any] | None:
    xs = operands(node)
    states = [build.of(x) for x in xs]
    moving = [(i, state) for i, state in enumerate(states) if state is not Merge.SAME]
    if not moving:
        first = _first_rows(build, node) if node.target is not operator.getitem else None
        return first or (build.copy(node, [build.whole(x) for x in xs]), Merge.SAME)
    if any(isinstance(state, Merge) for _, state in moving):
        return _linear(build, node) if Merge.SUM in states else None
    (i, state), name = moving[0], op_name(node.target)
    if node.target is operator.getitem:
        return build.copy(node, [build.new[xs[0]]], _own_dim(state)), state
    if name == "reshape":
        return _reshape(build, node, state)
    if name in ("any", "all") and not shape(node) and xs[0].target in _FINITE_TESTS:
        return _overflow_flag(build, node)
    if name in _LOSSES:
        return _loss(build, node, i, state)
    if name == "ctc_loss":
        return _ctc(build, node) if state == BatchShard(1, 1) and len(xs) == 4 and len(moving) == 1 else None
    rule = rule_of(node)
    if rule is None:
        return None
    if rule.operands[i][state.dim] is None:
        return _pick(build, node, rule, state) if len(moving) == 1 and i == 0 else None
    return _along(build, node, rule, rule.operands[i][state.dim], state)


def _own_dim(state: Any) -> int | None:
    return state.dim if isinstance(state, BatchShard) else None


def _first_rows(build: _Splitting, node: Node) -> tuple[Node, Any] | None:
    """Where the inputs' rows first meet the weights."""
    for dim, size in enumerate(result_shape(node)):
        inner = ratio(size, OWN) if BATCH in symbols(size) else None
        if inner is not None and BATCH not in symbols(inner):
            rule = rule_of(node)
            if rule and rule.result[dim] is not None:
                return _along(build, node, rule, rule.result[dim], BatchShard(dim, inner))
    return None


def _operands(build: _Splitting, node: Node, rule: Rule, label: Any, state: Any) -> list[Node] | None:
    made = []
    for x, labels in zip(operands(node), rule.operands):
        wanted = replace(state, dim=labels.index(label)) if label in labels else Merge.SAME
        if build.of(x) is Merge.SAME and isinstance(wanted, BatchShard):
            made.append(build.rows(x, wanted))
        elif build.of(x) in (wanted, Merge.SAME):
            made.append(build.whole(x))
        else:
            return None
    return made


def _along(build: _Splitting, node: Node, rule: Rule, label: Any, state: Any) -> tuple[Node, Any] | None:
    xs = _operands(build, node, rule, label, state)
    if xs is None:
        return None
    if label not in rule.summed:
        state = replace(state, dim=rule.result.index(label))
        return build.copy(node, xs, _own_dim(state)), state
    if isinstance(state, _Picked) or rule.added or op_name(node.target) in ("embedding", "expert_linear"):
        return None
    if value(node).dtype == torch.bool:  # flags do not add up
        return None
    made = build.copy(node, xs)
    if op_name(node.target) == "mean":
        made = build.call(
            aten.mul.Tensor, (made, OWN / EVERY), shape(made), value(made).dtype, info(node).module
        )
    return made, Merge.SUM


def _reshape(build: _Splitting, node: Node, state: Any) -> tuple[Node, Any] | None:
    (x,) = operands(node)
    if isinstance(state, BatchShard):
        landed = through_reshape(shape(x), shape(node), state.dim, OWN, state.inner)
        return landed and (build.copy(node, [build.new[x]], landed[0]), BatchShard(*landed))
    landed = through_reshape(shape(x), shape(node), state.dim, shape(x)[state.dim], 1)
    if not landed or shape(node)[landed[0]] != shape(x)[state.dim]:
        return None
    return build.copy(node, [build.new[x]]), replace(state, dim=landed[0])


def _linear(build: _Splitting, node: Node) -> tuple[Node, Any] | None:
    xs, name = operands(node), op_name(node.target)
    states = [build.of(x) for x in xs]
    if not all(isinstance(state, Merge) for state in states):
        return None
    if any(state is Merge.ESTIMATE and has_rows(x) for x, state in zip(xs, states)):
        return None
    if name == "cat" or (node.target in (aten.add.Tensor, aten.sub.Tensor) and len(xs) == 2):
        if not all(value(x).dtype.is_floating_point or state is Merge.SUM for x, state in zip(xs, states)):
            return None
        return build.copy(node, [build.as_sum(x) for x in xs]), Merge.SUM
    if name in ("add", "sub", "rsub") and len(xs) == 1 and node.args[0] is xs[0]:
        if not value(node).dtype.is_floating_point:
            return None
        made = build.copy(node, [build.new[xs[0]]])
        made.update_arg(1, made.args[1] * OWN / EVERY)
        return made, Merge.SUM
    divides = name == "div" and not node.kwargs and node.args[0] is xs[0] and states[0] is Merge.SUM
    if not (name in _LINEAR or name in ("mul", "to") or divides) or states.count(Merge.SAME) != len(xs) - 1:
        return None
    before, after = value(xs[states.index(Merge.SUM)]).dtype, value(node).dtype
    if not (after.is_floating_point or after.is_complex or before == after):  # such a cast truncates
        return None
    return build.copy(node, [build.whole(x) for x in xs]), Merge.SUM


def _estimate(build: _Splitting, node: Node) -> tuple[Node, Any] | None:
    """Compute a step of the balancing loss as if the microbatch were the batch."""
    xs = operands(node)
    if node not in build.balancing or any(build.of(x) is Merge.SUM for x in xs):
        return None
    return build.copy(node, [build.naive(x) for x in xs], naive=True), Merge.ESTIMATE


def _overflow_flag(build: _Splitting, node: Node) -> tuple[Node, Any] | None:
    """A test for values that are not finite is the whole batch's as long as no microbatch has one.

    That is enough where the flag is only checked at run time. Models also compute with it to survive an
    overflow in float16; there a check is added. Any other use needs the whole batch.
    """
    (test,) = operands(node)
    is_only_checked = all(each.target is ops.expect or _is_logic(each) for each in _users(node))
    if not is_only_checked and value(operands(test)[0]).dtype != torch.float16:
        return None
    flag = build.copy(node, [build.new[test]])
    if not is_only_checked:
        module = info(node).module
        args = flag, op_name(test.target) == "isfinite", module or "the model"
        add_node(build.graph, ops.expect, args, Info(None, module))
    return flag, Merge.SAME


def _users(flag: Node) -> Iterator[Node]:
    """Yield a flag's users, and theirs where they only combine flags."""
    for user in flag.users:
        yield user
        if _is_logic(user):
            yield from _users(user)


def _is_logic(node: Node) -> bool:
    return node.op == "call_function" and op_name(node.target) in _LOGIC


def _loss(build: _Splitting, node: Node, i: int, state: Any) -> tuple[Node, Any] | None:
    a, xs, module = named(node), operands(node), info(node).module
    by_index = op_name(node.target) in _CLASS_LOSSES and not value(xs[1]).dtype.is_floating_point
    if op_name(node.target) in _CLASS_LOSSES:
        size = shape(xs[0])
        if len(size) < 2:  # the rows are its classes, as in a ranking loss
            return None
        labels: tuple[Any, ...] = (0, *range(2, len(size)))
        scores = (0, None, *labels[1:])
        sides = [scores, labels if by_index else scores, (None,)][: len(xs)]
    else:  # one loss for each element, after broadcasting
        aligned = zip_longest(*(reversed(shape(x)) for x in xs), fillvalue=1)
        size = tuple(next((n for n in sizes if n != 1), 1) for sizes in aligned)[::-1]
        labels = tuple(range(len(size)))
        sides = [labels[len(labels) - len(shape(x)) :] for x in xs]
    sides = [
        tuple(None if n == 1 else label for label, n in zip(side, shape(x))) for side, x in zip(sides, xs)
    ]
    if (label := sides[i][state.dim]) is None:
        return None
    parts = _operands(build, node, Rule(tuple(sides), labels), label, state)
    if parts is None or (by_index and not all(info(x).parameter_free for x in xs[1:])):
        return None
    feed, dtype = iter(parts), value(node).dtype
    assert isinstance(node.target, OpOverload)
    unreduced = a | {"reduction": _NONE}
    positional = [unreduced[each.name] for each in schema(node.target).arguments if not each.kwarg_only]
    args = [next(feed) if isinstance(arg, Node) else of_whole_batch(arg) for arg in positional]
    state = replace(state, dim=labels.index(label))
    losses = Value(tuple(size[dim] for dim in labels), dtype)
    own = revalued(losses, _own_dim(state))
    assert own is not None
    each = build.call(node.target, tuple(args), own.shape, dtype, module, **node.kwargs)
    if a["reduction"] == _NONE:
        return each, state
    if isinstance(state, _Picked):
        if len(labels) > 1:
            return None
        each = build.call(aten.where.ScalarOther, (state.mine, each, 0.0), shape(each), dtype, module)
    wide = torch.promote_types(dtype, torch.float32)  # a sum overflows half precision where a mean does not
    made = _sum(build, each, wide)
    if a["reduction"] == _MEAN:
        count: Any = of_whole_batch(product(losses.shape))
        if by_index:
            counted = build.whole(xs[1]), a["weight"] and build.whole(a["weight"]), a["ignore_index"]
            count = build.call(ops.label_weight, counted, (), dtype if a["weight"] else torch.long, module)
        made = build.call(aten.div.Tensor, (made, count), (), wide, module)
    return (made if wide == dtype else build.call(aten.to.dtype, (made, dtype), (), dtype, module)), Merge.SUM


def _sum(build: _Splitting, x: Node, dtype: torch.dtype) -> Node:
    module = info(x).module
    x = x if value(x).dtype == dtype else build.call(aten.to.dtype, (x, dtype), shape(x), dtype, module)
    return build.call(aten.sum.default, (x,), (), dtype, module)


def _ctc(build: _Splitting, node: Node) -> tuple[Node, Any]:
    scores, targets, *lengths = operands(node)
    module, rows, reduction = info(node).module, BatchShard(0, 1), named(node)["reduction"]
    args = build.whole(targets), build.whole(lengths[1]), FIRST, OWN
    own = build.call(ops.ctc_targets, args, shape(args[0]), value(targets).dtype, module)
    xs = [build.new[scores], own, *(build.rows(x, rows) for x in lengths)]
    made = build.copy(node, xs, 0)
    if reduction == _MEAN:
        made = build.call(aten.mul.Tensor, (made, OWN / EVERY), (), value(node).dtype, module)
    return made, rows if reduction == _NONE else Merge.SUM


def _pick(build: _Splitting, node: Node, rule: Rule, state: Any) -> tuple[Node, Any] | None:
    """An index into the rows, as when a classifier takes each row's last token or its labelled rows."""
    x, *indices = operands(node)
    name, module = op_name(node.target), info(node).module
    if (
        name not in ("index", "index_select", "gather")
        or state != BatchShard(state.dim, 1)
        or shape(x)[state.dim] != OWN
    ):
        return None
    at = sum(each is not None for each in named(node)["indices"][: state.dim]) if name == "index" else 0
    pointer = indices[at]
    if not all(info(each).parameter_free for each in indices):
        return None
    if name == "gather":
        column = operands(pointer)[0] if pointer.target is aten.expand.default else pointer
        if (
            named(node)["dim"] % len(shape(x)) != state.dim
            or product(shape(column)) != shape(node)[state.dim]
        ):
            return None
        if shape(column)[state.dim] != shape(node)[state.dim]:
            return None
        dim = state.dim
    elif len(shape(pointer)) == 1 and (label := rule.operands[at + 1][0]) is not None:
        column, dim = pointer, rule.result.index(label)
        if pointer.target is aten.arange.default and shape(pointer) == (OWN,):
            xs = [
                build.rows(each, BatchShard(labels.index(label), 1)) if label in labels else build.whole(each)
                for each, labels in zip(indices, rule.operands[1:])
            ]
            xs[at] = build.call(aten.arange.default, (OWN,), (OWN,), torch.long, module, device=DEVICE)
            return build.copy(node, [build.new[x], *xs], dim), BatchShard(dim, 1)
    else:
        return None

    def nearest(index: Node) -> Node:
        made = build.whole(index)
        return build.call(ops.nearest_row, (made, FIRST, OWN, EVERY), shape(made), torch.long, module)

    xs = [nearest(each) if each is pointer else build.whole(each) for each in indices]
    made = build.copy(node, [build.new[x], *xs])
    args = build.whole(column), FIRST, OWN, EVERY
    return made, _Picked(dim, build.call(ops.among_rows, args, (shape(made)[dim],), torch.bool, module))
