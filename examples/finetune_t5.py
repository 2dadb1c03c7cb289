"""Fine-tune t5-small to write numbers as words.

torchrun --standalone --nproc-per-node 4 examples/finetune_t5.py
"""

import argparse
import random

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

import fxshard

NAME = "google-t5/t5-small"
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def make_batch(tokenizer, step, rows=8):
    """Every rank makes the same global batch; the model divides it."""
    rng = random.Random(step)
    numbers = [rng.choices(range(10), k=rng.randint(2, 6)) for _ in range(rows)]
    batch = tokenizer(
        [f"spell: {' '.join(map(str, digits))}" for digits in numbers],
        text_target=[" ".join(WORDS[digit] for digit in digits) for digits in numbers],
        padding=True,
        return_tensors="pt",
    )
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return batch


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--output", default="t5-spelling")
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = fxshard.compile(NAME, mode="train", batch=8, seq=16).train()
    optimizer = model.make_optimizer(torch.optim.AdamW, lr=3e-4)
    for step in range(args.steps):
        loss = model.train_step(**make_batch(tokenizer, step))
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    model.save_pretrained(args.output)
    if dist.is_initialized():
        dist.destroy_process_group()
