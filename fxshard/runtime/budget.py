"""Whether an ordinary forward and backward pass stays within a plan that was not made for one."""

from collections.abc import Collection, Sequence

from fxshard.core.graph import Trace
from fxshard.core.plan import Plan
from fxshard.core.sizes import Sizes
from fxshard.core.units import format_bytes
from fxshard.cost_model.model import ordinary_loop_peak_bytes


def overrun(
    plan: Plan,
    trace: Trace,
    stage_starts: Sequence[int | None],
    trainable: Collection[str],
    sizes: Sizes,
    rows: int,
    microbatches: int,
) -> str | None:
    """Return a warning if a rank would overflow. The arguments are `ordinary_loop_peak_bytes`'s."""
    peaks = ordinary_loop_peak_bytes(plan, trace, stage_starts, trainable, sizes, rows, microbatches)
    for rank, peak_bytes in zip(plan.ranks, peaks):
        if peak_bytes > rank.limit_bytes:
            return (
                f"An ordinary forward and backward pass holds every microbatch at once: GPU {rank.rank} "
                f"would need {format_bytes(peak_bytes)} of {format_bytes(rank.limit_bytes)}. "
                "Call train_step(), or plan with mode='train' and loop='backward'."
            )
    return None
