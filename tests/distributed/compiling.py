"""torch.compile under torchrun."""

import torch

from tests.compiling import Noisy, assert_same_step, compiled_graphs
from tests.models import split


def one_compiled_graph(folder):
    """For two ranks. Collectives, dropout and recomputation are in it. A third size compiles nothing."""
    batches = [torch.linspace(-2, 2, 6 * rows).view(rows, 6) for rows in (5, 3, 8)]
    options = {"mode": "train", "tp": 2, "microbatches": 1, "recompute": "full"}
    compiled, eager = (
        split(Noisy(), torch_compile=flag, example_inputs=(batches[0],), **options) for flag in (True, False)
    )
    with compiled_graphs() as graphs:
        for x in batches:
            assert_same_step(compiled, eager, x)
    assert len(graphs) == 2
    assert all("all_reduce" in str(graph) and "checkpoint" in str(graph) for graph in graphs)
