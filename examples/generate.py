"""Generate with a split model and a split cache.

python examples/generate.py --gpus 3
"""

import argparse

from transformers import AutoTokenizer

import fxshard

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="google-t5/t5-small")
parser.add_argument("--gpus", type=int)
parser.add_argument("--prompt", default="translate English to German: The house is small.")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = fxshard.compile(args.model, gpus=args.gpus, mode="generate", batch=1, seq=64, new_tokens=32, beams=3)
tokens = model.generate(**tokenizer(args.prompt, return_tensors="pt"), max_new_tokens=32, num_beams=3)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))
