"""The two entry points: `plan` finds how to split a model, and `compile` splits it."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from fxshard.core.errors import DoesNotFit, FxshardError
from fxshard.core.plan import Plan
from fxshard.core.request import Request
from fxshard.core.units import format_bytes
from fxshard.cost_model.hardware.profiles import find_gpu
from fxshard.frontend.example_inputs import length_limit
from fxshard.frontend.load.fingerprint import describe
from fxshard.frontend.load.open_model import open_model
from fxshard.frontend.load.source import Source
from fxshard.frontend.workload import TracedWorkload, resolve, trace_workload
from fxshard.options import check_options, parse_options
from fxshard.search.planner import make_plan

if TYPE_CHECKING:
    from fxshard.runtime.model import ShardedModel


def plan(model: Any, *, example_inputs: Any = None, **options: Any) -> Plan:
    """Find how to split a model: a hub name, a folder, a config or an nn.Module.

    Reads no weights and needs no GPU. Raises DoesNotFit, with the closest plan, if nothing fits.
    """
    request = parse_options(**options)
    return plan_for(model, open_source(model, request, weights=False), request, example_inputs)


def compile(
    model: Any,
    plan: Plan | str | os.PathLike[str] | None = None,
    *,
    devices: Sequence[Any] | None = None,
    example_inputs: Any = None,
    **options: Any,
) -> "ShardedModel":
    """Split a model by a plan, or by the best one for `options`. The module passed in is not changed.

    In a plain process the result drives every rank, on `devices`. Under torchrun it is this process's rank.
    """
    from fxshard.runtime.build import sharded_model
    from fxshard.runtime.world import join_world

    saved = Plan.load(plan) if isinstance(plan, str | os.PathLike) else plan
    world = join_world(devices)
    request = parse_options(**world.completed(options)) if saved is None else request_of(saved, options)
    rank_devices = world.devices_for(request.cluster.gpus)
    with torch.inference_mode(False):  # tensors made under it could never be trained or refreshed
        source = open_source(model, request, weights=True, seed=world.shared_seed())
        chosen = plan_for(model, source, request, example_inputs, saved)
        return sharded_model(source, chosen, world, rank_devices, example_inputs)


def open_source(model: Any, request: Request, weights: bool, seed: int = 0) -> Source:
    """Open a model with the task and dtype of a request."""
    return open_model(
        model,
        task=None if "task" in request.assumed else request.workload.task,
        dtype=request.workload.dtype,
        trust_remote_code=request.trust_remote_code,
        weights=weights,
        seed=seed,
    )


def plan_for(
    model: Any, source: Source, request: Request, example_inputs: Any, saved: Plan | None = None
) -> Plan:
    """Return the saved plan if it is for this model, or without one the best plan that fits."""
    if saved is not None:
        _check_made_for(saved, source)
        return saved

    def retrace(changed: Request) -> TracedWorkload:
        return trace_workload(open_source(model, changed, weights=False), changed, example_inputs)[0]

    with _collector_paused():
        workload, request = trace_workload(source, resolve(source, request, example_inputs), example_inputs)
        longest_context = length_limit(source) if source.task == "causal-lm" else None
        best = make_plan(describe(source), workload, request, retrace, longest_context)
    if best.fits:
        return best
    worst = max(best.ranks, key=lambda rank: rank.peak_bytes - rank.limit_bytes)
    remedies = "; or ".join(advice.flags for advice in best.advice)
    raise DoesNotFit(
        f"{source.name} does not fit: at best GPU {worst.rank} needs {format_bytes(worst.peak_bytes)} "
        f"and has {format_bytes(worst.limit_bytes)}. It fits with {remedies}.",
        best,
    )


def request_of(saved: Plan, options: dict[str, Any]) -> Request:
    """Return a plan's request. Options beside it must agree with it, and only they allow remote code."""
    if not isinstance(saved, Plan):
        raise FxshardError(f"plan must be a Plan or the name of a saved one, not a {type(saved).__name__}.")
    given = check_options(**options)
    trust = given.pop("trust_remote_code", False)
    planned = {name: getattr(saved, name) for name in ("gpus", "tp", "pp", "dp", "microbatches", "zero")}
    request = saved.request
    planned |= vars(request.workload)
    planned |= {"objective": request.objective, "slack": request.slack, "recompute": request.pins.recompute}
    planned |= {"gpu": request.cluster.gpu.name, "gpus_per_node": request.cluster.gpus_per_node}
    if "gpu" in given:
        given["gpu"] = find_gpu(given["gpu"]).name
    if "memory" in given:
        given["memory"] *= saved.gpus // len(given["memory"])
    planned["memory"] = request.cluster.limits_bytes
    for name, wanted in given.items():
        if planned.get(name) != wanted:
            raise FxshardError(
                f"The plan already settles {name}. Drop that option, or make a new plan with it."
            )
    return replace(request, trust_remote_code=trust)


def _check_made_for(saved: Plan, source: Source) -> None:
    shapes = {name: tuple(weight.shape) for name, weight in source.meta_model.named_parameters()}
    placed = {name: placement.shape for name, placement in saved.weights.items()}
    if describe(source).fingerprint != saved.model.fingerprint or shapes != placed:
        raise FxshardError(
            f"The plan was made for another model, {saved.model.name}: the names, shapes or ties of "
            f"{source.name}'s weights differ. Make a plan for this one."
        )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would scan planning's many live objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
