"""Compares random modules with their split models: python -m tests.fuzz.trials FIRST_SEED COUNT [FLAGS]

Each is split under a random layout, at times with its weights cut where no search would cut them, and is
called with other shapes than the example's. It also runs under torchrun. For every fourth seed, or with
`--keepings` for all, each weight is divided, offloaded or neither at random. For every third,
or with `--widths` for all, the stages differ in width. For every fifth, or with `--context` for all, the
replicas divide the positions. For two seeds of five, or with `--shares` for all, the tensor groups are
sequence-parallel.
"""

import copy
import os
import random
import sys
import traceback
import warnings
from bisect import bisect
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise, product

import torch

import fxshard
from fxshard.core.keeping import Keeping
from fxshard.core.ranges import merged
from tests.fuzz.programs import WIDTH, build, make_batch, random_program

PROCESSES = int(os.environ.get("WORLD_SIZE", 1))
LENGTHS = [0, 1, 1, 2, 2, 2, 3, 3, 4, 5, WIDTH, WIDTH, 7, 9]
CALLS = 6
FLAGS = ("keepings", "widths", "context", "shares")
TOLERANCE = 1e-8  # of a tensor's largest value, in float64


@contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def random_plan(rng, model, example, has_widths, has_shares=False):
    """Replicas and stages give way to tensor parallelism where the module can't have them."""
    layouts = [
        (widths, dp)
        for pp in (1, 2, 3)
        for widths in product((1, 2, 3, 4), repeat=pp)
        for dp in (1, 2, 3)
        if (len(set(widths)) > 1) == has_widths and PROCESSES in (1, sum(widths) * dp)
        if max(widths) > 1 or not has_shares
    ]
    widths, dp = rng.choice(layouts)
    options = {"mode": "train", "batch": 9, "microbatches": rng.randint(1, 3), "example_inputs": example}
    options["recompute"] = rng.choice(["none", "full"])
    for layout in ({"tp": widths, "dp": dp}, {"tp": tuple(tp * dp for tp in widths), "dp": 1}):
        try:
            plan = fxshard.plan(model, gpus=sum(widths) * dp, **layout, **options)
            break
        except fxshard.FxshardError:
            pass
    else:
        plan = fxshard.plan(
            model, tp=sum(widths) * dp, pp=1, dp=1, **options | {"batch": None, "microbatches": 1}
        )
    plan = replace(plan, sequence_parallel=has_shares)
    if plan.tp == 1 or rng.random() < (0.1 if has_shares else 0.5):
        return plan
    weights = plan.weights
    if has_widths:  # The search puts a boundary between widths where little crosses.
        weights = staged_anyhow(rng, weights, plan.pp)
    weights = {name: cut_anyhow(rng, each, plan.widths) for name, each in weights.items()}
    if has_shares:  # Only ops without a sharded weight run on shares.
        whole = [name for name in weights if rng.random() < 0.4]
        weights |= {name: replace(weights[name], dim=None, ranges=(), other_ranges=()) for name in whole}
    return replace(plan, weights=weights)


def staged_anyhow(rng, weights, stages):
    """Put the boundaries before any weights, and a tenth of the weights' uses on any stage."""
    starts = sorted(rng.randrange(len(weights) + 1) for _ in range(stages - 1))

    def stages_of(index, uses):
        return tuple(rng.randrange(stages) if rng.random() < 0.1 else bisect(starts, index) for _ in uses)

    return {
        name: replace(each, stages=stages_of(index, each.stages))
        for index, (name, each) in enumerate(weights.items())
    }


