"""The op table. To teach the compiler an op, add an entry to `_ENTRIES`: its tests follow from its examples.

An entry serves all overloads of its op. An op without one runs unsharded, unless torch tags it as pointwise,
and is taken to save its operands. That costs traffic and nothing else.
"""

import operator
from collections import UserDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.fx.node import Target

from fxshard.core import collectives, context_collectives, ops, torch_private
from fxshard.core.graph import aten, is_custom, op_name
from fxshard.core.mesh import MeshAxis
from fxshard.core.torch_private import OpOverload
from fxshard.passes.op_table import attention_costs, context_costs, costs, expert_costs, rules
from fxshard.passes.op_table.costs import (
    Context,
    Launches,
    Needs,
    Products,
    saves_indices,
    saves_nothing,
    saves_operands_and_positions,
    saves_operands_and_result,
    saves_positions,
    saves_result,
)
from fxshard.passes.op_table.examples import Example, flags, floats, integers, positive, rising
from fxshard.passes.op_table.rules import Rule

_ONE_KERNEL = Launches()


@dataclass(frozen=True)
class Op:
    """All that the passes and the cost model know about one op."""

    target: Target  # the overload that the examples call
    rule: Callable[[Node], Rule | None] | None = None
    examples: Sequence[Example] = ()
    # The op is linear in its one operand, so it may run on each summand of a sum over these mesh axes.
    linear_over: tuple[MeshAxis, ...] = ()
    products: Callable[[Node, Context], Products] | None = None
    memory: Callable[[Node, Context], Needs] = costs.saves_operands
    launches: Launches | Callable[[Node, Context], Launches] = _ONE_KERNEL
    is_lookup: bool = False  # It reads only as much of its source as it returns.


def table_key(target: Target) -> str:
    """Return the key of a target's entry. The overloads of a custom op may differ, so each has its own."""
    return target.name() if isinstance(target, OpOverload) and is_custom(target) else op_name(target)


_ANY_AXIS = tuple(MeshAxis)
_X = floats(3, 4, 5)
_SEQUENCES, _IMAGES = floats(3, 4, 6), floats(3, 4, 6, 6)
_UNARY = [Example(_X)]
_POSITIVE = [Example(positive(3, 4))]
_BINARY = [Example(_X, positive(4, 1))]
_LOGICAL = [Example(flags(3, 4), flags(4))]
_ALONG_A_DIM = [Example(_X, 1), Example(_X, -1)]
_OVER_DIMS = [Example(_X, [1]), Example(_X, [0, -1], keepdim=True)]
_OVER_A_DIM = [Example(_X, 1), Example(_X, -1, True)]
_SCATTER = (_X, 1, integers(3, 1, 5, below=4), floats(3, 1, 5))
_QUERY = floats(2, 4, 3, 8)
_LOGITS, _LABELS = floats(5, 4), integers(5, below=4)
_RUNNING_STATISTIC = positive(4, requires_grad=False)
_IGNORED, _MEAN = -100, 1  # the defaults of a cross-entropy


class _Unfilled(UserDict[int, torch.Tensor]):
    """Cache entries of which every call finds none yet."""

    def __contains__(self, key: object) -> bool:
        return False


def _pointwise(
    target: Target,
    examples: Sequence[Example] = _UNARY,
    linear_over: tuple[MeshAxis, ...] = (),
    memory: Callable[[Node, Context], Needs] = costs.saves_operands,
) -> Op:
    return Op(target, rules.pointwise, examples, linear_over, memory=memory)


def _matmul(target: Target, *examples: Example) -> Op:
    return Op(target, rules.matmul, examples, products=costs.matmul_products, memory=costs.matmul_memory)


def _convolution(target: Target, spatial_dims: int) -> Op:
    ones, zeros, kernel = [1] * spatial_dims, [0] * spatial_dims, [2] * spatial_dims
    source = floats(3, 4, *[3] * spatial_dims)
    examples = [
        Example(source, floats(6, 4, *kernel)),
        Example(source, floats(6, 4, *kernel), floats(6)),
        Example(source, floats(6, 2, *kernel), None, ones, zeros, ones, 2),
        Example(source, floats(4, 1, *kernel), floats(4), ones, zeros, ones, 4),
    ]
    return Op(
        target,
        rules.convolution,
        examples,
        products=costs.convolution_products,
        memory=costs.convolution_memory,
    )


