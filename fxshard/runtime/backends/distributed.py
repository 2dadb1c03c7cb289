"""The executor under torchrun: this process is one rank, and follows its stage's schedule."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fxshard.core import collectives
from fxshard.core.graph import ResultRole, results
from fxshard.passes.microbatch import Merge
from fxshard.passes.microbatch_builder import BatchShard
from fxshard.runtime.backends.actions import Action, one_f_one_b
from fxshard.runtime.job import Collector, Job, backward
from fxshard.runtime.world import Groups, place_of, rank_at

Transfer = tuple[Any, Tensor, int]  # isend or irecv, the tensor, and the other stage


class _Rank:
    def __init__(self, job: Job, groups: Groups, training: bool) -> None:
        (self.rank,) = job.devices
        self.job, self.groups, self.training = job, groups, training
        self.replica, self.stage, self.member = place_of(job.plan, self.rank)
        self.part, self.rows = job.program.parts[self.stage], job.microbatches(self.replica)
        span, device = job.rows_of(self.replica), job.devices[self.rank]
        roles = job.program.trace.roles
        self.found: dict[int, Any] = {
            i: {} if roles[i] is ResultRole.CACHE else Collector(job, i, span, device)
            for i in self.part.results
        }
        # By microbatch.
        self.received: dict[int, list[Tensor]] = {}
        self.outputs: dict[int, list[Tensor]] = {}
        self.grads: dict[int, list[Tensor | None]] = {}

    def exchange(self, transfers: Sequence[Transfer]) -> None:
        plan = self.job.plan
        posted = [
            dist.P2POp(kind, x, rank_at(plan, self.replica, stage, self.member), self.groups.pipeline)
            for kind, x, stage in transfers
            if x.numel()
        ]
        for work in dist.batch_isend_irecv(posted) if posted else ():
            work.wait()

    def transfers(self, action: Action) -> list[Transfer]:
        m, job, learning = action.microbatch, self.job, self.job.program.behind_loss
        if action.kind == "recv_forward":
            self.received[m] = [job.empty(node, self.rows[m], self.rank) for node in self.part.received]
            return [(dist.irecv, x, self.stage - 1) for x in self.received[m]]
        if action.kind == "send_forward":
            sent = (self.outputs[m] if self.training else self.outputs.pop(m))[: len(self.part.sent)]
            return [(dist.isend, x.detach().contiguous(), self.stage + 1) for x in sent]
        if action.kind == "recv_backward":
            self.grads[m] = [
                job.empty(n, self.rows[m], self.rank) if n in learning else None for n in self.part.sent
            ]
            return [(dist.irecv, x, self.stage + 1) for x in self.grads[m] if x is not None]
        taken = [x for x in self.received.pop(m) if x.requires_grad]
        return [
            (dist.isend, torch.zeros_like(x) if x.grad is None else x.grad.contiguous(), self.stage - 1)
            for x in taken
        ]

    def forward(self, m: int) -> None:
        received = list(self.received.get(m, ())) if self.training else self.received.pop(m, [])
        for x, node in zip(received if self.training else (), self.part.received):
            x.requires_grad_(node in self.job.program.behind_loss)
        (made,) = self.job.run(self.replica, self.stage, self.rows[m], [received])
        for i, x in zip(self.part.results, made[len(self.part.sent) :]):
            if isinstance(self.found[i], dict):
                self.found[i][self.rank] = x
            else:
                self.found[i].add(self.rows[m], x.detach() if self.training else x)
        if self.training or self.stage < self.job.plan.pp - 1:
            self.outputs[m] = made

    def backward(self, m: int) -> None:
        made, program = self.outputs.pop(m), self.job.program
        share = 1 if program.divided else 1 / self.job.plan.dp  # replicas that all took the whole batch
        seeds = [
            torch.full_like(x, share) if program.trace.roles[i] is ResultRole.LOSS else None
            for i, x in zip(self.part.results, made[len(self.part.sent) :])
        ]
        backward(made, [*self.grads.pop(m, ()), *seeds])

    def run(self) -> list[Any]:
        for step in one_f_one_b(self.stage, self.job.plan.pp, len(self.rows), self.training):
            if step[0].kind in ("forward", "backward"):
                getattr(self, step[0].kind)(step[0].microbatch)
            else:
                self.exchange([transfer for action in step for transfer in self.transfers(action)])
        return self._shared()

    def _across_replicas(self, i: int, x: Tensor) -> Tensor:
        job, group, merge = self.job, self.groups.replicas, self.job.program.merges[i]
        if group is None:
            return x
        if isinstance(merge, BatchShard):
            held = tuple((job.rows_of(replica),) for replica in range(job.plan.dp))
            return collectives.all_gather(x, merge.dim, job.factors(i, (0, job.rows)), held, group)
        return (
            collectives.all_reduce(x, group)
            if merge is Merge.SUM
            else collectives.keep_first_gradient(x, self.replica, group)
        )

    def _shared(self) -> list[Any]:
        """Every rank gets the whole batch's results."""
        job, trace = self.job, self.job.program.trace
        shared: list[Any] = []
        for i, node in enumerate(results(trace.graph)):
            if trace.roles[i] is ResultRole.CACHE:
                shared.append(self.found.get(i, {}))
            elif i in self.found:
                shared.append(self._across_replicas(i, self.found.pop(i).merged()))
                others = [stage for stage in range(job.plan.pp) if stage != self.stage]
                dense = shared[-1].detach().contiguous() if others else None
                self.exchange([(dist.isend, dense, stage) for stage in others])  # type: ignore[misc]
            else:
                shared.append(job.empty(node, (0, job.rows), self.rank))
                self.exchange([(dist.irecv, shared[-1], job.program.result_stages[i])])
        return shared


def forward(job: Job, groups: Groups) -> list[Any]:
    return _Rank(job, groups, training=False).run()


def train_step(job: Job, groups: Groups) -> list[Any]:
    return _Rank(job, groups, training=True).run()
