"""Under torchrun: a forward pass that keeps each microbatch's graph, and the backward pass over them."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.fx import Node

from fxshard.core.graph import ResultRole
from fxshard.runtime.backends.base import ByRank, Transport
from fxshard.runtime.effects import DeviceConstants
from fxshard.runtime.interpreter import Interpreter, Task
from fxshard.runtime.job import Job
from fxshard.runtime.merging import microbatch_gradient


class Recording(Interpreter):
    """Interprets the two halves of `forward_then_backward` on one rank, each when it is asked to.

    Of a stage's outputs it keeps only their edges in autograd's graph, so their memory is freed as usual.
    """

    def __init__(
        self,
        job: Job,
        transport: Transport,
        devices: Mapping[int, torch.device],
        constants: DeviceConstants,
        requiring_grad: Container[Node],
    ) -> None:
        super().__init__(job, transport, devices, constants)
        self._is_cut, self._with_gradient = True, requiring_grad
        self._edges: dict[Task, list[GradientEdge | None]] = {}
        self._result_grads: Mapping[int, Tensor] = {}
        self._retains_graph = False
        self._has_results = True

    def run(self) -> list[Any]:
        with torch.enable_grad():
            return super().run()

    def run_without_results(self) -> None:
        """Record the forward pass of a call whose results the caller already has."""
        self._has_results = False
        self.run()

    def run_backward(self, grads: Mapping[int, Tensor], reached: Container[Node], retain_graph: bool) -> None:
        """Send the gradients of some results back through the nodes that they reach, to the leaves' `.grad`.

        Each is the whole batch's gradient, or that of this rank's shard of a cache entry.
        """
        self._result_grads, self._with_gradient, self._retains_graph = grads, reached, retain_graph
        self._run_stream(self.transport.instructions(self.job.plan.pass_order.backward_only))
        self._result_grads = {}

    def _forward(self, at: Task) -> None:
        (outputs,) = self._run_stage(at)
        self._edges[at] = [get_gradient_edge(x) if x.requires_grad else None for x in outputs]
        if at.stage < len(self.program.stages) - 1:
            self._outputs[at] = [[x.detach() for x in outputs]]

    def _collect(self, at: Task, outputs: ByRank) -> None:
        if self._has_results:
            super()._collect(at, outputs)

    def _gather_results(self) -> None:
        if self._has_results:
            super()._gather_results()

    def _backward(self, at: Task) -> None:
        graph = self.program.stages[at.stage]
        edges = self._edges[at] if self._retains_graph else self._edges.pop(at)
        sent = [
            edge for edge, node in zip(edges, self.program.leaving(at.stage)) if node in self._with_gradient
        ]
        pairs = list(zip(sent, self._output_grads.pop(at, [[]])[0], strict=True))
        for result, edge in zip(graph.results, edges[len(graph.sent) :]):
            if result in self._result_grads:
                pairs.append((edge, self._gradient_of(result, at)))
        if roots := [(edge, grad) for edge, grad in pairs if edge is not None]:
            torch.autograd.backward(
                [edge for edge, _ in roots], [grad for _, grad in roots], retain_graph=self._retains_graph
            )

    def _gradient_of(self, result: int, at: Task) -> Tensor:
        grad = self._result_grads[result]
        if self.program.trace.roles[result] is ResultRole.CACHE:
            return grad
        rows = self._microbatches[at.dp_rank][at.microbatch]
        grad = microbatch_gradient(self.job, result, grad, at.dp_rank, rows)
        return torch.zeros_like(grad) if self.job.is_filler(at.dp_rank, at.microbatch) else grad

    def _input_grads(self, at: Task) -> ByRank:
        received = self._received[at]
        grads = super()._input_grads(at)
        if self._retains_graph:
            self._received[at] = received
            for x in received[0]:
                x.grad = None
        return grads
