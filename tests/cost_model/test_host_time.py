"""The host's time beside the devices', and the bytes that differ by executor, against sums done by hand."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import transformers
from torch import long, nn, ones, profiler

from fxshard.core import ops
from fxshard.cost_model.kernel_time import KERNEL_START_S
from fxshard.cost_model.model import CostModel
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.parameter_bytes import WeightShard
from fxshard.cost_model.pipeline_model import PipelineModel
from fxshard.search import stage_partition
from fxshard.search.bounds import lower_bound
from fxshard.search.branch_and_bound import configs_of
from fxshard.search.recomputation import recompute_to_fit
from tests.search.spaces import space_of

WIDTH, LAYERS = 16, 4
LAUNCH_S = 1.0  # so long that a step's seconds count its launches
BOTH_EXECUTORS = ("torchrun", "one-process")


class Mlps(nn.Module):
    """Each layer launches three kernels, and its tensor group all-reduces once in each pass."""

    def __init__(self, width=WIDTH, views=0):
        super().__init__()
        self.views = views
        self.layers = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(width, width, False), nn.Tanh(), nn.Linear(width, width, False))
                for _ in range(LAYERS)
            )
        )

    def forward(self, x):
        y = self.layers(x)
        for _ in range(self.views):
            y = y.unsqueeze(-1)
        return {"loss": y.sum()} if self.training else y


def layout(executor, tp=1, pp=1, dp=1, microbatches=1, module=None, rows=8, launch_s=LAUNCH_S, **options):
    module = module or Mlps()
    width = module.layers[0][0].in_features
    options = {"gpu": "a100-80gb", "gpus": tp * pp * dp, "executor": executor, **options}
    space, request = space_of(module, (ones(rows * dp * microbatches, width),), **options)
    gpu = replace(request.cluster.gpu, launch_s=launch_s)
    request = replace(request, cluster=replace(request.cluster, gpu=gpu))
    ranges = tuple(((rank * width // tp, (rank + 1) * width // tp),) for rank in range(tp))
    names = space.traced.weights if tp > 1 else ()
    shards = {name: WeightShard(0 if name.endswith("0.weight") else 1, ranges) for name in names}
    model = CostModel(space.traced, tp, shards, True, (gpu,))
    first_reads = tuple(range(0, 2 * LAYERS, 2 * LAYERS // pp))
    recomputed = np.full(model.graph.block_count, request.pins.recompute == "full")
    pipeline = PipelineModel([[model] * pp], lambda: model)
    config = ParallelConfig.uniform(request, tp, pp, dp, microbatches, 0)
    return pipeline.estimate(config, first_reads, recomputed), pipeline


def step_s(*args, **options):
    return layout(*args, **options)[0].step_s


@pytest.mark.parametrize(
    ("degrees", "torchrun_launches", "one_process_launches"),
    [
        ({}, 12, 12),
        ({"dp": 4}, 12, 4 * 12),
        ({"tp": 4}, 12 + 3 * LAYERS, 4 * (12 + LAYERS)),
        ({"pp": 2}, 12, 12),
        ({"pp": 2, "microbatches": 8}, 9 * 6, 8 * 12),
    ],
    ids=str,
)
def test_one_thread_launches_for_every_rank(degrees, torchrun_launches, one_process_launches):
    # Two stages that queue microbatches lose a little to their imbalance.
    assert step_s("torchrun", **degrees) == pytest.approx(torchrun_launches, rel=0.02)
    assert step_s("one-process", **degrees) == pytest.approx(one_process_launches, rel=1e-3)


def test_a_layout_is_priced_again_for_the_other_executor():
    estimate, model = layout("torchrun", tp=2, dp=2, mode="train")
    assert model.step_seconds_under(estimate, "one-process") == step_s(
        "one-process", tp=2, dp=2, mode="train"
    )
    assert model.step_seconds_under(estimate, "torchrun") == estimate.step_s


def test_autograd_launches_on_a_thread_for_each_gpu_and_recomputation_does_not():
    def backward_s(tp, recompute):
        estimate, _ = layout("one-process", tp=tp, mode="train", recompute=recompute)
        return estimate.stage_seconds[0].backward

    # The input needs no gradient, so the first layer has no all-reduce in the backward pass.
    # In each of the others, every GPU's chunk takes 3 copies in, 3 additions and 4 copies out.
    assert backward_s(4, "none") - backward_s(1, "none") == pytest.approx(4 * 10 * (LAYERS - 1))
    recomputing_s = backward_s(1, "full") - backward_s(1, "none")
    assert recomputing_s >= 3 * (LAYERS - 1)
    assert backward_s(4, "full") - backward_s(4, "none") == pytest.approx(4 * recomputing_s)


def test_replicas_launch_their_backward_passes_at_once_only_in_an_ordinary_loop():
    (stage,) = layout("one-process", mode="train")[0].stage_seconds
    train_step, ordinary = (
        step_s("one-process", dp=4, mode="train", loop=loop) for loop in ("train_step", "backward")
    )
    assert train_step - ordinary == pytest.approx(3 * stage.backward)


def test_the_host_and_the_gpu_work_at_once():
    def priced(launch_s):
        return step_s("torchrun", module=Mlps(width=2048), rows=4096, launch_s=launch_s)

    device_s = priced(0)
    assert priced(0.99 * device_s / 12) == device_s  # though a launch takes far longer than tanh's kernel
    assert priced(2 * device_s / 12) == pytest.approx(2 * device_s, rel=1e-3)


@pytest.mark.parametrize("executor", BOTH_EXECUTORS)
def test_a_view_takes_the_host_less_than_a_launch_and_the_gpu_nothing(executor):
    def cost_of_views_s(launch_s):
        return step_s(executor, module=Mlps(views=2), launch_s=launch_s) - step_s(executor, launch_s=launch_s)

    assert 2e-6 <= cost_of_views_s(12e-6) < 12e-6
    assert cost_of_views_s(KERNEL_START_S / 2) == pytest.approx(0)


@pytest.mark.parametrize("degrees", [{"dp": 2}, {"tp": 2}, {"pp": 2, "microbatches": 64}], ids=str)
def test_cpu_ranks_in_one_process_take_turns(degrees):
    options = {"gpu": "cpu", "module": Mlps(width=2048), "rows": 1024, "launch_s": 0, **degrees}
    assert step_s("one-process", **options) / step_s("torchrun", **options) == pytest.approx(2, rel=0.2)


@pytest.mark.parametrize(
    ("executor", "sent_outputs"), [("torchrun", [1, 1, 1, 1]), ("one-process", [0, 0, 1, 0])]
)
def test_outputs_go_to_every_rank_or_to_the_first(executor, sent_outputs):
    one_replica, two_replicas = (layout(executor, tp=2, dp=dp)[0].sent_bytes for dp in (1, 2))
    assert ((two_replicas - one_replica).ravel() / (4 * 8 * WIDTH)).tolist() == sent_outputs


@pytest.mark.parametrize("executor", BOTH_EXECUTORS)
@pytest.mark.parametrize("gpu", ["a100-80gb", "cpu"])
@pytest.mark.parametrize("workload", [{}, {"mode": "train"}, {"mode": "train", "loop": "backward"}], ids=str)
def test_the_bounds_hold_where_some_stages_wait_for_the_host(executor, gpu, workload):
    """The wide layers are bound by the GPU and the narrow ones by their launches."""
    widths = 8, 8, 8, 2048, 2048, 8, 8
    layers = (layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.Tanh()))
    space, request = space_of(
        nn.Sequential(*layers), (ones(768, 8),), gpus=6, gpu=gpu, executor=executor, **workload
    )
    for config in configs_of(space, request):
        is_sampled = (config.has_equal_widths and not config.idle_ranks) or config.widths == (4, 2)
        if config.microbatches not in (1, 4) or not is_sampled:
            continue
        model, bound = space.pipeline_model(config), lower_bound(space, config)
        candidates = stage_partition.candidate_boundaries(model, config.pp)[1:]
        for inner in itertools.combinations(candidates, config.pp - 1):
            estimate = recompute_to_fit(model, config, (0, *inner))
            assert bound.step_s <= estimate.step_s * (1 + 1e-12)
            assert bound.comm_bytes <= estimate.comm_bytes * (1 + 1e-12)
            assert estimate.takes_at_most(estimate.step_s)


def test_an_op_of_several_kernels_takes_as_many_launches():
    """A rank with a part of a table masks the ids and the vectors, where a whole table needs one lookup."""
    space, request = space_of(nn.Embedding(64, 8), (ones(4, 2, dtype=long),), gpus=2, gpu="a100-80gb")
    halves = {"weight": WeightShard(0, (((0, 32),), ((32, 64),)))}
    model = CostModel(space.traced, 2, halves, True, (space.gpu,))
    host_s = model.node_costs(ParallelConfig.uniform(request, 2, 1, 1, 1, 0)).times.forward.host
    with profiler.profile() as profile:
        ops.embedding_range(ones(32, 8), ones(4, 2, dtype=long), -1, 0, 64)
    calls = [event.name for event in profile.events() if event.cpu_parent is None]
    kernels = [name for name in calls if name not in ("aten::ones", "aten::unsqueeze")]
    assert host_s[model.graph.flags.launches_kernel].sum() / space.gpu.launch_s == pytest.approx(len(kernels))


@pytest.mark.parametrize(("gpu", "slowdown"), [("h100-80gb", 1), ("v100-32gb", 4)])
def test_replicas_in_one_process_take_turns_where_experts_stop_the_host(gpu, slowdown):
    """An H100 has a grouped matmul. On a V100 the host reads each expert's count of rows."""
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "vocab_size": 64}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=4, dtype="bfloat16")
    space, request = space_of(config, gpus=4, gpu=gpu, batch=64, seq=2048)
    replicas = ParallelConfig.uniform(request, 1, 1, 4, 1, 0)
    model = space.pipeline_model(replicas)
    estimate = stage_partition.least_memory(model, replicas)
    ratio = model.step_seconds_under(estimate, "one-process") / estimate.step_s
    assert ratio == pytest.approx(slowdown, rel=0.2)


