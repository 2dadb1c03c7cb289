"""The doctor's results as text and as JSON, with nothing in them that a user would not post in public."""

import json
import os
import re
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path

from rich.text import Text

from fxshard.core.words import counted
from fxshard.doctor.results import Result, Status, has_failed
from fxshard.visualize.names import printable

FORMAT = 1
_STYLES = {Status.PASS: "green", Status.WARN: "yellow", Status.FAIL: "bold red"}
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|KEY|AUTH", re.I)
_SHORTEST_SECRET = 6  # a shorter value is a switch, such as TOKENIZERS_PARALLELISM=false


def as_text(results: Sequence[Result]) -> Text:
    """Return the report: a line for each check, then its details and what to do."""
    width = max(len(result.name) for result in results)
    lines = []
    for group, members in groupby(map(_redacted, results), key=lambda result: result.group):
        lines.append(Text(group, "bold"))
        for result in members:
            outcome = result.outcome
            status = (outcome.status.upper(), _STYLES[outcome.status])
            lines.append(Text.assemble("  ", status, f"  {result.name:{width}}  {outcome.summary}"))
            lines += [Text(f"        {detail}", "dim") for detail in outcome.details]
            if outcome.advice:
                lines.append(Text(f"        To do: {outcome.advice}"))
        lines.append(Text())
    counts = Counter(result.outcome.status for result in results)
    verdict = ("FAILED", _STYLES[Status.FAIL]) if has_failed(results) else ("OK", "bold green")
    totals = f"{counts[Status.PASS]} passed, {counts[Status.WARN]} warned, {counts[Status.FAIL]} failed"
    lines.append(Text.assemble(verdict, f"  {counted(len(results), 'check')}: {totals}"))
    return Text("\n").join(lines)


def as_json(results: Sequence[Result]) -> str:
    checks = [
        {"group": result.group, "name": result.name, **asdict(result.outcome)}
        for result in map(_redacted, results)
    ]
    return json.dumps({"format": FORMAT, "ok": not has_failed(results), "checks": checks}, indent=2)


def _redacted(result: Result) -> Result:
    outcome = result.outcome
    public = replace(outcome, summary=redact(outcome.summary), details=tuple(map(redact, outcome.details)))
    return replace(result, outcome=public)


def redact(text: str) -> str:
    """Remove secrets, and the names of the user and the machine, which another library's error may quote."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<hidden>")
    text = re.sub(r"://[^/\s@]+@", "://<hidden>@", text)
    text = re.sub(r"\b(?!127\.)\d{1,3}(\.\d{1,3}){3}(?=[\]:<])", "<address>", text)  # as before a port
    for folder in sorted((entry for entry in sys.path if os.path.isabs(entry)), key=len, reverse=True):
        text = text.replace(f'File "{folder}{os.sep}', 'File "')
    if (home := os.path.expanduser("~")) != str(Path(home).parent):
        text = text.replace(home, "~")
    return printable(re.sub(rf"(?<![\w-]){re.escape(socket.gethostname())}(?![\w-])", "<host>", text))
