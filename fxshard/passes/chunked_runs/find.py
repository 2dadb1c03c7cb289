"""Finds the chunked runs of a graph, by going backward from where each one ends.

A loss ends in a cross-entropy, and begins with the matrix products that make its logits. An MLP ends where a
product has narrowed its features again, and begins with the products that widen them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch.fx import Node

from fxshard.core import collectives, ops
from fxshard.core.graph import TAKE_A_SHAPE, aten, info, may_draw, named, operands, shape, value
from fxshard.core.request import Chunking
from fxshard.core.sharding import Shard, SymbolicShard, has_sharding, sharding_of
from fxshard.core.torch_private import OpOverload
from fxshard.passes.chunked_runs.run import ChunkedRun, Moves, Reduction
from fxshard.passes.op_table import has_products, rule_of

# Each element of these ops' results is one of their first operand's.
_MOVING = (
    aten.slice.Tensor, aten.select.int, aten.index.Tensor, aten.index_select.default, aten.permute.default,
)  # fmt: skip

_Taken = dict[Node, dict[Node, Moves]]


def find_runs(nodes: Iterable[Node], chunking: Chunking) -> list[ChunkedRun]:
    """Return the runs of the kinds that are asked for, which have no node in common."""
    nodes = list(nodes)
    runs = [run for node in nodes if (run := _loss_ending_in(node))] if chunking.loss else []
    covered = {node for run in runs for node in run.nodes}
    for node in nodes if chunking.mlps else ():
        run = _mlp_narrowed_by(node) if node not in covered and has_products(node) else None
        if run and covered.isdisjoint(run.nodes):
            runs.append(run)
            covered.update(run.nodes)
    return [replace(run, trainable=chunking.trainable) for run in runs]


def outside_losses(regions: Mapping[Node, int], runs: Sequence[ChunkedRun]) -> dict[Node, int]:
    """Return recomputed regions that end where a chunked loss begins, which saves little as it is."""
    kept = dict(regions)
    for run in runs:
        if run.reduction and (own := {regions[node] for node in run.nodes if node in regions}):
            kept = {x: number for x, number in kept.items() if number not in own or x < run.nodes[0]}
    return kept


# Where runs end.


def _loss_ending_in(loss: Node) -> ChunkedRun | None:
    if loss.target not in (aten.cross_entropy_loss.default, ops.cross_entropy_of):
        return None
    reduction, logits = Reduction.of(loss), operands(loss)[0]
    labels = reduction.labels
    if value(labels).dtype.is_floating_point or not shape(labels):  # Soft labels are as large as the logits.
        return None
    taken: _Taken = {loss: {logits: (), labels: ()}}
    moving = set()
    if loss.target is ops.cross_entropy_of:  # The vocabulary is sharded, and the ranks gather statistics.
        if logits.target is not collectives.all_gather:
            return None
        statistics = operands(logits)[0]
        taken |= {logits: {statistics: ()}, statistics: dict.fromkeys(operands(statistics), ())}
        if statistics.target is not ops.class_statistics or operands(statistics)[1] is not labels:
            return None
        logits = operands(statistics)[0]
    elif len(shape(logits)) > 2:
        if not _puts_features_second(logits):
            return None
        taken[logits] = {operands(logits)[0]: ()}
        moving.add(logits)
        logits = operands(logits)[0]
    run = _grown(taken, moving, logits, reduction, ends_run=has_products)
    return run if run.products else None


def _puts_features_second(x: Node) -> bool:
    """Return whether a node only lays out logits as a cross-entropy over several dims wants them."""
    if x.target is not aten.permute.default or len(x.users) > 1:
        return False
    ndim = len(shape(x))
    return [dim % ndim for dim in named(x)["dims"]] == [0, ndim - 1, *range(1, ndim - 1)]


def _mlp_narrowed_by(product: Node) -> ChunkedRun | None:
    """The run ends after the product, or once an adapter's result has been added to it."""
    sources = _taken_by_position(product)
    if not sources or shape(sources[0])[-1] <= (width := shape(product)[-1]):
        return None

    def is_first_layer(node: Node) -> bool:
        return has_products(node) and all(shape(x)[-1] == width for x in _taken_by_position(node))

    for last in _with_sole_users(product):
        run = _grown({}, set(), last, None, ends_run=is_first_layer)
        if run.products and run.widest > width and any(map(is_first_layer, run.products)):
            return run
    return None


