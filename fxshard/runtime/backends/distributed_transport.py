"""Moves a call's tensors between this process's rank and the others, over torch.distributed."""

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import Node

from fxshard.core import collectives
from fxshard.core.cross_mesh import CrossMeshReshard
from fxshard.core.graph import ResultRole, value
from fxshard.core.ops.fetching import Fetcher
from fxshard.core.schedule import Instruction, Receive, Send
from fxshard.core.sharding import BatchShard
from fxshard.passes.microbatch import Merge
from fxshard.runtime.backends.base import ByRank, StreamMaker, Transport
from fxshard.runtime.backends.distributed_supply import DistributedSupply
from fxshard.runtime.backends.expert_exchange import DistributedExchange
from fxshard.runtime.copies import to_device
from fxshard.runtime.job import Job
from fxshard.runtime.merging import batch_dim_sizes
from fxshard.runtime.params.grad_sync import GradientSync
from fxshard.runtime.params.gradient_buckets import GradientBuckets, GradientMemory


@dataclass
class _Batch:
    """Transfers that start together."""

    is_posted: bool = False  # A boundary that nothing crosses has a batch too, so that the counts agree.
    transfers: list[dist.P2POp] = field(default_factory=list)
    works: list[dist.Work] = field(default_factory=list)
    # From a stage of another width: the list that a tensor is for, its way, and each sender's message.
    arriving: list[tuple[list[Tensor], CrossMeshReshard, list[Tensor]]] = field(default_factory=list)


