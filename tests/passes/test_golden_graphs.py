"""What each pass makes of a residual MLP."""

from textwrap import dedent

from fxshard.passes.factor_analysis import analyse_factors
from fxshard.passes.lower import lower
from fxshard.passes.microbatch import divide_batch
from fxshard.passes.printer import format_graph, format_rank_graph, format_stages
from tests.passes.residual_mlp import SHARDINGS, on_stages, on_widths, traced


def test_the_width_is_one_factor():
    (width,) = (factor for factor in analyse_factors(traced()).factors if factor.size == 7)
    assert [(use.weight, use.dim) for use in width.uses] == [("up.weight", 0), ("down.weight", 1)]


def test_the_trace_has_a_symbolic_batch():
    assert format_graph(traced().graph) == dedent("""\
        %0 = input:input: float32[batch, 3]
        %1 = weight:norm.weight: float32[3]
        %2 = rms_norm(%0, [3], %1): float32[batch, 3]
        %3 = weight:up.weight: float32[7, 3]
        %4 = linear(%2, %3): float32[batch, 7]
        %5 = relu(%4): float32[batch, 7]
        %6 = weight:down.weight: float32[3, 7]
        %7 = weight:down.bias: float32[3]
        %8 = linear(%5, %6, %7): float32[batch, 3]
        %9 = add(%2, %8): float32[batch, 3]
        return %9
    """)


def test_a_mean_over_rows_is_a_sum_over_the_whole_count():
    assert format_graph(divide_batch(traced(with_loss=True)).trace.graph) == dedent("""\
        %0 = weight:norm.weight: float32[3]
        %1 = input:input: float32[all_rows, 3]
        %2 = take(%1, 0, [1, all_rows, 1], [[first_row, batch + first_row]]): float32[batch, 3]
        %3 = rms_norm(%2, [3], %0): float32[batch, 3]
        %4 = weight:up.weight: float32[7, 3]
        %5 = linear(%3, %4): float32[batch, 7]
        %6 = relu(%5): float32[batch, 7]
        %7 = weight:down.weight: float32[3, 7]
        %8 = weight:down.bias: float32[3]
        %9 = linear(%6, %7, %8): float32[batch, 3]
        %10 = add(%3, %9): float32[batch, 3]
        %11 = input:input: int64[all_rows]
        %12 = take(%11, 0, [1, all_rows, 1], [[first_row, batch + first_row]]): int64[batch]
        %13 = cross_entropy_loss(%10, %12, None, 0, -100, 0.0): float32[batch]
        %14 = sum(%13): float32[]
        %15 = label_weight(%11, None, -100): int64[]
        %16 = div(%14, %15): float32[]
        return %16
    """)


def test_sharding_takes_one_all_reduce_each_way():
    lowered = lower(traced(), 2, SHARDINGS, divides_batch=False)
    assert format_graph(lowered.trace.graph) == dedent("""\
        %0 = input:input: float32[batch, 3] Replicate(tp)
        %1 = weight:norm.weight: float32[3] Replicate(tp)
        %2 = rms_norm(%0, [3], %1): float32[batch, 3] Replicate(tp)
        %3 = weight:up.weight: float32[7, 3] Shard(tp, dim 0, [0:4 | 4:7] of 7)
        %4 = copy_to_tensor_group(%2, group): float32[batch, 3] PartialGrad(tp)
        %5 = linear(%4, %3): float32[batch, 7] Shard(tp, dim 1, [0:4 | 4:7] of 7)
        %6 = relu(%5): float32[batch, 7] Shard(tp, dim 1, [0:4 | 4:7] of 7)
        %7 = weight:down.weight: float32[3, 7] Shard(tp, dim 1, [0:4 | 4:7] of 7)
        %8 = weight:down.bias: float32[3] Replicate(tp)
        %9 = replicate_to_partial(%8, <0 | 1>, group): float32[3] Partial(tp)
        %10 = linear(%6, %7, %9): float32[batch, 3] Partial(tp)
        %11 = all_reduce(%10, group): float32[batch, 3] Replicate(tp)
        %12 = add(%2, %11): float32[batch, 3] Replicate(tp)
        return %12
    """)


