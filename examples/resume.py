"""Save checkpoints while training, and go on from the latest one, on any number of GPUs.

python examples/resume.py --gpus 2 --steps 4
python examples/resume.py --gpus 3 --steps 8
"""

import argparse
from pathlib import Path

import torch

import fxshard

BATCH, SEQ = 4, 16


def make_batch(step):
    """Rows of tokens that count upwards. They depend on the step alone, so a resumed run sees the same."""
    starts = torch.randint(1, 80, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    tokens = starts + torch.arange(SEQ)
    return {"input_ids": tokens, "labels": tokens}


parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--gpus", type=int)
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--save-every", type=int, default=4)
parser.add_argument("--output", type=Path, default="counting")
args = parser.parse_args()

torch.manual_seed(0)
model = fxshard.compile(args.model, gpus=args.gpus, mode="train", batch=BATCH, seq=SEQ).train()
optimizer = model.make_optimizer(torch.optim.AdamW, lr=1e-4)

# A checkpoint does not know the loop's step, so its folder's name has it. A save that was cut short
# leaves no checkpoint.json.
saved = [int(file.parent.name.removeprefix("step-")) for file in args.output.glob("step-*/checkpoint.json")]
first_step = max(saved, default=0)
if saved:
    model.load_checkpoint(args.output / f"step-{first_step}", optimizer)

for step in range(first_step, args.steps):
    loss = model.train_step(**make_batch(step))
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")
    if (step + 1) % args.save_every == 0:
        model.save_checkpoint(args.output / f"step-{step + 1}", optimizer)
model.save_pretrained(args.output / "final")
