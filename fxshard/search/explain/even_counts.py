"""Which counts of GPUs are even for a workload, and what another count costs beside the nearest of them.

A count is even if it fills several whole nodes, or if it is `dp * tp`, where `dp` divides the batch's rows
and `tp` the heads of every attention, and no tensor group spans nodes. Then every GPU is used alike.
"""

import math
from collections.abc import Iterator

from fxshard.core.choices import MAX_GPUS
from fxshard.core.plan import Finding
from fxshard.core.request import Request
from fxshard.core.units import format_seconds
from fxshard.core.words import counted, listed
from fxshard.cost_model.estimate import Estimate
from fxshard.search.branch_and_bound import any_that_fits, fastest
from fxshard.search.budgets import budgets, search_safest
from fxshard.search.explain.comparison import (
    NOTICEABLE,
    layout_of,
    spell_ratio,
    time_beside,
    with_gpus,
    without_degrees,
)
from fxshard.search.space import SearchSpace


def is_even(space: SearchSpace, request: Request, gpus: int) -> bool:
    node_size = request.cluster.gpus_per_node
    tp = gpus // math.gcd(gpus, request.workload.batch if space.divides_batch else 1)  # the narrowest
    if tp == 1 or (gpus > node_size and gpus % node_size == 0):
        return True
    is_within_nodes = gpus <= node_size or node_size % tp == 0
    return is_within_nodes and bool(space.head_counts) and not _undivided_heads(space, tp)


def _undivided_heads(space: SearchSpace, gpus: int) -> list[int]:
    return [heads for heads in space.head_counts if heads % gpus]


def what_does_not_divide(space: SearchSpace, best: Estimate) -> Finding:
    """Say why the count is not even, and what equal stages on all GPUs would have cost."""
    config, request = best.config, best.config.request
    gpus, node_size = request.cluster.gpus, request.cluster.gpus_per_node
    undivided = []
    if heads := _undivided_heads(space, gpus):
        undivided.append(f"the {counted(max(heads), 'head')}")
    if space.divides_batch:
        undivided.append(f"the batch's {counted(request.workload.batch, 'row')}")
    causes = [f"do not divide {' or '.join(undivided)}"] * bool(undivided)
    if gpus > node_size:
        causes.append(f"are {counted(gpus // node_size, 'node')} of {node_size} and {gpus % node_size} more")
    if causes:
        message = f"{gpus:,} GPUs {', and '.join(causes)}."
    else:
        message = f"The model has neither heads nor independent rows to divide among {gpus:,} GPUs."
    if not config.has_equal_widths:
        on_all = without_degrees(request, idle=0)
        pinned = config if request.pins.has_degrees else None
        if equal := fastest(space, on_all, equal_widths=True, groups_of=pinned):
            message += (
                f" Equal stages on all of them ({layout_of(equal)}) would take {time_beside(equal, best)}."
            )
    return Finding("uneven-count", message)


def cost_beside_even_count(space: SearchSpace, asked: Request, best: Estimate) -> Iterator[Finding]:
    """Compare a layout with that of the nearest even count that fits."""
    gpus, counts = asked.cluster.gpus, _nearest_even_counts(space, asked)
    for even in counts:
        if (rival := _layout_on(space, asked, best, even)) is None:
            continue
        nearest = "The nearest even count" + " that fits" * (even != counts[0])
        speed = rival.step_s / best.step_s
        cost = f", so a step costs {_cost_change(gpus / even / speed)} GPU time"
        message = (
            f"{nearest} is {even:,} ({layout_of(rival)}), at {format_seconds(rival.step_s)} a step. With "
            f"{_count_change(gpus - even)} this plan is {_speed_change(speed)}"
            f"{'' if asked.cluster.is_mixed else cost}."  # the seconds of unlike GPUs do not add up
        )
        if even < gpus and speed < 1 - NOTICEABLE:
            message += f" {_how_to_be_as_fast(asked)}"
        yield Finding("even-count", message.rstrip())
        return


def _nearest_even_counts(space: SearchSpace, request: Request) -> list[int]:
    """Return the even count below and the one above, the nearer first. Of unlike GPUs there are no more."""
    cluster = request.cluster
    below = range(cluster.gpus - 1, 0, -1)
    are_alike = not cluster.is_mixed and len(set(cluster.limits_bytes)) == 1
    above = range(cluster.gpus + 1, MAX_GPUS + 1 if are_alike else 0)
    found = (next((gpus for gpus in side if is_even(space, request, gpus)), 0) for side in (below, above))
    return sorted(filter(None, found), key=lambda gpus: abs(gpus - cluster.gpus))


def _layout_on(space: SearchSpace, asked: Request, best: Estimate, gpus: int) -> Estimate | None:
    """Return what the same options give on another count, if it fits.

    Whoever pins the degrees does not wait for a search, so then only the tensor groups at hand are tried.
    """
    if asked.pins.has_degrees:
        return fastest(space, with_gpus(without_degrees(best.config.request), gpus), groups_of=best.config)
    request = with_gpus(without_degrees(asked), gpus)
    if any_that_fits(space, budgets(space.traced, request)[-1].searched) is None:
        return None
    return search_safest(space, request)[1].best


def _how_to_be_as_fast(asked: Request) -> str:
    """Say what lets the search leave the extra GPUs idle, where they only slow a step down."""
    changes = ["--objective time"] * (asked.objective != "time")
    if asked.pins.has_degrees or asked.pins.idle is not None:
        changes.append("no pinned degrees or idle GPUs")
    return f"With {listed(changes)}, more GPUs are never slower." if changes else ""


def _count_change(gpus: int) -> str:
    return f"{counted(abs(gpus), 'GPU')} {'more' if gpus > 0 else 'fewer'}"


def _cost_change(ratio: float) -> str:
    if abs(ratio - 1) < NOTICEABLE:
        return "the same"
    return spell_ratio(ratio, "more", "the") if ratio > 1 else f"{1 - ratio:.0%} less"


def _speed_change(speed: float) -> str:
    if abs(speed - 1) < NOTICEABLE:
        return "just as fast"
    if speed > 1:
        return spell_ratio(speed, "faster", "as fast")
    return spell_ratio(1 / speed, "slower", "as slow")
