"""Train on two machines of eight GPUs. Run this on the first, and with --node-rank 1 on the second:

torchrun --nnodes 2 --nproc-per-node 8 --node-rank 0 --master-addr FIRST_MACHINE --master-port 29500 \
    examples/two_nodes.py

To rehearse it in one process: python examples/two_nodes.py --gpus 4 --gpus-per-node 2
"""

import argparse

import torch
import torch.distributed as dist

import fxshard

BATCH, SEQ = 16, 16


def make_batch(step):
    """Rows of tokens that count upwards. Every rank makes the same global batch; the model divides it."""
    starts = torch.randint(1, 80, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    tokens = starts + torch.arange(SEQ)
    return {"input_ids": tokens, "labels": tokens}


def report(message):
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(message)


parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2", help="every machine must be able to open it")
parser.add_argument("--gpus", type=int)
parser.add_argument("--gpus-per-node", type=int)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="two-nodes")
args = parser.parse_args()

# Under torchrun, compile() joins the process group, and the counts that are None come from the job.
model = fxshard.compile(
    args.model, gpus=args.gpus, gpus_per_node=args.gpus_per_node, mode="train", batch=BATCH, seq=SEQ
).train()
report(model.plan)

optimizer = model.make_optimizer(torch.optim.AdamW, lr=1e-4)
for step in range(args.steps):
    loss = model.train_step(**make_batch(step))
    model.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    report(f"step {step}: loss {loss.item():.4f}")
model.save_pretrained(args.output)  # every rank calls it, and the first one writes
if dist.is_initialized():
    dist.destroy_process_group()
