"""The reports as HTML, with no scripts and nothing to fetch."""

from functools import cache

import jinja2

from fxshard.core.plan import Plan
from fxshard.core.sweep import Sweep
from fxshard.core.units import format_bytes, format_seconds
from fxshard.visualize import summary, sweep_chart, sweep_summary
from fxshard.visualize.commands import run_lines
from fxshard.visualize.module_table import ModuleTable, module_table
from fxshard.visualize.names import printable
from fxshard.visualize.timeline import timeline

MAX_ROWS = 32
MAX_MODULES = 24  # named for one stage
MAX_MODULE_ROWS = 16
MAX_RUNNERS_UP = 10
CODE_WIDTH = 96


def html_page(plan: Plan, saved_as: str | None = None) -> str:
    """Return a whole document. `saved_as` is the file that the closing lines load the plan from."""
    return _render("page.html.jinja", body="report.html.jinja", **_plan_values(plan, saved_as))


def html_fragment(plan: Plan) -> str:
    """Return one element whose styles reach nothing outside it, for a notebook."""
    return _render("report.html.jinja", **_plan_values(plan, None))


def sweep_page(sweep: Sweep) -> str:
    return _render("page.html.jinja", body="sweep.html.jinja", **_sweep_values(sweep))


def sweep_fragment(sweep: Sweep) -> str:
    return _render("sweep.html.jinja", **_sweep_values(sweep))


def chart_svg(chart: sweep_chart.Chart) -> str:
    """Return a chart as one element, which takes its text's colour from what is around it."""
    return _render("chart.svg.jinja", chart=chart)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(bytes=format_bytes, seconds=format_seconds, percent=_percent)
    templates.globals.update(summary=summary, sweep_summary=sweep_summary, frame=sweep_chart)
    return templates


def _percent(part: float, whole: float) -> str:
    return f"{100 * part / whole if whole else 0:.2f}%"


def _module_tables(plan: Plan) -> list[ModuleTable]:
    """Return the tables of the fullest stages, in the order of the pipeline."""
    ranks = sorted(plan.ranks, key=lambda rank: -rank.peak_bytes / rank.limit_bytes)
    stages = list(dict.fromkeys(rank.stage for rank in ranks if rank.stage is not None))[:MAX_ROWS]
    return [table for stage in sorted(stages) if (table := module_table(plan, stage, MAX_MODULE_ROWS))]


def _render(template: str, **values: object) -> str:
    return _templates().get_template(template).render(values)


def _plan_values(plan: Plan, saved_as: str | None) -> dict[str, object]:
    verdict, subject = summary.headline(plan)
    return {
        "plan": plan,
        "fits": plan.fits,
        "verdict": verdict,
        "subject": subject,
        "sentences": summary.forecast(plan),
        "facts": summary.facts(plan),
        "memory": summary.memory_rows(plan, MAX_ROWS),
        "fullest": summary.fullest_working(plan),
        "module_tables": _module_tables(plan),
        "longest_bytes": max(max(rank.peak_bytes, rank.limit_bytes) for rank in plan.ranks),
        "stages": summary.stage_rows(plan, MAX_ROWS, MAX_MODULES),
        "layouts": summary.layout_rows(plan, MAX_RUNNERS_UP),
        "timeline": timeline(plan),
        "run_lines": run_lines(plan, saved_as, CODE_WIDTH),
    }


def _sweep_values(sweep: Sweep) -> dict[str, object]:
    verdict, subject = sweep_summary.headline(sweep)
    speed = [sweep_chart.speed_chart(sweep)] if sweep.plans else []
    return {
        "sweep": sweep,
        "plan": sweep.largest_plan,
        "fits": bool(sweep.plans),
        "verdict": verdict,
        "subject": subject,
        "sentences": sweep_summary.forecast(sweep),
        "facts": sweep_summary.facts(sweep),
        "charts": [*speed, sweep_chart.memory_chart(sweep)],
    }
