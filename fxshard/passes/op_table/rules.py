"""Sharding rules, which label the dims of an op's operands and result in the manner of einsum.

If the dims that have one label are sharded alike, the op can run on the shards. A dim labelled None must be
whole. Each function here returns the rule of one node, or None if that call has to run unsharded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import cast

from torch.fx import Node

from fxshard.core.graph import aten, named, operands, result_shape, shape, value

Label = int | str
Labels = tuple[Label | None, ...]  # one for each dim of a tensor

TABLE_ROW, EXPERT = "row", "expert"
_CONVOLUTION_GROUPS = 6  # the position of that argument


@dataclass(frozen=True)
class Rule:
    """How one call of an op can run on shards."""

    operands: tuple[Labels, ...]
    result: Labels  # of each result, for an op that has several
    summed: frozenset[Label] = frozenset()  # Shards of these labels give partial sums.
    added: tuple[int, ...] = ()  # These operands are added after the sum, as a bias is.
    averages: bool = False  # The sum is divided by its number of terms.
    # The op needs other arguments on shards of these labels, which only propagate/special_ops.py gives it.
    special: frozenset[Label] = frozenset()
    size_argument: tuple[int, Label] | None = None  # The argument at this position is this label's size.


def ndim(node: Node) -> int:
    return len(result_shape(node))


def _all_dims(node: Node) -> Labels:
    return tuple(range(ndim(node)))


def _all_dims_but(node: Node, whole: int | Iterable[int]) -> Labels:
    """Label each dim of a node with its number, and those in `whole` with None."""
    dims = [whole] if isinstance(whole, int) else whole
    whole_dims = {dim % max(ndim(node), 1) for dim in dims}
    return tuple(None if dim in whole_dims else dim for dim in range(ndim(node)))


def _broadcast(labels: Sequence[Label | None], operand: Node) -> Labels:
    """Return the last labels, one for each dim of an operand, as broadcasting aligns them."""
    return tuple(labels[len(labels) - ndim(operand) :])


def _same_labels(node: Node, labels: Labels) -> Rule:
    """Return the rule in which the operands are labelled as the result is."""
    return Rule(tuple(_broadcast(labels, operand) for operand in operands(node)), labels)


def _without_none(labels: Labels) -> Labels:
    return tuple(label for label in labels if label is not None)


# Ops whose result has the dims of their operands.


def pointwise(node: Node) -> Rule:
    return _same_labels(node, _all_dims(node))


def expand(node: Node) -> Rule:
    return _same_labels(node, _all_dims(node))


def along_dims(node: Node) -> Rule | None:
    """The op mixes the elements along its argument `dim` or `dims`, and along no other dim."""
    args = named(node)
    dims = args.get("dim", args.get("dims"))
    if dims is None or dims == []:
        return None
    return _same_labels(node, _all_dims_but(node, dims))


def fill(node: Node) -> Rule:
    return _same_labels(node, _all_dims_but(node, cast(int, node.args[1])))


def along_last_dim(node: Node) -> Rule:
    return _same_labels(node, _all_dims_but(node, -1))


def along_last_two_dims(node: Node) -> Rule:
    return _same_labels(node, _all_dims_but(node, (-2, -1)))


def search_sorted(node: Node) -> Rule | None:
    """Each value is looked up in its own row of the sorted sequence, or all in one that has a single dim."""
    if len(operands(node)) != 2:  # a sorter comes too
        return None
    labels = _all_dims(node)
    return Rule(((*labels[: ndim(operands(node)[0]) - 1], None), labels), labels)


def pad(node: Node) -> Rule:
    padded = [-1 - side // 2 for side, amount in enumerate(named(node)["pad"]) if amount != 0]
    return _same_labels(node, _all_dims_but(node, padded))


def layer_norm(node: Node) -> Rule:
    normalized = range(-len(named(node)["normalized_shape"]), 0)
    return _same_labels(node, _all_dims_but(node, normalized))


def batch_norm(node: Node) -> Rule:
    training, channel = named(node)["training"], 1
    labels = tuple(None if training and dim != channel else dim for dim in range(ndim(node)))
    return Rule((labels, *((channel,) for _ in operands(node)[1:])), labels)


def per_sample(node: Node) -> Rule:
    """Only the first dim of the first operand can be sharded."""

    def first_only(tensor: Node) -> Labels:
        return _all_dims_but(tensor, range(1, ndim(tensor)))

    samples, *weights = operands(node)
    return Rule((first_only(samples), *((None,) * ndim(weight) for weight in weights)), first_only(node))


def per_sequence(node: Node) -> Rule | None:
    """This is `per_sample` for an op that also takes one sequence without a batch dim."""
    return per_sample(node) if ndim(operands(node)[0]) >= 3 else None


def per_image(node: Node) -> Rule | None:
    """This is `per_sample` for an op that also takes one image without a batch dim."""
    return per_sample(node) if ndim(operands(node)[0]) >= 4 else None


# Reductions.


def _reduced_labels(node: Node) -> tuple[Labels, Labels]:
    """Return the operand's labels, with None for the dims that are reduced, and the result's."""
    args, source = named(node), operands(node)[0]
    dims = args.get("dim")
    if dims is None or dims == []:
        dims = range(ndim(source))
    labels = _all_dims_but(source, dims)
    keeps_dims = ndim(node) == ndim(source)
    return labels, labels if keeps_dims else _without_none(labels)


def reduction(node: Node) -> Rule:
    if len(operands(node)) > 1:  # as in max(a, b)
        return pointwise(node)
    source, result = _reduced_labels(node)
    return Rule((source,), result)


def summation(node: Node, averages: bool = False) -> Rule:
    source, result = _reduced_labels(node)
    summed = frozenset(dim for dim, label in enumerate(source) if label is None)
    return Rule((_all_dims(operands(node)[0]),), result, summed, averages=averages)


def mean(node: Node) -> Rule:
    return summation(node, averages=True)


# Ops that move, add or drop dims.


def permute(node: Node) -> Rule:
    return Rule((_all_dims(node),), tuple(dim % ndim(node) for dim in named(node)["dims"]))


def select(node: Node) -> Rule:
    labels = _all_dims_but(operands(node)[0], named(node)["dim"])
    return Rule((labels,), _without_none(labels))


def select_scatter(node: Node) -> Rule:
    labels = _all_dims_but(node, named(node)["dim"])
    return Rule((labels, _without_none(labels)), labels)


def unfold(node: Node) -> Rule:
    labels = _all_dims_but(operands(node)[0], named(node)["dimension"])
    return Rule((labels,), (*labels, None))


def adds_last_dim(node: Node) -> Rule:
    labels = _all_dims(operands(node)[0])
    return Rule((labels,), (*labels, None))


def drops_last_dim(node: Node) -> Rule:
    return Rule(((*_all_dims(node), None),), _all_dims(node))


# Indexing.


def gather_or_scatter(node: Node) -> Rule | None:
    indexed_dim, shapes = named(node)["dim"], [shape(operand) for operand in operands(node)]
    if indexed_dim is None or len(set(map(len, shapes))) > 1:
        return None
    # The index may be smaller than the source, and then reads only its corner.
    unequal_dims = [dim for dim, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1]
    return _same_labels(node, _all_dims_but(node, [indexed_dim, *unequal_dims]))


def index_select(node: Node) -> Rule:
    args = named(node)
    source = _all_dims_but(node, args["dim"])
    result = tuple("index" if label is None else label for label in source)
    return Rule((source, _broadcast(["index"], args["index"])), result)


def index_copy(node: Node) -> Rule | None:
    args = named(node)
    if ndim(args["source"]) != ndim(node):
        return None
    labels = _all_dims_but(node, args["dim"])
    return Rule((labels, (None,) * ndim(args["index"]), labels), labels)


def index(node: Node) -> Rule:
    source, *indices = operands(node)
    indexed_dims = [dim for dim, index in enumerate(named(node)["indices"]) if index is not None]
    source_labels = _all_dims_but(source, indexed_dims)
    index_labels = [f"index{dim}" for dim in range(ndim(node) - len(_without_none(source_labels)))]
    return Rule(
        (source_labels, *(_broadcast(index_labels, index) for index in indices)),
        _picked_labels(source_labels, indexed_dims, index_labels),
    )


def index_put(node: Node) -> Rule | None:
    """The dims that are not indexed can be sharded. The new values are laid out as by `index`."""
    source, *indices, new_values = operands(node)
    if any(not value(index).dtype.is_signed for index in indices):  # a mask may stand for several dims
        return None
    indexed_dims = [dim for dim, index in enumerate(named(node)["indices"]) if index is not None]
    labels = _all_dims_but(source, indexed_dims)
    picked = _picked_labels(labels, indexed_dims, [None] * max(map(ndim, indices)))
    if ndim(new_values) > len(picked):
        return None
    whole_indices = ((None,) * ndim(index) for index in indices)
    return Rule((labels, *whole_indices, _broadcast(picked, new_values)), labels)


def _picked_labels(source: Labels, indexed_dims: list[int], index_labels: Sequence[Label | None]) -> Labels:
    """The indices' dims replace those that are indexed if these are adjacent, and else come first."""
    untouched = _without_none(source)
    are_adjacent = indexed_dims[-1] - indexed_dims[0] == len(indexed_dims) - 1
    first = indexed_dims[0] if are_adjacent else 0
    return (*untouched[:first], *index_labels, *untouched[first:])


