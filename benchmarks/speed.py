"""fxshard's speed over a rival's, taken in turns in one run. Above 1 fxshard is faster.

python benchmarks/speed.py                                           the plain model, and a device map
torchrun --standalone --nproc-per-node 2 benchmarks/speed.py         transformers' tp, and torch's pipelining
"""

import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers

import fxshard

ROUNDS = 9
CONFIG = transformers.LlamaConfig(
    hidden_size=512,
    intermediate_size=1408,
    num_hidden_layers=8,
    vocab_size=8000,
    num_attention_heads=8,
    num_key_value_heads=2,
)
Jobs = dict[str, Callable[[], Any]]


def race(rival: str, theirs: Jobs, ours: Jobs) -> None:
    for name in theirs:
        ratios = []
        for turn in range(ROUNDS + 1):  # the first warms up
            seconds = {}
            for side in (theirs, ours) if turn % 2 else (ours, theirs):
                start = time.perf_counter()
                side[name]()
                if dist.is_initialized():
                    dist.barrier()
                seconds[side is ours] = time.perf_counter() - start
            ratios += [seconds[False] / seconds[True]] * (turn > 0)
        if os.environ.get("RANK", "0") == "0":
            print(
                f"{rival}, {name}: {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
                flush=True,
            )


def tokens(rows: int, length: int) -> torch.Tensor:
    return torch.randint(3, 8000, (rows, length), generator=torch.Generator().manual_seed(0))


def usual(model: Any, rows: int, length: int) -> Jobs:
    ids = tokens(rows, length)
    return {
        "forward": torch.no_grad()(lambda: model.eval()(input_ids=ids)),
        "training": lambda: model.train()(input_ids=ids, labels=ids).loss.backward(),
        "decoding": lambda: model.eval().generate(ids[:1, :16], min_new_tokens=32, max_new_tokens=32),
    }


def in_one_process(model: Any) -> None:
    from accelerate import dispatch_model

    race("plain model", usual(model, 1, 1024), usual(fxshard.compile(model, devices=["cpu"]), 1, 1024))
    places = {f"model.layers.{i}": "cpu" for i in range(8)}
    places |= dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), "cpu")
    mapped = dispatch_model(copy.deepcopy(model), places, force_hooks=True)
    race(
        "device map",
        usual(mapped, 2, 128),
        usual(fxshard.compile(model, devices=["cpu"] * 2, pp=2, microbatches=1), 2, 128),
    )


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


def on_two_ranks(model: Any) -> None:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)  # before the group exists, so that each rank writes its own
        dist.init_process_group("gloo")
        settings = transformers.distributed.DistributedConfig(tp_size=2)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=settings)
        race(
            "transformers tp",
            usual(theirs, 2, 128),
            usual(fxshard.compile(model, tp=2, batch=2, seq=128), 2, 128),
        )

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
        "torch pipelining",
        {"training": lambda: schedule.step(ids) if rank == 0 else schedule.step(target=ids)},
        {"training": lambda: ours.train_step(input_ids=ids, labels=ids)},
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    (on_two_ranks if "RANK" in os.environ else in_one_process)(transformers.LlamaForCausalLM(CONFIG))
