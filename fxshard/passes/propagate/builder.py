"""The state of sharding propagation: the graph that is being built, and what became of each traced node."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import sympy
import torch
from torch.fx import Node

from fxshard.core.graph import ALL_ROWS, BATCH, TAKE_A_SHAPE, info, may_be_empty, shape, substitute
from fxshard.core.sharding import LOCAL_SHAPE, AnyShard, PerRank, Sharding, SymbolicShard, sharding_of
from fxshard.core.sizes import Size, plain, product, ratio, symbol, symbols
from fxshard.passes.reshard import Resharder
from fxshard.passes.sections import Section


class ShardedBuilder(Resharder):
    """Builds the graph of a tensor group from a trace, one node after another."""

    def __init__(self, section: Section, grad: bool, sequence_parallel: bool = False) -> None:
        super().__init__(section.tp, grad)
        self._sequence_parallel = sequence_parallel
        self.copies: dict[Node, Node] = {}  # by the traced node
        self.enter(section)

    def enter(self, section: Section) -> None:
        """Go on with the nodes of a section."""
        self.set_width(section.tp)
        self.stored = section.stored  # the shardings of weights and cache entries
        self.own_nodes = frozenset(section.nodes)  # as they were traced
        self.divides_positions = self._sequence_parallel and section.tp > 1
        self.casts: dict[tuple[Node, torch.dtype], Node] = {}  # of shares

    def shares_of(self, x: Node) -> SymbolicShard | None:
        """Return how the ranks divide a tensor's positions or would do so, if they can."""
        if isinstance(sharding := sharding_of(x), SymbolicShard):
            return sharding
        if not self.divides_positions or info(x).value is None or may_be_empty(x):
            return None
        return _shares(shape(x), self.tp)

    def copy(
        self,
        node: Node,
        inputs: Sequence[Node],
        sharding: Sharding,
        changed_args: Mapping[int, PerRank] | None = None,
    ) -> Node:
        """Add a traced node's op with other operands, and with this sharding of its result."""
        remaining = iter(inputs)
        args = substitute(node.args, lambda _: next(remaining))
        if isinstance(sharding, AnyShard) and node.target in TAKE_A_SHAPE:
            changed_args = {1: LOCAL_SHAPE}
        if changed_args:
            args = tuple(changed_args.get(position, arg) for position, arg in enumerate(args))
        return self.add(node.target, args, info(node), sharding, **node.kwargs)


@lru_cache(maxsize=1 << 10)
def _shares(size: tuple[Size, ...], tp: int) -> SymbolicShard | None:
    """Return even shares of a shape's first length, leaving out its rows and its last dim.

    Where no length is a symbol, as for an image's patches, it is that of [rows, positions, features].
    Any choice gives the right numbers.
    """
    for dim, length in enumerate(size[:-1]):
        if symbols(length) - {BATCH, ALL_ROWS}:
            inner, n = sympy.factor_terms(ratio(length, symbol(BATCH)) or length).as_coeff_Mul()
            if not (inner.is_Integer and inner > 0):
                inner, n = 1, length
            if ratio(length, product((n, plain(inner)))) is not None:
                return SymbolicShard.even(dim, n, plain(inner), tp)
    if len(size) == 3 and isinstance(size[1], int) and size[1] > 1:
        return SymbolicShard.even(1, size[1], 1, tp)
    return None
