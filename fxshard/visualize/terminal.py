"""The report in a terminal."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.text import Text

from fxshard.core.plan import Finding, Plan, Rank
from fxshard.core.units import format_bytes
from fxshard.visualize import summary
from fxshard.visualize.commands import run_lines
from fxshard.visualize.module_table import module_table
from fxshard.visualize.terminal_parts import GAP, MIN_BAR_WIDTH, advice, grid, heading, opening, render, text

MAX_ROWS = 10
MAX_MODULES = 8  # named for one stage
MAX_MODULE_ROWS = 7
MAX_RUNNERS_UP = 3

# A texture as well as a colour, and a letter for terminals that have only ASCII.
_FILLS = {
    "weights": ("█", "W", "blue"),
    "gradients": ("▓", "G", "magenta"),
    "optimizer": ("▒", "O", "yellow"),
    "activations": ("░", "A", "green"),
    "kv_cache": ("▚", "K", "cyan"),
    "overhead": ("≡", "=", "bright_black"),
}


@dataclass(frozen=True)
class Report:
    """A plan's report, as something that rich can print."""

    plan: Plan
    saved_as: str | None = None  # the file that the closing lines load the plan from

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return render(self._parts, console, options)

    def _parts(self, options: ConsoleOptions) -> Iterator[RenderableType]:
        plan = self.plan
        yield from opening(summary.headline(plan), plan.fits, summary.forecast(plan), summary.facts(plan))
        yield from _findings(summary.explanation_title(plan), summary.explanation(plan))
        yield from _memory(plan, options)
        yield from _memory_by_module(plan)
        yield from _stages(plan)
        yield from _findings("Findings", summary.other_findings(plan))
        if rows := summary.layout_rows(plan, MAX_RUNNERS_UP):
            yield heading("Other layouts")
            header = [text(column, "dim") for column in summary.layout_columns(plan)]
            yield grid(
                [header, *([text(cell) for cell in row] for row in rows)], "<" + ">" * (len(header) - 2) + "*"
            )
        yield from advice(plan)
        if plan.fits:
            yield heading("Run it")
            for line in run_lines(plan, self.saved_as, options.max_width):
                yield text(line, "dim" if line.startswith("# ") else "")


def _findings(title: str, findings: list[Finding]) -> Iterator[RenderableType]:
    if findings:
        yield heading(title)
        yield grid([[text("-"), text(finding.message)] for finding in findings], "<*", gap=1)


def _memory(plan: Plan, options: ConsoleOptions) -> Iterator[RenderableType]:
    """Yield the chart of memory per GPU."""
    rows = summary.memory_rows(plan, MAX_ROWS)
    yield heading("Memory per GPU", "" if all(row.alike for row in rows) else "a row shows its fullest GPU")
    cells = [[text(title, "dim") for title in ("GPUs", "stage", "peak", "limit")]]
    for row in rows:
        peak, limit = format_bytes(row.fullest.peak_bytes), format_bytes(row.fullest.limit_bytes)
        peak_text = text(f"OVER {peak}", "bold red") if row.over else text(peak)
        cells.append([text(row.gpus), text(row.stages), peak_text, text(limit)])
    text_width = sum(max(map(len, column)) + GAP for column in zip(*cells))
    width = max(options.max_width - text_width - len("|"), MIN_BAR_WIDTH)
    scale = width / max(max(row.fullest.peak_bytes, row.fullest.limit_bytes) for row in rows)
    bars = [text(""), *(_bar(row.fullest, scale, options.ascii_only) for row in rows)]
    yield grid([[*line[:2], bar, *line[2:]] for line, bar in zip(cells, bars)], "<<<>>")
    yield from _legend(plan, options)


def _legend(plan: Plan, options: ConsoleOptions) -> Iterator[RenderableType]:
    """Yield the key to the bars, with the figures of the fullest GPU."""
    rank = summary.fullest_working(plan)
    entries = [text(f"GPU {rank.rank}:")]
    for part, label in summary.used_parts(plan).items():
        size = format_bytes(getattr(rank.memory, part))
        entries.append(_fill(part, 1, options.ascii_only) + text(f" {label} {size}"))
    entries.append(text("| limit"))
    legend = [entries[0]]
    for entry in entries[1:]:  # wrapped by hand, so that no entry is broken
        if len(legend[-1]) + len(entry) + GAP > options.max_width:
            legend.append(text(" " * len(entries[0])))
        legend[-1] += text(" " * GAP) + entry
    yield from legend


def _fill(part: str, cells: int, ascii_only: bool) -> Text:
    texture, letter, colour = _FILLS[part]
    return text((letter if ascii_only else texture) * cells, colour)


def _bar(rank: Rank, cells_per_byte: float, ascii_only: bool) -> Text:
    """Return one GPU's bar, with a mark at its limit."""
    bar, total = Text(), 0
    for part in summary.MEMORY_LABELS:
        total += getattr(rank.memory, part)
        bar += _fill(part, round(total * cells_per_byte) - len(bar), ascii_only)
    limit = round(rank.limit_bytes * cells_per_byte)
    bar.pad_right(max(limit - len(bar), 0))
    return bar[:limit] + text("|", "bold") + bar[limit:]


def _memory_by_module(plan: Plan) -> Iterator[RenderableType]:
    """Yield the table for the fullest GPU. The page and the JSON have one for each stage."""
    table = module_table(plan, summary.fullest_working(plan).stage or 0, MAX_MODULE_ROWS)
    if table is None:
        return
    others = "; --html and --json have every stage" if plan.pp > 1 else ""
    yield heading("Memory by module", f"GPU {table.rank}, in {table.unit}{others}")
    rows = [(table.header, "dim"), *((row, "") for row in table.rows), (table.total, "bold")]
    cells = [[text(cell, style) for cell in row] for row, style in rows]
    yield grid(cells, "*" + ">" * (len(table.header) - 1))


def _stages(plan: Plan) -> Iterator[RenderableType]:
    if plan.pp == 1:
        return
    yield heading("Stages", summary.stage_note(plan))
    cells = []
    for row in summary.stage_rows(plan, MAX_ROWS, MAX_MODULES):
        modules = ", ".join(row.modules) or "no whole module"
        cells.append([text(row.stages, "bold"), text(modules) + text(f"  ({row.cost})", "dim")])
        if row.sends:
            cells.append([text(""), text(f"-> {row.sends}", "dim")])
    yield grid(cells, "<*")
