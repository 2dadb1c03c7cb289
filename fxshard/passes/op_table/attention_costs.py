"""The costs of attention, by the kernel that torch will choose for this GPU and these arguments.

The conditions are those of ATen's sdp_utils.cpp. Where torch prefers cuDNN's kernel, as on an H100, that is
priced as the fused kernel which would run without it.
"""

from collections.abc import Sequence
from enum import Enum, auto

import torch
from torch.fx import Node

from fxshard.core.cluster import Gpu
from fxshard.core.graph import HeadExchange, info, named, operands, shape, value
from fxshard.core.positions import blocks_of, key_heads_of
from fxshard.core.sharding import query_groups, query_groups_by_rank
from fxshard.core.sizes import Size
from fxshard.passes.op_table.costs import (
    FLOAT32_BYTES,
    MULTIPLY_ADD,
    Buffer,
    Context,
    Launches,
    Needs,
    Products,
    accumulator_bytes,
)
from fxshard.passes.op_table.rules import is_grouped

_VOLTA, _AMPERE = 7.0, 8.0  # compute capabilities
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_FLASH_MAX_HEAD = 256
_FLASH_HEAD_MULTIPLE = 8  # It pads other heads, in copies of its operands.
# These GPUs have too little shared memory for flash attention's backward pass on the widest heads.
_SMALL_SHARED_MEMORY = ((8.6, 8.9), (12.0, 12.1))
_WIDE_HEAD, _WIDEST_HEADS_ABOVE = 192, 224
_EFFICIENT_ALIGNMENT_BYTES = 16  # of a head, wherever the kernel uses tensor cores

# A fused backward pass has five products to the forward pass's two, since it makes the scores again.
_FUSED_BACKWARD_PRODUCTS, _UNFUSED_BACKWARD_PRODUCTS = 2.5, 2
# Unfused attention has this many tensors of the scores' size: the scores, their softmax and flags of one byte
# in the forward pass; two gradients in the backward pass; and with dropout, also the noise and its result.
_SCORES_IN_FORWARD, _SCORES_IN_BACKWARD, _SCORES_KEPT_WITH_DROPOUT = 2.25, 2, 3


class AttentionKernel(Enum):
    """How torch runs `scaled_dot_product_attention`."""

    FLASH = auto()  # fused, and takes grouped heads; on CUDA it takes no mask
    EFFICIENT = auto()  # fused, and needs a key head for each query head
    MATH = auto()  # separate ops on the whole scores, in float32 at least


def attention_kernel(node: Node, context: Context) -> AttentionKernel:
    """Return the kernel that an attention node gets."""
    query, key, values = map(shape, operands(node)[:3])
    # No fused kernel broadcasts its operands.
    leading = 1 if is_grouped(node) else 2
    if not (
        len(query) == len(key) == len(values) == 4 and query[:leading] == key[:leading] == values[:leading]
    ):
        return AttentionKernel.MATH
    if not context.cuda:
        return AttentionKernel.FLASH if _cpu_has_flash(node, context) else AttentionKernel.MATH
    if _cuda_has_flash(node, context):
        return AttentionKernel.FLASH
    return AttentionKernel.EFFICIENT if _cuda_has_efficient(node, context) else AttentionKernel.MATH


def _capability(gpu: Gpu) -> float:
    """Return a GPU's compute capability, or that of the oldest GPUs of NVIDIA's with the same dtypes.

    bfloat16 came with Ampere, as flash attention did. AMD's data-centre GPUs have both too.
    """
    return gpu.compute_capability or (_AMPERE if gpu.bf16_flops_per_s else _VOLTA)


def _head_sizes(attention: Node) -> tuple[Size, Size]:
    query, _, values, *_ = operands(attention)
    return shape(query)[-1], shape(values)[-1]


def _cpu_has_flash(node: Node, context: Context) -> bool:
    args, (head, value_head) = named(node), _head_sizes(node)
    return head == value_head and args["attn_mask"] not in context.requires_grad and not args["dropout_p"]


