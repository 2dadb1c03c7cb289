"""The verifier catches graphs that are broken on purpose, and the dump shows every pass."""

import os
from dataclasses import replace

import pytest

from fxshard import FxshardError
from fxshard.core import collectives
from fxshard.core.cross_mesh import cross_mesh
from fxshard.core.graph import aten, info, results, set_info
from fxshard.core.local_graph import LocalInfo, set_local_info
from fxshard.core.sharding import PARTIAL, REPLICATE, PerRank, set_sharding, sharding_of
from fxshard.passes import lower as lowering
from fxshard.passes.lower import lower
from fxshard.passes.microbatch import Merge
from fxshard.passes.printer import format_graph
from fxshard.passes.reshard import Resharder
from fxshard.passes.verify import BrokenInvariant
from tests.passes.residual_mlp import SHARDINGS, on_stages, on_widths, traced


def run_all_passes():
    lowered = lower(traced(), 2, SHARDINGS, True, on_stages(0, 0, 1, 1, recomputed=True))
    lowered.rank_graph(stage=1, tp_rank=0)
    return lowered


def first(graph, target):
    return graph.find_nodes(op="call_function", target=target)[0]


def bypass(target):
    def spoil(result):
        node = first(result.graph, target)
        node.replace_all_uses_with(node.args[0])
        result.graph.erase_node(node)

    return spoil


def reshard(target, change):
    def spoil(sharded):
        node = first(sharded.graph, target)
        set_sharding(node, change(sharding_of(node)))

    return spoil


def make_a_cycle(sharded):
    first(sharded.graph, aten.relu.default).update_arg(0, results(sharded.graph)[0])


def use_before_defining(sharded):
    relu = first(sharded.graph, aten.relu.default)
    relu.append(relu.args[0])


def claim_no_weights(microbatch):
    relu = first(microbatch.trace.graph, aten.relu.default)
    set_info(relu, replace(info(relu), parameter_free=True))


def drop_a_transfer(stages):
    return [replace(stages[0], sent=stages[0].sent[1:]), replace(stages[1], received=stages[1].received[1:])]


def recompute_a_collective(stages):
    return [replace(stage, regions=dict.fromkeys(stage.nodes, 0)) for stage in stages]


def lose_a_feed(rank):
    set_local_info(rank.graph.find_nodes(op="placeholder")[0], LocalInfo())


def leave_a_per_rank_argument(rank):
    first(rank.graph, collectives.replicate_to_partial).update_arg(1, PerRank((0, 1)))


# Each changes the result of a pass in place, or returns another one.
FAULTS = [
    ("divide_batch", claim_no_weights, "only parameter-free operands"),
    ("divide_batch", lambda batch: replace(batch, merges=(Merge.SUM,)), "rows in the dim that is joined"),
    ("propagate_shardings", bypass(collectives.copy_to_tensor_group), "go through copy_to_tensor_group"),
    ("propagate_shardings", bypass(collectives.all_reduce), "go through all_reduce"),
    ("propagate_shardings", reshard(aten.relu.default, lambda _: REPLICATE), "go through all_gather"),
    ("propagate_shardings", reshard(collectives.all_reduce, lambda _: PARTIAL), "Partial into Replicate"),
    ("propagate_shardings", reshard(aten.linear.default, lambda _: REPLICATE), "keep_first_gradient"),
    ("propagate_shardings", reshard(aten.relu.default, lambda s: replace(s, n=8)), "the whole factor"),
    ("propagate_shardings", reshard(aten.relu.default, lambda s: replace(s, inner=2)), "must divide"),
    ("propagate_shardings", make_a_cycle, "no cycle"),
    ("propagate_shardings", use_before_defining, "an earlier node"),
    ("propagate_shardings", lambda sharded: replace(sharded, roles=()), "one tensor for each role"),
    ("split_stages", drop_a_transfer, "receive or compute each operand"),
    ("split_stages", lambda stages: [stages[0], replace(stages[1], received=())], "what the stage before"),
    ("split_stages", lambda stages: [stages[0], replace(stages[1], results=())], "exactly one stage"),
    ("split_stages", recompute_a_collective, "must not communicate"),
    ("to_local", lose_a_feed, "must have a Feed"),
    ("to_local", leave_a_per_rank_argument, "stand for another value"),
    ("outline_regions", bypass(collectives.all_reduce), "all of its stage's collectives"),
]


def spoil_pass(monkeypatch, name, spoil):
    run_pass = getattr(lowering, name)

    def spoiled(*args):
        result = run_pass(*args)
        return spoil(result) or result

    monkeypatch.setattr(lowering, name, spoiled)


@pytest.mark.parametrize(("name", "spoil", "message"), FAULTS, ids=[message for _, _, message in FAULTS])
def test_a_fault_is_blamed_on_its_pass(name, spoil, message, monkeypatch):
    spoil_pass(monkeypatch, name, spoil)
    with pytest.raises(BrokenInvariant, match=f"The pass {name}.* broke an invariant.*{message}"):
        run_all_passes()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (bypass(cross_mesh), "go through cross_mesh"),
        (reshard(cross_mesh, lambda _: PARTIAL), "disjoint shards"),
    ],
)
def test_a_fault_between_widths_is_caught(spoil, message, monkeypatch):
    spoil_pass(monkeypatch, "propagate_shardings", spoil)
    with pytest.raises(BrokenInvariant, match=message):
        lower(traced(), 3, {}, False, on_widths())


def test_a_resharder_that_forgets_gradients_is_caught_and_the_op_is_shown(monkeypatch):
    monkeypatch.setattr(Resharder, "may_require_grad", lambda self, x: False)
    with pytest.raises(BrokenInvariant, match=r"copy_to_tensor_group.*\n.*= linear\("):
        run_all_passes()


def test_nothing_is_verified_unless_asked(monkeypatch):
    spoil_pass(monkeypatch, "propagate_shardings", bypass(collectives.copy_to_tensor_group))
    monkeypatch.delenv("FXSHARD_VERIFY")
    assert "copy_to_tensor_group" not in format_graph(run_all_passes().trace.graph)


def test_the_dump_has_a_file_for_each_pass(monkeypatch, tmp_path):
    monkeypatch.setenv("FXSHARD_DUMP", str(tmp_path / "dump"))
    run_all_passes()
    lowered = run_all_passes()
    assert sorted(os.listdir(tmp_path / "dump")) == ["000_tp2", "001_tp2"]
    folder = tmp_path / "dump" / "001_tp2"
    assert sorted(os.listdir(folder)) == [
        "0_trace.txt",
        "1_divide_batch.txt",
        "2_propagate_shardings.txt",
        "3_split_stages.txt",
        "4_to_local.stage1.tp_rank0.txt",
        "5_outline_regions.stage1.tp_rank0.txt",
    ]
    assert (folder / "2_propagate_shardings.txt").read_text() == format_graph(lowered.trace.graph)
    assert "result 0: Shard(dp, dim 0)" in (folder / "1_divide_batch.txt").read_text()


def test_a_broken_graph_is_dumped_before_it_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("FXSHARD_DUMP", str(tmp_path))
    spoil_pass(monkeypatch, "propagate_shardings", bypass(collectives.all_reduce))
    with pytest.raises(BrokenInvariant):
        run_all_passes()
    assert "Partial(tp)" in (tmp_path / "000_tp2" / "2_propagate_shardings.txt").read_text()


def test_a_dump_folder_that_is_a_file_is_refused(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FXSHARD_DUMP", str(tmp_path / "file"))
    with pytest.raises(FxshardError, match="FXSHARD_DUMP"):
        run_all_passes()
