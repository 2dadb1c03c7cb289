"""Under torchrun: brings this rank the weights that are not plain, and takes their gradients to the owners.

A divided weight is gathered from the replicas, and its gradient is reduce-scattered. The replicas run one
graph on as many microbatches, so they ask for the same weights in the same order.
"""

import contextlib
from collections.abc import Callable, Container, Mapping, Sequence

import torch
from torch import Tensor, nn

from fxshard.core import torch_private
from fxshard.runtime.copies import Copy, Direction, on_side_stream, start_upload
from fxshard.runtime.params import changes, gathered_copies
from fxshard.runtime.params.grad_sync import GradientSync
from fxshard.runtime.params.gradient_buckets import GradientBuckets
from fxshard.runtime.params.host_gradients import GradientSender, awaiting_gradient
from fxshard.runtime.torchrun.pieces import Division, Gather, ReduceScatter, division_of


class DistributedSupply:
    """This rank's supply for one call and the backward passes through it, or for a repeated step's tokens.

    `leaves` take the owners' gradients. Each is the owner itself, or a tensor with its memory.
    Unless it `gathers`, it brings only this replica's pieces, as the owner of some experts computes with.
    """

    def __init__(
        self,
        owners: Mapping[str, nn.Parameter],
        leaves: Mapping[str, Tensor],
        working: Mapping[str, Tensor],
        gradient_sync: GradientSync,
        gathers: bool = True,
    ) -> None:
        self._gathers = gathers
        self._owners, self._leaves, self._working = owners, leaves, working
        self._plan, self._device = gradient_sync.plan, gradient_sync.device
        self._replicas, self._at = gradient_sync.groups.replicas, gradient_sync.coordinates
        self._sender = GradientSender()
        self.reached: Container[str] = ()  # the weights that the coming backward pass reaches on any rank
        self.buckets: GradientBuckets | None = None  # in which it leaves their gradients
        self._arriving: list[tuple[list[str], ReduceScatter]] = []

    def owners(self, names: Sequence[str]) -> list[Tensor]:
        return [
            awaiting_gradient(self._leaves[name]) if self._is_on_host(name) else self._leaves[name]
            for name in names
        ]

    def start_fetch(self, names: Sequence[str], dtypes: Sequence[torch.dtype]) -> Callable[[], list[Tensor]]:
        wanted = {
            name: torch.uint8 if self._plan.weights[name].keeping.encoding else dtype
            for name, dtype in zip(names, dtypes, strict=True)
        }
        gathered = {name: dtype for name, dtype in wanted.items() if self._needs_gathering(name)}
        uploaded = [name for name in wanted if name not in gathered and name not in self._working]
        finish_gather = self._start_gather(gathered) if gathered else dict[str, Tensor]
        upload = start_upload(
            [self._leaves[name].detach() for name in uploaded],
            self._device,
            [wanted[name] for name in uploaded],
        )

        def wait() -> list[Tensor]:
            shards = finish_gather() | dict(zip(uploaded, upload.wait()))
            return [
                self._working[name].detach().to(wanted[name]) if name in self._working else shards[name]
                for name in names
            ]

        return wait

    def _needs_gathering(self, name: str) -> bool:
        is_current = name in self._working and gathered_copies.is_current(self._working[name])
        return self._is_gathered(name) and not is_current

    def _is_gathered(self, name: str) -> bool:
        return self._gathers and self._plan.weights[name].keeping.divided

    def _start_gather(self, wanted: Mapping[str, torch.dtype]) -> Callable[[], dict[str, Tensor]]:
        """A working copy is gathered in its own dtype, since later calls may want another."""
        working = {name: self._working[name] for name in wanted if name in self._working}
        dtypes = [working[name].dtype if name in working else dtype for name, dtype in wanted.items()]
        gather = Gather([self._division(name) for name in wanted], dtypes, self._device, self._replicas)
        pieces = {name: self._leaves[name].detach() for name in wanted}
        on_host = [name for name in wanted if pieces[name].device != self._device]
        # Started from the copies' stream, the gather follows the upload, and the device computes meanwhile.
        stream = on_side_stream(self._device, Direction.UPLOAD) if on_host else contextlib.nullcontext(Copy())
        with stream as copy:
            copy.kept.append(gather.buffer.flat)
            pieces |= zip(on_host, start_upload([pieces[name] for name in on_host], self._device).wait())
            gather.start(list(pieces.values()))

        def finish() -> dict[str, Tensor]:
            copy.wait()
            # Through `data`, so that a call which has saved the same values can still run its backward pass.
            shards = gather.finish([working[name].data if name in working else None for name in wanted])
            for name, shard in working.items():
                gathered_copies.note_filled(shard, self._owners[name])
            return dict(zip(wanted, shards))

        return finish

    def owner_gradients(
        self, names: Sequence[str], gradients: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Which gradients are reduce-scattered follows from the graph, and not from this replica's rows.

        Where it can, a reduce-scatter runs until the next one starts. Autograd is then given None, and the
        pieces are added to `.grad` when they have arrived.
        """
        by_name = dict(zip(names, gradients, strict=True))
        for_owners: dict[str, Tensor] = {}
        divided: dict[torch.dtype, list[str]] = {}
        for name, gradient in by_name.items():
            dtype = self._leaves[name].dtype
            if name in self.reached and self._is_gathered(name):
                divided.setdefault(dtype, []).append(name)
            elif name in self.reached and gradient is not None:
                for_owners[name] = gradient.to(dtype)
        if divided:
            self._add_arriving_gradients()
        for dtype, alike in divided.items():
            shards, divisions = [by_name[name] for name in alike], [self._division(name) for name in alike]
            scatter = ReduceScatter(shards, divisions, dtype, self._device, self._replicas)
            if all(map(self._may_arrive_later, alike)):
                self._arriving.append((alike, scatter))
                torch_private.after_backward_pass(self._add_arriving_gradients)
            else:
                for_owners |= zip(alike, map(Tensor.clone, scatter.finish()))
        if on_host := [name for name in for_owners if self._is_on_host(name)]:
            for_owners |= zip(on_host, self._sender.send([for_owners[name] for name in on_host]))
        return [for_owners.get(name) for name in names]

    def forget_gradients(self) -> None:
        """Let go of what the backward passes have used, also if one of them has failed."""
        self.buckets, self._arriving = None, []

    def _may_arrive_later(self, name: str) -> bool:
        """Hooks, and the copy to the host, need a gradient that autograd brings."""
        return not (self._is_on_host(name) or torch_private.has_gradient_hooks(self._leaves[name]))

    def _add_arriving_gradients(self) -> None:
        while self._arriving:
            names, scatter = self._arriving.pop(0)
            with changes.only_reading():  # A device has a thread of its own for the backward pass.
                for name, piece in zip(names, scatter.finish()):
                    if self.buckets is None or not self.buckets.add(name, piece):
                        leaf = self._leaves[name]
                        leaf.grad = piece.clone() if leaf.grad is None else leaf.grad.add_(piece)

    def _division(self, name: str) -> Division:
        return division_of(self._plan.placement(name, self._at.stage), self._at.tp_rank, self._plan.replicas)

    def _is_on_host(self, name: str) -> bool:
        """On a CPU rank an owner on the host is as near as any other."""
        return self._leaves[name].device != self._device