def place_features(node: Node) -> Rule:
    labels = _all_dims(node)
    return Rule((labels, labels[:-1], (None, labels[-1])), labels)


def embedding(node: Node) -> Rule | None:
    args = named(node)
    if args["scale_grad_by_freq"]:
        return None
    ids, rows = _all_dims(args["indices"]), frozenset({TABLE_ROW})
    return Rule(((TABLE_ROW, "out"), ids), (*ids, "out"), summed=rows, special=rows)


# Matrix products.


def linear(node: Node) -> Rule | None:
    source, weight, *bias = operands(node)
    if ndim(weight) != 2:
        return None
    rows = _all_dims(source)[:-1]
    result = (*rows, "out")
    labels = ((*rows, "in"), ("out", "in"), *(_broadcast(result, operand) for operand in bias))
    return Rule(labels, result, frozenset({"in"}), added=(2,) if bias else ())


def matmul(node: Node) -> Rule:
    """The last two operands are multiplied, and one before them is added."""
    *bias, left, right = operands(node)
    rows = ("m",) if ndim(left) > 1 else ()
    columns = ("n",) if ndim(right) > 1 else ()
    batch = range(ndim(node) - len(rows) - len(columns))
    result: Labels = (*batch, *rows, *columns)
    labels = (
        *(_broadcast(result, operand) for operand in bias),
        _broadcast((*batch, *rows, "k"), left),
        _broadcast((*batch, "k", *columns), right),
    )
    return Rule(labels, result, frozenset({"k"}), added=(0,) if bias else ())


