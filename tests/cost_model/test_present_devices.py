"""Plans for the devices that are present, with a stand-in for what torch.cuda says of them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import fxshard
from fxshard import api
from fxshard.cost_model.hardware.devices import describe_device
from fxshard.options import parse_options
from fxshard.runtime.world import World

GIB, MIB = 2**30, 2**20
H100, L4 = ("NVIDIA H100 80GB HBM3", 80 * GIB, 9, 0), ("NVIDIA L4", 24 * GIB, 8, 9)


@pytest.fixture
def machine(monkeypatch):
    """Two H100s and two L4s. `contexts` records the GPUs on which a context would have been made."""
    cards = [H100, H100, L4, L4]
    state = SimpleNamespace(used=[500 * MIB] * 4, cached=0, contexts=set())

    def properties(device):
        name, total, major, minor = cards[device.index]
        return SimpleNamespace(name=name, total_memory=total, major=major, minor=minor, uuid=device.index)

    def mem_get_info(device):
        state.contexts.add(device.index)
        total = cards[device.index][1]
        return total - state.used[device.index], total

    functions = {
        "is_available": lambda: True,
        "device_count": lambda: len(cards),
        "get_device_properties": properties,
        "mem_get_info": mem_get_info,
        "device_memory_used": lambda device: state.used[device.index],
        "memory_reserved": lambda device: state.cached,
        "memory_allocated": lambda device: 0,
    }
    for name, function in functions.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    return state


def cluster_on(*indices, **options):
    world = World(tuple(torch.device("cuda", index) for index in indices) or None)
    return api._request_in(world, options, devices_were_named=bool(indices)).cluster


def test_the_plan_is_for_the_devices_given(machine):
    cluster = cluster_on(2, 3)
    assert (cluster.gpu.name, cluster.limits_bytes, cluster.whole_bytes) == ("l4", (24 * GIB,) * 2, ())
    assert machine.contexts == {2, 3}


def test_without_devices_only_the_gpus_that_will_run_are_asked(machine):
    assert cluster_on(gpus=2).gpu.name == "h100-80gb"
    assert machine.contexts == {0, 1}


def test_a_device_that_is_named_twice_shares_its_memory(machine):
    assert cluster_on(0, 0, 1).limits_bytes == (40 * GIB, 40 * GIB, 80 * GIB)
    assert cluster_on(0, 0, gpu="v100-32gb").limits_bytes == (16 * GIB,) * 2
    assert cluster_on(0, 0, memory="50GiB").limits_bytes == (50 * GIB,) * 2


def test_the_limit_is_what_is_free(machine):
    machine.used[1] += 10 * GIB
    cluster = cluster_on(0, 1)
    assert (cluster.limits_bytes, cluster.whole_bytes) == ((80 * GIB, 70 * GIB), (80 * GIB,) * 2)
    machine.used[1] += 7 * MIB
    assert cluster_on(0, 1) == cluster
    machine.cached = 4 * GIB  # torch's own cache can be used again
    assert cluster_on(0, 1).limits_bytes == (80 * GIB, 74 * GIB)


def test_planning_alone_makes_no_context(machine, monkeypatch):
    machine.used[0] += 10 * GIB
    assert parse_options(gpus=2).cluster.limits_bytes == (70 * GIB, 80 * GIB)
    monkeypatch.setenv("WORLD_SIZE", "2")  # ranks that read at different moments must still agree
    assert parse_options().cluster.limits_bytes == (80 * GIB,) * 2
    assert not machine.contexts


def test_plan_takes_devices_too(machine):
    options = {"example_inputs": (torch.ones(2, 8),), "devices": ["cuda:2", 3, "cuda:3"]}
    cluster = fxshard.plan(torch.nn.Linear(8, 8), **options).request.cluster
    assert (cluster.gpu.name, cluster.limits_bytes) == ("l4", (24 * GIB, 12 * GIB, 12 * GIB))
    assert not machine.contexts
    with pytest.raises(fxshard.FxshardError, match="devices names 3"):
        fxshard.plan(torch.nn.Linear(8, 8), gpus=2, **options)


def test_without_nvml_the_limit_is_the_whole_memory(machine, monkeypatch):
    def missing(device):
        raise ModuleNotFoundError("pynvml")

    machine.used[0] += 10 * GIB
    monkeypatch.setattr(torch.cuda, "device_memory_used", missing)
    assert parse_options(gpus=1).cluster.limits_bytes == (80 * GIB,)


def test_under_torchrun_each_rank_asks_its_own_gpu_and_all_agree(machine):
    machine.used[2] += 4 * GIB
    own = [torch.device("cuda", 0), torch.device("cuda", 2)]
    answers = [[describe_device(device, in_use=True)] for device in own]
    requests = []
    for rank, device in enumerate(own):
        machine.contexts.clear()
        peers = SimpleNamespace(rank=rank, size=2, from_all=lambda value: answers)
        requests.append(api._request_in(World((device,), peers), {}, devices_were_named=False))
        assert machine.contexts == {device.index}
    assert requests[0] == requests[1] and requests[0].executor == "torchrun"
    cluster = requests[0].cluster
    assert (cluster.spelled, cluster.limits_bytes) == ("h100-80gb,l4", (80 * GIB, 20 * GIB))


def test_rocm_has_no_compute_capability(machine, monkeypatch):
    device = torch.device("cuda", 2)
    assert describe_device(device, in_use=False).compute_capability == 8.9
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert describe_device(device, in_use=False).compute_capability is None


def test_a_device_type_that_says_nothing_of_itself_gets_the_default_figures(monkeypatch):
    monkeypatch.setattr(torch, "get_device_module", lambda device: SimpleNamespace())
    world = World(tuple(torch.device("xpu", index) for index in (0, 1, 1)))
    with pytest.warns(fxshard.FxshardWarning, match="No profile for xpu"):
        cluster = api._request_in(world, {}, devices_were_named=True).cluster
    assert (cluster.gpu.name, cluster.gpu.compute_capability) == ("a100-80gb-pcie", None)
    assert cluster.limits_bytes == (80 * GIB, 40 * GIB, 40 * GIB)


def test_ranks_on_the_cpu_share_the_host_but_may_swap(monkeypatch):
    monkeypatch.setattr("fxshard.cost_model.hardware.devices.host_memory_bytes", lambda: 4000)
    module, example = torch.nn.Linear(64, 64), (torch.ones(2, 64),)
    plan = fxshard.compile(module, devices=["cpu"] * 2, example_inputs=example).plan
    assert (plan.request.cluster.gpu.name, plan.request.executor) == ("cpu", "one-process")
    (finding,) = (finding for finding in plan.findings if finding.kind == "memory-in-use")
    assert plan.fits and "2.0 KiB is free" in finding.message


def test_the_cpu_stands_in_for_a_named_gpu():
    world = World((torch.device("cpu"),) * 12)
    request = api._request_in(world, {"gpu": "t4"}, devices_were_named=True)
    assert request == replace(parse_options(gpus=12, gpu="t4"), executor="one-process")


def test_all_ranks_take_the_smallest_host_as_the_limit(machine, monkeypatch):
    monkeypatch.setattr("fxshard.cost_model.hardware.devices.host_memory_bytes", lambda: 512 * GIB)
    assert cluster_on(0, 1, offload="auto").host_memory_bytes == 512 * GIB
    assert cluster_on(0, 1).host_memory_bytes is None

    def with_a_smaller_node(world, own):
        return [own, [replace(own[0], identity="another node", host_bytes=256 * GIB)]]

    monkeypatch.setattr(World, "from_all", with_a_smaller_node)
    assert cluster_on(0, gpus=2, offload="auto").host_memory_bytes == 256 * GIB
    assert cluster_on(0, gpus=2, offload="auto", host_memory="1TiB").host_memory_bytes == 1024 * GIB