def _cuda_has_flash(node: Node, context: Context) -> bool:
    args, (head, value_head), capability = named(node), _head_sizes(node), _capability(context.gpu)
    if capability < _AMPERE or value(node).dtype not in _HALF_DTYPES or args["attn_mask"] is not None:
        return False
    if not isinstance(head, int) or head != value_head or head > _FLASH_MAX_HEAD:
        return False
    if args["is_causal"] and shape(args["query"])[-2] != shape(args["key"])[-2]:
        return False
    has_little_shared_memory = any(first <= capability <= last for first, last in _SMALL_SHARED_MEMORY)
    if has_little_shared_memory and node in context.requires_grad and head > _WIDE_HEAD:
        return head > _WIDEST_HEADS_ABOVE and not args["dropout_p"]
    return True


def _cuda_has_efficient(node: Node, context: Context) -> bool:
    dtype, capability = value(node).dtype, _capability(context.gpu)
    if dtype == torch.float64 or (dtype == torch.bfloat16 and capability < _AMPERE):
        return False
    uses_tensor_cores = capability >= (_VOLTA if dtype in _HALF_DTYPES else _AMPERE)
    multiple = _EFFICIENT_ALIGNMENT_BYTES // dtype.itemsize if uses_tensor_cores else 1
    return all(head % multiple == 0 for head in _head_sizes(node))


def _scores_shape(attention: Node) -> tuple[Size, ...]:
    exchange = info(attention).exchange
    return (*shape(attention)[:-1], exchange.keys if exchange else shape(operands(attention)[1])[-2])


def attention_products(node: Node, context: Context) -> Products:
    """Only a fused kernel skips the half of the scores that a causal mask hides."""
    sizes, dtype = (*_scores_shape(node), sum(_head_sizes(node))), value(node).dtype
    if attention_kernel(node, context) is AttentionKernel.MATH:
        computed, backward = 1.0, float(_UNFUSED_BACKWARD_PRODUCTS)
        dtype = torch.promote_types(dtype, torch.float32)
    else:
        computed, backward = (0.5 if named(node)["is_causal"] else 1.0), _FUSED_BACKWARD_PRODUCTS
    return Products((sizes, MULTIPLY_ADD * computed), dtype, backward if node in context.requires_grad else 0)


def attention_memory(node: Node, context: Context) -> Needs:
    kernel = attention_kernel(node, context)
    needs = _unfused_memory(node) if kernel is AttentionKernel.MATH else _fused_memory(node, context, kernel)
    exchange = info(node).exchange
    return _with_exchange(node, exchange, needs) if exchange else needs


def _with_exchange(node: Node, exchange: HeadExchange, needs: Needs) -> Needs:
    """The kernel works on copies, which have all positions of some heads, and saves those.

    Where the heads do not divide evenly, several ranks have the same keys. A causal block that is not at the
    start reverses its queries, and reads only some of the keys, whose gradient is then padded.
    """
    (query, key, values), cp, itemsize = operands(node), exchange.cp, value(node).dtype.itemsize
    groups = max(query_groups_by_rank(node), key=lambda each: (sum(each), len(each)))
    key_share = max(len(key_heads_of(groups, cp, cp_rank)) for cp_rank in range(cp)) / sum(groups)
    exchanged = {x: Buffer(shape(x), itemsize) for x in (query, node)}
    for x in (key, values):
        exchanged[x] = Buffer((*shape(node)[:2], exchange.keys, shape(x)[-1]), key_share * itemsize)
    copies = tuple(exchanged[x] for x in (query, key, values, node))
    padded = (exchanged[key], exchanged[values]) if sum(groups) % cp else ()
    return Needs(
        internal_saved=(*(exchanged[x] for x in needs.saved), *needs.internal_saved),
        forward=(*copies, exchanged[node], *needs.forward),  # A copy arrives in a buffer.
        backward=(exchanged[node], *padded, *padded, *needs.backward),
    )


def _unfused_memory(node: Node) -> Needs:
    itemsize, scores = accumulator_bytes(node), _scores_shape(node)
    copies = _for_every_query_head(node, operands(node)[:3], itemsize)
    saved_scores = _SCORES_KEPT_WITH_DROPOUT if named(node)["dropout_p"] else 1
    return Needs(
        internal_saved=(*copies, Buffer(scores, saved_scores * itemsize)),
        forward=(*copies, Buffer(scores, _SCORES_IN_FORWARD * itemsize)),
        backward=(Buffer(scores, _SCORES_IN_BACKWARD * itemsize),),
    )


