"""Runs one call of the split model, with either executor."""

import contextlib
import copy
import hashlib
import threading
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.graph import BATCH, ResultRole, results, value
from fxshard.core.plan import Plan
from fxshard.core.sharding import Shard, sharding_of
from fxshard.core.sizes import concrete, evaluate
from fxshard.frontend.load.source import Source
from fxshard.frontend.load.tied_weights import aliases
from fxshard.frontend.trace.pytree import Dropped, Leaf, check_dense, flatten, rebuild
from fxshard.frontend.trace.run_model import Call
from fxshard.passes.lower import batch_coupling
from fxshard.runtime.backends import agreement, distributed, watchdog
from fxshard.runtime.backends import local as in_process
from fxshard.runtime.budget import overrun
from fxshard.runtime.effects import DeviceConstants, Effects
from fxshard.runtime.generation.kv_cache import CacheHandle
from fxshard.runtime.job import Job
from fxshard.runtime.model_state import NumberHistory
from fxshard.runtime.params.grad_sync import GradientSums
from fxshard.runtime.params.store import Weights
from fxshard.runtime.program_cache import Entry, Program, Programs
from fxshard.runtime.world import World, make_groups


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise FxshardError(
            "Under torchrun, backward() can't cross pipeline stages. Call train_step(), or use pp=1."
        )


def _kind(device: torch.device) -> str:
    return (
        torch.cuda.get_device_name(device)
        if device.type == "cuda" and torch.cuda.is_available()
        else device.type
    )


def _refuse_second_derivative(grad: Tensor) -> None:
    if torch.is_grad_enabled():  # which in a backward pass means create_graph=True
        raise FxshardError(
            "Under torchrun a backward pass can't be differentiated (create_graph=True). Run in one process."
        )


