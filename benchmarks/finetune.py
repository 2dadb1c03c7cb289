"""50 steps of t5-small on 2 x 2 ranks beside the unsplit model, with dropout off.

PYTHONPATH=. torchrun --standalone --nproc-per-node 4 benchmarks/finetune.py
"""

import torch
import torch.distributed as dist
import transformers

import fxshard
from examples.finetune_t5 import NAME, make_batch

STEPS = 50


def losses(model: torch.nn.Module) -> torch.Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    found = []
    for step in range(STEPS):
        if isinstance(model, fxshard.ShardedModel):
            found.append(model.train_step(**make_batch(tokenizer, step)))
            model.clip_grad_norm_(1.0)
        else:
            found.append(model(**make_batch(tokenizer, step)).loss)
            found[-1].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(found).detach()


if __name__ == "__main__":
    plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME, dropout_rate=0.0)
    split = losses(fxshard.compile(plain, tp=2, pp=2, microbatches=2, mode="train", batch=8, seq=16))
    if dist.get_rank() == 0:
        unsplit = losses(plain)
        print(
            f"loss {unsplit[0]:.4f} to {unsplit[-1]:.4f}; largest difference "
            f"{(split - unsplit).abs().max():.1e}"
        )
    dist.destroy_process_group()
