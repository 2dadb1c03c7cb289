import pytest
import torch

from fxshard import FxshardError, FxshardWarning
from fxshard.core.request import Pins, Workload
from fxshard.cost_model.hardware import profiles
from fxshard.cost_model.hardware.profiles import Device
from fxshard.options import check_options, parse_options
from fxshard.runtime.world import node_size

GIB = 2**30


@pytest.fixture(autouse=True)
def devices(monkeypatch):
    present = []
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    monkeypatch.setattr(profiles, "detect_devices", lambda: tuple(present))
    return present


def test_defaults_are_marked_as_assumed():
    request = parse_options(gpus=2, batch=None, dtype="auto")
    assert (request.workload, request.pins, request.objective) == (Workload(), Pins(), "comm")
    assert (request.cluster.gpu.name, request.cluster.limits_bytes) == ("a100-80gb", (80 * GIB,) * 2)
    assert (request.executor, request.headroom) == ("torchrun", 0.05)
    assert request.assumed == ("gpu", "batch", "seq", "dtype", "task")


def test_every_option_reaches_the_request():
    workload = Workload("train", "backward", 16, 64, 5, 3, "float32", "bfloat16", "sgd", "causal-lm", True)
    pins = Pins(2, 3, 2, 4, "full", 0, idle=0)
    rest = {"objective": "time", "slack": 0, "trust_remote_code": True}
    rest |= {"executor": "one-process", "headroom": 0.1}
    options = {"gpus": 12, "gpu": "t4", "memory": "1GiB", "gpus_per_node": 4} | vars(workload) | vars(pins)
    del options["widths"], options["sounds"], options["sound_frames"]  # these are no options
    request = parse_options(**options, **rest)
    assert (request.workload, request.pins, request.assumed) == (workload, pins, ())
    assert {name: getattr(request, name) for name in rest} == rest
    assert (request.cluster.gpus_per_node, request.cluster.limits_bytes) == (4, (GIB,) * 12)
    assert parse_options(**check_options(**options, **rest)) == request


@pytest.mark.parametrize(
    "typed", [(4, 4, 2), [4, 4, 2], "4,4,2", "4 + 4 + 2", "4 4 2", "(4, 4, 2)", "[4,4,2,]"], ids=str
)
def test_a_width_for_each_stage(typed):
    request = parse_options(**check_options(tp=typed, idle=1, gpu="t4"))
    assert (request.pins, request.cluster.gpus) == (Pins(pp=3, widths=(4, 4, 2), idle=1), 11)


def test_equal_widths_are_one_degree():
    assert parse_options(tp="2,2,2", gpus=12, gpu="t4").pins == Pins(tp=2, pp=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": "4,0"}, "Each width in tp must be a whole number from 1"),
        ({"tp": (4, 2), "pp": 3}, "widths for 2 stages, but pp is 3"),
        ({"tp": (4, 2), "gpus": 7}, "takes 6 GPUs, which does not divide gpus=7.* idle=1"),
        ({"tp": 4, "gpus": 10, "idle": 1}, "does not divide gpus=10 less idle=1.* idle=2"),
        ({"tp": 4, "gpus": 8, "idle": 1}, "or gpus less idle a multiple of 4"),
        ({"gpus": 2, "idle": 2}, "leaves none of gpus=2"),
        ({"tp": (2, 1), "gpus": 6, "batch": 1}, "needs a batch of at least 2"),
    ],
)
def test_widths_and_idle_gpus_must_agree_with_the_count(options, message):
    with pytest.raises(FxshardError, match=message):
        parse_options(**options, gpu="t4")


@pytest.mark.parametrize(
    ("typed", "limits"),
    [
        ("16 gib", [16 * GIB] * 2),
        ("16G", [16 * GIB] * 2),
        ("16GB", [16 * 10**9] * 2),
        ("16160MiB", [16160 * 2**20] * 2),
        ("1.5 TiB", [1536 * GIB] * 2),
        ("10 kB", [10_000] * 2),
        (16e9, [16 * 10**9] * 2),
        ("24GiB, 8GiB", [24 * GIB, 8 * GIB]),
        ("2 x 8GiB", [8 * GIB] * 2),
        (["24GiB", 5000], [24 * GIB, 5000]),
    ],
)
def test_sizes(typed, limits):
    assert list(parse_options(gpus=2, memory=typed).cluster.limits_bytes) == limits


