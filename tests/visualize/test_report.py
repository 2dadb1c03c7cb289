import ast
import io
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.console import Console

from fxshard.core.plan import Advice, Finding
from fxshard.core.words import fold_ranks
from fxshard.options import parse_options
from fxshard.visualize.commands import options_of, run_lines
from fxshard.visualize.names import fold_modules
from fxshard.visualize.page import html_page
from fxshard.visualize.summary import layout_rows, shortfall, stage_rows
from fxshard.visualize.timeline import timeline
from tests.sample_plans import kept_plan, sample_plan

LONG_NAME = "/models/" + "it's a 模型 $HOME/" * 9 + "last"
HOSTILE = "[bold]<img src=x>\x1b[2J\u202e:smile:"


def shown(plan, width=80, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    Console(file=file, width=width, force_terminal=False).print(plan)
    file.seek(0)
    return file.read()


def words(plan):
    return " ".join(shown(plan).split())


def elements(html):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html)
    return found


def test_the_verdict_comes_first_and_the_commands_last():
    lines = shown(sample_plan()).splitlines()
    assert lines[0] == "FITS  acme/decoder-7b on 4 x v100-32gb"
    assert lines[-2:] == [
        "fxshard verify acme/decoder-7b --gpus 4 --gpu v100-32gb --mode train \\",
        "  --executor torchrun",
    ]


def test_stages_cuts_findings_and_other_layouts_are_shown():
    plan = sample_plan()
    for text in (
        "model.layers.0-9",
        "[2, 512, 4096] from model.layers.9",
        "7 heads",
        "even split",
        "9 times",
    ):
        assert text in words(plan)
        assert text in html_page(plan)


def test_assumptions_are_marked():
    plan = sample_plan(batch=4, autocast="bf16")
    plan = replace(plan, request=replace(plan.request, assumed=("gpu", "seq", "dtype")))
    assert "batch 4, seq 512 (assumed), float16 (the model's own), autocast to bfloat16" in words(plan)
    assert "v100-32gb (assumed)" in words(plan)


def test_a_plan_that_does_not_fit_gives_the_shortfall_and_advice():
    plan = sample_plan(memory="24GiB")
    for text in (words(plan), html_page(plan)):
        assert all(part in text for part in ("DOES NOT FIT", "2.0 GiB short", "OVER 26.0 GiB", "--gpus 14"))
        assert "fxshard.compile" not in text
    assert "None of the settings" in words(replace(plan, advice=()))


def test_what_is_divided_offloaded_and_quantised_is_shown():
    parts = (
        "ZeRO-3",
        "64 parameters, with any gradients and optimizer state, among 2 replicas",
        "the saved activations of 3 blocks",
        "6.46K parameters as nf4 in blocks of 64",
        "24.0 GiB of 64.0 GiB of host memory",
        "6.0 GiB to and from the host, which takes 500 ms on PCIe",
    )
    for text in (words(kept_plan()), html_page(kept_plan())):
        assert [part for part in parts if part not in text] == []
    assert not any(word in words(sample_plan()) for word in ("host", "Divided", "Offloaded", "Quantised"))
    assert parse_options(**options_of(kept_plan())) == kept_plan().request


def test_host_memory_is_judged_by_the_node():
    advice = (Advice("more", "--host-memory 24GiB"), Advice("adapters", "--lora 16", changes_numbers=True))
    plan = replace(kept_plan(host_memory="20GiB"), advice=advice)
    for text in (words(plan), html_page(plan)):
        assert all(
            part in text for part in ("DOES NOT FIT", "4.0 GiB short", "adapters; changes the numbers")
        )
    assert shortfall(plan) == (
        "at best a node's host needs 24.0 GiB and has 20.0 GiB. It fits with --host-memory 24GiB. "
        "With other numbers, it fits with --lora 16."
    )
    assert "12.0 GiB of 20.0 GiB of host memory on the" in words(
        kept_plan(host_memory="20GiB", gpus_per_node=4)
    )


def test_generation_figures():
    text = words(sample_plan(mode="generate", beams=3))
    assert all(part in text for part in ("210 ms", "812 tokens/s", "4,096 tokens", "3 beams", "KV cache"))
    assert "times are for all tokens" in text


@pytest.mark.parametrize("width", [60, 80])
@pytest.mark.parametrize(
    "options", [{"name": LONG_NAME}, {"memory": 1}, {"tp": 1, "pp": 1}], ids=["name", "over", "one"]
)
def test_no_line_is_too_wide(options, width):
    text = shown(sample_plan(**options), width)
    assert max(map(cell_len, text.splitlines())) <= width


def test_bars_read_in_plain_ascii():
    assert "WWGG" in shown(sample_plan(), encoding="ascii")


def test_a_thousand_gpus_stay_small():
    plan = sample_plan(tp=8, pp=64, dp=2, microbatches=4096, layers=2)
    assert len(shown(plan).splitlines()) <= 60
    assert "needs 26.0 GiB" in words(plan)
    page = html_page(plan)
    assert len(page) < 200_000
    assert "in place of 4096" in page


