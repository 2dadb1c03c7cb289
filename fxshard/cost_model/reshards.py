"""What it costs to cross a boundary between stages of different widths.

Each element leaves the sending stage once. So of `n` bytes, each of `a` senders sends `n / a`, and each of
`b` receivers gets `n / b` and passes it on to the other `b - 1`. Gradients go back in the same way.
"""

from typing import NamedTuple

import numpy as np

from fxshard.cost_model.arrays import Array
from fxshard.cost_model.graph_arrays import GraphArrays
from fxshard.cost_model.node_costs import NodeCosts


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
