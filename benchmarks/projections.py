"""python -m benchmarks.projections

Where it pays to run the projections of one input as one product. Above 1 the one product is faster.
"""

import statistics
import timeit
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

# The input's width, and those of one rank's shards.
PROJECTIONS = {
    "Query, key and value of width 4,096 on 8 ranks": (4096, (512, 128, 128)),
    "The same of width 512 on 2 ranks": (512, (256, 64, 64)),
    "Gate and up of width 512 on 2 ranks": (512, (704, 704)),
}
ROWS = 16, 1024
TURNS = 15


def speedup(apart: Callable[[], object], joined: Callable[[], object]) -> float:
    return statistics.median(
        timeit.timeit(apart, number=1) / timeit.timeit(joined, number=1) for _ in range(TURNS)
    )


def speedups(rows: int, width: int, shard_widths: Sequence[int]) -> tuple[float, float]:
    """Return the gain of the forward pass, which must copy the weights, and that of their gradients."""
    x = torch.randn(rows, width)
    weights = [torch.randn(shard_width, width) for shard_width in shard_widths]
    grads = [torch.randn(rows, shard_width) for shard_width in shard_widths]
    return (
        speedup(lambda: [F.linear(x, weight) for weight in weights], lambda: F.linear(x, torch.cat(weights))),
        speedup(lambda: [grad.T @ x for grad in grads], lambda: torch.cat(grads, 1).T @ x),
    )


def main() -> None:
    torch.set_num_threads(1)
    print("| Projections | Rows | Forward | The weights' gradients |\n|---|--:|--:|--:|")
    for name, (width, shard_widths) in PROJECTIONS.items():
        for rows in ROWS:
            forward, gradients = speedups(rows, width, shard_widths)
            print(f"| {name} | {rows:,} | {forward:.2f} | {gradients:.2f} |")


if __name__ == "__main__":
    main()
