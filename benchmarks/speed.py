"""fxshard's speed over a rival's, taken in turns in one run. Above 1 fxshard is faster. It prints a table.

python benchmarks/speed.py                                             the plain model, and a device map
torchrun --standalone --nproc-per-node 2 benchmarks/speed.py           DDP, FSDP2 and transformers' tp
torchrun --standalone --nproc-per-node 2 benchmarks/speed.py pipeline  torch's pipelining
torchrun --standalone --nproc-per-node 2 benchmarks/speed.py link      replicas over a slowed link, on Linux
"""

import argparse
import contextlib
import copy
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers

import fxshard

CONFIG = transformers.LlamaConfig(
    hidden_size=512,
    intermediate_size=1408,
    num_hidden_layers=8,
    vocab_size=8000,
    num_attention_heads=8,
    num_key_value_heads=2,
)
Jobs = dict[str, Callable[[], Any]]
SO_MAX_PACING_RATE = 47  # from Linux's socket.h; Python has no name for it


def report(*cells: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print("|", " | ".join(cells), "|", flush=True)


def seconds_of(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    job()
    if dist.is_initialized():
        dist.barrier()
    return time.perf_counter() - start


def race(rival: str, layout: str, theirs: Jobs, ours: Jobs, rounds: int) -> None:
    """Print a row for each job. The two sides take turns at going first, after a round to warm up."""
    for name in theirs:
        ratios = []
        for turn in range(rounds + 1):
            order = (theirs, ours) if turn % 2 else (ours, theirs)
            seconds = {side is ours: seconds_of(side[name]) for side in order}
            ratios += [seconds[False] / seconds[True]] * (turn > 0)
        report(
            rival, layout, name, f"{statistics.median(ratios):.2f}", f"{min(ratios):.2f}-{max(ratios):.2f}"
        )


def tokens(rows: int, length: int) -> torch.Tensor:
    return torch.randint(3, 8000, (rows, length), generator=torch.Generator().manual_seed(0))


def usual(model: Any, rows: int, length: int) -> Jobs:
    ids = tokens(rows, length)
    return {
        "Forward": torch.no_grad()(lambda: model.eval()(input_ids=ids)),
        "Training": lambda: model.train()(input_ids=ids, labels=ids).loss.backward(),
        "Decoding": lambda: model.eval().generate(ids[:1, :16], min_new_tokens=32, max_new_tokens=32),
    }


def in_one_process(model: Any, settings: argparse.Namespace) -> None:
    from accelerate import dispatch_model

    alone = usual(fxshard.compile(model, devices=["cpu"]), 1, 1024)
    race("The plain model, length 1,024", "One rank", usual(model, 1, 1024), alone, settings.rounds)
    places = {f"model.layers.{i}": "cpu" for i in range(8)}
    places |= dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), "cpu")
    mapped = usual(dispatch_model(copy.deepcopy(model), places, force_hooks=True), 2, 128)
    staged = usual(fxshard.compile(model, devices=["cpu"] * 2, pp=2, microbatches=1), 2, 128)
    race("accelerate's device map, with its hooks forced on", "`pp=2`", mapped, staged, settings.rounds)


def whole_step(backward: Callable[[], Any], optimizer: torch.optim.Optimizer) -> Jobs:
    def step() -> None:
        backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"A training step": step}


def torch_replicas(model: Any, zero: int) -> Jobs:
    """Return a step of DDP, or for ZeRO-3 of FSDP2 with a unit for each block. Both have fused AdamW."""
    from torch.distributed.fsdp import fully_shard

    replica = copy.deepcopy(model).train()
    if zero:
        for module in (*replica.model.layers, replica):
            fully_shard(module)
    else:
        replica = torch.nn.parallel.DistributedDataParallel(replica)
    ids = tokens(4, 128).chunk(2)[dist.get_rank()]
    optimizer = torch.optim.AdamW(replica.parameters(), fused=True)
    return whole_step(lambda: replica(input_ids=ids, labels=ids, use_cache=False).loss.backward(), optimizer)


def our_replicas(model: Any, zero: int) -> Jobs:
    split = fxshard.compile(model, dp=2, zero=zero, microbatches=1, mode="train", batch=4, seq=128).train()
    ids = tokens(4, 128)
    return whole_step(
        lambda: split.train_step(input_ids=ids, labels=ids), split.make_optimizer(torch.optim.AdamW)
    )


