"""Gives Adam and AdamW torch's fused kernel, without two faults of which its caller would not know.

The kernel goes through the memory of a weight, its gradient and its state side by side. On the CPU it does so
whatever their strides, and then updates the wrong elements. And it does not count its writes, so a backward
pass that comes after the step would take the new weights for those of its forward pass.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from fxshard.runtime.params.master_weights import Settings
from fxshard.runtime.params.optimizer_check import KERNEL_CHOICES
from fxshard.runtime.params.ownership import innermost

_HAVE_FUSED_KERNELS = (torch.optim.Adam, torch.optim.AdamW)
_FUSING_DEVICES = ("cpu", "cuda")


def with_fused_kernel(cls: object, group: Settings, settings: Settings) -> Settings:
    """Return a parameter group that is fused, if the kernel takes it and the caller has chosen no other.

    That is set for the group, and not for the optimizer, which a GradScaler would then treat in another way.
    """
    given = settings | group
    if cls not in _HAVE_FUSED_KERNELS or given.keys() & set(KERNEL_CHOICES):
        return group
    if any(isinstance(x, Tensor) for x in given.get("betas", ())):
        return group
    weights = (each[1] if isinstance(each, tuple) else each for each in group["params"])  # some come named
    return group | {"fused": True} if all(map(_kernel_takes, weights)) else group


def guard_fused_steps(optimizer: Optimizer) -> None:
    """Make the steps of an optimizer's fused groups as safe as any other's."""
    optimizer.register_step_pre_hook(_leave_kernel_if_strided)
    optimizer.register_step_post_hook(_count_writes)


def _kernel_takes(x: object) -> bool:
    if not isinstance(x, Tensor):
        return False
    return x.device.type in _FUSING_DEVICES and not x.is_complex() and x.is_contiguous()


def _fused_groups(optimizer: Optimizer) -> Iterator[Settings]:
    return (group for group in optimizer.param_groups if group.get("fused"))


def _leave_kernel_if_strided(optimizer: Optimizer, *_: object) -> None:
    """A gradient that was assigned, or a state that was loaded, may lie in another order than its weight."""
    if optimizer.defaults.get("fused"):  # The caller's own choice stands, and a GradScaler relies on it.
        return
    states = innermost(optimizer).state
    for group in _fused_groups(optimizer):
        operands = (x for each in group["params"] for x in (each, each.grad, *states.get(each, {}).values()))
        if not all(x.is_contiguous() for x in operands if isinstance(x, Tensor)):
            group["fused"] = None


def _count_writes(optimizer: Optimizer, *_: object) -> None:
    for group in _fused_groups(optimizer):
        torch.autograd.graph.increment_version([each for each in group["params"] if each.grad is not None])
