import itertools

import pytest

from fxshard.core.mesh import Coordinates, MeshAxis, Pipeline


def test_ranks_are_numbered_by_replica_then_stage_then_tensor_group():
    pipeline = Pipeline.uniform(tp=2, pp=3, dp=2)
    assert pipeline.coordinates[9] == Coordinates(dp_rank=1, stage=1, tp_rank=1)
    assert pipeline.meshes[1].groups(MeshAxis.TP) == [[2, 3], [8, 9]]
    assert pipeline.meshes[1].groups(MeshAxis.DP) == [[2, 8], [3, 9]]
    assert pipeline.pipeline_groups() == [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9, 11]]
    assert pipeline.holder_groups([0, 2]) == [[0, 4, 6, 10], [1, 5, 7, 11]]


def test_stages_of_different_widths_pass_over_idle_ranks():
    pipeline = Pipeline.of((2, 1), replicas=2, idle_ranks=(0, 4))
    assert [mesh.ranks for mesh in pipeline.meshes] == [((1, 2), (5, 6)), ((3,), (7,))]
    assert list(pipeline.coordinates) == [1, 2, 3, 5, 6, 7]


@pytest.mark.parametrize(("tp", "pp", "dp"), list(itertools.product([1, 3], [1, 2], [1, 5])))
def test_each_kind_of_group_has_every_rank_once(tp, pp, dp):
    pipeline, ranks = Pipeline.uniform(tp, pp, dp), list(range(tp * pp * dp))
    assert [pipeline.rank_at(*coordinates) for coordinates in pipeline.coordinates.values()] == ranks
    for groups in (pipeline.groups(MeshAxis.TP), pipeline.groups(MeshAxis.DP), pipeline.pipeline_groups()):
        assert sorted(rank for group in groups for rank in group) == ranks
