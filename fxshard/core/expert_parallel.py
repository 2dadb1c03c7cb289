"""Expert parallelism: each replica owns some of a layer's experts, and the rows travel to them.

A row is one slot of one token. The **dispatch** is an all-to-all that sends each row to the replica that owns
its expert, and the **combine** is one that brings the results back (Lepikhin et al. 2020, "GShard"). Both are
among the ranks that have the same stage and `tp_rank`. No row is ever dropped.

This never imports torch.
"""

from collections.abc import Sequence
from math import ceil, prod

from fxshard.core.encoding import Encoding, Shape, sections, shard_shape
from fxshard.core.ranges import Ranges, merged, moved, positions

EXPERTS_DIM = 0  # of a weight that has a matrix for each expert

# How many rows a rank receives depends on the data. Memory is budgeted for this many times its even share.
BUDGETED_IMBALANCE = 2


def budgeted_rows(tokens: int, slots: int, own_experts: int, experts: int) -> int:
    """Return how many rows a rank with `own_experts` of a layer's `experts` is budgeted to receive at once.

    `tokens` are those of one microbatch of all replicas together. A token picks no expert twice.
    """
    even_share = tokens * slots * own_experts / experts
    return min(ceil(BUDGETED_IMBALANCE * even_share), tokens * min(slots, own_experts))


def divides_by_expert(shape: Sequence[int], encoding: Encoding | None) -> bool:
    """Return whether a weight is a stack of matrices, of which no two share a scale."""
    if len(shape) != 3:
        return False
    if encoding is None:
        return True
    if encoding.has_strips:
        return encoding.scales != "nested" and prod(shape[1:]) % encoding.block[0] == 0
    return encoding.block[EXPERTS_DIM] == 1


def expert_bytes(
    encoding: Encoding, shape: Shape, dim: int | None, ranges: Ranges, pieces: Sequence[Ranges]
) -> list[tuple[Ranges, Ranges]]:
    """Return where an encoded shard has the scales and the codes of each replica's experts, its `pieces`.

    The last replica also has the padding after each of those sections.
    """
    layout, experts = sections(encoding, shape, dim, ranges), shard_shape(shape, dim, ranges)[EXPERTS_DIM]
    in_shard = [positions(piece, ranges) if dim == EXPERTS_DIM else piece for piece in pieces]

    def section(start: int, nbytes: int, stop: int) -> list[Ranges]:
        *others, last = (moved(piece, nbytes // max(experts, 1), start) for piece in in_shard)
        return [*map(merged, others), merged([*last, (start + nbytes, stop)])]

    code_start = layout.starts[-1]
    scales = section(0, layout.scale_bytes, code_start)
    return list(zip(scales, section(code_start, layout.code_bytes, layout.total_bytes)))
