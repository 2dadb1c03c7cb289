"""The backend under torchrun, where this process is one rank and torch.distributed reaches the others."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad

from fxshard.core.errors import FxshardError
from fxshard.core.graph import ResultRole
from fxshard.core.ops import decode, select_ranges
from fxshard.core.plan import Plan
from fxshard.core.ranges import Ranges, count, positions
from fxshard.core.torch_private import tree_map_only
from fxshard.frontend.load.source import Source
from fxshard.runtime.backends.base import Backend, Runner
from fxshard.runtime.backends.differentiable_call import differentiable_call
from fxshard.runtime.backends.ranks import IdleRank, Rank, WorkingRank
from fxshard.runtime.effects import DeviceConstants
from fxshard.runtime.job import Job, Mode
from fxshard.runtime.params import changes, gathered_copies, gradient_buckets
from fxshard.runtime.params.grad_sync import GradientSync
from fxshard.runtime.params.store import (
    IDLE_PARAMETER,
    ParameterStore,
    on_first_stage,
    owned_ranges,
    ranges_of,
    write_ranges,
)
from fxshard.runtime.program_cache import CompiledCall
from fxshard.runtime.torchrun import agreement
from fxshard.runtime.torchrun.groups import make_groups
from fxshard.runtime.torchrun.peers import THE_CALL
from fxshard.runtime.torchrun.pieces import Gather, division_of
from fxshard.runtime.world import World


class DistributedBackend(Backend):
    """Runs this process's one rank. Every rank makes the same calls, and gets the same results."""

    is_distributed = True

    def __init__(
        self, plan: Plan, world: World, devices: dict[int, torch.device], meta_model: nn.Module
    ) -> None:
        assert world.peers is not None
        self.peers, self.watchdog = world.peers, world.peers.watchdog
        self.layout = _describe_layout(plan, meta_model)
        agreement.agree_on(
            world, "the plan", self.layout, "Give every rank the same model and options, or one saved plan."
        )
        super().__init__(plan, world, devices)
        agreement.agree_on(
            world, "the kind of device", self.device.type, "Under torchrun use only GPUs or only CPUs."
        )
        (self.rank,) = devices
        self.coordinates = plan.pipeline.coordinates.get(self.rank)  # None if this rank is idle
        self.tp_ranks = [] if self.coordinates is None else [self.coordinates.tp_rank]
        trainable = {name for name, weight in meta_model.named_parameters() if weight.requires_grad}
        self.groups = make_groups(plan, self.rank, self.device, trainable if plan.mode == "train" else ())
        self.gradient_sync = self._gradient_sync()
        # generate() sets this once a step's tokens are the first rank's, so that the next needs no check.
        self.has_first_ranks_tokens = False
        self._has_run = False
        self._pooled_requiring_grad: frozenset[str] | None = None

    def _gradient_sync(self) -> GradientSync | None:
        if self.coordinates is None:
            return None
        return GradientSync(self.plan, self.rank, self.groups, self.device)

    def watched(self) -> contextlib.AbstractContextManager[None]:
        return self.watchdog.call()

    @property
    def replica_group(self) -> dist.ProcessGroup | None:
        return self.groups.replicas

    @property
    def has_replicas_in_step(self) -> bool:
        return any(placement.keeping.divided for placement in self.plan.weights.values())

    @property
    def gathers_working_copies(self) -> bool:
        keepings = (placement.keeping for placement in self.plan.weights.values())
        return any(keeping.divided and keeping.keeps_whole_shard for keeping in keepings)

    def with_plan(self, plan: Plan) -> Self:
        backend = super().with_plan(plan)
        backend.gradient_sync = backend._gradient_sync()
        agreement.agree_on(
            self.world, "the model's weights", plan.model.fingerprint, "Change the model alike on every rank."
        )
        return backend

    def on_any_rank(self, subject: str, flag: bool) -> bool:
        return bool(self.peers.meet({THE_CALL: subject}, int(flag)))

    def first_ranks(self, x: Tensor) -> Tensor:
        x = x.to(self.device).contiguous()
        with self.watched():
            self.peers.meet({THE_CALL: "writing a weight", "its shape": f"{tuple(x.shape)} of {x.dtype}"})
            self.groups.copy_from_first_rank(x)
        return x

    def pool_requires_grad(self, store: ParameterStore, known: frozenset[str]) -> frozenset[str]:
        if self.plan.pipeline.is_one_mesh:
            return known
        has_changed = known != self._pooled_requiring_grad
        if not self.on_any_rank("train_step() or a forward pass with gradients", has_changed):
            return known
        own = [name for name in known if store.slices_of[name]]
        store.requiring_grad_elsewhere = set().union(*self.world.from_all(own))
        self._pooled_requiring_grad = store.requiring_grad()
        return self._pooled_requiring_grad

    def gather(self, store: ParameterStore, name: str, data_of: Callable[[nn.Parameter], Tensor]) -> Tensor:
        """In each replica the ranks sum tensors that have their own elements, and zeros elsewhere."""
        self.peers.meet({THE_CALL: f"reading {name}"})
        placement, _ = on_first_stage(self.plan, name)
        whole = torch.zeros(placement.shape, dtype=store.dtypes[name], device=self.device)
        with self.watched():
            if owned := self._first_to_hold(name):
                shard = self._shard(store, name, data_of)
                if placement.dim is not None:
                    own = positions(owned, ranges_of(placement, *self.tp_ranks))
                    shard = select_ranges(shard, placement.dim, own)
                write_ranges(whole, placement.dim, owned, shard)
            self.groups.sum_over_replica(whole)
        return whole

    def _first_to_hold(self, name: str) -> Ranges:
        """Return the ranges of a weight that this rank has on its first stage, and no earlier one there."""
        placement, mesh = on_first_stage(self.plan, name)
        if self.coordinates is None or self.coordinates.stage != placement.stages[0]:
            return ()
        return owned_ranges(placement, mesh.tp)[self.coordinates.tp_rank]

    def _shard(self, store: ParameterStore, name: str, data_of: Callable[[nn.Parameter], Tensor]) -> Tensor:
        """Return this rank's shard of a weight's data, in floats. If it is divided, all replicas must ask."""
        assert self.coordinates is not None
        placement, (own,) = self.plan.placement(name, self.coordinates.stage), store.slices_of[name]
        shard = data_of(own.parameter).detach().to(own.parameter.dtype)
        if placement.keeping.divided:
            division = division_of(placement, self.coordinates.tp_rank, self.plan.replicas)
            gather = Gather([division], [shard.dtype], self.device, self.groups.replicas)
            gather.start([shard.to(self.device)])
            (shard,) = gather.finish([None])
        if own.encoding is None:
            return shard
        return decode(shard.to(self.device), own.encoding, own.shape, own.dim, own.ranges, store.dtypes[name])

    def load_parameters(self, source: Source) -> ParameterStore:
        with self.watched():
            source = agreement.with_first_ranks_values(source, self.world)
            store = ParameterStore(source, self.plan, self.devices)
            if source.loadable:
                self._agree_on_copies(store, "Give every machine the same checkpoint.")
        return store

    def _agree_on_copies(self, store: ParameterStore, hint: str) -> None:
        shards = {
            (each.name, each.ranges, each.experts, each.byte_ranges): each.parameter
            for each in store.slices.values()
        }
        with changes.only_reading():
            agreement.agree_on_copies(self.world, shards, hint)

    def agree_on_call(
        self, compiled: CompiledCall, store: ParameterStore, seed: int, generating: bool
    ) -> int:
        self._check_derivatives(compiled)
        is_known_alike, self.has_first_ranks_tokens = self.has_first_ranks_tokens, False
        if generating and is_known_alike and not compiled.program.takes_seed:
            return seed
        seed = agreement.agree_on_facts(self.world, _facts_of(compiled, generating), seed=seed)
        if not self._has_run:  # weights are often initialised again between compile() and the first call
            self._agree_on_copies(store, "Change the weights alike on every rank, as with a common seed.")
            self._has_run = True
        self._agree_on_working_copies(store)
        return seed

    def _agree_on_working_copies(self, store: ParameterStore) -> None:
        """Have the working copies of divided weights gathered again, if an owner has changed on any rank."""
        if not self.gathers_working_copies:
            return
        keepings = {name: placement.keeping for name, placement in self.plan.weights.items()}
        owners, working = owners_in(store), store.working[self.rank]
        gathered_copies.drop_outdated(
            [(shard, owners[name]) for name, shard in working.items() if keepings[name].divided],
            functools.partial(self.on_any_rank, "the check for changed weights"),
        )

    def _check_derivatives(self, compiled: CompiledCall) -> None:
        """Refuse the inputs whose derivatives the collectives and transfers would not carry."""
        for x, name, is_cached in compiled.call.leaves:
            if isinstance(x, Tensor) and not is_cached and forward_ad.unpack_dual(x).tangent is not None:
                raise FxshardError(
                    f"`{name}` has a tangent, and under torchrun forward-mode AD does not cross ranks."
                )

    def runner(self, job: Job, store: ParameterStore, constants: DeviceConstants) -> Runner:
        rank = self._rank_for(job, store, constants)
        if job.mode is Mode.NO_GRAD:
            return rank.runner(job)
        if job.mode is Mode.AUTOGRAD:
            return functools.partial(differentiable_call, rank)
        if any(shard.requires_grad for shard in job.cache_shards.values()):
            return functools.partial(_train_step_through_autograd, rank)
        return rank.train_step

    def _rank_for(self, job: Job, store: ParameterStore, constants: DeviceConstants) -> Rank:
        if self.gradient_sync is None:
            idle = {IDLE_PARAMETER: store.idle_parameters[self.rank]}
            return IdleRank(self.world, self.device, self.groups, idle)
        if job.mode is not Mode.TRAIN_STEP:  # Such a call has the room that `zero_grad()` has made.
            gradient_buckets.release_memory(store)
        return WorkingRank(
            self.world,
            self.device,
            self.groups,
            owners_in(store),
            self.gradient_sync,
            store.working[self.rank],
            store.own_experts.working[self.rank],
            constants,
            gradient_buckets.memory_of(store),
        )

    def gradient_norm(self, store: ParameterStore, parameters: Iterable[Tensor], order: float) -> Tensor:
        """Return the norm of all ranks' gradients of some parameters, in which each element counts once."""
        given = set(map(id, parameters))
        weights = {name: weight for name, weight in owners_in(store).items() if id(weight) in given}
        # Each rank fills a place of its own, so the sum has the same bits everywhere.
        by_rank = torch.zeros(self.plan.gpus, dtype=torch.float64, device=self.device)
        with self.watched():
            own = None if self.gradient_sync is None else self.gradient_sync.own_norm(weights, order)
            if own is not None:
                by_rank[self.rank] = own
            self.groups.sum_over_ranks(by_rank)
        return torch.linalg.vector_norm(by_rank, order).float()

    def clip_grad_norm_(
        self, store: ParameterStore, parameters: list[nn.Parameter], max_norm: float, norm_type: float
    ) -> Tensor:
        with self.watched():
            self.peers.meet({THE_CALL: "clip_grad_norm_()", "its numbers": f"{max_norm}, {norm_type}"})
            norm = self.gradient_norm(store, parameters, norm_type)
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def whole_tensor(
        self, store: ParameterStore, name: str, data_of: Callable[[nn.Parameter], Tensor], everywhere: bool
    ) -> Tensor | None:
        """The ranks of the first tensor group that has the weight send their shards, one after the other.

        All ranks meet first, so that none waits out the whole of a long save in one collective.
        """
        purpose = "full_state_dict() or full_gradients()" if everywhere else "save_pretrained()"
        self.peers.meet({THE_CALL: purpose, "the weight to put together": name})
        (placement, mesh), control = on_first_stage(self.plan, name), self.world.control
        whole = store.empty_whole(name) if everywhere or self.rank == 0 else None
        holders = mesh.tensor_group(0)
        owned_by_holders, own_shard = owned_ranges(placement, mesh.tp), None
        if (placement.keeping.divided or self.rank in holders) and self._first_to_hold(name):
            with self.watched():
                own_shard = self._shard(store, name, data_of)
        for tp_rank, (holder, owned) in enumerate(zip(holders, owned_by_holders)):
            ranges = ranges_of(placement, tp_rank)
            if own_shard is not None and self.rank == holder:
                shard = own_shard.cpu().contiguous()
            elif owned and whole is not None:
                shard = whole.new_empty(
                    [count(ranges) if d == placement.dim else n for d, n in enumerate(whole.shape)]
                )
            else:
                continue
            if everywhere:
                dist.broadcast(shard, holder, control)
            elif self.rank != 0:
                dist.send(shard, 0, control)
            elif holder != 0:
                dist.recv(shard, holder, control)
            if whole is not None:
                write_ranges(whole, placement.dim, ranges, shard)
        return whole


