"""One call in progress: its microbatches, what each stage is fed, and the merging of its results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxshard.core.graph import ALL_ROWS, BATCH, FIRST_ROW, aten, results, shape, value
from fxshard.core.plan import Plan
from fxshard.core.sharding import local_shape, sharding_of
from fxshard.core.sizes import concrete, evaluate
from fxshard.passes.microbatch import Merge
from fxshard.passes.microbatch_builder import BatchShard
from fxshard.runtime.program_cache import Program
from fxshard.runtime.world import rank_at

Span = tuple[int, int]  # rows of the batch


def divide(span: Span, parts: int) -> list[Span]:
    """As evenly as can be, the longer ones first, and none empty."""
    start, stop = span
    size, longer = divmod(stop - start, parts)
    edges = [start + i * size + min(i, longer) for i in range(parts + 1)]
    return [(a, b) for a, b in pairwise(edges) if b > a]


@dataclass(eq=False)
class Job:
    plan: Plan
    program: Program
    devices: Mapping[int, torch.device]
    inputs: Sequence[Any]
    sizes: dict[str, int]
    seed: int
    weights: Mapping[int, Mapping[str, Tensor]]
    constants: Mapping[str, Tensor]
    constant: Callable[[Tensor, torch.device], Tensor]
    states: dict[int, dict[str, Tensor]]  # by rank; each is handed over once
    group: Any = None
    _feeds: dict[int, dict[str, Any]] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return self.sizes.get(BATCH, 1)

    def rows_of(self, replica: int) -> Span:
        return divide((0, self.rows), self.plan.dp)[replica] if self.program.divided else (0, self.rows)

    def microbatches(self, replica: int) -> list[Span]:
        return divide(self.rows_of(replica), self.plan.microbatches if self.program.divided else 1)

    def sizes_at(self, rows: Span) -> dict[str, int]:
        return self.sizes | {BATCH: rows[1] - rows[0], FIRST_ROW: rows[0], ALL_ROWS: self.rows}

    def empty(self, node: Node, rows: Span, rank: int) -> Tensor:
        """Room for a rank's part of a node's result."""
        size = concrete(local_shape(shape(node), sharding_of(node), rank % self.plan.tp), self.sizes_at(rows))
        return torch.empty(size, dtype=value(node).dtype, device=self.devices[rank])

    def ranks(self, replica: int, stage: int) -> list[int]:
        return [rank_at(self.plan, replica, stage, member) for member in self.program.members]

    def _fixed(self, stage: int, rank: int) -> dict[str, Any]:
        """What a rank is fed alike in every microbatch."""
        if rank not in self._feeds:
            compiled, device = self.program.stage(stage), self.devices[rank]
            feed = self._feeds[rank] = {"seed": self.seed, "group": self.group, "device": device}
            weights = self.weights[rank]
            for key in compiled.keys:
                kind, _, name = key.partition(":")
                if kind == "weight":
                    feed[key] = weights[name]
                elif kind == "input":
                    feed[key] = self.inputs[int(name)].to(device)
                elif kind == "constant":
                    feed[key] = self.constant(self.constants[name], device)
                elif kind == "callable":
                    feed[key] = compiled.callables[rank % self.plan.tp].get(name)
        return self._feeds[rank]

    def run(self, replica: int, stage: int, rows: Span, received: list[list[Tensor]]) -> list[Any]:
        """A stage on one microbatch. It empties `received`, so that the graphs can free those tensors."""
        sizes = {f"size:{name}": size for name, size in self.sizes_at(rows).items()}
        feeds = []
        for rank, taken in zip(self.ranks(replica, stage), received):
            feeds.append(self._fixed(stage, rank) | sizes | self.states.pop(rank, {}))
            feeds[-1].update((f"received:{i}", x) for i, x in enumerate(taken))
            taken.clear()
        return self.program.stage(stage).run(*feeds)

    def factors(self, result: int, span: Span) -> tuple[int, int, int]:
        """Of the dimension of a result that holds these rows."""
        merge: Any = self.program.merges[result]
        sizes = self.sizes_at((0, 1))
        inner = evaluate(merge.inner, sizes)
        each = evaluate(shape(results(self.program.trace.graph)[result])[merge.dim], sizes)
        return each // max(inner, 1), span[1] - span[0], inner


class Collector:
    """Merges the microbatches' values of one result, for the rows of `span`."""

    def __init__(self, job: Job, result: int, span: Span, device: torch.device) -> None:
        self.job, self.result, self.span, self.device = job, result, span, device
        self.merge = job.program.merges[result]
        self._parts: dict[Span, Tensor] = {}
        self._value: Tensor | None = None

    def add(self, rows: Span, x: Tensor) -> None:
        if rows == self.span or (self._value is None and not isinstance(self.merge, BatchShard)):
            self._value = x.to(self.device)
        elif self.merge is Merge.SUM:
            self._value = self._value + x.to(self.device)  # type: ignore[operator]
        elif isinstance(self.merge, BatchShard):
            dim = self.merge.dim
            x = x.unflatten(dim, self.job.factors(self.result, rows))
            if x.requires_grad:
                self._parts[rows] = x.to(self.device)
                return
            if self._value is None:  # filled as they come, so that they are never held twice
                size = (*x.shape[:dim], *self.job.factors(self.result, self.span), *x.shape[dim + 3 :])
                self._value = torch.zeros(size, dtype=x.dtype, device=self.device).flatten(dim, dim + 2)
            whole = self._value.unflatten(dim, self.job.factors(self.result, self.span))
            aten.copy_(whole.narrow(dim + 1, rows[0] - self.span[0], rows[1] - rows[0]), x)

    def merged(self) -> Tensor:
        if isinstance(self.merge, BatchShard) and self._parts:
            dim = self.merge.dim
            return torch.cat([self._parts[rows] for rows in sorted(self._parts)], dim + 1).flatten(
                dim, dim + 2
            )
        assert self._value is not None
        return self._value


def backward(outputs: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    pairs = [(x, grad) for x, grad in zip(outputs, grads) if grad is not None and x.requires_grad]
    if pairs:
        torch.autograd.backward([x for x, _ in pairs], [grad for _, grad in pairs])
