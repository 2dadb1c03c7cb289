"""A stage of the interleaved schedule, from the costs of the run that it has in each lap.

Its time and traffic are the sums over its laps. Its activations come from a walk along its stream, which at
each pass counts for each lap the microbatches in flight, and the buffers of the transfers under way.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from enum import IntEnum
from functools import lru_cache, reduce
from operator import add

import numpy as np

from fxshard.core.pass_orders import PassOrder
from fxshard.core.schedule import Backward, Forward, Payload, Receive, Send, Start, Wait
from fxshard.cost_model.arrays import Array, Uses
from fxshard.cost_model.keeping.weights import KeptWeights
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.reshards import Reshards
from fxshard.cost_model.segment_costs import KeptCosts, SegmentCosts, parameter_tables, tied_traffic
from fxshard.cost_model.segments import Segments
from fxshard.cost_model.stage_costs import StageCosts, pass_costs, stage_costs
from fxshard.cost_model.step_time import simulated_microbatches

_TABLES = {field.name for field in fields(SegmentCosts)} - {"kept", "deferred"}
_OF_ONE_LAP = {name for name in _TABLES if name.startswith(("inbound", "outbound", "saved"))}


class Held(IntEnum):
    """What a stage can have several of, for each of its laps."""

    IN_FLIGHT = 0  # microbatches
    ARRIVING_ACTIVATIONS = 1
    ARRIVING_GRADIENTS = 2  # with that of the running backward pass
    LEAVING_GRADIENTS = 3
    RUNNING = 4  # passes, of which there is one


@lru_cache(maxsize=1024)
def holdings(order: PassOrder, stage: int, stages: int, microbatches: int) -> Array:
    """Return the counts by [state, `Held`, lap], for each different state in which a stage runs a pass."""
    counts, states = [[0] * order.laps for _ in Held], set()
    leaving: list[list[int]] = [[]]  # the laps of the gradients that each unfinished batch sends
    for instruction in order.train_step(stage, stages, microbatches):
        lap = instruction.stage // stages
        match instruction:
            case Receive(payload=payload):
                is_forward = payload is Payload.ACTIVATIONS
                counts[Held.ARRIVING_ACTIVATIONS if is_forward else Held.ARRIVING_GRADIENTS][lap] += 1
            case Send(payload=Payload.GRADIENTS):
                leaving[-1].append(lap)
                counts[Held.LEAVING_GRADIENTS][lap] += 1
            case Start():
                leaving.append([])
            case Wait(pending=pending):
                while len(leaving) > pending + 1:
                    for finished in leaving.pop(0):
                        counts[Held.LEAVING_GRADIENTS][finished] -= 1
            case Forward() | Backward():
                if isinstance(instruction, Forward):
                    counts[Held.IN_FLIGHT][lap] += 1
                    counts[Held.ARRIVING_ACTIVATIONS][lap] -= instruction.stage > 0
                counts[Held.RUNNING] = [int(each == lap) for each in range(order.laps)]
                states.add(tuple(map(tuple, counts)))
                if isinstance(instruction, Backward):
                    counts[Held.IN_FLIGHT][lap] -= 1
                    counts[Held.ARRIVING_GRADIENTS][lap] -= instruction.stage < stages * order.laps - 1
    return np.array(list(states))


def weights_by_stage(config: ParallelConfig, kept: KeptWeights, virtual: Segments) -> dict[str, Array]:
    """Return the tables of weights with the stages as segments. What two laps of one share counts once."""
    stages, uses = Segments(np.arange(config.pp), config.pp), kept.shards.uses
    uses = Uses(uses.item, virtual.of_position[uses.position] % config.pp)
    replicas = 1 if config.divides_weights else config.replicas  # all copies of a piece are in one replica
    return parameter_tables(replace(kept.on_device, uses=uses), stages, None)._asdict() | {
        "tied_traffic_bytes": tied_traffic(stages, replace(kept.owners, uses=uses), replicas, None)
    }


def interleaved_stage_costs(
    config: ParallelConfig,
    stage: int,
    runs: Sequence[SegmentCosts],
    reshards: Sequence[Reshards | None],
    weights: dict[str, Array],
    batch_output_bytes: float,
) -> StageCosts:
    """Return a stage's costs from those of each lap's run, and from its weights' by tp_rank."""
    laps = tuple(
        pass_costs(config, run, lap * config.pp + stage, around)
        for lap, (run, around) in enumerate(zip(runs, reshards, strict=True))
    )
    return replace(
        stage_costs(config, _as_one_run(config, stage, runs, weights), stage, batch_output_bytes),
        forward_s=reduce(add, (lap.forward_s for lap in laps)),
        backward_s=reduce(add, (lap.backward_s for lap in laps)),
        sent_bytes_per_microbatch=reduce(add, (lap.sent_bytes for lap in laps)),
        laps=laps,
    )


def _as_one_run(
    config: ParallelConfig, stage: int, runs: Sequence[SegmentCosts], weights: dict[str, Array]
) -> SegmentCosts:
    """Return a run without boundaries that saves nothing, and whose peak has all of the activations."""
    totals = dict.fromkeys(_OF_ONE_LAP, np.zeros(runs[0].saved_bytes.shape)) | weights
    for name in _TABLES - totals.keys():
        totals[name] = reduce(add, (getattr(run, name) for run in runs))
    totals["peak_activation_bytes"] = _peak_activations(config, stage, runs)
    # Only the last pass can hide the sum of the gradients.
    totals["backward_s"] = runs[0].backward_s
    if not (kept := [run.kept for run in runs if run.kept]):
        return SegmentCosts(**totals, kept=None, deferred=None)
    largest = np.max([each.host_largest_gradient_bytes for each in kept], 0)
    summed = KeptCosts(*np.sum(kept, 0))._replace(host_largest_gradient_bytes=largest)
    return SegmentCosts(**totals, kept=summed, deferred=None)


def _peak_activations(config: ParallelConfig, stage: int, runs: Sequence[SegmentCosts]) -> Array:
    bytes_of_one = {
        Held.IN_FLIGHT: [run.saved_bytes + run.inbound_bytes + run.outbound_bytes for run in runs],
        Held.ARRIVING_ACTIVATIONS: [run.inbound_bytes for run in runs],
        Held.ARRIVING_GRADIENTS: [run.outbound_gradient_bytes for run in runs],
        Held.LEAVING_GRADIENTS: [run.inbound_gradient_bytes for run in runs],
        Held.RUNNING: [run.peak_activation_bytes - run.saved_bytes for run in runs],
    }
    microbatches = simulated_microbatches(config.pp, config.microbatches)
    counts = holdings(config.schedule, stage, config.pp, microbatches)
    return np.asarray(np.einsum("shl,hlr->sr", counts, [bytes_of_one[held] for held in Held]).max(0))
