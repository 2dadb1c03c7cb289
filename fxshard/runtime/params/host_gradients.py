"""Takes gradients from a device to their owners on the host, while the backward pass goes on.

Autograd runs a device's nodes on that device's thread, and the host's on the caller's. So the device's thread
only starts a copy, and a node of the host waits for it, just before the gradient is added to `.grad`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fxshard.core.ops.context import Context
from fxshard.runtime.copies import Copy, start_download

_ARRIVING = WeakTensorKeyDictionary()  # the `Copy` that fills each gradient on the host


class _AwaitGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, owner: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return owner.detach()

    @staticmethod
    def backward(ctx: Context, gradient: Tensor | None) -> Tensor | None:
        if gradient is not None and (copy := _ARRIVING.pop(gradient, None)) is not None:
            copy.synchronize()
        return gradient


def awaiting_gradient(owner: Tensor) -> Tensor:
    """Return what stands for a host owner as the operand of ONE node, whose gradient `GradientSender` makes.

    With a second use, autograd would add the two gradients before they have arrived.
    """
    return _AwaitGradient.apply(owner) if owner.requires_grad and torch.is_grad_enabled() else owner


class GradientSender:
    """Sends one device's gradients to the host. The device keeps those of at most two calls."""

    def __init__(self) -> None:
        self._last = Copy()

    def send(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """Return tensors on the host, which only a result of `awaiting_gradient` may take as its gradient."""
        if torch.is_grad_enabled() or torch.is_anomaly_enabled():  # autograd follows them, or reads them now
            return [gradient.cpu() for gradient in gradients]
        copy = start_download(gradients)
        on_host, copy.results = copy.results, []  # autograd takes one as `.grad` only if nothing else has it
        for gradient in on_host:
            _ARRIVING[gradient] = copy
        # Or else the host would queue the whole backward pass, with pinned memory for all its gradients.
        before, self._last = self._last, copy
        before.synchronize()
        return on_host
