"""Merges the microbatches' values of a result into the value for all their rows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fxshard.core.graph import shape
from fxshard.core.sharding import BatchShard
from fxshard.core.sizes import evaluate
from fxshard.passes.microbatch import Merge
from fxshard.runtime.job import Job


def batch_dim_sizes(job: Job, result: int, rows: range) -> tuple[int, int, int]:
    """Return the sizes (outer, rows, inner) that make up the dimension of a result which has the rows."""
    merge = job.program.merges[result]
    assert isinstance(merge, BatchShard)
    one_row = job.sizes_for(range(1))
    inner = evaluate(merge.inner, one_row)
    for_each_row = evaluate(shape(job.program.results[result])[merge.dim], one_row)
    return for_each_row // max(inner, 1), len(rows), inner


def microbatch_gradient(job: Job, result: int, grad: Tensor, dp_rank: int, rows: range) -> Tensor:
    """Return the gradient of one microbatch's value of a result, given that of the whole batch's."""
    merge = job.program.merges[result]
    if isinstance(merge, BatchShard):
        by_row = grad.unflatten(merge.dim, batch_dim_sizes(job, result, job.rows))
        return by_row.narrow(merge.dim + 1, rows.start, len(rows)).flatten(merge.dim, merge.dim + 2)
    # Of a value that all have alike, the copy of the first replica or context group counts.
    is_first = dp_rank < job.program.cp and rows.start == 0
    return grad if merge is Merge.SUM or is_first else grad.new_zeros(()).expand_as(grad)


class CacheMerger:
    """Collects the ranks' shards of cache entries, as the microbatches produce their rows."""

    def __init__(self) -> None:
        self._first: dict[int, dict[int, Tensor]] = defaultdict(dict)  # by result and rank
        self._later: dict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def add(self, rank: int, outputs: Sequence[Tensor], entries: Iterable[tuple[int, int]]) -> None:
        """Take some of a rank's outputs. `entries` has each one's position, and the result that it is."""
        for position, result in entries:
            if rank in self._first[result]:
                self._later[result, rank].append(outputs[position])
            else:
                self._first[result][rank] = outputs[position]

    def take(self) -> dict[int, dict[int, Tensor]]:
        """Return the shards by result and rank, and keep none. Only one at a time is held twice."""
        shards, self._first = self._first, defaultdict(dict)
        for result, rank in list(self._later):
            shards[result][rank] = torch.cat([shards[result][rank], *self._later.pop((result, rank))])
        return dict(shards)


class Merger:
    """Collects one result for `rows` on one device, as the microbatches produce it."""

    def __init__(self, job: Job, result: int, rows: range, device: torch.device) -> None:
        self.job, self.result, self.rows, self.device = job, result, rows, device
        self.merge = job.program.merges[result]
        self._shards_with_grad: dict[int, Tensor] = {}  # by their first rows
        self._value: Tensor | None = None

    def add(self, rows: range, x: Tensor) -> None:
        if isinstance(self.merge, BatchShard) and rows != self.rows:
            self._add_rows(rows, x, self.merge.dim)
        elif self._value is None:
            self._value = x.to(self.device)
        elif self.merge is Merge.SUM:
            self._value = self._value + x.to(self.device)

    def _add_rows(self, rows: range, x: Tensor, dim: int) -> None:
        x = x.unflatten(dim, batch_dim_sizes(self.job, self.result, rows))
        if x.requires_grad:
            self._shards_with_grad[rows.start] = x.to(self.device)
            return
        # The whole is filled as the shards come, so that they are never held twice.
        dim_sizes = batch_dim_sizes(self.job, self.result, self.rows)
        if self._value is None:
            size = (*x.shape[:dim], *dim_sizes, *x.shape[dim + 3 :])
            self._value = torch.zeros(size, dtype=x.dtype, device=self.device).flatten(dim, dim + 2)
        place = self._value.unflatten(dim, dim_sizes).narrow(dim + 1, rows.start - self.rows.start, len(rows))
        place.copy_(x)

    def merged(self) -> Tensor:
        if isinstance(self.merge, BatchShard) and self._shards_with_grad:
            shards, dim = [shard for _, shard in sorted(self._shards_with_grad.items())], self.merge.dim
            return torch.cat(shards, dim + 1).flatten(dim, dim + 2)
        assert self._value is not None
        return self._value
