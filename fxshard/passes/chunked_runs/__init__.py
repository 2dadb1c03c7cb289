"""The loss and MLPs in chunks of positions, so that their widest tensors never exist for all positions.

A *chunked run* is a part of a graph that treats each position by itself, and has one result. Its nodes stay
in the graph that the tensor group shares, so no other pass knows of it. find.py finds the runs by their ops'
rules, and outline.py makes each one a single call in a rank's graph.
"""

from fxshard.passes.chunked_runs.find import find_runs, outside_losses
from fxshard.passes.chunked_runs.run import ChunkedRun

__all__ = ["ChunkedRun", "find_runs", "outside_losses"]
