"""Moves rows of a cache entry between replicas. Only those that another replica needs are sent, each once."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from fxshard.core.plan import Plan
from fxshard.runtime.torchrun.peers import THE_CALL, Peers
from fxshard.runtime.torchrun.transfers import exchange

Shards = dict[int, Tensor]  # by rank


class _Search(threading.local):
    beams = 1  # in this thread's `generate`, rows are reordered only within groups of so many


@dataclass(frozen=True, eq=False)
class Replicas:
    """The replicas of one split model, as its cache's handles reach them."""

    plan: Plan
    devices: Mapping[int, torch.device]  # of this process's ranks
    group: dist.ProcessGroup | None  # this rank's replicas, under torchrun
    peers: Peers | None  # under torchrun
    search: _Search = field(default_factory=_Search)

    def dp_rank(self, rank: int) -> int:
        return self.plan.pipeline.coordinates[rank].dp_rank

    def agree_on(self, chosen: Sequence[int]) -> None:
        """Raise unless all ranks have come to choose these rows. Each works out by itself what it is sent."""
        if self.peers is not None:
            self.peers.meet({THE_CALL: "choosing rows of a cache", "the rows": str(list(chosen))})

    def moved(self, shards: Shards, held: Sequence[range], wanted: Sequence[Sequence[int]]) -> Shards:
        """Return an entry's shards with the `wanted` rows, given those that are `held`. Both are by replica.

        In one process a replica that only repeats the one before holds nothing, and is not in `wanted`.
        """
        coordinates, result = self.plan.pipeline.coordinates, {}
        sources = [_by_source(rows, held, dp_rank) for dp_rank, rows in enumerate(wanted)]
        for stage, tp_rank in {coordinates[rank][1:] for rank in shards}:
            ranks = self.plan.pipeline.meshes[stage].replica_group(tp_rank)
            for dp_rank, parts in self._exchanged(shards, ranks, held, sources).items():
                pooled = [row for rows in sources[dp_rank].values() for row in rows]
                place = {row: i for i, row in enumerate(pooled)}
                pool = parts[0] if len(parts) == 1 else torch.cat(parts)
                result[ranks[dp_rank]] = _rows_of(pool, [place[row] for row in wanted[dp_rank]])
        return result

    def _exchanged(
        self,
        shards: Shards,
        ranks: Sequence[int],
        held: Sequence[range],
        sources: Sequence[Mapping[int, list[int]]],
    ) -> dict[int, list[Tensor]]:
        """Return the rows that each of this process's replicas gets from each of its sources."""
        parts: dict[int, list[Tensor]] = {}
        transfers = []
        for receiver, by_source in zip(ranks, sources):
            for source, rows in by_source.items():
                sender = ranks[source]
                if sender in self.devices:
                    part = _rows_of(shards[sender], [row - held[source].start for row in rows])
                    if receiver not in self.devices:
                        transfers.append(dist.P2POp(dist.isend, part.contiguous(), receiver, self.group))
                        continue
                    part = part if sender == receiver else part.to(self.devices[receiver])
                elif receiver in self.devices:
                    part = shards[receiver].new_empty(len(rows), *shards[receiver].shape[1:])
                    transfers.append(dist.P2POp(dist.irecv, part, sender, self.group))
                else:
                    continue
                parts.setdefault(self.dp_rank(receiver), []).append(part)
        if self.peers is not None:
            with self.peers.watchdog.call():
                exchange(transfers, self.peers.watchdog)
        return parts

    def holding(self, rows: Sequence[range]) -> Sequence[range]:
        """Return the rows of the replicas that hold any. Under torchrun those that repeat another's do."""
        return list(dict.fromkeys(rows)) if self.group is None else rows


def _by_source(rows: Sequence[int], held: Sequence[range], dp_rank: int) -> dict[int, list[int]]:
    """Return the distinct rows that a replica takes from each replica. It prefers its own."""
    candidates = sorted(range(len(held)), key=lambda source: source != dp_rank)
    by_source: dict[int, list[int]] = {}
    for row in sorted(set(rows)):
        by_source.setdefault(next(source for source in candidates if row in held[source]), []).append(row)
    return by_source or {candidates[0]: []}


def _rows_of(x: Tensor, rows: list[int]) -> Tensor:
    if rows == list(range(len(x))):
        return x
    return x.index_select(0, torch.tensor(rows, dtype=torch.long, device=x.device))