def _fused_memory(node: Node, context: Context, kernel: AttentionKernel) -> Needs:
    """A mask counts once for all layers, since they share the copy that `ops.aligned_mask` makes."""
    query, key, values, *mask = operands(node)
    itemsize, scores, head = value(node).dtype.itemsize, _scores_shape(node), shape(query)[-1]
    keys_and_values = _for_every_query_head(node, (key, values), itemsize)
    saved: tuple[Node, ...] = (node, query, key, values, *mask)
    copies: tuple[Buffer, ...] = ()
    if context.cuda and kernel is AttentionKernel.FLASH and head % _FLASH_HEAD_MULTIPLE:
        padded_itemsize = itemsize * (head + -head % _FLASH_HEAD_MULTIPLE) / head
        saved, copies = (), _for_every_query_head(node, (node, query, key, values), padded_itemsize)
    elif _repeats_key_heads(node, kernel):
        saved, copies = (node, query, *mask), keys_and_values

    backward = [Buffer(scores, itemsize) for operand in mask if operand in context.requires_grad]
    if context.cuda and value(node).dtype in _HALF_DTYPES:  # The query's gradient is summed in float32.
        backward.append(Buffer(shape(query), FLOAT32_BYTES))
    if copies or (context.cuda and is_grouped(node)):  # Each query head has its own until they are summed.
        backward += keys_and_values
    log_sum_exp = Buffer(scores[:-1], accumulator_bytes(node))
    return Needs(saved, internal_saved=(*copies, log_sum_exp), forward=copies, backward=tuple(backward))


def _repeats_key_heads(node: Node, kernel: AttentionKernel) -> bool:
    """Return whether `ops.grouped_attention` copies the keys and the values on some rank."""
    if not is_grouped(node) or (shape(node)[-2] == 1 and not named(node)["is_causal"]):
        return False
    by_rank = None if info(node).exchange else query_groups(node)  # Each block has equal groups.
    has_uneven_groups = by_rank is not None and any(len(set(groups)) > 1 for groups in by_rank.values)
    return kernel is not AttentionKernel.FLASH or has_uneven_groups


def _for_every_query_head(attention: Node, tensors: Sequence[Node], itemsize: float) -> tuple[Buffer, ...]:
    """Return copies of the tensors that have as many heads as the query."""
    return tuple(Buffer((*shape(attention)[:-2], *shape(tensor)[-2:]), itemsize) for tensor in tensors)


def attention_launches(node: Node, context: Context) -> Launches:
    """In an exchange each of the four tensors is copied out and in again, in one piece for each rank."""
    once, exchange = _launches_of_one_call(node, context), info(node).exchange
    if exchange is None:
        return once
    cp, is_causal = exchange.cp, named(node)["is_causal"]
    blocks = max(
        len(blocks_of(groups, 2 * cp, is_causal, cp, cp_rank))
        for groups in query_groups_by_rank(node)
        for cp_rank in range(cp)
        if groups
    )
    copies = 4 * 2 * cp
    return Launches(blocks * once.forward + copies, blocks * once.backward + copies)


def _launches_of_one_call(node: Node, context: Context) -> Launches:
    kernel, args = attention_kernel(node, context), named(node)
    if kernel is not AttentionKernel.MATH:
        repeats = 2 * _repeats_key_heads(node, kernel)
        return Launches(1 + repeats, Launches().backward + repeats)
    # It scales the query and the key, multiplies them, takes the softmax, and multiplies by the values.
    forward, backward = 5, 7
    if is_grouped(node):
        forward, backward = forward + 2, backward + 2
    if value(node).dtype in _HALF_DTYPES:  # casts of the operands, the result and the probabilities
        forward, backward = forward + 5, backward + 4
    if args["is_causal"]:  # It makes the mask.
        forward += 6
    elif args["attn_mask"] is not None:
        forward += 1
    if args["dropout_p"]:
        forward, backward = forward + 1, backward + 1
    return Launches(forward, backward)
