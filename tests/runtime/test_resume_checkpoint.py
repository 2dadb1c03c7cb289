"""Resuming gives the same next step, however the weights are cut. Run as a script, it is one rank."""

import errno
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from fxshard import FxshardError
from fxshard.runtime.checkpoint.encoded_weights import digest
from fxshard.runtime.checkpoint.resume import HeldModel, WeightSlice, load_checkpoint, save_checkpoint

SAMPLES = Path(__file__).parents[1] / "data"
SHAPES = {"table": (6, 4), "bias": (5,), "scale": ()}
WHOLE = [(name, None, ()) for name in SHAPES]
ROWS = [
    ("table", 0, ((0, 1), (3, 5))),
    ("table", 0, ((1, 4), (5, 6))),
    ("table", 0, ()),
    ("bias", 0, ((0, 2),)),
    ("bias", None, ()),
    ("scale", None, ()),
]
COLUMNS = [("table", 1, ((0, 3),)), ("table", 1, ((0, 3),)), ("table", 1, ((2, 4),)), *WHOLE[1:]]
UNEVEN = [("table", 0, ((0, 1), (3, 6))), ("table", 0, ((1, 3),)), ("table", 0, ()), *WHOLE[1:]]
ADAMW = partial(torch.optim.AdamW, lr=0.1)
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


def values(name, dim, ranges, phase):
    whole = (torch.arange(torch.Size(SHAPES[name]).numel()) + phase).sin().reshape(SHAPES[name])
    if dim is None:
        return whole
    return whole.index_select(
        dim, torch.tensor([i for span in ranges for i in range(*span)], dtype=torch.long)
    )


class Run:
    def __init__(self, layout, make=ADAMW, steps=0, group=None, encoded=None):
        self.encoded = encoded or {}
        self.slices = [
            WeightSlice(n, SHAPES[n], d, r, nn.Parameter(values(n, d, r, 0.5))) for n, d, r in layout
        ]
        groups = [
            [p.parameter for p in self.slices if (p.name == "table") == first] for first in (True, False)
        ]
        self.optimizer = make([{"params": weights} for weights in groups if weights])
        self.buffers, self.group = {"steps": torch.tensor(0)}, group
        if steps and groups[1]:
            self.optimizer.param_groups[-1]["lr"] = np.float64(0.25)  # as a scheduler would
        for _ in range(steps):
            self.step()

    def step(self):
        self.buffers["steps"] += 1
        for weight_slice in self.slices:
            weight_slice.parameter.grad = values(
                weight_slice.name, weight_slice.dim, weight_slice.ranges, self.buffers["steps"].item()
            )
        self.optimizer.step()

    def save(self, folder):
        save_checkpoint(folder, self.held("model"), self.optimizer, self.group)

    def load(self, folder, fingerprint="model"):
        load_checkpoint(folder, self.held(fingerprint), self.optimizer, self.group)
        return self

    def held(self, fingerprint):
        return HeldModel(self.slices, self.buffers, fingerprint, encoded=self.encoded)


def assert_resumes(folder, layout, make=ADAMW, steps=2, group=None, already=0, encoded=None):
    resumed, unbroken = Run(layout, make, already, group, encoded).load(folder), Run(layout, make, steps + 1)
    resumed.step()
    torch.testing.assert_close([p.parameter for p in resumed.slices], [p.parameter for p in unbroken.slices])


@pytest.mark.parametrize("make", [ADAMW, SGD])
@pytest.mark.parametrize("saved", [WHOLE, ROWS, COLUMNS])
def test_under_any_other_slices(tmp_path, saved, make):
    Run(saved, make, steps=2).save(tmp_path)
    for layout in (WHOLE, ROWS, COLUMNS):
        assert_resumes(tmp_path, layout, make)
    assert_resumes(tmp_path, ROWS, make, already=5)


def test_the_random_state_returns(tmp_path):
    Run(WHOLE).save(tmp_path)
    drawn = torch.rand(3)
    Run(ROWS).load(tmp_path)
    assert torch.equal(torch.rand(3), drawn)


