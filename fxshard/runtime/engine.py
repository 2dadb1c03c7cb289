"""Takes one call of the split model from its arguments to its results.

arguments ─flatten─▶ Call ─program cache─▶ CompiledCall ─▶ Job ─interpreter─▶ results ─rebuild─▶ the caller
"""

import contextlib
import copy
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.graph import ResultRole, value
from fxshard.core.sharding import sharding_of
from fxshard.core.sizes import concrete, evaluate
from fxshard.frontend.dense import check_dense
from fxshard.frontend.load.tied_weights import aliases
from fxshard.frontend.trace.call import Call
from fxshard.frontend.trace.pytree import Dropped, Leaf, flatten, rebuild
from fxshard.frontend.trace.results import SourceKind
from fxshard.runtime.backends.base import Backend
from fxshard.runtime.budget import overrun
from fxshard.runtime.effects import DeviceConstants, Effects
from fxshard.runtime.generation.kv_cache import CacheHandle, parts_to_read
from fxshard.runtime.interpreter import Interpreter
from fxshard.runtime.job import Job, Mode
from fxshard.runtime.model_state import NumberHistory
from fxshard.runtime.params.lost_writes import LostWrites
from fxshard.runtime.params.store import ParameterStore
from fxshard.runtime.program_cache import CompiledCall, ProgramCache


