"""One model and one workload, planned for several counts of GPUs."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Protocol

from fxshard.core.gpu_counts import spell_gpu_counts
from fxshard.core.plan import Plan, fullest
from fxshard.core.plan_format import Document

if TYPE_CHECKING:
    from rich.console import RenderableType

SWEEP_FORMAT = 1
PAYING_SHARE = 0.25  # more GPUs pay if they gain this share of what perfect scaling would

# What a count's entry in the JSON takes from its plan's, with the same meaning.
_PLAN_FIELDS = ("tp", "pp", "dp", "microbatches", "zero", "step_seconds", "comm_bytes", "host_bytes")
_NESTED_PLAN_FIELDS = ("generation", "findings", "advice")


@dataclass(frozen=True)
class SweepRow:
    """What a sweep found for one count."""

    gpus: int
    plan: Plan | None  # the closest one if none fits; None if the options allow no layout at all
    reason: str = ""  # why it does not fit or has no plan

    @property
    def fits(self) -> bool:
        return self.plan is not None and self.plan.fits


class SweepRenderer(Protocol):
    """Turns a sweep into something to look at."""

    def for_terminal(self, sweep: "Sweep") -> "RenderableType": ...

    def for_notebook(self, sweep: "Sweep") -> str: ...


@dataclass(frozen=True, repr=False)
class Sweep:
    """The plans for several counts of GPUs. They budget the same calls, so their times compare."""

    rows: tuple[SweepRow, ...]  # by rising count; at least one has a plan

    renderer: ClassVar[SweepRenderer]  # set in fxshard/__init__.py

    @cached_property
    def plans(self) -> dict[int, Plan]:
        """The plans that fit, by count."""
        return {row.gpus: row.plan for row in self.rows if row.plan is not None and row.fits}

    @property
    def largest_plan(self) -> Plan:
        """The plan for the most GPUs. If no count fits, it has the advice."""
        return next(row.plan for row in reversed(self.rows) if row.plan is not None)

    @property
    def fewest_that_fit(self) -> int | None:
        return min(self.plans, default=None)

    @cached_property
    def speedups(self) -> dict[int, float]:
        """How many times as fast as the fewest that fit each count is."""
        seconds = {gpus: plan.step_seconds for gpus, plan in self.plans.items()}
        return {gpus: seconds[min(seconds)] / step_s for gpus, step_s in seconds.items()}

    @property
    def fastest(self) -> int | None:
        """The fastest count, and the least of several."""
        return max(self.speedups, key=self.speedups.__getitem__, default=None)

    @property
    def stops_paying_at(self) -> int | None:
        """The least count after which no larger one pays, or None if more pay up to the last.

        Going from `n` to `m` GPUs pays if `speed(m) / speed(n) - 1 >= PAYING_SHARE * (m / n - 1)`. Every
        larger count is compared and not only the next, since speed rises in steps: 9 may gain nothing over 8
        where 16 gains much.
        """
        counts, speedups = list(self.speedups), self.speedups
        for index, gpus in enumerate(counts[:-1]):
            larger = counts[index + 1 :]
            if all(speedups[more] / speedups[gpus] - 1 < PAYING_SHARE * (more / gpus - 1) for more in larger):
                return gpus
        return None

    def to_dict(self) -> Document:
        """Return the figures in JSON's types. The weights' placements are only in the plans."""
        plan = self.largest_plan
        return {
            "sweep_format": SWEEP_FORMAT,
            "fewest_that_fit": self.fewest_that_fit,
            "stops_paying_at": self.stops_paying_at,
            "fastest": self.fastest,
            "objective": plan.request.objective,
            "executor": plan.request.executor,
            "model": asdict(plan.model) | {"dtypes": list(plan.model.dtypes)},
            "workload": asdict(plan.request.workload),
            "rows": [self._entry(row) for row in self.rows],
        }

    def _entry(self, row: SweepRow) -> Document:
        entry: Document = {"gpus": row.gpus, "fits": row.fits, "reason": row.reason or None}
        if (plan := row.plan) is None:
            return entry
        document, rank = plan.to_dict(), fullest(plan.ranks)
        return entry | {
            "widths": list(plan.widths),
            "idle": plan.idle,
            **({"cp": plan.cp} if plan.cp > 1 else {}),
            **{name: document[name] for name in _PLAN_FIELDS},
            "speedup": self.speedups.get(row.gpus),
            "peak_bytes": int(rank.peak_bytes),
            "limit_bytes": int(rank.limit_bytes),
            **{name: document[name] for name in _NESTED_PLAN_FIELDS},
        }

    def __rich__(self) -> "RenderableType":
        return self.renderer.for_terminal(self)

    def _repr_html_(self) -> str:
        return self.renderer.for_notebook(self)

    def __repr__(self) -> str:
        counts = spell_gpu_counts(row.gpus for row in self.rows)
        marks = f"fewest_that_fit={self.fewest_that_fit}, stops_paying_at={self.stops_paying_at}"
        return f"Sweep({self.largest_plan.model.name!r}, gpus={counts!r}, {marks})"