class Engine:
    def __init__(self, source: Source, plan: Plan, world: World, devices: dict[int, torch.device]) -> None:
        self.meta_model, self.plan, self.world, self.devices = source.meta_model, plan, world, devices
        self.device = next(iter(devices.values()))
        self.aliases = aliases(source.meta_model)
        self.holder = f"rank {world.rank} of {self._layout()}"
        kinds = [kind for each in world.from_all(list(map(_kind, devices.values()))) for kind in each]
        self._mixed_group = any(len(set(kinds[i : i + plan.tp])) > 1 for i in range(0, len(kinds), plan.tp))
        self._guarded: Any = contextlib.nullcontext
        if world.rank is not None:
            self._agree_on_plan()
            self.groups = make_groups(plan, world.rank, self.device)
            self.sums = GradientSums(plan, world.rank, self.groups)
            self._guarded = watchdog.Watchdog(world).collective_call
            source = agreement.with_first_ranks_values(source, world)
        self.weights = Weights(source, plan, devices)
        if world.rank is not None and source.loadable:
            parts = {(piece.name, piece.ranges): piece.parameter for piece in self.weights.pieces.values()}
            agreement.agree_on_copies(world, parts)
        self._lasting = (*vars(self), "_lasting")  # what a copy of the engine takes over
        self._start_afresh()

    def _start_afresh(self) -> None:
        plan, rank = self.plan, self.world.rank
        members = range(plan.tp) if rank is None else [rank % plan.tp]
        self.programs = Programs(self.meta_model, plan, members, together=rank is None)
        self.constants = DeviceConstants()
        self.driver: tuple[Any, nn.Module] | None = None  # for generate(), with the state that it was made in
        self._numbers = NumberHistory()
        self._lock = threading.RLock()
        self._copies_given: list[tuple[Tensor, int]] = []
        self._largest_checked = 0

    def __getstate__(self) -> dict[str, Any]:
        if self.world.rank is not None:
            raise FxshardError(
                "Under torchrun a split model can't be pickled, since a rank has only its part. "
                "Use save_checkpoint() or save_pretrained()."
            )
        return {name: vars(self)[name] for name in self._lasting}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Engine":
        """Return an engine with its own model and weights, on the same plan and the same processes."""
        memo[id(self.plan)] = self.plan
        state = {name: vars(self)[name] for name in self._lasting}
        with self.exclusive(), torch.inference_mode(False):
            state |= {name: copy.deepcopy(state[name], memo) for name in ("meta_model", "weights")}
        copied = object.__new__(Engine)
        copied.__setstate__(state)
        return copied

    def _layout(self) -> str:
        plan = self.plan
        dtypes = [weight.dtype for weight in self.meta_model.parameters()]
        facts = plan.weights, plan.recomputed, plan.zero, plan.request.workload.autocast, dtypes
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:8]
        degrees = f"tp={plan.tp} pp={plan.pp} dp={plan.dp} microbatches={plan.microbatches}"
        return f"{degrees} with weights placed as {digest}"

    def _agree_on_plan(self) -> None:
        hint = "Give every rank the same model and options, or one saved plan."
        agreement.agree_on(self.world, "the plan", self._layout(), hint)
        hint = "Under torchrun use only GPUs or only CPUs."
        agreement.agree_on(self.world, "the kind of device", self.device.type, hint)

    def guarded(self) -> contextlib.AbstractContextManager[None]:
        """Around anything in which a rank may wait for the others."""
        return self._guarded()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Let threads take turns. Under torchrun that is refused, as each rank would have its own order."""
        if not self._lock.acquire(blocking=self.world.rank is None):
            raise FxshardError("Under torchrun a split model takes calls from one thread at a time.")
        try:
            yield
        finally:
            self._lock.release()

    def note_copies(self, tensors: Collection[Any]) -> None:
        """Watch the tensors of a state dict, to which the user of a plain model may write to change it."""
        self._warn_of_lost_writes()
        witnesses = [torch_private.witness_of_writes(x) for x in tensors if isinstance(x, Tensor)]
        self._copies_given = [(witness, torch_private.writes_to(witness)) for witness in witnesses]

    def forget_copies(self) -> None:
        self._copies_given = []

    def _warn_of_lost_writes(self) -> None:
        if any(torch_private.writes_to(witness) != writes for witness, writes in self._copies_given):
            self.programs.tell(
                "A tensor from state_dict() was written in place. It is a copy, so the model has not "
                "changed. Write to parameters(), or call load_state_dict()."
            )

    def prepare(self) -> None:
        """Take up what the user has done to the weights and buffers since the last call."""
        self._warn_of_lost_writes()
        self.weights.check()
        self.weights.refresh()
        self.constants.forget_changed()

    def _autocast(self) -> tuple[str, torch.dtype] | None:
        kind, planned = self.device.type, self.plan.request.workload.autocast
        if torch.is_autocast_enabled(kind):
            return kind, torch.get_autocast_dtype(kind)
        return (kind, getattr(torch, planned)) if planned else None

    def compiled(self, call: Call, generating: bool = False) -> tuple[Entry, Program, dict[str, int]]:
        plan = self.plan
        entry, sizes = self.programs.entry(call)
        states = tuple(
            (i, x.stage, x.placed) for i in call.held if isinstance(x := call.leaves[i].value, CacheHandle)
        )
        divided = plan.dp * plan.microbatches > 1 and sizes.get(BATCH, 0) >= plan.dp
        divided &= not (generating or states or ResultRole.CACHE in entry.traces.trace.roles)
        if divided and (coupling := batch_coupling(entry.traces.trace)):
            self.programs.tell(
                f"This call's batch is not divided, and may need more memory than planned: {coupling}."
            )
            divided = False
        return entry, self.programs.program(entry, divided, states), sizes

    def call(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        entry: str = "",
        step: bool = False,
        generating: bool = False,
    ) -> Any:
        """With `step`, the backward pass follows on the plan's schedule, and the loss is returned."""
        if any(type(each) is Dropped for each in (*args, *kwargs.values())):
            raise FxshardError(Dropped.HINT)
        with self.exclusive():
            return self._call(self._numbers.marked((args, kwargs), (entry,)), entry, step, generating)

    def _call(self, arguments: Any, entry: str, step: bool, generating: bool) -> Any:
        leaves: list[Leaf] = []
        caches: list[Any] = []
        template = flatten(arguments, leaves, caches)
        inputs = [leaf.value for leaf in leaves]
        held = {
            i: x.placed.dim if isinstance(x.placed, Shard) else None
            for i, x in enumerate(inputs)
            if isinstance(x, CacheHandle)
        }
        wants_grad = step or torch.is_grad_enabled()
        grad = wants_grad and (step or self.world.rank is None or self.plan.pp == 1)
        if step and torch.is_inference_mode_enabled():
            raise FxshardError("train_step() makes gradients, so it can't run under torch.inference_mode().")
        self._check_inputs(leaves, grad)
        call = Call(template, leaves, entry, grad, self._autocast(), held, step, _repeated(leaves))
        with self.guarded(), contextlib.ExitStack() as stack:
            found, program, sizes = self.compiled(call, generating)
            constants = self.programs.constants(found)
            seed = self._begin(call, program, sizes, constants, generating)
            stack.enter_context(torch.set_grad_enabled(grad))
            for kind in {
                device.type for device in self.devices.values() if torch.is_autocast_enabled(device.type)
            }:
                stack.enter_context(torch.autocast(kind, enabled=False))  # the graph has its own casts
            effects = Effects(found.traces, inputs, constants, self.programs.state)
            tensor_group = None if self.world.rank is None else self.groups.tensor
            job = Job(
                self.plan, program, self.devices, effects.inputs_to_read, sizes, seed,
                self.weights.for_call(grad), effects.constants_to_read, self.constants.on,
                self._states(found, inputs, generating), tensor_group,
            )  # fmt: skip
            if grad and not step:
                self._check_budget(job)
            made = self._execute(job, step)
            effects.apply(made, sizes)
            if generating and found.traces.writes:
                self.constants.forget_changed()
        if wants_grad and not grad:
            anchor = torch.zeros((), requires_grad=True)
            made = [
                _NoBackward.apply(x, anchor) if isinstance(x, Tensor) and x.is_floating_point() else x
                for x in made
            ]
        elif self.world.rank is not None:
            for result in made:
                if isinstance(result, Tensor) and result.grad_fn is not None:
                    result.register_hook(_refuse_second_derivative)
        results = self._leaves(found, job, inputs, made)
        return rebuild(found.traces.template, results, dict(enumerate(caches)))[0]

    def _check_inputs(self, leaves: list[Leaf], grad: bool) -> None:
        for x, name, _ in leaves:
            if isinstance(x, Tensor) and not isinstance(x, CacheHandle):
                check_dense(x, name)
                if x.is_meta:
                    raise FxshardError(
                        f"`{name}` has no data. Was it computed from weights outside forward()?"
                    )
                if (
                    grad
                    and x.requires_grad
                    and self.world.rank is not None
                    and self.plan.pp * self.plan.dp > 1
                ):
                    raise FxshardError(
                        f"Under torchrun `{name}` can get a gradient only with pp=1 and dp=1. Detach it."
                    )

    def _begin(
        self, call: Call, program: Program, sizes: dict[str, int], constants: Any, generating: bool
    ) -> int:
        """Returns the seed of the call's random ops."""
        if program.random and self._mixed_group:
            raise FxshardError(
                "Different kinds of device draw different dropout masks, so they can't share a tensor "
                "group in training. Use tp=1, or turn dropout off."
            )
        if call.grad and (call.loss_only or self.world.rank is not None):
            for label, piece in self.weights.pieces.items():
                if piece.parameter.requires_grad and piece.name not in self.programs.trainable:
                    raise FxshardError(
                        f"{label} was frozen when the model was compiled. Unfreeze it before compile()."
                    )
        seed = int(torch.randint(2**62, (), device="cpu")) if program.takes_seed else 0
        if not generating:
            self.prepare()
        if self.world.rank is None:
            return seed
        given = [leaf for leaf in call.leaves if not leaf.cached and isinstance(leaf.value, Tensor)]
        shapes = ", ".join(f"{leaf.name or 'input'} {tuple(leaf.value.shape)}" for leaf in given)
        kind = "train_step" if call.loss_only else call.entry or "forward"
        # Replicas may round differently, so what one step of generate() hands to the next is left out.
        values = [leaf.value for leaf in given if not (generating and leaf.value.is_floating_point())]
        numbers = [sizes.get(symbol.name) for symbol in program.symbols]
        fixed = [] if generating else [x for name, x in constants.items() if name not in self.aliases]
        facts = {
            "the call or the batch's shape": f"{kind}({shapes}), grad={call.grad}",
            "the batch's values": f"checksum {agreement.checksum(values):08x}",
            "the other arguments, or the model's flags and attributes": (
                f"checksum {agreement.checksum([program.digest, *numbers, *fixed]):08x}"
            ),
        }
        return agreement.agree_on_call(self.world, facts, seed)

    def _states(self, found: Entry, inputs: list[Any], generating: bool) -> dict[int, dict[str, Tensor]]:
        states: dict[int, dict[str, Tensor]] = {}
        kept = {id(inputs[at]) for kind, at in found.traces.sources if kind == "input"}
        for i, x in enumerate(inputs):
            if isinstance(x, CacheHandle):
                for rank, part in x.parts.items():
                    states.setdefault(rank, {})[f"state:state_{i}"] = part
        for x in inputs if generating else ():  # one entry may be in the cache twice
            if (
                isinstance(x, CacheHandle) and id(x) not in kept
            ):  # or the old cache would live beside the new one
                x.parts = {}
        return states

    def _check_budget(self, job: Job) -> None:
        work = self.plan.request.workload
        size = sum(x.numel() for x in job.inputs if isinstance(x, Tensor))
        if (
            self.meta_model.training
            and (work.mode, work.loop) != ("train", "backward")
            and size > self._largest_checked
        ):
            self._largest_checked = size
            program, microbatches = job.program, job.microbatches(0)
            starts, sizes = [part.start for part in program.parts], job.sizes_at(microbatches[0])
            if message := overrun(
                self.plan, program.trace, starts, program.trainable, sizes, job.rows, len(microbatches)
            ):
                self._largest_checked = 2**62
                self.programs.tell(message)

    def _execute(self, job: Job, step: bool) -> list[Any]:
        if self.world.rank is None:
            return (in_process.train_step if step else in_process.forward)(job)
        local = self.weights.local[self.world.rank]
        reached = job.program.weights_behind_loss if step else job.program.learning_weights
        learning = {
            name: weight for name, weight in local.items() if name in reached and weight.requires_grad
        }
        if not step:
            job.weights = {self.world.rank: {**local, **self.sums.summing(learning)}}
            return distributed.forward(job, self.groups)
        self.sums.begin(learning)
        made = distributed.train_step(job, self.groups)
        self.sums.complete({name: weight.grad for name, weight in learning.items()})  # type: ignore[misc]
        return made

    def _leaves(self, found: Entry, job: Job, inputs: list[Any], made: list[Any]) -> Iterator[Any]:
        """The leaves of what the model returns."""
        trace, stages = job.program.trace, job.program.result_stages
        for i, (node, role) in enumerate(zip(results(trace.graph), trace.roles)):
            if role is ResultRole.CACHE:
                size = concrete(value(node).shape, job.sizes)
                made[i] = CacheHandle(
                    size, value(node).dtype, self.device, stages[i], sharding_of(node), made[i]
                )
        lookups = {
            "result": made.__getitem__,
            "input": inputs.__getitem__,
            "size": lambda n: evaluate(n, job.sizes),
        }
        return (lookups[kind](at) for kind, at in found.traces.sources)  # type: ignore[operator]


def _repeated(leaves: list[Leaf]) -> dict[int, int]:
    """Return, for each tensor that is passed again, the leaf at which it came first."""
    first: dict[int, int] = {}
    tensors = [
        (i, leaf.value) for i, leaf in enumerate(leaves) if not leaf.cached and torch.is_tensor(leaf.value)
    ]
    return {
        i: first[id(x)]
        for i, x in tensors
        if first.setdefault(id(x), i) != i and not isinstance(x, CacheHandle)
    }
