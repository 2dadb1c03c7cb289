"""Brings a rank the weights that are not plain, where all their owners are in this process.

A gather is then a copy from each owner, and a reduce-scatter hands each owner its part of the gradient, which
autograd adds up over the replicas, the stages and the overlapping shards.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.plan import Plan
from fxshard.runtime.copies import finish_uploads
from fxshard.runtime.params.assembly import start_assembling
from fxshard.runtime.params.host_gradients import GradientSender, awaiting_gradient
from fxshard.runtime.params.store import Fetched


class LocalSupply:
    """One rank's supply for one call, and for the backward passes through that call."""

    def __init__(self, plan: Plan, fetched: Fetched, rank: int, device: torch.device) -> None:
        # A backward pass may come after the store has renamed its weights, so these are the present ones.
        self._assemblies, self._working = fetched.assemblies[rank], fetched.working[rank]
        self._plan, self._device = plan, device
        self._rank = rank
        self._sender = GradientSender()
        self._writes: dict[str, list[int]] = {}  # to each weight's owners, when it was first fetched

    def owners(self, names: Sequence[str]) -> list[Tensor]:
        return [
            awaiting_gradient(owner) if self._is_on_host(name) else owner
            for name in names
            for owner in self._assemblies[name].owners
        ]

    def start_fetch(self, names: Sequence[str], dtypes: Sequence[torch.dtype]) -> Callable[[], list[Tensor]]:
        shards, unfilled = {}, []
        for name, dtype in zip(names, dtypes, strict=True):
            self._check_unchanged(name)
            if name not in self._working:
                assembly = self._assemblies[name]
                stored_dtype = torch.uint8 if self._plan.weights[name].keeping.encoding else dtype
                shards[name] = torch.empty(assembly.shape, dtype=stored_dtype, device=self._device)
                unfilled.append((assembly, shards[name]))
        copy = start_assembling(unfilled, self._device)
        if copy.event is not None and torch_private.is_in_backward_pass():
            torch_private.after_backward_pass(finish_uploads)

        def wait() -> list[Tensor]:
            copy.wait()
            return [
                shards[name] if name in shards else self._resident(name, dtype)
                for name, dtype in zip(names, dtypes)
            ]

        return wait

    def _resident(self, name: str, dtype: torch.dtype) -> Tensor:
        shard = self._working[name].detach()
        return shard if self._plan.weights[name].keeping.encoding else shard.to(dtype)

    def _check_unchanged(self, name: str) -> None:
        """Refuse what autograd would, if it had saved the weight itself."""
        writes = [torch_private.writes_to(owner) for owner in self._assemblies[name].owners]
        if self._writes.setdefault(name, writes) != writes:
            raise FxshardError(
                f"{name} was changed in place after the forward pass, and the backward pass needs its old "
                "values. Call backward() before the optimizer's step."
            )

    def owner_gradients(
        self, names: Sequence[str], gradients: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        by_owner: list[Tensor | None] = []
        for_host: dict[int, Tensor] = {}  # by their places in `by_owner`
        for name, gradient in zip(names, gradients, strict=True):
            assembly = self._assemblies[name]
            if gradient is None or not self._counts(name, gradient):
                by_owner += [None] * len(assembly.owners)
                continue
            for owner, part in zip(assembly.owners, assembly.split_gradient(gradient)):
                if part is not None and self._is_on_host(name):
                    for_host[len(by_owner)] = part
                elif part is not None:  # as a view, it would keep the whole shard's gradient alive
                    part = part.to(owner.device, copy=part.numel() < gradient.numel())
                by_owner.append(part)
        if for_host:
            for place, arriving in zip(for_host, self._sender.send(list(for_host.values()))):
                by_owner[place] = arriving
        return by_owner

    def _counts(self, name: str, gradient: Tensor) -> bool:
        """Each rank of a tensor group gets a replicated weight's whole gradient, so only the first's counts.

        A derivative of that gradient would have to go back to all of them, which no one rank's node can do.
        """
        _, stage, tp_rank = self._plan.pipeline.coordinates[self._rank]
        if self._plan.weights[name].dim is not None or self._plan.widths[stage] == 1:
            return True
        if torch.is_grad_enabled() and gradient.requires_grad:
            raise FxshardError(
                f"The gradient of {name} can't be differentiated again, because a tensor group replicates it "
                "and it is divided or offloaded. Use tp=1, or zero=1 without offload."
            )
        return tp_rank == 0

    def _is_on_host(self, name: str) -> bool:
        return self._plan.weights[name].keeping.on_host