def test_adafactor_needs_whole_weights(tmp_path):
    make = partial(torch.optim.Adafactor, lr=0.1)
    Run(WHOLE, make, steps=2).save(tmp_path)
    assert_resumes(tmp_path, WHOLE, make)
    for action in (Run(COLUMNS, make).load, Run(COLUMNS, make, steps=1).save):
        with pytest.raises(FxshardError, match="tp=1"):
            action(tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_stays_readable(version):
    assert_resumes(SAMPLES / f"checkpoint-format-{version}", COLUMNS)


def test_a_checkpoint_beside_encoded_weights_stays_readable():
    """The digest is part of the format too, so it is computed here again."""
    sample, decoded = SAMPLES / "checkpoint-format-4", torch.tensor([[1.0, -0.0], [0.5, -2.0]])
    frozen = {"frozen": {"encoding": "nf4", "dtype": "float32", "sha256": digest(decoded)}}
    assert_resumes(sample, COLUMNS, encoded=frozen)
    with pytest.raises(FxshardError, match="frozen in nf4"):
        Run(COLUMNS).load(sample)


def eight_bit(groups):
    """The table's first slice in UNEVEN gets 8-bit state, and its second, which is smaller, 32-bit state."""
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(groups, lr=0.1, min_8bit_size=9)


@pytest.mark.parametrize(("saved", "version"), [(WHOLE, 2), (UNEVEN, 3)])
def test_8_bit_state_resumes_on_the_same_slices_and_no_others(tmp_path, saved, version):
    Run(saved, eight_bit, steps=2).save(tmp_path)
    assert json.loads((tmp_path / "checkpoint.json").read_text())["format"] == version
    assert_resumes(tmp_path, saved, eight_bit)
    assert_resumes(tmp_path, saved, eight_bit, already=5)
    for layout in (WHOLE, UNEVEN, COLUMNS):
        if layout is not saved:
            with pytest.raises(FxshardError, match=r"table is not element-wise.*same plan"):
                Run(layout, eight_bit).load(tmp_path)


def test_state_stored_by_slice_stays_readable():
    assert_resumes(SAMPLES / "checkpoint-format-3", UNEVEN, eight_bit)


def assert_refused_unchanged(folder):
    run, untouched = Run(COLUMNS, steps=5), Run(COLUMNS, steps=5)
    random_state = torch.get_rng_state()
    with pytest.raises(FxshardError):
        run.load(folder)
    assert torch.equal(torch.get_rng_state(), random_state)
    for each in (run, untouched):
        each.step()
    torch.testing.assert_close(
        *([weight_slice.parameter for weight_slice in each.slices] for each in (run, untouched))
    )


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "training.pt", "../checkpoint.json"])
def test_a_flipped_bit_is_noticed(tmp_path, name):
    Run(ROWS, steps=2).save(tmp_path)
    file = tmp_path / "state-1" / name
    saved = file.read_bytes()
    for position in range(5, len(saved) - 1, len(saved) // 7):
        file.write_bytes(saved[:position] + bytes([saved[position] ^ 2]) + saved[position + 1 :])
        assert_refused_unchanged(tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_a_refused_load_changes_nothing(tmp_path, version):
    shutil.copytree(SAMPLES / f"checkpoint-format-{version}", tmp_path, dirs_exist_ok=True)
    (file,) = tmp_path.rglob("*.distcp")
    file.write_bytes(file.read_bytes()[:-200])
    assert_refused_unchanged(tmp_path)


def test_refusals(tmp_path):
    with pytest.raises(FxshardError, match=r"no checkpoint\.json"):
        Run(WHOLE).load(tmp_path)
    with pytest.raises(FxshardError, match="No process holds some of weights/table"):
        Run(ROWS[1:]).save(tmp_path)
    Run(WHOLE, steps=1).save(tmp_path)
    with pytest.raises(FxshardError, match="another model"):
        Run(WHOLE).load(tmp_path, "other")
    with pytest.raises(FxshardError, match="AdamW, not of SGD"):
        Run(WHOLE, SGD).load(tmp_path)
    next(tmp_path.rglob("*.distcp")).write_bytes(b"")
    with pytest.raises(FxshardError, match="damaged"):
        Run(WHOLE).load(tmp_path)
    (tmp_path / "checkpoint.json").write_text(json.dumps({"format": 5}))
    with pytest.raises(FxshardError, match="Upgrade"):
        Run(WHOLE).load(tmp_path)


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failed_save_leaves_the_last_one(tmp_path, monkeypatch, call):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Run(WHOLE, steps=2).save(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(FxshardError, match="No space left"):
        patch.setattr(os, call, full)
        patch.setattr("shutil.rmtree", lambda *args, **kwargs: None)  # a killed process clears nothing up
        Run(ROWS, steps=3).save(tmp_path)
    assert_resumes(tmp_path, WHOLE)
    Run(ROWS, steps=3).save(tmp_path)
    assert_resumes(tmp_path, WHOLE, steps=3)
    assert len(list(tmp_path.iterdir())) == 2


def test_between_one_process_and_two(tmp_path):
    Run(ROWS, steps=2).save(tmp_path / "one")
    ranks = [subprocess.Popen([sys.executable, __file__, str(tmp_path), str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for name in ("split", "zero"):
        assert_resumes(tmp_path / name, COLUMNS)


def one_rank(folder, rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    group, layout = dist.new_group(backend="gloo"), [ROWS[:1], ROWS[1:]][rank]
    zero = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, lr=0.1)
    torch.manual_seed(rank)
    Run(layout, steps=2, group=group).save(folder / "split")
    Run(WHOLE, zero, steps=2, group=group).save(folder / "zero")
    for name in ("one", "zero", "split"):
        assert_resumes(folder / name, layout, group=group)
        assert_resumes(folder / name, WHOLE, zero, group=group)
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
    with pytest.raises(FxshardError, match="another model"):  # on both, though only one is wrong
        Run(layout, group=group).load(folder / "one", ["model", "other"][rank])
    dist.destroy_process_group()


if __name__ == "__main__":
    one_rank(Path(sys.argv[1]), int(sys.argv[2]))
