"""Whether a call stays within a plan that was not made for its kind."""

from dataclasses import replace

from fxshard.core.request import Chunking
from fxshard.core.units import format_bytes
from fxshard.cost_model.ordinary_loop import call_peak_bytes
from fxshard.runtime.job import Job, Mode

_WORKLOADS = {
    Mode.NO_GRAD: ("infer", "train_step"),
    Mode.AUTOGRAD: ("train", "backward"),
    Mode.TRAIN_STEP: ("train", "train_step"),
}


def overrun(job: Job) -> str | None:
    """Return what a rank would need, if it would overflow in this call or in the backward pass after it."""
    plan = job.plan
    if all(stage.start is None for stage in job.program.stages):  # a module that returns its input
        return None
    for index, peak_bytes in _peaks(job).items():
        rank = plan.ranks[index]
        if peak_bytes > rank.limit_bytes:
            return (
                f"GPU {rank.rank} would need {format_bytes(peak_bytes)} of {format_bytes(rank.limit_bytes)}"
            )
    return None


def _peaks(job: Job) -> dict[int, int]:
    """Return the peak by rank. Each replica is priced as the first that has its share of the rows."""
    plan, program, peaks = job.plan, job.program, {}
    shares, stage_starts = (
        plan.replica_shares or (1,) * plan.replicas,
        [stage.start for stage in program.stages],
    )
    mode, loop = _WORKLOADS[job.mode]
    workload = replace(plan.request.workload, mode=mode, loop=loop)
    is_loss = {run.reduction is not None for stage in program.stages for run in stage.chunked_runs}
    chunking = Chunking(loss=True in is_loss, mlps=False in is_loss, trainable=frozenset(program.trainable))
    for share in dict.fromkeys(shares):
        microbatches = job.microbatches(shares.index(share))
        sizes = job.sizes_for(microbatches[0])
        by_rank = call_peak_bytes(
            plan,
            program.trace,
            stage_starts,
            program.trainable,
            sizes,
            len(job.rows),
            len(microbatches),
            workload,
            chunking,
        )
        for rank, at in plan.pipeline.coordinates.items():
            if shares[at.dp_rank] == share:
                peaks[rank] = by_rank[rank]
    return peaks
