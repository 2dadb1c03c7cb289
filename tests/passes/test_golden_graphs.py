"""What each pass makes of a residual MLP."""

from textwrap import dedent

import torch
import torch.nn.functional as F
from torch import nn

from fxshard.core.graph import info, op_name
from fxshard.core.plan import Placement
from fxshard.core.sharding import Shard, make_shard, sharding_of
from fxshard.frontend.load.meta_model import meta_copy
from fxshard.frontend.trace.tracer import describe_call, trace
from fxshard.passes.factor_analysis import analyse_factors
from fxshard.passes.microbatch import split_batch
from fxshard.passes.pipeline import split_stages
from fxshard.passes.propagate import propagate_shardings
from fxshard.passes.recompute import outline_regions
from fxshard.passes.to_local import to_local

HELD = (((0, 4),), ((4, 7),))
LAYOUTS = {"up.weight": make_shard(0, 7, 1, HELD), "down.weight": make_shard(1, 7, 1, HELD)}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(3), nn.Linear(3, 7, bias=False), nn.Linear(7, 3)

    def forward(self, x, labels=None):
        x = self.norm(x)
        x = x + self.down(self.up(x).relu())
        return x if labels is None else F.cross_entropy(x, labels)


def traced(*labels):
    call = describe_call((torch.ones(5, 3), *labels), {}, grad=True, loss_only=bool(labels))
    return trace(meta_copy(Block()), call).trace


def steps(nodes):
    return " ".join(op_name(node.target) for node in nodes if node.op == "call_function")


def placed(stages):
    names = ["norm.weight", "up.weight", "down.weight", "down.bias"]
    return {name: Placement((), (stage,), (0,)) for name, stage in zip(names, stages)}


def test_the_trace_has_a_symbolic_batch():
    shapes = [str(info(node).value.shape) for node in traced().graph.nodes if node.op == "call_function"]
    assert steps(traced().graph.nodes) == "rms_norm linear relu linear add"
    assert shapes == ["(batch, 3)", "(batch, 7)", "(batch, 7)", "(batch, 3)", "(batch, 3)"]


def test_the_width_is_one_axis():
    (width,) = (axis for axis in analyse_factors(traced()).axes if axis.size == 7)
    assert [(use.weight, use.dim) for use in width.uses] == [("up.weight", 0), ("down.weight", 1)]


def test_sharding_takes_one_all_reduce_each_way():
    def spelled(where):
        return f"cut({where.dim})" if isinstance(where, Shard) else where.value

    nodes = [
        node for node in propagate_shardings(traced(), LAYOUTS, 2).graph.nodes if node.op == "call_function"
    ]
    assert "".join(f"{op_name(node.target)}: {spelled(sharding_of(node))}\n" for node in nodes) == dedent("""\
        rms_norm: whole
        copy_to_tensor_group: copies
        linear: cut(1)
        relu: cut(1)
        replicate_to_partial: partial
        linear: partial
        all_reduce: whole
        add: whole
    """)


def test_a_mean_over_rows_is_a_sum_over_the_whole_count():
    graph = split_batch(traced(torch.zeros(5, dtype=torch.long))).trace.graph
    assert (
        steps(graph.nodes)
        == "take rms_norm linear relu linear add take cross_entropy_loss sum label_weight div"
    )


def test_a_cut_inside_the_block_carries_the_skip_connection():
    first, middle, last = split_stages(propagate_shardings(traced(), {}, 1), 1, 3, placed([0, 0, 2, 2]), {})
    assert (steps(first.nodes), steps(middle.nodes), steps(last.nodes)) == (
        "rms_norm linear relu",
        "",
        "linear add",
    )
    assert steps(first.sent) == steps(middle.sent) == steps(last.received) == "rms_norm relu"


def test_recomputation_stops_at_the_collective():
    sharded = propagate_shardings(traced(), LAYOUTS, 2)
    (part,) = split_stages(sharded, 2, 1, placed([0] * 4), {}, frozenset({0}))
    rank = outline_regions(to_local(sharded, part, 1))
    assert steps(rank.graph.nodes) == "recompute getitem getitem all_reduce add"
    assert (
        steps(rank.callables["recomputed_0"].graph.nodes)
        == "rms_norm copy_to_tensor_group linear relu replicate_to_partial linear"
    )
