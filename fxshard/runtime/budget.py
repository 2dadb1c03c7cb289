"""Whether an ordinary forward and backward pass stays within a plan that was not made for one."""

from fxshard.core.units import format_bytes
from fxshard.cost_model.ordinary_loop import ordinary_loop_peak_bytes
from fxshard.runtime.job import Job


def overrun(job: Job) -> str | None:
    """Return a warning if a rank would overflow in this call and the backward pass that follows it."""
    plan = job.plan
    if all(stage.start is None for stage in job.program.stages):  # a module that returns its input
        return None
    for index, peak_bytes in _peaks(job).items():
        rank = plan.ranks[index]
        if peak_bytes > rank.limit_bytes:
            return (
                f"An ordinary forward and backward pass holds every microbatch at once: GPU {rank.rank} "
                f"would need {format_bytes(peak_bytes)} of {format_bytes(rank.limit_bytes)}. "
                "Call train_step(), or plan with mode='train' and loop='backward'."
            )
    return None


def _peaks(job: Job) -> dict[int, int]:
    """Return the peak by rank. Each replica is priced as the first that has its share of the rows."""
    plan, program, peaks = job.plan, job.program, {}
    shares, stage_starts = (
        plan.replica_shares or (1,) * plan.replicas,
        [stage.start for stage in program.stages],
    )
    for share in dict.fromkeys(shares):
        microbatches = job.microbatches(shares.index(share))
        sizes = job.sizes_for(microbatches[0])
        by_rank = ordinary_loop_peak_bytes(
            plan, program.trace, stage_starts, program.trainable, sizes, len(job.rows), len(microbatches)
        )
        for rank, at in plan.pipeline.coordinates.items():
            if shares[at.dp_rank] == share:
                peaks[rank] = by_rank[rank]
    return peaks
