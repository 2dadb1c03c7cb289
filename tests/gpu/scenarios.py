"""What two ranks do together on NCCL. This is a job for the doctor's supervisor, with checks of its own."""

import os
import sys
from functools import partial
from pathlib import Path

import torch

from fxshard.core.units import format_bytes
from fxshard.doctor.checks.bench import planned_step, split_for_forecasts
from fxshard.doctor.checks.memory import check_memory
from fxshard.doctor.launch import allow_shared_gpus
from fxshard.doctor.protocol import JobFolder, Prepared, serve
from fxshard.doctor.results import Outcome, Status, worst
from fxshard.verify import verify
from tests.gpu import cards
from tests.models import batch, build

RANKS = 2
FREE_BYTES_BEFORE = "FREE_BYTES_BEFORE_THE_JOB"  # the variable in which the test gives that figure
PASSED = Outcome(Status.PASS, "")


def whole_card(bench):
    """All that the job takes from its cards, contexts and NCCL's buffers included, is within the plan."""
    sharded = split_for_forecasts(bench, mode="train", tp=RANKS)
    step = planned_step(sharded)
    step()
    step()
    bench.wait_for_all()
    planned_bytes = sum(rank.peak_bytes for rank in sharded.plan.ranks)
    if cards.IS_REHEARSAL:
        return PASSED
    (own,) = bench.own_devices  # asking another card would make a context on it
    free_bytes_by_card = dict(bench.world.from_all((own, cards.free_bytes([own]))))
    taken_bytes = int(os.environ[FREE_BYTES_BEFORE]) - sum(free_bytes_by_card.values())
    summary = f"planned {format_bytes(planned_bytes)}, took {format_bytes(taken_bytes)}"
    return Outcome(Status.PASS if taken_bytes <= planned_bytes else Status.FAIL, summary)


def numbers(bench, kind, **options):
    verdict = verify(build(kind), batch=4, seq=12, **cards.placed_on(RANKS), **options)
    assert verdict.ok, verdict.checks
    return PASSED


def overflow_on_one_rank(bench):
    sharded = cards.split(build("llama"), RANKS, mode="train", tp=RANKS, autocast="float16").train()
    optimizer, scaler = sharded.make_optimizer(torch.optim.AdamW), torch.amp.GradScaler(cards.KIND, 2.0**8)
    before = sharded.full_state_dict()
    sharded.train_step(**batch("llama", labels=True), scaler=scaler)
    if bench.world.rank == 1:
        next(sharded.parameters()).grad.fill_(torch.inf)
    scaler.step(optimizer)
    scaler.update()
    torch.testing.assert_close(sharded.full_state_dict(), before, rtol=0, atol=0)
    assert scaler.get_scale() == 2**7
    return PASSED


def resume_under_another_layout(bench):
    model, inputs = build("llama"), batch("llama", labels=True)
    folder = Path(sys.argv[1], "checkpoint")

    def trainer(**layout):
        sharded = cards.split(model, RANKS, mode="train", **layout).train()
        return sharded, sharded.make_optimizer(torch.optim.SGD, lr=0.05, momentum=0.9)

    def step(sharded, optimizer):
        sharded.train_step(**inputs)
        sharded.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        return sharded.full_state_dict()

    first, second = trainer(dp=RANKS, zero=1), trainer(pp=RANKS)
    step(*first)
    first[0].save_checkpoint(folder, first[1])
    second[0].load_checkpoint(folder, second[1])
    torch.testing.assert_close(step(*second), step(*first), rtol=1e-4, atol=1e-5)
    return PASSED


SCENARIOS = {
    "whole card": whole_card,  # first, while the allocator has nothing else cached
    "peak, tp": partial(check_memory, mode="train", tp=RANKS, recompute="none"),
    "peak, pp": partial(check_memory, mode="train", pp=RANKS, microbatches=4, recompute="full"),
    "peak, dp with ZeRO": partial(check_memory, mode="train", dp=RANKS, zero=1, recompute="none"),
    "peak, ZeRO-2": partial(check_memory, mode="train", dp=RANKS, zero=2, recompute="none"),
    "peak, ZeRO-3": partial(check_memory, mode="train", dp=RANKS, zero=3, recompute="none"),
    "ZeRO-2": partial(numbers, kind="gpt2", mode="train", dp=RANKS, zero=2, microbatches=2),
    "ZeRO-3 with offload": partial(numbers, kind="t5", mode="train", dp=RANKS, zero=3, offload="full"),
    "offload, pp": partial(numbers, kind="gpt2", mode="train", pp=RANKS, offload="full"),
    "experts, tp": partial(numbers, kind="mixtral", mode="train", tp=RANKS),
    "encoder-decoder, pp": partial(numbers, kind="t5", mode="train", pp=RANKS, microbatches=2),
    "beams, pp": partial(numbers, kind="llama", mode="generate", pp=RANKS, beams=2, new_tokens=4),
    "tokens, dp": partial(numbers, kind="gpt2", mode="generate", dp=RANKS, new_tokens=4),
    "overflow on one rank": overflow_on_one_rank,
    "resume under another layout": resume_under_another_layout,
}


def prepare(order):
    allow_shared_gpus(order.settings.devices, int(os.environ["RANK"]))
    bench = cards.bench(RANKS)

    def on_all_ranks(scenario):
        return worst(bench.world.from_all(scenario(bench)))

    return Prepared({name: partial(on_all_ranks, scenario) for name, scenario in SCENARIOS.items()})


if __name__ == "__main__":
    serve(JobFolder(Path(sys.argv[1])), prepare)
