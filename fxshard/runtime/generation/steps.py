"""Decides how a step of generation, or another call with a cache, is divided.

Each replica gets whole prompts with all their beams, so that reordering beams moves nothing between replicas.
A prefill goes through the pipeline in microbatches of rows or, if it has too few, in chunks of positions. A
call that goes on from a cache is one microbatch: the pipeline drains at each token anyway.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxshard.core.batch_rows import divide, replica_rows
from fxshard.core.graph import BATCH, Trace
from fxshard.core.plan import Plan
from fxshard.core.sizes import Sizes
from fxshard.passes.chunks import LEAST_CHUNK_LENGTH, divide_positions
from fxshard.passes.microbatch import Merge, batch_coupling, divide_batch
from fxshard.runtime.division import Division, warning_of_coupling
from fxshard.runtime.generation.masks import masks_allow_chunks


class Generating(NamedTuple):
    """What a call within `generate` knows of it."""

    beams: int  # how many consecutive rows belong to one prompt
    device: torch.device  # on which masks are checked


class Step(NamedTuple):
    """A call without gradients, within `generate` or with a cache."""

    trace: Trace
    sizes: Sizes
    inputs: Sequence[Any]
    constants: Mapping[str, Tensor]
    has_cache: bool  # as an encoder's call has not
    reads_cache: bool


def divide_step(
    plan: Plan, step: Step, generating: Generating | None, warn: Callable[[str], None]
) -> tuple[Trace, Division]:
    """Return the trace to lower, which is the step's own or that of a chunk, and how the call is divided."""
    count = step.sizes.get(BATCH, 1)
    rows = prompt_rows(plan, count, generating.beams if generating and step.has_cache else 1)
    division = Division(rows, 1 if step.reads_cache else min(plan.microbatches, max(map(len, rows))))
    if division.working_replicas > 1 or division.microbatches > 1:
        if coupling := batch_coupling(step.trace):
            warn(warning_of_coupling(coupling))
        # The summands of a replica that repeats another's rows would count twice.
        if coupling or (
            division.working_replicas < plan.replicas and Merge.SUM in divide_batch(step.trace).merges
        ):
            division = Division((range(count),) * plan.replicas)
    if generating and step.has_cache and not step.reads_cache and division.microbatches < plan.microbatches:
        return _in_chunks(plan, step, division, generating.device, warn) or (step.trace, division)
    return step.trace, division


def prompt_rows(plan: Plan, rows: int, together: int) -> tuple[range, ...]:
    """Return each replica's rows, in groups of `together`. Replicas that get none repeat the last one's."""
    together = together if rows % together == 0 else 1
    prompts = range(rows // together)
    if len(prompts) >= plan.replicas:
        groups = list(replica_rows(prompts, plan.replicas, plan.replica_shares))
    else:
        groups = divide(prompts, plan.replicas) + [prompts[-1:]] * (plan.replicas - len(prompts))
    return tuple(range(group.start * together, group.stop * together) for group in groups)


def _in_chunks(
    plan: Plan, step: Step, by_rows: Division, device: torch.device, warn: Callable[[str], None]
) -> tuple[Trace, Division] | None:
    """Return a prefill in chunks, if they are more than its microbatches of rows and give the same numbers.

    Every microbatch reads all weights again, so a call that is smaller than planned gets fewer chunks.
    """
    workload, chunked = plan.request.workload, divide_positions(step.trace)
    if isinstance(chunked, str) or (by_rows.working_replicas > 1 and batch_coupling(chunked.trace)):
        return None
    planned_rows = max(map(len, prompt_rows(plan, workload.batch * workload.beams, workload.beams)))
    length = step.sizes[chunked.length]
    share_of_plan = min(max(map(len, by_rows.rows)) * length / (planned_rows * workload.seq), 1)
    count = min(math.ceil(plan.microbatches * share_of_plan), length // LEAST_CHUNK_LENGTH)
    if count <= by_rows.microbatches:
        return None
    if not masks_allow_chunks(chunked, step.inputs, step.constants, step.sizes, device):
        warn(
            "This prompt is not divided into chunks, and may need more memory than planned: its attention "
            "mask lets a position depend on later ones."
        )
        return None
    return chunked.trace, Division(by_rows.rows, chunks=tuple(divide(range(length), count)))
