"""Runs a layer's experts on the replicas that own them. core/expert_parallel.py has the terms.

    sort the rows by expert | dispatch | the owner's layers of experts | combine | put the rows back in order

A rank's experts are a run, and so are those of each replica within it. Sorted by expert, the rows are
therefore sorted by owner too.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fxshard.core.encoding import sections
from fxshard.core.ops.decoded_weights import EncodedShard, decoded
from fxshard.core.ops.experts import Routing
from fxshard.core.ops.fetching import Bucket, Fetcher, Supply, fetch

# From an owner's `dp_rank`, the expert of each row that it has received, and their operands, to their result.
OwnersWork = Callable[[int, Tensor, Sequence[Tensor]], Tensor]


class Exchange(Protocol):
    """One rank's way to the replicas that own its experts."""

    @property
    def supplies(self) -> Mapping[int, Supply]:
        """What brings each owner in this process its own pieces, by `dp_rank`."""

    def round_trip(
        self, routing: Routing, edges: Sequence[int], operands: Sequence[Tensor], work: OwnersWork
    ) -> Tensor:
        """Have the owners work on the rank's own rows, and return the results in `routing.order`."""


class EncodedPiece(NamedTuple):
    """A replica's bytes of an encoded shard: the scales of its experts, and then their codes."""

    shard: EncodedShard  # those experts, as if they were all of the weight
    code_start: int

    def decoded(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the floats. A shard's sections are aligned, and those of a piece need not be."""
        layout = sections(*self.shard)
        if (self.code_start, len(data)) != (layout.starts[-1], layout.total_bytes):
            scales, codes = data[: layout.scale_bytes], data[self.code_start :][: layout.code_bytes]
            scales = F.pad(scales, (0, layout.starts[-1] - len(scales)))
            data = F.pad(torch.cat([scales, codes]), (0, layout.total_bytes - len(scales) - len(codes)))
        return decoded(data, self.shard, dtype)


class Dispatch(NamedTuple):
    """What is fixed of one of a rank's dispatches."""

    bucket: Bucket  # the weights that the owners compute with
    experts: int  # of the whole layer
    edges: tuple[int, ...]  # the first expert of each replica, and where those of the last one end
    encoded: tuple[tuple[EncodedPiece, ...], ...]  # by weight and `dp_rank`; empty for a weight in floats


class Arrival(NamedTuple):
    """The rows that an owner is about to work on."""

    dispatch: int  # its number
    owner: int  # its `dp_rank`
    rows: int
    tokens: int  # of one replica's microbatch
    slots: int  # of each token
    own_experts: int
    experts: int


class Dispatcher:
    """Serves one rank's dispatches for one microbatch."""

    def __init__(
        self, exchange: Exchange, dispatches: Sequence[Dispatch], on_arrival: Callable[[Arrival], None]
    ) -> None:
        self.exchange, self.dispatches, self.on_arrival = exchange, dispatches, on_arrival
        buckets = [each.bucket for each in dispatches]
        self._fetchers = {owner: Fetcher(supply, buckets) for owner, supply in exchange.supplies.items()}

    def pieces(self, number: int, owner: int) -> list[Tensor]:
        """Return an owner's experts of each of a dispatch's weights, in floats."""
        bucket, encoded = self.dispatches[number].bucket, self.dispatches[number].encoded
        stored = fetch(self._fetchers[owner], number)
        return [
            by_owner[owner].decoded(piece, dtype) if by_owner else piece
            for piece, by_owner, dtype in zip(stored, encoded, bucket.dtypes, strict=True)
        ]


def dispatch(
    dispatcher: Dispatcher,
    number: int,
    layers: Callable[..., Tensor],
    chosen: Tensor,
    by_row: Sequence[Tensor],
    shared: Sequence[Tensor],
) -> Tensor:
    """Return what `layers` give for each token and slot, and zero for the experts of other `tp_rank`s.

    `by_row` travel with the rows, and all replicas have `shared` alike. `layers` takes a routing, the chosen
    experts, the weights, `by_row` and `shared`. It sees each row as a token with one slot.
    """
    edges, all_experts = dispatcher.dispatches[number].edges, dispatcher.dispatches[number].experts
    routing = Routing(chosen, edges[0], edges[-1] - edges[0])

    def work(owner: int, experts: Tensor, rows: Sequence[Tensor]) -> Tensor:
        experts, first, own_experts = experts.unsqueeze(1), edges[owner], edges[owner + 1] - edges[owner]
        dispatcher.on_arrival(
            Arrival(number, owner, len(experts), routing.tokens, routing.slots, own_experts, all_experts)
        )
        return layers(
            Routing(experts, first, own_experts),
            experts,
            *dispatcher.pieces(number, owner),
            *(x.unsqueeze(1) for x in rows),
            *(x.to(experts.device) for x in shared),
        ).squeeze(1)

    by_slot = [_by_slot(x, routing) for x in by_row]
    products = dispatcher.exchange.round_trip(routing, edges, by_slot, work)
    result = products.new_zeros(routing.rows, products.shape[1])
    result[routing.order[: len(products)]] = products  # Unlike `index_copy_`, this saves only the indices.
    return result.unflatten(0, chosen.shape)


def _by_slot(x: Tensor, routing: Routing) -> Tensor:
    """Return an operand by [token, slot, feature]. One that a token's slots share keeps its one slot."""
    if x.dim() == 3 and len(x) == routing.tokens:
        return x
    return x.reshape(routing.tokens, routing.slots, x.shape[-1])
