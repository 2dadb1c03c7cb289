"""Says how a layout divides a mixture's experts, and what the other ways would take on the same GPUs."""

from collections.abc import Iterator
from dataclasses import replace

from fxshard.core.expert_parallel import BUDGETED_IMBALANCE
from fxshard.core.plan import Finding
from fxshard.core.units import format_bytes
from fxshard.cost_model.estimate import Estimate
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.search.branch_and_bound import fastest_like
from fxshard.search.configs import expert_choices, may_divide_weights
from fxshard.search.explain.comparison import time_beside
from fxshard.search.space import SearchSpace


def expert_findings(space: SearchSpace, best: Estimate) -> Iterator[Finding]:
    config = best.config
    if config.request.pins.expert_parallel and not config.expert_parallel:
        cause = space.why_experts_stay or "there is one replica"
        yield Finding("nothing-divided", f"expert_parallel divides nothing, since {cause}.")
    sentences = [f"{_capitalised(way)}." for way in _ways(space, config)] if space.has_experts else []
    if sentences and best.fits:
        sentences += _other_ways(space, best)
    if sentences:
        yield Finding("experts", " ".join(sentences))
    if config.expert_parallel:
        yield Finding(
            "uneven-routing",
            f"A GPU's memory is budgeted for {BUDGETED_IMBALANCE} times its even share of the tokens that "
            "are routed to experts. No token is dropped, so a router that is more uneven needs more.",
        )


def _ways(space: SearchSpace, config: ParallelConfig) -> Iterator[str]:
    if space.traits(config.request).has_two_expert_shardings and config.tp > 1:
        yield f"a tensor group's GPUs each have {_in_tensor_group(config)}"
    if config.replicas == 1:
        return
    if config.expert_parallel:
        replicas = config.replicas
        yield f"the {replicas} replicas divide the experts, and an all-to-all sends each token to its own"
    elif config.zero == 3:
        yield "the replicas gather the experts for each use, under ZeRO-3"
    else:
        yield "every replica has all experts"


def _in_tensor_group(config: ParallelConfig) -> str:
    return "whole experts" if config.whole_experts else "a slice of every expert"


def _other_ways(space: SearchSpace, best: Estimate) -> Iterator[str]:
    """Yield a sentence on each way that differs in one choice, and that the pins allow."""
    config, request = best.config, best.config.request
    allowed = expert_choices(request, space.traits(request), config.degrees)
    zero = min(config.zero, 1) if request.pins.zero is None and config.zero == 3 else config.zero
    resharded = replace(config, whole_experts=not config.whole_experts)
    rivals = {f"with {_in_tensor_group(resharded)}": resharded}
    if config.replicas > 1:
        rivals["with an all-to-all"] = replace(config, expert_parallel=True)
        if zero != 3:
            rivals["with all experts in every replica"] = replace(config, expert_parallel=False, zero=zero)
        if request.pins.zero == 3 or may_divide_weights(request):
            rivals["under ZeRO-3"] = replace(config, expert_parallel=False, zero=3)
    subject = "the same stages and replicas"
    for name, rival in rivals.items():
        if rival == config or (rival.whole_experts, rival.expert_parallel) not in allowed:
            continue
        if layout := fastest_like(space, rival):
            sent, sent_by_best = format_bytes(layout.comm_bytes), format_bytes(best.comm_bytes)
            traffic = f", and send {sent} against {sent_by_best}" if sent != sent_by_best else ""
            yield f"{_capitalised(name)} {subject} would take {time_beside(layout, best)}{traffic}."
        else:
            yield f"{_capitalised(name)} {subject} do not fit."
        subject = "they"


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]
