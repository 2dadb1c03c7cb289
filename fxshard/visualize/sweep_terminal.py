"""A sweep's report in a terminal."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.text import Text

from fxshard.core.gpu_counts import spell_gpu_counts
from fxshard.core.plan import fullest
from fxshard.core.sweep import Sweep
from fxshard.visualize import sweep_summary
from fxshard.visualize.terminal_parts import GAP, MIN_BAR_WIDTH, advice, grid, heading, opening, render, text

_EIGHTHS = " ▏▎▍▌▋▊▉"
_MEMORY_BAR_WIDTH = 12  # up to the limit
_MAX_COUNTS_WIDTH = 16


@dataclass(frozen=True)
class SweepReport:
    """A sweep's report, as something that rich can print."""

    sweep: Sweep

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return render(self._parts, console, options)

    def _parts(self, options: ConsoleOptions) -> Iterator[RenderableType]:
        sweep = self.sweep
        headline, sentences = sweep_summary.headline(sweep), sweep_summary.forecast(sweep)
        yield from opening(headline, bool(sweep.plans), sentences, sweep_summary.facts(sweep))
        yield heading("Layouts", "peak is the fullest GPU's")
        yield from _table(sweep, options)
        if not sweep.plans:
            yield from advice(sweep.largest_plan, f"starting from --gpus {sweep.largest_plan.gpus}")
            return
        yield heading("Speed", sweep_summary.speed_note(sweep))
        yield _plot(sweep, options)
        yield from _findings(sweep)
        yield text("")
        yield from (text(note, "dim") for note in sweep_summary.footnotes(sweep))


def _table(sweep: Sweep, options: ConsoleOptions) -> Iterator[RenderableType]:
    """Yield a table for each row, since a reason spans the columns of the figures and rich has no spans."""
    rows = sweep_summary.table_rows(sweep)
    header = sweep_summary.COLUMNS if sweep.plans else sweep_summary.COLUMNS[:1]
    with_figures = [header, *(row.cells for row in rows if not row.reason)]
    widths = [max(map(len, column)) for column in zip(*with_figures)]
    widths[0] = max(widths[0], len(rows[-1].cells[0]))
    if sweep.plans:  # the layouts wrap where the terminal is narrow
        widths[1] -= min(max(sum(widths) + GAP * (len(widths) - 1) - options.max_width, 0), widths[1] - 1)

    def line(cells: tuple[str, ...], style: str) -> RenderableType:
        table = grid([[text(cell, style) for cell in cells]], ">*>>>>"[: len(cells)])
        for column, width in zip(table.columns, widths):
            column.width = width
        return table

    yield line(header, "dim")
    marked = sweep_summary.marks(sweep).values()
    for row in rows:
        if row.reason:
            gpus, verdict = row.cells
            yield grid([[text(gpus.rjust(widths[0]), "dim"), text(f"{verdict}: {row.reason}", "dim")]], "<*")
        else:
            yield line(row.cells, "bold" if row.gpus in marked else "")


def _plot(sweep: Sweep, options: ConsoleOptions) -> RenderableType:
    """Return two bars for each count that fits: its speed, and how full its fullest GPU is."""
    marks, speedups = sweep_summary.marks(sweep), sweep.speedups
    labels = {}
    for gpus, speedup in speedups.items():
        marked = ", ".join(label for label in marks if marks[label] == gpus)
        labels[gpus] = text(f" {speedup:.2f}x") + text(f" <- {marked}" if marked else "", "bold")
    count_width = max(len("GPUs"), len(f"{max(speedups):,}"))
    room = options.max_width - count_width - _MEMORY_BAR_WIDTH - len("|") - 2 * GAP
    # The longest scale at which every bar leaves room for its label.
    scale = min(max(room - len(labels[gpus]), MIN_BAR_WIDTH) / speedups[gpus] for gpus in speedups)
    cells = [[text("GPUs", "dim"), text("memory", "dim"), text("speed", "dim")]]
    for gpus, plan in sweep.plans.items():
        rank = fullest(plan.ranks)
        used = round(_MEMORY_BAR_WIDTH * rank.peak_bytes / rank.limit_bytes)
        memory = text((("=" if options.ascii_only else "░") * used).ljust(_MEMORY_BAR_WIDTH), "green")
        speed = _bar(scale * speedups[gpus], options.ascii_only)
        cells.append([text(f"{gpus:,}"), memory + text("|", "bold"), speed + labels[gpus]])
    return grid(cells, "><*")


def _bar(cells: float, ascii_only: bool) -> Text:
    whole, eighths = divmod(int(8 * cells), 8)
    return text("#" * whole if ascii_only else "█" * whole + _EIGHTHS[eighths].strip(), "blue")


def _findings(sweep: Sweep) -> Iterator[RenderableType]:
    cells = [[text("all", "bold"), text(each.message)] for each in sweep_summary.shared_findings(sweep)]
    by_counts = defaultdict(list)
    for counts, message in sweep_summary.counts_by_finding(sweep).values():
        by_counts[tuple(counts)].append(message)
    for alike, messages in by_counts.items():
        example = text(f"On {alike[0]:,}: " * (len(alike) > 1), "dim")
        cells.append([text(spell_gpu_counts(alike), "bold"), example + text(" ".join(messages))])
    if cells:
        yield heading("Findings", "by count; --html and --json have each count's own")
        table = grid(cells, "**")
        table.columns[0].max_width = _MAX_COUNTS_WIDTH
        yield table
