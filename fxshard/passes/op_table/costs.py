"""The FLOPs of ops, and the memory that they need besides their results. All is for the unsharded op."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from fxshard.core.graph import named, operands, shape, value
from fxshard.core.sizes import Size
from fxshard.passes.op_table.rules import is_grouped

Amount = tuple[tuple[Size, ...], float]  # It stands for the product of the sizes, times the number.

_MULTIPLY_ADD = 2  # FLOPs
_FLOAT32_BYTES = 4
_FUSED_HEAD_MULTIPLE = 8  # CUDA's fused attention needs a head size that is a multiple of this.
# Unfused attention has this many tensors of the scores' size: the scores, their softmax and flags of one byte
# in the forward pass; two gradients in the backward pass; and with dropout, also the noise and its result.
_SCORES_IN_FORWARD, _SCORES_IN_BACKWARD, _SCORES_KEPT_WITH_DROPOUT = 2.25, 2, 3


@dataclass(frozen=True)
class Needs:
    """The memory that an op needs besides its result. Amounts are in bytes."""

    saved: tuple[Node, ...] = ()  # the graph's tensors that it saves for the backward pass
    internal_saved: tuple[Amount, ...] = ()  # tensors of its own that it saves
    forward: tuple[Amount, ...] = ()  # scratch memory during its forward pass
    backward: tuple[Amount, ...] = ()  # scratch memory during its backward pass


@dataclass(frozen=True)
class Context:
    """What an op's memory depends on besides the node."""

    requires_grad: Collection[Node]
    cuda: bool


# FLOPs. Only those of matrix products count, since all other ops are bound by memory traffic.


def linear_flops(node: Node) -> Amount:
    return (*shape(node), shape(operands(node)[0])[-1]), _MULTIPLY_ADD


def matmul_flops(node: Node) -> Amount:
    return (*shape(node), shape(operands(node)[-2])[-1]), _MULTIPLY_ADD


def einsum_flops(node: Node) -> Amount:
    inputs, _, output = named(node)["equation"].replace(" ", "").partition("->")
    summed_sizes = {
        letter: size
        for term, operand in zip(inputs.split(","), operands(node))
        for letter, size in zip(reversed(term.rpartition(".")[2]), reversed(shape(operand)))
        if letter not in output
    }
    return (*shape(node), *summed_sizes.values()), _MULTIPLY_ADD


def convolution_flops(node: Node) -> Amount:
    return (*shape(node), *shape(operands(node)[1])[1:]), _MULTIPLY_ADD


def transposed_convolution_flops(node: Node) -> Amount:
    source, weight, *_ = operands(node)
    return (*shape(source), *shape(weight)[1:]), _MULTIPLY_ADD


def attention_flops(node: Node) -> Amount:
    query, _, values, *_ = operands(node)
    computed_share = 0.5 if named(node)["is_causal"] else 1
    return (*_scores_shape(node), shape(query)[-1] + shape(values)[-1]), _MULTIPLY_ADD * computed_share


def _scores_shape(attention: Node) -> tuple[Size, ...]:
    return (*shape(attention)[:-1], shape(operands(attention)[1])[-2])


# Memory.


def _bytes_of(node: Node, copies: float = 1) -> Amount:
    return shape(node), copies * value(node).dtype.itemsize


def saves_nothing(node: Node, context: Context) -> Needs:
    return Needs()


def saves_operands(node: Node, context: Context) -> Needs:
    return Needs(saved=tuple(operands(node)))


def saves_result(node: Node, context: Context) -> Needs:
    return Needs(saved=(node,))


def saves_indices(node: Node, context: Context) -> Needs:
    """The op saves its indices or its mask."""
    return Needs(saved=tuple(x for x in operands(node) if not value(x).dtype.is_floating_point))


def _saved_multiplicands(multiplicands: Sequence[Node], context: Context) -> tuple[Node, ...]:
    """Return the multiplicands that the gradient of another one is computed from."""
    requiring_grad = {i for i, operand in enumerate(multiplicands) if operand in context.requires_grad}
    return tuple(operand for i, operand in enumerate(multiplicands) if requiring_grad - {i})


def linear_memory(node: Node, context: Context) -> Needs:
    return Needs(saved=_saved_multiplicands(operands(node)[:2], context))


def matmul_memory(node: Node, context: Context) -> Needs:
    return Needs(saved=_saved_multiplicands(operands(node)[-2:], context))


def einsum_memory(node: Node, context: Context) -> Needs:
    return Needs(saved=_saved_multiplicands(operands(node), context))


def convolution_memory(node: Node, context: Context) -> Needs:
    return Needs(saved=tuple(operands(node)[:2]))


def _broadcast_gradient(node: Node, context: Context) -> tuple[Amount, ...]:
    """Return the scratch memory for a broadcast operand's gradient, which has full size until its sum."""
    is_needed = any(x in context.requires_grad and shape(x) != shape(node) for x in operands(node))
    return (_bytes_of(node),) if is_needed else ()


