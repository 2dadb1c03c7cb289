"""Runs one call of the split model, with either executor."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fxshard.core.errors import FxshardError
from fxshard.core.graph import BATCH, results, value
from fxshard.core.plan import Plan
from fxshard.core.sizes import concrete, evaluate
from fxshard.frontend.running import Call
from fxshard.frontend.source import Source
from fxshard.frontend.structure import Dropped, Leaf, flatten, rebuild
from fxshard.passes.layout import Cut, layout
from fxshard.runtime import distributed, faults, in_process
from fxshard.runtime.budget import overrun
from fxshard.runtime.gradients import GradientSums
from fxshard.runtime.held import Held
from fxshard.runtime.job import Job
from fxshard.runtime.programs import Entry, Program, Programs
from fxshard.runtime.weights import Weights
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


class Engine:
    def __init__(self, source: Source, plan: Plan, world: World, devices: dict[int, torch.device]) -> None:
        self.skeleton, self.plan, self.world, self.devices = source.skeleton, plan, world, devices
        self.device = next(iter(devices.values()))
        self.mode: bool | None = None  # None until train() or eval() is called
        self.generating = False
        kinds = [kind for each in world.from_all(list(map(_kind, devices.values()))) for kind in each]
        self._mixed_group = any(len(set(kinds[i : i + plan.tp])) > 1 for i in range(0, len(kinds), plan.tp))
        self._guarded: Any = contextlib.nullcontext
        if world.rank is not None:
            self._agree_on_plan()
            self.groups = make_groups(plan, world.rank, self.device)
            self.sums = GradientSums(plan, world.rank, self.groups)
            self._guarded = faults.Watchdog(world).collective_call
        self.weights = Weights(source, plan, devices)
        members = range(plan.tp) if world.rank is None else [world.rank % plan.tp]
        self.programs = Programs(source.skeleton, plan, members, together=world.rank is None)
        self._copies: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}
        self._largest_checked = 0

    def _agree_on_plan(self) -> None:
        plan = self.plan
        dtypes = [weight.dtype for weight in self.skeleton.parameters()]
        facts = plan.weights, plan.recomputed, plan.zero, plan.request.workload.autocast, dtypes
        layout = f"tp={plan.tp} pp={plan.pp} dp={plan.dp} microbatches={plan.microbatches}"
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:8]
        hint = "Give every rank the same model and options, or one saved plan."
        faults.agree_on(self.world, "the plan", f"{layout} with weights placed as {digest}", hint)
        faults.agree_on(
            self.world, "the kind of device", self.device.type, "Under torchrun use only GPUs or only CPUs."
        )

    def guarded(self) -> contextlib.AbstractContextManager[None]:
        """Around anything in which a rank may wait for the others."""
        return self._guarded()

    def constant(self, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.device == device:
            return tensor
        if (id(tensor), device) not in self._copies:
            with torch.inference_mode(False):  # a later call may train with it
                self._copies[id(tensor), device] = tensor, tensor.to(device)
        return self._copies[id(tensor), device][1]

    def buffers_changed(self) -> None:
        self._copies.clear()

    def _autocast(self) -> tuple[str, torch.dtype] | None:
        kind, planned = self.device.type, self.plan.request.workload.autocast
        if torch.is_autocast_enabled(kind):
            return kind, torch.get_autocast_dtype(kind)
        return (kind, getattr(torch, planned)) if planned else None

    def compiled(self, call: Call, mode: object) -> tuple[Entry, Program, dict[str, int]]:
        plan = self.plan
        entry, sizes = self.programs.entry(call, mode)
        states = tuple(
            (i, x.stage, x.placed) for i in call.held if isinstance(x := call.leaves[i].value, Held)
        )
        divided = plan.dp * plan.microbatches > 1 and sizes.get(BATCH, 0) >= plan.dp
        divided &= not (self.generating or states or "state" in entry.traces.trace.roles)
        if divided and isinstance(entry.rowwise, str):
            self.programs.tell(
                f"This call's batch is not divided, and may need more memory than planned: {entry.rowwise}."
            )
            divided = False
        return entry, self.programs.program(entry, divided, states), sizes

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], entry: str = "", step: bool = False) -> Any:
        """With `step`, the backward pass follows on the plan's schedule, and the loss is returned."""
        if any(type(each) is Dropped for each in (*args, *kwargs.values())):
            raise FxshardError(Dropped.HINT)
        leaves: list[Leaf] = []
        caches: list[Any] = []
        template = flatten((args, kwargs), leaves, caches)
        inputs = [leaf.value for leaf in leaves]
        held = {
            i: x.placed.dim if isinstance(x.placed, Cut) else None
            for i, x in enumerate(inputs)
            if isinstance(x, Held)
        }
        wants_grad = step or torch.is_grad_enabled()
        grad = wants_grad and (step or self.world.rank is None or self.plan.pp == 1)
        self._check_inputs(leaves, grad)
        call = Call(template, leaves, entry, grad, self._autocast(), held, step)
        with self.guarded(), contextlib.ExitStack() as stack:
            found, program, sizes = self.compiled(call, self.mode)
            seed = self._begin(call, program)
            stack.enter_context(torch.set_grad_enabled(grad))
            for kind in {
                device.type for device in self.devices.values() if torch.is_autocast_enabled(device.type)
            }:
                stack.enter_context(torch.autocast(kind, enabled=False))  # the graph has its own casts
            tensor_group = None if self.world.rank is None else self.groups.tensor
            job = Job(
                self.plan, program, self.devices, inputs, sizes, seed, self.weights.for_call(grad),
                self.constant, self._states(found, inputs), tensor_group,
            )  # fmt: skip
            if grad and not step:
                self._check_budget(job)
            made = self._execute(job, step)
        if wants_grad and not grad:
            anchor = torch.zeros((), requires_grad=True)
            made = [
                _NoBackward.apply(x, anchor) if isinstance(x, Tensor) and x.is_floating_point() else x
                for x in made
            ]
        return rebuild(found.traces.template, self._leaves(found, job, made), dict(enumerate(caches)))[0]

    def _check_inputs(self, leaves: list[Leaf], grad: bool) -> None:
        for x, name, _ in leaves:
            if isinstance(x, Tensor) and not isinstance(x, Held):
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

    def _begin(self, call: Call, program: Program) -> int:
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
        seed = int(torch.randint(2**62, ())) if program.random else 0
        if self.world.rank is None:
            if not self.generating:
                self.weights.refresh()
            return seed
        given = [leaf for leaf in call.leaves if not leaf.cached]
        shapes = ", ".join(f"{leaf.name or 'input'} {tuple(leaf.value.shape)}" for leaf in given)
        kind = "train_step" if call.loss_only else call.entry or "forward"
        how = f"grad={call.grad}, training={self.skeleton.training}"
        text = f"{kind}({shapes}), {how}, {len(program.trace.graph.nodes)} nodes"
        content = faults.checksum([leaf.value for leaf in given], floats=not self.generating)
        return faults.agree_on_call(self.world, text, content, seed)

    def _states(self, found: Entry, inputs: list[Any]) -> dict[int, dict[str, Tensor]]:
        states: dict[int, dict[str, Tensor]] = {}
        kept = {id(inputs[at]) for kind, at in found.traces.sources if kind == "input"}
        for i, x in enumerate(inputs):
            if isinstance(x, Held):
                for rank, part in x.parts.items():
                    states.setdefault(rank, {})[f"state:state_{i}"] = part
        for x in inputs if self.generating else ():  # one entry may be in the cache twice
            if isinstance(x, Held) and id(x) not in kept:  # or the old cache would live beside the new one
                x.parts = {}
        return states

    def _check_budget(self, job: Job) -> None:
        work = self.plan.request.workload
        size = sum(x.numel() for x in job.inputs if isinstance(x, Tensor))
        if (
            self.skeleton.training
            and (work.mode, work.loop) != ("train", "backward")
            and size > self._largest_checked
        ):
            self._largest_checked = size
            if message := overrun(job):
                self._largest_checked = 2**62
                self.programs.tell(message)

    def _execute(self, job: Job, step: bool) -> list[Any]:
        if self.world.rank is None:
            return (in_process.train_step if step else in_process.forward)(job)
        local = self.weights.local[self.world.rank]
        learning = {
            name: w for name, w in local.items() if name in job.program.learning_weights and w.requires_grad
        }
        if not step:
            job.weights = {self.world.rank: {**local, **self.sums.summing(learning)}}
            return distributed.forward(job, self.groups)
        self.sums.begin(learning)
        made = distributed.train_step(job, self.groups)
        self.sums.complete({name: weight.grad for name, weight in learning.items()})  # type: ignore[misc]
        return made

    def _leaves(self, found: Entry, job: Job, made: list[Any]) -> Iterator[Any]:
        """The leaves of what the model returns. Buffers that the call wrote are updated on the way."""
        trace, stages = job.program.trace, job.program.result_stages
        for i, (node, role) in enumerate(zip(results(trace.graph), trace.roles)):
            if role == "state":
                size = concrete(value(node).shape, job.sizes)
                made[i] = Held(size, value(node).dtype, self.device, stages[i], layout(node), made[i])
            elif role.startswith("buffer:"):
                self.skeleton.get_buffer(role.removeprefix("buffer:")).data.copy_(made[i].detach())
                self.buffers_changed()
        lookups = {
            "result": made.__getitem__,
            "input": job.inputs.__getitem__,
            "size": lambda n: evaluate(n, job.sizes),
        }
        return (lookups[kind](at) for kind, at in found.traces.sources)  # type: ignore[operator]