@pytest.mark.parametrize("typed", ["bf16", " BFloat16", "torch.bfloat16", torch.bfloat16], ids=repr)
def test_dtypes(typed):
    workload = parse_options(gpus=1, dtype=typed, autocast=typed).workload
    assert workload.dtype == workload.autocast == "bfloat16"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": None}, "--gpus 8"),
        ({"gpus": 0}, "gpus must"),
        ({"gpus": 10**9}, "16,384"),
        ({"gpus": True}, "gpus must"),
        ({"gpus": None, "tp": 1000, "pp": 1000}, "16,384"),
        ({"batch": 2.5}, "batch must"),
        ({"seq": 10**400}, "seq must"),
        ({"batch_size": 2}, "Did you mean batch"),
        ({"load_in_4bit": True}, 'Did you mean quantize="nf4"'),
        ({"gpu": 8}, "The count is gpus"),
        ({"gpu": "8"}, "The count is gpus"),
        ({"mode": "fly"}, "infer, train, generate"),
        ({"dtype": torch.int8}, "dtype must"),
        ({"autocast": "fp32"}, "autocast must"),
        ({"zero": 4}, "zero must"),
        ({"slack": float("nan")}, "slack must"),
        ({"headroom": 1}, "headroom must"),
        ({"executor": "mpi"}, "torchrun, one-process"),
        ({"master_weights": "no"}, "True or False"),
        ({"task": 3}, "task must"),
        ({"trust_remote_code": "false"}, "True or False"),
        ({"memory": "lots"}, "memory must"),
        ({"memory": -1}, "memory must"),
        ({"memory": []}, "memory must"),
        ({"memory": "9000PiB"}, "memory must"),
        ({"memory": "0x8GiB,8x1GiB"}, "memory must"),
        ({"memory": "999999999x8GiB"}, "16,384"),
        ({"memory": "8GiB,8GiB"}, "2 limits for 8"),
        ({"gpus": 2, "memory": "16,160MiB"}, "its unit"),
        ({"tp": 3}, "tp one of 1, 2, 4, 8"),
        ({"tp": 2, "pp": 2, "dp": 1}, "Set gpus to 4"),
        ({"dp": 4, "batch": 3}, "dp=4 needs a batch of at least 4"),
        ({"tp": 1, "pp": 2, "batch": 3}, "dp=4 .left by"),
        ({"dp": 2, "microbatches": 4, "batch": 7}, "microbatches=4 needs a batch of at least 8"),
    ],
)
def test_bad_options_name_the_fix(options, message):
    with pytest.raises(FxshardError, match=message):
        parse_options(**{"gpus": 8, **options})


def test_where_the_gpu_count_comes_from(devices, monkeypatch):
    assert parse_options(tp=2, pp=3).cluster.gpus == 6
    assert parse_options(memory="1GiB,2GiB,3GiB", tp=1).cluster.gpus == 3
    devices += [Device("Tesla T4", GIB)] * 4
    assert parse_options(tp=2).cluster.gpus == 4
    monkeypatch.setenv("WORLD_SIZE", "16")
    assert parse_options(tp=2).cluster.gpus == 16
    assert parse_options(gpus=5).cluster.gpus == 5


def test_detected_gpus_give_their_own_memory_and_profile(devices):
    devices += [Device("NVIDIA GeForce RTX 4090", 23 * GIB), Device("Tesla T4", 14 * GIB)]
    request = parse_options()
    assert (request.cluster.spelled, request.cluster.limits_bytes) == ("rtx-4090,t4", (23 * GIB, 14 * GIB))
    assert "gpu" not in request.assumed
    assert parse_options(gpus=1).cluster.gpu.name == "rtx-4090"
    assert parse_options(gpus=3).cluster.limits_bytes == (14 * GIB,) * 3
    assert parse_options(gpu="a100-40gb").cluster.limits_bytes == (40 * GIB,) * 2


def test_detected_gpus_share_a_node(devices):
    devices += [Device("Tesla T4", GIB)] * 10
    assert parse_options().cluster.gpus_per_node == 10
    assert parse_options(gpus_per_node=5).cluster.gpus_per_node == 5


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [([4], None), ([4, 4], 4), ([8, 8, 2], 8), ([2, 8], 2), ([6, 4, 4], 2), ([1, 1], 1)],
    ids=str,
)
def test_the_nodes_that_torchrun_started(nodes, expected):
    assert node_size([size for size in nodes for _ in range(size)]) == expected


def test_a_gpu_without_a_profile_is_on_pcie_with_its_own_memory_and_kernels(devices):
    devices.append(Device("Quadro RTX 8000", 47 * GIB, compute_capability=7.5))
    with pytest.warns(FxshardWarning, match="8000.*PCIe.*calibrate"):
        request = parse_options()
    gpu = request.cluster.gpu
    assert gpu.link_bytes_per_s == profiles.find_gpu("l4").link_bytes_per_s
    assert (gpu.compute_capability, gpu.bf16_flops_per_s) == (7.5, None)
    assert request.cluster.limits_bytes == (47 * GIB,)
    assert "gpu" in request.assumed


