"""50 AdamW steps of t5-small on 2 x 2 ranks beside the unsplit model, with dropout off.

PYTHONPATH=. torchrun --standalone --nproc-per-node 4 benchmarks/finetune.py
"""

import argparse

import torch
import torch.distributed as dist
import transformers

import fxshard
from examples.finetune_t5 import NAME, make_batch

STEPS = 50


def losses(model: torch.nn.Module, lr: float) -> torch.Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=lr)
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


def shuffled(model: torch.nn.Module, seed: int) -> torch.nn.Module:
    """The same function with each MLP's units in another order: a control that differs by rounding alone."""
    generator = torch.Generator().manual_seed(seed)
    for mlp in (module for module in model.modules() if hasattr(module, "wi")):
        order = torch.randperm(len(mlp.wi.weight), generator=generator)
        mlp.wi.weight.data, mlp.wo.weight.data = mlp.wi.weight[order], mlp.wo.weight[:, order]
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rate", type=float, default=2e-5)
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()

    plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME, dropout_rate=0.0, dtype=args.dtype)
    model = fxshard.compile(plain, tp=2, pp=2, microbatches=2, mode="train", batch=8, seq=16)
    split, rank = losses(model, args.rate), dist.get_rank()
    own = losses(shuffled(plain, rank) if rank else plain, args.rate)
    found = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(found, own)
    if rank == 0:
        unsplit, *controls = found
        print(f"loss {unsplit[0]:.4f} to {unsplit[-1]:.4f}; largest difference from the unsplit run:")
        ours, *others = (f"{(each - unsplit).abs().max():.1e}" for each in (split, *controls))
        print(f"split {ours}; controls {', '.join(others)}")
    dist.destroy_process_group()
