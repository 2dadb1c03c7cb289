"""Whether an ordinary forward and backward pass stays within a plan that was not made for one."""

from dataclasses import replace

import numpy as np

from fxshard.core.units import format_bytes
from fxshard.cost_model.graph_arrays import profile_of
from fxshard.cost_model.node_costs import loads_of
from fxshard.cost_model.segment_costs import Holdings, spans_of
from fxshard.cost_model.stage_costs import Setting, Totals, stage_costs
from fxshard.runtime.job import Job


def overrun(job: Job) -> str | None:
    plan, program, rows = job.plan, job.program, job.microbatches(0)
    request = replace(plan.request, workload=replace(plan.request.workload, mode="train", loop="backward"))
    profile = profile_of(program.trace, plan.tp, program.trainable, request.cluster.gpu)
    loads = loads_of(profile, job.sizes_at(rows[0]), request.cluster)
    starts = {part.start: stage for stage, part in enumerate(program.parts) if part.start is not None}
    none = np.zeros((0, plan.tp))
    recomputed = np.isin(np.arange(profile.block.max() + 1), plan.recomputed)
    spans = spans_of(
        profile,
        loads,
        Holdings(np.zeros((2, 0), int), none, none, none, 0),
        np.array(list(starts)),
        recomputed,
        1,
    )
    outputs = loads.nbytes[profile.flags["output"], 0].sum() * job.rows / (rows[0][1] - rows[0][0])
    setting = Setting(request, plan.tp, plan.pp, plan.dp, len(rows), plan.zero)
    for segment, stage in enumerate(starts.values()):
        needed = stage_costs(setting, spans.pick((segment, segment)), Totals(outputs, 1), stage).peak
        for rank in (rank for rank in plan.ranks if rank.stage == stage):
            memory = rank.memory
            peak = int(needed[rank.rank % plan.tp]) + memory.weights + memory.gradients + memory.optimizer
            if peak > rank.limit_bytes:
                return (
                    "An ordinary forward and backward pass holds every microbatch at once: GPU "
                    f"{rank.rank} would need "
                    f"{format_bytes(peak)} of {format_bytes(rank.limit_bytes)}. Call train_step(), or "
                    "plan with "
                    "mode='train' and loop='backward'."
                )
    return None
