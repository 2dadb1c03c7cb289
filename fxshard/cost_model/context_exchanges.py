"""What the ranks of a context group send each other, and the time that takes.

The graph is that of one rank, so its memory and its kernels are priced as any other's. Its collectives are
all-to-alls, in which a rank sends to all others at once:

    seconds = bytes sent / link rate + all-to-alls * latency

They are inside the recomputed regions, so recomputation sends the forward pass's bytes again.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node

from fxshard.core.sharding import sharding_of, work_sharding
from fxshard.core.sizes import Sizes
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.symbolic_amounts import SymbolicAmounts
from fxshard.passes.op_table import Context, context_traffic


class Exchanged(NamedTuple):
    """The costs of one pass over a microbatch, by [position, tp_rank]."""

    sent_bytes: Array
    seconds: Array


class _Pass(NamedTuple):
    sent_bytes: SymbolicAmounts
    all_to_alls: SymbolicAmounts


class ContextExchanges:
    """The traffic of some nodes. It differs among a group's ranks where they divide the heads unevenly."""

    def __init__(self, nodes: Sequence[Node], tp: int, context: Context) -> None:
        self._nodes, self._tp, self._context = nodes, tp, context
        self._by_cp_rank: dict[int, tuple[_Pass, _Pass]] = {}

    def only(self, positions: Array) -> "ContextExchanges":
        return ContextExchanges([self._nodes[position] for position in positions], self._tp, self._context)

    def terms_by_position(self) -> Iterator[list[tuple[Hashable, ...]]]:
        """Yield what is equal for two positions only if their traffic is."""
        return (amounts.terms_by_position() for one_pass in self._passes(0) for amounts in one_pass)

    def at(self, sizes: Sizes, config: ParallelConfig) -> tuple[Exchanged, Exchanged]:
        """Return the costs of the forward and of the backward pass."""

        def priced(one_pass: _Pass) -> Exchanged:
            sent_bytes, all_to_alls = (amounts.at(sizes) for amounts in one_pass)
            return Exchanged(sent_bytes, config.context_link.seconds(sent_bytes, all_to_alls))

        forward, backward = self._passes(config.cp_rank)
        return priced(forward), priced(backward)

    def _passes(self, cp_rank: int) -> tuple[_Pass, _Pass]:
        if cp_rank not in self._by_cp_rank:
            forward, backward = self._by_cp_rank[cp_rank] = self._empty_pass(), self._empty_pass()
            for position, node in enumerate(self._nodes):
                if not (traffic := context_traffic(node, self._context, cp_rank)):
                    continue
                sharding = work_sharding(node) or sharding_of(node)
                for one_pass, buffers, calls in (
                    (forward, traffic.forward, traffic.forward_calls),
                    (backward, traffic.backward, traffic.backward_calls),
                ):
                    one_pass.all_to_alls.add(position, ((), calls))
                    for buffer in buffers:
                        one_pass.sent_bytes.add(position, buffer.amount, sharding if buffer.divided else None)
        return self._by_cp_rank[cp_rank]

    def _empty_pass(self) -> _Pass:
        return _Pass(*(SymbolicAmounts(len(self._nodes), self._tp) for _ in _Pass._fields))
