"""Whether an ordinary forward and backward pass stays within a plan that was not made for one."""

from fxshard.core.units import format_bytes
from fxshard.cost_model.ordinary_loop import ordinary_loop_peak_bytes
from fxshard.runtime.job import Job


def overrun(job: Job) -> str | None:
    """Return a warning if a rank would overflow in this call and the backward pass that follows it."""
    plan, program, microbatches = job.plan, job.program, job.microbatches(0)
    stage_starts = [stage.start for stage in program.stages]
    if all(start is None for start in stage_starts):  # a module that returns its input
        return None
    sizes = job.sizes_for(microbatches[0])
    peaks = ordinary_loop_peak_bytes(
        plan, program.trace, stage_starts, program.trainable, sizes, len(job.rows), len(microbatches)
    )
    for index, peak_bytes in peaks.items():
        rank = plan.ranks[index]
        if peak_bytes > rank.limit_bytes:
            return (
                f"An ordinary forward and backward pass holds every microbatch at once: GPU {rank.rank} "
                f"would need {format_bytes(peak_bytes)} of {format_bytes(rank.limit_bytes)}. "
                "Call train_step(), or plan with mode='train' and loop='backward'."
            )
    return None