class Engine:
    """What a split model and all its submodules share: the programs, the weights and the backend."""

    def __init__(self, meta_model: nn.Module, backend: Backend, store: ParameterStore) -> None:
        self.meta_model, self.backend, self.store, self.plan = meta_model, backend, store, backend.plan
        self.aliases = aliases(meta_model)
        self.programs = ProgramCache(meta_model, self.plan, backend.tp_ranks)
        self.constants = DeviceConstants()
        self.lost_writes = LostWrites(self.programs.warn_once)
        self._numbers = NumberHistory()
        self._lock = threading.RLock()
        self._elements_within_budget: float = 0  # of the largest batch that an ordinary loop was checked for

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.meta_model, self.backend, self.store)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Engine":
        """Return an engine with its own model and weights, on the same plan and the same backend."""
        memo[id(self.plan)] = self.plan
        with self.exclusive(), torch.inference_mode(False):
            return Engine(copy.deepcopy(self.meta_model, memo), self.backend, copy.deepcopy(self.store, memo))

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Let threads take turns. Under torchrun that is refused, as each rank would have its own order."""
        if not self._lock.acquire(blocking=not self.backend.is_distributed):
            raise FxshardError("Under torchrun a split model takes calls from one thread at a time.")
        try:
            yield
        finally:
            self._lock.release()

    def refresh(self) -> None:
        """Take up what the user has done to the weights and buffers since the last call."""
        self.lost_writes.check()
        self.store.refresh()
        self.constants.forget_changed()

    def call(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        path: str = "",
        train_step: bool = False,
        generating: bool = False,
    ) -> Any:
        """Call the module at `path`. A training step also runs the backward pass, and returns the loss.

        The calls that one `generate` makes are `generating`: nothing else changes the weights between them.
        """
        mode = Mode.TRAIN_STEP if train_step else self.backend.mode_of_forward()
        with self.exclusive():
            call, caches = self._describe(args, kwargs, path, mode)
            with self.backend.guarded():
                compiled = self.programs.compile(call, may_divide_batch=not generating)
                self._check(compiled, mode)
                if not generating:
                    self.refresh()
                seed = int(torch.randint(2**62, (), device="cpu")) if compiled.program.takes_seed else 0
                seed = self.backend.agree_on_call(compiled, self.store, seed, generating)
                results = self._run(compiled, mode, seed, generating)
        result, _ = rebuild(compiled.traced.template, self._returned_leaves(compiled, results, mode), caches)
        return result

    def _describe(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], path: str, mode: Mode
    ) -> tuple[Call, dict[int, Any]]:
        """Return a call's description, and the cache objects among its arguments by their numbers."""
        if any(type(argument) is Dropped for argument in (*args, *kwargs.values())):
            raise FxshardError(Dropped.HINT)
        leaves: list[Leaf] = []
        caches: list[Any] = []
        template = flatten(self._numbers.marked((args, kwargs), (path,)), leaves, caches)
        sharded_dims: dict[int, int | None] = {}
        first_leaves: dict[int, int] = {}  # by a tensor's id
        same_as: dict[int, int] = {}
        for index, (x, name, is_cached) in enumerate(leaves):
            if isinstance(x, CacheHandle):
                sharded_dims[index] = x.sharded_dim
            elif isinstance(x, Tensor):
                check_dense(x, name)
                if x.is_meta:
                    raise FxshardError(
                        f"`{name}` has no data. Was it computed from weights outside forward()?"
                    )
                if not is_cached and (first := first_leaves.setdefault(id(x), index)) != index:
                    same_as[index] = first
        grad, loss_only = mode is not Mode.NO_GRAD, mode is Mode.TRAIN_STEP
        call = Call(template, leaves, path, grad, self._autocast(), sharded_dims, loss_only, same_as)
        return call, dict(enumerate(caches))

    def _autocast(self) -> tuple[str, torch.dtype] | None:
        kind, planned = self.backend.device.type, self.plan.request.workload.autocast
        if torch.is_autocast_enabled(kind):
            return kind, torch.get_autocast_dtype(kind)
        return (kind, getattr(torch, planned)) if planned else None

    def _check(self, compiled: CompiledCall, mode: Mode) -> None:
        if compiled.program.is_random and self.backend.mixes_devices_in_a_group:
            raise FxshardError(
                "Different kinds of device draw different dropout masks, so they can't share a tensor "
                "group in training. Use tp=1, or turn dropout off."
            )
        if mode is Mode.TRAIN_STEP:
            if torch.is_inference_mode_enabled():
                raise FxshardError(
                    "train_step() makes gradients, so it can't run under torch.inference_mode()."
                )
            if any(torch_private.has_gradient_hooks(piece.parameter) for piece in self.store.pieces.values()):
                self.programs.warn_once(
                    "In train_step() a hook on a parameter runs for each microbatch and replica, and sees "
                    "only that part of the gradient. Change .grad after the step instead."
                )
        if mode is Mode.TRAIN_STEP or (mode is Mode.AUTOGRAD and self.backend.is_distributed):
            self.store.check_nothing_thawed()

    def _run(self, compiled: CompiledCall, mode: Mode, seed: int, generating: bool) -> list[Any]:
        inputs = [leaf.value for leaf in compiled.call.leaves]
        returned = [inputs[leaf] for kind, leaf in compiled.traced.sources if kind is SourceKind.INPUT]
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.set_grad_enabled(mode is not Mode.NO_GRAD))
            for kind in {device.type for device in self.backend.devices.values()}:
                if torch.is_autocast_enabled(kind):
                    modes.enter_context(torch.autocast(kind, enabled=False))  # the graph has its own casts
            effects = Effects(compiled.traced, inputs, compiled.constants, self.programs.state)
            cache_parts = parts_to_read(inputs, keep=returned if generating else inputs)
            job = Job(
                self.plan,
                compiled.program,
                mode,
                effects.inputs_to_read,
                compiled.sizes,
                seed,
                effects.constants_to_read,
                cache_parts,
            )
            if mode is Mode.AUTOGRAD:
                self._check_budget(job)
            results = self._execute(job)
            effects.apply(results, compiled.sizes)
        if generating and compiled.traced.writes:
            self.constants.forget_changed()
        return results

    def _execute(self, job: Job) -> list[Any]:
        communicator = self.backend.communicator(job, self.store)
        return Interpreter(job, communicator, self.backend.devices, self.constants).run()

    def _check_budget(self, job: Job) -> None:
        """Warn if an ordinary training loop would need more memory than a plan that was not made for one."""
        workload = self.plan.request.workload
        if not self.meta_model.training or (workload.mode, workload.loop) == ("train", "backward"):
            return
        elements = sum(x.numel() for x in job.inputs if isinstance(x, Tensor))
        if elements > self._elements_within_budget:
            self._elements_within_budget = elements
            if message := overrun(job):
                self._elements_within_budget = float("inf")
                self.programs.warn_once(message)

    def _returned_leaves(self, compiled: CompiledCall, results: list[Any], mode: Mode) -> Iterator[Any]:
        """Yield the tensors and numbers in what the model returns."""
        program = compiled.program
        for index, (node, role) in enumerate(zip(program.results, program.trace.roles)):
            if role is ResultRole.CACHE:
                size, stage = concrete(value(node).shape, compiled.sizes), program.result_stages[index]
                results[index] = CacheHandle(
                    size, value(node).dtype, self.backend.device, stage, sharding_of(node), results[index]
                )
            elif role is not ResultRole.EFFECT:
                results[index] = self.backend.hand_over(results[index], mode)
        for kind, source in compiled.traced.sources:
            if kind is SourceKind.RESULT:
                yield results[source]
            elif kind is SourceKind.INPUT:
                yield compiled.call.leaves[source].value
            else:
                yield evaluate(source, compiled.sizes)
