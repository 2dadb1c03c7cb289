"""Findings on the schedule of a training step."""

from collections.abc import Iterator
from dataclasses import replace

from fxshard.core.pass_orders import ONE_F_ONE_B
from fxshard.core.plan import Finding
from fxshard.core.units import format_seconds
from fxshard.cost_model.estimate import Estimate
from fxshard.cost_model.parallel_config import is_one_f_one_b
from fxshard.search.space import SearchSpace


def schedule_findings(space: SearchSpace, best: Estimate) -> Iterator[Finding]:
    config, pinned = best.config, best.config.request.pins.schedule
    if config.schedule.is_plain:
        if pinned not in (None, ONE_F_ONE_B.name):
            cause = "there is one stage" if is_one_f_one_b(config.workload) else "no train_step is budgeted"
            yield Finding("schedule", f"schedule={pinned} changes nothing, since {cause}.")
    elif config.schedule.splits_backward and not any(each.weight_gradients for each in best.virtual_seconds):
        yield Finding(
            "schedule",
            "schedule=zero-bubble puts no gradient off, and so fills no bubble. It can't for recomputed "
            "blocks, tied weights or experts, nor under ZeRO-2 or 3, offloading or torch_compile.",
        )
    elif best.fits and (plain := space.least_time(replace(config, schedule=ONE_F_ONE_B))):
        yield Finding(
            "schedule",
            f"A step takes {format_seconds(best.step_s)} under the {config.schedule.name} schedule, and "
            f"would take {format_seconds(plain.step_s)} under --schedule 1f1b.",
        )
