"""The entry points: `plan` finds how to split a model, `sweep` compares GPU counts, `compile` splits."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, TypeAlias

import torch

from fxshard.core.encoding import Encoding, encoded_bytes
from fxshard.core.errors import DoesNotFit, FxshardError
from fxshard.core.plan import Plan
from fxshard.core.request import ALL_LINEAR, FILE_OPTIONS, Request, Workload
from fxshard.core.sweep import Sweep, SweepRow
from fxshard.core.units import format_bytes
from fxshard.cost_model.hardware.devices import CPU, describe_device, describe_gpus
from fxshard.cost_model.hardware.gpu_list import profiles_of
from fxshard.frontend.example_inputs import continues_text, length_limit
from fxshard.frontend.load.fingerprint import describe
from fxshard.frontend.load.hub import Access
from fxshard.frontend.load.open_model import open_model
from fxshard.frontend.load.source import Source
from fxshard.frontend.workload import TracedWorkload, resolve, trace_workload
from fxshard.loading_options import check_adapters
from fxshard.options import TURNED_OFF, check_options, parse_options, request_for
from fxshard.search.planner import make_plan
from fxshard.search.space import SearchSpace
from fxshard.search.sweep import plan_each
from fxshard.sweep_options import possible, sweep_requests
from fxshard.visualize.summary import shortfall

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from fxshard.runtime.model import ShardedModel
    from fxshard.runtime.world import World

ModelLike: TypeAlias = "str | os.PathLike[str] | PreTrainedConfig | torch.nn.Module"
PlanLike: TypeAlias = Plan | str | os.PathLike[str]
DeviceLike: TypeAlias = str | int | torch.device

# By this share a checkpoint may be larger than its config let the plan expect. The headroom covers it.
_ENCODING_TOLERANCE = 0.02


def plan(
    model: ModelLike,
    *,
    devices: Sequence[DeviceLike] | None = None,
    example_inputs: object = None,
    **options: object,
) -> Plan:
    """Find how to split a model: a hub name, a folder, a config or an nn.Module.

    Reads no weights and needs no GPU. `devices` plans for some of this machine's, one for each rank. Raises
    DoesNotFit, with the closest plan, if nothing fits.
    """
    request = parse_options(**options) if devices is None else _request_on(devices, options)
    source = open_source(model, request, weights=False, options=options)
    return plan_for(model, source, request, example_inputs, options=options)


def sweep(
    model: ModelLike, gpus: str | Iterable[int], *, example_inputs: object = None, **options: object
) -> Sweep:
    """Plan a model for several counts of GPUs, such as `"2-16"` or `range(2, 17)`, from one trace.

    Every count budgets the same calls. One that does not fit, or that the pins rule out, is a row that says
    why.
    """
    asked = sweep_requests(gpus, **options)
    requests = list(possible(asked).values())
    source = open_source(model, requests[-1], weights=False, options=options)
    with _collector_paused():
        requests = [resolve(source, request, example_inputs) for request in requests]
        # A default batch grows with the replicas that the pins leave, so the largest count's suits them all.
        traced, largest = trace_workload(source, requests[-1], example_inputs)
        alike = [_with_workload(request, largest.workload) for request in requests]
        retrace = _retracer(model, example_inputs, options)
        planned = plan_each(describe(source), traced, alike, retrace, _longest_context(source, largest))
    possible(planned)
    refused = {count: error for count, error in asked.items() if isinstance(error, FxshardError)}
    return Sweep(tuple(_sweep_row(source, *each) for each in sorted((refused | planned).items())))


def _with_workload(request: Request, workload: Workload) -> Request:
    """Return a request for another count's workload. A batch that is not its own default counts as given."""
    is_own_batch = request.workload.batch == workload.batch
    assumed = tuple(name for name in request.assumed if name != "batch" or is_own_batch)
    return replace(request, workload=workload, assumed=assumed)


def _sweep_row(source: Source, gpus: int, outcome: Plan | FxshardError) -> SweepRow:
    if isinstance(outcome, FxshardError):
        return SweepRow(gpus, None, str(outcome))
    planned = replace(outcome, findings=source.findings + outcome.findings)
    return SweepRow(gpus, planned, "" if planned.fits else shortfall(planned))


def compile(
    model: ModelLike,
    plan: PlanLike | None = None,
    *,
    devices: Sequence[DeviceLike] | None = None,
    example_inputs: object = None,
    **options: object,
) -> "ShardedModel":
    """Split a model by a plan, or by the best one for `options`. The module passed in is not changed.

    In a plain process the result drives every rank, on `devices`. Under torchrun it is this process's rank.
    """
    from fxshard.runtime.build import sharded_model
    from fxshard.runtime.world import join_world

    saved = as_plan(plan)
    world = join_world(devices)
    if saved is None:
        request = _request_in(world, options, devices_were_named=devices is not None)
    else:
        request = request_of(saved, options)
    rank_devices = world.devices_for(request.cluster.gpus)
    with torch.inference_mode(False):  # tensors made under it could never be trained or refreshed
        source = open_source(model, request, weights=True, options=options, seed=world.shared_seed())
        chosen = plan_for(model, source, request, example_inputs, saved, options)
        return sharded_model(source, chosen, world, rank_devices, example_inputs)


