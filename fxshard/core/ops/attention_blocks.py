"""A rank's share of attention in a context group. No tensor has an element for each query and key."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxshard.core.ops.attention import grouped_attention
from fxshard.core.ops.shards import zeros_after
from fxshard.core.positions import blocks_of

_HEADS, _POSITIONS = 1, 2


def attend_in_blocks(
    queries: Sequence[Tensor],
    key: Tensor,
    value: Tensor,
    groups: Sequence[int],
    length: int,
    cp: int,
    cp_rank: int,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """Return the result of each of the rank's blocks. `length` is that of all queries."""
    blocks, results = blocks_of(tuple(groups), length, is_causal, cp, cp_rank), []
    for block, query in zip(blocks, queries, strict=True):
        if not block.positions:
            results.append(zeros_after((*query.shape[:-1], value.shape[-1]), query.dtype, query, key, value))
            continue
        first_head, key_heads = block.key_heads.start - blocks[0].key_heads.start, len(block.key_heads)
        seen = block.positions.stop if is_causal else key.shape[_POSITIONS]
        keys, values = (
            _run(_run(x, _HEADS, first_head, key_heads), _POSITIONS, 0, seen) for x in (key, value)
        )
        served = (len(block.heads) // key_heads,) * key_heads
        if is_causal and block.positions.start:
            results.append(_attend_from_the_end(query, keys, values, served, dropout_p, scale))
        else:
            results.append(grouped_attention(query, keys, values, None, served, dropout_p, is_causal, scale))
    return tuple(results)


def _run(x: Tensor, dim: int, start: int, count: int) -> Tensor:
    """Narrow a tensor, unless that leaves all of it. The backward pass would copy it even then."""
    return x if count == x.shape[dim] else x.narrow(dim, start, count)


def _attend_from_the_end(
    query: Tensor, key: Tensor, value: Tensor, groups: Sequence[int], dropout_p: float, scale: float | None
) -> Tensor:
    """Return causal attention whose queries are at the last of the keys' positions.

    `is_causal` would take them to be at the first. CUDA's kernels have a flag for this. For the others the
    queries are reversed: then query `i` sees key `j` if `i + j < keys`, and the mask is a view of one vector.
    """
    queries, keys = query.shape[_POSITIONS], key.shape[_POSITIONS]
    if query.is_cuda:
        from torch.nn.attention.bias import causal_lower_right  # It imports torch's compiler, which is slow.

        bias = causal_lower_right(1, 1)  # Its constructor allocates an element for each query and key.
        bias.seq_len_q, bias.seq_len_kv = queries, keys
        if groups[0] > 1:  # The memory-efficient kernel takes no grouped heads.
            key, value = (x.repeat_interleave(groups[0], _HEADS) for x in (key, value))
        return F.scaled_dot_product_attention(query, key, value, bias, dropout_p, scale=scale)
    mask = F.pad(query.new_zeros(keys), (0, queries - 1), value=-torch.inf).unfold(0, keys, 1)
    result = grouped_attention(query.flip(_POSITIONS), key, value, mask, groups, dropout_p, False, scale)
    return result.flip(_POSITIONS)
