"""The backend under torchrun, where this process is one rank and torch.distributed reaches the others."""

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad

from fxshard.core.errors import FxshardError
from fxshard.core.graph import ResultRole
from fxshard.core.ops import select_ranges
from fxshard.core.plan import Plan
from fxshard.core.ranges import count, positions
from fxshard.core.torch_private import tree_map_only
from fxshard.frontend.load.source import Source
from fxshard.runtime.backends.base import Backend
from fxshard.runtime.backends.differentiable_call import Rank, differentiable_call
from fxshard.runtime.backends.gradient_paths import input_leaves
from fxshard.runtime.effects import DeviceConstants
from fxshard.runtime.interpreter import Interpreter
from fxshard.runtime.job import Job, Mode
from fxshard.runtime.params.grad_sync import GradientSync
from fxshard.runtime.params.store import ParameterStore, owned_ranges, ranges_of, write_ranges
from fxshard.runtime.program_cache import CompiledCall
from fxshard.runtime.torchrun import agreement
from fxshard.runtime.torchrun.groups import make_groups
from fxshard.runtime.torchrun.peers import THE_CALL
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
        self.coordinates = plan.pipeline.coordinates[self.rank]
        self.tp_ranks = [self.coordinates.tp_rank]
        trainable = {name for name, weight in meta_model.named_parameters() if weight.requires_grad}
        self.groups = make_groups(plan, self.rank, self.device, trainable if plan.mode == "train" else ())
        self.gradient_sync = GradientSync(plan, self.rank, self.groups, self.device)
        # generate() sets this once a step's tokens are the first rank's, so that the next needs no check.
        self.has_first_ranks_tokens = False
        self._has_run = False
        self._pooled_requiring_grad: frozenset[str] | None = None

    def watched(self) -> contextlib.AbstractContextManager[None]:
        return self.watchdog.call()

    def with_plan(self, plan: Plan) -> Self:
        backend = super().with_plan(plan)
        backend.gradient_sync = GradientSync(plan, self.rank, self.groups, self.device)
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

    def pool_requires_grad(self, store: ParameterStore) -> None:
        if self.plan.pp == 1:
            return
        now = store.requiring_grad()
        if self.on_any_rank(
            "train_step() or a forward pass with gradients", now != self._pooled_requiring_grad
        ):
            own = [name for name in now if store.slices_of[name]]
            store.requiring_grad_elsewhere = set().union(*self.world.from_all(own))
            self._pooled_requiring_grad = store.requiring_grad()

    def gather(self, store: ParameterStore, name: str, data_of: Callable[[nn.Parameter], Tensor]) -> Tensor:
        """In each replica the ranks sum tensors that have their own elements, and zeros elsewhere."""
        self.peers.meet({THE_CALL: f"reading {name}"})
        placement, (_, stage, tp_rank) = self.plan.weights[name], self.coordinates
        whole = torch.zeros(placement.shape, dtype=store.dtypes[name], device=self.device)
        owned = owned_ranges(placement, self.plan.tp)[tp_rank]
        if stage == placement.stages[0] and owned:
            shard = data_of(store.local[self.rank][name]).detach()
            if placement.dim is not None:
                shard = select_ranges(shard, placement.dim, positions(owned, ranges_of(placement, tp_rank)))
            write_ranges(whole, placement.dim, owned, shard)
        with self.watched():
            for group in (self.groups.tensor, self.groups.pipeline):
                if group is not None:
                    dist.all_reduce(whole, group=group)
        return whole

    def load_parameters(self, source: Source) -> ParameterStore:
        with self.watched():
            source = agreement.with_first_ranks_values(source, self.world)
            store = ParameterStore(source, self.plan, self.devices)
            if source.loadable:
                self._agree_on_copies(store, "Give every machine the same checkpoint.")
        return store

    def _agree_on_copies(self, store: ParameterStore, hint: str) -> None:
        shards = {
            (weight_slice.name, weight_slice.ranges): weight_slice.parameter
            for weight_slice in store.slices.values()
        }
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
        return seed

    def _check_derivatives(self, compiled: CompiledCall) -> None:
        """Refuse the inputs whose derivatives the collectives and transfers would not carry."""
        for x, name, is_cached in compiled.call.leaves:
            if isinstance(x, Tensor) and not is_cached and forward_ad.unpack_dual(x).tangent is not None:
                raise FxshardError(
                    f"`{name}` has a tangent, and under torchrun forward-mode AD does not cross ranks."
                )

    def run(self, job: Job, store: ParameterStore, constants: DeviceConstants) -> list[Any]:
        rank = Rank(self.world, self.device, self.gradient_sync, store.local[self.rank], constants)
        if job.mode is Mode.NO_GRAD:
            return rank.interpreter(job).run()
        if job.mode is Mode.AUTOGRAD:
            return differentiable_call(rank, job, store.requiring_grad())
        if any(shard.requires_grad for shard in job.cache_shards.values()):
            return _train_step_through_autograd(rank, job, store.requiring_grad())
        transport, program = rank.transport(job, rank.weights), job.program
        trained = {name: x for name, x in rank.weights.items() if x.requires_grad}
        transport.expect_gradients(
            {name: x for name, x in trained.items() if name in program.weights_upstream_of_loss},
            [job.inputs[leaf] for leaf in input_leaves(program, program.upstream_of_loss)],
        )
        return Interpreter(job, transport, self.devices, constants).run()

    def clip_grad_norm_(
        self, store: ParameterStore, parameters: list[nn.Parameter], max_norm: float, norm_type: float
    ) -> Tensor:
        clipped = set(map(id, parameters))
        weights = {name: weight for name, weight in store.local[self.rank].items() if id(weight) in clipped}
        with self.watched():
            self.peers.meet({THE_CALL: "clip_grad_norm_()", "its numbers": f"{max_norm}, {norm_type}"})
            norm = self.gradient_sync.norm(weights, norm_type)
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
        placement, control = self.plan.weights[name], self.world.control
        whole = store.empty_whole(name) if everywhere or self.rank == 0 else None
        holders = self.plan.pipeline.meshes[placement.stages[0]].tensor_group(0)
        for tp_rank, (holder, owned) in enumerate(zip(holders, owned_ranges(placement, len(holders)))):
            ranges = ranges_of(placement, tp_rank)
            if owned and self.rank == holder:
                shard = data_of(store.local[holder][name]).cpu().contiguous()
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


def _train_step_through_autograd(rank: Rank, job: Job, trainable: frozenset[str]) -> list[Any]:
    """Run a step whose cache an earlier call has made, so that its gradients go on into that call."""
    results = differentiable_call(rank, replace(job, mode=Mode.AUTOGRAD), trainable)
    loss = results[job.program.trace.roles.index(ResultRole.LOSS)]
    if loss.requires_grad:
        with torch.autograd.set_multithreading_enabled(False):  # this thread has the turn
            (loss if job.loss_scale is None else loss * job.loss_scale).sum().backward()
    return tree_map_only(Tensor, Tensor.detach, results)


def _describe_layout(plan: Plan, meta_model: nn.Module) -> str:
    dtypes = [weight.dtype for weight in meta_model.parameters()]
    facts = plan.weights, plan.recomputed, plan.zero, plan.request.workload.autocast, dtypes
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:8]
    degrees = f"tp={plan.tp} pp={plan.pp} dp={plan.dp} microbatches={plan.microbatches}"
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
        settings += [call.leaves[leaf].value for leaf in program.leaves_read if leaf >= len(arguments)]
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