def _transposed_convolution(target: Target, rule: Callable[[Node], Rule | None], example: Example) -> Op:
    products = costs.transposed_convolution_products
    return Op(target, rule, [example], products=products, memory=costs.convolution_memory)


_ENTRIES = [
    # Arithmetic.
    _pointwise(aten.add.Tensor, _BINARY, memory=saves_nothing),
    _pointwise(aten.sub.Tensor, _BINARY, memory=saves_nothing),
    _pointwise(aten.rsub.Tensor, _BINARY, memory=saves_nothing),
    _pointwise(aten.neg.default, linear_over=_ANY_AXIS, memory=saves_nothing),
    _pointwise(aten.mul.Tensor, _BINARY, memory=costs.mul_memory),
    _pointwise(aten.div.Tensor, _BINARY, memory=costs.div_memory),
    _pointwise(aten.pow.Tensor_Scalar, [Example(_X, 3)], memory=costs.pow_memory),
    _pointwise(aten.exp.default, memory=saves_result),
    _pointwise(aten.sqrt.default, _POSITIVE, memory=saves_result),
    _pointwise(aten.rsqrt.default, _POSITIVE, memory=saves_result),
    _pointwise(aten.reciprocal.default, _POSITIVE, memory=saves_result),
    _pointwise(aten.square.default),
    _pointwise(aten.negative.default, memory=saves_nothing),
    _pointwise(aten.absolute.default),
    _pointwise(aten.subtract.Tensor, _BINARY, memory=saves_nothing),
    _pointwise(aten.multiply.Tensor, _BINARY),
    _pointwise(aten.divide.Tensor, _BINARY),
    _pointwise(aten.true_divide.Tensor, _BINARY),
    _pointwise(
        aten.floor_divide.default, [Example(integers(3, 4, below=9), positive(4, requires_grad=False))]
    ),
    _pointwise(aten.clip.default, [Example(_X, -0.5, 0.5)]),
    _pointwise(aten.special_erf.default),
    # Activations.
    _pointwise(aten.relu.default, memory=saves_result),
    _pointwise(aten.tanh.default, memory=saves_result),
    _pointwise(aten.sigmoid.default, memory=saves_result),
    _pointwise(aten.special_expit.default, memory=saves_result),
    _pointwise(aten.gelu.default),
    _pointwise(aten.silu.default),
    _pointwise(aten.mish.default),
    _pointwise(aten.elu.default),
    _pointwise(aten.selu.default),
    _pointwise(aten.celu.default),
    _pointwise(aten.relu6.default),
    _pointwise(aten.leaky_relu.default),
    _pointwise(aten.softplus.default),
    _pointwise(aten.log_sigmoid.default, memory=costs.log_sigmoid_memory),
    _pointwise(aten.hardtanh.default),
    _pointwise(aten.hardswish.default),
    _pointwise(aten.hardsigmoid.default),
    _pointwise(aten.threshold.default, [Example(_X, 0.1, 2.0)]),
    # Flags and masks.
    _pointwise(aten.__and__.Tensor, _LOGICAL),
    _pointwise(aten.__or__.Tensor, _LOGICAL),
    _pointwise(aten.__xor__.Tensor, _LOGICAL),
    _pointwise(aten.isfinite.default),
    _pointwise(aten.isclose.default, [Example(_X, floats(5), 0.5, 0.5)]),
    _pointwise(aten.where.self, [Example(flags(4, 1), _X, floats(5))], memory=saves_indices),
    _pointwise(aten.masked_fill.Scalar, [Example(_X, flags(4, 5), 2.0)], memory=saves_indices),
    # Copies and casts.
    _pointwise(aten.to.dtype, [Example(_X, torch.float32)], memory=saves_nothing),
    _pointwise(aten.clone.default, linear_over=_ANY_AXIS, memory=saves_nothing),
    _pointwise(aten.contiguous.default, linear_over=_ANY_AXIS, memory=saves_nothing),
    _pointwise(aten.detach.default, linear_over=(MeshAxis.DP,), memory=saves_nothing),
    # Random ops. Shards draw apart, so the examples leave nothing to chance. The ranks of a tensor group draw
    # one mask for a partial sum, but microbatches do not.
    _pointwise(aten.bernoulli.default, [Example(integers(3, 4, below=2, dtype=torch.float64))]),
    _pointwise(
        aten.dropout.default,
        [Example(_X, 0.0, True)],
        linear_over=(MeshAxis.TP,),
        memory=costs.dropout_memory,
    ),
    # Ops along some dims.
    Op(aten.softmax.int, rules.along_dims, _ALONG_A_DIM, memory=saves_result),
    Op(aten.log_softmax.int, rules.along_dims, _ALONG_A_DIM, memory=saves_result),
    Op(torch_private.SOFTMAX, rules.along_dims, [Example(_X, 1, False)], memory=saves_result),
    Op(torch_private.LOG_SOFTMAX, rules.along_dims, [Example(_X, 1, False)], memory=saves_result),
    Op(torch_private.SAFE_SOFTMAX, rules.along_dims, _ALONG_A_DIM, memory=saves_result),
    Op(aten.cumsum.default, rules.along_dims, _ALONG_A_DIM, memory=saves_nothing),
    Op(aten.cumprod.default, rules.along_dims, _ALONG_A_DIM, memory=saves_operands_and_result),
    Op(aten.cummax.default, rules.along_dims, _ALONG_A_DIM, memory=saves_operands_and_positions),
    Op(aten.logcumsumexp.default, rules.along_dims, _ALONG_A_DIM, memory=saves_operands_and_result),
    Op(aten.sort.default, rules.along_dims, [*_UNARY, *_ALONG_A_DIM], memory=saves_positions),
    Op(aten.argsort.default, rules.along_dims, [*_UNARY, *_ALONG_A_DIM]),
    Op(
        aten.searchsorted.Tensor,
        rules.search_sorted,
        [Example(rising(3, 4, 7), integers(3, 4, 5, below=9)), Example(rising(7), integers(3, 4, below=9))],
    ),
    Op(aten.topk.default, rules.along_dims, [Example(_X, 2), Example(_X, 2, 0)], memory=saves_positions),
    Op(aten.glu.default, rules.along_dims, [Example(_X, 1)]),
    Op(
        aten.diff.default,
        rules.along_dims,
        [Example(_X), Example(_X, 1, 1, floats(3, 1, 5))],
        memory=saves_nothing,
    ),
    Op(aten.flip.default, rules.along_dims, [Example(_X, [0, -1])], memory=saves_nothing),
    Op(aten.roll.default, rules.along_dims, [Example(_X, [1], [1])], memory=saves_nothing),
    Op(aten.tril.default, rules.along_last_two_dims, _UNARY, memory=saves_nothing),
    Op(aten.triu.default, rules.along_last_two_dims, _UNARY, memory=saves_nothing),
    Op(
        aten.linalg_solve_triangular.default,
        rules.solve,
        [
            Example(positive(3, 4, 4), floats(2, 3, 4, 5), upper=True),
            Example(positive(2, 3, 4, 4), floats(3, 5, 4), upper=False, left=False),
        ],
        memory=costs.solve_memory,
    ),
    # Norms.
    Op(
        aten.layer_norm.default,
        rules.layer_norm,
        [Example(_X, [5], floats(5), floats(5)), Example(_X, [4, 5])],
        memory=costs.layer_norm_memory,
    ),
    Op(aten.rms_norm.default, rules.layer_norm, [Example(_X, [5], floats(5))], memory=costs.rms_norm_memory),
    Op(
        aten.group_norm.default,
        rules.per_sample,
        [Example(_X, 2, floats(4), floats(4))],
        memory=costs.group_norm_memory,
    ),
    Op(
        aten.batch_norm.default,
        rules.batch_norm,
        [
            Example(_X, floats(4), floats(4), None, None, True, 0.1, 1e-5, False),
            Example(_X, floats(4), None, *[_RUNNING_STATISTIC] * 2, False, 0.1, 1e-5, False),
        ],
        memory=costs.batch_norm_memory,
    ),
    Op(
        ops.batch_norm_step,
        examples=[Example(_X, floats(4), floats(4), *[_RUNNING_STATISTIC] * 2, 0.1, 1e-5)],
        memory=costs.batch_norm_step_memory,
        launches=Launches(3, 1),
    ),
    # Reductions.
    Op(aten.sum.dim_IntList, rules.summation, _OVER_DIMS, linear_over=_ANY_AXIS, memory=saves_nothing),
    Op(aten.mean.dim, rules.mean, _OVER_DIMS, linear_over=_ANY_AXIS, memory=saves_nothing),
    Op(aten.amax.default, rules.reduction, _OVER_DIMS, memory=saves_operands_and_result),
    Op(aten.amin.default, rules.reduction, _OVER_DIMS, memory=saves_operands_and_result),
    Op(aten.logsumexp.default, rules.reduction, _OVER_DIMS, memory=saves_operands_and_result),
    Op(aten.var.correction, rules.reduction, _OVER_DIMS),
    Op(aten.std.correction, rules.reduction, _OVER_DIMS, memory=saves_operands_and_result),
    Op(aten.var_mean.correction, rules.reduction, _OVER_DIMS),
    Op(
        aten.linalg_vector_norm.default,
        rules.reduction,
        [Example(_X, 2, [1])],
        memory=saves_operands_and_result,
    ),
    Op(aten.max.dim, rules.reduction, _OVER_A_DIM, memory=saves_positions),
    Op(aten.min.dim, rules.reduction, _OVER_A_DIM, memory=saves_positions),
    Op(aten.argmax.default, rules.reduction, _OVER_A_DIM),
    Op(aten.argmin.default, rules.reduction, _OVER_A_DIM),
    Op(aten.prod.dim_int, rules.reduction, _OVER_A_DIM, memory=saves_operands_and_result),
    Op(aten.any.dim, rules.reduction, [Example(flags(5, 2, 6), 1)]),
    Op(aten.all.dim, rules.reduction, [Example(flags(5, 2, 6), 1)]),
    # Views, and ops that assemble tensors. A reshape has no rule: every pass follows it by its sizes.
    Op(aten.reshape.default, None, [Example(_X, [6, 10])], linear_over=_ANY_AXIS, memory=saves_nothing),
    Op(aten.expand.default, rules.expand, [Example(floats(3, 1), [3, 4])], memory=saves_nothing),
    Op(
        aten.permute.default,
        rules.permute,
        [Example(_X, [2, 0, 1]), Example(_X, [-1, 1, 0])],
        linear_over=_ANY_AXIS,
        memory=saves_nothing,
    ),
    Op(
        aten.slice.Tensor,
        rules.along_dims,
        [Example(_X, 1, 1, 3)],
        linear_over=_ANY_AXIS,
        memory=saves_nothing,
    ),
    Op(aten.select.int, rules.select, [Example(_X, 1, 2)], linear_over=_ANY_AXIS, memory=saves_nothing),
    Op(aten.unfold.default, rules.unfold, [Example(_X, 1, 2, 1)], memory=saves_nothing),
    Op(
        aten.view_as_real.default,
        rules.adds_last_dim,
        [Example(floats(3, 4, dtype=torch.complex128))],
        memory=saves_nothing,
    ),
    Op(aten.view_as_complex.default, rules.drops_last_dim, [Example(floats(3, 4, 2))], memory=saves_nothing),
    Op(aten.cat.default, rules.along_dims, [Example([_X, floats(3, 2, 5)], 1)], memory=saves_nothing),
    Op(
        aten.slice_scatter.default,
        rules.along_dims,
        [Example(_X, floats(3, 2, 5), 1, 1, 3)],
        memory=saves_nothing,
    ),
    Op(
        aten.select_scatter.default,
        rules.select_scatter,
        [Example(_X, floats(3, 5), 1, 2)],
        memory=saves_nothing,
    ),
    Op(
        aten.pad.default,
        rules.pad,
        [Example(_X, [0, 0, 1, -1]), Example(_X, [1, 2], "reflect")],
        memory=costs.pad_memory,
    ),
    Op(aten.constant_pad_nd.default, rules.pad, [Example(_X, [0, 0, -1, 1])], memory=saves_nothing),
    Op(operator.getitem, memory=saves_nothing),
    # Indexing.
    Op(
        aten.embedding.default,
        rules.embedding,
        [Example(floats(7, 4), integers(3, 5, below=7), 2)],
        memory=saves_indices,
        is_lookup=True,
    ),
    Op(
        aten.index.Tensor,
        rules.index,
        [
            Example(_X, [None, integers(2, 6, below=4)]),
            Example(_X, [integers(2, 1, below=3), None, integers(6, below=5)]),
            Example(_X, [None, integers(6, below=4), integers(6, below=5)]),
        ],
        memory=saves_indices,
        is_lookup=True,
    ),
    Op(
        aten.index_put.default,
        rules.index_put,
        [
            Example(_X, [None, integers(1, below=4)], floats(3, 1, 5)),
            Example(_X, [integers(6, below=3), None, integers(6, below=5)], floats(6, 4), True),
        ],
        memory=saves_indices,
    ),
    Op(
        aten.index_copy.default,
        rules.index_copy,
        [Example(_X, 1, integers(1, below=4), floats(3, 1, 5))],
        memory=costs.saves_indices_and_source,
    ),
    Op(
        aten.index_select.default,
        rules.index_select,
        [Example(_X, 1, integers(6, below=4))],
        memory=saves_indices,
        is_lookup=True,
    ),
    Op(
        aten.gather.default,
        rules.gather_or_scatter,
        [Example(_X, 1, integers(3, 6, 5, below=4)), Example(_X, 1, integers(2, 4, 5, below=4))],
        is_lookup=True,
    ),
    Op(
        aten.take_along_dim.default,
        rules.gather_or_scatter,
        [Example(_X, integers(1, 2, 5, below=4), 1)],
        memory=costs.take_along_dim_memory,
    ),
    Op(aten.scatter.src, rules.gather_or_scatter, [Example(*_SCATTER)], memory=saves_indices),
    Op(aten.scatter_add.default, rules.gather_or_scatter, [Example(*_SCATTER)], memory=saves_indices),
    Op(
        aten.scatter_reduce.two,
        rules.gather_or_scatter,
        [Example(*_SCATTER, "amax")],
        memory=saves_operands_and_result,
    ),
    Op(
        ops.place_features,
        rules.place_features,
        [Example(_X, integers(3, 4, below=7), floats(7, 5))],
        memory=costs.place_features_memory,
        launches=Launches(5, 6),
    ),
    Op(aten.one_hot.default, rules.adds_last_dim, [Example(integers(3, 4, below=5), 5)]),
    # Matrix products.
    Op(
        aten.linear.default,
        rules.linear,
        [Example(_X, floats(6, 5)), Example(_X, floats(6, 5), floats(6))],
        products=costs.linear_products,
        memory=costs.linear_memory,
    ),
    _matmul(aten.matmul.default, Example(_X, floats(5, 6)), Example(floats(2, 1, 6, 4), _X)),
    _matmul(aten.addmm.default, Example(floats(5), floats(3, 4), floats(4, 5), beta=0.5)),
    _matmul(aten.baddbmm.default, Example(floats(3, 1, 6), _X, floats(3, 5, 6))),
    Op(
        aten.einsum.default,
        rules.einsum,
        [Example("...ij,jk->...ik", [_X, floats(5, 6)]), Example("bij,bkj->bki", [_X, floats(3, 6, 5)])],
        products=costs.einsum_products,
        memory=costs.einsum_memory,
    ),
    Op(
        aten.scaled_dot_product_attention.default,
        rules.attention,
        [
            Example(_QUERY, floats(2, 4, 5, 8), floats(2, 4, 5, 6), floats(1, 4, 3, 5)),
            Example(_QUERY, floats(2, 2, 5, 8), floats(2, 2, 5, 6), enable_gqa=True),
            Example(_QUERY, floats(2, 2, 5, 8), floats(2, 2, 5, 8), enable_gqa=True),
        ],
        products=attention_costs.attention_products,
        memory=attention_costs.attention_memory,
        launches=attention_costs.attention_launches,
    ),
    Op(
        ops.expert_linear,
        rules.expert_linear,
        [Example(floats(5, 2, 4), integers(5, 2, below=3), floats(3, 4, 6))],
        products=costs.linear_products,
        memory=expert_costs.expert_linear_memory,
        launches=expert_costs.expert_linear_launches,
    ),
    Op(
        ops.linear_by_expert,
        rules.linear_by_expert,
        [Example(floats(24, 4), integers(24, below=3), [floats(6, 4), floats(6, 4), floats(6, 4)])],
        products=costs.linear_products,
        memory=expert_costs.linear_by_expert_memory,
        launches=expert_costs.linear_by_expert_launches,
    ),
    # Convolutions, and other ops on sequences and images.
    _convolution(aten.conv1d.default, spatial_dims=1),
    _convolution(aten.conv2d.default, spatial_dims=2),
    _convolution(aten.conv3d.default, spatial_dims=3),
    _transposed_convolution(
        aten.conv_transpose1d.default, rules.per_sequence, Example(_SEQUENCES, floats(4, 5, 2))
    ),
    _transposed_convolution(
        aten.conv_transpose2d.input, rules.per_image, Example(_IMAGES, floats(4, 5, 2, 2))
    ),
    Op(
        aten.im2col.default,
        rules.per_image,
        [Example(_IMAGES, [2, 2], [1, 1], [0, 0], [1, 1])],
        memory=saves_nothing,
    ),
    Op(aten.pixel_shuffle.default, rules.per_image, [Example(_IMAGES, 2)], memory=saves_nothing),
    Op(aten.pixel_unshuffle.default, rules.per_image, [Example(_IMAGES, 2)], memory=saves_nothing),
    Op(
        aten.max_pool1d.default,
        rules.along_last_dim,
        [Example(_SEQUENCES, [2])],
        memory=saves_operands_and_positions,
    ),
    Op(aten.avg_pool1d.default, rules.along_last_dim, [Example(_SEQUENCES, [2])]),
    Op(aten.adaptive_avg_pool1d.default, rules.along_last_dim, [Example(_SEQUENCES, [4])]),
    Op(
        aten.upsample_nearest1d.vec,
        rules.along_last_dim,
        [Example(_SEQUENCES, [9], None)],
        memory=saves_nothing,
    ),
    Op(
        aten.upsample_linear1d.vec,
        rules.along_last_dim,
        [Example(_SEQUENCES, [9], False, None)],
        memory=saves_nothing,
    ),
    Op(
        aten.max_pool2d.default,
        rules.along_last_two_dims,
        [Example(_IMAGES, [2, 2])],
        memory=saves_operands_and_positions,
    ),
    Op(aten.avg_pool2d.default, rules.along_last_two_dims, [Example(_IMAGES, [2, 2])]),
    Op(aten.adaptive_avg_pool2d.default, rules.along_last_two_dims, [Example(_IMAGES, [4, 4])]),
    Op(
        aten.upsample_nearest2d.vec,
        rules.along_last_two_dims,
        [Example(_IMAGES, [9, 9], None)],
        memory=saves_nothing,
    ),
    Op(
        aten.upsample_bilinear2d.vec,
        rules.along_last_two_dims,
        [Example(_IMAGES, [9, 9], False, None)],
        memory=saves_nothing,
    ),
    Op(
        aten.upsample_bicubic2d.vec,
        rules.along_last_two_dims,
        [Example(_IMAGES, [9, 9], False, None)],
        memory=saves_nothing,
    ),
    # Losses. microbatch/losses.py and propagate/special_ops.py rewrite them.
    Op(
        aten.cross_entropy_loss.default,
        examples=[Example(_LOGITS, _LABELS)],
        memory=costs.cross_entropy_memory,
        launches=Launches(2, 2),
    ),
    Op(aten.ctc_loss.Tensor, memory=costs.ctc_memory),
    Op(
        ops.fill,
        rules.fill,
        [Example(_X, 1, 2, 7, _Unfilled(), 0)],
        memory=saves_nothing,
        launches=Launches(2, 3),
    ),
    # What the passes add to a graph. These already work on shards.
    Op(ops.take, memory=saves_nothing),
    Op(
        ops.embedding_range,
        examples=[Example(floats(3, 4), integers(2, 5, below=7), -1, 2, 7)],
        memory=costs.embedding_range_memory,
        launches=Launches(11, 2),
        is_lookup=True,
    ),
    Op(
        ops.class_statistics,
        examples=[Example(_LOGITS, _LABELS, 2, 9, _IGNORED)],
        memory=costs.class_statistics_memory,
        launches=Launches(22, 5),
    ),
    Op(
        ops.cross_entropy_of,
        examples=[Example(positive(2, 3, 5), _LABELS, _MEAN, _IGNORED, torch.float64)],
        memory=costs.cross_entropy_of_memory,
        launches=Launches(15, 7),
    ),
    Op(ops.label_weight, examples=[Example(_LABELS, None, _IGNORED)], launches=Launches(2, 0)),
    Op(ops.nearest_row, examples=[Example(_LABELS, 1, 2, 4)], launches=Launches(7, 0)),
    Op(ops.index_from, examples=[Example(_LABELS, 4, 1)], launches=Launches(4, 0)),
    Op(ops.among_rows, examples=[Example(_LABELS, 1, 2, 4)], launches=Launches(4, 0)),
    Op(
        ops.batch_total,
        examples=[Example(_LABELS, lambda number, summand: 2 * summand, 0)],  # two equal microbatches
        memory=saves_nothing,
        launches=Launches(1, 0),
    ),
    Op(collectives.all_gather, memory=costs.all_gather_memory),
    Op(collectives.split, memory=costs.split_memory),
    Op(collectives.reduce_scatter, memory=costs.reduce_scatter_memory),
    Op(collectives.gather_to_tensor_group, memory=costs.gather_to_tensor_group_memory),
    Op(collectives.all_to_all, memory=costs.all_to_all_memory),
    # A context group's collectives, which a tensor group may shard. The examples are for a group of one.
    Op(
        context_collectives.gather_positions,
        rules.fill,
        [Example(_X, 1, [1, 4, 1], 1, 2, None)],
        memory=context_costs.gather_memory,
    ),
    Op(
        context_collectives.gather_result,
        rules.fill,
        [Example(_X, 1, [1, 4, 1], None)],
        memory=context_costs.gather_memory,
    ),
    Op(
        context_collectives.shift_positions, rules.fill, [Example(_X, 1, 4, 1, 3, None)], memory=saves_nothing
    ),
    _pointwise(context_collectives.sum_over_positions, [Example(_X, None)], memory=saves_nothing),
    _pointwise(context_collectives.copy_to_context_group, [Example(_X, None)], memory=saves_nothing),
    _pointwise(context_collectives.count_gradient_once, [Example(_X, 0)], memory=saves_nothing),
    Op(collectives.all_reduce, memory=saves_nothing),
    Op(collectives.copy_to_tensor_group, memory=saves_nothing),
    Op(collectives.keep_first_gradient, memory=saves_nothing),
    Op(collectives.replicate_to_partial, memory=saves_nothing),
]

OP_TABLE: dict[str, Op] = {table_key(op.target): op for op in _ENTRIES}  # `register_rule` adds to it.
