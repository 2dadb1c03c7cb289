from dataclasses import replace
from xml.etree import ElementTree

import pytest
from rich.cells import cell_len

from fxshard import Sweep
from fxshard.core.plan import Finding
from fxshard.core.sweep import SweepRow
from fxshard.visualize.page import chart_svg, sweep_page
from fxshard.visualize.sweep_chart import speed_chart
from tests.sample_plans import sample_plan
from tests.visualize.test_report import HOSTILE, elements, shown, words


def sweep_of(speeds, name="acme/decoder-7b"):
    """Return a sweep in which 1 GPU does not fit, 2 are ruled out, and these counts have these speeds."""
    rows = [
        SweepRow(1, sample_plan(1, 1, memory="8GiB", name=name), "at best it needs more."),
        SweepRow(2, None, f"{name} is too short. Lower pp."),
    ]
    for gpus, speed in speeds.items():
        findings = (
            Finding("same", "True of all."),
            *[Finding("odd", f"{gpus} is odd for {name}.")] * (gpus % 2),
        )
        plan = replace(sample_plan(gpus, 1, name=name), step_seconds=1 / speed, findings=findings)
        rows.append(SweepRow(gpus, plan))
    return Sweep(tuple(rows))


SPEEDS = {4: 2, 5: 2, 8: 3.6, 9: 3.6, 16: 4}


@pytest.mark.parametrize(
    ("speeds", "stop", "fastest"),
    [
        (SPEEDS, 8, 16),  # 5 gains nothing, but 8 does
        ({4: 1, 8: 1.26}, None, 8),
        ({4: 1, 8: 1.24}, 4, 8),
        ({4: 1, 8: 1, 16: 0.5}, 4, 4),
        ({4: 1}, None, 4),
        ({}, None, None),
    ],
)
def test_where_more_stop_paying(speeds, stop, fastest):
    sweep = sweep_of(speeds)
    assert (sweep.stops_paying_at, sweep.fastest) == (stop, fastest)
    assert ("ore stop paying" in words(sweep)) == ("ore stop paying" in sweep_page(sweep)) == bool(stop)


def test_the_terminal_and_the_page_say_the_same():
    sweep = sweep_of(SPEEDS)
    parts = (
        "FITS FROM 4",
        "More stop paying at 8 GPUs, 1.80 times as fast. The fastest, 16, gains 11% for 100% more GPUs.",
        "does not fit: at best it needs more",
        "ruled out: acme/decoder-7b is too short",
        "tp 9, recompute",
        "278 ms",
        "True of all.",
        "5 is odd",
    )
    for text in (words(sweep), sweep_page(sweep)):
        assert [part for part in parts if part not in text] == []
    assert "5,9 On 5: 5 is odd" in words(sweep) and "9 is odd" in sweep_page(sweep)


def test_the_bars_are_as_long_as_the_speeds():
    sweep = sweep_of(SPEEDS)
    lines = [line for line in shown(sweep, encoding="ascii").splitlines() if "#" in line]
    assert "fewest that fit" in lines[0] and "more stop paying" in lines[2]
    assert [line.count("#") / lines[0].count("#") for line in lines] == pytest.approx(
        [1, 1, 1.8, 1.8, 2], rel=0.06
    )
    bars = ElementTree.fromstring(chart_svg(speed_chart(sweep))).findall("g/rect")
    heights = [float(bar.get("height")) for bar in bars]
    assert [height / heights[0] for height in heights] == pytest.approx([1, 1, 1.8, 1.8, 2], rel=0.01)


@pytest.mark.parametrize("width", [40, 80])
def test_lines_fit_and_names_stay_text(width):
    sweep = sweep_of(SPEEDS, HOSTILE)
    assert max(map(cell_len, shown(sweep, width).splitlines())) <= width
    for text in (shown(sweep, width), sweep_page(sweep), sweep._repr_html_()):
        assert "\x1b" not in text and "\u202e" not in text
    for tag, attributes in elements(sweep_page(sweep)):
        assert tag not in ("img", "script", "link") and not {"src", "href"} & attributes.keys()


def test_the_json_of_format_1():
    document = sweep_of(SPEEDS).to_dict()
    marks = {"sweep_format": 1, "fewest_that_fit": 4, "stops_paying_at": 8, "fastest": 16}
    assert document.items() >= marks.items()
    assert document["rows"][1] == {
        "gpus": 2,
        "fits": False,
        "reason": "acme/decoder-7b is too short. Lower pp.",
    }
    assert document["rows"][2] == {
        "gpus": 4, "fits": True, "reason": None, "widths": [4], "idle": 0, "tp": 4, "pp": 1, "dp": 1,
        "microbatches": 4, "zero": 0, "step_seconds": 0.5, "comm_bytes": 2**30, "host_bytes": 0, "speedup": 1,
        "peak_bytes": 26 * 2**30, "limit_bytes": sample_plan().ranks[0].limit_bytes, "generation": None,
        "findings": [{"kind": "same", "message": "True of all."}], "advice": [],
    }  # fmt: skip
