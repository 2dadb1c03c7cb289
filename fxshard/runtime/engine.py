"""Takes one call of the split model from its arguments to its results.

Each of these is made from the one before:

    Call           the arguments, flattened into a template and its leaves, with the grad mode and the like
    TracedCall     the `Trace` of such a call, with its guards and its effects on the model
    Lowered        that trace after the passes, with a sharding on every node and a graph for each stage
    Program        the function that this process runs for each stage of a `Lowered`
    CompiledCall   a `Call` with the `Program` whose guards it passes, as the program cache returns it
    Job            that program with this call's tensors and microbatches, which the interpreter runs

In `generate` the tokens after the first reuse all that follows the guards; see generation/repeated_step.py.
"""

import contextlib
import copy
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxshard.core.errors import FxshardError
from fxshard.core.plan import Plan
from fxshard.core.sizes import concrete, evaluate
from fxshard.core.torch_private import has_call_hooks
from fxshard.frontend.dense import check_dense
from fxshard.frontend.host import HostCopies
from fxshard.frontend.load.tied_weights import aliases
from fxshard.frontend.trace.autocast import Autocast, without_autocast
from fxshard.frontend.trace.call import Call
from fxshard.frontend.trace.pytree import Dropped, Leaf, flatten, rebuild
from fxshard.frontend.trace.results import SourceKind
from fxshard.runtime.backends.base import Backend, Runner
from fxshard.runtime.call_checks import CallChecks
from fxshard.runtime.copies import finish_uploads
from fxshard.runtime.effects import DeviceConstants, Effects, assign_attributes
from fxshard.runtime.generation.kv_cache import CacheHandle
from fxshard.runtime.generation.repeated_step import RepeatedStep, is_repeatable
from fxshard.runtime.generation.replicas import Replicas
from fxshard.runtime.generation.steps import Generating
from fxshard.runtime.job import Job, Mode
from fxshard.runtime.model_state import NumberHistory
from fxshard.runtime.params import changes
from fxshard.runtime.params.last_gathered import LastGathered
from fxshard.runtime.params.lost_writes import LostWrites
from fxshard.runtime.params.rescaling import rescale
from fxshard.runtime.params.store import ParameterStore
from fxshard.runtime.program import Program
from fxshard.runtime.program_cache import CompiledCall, ProgramCache
from fxshard.runtime.routing_load import RoutingLoad

_LIVE: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
_MOST_REPEATED_STEPS = 4  # Guidance takes turns between two. Each keeps its program alive.


def live_engines() -> "list[Engine]":
    """Return the engines of this process's split models, the latest first."""
    return list(_LIVE.values())[::-1]


class _ThreadState(threading.local):
    is_generating = False
    requiring_grad: frozenset[str] = frozenset()  # the weights that did so when the generation began
    # What returns the versions of the parameters that have copies, and those that the copies have.
    read_versions: Callable[[], list[changes.Version]] = list
    versions: Sequence[changes.Version] = ()


