"""What the reports in a terminal are built from. Names only ever enter as Text, which is never markup."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from fxshard.core.plan import Plan
from fxshard.visualize import summary
from fxshard.visualize.names import printable

MAX_WIDTH = 100
GAP = 2  # columns between two cells
MIN_BAR_WIDTH = 4


def render(
    parts: Callable[[ConsoleOptions], Iterable[RenderableType]], console: Console, options: ConsoleOptions
) -> RenderResult:
    """Render a report's parts one below the other, at a width that can be read."""
    options = options.update(width=min(options.max_width, MAX_WIDTH), height=None)
    for part in parts(options):
        for line in console.render_lines(part, options, pad=False):
            # Tables pad their rows with spaces, which would be copied along.
            length = len("".join(segment.text for segment in line).rstrip())
            for segment in line:
                yield Segment(segment.text[: max(length, 0)], segment.style)
                length -= len(segment.text)
            yield Segment.line()


def text(content: str, style: str = "") -> Text:
    return Text.assemble((printable(content), style), overflow="fold")


def heading(title: str, note: str = "") -> Text:
    return Text.assemble("\n", (title, "bold"), (f"  {note}", "dim"))


def grid(rows: list[list[Text]], columns: str, gap: int = GAP) -> Table:
    """Return a table. In `columns`, `<` and `>` align a column that keeps its width, and `*` wraps."""
    table = Table.grid(padding=(0, gap, 0, 0))
    for column in columns:
        table.add_column(justify="right" if column == ">" else "left", no_wrap=column != "*", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def opening(
    headline: tuple[str, str], fits: bool, sentences: Iterable[str], facts: Mapping[str, str]
) -> Iterator[RenderableType]:
    """Yield the verdict, the sentences below it, and what they rest on."""
    verdict, subject = headline
    yield text(verdict, "bold green" if fits else "bold red") + text(f"  {subject}", "bold")
    yield from map(text, sentences)
    yield text("")
    yield grid([[text(label, "bold"), text(fact)] for label, fact in facts.items()], "<*")


def advice(plan: Plan, note: str = "") -> Iterator[RenderableType]:
    if plan.advice:
        yield heading("Also fits" if plan.fits else "What would fit", note)
        yield grid([[text(tip.flags, "bold"), text(summary.advice_note(tip))] for tip in plan.advice], "**")
    elif not plan.fits:
        yield heading(summary.NO_ADVICE)
