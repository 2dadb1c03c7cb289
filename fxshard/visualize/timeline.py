"""When each stage computes, replayed from the schedule and the stages' times."""

from dataclasses import dataclass

from fxshard.core.plan import Plan
from fxshard.runtime.backends.actions import Action, in_dependency_order

MAX_ROWS = 16
MAX_MICROBATCHES = 48


@dataclass(frozen=True)
class Span:
    kind: str  # "forward" or "backward"
    microbatch: int
    start_s: float
    stop_s: float


@dataclass(frozen=True)
class Timeline:
    rows: dict[int, list[Span]]  # of all stages, or of some spread evenly from the first to the last
    microbatches: int  # fewer than the plan's where the rest would only repeat the steady middle
    seconds: float


def timeline(plan: Plan) -> Timeline:
    microbatches = min(plan.microbatches, max(16, 2 * plan.pp), MAX_MICROBATCHES)
    spans: list[list[Span]] = [[] for _ in plan.stages]
    finished: dict[tuple[int, Action], float] = {}
    for stage, action in _order(plan, microbatches):
        forward = action.kind == "forward"
        arrives = finished.get((stage - 1 if forward else stage + 1, action), 0.0)
        start = max(arrives, spans[stage][-1].stop_s if spans[stage] else 0.0)
        seconds = plan.stages[stage].forward_seconds if forward else plan.stages[stage].backward_seconds
        finished[stage, action] = start + seconds
        spans[stage].append(Span(action.kind, action.microbatch, start, start + seconds))
    count = min(plan.pp, MAX_ROWS)
    shown = [row * (plan.pp - 1) // max(count - 1, 1) for row in range(count)]
    return Timeline({stage: spans[stage] for stage in shown}, microbatches, max(finished.values()))


def _order(plan: Plan, microbatches: int) -> list[tuple[int, Action]]:
    if plan.mode == "train" and plan.request.workload.loop == "train_step":
        return in_dependency_order(plan.pp, microbatches)
    order = in_dependency_order(plan.pp, microbatches, backward=False)
    if plan.mode == "train":  # loss.backward() starts only when every forward pass is done
        order += [(stage, Action("backward", action.microbatch)) for stage, action in reversed(order)]
    return order
