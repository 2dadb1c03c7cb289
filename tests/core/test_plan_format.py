import json
import os
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

from fxshard import FxshardError, Plan
from fxshard.core.cluster import Gpu
from fxshard.core.textfile import read_json, read_text
from tests.sample_plans import kept_plan, sample_plan

SAMPLE = Path(__file__).parents[1] / "data" / "plan-format-1.json"
TABLE = ("weights", "model.embed.weight")
PROFILE = ("request", "cluster", "gpu")
NORM = ("weights", "model.norm.weight")


def changed(data, where, value):
    parent = data
    for key in where[:-1]:
        parent = parent[key]
    parent[where[-1]] = value
    return data


@pytest.mark.parametrize("options", [{}, {"mode": "generate"}, {"memory": "8GiB", "dp": 3}], ids=str)
def test_round_trip(options, tmp_path):
    plan, path = sample_plan(name="modèle\n", **options), tmp_path / "new folder" / "plan.json"
    plan.save(path)
    assert Plan.load(path) == plan == Plan.from_dict(plan.to_dict())
    assert json.loads(path.read_text()) == plan.to_dict()


def test_public_fields():
    data = sample_plan().to_dict()
    names = ("format", "gpus", "tp", "pp", "dp", "microbatches", "mode", "step_seconds", "comm_bytes")
    assert [data[name] for name in names] == [1, 4, 2, 2, 1, 4, "train", 0.75, 2**30]
    assert data["findings"][0].keys() == {"kind", "message"}
    for rank in data["ranks"]:
        assert rank.keys() == {"rank", "stage", "limit_bytes", "sent_bytes", "peak_bytes", "memory"}
        assert rank["peak_bytes"] == sum(rank["memory"].values())


def test_numpy_scalars_are_stored_as_numbers():
    plan = sample_plan()
    assert replace(plan, tp=np.int64(2), step_seconds=np.float32(0.75)).to_dict() == plan.to_dict()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_format_1_sample_loads_however_it_was_saved(encoding, tmp_path):
    (tmp_path / "plan.json").write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    plan = Plan.load(tmp_path / "plan.json")
    assert plan.weights["model.embed.weight"].ranges == (((0, 50),), ((50, 101),))
    assert repr(plan) == (
        "Plan('acme/decoder-7b', mode='train', gpus=4, tp=2, pp=2, dp=1, microbatches=4, fits=True)"
    )


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (("format",), 3, "newer format 3"),
        (("format",), None, "not an fxshard plan"),
        (("tp",), "2", "malformed.*tp"),
        (("tp",), 0, "tp is 0"),
        (("gpus",), 8, "gpus is 8"),
        (("mode",), "infer", "mode is 'infer'"),
        (("ranks",), [], "number of ranks"),
        (("stages",), [], "number of stages"),
        (("ranks", 1, "stage"), 1, "entry 1"),
        (("ranks", 1, "limit_bytes"), 0, "rank 1"),
        (("step_seconds",), float("nan"), "not finite"),
        (("request", "workload", "dtype"), "int3", "dtype"),
        (("request", "slack"), float("nan"), "slack is nan"),
        (("request", "headroom"), 1.0, "headroom is 1"),
        (("request", "executor"), "mpi", "executor"),
        (("request", "cluster", "limits_bytes", 0), -1, "memory limit"),
        ((*PROFILE, "kind"), "tpu", "profile's kind"),
        ((*PROFILE, "allocator_slack"), 1.5, "profile's allocator_slack"),
        ((*PROFILE, "link_bytes_per_s"), 0, "profile's link_bytes_per_s"),
        (("other_step_seconds",), float("nan"), "not finite"),
        (("alternatives", 0, "step_seconds"), -1, "negative"),
        ((*TABLE, "stages"), [0, 2], "from 0 to 1"),
        ((*TABLE, "blocks"), [], "one block"),
        ((*TABLE, "dim"), 2, "no dim 2"),
        ((*TABLE, "dim"), None, "no dim"),
        ((*TABLE, "ranges"), [[[0, 101]]], "tp is 2"),
        ((*TABLE, "ranges"), [[[0, 50]], [[51, 101]]], "cover index 50"),
        ((*TABLE, "ranges"), [[[0, 50]], [[50, 102]]], "within 0 to 101"),
        ((*TABLE, "ranges"), [[[20, 50], [0, 20]], [[50, 101]]], "sorted"),
    ],
)
def test_a_damaged_plan_is_refused(where, value, message):
    with pytest.raises(FxshardError, match=message):
        Plan.from_dict(changed(json.loads(SAMPLE.read_text()), where, value))


@pytest.mark.parametrize("ranges", [[[[0, 101]], []], [[[0, 60]], [[0, 10], [40, 101]]]])
def test_a_rank_may_hold_nothing_or_a_copy(ranges):
    data = json.loads(SAMPLE.read_text())
    data["weights"]["model.embed.weight"]["ranges"] = ranges
    Plan.from_dict(data)