@pytest.mark.parametrize("memory", ["32GiB", "8GiB"])
def test_names_stay_text(memory):
    plan = sample_plan(name=HOSTILE, memory=memory)
    first = plan.stages[0]
    first = replace(first, modules=(HOSTILE,), sends=(replace(first.sends[0], module=HOSTILE),))
    notes = {"findings": (Finding("x", HOSTILE),), "advice": (Advice(HOSTILE, HOSTILE),)}
    plan = replace(plan, stages=(first, plan.stages[1]), **notes)
    assert r"[bold]<img src=x>\x1b[2J\u202e:smile:" in shown(plan).splitlines()[0]
    for text in (shown(plan), html_page(plan), plan._repr_html_()):
        assert "\x1b" not in text and "\u202e" not in text
    for tag, attributes in elements(html_page(plan)):
        assert tag not in ("img", "script", "link") and not {"src", "href"} & attributes.keys()


def test_a_notebook_gets_one_element():
    assert elements(sample_plan()._repr_html_())[0] == ("div", {"class": "fxshard"})


def test_folding():
    paths = ["wte", "h.8", "h.9", "h.10", "h.12", "h.13.ln", "h.13.attn", "0", "1"]
    assert fold_modules(paths, 8) == ["wte", "h.{8-10, 12}", "h.13.{ln, attn}", "0-1"]
    assert fold_modules("abcdefg", 4) == ["a", "b", "(4 more)", "g"]
    assert fold_ranks([0, 1, 4, 5]) == "0-1,4-5"
    assert fold_ranks(range(0, 64, 2)) == "0,... (32)"


def test_a_row_of_several_stages_names_whole_layers():
    plan = sample_plan(pp=12, tp=1, dp=1)
    halves = [replace(stage, modules=(f"h.{i // 2}.{'am'[i % 2]}",)) for i, stage in enumerate(plan.stages)]
    rows = stage_rows(replace(plan, stages=tuple(halves)), most=8, most_modules=8)
    assert [row.modules for row in rows[:2]] == [["h.0", "h.1.a"], ["h.1.m", "h.2"]]


def test_layouts_are_compared_by_their_highest_peak():
    plan = sample_plan(gpus=4, memory="3x80GiB,1GiB")
    assert layout_rows(plan, most=3)[0][-2] == "26.0 GiB"


def test_equal_limits_are_printed_once():
    plan = sample_plan(gpus=4, memory=["24GiB", "8GiB", "8GiB", "8GiB"])
    assert options_of(plan)["memory"] == "24GiB,3x8GiB"
    assert parse_options(**options_of(plan)).cluster == plan.request.cluster


def test_the_printed_options_ask_for_the_same_plan():
    options = {"gpus": 4, "gpu": "t4", "memory": "24GiB,16GB,99B,8GiB", "batch": 8, "zero": 0, "slack": 0.2}
    plan = sample_plan(**options, gpus_per_node=2, trust_remote_code=True)
    assert parse_options(**options_of(plan)) == plan.request


def test_broken_lines_can_still_be_pasted():
    lines = run_lines(sample_plan(name=LONG_NAME), "my plan.json", width=60)
    first, second = (index for index, line in enumerate(lines) if line.startswith("# "))
    load, call = (statement.value for statement in ast.parse("\n".join(lines[:first])).body)
    assert (load.args[0].value, call.args[0].value, call.args[1].id) == ("my plan.json", LONG_NAME, "plan")
    script = "fxshard() { printf '%s\\n' \"$@\"; }\n" + "\n".join(lines[second:])
    arguments = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout
    assert arguments.splitlines() == ["verify", LONG_NAME, "--plan", "my plan.json"]


def test_a_module_is_compiled_with_the_plan_object():
    plan = sample_plan()
    lines = run_lines(replace(plan, model=replace(plan.model, loadable=False)), None, width=80)
    assert lines[0] == "model = fxshard.compile(model, plan)"
    assert not any("verify" in line for line in lines)


@pytest.mark.parametrize(
    ("options", "each_s"), [({}, 0.15), ({"loop": "backward"}, 0.15), ({"mode": "infer"}, 0.05)]
)
def test_the_timeline_has_the_bubble_of_a_balanced_pipeline(options, each_s):
    drawn = timeline(sample_plan(pp=3, microbatches=5, **options))
    assert drawn.seconds == pytest.approx((5 + 3 - 1) * each_s)


def test_a_plan_shows_itself_without_torch_whichever_module_it_is_imported_from():
    script = (
        "import sys, rich; from fxshard.core.plan import Plan; rich.print(Plan.load(sys.argv[1]));"
        "assert 'torch' not in sys.modules"
    )
    sample = Path(__file__).parents[1] / "data" / "plan-format-1.json"
    done = subprocess.run([sys.executable, "-c", script, sample], capture_output=True, text=True, check=True)
    assert "Memory per GPU" in done.stdout and "Memory by module" not in done.stdout
