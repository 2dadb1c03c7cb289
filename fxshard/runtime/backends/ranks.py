"""Under torchrun: this process's rank as a call finds it. It works on a stage, or it is idle.

An idle rank makes every call too. It runs no graph, and is handed the results and the inputs' gradients.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxshard.core.graph import ResultRole, shape, value
from fxshard.core.sizes import concrete
from fxshard.runtime.backends.base import Runner
from fxshard.runtime.backends.distributed_supply import DistributedSupply
from fxshard.runtime.backends.distributed_transport import DistributedTransport
from fxshard.runtime.backends.gradient_paths import input_leaves
from fxshard.runtime.effects import DeviceConstants
from fxshard.runtime.interpreter import Interpreter
from fxshard.runtime.job import Job
from fxshard.runtime.params.grad_sync import GradientSync
from fxshard.runtime.params.gradient_buckets import GradientMemory
from fxshard.runtime.torchrun.groups import Groups
from fxshard.runtime.torchrun.peers import Peers
from fxshard.runtime.world import World


@dataclass(frozen=True, eq=False)
class Rank(ABC):
    """A call's backward pass uses the same one, however much later it is."""

    world: World
    device: torch.device
    groups: Groups
    weights: Mapping[str, nn.Parameter]  # the owners

    @property
    def peers(self) -> Peers:
        assert self.world.peers is not None
        return self.world.peers

    @abstractmethod
    def run(self, job: Job) -> list[Any]:
        """Return the results of a forward pass."""

    def runner(self, job: Job) -> Runner:
        """Return what runs a forward pass, and later ones of the same program and division."""
        return self.run

    @abstractmethod
    def train_step(self, job: Job) -> list[Any]:
        """Return the results of a training step, which adds to the `.grad` of weights and inputs."""

    def handed_over(self, job: Job, results: list[Any]) -> list[Any]:
        """Return the results once the idle ranks have been sent them. A cache stays where it is."""
        roles = job.program.trace.roles
        self.groups.hand_to_idle_ranks([x for x, role in zip(results, roles) if role is not ResultRole.CACHE])
        return results


@dataclass(frozen=True, eq=False)
class WorkingRank(Rank):
    """Interprets its stage's stream."""

    gradient_sync: GradientSync
    working: Mapping[str, Tensor]  # the working copies
    own_experts: Mapping[str, Tensor]  # the pieces of expert-parallel weights that stay on the device
    constants: DeviceConstants
    gradient_memory: GradientMemory

    @property
    def devices(self) -> dict[int, torch.device]:
        return {self.peers.rank: self.device}

    def transport(self, job: Job, weights: Mapping[str, Tensor]) -> DistributedTransport:
        supply = DistributedSupply(self.weights, weights, self.working, self.gradient_sync)
        of_experts = DistributedSupply(
            self.weights, weights, self.own_experts, self.gradient_sync, gathers=False
        )
        return DistributedTransport(job, weights, supply, of_experts, self.gradient_sync)

    def run(self, job: Job) -> list[Any]:
        return self._interpret(job, self.transport(job, self.weights))

    def runner(self, job: Job) -> Runner:
        interpreter = Interpreter(job, self.transport(job, self.weights), self.devices, self.constants)
        return lambda later: self.handed_over(later, interpreter.run_as(later))

    def train_step(self, job: Job) -> list[Any]:
        transport, reached = self.transport(job, self.weights), job.program.weights_upstream_of_loss
        trained = [name for name, x in self.weights.items() if x.requires_grad and name in reached]
        with transport.expecting_gradients(trained, trained, _trained_inputs(job), self.gradient_memory):
            return self._interpret(job, transport)

    def _interpret(self, job: Job, transport: DistributedTransport) -> list[Any]:
        return self.handed_over(job, Interpreter(job, transport, self.devices, self.constants).run())


class IdleRank(Rank):
    """Waits for what the others compute."""

    def run(self, job: Job) -> list[Any]:
        sizes = job.sizes_for(job.rows)
        results: list[Any] = [
            {}
            if role is ResultRole.CACHE
            else torch.empty(concrete(shape(node), sizes), dtype=value(node).dtype, device=self.device)
            for node, role in zip(job.program.results, job.program.trace.roles)
        ]
        return self.handed_over(job, results)

    def train_step(self, job: Job) -> list[Any]:
        self.receive_gradients(_trained_inputs(job))
        return self.run(job)

    def receive_gradients(self, inputs: Sequence[Tensor]) -> None:
        """Give a call's inputs the `.grad` that a backward pass has given them on the working ranks."""
        grads = [torch.empty(x.shape, dtype=x.dtype, device=self.device) for x in inputs]
        self.groups.hand_to_idle_ranks(grads)
        for x, grad in zip(inputs, grads):
            x.grad = grad.to(x.device)


def _trained_inputs(job: Job) -> list[Tensor]:
    return [job.inputs[leaf] for leaf in input_leaves(job.program, job.program.upstream_of_loss)]
