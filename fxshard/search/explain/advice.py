"""What would fit, when nothing does. Every suggestion is planned before it is made."""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from fxshard.core.batch_rows import least_replica_batch
from fxshard.core.choices import MAX_GPUS
from fxshard.core.plan import Advice
from fxshard.core.request import Pins, Request, Workload
from fxshard.core.units import spell_at_least, spell_limits
from fxshard.cost_model.estimate import Estimate
from fxshard.cost_model.optimizer_costs import OPTIMIZERS
from fxshard.frontend.workload import TracedWorkload
from fxshard.search.branch_and_bound import any_that_fits
from fxshard.search.budgets import needs_master_weights
from fxshard.search.configs import MAX_NODES_PARTLY_USED
from fxshard.search.explain.comparison import with_gpus
from fxshard.search.explain.keeping_advice import frozen_weights, higher_zero, least_bytes, offloading
from fxshard.search.space import SearchSpace

log = logging.getLogger("fxshard")

_GPU_COUNTS_TRIED = 24
_CONSECUTIVE_GPU_COUNTS = 12  # after these, the count grows geometrically and in whole nodes
_GPU_COUNT_GROWTH = 1.25
_MIN_SEQ = 16


def advise(
    space: SearchSpace, asked: Request, closest: Estimate, retrace: Callable[[Request], TracedWorkload]
) -> tuple[Advice, ...]:
    """Return changes to the request that was `asked`, each of which is enough to make it fit.

    Those that keep the numbers come first.
    """
    log.info("Nothing fits; looking for what would")
    request = closest.config.request
    keeping_numbers = (
        *higher_zero(space, request),
        *offloading(space, request),
        *_other_pins(space, request),
        *_more_gpus(space, request),
        *_smaller_inputs(space, request),
        *_more_memory(closest),
    )
    changing_numbers = (
        *_smaller_state(space, request, retrace, asked.workload.master_weights),
        *frozen_weights(space.traced, request, retrace),
    )
    marked = (replace(tip, changes_numbers=True) for tip in changing_numbers)
    by_flags: dict[str, Advice] = {}
    for tip in (*keeping_numbers, *marked):
        by_flags.setdefault(tip.flags, tip)
    return tuple(by_flags.values())


def _fits(space: SearchSpace, request: Request, workload: Workload) -> bool:
    return any_that_fits(space, replace(request, workload=workload)) is not None


def _other_pins(space: SearchSpace, request: Request) -> Iterator[Advice]:
    pins = request.pins
    if pins == Pins():
        return
    unpinned = any_that_fits(space, replace(request, pins=Pins()))
    if unpinned is None:
        return
    config = unpinned.config
    fitting = Pins(
        tp=config.tp,
        pp=config.pp,
        dp=config.dp,
        cp=config.cp,
        idle=len(config.idle_ranks),
        microbatches=config.microbatches,
        recompute="full",
        zero=config.zero,
        schedule=config.schedule.name,
        expert_parallel=config.expert_parallel,
        sequence_parallel=config.sequence_parallel,
    )
    changes = {name: new for name, new in vars(fitting).items() if vars(pins)[name] not in (None, new)}
    if "widths" in changes:  # One width takes their place.
        changes["tp"] = config.tp
    if changes and any_that_fits(space, replace(request, pins=replace(pins, **changes))):
        flags = (_flag(name, pin) for name, pin in changes.items() if name != "widths")
        yield Advice("another layout", " ".join(flags))


def _flag(name: str, pin: object) -> str:
    option = name.replace("_", "-")
    if isinstance(pin, bool):
        return f"--{option}" if pin else f"--no-{option}"
    return f"--{option} {pin}"


def _more_gpus(space: SearchSpace, request: Request) -> Iterator[Advice]:
    for gpus in _gpu_counts(space.traced, request):
        larger = with_gpus(request, gpus)
        # Fewer of them have been tried already.
        if any_that_fits(space, replace(larger, pins=replace(larger.pins, idle=larger.pins.idle or 0))):
            limits = larger.cluster.limits_bytes
            memory = f" --memory {spell_limits(limits)}" if len(set(limits)) > 1 else ""
            yield Advice("the fewest GPUs", f"--gpus {gpus}{memory}")
            return


