"""The products of a mixture's experts, with as few waits for the device as its kernels allow.

Each token has some slots, and each slot names an expert. A row is one slot of one token. There are three ways
to multiply every row by its expert's matrix:

    grouped   One grouped matmul on the rows, sorted by expert. The host does not wait.
    gathered  One batched product with a copy of the matrix for each row. It is for few rows, with no wait.
    looped    One product for each expert that has rows. The host waits once a layer, to learn their counts.

torch's grouped matmul is called only where it has a kernel. Elsewhere it is a loop that waits in every call.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from fxshard.core.ops.context import Context

# The grouped kernel's conditions, from ATen's GroupedBlas.cpp, GroupMM.cu and GroupedMMUtils.h.
_GROUPED_GENERATIONS = (9, 10)  # major compute capabilities
_GROUPED_ALIGNMENT_BYTES = 16
_GROUPED_MAX_EXPERTS = 1023
# Gathering moves each row's matrix three times. Up to these limits that takes about as long as a loop's
# launches would, a few hundred microseconds, and the host can run ahead meanwhile.
_GATHERED_MAX_BYTES, _GATHERED_MAX_ROWS = 128 * 2**20, 64


def has_grouped_kernel(capability: float | None, dtype: torch.dtype, experts: int, *widths: int) -> bool:
    """Return whether a GPU of NVIDIA's has a grouped matmul for this many matrices of these widths."""
    return (
        capability is not None
        and int(capability) in _GROUPED_GENERATIONS
        and dtype == torch.bfloat16
        and 0 < experts <= _GROUPED_MAX_EXPERTS
        and all(width > 0 and width * dtype.itemsize % _GROUPED_ALIGNMENT_BYTES == 0 for width in widths)
    )


