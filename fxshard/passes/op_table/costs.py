"""What ops cost besides their results: matrix products, memory and launches.

Products and memory are those of the unsharded op. attention_costs.py and expert_costs.py have the two ops
whose costs depend on the kernel that a GPU has for them.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from fxshard.core.cluster import Gpu
from fxshard.core.graph import info, named, operands, result_shape, shape, value
from fxshard.core.sizes import Size, product

Amount = tuple[tuple[Size, ...], float]  # It stands for the product of the sizes, times the number.

MULTIPLY_ADD = 2  # FLOPs
FLOAT32_BYTES, INDEX_BYTES, FLAG_BYTES = 4, 8, 1


@dataclass(frozen=True)
class Context:
    """What an op's costs depend on besides the node."""

    requires_grad: Collection[Node]
    gpu: Gpu

    @property
    def cuda(self) -> bool:
        return self.gpu.kind == "cuda"


class Products(NamedTuple):
    """An op's matrix products. Only their FLOPs count, since all other ops are bound by memory traffic."""

    flops: Amount  # of the forward pass
    dtype: torch.dtype  # that they are computed in
    backward: float  # the backward pass's FLOPs, as a multiple of the forward pass's


class Buffer(NamedTuple):
    """Memory that is no node's result."""

    sizes: tuple[Size, ...]
    element_bytes: float
    divided: bool = True  # whether the ranks divide it as they divide the op's work, or each has it whole

    @property
    def amount(self) -> Amount:
        return self.sizes, self.element_bytes


@dataclass(frozen=True)
class Needs:
    """The memory that an op needs besides its result."""

    saved: tuple[Node, ...] = ()  # the graph's tensors that it saves for the backward pass
    internal_saved: tuple[Buffer, ...] = ()  # tensors of its own that it saves
    forward: tuple[Buffer, ...] = ()  # scratch memory during its forward pass
    backward: tuple[Buffer, ...] = ()  # scratch memory during its backward pass


class Launches(NamedTuple):
    """How many kernels the busiest rank launches for an op. Views and allocations launch none."""

    forward: Size = 1
    backward: Size = 2  # if the op requires grad
    host_reads: Size = 0  # how often its forward pass waits for the device


# Matrix products.


def products_of(node: Node, context: Context, flops: Amount) -> Products:
    """Return products whose backward pass has one as large for each matrix that requires grad."""
    matrices = [x for x in operands(node) if x in context.requires_grad and len(shape(x)) > 1]
    backward = min(2, len(matrices)) if node in context.requires_grad else 0
    return Products(flops, value(node).dtype, backward)


def linear_products(node: Node, context: Context) -> Products:
    return products_of(node, context, ((*shape(node), shape(operands(node)[0])[-1]), MULTIPLY_ADD))


def matmul_products(node: Node, context: Context) -> Products:
    return products_of(node, context, ((*shape(node), shape(operands(node)[-2])[-1]), MULTIPLY_ADD))


def einsum_products(node: Node, context: Context) -> Products:
    inputs, _, output = named(node)["equation"].replace(" ", "").partition("->")
    summed_sizes = {
        letter: size
        for term, operand in zip(inputs.split(","), operands(node))
        for letter, size in zip(reversed(term.rpartition(".")[2]), reversed(shape(operand)))
        if letter not in output
    }
    return products_of(node, context, ((*shape(node), *summed_sizes.values()), MULTIPLY_ADD))


def convolution_products(node: Node, context: Context) -> Products:
    return products_of(node, context, ((*shape(node), *shape(operands(node)[1])[1:]), MULTIPLY_ADD))


def transposed_convolution_products(node: Node, context: Context) -> Products:
    source, weight, *_ = operands(node)
    return products_of(node, context, ((*shape(source), *shape(weight)[1:]), MULTIPLY_ADD))


# Memory.


def buffer_like(node: Node, copies: float = 1) -> Buffer:
    return Buffer(shape(node), copies * value(node).dtype.itemsize)


def accumulator_bytes(node: Node) -> int:
    """Return the size of an element of sums over a tensor, which half precision keeps in float32."""
    return max(value(node).dtype.itemsize, FLOAT32_BYTES)


def saves_nothing(node: Node, context: Context) -> Needs:
    return Needs()


def saves_operands(node: Node, context: Context) -> Needs:
    return Needs(saved=tuple(operands(node)))


def saves_result(node: Node, context: Context) -> Needs:
    return Needs(saved=(node,))


def saves_operands_and_result(node: Node, context: Context) -> Needs:
    return Needs(saved=(*operands(node), node))


def saves_indices(node: Node, context: Context) -> Needs:
    """The op saves its indices or its mask."""
    return Needs(saved=tuple(x for x in operands(node) if not value(x).dtype.is_floating_point))


def saves_indices_and_source(node: Node, context: Context) -> Needs:
    """The op writes a source into its first operand, and saves all but that operand."""
    return Needs(saved=tuple(operands(node)[1:]))