def solve(node: Node) -> Rule:
    """Each column of the right-hand side is a system of its own, or each row unless `left` is set."""
    matrix, right_side = operands(node)
    batch = range(ndim(node) - 2)
    result: Labels = (*batch, None, "system") if named(node)["left"] else (*batch, "system", None)
    return Rule((_broadcast((*batch, None, None), matrix), _broadcast(result, right_side)), result)


def einsum(node: Node) -> Rule | None:
    inputs, arrow, output = named(node)["equation"].replace(" ", "").partition("->")

    def labels_of(term: str, tensor: Node) -> tuple[Label, ...]:
        before, _, after = term.partition("...")
        return (*before, *range(len(before + after) - ndim(tensor), 0), *after)

    terms = tuple(labels_of(term, operand) for term, operand in zip(inputs.split(","), operands(node)))
    takes_a_diagonal = any(len(set(term)) < len(term) for term in terms)
    if not arrow or takes_a_diagonal:
        return None
    result = labels_of(output, node)
    return Rule(terms, result, frozenset(label for term in terms for label in term).difference(result))


def convolution(node: Node) -> Rule | None:
    source, weight, *bias = operands(node)
    if ndim(source) != ndim(weight):  # There is no batch dim.
        return None
    groups = named(node)["groups"]
    in_channel, out_channel, size_argument = None, None, None  # Groups of several channels stay whole.
    if groups == 1:
        in_channel, out_channel = None if bias else "in", "out"
    elif groups == shape(node)[1] == shape(source)[1]:  # It is depthwise.
        in_channel = out_channel = "channel"
        size_argument = _CONVOLUTION_GROUPS, "channel"
    space = (None,) * (ndim(node) - 2)
    labels = ((0, in_channel, *space), (out_channel, in_channel, *space), *((out_channel,) for _ in bias))
    return Rule(labels, (0, out_channel, *space), frozenset({"in"}), size_argument=size_argument)


def expert_linear(node: Node) -> Rule:
    token, slot = 0, 1
    return Rule(
        ((token, slot, "in"), (token, slot), (EXPERT, "in", "out")),
        (token, slot, "out"),
        summed=frozenset({"in", EXPERT}),
        special=frozenset({EXPERT}),
    )


def linear_by_expert(node: Node) -> Rule:
    weights = (("out", "in") for _ in operands(node)[2:])
    return Rule(((0, "in"), (0,), *weights), (0, "out"), frozenset({"in"}))


def is_grouped(node: Node) -> bool:
    """Return whether a node is attention with fewer key heads than query heads."""
    if node.target is not aten.scaled_dot_product_attention.default:
        return False
    query, key, values = map(shape, operands(node)[:3])
    return len(query) == len(key) == len(values) > 2 and query[-3] != key[-3] == values[-3] and query[-3] != 1


def attention(node: Node) -> Rule:
    rule = along_last_two_dims(node)
    if not is_grouped(node):
        return rule
    # Which key heads a rank needs follows from its query heads by division, which no label can say.
    keys = (*rule.result[:-3], None, None, None)
    return Rule(
        (rule.result, keys, keys, *rule.operands[3:]), rule.result, special=frozenset({ndim(node) - 3})
    )
