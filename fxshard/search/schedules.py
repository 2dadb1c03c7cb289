"""Which configurations are also tried under the schedules that leave a pipeline less idle than 1F1B."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fxshard.core.pass_orders import ZERO_BUBBLE, PassOrder, interleaved
from fxshard.core.request import Request
from fxshard.cost_model.call_sizes import microbatch_sizes, whole_batch_sizes
from fxshard.cost_model.graph_arrays import unsharded_matmul_seconds
from fxshard.cost_model.parallel_config import ParallelConfig, is_one_f_one_b
from fxshard.cost_model.step_time import STAGE_ERROR
from fxshard.passes.deferral import deferrable_products
from fxshard.search.configs import LAPS, Family
from fxshard.search.space import SearchSpace

# A batch whose products take less on one GPU is bound by Python and launches, which more passes only add to.
_LEAST_BATCH_S = 0.02
_LEAST_DEFERRED_SHARE = 0.25  # of the weights' elements; adapters and the dense part of a mixture are less
_MOST_VIRTUAL_STAGES = 32  # a deeper pipeline takes too long to simulate for each configuration


def fuller_schedules(space: SearchSpace, request: Request) -> list[PassOrder]:
    """Return those that are searched beside 1F1B, the one with the least bubble first."""
    has_pipelines = request.pins.pp != 1 and request.cluster.gpus > 1 and space.divides_batch
    is_open = request.pins.schedule is None and request.offload != "full"
    if not (has_pipelines and is_open and is_one_f_one_b(request.workload)):
        return []
    if request.workload not in space.schedule_traits:
        space.schedule_traits[request.workload] = _is_long(space, request), _defers_much(space)
    is_long, defers_much = space.schedule_traits[request.workload]
    may_defer = defers_much and request.pins.recompute != "full" and not request.torch_compile
    orders = [*map(interleaved, LAPS), *[ZERO_BUBBLE] * may_defer] if is_long else []
    return sorted(orders, key=lambda order: order.bubble_share)


def _is_long(space: SearchSpace, request: Request) -> bool:
    trace, alone = space.microbatch_trace, ParallelConfig.uniform(request, 1, 1, 1, 1, 0)
    sizes = whole_batch_sizes(microbatch_sizes(space.traced, trace, alone))
    return unsharded_matmul_seconds(trace, space.traced.trainable, sizes, space.gpu) >= _LEAST_BATCH_S


def _defers_much(space: SearchSpace) -> bool:
    traced = space.traced
    deferred = {str(each.read.target) for each in deferrable_products(traced.trace.graph.nodes).values()}
    elements = {name: weight.nbytes({}) / weight.dtype.itemsize for name, weight in traced.weights.items()}
    deferred_elements = sum(elements[name] for name in deferred.intersection(traced.trainable))
    return deferred_elements > _LEAST_DEFERRED_SHARE * sum(elements.values())


def fuller_families(family: Family, orders: Sequence[PassOrder]) -> Iterator[Family]:
    """Yield a family under each of these schedules, with the members that can gain by it.

    Their bubble must be more than the error of a stage's time. Interleaving needs a microbatch for each
    stage, and zero-bubble needs weights that are not fetched.
    """
    leanest, pp = family.leanest, family.leanest.pp
    if pp == 1 or leanest.offloads_to_fit:
        return
    for order in orders:
        least = pp if order.laps > 1 else 2
        counts = [n for n in family.microbatch_counts if n >= least and (pp - 1) / (n + pp - 1) > STAGE_ERROR]
        levels = [zero for zero in family.zero_levels if zero < 2 or not order.splits_backward]
        if counts and levels and pp * order.laps <= _MOST_VIRTUAL_STAGES:
            yield Family(replace(leanest, schedule=order, zero=levels[-1]), counts, levels)
