"""Forecast speed from 1 to 16 GPUs, as a table and as the plot in docs/benchmarks.md.

python benchmarks/scaling.py
"""

import sys
from itertools import pairwise
from pathlib import Path

import fxshard
from fxshard.core.units import format_seconds
from fxshard.visualize import sweep_chart, sweep_summary
from fxshard.visualize.page import chart_svg

ROOT = Path(__file__).parents[1]
COUNTS = range(1, 17)
SHARED = {"gpu": "a100-80gb", "dtype": "bfloat16", "batch": 8, "objective": "time"}
JOBS = {
    "GPT-J-6B, generating": ("gpt-j-6b", {"mode": "generate", "seq": 512, "new_tokens": 128}),
    "GPT-J-6B, training": ("gpt-j-6b", {"mode": "train", "seq": 2048}),
    "Llama-3.1-70B, training with LoRA": ("llama-3.1-70b", {"mode": "train", "seq": 2048, "lora": 16}),
}
MARGIN = 16  # around each chart
ROUNDING = 1.001  # a step that is longer by less than this is a tie


def picture(sweeps: dict[str, fxshard.Sweep]) -> str:
    """Return the charts one below another, on white so that they can be read on a dark page too."""
    pitch = sweep_chart.HEIGHT + MARGIN
    width, height = sweep_chart.WIDTH + 2 * MARGIN, len(sweeps) * pitch + MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'height="{height}" color="#222">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
    ]
    for index, (title, sweep) in enumerate(sweeps.items()):
        chart = chart_svg(sweep_chart.speed_chart(sweep, f"{title}: forecast speed"))
        lines.append(f'<g transform="translate({MARGIN} {MARGIN + index * pitch})">{chart}</g>')
    return "\n".join([*lines, "</svg>\n"])


def table(sweeps: dict[str, fxshard.Sweep]) -> str:
    """Return each count's step time and layout, in Markdown."""

    def cell(plan: fxshard.Plan | None) -> str:
        if plan is None:
            return "does not fit"
        return f"{format_seconds(plan.step_seconds)}: {sweep_summary.layout(plan)}"

    rows = [["GPUs", *sweeps], ["--:", *["---"] * len(sweeps)]]
    rows += [[str(gpus), *(cell(sweep.plans.get(gpus)) for sweep in sweeps.values())] for gpus in COUNTS]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    sweeps = {
        title: fxshard.sweep(ROOT / "examples" / model, COUNTS, **SHARED, **options)
        for title, (model, options) in JOBS.items()
    }
    (ROOT / "docs/scaling.svg").write_text(picture(sweeps), encoding="utf-8")
    print(table(sweeps))
    slower = [
        f"{title} is slower on {more.gpus} GPUs than on {fewer.gpus}."
        for title, sweep in sweeps.items()
        for fewer, more in pairwise(sweep.plans.values())
        if more.step_seconds > ROUNDING * fewer.step_seconds
    ]
    sys.exit("\n".join(slower) or 0)


if __name__ == "__main__":
    main()