def owners_in(store: ParameterStore) -> dict[str, nn.Parameter]:
    """Return the one parameter that this rank has of each of its weights."""
    return {each.name: each.parameter for each in store.slices.values()}


def _train_step_through_autograd(rank: Rank, job: Job) -> list[Any]:
    """Run a step whose cache an earlier call has made, so that its gradients go on into that call."""
    results = differentiable_call(rank, replace(job, mode=Mode.AUTOGRAD))
    loss = results[job.program.trace.roles.index(ResultRole.LOSS)]
    if loss.requires_grad:
        with torch.autograd.set_multithreading_enabled(False):  # this thread has the turn
            (loss if job.loss_scale is None else loss * job.loss_scale).sum().backward()
    return tree_map_only(Tensor, Tensor.detach, results)


def _describe_layout(plan: Plan, meta_model: nn.Module) -> str:
    dtypes = [weight.dtype for weight in meta_model.parameters()]
    facts = plan.weights, plan.recomputed, plan.offloaded, plan.zero, plan.request.workload.autocast, dtypes
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:8]
    tp = plan.tp if plan.has_equal_widths else plan.widths
    degrees = f"tp={tp} pp={plan.pp} dp={plan.dp} microbatches={plan.microbatches}"
    if not plan.pass_order.is_plain:
        degrees += f" schedule={plan.schedule} laps={plan.laps}"
    if plan.cp > 1:
        degrees += f" cp={plan.cp}"
    if plan.row_shares:
        degrees += f" row_shares={plan.row_shares}"
    if plan.idle:
        degrees += f" idle_ranks={list(plan.idle_ranks)}"
    return f"{degrees} with weights placed as {digest}"


