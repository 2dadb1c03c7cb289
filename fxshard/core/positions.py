"""How a context group divides a sequence: each rank's own positions, and its share of attention.

Outside attention a rank has one run of positions, for all heads. Within it the ranks divide the heads, as in
DeepSpeed-Ulysses (Jacobs et al. 2023). To do that evenly for any count, each head is cut into `cp` shares of
equal work, all shares are laid end to end, and each rank takes `heads` of them:

    4 heads    | 0  1  2 | 0  1  2 | 0  1  2 | 0  1  2 |
    3 ranks    |     0      |      1      |     2      |

A share is some of the head's queries. Under a causal mask a query's work grows with its position, so share
`i` is the `i`th of `2 cp` runs from the start together with the `i`th from the end.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

from fxshard.core.sizes import Size, part_edges, symbols

# The names of symbols. The first two are followed by the number of the length that is divided.
OWN, FIRST_OWN = "own_", "first_own_"  # how many positions a rank has, and where they start
CP_RANK = "cp_rank"


class Block(NamedTuple):
    """Some queries of some heads, which one call of attention computes."""

    positions: range
    heads: range
    key_heads: range  # each serves as many of the heads


def counts_own_positions(size: Size) -> bool:
    return any(name.startswith(OWN) for name in symbols(size))


def own_positions(length: int, cp: int) -> list[range]:
    """Return each rank's positions, as in a `SymbolicShard`. No divided length is shorter than the group."""
    return [range(*edges) for edges in pairwise(part_edges(length, cp))]


def context_sizes(lengths: Sequence[int], cp: int, cp_rank: int) -> dict[str, int]:
    """Return a rank's values of the symbols, given the lengths that a graph divides."""
    sizes = {CP_RANK: cp_rank}
    for number, length in enumerate(lengths):
        own = own_positions(length, cp)[cp_rank]
        sizes |= {f"{OWN}{number}": len(own), f"{FIRST_OWN}{number}": own.start}
    return sizes


def key_heads_of(groups: tuple[int, ...], cp: int, cp_rank: int) -> range:
    """Return the key heads that a rank reads. Key head `i` serves the next `groups[i]` query heads."""
    blocks = blocks_of(groups, 2 * cp, False, cp, cp_rank)
    return range(blocks[0].key_heads.start, blocks[-1].key_heads.stop)


@lru_cache(maxsize=1 << 10)
def blocks_of(
    groups: tuple[int, ...], length: int, is_causal: bool, cp: int, cp_rank: int
) -> tuple[Block, ...]:
    """Return a rank's part of attention. In a short sequence a block may have no positions."""
    key_head_of = [key_head for key_head, group in enumerate(groups) for _ in range(group)]
    first_share, stop_share = cp_rank * len(key_head_of), (cp_rank + 1) * len(key_head_of)
    heads = range(first_share // cp, -(-stop_share // cp))
    by_head = [
        (key_head_of[head], range(max(first_share - head * cp, 0), min(stop_share - head * cp, cp)))
        for head in heads
    ]
    # A fused kernel takes key heads together only if they serve equally many heads.
    by_key_head = [(key_head, shares, len(list(run))) for (key_head, shares), run in groupby(by_head)]
    blocks, first_head = [], heads.start
    for (shares, group), run in groupby(by_key_head, lambda entry: entry[1:]):
        read = [key_head for key_head, _, _ in run]
        served, key_heads = range(first_head, first_head + group * len(read)), range(read[0], read[-1] + 1)
        blocks += [Block(queries, served, key_heads) for queries in _queries(shares, length, is_causal, cp)]
        first_head = served.stop
    return tuple(blocks)


def _queries(shares: range, length: int, is_causal: bool, cp: int) -> list[range]:
    """Return the runs of positions that make up some of a head's shares."""
    first, stop, parts = shares.start, shares.stop, 2 * cp
    if not is_causal:
        runs = [(2 * first, 2 * stop)]
    elif stop == cp:  # The two runs meet in the middle.
        runs = [(first, parts - first)]
    else:
        runs = [(first, stop), (parts - stop, parts - first)]
    return [range(start * length // parts, end * length // parts) for start, end in runs]
