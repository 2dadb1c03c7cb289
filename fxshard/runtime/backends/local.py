"""The backend for one process, which runs every rank on that rank's device."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from fxshard.core.mesh import MeshAxis
from fxshard.core.pass_orders import PassOrder
from fxshard.core.plan import Plan
from fxshard.core.schedule import (
    GatherResults,
    Instruction,
    Receive,
    ReduceGradients,
    Send,
)
from fxshard.core.simulator import simulate
from fxshard.frontend.load.source import Source
from fxshard.runtime.backends import joint_collectives, peer_copies
from fxshard.runtime.backends.base import Backend, ByRank, Runner, StreamMaker, Transport
from fxshard.runtime.backends.expert_exchange import LocalExchange
from fxshard.runtime.backends.local_supply import LocalSupply
from fxshard.runtime.copies import to_device
from fxshard.runtime.effects import DeviceConstants
from fxshard.runtime.interpreter import Interpreter
from fxshard.runtime.job import Job, Mode
from fxshard.runtime.params.mirrors import MirroredStore
from fxshard.runtime.params.store import ParameterStore
from fxshard.runtime.program_cache import CompiledCall
from fxshard.runtime.world import World

_Arrival = tuple[Receive, Sequence[Node], ByRank]  # the last is filled when the tensors are copied


class LocalBackend(Backend):
    """Runs all ranks. A transfer is a copy between devices, and a collective takes all ranks' tensors."""

    is_distributed = False

    def __init__(self, plan: Plan, world: World, devices: dict[int, torch.device]) -> None:
        super().__init__(plan, world, devices)
        self.tp_ranks = range(plan.tp)
        for group in plan.pipeline.groups(MeshAxis.TP):
            peer_copies.warm_up([devices[rank] for rank in group])

    def load_parameters(self, source: Source) -> ParameterStore:
        return MirroredStore(source, self.plan, self.devices)

    def agree_on_call(
        self, compiled: CompiledCall, store: ParameterStore, seed: int, generating: bool
    ) -> int:
        return seed

    def runner(self, job: Job, store: ParameterStore, constants: DeviceConstants) -> Runner:
        assert isinstance(store, MirroredStore)
        devices = self.working_devices
        return Interpreter(job, _LocalTransport(job, store, devices), devices, constants).run_as

    def clip_grad_norm_(
        self, store: ParameterStore, parameters: list[nn.Parameter], max_norm: float, norm_type: float
    ) -> Tensor:
        norm = nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
        return to_device(norm, self.device) if norm.is_cpu else norm  # as it is after gradients on the host

    def whole_tensor(
        self, store: ParameterStore, name: str, data_of: Callable[[nn.Parameter], Tensor], everywhere: bool
    ) -> Tensor | None:
        whole = store.empty_whole(name)
        store.write_whole(name, whole, data_of)
        return whole


@functools.lru_cache(maxsize=64)
def _in_turn(make_stream: StreamMaker, order: PassOrder, stages: int, microbatches: int) -> list[Instruction]:
    """Return all stages' instructions in the order in which they would end if the stages were alike."""
    schedule = tuple(make_stream(stage, stages, microbatches) for stage in range(stages))
    ticks = order.ticks
    events = simulate(schedule, lambda instruction: ticks.get(type(instruction), 0))
    return [event.instruction for event in sorted(events, key=lambda event: event.stop_s)]