@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"format": 1', b'{"format": 1}', b"\x80\x02"])
def test_a_file_that_is_no_plan_is_named(content, tmp_path):
    if content is not None:
        (tmp_path / "other.json").write_bytes(content)
    with pytest.raises(FxshardError, match=r"other\.json"):
        Plan.load(tmp_path / "other.json")


def test_a_failed_save_keeps_the_last_plan(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    sample_plan().save(tmp_path / "plan.json")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(FxshardError, match="no space left"):
        sample_plan(tp=3).save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").tp == 2
    assert os.listdir(tmp_path) == ["plan.json"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["é", 'name = "Müller"\n', "模型", ""])
def test_short_texts_are_read_as_they_were_written(text, encoding, tmp_path):
    mark = "\ufeff" if "16" in encoding else ""
    (tmp_path / "file").write_bytes((mark + text).encode(encoding))
    assert read_text(tmp_path / "file", "plan") == text


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n", b"\xff\xfe\x00", "Müller".encode("latin-1")])
def test_bytes_in_no_known_encoding_are_refused(data, tmp_path):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(FxshardError, match="is not text"):
        Plan.load(tmp_path / "file")


@pytest.mark.parametrize("figure", [f.name for f in fields(Gpu) if f.name not in ("name", "kind", "sources")])
def test_every_figure_of_a_stored_profile_is_checked(figure):
    for value in (float("nan"), float("inf"), -1, 10**40):
        data = json.loads(SAMPLE.read_text())
        data["request"]["cluster"]["gpu"][figure] = value
        with pytest.raises(FxshardError, match=figure):
            Plan.from_dict(data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_and_text_are_read_in_the_same_encodings(encoding, tmp_path):
    (tmp_path / "file").write_bytes('{"name": "模型"}'.encode(encoding))
    assert (
        read_json(tmp_path / "file") == json.loads(read_text(tmp_path / "file", "plan")) == {"name": "模型"}
    )


def test_the_format_2_sample_has_master_weights():
    data = json.loads(SAMPLE.with_name("plan-format-2.json").read_text())
    plan = Plan.from_dict(data)
    assert plan.has_master_weights and plan.to_dict()["format"] == data["format"] == 2
    assert (plan.request.executor, plan.request.headroom) == ("torchrun", 0.05)


def test_a_plan_of_the_first_release_has_no_margins_and_keeps_its_format():
    plan = Plan.load(SAMPLE)
    assert (plan.request.executor, plan.request.headroom, plan.has_master_weights) == ("torchrun", 0, False)
    assert plan.request.cluster.gpu.communicator_bytes == 0 and plan.to_dict()["format"] == 1


def test_how_weights_are_kept_is_stored_only_where_it_is_not_plain():
    plain, kept = sample_plan(offload="auto", zero=3).to_dict(), kept_plan().to_dict()
    assert plain["format"] == 1 and list(plain["weights"][TABLE[1]]) == [
        "shape",
        "stages",
        "blocks",
        "dim",
        "ranges",
    ]
    assert (kept["format"], kept["host_bytes"]) == (2, 24 * 2**30) and Plan.from_dict(kept) == kept_plan()


@pytest.mark.parametrize("keeping", [placement.keeping for placement in kept_plan().weights.values()])
def test_each_way_of_keeping_makes_a_plan_format_2(keeping):
    plan = sample_plan()
    assert replace(plan, weights={TABLE[1]: replace(plan.weights[TABLE[1]], keeping=keeping)}).format == 2
    assert replace(plan, offloaded=(0,)).format == replace(plan, zero=2).format == 2


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (("zero",), 1, "divided, but zero is 1"),
        (("zero",), 4, "zero is 4"),
        ((*NORM, "shape"), [], "no dims"),
        ((*NORM, "keeping", "divided"), False, "not resident"),
        ((*NORM, "keeping", "divided"), "yes", "malformed"),
        ((*NORM, "keeping", "first_replica"), 2, "first_replica 2"),
        ((*TABLE, "keeping", "encoding", "kind"), "nf3", "nf3 .* is unknown"),
        ((*TABLE, "keeping", "encoding", "block"), [64, 64], "no blocks of the shape"),
        (("offloaded",), [-1], "offloaded block"),
        (("offload_seconds",), -1, "negative"),
        (("ranks", 1, "host_bytes"), -1, "rank 1"),
        (("request", "offload"), "disk", "offload"),
        (("request", "cluster", "host_memory_bytes"), 0, "host memory"),
    ],
)
def test_a_damaged_keeping_is_refused(where, value, message):
    with pytest.raises(FxshardError, match=message):
        Plan.from_dict(changed(kept_plan().to_dict(), where, value))


def test_the_sample_with_keepings_loads():
    plan = Plan.load(SAMPLE.with_name("plan-format-2-keeping.json"))
    assert (plan.format, plan.zero, plan.offloaded, plan.host_bytes) == (2, 3, (0, 1, 2), 24 * 2**30)
    assert plan.weights == kept_plan().weights
