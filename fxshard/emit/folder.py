"""The files of an emitted model."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.fx import GraphModule

from fxshard import api
from fxshard.core.errors import FxshardError
from fxshard.core.graph import ResultRole
from fxshard.core.plan import Plan
from fxshard.core.request import Request, Workload
from fxshard.core.textfile import as_path
from fxshard.emit.checks import guard_graph
from fxshard.emit.kept_weights import decode_before_use, with_plain_weights
from fxshard.emit.printer import HEADER, function_source, inputs_source
from fxshard.emit.reshards import reshard_sources
from fxshard.frontend.load.source import Source
from fxshard.frontend.media.budget import has_default_media, text_alone
from fxshard.frontend.trace.cache import cached_trace
from fxshard.frontend.trace.call import Call
from fxshard.frontend.trace.pytree import leaf_names
from fxshard.frontend.trace.results import SourceKind
from fxshard.frontend.trace.tracer import TracedCall
from fxshard.frontend.workload import call_for, example_for, in_mode
from fxshard.options import parse_options
from fxshard.passes.to_local import RankGraph
from fxshard.runtime.checkpoint.atomic import publish, staging
from fxshard.runtime.program import Program
from fxshard.runtime.program_cache import ProgramCache

log = logging.getLogger("fxshard")


def emit(
    model: api.ModelLike,
    plan: Plan | str | os.PathLike[str] | None,
    folder: str | os.PathLike[str],
    *,
    weights: bool = False,
    example_inputs: object = None,
    **options: object,
) -> list[Path]:
    """Write each rank's graph for the plan's mode, and with `weights` its shard. Return the files."""
    plan = api.as_plan(plan)
    request = parse_options(**options) if plan is None else api.request_of(plan, options)
    source = api.open_source(model, request, weights, options)
    may_choose = plan is None and request.pins.expert_parallel is None
    may_choose_schedule = plan is None and request.pins.schedule is None
    plan = api.plan_for(model, source, request, example_inputs, plan, options)
    if may_choose and plan.expert_parallel:  # An emitted rank talks to no other replica.
        request = replace(request, pins=replace(request.pins, expert_parallel=False))
        plan = api.plan_for(model, source, request, example_inputs, None, options)
    if may_choose_schedule and plan.laps > 1:
        request = replace(request, pins=replace(request.pins, schedule="1f1b"))
        plan = api.plan_for(model, source, request, example_inputs, None, options)
    if plan.laps > 1:
        raise FxshardError(
            "An emitted rank has one graph, and under the interleaved schedule it runs one in each lap. "
            "Plan with schedule='1f1b' or 'zero-bubble'."
        )
    workload, folder = plan.request.workload, as_path(folder, "folder")
    with in_mode(source.meta_model, workload.mode == "train"):
        call = _call_to_emit(source, plan.request, example_inputs)
        programs = ProgramCache(source.meta_model, with_plain_weights(plan), range(plan.tp))
        compiled = programs.compile(call, least_rows=1, divides_cache=False)
    if rescalings := compiled.traced.rescalings:
        raise FxshardError(
            f"The model rescales {rescalings[0].weight} as it runs, which emitted code does not. "
            "Call the module once in this mode, and pass it."
        )
    with staging(folder) as draft:
        plan.save(draft / "plan.json")
        (draft / "run.py").write_bytes(Path(__file__).with_name("run.py").read_bytes())
        _write_inputs_and_constants(draft, compiled.program, compiled.traced, call)
        _write_ranks(draft, plan, compiled.program, compiled.traced, source, weights)
        return _move_into(folder, draft)


def _call_to_emit(source: Source, request: Request, example_inputs: object) -> Call:
    """Return the budgeted call. Its graphs take no other images, so it has only those that were asked for."""

    def call_of(workload: Workload) -> Call:
        return call_for(example_for(source, workload, example_inputs), workload, request.cluster.gpu.kind)

    if has_default_media(request):
        with suppress(FxshardError):  # some models can't do without
            call = call_of(text_alone(source, request, None).workload)
            cached_trace(source.meta_model, call)
            return call
    return call_of(request.workload)


def _write_inputs_and_constants(draft: Path, program: Program, traced: TracedCall, call: Call) -> None:
    """Write what all ranks share: the checks of the inputs, an example of them, and the constants."""
    names = _unique([leaf.name or "input" for leaf in call.leaves])
    spans = program.lowered.spans  # run.py takes the whole batch as one microbatch
    derived = dict(spans.sizes_of_whole) if spans else {}
    if context := program.lowered.context:
        derived |= {f"divided_{number}": length for number, length in enumerate(context.lengths)}
    guards, constants = guard_graph(traced, call, derived)
    for node in program.trace.graph.find_nodes(op="get_attr"):
        if node.target in program.trace.constants:
            constants[node.target] = program.trace.constants[node.target]
    preamble = f'"""The inputs that the graphs stand for."""\n\n{HEADER}\nNAMES = {names!r}\n\n\n'
    (draft / "checks.py").write_text(preamble + function_source("sizes_of", guards), encoding="utf-8")
    _save(constants, draft / "constants.safetensors")
    _save({name: leaf.value for name, leaf in zip(names, call.leaves)}, draft / "example.safetensors")


def _write_ranks(
    draft: Path, plan: Plan, program: Program, traced: TracedCall, source: Source, weights: bool
) -> None:
    """Write each rank's graph. With `weights`, write the first replica's, which all replicas read."""
    dtypes = {name: weight.dtype for name, weight in source.meta_model.named_parameters()}
    for rank in plan.idle_ranks:
        (draft / f"rank_{rank}.py").write_text(
            '"""This rank is idle. Written by fxshard."""\n', encoding="utf-8"
        )
    for stage, mesh in enumerate(plan.pipeline.meshes):
        for tp_rank in range(mesh.tp):
            replicas = mesh.replica_group(tp_rank)
            log.info("Writing rank %d", replicas[0])
            local = program.lowered.rank_graph(stage, tp_rank)
            decode_before_use(local.graph, plan, stage, tp_rank, dtypes)
            text = _rank_source(local, program, traced, stage, tp_rank)
            for rank in replicas:
                (draft / f"rank_{rank}.py").write_text(text, encoding="utf-8")
            if weights:
                save_file(_shard(source, plan, stage, tp_rank), draft / f"rank_{replicas[0]}.safetensors")


def _move_into(folder: Path, draft: Path) -> list[Path]:
    """Move the drafted files into the folder, replacing only what `emit` wrote, and return them."""
    moves = {file: folder / file.name for file in sorted(draft.iterdir())}
    targets = list(moves.values())
    has_checks = (folder / "checks.py").exists()
    was_emitted = has_checks and (folder / "rank_0.py").exists()
    taken = [target for target in targets if target.exists()]
    if taken and not was_emitted:
        raise FxshardError(f"{taken[0]} exists, and is not from `fxshard emit`. Choose another folder.")
    stale: set[Path] = set()
    if has_checks:  # an earlier plan's shard must not meet this plan's graph
        stale = {*folder.glob("rank_[0-9]*.py"), *folder.glob("rank_[0-9]*.safetensors")} - set(targets)
    publish(moves)
    for file in stale:
        file.unlink()
    return targets


def _unique(names: list[str]) -> list[str]:
    """Return the names, with its position added to each one that is repeated."""
    return [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(
        {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()},
        path,
    )


def _shard(source: Source, plan: Plan, stage: int, tp_rank: int) -> dict[str, Tensor]:
    """Return the weights of one rank, with the encoded ones as their bytes."""
    shards = {}
    for name in plan.weights:
        if stage in (placement := plan.placement(name, stage)).stages:
            read = source.read_encoded if placement.keeping.encoding else source.read
            assert read is not None
            shards[name] = read(name, placement.dim, placement.ranges[tp_rank] if placement.ranges else ())
    return shards


def _rank_source(local: RankGraph, program: Program, traced: TracedCall, stage: int, tp_rank: int) -> str:
    """Return the text of one rank's file: how it is called, its recomputed regions, and `forward`."""
    stage_graph, regions = program.stages[stage], []
    for name, region in local.callables.items():
        if not isinstance(region, GraphModule):
            raise FxshardError(
                f"{region.path} can't be traced, so it can't be written as Python. compile() runs it."
            )
        regions.append(function_source(name, region.graph, reads_tensors=False))
    output_names = _unique([name or "output" for name in leaf_names(traced.template)])
    result_names = {
        index: name for name, (kind, index) in zip(output_names, traced.sources) if kind is SourceKind.RESULT
    }
    results = [
        None if program.trace.roles[index] is ResultRole.CACHE else result_names.get(index)
        for index in stage_graph.results
    ]
    preamble = (
        f'"""Stage {stage}, rank {tp_rank} of its tensor group. Written by fxshard."""\n\n{HEADER}\n'
        f"{inputs_source(local.graph)}RECEIVED = {len(stage_graph.received)}\n"
        "# It returns this many tensors for the next stage, and then its results.\n"
        f"SENT = {len(stage_graph.sent)}\nRESULTS = {results!r}\n"
    )
    reshards = reshard_sources(program.stages, stage)
    return "\n\n".join([preamble, *reshards, *regions, function_source("forward", local.graph)])
