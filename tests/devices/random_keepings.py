"""Compares transformers models with their split models, whose weights are each kept in a random way.

    python -m tests.devices.random_keepings FIRST_SEED COUNT

The devices are simulated, with side streams, so a copy that nobody waits for gives wrong numbers. Seeds take
turns at the uses, with and without recomputation. A trial draws its model, layout and encoding.
"""

import random
import sys
import traceback
import warnings

import torch

import fxshard
from tests.devices import backend
from tests.devices.streams import with_streams
from tests.fuzz.trials import kept_anyhow
from tests.models import assert_near, batch, build, split

USES = ("train_step", "ordinary loop", "autocast", "generate")
KINDS = ("llama", "gpt2", "t5", "mixtral", "bart", "qwen3", "falcon")
LAYOUTS = [
    {"tp": tp, "pp": pp, "dp": dp}
    for tp in (1, 2, 3)
    for pp in (1, 2)
    for dp in (1, 2, 3)
    if tp * pp * dp <= backend.DEVICE_COUNT
]
# Of a tensor's largest value. bfloat16 has 8 bits, and a split model rounds its partial sums.
FLOAT32_SHARE, BFLOAT16_SHARE = 1e-3, 0.1


def trial(seed):
    rng, use = random.Random(seed), USES[seed % len(USES)]
    # Rounding would send some tokens to other experts.
    kind = rng.choice([kind for kind in KINDS if (kind, use) != ("mixtral", "autocast")])
    options = rng.choice(LAYOUTS) | {
        "microbatches": rng.randint(1, 2),
        "recompute": "full" if seed // len(USES) % 2 else "none",
        "quantize": rng.choice([None, None, "int8", "nf4"]),
    }
    try:
        with with_streams() as streams, warnings.catch_warnings(action="ignore"):
            model = build(kind)
            plan = fxshard.plan(model, gpu="a100-80gb", mode="train", batch=6, seq=16, **options)
            sharded = split(model, kept_anyhow(rng, plan), devices=backend.devices(plan.gpus))
            round_and_freeze(model, sharded)
            for rows in (
                5,
                rng.randint(1, 4),
            ):  # the second call must see the weights of the first one's step
                if use == "generate":
                    compare_tokens(sharded, model, batch(kind, rows))
                else:
                    compare_gradients(sharded, model, batch(kind, rows, labels=True), use)
                assert streams.host_is_free_to_write()
                take_a_step(sharded, model)
    except Exception as error:
        error.add_note(f"Seed {seed}: {use} of {kind} with {options}")
        raise


def round_and_freeze(model, sharded):
    """Give the unsplit model the values of the encoded weights."""
    stored = sharded.full_state_dict()
    for name, weight in model.named_parameters():
        if sharded.plan.weights[name].keeping.encoding:
            assert_near(stored[name], weight.detach(), share=0.2)
            weight.requires_grad_(False).copy_(stored[name])


def compare_tokens(sharded, model, inputs):
    inputs.pop("decoder_input_ids", None)
    search = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    got = sharded.eval().generate(**{name: x.to(sharded.device) for name, x in inputs.items()}, **search)
    want = model.eval().generate(**inputs, **search)
    assert got.sequences.tolist() == want.sequences.tolist()
    assert_near(torch.stack(got.logits).cpu(), torch.stack(want.logits), FLOAT32_SHARE)


def compare_gradients(sharded, model, inputs, use):
    share = BFLOAT16_SHARE if use == "autocast" else FLOAT32_SHARE
    for each in (sharded, model):
        each.train().zero_grad()
    with torch.autocast("sim", torch.bfloat16, enabled=use == "autocast"):
        got = sharded(**inputs).loss if use == "ordinary loop" else sharded.train_step(**inputs)
    if use == "ordinary loop":
        got.backward()
    want = model(**inputs).loss
    want.backward()
    assert_near(got.detach().cpu(), want.detach(), share)
    wanted = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    floor, found = max(x.abs().max().item() for x in wanted.values()) / 10, sharded.full_gradients()
    for name, gradient in wanted.items():
        assert_near(found[name], gradient, share, floor)


def take_a_step(sharded, model):
    """The gradients are the weights themselves, so both models shrink exactly alike."""
    for each in (sharded, model):
        weights = [weight for weight in each.parameters() if weight.requires_grad]
        for weight in weights:
            weight.grad = weight.detach().clone()
        torch.optim.SGD(weights, lr=0.25).step()


def main(first, count):
    failures = 0
    for seed in range(first, first + count):
        try:
            trial(seed)
        except Exception:
            failures += 1
            print(traceback.format_exc(limit=-6), flush=True)
    print(f"{failures} of {count} trials failed")
    return bool(failures)


if __name__ == "__main__":
    backend.install()
    sys.exit(main(*map(int, sys.argv[1:])))
