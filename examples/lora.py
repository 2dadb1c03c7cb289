"""Train a LoRA adapter on a split model, and open it again with PEFT alone.

python examples/lora.py --gpus 2
"""

import argparse

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxshard

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--gpus", type=int)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="lora-adapter")
args = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
batch = tokenizer(["A split model trains like any other."] * 2, return_tensors="pt")

# Add the adapter first: the plan gives frozen weights no gradients and no optimizer state.
config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), config)
model = fxshard.compile(adapted, gpus=args.gpus, mode="train", batch=2, seq=32).train()
del adapted  # the split model has its own copy
print(f"{model.plan.model.trainable:,} of {model.plan.model.parameters:,} parameters train")

optimizer = model.make_optimizer(torch.optim.AdamW, lr=1e-3)
for step in range(args.steps):
    loss = model.train_step(**batch, labels=batch["input_ids"])
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")
model.save_pretrained(args.output)  # the adapter alone

reopened = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(args.model), args.output)
with torch.no_grad():
    for name, tuned in [("split", model.eval()), ("reopened", reopened)]:
        print(f"{name}: loss {tuned(**batch, labels=batch['input_ids']).loss.item():.4f}")
