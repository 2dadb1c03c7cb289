"""The executor for one process: every rank's graph runs here, on its own device, under plain autograd."""

from typing import Any

import torch
from torch import Tensor

from fxshard.core.graph import ResultRole
from fxshard.runtime.backends.actions import in_dependency_order
from fxshard.runtime.job import Collector, Job, backward


class _Results:
    def __init__(self, job: Job) -> None:
        self.job, roles = job, job.program.trace.roles
        self.found: list[Any] = [
            {} if role is ResultRole.CACHE else Collector(job, i, (0, job.rows), job.devices[0])
            for i, role in enumerate(roles)
        ]

    def add(
        self, replica: int, stage: int, rows: tuple[int, int], outputs: list[Any], detach: bool = False
    ) -> None:
        part = self.job.program.parts[stage]
        for at, i in enumerate(part.results, len(part.sent)):
            if isinstance(self.found[i], dict):
                self.found[i].update(zip(self.job.ranks(replica, stage), (each[at] for each in outputs)))
            else:
                self.found[i].add(rows, outputs[0][at].detach() if detach else outputs[0][at])

    def merged(self) -> list[Any]:
        return [each if isinstance(each, dict) else each.merged() for each in self.found]


def _replicas(job: Job) -> range:
    return range(job.plan.dp if job.program.divided else 1)


def _passed_on(job: Job, replica: int, stage: int, outputs: list[Any]) -> list[list[Tensor]]:
    """What a stage sent, on the next stage's devices."""
    if stage == job.plan.pp - 1:
        return []
    sent = len(job.program.parts[stage].sent)
    return [
        [x.to(job.devices[rank]) for x in each[:sent]]
        for rank, each in zip(job.ranks(replica, stage + 1), outputs)
    ]


def forward(job: Job) -> list[Any]:
    """The results: tensors on the first rank's device, and for a cache entry its parts by rank."""
    found = _Results(job)
    for replica in _replicas(job):
        for rows in job.microbatches(replica):
            received: list[list[Tensor]] = [[] for _ in range(job.plan.tp)]
            for stage in range(job.plan.pp):
                outputs = job.run(replica, stage, rows, received)
                found.add(replica, stage, rows, outputs)
                received = _passed_on(job, replica, stage, outputs)
                del outputs
    return found.merged()


def train_step(job: Job) -> list[Any]:
    """Autograd's graph is cut between the stages, so that each frees a microbatch when the schedule says."""
    found, parts = _Results(job), job.program.parts
    inputs: dict[tuple[int, int, int], list[list[Tensor]]] = {}
    outputs: dict[tuple[int, int, int], list[Any]] = {}

    def compute(replica: int, stage: int, m: int) -> None:
        rows = job.microbatches(replica)[m]
        received = inputs.get((replica, stage, m), [[] for _ in range(job.plan.tp)])
        made = outputs[replica, stage, m] = job.run(replica, stage, rows, [list(each) for each in received])
        found.add(replica, stage, rows, made, detach=True)
        if passed := _passed_on(job, replica, stage, made):
            inputs[replica, stage + 1, m] = [
                [x.detach().requires_grad_(x.requires_grad) for x in xs] for xs in passed
            ]

    def differentiate(replica: int, stage: int, m: int) -> None:
        made, taken = outputs.pop((replica, stage, m)), inputs.pop((replica, stage + 1, m), [])
        ends = [
            (x, y.grad if y.grad is None else y.grad.to(x.device))
            for xs, ys in zip(made, taken)
            for x, y in zip(xs, ys)
        ]
        for at, i in enumerate(parts[stage].results, len(parts[stage].sent)):
            if job.program.trace.roles[i] is ResultRole.LOSS:
                ends.append((made[0][at], torch.ones_like(made[0][at])))
        backward([x for x, _ in ends], [grad for _, grad in ends])

    orders = [in_dependency_order(job.plan.pp, len(job.microbatches(replica))) for replica in _replicas(job)]
    for step in range(len(orders[0])):  # replicas take turns, so that their GPUs work at once
        for replica, order in enumerate(orders):
            for stage, action in order[step : step + 1]:
                (compute if action.kind == "forward" else differentiate)(replica, stage, action.microbatch)
    return found.merged()
