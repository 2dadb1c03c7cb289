"""What it costs to cross a boundary between stages of different widths. See `core.cross_mesh`.

Such a boundary is named on the graph of one GPU, so that graph says what crosses. It is priced as whole on
every rank of both sides. That is exact at a *plain* boundary, and the search takes no other if it can.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from fxshard.core.ranges import common, count, merged
from fxshard.cost_model.arrays import Array, live_bytes
from fxshard.cost_model.graph_arrays import GraphArrays
from fxshard.cost_model.node_costs import NodeCosts
from fxshard.cost_model.parameter_bytes import WeightShard


class Crossings(NamedTuple):
    """The unsharded bytes that cross some boundaries, for one microbatch or a whole generation."""

    activation_bytes: Array
    gradient_bytes: Array

    @staticmethod
    def of(unsharded: GraphArrays, costs: NodeCosts) -> "Crossings":
        """Return those before each read, and last those at the graph's end."""
        positions = np.append(unsharded.start_of_read, len(unsharded.nodes))
        return Crossings(
            costs.boundary_traffic_bytes[positions, 0], costs.boundary_gradient_bytes[positions, 0]
        )

    def at(self, reads: Array) -> "Crossings":
        return Crossings(self.activation_bytes[reads], self.gradient_bytes[reads])


class Reshards(NamedTuple):
    """What enters and leaves a run, at each end where the stage beside it has another width."""

    inbound: Crossings
    outbound: Crossings

    @staticmethod
    def around(crossings: Crossings | None, first_reads: Array, next_reads: Array) -> "Reshards | None":
        """`next_reads` are those that follow the runs, or -1 at the graph's end."""
        return None if crossings is None else Reshards(crossings.at(first_reads), crossings.at(next_reads))


def plain_boundaries(unsharded: GraphArrays, graphs: Iterable[GraphArrays]) -> Array:
    """Return a mask of the reads before which each graph sends what the unsharded one does, replicated."""
    is_plain = np.ones(len(unsharded.start_of_read), bool)
    for graph in graphs:
        is_split = graph.flags.crosses_stages & ~graph.flags.crosses_widths_whole
        split_tensors = live_bytes(graph.positions + 1, graph.last_use, is_split[:, None])[
            graph.start_of_read, 0
        ]
        widths = zip(graph.boundaries.widths, unsharded.boundaries.widths)
        is_plain &= (split_tensors == 0) & [width == graph.tp * whole for width, whole in widths]
    return is_plain


def tied_shares(shards: Mapping[int, WeightShard | None], widths: Mapping[int, int]) -> dict[int, Array]:
    """Return by stage how often each rank sends its gradient of a weight on stages of several widths.

    Both arguments are by the stages that hold it. A rank sends every other the indices that both have. If no
    stage shards it, only the first rank of each sends it.
    """
    if not any(shards.values()):
        return {stage: (np.arange(tp) == 0) * (len(widths) - 1.0) for stage, tp in widths.items()}
    whole = merged(span for shard in shards.values() if shard for ranges in shard.ranges for span in ranges)
    held = {stage: shard.ranges if shard else (whole,) for stage, shard in shards.items()}
    everyone = [ranges for by_rank in held.values() for ranges in by_rank]
    return {
        stage: np.array(
            [sum(count(common(own, other)) for other in everyone) / max(count(own), 1) - 1 for own in by_rank]
        )
        for stage, by_rank in held.items()
    }
