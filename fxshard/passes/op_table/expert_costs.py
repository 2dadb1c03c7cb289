"""The costs of a projection of experts, by the way that core/ops/experts.py will take on this GPU.

A profile without a compute capability is priced without a grouped matmul. That is right for ROCm, and else it
errs towards more time and memory.
"""

from functools import lru_cache

import sympy
from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import operands, shape, value
from fxshard.core.ops.experts import has_grouped_kernel, most_gathered_rows
from fxshard.core.sharding import Shard, has_sharding, local_shape, sharding_of
from fxshard.core.sizes import Size, plain, product
from fxshard.passes.op_table.costs import INDEX_BYTES, Buffer, Context, Launches, Needs, saved_multiplicands

# The kernels of each way: to route a layer's rows, for one product, and for the weight's gradient.
_GROUPED_ROUTING, _GROUPED_PRODUCT, _GROUPED_WEIGHT_GRADIENT = 8, 4, 4
_GATHERED_ROUTING, _GATHERED_PRODUCT = 6, 3
_LOOPED_ROUTING, _LOOPED_PRODUCT, _LOOPED_WEIGHT_GRADIENT = 7, 3, 3  # and one for each expert that has rows
MOST_FIXED_LAUNCHES = _GROUPED_ROUTING + _GROUPED_PRODUCT  # of a forward pass, whatever the experts
_FINDING_IDLE_EXPERTS = 2
_INDICES_PER_ROW = 4  # what a `Routing` keeps


def _shard(node: Node) -> Shard | None:
    sharding = sharding_of(node) if has_sharding(node) else None
    return sharding if isinstance(sharding, Shard) else None


def _local_weight_shapes(node: Node) -> set[tuple[Size, ...]]:
    """Return the shapes that the weight has on the ranks which have any of it."""
    weight = operands(node)[2]
    if (shard := _shard(weight)) is None:
        return {shape(weight)}
    return {local_shape(shape(weight), shard, rank) for rank, ranges in enumerate(shard.ranges) if ranges}


def _is_grouped(node: Node, context: Context) -> bool:
    """One rank whose shard the kernel can't take makes the others wait, so all are priced like it."""
    capability, dtype = context.gpu.compute_capability if context.cuda else None, value(node).dtype
    return all(has_grouped_kernel(capability, dtype, *local) for local in _local_weight_shapes(node))


def _largest_matrix_bytes(node: Node) -> int:
    return max(product(local[1:]) for local in _local_weight_shapes(node)) * value(node).dtype.itemsize


def _gathers(node: Node, context: Context) -> Size:
    """Return 1 for the sizes at which the rows' matrices are gathered, and 0 for the others."""
    if not context.cuda or _is_grouped(node, context):
        return 0
    return _is_at_most(product(shape(node)[:2]), most_gathered_rows(_largest_matrix_bytes(node)))


@lru_cache(maxsize=1 << 8)
def _is_at_most(size: Size, limit: int) -> Size:
    if isinstance(size, int):
        return int(size <= limit)
    return sympy.Max(0, sympy.Min(1, limit + 1 - size, evaluate=False), evaluate=False)


def _routes(node: Node) -> bool:
    """Return whether a projection is its layer's first, which routes the rows for the others too."""
    chosen = operands(node)[1]
    return node is next(user for user in chosen.users if user.target is ops.expert_linear)