def _facts_of(compiled: CompiledCall, generating: bool) -> dict[str, str]:
    """Return what all ranks must have alike in a call, each fact under the words for it in an error."""
    call, program = compiled.call, compiled.program
    arguments = call.leaves[: len(call.leaves) - len(call.attributes)]
    tensors = [leaf for leaf in arguments if not leaf.cached and isinstance(leaf.value, Tensor)]
    shapes = ", ".join(f"{leaf.name or 'input'} {tuple(leaf.value.shape)}" for leaf in tensors)
    method = "train_step" if call.loss_only else f"{call.entry}.forward".removeprefix(".")
    # Replicas may round differently, so what one step of generate() hands to the next is left out.
    values = [leaf.value for leaf in tensors if not (generating and leaf.value.is_floating_point())]
    settings: list[object] = [
        program.digest,
        *(compiled.sizes.get(symbol.name) for symbol in program.symbols),
    ]
    if not generating:
        settings += [
            compiled.constants[name] for name in program.constants_read if name not in compiled.buffers
        ]
        settings += [compiled.inputs[leaf] for leaf in program.leaves_read if leaf >= len(arguments)]
    if call.grad:
        settings.append(sorted(call.trainable or ()))
    return {
        THE_CALL: f"{method}()",
        "the batch's shape or the grad mode": f"({shapes}), grad={call.grad}",
        "the batch's values": f"checksum {agreement.checksum(compiled.host.of(values)):08x}",
        "the other arguments, or the model's flags and attributes": (
            f"checksum {agreement.checksum(settings):08x}"
        ),
    }