def test_a_group_has_the_slowest_link_of_its_cards(devices):
    names = "NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3", "NVIDIA L40S"
    devices += [Device(name, 45 * GIB) for name in names]
    cluster = parse_options().cluster
    assert cluster.spelled == "a100-80gb,h100-80gb,l40s"
    assert cluster.weakest_of([0, 1]).link_bytes_per_s == profiles.find_gpu("a100-80gb").link_bytes_per_s
    assert cluster.gpu.link_bytes_per_s == profiles.find_gpu("l40s").link_bytes_per_s


def test_an_unknown_card_among_known_ones_is_like_the_slowest(devices):
    devices += [Device("NVIDIA L4", GIB), Device("Quadro RTX 8000", GIB, 0, 7.5), Device("NVIDIA H200", GIB)]
    with pytest.warns(FxshardWarning, match="8000.*speeds of l4"):
        cluster = parse_options().cluster
    kernels = [(gpu.name, gpu.compute_capability, bool(gpu.bf16_flops_per_s)) for gpu in cluster.profiles]
    assert kernels == [("l4", 8.9, True), ("l4", 7.5, False), ("h200", 9.0, True)]


@pytest.mark.parametrize(
    "typed",
    [
        "2xrtx-4090,rtx-3090",
        " 2 x rtx-4090, rtx-3090, ",
        "2X RTX 4090 + 1x RTX 3090",
        "rtx4090,rtx4090,3090",
        "4090x2,3090",
        "rtx-4090:2,rtx-3090:1",
        "['2*rtx-4090', 'rtx-3090']",
        "NVIDIA GeForce RTX 4090\nNVIDIA GeForce RTX 4090\nNVIDIA GeForce RTX 3090\n",
        ["rtx-4090", "rtx-4090", "rtx-3090"],
        ("2\N{MULTIPLICATION SIGN}rtx-4090", "rtx-3090"),
    ],
    ids=repr,
)
def test_a_profile_for_each_gpu(typed, devices):
    devices += [Device("Tesla T4", GIB)] * 4
    cluster = parse_options(**check_options(gpu=typed)).cluster
    assert (cluster.gpus, cluster.spelled) == (3, "2xrtx-4090,rtx-3090")
    assert cluster.limits_bytes == (24564 * 2**20, 24564 * 2**20, 24 * GIB)
    assert cluster.gpu_of(1) == profiles.find_gpu("rtx-4090")


def test_a_list_of_one_kind_is_no_mixed_cluster():
    assert parse_options(gpu="2xmi300x,MI300X") == parse_options(gpu="mi300x", gpus=3)
    assert parse_options(gpu="t4,2xl4").cluster.with_gpus(1) == parse_options(gpu="1xt4").cluster
    assert parse_options(gpu="l4,t4").cluster.with_gpus(4) == parse_options(gpu="l4,3xt4").cluster


def test_files_among_the_profiles(tmp_path):
    plain, odd = tmp_path / "mine+.toml", tmp_path / "2x a, b.toml"
    for path in (plain, odd):
        path.write_text('format = 1\nextends = "t4"\nmemory = "1GiB"')
    assert parse_options(gpu=f"l4, 2 x {plain}").cluster.spelled == f"l4,2x{plain}"
    assert parse_options(gpu=[odd, f"2x{odd}", "l4"]).cluster.limits_bytes[:3] == (GIB,) * 3
    assert parse_options(gpu=str(odd), gpus=5).cluster.gpu.name == str(odd)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "2xt4,l4", "gpus": 4}, "lists 3 for 4 gpus"),
        ({"gpu": "2xt4,l4", "memory": "1GiB,2GiB"}, "2 limits for 3 gpus"),
        ({"gpu": "2xt4,l4", "tp": 2}, "does not divide gpus=3"),
        ({"gpu": "2xt5,l4"}, "'t5' is not a known profile"),
        ({"gpu": "t4,,l4"}, "'' is not a known profile"),
        ({"gpu": "v100x2"}, "several sizes"),
        ({"gpu": "t4,2xnone.toml"}, "none.toml"),
        ({"gpu": "0xt4,l4"}, "at least 1"),
        ({"gpu": "999999999999xt4"}, "at most 16,384"),
        ({"gpu": "cpu,t4"}, "mixes a CPU"),
        ({"gpu": []}, "names a profile"),
        ({"gpu": [2, "t4"]}, "names a profile"),
    ],
    ids=str,
)
def test_a_bad_list_of_profiles(options, message):
    with pytest.raises(FxshardError, match=message):
        parse_options(**options)
