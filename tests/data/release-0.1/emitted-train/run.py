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
from fxshard.runtime.world import join_world, make_groups, place_of

HERE = Path(__file__).parent


def main(inputs_file: str, outputs_file: str) -> None:
    plan, world = Plan.load(HERE / "plan.json"), join_world(None)
    if world.size != plan.gpus:
        raise FxshardError(f"These graphs are for {plan.gpus} processes, not {world.size}.")
    rank = world.rank or 0
    device = (
        world.devices[0] if world.devices else torch.device("cuda" if torch.cuda.is_available() else "cpu")
    )
    stage, groups = place_of(plan, rank)[1], make_groups(plan, rank, device)
    checks, graph = (runpy.run_path(str(HERE / name)) for name in ("checks.py", f"rank_{rank}.py"))
    given, constants = load_file(inputs_file), load_file(HERE / "constants.safetensors")
    if given.keys() != set(checks["NAMES"]):
        raise FxshardError(f"{inputs_file} must hold exactly {', '.join(checks['NAMES'])}.")
    inputs = [given[name] for name in checks["NAMES"]]
    sizes = dict(checks["sizes_of"](constants, *inputs))
    sizes |= {"first_row": 0, "all_rows": sizes.get("batch", 1)}
    feed: dict[str, Any] = {"group": groups.tensor, "device": device, "seed": world.shared_seed()}
    feed |= {f"size:{name}": size for name, size in sizes.items()}
    feed |= {f"input:{i}": x.to(device) for i, x in enumerate(inputs)}
    shard = HERE / f"rank_{rank % (plan.tp * plan.pp)}.safetensors"
    if not shard.exists():
        raise FxshardError(f"There is no {shard.name}. Emit again with --weights.")
    tensors = {name: x.to(device) for name, x in (constants | load_file(shard)).items()}
    if stage > 0:
        kinds: list[Any] = [None] * graph["RECEIVED"]
        dist.recv_object_list(kinds, rank - plan.tp, world.control)
        for i, (size, dtype) in enumerate(kinds):
            feed[f"received:{i}"] = torch.empty(size, dtype=dtype, device=device)
            dist.recv(feed[f"received:{i}"], rank - plan.tp, groups.pipeline)
    with torch.no_grad():
        made = graph["forward"](tensors, *(feed[key] for key in graph["INPUTS"]))
    sent, results = made[: graph["SENT"]], made[graph["SENT"] :]
    if stage < plan.pp - 1:
        dist.send_object_list([(x.shape, x.dtype) for x in sent], rank + plan.tp, world.control)
        for x in sent:
            dist.send(x.contiguous(), rank + plan.tp, groups.pipeline)
    reports = rank < plan.tp * plan.pp and rank % plan.tp == 0
    own = {
        name: x.cpu().clone(memory_format=torch.contiguous_format)
        for name, x in zip(graph["RESULTS"], results)
        if name and reports
    }
    found = world.from_all(own)
    if rank == 0:
        save_file({name: x for each in found for name, x in each.items()}, outputs_file)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
    except FxshardError as error:
        sys.exit(f"error: {error}")