REPLICAS = {0: ("DDP with fused AdamW", "`dp=2`"), 3: ("FSDP2 with fused AdamW", "`dp=2, zero=3`")}


def rivals(model: Any, settings: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)  # before the group exists, so that each rank writes its own
        dist.init_process_group("gloo")
        for zero, names in REPLICAS.items():
            race(*names, torch_replicas(model, zero), our_replicas(model, zero), settings.rounds)
        config = transformers.distributed.DistributedConfig(tp_size=2)
        theirs = usual(
            transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config), 2, 128
        )
        ours = usual(fxshard.compile(model, tp=2, batch=2, seq=128), 2, 128)
        race("transformers' tensor parallelism", "`tp=2`", theirs, ours, settings.rounds)


def slow_down_sockets(bytes_per_s: int) -> None:
    """Have the kernel pace what this process sends on each of the connections that it has now."""
    for descriptor in Path("/proc/self/fd").iterdir():
        if descriptor.is_socket():
            with socket.socket(fileno=os.dup(int(descriptor.name))) as connection:
                connection.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, bytes_per_s)


@contextlib.contextmanager
def without_overlap() -> Iterator[None]:
    """Wait for each collective and transfer as soon as it has started."""

    def waiting(start: Callable[..., Any]) -> Callable[..., Any]:
        def start_and_wait(*args: Any, **kwargs: Any) -> Any:
            started = start(*args, **kwargs)
            for work in started if isinstance(started, list) else filter(None, [started]):
                work.wait()
            return [] if isinstance(started, list) else started  # A transfer is waited for only once.

        return start_and_wait

    names = "all_reduce", "broadcast", "batch_isend_irecv"
    with mock.patch.multiple(dist, **{name: waiting(getattr(dist, name)) for name in names}):
        yield


def link(model: Any, settings: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    for zero, (rival, layout) in REPLICAS.items():
        theirs, ours = torch_replicas(model, zero), our_replicas(model, zero)
        slow_down_sockets(settings.megabytes_per_s * 10**6)
        layout += f" at {settings.megabytes_per_s} MB/s"
        blocking = {name: without_overlap()(job) for name, job in ours.items()}
        race(rival, layout, theirs, ours, settings.rounds)
        race("fxshard without overlap", layout, blocking, ours, settings.rounds)


class Half(torch.nn.Module):
    """The split that one would write by hand."""

    def __init__(self, model: Any, first: bool) -> None:
        super().__init__()
        self.first, self.body, self.head = first, copy.deepcopy(model.model), None if first else model.lm_head
        self.body.layers = (
            self.body.layers[:5] if first else self.body.layers[5:]
        )  # the head weighs over a layer
        if first:
            self.body.norm = torch.nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.body(
            **{"input_ids" if self.first else "inputs_embeds": x}, use_cache=False
        ).last_hidden_state
        return hidden if self.head is None else self.head(hidden)


def pipeline(model: Any, settings: argparse.Namespace) -> None:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    dist.init_process_group("gloo")

    def loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    rank, ids = dist.get_rank(), tokens(8, 128)
    schedule = Schedule1F1B(
        PipelineStage(Half(model.train(), rank == 0), rank, 2, torch.device("cpu")), 4, loss
    )
    ours = fxshard.compile(
        model, pp=2, microbatches=4, mode="train", batch=8, seq=128, objective="time", gpu="cpu"
    )
    race(
        "torch.distributed.pipelining, 1F1B",
        "`pp=2`",
        {"Training": lambda: schedule.step(ids) if rank == 0 else schedule.step(target=ids)},
        {"Training": lambda: ours.train_step(input_ids=ids, labels=ids)},
        settings.rounds,
    )


def main() -> None:
    on_two_ranks = {"rivals": rivals, "pipeline": pipeline, "link": link}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", nargs="?", choices=on_two_ranks, default="rivals", help="under torchrun")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--megabytes-per-s", type=int, default=250, help="of the slowed link")
    settings = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    report("Rival", "fxshard", "Work", "Speed", "Range")
    report("---", "---", "---", "--:", "--:")
    benchmark = on_two_ranks[settings.table] if "RANK" in os.environ else in_one_process
    benchmark(transformers.LlamaForCausalLM(CONFIG), settings)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
