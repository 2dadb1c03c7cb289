"""What each op does with its operands' dimensions, in the manner of einsum.

Dimensions that share a label may be cut alike, and the op then works on the parts. A dimension
labelled None must be whole. An op without a rule runs whole, which costs traffic and nothing else.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fxshard.core.graph import aten, info, named, op_name, operands, shape
from fxshard.core.sizes import Size
from fxshard.core.torch_private import OpOverload

Labels = tuple[Hashable | None, ...]


@dataclass(frozen=True)
class Rule:
    operands: tuple[Labels, ...]
    result: Labels  # of each result, for an op that has several
    summed: frozenset[Hashable] = frozenset()  # parts of these give partial sums
    added: tuple[int, ...] = ()  # operands that are added after the sum, such as a bias


RULES: dict[str, Callable[[Node, dict[str, Any]], Rule | None]] = {}
# Element by element, though torch does not tag them so.
_POINTWISE = """
    to clone contiguous detach dropout where masked_fill rsub square floor_divide __and__ __or__ __xor__
    softplus leaky_relu hardtanh hardswish hardsigmoid elu selu celu mish relu6 log_sigmoid gelu silu
    threshold clip multiply divide true_divide subtract negative absolute special_expit special_erf
    isfinite isclose bernoulli
"""


def rules(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def result_shape(node: Node) -> tuple[Size, ...]:
    made = info(node).value
    return made.shape if made else next((shape(user) for user in node.users), ())


def rule_of(node: Node) -> Rule | None:
    """Reshapes have no rule of this kind: every pass follows them by their sizes."""
    if "rule" not in node.meta:
        node.meta["rule"] = _find(node)
    return node.meta["rule"]


def is_pointwise(node: Node) -> bool:
    target = node.target
    if not isinstance(target, OpOverload):
        return False
    return torch.Tag.pointwise in target.tags or RULES.get(op_name(target)) is _pointwise


def _find(node: Node) -> Rule | None:
    if node.op != "call_function":
        return None
    if node.target is operator.getitem:
        same = tuple(range(len(shape(node))))
        return Rule((same,), same) if rule_of(operands(node)[0]) else None
    make = _pointwise if is_pointwise(node) else RULES.get(op_name(node.target))
    found = make and make(node, named(node) if isinstance(node.target, OpOverload) else {})
    if not found:
        return None
    # A dimension of size 1 is broadcast, and is never cut. Nor is one whose size has two spellings.
    sides = [
        list(zip(labels, result_shape(x), strict=True))
        for labels, x in zip(found.operands, operands(node), strict=True)
    ]
    sizes: dict[Hashable, Size] = {}
    every = (pair for side in (*sides, zip(found.result, result_shape(node))) for pair in side)
    unclear = {label for label, size in every if size != 1 and sizes.setdefault(label, size) != size}
    return replace(
        found,
        operands=tuple(
            tuple(None if n == 1 or label in unclear else label for label, n in side) for side in sides
        ),
        result=tuple(None if label in unclear else label for label in found.result),
    )


def _rank(node: Node) -> int:
    return len(result_shape(node))


def _tail(labels: Sequence[Any], x: Node) -> Labels:
    """The last labels, one for each dimension of `x`, as broadcasting aligns them."""
    return tuple(labels[len(labels) - _rank(x) :])


def _except(rank: int, dims: Any) -> Labels:
    whole = {dim % max(rank, 1) for dim in (dims if isinstance(dims, list | tuple | range) else [dims])}
    return tuple(None if dim in whole else dim for dim in range(rank))


def _alike(node: Node, labels: Labels) -> Rule:
    return Rule(tuple(_tail(labels, x) for x in operands(node)), labels)


@rules(_POINTWISE)
def _pointwise(node: Node, a: dict[str, Any]) -> Rule:
    return _alike(node, tuple(range(_rank(node))))


@rules(
    "softmax _softmax log_softmax _log_softmax _safe_softmax cumsum cumprod logcumsumexp cummax sort argsort "
    "topk glu slice slice_scatter cat diff flip roll"
)
def _along(node: Node, a: dict[str, Any]) -> Rule | None:
    dims = a.get("dim", a.get("dims"))
    return None if dims in (None, []) else _alike(node, _except(_rank(node), dims))


@rules("tril triu linalg_solve_triangular")
def _matrices(node: Node, a: dict[str, Any]) -> Rule:
    return _alike(node, _except(_rank(node), (-2, -1)))


@rules("pad constant_pad_nd")
def _pad(node: Node, a: dict[str, Any]) -> Rule:
    padded = [-1 - i // 2 for i, amount in enumerate(a["pad"]) if amount != 0]
    return _alike(node, _except(_rank(node), padded))


@rules("layer_norm rms_norm")
def _layer_norm(node: Node, a: dict[str, Any]) -> Rule:
    return _alike(node, _except(_rank(node), range(-len(a["normalized_shape"]), 0)))


@rules("group_norm conv_transpose1d conv_transpose2d im2col pixel_shuffle pixel_unshuffle")
def _each_sample(node: Node, a: dict[str, Any]) -> Rule | None:
    x, *rest = operands(node)
    if op_name(node.target) != "group_norm" and _rank(x) < (3 if "1d" in op_name(node.target) else 4):
        return None
    whole = [(None,) * _rank(each) for each in rest]
    return Rule(((0, *[None] * (_rank(x) - 1)), *whole), (0, *[None] * (_rank(node) - 1)))


@rules("batch_norm")
def _batch_norm(node: Node, a: dict[str, Any]) -> Rule:
    labels = tuple(dim if dim == 1 or not a["training"] else None for dim in range(_rank(node)))
    return Rule((labels, *[(1,)] * (len(operands(node)) - 1)), labels)


@rules(
    "max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d upsample_nearest1d "
    "upsample_nearest2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d"
)
def _spatial(node: Node, a: dict[str, Any]) -> Rule:
    return _alike(node, _except(_rank(node), range(-int(op_name(node.target)[-2]), 0)))


@rules("sum mean amax amin max min argmax argmin any all prod var std var_mean logsumexp linalg_vector_norm")
def _reduction(node: Node, a: dict[str, Any]) -> Rule | None:
    if len(operands(node)) > 1:
        return _pointwise(node, a)
    rank = _rank(operands(node)[0])
    kept = _except(rank, range(rank) if a.get("dim") in (None, []) else a["dim"])
    result = kept if a.get("keepdim") else tuple(label for label in kept if label is not None)
    if op_name(node.target) not in ("sum", "mean"):
        return Rule((kept,), result)
    return Rule((tuple(range(rank)),), result, frozenset(range(rank)) - set(kept))


@rules("permute")
def _permute(node: Node, a: dict[str, Any]) -> Rule:
    return Rule((tuple(range(_rank(node))),), tuple(a["dims"]))


@rules("select select_scatter")
def _select(node: Node, a: dict[str, Any]) -> Rule:
    labels = _except(_rank(a["self"]), a["dim"])
    rest = tuple(label for label in labels if label is not None)
    return Rule((labels, rest), labels) if "src" in a else Rule((labels,), rest)


@rules("unfold")
def _unfold(node: Node, a: dict[str, Any]) -> Rule:
    labels = _except(_rank(a["self"]), a["dimension"])
    return Rule((labels,), (*labels, None))


@rules("one_hot view_as_real")
def _new_last(node: Node, a: dict[str, Any]) -> Rule:
    labels = tuple(range(_rank(a["self"])))
    return Rule((labels,), (*labels, None))


@rules("view_as_complex")
def _drop_last(node: Node, a: dict[str, Any]) -> Rule:
    labels = tuple(range(_rank(node)))
    return Rule(((*labels, None),), labels)


@rules("gather scatter scatter_add scatter_reduce take_along_dim")
def _gather(node: Node, a: dict[str, Any]) -> Rule | None:
    if a["dim"] is None or len({_rank(x) for x in operands(node)}) > 1:
        return None
    # The index may be smaller than the source, and then reads only its corner.
    differ = [dim for dim, sizes in enumerate(zip(*map(shape, operands(node)))) if len(set(sizes)) > 1]
    return _alike(node, _except(_rank(node), [a["dim"], *differ]))


@rules("index_select")
def _index_select(node: Node, a: dict[str, Any]) -> Rule:
    labels = _except(_rank(node), a["dim"])
    return Rule((labels, ("i",) * _rank(a["index"])), tuple("i" if x is None else x for x in labels))


@rules("index")
def _index(node: Node, a: dict[str, Any]) -> Rule:
    at = [dim for dim, index in enumerate(a["indices"]) if index is not None]
    source = _except(_rank(a["self"]), at)
    kept = [label for label in source if label is not None]
    picked = [f"i{dim}" for dim in range(_rank(node) - len(kept))]
    # The indices' dimensions replace those indexed if these are adjacent, and else come first.
    first = at[0] if at[-1] - at[0] == len(at) - 1 else 0
    indices = (_tail(picked, index) for index in operands(node)[1:])
    return Rule((source, *indices), (*kept[:first], *picked, *kept[first:]))


@rules("embedding")
def _embedding(node: Node, a: dict[str, Any]) -> Rule | None:
    ids = tuple(range(_rank(a["indices"])))
    if a["scale_grad_by_freq"]:
        return None
    return Rule((("row", "o"), ids), (*ids, "o"), frozenset({"row"}))


@rules("linear")
def _linear(node: Node, a: dict[str, Any]) -> Rule | None:
    rows = tuple(range(_rank(a["input"]) - 1))
    bias = [_tail((*rows, "o"), x) for x in operands(node)[2:]]
    if _rank(a["weight"]) != 2:
        return None
    return Rule(((*rows, "k"), ("o", "k"), *bias), (*rows, "o"), frozenset("k"), (2,) * len(bias))


@rules("matmul addmm baddbmm")
def _matmul(node: Node, a: dict[str, Any]) -> Rule:
    *bias, left, right = operands(node)
    m, n = ("m",) * (_rank(left) > 1), ("n",) * (_rank(right) > 1)
    batch = tuple(range(_rank(node) - len(m + n)))
    result = (*batch, *m, *n)
    factors = _tail((*batch, *m, "k"), left), _tail((*batch, "k", *n), right)
    return Rule((*(_tail(result, x) for x in bias), *factors), result, frozenset("k"), (0,) * len(bias))


@rules("einsum")
def _einsum(node: Node, a: dict[str, Any]) -> Rule | None:
    given, arrow, made = a["equation"].replace(" ", "").partition("->")

    def labels(term: str, x: Node) -> Labels:
        before, _, after = term.partition("...")
        return (*before, *range(len(before + after) - _rank(x), 0), *after)

    terms = tuple(labels(term, x) for term, x in zip(given.split(","), operands(node)))
    if not arrow or any(len(set(term)) < len(term) for term in terms):
        return None
    result = labels(made, node)
    return Rule(terms, result, frozenset(label for term in terms for label in term) - set(result))


@rules("conv1d conv2d conv3d")
def _convolution(node: Node, a: dict[str, Any]) -> Rule | None:
    if _rank(a["input"]) != _rank(a["weight"]):
        return None
    space = (None,) * (_rank(node) - 2)
    has_bias = a["bias"] is not None
    if a["groups"] == 1:
        taken, made = None if has_bias else "k", "o"
    else:  # each channel by itself, or in groups that stay whole
        taken = made = "o" if a["groups"] == shape(node)[1] == shape(a["input"])[1] else None  # type: ignore[assignment]
    sides = (0, taken, *space), (made, taken, *space), *[(made,)] * has_bias
    return Rule(sides, (0, made, *space), frozenset("k"))


def is_grouped(node: Node) -> bool:
    """Whether this is attention with fewer key heads than query heads."""
    if node.target is not aten.scaled_dot_product_attention.default:
        return False
    query, key, values = map(shape, operands(node)[:3])
    return len(query) == len(key) == len(values) > 2 and query[-3] != key[-3] == values[-3] and query[-3] != 1


@rules("scaled_dot_product_attention")
def _attention(node: Node, a: dict[str, Any]) -> Rule:
    labels = _except(_rank(node), (-2, -1))
    found = _alike(node, labels)
    if not is_grouped(node):
        return found
    keys = (*labels[:-3], None, None, None)  # their heads follow from the queries' by division
    return replace(found, operands=(labels, keys, keys, *found.operands[3:]))


@rules("expert_linear")
def _experts(node: Node, a: dict[str, Any]) -> Rule:
    return Rule(((0, 1, "k"), (0, 1), ("expert", "k", "o")), (0, 1, "o"), frozenset({"k", "expert"}))


@rules("expand")
def _expand(node: Node, a: dict[str, Any]) -> Rule:
    return _pointwise(node, a)
