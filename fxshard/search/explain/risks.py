"""Findings on what may go wrong in a run: margins of memory that gave way, and training in half precision."""

from collections.abc import Iterator, Sequence

import torch

from fxshard.core.plan import Finding, Rank
from fxshard.core.request import Request, Workload
from fxshard.core.units import format_bytes
from fxshard.cost_model.parameter_bytes import HALF_PRECISION
from fxshard.frontend.workload import TracedWorkload
from fxshard.search.budgets import Budget, needs_master_weights, trained_dtypes


def risks(traced: TracedWorkload, asked: Request, budget: Budget, ranks: Sequence[Rank]) -> Iterator[Finding]:
    """Yield the risks of a layout that was searched under `budget`, for the request that was `asked`."""
    if all(rank.peak_bytes <= rank.limit_bytes for rank in ranks):
        yield from _memory_in_use(asked, ranks)
        yield from _tight_memory(budget, ranks)
    if not budget.request.workload.master_weights:
        yield from _half_precision_state(traced, asked)
    workload = asked.workload
    has_float16_weights = any(weight.dtype == torch.float16 for weight in traced.weights.values())
    if workload.mode == "train" and (workload.autocast == "float16" or has_float16_weights):
        yield Finding("loss-scale", f"Small gradients vanish in float16. {loss_scale_advice(workload)}")


def loss_scale_advice(workload: Workload) -> str:
    if workload.loop == "train_step":
        call = "model.train_step(**batch, scaler=scaler)"
    else:
        call = "scaler.scale(loss).backward()"
    return f"Scale the loss with a stock torch.amp.GradScaler: {call}."


def _memory_in_use(asked: Request, ranks: Sequence[Rank]) -> Iterator[Finding]:
    free_bytes = asked.cluster.limits_bytes
    worst = max(ranks, key=lambda rank: rank.peak_bytes - free_bytes[rank.rank])
    if worst.peak_bytes > free_bytes[worst.rank]:
        yield Finding(
            "memory-in-use",
            f"Nothing fits in the memory that is free, so the plan counts on whole devices: rank "
            f"{worst.rank} needs {format_bytes(worst.peak_bytes)}, and "
            f"{format_bytes(free_bytes[worst.rank])} is free for it. Free the rest, give each rank its own "
            "device, or make smaller calls than those planned.",
        )


def _tight_memory(budget: Budget, ranks: Sequence[Rank]) -> Iterator[Finding]:
    request = budget.request
    safer = "another objective" if budget.is_for_speed else "more GPUs"
    remedy = f"It may run out of memory; a smaller batch or {safer} would be safer."
    if not budget.counts_all_communicators:
        yield Finding(
            "tight-memory",
            "It fits only with no headroom, and with NCCL's buffers budgeted for one process group. Under "
            f"torchrun each further one takes about {format_bytes(request.cluster.gpu.communicator_bytes)}. "
            f"{remedy}",
        )
    elif not budget.keeps_headroom:
        fullest = max(ranks, key=lambda rank: rank.peak_bytes / rank.limit_bytes)
        yield Finding(
            "tight-memory",
            f"Nothing {'as fast ' * budget.is_for_speed}fits with {request.headroom * 100:g}% of the memory "
            f"left free: GPU {fullest.rank} has "
            f"{format_bytes(fullest.limit_bytes - fullest.peak_bytes)} to spare. {remedy}",
        )


def _half_precision_state(traced: TracedWorkload, asked: Request) -> Iterator[Finding]:
    if needs_master_weights(traced, asked):
        cause = "are off" if asked.workload.master_weights is False else "do not fit"
        yield Finding(
            "half-precision-optimizer",
            f"Master weights {cause}, and AdamW on float16 weights gives NaN without them. Make room for "
            "--master-weights, or use --dtype bfloat16 or another optimizer.",
        )
    elif trained_dtypes(traced, asked).intersection(HALF_PRECISION):
        yield Finding(
            "half-precision-optimizer",
            "The optimizer updates half-precision weights directly, so small updates are rounded away. "
            "--master-weights keeps float32 weights and state behind them, for more memory.",
        )
