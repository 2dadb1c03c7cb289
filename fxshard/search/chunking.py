"""Decides what runs in chunks of positions.

A large loss always does. MLPs in chunks are run twice, so they have to be needed: a workload with long rows
is searched with them and without, and they are taken where they are better.
"""

import math
from dataclasses import replace

from fxshard.core.graph import BATCH
from fxshard.core.request import Chunking, Request, Workload
from fxshard.cost_model.estimate import TIE, Estimate
from fxshard.cost_model.parallel_config import is_one_f_one_b
from fxshard.frontend.workload import TracedWorkload
from fxshard.passes.chunked_runs import find_runs


def with_loss_in_chunks(traced: TracedWorkload, workload: Workload) -> TracedWorkload:
    """Return a workload whose loss is chunked, if it is that of a `train_step` and is large."""
    is_large = is_one_f_one_b(workload) and _has_long_run(
        traced, Chunking(loss=True), workload, workload.batch
    )
    return replace(traced, chunking=traced.chunking._replace(loss=is_large, trainable=traced.trainable))


def has_long_mlps(traced: TracedWorkload, request: Request, divides_batch: bool) -> bool:
    """Return whether even the smallest microbatch that a request allows has an MLP of several chunks."""
    workload, pins = request.workload, request.pins
    rows = workload.batch
    if divides_batch:
        replicas = pins.replicas(request.cluster.gpus) or request.cluster.gpus
        rows = math.ceil(rows / (replicas * (pins.microbatches or rows)))
    return workload.mode == "train" and _has_long_run(traced, Chunking(mlps=True), workload, rows)


def _has_long_run(traced: TracedWorkload, chunking: Chunking, workload: Workload, rows: int) -> bool:
    sizes = traced.trace.sizes | dict.fromkeys(traced.lengths, workload.seq) | {BATCH: rows}
    chunking = chunking._replace(trainable=traced.trainable)
    return any(run.is_long(sizes) for run in find_runs(traced.trace.graph.nodes, chunking))


def may_gain(request: Request, plain: Estimate) -> bool:
    """Return whether MLPs in chunks are worth a search, given the best layout without them."""
    is_short_of_memory = not plain.fits or bool(plain.recomputed.any()) or bool(plain.offload)
    return is_short_of_memory or request.objective != "comm"


def is_better(request: Request, chunked: Estimate, plain: Estimate) -> bool:
    """Return whether a layout with MLPs in chunks beats one without, under the same margins of memory."""
    if chunked.fits != plain.fits:
        return chunked.fits
    if not plain.fits or request.objective == "memory":
        return chunked.utilisation * TIE < plain.utilisation
    allowed = TIE if request.objective == "time" else max(1 + request.slack, TIE)
    return chunked.step_s * allowed < plain.step_s
