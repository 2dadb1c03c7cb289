"""When each stage computes, from the same simulation that gives a plan's step time."""

from dataclasses import dataclass

from fxshard.core.plan import Plan
from fxshard.core.schedule import Backward, Forward
from fxshard.core.simulator import critical_path_seconds
from fxshard.cost_model.step_time import StageSeconds, simulate_step

MAX_ROWS = 16
# Two microbatches for each stage show the steady state. These limit that count, if the plan has more.
MIN_MICROBATCHES = 16
MAX_MICROBATCHES = 48


@dataclass(frozen=True)
class Bar:
    """One pass of one microbatch on a stage."""

    kind: str  # "forward" or "backward"
    microbatch: int
    start_s: float
    stop_s: float


@dataclass(frozen=True)
class Timeline:
    """The passes of a step. What follows them once a step, such as the optimizer's update, is not drawn."""

    rows: dict[int, list[Bar]]  # of all stages, or of some spread evenly from the first to the last
    microbatches: int  # fewer than the plan's where the rest would only repeat the steady state
    seconds: float


def timeline(plan: Plan) -> Timeline:
    microbatches = min(plan.microbatches, max(MIN_MICROBATCHES, 2 * plan.pp), MAX_MICROBATCHES)
    stages = [StageSeconds(stage.forward_seconds, stage.backward_seconds) for stage in plan.stages]
    events = simulate_step(plan.request.workload, stages, microbatches)
    row_count = min(plan.pp, MAX_ROWS)
    rows: dict[int, list[Bar]] = {
        row * (plan.pp - 1) // max(row_count - 1, 1): [] for row in range(row_count)
    }
    for instruction, start_s, stop_s in events:
        if isinstance(instruction, Forward | Backward) and instruction.stage in rows:
            kind = "forward" if isinstance(instruction, Forward) else "backward"
            rows[instruction.stage].append(Bar(kind, instruction.microbatch, start_s, stop_s))
    return Timeline(rows, microbatches, critical_path_seconds(events))
