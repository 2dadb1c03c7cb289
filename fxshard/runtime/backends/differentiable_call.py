"""Under torchrun: makes a call one node in the caller's autograd graph, the same node on every rank.

Every rank computes the same loss from the same results, so autograd reaches these nodes in one order
everywhere, with the same gradients. A node's backward pass then runs the stream that crosses the stages.

    its inputs    the caller's tensors, a cache's shards, and this rank's weights
    its outputs   the results for the whole batch, and the new cache's shards

Where a cache entry is on another stage, a meta tensor stands for its shard, so that the graphs stay alike.
Inside the node the rank's own graph starts from detached leaves, whose `.grad` the node hands on.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.graph import ResultRole, value
from fxshard.core.ops.context import Context
from fxshard.frontend.trace.autocast import without_autocast
from fxshard.runtime.backends.distributed_transport import DistributedTransport
from fxshard.runtime.backends.gradient_paths import GradientPaths, downstream_of, upstream_of
from fxshard.runtime.backends.ranks import IdleRank, Rank, WorkingRank
from fxshard.runtime.backends.recording import Recording
from fxshard.runtime.copies import finish_uploads, to_device
from fxshard.runtime.generation.kv_cache import CacheHandle
from fxshard.runtime.job import Job
from fxshard.runtime.params import changes
from fxshard.runtime.torchrun.peers import THE_CALL

_SAME_LOSS = "Every rank makes the same loss from the model's results, and calls backward() on it."


def differentiable_call(rank: Rank, job: Job) -> list[Any]:
    """Return a job's results, from which a backward pass reaches the inputs and weights that require grad."""
    stored = job.requiring_grad | {
        name for (_, name), shard in job.cache_shards.items() if shard.requires_grad
    }
    paths = downstream_of(job.program, stored)
    if not paths.results:
        with torch.no_grad():
            return rank.run(job)
    inputs = {leaf: to_device(job.inputs[leaf], rank.device) for leaf in paths.inputs}
    on_device = replace(job, inputs=[inputs.get(leaf, x) for leaf, x in enumerate(job.inputs)])
    call = (_IdleCall if isinstance(rank, IdleRank) else _WorkingCall)(rank, on_device, stored)
    outputs = _AsOneNode.apply(
        call,
        torch.empty(0, device="cpu", requires_grad=True),  # for a rank that has nothing else to train
        *inputs.values(),
        *(job.cache_shards[rank.peers.rank, name] for name in paths.cache_entries),
        *call.linked_weights.values(),
    )
    results, call.results = call.results, []
    for result, output in zip(paths.results, outputs):
        is_cache_entry = job.program.trace.roles[result] is ResultRole.CACHE
        results[result] = {rank.peers.rank: output} if is_cache_entry else output
    return results


class _AsOneNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, call: "_Call", *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return call.forward()

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled():  # which in a backward pass means create_graph=True
            raise FxshardError(
                "Under torchrun a backward pass can't be differentiated (create_graph=True). "
                "Run in one process."
            )
        call, retain_graph = ctx.call, torch_private.backward_pass_retains_graph()
        if call is None:
            raise RuntimeError(  # the type that torch raises for this
                "Trying to backward through a call of the split model a second time, after its graph was "
                "freed. Pass retain_graph=True to the first backward pass."
            )
        if not retain_graph:
            ctx.call = None
        return None, None, *call.backward(grads, retain_graph)


