"""Takes a product's backward pass apart: the input's gradient now, and the weight's when it is asked for.

The product runs on a detached weight, so autograd goes through it, and through all collectives, exactly once.
The weight's gradient is a node of its own, outside that graph. It keeps the product's input and the gradient
of its result, and nothing else of the pass.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fxshard.core import torch_private
from fxshard.core.ops.context import Context


@dataclass
class _Product:
    is_transposed: bool
    result_grad: Tensor | None = None

    def keep(self, grad: Tensor | None) -> None:
        self.result_grad = grad


class _WeightGradient(torch.autograd.Function):
    """Returns an empty tensor, from which a backward pass computes the gradient of one product's weight."""

    @staticmethod
    def forward(ctx: Context, weight: Tensor, x: Tensor, product: _Product) -> Tensor:
        ctx.save_for_backward(x)
        ctx.product = product
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Context, _: Tensor) -> tuple[Tensor, None, None]:
        (x,), product = ctx.saved_tensors, ctx.product
        x, grad = (torch.atleast_2d(each).flatten(0, -2) for each in (x, product.result_grad))
        product.result_grad = None
        return (x.T @ grad if product.is_transposed else grad.T @ x), None, None


class DeferredGradients:
    """The weights' gradients that the backward pass of one stage and microbatch leaves for later."""

    def __init__(self) -> None:
        self._roots: list[tuple[Tensor, _Product]] = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Return the context for the forward pass."""
        token = _COLLECTING.set(self)
        try:
            yield
        finally:
            _COLLECTING.reset(token)

    def add(self, x: Tensor, weight: Tensor, result: Tensor, is_transposed: bool) -> None:
        product = _Product(is_transposed)
        result.register_hook(product.keep)
        self._roots.append((_WeightGradient.apply(weight, x.detach(), product), product))

    def set_aside(self) -> None:
        """Right after the backward pass, copy those of the results' gradients whose memory others have too.

        A sum gives one gradient to both of its operands. If the other is a view of a weight, that memory
        becomes the weight's `.grad`, on this stage or an earlier one, and later microbatches add to it.
        """
        products = [product for _, product in self._roots]
        for product in products:  # A view would keep its base, which would count as another's.
            product.keep(None if product.result_grad is None else product.result_grad.detach())
        kept = [(product, product.result_grad) for product in products if product.result_grad is not None]
        own = Counter(grad.untyped_storage() for _, grad in kept)
        for product, grad in kept:
            if torch_private.other_tensors_sharing(grad) >= own[grad.untyped_storage()]:
                product.keep(grad.clone())

    def compute(self) -> None:
        """After the backward pass, add to the `.grad` of each weight whose product it has reached."""
        roots = [root for root, product in self._roots if product.result_grad is not None]
        self._roots = []
        if roots:
            torch.autograd.backward(roots, [torch.empty_like(root) for root in roots])


_COLLECTING: ContextVar[DeferredGradients | None] = ContextVar("deferred_gradients", default=None)


def deferring_linear(x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    """Return `F.linear`, for a weight that is by [input, output] if it `is_transposed`.

    Where gradients are being deferred, that of the weight is. Elsewhere this is an ordinary op.
    """
    deferred = _COLLECTING.get()
    if deferred is None or not (torch.is_grad_enabled() and x.requires_grad and weight.requires_grad):
        return F.linear(x, weight.T if is_transposed else weight, bias)
    result = F.linear(x, weight.detach().T if is_transposed else weight.detach(), bias)
    deferred.add(x, weight, result, is_transposed)
    return result
