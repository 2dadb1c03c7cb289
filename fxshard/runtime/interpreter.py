"""Runs the instruction stream of one call, on either backend."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxshard.core.graph import ResultRole
from fxshard.core.ops.decoded_weights import EncodedShard, decoding_again
from fxshard.core.ops.deferring import DeferredGradients
from fxshard.core.ops.dispatch import Dispatcher
from fxshard.core.ops.fetching import Fetcher, fetching_again
from fxshard.core.ops.regathering import gathering_again
from fxshard.core.schedule import (
    Backward,
    Forward,
    GatherResults,
    Instruction,
    Payload,
    Receive,
    ReduceGradients,
    Send,
    Start,
    Wait,
    WeightGradients,
)
from fxshard.passes.microbatch import needs_first_pass
from fxshard.runtime.backends.base import ByRank, Transport
from fxshard.runtime.batch_totals import BatchTotals
from fxshard.runtime.effects import DeviceConstants
from fxshard.runtime.feeds import StageFeeds, Totals
from fxshard.runtime.job import Job, Mode
from fxshard.runtime.merging import CacheMerger, Merger
from fxshard.runtime.offloaded_activations import Offloader


class Task(NamedTuple):
    """One stage's work on one microbatch. In one process the rest of the replica's context group joins in."""

    dp_rank: int
    stage: int  # the virtual one, as in the program
    microbatch: int


@contextlib.contextmanager
def _saving_less(feeds: Sequence[object]) -> Iterator[None]:
    """Run a stage so that autograd keeps nothing fetched, decoded or gathered, and offloads as planned."""
    with contextlib.ExitStack() as layers:
        if offloader := next((x for x in feeds if isinstance(x, Offloader)), None):
            layers.callback(offloader.finish)
            layers.enter_context(offloader.saving(staying=feeds))
        layers.enter_context(fetching_again())
        layers.enter_context(gathering_again())
        if any(isinstance(x, EncodedShard | Dispatcher) for x in feeds):
            layers.enter_context(decoding_again())
        yield


class Interpreter:
    """Keeps what is in flight between the instructions of one job. The transport moves the tensors."""

    def __init__(
        self,
        job: Job,
        transport: Transport,
        devices: Mapping[int, torch.device],
        constants: DeviceConstants,
    ) -> None:
        self.job, self.transport, self.devices, self.constants = job, transport, devices, constants
        self.program, self.is_train_step = job.program, job.mode is Mode.TRAIN_STEP
        # Where autograd's graph is cut at the stage boundaries, the stream sends these nodes' gradients back.
        self._with_gradient: Container[Node] = self.program.upstream_of_loss if self.is_train_step else ()
        self._is_cut = self.is_train_step
        self._microbatches = {dp_rank: job.microbatches(dp_rank) for dp_rank in transport.dp_ranks}
        self._loss_scales: dict[torch.device, Tensor] = {}
        self._received: dict[Task, ByRank] = {}
        self._outputs: dict[Task, ByRank] = {}
        self._output_grads: dict[Task, ByRank] = {}
        self._deferred: dict[Task, DeferredGradients] = {}
        self._mergers: dict[int, dict[int, Merger]] = {}  # by result and `dp_rank`
        self._cache_merger = CacheMerger()
        working = job.plan.pipeline.coordinates
        stages = sorted({working[rank].stage for rank in devices if rank in working})
        self._streams = list(itertools.product(transport.dp_ranks, stages))
        self._streams_running = 0
        self._feeds = {
            (dp_rank, virtual): StageFeeds(job, transport, devices, constants, dp_rank, virtual)
            for dp_rank, stage in self._streams
            for virtual in range(stage, len(self.program.stages), job.plan.pp)
        }
        self._call_values: dict[tuple[int, int], list[Any]] = {}  # by `dp_rank` and virtual stage
        order = job.plan.pass_order
        self._instructions = list(
            transport.instructions(order.train_step if self.is_train_step else order.forward_only)
        )
        self._needs_first_pass = needs_first_pass(
            job.program.trace, job.division.most_microbatches, len(transport.dp_ranks)
        )
        self._results: list[Any] = []
        # By stage, and by the key of a rank in its function.
        self._totals: dict[tuple[int, int], BatchTotals] = defaultdict(
            lambda: BatchTotals(transport.sum_over_processes)
        )

    def run(self) -> list[Any]:
        """Return the graph's results: tensors for the whole batch, or a cache entry's shards by rank."""
        job = self.job
        if self._needs_first_pass:
            forward = replace(job, mode=Mode.NO_GRAD, cache_shards=dict(job.cache_shards))
            self._totals = _FirstPass(forward, self.transport, self.devices, self.constants).totals()
        self._send_inputs()
        if (scale := job.loss_scale) is not None:
            self._loss_scales = {device: scale.to(device) for device in self.devices.values()}
        self._streams_running = len(self._streams)
        self._run_stream(self._instructions)
        results, self._results = self._results, []
        return results

    def run_as(self, job: Job) -> list[Any]:
        """Run a job that differs from this one's only in its inputs, sizes, seed, constants and cache.

        None of its tensors are kept.
        """
        own, self.job, self.transport.job = self.job, job, job
        results = self.run()
        self.job = self.transport.job = own
        self._call_values.clear()
        self._totals.clear()
        return results

    def _send_inputs(self) -> None:
        """Inputs go out first. Later, a copy would wait for the work that is queued on their device."""
        self._call_values = {at: feeds.of_call(self.job) for at, feeds in self._feeds.items()}

    def _run_stream(self, instructions: Iterable[tuple[int, Instruction]]) -> None:
        for dp_rank, instruction in instructions:
            self._execute(dp_rank, instruction)

    def _execute(self, dp_rank: int, instruction: Instruction) -> None:
        match instruction:
            case Forward(stage, microbatch):
                self._forward(Task(dp_rank, stage, microbatch))
            case Backward(stage, microbatch):
                self._backward(task := Task(dp_rank, stage, microbatch))
                if task in self._deferred:
                    self._deferred[task].set_aside()
            case WeightGradients(stage, microbatch):
                self._deferred.pop(Task(dp_rank, stage, microbatch)).compute()
            case Send(stage, microbatch, _, payload):
                tensors_of = self._activations if payload is Payload.ACTIVATIONS else self._input_grads
                tensors = tensors_of(Task(dp_rank, stage, microbatch))
                self.transport.send(dp_rank, instruction, self._transferred(instruction), tensors)
            case Receive(stage, microbatch, _, payload):
                by_task = self._received if payload is Payload.ACTIVATIONS else self._output_grads
                tensors = self.transport.receive(dp_rank, instruction, self._transferred(instruction))
                by_task[Task(dp_rank, stage, microbatch)] = tensors
            case Start(stage):
                self.transport.start(dp_rank, stage)
            case Wait(stage, pending):
                self.transport.wait(dp_rank, stage, pending)
            case ReduceGradients(stage):
                self.transport.reduce_gradients(dp_rank, stage)
            case GatherResults():
                self._gather_results()

    def _transferred(self, transfer: Send | Receive) -> Sequence[Node]:
        """Return the nodes whose values or gradients a transfer carries, as the later stage has them."""
        nodes = self.program.stages[max(transfer.stage, transfer.peer)].received
        if transfer.payload is Payload.ACTIVATIONS:
            return nodes
        return [node for node in nodes if node in self._with_gradient]

    def _forward(self, at: Task) -> None:
        if self.is_train_step and self.job.plan.pass_order.splits_backward:
            with self._deferred.setdefault(at, DeferredGradients()).collecting():
                outputs = self._run_stage(at)
        else:
            outputs = self._run_stage(at)
        if self.is_train_step or at.stage < len(self.program.stages) - 1:
            self._outputs[at] = outputs

    def _run_stage(self, at: Task) -> ByRank:
        """Return what each rank sends, followed by its results, which are also collected."""
        function, feeds = self.program.function(at.stage), self._feeds_of(at)
        with _saving_less(feeds) if function.saves_less else contextlib.nullcontext():
            outputs = function.run(feeds)
        self.transport.align_fetches(at.microbatch, (x for x in feeds if isinstance(x, Fetcher)))
        if not self.job.is_filler(at.dp_rank, at.microbatch):
            self._collect(at, outputs)
        return outputs

    def _backward(self, at: Task) -> None:
        """Every rank starts from the loss, and from the gradients of what it has sent."""
        graph, roles = self.program.stages[at.stage], self.program.trace.roles
        outputs = self._outputs.pop(at)
        pairs: list[tuple[Tensor, Tensor]] = []
        for rank_outputs, grads in zip(outputs, self._output_grads.pop(at, [])):
            sent = self._having_gradient(rank_outputs, self.program.leaving(at.stage))
            pairs += zip(sent, grads, strict=True)
        for rank_outputs in outputs:
            for result, x in zip(graph.results, rank_outputs[len(graph.sent) :]):
                if roles[result] is ResultRole.LOSS and x is not None:
                    pairs.append((x, self._loss_gradient(x, at)))
        if pairs := [(x, grad) for x, grad in pairs if x.requires_grad]:
            torch.autograd.backward([x for x, _ in pairs], [grad for _, grad in pairs])

    def _loss_gradient(self, loss: Tensor, at: Task) -> Tensor:
        if self.job.is_filler(at.dp_rank, at.microbatch):
            return torch.zeros_like(loss)
        gradient = torch.full_like(loss, self.transport.loss_gradient)
        return gradient.mul_(self._loss_scales[loss.device]) if self._loss_scales else gradient

    def _having_gradient(self, tensors: Sequence[Tensor], nodes: Sequence[Node]) -> list[Tensor]:
        return [x for x, node in zip(tensors, nodes) if node in self._with_gradient]

    def _activations(self, at: Task) -> ByRank:
        """A training step cuts autograd's graph here, so that each stage frees a microbatch on schedule."""
        count = len(self.program.stages[at.stage].sent)
        if self.is_train_step:
            return [[x.detach() for x in rank_outputs[:count]] for rank_outputs in self._outputs[at]]
        return [rank_outputs[:count] for rank_outputs in self._outputs.pop(at)]

    def _input_grads(self, at: Task) -> ByRank:
        nodes = self.program.stages[at.stage].received
        return [
            [
                torch.zeros_like(x) if x.grad is None else x.grad
                for x in self._having_gradient(rank_inputs, nodes)
            ]
            for rank_inputs in self._received.pop(at)
        ]

    def _feeds_of(self, at: Task) -> list[Any]:
        """Return what a stage's function takes. Unless the graph is cut, nothing else keeps its inputs."""
        received = self._received.get(at, []) if self._is_cut else self._received.pop(at, [])
        for rank_inputs in received:
            for x in self._having_gradient(rank_inputs, self.program.stages[at.stage].received):
                x.requires_grad_()
        rows, values = self._microbatches[at.dp_rank][at.microbatch], self._call_values[at.dp_rank, at.stage]
        return self._feeds[at.dp_rank, at.stage].of_microbatch(
            self.job, values, at.microbatch, rows, received, partial(self._totals_for, at)
        )

    def _totals_for(self, at: Task, member: int) -> Totals:
        return self._totals[at.stage, member].total

    def _collect(self, at: Task, outputs: ByRank) -> None:
        """Add a microbatch's values of the stage's results to those of the earlier ones."""
        entries, others = self.program.results_by_position[at.stage]
        for rank, rank_outputs in zip(self._feeds[at.dp_rank, at.stage].ranks.values(), outputs):
            self._cache_merger.add(rank, rank_outputs, entries)
        for position, result in others:
            copies = [rank_outputs[position] for rank_outputs in outputs]
            mergers = self._mergers.setdefault(result, {})
            if at.dp_rank not in mergers:  # It stays where it was made, or a copy would hold up both devices.
                mergers[at.dp_rank] = Merger(self.job, result, self.job.rows_of(at.dp_rank), copies[0].device)
            x = copies[0].detach() if self._is_cut else self.transport.replicated_result(copies)
            mergers[at.dp_rank].add(self._microbatches[at.dp_rank][at.microbatch], x)

    def _gather_results(self) -> None:
        """The results are complete when the last of this process's streams has come this far."""
        self._streams_running -= 1
        if self._streams_running == 0:
            merged = {result: self._merged(result) for result in list(self._mergers)}
            local_results: dict[int, Any] = merged | self._cache_merger.take()
            del merged
            self._results = self.transport.gather_results(local_results)

    def _merged(self, result: int) -> Tensor:
        """Return a result for the rows of all this process's replicas, on its first device."""
        by_replica = self._mergers.pop(result)
        first, last = (self.job.rows_of(self.transport.dp_ranks[end]) for end in (0, -1))
        merger = Merger(self.job, result, range(first.start, last.stop), next(iter(self.devices.values())))
        for dp_rank in sorted(by_replica):
            merger.add(self.job.rows_of(dp_rank), by_replica.pop(dp_rank).merged())
        return merger.merged()


class _FirstPass(Interpreter):
    """Runs a job's graph forward only to add up its sums over the batch. Random ops draw alike in both."""

    def totals(self) -> dict[tuple[int, int], BatchTotals]:
        with torch.no_grad():
            self._send_inputs()
            self._run_stream(self._instructions)
        return self._totals

    def _totals_for(self, at: Task, member: int) -> Totals:
        totals = self._totals[at.stage, member]
        return None if self.job.is_filler(at.dp_rank, at.microbatch) else totals.add

    def _collect(self, at: Task, outputs: ByRank) -> None:
        return

    def _gather_results(self) -> None:
        return
