"""The geometry of a sweep's bar charts, which chart.svg.jinja draws. Lengths are the SVG's units."""

import math
from dataclasses import dataclass

from fxshard.core.plan import Plan, fullest
from fxshard.core.sweep import Sweep, SweepRow
from fxshard.core.units import format_bytes, format_seconds, unit_for
from fxshard.core.words import counted
from fxshard.visualize import sweep_summary

WIDTH, HEIGHT = 720, 270
LEFT, RIGHT, TOP, BOTTOM = 52, 712, 62, 228  # the edges of the area that the bars stand in

# The colours are Okabe and Ito's, as in the plan's report.
EQUAL, WIDTHS, IDLE, OVER = "equal stages", "stages of different widths", "some GPUs idle", "does not fit"
COLOURS = {EQUAL: "#0072b2", WIDTHS: "#e69f00", IDLE: "#56b4e9", OVER: "#c0392b"}

_BAR_SHARE = 0.72  # of a count's slot
_MAX_BAR_WIDTH = 48
_MAX_TICKS = 5
_MIN_LABEL_WIDTH = 30
_MAX_OVER_LIMIT = 1.5  # the memory axis ends here, so that one GPU's need does not flatten the rest


@dataclass(frozen=True)
class Bar:
    """One count. One without a value has no height, and is drawn as a cross."""

    gpus: int
    x: float  # of its middle
    height: float | None
    kind: str | None  # a key of COLOURS
    label: str  # above it, where there is room
    tooltip: str
    is_named: bool  # its count is written on the axis
    limit_y: float | None = None


@dataclass(frozen=True)
class Chart:
    """A bar for each count."""

    title: str
    bars: list[Bar]
    bar_width: float
    ticks: list[tuple[float, str]]  # the y of each grid line, and its label
    marks: dict[str, float]  # the x of each marked count, by label

    @property
    def legend(self) -> dict[str, str]:
        """The colours that are used, by their meaning."""
        return {
            kind: colour for kind, colour in COLOURS.items() if any(bar.kind == kind for bar in self.bars)
        }


def speed_chart(sweep: Sweep, title: str = "Speed") -> Chart:
    labels = {gpus: f"{speedup:.2f}" for gpus, speedup in sweep.speedups.items()}
    return _chart(sweep, f"{title}, {sweep_summary.speed_note(sweep)}", sweep.speedups, labels, {}, "x")


def memory_chart(sweep: Sweep) -> Chart:
    ranks = {row.gpus: fullest(row.plan.ranks) for row in sweep.rows if row.plan}
    unit, unit_bytes = unit_for(max(rank.limit_bytes for rank in ranks.values()))
    peaks = {gpus: rank.peak_bytes / unit_bytes for gpus, rank in ranks.items()}
    limits = {gpus: rank.limit_bytes / unit_bytes for gpus, rank in ranks.items()}
    labels = {gpus: f"{peak:,.{int(peak < 100)}f}" for gpus, peak in peaks.items()}
    return _chart(
        sweep, f"Peak memory of the fullest GPU and its limit, in {unit}", peaks, labels, limits, ""
    )


def _chart(
    sweep: Sweep,
    title: str,
    values: dict[int, float],
    labels: dict[int, str],
    limits: dict[int, float],
    unit: str,
) -> Chart:
    highest = max([*values.values(), *limits.values()])
    if limits:
        highest = min(highest, _MAX_OVER_LIMIT * max(limits.values()))
    step = _tick_step(highest)
    steps = math.ceil(highest / step)
    scale, slot = (BOTTOM - TOP) / (steps * step), (RIGHT - LEFT) / len(sweep.rows)
    named_every = math.ceil(_MIN_LABEL_WIDTH / slot)
    bars = [
        Bar(
            gpus=row.gpus,
            x=LEFT + (index + 0.5) * slot,
            height=min(scale * values[row.gpus], BOTTOM - TOP) if row.gpus in values else None,
            kind=_kind(row.plan) if row.plan and row.gpus in values else None,
            label=labels.get(row.gpus, "") if named_every == 1 else "",
            tooltip=f"{counted(row.gpus, 'GPU')}: {_describe(row)}",
            is_named=index % named_every == 0,
            limit_y=BOTTOM - scale * limits[row.gpus] if row.gpus in limits else None,
        )
        for index, row in enumerate(sweep.rows)
    ]
    x_of = {bar.gpus: bar.x for bar in bars}
    return Chart(
        title=title,
        bars=bars,
        bar_width=min(_BAR_SHARE * slot, _MAX_BAR_WIDTH),
        ticks=[(BOTTOM - scale * step * tick, f"{step * tick:g}{unit}") for tick in range(steps + 1)],
        marks={} if limits else {label: x_of[gpus] for label, gpus in sweep_summary.marks(sweep).items()},
    )


def _tick_step(highest: float) -> float:
    """Return the least round step with which a few grid lines reach a value."""
    power = 10.0 ** math.floor(math.log10(highest / _MAX_TICKS))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * _MAX_TICKS >= highest)


def _kind(plan: Plan) -> str:
    if not plan.fits:
        return OVER
    if plan.idle:
        return IDLE
    return EQUAL if plan.has_equal_widths else WIDTHS


def _describe(row: SweepRow) -> str:
    if (plan := row.plan) is None or not row.fits:
        return row.reason
    peak = format_bytes(fullest(plan.ranks).peak_bytes)
    return f"{sweep_summary.layout(plan)}; {format_seconds(plan.step_seconds)} a step; {peak}"
