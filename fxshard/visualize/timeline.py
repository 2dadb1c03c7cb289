"""When each stage computes, from the same simulation that gives a plan's step time."""

from dataclasses import dataclass

from fxshard.core.plan import Plan
from fxshard.core.schedule import Backward, Forward, WeightGradients
from fxshard.core.simulator import Event, critical_path_seconds
from fxshard.cost_model.step_time import StageSeconds, simulate_passes, simulate_step

MAX_ROWS = 16
# Two microbatches for each stage show the steady state. These limit that count, if the plan has more.
MIN_MICROBATCHES = 16
MAX_MICROBATCHES = 48

_KINDS = {Forward: "forward", Backward: "backward", WeightGradients: "gradients"}


@dataclass(frozen=True)
class Bar:
    """One pass of one microbatch on a stage."""

    kind: str  # "forward", "backward", or "gradients" for those of the weights that were put off
    microbatch: int
    start_s: float
    stop_s: float
    lap: int = 0


@dataclass(frozen=True)
class Timeline:
    """The passes of a step. What follows them once a step, such as the optimizer's update, is not drawn."""

    rows: dict[int, list[Bar]]  # of all stages, or of some spread evenly from the first to the last
    microbatches: int  # fewer than the plan's where the rest would only repeat the steady state
    seconds: float


def timeline(plan: Plan) -> Timeline:
    microbatches = min(plan.microbatches, max(MIN_MICROBATCHES, 2 * plan.pp), MAX_MICROBATCHES)
    events = _events(plan, microbatches)
    row_count = min(plan.pp, MAX_ROWS)
    rows: dict[int, list[Bar]] = {
        row * (plan.pp - 1) // max(row_count - 1, 1): [] for row in range(row_count)
    }
    for instruction, start_s, stop_s in events:
        lap, stage = divmod(instruction.stage, plan.pp)
        if isinstance(instruction, Forward | Backward | WeightGradients) and stage in rows:
            rows[stage].append(Bar(_KINDS[type(instruction)], instruction.microbatch, start_s, stop_s, lap))
    return Timeline(rows, microbatches, critical_path_seconds(events))


def _events(plan: Plan, microbatches: int) -> list[Event]:
    if plan.pass_order.is_plain:
        stages = [StageSeconds(stage.forward_seconds, stage.backward_seconds) for stage in plan.stages]
        return simulate_step(plan.request.workload, stages, microbatches)
    passes = [each for lap in zip(*(stage.passes for stage in plan.stages)) for each in lap]
    return simulate_passes(plan.pass_order, passes, [0.0] * plan.pp, microbatches)
