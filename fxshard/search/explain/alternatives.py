"""The layouts that lost, and why: the runners-up, and the same number of layers on every GPU."""

import re
from dataclasses import replace

import numpy as np

from fxshard.core.graph import info
from fxshard.core.plan import Alternative
from fxshard.core.request import Request
from fxshard.core.units import format_bytes
from fxshard.cost_model.estimate import Estimate
from fxshard.cost_model.parallel_config import Degrees, ParallelConfig
from fxshard.search.branch_and_bound import SearchResult
from fxshard.search.configs import divisors
from fxshard.search.explain.comparison import NOTICEABLE, spell_ratio
from fxshard.search.recomputation import recompute_to_fit
from fxshard.search.space import SearchSpace

_RUNNERS_UP = 3
# A layer is an entry of a numbered list of modules: the path up to its first number, as in `model.layers.3`.
_LAYER_OF_WEIGHT = re.compile(r"(.*?\.)??\d+(?=\.)")
_LAYER_OF_MODULE = re.compile(r"(.*?\.)??\d+(?=\.|$)")


def alternatives(
    space: SearchSpace, result: SearchResult, limits: tuple[int, ...]
) -> tuple[Alternative, ...]:
    """Return the layouts that lost. `limits` are the ranks' own, which the search saw less the headroom."""
    best = result.best
    described = [_describe("runner-up", estimate, best, limits) for estimate in _runners_up(space, result)]
    if even := _even_split(space, best.config.request):
        described.append(_describe("even-split", even, best, limits))
    return tuple(described)


def _runners_up(space: SearchSpace, result: SearchResult) -> list[Estimate]:
    """Return the next best layouts, one for each arrangement. If the search solved too few, solve more."""
    best = result.best
    by_degrees: dict[Degrees, Estimate | None] = {}
    for estimate in (best, *result.others):
        by_degrees.setdefault(estimate.config.degrees, estimate)
    if best.fits:
        for bound in result.bounds:
            if len(by_degrees) > _RUNNERS_UP:
                break
            if bound.config.degrees not in by_degrees:
                by_degrees[bound.config.degrees] = space.least_time(bound.config)
    return [estimate for estimate in by_degrees.values() if estimate and estimate is not best][:_RUNNERS_UP]


def _even_split(space: SearchSpace, request: Request) -> Estimate | None:
    """Price what people do by hand: equal layers on each GPU, one microbatch, and spare GPUs as replicas."""
    gpus = request.cluster.gpus
    layers = {layer[0] for name in space.traced.weights if (layer := _LAYER_OF_WEIGHT.match(name))}
    pp = max((count for count in divisors(gpus) if count <= len(layers)), default=1)
    max_dp = request.workload.batch if space.divides_batch else 1
    if pp == 1 or gpus // pp > max_dp:
        return None
    pins = replace(request.pins, recompute=request.pins.recompute or "none")
    config = ParallelConfig.uniform(
        replace(request, pins=pins), tp=1, pp=pp, dp=gpus // pp, microbatches=1, zero=0
    )
    model = space.pipeline_model(config)
    first_read_of_layer: dict[str, int] = {}
    for read, node in enumerate(model.widest.graph.boundaries.reads):
        if layer := _LAYER_OF_MODULE.match(info(node).module):
            first_read_of_layer.setdefault(layer[0], read)
    layer_starts = list(first_read_of_layer.values())
    if len(layer_starts) < pp:
        return None
    first_reads = (0, *(layer_starts[stage * len(layer_starts) // pp] for stage in range(1, pp)))
    return recompute_to_fit(model, config, first_reads)


def _describe(kind: str, estimate: Estimate, best: Estimate, limits: tuple[int, ...]) -> Alternative:
    config = estimate.config
    peak_bytes = [
        estimate.of_replica(dp_rank).peak_bytes[stage, tp_rank]
        for dp_rank, stage, tp_rank in config.pipeline.coordinates.values()
    ]
    working = list(config.pipeline.coordinates)
    excess = np.subtract(peak_bytes, np.take(limits, working))
    fits = bool(excess.max() <= 0)
    if fits:
        reason = _why_it_lost(estimate, best)
    else:
        reason = f"GPU {working[excess.argmax()]} is {format_bytes(int(excess.max()))} over"
    return Alternative(
        kind=kind,
        tp=config.tp,
        pp=config.pp,
        dp=config.dp,
        microbatches=config.microbatches,
        step_seconds=estimate.step_s,
        comm_bytes=int(estimate.comm_bytes),
        peak_bytes=int(max(peak_bytes)),
        fits=fits,
        reason=reason,
        widths=() if config.has_equal_widths else config.widths,
        idle=len(config.idle_ranks),
        cp=config.cp,
        schedule=config.schedule.name,
    )


def _why_it_lost(estimate: Estimate, best: Estimate) -> str:
    request = best.config.request
    if not estimate.fits:
        return "too little headroom"
    time_ratio = estimate.step_s / best.step_s
    memory_ratio = estimate.utilisation / best.utilisation
    traffic_ratio = estimate.comm_bytes / max(best.comm_bytes, 1)
    if request.objective == "memory" and memory_ratio >= 1 + NOTICEABLE:
        return spell_ratio(memory_ratio, "more memory", "the memory")
    if request.objective == "comm" and traffic_ratio >= 1 + NOTICEABLE and time_ratio <= 1 + request.slack:
        return (
            spell_ratio(traffic_ratio, "more traffic", "the traffic") if best.comm_bytes else "more traffic"
        )
    if time_ratio >= 1 + NOTICEABLE:
        return spell_ratio(time_ratio, "slower", "the time")
    if request.objective == "comm" and traffic_ratio < 1 - NOTICEABLE:
        return "less even stages"
    return "no better"