def _request_on(devices: Sequence[DeviceLike], options: Mapping[str, object]) -> Request:
    """Return the request for devices that this process only plans for."""
    from fxshard.runtime.world import parse_devices

    given = check_options(**options)
    described = [describe_device(device, in_use=False) for device in parse_devices(devices)]
    if given.get("gpus", len(described)) != len(described):
        raise FxshardError(f"gpus is {given['gpus']}, but devices names {len(described)}. Leave gpus out.")
    return request_for(given, described)


def _request_in(world: "World", options: dict[str, object], devices_were_named: bool) -> Request:
    """Return the request for the executor and the devices that a model is being compiled on."""
    given = check_options(**world.completed(options))
    given.setdefault("executor", "one-process" if world.rank is None else "torchrun")
    if world.devices is None:  # each rank has its own GPU, so a profile that is given says all there is
        present = None if "gpu" in given else describe_gpus(given.get("gpus"), in_use=True)
        return request_for(given, present)
    # Under torchrun each rank asks only its own device, and all plan from the same answers.
    described = [describe_device(device, in_use=True) for device in world.devices]
    devices = list(chain.from_iterable(world.from_all(described)))
    if not devices_were_named and all(device.name == CPU for device in devices):
        devices = []  # without GPUs, the CPU stands in for the default one
    return request_for(given, devices)


def as_plan(plan: PlanLike | None) -> Plan | None:
    """Return the plan that an argument stands for, which may be the path of a saved one."""
    if isinstance(plan, str | os.PathLike):
        return Plan.load(plan)
    if plan is not None and not isinstance(plan, Plan):
        raise FxshardError(f"plan must be a Plan or the name of a saved one, not a {type(plan).__name__}.")
    return plan


def open_source(
    model: ModelLike,
    request: Request,
    weights: bool,
    options: Mapping[str, object] | None = None,
    seed: int = 0,
) -> Source:
    """Open a model as a request says. `options` are those of this call, and not of a plan beside them."""
    given = check_options(**options or {})
    return open_model(
        model,
        task=None if "task" in request.assumed else request.workload.task,
        dtype=request.workload.dtype,
        trust_remote_code=request.trust_remote_code,
        weights=weights,
        seed=seed,
        loading=request.loading,
        remembered=request.loading.chosen.keys() - given.keys(),
        access=access_of(given),
        training=request.workload.mode == "train",
        planned_task=request.workload.task,
    )


def access_of(options: Mapping[str, object]) -> Access:
    """Return the token and the cache among some options."""
    given = check_options(token=options.get("token"), cache_dir=options.get("cache_dir"))
    return Access(**given)


def plan_for(
    model: ModelLike,
    source: Source,
    request: Request,
    example_inputs: object,
    saved: Plan | None = None,
    options: Mapping[str, object] | None = None,
) -> Plan:
    """Return the saved plan if it is for this model, or without one the best plan that fits."""
    if saved is not None:
        _check_made_for(saved, source)
        if request.torch_compile != saved.request.torch_compile:
            saved = replace(saved, request=replace(saved.request, torch_compile=request.torch_compile))
        return _with_encodings_of(source, saved)
    retrace = _retracer(model, example_inputs, options)
    with _collector_paused():
        traced, request = trace_workload(source, resolve(source, request, example_inputs), example_inputs)
        space, limit = SearchSpace(traced, request), _longest_context(source, request)
        best = make_plan(describe(source), space, request, retrace, limit)
    best = replace(best, findings=source.findings + best.findings)
    if best.fits:
        return best
    raise DoesNotFit(f"{source.name} does not fit: {shortfall(best)}", best)


def _retracer(
    model: ModelLike, example_inputs: object, options: Mapping[str, object] | None
) -> Callable[[Request], TracedWorkload]:
    """Return a function that opens and traces the model as a changed request says, for advice."""

    def retrace(changed: Request) -> TracedWorkload:
        reopened = open_source(model, changed, weights=False, options=options)
        return trace_workload(reopened, changed, example_inputs)[0]

    return retrace


def _longest_context(source: Source, request: Request) -> int | None:
    """Return the length that the model was made for, unless the prompt is longer already."""
    limit = length_limit(source) if continues_text(source) else None
    return limit if limit and limit >= request.workload.seq else None