def saves_positions(node: Node, context: Context) -> Needs:
    """The op picks elements, and saves where each came from. Over all dims, `max` and `min` look again."""
    if info(node).value is not None:
        return saves_operands_and_result(node, context)
    return Needs(internal_saved=(_index_for_each_element(node),))


def saves_operands_and_positions(node: Node, context: Context) -> Needs:
    return Needs(saved=tuple(operands(node)), internal_saved=(_index_for_each_element(node),))


def _index_for_each_element(node: Node) -> Buffer:
    return Buffer(result_shape(node), INDEX_BYTES)


def saved_multiplicands(multiplicands: Sequence[Node], context: Context) -> tuple[Node, ...]:
    """Return the multiplicands that the gradient of another one is computed from."""
    requiring_grad = {i for i, operand in enumerate(multiplicands) if operand in context.requires_grad}
    return tuple(operand for i, operand in enumerate(multiplicands) if requiring_grad - {i})


def linear_memory(node: Node, context: Context) -> Needs:
    return Needs(saved=saved_multiplicands(operands(node)[:2], context))


def matmul_memory(node: Node, context: Context) -> Needs:
    """A batch of matrices that is broadcast to a larger batch is copied, and the copy is saved."""
    saved = saved_multiplicands(operands(node)[-2:], context)
    batch = shape(node)[:-2]
    copied = [x for x in saved if product(shape(x)[:-2]) != 1 and _is_broadcast(x, node)]
    copies = tuple(Buffer((*batch, *shape(x)[-2:]), value(x).dtype.itemsize) for x in copied)
    return Needs(saved=tuple(x for x in saved if x not in copied), internal_saved=copies)


def _is_broadcast(x: Node, matmul: Node) -> bool:
    are_batches = all(len(shape(operand)) > 2 for operand in operands(matmul)[-2:])
    return are_batches and product(shape(x)[:-2]) != product(shape(matmul)[:-2])


def einsum_memory(node: Node, context: Context) -> Needs:
    return Needs(saved=saved_multiplicands(operands(node), context))


def convolution_memory(node: Node, context: Context) -> Needs:
    return Needs(saved=tuple(operands(node)[:2]))


def solve_memory(node: Node, context: Context) -> Needs:
    return Needs(saved=(operands(node)[0], node))


def _broadcast_gradient(node: Node, context: Context) -> tuple[Buffer, ...]:
    """Return the scratch memory for a broadcast operand's gradient, which has full size until its sum."""
    is_needed = any(x in context.requires_grad and shape(x) != shape(node) for x in operands(node))
    return (buffer_like(node),) if is_needed else ()


def mul_memory(node: Node, context: Context) -> Needs:
    saved = saved_multiplicands(operands(node), context)
    return Needs(saved=saved, backward=_broadcast_gradient(node, context))


def div_memory(node: Node, context: Context) -> Needs:
    saved = (*saved_multiplicands(operands(node), context), *operands(node)[1:])
    return Needs(saved=saved, backward=_broadcast_gradient(node, context))


def pow_memory(node: Node, context: Context) -> Needs:
    return Needs(saved=tuple(operands(node)), backward=(buffer_like(node, copies=2),))


def log_sigmoid_memory(node: Node, context: Context) -> Needs:
    """The CPU saves the exponentials too."""
    return Needs(tuple(operands(node)), internal_saved=() if context.cuda else (buffer_like(node),))


def dropout_memory(node: Node, context: Context) -> Needs:
    """CUDA saves a mask of bytes, and the CPU saves the scaled noise."""
    if named(node)["p"] == 0:
        return Needs()
    return Needs(internal_saved=(Buffer(shape(node), FLAG_BYTES) if context.cuda else buffer_like(node),))


def pad_memory(node: Node, context: Context) -> Needs:
    saves_source = named(node)["mode"] in ("reflect", "replicate")
    return Needs(saved=tuple(operands(node)) if saves_source else ())


def take_along_dim_memory(node: Node, context: Context) -> Needs:
    """It gathers with a copy of the indices, which it has broadcast."""
    return Needs(saved=(operands(node)[0],), internal_saved=(_index_for_each_element(node),))


def _statistics(x: Node, sizes: tuple[Size, ...], count: int = 2) -> Buffer:
    """Return what a norm saves of each set of elements: by default its mean and its deviation."""
    return Buffer(sizes, count * accumulator_bytes(x))


def _normalised_rows(norm: Node) -> tuple[Size, ...]:
    return shape(norm)[: -len(named(norm)["normalized_shape"])]


def layer_norm_memory(node: Node, context: Context) -> Needs:
    return Needs(tuple(operands(node)), internal_saved=(_statistics(node, _normalised_rows(node)),))


