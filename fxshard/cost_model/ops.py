"""What each op computes, keeps for the backward pass, and needs for a moment."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import aten, info, named, op_name, operands, shape, value
from fxshard.core.sizes import Size
from fxshard.passes.rules import is_grouped

Amount = tuple[tuple[Size, ...], float]  # the product of the sizes, times the factor

PRODUCTS = {
    "linear", "matmul", "addmm", "baddbmm", "einsum", "conv1d", "conv2d", "conv3d", "conv_transpose1d",
    "conv_transpose2d", "expert_linear",
}  # fmt: skip
LOOKUPS = {"embedding", "embedding_range", "index", "index_select", "gather"}
_KEEP_NOTHING = {
    "add", "sub", "rsub", "neg", "reshape", "permute", "expand", "slice", "select", "cat", "sum", "mean",
    "to", "clone", "contiguous", "detach", "getitem", "take", "pad", "constant_pad_nd", "slice_scatter",
    "tril", "triu", "select_scatter", "cumsum", "flip", "roll", "unfold", "all_reduce", "all_gather",
    "copy_to_tensor_group", "keep_first_gradient", "replicate_to_partial", "dropout",
    "cross_entropy_loss", "class_statistics", "ctc_loss",
}  # fmt: skip
_KEEP_RESULT = {"softmax", "log_softmax", "tanh", "sigmoid", "exp", "relu", "rsqrt", "sqrt", "reciprocal"}
_KEEP_INDICES = {"where", "masked_fill", "embedding", "embedding_range", "index", "index_select"}


@dataclass(frozen=True)
class Needs:
    """Bytes besides the op's result, for the unsplit op."""

    keeps: tuple[Node, ...] = ()
    kept: tuple[Amount, ...] = ()  # tensors of its own that it keeps
    forward: tuple[Amount, ...] = ()
    backward: tuple[Amount, ...] = ()


def flops(node: Node) -> Amount | None:
    """Of the matrix products, which is all that counts beside memory traffic."""
    name, xs = op_name(node.target), operands(node)
    if node.target is aten.scaled_dot_product_attention.default:
        width = shape(xs[0])[-1] + shape(xs[2])[-1]
        return (*_scores(node), width), 1 if named(node)["is_causal"] else 2
    if name not in PRODUCTS:
        return None
    if name == "einsum":
        given, _, made = named(node)["equation"].replace(" ", "").partition("->")
        summed = {
            letter: size
            for term, x in zip(given.split(","), xs)
            for letter, size in zip(reversed(term.rpartition(".")[2]), reversed(shape(x)))
            if letter not in made
        }
        return (*shape(node), *summed.values()), 2
    if name.startswith("conv"):
        return (*shape(xs[0] if "transpose" in name else node), *shape(xs[1])[1:]), 2
    return (*shape(node), shape(xs[1] if name in ("addmm", "baddbmm") else xs[0])[-1]), 2


def _scores(attention: Node) -> tuple[Size, ...]:
    return (*shape(attention)[:-1], shape(operands(attention)[1])[-2])


def _like(node: Node, times: float = 1, itemsize: int | None = None) -> Amount:
    return shape(node), times * (itemsize or value(node).dtype.itemsize)


def needs(node: Node, learning: set[Node], cuda: bool) -> Needs:
    """`learning` holds the nodes that autograd follows."""
    name, xs = op_name(node.target), operands(node)
    if node.target is aten.scaled_dot_product_attention.default:
        return _attention(node, learning, cuda)
    if name == "dropout":  # CUDA keeps a mask of bytes, and the CPU the scaled noise
        return Needs(kept=(_like(node, itemsize=1 if cuda else None),))
    if name == "cross_entropy_loss":
        return Needs(kept=(_like(xs[0]),), backward=(_like(xs[0]),))
    if node.target is ops.class_statistics:
        wide = value(xs[0]).dtype.itemsize < 4
        own = _like(xs[0], itemsize=4 if wide else None)
        return Needs(() if wide else (xs[0],), (own,) * wide, forward=(own,), backward=(own,) * wide)
    if name == "ctc_loss":
        return Needs((xs[0],), backward=(_like(xs[0]),))
    if name == "all_gather":  # the padded parts, before they are joined
        return Needs(forward=(_like(node),))
    if node.target is ops.expert_linear:  # the rows are sorted by expert, and back
        rows = (*shape(xs[1]), shape(xs[0])[-1]), value(node).dtype.itemsize
        return Needs((xs[2],), (rows,), (rows, _like(node, 2)), (rows, _like(node, 2)))
    if name in _KEEP_NOTHING or info(node).value is None:
        return Needs()
    if name in _KEEP_RESULT:
        return Needs((node,))
    if name in _KEEP_INDICES:
        return Needs(tuple(x for x in xs if not value(x).dtype.is_floating_point))
    if name in PRODUCTS or name in ("mul", "div"):
        if name.startswith("conv"):
            return Needs(tuple(xs[:2]))
        pair = xs[1:] if name in ("addmm", "baddbmm") else xs if name == "einsum" else xs[:2]
        keeps = [x for i, x in enumerate(pair) if any(y in learning for j, y in enumerate(pair) if j != i)]
        keeps += pair[1:] if name == "div" else []
        # A broadcast operand's gradient is made at full size before it is summed.
        spread = name in ("mul", "div") and any(x in learning and shape(x) != shape(node) for x in pair)
        return Needs(tuple(keeps), backward=(_like(node),) * spread)
    return Needs(tuple(xs), backward=(_like(node, 2),) * (name == "pow"))


def _attention(node: Node, learning: set[Node], cuda: bool) -> Needs:
    a, xs = named(node), operands(node)
    dtype, scores = value(node).dtype, _scores(node)
    learns_mask = a["attn_mask"] in learning
    if cuda:
        fused = dtype != torch.float64 and len(shape(node)) == 4 and shape(xs[0])[-1] % 8 == 0
    else:
        fused = not (learns_mask or a["dropout_p"]) and len(shape(node)) == 4
        fused &= shape(xs[0])[-1] == shape(xs[2])[-1]
    if not fused:
        wide = max(dtype.itemsize, 4)
        inputs = tuple(((*shape(node)[:-2], *shape(x)[-2:]), wide) for x in xs[:3])
        kept = (scores, wide * (3 if a["dropout_p"] else 1))
        return Needs((), (*inputs, kept), (*inputs, (scores, 2.25 * wide)), ((scores, 2 * wide),))
    repeated = cuda and is_grouped(node) and (a["attn_mask"] is not None or dtype.itemsize != 2)
    copies = tuple(((*shape(node)[:-2], *shape(x)[-2:]), dtype.itemsize) for x in xs[1:3] if repeated)
    keeps = (node, xs[0], *xs[3:]) if repeated else (node, *xs)
    return Needs(
        keeps, (*copies, (scores[:-1], 4)), copies, (*copies, *[(scores, dtype.itemsize)] * learns_mask)
    )