def mul_memory(node: Node, context: Context) -> Needs:
    saved = _saved_multiplicands(operands(node), context)
    return Needs(saved=saved, backward=_broadcast_gradient(node, context))


def div_memory(node: Node, context: Context) -> Needs:
    saved = (*_saved_multiplicands(operands(node), context), *operands(node)[1:])
    return Needs(saved=saved, backward=_broadcast_gradient(node, context))


def pow_memory(node: Node, context: Context) -> Needs:
    return Needs(saved=tuple(operands(node)), backward=(_bytes_of(node, copies=2),))


def dropout_memory(node: Node, context: Context) -> Needs:
    """CUDA saves a mask of bytes, and the CPU saves the scaled noise."""
    return Needs(internal_saved=((shape(node), 1) if context.cuda else _bytes_of(node),))


def cross_entropy_memory(node: Node, context: Context) -> Needs:
    log_probabilities = _bytes_of(operands(node)[0])
    return Needs(internal_saved=(log_probabilities,), backward=(log_probabilities,))


def class_statistics_memory(node: Node, context: Context) -> Needs:
    """Logits in half precision are copied to float32, and that copy is saved."""
    logits = operands(node)[0]
    if value(logits).dtype.itemsize >= _FLOAT32_BYTES:
        return Needs(saved=(logits,), forward=(_bytes_of(logits),))
    in_float32 = ((shape(logits), _FLOAT32_BYTES),)
    return Needs(internal_saved=in_float32, forward=in_float32, backward=in_float32)


def ctc_memory(node: Node, context: Context) -> Needs:
    log_probabilities = operands(node)[0]
    return Needs(saved=(log_probabilities,), backward=(_bytes_of(log_probabilities),))


def all_gather_memory(node: Node, context: Context) -> Needs:
    """The padded shards exist beside the tensor that they are joined to."""
    return Needs(forward=(_bytes_of(node),))


def expert_linear_memory(node: Node, context: Context) -> Needs:
    """The rows are copied to sort them by expert, and the results are copied back into order."""
    source, chosen_experts, weight = operands(node)
    sorted_rows = (*shape(chosen_experts), shape(source)[-1]), value(node).dtype.itemsize
    scratch = sorted_rows, _bytes_of(node, copies=2)
    return Needs(saved=(weight,), internal_saved=(sorted_rows,), forward=scratch, backward=scratch)


def attention_memory(node: Node, context: Context) -> Needs:
    if _has_fused_kernel(node, context):
        return _fused_attention_memory(node, context)
    itemsize = max(value(node).dtype.itemsize, _FLOAT32_BYTES)
    scores = _scores_shape(node)
    copies = _for_every_query_head(node, operands(node)[:3], itemsize)
    saved_scores = _SCORES_KEPT_WITH_DROPOUT if named(node)["dropout_p"] else 1
    return Needs(
        internal_saved=(*copies, (scores, saved_scores * itemsize)),
        forward=(*copies, (scores, _SCORES_IN_FORWARD * itemsize)),
        backward=((scores, _SCORES_IN_BACKWARD * itemsize),),
    )


def _has_fused_kernel(attention: Node, context: Context) -> bool:
    args = named(attention)
    head_size = shape(args["query"])[-1]
    if len(shape(attention)) != 4:
        return False
    if context.cuda:
        return value(attention).dtype != torch.float64 and head_size % _FUSED_HEAD_MULTIPLE == 0
    if args["attn_mask"] in context.requires_grad or args["dropout_p"]:
        return False
    return head_size == shape(args["value"])[-1]


def _fused_attention_memory(node: Node, context: Context) -> Needs:
    query, key, values, *mask = operands(node)
    itemsize, scores = value(node).dtype.itemsize, _scores_shape(node)
    # CUDA's fused kernels take grouped heads only without a mask, and in half precision.
    if context.cuda and is_grouped(node) and (mask or itemsize != 2):
        saved, copies = (node, query, *mask), _for_every_query_head(node, (key, values), itemsize)
    else:
        saved, copies = (node, query, key, values, *mask), ()
    log_sum_exp = scores[:-1], _FLOAT32_BYTES
    mask_gradient = [(scores, itemsize) for operand in mask if operand in context.requires_grad]
    return Needs(
        saved, internal_saved=(*copies, log_sum_exp), forward=copies, backward=(*copies, *mask_gradient)
    )


def _for_every_query_head(attention: Node, tensors: Sequence[Node], itemsize: int) -> tuple[Amount, ...]:
    """Return the bytes of copies of the tensors that have as many heads as the query."""
    return tuple(((*shape(attention)[:-2], *shape(tensor)[-2:]), itemsize) for tensor in tensors)
