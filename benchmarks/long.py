"""Long sequences: Llama-8B's plans on eight H100s, and a small model's real memory beside its plans.

python -m benchmarks.long
MALLOC_MMAP_THRESHOLD_=16384 torchrun --standalone --nproc-per-node 2 -m benchmarks.long

The first prints the plans. The second measures as memory.py does, and fails if a plan is off by a tenth.
"""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
import transformers

import fxshard
from benchmarks.memory import measure
from fxshard.core.units import format_bytes, format_layout, format_seconds

PLANNED_LENGTHS = (2**17, 2**20)
MEASURED_LENGTHS = (1024, 3072, 10240)
TOLERANCE = 0.1


def print_plans() -> None:
    llama = transformers.LlamaConfig(
        intermediate_size=14336,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=2**17,
        dtype="bfloat16",
    )
    work = {"mode": "train", "batch": 1, "padded": False, "objective": "time", "offload": "auto"}
    for seq in PLANNED_LENGTHS:
        plan = fxshard.plan(llama, gpus=8, cp=8, gpu="h100-80gb", seq=seq, **work)
        layout = format_layout(plan.widths, plan.dp, plan.idle, plan.cp)
        peak = format_bytes(max(rank.peak_bytes for rank in plan.ranks))
        print(
            f"{seq:,} tokens: {layout}, zero {plan.zero}, {len(plan.recomputed)} blocks recomputed, "
            f"{peak} on a GPU, {format_bytes(plan.host_bytes)} on the host, "
            f"{format_seconds(plan.step_seconds)} a step"
        )


def memory_follows_plans() -> bool:
    ranks, worst = int(os.environ["WORLD_SIZE"]), 0.0
    small = transformers.LlamaConfig(
        hidden_size=64,
        intermediate_size=2048,
        num_hidden_layers=2,
        num_attention_heads=2,
        vocab_size=8000,
        max_position_embeddings=MEASURED_LENGTHS[0],
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(small)
    for seq in MEASURED_LENGTHS:
        found: list[Any] = [None] * ranks
        own = measure(model, mode="train", batch=1, seq=seq, cp=ranks, padded=False, recompute="full")
        dist.all_gather_object(found, own)
        ratios = [each.planned_bytes / each.used_bytes for each in found]
        sent = [each.planned_sent / each.sent for each in found]
        worst = max(worst, *(abs(ratio - 1) for ratio in ratios))
        if dist.get_rank() == 0:
            print(
                f"{seq:,} tokens: planned {format_bytes(own.planned_bytes)},",
                f"used {format_bytes(own.used_bytes)};",
                f"memory {min(ratios):.2f}-{max(ratios):.2f}, traffic {min(sent):.2f}-{max(sent):.2f}",
                flush=True,
            )
    dist.destroy_process_group()
    return worst <= TOLERANCE


if __name__ == "__main__":
    if "WORLD_SIZE" not in os.environ:
        print_plans()
    elif not memory_follows_plans():
        sys.exit(1)
