"""The few functions besides ATen ops and collectives that a rank's graph calls. All are plain torch.

Emitted folders call them as `ops.NAME`, so the released ones keep their names and their arguments.
"""

from fxshard.core.ops.attention import aligned_mask, grouped_attention
from fxshard.core.ops.attention_blocks import attend_in_blocks
from fxshard.core.ops.blocks import enter_block
from fxshard.core.ops.checks import expect, outline_of, require_same
from fxshard.core.ops.chunked_runs import in_chunks, reduce_losses
from fxshard.core.ops.chunks import fill
from fxshard.core.ops.decoded_weights import decoded
from fxshard.core.ops.decoding import decode
from fxshard.core.ops.deferring import deferring_linear
from fxshard.core.ops.dispatch import dispatch
from fxshard.core.ops.experts import expert_linear, linear_by_expert, route, routed_linear
from fxshard.core.ops.features import index_from, place_features, unless_empty
from fxshard.core.ops.fetching import fetch
from fxshard.core.ops.norms import batch_norm_step
from fxshard.core.ops.rows import among_rows, batch_total, ctc_targets, label_weight, nearest_row
from fxshard.core.ops.seeding import recompute, reseed, restore
from fxshard.core.ops.shards import select_ranges, take, zeros_after
from fxshard.core.ops.vocabulary import class_statistics, cross_entropy_of, embedding_range

__all__ = [
    "aligned_mask",
    "among_rows",
    "attend_in_blocks",
    "batch_norm_step",
    "batch_total",
    "class_statistics",
    "cross_entropy_of",
    "ctc_targets",
    "decode",
    "decoded",
    "deferring_linear",
    "dispatch",
    "embedding_range",
    "enter_block",
    "expect",
    "expert_linear",
    "fetch",
    "fill",
    "grouped_attention",
    "in_chunks",
    "index_from",
    "label_weight",
    "linear_by_expert",
    "nearest_row",
    "outline_of",
    "place_features",
    "recompute",
    "reduce_losses",
    "require_same",
    "reseed",
    "restore",
    "route",
    "routed_linear",
    "select_ranges",
    "take",
    "unless_empty",
    "zeros_after",
]
