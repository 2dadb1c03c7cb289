"""What a sweep's report says, as plain text and rows. The terminal and the page only lay it out."""

import re
from collections import defaultdict
from dataclasses import dataclass

from fxshard.core.gpu_counts import spell_gpu_counts
from fxshard.core.plan import Finding, Plan, fullest
from fxshard.core.sweep import PAYING_SHARE, Sweep, SweepRow
from fxshard.core.units import format_bytes, format_layout, format_seconds
from fxshard.core.words import counted
from fxshard.visualize import summary
from fxshard.visualize.names import short_name

COLUMNS = ("GPUs", "layout", "micro", "peak", "step", "speed")
FEWEST_MARK, STOP_MARK = "fewest that fit", "more stop paying"
_NOTICEABLE = 1.005  # a smaller ratio would be printed as 0%


@dataclass(frozen=True)
class TableRow:
    """One count's line in the table."""

    gpus: int
    cells: tuple[str, ...]  # under COLUMNS; only the count and a verdict if it does not fit
    findings: tuple[Finding, ...]  # but those that every count has
    reason: str  # why it does not fit or has no plan


def headline(sweep: Sweep) -> tuple[str, str]:
    """Return the verdict, and what it is about."""
    counts = spell_gpu_counts(row.gpus for row in sweep.rows)
    subject = f"{short_name(sweep.largest_plan.model)} on {counts} GPUs"
    return f"FITS FROM {sweep.fewest_that_fit}" if sweep.plans else "DOES NOT FIT", subject


def forecast(sweep: Sweep) -> list[str]:
    """Return the sentences that open the report: the fewest that fit, and where more stop paying."""
    fewest, fastest, stop = sweep.fewest_that_fit, sweep.fastest, sweep.stops_paying_at
    if fewest is None or fastest is None:
        return summary.forecast(sweep.largest_plan)
    step = summary.STEP_NAMES[sweep.largest_plan.mode].lower()
    lines = [
        f"The fewest of these that fit: {counted(fewest, 'GPU')}, where {step} takes "
        f"{format_seconds(sweep.plans[fewest].step_seconds)}."
    ]

    def at_speed(gpus: int) -> str:
        return f"{counted(gpus, 'GPU')}" + (f", {sweep.speedups[gpus]:.2f} times as fast" * (gpus != fewest))

    if stop is not None:
        gain = sweep.speedups[fastest] / sweep.speedups[stop]
        beyond = "No larger count is faster."
        if gain >= _NOTICEABLE:
            beyond = f"The fastest, {fastest:,}, gains {gain - 1:.0%} for {fastest / stop - 1:.0%} more GPUs."
        lines.append(f"More stop paying at {at_speed(stop)}. {beyond}")
    elif len(sweep.plans) > 1:
        lines.append(f"More still pay up to the last, {at_speed(max(sweep.plans))}.")
    return [*lines, "Every figure is a forecast."]


def facts(sweep: Sweep) -> dict[str, str]:
    """Return what all counts have in common, by label."""
    plan = sweep.largest_plan
    shared = summary.request_facts(plan)
    return shared | {"Hardware": f"up to {shared['Hardware']}"}


def marks(sweep: Sweep) -> dict[str, int]:
    """Return the counts that the plot marks, by label."""
    marked = {FEWEST_MARK: sweep.fewest_that_fit, STOP_MARK: sweep.stops_paying_at}
    return {label: gpus for label, gpus in marked.items() if gpus is not None}


def speed_note(sweep: Sweep) -> str:
    return f"relative to {counted(sweep.fewest_that_fit, 'GPU')}" if sweep.fewest_that_fit else ""


def footnotes(sweep: Sweep) -> list[str]:
    """Return how to read the plot, and how to go on from it."""
    if not sweep.plans:
        return []
    request = sweep.largest_plan.request
    notes = [f"More GPUs pay if they gain at least {PAYING_SHARE:.0%} of what perfect scaling would."]
    if request.objective != "time":
        notes.append("These are not the fastest layouts; --objective time gives those.")
    is_batch_raised = len({"batch" in plan.request.assumed for plan in sweep.plans.values()}) > 1
    batch = f" --batch {request.workload.batch}" * is_batch_raised
    gpus = sweep.stops_paying_at or sweep.fastest
    return [*notes, f"One count, as in --gpus {gpus}{batch}, gives its whole report."]


def table_rows(sweep: Sweep) -> list[TableRow]:
    shared = shared_findings(sweep)
    return [_table_row(row, sweep, shared) for row in sweep.rows]


def _table_row(row: SweepRow, sweep: Sweep, shared: list[Finding]) -> TableRow:
    if (plan := sweep.plans.get(row.gpus)) is None:
        verdict = "ruled out" if row.plan is None else "does not fit"
        return TableRow(row.gpus, (f"{row.gpus:,}", verdict), (), _first_sentence(row.reason))
    cells = (
        f"{row.gpus:,}",
        layout(plan),
        str(plan.microbatches),
        format_bytes(fullest(plan.ranks).peak_bytes),
        format_seconds(plan.step_seconds),
        f"{sweep.speedups[row.gpus]:.2f}x",
    )
    return TableRow(row.gpus, cells, tuple(each for each in plan.findings if each not in shared), "")


def _first_sentence(reason: str) -> str:
    """Return a reason without its remedies, which suit one count and not a sweep."""
    return re.split(r"\.(?: |$)", reason, maxsplit=1)[0]


def layout(plan: Plan) -> str:
    """Return a layout in a few words, with the means by which it saves memory."""
    means = {f"ZeRO-{plan.zero}": plan.zero, "recompute": plan.recomputed, "offload": plan.host_bytes}
    return ", ".join(
        [format_layout(plan.widths, plan.dp, plan.idle, plan.cp), *(name for name in means if means[name])]
    )


def shared_findings(sweep: Sweep) -> list[Finding]:
    """Return the findings that every count that fits has, word for word."""
    plans = list(sweep.plans.values())
    return (
        [each for each in plans[0].findings if all(each in plan.findings for plan in plans)] if plans else []
    )


def counts_by_finding(sweep: Sweep) -> dict[str, tuple[list[int], str]]:
    """Return for each kind of the other findings the counts that have it, and what it says for the first."""
    counts: dict[str, dict[int, str]] = defaultdict(dict)
    for row in table_rows(sweep):
        for finding in row.findings:
            counts[finding.kind].setdefault(row.gpus, finding.message)
    return {kind: (list(messages), messages[min(messages)]) for kind, messages in counts.items()}
