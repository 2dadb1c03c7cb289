"""Train a RoBERTa classifier with the stock Trainer, in one process.

python examples/trainer_roberta.py --gpus 4
"""

import argparse

from transformers import AutoTokenizer, Trainer, TrainingArguments

import fxshard

NAME = "FacebookAI/roberta-base"
parser = argparse.ArgumentParser()
parser.add_argument("--gpus", type=int)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="roberta-sentiment")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(NAME)
opinions = {"awful": 0, "dull": 0, "a waste of money": 0, "superb": 1, "a delight": 1, "very good": 1}
data = [
    {**tokenizer(f"The {thing} was {opinion}."), "label": label}
    for thing in ("film", "meal", "hotel", "book")
    for opinion, label in opinions.items()
]

# Trainer runs an ordinary forward and backward pass, so that is the loop to budget.
model = fxshard.compile(NAME, task="classify", gpus=args.gpus, mode="train", loop="backward", batch=8, seq=16)
settings = TrainingArguments(
    args.output, max_steps=args.steps, per_device_train_batch_size=8, save_strategy="no", report_to=[]
)
trainer = Trainer(model, settings, train_dataset=data[:18], processing_class=tokenizer)
trainer.train()
print(trainer.evaluate(data[18:]))
trainer.save_model()