class _Call(ABC):
    """What one call keeps for its backward pass. Nothing in it refers to the caller's graph."""

    def __init__(self, rank: Rank, job: Job, stored: frozenset[str]) -> None:
        self.rank, self.stored = rank, stored
        self.paths = downstream_of(job.program, stored)
        self.position = rank.peers.watchdog.position  # by which the ranks tell this call from others
        self.is_recomputed = _is_recomputed(job)
        self.job = replace(
            job,
            inputs=[self._kept(x) for x in job.inputs],
            cache_shards={key: shard.detach() for key, shard in job.cache_shards.items()},
        )
        self.results: list[Any] = []  # until the caller takes them
        self.weights: dict[str, Tensor] = dict(rank.weights)  # as the rank's own graph reads them
        read = set(self.paths.weights)
        for name in read.intersection(rank.weights):
            self.weights[name] = rank.weights[name].detach().requires_grad_()
        is_spread = not job.plan.pipeline.is_one_mesh
        # `autograd.grad` skips a node that leads to none of the given weights, and other stages would wait
        # for it. So a pipeline's call is linked to unread weights too, unless a hook would then get None.
        self.linked_weights = {
            name: weight
            for name, weight in rank.weights.items()
            if weight.requires_grad
            and (name in read or (is_spread and not torch_private.has_gradient_hooks(weight)))
        }
        self._inputs = {leaf: self.job.inputs[leaf].requires_grad_() for leaf in self.paths.inputs}
        self._cache_shards = {
            name: self.job.cache_shards[rank.peers.rank, name].requires_grad_()
            for name in self.paths.cache_entries
        }
        self._writes = self._count_writes()

    def _kept(self, x: object) -> object:
        """Return an input apart from the caller's graph. One that will be read again is copied."""
        if not isinstance(x, Tensor):
            return x
        if isinstance(x, CacheHandle):
            return None
        return x.detach().clone() if self.is_recomputed else x.detach()

    def _count_writes(self) -> list[int]:
        """Count those to the tensors that the backward pass reads again, where autograd does not check."""
        program, placements = self.job.program, self.job.plan.weights
        constants = [self.job.constants[name] for name in program.constants_read if self.is_recomputed]
        weights = [
            self.weights[name]
            for name in program.weights_read
            if name in self.weights and (self.is_recomputed or not placements[name].keeping.is_plain)
        ]
        return [torch_private.writes_to(x) for x in (*weights, *constants)]

    def forward(self) -> tuple[Tensor, ...]:
        """Run the call, and return the results that require grad."""
        # Unlike a view, a detached tensor may be written to in place.
        self.results = torch_private.tree_map_only(Tensor, Tensor.detach, self._forward_pass())
        return tuple(self._output(result) for result in self.paths.results)

    @abstractmethod
    def _forward_pass(self) -> list[Any]: ...

    @abstractmethod
    def _backward_pass(self, grads: Mapping[int, Tensor], reached: GradientPaths, retain_graph: bool) -> None:
        """Fill the leaves' `.grad`, given the gradients of some results."""

    def _output(self, result: int) -> Tensor:
        job, own_rank = self.job, self.rank.peers.rank
        if job.program.trace.roles[result] is not ResultRole.CACHE:
            return self.results[result]
        if own_rank in self.results[result]:
            return self.results[result][own_rank]
        node = job.program.results[result]
        size = job.local_shape(node, job.rows, tp_rank=0)
        return torch.empty(size, dtype=value(node).dtype, device="meta")

    def backward(self, grads: Sequence[Tensor | None], retain_graph: bool) -> list[Tensor | None]:
        """Return the gradients of the node's inputs, given those of its outputs."""
        by_result = {result: grad for result, grad in zip(self.paths.results, grads) if grad is not None}
        reached = upstream_of(self.job.program, self.stored, tuple(by_result))
        self.rank.peers.watchdog.follow_backward_pass()
        with (
            self.rank.world.watched(),
            without_autocast({"cpu", self.rank.device.type}),
            changes.only_reading(),
        ):
            self._agree_on_pass(list(by_result))
            self._backward_pass(by_result, reached, retain_graph)
        return [
            *map(_take_grad, self._inputs.values()),
            *(
                _gradient_of_shard(shard) if name in reached.cache_entries else None
                for name, shard in self._cache_shards.items()
            ),
            *(
                None if weight is self.weights[name] else _take_grad(self.weights[name])
                for name, weight in self.linked_weights.items()
            ),
        ]

    def _agree_on_pass(self, results: list[int]) -> None:
        """Raise on all ranks unless they go back the same way, and none has changed what it reads again."""
        origin = f"call {self.position}, from its results {results}"
        facts = {THE_CALL: "backward()", "what it goes through": origin}
        if self.rank.peers.meet(facts, int(self._count_writes() != self._writes), _SAME_LOSS):
            raise FxshardError(
                "A weight or buffer was changed in place between a call and its backward pass, which reads "
                "it again. Call backward() before optimizer.step()."
            )


