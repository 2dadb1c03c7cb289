"""Forecast against measured step time, for the layouts of two CPU ranks.

fxshard calibrate -o cpu.toml
torchrun --standalone --nproc-per-node 2 benchmarks/step_time.py cpu.toml
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist
import transformers

import fxshard


def measure(model: torch.nn.Module, **options: object) -> tuple[float, float]:
    sharded = fxshard.compile(model, batch=4, seq=128, objective="time", **options)
    training = sharded.plan.mode == "train"
    optimizer = sharded.train(training).make_optimizer(torch.optim.AdamW)
    ids = torch.randint(8000, (4, 128), generator=torch.Generator().manual_seed(0))
    seconds = []
    for _ in range(6):
        dist.barrier()
        start = time.perf_counter()
        if training:
            sharded.train_step(input_ids=ids, labels=ids)
            optimizer.step()
            optimizer.zero_grad()
        else:
            torch.no_grad()(sharded)(input_ids=ids)
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    return sharded.plan.step_seconds, statistics.median(seconds[1:])


if __name__ == "__main__":
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1408, num_hidden_layers=8, vocab_size=8000, num_attention_heads=8
    )
    llama = transformers.LlamaForCausalLM(config)
    for mode in ("infer", "train"):
        for layout in (
            {"tp": 2},
            {"pp": 2, "microbatches": 1},
            {"pp": 2, "microbatches": 4},
            {"dp": 2, "zero": 0},
        ):
            forecast, measured = measure(llama, gpu=sys.argv[1], mode=mode, **layout)
            if dist.get_rank() == 0:
                print(
                    f"{mode} {layout}: forecast {forecast:.2f} s, measured {measured:.2f} s, "
                    f"{forecast / measured:.2f}"
                )
    dist.destroy_process_group()