class DistributedTransport(Transport):
    """No gradient flows through its transfers. They are instructions of the stream, in both directions."""

    def __init__(
        self,
        job: Job,
        weights: Mapping[str, Tensor],
        supply: DistributedSupply,
        own_experts: DistributedSupply,
        gradient_sync: GradientSync,
    ) -> None:
        self.job, self.weights, self.device, self._supply = job, weights, gradient_sync.device, supply
        self._own_experts = own_experts
        self.gradient_sync, self.groups = gradient_sync, gradient_sync.groups
        self.dp_rank, self.stage, self.tp_rank = gradient_sync.coordinates
        self.dp_ranks, self.tensor_group = [self.dp_rank], self.groups.tensor
        self.context_group, cp = self.groups.context, job.program.cp
        # The replicas with which this one divides the batch's rows, and their group.
        self._dividing_rows = range(self.dp_rank % cp, job.plan.replicas, cp)
        self._batch_group = self.groups.batch if cp > 1 else self.groups.replicas
        if not job.program.divides_batch:  # every replica has the whole batch, and their gradients are summed
            self.loss_gradient = 1 / len(self._dividing_rows)
        self._reduced_weights: Mapping[str, Tensor] = {}
        self._reduced_inputs: Sequence[Tensor] = ()
        self._buckets: GradientBuckets | None = None
        self._posted, self._started = _Batch(), deque[_Batch]()

    @contextlib.contextmanager
    def expecting_gradients(
        self, names: Collection[str], summed: Iterable[str], inputs: Sequence[Tensor], memory: GradientMemory
    ) -> Iterator[None]:
        """Around the backward passes, name the weights and inputs whose `.grad` they reach on any rank.

        Those of the inputs and of the `summed` weights are added up over their copies by the passes' end.
        """
        self._supply.reached = self._own_experts.reached = frozenset(names)
        self._reduced_weights, self._reduced_inputs = {name: self.weights[name] for name in summed}, inputs
        self.gradient_sync.prepare(self._reduced_weights)
        buckets = self.gradient_sync.buckets(self._reduced_weights, self.job, memory)
        self._buckets = self._supply.buckets = buckets
        try:
            yield
        except BaseException:
            memory.clear()  # A sum may still be writing there.
            raise
        finally:
            buckets.close()
            self._supply.forget_gradients()
            self._buckets = None

    def instructions(self, make_stream: StreamMaker) -> Iterable[tuple[int, Instruction]]:
        stream = make_stream(self.stage, self.job.plan.pp, len(self.job.microbatches(self.dp_rank)))
        return ((self.dp_rank, instruction) for instruction in stream)

    def weight(self, rank: int, name: str) -> Tensor:
        return self.weights[name]

    def supply(self, rank: int) -> DistributedSupply:
        return self._supply

    def exchange(self, rank: int) -> DistributedExchange:
        assert self.groups.replicas is not None
        return DistributedExchange({self.dp_rank: self._own_experts}, self.groups.replicas)

    def sum_over_processes(self, x: Tensor) -> Tensor:
        return x if self._batch_group is None else collectives.all_reduce(x, self._batch_group)

    def align_fetches(self, microbatch: int, fetchers: Iterable[Fetcher]) -> None:
        """Replicas with as many tokens save alike. Others compare on the host, with no wait for the device.

        One that skips part of a tower saves nothing there, and so would not recompute it either.
        """
        job, group = self.job, self.groups.replicas_on_host
        if group is None or not torch.is_grad_enabled():
            return
        by_replica = [job.microbatches(dp_rank)[microbatch] for dp_rank in range(job.plan.replicas)]
        context = job.program.lowered.context
        have_as_many = len(set(map(len, by_replica))) == 1 and (context is None or context.is_even(job.sizes))
        if have_as_many and job.spans is None:
            return
        skip_alike = job.spans is None or len(set(map(job.spans.skipped_by, by_replica))) == 1
        unevenly_used = set() if skip_alike else job.program.tower_weights
        for fetcher in fetchers:
            needs = [fetcher.needs[number] for number in range(len(fetcher.buckets))]
            bounds = torch.tensor([needs, [-count for count in needs]], device="cpu")
            dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
            for number, (most, negated_least) in enumerate(bounds.T.tolist()):
                bucket = fetcher.buckets[number]
                if most != -negated_least or (bucket.is_recomputed and unevenly_used & set(bucket.names)):
                    fetcher.hold(number)

    def replicate_input(self, x: Tensor, ranks: Sequence[int]) -> Sequence[Tensor]:
        return [to_device(x, self.device)]

    def replicated_result(self, copies: Sequence[Tensor]) -> Tensor:
        return copies[0]

    def send(self, dp_rank: int, transfer: Send, nodes: Sequence[Node], tensors: ByRank) -> None:
        self._posted.is_posted = True
        reshards, peers = self.job.reshards(dp_rank, transfer, nodes), self._ranks_of(transfer.peer)
        if reshards is None:
            for x in tensors[0]:
                self._post(dist.isend, x.contiguous(), peers[self.tp_rank])
            return
        for way, x in zip(reshards, tensors[0], strict=True):
            for peer, message in zip(peers, way.messages_from(self.tp_rank, x), strict=True):
                self._post(dist.isend, message.contiguous(), peer)

    def receive(self, dp_rank: int, transfer: Receive, nodes: Sequence[Node]) -> ByRank:
        self._posted.is_posted = True
        reshards, peers = self.job.reshards(dp_rank, transfer, nodes), self._ranks_of(transfer.peer)
        if reshards is None:
            rows = self.job.microbatches(dp_rank)[transfer.microbatch]
            empty = (self._empty(node, rows, transfer.microbatch) for node in nodes)
            return [[self._post(dist.irecv, x, peers[self.tp_rank]) for x in empty]]
        tensors: list[Tensor] = []
        for way in reshards:
            messages = way.empty_messages_to(self.tp_rank, self.device)
            for peer, message in zip(peers, messages, strict=True):
                self._post(dist.irecv, message, peer)
            self._posted.arriving.append((tensors, way, messages))
        return [tensors]

    def start(self, dp_rank: int, stage: int) -> None:
        if self._posted.is_posted or self._posted.transfers:
            self._posted.works = self.groups.start_batch(self._posted.transfers)
            self._started.append(self._posted)
            self._posted = _Batch()

    def wait(self, dp_rank: int, stage: int, pending: int = 0) -> None:
        self.start(dp_rank, stage)
        while len(self._started) > pending:
            batch = self._started.popleft()
            for work in batch.works:
                work.wait()
            del batch.transfers[:], batch.works[:]  # so that each message is freed once it has been used
            while batch.arriving:
                tensors, way, messages = batch.arriving.pop(0)
                tensors.append(way.completed(self.tp_rank, messages, self.tensor_group))

    def _ranks_of(self, stage: int) -> list[int]:
        return self.job.plan.pipeline.mesh_of(stage).tensor_group(self.dp_rank)

    def _post(self, operation: Callable[..., dist.Work | None], x: Tensor, peer: int) -> Tensor:
        self._posted.transfers.append(dist.P2POp(operation, x, peer, self.groups.pipeline))
        return x

    def _empty(self, node: Node, rows: range, microbatch: int = 0) -> Tensor:
        return torch.empty(
            self.job.local_shape(node, rows, self.tp_rank, microbatch, self.dp_rank),
            dtype=value(node).dtype,
            device=self.device,
        )

    def reduce_gradients(self, dp_rank: int, stage: int) -> None:
        assert self._buckets is not None
        self._buckets.finish()
        weight_grads = {name: x.grad for name, x in self._reduced_weights.items() if x.grad is not None}
        self.gradient_sync.reduce(weight_grads, self._buckets.summed)
        # They are copied, since autograd may have made a view of the caller's own tensor a `.grad`.
        grads = [
            torch.zeros_like(x, device=self.device) if x.grad is None else x.grad.to(self.device, copy=True)
            for x in self._reduced_inputs
        ]
        self.gradient_sync.reduce_inputs(grads)
        for x, grad in zip(self._reduced_inputs, grads):
            x.grad = grad.to(x.device)

    def gather_results(self, local_results: dict[int, Any]) -> list[Any]:
        """The stage that has a result merges the replicas' shards, and sends it to the other stages."""
        program, own_rank, gathered = self.job.program, self.gradient_sync.rank, []
        for result, node in enumerate(program.results):
            if program.trace.roles[result] is ResultRole.CACHE:
                gathered.append(local_results.get(result, {}))
                continue
            if result in local_results:
                gathered.append(self._across_replicas(result, local_results.pop(result)))
                senders = self._senders_of_results(self.stage)
                if receivers := [receiver for receiver, sender in senders.items() if sender == own_rank]:
                    dense = gathered[-1].detach().contiguous()
                    for receiver in receivers:
                        self._post(dist.isend, dense, receiver)
            else:
                sender = self._senders_of_results(program.result_stages[result] % self.job.plan.pp)[own_rank]
                gathered.append(self._post(dist.irecv, self._empty(node, self.job.rows), sender))
            self.wait(self.dp_rank, self.stage)
        return gathered

    def _senders_of_results(self, stage: int) -> dict[int, int]:
        """Return who sends a stage's results to each of the replica's other ranks. Its ranks take turns."""
        others = (self._ranks_of(other) for other in range(self.job.plan.pp) if other != stage)
        return dict(zip(chain.from_iterable(others), cycle(self._ranks_of(stage))))

    def _across_replicas(self, result: int, x: Tensor) -> Tensor:
        job, group, merge = self.job, self._batch_group, self.job.program.merges[result]
        if group is None:
            return x
        if isinstance(merge, BatchShard):
            by_replica = tuple(((rows.start, rows.stop),) for rows in map(job.rows_of, self._dividing_rows))
            return collectives.all_gather(
                x, merge.dim, batch_dim_sizes(job, result, job.rows), by_replica, group
            )
        return collectives.all_reduce(x, group) if merge is Merge.SUM else x