def test_under_torchrun_a_tensor_group_sums_the_gradients_of_unsharded_weights():
    space, request = space_of(Mlps(), (ones(8, WIDTH),), gpus=4, mode="train")
    model, config = (
        CostModel(space.traced, 4, {}, True, (space.gpu,)),
        ParallelConfig.uniform(request, 4, 1, 1, 1, 0),
    )
    pipeline = PipelineModel([[model]], lambda: model)
    sent_bytes = [
        recompute_to_fit(pipeline, config.with_executor(executor), (0,)).sent_bytes.ravel().tolist()
        for executor in BOTH_EXECUTORS
    ]
    assert sent_bytes == [[1.5 * 2 * LAYERS * 4 * WIDTH**2] * 4, [0] * 4]


def test_kept_tables_are_those_of_the_configuration_that_asks():
    module = Mlps()
    module.layers[-1][2].weight = module.layers[0][0].weight
    space, request = space_of(module, (ones(8, WIDTH),), gpus=8, mode="train")
    model, nothing = CostModel(space.traced, 1, {}, True, (space.gpu,)), np.zeros(2 * LAYERS, bool)
    for dp, microbatches, recomputed in [(1, 2, nothing), (2, 1, nothing), (2, 2, nothing), (2, 2, ~nothing)]:
        config = ParallelConfig.uniform(request, 1, 8 // dp, dp, microbatches, 0)
        kept, fresh = (model.segment_costs(config, np.arange(4), recomputed, rank) for rank in (0, None))
        np.testing.assert_equal(vars(kept), vars(fresh))


@pytest.mark.parametrize(("mode", "sent_shards"), [("infer", [0, 1, 1, 1]), ("train", [3, 3, 3, 3])])
def test_one_process_gathers_an_output_without_gradients_on_the_first_rank_alone(mode, sent_shards):
    linear = nn.Linear(WIDTH, WIDTH, bias=False)
    space, request = space_of(linear, (ones(8, WIDTH),), gpus=4, mode=mode, executor="one-process")
    quarters = tuple(((start, start + WIDTH // 4),) for start in range(0, WIDTH, WIDTH // 4))
    model = CostModel(space.traced, 4, {"weight": WeightShard(0, quarters)}, True, (space.gpu,))
    sent_bytes = model.node_costs(ParallelConfig.uniform(request, 4, 1, 1, 1, 0)).collective_bytes.sum(0)
    assert (sent_bytes / (4 * 8 * WIDTH / 4)).tolist() == sent_shards