def most_gathered_rows(matrix_bytes: int) -> int:
    """Return up to how many rows an accelerator without a grouped kernel gathers their matrices."""
    return min(_GATHERED_MAX_ROWS, _GATHERED_MAX_BYTES // max(matrix_bytes, 1))


class Routing:
    """Which of a rank's experts each row goes to. A layer's products share it, in both passes.

    Everything is computed when it is first needed, and only once.
    """

    def __init__(self, chosen: Tensor, start: int, experts: int) -> None:
        self._chosen, self._start = chosen, start
        self.experts = experts
        self.tokens, self.slots = chosen.shape
        self.rows = chosen.numel()

    @cached_property
    def _expert_of_row(self) -> Tensor:
        """Experts are numbered from the rank's first. Those of other ranks come after its last."""
        expert = self._chosen.flatten() - self._start
        return expert.masked_fill_(expert < 0, self.experts)

    @cached_property
    def is_foreign(self) -> Tensor:
        """Whether a row's expert is on another rank, by [token, slot, 1]."""
        return (self._expert_of_row >= self.experts).view(self.tokens, self.slots, 1)

    @cached_property
    def nearest_expert(self) -> Tensor:
        """One of the rank's experts for each row, which is the right one unless the row is foreign."""
        return self._expert_of_row.clamp(max=self.experts - 1)

    @cached_property
    def _sorted(self) -> tuple[Tensor, Tensor]:
        return self._expert_of_row.sort(stable=True)

    @property
    def sorted_experts(self) -> Tensor:
        """The expert of each row in `order`, numbered from the rank's first."""
        return self._sorted[0]

    @property
    def order(self) -> Tensor:
        """The rows' numbers, sorted by expert."""
        return self._sorted[1]

    @cached_property
    def _token_order(self) -> Tensor:
        return self.order // self.slots

    @cached_property
    def ends(self) -> Tensor:
        """Where each expert's rows end in `order`. A search finds that without the waits of `bincount`."""
        sorted_experts = self.sorted_experts
        experts = torch.arange(self.experts, dtype=sorted_experts.dtype, device=sorted_experts.device)
        return torch.searchsorted(sorted_experts, experts, right=True, out_int32=True)

    @cached_property
    def is_idle(self) -> Tensor:
        """Whether an expert has no rows, by [expert, 1, 1]."""
        return (self.ends == F.pad(self.ends[:-1], (1, 0))).view(-1, 1, 1)

    @cached_property
    def counts(self) -> dict[int, int]:
        """The number of rows of each expert that has any. This waits for the device."""
        spans = pairwise([0, *self.ends.tolist()])
        return {expert: stop - start for expert, (start, stop) in enumerate(spans) if stop > start}

    def sorted_rows(self, x: Tensor, count: int) -> Tensor:
        """Return the first `count` rows of `x` in `order`. One row may serve all of a token's slots."""
        order = self.order if x.shape[1] == self.slots else self._token_order
        return x.flatten(0, 1).index_select(0, order[:count])


def route(chosen: Tensor, start: int, experts: int) -> Routing:
    """Return the routing for a rank that has `experts` experts from `start` on, given each slot's expert."""
    return Routing(chosen, start, experts)


def expert_linear(x: Tensor, experts: Tensor, weight: Tensor, start: int = 0) -> Tensor:
    """Return `x[t, k] @ weight[experts[t, k] - start]`, and zero for the experts of other ranks.

    `x` may have one slot for all of a token's experts. In a rank's graph this op is `route`, once for each
    layer, and `routed_linear`.
    """
    return routed_linear(x, route(experts, start, len(weight)), weight)


def routed_linear(x: Tensor, routing: Routing, weight: Tensor) -> Tensor:
    """Return what `expert_linear` does."""
    if torch.is_grad_enabled():
        return _RoutedLinear.apply(x, weight, routing)
    return _multiply(x, weight, routing)


def linear_by_expert(x: Tensor, experts: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Return `F.linear(x[row], weights[experts[row]])` for each row, and zero where its expert is negative.

    This is the looped way, for experts that each have a weight of their own. In training those without rows
    run too, so that the same weights get gradients on all ranks.
    """
    routing = route(experts[:, None], 0, len(weights))
    running = range(len(weights)) if torch.is_grad_enabled() else list(routing.counts) or [0]
    counts = [routing.counts.get(expert, 0) for expert in running]
    order = routing.order[: sum(counts)]
    by_expert = zip(running, x.index_select(0, order).split(counts))
    products = torch.cat([F.linear(rows, weights[expert]) for expert, rows in by_expert])
    return products.new_zeros(len(x), products.shape[1]).index_put((order,), products)


class _RoutedLinear(torch.autograd.Function):
    """Saves the operands as they are. Sorted, a token's one row would be saved for each of its slots."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, routing: Routing) -> Tensor:
        x_needs_grad, weight_needs_grad, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if weight_needs_grad else None, weight if x_needs_grad else None)
        ctx.routing, ctx.x_shape, ctx.is_column_major = routing, x.shape, weight.stride(2) != 1
        return _multiply(x, weight, routing)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        x_grad = weight_grad = None
        if weight is not None:
            x_grad = routed_linear(grad, ctx.routing, weight.mT).sum_to_size(ctx.x_shape)
        if x is not None and ctx.is_column_major:  # Autograd would copy a gradient of another layout.
            weight_grad = _OuterProducts.apply(grad, x, ctx.routing).mT
        elif x is not None:
            weight_grad = _OuterProducts.apply(x, grad, ctx.routing)
        return x_grad, weight_grad, None


class _OuterProducts(torch.autograd.Function):
    """The weight's gradient: for each expert, the sum over its rows of `outer(left[row], right[row])`."""

    @staticmethod
    def forward(ctx: Context, left: Tensor, right: Tensor, routing: Routing) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.routing = routing
        if _is_grouped(left, routing, right.shape[2]):
            left, right = (routing.sorted_rows(x, routing.rows) for x in (left, right))
            # On Blackwell the kernel leaves the matrix of an expert without rows uninitialised.
            return F.grouped_mm(left.T, right, offs=routing.ends).masked_fill_(routing.is_idle, 0)
        counts = list(routing.counts.values())
        sums = left.new_zeros(routing.experts, left.shape[2], right.shape[2])
        by_expert = (routing.sorted_rows(x, sum(counts)).split(counts) for x in (left, right))
        for expert, left_rows, right_rows in zip(routing.counts, *by_expert):
            torch.mm(left_rows.T, right_rows, out=sums[expert])
        return sums

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        left, right = ctx.saved_tensors
        left_grad = routed_linear(right, ctx.routing, grad.mT).sum_to_size(left.shape)
        return left_grad, routed_linear(left, ctx.routing, grad).sum_to_size(right.shape), None


def _multiply(x: Tensor, weight: Tensor, routing: Routing) -> Tensor:
    if _is_grouped(x, routing, weight.shape[2]) and _has_aligned_matrices(weight):
        return _grouped(x, weight, routing)
    if _is_gathered(weight, routing):
        return _gathered(x, weight, routing)
    return _looped(x, weight, routing)


def _grouped(x: Tensor, weight: Tensor, routing: Routing) -> Tensor:
    products = F.grouped_mm(routing.sorted_rows(x, routing.rows), weight, offs=routing.ends)
    result = x.new_empty(routing.tokens, routing.slots, weight.shape[2])
    result.flatten(0, 1).index_copy_(0, routing.order, products)
    return result.masked_fill_(routing.is_foreign, 0)  # The kernel has left those rows uninitialised.


def _gathered(x: Tensor, weight: Tensor, routing: Routing) -> Tensor:
    rows = x.expand(-1, routing.slots, -1).reshape(routing.rows, 1, x.shape[2])
    products = torch.bmm(rows, weight[routing.nearest_expert])
    return products.view(routing.tokens, routing.slots, weight.shape[2]).masked_fill(routing.is_foreign, 0)


def _looped(x: Tensor, weight: Tensor, routing: Routing) -> Tensor:
    products = _sorted_products(x, weight, routing)
    result = x.new_zeros(routing.tokens, routing.slots, weight.shape[2])
    result.flatten(0, 1).index_copy_(0, routing.order[: len(products)], products)
    return result


def _sorted_products(x: Tensor, weight: Tensor, routing: Routing) -> Tensor:
    """Return the products of the rank's own rows, sorted by expert."""
    counts = list(routing.counts.values())
    rows, products = routing.sorted_rows(x, sum(counts)), x.new_empty(sum(counts), weight.shape[2])
    for expert, its_rows, its_products in zip(routing.counts, rows.split(counts), products.split(counts)):
        torch.mm(its_rows, weight[expert], out=its_products)
    return products


def _is_grouped(x: Tensor, routing: Routing, other_width: int) -> bool:
    widths = x.shape[2], other_width
    return routing.rows > 0 and has_grouped_kernel(_capability(x.device), x.dtype, routing.experts, *widths)


def _is_gathered(weight: Tensor, routing: Routing) -> bool:
    """The CPU has no wait to avoid."""
    if weight.device.type == "cpu" or weight.numel() == 0:
        return False
    return routing.rows <= most_gathered_rows(weight.nbytes // routing.experts)


def _has_aligned_matrices(weight: Tensor) -> bool:
    """Return whether the grouped kernel can read a weight, which may be a view into a larger one."""
    expert_stride, *matrix_strides = weight.stride()
    is_row_major = matrix_strides[1] == 1 and matrix_strides[0] >= weight.shape[2]
    is_column_major = matrix_strides[0] == 1 and matrix_strides[1] >= weight.shape[1]
    offsets = weight.data_ptr(), expert_stride * weight.itemsize, max(matrix_strides) * weight.itemsize
    return (is_row_major or is_column_major) and not any(n % _GROUPED_ALIGNMENT_BYTES for n in offsets)


@cache
def _capability(device: torch.device) -> float | None:
    """Return the compute capability of a GPU of NVIDIA's. ROCm's GPUs report numbers of another meaning."""
    if device.type != "cuda" or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return major + minor / 10
