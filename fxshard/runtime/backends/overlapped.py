"""Forms of a tensor group's all-reduces that work in place, and run beside the rank's own work.

They keep the gradient convention of core/collectives.py. lone_rank.py puts them into a rank's graph.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from fxshard.core import collectives, pairs
from fxshard.core.ops.context import Context


class PendingSum(NamedTuple):
    """A tensor that holds the ranks' sum once the work is done."""

    total: Tensor
    work: pairs.PendingSwap | dist.Work


def _to_sum_in(x: Tensor, is_spare: bool) -> Tensor:
    """Autograd does not see the sum, which is right: an all-reduce passes its gradient on as it is."""
    return x.contiguous() if is_spare else x.clone(memory_format=torch.contiguous_format)


def all_reduce(x: Tensor, group: ProcessGroup, is_spare: bool) -> Tensor:
    """Return the sum of the ranks' partial tensors. It may take the memory of one that `is_spare`."""
    total = _to_sum_in(x, is_spare)
    pairs.sum_in_place(total.detach(), group)
    return total


def start_all_reduce(x: Tensor, group: ProcessGroup, is_spare: bool) -> PendingSum:
    total = _to_sum_in(x, is_spare)
    return PendingSum(total, pairs.start_sum(total.detach(), group))


def wait(pending: PendingSum) -> Tensor:
    pending.work.wait()
    return pending.total


def projections(x: Tensor, group: ProcessGroup, *parameters: Tensor | None) -> Sequence[Tensor]:
    """Return column-parallel products of one input. `parameters` has each one's weight, and then its bias."""
    if x.requires_grad and x.is_floating_point() and all(map(_is_usual, parameters[::2], parameters[1::2])):
        return _Projections.apply(x, group, *parameters)
    return _products(collectives.copy_to_tensor_group(x, group), parameters)


def _is_usual(weight: Tensor | None, bias: Tensor | None) -> bool:
    """`linear` also takes a vector for its weight, and a bias that is broadcast."""
    return weight is not None and weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])


def _products(x: Tensor, parameters: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    layers = zip(parameters[::2], parameters[1::2])
    return tuple(F.linear(x, weight, bias) for weight, bias in layers if weight is not None)


class _Projections(torch.autograd.Function):
    """With y_i = x W_i^T + b_i, and g_i for the gradient of y_i:

    dx = sum over the ranks of (sum_i g_i W_i)      whose all-reduce runs during
    dW_i = g_i^T x,   db_i = the sum of g_i's rows
    """

    @staticmethod
    def forward(ctx: Context, x: Tensor, group: ProcessGroup, *parameters: Tensor | None) -> Sequence[Tensor]:
        ctx.group, ctx.shape = group, x.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2::2]) else None, *parameters[::2])
        return _products(x, parameters)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        rows, width = math.prod(ctx.shape[:-1]), ctx.shape[-1]
        matrices = [None if grad is None else grad.reshape(rows, grad.shape[-1]) for grad in grads]
        x_grad = None
        for grad, weight in zip(matrices, weights):
            if grad is not None:
                x_grad = grad @ weight if x_grad is None else x_grad.addmm_(grad, weight)
        if x_grad is None:
            x_grad = weights[0].new_zeros(rows, width)
        pending = start_all_reduce(x_grad, ctx.group, is_spare=True)

        reached = {index: grad for index, grad in enumerate(matrices) if grad is not None}
        for_weights, for_biases = ctx.needs_input_grad[2::2], ctx.needs_input_grad[3::2]
        weight_grads: dict[int, Tensor] = {}
        if trained := {index: grad for index, grad in reached.items() if for_weights[index]}:
            products = _weight_gradients(list(trained.values()), x.reshape(rows, width))
            weight_grads = dict(zip(trained, products))
        bias_grads = {index: grad.sum(0) for index, grad in reached.items() if for_biases[index]}
        by_parameter = (kind.get(index) for index in range(len(grads)) for kind in (weight_grads, bias_grads))
        return wait(pending).view(ctx.shape), None, *by_parameter


def _weight_gradients(grads: list[Tensor], x: Tensor) -> Sequence[Tensor]:
    """Return each g_i^T x. If the g_i together are no wider than x, one product is quicker than several."""
    widths = [grad.shape[1] for grad in grads]
    if len(grads) > 1 and sum(widths) <= x.shape[1]:
        return (torch.cat(grads, 1).T @ x).split(widths)
    return [grad.T @ x for grad in grads]
