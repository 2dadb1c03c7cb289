"""Flags, exit statuses and streams, with the work behind each command replaced."""

import json
import logging
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest

from fxshard import DoesNotFit, FxshardError, FxshardWarning, Plan, __version__
from fxshard.cli import main
from tests.sample_plans import sample_plan


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line, work):
        command = line.split()[0]
        module = "fxshard.api" if command == "plan" else f"fxshard.{command}"
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(**{command: work}))
        with pytest.raises(SystemExit) as end:
            main(line.split())
        return end.value.code, *capsys.readouterr()

    return run


def raises(error):
    def work(*args, **options):
        raise error

    return work


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("--version", 0, __version__),
        ("plan --help", 0, "--gpus"),
        ("plan m --gpus 8 --tp 3", 2, "tp=3"),
        ("plan m --gpus 2-100000", 2, "more than 128"),
        ("plan m --gpus 4-5 --tp 3", 2, "every count in 4-5"),
    ],
)
def test_answers_that_need_no_torch(line, status, text):
    command = [sys.executable, "-X", "importtime", "-m", "fxshard", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status and text in done.stdout + done.stderr
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "typer" in imported and not {"torch", "transformers"} & imported


def test_a_real_plan_ends_without_a_librarys_last_words(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1}')
    command = [sys.executable, "-m", "fxshard", "plan", tmp_path, "--gpus", "1"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.splitlines()[-1].startswith("Searching layouts")


def test_only_given_options_are_passed_on(run, tmp_path):
    def plan(model, **options):
        assert (model, options) == ("m", {"gpus": 4, "dtype": "bfloat16", "zero": 0})
        return sample_plan()

    status, out, _ = run("plan m --gpus 4 --dtype bf16 --zero 0 -o p.json --html p.html", plan)
    assert status == 0 and "Plan.load('p.json')" in out
    assert Plan.load("p.json") == sample_plan()
    assert "FITS" in (tmp_path / "p.html").read_text()


def test_libraries_are_silent_unless_verbose(run):
    def plan(model, **options):
        logging.getLogger("fxshard").info("Tracing %s", "[bold]m")
        print("chatter")
        print("chatter", file=sys.stderr)
        warnings.warn("chatter", UserWarning, stacklevel=1)
        for _ in range(2):
            warnings.warn("LayerDrop is off", FxshardWarning, stacklevel=1)
        return sample_plan()

    status, out, err = run("plan m --json", plan)
    assert (status, json.loads(out)) == (0, sample_plan().to_dict())
    assert err.splitlines() == ["Tracing [bold]m", "warning: LayerDrop is off"]
    status, out, err = run("plan m --json --verbose", plan)
    assert json.loads(out) and err.count("chatter") == 3


def test_not_fitting_is_status_1(run, tmp_path):
    work = raises(DoesNotFit("too big", sample_plan(memory="8GiB")))
    for line in ("plan m", "verify m", "emit m -o out"):
        status, out, _ = run(line, work)
        assert status == 1 and out.startswith("DOES NOT FIT")
    status, out, err = run("plan m --json -o p.json", work)
    assert (status, json.loads(out)["fits"]) == (1, False)
    assert "not written" in err and not (tmp_path / "p.json").exists()


def test_bad_input_is_status_2_and_a_crash_is_3(run):
    assert run("plan m", raises(FxshardError("no [red]\x1b"))) == (2, "", "error: no [red]\\x1b\n")
    for line in ("plan m --colour", "plan m -o .", "verify m --plan missing.json", "emit m"):
        assert run(line, raises(AssertionError()))[0] == 2
    status, _, err = run("plan m", raises(KeyError("bug")))
    assert status == 3 and "Traceback" in err


@pytest.mark.parametrize(("ok", "status", "word"), [(True, 0, "MATCHES"), (False, 1, "DOES NOT MATCH")])
def test_verify_reports_its_verdict(run, ok, status, word):
    def verify(model, plan, **options):
        check = SimpleNamespace(name="[logits]", error=0.5, tolerance=1e-4, ok=ok)
        return SimpleNamespace(ok=ok, plan=plan, checks=(check,), inputs="")

    sample_plan().save("p.json")
    code, out, _ = run("verify m --plan p.json", verify)
    assert code == status and out.startswith(word) and "[logits]" in out


def test_emit_gets_its_folder(run):
    def emit(model, plan, folder, *, weights, **options):
        assert (plan, folder.name, weights, options) == (None, "out", True, {"trust_remote_code": True})
        return [folder / "a", folder / "b"]

    assert run("emit m -o out --weights --trust-remote-code", emit) == (0, "Wrote 2 files to out\n", "")
