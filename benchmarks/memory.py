"""Planned against measured memory and traffic, on CPU ranks under Linux.

MALLOC_MMAP_THRESHOLD_=16384 torchrun --standalone --nproc-per-node 4 benchmarks/memory.py

The setting returns freed tensors to the system at once, so that the resident set follows the live ones.
"""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

import fxshard
from fxshard.frontend.example_inputs import example_inputs
from fxshard.runtime.params.gradient_buckets import memory_of


@dataclass(frozen=True)
class Measurement:
    planned_bytes: int
    used_bytes: int
    planned_sent: int
    sent: int


def proc_counter(file: str, key: str) -> int:
    words = next(
        line.split() for line in Path("/proc/self", file).read_text().splitlines() if line.startswith(key)
    )
    return int(words[1]) * (1024 if words[-1] == "kB" else 1)


def measure(model: torch.nn.Module, **options: Any) -> Measurement:
    """This rank's second step: the tensors that it starts with, and how far its resident set then rises."""
    sharded = fxshard.compile(model, gpu="cpu", **options)
    work = sharded.plan.request.workload
    training = work.mode == "train"
    inputs = example_inputs(
        sharded.source, batch=work.batch, seq=work.seq, labels=training, padded=work.padded
    )
    optimizer = sharded.train(training).make_optimizer(torch.optim.AdamW)

    def step() -> None:
        if not training:
            torch.no_grad()(sharded)(**inputs)
            return
        if work.loop == "backward":
            outputs = sharded(**inputs)  # which keeps the logits, as such a loop usually does
            outputs.loss.backward()
            del outputs
        else:
            sharded.train_step(**inputs)
        optimizer.step()
        optimizer.zero_grad()

    step()
    state = [x for entry in getattr(optimizer, "optim", optimizer).state.values() for x in entry.values()]
    working_copies = sharded._engine.store.working[dist.get_rank()].values()
    gradient_buckets = memory_of(sharded._engine.store).values()
    held = sum(x.nbytes for x in {*sharded.parameters(), *working_copies, *gradient_buckets, *state})
    gc.collect()
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident, written = proc_counter("status", "VmRSS"), proc_counter("io", "wchar")
    step()
    dist.barrier()
    rank = sharded.plan.ranks[dist.get_rank()]
    used = held + proc_counter("status", "VmHWM") - resident
    return Measurement(
        rank.peak_bytes - rank.memory.overhead, used, rank.sent_bytes, proc_counter("io", "wchar") - written
    )


def main() -> None:
    llama = transformers.LlamaConfig(
        hidden_size=768,
        intermediate_size=2048,
        num_hidden_layers=6,
        num_attention_heads=12,
        num_key_value_heads=4,
        vocab_size=12001,
    )
    bart = transformers.BartConfig(
        d_model=512,
        encoder_layers=3,
        decoder_layers=3,
        encoder_ffn_dim=2048,
        decoder_ffn_dim=2048,
        vocab_size=12001,
    )
    for model in (transformers.LlamaForCausalLM(llama), transformers.BartForConditionalGeneration(bart)):
        for work in (
            {"mode": "infer"},
            {"mode": "train", "recompute": "none"},
            {"mode": "train", "recompute": "full"},
        ):
            for layout in ({"tp": 2, "pp": 2}, {"pp": 2, "dp": 2, "zero": 0}):
                found: list[Any] = [None] * 4
                own = measure(model, batch=4, seq=256, **work, **layout)
                dist.all_gather_object(found, own)
                memory = [each.planned_bytes / each.used_bytes for each in found]
                sent = [each.planned_sent / each.sent for each in found]
                if dist.get_rank() == 0:
                    ratios = (
                        f"memory {min(memory):.2f}-{max(memory):.2f}, traffic {min(sent):.2f}-{max(sent):.2f}"
                    )
                    print(model.config.model_type, work, layout, ratios, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
