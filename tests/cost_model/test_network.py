"""Links and limits, against clusters drawn by hand."""

from dataclasses import replace

import pytest

from fxshard.core.cluster import Cluster
from fxshard.core.mesh import Pipeline
from fxshard.cost_model.hardware.profiles import find_gpu
from fxshard.cost_model.network import Link, find_links
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.options import parse_options

GPU = replace(
    find_gpu("cpu"), link_bytes_per_s=100, link_latency_s=1, network_bytes_per_s=10, network_latency_s=9
)
IN_NODE, NETWORK = Link(100, 1), Link(10, 9)


def links(tp, pp, dp, gpus_per_node):
    return find_links(Cluster(GPU, (1,) * (tp * pp * dp), gpus_per_node), Pipeline.uniform(tp, pp, dp))


def test_groups_inside_a_node_have_its_link():
    two_nodes = links(tp=2, pp=2, dp=2, gpus_per_node=4)
    assert (two_nodes.tensor_group, two_nodes.pipeline_group) == (IN_NODE, IN_NODE)
    assert two_nodes.replica_group == NETWORK


def test_the_ranks_of_a_ring_in_one_node_pool_their_network():
    assert links(tp=1, pp=1, dp=8, gpus_per_node=4).replica_group == Link(4 * 10, (3 * 1 + 9) / 4)
    assert links(tp=2, pp=1, dp=4, gpus_per_node=4).replica_group == Link(2 * 10, (1 + 9) / 2)


@pytest.mark.parametrize(
    ("tp", "pp", "dp", "boundaries"),
    [
        (2, 4, 1, (IN_NODE, NETWORK, IN_NODE)),
        (1, 3, 2, (NETWORK, IN_NODE)),  # the second replica is ranks 3 | 4 5
    ],
)
def test_a_boundary_is_as_slow_as_in_its_worst_replica(tp, pp, dp, boundaries):
    assert links(tp, pp, dp, gpus_per_node=4).boundaries == boundaries


def test_a_place_in_the_mesh_has_the_limit_of_its_smallest_replica():
    request = parse_options(gpus=8, gpu="cpu", memory=[size * 2**30 for size in (1, 9, 3, 9, 9, 2, 9, 4)])
    assert (ParallelConfig.uniform(request, 2, 2, 2, 1, 0).limits_bytes / 2**30).tolist() == [[1, 2], [3, 4]]
