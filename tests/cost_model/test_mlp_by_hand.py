"""Node costs, activation memory and stage costs of a small MLP, against sums done by hand."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
from torch import nn, ones

from fxshard.core import schedule
from fxshard.core.graph import op_name
from fxshard.cost_model import segment_costs
from fxshard.cost_model.model import CostModel
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.parameter_bytes import WeightShard
from fxshard.cost_model.pipeline_model import PipelineModel
from fxshard.cost_model.stage_costs import least_once_seconds, stage_costs
from tests.search.spaces import space_of

ROWS, WIDTH, HIDDEN = 8, 16, 64
NARROW, WIDE, MATRIX = 4 * ROWS * WIDTH, 4 * ROWS * HIDDEN, 4 * WIDTH * HIDDEN  # bytes in float32
MATMUL_FLOPS = 2 * ROWS * WIDTH * HIDDEN


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        y = self.down(self.up(x).tanh())
        return {"loss": y.sum()} if self.training else y


def priced(mode, tp=1, pp=1, dp=1, microbatches=1, zero=0, **options):
    """Return the cost model and the configuration, with ROWS rows in a microbatch."""
    example = (ones(ROWS * dp * microbatches, WIDTH),)
    space, request = space_of(Mlp(), example, gpus=tp * pp * dp, mode=mode, **options)
    uneven = (((0, 48),), ((48, 64),))
    shards = {"up.weight": WeightShard(0, uneven), "down.weight": WeightShard(1, uneven)} if tp == 2 else {}
    return CostModel(space.traced, tp, shards, True, (space.gpu,)), ParallelConfig.uniform(
        request, tp, pp, dp, microbatches, zero
    )


def estimate(model, config, recompute=False):
    return PipelineModel([[model] * config.pp], lambda: model).estimate(
        config, tuple(range(config.pp)), np.full(model.graph.block_count, recompute)
    )


def positions(model, name):
    nodes = enumerate(model.graph.nodes)
    return [
        position for position, node in nodes if node.op == "call_function" and op_name(node.target) == name
    ]


def test_a_matmul_takes_its_flops_and_its_bytes():
    model, config = priced("train")
    gpu, costs = config.request.cluster.gpu, model.node_costs(config)
    matmul_s = MATMUL_FLOPS / gpu.fp32_flops_per_s
    other_s = (NARROW + MATRIX + WIDE) / gpu.memory_bytes_per_s + gpu.launch_s
    up, down = positions(model, "linear")
    assert costs.times.forward.device[[up, down]] == pytest.approx([matmul_s + other_s] * 2)
    # The input needs no gradient, so `up` has one product in the backward pass where `down` has two.
    assert costs.times.backward.device[[up, down]] == pytest.approx(
        [matmul_s + 2 * other_s, 2 * matmul_s + 2 * other_s]
    )


def test_a_tensor_group_waits_for_its_largest_shard_and_all_reduces_once():
    model, config = priced("infer", tp=2)
    gpu, costs = config.request.cluster.gpu, model.node_costs(config)
    (up, _), (all_reduce,) = positions(model, "linear"), positions(model, "all_reduce")
    assert costs.result_bytes[up].tolist() == [WIDE * 3 / 4, WIDE / 4]
    moved_bytes = NARROW + (MATRIX + WIDE) * 3 / 4
    largest_s = (
        MATMUL_FLOPS * 3 / 4 / gpu.fp32_flops_per_s + moved_bytes / gpu.memory_bytes_per_s + gpu.launch_s
    )
    assert costs.times.forward.device[up] == pytest.approx(largest_s)
    assert costs.collective_bytes.sum(0).tolist() == [NARROW, NARROW]
    all_reduce_s = NARROW / gpu.link_bytes_per_s + 2 * gpu.link_latency_s + 3 * gpu.launch_s
    copy_s = 2 * NARROW / gpu.memory_bytes_per_s
    assert costs.times.forward.device[all_reduce] == pytest.approx(copy_s + all_reduce_s)


def test_inference_peaks_at_the_activation_function():
    (stage,) = estimate(*priced("infer")).stages
    assert stage.memory.activations == 2 * WIDE  # its operand and its result
    assert (stage.memory.weights, stage.memory.gradients, stage.memory.optimizer) == (2 * MATRIX, 0, 0)


def test_what_training_saves():
    model, config = priced("train")

    def whole_graph(recompute):
        return model.segment_costs(
            config, np.array([0]), np.full(model.graph.block_count, recompute)
        ).of_segment(0)

    plain = whole_graph(False)
    assert plain.saved_bytes == NARROW + WIDE + 4  # the input, tanh's result for both of its users, the loss
    # In `down`'s backward pass: what is saved, and the gradients of its result and of both of its operands.
    assert plain.peak_activation_bytes == (NARROW + WIDE) + (NARROW + WIDE + MATRIX)
    recompute_s = model.node_costs(config).times.recompute.device[model.graph.region >= 0].sum()
    assert whole_graph(True).backward_s == pytest.approx(plain.backward_s + recompute_s) and recompute_s > 0


def test_a_recomputed_region_saves_only_its_inputs():
    layers = [
        layer
        for _ in range(2)
        for layer in (nn.Linear(WIDTH, HIDDEN, False), nn.Tanh(), nn.Linear(HIDDEN, WIDTH, False))
    ]
    space, request = space_of(nn.Sequential(*layers), (ones(ROWS, WIDTH),), gpus=1, mode="train")
    config = ParallelConfig.uniform(request, 1, 1, 1, 1, 0)
    model = space.cost_model(config)
    plain, recomputing = (
        model.segment_costs(
            config, np.array([0]), np.full(model.graph.block_count, recompute)
        ).saved_bytes.item()
        for recompute in (False, True)
    )
    assert plain == 3 * NARROW + 2 * WIDE
    assert recomputing == 3 * NARROW  # each MLP is a block: their inputs, and the output


def test_a_boundary_sends_its_tensor_forward_and_the_gradient_back():
    layout = estimate(*priced("train", pp=2, microbatches=3))
    assert layout.sent_bytes.ravel().tolist() == [3 * WIDE, 3 * WIDE]


@pytest.mark.parametrize(("zero", "state_bytes", "sent_bytes"), [(0, 4, 2 * 1.5), (1, 2 * 1.25, 2 * 2.25)])
def test_replicas_and_zero(zero, state_bytes, sent_bytes):
    """In matrices, of which there are two. Under ZeRO the bound for a replica of four is 1.25."""
    layout = estimate(*priced("train", dp=4, zero=zero))
    memory = layout.stages[0].memory
    assert memory.optimizer == state_bytes * MATRIX
    assert layout.sent_bytes.ravel().tolist() == [sent_bytes * MATRIX] * 4


@pytest.mark.parametrize(
    ("loop", "stream_of"),
    [("train_step", schedule.one_f_one_b), ("backward", schedule.forward_then_backward)],
)
def test_the_microbatches_that_are_budgeted_are_those_that_the_schedule_holds(loop, stream_of):
    model, config = priced("train")
    run = model.segment_costs(config, np.array([0]), np.zeros(model.graph.block_count, bool)).of_segment(0)
    # With one byte saved by a microbatch and no other activations, the bytes count the microbatches.
    run = replace(run, saved_bytes=np.ones(1), peak_activation_bytes=np.ones(1), output_bytes=np.zeros(1))
    request = replace(config.request, workload=replace(config.workload, loop=loop))
    change = {schedule.Forward: 1, schedule.Backward: -1}
    for pp, microbatches in [(1, 3), (4, 2), (4, 4), (3, 7)]:
        for stage in range(pp):
            stream = stream_of(stage, pp, microbatches)
            in_flight = max(accumulate(change.get(type(instruction), 0) for instruction in stream))
            costs = stage_costs(ParallelConfig.uniform(request, 1, pp, 1, microbatches, 0), run, stage, 0)
            assert costs.memory.activations == in_flight


@pytest.mark.parametrize(("bucket_bytes", "buckets"), [(2 * MATRIX, 1), (MATRIX, 2), (MATRIX // 8, 2)])
def test_small_gradients_share_a_bucket_and_large_ones_are_not_cut(bucket_bytes, buckets, monkeypatch):
    monkeypatch.setattr(segment_costs, "BUCKET_BYTES", bucket_bytes)
    model, config = priced("train", dp=2)
    latencies_s = estimate(model, config).stages[0].once_s - least_once_seconds(config, np.array(2 * MATRIX))
    assert latencies_s == pytest.approx(buckets * 2 * config.request.cluster.gpu.link_latency_s)


@pytest.mark.parametrize(("backward_in_sums", "hidden_in_sums"), [(0.2, 0.1), (1, 0.5), (9, 0.5)])
def test_the_backward_pass_hides_the_sum_of_all_but_the_last_bucket(
    backward_in_sums, hidden_in_sums, monkeypatch
):
    """Each of the two matrices is a bucket."""
    for module in ("segment_costs", "stage_costs"):
        monkeypatch.setattr(f"fxshard.cost_model.{module}.BUCKET_BYTES", MATRIX)
    model, config = priced("train", dp=2, gpu="a100-80gb")
    run = model.segment_costs(config, np.array([0]), np.zeros(model.graph.block_count, bool)).of_segment(0)
    gpu = config.request.cluster.gpu
    sum_s = 2 * MATRIX / gpu.link_bytes_per_s + 2 * 2 * gpu.link_latency_s

    def once_s(backward_s):
        return stage_costs(config, replace(run, backward_s=np.array([backward_s])), 0, 0).once_s.item()

    assert once_s(0) - once_s(backward_in_sums * sum_s) == pytest.approx(hidden_in_sums * sum_s)
