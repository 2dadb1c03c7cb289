"""Refuses the calls whose results would be wrong, and warns of those that may disappoint."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.units import format_bytes
from fxshard.runtime.backends.base import Backend
from fxshard.runtime.budget import overrun
from fxshard.runtime.job import Job, Mode
from fxshard.runtime.params.store import ParameterStore
from fxshard.runtime.program_cache import CompiledCall, ProgramCache

_TRAINING_COPIES = 3  # a gradient, and AdamW's two moments


class CallChecks:
    """Checks the calls of one split model before they run."""

    def __init__(self, backend: Backend, store: ParameterStore, programs: ProgramCache) -> None:
        self._backend, self._plan, self._store = backend, backend.plan, store
        self._meta_model, self._warn = programs.meta_model, programs.warn_once
        # Of the largest batch that was checked, by what the plan was not made for.
        self._elements_within_budget: dict[tuple[str, Mode], float] = {}

    def check_call(self, compiled: CompiledCall, mode: Mode, has_scaler: bool) -> None:
        if compiled.program.is_random and self._backend.mixes_devices_in_a_group:
            raise FxshardError(
                "Different kinds of device draw different dropout masks, so they can't share a tensor "
                "group in training. Use tp=1, or turn dropout off."
            )
        if mode is Mode.TRAIN_STEP:
            self._check_train_step(compiled, has_scaler)
        if mode is not Mode.NO_GRAD:
            self._check_constants(compiled, mode)

    def check_budget(self, job: Job) -> None:
        """Warn if an ordinary loop or a mask would need more memory than a plan that was not made for one."""
        workload = self._plan.request.workload
        is_ordinary_loop = job.mode is Mode.AUTOGRAD and self._meta_model.training
        if is_ordinary_loop and (workload.mode, workload.loop) != ("train", "backward"):
            self._check_overrun(
                job,
                "An ordinary forward and backward pass holds every microbatch at once",
                "Call train_step(), or plan with mode='train' and loop='backward'",
            )
        if not workload.padded and job.program.has_square_mask:
            self._check_overrun(
                job,
                "The plan is for batches without padding, and this call needs a mask of length by length",
                "Pass rows that are neither padded nor packed, or plan with padded=True",
            )

    def _check_overrun(self, job: Job, cause: str, remedy: str) -> None:
        elements = sum(x.numel() for x in job.inputs if isinstance(x, Tensor))
        if elements > self._elements_within_budget.get((cause, job.mode), 0):
            need = overrun(job)
            self._elements_within_budget[cause, job.mode] = math.inf if need else elements
            if need:
                self._warn(f"{cause}: {need}. {remedy}.")

    def check_room_for(self, weights: Mapping[str, Tensor]) -> None:
        """Warn if weights that were added or thawed may not fit, with their gradients and optimizer state."""
        plan = self._plan
        needs: Counter[int | None] = Counter()  # the bytes of one rank of each stage
        host_needs: Counter[int | None] = Counter()
        for name, weight in weights.items():
            placement = plan.weights[name]
            copies = 1 + (_TRAINING_COPIES if weight.requires_grad else 0)
            pieces = plan.replicas if placement.keeping.divided else 1
            where = host_needs if placement.keeping.on_host else needs
            for stage in set(placement.stages):
                shares = pieces * (1 if placement.dim is None else plan.widths[stage])
                where[stage] += copies * math.prod(placement.shape) * weight.itemsize // shares
        grown = [replace(rank, host_bytes=rank.host_bytes + host_needs[rank.stage]) for rank in plan.ranks]
        if host_needs.total() and not (grown_plan := replace(plan, ranks=tuple(grown))).fits_host:
            self._warn(
                f"With the weights that were added or thawed after compile(), a node may need "
                f"{format_bytes(grown_plan.host_bytes)} of host memory, which is more than host_memory. "
                "Compile the model as it is now."
            )
        for rank in plan.ranks:
            if needs[rank.stage] > rank.limit_bytes - rank.peak_bytes:
                self._warn(
                    f"Weights that were added or thawed after compile() may need "
                    f"{format_bytes(needs[rank.stage])} on GPU {rank.rank}, which the plan has no room for. "
                    "Compile the model as it is now."
                )
                return

    def _check_train_step(self, compiled: CompiledCall, has_scaler: bool) -> None:
        if torch.is_inference_mode_enabled():
            raise FxshardError("train_step() makes gradients, so it can't run under torch.inference_mode().")
        if any(
            torch_private.has_gradient_hooks(weight_slice.parameter)
            for weight_slice in self._store.slices.values()
        ):
            self._warn(
                "In train_step() a hook on a parameter runs for each microbatch, replica and stage, and "
                "sees only that part of the gradient. Change .grad after the step instead."
            )
        has_input_to_train = any(getattr(leaf.value, "requires_grad", False) for leaf in compiled.call.leaves)
        if not compiled.call.trainable and not has_input_to_train:
            self._warn(
                "Nothing in this train_step() requires grad. If what trains is in a wrapper around the split "
                "model, call the wrapper and then loss.backward(), or compile the wrapped model."
            )
        if not has_scaler and compiled.program.has_float16_gradients:
            self._warn(
                "Small gradients are rounded to zero in float16, unless the loss is scaled. Call "
                "train_step(..., scaler=scaler) with a torch.amp.GradScaler, and then scaler.step(optimizer)."
            )

    def _check_constants(self, compiled: CompiledCall, mode: Mode) -> None:
        """Refuse a buffer or tensor attribute that requires grad, where its gradient would be wrong.

        The passes take it to need none, so they add no collective or transfer for it.
        """
        program, constants = compiled.program, compiled.constants
        name = next((name for name in program.constants_read if constants[name].requires_grad), None)
        if name is None or self._plan.gpus == 1:
            return
        is_left_to_autograd = self._plan.tp == 1 and not self._backend.is_distributed
        if not is_left_to_autograd or (mode is Mode.TRAIN_STEP and not program.sends_all_gradients_back):
            what = f"The buffer {name}" if name in compiled.buffers else "A tensor attribute"
            raise FxshardError(
                f"{what} requires grad, and would get a wrong gradient. Make it an nn.Parameter before "
                "compile(), pass it as an argument, or detach it."
            )