def request_of(saved: Plan, options: Mapping[str, object]) -> Request:
    """Return a plan's request. Options beside it must agree with it, and only they allow remote code.

    They may name other files, and adapters or labels that the plan's model had of its own. Whether that gives
    the model that was planned is checked when it is open.
    """
    given = check_options(**options)
    for name, off in TURNED_OFF.items():  # these are the defaults, but a plan may have another value
        if options.get(name) is not None:
            given.setdefault(name, off)
    trust = given.pop("trust_remote_code", False)
    compiles = given.pop("torch_compile", saved.request.torch_compile)
    for name in ("executor", "token", "cache_dir"):  # a plan runs with any
        given.pop(name, None)
    remembered = saved.request.loading
    left_open = {"num_labels"} - remembered.chosen.keys()
    if remembered.lora is None:
        check_adapters(given)
        left_open |= {"lora", "lora_targets"}
    changes = {name: given.pop(name) for name in (*FILE_OPTIONS, *left_open) if name in given}
    if not saved.model.has_half_weights:
        given.pop("master_weights", None)
    if "gpu" in given:
        given["gpu"] = [gpu.name for gpu in profiles_of(given["gpu"], saved.gpus)]
    if "memory" in given:
        given["memory"] *= saved.gpus // len(given["memory"])
    descriptions = _asked_for(saved.request), _settled_by(saved)
    for name, wanted in given.items():
        if wanted not in [description[name] for description in descriptions if name in description]:
            raise FxshardError(
                f"The plan already settles {name}. Drop that option, or make a new plan with it."
            )
    loading = replace(remembered, **changes)
    return replace(saved.request, trust_remote_code=trust, torch_compile=compiles, loading=loading)


def _asked_for(request: Request) -> dict[str, object]:
    """Return a request by the names of its options."""
    cluster = request.cluster
    hardware = {
        "gpus": cluster.gpus,
        "gpu": [cluster.gpu_of(rank).name for rank in range(cluster.gpus)],
        "memory": cluster.limits_bytes,
        "host_memory": cluster.host_memory_bytes,
        "gpus_per_node": cluster.gpus_per_node,
        "tp": request.pins.widths or request.pins.tp,
    }
    return vars(request) | vars(request.workload) | vars(request.pins) | vars(request.loading) | hardware


def _settled_by(saved: Plan) -> dict[str, object]:
    """Return what planning made of the options that a request may leave open."""
    settled = {name: getattr(saved, name) for name in ("pp", "dp", "cp", "idle", "microbatches", "zero")}
    settled["tp"] = saved.tp if saved.has_equal_widths else saved.widths
    settled["schedule"] = saved.schedule
    settled["expert_parallel"] = saved.expert_parallel
    settled["sequence_parallel"] = saved.sequence_parallel
    settled["master_weights"] = saved.has_master_weights
    if isinstance(saved.request.loading.lora, int) and not saved.request.loading.lora_targets:
        settled["lora_targets"] = (ALL_LINEAR,)
    if not saved.recomputed:
        settled["recompute"] = "none"
    elif all(stage.recomputed_blocks == stage.blocks for stage in saved.stages):
        settled["recompute"] = "full"
    if len(saved.model.dtypes) == 1:
        settled["dtype"] = saved.model.dtypes[0]
    return settled


def _check_made_for(saved: Plan, source: Source) -> None:
    shapes = {name: tuple(weight.shape) for name, weight in source.meta_model.named_parameters()}
    placed = {name: placement.shape for name, placement in saved.weights.items()}
    if describe(source).fingerprint != saved.model.fingerprint or shapes != placed:
        raise FxshardError(
            f"The plan was made for another model, {saved.model.name}: the names, shapes or ties of "
            f"{source.name}'s weights differ. Make a plan for this one."
        )


def _with_encodings_of(source: Source, saved: Plan) -> Plan:
    """Return a plan with the encodings that the weights turn out to have, if its budget holds for them.

    A plan may come from a config alone, which does not tell every detail of a quantised checkpoint.
    """
    planned = {name: x.keeping.encoding for name, x in saved.weights.items() if x.keeping.encoding}
    if planned == source.encodings:
        return saved

    def nbytes(encodings: Mapping[str, Encoding]) -> int:
        return sum(
            encoded_bytes(encodings[name], tuple(x.shape), None, ()) if name in encodings else x.nbytes
            for name, x in source.meta_model.named_parameters()
        )

    planned_bytes, found_bytes = nbytes(planned), nbytes(source.encodings)
    if not planned or not source.encodings or found_bytes > planned_bytes * (1 + _ENCODING_TOLERANCE):
        raise FxshardError(
            f"The plan was made for weights that are quantised otherwise: they took "
            f"{format_bytes(planned_bytes)}, and those of {source.name} take {format_bytes(found_bytes)}. "
            "Make a plan for this checkpoint."
        )
    weights = {
        name: replace(x, keeping=replace(x.keeping, encoding=source.encodings.get(name)))
        for name, x in saved.weights.items()
    }
    return replace(saved, weights=weights)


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