def _with_sole_users(node: Node) -> Iterator[Node]:
    """Yield a node, and then each that alone goes on with its result, position by position."""
    width = shape(node)[-1]
    while (_taken_by_position(node) or _regroups_positions(node)) and shape(node)[-1] == width:
        yield node
        if len(node.users) != 1:
            return
        (node,) = node.users


# How far back they reach.


def _grown(
    taken: _Taken,
    moving: set[Node],
    start: Node,
    reduction: Reduction | None,
    ends_run: Callable[[Node], bool],
) -> ChunkedRun:
    """Add `start` to a run, and each node before it that only the run uses, as far as `ends_run` allows."""
    pending = {start}
    while pending:
        pending.remove(node := max(pending))  # All its users have been decided by now.
        moves = _moves_after(node, taken, ends_run) if taken else ()
        if moves is None or node.op != "call_function" or info(node).parameter_free:
            continue
        if sources := _taken_by_position(node) or (reduction and _collected_by_position(node)):
            taken[node] = dict.fromkeys(sources, moves)
        elif _regroups_positions(node) or (reduction and _moves_positions(node)):
            keeps_order = node.target is aten.reshape.default and not moves
            taken[node] = {operands(node)[0]: () if keeps_order else (node, *moves)}
            moving.add(node)
        pending.update(taken.get(node, ()))
    return ChunkedRun({node: taken[node] for node in sorted(taken)}, frozenset(moving), reduction)


def _moves_after(node: Node, taken: _Taken, ends_run: Callable[[Node], bool]) -> Moves | None:
    """Return what the run does to a node's positions, if it alone takes the node, and in one way."""
    ways = {None if ends_run(user) else taken.get(user, {}).get(node) for user in node.users}
    return ways.pop() if len(ways) == 1 else None


# What an op does with positions.


def _has_features(x: Node) -> bool:
    """Return whether a node is a tensor with positions, and with a fixed number of features on every rank."""
    if x.op == "output" or info(x).value is None or len(shape(x)) < 2:
        return False
    if not isinstance(shape(x)[-1], int) or shape(x)[-1] == 0:
        return False
    sharding = sharding_of(x) if has_sharding(x) else None
    if isinstance(sharding, SymbolicShard):  # A run's ranks have the same positions.
        return False
    return not (isinstance(sharding, Shard) and sharding.dim == len(shape(x)) - 1) or all(sharding.ranges)


def _taken_by_position(node: Node) -> list[Node]:
    """Return the operands that have a node's positions, if its op can run on any of these by themselves."""
    if not isinstance(node.target, OpOverload) or node.target in (*TAKE_A_SHAPE, aten.permute.default):
        return []
    if may_draw(node.target, node.args, node.kwargs) or not _has_features(node) or shape(node)[-2] == 1:
        return []
    rule = rule_of(node)
    if rule is None or None in (labels := rule.result[:-1]) or not rule.special.isdisjoint(labels):
        return []
    wanted = tuple(None if size == 1 else label for label, size in zip(labels, shape(node)))
    by_position, whole = [], []
    for x, own_labels in zip(operands(node), rule.operands):
        if set(labels).isdisjoint(own_labels):
            whole.append(x)
        elif own_labels[:-1] == wanted and _has_features(x):
            by_position.append(x)
        else:
            return []
    return by_position if set(whole).isdisjoint(by_position) else []


def _collected_by_position(node: Node) -> list[Node]:
    """Return the operand of a collective that sums a tensor, or that gathers each position's features."""
    if node.target not in (collectives.all_reduce, collectives.all_gather) or not _has_features(node):
        return []
    (source,) = operands(node)
    sharding = sharding_of(source)
    is_of_features = isinstance(sharding, Shard) and sharding.dim == len(shape(source)) - 1
    keeps_positions = is_of_features or node.target is collectives.all_reduce
    return [source] if keeps_positions and _has_features(source) else []


def _keeps_features(node: Node) -> bool:
    source = operands(node)[0]
    return _has_features(node) and _has_features(source) and shape(source)[-1] == shape(node)[-1]


def _regroups_positions(node: Node) -> bool:
    return node.target is aten.reshape.default and _keeps_features(node)


def _moves_positions(node: Node) -> bool:
    """Return whether a node picks or reorders positions, as a shift does. That can be done before the run."""
    if node.target not in _MOVING or not _keeps_features(node) or (rule := rule_of(node)) is None:
        return False
    return rule.result[-1] is not None and rule.result[-1] == rule.operands[0][-1]
