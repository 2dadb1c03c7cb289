"""Writes the sweep's count and its table into docs/models.md, and the count into the README."""

import re
from collections import Counter
from pathlib import Path

import transformers

from benchmarks.zoo.rows import COLUMNS, NOT_DONE, Row
from fxshard.frontend.load.tasks import AUDIO_TEXT, IMAGE_TEXT

_ROOT = Path(__file__).parents[2]
_TABLE_MARK = "<!-- The rest of this page is written by `make zoo`. -->"
_COUNT = re.compile(r"\*\*\d+ of all \d+ model types .*?\*\*")
_HEADLINE = re.compile(r"\A(# .*\n\n)(\*\*\d+ of .*\n\n)?")


def write_results(rows: list[Row]) -> None:
    page, readme = _ROOT / "docs/models.md", _ROOT / "README.md"
    page.write_text(_with_results(page.read_text(encoding="utf-8"), rows), encoding="utf-8")
    readme.write_text(_COUNT.sub(_count(rows), readme.read_text(encoding="utf-8")), encoding="utf-8")


def _count(rows: list[Row]) -> str:
    matching = sum(row.matches for row in rows)
    return f"**{matching} of all {len(rows)} model types ({matching / len(rows):.1%})**"


def headline(rows: list[Row]) -> str:
    """Return the sentence that counts all types."""

    def count_for(task: str) -> str:
        matches = [row.matches for row in rows if row.task == task]
        return f"{sum(matches)} of {len(matches)}"

    return (
        f"{_count(rows)} that transformers "
        f"{transformers.__version__} has a head for give the unsplit model's outputs, gradients and tokens "
        f"in [the sweep](#the-sweep): among them {count_for(IMAGE_TEXT)} that read images beside text, and "
        f"{count_for(AUDIO_TEXT)} that read sound."
    )


def _with_results(page: str, rows: list[Row]) -> str:
    """Return the page with a new first line and a new table."""
    text = _HEADLINE.sub(lambda old: f"{old[1]}{headline(rows)}\n\n", page.partition(_TABLE_MARK)[0])
    lines = [_TABLE_MARK, "", f"## Architectures in transformers {transformers.__version__}", ""]
    for index, column in enumerate(COLUMNS):
        outcomes = [row.outcomes[index] for row in rows if row.outcomes[index].word != NOT_DONE]
        others = Counter(outcome.word for outcome in outcomes if not outcome.matches)
        rest = "".join(f", {count} {word}" for word, count in others.most_common())
        lines.append(f"- {column}: {len(outcomes) - others.total()} of {len(outcomes)} match{rest}.")
    headings = ("Type", "Task", "Fullest of 6 ranks", *COLUMNS, "Notes")
    lines += ["", _table_line(headings), "|---" * len(headings) + "|"]
    lines += [_table_line(_cells(row)) for row in rows]
    return text + "\n".join(lines) + "\n"


def _cells(row: Row) -> tuple[str, ...]:
    share = "" if row.fullest_share is None else f"{row.fullest_share:.0%}"
    notes = ["With `example_inputs`."] * row.has_given_inputs
    notes += ["One microbatch."] * row.keeps_batch_whole
    notes += [_escaped(cause) for cause in row.causes]
    return row.model_type, row.task, share, *(outcome.word for outcome in row.outcomes), " ".join(notes)


def _escaped(text: str) -> str:
    """Return text that stays text in a cell. Within backticks only a bar means anything."""
    escaped = re.sub(r"(`[^`]*`)|([\\<>*\[\]])", lambda found: found[1] or "\\" + found[2], text)
    return escaped.replace("|", "\\|")


def _table_line(cells: tuple[str, ...]) -> str:
    return f"| {' | '.join(cells)} |"
