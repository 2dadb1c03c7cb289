"""A stage's memory by module, as shares of the figures that `stage_memory` gives.

    weights, cache          each tensor counts for its module
    gradients, optimizer    in proportion to each weight's gradient, and to its state
    activations             one microbatch as it is at the peak, and what the others in flight have saved

The activations that are left are no module's: those that enter and leave the stage, and the gathered outputs.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fxshard.core.graph import info
from fxshard.core.plan import Memory
from fxshard.cost_model.activation_memory import activations_by_position
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.estimate import Estimate
from fxshard.cost_model.keeping.offload import as_mask
from fxshard.cost_model.optimizer_costs import optimizer_bytes
from fxshard.cost_model.pipeline_model import StageKind
from fxshard.cost_model.segments import Segments
from fxshard.cost_model.stage_memory import stage_memory

Shares = dict[str | None, float]  # by a module's path, and under None for no module
ByModule = dict[str | None, int]


class MemoryByModule:
    """Divides the forecast for the ranks of one layout, on the stages of one kind."""

    def __init__(self, kind: StageKind, layout: Estimate) -> None:
        model, config = kind.model, kind.config(layout.config)
        layout = replace(
            layout,
            config=config,
            recomputed=layout.recomputed[kind.blocks],
            offload=kind.offload(layout.offload),
        )
        graph, first_reads = model.graph, np.array(layout.first_reads)
        self._model, self._layout, self._costs = model, layout, model.node_costs(config)
        self._segments = Segments(graph.start_of_read[first_reads], len(graph.nodes))
        self._tables = model.segment_costs(config, first_reads, layout.recomputed, offload=layout.offload)
        self._parameters = model.kept_weights(config, layout.offload).on_device
        if fetching := model.fetching(config, layout.recomputed, layout.offload):
            self._costs = fetching.added_to(self._costs)
        offloaded = as_mask(layout.offload.activations, graph.block_count)
        self._activations = activations_by_position(
            graph, self._costs, self._segments, graph.recomputed_nodes(layout.recomputed), offloaded
        )
        self.node_paths = [info(node).module for node in graph.nodes]
        self._weight_paths = self._find_weight_paths()

    def _find_weight_paths(self) -> list[dict[int, str]]:
        """Return each stage's weights, by row. On a later stage a tied one counts for its reader."""
        graph, first_reads = self._model.graph, self._layout.first_reads
        by_stage: list[dict[int, str]] = [{} for _ in self._layout.stages]
        for row, (name, reads) in enumerate(self._model.parameters.reads.items()):
            for read in reads:
                stage = (np.searchsorted(first_reads, read, "right") - 1) % len(by_stage)
                path = (
                    name.rpartition(".")[0] if read == reads[0] else info(graph.boundaries.reads[read]).module
                )
                by_stage[stage].setdefault(row, path)
        return by_stage

    def of_rank(self, stage: int, tp_rank: int, memory: Memory) -> dict[str, ByModule]:
        """Return each field of a rank's memory but the overhead, in parts that add up to it exactly."""
        parameters, rows = self._parameters, list(self._weight_paths[stage])
        weight_paths = self._weight_paths[stage].values()
        positions = np.flatnonzero(self._segments.of_position % self._layout.config.pp == stage)
        gradients = parameters.gradient_bytes[rows, tp_rank]
        half_gradients = parameters.half_gradient_bytes[rows, tp_rank]
        expert_bytes = parameters.expert_gradient_bytes[rows, tp_rank]
        state, _ = optimizer_bytes(
            self._layout.config,
            gradients,
            np.zeros_like(gradients),
            half_gradients,
            expert_bytes=expert_bytes,
        )
        shares = {
            "weights": _summed(
                [*weight_paths, ""], [*parameters.weight_bytes[rows, tp_rank], parameters.buffer_bytes]
            ),
            "gradients": _summed(weight_paths, gradients),
            "optimizer": _summed(weight_paths, state),
            "activations": self._activation_shares(stage, tp_rank, positions),
            "kv_cache": _summed(self._paths_at(positions), self._costs.cache_bytes[positions, tp_rank]),
        }
        return {part: _divided(getattr(memory, part), of_part) for part, of_part in shares.items()}

    def _paths_at(self, positions: Array) -> list[str]:
        return [self.node_paths[position] for position in positions.tolist()]

    def _activation_shares(self, stage: int, tp_rank: int, positions: Array) -> Shares:
        """Price the stage again without its peak, and without what it saves, to see what each adds."""
        config, run = self._layout.config, self._tables.of_segment(stage)
        if config.schedule.laps > 1:  # which of its laps has the peak is not kept
            return _summed(self._paths_at(positions), self._activations.peak_bytes[positions, tp_rank])
        nothing, output_bytes = np.zeros_like(run.saved_bytes), self._model.batch_output_bytes(config)
        without_peak = replace(run, peak_activation_bytes=nothing)
        total, but_peak, of_no_module = (
            float(stage_memory(config, each, stage, output_bytes).activations[tp_rank])
            for each in (run, without_peak, replace(without_peak, saved_bytes=nothing, deferred=None))
        )
        saved, at_peak = (by_position[positions, tp_rank] for by_position in self._activations)
        by_position = _scaled(at_peak, total - but_peak) + _scaled(saved, but_peak - of_no_module)
        return _summed(self._paths_at(positions), by_position) | {None: of_no_module}


def _summed(paths: Iterable[str], amounts: Sequence[float] | Array) -> Shares:
    sums: Shares = defaultdict(float)
    for path, amount in zip(paths, amounts, strict=True):
        if amount:
            sums[path] += float(amount)
    return sums


def _scaled(amounts: Array, total: float) -> Array:
    return amounts * (total / amounts.sum()) if amounts.any() else amounts


def _divided(nbytes: int, shares: Mapping[str | None, float]) -> ByModule:
    """Divide whole bytes in proportion. What rounding leaves goes to the largest share."""
    if not (total := sum(shares.values())):
        return {None: nbytes}
    parts = {path: int(share * (nbytes / total)) for path, share in shares.items()}
    parts[max(shares, key=shares.__getitem__)] += nbytes - sum(parts.values())
    return parts