class _WorkingCall(_Call):
    rank: WorkingRank
    _recording: Recording | None = None

    @cached_property
    def transport(self) -> DistributedTransport:
        return self.rank.transport(self.job, self.weights)

    def _forward_pass(self) -> list[Any]:
        if self.is_recomputed:
            return self.rank.run(self._job_to_run())
        self._recording = self._new_recording(self.job)
        return self.rank.handed_over(self.job, self._recording.run())

    def _backward_pass(self, grads: Mapping[int, Tensor], reached: GradientPaths, retain_graph: bool) -> None:
        recording = self._recording or self._recomputed()
        names = [name for name in reached.weights if name in self.linked_weights]
        with_copies = dict.fromkeys(filter(self.rank.gradient_sync.has_copies, names))
        in_place = self._lend_gradients([name for name in names if name not in with_copies])
        inputs = [self._inputs[leaf] for leaf in reached.inputs]
        with self.transport.expecting_gradients(names, with_copies, inputs, memory={}):
            recording.run_backward(grads, reached.nodes, retain_graph and not self.is_recomputed)
        finish_uploads()
        for name in in_place:
            self.linked_weights[name].grad = _take_grad(self.weights[name])

    def _job_to_run(self) -> Job:
        """Return the job with a dict of shards of its own, since a run empties it."""
        return replace(self.job, cache_shards=dict(self.job.cache_shards))

    def _new_recording(self, job: Job) -> Recording:
        return Recording(job, self.transport, self.rank.devices, self.rank.constants, self.paths.nodes)

    def _recomputed(self) -> Recording:
        recording = self._new_recording(self._job_to_run())
        recording.run_without_results()
        return recording

    def _lend_gradients(self, names: Sequence[str]) -> list[str]:
        """Of some weights without copies, return those whose own `.grad` the pass adds to as it goes.

        Those never have an old and a new gradient at once. The others' are returned to autograd, which runs
        hooks on them or hands them to `autograd.grad`.
        """
        if not torch_private.backward_pass_fills_every_grad():
            return []
        in_place = []
        for name in names:
            weight, leaf = self.linked_weights[name], self.weights[name]
            is_plain = weight.requires_grad and not torch_private.has_gradient_hooks(weight)
            if is_plain and weight.grad_dtype == leaf.dtype:
                leaf.grad = weight.grad
                in_place.append(name)
        return in_place


class _IdleCall(_Call):
    rank: IdleRank

    def _forward_pass(self) -> list[Any]:
        return self.rank.run(self.job)

    def _backward_pass(self, grads: Mapping[int, Tensor], reached: GradientPaths, retain_graph: bool) -> None:
        """`autograd.grad` is given a gradient for the rank's one parameter. Its `.grad` stays None."""
        self.rank.receive_gradients([self._inputs[leaf] for leaf in reached.inputs])
        if not torch_private.backward_pass_fills_every_grad():
            for name, parameter in self.linked_weights.items():
                self.weights[name] = leaf = torch.empty_like(parameter)
                leaf.grad = torch.empty_like(parameter)


def _is_recomputed(job: Job) -> bool:
    """Return whether a call keeps only its inputs, and runs again if its backward pass comes.

    Hooks on saved tensors ask for that saving, and could not be run in step: `checkpoint` repeats the call
    when a rank first misses a tensor. A pipeline also saves the memory where no backward pass is planned.
    """
    workload = job.plan.request.workload
    is_planned = workload.mode == "train" and (job.is_training or workload.loop == "backward")
    return torch_private.has_saved_tensor_hooks() or (job.plan.pp > 1 and not is_planned)


def _take_grad(leaf: Tensor) -> Tensor | None:
    grad, leaf.grad = leaf.grad, None
    return grad


def _gradient_of_shard(shard: Tensor) -> Tensor:
    """Return a tensor on every rank, since the call that made the shard goes by which gradients it gets."""
    grad = _take_grad(shard)
    return torch.zeros_like(shard) if grad is None else grad
