"""Split an nn.Module that fxshard has never seen, check the split, and train it.

python examples/own_module.py --gpus 4
"""

import argparse

import torch
from torch import nn

import fxshard
from fxshard.verify import verify

WIDTH = 64


class Regressor(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, WIDTH))
            for _ in range(depth)
        )
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x, target=None):
        for block in self.blocks:
            x = x + block(x)
        prediction = self.head(x).squeeze(-1)
        if target is None:
            return {"prediction": prediction}
        # train_step() needs the loss to be computed in forward().
        return {"loss": nn.functional.mse_loss(prediction, target), "prediction": prediction}


def make_batch(rows):
    x = torch.randn(rows, WIDTH)
    return {"x": x, "target": x[:, 0] - x[:, 1]}


parser = argparse.ArgumentParser()
parser.add_argument("--gpus", type=int, default=4, help="an even number")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

torch.manual_seed(0)
module, example = Regressor(), make_batch(32)

# So small a model gains nothing from a split, so the pins force one.
plan = fxshard.plan(module, example_inputs=example, mode="train", gpus=args.gpus, pp=2, dp=1, microbatches=4)
print(plan)
assert verify(module, plan, example_inputs=example).ok

model = fxshard.compile(module, plan, example_inputs=example).train()
optimizer = model.make_optimizer(torch.optim.AdamW, lr=1e-3)
for step in range(args.steps):
    loss = model.train_step(**make_batch(32))
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")

# compile() left the module as it was. This gives it the trained weights.
module.load_state_dict(model.full_state_dict())
x = torch.randn(5, WIDTH)
torch.testing.assert_close(model(x)["prediction"].cpu(), module(x)["prediction"], atol=1e-4, rtol=1e-4)
