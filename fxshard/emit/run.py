"""Runs the graphs in this folder forward, on one whole batch.

    torchrun --standalone --nproc-per-node GPUS run.py INPUTS.safetensors OUTPUTS.safetensors

example.safetensors shows what the inputs must be like. Every replica takes the whole batch.
"""

import runpy
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from fxshard import FxshardError, Plan
from fxshard.runtime.world import join_world, make_groups

HERE = Path(__file__).parent


def main(inputs_file: str, outputs_file: str) -> None:
    plan, world = Plan.load(HERE / "plan.json"), join_world(None)
    if world.size != plan.gpus:
        raise FxshardError(f"These graphs are for {plan.gpus} processes, not {world.size}.")
    rank, pipeline = world.rank or 0, plan.pipeline
    dp_rank, stage, tp_rank = pipeline.coordinates[rank]
    default_device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = world.devices[0] if world.devices else default_device
    groups = make_groups(plan, rank, device)
    graph = runpy.run_path(str(HERE / f"rank_{rank}.py"))
    constants = load_file(HERE / "constants.safetensors")

    feed = read_inputs(inputs_file, constants, device)
    feed |= {"group": groups.tensor, "device": device, "seed": world.shared_seed()}
    weights = read_weights(pipeline.rank_at(0, stage, tp_rank))  # replicas share the first one's files
    tensors = {name: x.to(device) for name, x in (constants | weights).items()}

    if stage > 0:
        sender = pipeline.rank_at(dp_rank, stage - 1, tp_rank)
        outlines: list[Any] = [None] * graph["RECEIVED"]
        dist.recv_object_list(outlines, sender, world.control)
        for index, (shape, dtype) in enumerate(outlines):
            feed[f"received:{index}"] = torch.empty(shape, dtype=dtype, device=device)
            dist.recv(feed[f"received:{index}"], sender, groups.pipeline)
    with torch.no_grad():
        outputs = graph["forward"](tensors, *(feed[key] for key in graph["INPUTS"]))
    sent, results = outputs[: graph["SENT"]], outputs[graph["SENT"] :]
    if stage < plan.pp - 1:
        receiver = pipeline.rank_at(dp_rank, stage + 1, tp_rank)
        dist.send_object_list([(x.shape, x.dtype) for x in sent], receiver, world.control)
        for x in sent:
            dist.send(x.contiguous(), receiver, groups.pipeline)

    reported = {}
    if dp_rank == 0 and tp_rank == 0:  # a stage's other ranks have the same results
        for name, x in zip(graph["RESULTS"], results):
            if name:
                reported[name] = x.cpu().clone(memory_format=torch.contiguous_format)
    reports = world.from_all(reported)
    if rank == 0:
        save_file({name: x for report in reports for name, x in report.items()}, outputs_file)
    if dist.is_initialized():
        dist.destroy_process_group()


def read_inputs(path: str, constants: dict[str, torch.Tensor], device: torch.device) -> dict[str, Any]:
    """Check the inputs, and return them and their sizes under the keys that a graph's INPUTS lists."""
    checks, by_name = runpy.run_path(str(HERE / "checks.py")), load_file(path)
    if by_name.keys() != set(checks["NAMES"]):
        raise FxshardError(f"{path} must hold exactly {', '.join(checks['NAMES'])}.")
    inputs = [by_name[name] for name in checks["NAMES"]]
    sizes = dict(checks["sizes_of"](constants, *inputs))
    sizes |= {"first_row": 0, "all_rows": sizes.get("batch", 1)}
    feed = {f"size:{name}": size for name, size in sizes.items()}
    return feed | {f"input:{index}": x.to(device) for index, x in enumerate(inputs)}


def read_weights(rank: int) -> dict[str, torch.Tensor]:
    shard = HERE / f"rank_{rank}.safetensors"
    if not shard.exists():
        raise FxshardError(f"There is no {shard.name}. Emit again with --weights.")
    return load_file(shard)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except FxshardError as error:
        sys.exit(f"error: {error}")