def _gpu_counts(traced: TracedWorkload, request: Request) -> Iterator[int]:
    """Yield the counts worth trying, from the fewest that could hold the weights and their state."""
    cluster, pins, workload = request.cluster, request.pins, request.workload
    usable_bytes = max(cluster.limits_bytes) - cluster.gpu.overhead_bytes
    if usable_bytes <= 0 or (pins.tp and pins.pp and pins.dp):
        return
    resident_bytes = sum(
        least_bytes(weight, name in traced.encodings) for name, weight in traced.weights.items()
    )
    if workload.mode == "train":
        gradient_bytes = sum(traced.weights[name].nbytes({}) for name in traced.trainable)
        resident_bytes += gradient_bytes * (1 + OPTIMIZERS[workload.optimizer].state)
    if request.offload != "none":
        resident_bytes = 0
    pinned_product = math.prod(degree or 1 for degree in (pins.tp, pins.pp, pins.dp, pins.cp))
    gpus = max(cluster.gpus + 1, math.ceil(resident_bytes / usable_bytes))
    for tried in range(_GPU_COUNTS_TRIED):
        gpus = _round_up(gpus, pinned_product)
        if gpus > MAX_GPUS:
            return
        yield gpus
        gpus += 1
        if tried >= _CONSECUTIVE_GPU_COUNTS:
            gpus = _round_up(gpus * _GPU_COUNT_GROWTH, cluster.gpus_per_node)
        elif gpus > MAX_NODES_PARTLY_USED * cluster.gpus_per_node:
            gpus = _round_up(gpus, cluster.gpus_per_node)


def _smaller_inputs(space: SearchSpace, request: Request) -> Iterator[Advice]:
    workload, pins = request.workload, request.pins
    batches = range((pins.dp or 1) * least_replica_batch(workload.mode, pins.microbatches), workload.batch)
    if batch := _largest(batches, lambda batch: _fits(space, request, replace(workload, batch=batch))):
        yield Advice("the largest batch", f"--batch {batch}")
    if space.traced.lengths:
        lengths = range(max(_MIN_SEQ, space.traced.least_seq), workload.seq)
        if seq := _largest(lengths, lambda seq: _fits(space, request, replace(workload, seq=seq))):
            yield Advice("the longest input", f"--seq {seq}")


def _smaller_state(
    space: SearchSpace,
    request: Request,
    retrace: Callable[[Request], TracedWorkload],
    master_weights: bool | None,
) -> Iterator[Advice]:
    """Yield less optimizer state and half precision, or both together if neither is enough.

    `master_weights` is the option as it was given, since half precision changes what is made of it.
    """
    workload = request.workload
    if workload.master_weights and _fits(space, request, replace(workload, master_weights=False)):
        yield Advice("no master weights", "--no-master-weights")
    may_switch_optimizer = workload.mode == "train" and workload.optimizer != "adafactor"
    adafactor_fits = may_switch_optimizer and _fits(space, request, replace(workload, optimizer="adafactor"))
    if adafactor_fits:
        yield Advice("a smaller optimizer", "--optimizer adafactor")
    if not any(weight.dtype in (torch.float32, torch.float64) for weight in space.traced.weights.values()):
        return
    dtype = "bfloat16" if request.cluster.gpu.bf16_flops_per_s else "float16"
    half = replace(workload, dtype=dtype, master_weights=master_weights)
    half_space = SearchSpace(retrace(replace(request, workload=half)), request)
    if master_weights is None:  # float16 is no advice without the master weights that AdamW needs on it
        master_weights = needs_master_weights(half_space.traced, request)
    if _fits(half_space, request, replace(half, master_weights=master_weights)):
        yield Advice("half precision", f"--dtype {dtype}")
    elif (
        may_switch_optimizer
        and not adafactor_fits
        and _fits(half_space, request, replace(half, optimizer="adafactor"))
    ):
        yield Advice("half precision and a smaller optimizer", f"--dtype {dtype} --optimizer adafactor")


def _more_memory(closest: Estimate) -> Iterator[Advice]:
    if (closest.peak_bytes <= closest.config.limits_bytes).all():
        return
    flags = f"--memory {spell_at_least(closest.peak_bytes.max())}"
    if closest.fits_host:
        yield Advice("GPUs with more memory", flags)
    else:
        yield Advice(
            "GPUs and hosts with more memory", f"{flags} --host-memory {spell_at_least(closest.host_bytes)}"
        )


def _largest(numbers: range, fits: Callable[[int], bool]) -> int | None:
    """Return the largest number that fits, given that all below one that fits do too."""
    if not numbers or not fits(numbers[0]):
        return None
    return numbers[bisect_left(numbers[1:], True, key=lambda number: not fits(number))]


def _round_up(number: float, unit: int) -> int:
    return math.ceil(number / unit) * unit
