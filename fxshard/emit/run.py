"""Runs the graphs in this folder forward, on one whole batch.

    torchrun --standalone --nproc-per-node GPUS run.py INPUTS.safetensors OUTPUTS.safetensors

example.safetensors shows what the inputs must be like. Every replica takes the whole batch, and those of a
context group divide its positions.
"""

import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor

from fxshard import FxshardError, Plan
from fxshard.core.cross_mesh import CrossMeshReshard
from fxshard.core.positions import context_sizes
from fxshard.core.schedule import Forward, GatherResults, Receive, Send, forward_only
from fxshard.runtime.world import World, join_world, make_groups

HERE = Path(__file__).parent


def main(inputs_file: str, outputs_file: str) -> None:
    plan, world = Plan.load(HERE / "plan.json"), join_world(None)
    if world.size != plan.gpus:
        raise FxshardError(f"These graphs are for {plan.gpus} processes, not {world.size}.")
    with world.watched():
        run(plan, world, inputs_file, outputs_file)
    if dist.is_initialized():
        dist.destroy_process_group()


def run(plan: Plan, world: World, inputs_file: str, outputs_file: str) -> None:
    """Follow this rank's instruction stream, with the whole batch as its one microbatch."""
    ((rank, device),) = world.devices_for(plan.gpus).items()
    groups, seed = make_groups(plan, rank, device), world.shared_seed()
    constants = load_file(HERE / "constants.safetensors")
    inputs, sizes = read_inputs(inputs_file, constants)
    if rank in plan.idle_ranks:
        write_outputs(outputs_file, world, {})
        return
    dp_rank, stage, tp_rank = plan.pipeline.coordinates[rank]
    graph = runpy.run_path(str(HERE / f"rank_{rank}.py"))
    feed: dict[str, object] = {"group": groups.tensor, "device": device, "seed": seed, "totals": None}
    if plan.cp > 1:
        lengths = [size for name, size in sizes.items() if name.startswith("divided_")]
        if min(lengths, default=plan.cp) < plan.cp:
            raise FxshardError(f"These graphs need at least {plan.cp} positions, not {min(lengths)}.")
        sizes |= context_sizes(lengths, plan.cp, dp_rank % plan.cp)
        feed["context_group"] = groups.context
    feed |= {f"input:{index}": x.to(device) for index, x in enumerate(inputs)}
    feed |= {f"size:{name}": size for name, size in sizes.items()}
    weights = read_weights(plan.pipeline.rank_at(0, stage, tp_rank))  # replicas share the first one's files
    tensors = {name: x.to(device) for name, x in (constants | weights).items()}

    def boundary_with(other_stage: int) -> Boundary:
        peers = plan.pipeline.meshes[other_stage].tensor_group(dp_rank)
        return Boundary(world, device, tp_rank, peers, groups.pipeline, groups.tensor)

    for instruction in forward_only(stage, plan.pp, microbatches=1):
        match instruction:  # Each transfer here is the only one before its `Wait`, so it waits itself.
            case Forward():
                with torch.no_grad():
                    outputs = graph["forward"](tensors, *(feed[key] for key in graph["INPUTS"]))
                sent, results = outputs[: graph["SENT"]], outputs[graph["SENT"] :]
            case Send(peer=peer) if "reshards_out" in graph:
                boundary_with(peer).send_parts(sent, graph["reshards_out"](sizes))
            case Send(peer=peer):
                boundary_with(peer).send(sent)
            case Receive(peer=peer):
                if "reshards_in" in graph:
                    received = boundary_with(peer).receive_parts(graph["reshards_in"](sizes))
                else:
                    received = boundary_with(peer).receive(graph["RECEIVED"])
                feed |= {f"received:{index}": x for index, x in enumerate(received)}
            case GatherResults():
                is_first_copy = dp_rank == 0 and tp_rank == 0  # a stage's other ranks have the same results
                named = {name: x for name, x in zip(graph["RESULTS"], results) if name and is_first_copy}
                write_outputs(outputs_file, world, named)


@dataclass(frozen=True)
class Boundary:
    """This rank's way to the `peers`, the tensor group of a neighbouring stage."""

    world: World
    device: torch.device
    tp_rank: int
    peers: list[int]
    pipeline_group: dist.ProcessGroup | None
    tensor_group: dist.ProcessGroup | None

    def send(self, tensors: Sequence[Tensor]) -> None:
        """Send to the like rank of a stage of the same width."""
        peer = self.peers[self.tp_rank]
        dist.send_object_list([(x.shape, x.dtype) for x in tensors], peer, self.world.control)
        self._transfer(dist.isend, [(x, peer) for x in tensors])

    def receive(self, count: int) -> list[Tensor]:
        peer = self.peers[self.tp_rank]
        outlines = [((), torch.float32)] * count  # each is replaced by the sender's
        dist.recv_object_list(outlines, peer, self.world.control)
        tensors = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in outlines]
        self._transfer(dist.irecv, [(x, peer) for x in tensors])
        return tensors

    def send_parts(self, tensors: Sequence[Tensor], reshards: Sequence[CrossMeshReshard]) -> None:
        """Send to a stage of another width."""
        by_tensor = [way.messages_from(self.tp_rank, x) for x, way in zip(tensors, reshards, strict=True)]
        self._transfer(dist.isend, [pair for messages in by_tensor for pair in zip(messages, self.peers)])

    def receive_parts(self, reshards: Sequence[CrossMeshReshard]) -> list[Tensor]:
        by_tensor = [way.empty_messages_to(self.tp_rank, self.device) for way in reshards]
        self._transfer(dist.irecv, [pair for messages in by_tensor for pair in zip(messages, self.peers)])
        return [
            way.completed(self.tp_rank, messages, self.tensor_group)
            for way, messages in zip(reshards, by_tensor)
        ]

    def _transfer(self, operation: Callable[..., object], messages: Sequence[tuple[Tensor, int]]) -> None:
        group = self.pipeline_group
        if posted := [
            dist.P2POp(operation, x.contiguous(), peer, group) for x, peer in messages if x.numel()
        ]:
            for work in dist.batch_isend_irecv(posted):
                work.wait()


def read_inputs(path: str, constants: dict[str, Tensor]) -> tuple[list[Tensor], dict[str, int]]:
    """Check the inputs, and return them with the value of each symbol."""
    checks, by_name = runpy.run_path(str(HERE / "checks.py")), load_file(path)
    if by_name.keys() != set(checks["NAMES"]):
        raise FxshardError(f"{path} must hold exactly {', '.join(checks['NAMES'])}.")
    inputs = [by_name[name] for name in checks["NAMES"]]
    sizes = dict(checks["sizes_of"](constants, *inputs))
    return inputs, sizes | {"first_row": 0, "all_rows": sizes.get("batch", 1)}


def read_weights(rank: int) -> dict[str, Tensor]:
    shard = HERE / f"rank_{rank}.safetensors"
    if not shard.exists():
        raise FxshardError(f"There is no {shard.name}. Emit again with --weights.")
    return load_file(shard)


def write_outputs(path: str, world: World, own: dict[str, Tensor]) -> None:
    """Have the first rank write all ranks' named results."""
    on_host = {name: x.cpu().clone(memory_format=torch.contiguous_format) for name, x in own.items()}
    by_rank = world.from_all(on_host)
    if not world.rank:
        save_file({name: x for results in by_rank for name, x in results.items()}, path)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except FxshardError as error:
        sys.exit(f"error: {error}")