def expert_linear_memory(node: Node, context: Context) -> Needs:
    """The rows are copied to sort them by expert, and their products are copied back into order.

    A rank that has only some of the experts may get any number of the rows, so it is budgeted for all.
    """
    source, chosen, weight = operands(node)
    rows, itemsize = shape(chosen), value(node).dtype.itemsize
    sorted_rows = Buffer((*rows, shape(source)[-1]), itemsize, divided=_shard(source) is not None)
    products = Buffer(shape(node), itemsize, divided=_shard(node) is not None)
    matrices = Buffer((*rows, _gathers(node, context)), _largest_matrix_bytes(node), divided=False)
    routing = Buffer(rows, _INDICES_PER_ROW * INDEX_BYTES, divided=False)
    # The gradient of a row that serves all of a token's slots is first made for each slot.
    by_slot = (sorted_rows,) if shape(source)[:2] != rows else ()
    return Needs(
        saved=saved_multiplicands((source, weight), context),
        internal_saved=(routing,) if _routes(node) else (),
        forward=(sorted_rows, products, matrices),
        backward=(sorted_rows, products, matrices, *by_slot),
    )


def expert_linear_launches(node: Node, context: Context) -> Launches:
    source, chosen, weight = operands(node)
    routes = int(_routes(node))
    sums_slots = int(shape(source)[:2] != shape(chosen))
    if _is_grouped(node, context):
        forward, host_reads = routes * _GROUPED_ROUTING + _GROUPED_PRODUCT, 0
        source_gradient = _GROUPED_PRODUCT
        weight_gradient = routes * _FINDING_IDLE_EXPERTS + _GROUPED_WEIGHT_GRADIENT
    else:
        local_experts = max(local[0] for local in _local_weight_shapes(node))
        forward, source_gradient, weight_gradient, host_reads = _ungrouped_launches(
            shape(chosen), shape(weight)[0], local_experts, routes, _gathers(node, context)
        )
    backward: Size = 0
    if source in context.requires_grad:
        backward += source_gradient + sums_slots
    if weight in context.requires_grad:
        backward += weight_gradient
    return Launches(forward, backward, host_reads if context.cuda else 0)


@lru_cache(maxsize=1 << 8)
def _ungrouped_launches(
    rows: tuple[Size, ...], experts: int, local_experts: int, routes: int, gathers: Size
) -> tuple[Size, Size, Size, Size]:
    """Return the launches of the forward pass and of the two gradients, and the host's reads.

    If each of T tokens chooses k of the E experts at random, an expert has rows with the probability
    1 - (1 - k / E)^T.
    """
    tokens, slots = rows
    busy_experts = local_experts * (1 - plain(sympy.Max(0, 1 - sympy.Float(1) * slots / experts)) ** tokens)
    loops = 1 - gathers
    product_launches = gathers * _GATHERED_PRODUCT + loops * (_LOOPED_PRODUCT + busy_experts)
    routing_launches = routes * (gathers * _GATHERED_ROUTING + loops * _LOOPED_ROUTING)
    weight_gradient = _LOOPED_WEIGHT_GRADIENT + busy_experts
    return routing_launches + product_launches, product_launches, weight_gradient, routes * loops


def linear_by_expert_memory(node: Node, context: Context) -> Needs:
    """The rows are saved sorted by expert. Their products are joined, and put back in order."""
    source, chosen, *weights = operands(node)
    sorted_rows = Buffer(shape(source), value(source).dtype.itemsize, divided=_shard(source) is not None)
    products = Buffer(shape(node), 2 * value(node).dtype.itemsize, divided=_shard(node) is not None)
    order = Buffer(shape(chosen), INDEX_BYTES, divided=False)
    are_trained = any(weight in context.requires_grad for weight in weights)
    return Needs(
        saved=tuple(weights) if source in context.requires_grad else (),
        internal_saved=(order, sorted_rows) if are_trained else (order,),
        forward=(sorted_rows, products),
        backward=(sorted_rows, sorted_rows, products),
    )


def linear_by_expert_launches(node: Node, context: Context) -> Launches:
    source, _, *weights = operands(node)
    backward = 1 + sum(weight in context.requires_grad for weight in weights)
    if source in context.requires_grad:
        backward += _LOOPED_PRODUCT + len(weights)
    return Launches(_LOOPED_ROUTING + _LOOPED_PRODUCT + 1 + len(weights), backward, int(context.cuda))
