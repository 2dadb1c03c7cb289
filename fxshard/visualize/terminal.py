"""The report in a terminal. Names only ever enter as Text, which is never read as markup."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from fxshard.core.plan import Plan, Rank, fullest
from fxshard.core.units import format_bytes
from fxshard.visualize import summary
from fxshard.visualize.commands import run_lines
from fxshard.visualize.module_table import module_table
from fxshard.visualize.names import printable

MAX_WIDTH = 100
MAX_ROWS = 10
MAX_MODULES = 8  # named for one stage
MAX_MODULE_ROWS = 7
MAX_RUNNERS_UP = 3
_GAP = 2  # columns between two cells
_MIN_BAR_WIDTH = 4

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
        options = options.update(width=min(options.max_width, MAX_WIDTH), height=None)
        for part in self._parts(options):
            for line in console.render_lines(part, options, pad=False):
                # Tables pad their rows with spaces, which would be copied along.
                length = len("".join(segment.text for segment in line).rstrip())
                for segment in line:
                    yield Segment(segment.text[: max(length, 0)], segment.style)
                    length -= len(segment.text)
                yield Segment.line()

    def _parts(self, options: ConsoleOptions) -> Iterator[RenderableType]:
        plan = self.plan
        verdict, subject = summary.headline(plan)
        yield _text(verdict, "bold green" if plan.fits else "bold red") + _text(f"  {subject}", "bold")
        yield from map(_text, summary.forecast(plan))
        yield _text("")
        yield _grid(
            [[_text(label, "bold"), _text(fact)] for label, fact in summary.facts(plan).items()], "<*"
        )
        yield from _memory(plan, options)
        yield from _memory_by_module(plan)
        yield from _stages(plan)
        if plan.findings:
            yield _heading("Findings")
            yield _grid([[_text("-"), _text(finding.message)] for finding in plan.findings], "<*", gap=1)
        if rows := summary.layout_rows(plan, MAX_RUNNERS_UP):
            yield _heading("Other layouts")
            header = [_text(column, "dim") for column in summary.LAYOUT_COLUMNS]
            yield _grid([header, *([_text(cell) for cell in row] for row in rows)], "<>>>>>>>*")
        if plan.advice:
            yield _heading("Also fits" if plan.fits else "What would fit")
            tips = [[_text(tip.flags, "bold"), _text(summary.advice_note(tip))] for tip in plan.advice]
            yield _grid(tips, "**")
        elif not plan.fits:
            yield _heading(summary.NO_ADVICE)
        if plan.fits:
            yield _heading("Run it")
            for line in run_lines(plan, self.saved_as, options.max_width):
                yield _text(line, "dim" if line.startswith("# ") else "")


def _text(text: str, style: str = "") -> Text:
    return Text.assemble((printable(text), style), overflow="fold")


def _heading(title: str, note: str = "") -> Text:
    return Text.assemble("\n", (title, "bold"), (f"  {note}", "dim"))


def _grid(rows: list[list[Text]], columns: str, gap: int = _GAP) -> Table:
    """Return a table. In `columns`, `<` and `>` align a column that keeps its width, and `*` wraps."""
    table = Table.grid(padding=(0, gap, 0, 0))
    for column in columns:
        table.add_column(justify="right" if column == ">" else "left", no_wrap=column != "*", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _memory(plan: Plan, options: ConsoleOptions) -> Iterator[RenderableType]:
    """Yield the chart of memory per GPU."""
    rows = summary.memory_rows(plan, MAX_ROWS)
    yield _heading("Memory per GPU", "" if all(row.alike for row in rows) else "a row shows its fullest GPU")
    cells = [[_text(title, "dim") for title in ("GPUs", "stage", "peak", "limit")]]
    for row in rows:
        peak, limit = format_bytes(row.fullest.peak_bytes), format_bytes(row.fullest.limit_bytes)
        peak_text = _text(f"OVER {peak}", "bold red") if row.over else _text(peak)
        cells.append([_text(row.gpus), _text(row.stages), peak_text, _text(limit)])
    text_width = sum(max(map(len, column)) + _GAP for column in zip(*cells))
    width = max(options.max_width - text_width - len("|"), _MIN_BAR_WIDTH)
    scale = width / max(max(row.fullest.peak_bytes, row.fullest.limit_bytes) for row in rows)
    bars = [_text(""), *(_bar(row.fullest, scale, options.ascii_only) for row in rows)]
    yield _grid([[*line[:2], bar, *line[2:]] for line, bar in zip(cells, bars)], "<<<>>")
    yield from _legend(plan, options)


def _legend(plan: Plan, options: ConsoleOptions) -> Iterator[RenderableType]:
    """Yield the key to the bars, with the figures of the fullest GPU."""
    rank = fullest(plan.ranks)
    entries = [_text(f"GPU {rank.rank}:")]
    for part, label in summary.used_parts(plan).items():
        size = format_bytes(getattr(rank.memory, part))
        entries.append(_fill(part, 1, options.ascii_only) + _text(f" {label} {size}"))
    entries.append(_text("| limit"))
    legend = [entries[0]]
    for entry in entries[1:]:  # wrapped by hand, so that no entry is broken
        if len(legend[-1]) + len(entry) + _GAP > options.max_width:
            legend.append(_text(" " * len(entries[0])))
        legend[-1] += _text(" " * _GAP) + entry
    yield from legend


def _fill(part: str, cells: int, ascii_only: bool) -> Text:
    texture, letter, colour = _FILLS[part]
    return _text((letter if ascii_only else texture) * cells, colour)


def _bar(rank: Rank, cells_per_byte: float, ascii_only: bool) -> Text:
    """Return one GPU's bar, with a mark at its limit."""
    bar, total = Text(), 0
    for part in summary.MEMORY_LABELS:
        total += getattr(rank.memory, part)
        bar += _fill(part, round(total * cells_per_byte) - len(bar), ascii_only)
    limit = round(rank.limit_bytes * cells_per_byte)
    bar.pad_right(max(limit - len(bar), 0))
    return bar[:limit] + _text("|", "bold") + bar[limit:]


def _memory_by_module(plan: Plan) -> Iterator[RenderableType]:
    """Yield the table for the fullest GPU. The page and the JSON have one for each stage."""
    table = module_table(plan, fullest(plan.ranks).stage, MAX_MODULE_ROWS)
    if table is None:
        return
    others = "; --html and --json have every stage" if plan.pp > 1 else ""
    yield _heading("Memory by module", f"GPU {table.rank}, in {table.unit}{others}")
    rows = [(table.header, "dim"), *((row, "") for row in table.rows), (table.total, "bold")]
    cells = [[_text(cell, style) for cell in row] for row, style in rows]
    yield _grid(cells, "*" + ">" * (len(table.header) - 1))


def _stages(plan: Plan) -> Iterator[RenderableType]:
    if plan.pp == 1:
        return
    yield _heading("Stages", summary.stage_note(plan))
    cells = []
    for row in summary.stage_rows(plan, MAX_ROWS, MAX_MODULES):
        modules = ", ".join(row.modules) or "no whole module"
        cells.append([_text(row.stages, "bold"), _text(modules) + _text(f"  ({row.cost})", "dim")])
        if row.sends:
            cells.append([_text(""), _text(f"-> {row.sends}", "dim")])
    yield _grid(cells, "<*")