def rms_norm_memory(node: Node, context: Context) -> Needs:
    """The CPU has no kernel for it, and saves the normalised rows for the weight's gradient."""
    internal = [_statistics(node, _normalised_rows(node), count=1)]
    if not context.cuda and named(node)["weight"] in context.requires_grad:
        internal.append(Buffer(shape(node), accumulator_bytes(node)))
    return Needs(tuple(operands(node)), internal_saved=tuple(internal))


def _without_bias(norm: Node, bias: object) -> tuple[Node, ...]:
    return tuple(x for x in operands(norm) if x is not bias)


def group_norm_memory(node: Node, context: Context) -> Needs:
    args = named(node)
    statistics = _statistics(node, (shape(node)[0], args["num_groups"]))
    return Needs(_without_bias(node, args["bias"]), internal_saved=(statistics,))


def batch_norm_memory(node: Node, context: Context) -> Needs:
    args = named(node)
    statistics = (_statistics(node, shape(node)[1:2]),) if args["training"] else ()
    return Needs(_without_bias(node, args["bias"]), internal_saved=statistics)


def batch_norm_step_memory(node: Node, context: Context) -> Needs:
    """It saves the batch's two statistics, and its copies of the two running ones."""
    x = operands(node)[0]
    saved = tuple(arg for arg in node.args[:2] if isinstance(arg, Node))
    return Needs(saved, internal_saved=(_statistics(x, shape(x)[1:2], count=4),))


def cross_entropy_memory(node: Node, context: Context) -> Needs:
    logits, *others = operands(node)
    log_probabilities = buffer_like(logits)
    return Needs(tuple(others), internal_saved=(log_probabilities,), backward=(log_probabilities,))


def embedding_range_memory(node: Node, context: Context) -> Needs:
    """It saves each id's row in the rank's table, and whether that is on another rank."""
    ids = operands(node)[1]
    return Needs(internal_saved=(Buffer(shape(ids), INDEX_BYTES + FLAG_BYTES, divided=False),))


def place_features_memory(node: Node, context: Context) -> Needs:
    """It saves which feature each token takes, and whether it takes any. All tokens look one up."""
    by_token = Buffer(shape(operands(node)[1]), INDEX_BYTES + FLAG_BYTES, divided=False)
    return Needs(internal_saved=(by_token,), forward=(buffer_like(node),), backward=(buffer_like(node),))


def class_statistics_memory(node: Node, context: Context) -> Needs:
    """Logits in half precision are copied to float32, and that copy is saved."""
    logits, target = operands(node)
    by_label = Buffer(shape(target), accumulator_bytes(logits) + INDEX_BYTES + FLAG_BYTES, divided=False)
    if value(logits).dtype.itemsize >= FLOAT32_BYTES:
        return Needs(saved=(logits,), internal_saved=(by_label,), forward=(buffer_like(logits),))
    in_float32 = Buffer(shape(logits), FLOAT32_BYTES)
    return Needs(internal_saved=(in_float32, by_label), forward=(in_float32,), backward=(in_float32,))


def cross_entropy_of_memory(node: Node, context: Context) -> Needs:
    """For each label it saves the ranks' weights, their weighted sum, and whether the label is ignored."""
    statistics = operands(node)[0]
    ranks, _, labels = shape(statistics)
    return Needs(
        internal_saved=(Buffer((labels,), (ranks + 1) * accumulator_bytes(statistics) + FLAG_BYTES),)
    )


def ctc_memory(node: Node, context: Context) -> Needs:
    log_probabilities = operands(node)[0]
    return Needs(saved=(log_probabilities,), backward=(buffer_like(log_probabilities),))


def all_gather_memory(node: Node, context: Context) -> Needs:
    """The padded shards exist beside the tensor that they are joined to."""
    return Needs(forward=(buffer_like(node),))


def _gathering_scratch(node: Node) -> tuple[Buffer, ...]:
    """Return the padded shards, which exist beside the tensor that they are joined to."""
    return (buffer_like(node)._replace(divided=False),)


def _summing_scratch(node: Node, context: Context) -> tuple[Buffer, ...]:
    """Return the padded summands that a rank sends. On the CPU, those that it receives are as large."""
    return (buffer_like(node, copies=1 if context.cuda else 2)._replace(divided=False),)


def split_memory(node: Node, context: Context) -> Needs:
    return Needs(backward=_gathering_scratch(node))


def reduce_scatter_memory(node: Node, context: Context) -> Needs:
    return Needs(forward=_summing_scratch(node, context), backward=_gathering_scratch(node))


def gather_to_tensor_group_memory(node: Node, context: Context) -> Needs:
    return Needs(forward=_gathering_scratch(node), backward=_summing_scratch(node, context))


def all_to_all_memory(node: Node, context: Context) -> Needs:
    """What a rank sends and what it receives each lie in one flat tensor."""
    return Needs(forward=(buffer_like(node, copies=2),), backward=(buffer_like(node, copies=2),))
