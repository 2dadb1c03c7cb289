"""100 AdamW steps of distilgpt2 on 2 x 2 ranks beside the unsplit model, in batches of changing shape.

    python benchmarks/changing_shapes.py

It also runs under `torchrun --standalone --nproc-per-node 4`. The text is Python's language reference.
"""

import os
import random
import sys
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import transformers

import fxshard

NAME = "distilbert/distilgpt2"
STEPS, MOST_ROWS, MOST_TOKENS = 100, 64, 16
TOLERANCE = 1e-3
PROMPTS = ["The return statement", "A class definition", "When an exception"]


def batches(tokenizer: transformers.PreTrainedTokenizerBase) -> Iterator[torch.Tensor]:
    """Yield the text in order. The first shapes are the extremes, and the others are drawn."""
    tokens = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids)
    rng, start = random.Random(0), 0
    shapes = [(1, 2), (MOST_ROWS, MOST_TOKENS), (MOST_ROWS, 2), (1, MOST_TOKENS), (2, 2)]
    shapes += [(rng.randint(1, MOST_ROWS), rng.randint(2, MOST_TOKENS)) for _ in range(STEPS - len(shapes))]
    for rows, length in shapes:
        yield tokens[start : start + rows * length].view(rows, length)
        start += rows * length


def tuned(model: torch.nn.Module) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each step's loss, and the tokens that the model then generates."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5)
    losses = []
    for ids in batches(tokenizer):
        if isinstance(model, fxshard.ShardedModel):
            loss = model.train_step(input_ids=ids, labels=ids)
        else:
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
        losses.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
    prompts = tokenizer(PROMPTS, return_tensors="pt")
    return torch.stack(losses), model.eval().generate(**prompts, max_new_tokens=32, do_sample=False)


if __name__ == "__main__":
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )
    split = fxshard.compile(plain, tp=2, pp=2, microbatches=2, mode="train", batch=MOST_ROWS, seq=MOST_TOKENS)
    losses, tokens = tuned(split)
    if os.environ.get("RANK", "0") == "0":
        plain_losses, plain_tokens = tuned(plain)
        apart, is_same_text = (losses - plain_losses).abs().max().item(), torch.equal(tokens, plain_tokens)
        print(
            f"mean loss of the first and last ten steps: {losses[:10].mean():.2f}, {losses[-10:].mean():.2f}"
        )
        print(f"largest difference from the unsplit run: {apart:.1e}; the same tokens: {is_same_text}")
        sys.exit(apart > TOLERANCE or not is_same_text)