class _LocalTransport(Transport):
    def __init__(self, job: Job, store: MirroredStore, devices: dict[int, torch.device]) -> None:
        self.job, self.store, self.devices, self.pipeline = job, store, devices, job.plan.pipeline
        self._working_replicas = range(job.division.working_replicas * job.program.cp)
        self.dp_ranks = self._working_replicas[:: job.program.cp]
        self._weights: dict[int, dict[str, Any]] = store.local
        # These lead the gradients of a rank's mirrors to their owners.
        self._links: dict[int, dict[str, Tensor]] = {}
        if job.mode is Mode.AUTOGRAD:
            self._weights = self._weights_for_autograd()
        elif job.mode is Mode.TRAIN_STEP:
            self._weights = self._weights_for_step()
        self._sent: dict[tuple[int, Receive], ByRank] = {}
        # By `dp_rank` and stage: what the next batch of transfers receives, and what the started ones do.
        self._posted: dict[tuple[int, int], list[_Arrival]] = {}
        self._batches: dict[tuple[int, int], deque[list[_Arrival]]] = defaultdict(deque)

    def _weights_for_autograd(self) -> dict[int, dict[str, Any]]:
        """Autograd takes each mirror's gradient to its owner, once for each tensor group."""
        weights = {
            rank: {**self.store.local[rank], **self.store.linked_mirrors(rank)} for rank in self.devices
        }
        if self.job.plan.tp == 1:
            return weights
        for mesh in self.pipeline.meshes:
            for first, *others in map(mesh.tensor_group, self._working_replicas):
                for name, weight in weights[first].items():
                    if others and weight.requires_grad and self.job.plan.weights[name].dim is None:
                        copies = joint_collectives.replicate(weight, [weights[rank][name] for rank in others])
                        for rank, copy in zip((first, *others), copies):
                            weights[rank][name] = copy
        return weights

    def _weights_for_step(self) -> dict[int, dict[str, Any]]:
        """Each mirror sums its microbatches' gradients on its own device, until `reduce_gradients`."""
        self._links = {rank: self.store.linked_mirrors(rank) for rank in self.devices}
        return {
            rank: {
                **self.store.local[rank],
                **{name: link.detach().requires_grad_() for name, link in links.items()},
            }
            for rank, links in self._links.items()
        }

    def instructions(self, make_stream: StreamMaker) -> Iterable[tuple[int, Instruction]]:
        """Replicas take turns, so that their devices work at once.

        A copy between two GPUs makes each wait for all that the other has queued. So gradients and results
        are sent only when every rank's passes are queued.
        """
        plan = self.job.plan
        orders = [
            _in_turn(make_stream, plan.pass_order, plan.pp, len(self.job.microbatches(r)))
            for r in self.dp_ranks
        ]
        turns = [
            (dp_rank, instruction)
            for turn in zip_longest(*orders)
            for dp_rank, instruction in zip(self.dp_ranks, turn)
            if instruction is not None
        ]
        return sorted(turns, key=lambda turn: isinstance(turn[1], ReduceGradients | GatherResults))

    def weight(self, rank: int, name: str) -> Tensor:
        return self._weights[rank][name]

    def supply(self, rank: int) -> LocalSupply:
        return LocalSupply(self.job.plan, self.store.shards, rank, self.devices[rank])

    def exchange(self, rank: int) -> LocalExchange:
        _, stage, tp_rank = self.pipeline.coordinates[rank]
        owners = self.pipeline.meshes[stage].replica_group(tp_rank)
        supplies = [LocalSupply(self.job.plan, self.store.own_experts, x, self.devices[x]) for x in owners]
        return LocalExchange(dict(enumerate(supplies)), [self.devices[owner] for owner in owners])

    def replicate_input(self, x: Tensor, ranks: Sequence[int]) -> Sequence[Tensor]:
        copies = [to_device(x, self.devices[rank]) for rank in ranks]
        has_gradient = x.requires_grad and self.job.mode is not Mode.NO_GRAD and len(ranks) > 1
        return joint_collectives.replicate(copies[0], copies[1:]) if has_gradient else copies

    def replicated_result(self, copies: Sequence[Tensor]) -> Tensor:
        computed = [x for x in copies if x is not None]
        has_gradient = len(computed) > 1 and computed[0].requires_grad
        return joint_collectives.take_first_copy(computed) if has_gradient else computed[0]

    def send(self, dp_rank: int, transfer: Send, nodes: Sequence[Node], tensors: ByRank) -> None:
        self._posted.setdefault((dp_rank, transfer.stage % self.job.plan.pp), [])
        self._sent[dp_rank, transfer.other_end] = tensors

    def receive(self, dp_rank: int, transfer: Receive, nodes: Sequence[Node]) -> ByRank:
        tensors: ByRank = []
        posted = self._posted.setdefault((dp_rank, transfer.stage % self.job.plan.pp), [])
        posted.append((transfer, nodes, tensors))
        return tensors

    def start(self, dp_rank: int, stage: int) -> None:
        if (dp_rank, stage) in self._posted:
            self._batches[dp_rank, stage].append(self._posted.pop((dp_rank, stage)))

    def wait(self, dp_rank: int, stage: int, pending: int = 0) -> None:
        """Copy what was sent. Any earlier, and the receiver's own work would be queued behind the copy."""
        self.start(dp_rank, stage)
        batches = self._batches[dp_rank, stage]
        finished = [batches.popleft() for _ in range(len(batches) - pending)]
        for transfer, nodes, received in chain.from_iterable(finished):
            sent, senders = self._sent.pop((dp_rank, transfer)), self.job.plan.virtual_widths[transfer.peer]
            for replica, first in enumerate(range(0, len(sent), senders), dp_rank):
                received += self._copied(replica, transfer, nodes, sent[first : first + senders])

    def _copied(self, dp_rank: int, transfer: Receive, nodes: Sequence[Node], sent: ByRank) -> ByRank:
        """Return what one tensor group receives from another."""
        devices = [self.devices[rank] for rank in self.pipeline.mesh_of(transfer.stage).tensor_group(dp_rank)]
        if (reshards := self.job.reshards(dp_rank, transfer, nodes)) is None:
            return [[x.to(device) for x in tensors] for device, tensors in zip(devices, sent)]
        by_node = [joint_collectives.cross_mesh(xs, way, devices) for xs, way in zip(zip(*sent), reshards)]
        return [[xs[tp_rank] for xs in by_node] for tp_rank in range(len(devices))]

    def reduce_gradients(self, dp_rank: int, stage: int) -> None:
        for rank in self.job.ranks_of(dp_rank, stage).values():
            for name, link in self._links[rank].items():
                mirror = self._weights[rank][name]
                if mirror.grad is not None:
                    link.backward(mirror.grad)
                    mirror.grad = None

    def gather_results(self, local_results: dict[int, Any]) -> list[Any]:
        return [local_results[result] for result in sorted(local_results)]