def cut_anyhow(rng, placement, widths):
    """The ranges may be uneven, empty or overlapping. A tied weight has others for each width."""
    dim = rng.randrange(len(placement.shape))
    size = placement.shape[dim]

    def ranges_for(ranks):
        edges = [0, *sorted(rng.randint(0, size) for _ in range(ranks - 1)), size]
        spans = (
            (start, min(stop + rng.choice([0, 0, 1, size // 3]), size)) for start, stop in pairwise(edges)
        )
        return tuple(merged([span]) for span in spans)

    ranges, *other_ranges = map(ranges_for, sorted({widths[stage] for stage in placement.stages}))
    return replace(placement, dim=dim, ranges=ranges, other_ranges=tuple(other_ranges))


def with_context_groups(rng, plan):
    """Have some or all of the replicas divide the positions in place of the rows."""
    cp = rng.choice([size for size in range(2, plan.dp + 1) if plan.dp % size == 0] or [1])
    return replace(plan, dp=plan.dp // cp, cp=cp)


def kept_anyhow(rng, plan):
    """Toss coins for how each weight is kept, and for whether each block offloads its activations."""

    def keeping(placement):
        divided, on_host, resident = (rng.random() < 0.5 for _ in range(3))
        divided = divided and bool(placement.shape)
        resident = resident or not (divided or on_host)
        return Keeping(divided, on_host, resident, placement.keeping.encoding, rng.randrange(plan.replicas))

    weights = {name: replace(each, keeping=keeping(each)) for name, each in plan.weights.items()}
    blocks = sorted({block for each in plan.weights.values() for block in each.blocks})
    return replace(plan, weights=weights, zero=3, offloaded=tuple(b for b in blocks if rng.random() < 0.5))


def run(model, how, batch):
    """Return all that a call gives and changes, by name."""
    batch = copy.deepcopy(batch)
    model.train(how != "eval").zero_grad()
    is_split = isinstance(model, fxshard.ShardedModel)
    if how == "step" and is_split:
        result = {"loss": model.train_step(**batch)}
    else:
        with torch.set_grad_enabled(how != "eval"):
            result = model(**batch)
        if how == "step":
            result.pop("tensors")
            result["loss"].backward()
        elif how == "backward":
            (result["loss"] + result["tensors"][0].cos().sum()).backward()
        elif how == "twice":
            weights = [weight for weight in model.parameters() if weight.requires_grad]
            slopes = torch.autograd.grad(result["loss"], weights, create_graph=True, allow_unused=True)
            sum(slope.square().sum() for slope in slopes if slope is not None).backward()
    seen = {"loss": result["loss"], "x after the call": batch["x"], "y after the call": batch["y"]}
    seen |= {f"tensor {i}": x for i, x in enumerate(result.get("tensors", ()))}
    seen |= {name: torch.tensor(getattr(model, name)) for name in ("calls", "is_warm")}
    seen |= model.full_state_dict() if is_split else model.state_dict()
    gradients = model.full_gradients() if is_split else {name: w.grad for name, w in model.named_parameters()}
    seen |= {f"gradient of {name}": grad for name, grad in gradients.items()}
    return {name: None if x is None else x.detach().clone() for name, x in seen.items()}


def assert_same(got, want):
    """Compare two calls' results, and return whether they are finite."""
    is_finite = all(x is None or x.isfinite().all() for x in want.values())
    for name, x in want.items():
        if name.startswith("gradient") and not is_finite:  # which of them an infinity reaches is chance
            continue
        expected = torch.zeros_like(got[name]) if x is None else x
        scale = max(expected.double().nan_to_num(0, 0, 0).abs().max().item(), 1) if expected.numel() else 1
        message = f"{name}: {{}}".format
        torch.testing.assert_close(
            got[name], expected, rtol=0, atol=TOLERANCE * scale, equal_nan=True, msg=message
        )
    return is_finite


def assert_no_stray_gradients(split, plain):
    """Weight decay tells a gradient of zeros from none."""
    unused = {name for name, weight in plain.named_parameters() if weight.grad is None}
    for label, weight in split.named_parameters():
        assert weight.grad is None or label.partition(".rank")[0] not in unused, f"{label} has a gradient"


def take_a_step(plain, split):
    """Change the weights, so that a stale copy shows. The step is short, as huge weights amplify rounding."""
    norm = torch.nn.utils.get_total_norm([w.grad for w in plain.parameters() if w.grad is not None])
    for model in (plain, split):
        torch.optim.SGD(model.parameters(), lr=1e-2 / max(float(norm), 1)).step()


def trial(seed, keepings=False, widths=False, context=False, shares=False):
    """Return how many calls matched, were refused, or were invalid for the plain module too."""
    rng, counts = random.Random(seed), Counter()
    source = random_program(seed)
    plain = build(source)
    example = make_batch(rng, *rng.choice([(3, 7), (5, 4)]))
    where, keepings = "compiling", keepings or seed % 4 == 3
    try:
        has_widths = PROCESSES != 2 and (widths or seed % 3 == 2)
        plan = random_plan(rng, plain, example, has_widths, has_shares=shares or seed % 5 < 2)
        if context or seed % 5 == 1:
            plan = with_context_groups(random.Random(seed), plan)
        split = fxshard.compile(plain, kept_anyhow(rng, plan) if keepings else plan, example_inputs=example)
        hows = (
            ["eval", "step", "backward"]
            # A tensor group's replicated weights have second derivatives only if they are plain.
            + ["twice"] * (PROCESSES == 1 and (plan.tp == 1 or not keepings))
        )
        hows = rng.sample(hows, 2)  # so that later calls meet the graphs of earlier ones
        for _ in range(CALLS):
            how, size = rng.choice(hows), (rng.choice(LENGTHS), rng.choice(LENGTHS))
            batch, where = make_batch(rng, *size), f"{how} on {size} under {split.plan}"
            plain.gain = split.gain = rng.choice([plain.gain, rng.random()])
            before = copy.deepcopy(plain)
            try:
                want = run(plain, how, batch)
            except (RuntimeError, IndexError, ValueError, AssertionError, ArithmeticError):
                counts["invalid"], plain = counts["invalid"] + 1, before
                continue
            try:
                got = run(split, how, batch)
            except fxshard.FxshardError as error:
                counts["refused", 0 in size, str(error)], plain = 1, before
                continue
            counts["matched"] += 1
            if not assert_same(got, want):
                continue  # without a step, which would spoil the weights
            if how != "twice":
                assert_no_stray_gradients(split, plain)
            take_a_step(plain, split)
    except fxshard.FxshardError as error:
        counts["refused", False, str(error)] = 1
    except Exception as error:
        error.add_note(f"Seed {seed}, {where}:\n{source}")
        raise
    return counts


def main(first, count, keepings=False, widths=False, context=False, shares=False):
    totals = Counter()
    for seed in range(first, first + count):
        try:
            counts = trial(seed, keepings, widths, context, shares)
        except Exception:
            totals["FAILED programs"] += 1
            print(traceback.format_exc(limit=-4), flush=True)
            continue
        for outcome, number in counts.items():
            if isinstance(outcome, tuple):
                print(f"Seed {seed} refused{' an empty batch' * outcome[1]}: {outcome[2]}", flush=True)
            totals[f"{outcome[0] if isinstance(outcome, tuple) else outcome} calls"] += number
    print(f"{count} programs: {dict(totals)}")
    return bool(totals["FAILED programs"])


if __name__ == "__main__":
    with in_float64():
        sys.exit(main(*map(int, sys.argv[1:3]), *(f"--{flag}" in sys.argv for flag in FLAGS)))