def test_a_boundary_inside_the_block_carries_the_skip_connection():
    lowered = lower(traced(), 1, {}, False, on_stages(0, 0, 2, 2, tp=1))
    assert format_stages(lowered.trace.graph, lowered.stages) == dedent("""\
        stage 0:
          %0 = input:input: float32[batch, 3] Replicate(tp)
          %1 = weight:norm.weight: float32[3] Replicate(tp)
          %2 = rms_norm(%0, [3], %1): float32[batch, 3] Replicate(tp)
          %3 = weight:up.weight: float32[7, 3] Replicate(tp)
          %4 = linear(%2, %3): float32[batch, 7] Replicate(tp)
          %5 = relu(%4): float32[batch, 7] Replicate(tp)
          send %2, %5
        stage 1:
          receive %2, %5
          send %2, %5
        stage 2:
          receive %2, %5
          %6 = weight:down.weight: float32[3, 7] Replicate(tp)
          %7 = weight:down.bias: float32[3] Replicate(tp)
          %8 = linear(%5, %6, %7): float32[batch, 3] Replicate(tp)
          %9 = add(%2, %8): float32[batch, 3] Replicate(tp)
          return %9
    """)


def test_recomputation_stops_at_the_collective():
    lowered = lower(traced(), 2, SHARDINGS, False, on_stages(0, 0, 0, 0, recomputed=True))
    assert format_rank_graph(lowered.rank_graph(stage=0, tp_rank=1)) == dedent("""\
        %0 = input:0
        %1 = group
        %2 = weight:norm.weight
        %3 = weight:up.weight
        %4 = weight:down.weight
        %5 = weight:down.bias
        %6 = callable:recomputed_0
        %7 = recompute(%6, %0, %2, %1, %3, %5, %4)
        %8 = getitem(%7, 0)
        %9 = getitem(%7, 1)
        %10 = all_reduce(%9, %1)
        %11 = add(%8, %10)
        return %11

        recomputed_0:
        %0 = input:input_1
        %1 = input:norm_weight
        %2 = input:group
        %3 = input:up_weight
        %4 = input:down_bias
        %5 = input:down_weight
        %6 = rms_norm(%0, [3], %1)
        %7 = copy_to_tensor_group(%6, %2)
        %8 = linear(%7, %3)
        %9 = relu(%8)
        %10 = replicate_to_partial(%4, 1, %2)
        %11 = linear(%9, %5, %10)
        return %6, %11
    """)


def test_stages_of_different_widths():
    """The residual arrives whole. The hidden units go from shard to shard, with no collective."""
    lowered = lower(traced(), 3, {}, False, on_widths())
    assert format_stages(lowered.trace.graph, lowered.stages) == dedent("""\
        stage 0:
          %0 = input:input: float32[batch, 3] Replicate(tp)
          %1 = weight:norm.weight: float32[3] Replicate(tp)
          %2 = rms_norm(%0, [3], %1): float32[batch, 3] Replicate(tp)
          %3 = weight:up.weight: float32[7, 3] Shard(tp, dim 0, [0:4 | 4:7] of 7)
          %4 = copy_to_tensor_group(%2, group): float32[batch, 3] PartialGrad(tp)
          %5 = linear(%4, %3): float32[batch, 7] Shard(tp, dim 1, [0:4 | 4:7] of 7)
          %6 = relu(%5): float32[batch, 7] Shard(tp, dim 1, [0:4 | 4:7] of 7)
          send %2, %6
        stage 1:
          receive %7 = cross_mesh(%2): float32[batch, 3] Replicate(tp)
          receive %8 = cross_mesh(%6): float32[batch, 7] Shard(tp, dim 1, [0:3 | 3:5 | 5:7] of 7)
          %9 = weight:down.weight: float32[3, 7] Shard(tp, dim 1, [0:3 | 3:5 | 5:7] of 7)
          %10 = weight:down.bias: float32[3] Replicate(tp)
          %11 = replicate_to_partial(%10, <0 | 1 | 2>, group): float32[3] Partial(tp)
          %12 = linear(%8, %9, %11): float32[batch, 3] Partial(tp)
          %13 = all_reduce(%12, group): float32[batch, 3] Replicate(tp)
          %14 = add(%7, %13): float32[batch, 3] Replicate(tp)
          return %14
        """)
