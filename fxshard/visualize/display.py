"""How plans and sweeps show themselves to `rich.print` and in a notebook."""

from typing import TYPE_CHECKING

from fxshard.core.plan import Plan
from fxshard.core.sweep import Sweep

if TYPE_CHECKING:
    from rich.console import RenderableType


class ReportRenderer:
    """Renders a plan as its report. The reports are imported on use, so that `import fxshard` stays fast."""

    def for_terminal(self, plan: Plan) -> "RenderableType":
        from fxshard.visualize.terminal import Report

        return Report(plan)

    def for_notebook(self, plan: Plan) -> str:
        from fxshard.visualize.page import html_fragment

        return html_fragment(plan)


class SweepReportRenderer:
    """Renders a sweep as its report."""

    def for_terminal(self, sweep: Sweep) -> "RenderableType":
        from fxshard.visualize.sweep_terminal import SweepReport

        return SweepReport(sweep)

    def for_notebook(self, sweep: Sweep) -> str:
        from fxshard.visualize.page import sweep_fragment

        return sweep_fragment(sweep)
