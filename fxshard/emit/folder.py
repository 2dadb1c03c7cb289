"""The files of an emitted model."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.fx import GraphModule

from fxshard import api
from fxshard.core.errors import FxshardError
from fxshard.core.graph import ResultRole
from fxshard.core.plan import Plan
from fxshard.core.textfile import as_path
from fxshard.emit.checks import guard_graph
from fxshard.emit.printer import HEADER, function_source, inputs_source
from fxshard.frontend.load.source import Source
from fxshard.frontend.trace.pytree import leaf_names
from fxshard.frontend.trace.tracer import TracedCall
from fxshard.frontend.workload import call_for, example_for, in_mode
from fxshard.options import parse_options
from fxshard.passes.lower import batch_coupling
from fxshard.runtime.checkpoint.atomic import publish, staging
from fxshard.runtime.program_cache import Program, Programs
from fxshard.runtime.world import place_of

log = logging.getLogger("fxshard")


def emit(
    model: Any,
    plan: Plan | None,
    folder: str | os.PathLike[str],
    *,
    weights: bool = False,
    example_inputs: Any = None,
    **options: Any,
) -> list[Path]:
    """Write each rank's graph for the plan's mode, and with `weights` its shard. Returns the files."""
    request = api.request_of(plan, options) if plan is not None else parse_options(**options)
    source = api.open_source(model, request, weights=weights)
    plan = (
        api.checked(plan, source)
        if plan is not None
        else api.plan_for(model, source, request, example_inputs)
    )
    work, folder = plan.request.workload, as_path(folder, "folder")
    programs = Programs(source.meta_model, plan, range(plan.tp), together=False)
    with in_mode(source.meta_model, work.mode == "train"):
        call = call_for(example_for(source, work, example_inputs), work, plan.request.cluster.gpu.kind)
        entry, _ = programs.entry(call)
    divided = plan.dp * plan.microbatches > 1 and not batch_coupling(entry.traces.trace)
    program, names = (
        programs.program(entry, divided, ()),
        _unique([leaf.name or "input" for leaf in call.leaves]),
    )
    guards, constants = guard_graph(entry.traces, call)
    constants |= {
        str(node.target): program.trace.constants[node.target]
        for node in program.trace.graph.find_nodes(op="get_attr")
        if node.target in program.trace.constants
    }
    with staging(folder) as stage:
        checks = f'"""The inputs that the graphs stand for."""\n\n{HEADER}\nNAMES = {names!r}\n\n\n'
        (stage / "checks.py").write_text(checks + function_source("sizes_of", guards), encoding="utf-8")
        (stage / "run.py").write_bytes(Path(__file__).with_name("run.py").read_bytes())
        plan.save(stage / "plan.json")
        _save(constants, stage / "constants.safetensors")
        _save({name: leaf.value for name, leaf in zip(names, call.leaves)}, stage / "example.safetensors")
        for rank in range(plan.tp * plan.pp):
            log.info("Writing rank %d", rank)
            text = _rank_source(program, entry.traces, *place_of(plan, rank)[1:])
            for alike in range(rank, plan.gpus, plan.tp * plan.pp):
                (stage / f"rank_{alike}.py").write_text(text, encoding="utf-8")
            if weights:
                save_file(_shard(source, plan, rank), stage / f"rank_{rank}.safetensors")
        files = {file: folder / file.name for file in sorted(stage.iterdir())}
        _check_folder(folder, list(files.values()))
        stale = [old for kind in ("py", "safetensors") for old in folder.glob(f"rank_[0-9]*.{kind}")]
        stale = stale if (folder / "checks.py").exists() else []
        publish(files)
        for old in set(stale) - set(
            files.values()
        ):  # an earlier plan's shard must not meet this plan's graph
            old.unlink()
    return list(files.values())


def _check_folder(folder: Path, targets: list[Path]) -> None:
    emitted = (folder / "rank_0.py").exists() and (folder / "checks.py").exists()
    if taken := [] if emitted else [target for target in targets if target.exists()]:
        raise FxshardError(f"{taken[0]} exists, and is not from `fxshard emit`. Choose another folder.")


def _unique(names: list[str]) -> list[str]:
    return [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(
        {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()},
        path,
    )


def _shard(source: Source, plan: Plan, rank: int) -> dict[str, Tensor]:
    assert source.read is not None
    _, stage, member = place_of(plan, rank)
    return {
        name: source.read(name, placement.dim, placement.ranges[member] if placement.ranges else ())
        for name, placement in plan.weights.items()
        if stage in placement.stages
    }


def _rank_source(program: Program, traces: TracedCall, stage: int, member: int) -> str:
    made, part = program.graph(stage, member), program.parts[stage]
    blocks = []
    for name, block in made.callables.items():
        if not isinstance(block, GraphModule):
            raise FxshardError(
                f"{block.path} can't be traced, so it can't be written as Python. compile() runs it."
            )
        blocks.append(function_source(name, block.graph, reads_tensors=False))
    leaves = _unique([name or "output" for name in leaf_names(traces.template)])
    named = {at: name for name, (kind, at) in zip(leaves, traces.sources) if kind == "result"}
    results = [named.get(i) if program.trace.roles[i] is not ResultRole.CACHE else None for i in part.results]
    facts = (
        f"{inputs_source(made.graph)}RECEIVED = {len(part.received)}\n"
        f"# It returns this many tensors for the next stage, and then its results.\n"
        f"SENT = {len(part.sent)}\nRESULTS = {results!r}\n"
    )
    title = (
        f'"""Stage {stage}, member {member} of its tensor group. Written by fxshard."""\n\n{HEADER}\n{facts}'
    )
    return "\n\n".join([title, *blocks, function_source("forward", made.graph)])