class Engine:
    """What a split model and all its submodules share: the programs, the weights and the backend."""

    def __init__(self, backend: Backend, meta_model: nn.Module, store: ParameterStore) -> None:
        self.meta_model, self.backend, self.store = meta_model, backend, store
        self.constants, self.last_gathered = DeviceConstants(), LastGathered()
        # The whole weights that the user holds now, and the memory that the aliases of each one share.
        self.whole_weights: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
        self.weight_aliases: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.programs = ProgramCache(meta_model, backend.plan, backend.tp_ranks, not backend.is_distributed)
        self.lost_writes = LostWrites(self.programs.warn_once)
        self._numbers = NumberHistory()
        self._steps: dict[Program, RepeatedStep] = {}  # of the generation that is running
        self._device_types = {"cpu", *(device.type for device in backend.devices.values())}
        self._lock = threading.RLock()
        self._thread = _ThreadState()
        peers = backend.world.peers if backend.is_distributed else None
        self._replicas = Replicas(backend.plan, backend.devices, backend.replica_group, peers)
        self.note_weights()
        _LIVE[next(_NUMBERS)] = self

    @property
    def plan(self) -> Plan:
        return self.backend.plan

    def note_weights(self) -> None:
        """Take the meta model's weights, under their present names, to be those of the plan and the store."""
        self.originals = dict(self.meta_model.named_parameters())
        self._names = {id(weight): name for name, weight in self.originals.items()}
        self.aliases = aliases(self.meta_model)
        self._checks = CallChecks(self.backend, self.store, self.programs)

    def has_weight(self, original: nn.Parameter) -> bool:
        return id(original) in self._names

    def name_of(self, original: nn.Parameter) -> str:
        """Return the name under which the plan and the store have one of the meta model's weights."""
        if not self.has_weight(original):
            raise FxshardError("This weight was taken out of the split model, and its values are gone.")
        return self._names[id(original)]

    def start_anew(self, unbudgeted: Iterable[str] = ()) -> None:
        """Drop all that was made for the weights as they were. `unbudgeted` were added or thawed."""
        self.programs.start_anew(self.plan)
        self._steps.clear()
        self.last_gathered.forget()
        self.note_weights()
        self._checks.check_room_for({name: self.originals[name] for name in unbudgeted})

    def _take_up_thawed(self, requiring_grad: frozenset[str]) -> None:
        """Lower the graphs again if a weight requires grad that they give no gradient.

        One that is frozen later stays among those that they give one.
        """
        if thawed := requiring_grad - self.programs.trainable:
            for name in thawed:
                self.originals[name].requires_grad_(True)
            self.start_anew(unbudgeted=thawed)

    @contextlib.contextmanager
    def generating(self, beams: int) -> Iterator[None]:
        """Count this thread's calls as the steps of one `generate`.

        It reorders rows only within groups of `beams`. With 1 it may reorder them in any way.
        """
        thread, search = self._thread, self._replicas.search
        before = thread.is_generating, thread.read_versions, thread.versions, search.beams
        with contextlib.ExitStack() as watches:
            with self.exclusive():
                thread.requiring_grad = self.store.requiring_grad()
                thread.read_versions = watches.enter_context(changes.watching(self.store.copied_parameters()))
                thread.versions = thread.read_versions()
            thread.is_generating, search.beams = True, beams
            try:
                yield
            finally:
                thread.is_generating, thread.read_versions, thread.versions, search.beams = before
                self._steps.clear()

    def _follow_writes(self) -> None:
        """Between two tokens, refresh the weights' copies only if something may have written to a weight."""
        thread = self._thread
        if thread.read_versions() == thread.versions:
            return
        if self.backend.gathers_working_copies:
            self.programs.warn_once(
                "A weight may have changed during generate(). Under torchrun with weights that the replicas "
                "divide, the ranks may go on with the old values until generate() returns."
            )
        self.refresh()
        thread.versions = thread.read_versions()

    @property
    def is_generating(self) -> bool:
        return self._thread.is_generating

    def on_result_device(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return a call's arguments with their tensors on the device where results are returned."""

        def moved(argument: object) -> object:
            return argument.to(self.backend.device) if isinstance(argument, Tensor) else argument

        return tuple(map(moved, args)), {name: moved(argument) for name, argument in kwargs.items()}

    def __reduce__(self) -> tuple[object, ...]:
        return Engine, (self.backend, self.meta_model, self.store)

    def __deepcopy__(self, memo: dict[int, object]) -> "Engine":
        """Return an engine with its own model and weights, on the same plan and the same backend."""
        memo[id(self.plan)] = self.plan
        with self.exclusive(), torch.inference_mode(False):
            return Engine(self.backend, copy.deepcopy(self.meta_model, memo), copy.deepcopy(self.store, memo))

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
        self._steps.clear()
        self.lost_writes.check()
        self.last_gathered.forget()
        self.store.refresh()
        self.constants.forget_changed()

    def call(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        path: str = "",
        train_step: bool = False,
        with_hooks: bool = True,
        scaler: torch.amp.GradScaler | None = None,
    ) -> Any:
        """Call the module at `path`. A training step also runs the backward pass, and returns the loss.

        Unless `with_hooks`, the module's own hooks are left to the caller.
        """
        generating = self._thread.is_generating
        mode = Mode.TRAIN_STEP if train_step else Mode.AUTOGRAD if torch.is_grad_enabled() else Mode.NO_GRAD
        with self.exclusive():
            if self.programs.is_tracing:
                raise FxshardError("The model's code calls the split model. Use `self` there, not a closure.")
            if generating:
                self._follow_writes()
            is_decoding = generating and mode is Mode.NO_GRAD
            requiring_grad = self._thread.requiring_grad if is_decoding else self.store.requiring_grad()
            if mode is not Mode.NO_GRAD:
                requiring_grad = self.backend.pool_requires_grad(self.store, requiring_grad)
                self._take_up_thawed(requiring_grad)
            call, caches = self._describe(args, kwargs, path, mode, with_hooks, requiring_grad)
            with self.backend.watched():
                host = HostCopies()
                if self.backend.is_distributed and not generating:
                    # The ranks compare their inputs. Read now, they serve the guards too, for one wait.
                    host.of(x for x, _, is_cached in call.leaves if isinstance(x, Tensor) and not is_cached)
                within = Generating(self._replicas.search.beams, self.backend.device) if generating else None
                compiled = self.programs.compile(call, within, host=host)
                step = self._steps.get(compiled.program) if is_decoding else None
                if step is None or step.division != compiled.division:
                    step = None
                    self._prepare(compiled, mode, generating, has_scaler=scaler is not None)
                seed = int(torch.randint(2**62, (), device="cpu")) if compiled.program.takes_seed else 0
                seed = self.backend.agree_on_call(compiled, self.store, seed, generating)
                with without_autocast(self._device_types):
                    if step is None:
                        results = self._run(compiled, mode, seed, generating, scaler)
                    else:
                        results = self._execute(step.job_for(compiled, seed), step.runner)
        result, _ = rebuild(compiled.traced.template, iter(self._returned_leaves(compiled, results)), caches)
        return result

    def _prepare(self, compiled: CompiledCall, mode: Mode, generating: bool, has_scaler: bool) -> None:
        """Check a call, and bring the weights and their gradients into the state in which it runs."""
        self._checks.check_call(compiled, mode, has_scaler)
        if compiled.traced.rescalings:
            rescale(compiled.traced.rescalings, self.plan, self.store)
            # At once, or a call that fails would leave the model unaware, and be rescaled again.
            assign_attributes(compiled.traced, self.programs.state, compiled.sizes)
        if not generating or compiled.traced.rescalings:
            self.refresh()
        if mode is not Mode.NO_GRAD:
            self.store.narrow_gradients()

    def _describe(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        path: str,
        mode: Mode,
        with_hooks: bool,
        requiring_grad: frozenset[str],
    ) -> tuple[Call, dict[int, Any]]:
        """Return a call's description, and the cache objects among its arguments by their numbers."""
        if any(type(argument) is Dropped for argument in (*args, *kwargs.values())):
            raise FxshardError(Dropped.HINT)
        leaves: list[Leaf] = []
        caches: list[Any] = []
        marked = self.programs.state.marked
        args, kwargs = tuple(map(marked, args)), {name: marked(x) for name, x in kwargs.items()}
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
        call = Call(
            template,
            leaves,
            entry=path,
            skips_entry_hooks=not with_hooks and has_call_hooks(self.meta_model.get_submodule(path)),
            grad=mode is not Mode.NO_GRAD,
            autocast=self.autocast(),
            cache_shard_dims=sharded_dims,
            loss_only=mode is Mode.TRAIN_STEP,
            same_as=same_as,
            trainable=requiring_grad,
        )
        return call, dict(enumerate(caches))

    def autocast(self) -> Autocast:
        """Return the caller's autocast, or without one the plan's."""
        current, planned = Autocast.current(self.backend.device.type), self.plan.request.workload.autocast
        return current._replace(dtype=getattr(torch, planned)) if planned and not current.dtype else current

    def _run(
        self,
        compiled: CompiledCall,
        mode: Mode,
        seed: int,
        generating: bool,
        scaler: torch.amp.GradScaler | None,
    ) -> list[Any]:
        with torch.set_grad_enabled(mode is not Mode.NO_GRAD):
            effects = Effects(compiled.traced, compiled.inputs, compiled.constants, self.programs.state)
            feeds = _cut_from_callers_graph(effects.inputs_to_read, mode)
            job = Job(
                plan=self.plan,
                program=compiled.program,
                division=compiled.division,
                mode=mode,
                inputs=feeds,
                sizes=compiled.sizes,
                seed=seed,
                constants=effects.constants_to_read,
                cache_shards=compiled.take_cache_shards(generating),
                routing_load=RoutingLoad(self.plan, self.programs.warn_once),
                loss_scale=None if scaler is None else self._scale_of(scaler),
                is_training=self.meta_model.training,
                requiring_grad=compiled.call.trainable or frozenset(),
                replicas_in_step=self.backend.has_replicas_in_step,
                spans=compiled.span_solver(),
            )
            self._checks.check_budget(job)
            runner = None
            if generating and mode is Mode.NO_GRAD and is_repeatable(compiled):
                if len(self._steps) >= _MOST_REPEATED_STEPS:
                    self._steps.clear()
                step = self._steps[compiled.program] = RepeatedStep(job, self._runner_for)
                runner = step.runner
            results = self._execute(job, runner)
            _backward_into_callers_graph(effects.inputs_to_read, feeds)
            if effects.cuts_a_gradient(results):
                self.programs.warn_once(
                    "The model keeps a tensor that requires grad in a buffer. The split model keeps only its "
                    "value, so no gradient flows from a later call back into this one. Detach it, or "
                    "return it and pass it to the next call."
                )
            effects.apply(results, compiled.sizes)
        if generating and compiled.traced.writes:
            self.constants.forget_changed()
        return results

    def _scale_of(self, scaler: torch.amp.GradScaler) -> Tensor:
        """Return a scaler's present scale without waiting for the device, as `get_scale` would."""
        return scaler.scale(torch.ones((), dtype=torch.float32, device=self.backend.device))

    def _runner_for(self, job: Job) -> Runner:
        return self.backend.runner(job, self.store, self.constants)

    def _execute(self, job: Job, runner: Runner | None) -> list[Any]:
        try:
            with changes.only_reading():
                return (runner or self._runner_for(job))(job)
        except BaseException:
            self._steps.clear()  # A runner that has stopped halfway still holds that call's tensors.
            raise
        finally:
            finish_uploads()

    def _returned_leaves(self, compiled: CompiledCall, results: list[Any]) -> list[Any]:
        """Return the tensors and numbers in what the model returns."""
        sizes, rows, device = compiled.sizes, compiled.division.rows, self.backend.device
        for shape, entries in compiled.program.new_cache_entries.items():
            size = concrete(shape, sizes)
            for result, dtype, stage, sharding in entries:
                shards = results[result]
                results[result] = CacheHandle(
                    size, dtype, device, stage, sharding, shards, self._replicas, rows
                )
        given = {SourceKind.RESULT: results, SourceKind.INPUT: compiled.inputs}
        return [
            given[kind][source] if kind in given else evaluate(source, sizes)
            for kind, source in compiled.traced.sources
        ]


def _cut_from_callers_graph(inputs: list[Any], mode: Mode) -> list[Any]:
    """In a training step, detach the inputs that require grad. The copies sum the microbatches' gradients."""
    if mode is not Mode.TRAIN_STEP:
        return inputs
    return [x.detach().requires_grad_() if isinstance(x, Tensor) and x.requires_grad else x for x in inputs]


def _backward_into_callers_graph(inputs: list[Any], feeds: list[Any]) -> None:
    """Run one backward pass through what made the inputs, as the unsplit model's `loss.backward()` does."""
    reached = [(x, feed.grad) for x, feed in zip(inputs, feeds) if feed is not x and feed.grad is not None]
    if reached:
        # It may reach an earlier call, which on a device's own thread would find this one still running.
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward([x for x, _ in reached], [grad for _, grad in reached])
